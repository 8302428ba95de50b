//! What a job may evict. Every eviction is judged here, on the shares as they will be once it and all others are done.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use super::Cell;
use crate::{
    Amounts, Attempt, AttemptId, BudgetId, Job, Ledger, NodeId, QueueId, Refusal, Resource, ShapeId,
    SpanRule, StageIndex, Standing, Time,
};

/// What each queue is due of each resource, as `ohm queues` shows it.
#[derive(Debug, Default)]
pub(super) struct Dues(Vec<(Resource, Vec<i64>)>);

impl Dues {
    pub fn of(cell: &Cell) -> Self {
        let (ledger, demands) = (cell.state.room.ledger(), cell.state.demands());
        let shares = |(resource, _)| {
            let shares = ledger.fair_shares(&resource, &demands);
            (resource, shares)
        };
        Self(ledger.capacity().iter().map(shares).collect())
    }

    /// The resources of which a queue has more than its due, each with what it is due.
    pub fn exceeded(&self, ledger: &Ledger, queue: QueueId) -> impl Iterator<Item = (&Resource, i64)> {
        let dues =
            self.0.iter().filter_map(move |(resource, shares)| Some((resource, *shares.get(queue.index())?)));
        dues.filter(move |(resource, due)| ledger.used(queue).get(resource) > *due)
    }
}

/// One stage's case for evictions, as it is built up.
pub(super) struct Case<'a> {
    pub cell: &'a Cell,
    pub job: &'a Job,
    pub shape: ShapeId,
    pub demand: &'a Amounts,
    dues: &'a Dues,
    /// With every victim gone, and every task that room is being made for started.
    pub ledger: Ledger,
    /// Likewise.
    rule: Option<Box<dyn SpanRule>>,
    pub victims: BTreeSet<AttemptId>,
    /// How many of them each budget covers.
    spent: FxHashMap<BudgetId, i64>,
}

impl<'a> Case<'a> {
    pub fn new(cell: &'a Cell, job: &'a Job, stage: StageIndex, dues: &'a Dues) -> Self {
        let (state, shape, demand) =
            (&cell.state, job.stage(stage).shape, &job.stage(stage).spec.shape.demand);
        let (ledger, rule) = (state.room.ledger.clone(), state.room.rule.clone());
        let (victims, spent) = Default::default();
        let mut case = Self { cell, job, shape, demand, dues, ledger, rule, victims, spent };
        for hold in state.room.holds().iter().filter(|hold| hold.preempts && hold.stage.job != job.id) {
            case.ledger.charge(hold.account, &hold.total(), 1);
        }
        for victim in
            cell.hold_terms.iter().flat_map(|terms| &terms.victims).filter_map(|id| state.attempt(*id))
        {
            case.charge(victim, -1);
        }
        case
    }

