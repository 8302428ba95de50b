//! When and where waiting work will start: the real schedulers run on a copy of the cell, in virtual time.
//!
//! Nothing more is submitted, no task fails, and each lasts as long as holds expect it to.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};

use ohm_cellstate::{
    AttemptId, Cell, Change, Exit, Invalid, JobId, Name, Placement, QueueId, Span, StageId, Target, Time,
};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::{Lineup, Reason, Scheduler, explain_unplaceable};

/// Longer than any back-off, and than a node is set aside for. After this long with no end in sight, none will come.
const QUIET: Span = Span::from_secs(600);

#[derive(Clone, Debug, PartialEq)]
pub enum Outlook {
    Starts(ExpectedStart),
    /// It was still waiting at this time, when the forecast had to stop.
    After(Time),
    /// Not unless the cell changes; with the cause, if its scheduler knows one.
    Never(Option<String>),
    /// This scheduler, an outside process, decides.
    UpTo(Name),
}

#[derive(Clone, Debug, PartialEq)]
pub struct ExpectedStart {
    pub at: Time,
    /// From 1, in the order in which the waiting jobs of its queue get their next task.
    pub position: usize,
    /// How many tasks start on each node at that moment.
    pub nodes: BTreeMap<Name, u32>,
    /// Before it, tasks end of whose duration nothing is known.
    pub is_guess: bool,
}

/// The outlook for the next tasks of each target; no two may be of one job. `cell` is a [fork](Cell::fork).
pub fn forecast(
    mut cell: Cell,
    lineup: &Lineup,
    targets: &[Target],
    mut may_go_on: impl FnMut() -> bool,
) -> Result<Vec<Outlook>, Invalid> {
    let seatings = lineup.install(&mut cell)?;
    cell.seal();
    let mut run = Run {
        schedulers: seatings.into_iter().map(|seating| Scheduler::new(seating, &cell)).collect(),
        awaited: targets.iter().map(|target| (target.job, *target)).collect(),
        last_end: cell.now(),
        cell,
        ..Run::default()
    };
    targets.iter().for_each(|target| run.rule_out(*target));
    Vec::from_iter(run.cell.state().attempts().map(|attempt| attempt.id))
        .into_iter()
        .for_each(|attempt| run.expect_end(attempt));
    let is_over = loop {
        if !may_go_on() {
            break false;
        }
        if !run.take_turns() && !run.move_on() {
            break true;
        }
    };
    let outlook = |target: &Target| match run.outlooks.remove(&target.job) {
        Some(outlook) => outlook,
        None if is_over => Outlook::Never(run.cause(*target)),
        None => Outlook::After(run.cell.now()),
    };
    Ok(targets.iter().map(outlook).collect())
}

#[derive(Default)]
struct Run {
    cell: Cell,
    schedulers: Vec<Scheduler>,
    ends: BinaryHeap<Reverse<(Time, AttemptId)>>,
    last_end: Time,
    has_guessed: bool,
    /// The jobs that have started a task.
    served: FxHashMap<QueueId, FxHashSet<JobId>>,
    /// One that has started stays until the time moves on, so that all its nodes are seen.
    awaited: FxHashMap<JobId, Target>,
    starting: Vec<JobId>,
    outlooks: FxHashMap<JobId, Outlook>,
}

impl Run {
    fn waiting_stages(&self, target: Target) -> impl Iterator<Item = StageId> {
        let job = self.cell.state().job(target.job);
        job.into_iter()
            .flat_map(move |job| target.stages(job).filter(|id| job.stage(id.stage).counts().pending > 0))
    }

    /// Spares running the whole backlog for work that no node could hold, or that only a stand-in would place.
    fn rule_out(&mut self, target: Target) {
        let state = self.cell.state();
        let cause = |id: StageId| explain_unplaceable(state, state.job(id.job)?, id.stage);
        let causes = self.waiting_stages(target).map(cause).collect::<Option<Vec<_>>>();
        let outside = || {
            let own = state.layout().queue(state.job(target.job)?.queue).scheduler?;
            let seating =
                self.schedulers.iter().map(Scheduler::seating).find(|one| one.id.scheduler == own)?;
            seating.spec.is_outside().then(|| Outlook::UpTo(seating.spec.name.clone()))
        };
        if let Some(outlook) = causes.map(|causes| Outlook::Never(causes.into_iter().next())).or_else(outside)
        {
            self.outlooks.insert(target.job, outlook);
            self.awaited.remove(&target.job);
        }
    }

