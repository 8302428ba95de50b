//! The round that every policy shares: catch up, decide, hear the outcome, retry, park.

mod outcome;

use std::panic::{AssertUnwindSafe, catch_unwind};

use ohm_cellstate::limits::{HOLD_LIFETIME, MAX_STANDING_CLAIMS};
use ohm_cellstate::{
    AttemptId, Batch, Cell, Change, Fate, JobId, Proposal, QueueId, Replica, Scope, Shape, Span, StageId,
    State, ThreadId, Time, Transaction,
};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::affinity::{Affinity, Tenant};
use crate::backlog::Backlog;
use crate::chooser::Chooser;
use crate::explain::explain_wait;
use crate::locality::Locality;
use crate::round::{Plan, Shunned, Walk};
use crate::{Explanation, Line, Policy, Reason, Round, RoundLimit, SchedulerSpec, Wait};

/// How long the neediest line may go without starting a task before it gets a hold.
pub(crate) const PATIENCE: Span = Span::from_secs(30);
/// How often holds are renewed and parked lines are judged afresh.
const SWEEP_EVERY: Span = Span(HOLD_LIFETIME.0 / 3);
/// How long to stay away from what failed for no reason that the replica can see.
const REST: Span = Span::from_secs(1);
/// Enough to tell the cell that the scheduler waits, while no other does.
pub(crate) const UNCONTENDED_STANDING_CLAIMS: usize = 4;

/// One thread's place among all the threads of a cell.
#[derive(Clone, Debug)]
pub struct Seating {
    pub spec: SchedulerSpec,
    pub id: ThreadId,
    /// It prefers this one of `homes` equal ranges of nodes.
    pub home: usize,
    pub homes: usize,
    pub seed: u64,
    pub limit: RoundLimit,
}

impl Seating {
    pub(crate) fn scope(&self) -> Scope {
        Scope::Thread { id: self.id, threads: self.spec.threads }
    }
}

/// Things that should not happen, counted so that it shows when they do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Incidents {
    pub panics: u64,
    /// Claims that the commit refused although the replica, at the same version, allows them.
    pub disagreements: u64,
    /// Tasks that only a periodic sweep found room for: a wake-up was missed.
    pub swept: u64,
    /// The thread fell behind the change log, and took a new copy of the cell.
    pub resyncs: u64,
    /// Solves that ran out of their work budget, so that their tasks were placed greedily.
    pub budgets_spent: u64,
}

pub struct Scheduler {
    seating: Seating,
    policy: Box<dyn Policy>,
    replica: Replica,
    backlog: Backlog,
    chooser: Chooser,
    locality: Locality,
    affinity: Option<Box<Affinity>>,
    /// No task in the cell asks for less CPU, memory or GPU.
    least_in_cell: [i64; 3],
    /// Until then, another thread has placed something lately.
    has_rival_until: Time,
    served: [QueueId; 2],
    /// The last round ended when it knew that nothing else could start.
    was_full: bool,
    shunned: Vec<Shunned>,
    holds: Vec<StageId>,
    is_contended: bool,
    has_news: bool,
    /// The last round left nothing that time alone would let start.
    is_settled: bool,
    next_sweep: Time,
    /// After a panic, when to try the policy again.
    resting_until: Option<Time>,
    incidents: Incidents,
}

impl Scheduler {
    pub fn new(seating: Seating, cell: &Cell) -> Self {
        let policy = seating.spec.policy.build(&seating.spec);
        Self::with_policy(seating, cell, policy)
    }

    /// For a policy that is not in the registry.
    pub fn with_policy(seating: Seating, cell: &Cell, mut policy: Box<dyn Policy>) -> Self {
        let replica = cell.replica(seating.scope());
        policy.restart(replica.state());
        let mut backlog = Backlog::of(replica.state(), policy.habits());
        Self {
            affinity: (backlog.habits.suits_hardware)
                .then(|| Box::new(Affinity::new(&seating, replica.state(), &mut backlog, cell.state()))),
            backlog,
            locality: Locality::new(policy.habits().patience),
            least_in_cell: least_in_cell(replica.state()),
            has_rival_until: Time::default(),
            served: [QueueId::ROOT; 2],
            was_full: false,
            chooser: Chooser::new(&seating),
            seating,
            policy,
            replica,
            shunned: Vec::new(),
            holds: Vec::new(),
            is_contended: false,
            has_news: true,
            is_settled: false,
            next_sweep: cell.now() + SWEEP_EVERY,
            resting_until: None,
            incidents: Incidents::default(),
        }
    }

