//! Asking for room to be kept for a job that cannot start.

use ohm_cellstate::{HoldRequest, QueueId, StageId, Transaction};

use super::Round;
use crate::LineId;
use crate::line::Kind;
use crate::scheduler::PATIENCE;

/// Holds cost every placement in the cell a check, so one thread may not take them all.
const HOLDS_PER_THREAD: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holding {
    InForce,
    /// It is in this round's proposal. The next round knows when it starts, and so what may pass it.
    Requested,
    Impossible,
}

impl Round<'_> {
    /// Whether no other waiting task could start where the line's cannot, so that none can overtake it.
    pub fn is_smallest(&self, line: LineId) -> bool {
        let least = self.backlog.least_demand();
        self.asks_at_most(line, least.columns())
    }

    fn asks_at_most(&self, line: LineId, least: [i64; 3]) -> bool {
        let (line, room) = (self.line(line), self.state().room());
        let shape = room.shape(line.shape());
        let is_plain =
            shape.demand.named().is_empty() && shape.max_per_node.is_none() && shape.rule_tag.is_none();
        let is_single =
            line.likeness.kind == Kind::Tasks || line.head().is_some_and(|head| !self.job(head.stage).gang);
        is_plain
            && is_single
            && !room.is_choosy(line.shape())
            && (0..3).all(|at| line.demand[at] <= least[at])
    }

    /// Whether the line's first job has a hold that this round has not used up.
    pub fn is_held(&self, line: LineId) -> bool {
        let is_held = |stage| self.state().room().hold(stage).is_some() && !self.backlog.has_drafted(stage);
        self.line(line).head().is_some_and(|head| is_held(head.stage))
    }

    /// Wants a hold for the first job of a blocked line. One that no round wants any more is given up.
    pub fn hold(&mut self, line: LineId) -> Holding {
        if !self.line(line).is_at_user_limit() {
            self.outrank_holds(line);
        }
        self.want_hold(line);
        match self.line(line).head().is_some_and(|head| self.plan.holds.contains(&head.stage)) {
            true if self.is_held(line) => Holding::InForce,
            true => Holding::Requested,
            false => Holding::Impossible,
        }
    }

    /// A job that has starved keeps its hold until it starts. Whose turn it is changes as the room drains, and a hold
    /// that followed that would give the room away each time.
    pub(crate) fn keep_holds(&mut self, held: &[StageId]) {
        for stage in held {
            let is_starving = |line: &LineId| {
                (self.line(*line).is_starving(self.now) || self.tasks_behind(*line) > 0)
                    && self.is_held(*line)
            };
            if let Some(line) = self.backlog.line_of(*stage, false).filter(is_starving) {
                self.want_hold(line);
            }
        }
    }

    /// Remembers a starving line that has had its turn in vain.
    #[inline]
    pub(super) fn note_passed(&mut self, id: LineId) {
        let line = self.line(id);
        if line.is_starving(self.now)
            && line.is_blocked()
            && !self.walk.is_rehearsal
            && self.plan.passed.len() < HOLDS_PER_THREAD
        {
            self.plan.passed.push((id, self.replica.drafted().len()));
        }
    }

    /// The rehearsal may never come to such a line, if its user's turn always goes to their smaller tasks.
    pub(crate) fn hold_for_the_overtaken(&mut self) {
        for (line, drafted) in std::mem::take(&mut self.plan.passed) {
            if drafted < self.replica.drafted().len() {
                self.hold_if_starving(line);
            }
        }
    }

    /// One at a time in each queue.
    pub(super) fn hold_if_starving(&mut self, id: LineId) {
        let is_taken = self.outrank_holds(id);
        let needs_none = || !self.has_rival && self.asks_at_most(id, self.least_in_cell);
        let is_starving =
            || self.line(id).is_starving(self.now) && !needs_none() || self.tasks_behind(id) > 0;
        if !is_taken && self.line(id).rests_until().is_none() && is_starving() {
            self.want_hold(id);
        }
    }

    /// A queue of large tasks can keep starting them in the room of its own, and yet never reach its share, since what
    /// others free is too small. This is how many it lacks beside a queue that is being served, once it has waited long.
    pub(super) fn tasks_behind(&self, id: LineId) -> u32 {
        let (line, room) = (self.line(id), self.state().room());
        if self.now < line.formed + PATIENCE
            || self.asks_at_most(id, self.least_in_cell)
            || line.head().is_none_or(|head| self.job(head.stage).gang)
        {
            return 0;
        }
        let behind = |other: &QueueId| {
            room.ledger().tasks_behind(line.queue(), *other, &room.shape(line.shape()).demand)
        };
        self.served.iter().filter(|other| **other != QueueId::ROOT).map(behind).max().unwrap_or(0)
    }

    /// Gives up the holds in the line's queue that are for a lower priority, and says whether any other is left.
    fn outrank_holds(&mut self, line: LineId) -> bool {
        let Some(head) = self.line(line).head().filter(|_| !self.plan.holds.is_empty()) else { return false };
        let (state, mut is_any_left) = (self.replica.state(), false);
        let jobs = |stage: &StageId| {
            state.job(stage.job).zip(state.job(head.stage.job)).filter(|(a, b)| a.queue == b.queue)
        };
        self.plan.holds.retain(|stage| {
            let is_kept = jobs(stage).map(|(holder, job)| holder.priority >= job.priority);
            is_any_left |= is_kept == Some(true);
            is_kept != Some(false)
        });
        is_any_left
    }

    fn want_hold(&mut self, line: LineId) {
        let Some(stage) = self.line(line).head().map(|head| head.stage) else { return };
        if self.plan.holds.contains(&stage)
            || self.now < self.line(line).unholdable_until
            || self.plan.holds.len() >= HOLDS_PER_THREAD
        {
            return;
        }
        self.plan.holds.push(stage);
        if !self.is_held(line) || self.is_sweep {
            let job = self.job(stage);
            let extra = self.tasks_behind(line);
            let tasks = if job.gang { job.ready_tasks(stage.stage) } else { extra.max(1) };
            let nodes =
                self.chooser.hold_nodes(self.replica.state().room(), self.backlog.line(line).shape(), tasks);
            self.request_hold(stage, HoldRequest { nodes, extra, ..HoldRequest::default() });
        }
    }

    /// After the claims so far, so that it is planned around them and not ended by one of its own stage.
    pub(crate) fn request_hold(&mut self, stage: StageId, request: HoldRequest) {
        let hold = Some(Box::new(HoldRequest { stage: stage.stage, ..request }));
        self.plan.transactions.push(Transaction { job: stage.job, hold, ..Transaction::default() });
    }
}