    fn cause(&self, target: Target) -> Option<String> {
        let now = self.cell.now();
        self.waiting_stages(target)
            .flat_map(|stage| self.schedulers.iter().filter_map(move |thread| thread.explain(stage, now)))
            .find(|explanation| explanation.reason != Reason::Undecided)
            .map(|explanation| explanation.detail)
    }

    fn expect_end(&mut self, id: AttemptId) {
        let Some(attempt) = self.cell.state().attempt(id) else { return };
        let is_leaving = attempt.is_queued || attempt.stop.is_some();
        let end = if is_leaving { Some(self.cell.now()) } else { self.cell.expected_end(attempt) };
        self.ends.extend(end.map(|end| Reverse((end, id))));
    }

    /// Gives a round to each thread that has news, and says whether any had.
    fn take_turns(&mut self) -> bool {
        let mut has_decided = false;
        for thread in 0..self.schedulers.len() {
            self.schedulers[thread].catch_up_with(&self.cell);
            if self.schedulers[thread].has_news() {
                self.run_round(thread);
                has_decided = true;
            }
        }
        has_decided
    }

    fn run_round(&mut self, thread: usize) {
        let now = self.cell.now();
        self.schedulers[thread].catch_up_with(&self.cell);
        let proposal = self.schedulers[thread].decide(now);
        let receipt = self.cell.commit(&proposal);
        self.seal();
        self.schedulers[thread].catch_up_with(&self.cell);
        self.schedulers[thread].hear(&proposal, &receipt, now);
    }

    /// Goes to the next moment at which something is due, and says whether there is still something to learn.
    fn move_on(&mut self) -> bool {
        self.starting.drain(..).for_each(|job| _ = self.awaited.remove(&job));
        let now = self.cell.now();
        let deadlines = Vec::from_iter(self.schedulers.iter().map(|thread| thread.next_deadline(now)));
        let end = self.ends.peek().map(|Reverse((end, _))| *end);
        let turning_point = self.schedulers.iter().filter_map(Scheduler::next_turning_point).min();
        let next = deadlines.iter().copied().chain([end, self.cell.next_deadline()]).flatten().min();
        let is_needed = |next: &Time| {
            !self.awaited.is_empty() && (end.or(turning_point).is_some() || *next < self.last_end + QUIET)
        };
        let Some(next) = next.filter(is_needed) else { return false };
        self.cell.advance(next);
        while let Some(&Reverse((_, id))) = self.ends.peek().filter(|Reverse((end, _))| *end <= next) {
            self.ends.pop();
            self.end(id);
        }
        self.seal();
        for (thread, deadline) in deadlines.into_iter().enumerate() {
            if deadline.is_some_and(|deadline| deadline <= next) {
                self.run_round(thread);
            }
        }
        true
    }

    fn end(&mut self, id: AttemptId) {
        let state = self.cell.state();
        let Some(attempt) = state.attempt(id) else { return };
        let is_unknown = state.job(attempt.task.job).is_some_and(|job| {
            job.stage(attempt.task.stage).spec.rules.time_limit.is_none()
                && state.known_timing(job, attempt.task.stage).is_none()
        });
        let exit = match attempt.stop {
            _ if attempt.is_queued => Exit::Returned,
            Some(_) => Exit::Stopped,
            None => Exit::SUCCESS,
        };
        self.has_guessed |= is_unknown && exit == Exit::SUCCESS;
        self.last_end = self.cell.now();
        self.cell.end(id, exit.into());
    }

    fn seal(&mut self) {
        let (batch, _) = self.cell.seal();
        for change in batch.iter().flat_map(|batch| &batch.changes) {
            match change {
                Change::Placed(placement) => self.note_start(placement),
                Change::Stopping { attempt, .. } => self.expect_end(*attempt),
                _ => {}
            }
        }
    }

    fn note_start(&mut self, placement: &Placement) {
        self.expect_end(placement.attempt);
        let (task, room) = (placement.task, self.cell.state().room());
        let served = self.served.entry(room.ledger().account(placement.account).queue).or_default();
        served.insert(task.job);
        if !self.awaited.get(&task.job).is_some_and(|target| target.covers(task)) {
            return;
        }
        let outlook = self.outlooks.entry(task.job).or_insert_with(|| {
            self.starting.push(task.job);
            Outlook::Starts(ExpectedStart {
                at: self.cell.now(),
                position: served.len(),
                nodes: BTreeMap::new(),
                is_guess: self.has_guessed,
            })
        });
        if let Outlook::Starts(start) = outlook {
            *start.nodes.entry(room.node(placement.charge.node).spec.name.clone()).or_default() += 1;
        }
    }
}