    pub fn seating(&self) -> &Seating {
        &self.seating
    }

    pub fn state(&self) -> &State {
        self.replica.state()
    }

    /// Takes what [`Scheduler::catch_up`] needs. This is the only part of catching up that needs the cell.
    pub fn fetch(&self, cell: &Cell) -> Update {
        match cell.changes_since(self.state().version()) {
            Some(batches) => Update::Batches(batches.cloned().collect()),
            None => {
                let tenants = self.affinity.as_ref().map(|affinity| affinity.tenants(cell.state()));
                Update::Copy(Box::new(cell.replica(self.seating.scope())), tenants.unwrap_or_default())
            }
        }
    }

    /// Both at once, for a driver that does not have to let go of the cell in between.
    pub fn catch_up_with(&mut self, cell: &Cell) {
        match cell.changes_since(self.state().version()) {
            Some(batches) => batches.for_each(|batch| self.apply(batch)),
            None => self.catch_up(self.fetch(cell)),
        }
    }

    pub fn catch_up(&mut self, update: Update) {
        match update {
            Update::Batches(batches) => batches.iter().for_each(|batch| self.apply(batch)),
            Update::Copy(replica, tenants) => {
                self.incidents.resyncs += 1;
                self.has_news = true;
                self.replica = *replica;
                if let Some(affinity) = &mut self.affinity {
                    affinity.take_over(tenants, self.replica.state());
                }
                self.forget();
            }
        }
    }

    fn apply(&mut self, batch: &Batch) {
        let Self { backlog, chooser, locality, affinity, policy, seating, .. } = self;
        self.has_news = true;
        self.replica.catch_up(batch, |run, state| {
            policy.observe(run, state);
            locality.observe(run, state);
            if let Some(affinity) = affinity {
                affinity.observe(run, state, &mut backlog.surcharges);
            }
            chooser.observe(run, state);
            match &run[0] {
                Change::Placed(placement) | Change::Promoted(placement) => {
                    backlog.touch(placement.task.job);
                    backlog.turns.note_change(placement.account);
                    let queue = state.room().ledger().account(placement.account).queue;
                    if queue != self.served[0] {
                        self.served = [queue, self.served[0]];
                    }
                    if placement.scheduler != seating.id.scheduler || seating.spec.threads > 1 {
                        self.has_rival_until = batch.at + PATIENCE;
                    }
                }
                Change::Ended(ending) => {
                    chooser
                        .note_freed(run.iter().filter_map(Change::ending).map(|ending| ending.charge.node));
                    backlog.turns.note_change(ending.account);
                    if ending.fate == Fate::Succeeded {
                        backlog.touch(ending.task.job)
                    } else {
                        backlog.watch(ending.task.job)
                    }
                }
                Change::JobFinished(job) => backlog.touch(*job),
                Change::Vacated { charge, .. } => chooser.note_freed([charge.node]),
                Change::NodeSet { .. } | Change::Configured(_) => {
                    chooser.note_nodes_changed();
                    backlog.upset();
                }
                Change::UseSampled => backlog.upset(),
                Change::ShapeDefined { id, shape } => {
                    chooser.note_shape_changed(*id);
                    self.least_in_cell = lesser(self.least_in_cell, shape);
                }
                Change::Held { stage, hold } => {
                    backlog.touch(stage.job);
                    hold.as_deref()
                        .or(state.room().hold(*stage))
                        .iter()
                        .for_each(|hold| backlog.turns.note_change(hold.account));
                }
                Change::Timed { stage, .. } | Change::Profiled { stage, .. } => backlog.touch(stage.job),
                other if let Some(job) = other.job() => backlog.watch(job),
                _ => {}
            }
        });
    }

    /// Drops everything derived from the replica.
    fn forget(&mut self) {
        let state = self.replica.state();
        self.policy.restart(state);
        let habits = self.policy.habits();
        (self.backlog, self.locality) = (Backlog::of(state, habits), Locality::new(habits.patience));
        self.least_in_cell = least_in_cell(state);
        self.chooser.forget_nodes();
        self.affinity.iter_mut().for_each(|affinity| affinity.restart(state, &mut self.backlog));
    }

