//! `flow`: all the tasks that are due the free room are placed together, so that reading their input and waiting cost
//! the least in all (Quincy; Isard et al., SOSP 2009). The shares are those of `fair`.

mod graph;

use std::cmp::Reverse;
use std::collections::VecDeque;

use ohm_cellstate::{Change, Milli, ShapeId, Span, StageId, State, TaskIndex, Time};
use rustc_hash::{FxHashMap, FxHashSet};

use self::graph::Graph;
use super::fair::{self, Fair};
use crate::locality::{Patience, Site, has_preference};
use crate::mincost::Work;
use crate::round::Quota;
use crate::{Habits, Policy, Round, SchedulerSpec};

/// One plan is for no more tasks.
const MOST_PLANNED: usize = 1 << 18;
/// A plan takes several rounds to propose. What is left of it after this long was made for a cell that has moved on.
const PLAN_LIFETIME: Span = Span::from_secs(1);
/// A stage that has passed up this much room is surveyed for only twice what it took and a few more, until it takes all
/// that. Otherwise each round would count out the same room to it again.
const MUCH_PASSED: u32 = 32;
const SPARE_QUOTA: u32 = 4;

pub(super) fn build(spec: &SchedulerSpec) -> Box<dyn Policy> {
    Box::new(Flow {
        fair: Fair(Habits { patience: Patience::ByCost, ..fair::habits(spec) }),
        budget: Work(spec.work_budget),
        graphs: FxHashMap::default(),
        caps: FxHashMap::default(),
        steps: VecDeque::new(),
        expires: None,
        map_epoch: 0,
    })
}

