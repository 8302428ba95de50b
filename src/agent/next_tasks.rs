//! The short queues of tasks that wait on a node for the room of another task of their stage.

use std::collections::VecDeque;
use std::sync::Arc;

use ohm_cellstate::{AttemptId, Exit, NodeId, Span, StageId, Time};
use rustc_hash::FxHashMap;

use crate::protocol::{StageLaunch, TaskLaunch};

/// A task that has waited this long goes back: its predecessors are not short after all, and another node may be idle.
const PATIENCE: Span = Span::from_secs(1);

#[derive(Clone, Debug)]
pub struct Assignment {
    pub stage: Arc<StageLaunch>,
    pub task: TaskLaunch,
}

impl Assignment {
    fn lane(&self) -> (NodeId, StageId) {
        (self.task.node, self.stage.id)
    }
}

#[derive(Default)]
struct Lane {
    running: usize,
    queue: VecDeque<(Time, Assignment)>,
}

#[derive(Default)]
pub struct NextTasks {
    lanes: FxHashMap<(NodeId, StageId), Lane>,
    queued: usize,
    returned: Vec<AttemptId>,
}

impl NextTasks {
    /// Gives the assignment back if it is to start now.
    pub fn accept(&mut self, assignment: Assignment, now: Time) -> Option<Assignment> {
        if !assignment.task.is_queued {
            self.lanes.entry(assignment.lane()).or_default().running += 1;
            return Some(assignment);
        }
        match self.lanes.get_mut(&assignment.lane()) {
            Some(lane) => {
                lane.queue.push_back((now + PATIENCE, assignment));
                self.queued += 1;
            }
            None => self.returned.push(assignment.task.attempt),
        }
        None
    }

    /// The task that takes over the room, and the GPUs, of one that has ended.
    /// Room that was taken from its task, by a stop or a fault of the node, goes back to the cell.
    pub fn succeed(&mut self, ended: &Assignment, exit: &Exit) -> Option<Assignment> {
        let lane = self.lanes.get_mut(&ended.lane())?;
        if let Some((_, mut next)) = lane.queue.pop_front_if(|_| matches!(exit, Exit::Code(_))) {
            self.queued -= 1;
            next.task.devices = ended.task.devices;
            return Some(next);
        }
        lane.running -= 1;
        if lane.running == 0 {
            self.queued -= lane.queue.len();
            self.returned.extend(lane.queue.iter().map(|(_, queued)| queued.task.attempt));
            self.lanes.remove(&ended.lane());
        }
        None
    }

    /// Hands back the queued tasks that `is_unwanted` picks, given when each runs out of patience.
    pub fn hand_back(&mut self, is_unwanted: impl Fn(Time, AttemptId) -> bool) {
        let before = self.returned.len();
        for lane in self.lanes.values_mut().take_while(|_| self.queued > 0) {
            lane.queue.retain(|(due, queued)| {
                let is_unwanted = is_unwanted(*due, queued.task.attempt);
                self.returned.extend(is_unwanted.then_some(queued.task.attempt));
                !is_unwanted
            });
        }
        self.queued -= self.returned.len() - before;
    }

    pub fn is_empty(&self) -> bool {
        self.queued == 0
    }

    /// The attempts that will never start here, to be reported as returned.
    pub fn take_returned(&mut self) -> Vec<AttemptId> {
        std::mem::take(&mut self.returned)
    }
}