    /// Plans a round. A proposal with no transactions means that nothing can be done until the cell changes,
    /// or until [`Scheduler::next_deadline`]; it must still be committed, for its standing claims.
    pub fn decide(&mut self, now: Time) -> Proposal {
        let SchedulerSpec { detection, commit: mode, .. } = self.seating.spec;
        let mut proposal = Proposal {
            by: self.seating.id,
            seen: self.state().version(),
            detection,
            mode,
            ..Proposal::default()
        };
        self.resting_until.take_if(|until| *until <= now || self.has_news);
        if self.resting_until.is_none()
            && catch_unwind(AssertUnwindSafe(|| self.plan(now, &mut proposal))).is_err()
        {
            self.incidents.panics += 1;
            self.is_settled = false;
            self.resting_until = Some(now + REST);
            self.replica.undo_draft(0);
            self.forget();
            proposal.transactions.clear();
        }
        self.replica.undo_draft(0);
        if let Some(affinity) = &mut self.affinity {
            affinity.undo_draft(0, self.replica.state().room(), &mut self.backlog.surcharges);
        }
        self.has_news = false;
        proposal
    }

    fn plan(&mut self, now: Time, proposal: &mut Proposal) {
        if let Some(affinity) = &mut self.affinity {
            affinity.refresh(self.replica.state(), &mut self.backlog, now >= self.next_sweep);
        }
        self.backlog.refresh(self.replica.state(), now);
        self.locality.refresh(self.replica.state());
        self.shunned.retain(|shunned| now < shunned.until);
        let is_sweep = now >= self.next_sweep;
        let expects_nothing = is_sweep && !self.has_news && self.is_settled;
        if is_sweep {
            self.next_sweep = now + SWEEP_EVERY;
            self.chooser.doubt_leads();
            self.backlog.upset();
        }
        self.chooser.refresh(self.replica.state().room());

        let mut round = Round {
            budget: self.seating.limit.tasks,
            most_jobs: self.seating.limit.jobs,
            replica: &mut self.replica,
            backlog: &mut self.backlog,
            chooser: &mut self.chooser,
            locality: &mut self.locality,
            affinity: self.affinity.as_deref_mut().filter(|affinity| affinity.matters()),
            shunned: &self.shunned,
            now,
            walk: Walk::default(),
            is_sweep,
            is_contended: self.is_contended,
            least_in_cell: self.least_in_cell,
            has_rival: now < self.has_rival_until,
            served: self.served,
            threads: self.seating.spec.threads,
            plan: Plan::default(),
        };
        if round.backlog.line_count() > 0 {
            round.place_preemptors();
            round.keep_holds(&self.holds);
            round.backlog.update_turns(round.replica.state());
            self.policy.decide(&mut round);
            round.hold_for_the_overtaken();
        }
        self.was_full = round.close_shortlist() && !round.is_spent() || round.walk.is_full;
        if !round.is_spent() {
            round.ask_for_evictions();
        }
        let (is_spent, drafted) = (round.is_spent(), round.replica.drafted().len());
        if round.begin_rehearsal(if self.is_contended {
            MAX_STANDING_CLAIMS
        } else {
            UNCONTENDED_STANDING_CLAIMS
        }) {
            self.policy.decide(&mut round);
        }
        round.end_walks();
        let Plan { transactions, holds, standing, pinned, budgets_spent, .. } = round.plan;
        self.incidents.budgets_spent += budgets_spent;
        if expects_nothing {
            self.incidents.swept += drafted as u64;
        }
        let is_resting = |line: &Line| line.rests_until().is_some();
        self.is_settled = transactions.is_empty() && !self.backlog.visited().any(is_resting);
        proposal.transactions = transactions;
        if self.seating.spec.avoid_conflicts {
            proposal.standing = standing;
            self.add_fallbacks(&mut proposal.transactions, &pinned);
        }
        proposal.released = self.replace_holds(holds, &proposal.transactions, is_spent);
    }

    /// Returns the holds to give up. A round cannot tell that one is unwanted if it was cut short, or did not come to
    /// its user. Nor does one go whose job is about to use it: the claim needs it, and may yet lose a race.
    fn replace_holds(
        &mut self,
        wanted: Vec<StageId>,
        transactions: &[Transaction],
        is_spent: bool,
    ) -> Vec<StageId> {
        let room = self.replica.state().room();
        self.holds
            .retain(|stage| !wanted.contains(stage) && room.hold(*stage).is_some_and(|hold| !hold.preempts));
        let is_claimed = |stage: &StageId| {
            transactions.iter().any(|made| made.job == stage.job && !made.claims.is_empty())
        };
        let is_seen =
            |stage: &StageId| room.hold(*stage).is_some_and(|hold| self.backlog.is_walked(hold.account));
        let released =
            self.holds.extract_if(.., |stage| !is_spent && is_seen(stage) && !is_claimed(stage)).collect();
        self.holds.extend(wanted);
        released
    }