enum Step {
    /// For stages of one shape, in the room that the steps before have left.
    Solve(ShapeId, Vec<Quota>),
    Assign(Assignment),
    /// Wherever `fair` would.
    Place(StageId, u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Assignment {
    stage: StageId,
    /// None if the stage's tasks are alike.
    task: Option<TaskIndex>,
    site: Site,
}

struct Flow {
    fair: Fair,
    budget: Work,
    /// A capacity has one dimension, so each shape has a graph, in which a node holds as many as fit.
    graphs: FxHashMap<ShapeId, Graph>,
    caps: FxHashMap<StageId, u32>,
    /// What is left of the plan.
    steps: VecDeque<Step>,
    /// Set by the first round that goes on with the plan, so that a slow solve does not outlast it.
    expires: Option<Time>,
    map_epoch: u64,
}

impl Policy for Flow {
    fn habits(&self) -> Habits {
        self.fair.habits()
    }

    fn decide(&mut self, round: &mut Round<'_>) {
        if !round.is_rehearsal() {
            self.place_by_plan(round);
            round.backlog.update_turns(round.replica.state());
        }
        // This lends the room that the plan passes up, and finds out why the rest wait.
        self.fair.decide(round);
    }

    fn observe(&mut self, run: &[Change], state: &State) {
        match &run[0] {
            Change::JobFinished(job) if let Some(job) = state.job(*job) => {
                for (id, stage) in job.stage_ids().zip(&job.stages) {
                    self.caps.remove(&id);
                    if self.graphs.get_mut(&stage.shape).is_some_and(|graph| !graph.forget(id)) {
                        self.graphs.remove(&stage.shape);
                    }
                }
            }
            Change::ShapeDefined { id, .. } => _ = self.graphs.remove(id),
            _ => {}
        }
    }

    /// The plan stays, since each step is checked when its time comes. In a busy cell a long solve falls behind the
    /// change log, and would otherwise have to be made again for each round.
    fn restart(&mut self, _: &State) {
        self.graphs.clear();
        self.caps.clear();
    }
}

impl Flow {
    fn place_by_plan(&mut self, round: &mut Round<'_>) {
        if std::mem::replace(&mut self.map_epoch, round.locality.map_epoch()) != self.map_epoch {
            self.restart(round.state());
        }
        if !self.steps.is_empty() && *self.expires.get_or_insert(round.now() + PLAN_LIFETIME) <= round.now() {
            self.steps.clear();
        }
        let mut budget = self.budget;
        self.follow(round, &mut budget);
        if round.is_spent() || !round.backlog.has_preferences() || round.is_full() {
            return;
        }
        // The next round knows which claims were lost, and those are all that is left of the old plan to solve for.
        if !round.replica.drafted().is_empty() {
            return round.adjourn();
        }
        let quotas = round.survey(MOST_PLANNED, self.caps.clone());
        // For one task, the nearest room is the optimum.
        if !matches!(quotas[..], [] | [Quota { tasks: 1, .. }]) {
            self.plan(quotas, round);
            self.follow(round, &mut budget);
        }
    }

    /// The largest go first, so that the small do not break up the room that they are due. But tasks with no input go
    /// last if they are sure of room anyway, and so keep off the nodes that others want.
    fn plan(&mut self, mut quotas: Vec<Quota>, round: &mut Round<'_>) {
        let (state, tasks) = (round.replica.state(), quotas.iter().map(|quota| quota.tasks).sum());
        let mut has_plenty = FxHashMap::default();
        let job = |quota: &Quota| state.job(quota.stage.job).expect("it has just been surveyed");
        let kind = |quota: &Quota| {
            (job(quota).stage(quota.stage.stage).shape, !has_preference(job(quota), quota.stage.stage))
        };
        quotas.sort_by_cached_key(|quota| {
            let (room, (shape, is_plain)) = (state.room(), kind(quota));
            let plenty = || round.chooser.may_fit_all(room, shape, tasks);
            let size = room.shape(shape).demand.dominant_share(room.ledger().capacity(), Milli::ONE);
            (is_plain && *has_plenty.entry(shape).or_insert_with(plenty), Reverse(size), shape, is_plain)
        });
        for alike in quotas.chunk_by(|a, b| kind(a) == kind(b)) {
            match kind(&alike[0]) {
                (shape, false) => self.steps.push_back(Step::Solve(shape, alike.to_vec())),
                (_, true) => {
                    self.steps.extend(alike.iter().map(|quota| Step::Place(quota.stage, quota.tasks)))
                }
            }
        }
        let shapes = FxHashSet::from_iter(quotas.iter().map(|quota| kind(quota).0));
        self.graphs.retain(|shape, _| shapes.contains(shape));
        self.expires = None;
    }

    /// Drafts as much of the plan as the round can take. A step whose task or room has gone is dropped.
    fn follow(&mut self, round: &mut Round<'_>, budget: &mut Work) {
        while let Some(step) = self.steps.pop_front() {
            match step {
                Step::Assign(Assignment { stage, .. }) | Step::Place(stage, _) if !round.can_take(stage) => {
                    self.steps.push_front(step);
                    return round.adjourn();
                }
                Step::Assign(Assignment { stage, task, site }) => round.assign(stage, task, site),
                Step::Place(stage, tasks) => {
                    let left = tasks.saturating_sub(round.place_out_of_turn(stage, tasks));
                    if left > 0 && round.is_spent() {
                        self.steps.push_front(Step::Place(stage, left));
                    }
                }
                Step::Solve(shape, quotas) => {
                    let steps = self.solve(round, shape, &quotas, budget);
                    steps.into_iter().rev().for_each(|step| self.steps.push_front(step));
                }
            }
        }
    }

    fn solve(
        &mut self,
        round: &mut Round<'_>,
        shape: ShapeId,
        quotas: &[Quota],
        budget: &mut Work,
    ) -> Vec<Step> {
        let Some(assignments) = self.graphs.entry(shape).or_default().solve(round, quotas, budget) else {
            round.plan.budgets_spent += 1;
            return quotas.iter().map(|quota| Step::Place(quota.stage, quota.tasks)).collect();
        };
        let mut taken = FxHashMap::<StageId, u32>::default();
        assignments.iter().for_each(|own| *taken.entry(own.stage).or_default() += 1);
        for Quota { stage, tasks, .. } in quotas {
            let taken = taken.get(stage).copied().unwrap_or(0);
            let least_passed = if self.caps.remove(stage).is_some() { 1 } else { MUCH_PASSED };
            self.caps.extend((tasks - taken >= least_passed).then_some((*stage, 2 * taken + SPARE_QUOTA)));
        }
        assignments.into_iter().map(Step::Assign).collect()
    }
}