    pub fn demand_of(&self, attempt: &Attempt) -> &'a Amounts {
        &self.cell.state.room.shape(attempt.charge.shape).demand
    }

    fn charge(&mut self, attempt: &Attempt, sign: i64) {
        self.ledger.charge(self.cell.job(attempt.task.job).account, self.demand_of(attempt), sign);
    }

    /// Tells the rule that spans nodes that a task has come (`sign` is 1) or gone (-1).
    pub fn suppose(&mut self, shape: ShapeId, node: NodeId, sign: i64) {
        self.rule.iter_mut().for_each(|rule| rule.charged(shape, node, sign));
    }

    pub fn is_ruled_out(&self, node: NodeId) -> bool {
        self.rule.as_ref().is_some_and(|rule| rule.admits(self.shape, node).is_err())
    }

    /// Counts so many more of the stage's tasks as started.
    pub fn gain(&mut self, tasks: i64) {
        self.ledger.charge(self.job.account, self.demand, tasks);
    }

    /// An attempt, or all of its gang.
    pub fn unit(&self, attempt: &'a Attempt) -> Vec<&'a Attempt> {
        let (state, owner) = (&self.cell.state, self.cell.job(attempt.task.job));
        match owner.gang {
            true => owner.stage_ids().flat_map(|stage| state.attempts_of(stage)).collect(),
            false => vec![attempt],
        }
    }

    /// When its queue's `min_run_time` ends, if it can be evicted at all.
    pub fn ripens(cell: &Cell, attempt: &Attempt) -> Option<Time> {
        let owner = cell.job(attempt.task.job);
        let is_evictable = owner.stage(attempt.task.stage).spec.rules.preemptible;
        match attempt {
            Attempt { is_queued: true, .. } | Attempt { stop: Some(_), .. } => None,
            _ if cell.state.is_spare(attempt) => Some(attempt.since),
            _ => {
                let settled = attempt.since + cell.state.layout().queue(owner.queue).min_run_time;
                cell.shields.lifts(attempt.id).filter(|_| is_evictable).map(|lifts| lifts.max(settled))
            }
        }
    }

    pub fn is_ripe(cell: &Cell, attempt: &Attempt) -> bool {
        Self::ripens(cell, attempt).is_some_and(|at| at <= cell.now())
    }

    /// Makes victims of a [unit](Case::unit) if it may, given what has been [gained](Case::gain), and says whether it has.
    pub fn take(&mut self, unit: &[&Attempt]) -> bool {
        let (first, owner) = (unit[0], self.cell.job(unit[0].task.job));
        if !unit.iter().all(|attempt| Self::is_ripe(self.cell, attempt)) || self.victims.contains(&first.id) {
            return false;
        }
        let is_contested =
            |resource| self.demand.get(resource) > 0 && self.demand_of(first).get(resource) > 0;
        let excess =
            self.dues.exceeded(&self.ledger, owner.queue).filter(|(resource, _)| is_contested(resource));
        let excess: Vec<_> = excess.map(|(resource, due)| (resource.clone(), due)).collect();
        let (theirs, ours) = self.ledger.rivals(owner.queue, self.job.queue);
        let is_borrowing = matches!(self.ledger.standing_as_claimant(theirs), Standing::Over(_));
        self.toggle(unit, true);
        let reclaims = is_borrowing
            && !excess.is_empty()
            && matches!(self.ledger.standing_as_claimant(ours), Standing::Under(_));
        let keeps_guarantee = |(resource, due): &(Resource, i64)| {
            let guarantee = self.ledger.layout().queue(owner.queue).guarantee.as_ref();
            let guaranteed = guarantee.map_or(0, |guarantee| guarantee.of(resource, self.ledger.capacity()));
            self.ledger.used(owner.queue).get(resource) >= guaranteed.min(*due)
        };
        let may = self.cell.state.is_spare(first)
            || self.ledger.layout().queue(self.job.queue).preempt
                && match owner.queue == self.job.queue {
                    true => owner.priority < self.job.priority,
                    false => reclaims || excess.iter().any(keeps_guarantee) && self.stays_ahead(owner.queue),
                };
        let may =
            may && self.spent.iter().all(|(id, spent)| *spent <= self.cell.shields.allowance(*id).into());
        if !may {
            self.toggle(unit, false);
        }
        may
    }

    pub fn toggle(&mut self, unit: &[&Attempt], is_victim: bool) {
        for attempt in unit {
            _ = if is_victim { self.victims.insert(attempt.id) } else { self.victims.remove(&attempt.id) };
            let sign = if is_victim { -1 } else { 1 };
            self.charge(attempt, sign);
            self.suppose(attempt.charge.shape, attempt.charge.node, sign);
            for budget in self.cell.shields.budgets(attempt.id) {
                *self.spent.entry(*budget).or_default() -= sign;
            }
        }
    }

    /// While this holds for every queue that loses tasks, none of them can ever evict back.
    pub fn stays_ahead(&self, queue: QueueId) -> bool {
        let (theirs, ours) = self.ledger.rivals(queue, self.job.queue);
        let own = self.ledger.standing_as_claimant(ours);
        theirs == ours || matches!(own, Standing::Under(_)) || self.ledger.standing(theirs) >= own
    }

    /// Whether the latest `tasks` that it has gained are within its limits.
    pub fn check_limits(&mut self, tasks: i64) -> Result<(), Refusal> {
        self.gain(-tasks);
        let result = self.ledger.within_limits(self.job.account, &self.demand.times(tasks));
        self.gain(tasks);
        result
    }

    /// Judges victims that a scheduler has named for so many tasks, and says whether a limit stood in their way.
    pub fn take_named(&mut self, named: &[AttemptId], tasks: i64) -> Result<bool, Refusal> {
        self.gain(tasks);
        let was_limited = self.check_limits(tasks).is_err();
        for id in named {
            let attempt = self.cell.state.attempt(*id).ok_or(Refusal::NotEvictable)?;
            if !self.victims.contains(id) && !self.take(&self.unit(attempt)) {
                return Err(Refusal::NotEvictable);
            }
        }
        self.check_limits(tasks).map_or(Err(Refusal::PointlessEviction), |()| Ok(was_limited))
    }
}