    fn add_fallbacks(&mut self, transactions: &mut [Transaction], pinned: &FxHashSet<JobId>) {
        let state = self.replica.state();
        let (mut by_shape, is_alone) = (FxHashMap::default(), transactions.len() == 1);
        for transaction in
            transactions.iter_mut().filter(|own| self.seating.homes > 1 && !pinned.contains(&own.job))
        {
            let Some(claim) = transaction.claims.first() else { continue };
            let Some(stage) = state.stage(StageId { job: transaction.job, stage: claim.stage }) else {
                continue;
            };
            let mut find = || self.chooser.fallbacks(state.room(), stage.shape);
            transaction.fallbacks =
                if is_alone { find() } else { by_shape.entry(stage.shape).or_insert_with(find).clone() };
        }
    }

    /// Whether it should be woken when room is freed.
    pub fn is_waiting(&self) -> bool {
        self.backlog.line_count() > 0
    }

    /// Whether it has learnt something since it last decided.
    pub fn has_news(&self) -> bool {
        self.has_news
    }

    /// When to run a round even if nothing happens.
    pub fn next_deadline(&self, now: Time) -> Option<Time> {
        let starves = |line: &Line| Some(line.last_progress + PATIENCE).filter(|starves| *starves > now);
        let lines = self.backlog.visited().filter_map(|line| line.rests_until().or_else(|| starves(line)));
        let others = [self.is_waiting().then_some(self.next_sweep), self.backlog.claimants.next_deadline()];
        self.resting_until.or_else(|| lines.chain(others.into_iter().flatten()).min())
    }

    /// When a task that stands in its way will have run long enough to be evicted, or one of its own stops waiting for
    /// better hardware. Its other deadlines come soon, or only renew things.
    pub fn next_turning_point(&self) -> Option<Time> {
        let eviction = self.backlog.claimants.next_expected();
        if self.affinity.as_ref().is_none_or(|affinity| !affinity.matters()) {
            return eviction;
        }
        let gives_up =
            |line: &Line| if let Some(Wait::Unsuited(until)) = line.wait { Some(until) } else { None };
        self.backlog.visited().filter_map(gives_up).chain(eviction).min()
    }

    pub fn take_incidents(&mut self) -> Incidents {
        std::mem::take(&mut self.incidents)
    }

    /// Why the waiting tasks of a stage have not started, as of the last round. `None` if it is not this thread's.
    pub fn explain(&self, stage: StageId, now: Time) -> Option<Explanation> {
        let job = self.state().job(stage.job)?;
        if self.resting_until.is_some() {
            let detail = format!(
                "the policy of scheduler {:?} failed in its last round; see the server's log",
                self.seating.spec.name
            );
            return Some(Explanation { reason: Reason::PolicyFailed, detail });
        }
        let wait = self.backlog.line_of(stage, job.gang).and_then(|line| {
            let lines = self.backlog.user(job.account);
            let own = self.backlog.line(line).wait.as_ref().filter(|_| lines.visited.contains(&line));
            let is_current = lines.is_walked || self.backlog.turns.is_asleep(job.account);
            let limit = || self.state().room().within_limits(&job.ask(stage.stage, now)).err();
            let found = own.or(lines.rest.as_ref()).filter(|_| is_current).cloned();
            found.or_else(|| self.was_full.then(|| limit().map_or(Wait::NoRoom, Wait::Limit)))
        });
        Some(explain_wait(self.state(), job, stage.stage, wait.as_ref(), self.chooser.heeds_load(), now))
    }
}

fn least_in_cell(state: &State) -> [i64; 3] {
    state.room().shapes().iter().fold([i64::MAX; 3], |least, shape| lesser(least, shape))
}

fn lesser([cpu, memory, gpu]: [i64; 3], Shape { demand, .. }: &Shape) -> [i64; 3] {
    [cpu.min(demand.cpu.0), memory.min(demand.memory.0), gpu.min(demand.gpu.0)]
}

/// What brings a replica up to date.
pub enum Update {
    Batches(Vec<std::sync::Arc<Batch>>),
    Copy(Box<Replica>, Vec<(AttemptId, Tenant)>),
}
