//! Queues the next tasks of a stage on the nodes that run it, when they are so short that a trip to the server
//! and its disk between two of them would cost as much as they do.
//!
//! A queued attempt has no room of its own. It starts in the room of a task of its own stage that ends on its
//! node, so neither the node nor the queue ledger can go over.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use super::Cell;
use super::commit::Grant;
use crate::{Attempt, AttemptId, Change, Exit, NodeId, Placement, Report, Span, StageId, Start, Time};

/// Tasks that take longer gain too little.
const SHORT_TASK: Span = Span::from_millis(100);
/// How much work to keep queued behind each running task.
const QUEUED_WORK: Span = Span::from_millis(50);
const MOST_PER_RUNNING_TASK: i64 = 64;
/// While anything else waits, room goes back to the schedulers this long after they gave it.
const TURN: Span = Span::from_millis(250);

#[derive(Debug, Default)]
pub(super) struct Paces {
    stages: FxHashMap<StageId, Pace>,
    /// The queues that may need topping up.
    due: BTreeSet<(NodeId, StageId)>,
}

#[derive(Debug)]
struct Pace {
    mean: Span,
    turn_began: FxHashMap<NodeId, Time>,
}

impl Paces {
    #[inline]
    pub fn note_fresh_room(&mut self, stage: StageId, node: NodeId, now: Time) {
        if !self.stages.is_empty()
            && let Some(pace) = self.stages.get_mut(&stage).filter(|pace| pace.mean < SHORT_TASK)
        {
            pace.turn_began.insert(node, now);
            self.due.insert((node, stage));
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.stages.is_empty()
    }

    pub fn forget(&mut self, stage: StageId) {
        self.stages.remove(&stage);
    }

    fn learn(&mut self, stage: StageId, run_time: Span) {
        let pace = self
            .stages
            .entry(stage)
            .or_insert_with(|| Pace { mean: run_time, turn_began: Default::default() });
        pace.mean.0 += (run_time.0 - pace.mean.0) / 4;
    }
}

impl Cell {
    /// [`Cell::end`] for nodes that can queue tasks. `successor` is the queued attempt that took over the room.
    pub fn hand_over(&mut self, id: AttemptId, report: Report, successor: Option<AttemptId>) {
        let Some(&Attempt { task, charge, is_queued, .. }) = self.state.attempt(id) else { return };
        let stage = task.stage_id();
        // Failures teach nothing: a broken node fails quickly, and must not be fed more for it.
        if report.exit == Exit::SUCCESS && !self.job(task.job).stage(task.stage).waiting.is_empty() {
            self.paces.learn(stage, report.usage.run_time);
            self.paces.due.insert((charge.node, stage));
        }
        self.end(id, report);
        let follows = |next: &&Attempt| {
            next.is_queued && (next.task.stage_id(), next.charge.node) == (stage, charge.node)
        };
        if let Some(next) =
            successor.and_then(|id| self.state.attempt(id)).filter(follows).filter(|_| !is_queued)
        {
            let ask = self.job(task.job).ask(task.stage, self.now());
            self.emit(Change::Promoted(Placement {
                attempt: next.id,
                task: next.task,
                charge,
                account: ask.account,
                sure_end: ask.sure_end,
                scheduler: next.scheduler,
                start: Start::Now,
            }));
        }
    }

    pub(super) fn queue_successors(&mut self) {
        while let Some((node, stage)) = self.paces.due.pop_first() {
            let Some((Attempt { charge, scheduler, .. }, wanted)) = self.wanted_successors(node, stage)
            else {
                continue;
            };
            for _ in 0..wanted.min(self.slots.available()) {
                let job = self.job(stage.job);
                let tasks = job.stage(stage.stage);
                // A retry goes through a scheduler, which keeps it off the node where it failed.
                let Some(task) = tasks.waiting.first().filter(|task| tasks.record(*task).failed_on.is_none())
                else {
                    break;
                };
                let grant = Grant { ask: job.ask(stage.stage, self.now()), task, charge, original: None };
                let placement = self.new_placement(grant, scheduler, Start::Queued);
                self.emit(Change::Placed(placement));
            }
        }
    }

    /// A running attempt to queue behind, and how many more to queue.
    fn wanted_successors(&self, node: NodeId, id: StageId) -> Option<(Attempt, usize)> {
        let pace = self.paces.stages.get(&id).filter(|pace| pace.mean < SHORT_TASK)?;
        let job = self.state.job(id.job)?;
        let stage = job.stage(id.stage);
        let has_turn = self.state.ready_stages == 1
            || pace.turn_began.get(&node).is_some_and(|began| self.now() < *began + TURN);

        if !has_turn || !self.state.room.is_open(node) || job.gang || stage.spec.rules.is_service() {
            return None;
        }
        let here = || {
            self.state
                .attempts_on(node)
                .filter(|attempt| attempt.task.stage_id() == id && attempt.stop.is_none())
        };
        let predecessor = here().find(|attempt| !attempt.is_queued)?;
        let queued = here().filter(|attempt| attempt.is_queued).count();
        let running = here().count() - queued;
        // No more than this node's part of what is left, so that the others do not run dry first.
        let fair_part = (stage.waiting.len() + stage.queued).div_ceil(stage.running.max(1));
        let depth =
            (QUEUED_WORK.0 / pace.mean.0.max(1)).clamp(1, MOST_PER_RUNNING_TASK).min(fair_part.into());
        let target = running * depth as usize;
        // Topping up only at half makes the batches, and so the syncs, fewer.
        (queued <= target / 2).then(|| (predecessor.clone(), target - queued))
    }
}
