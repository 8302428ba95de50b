//! The short queues of tasks that wait on a node for the room of another task of their stage.

use std::collections::VecDeque;
use std::sync::Arc;

use ohm_cellstate::{AttemptId, Exit, NodeId, Span, StageId, Time};
use rustc_hash::{FxHashMap, FxHashSet};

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
    /// A lane may still list one that has been withdrawn from here.
    queued: FxHashSet<AttemptId>,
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
                self.queued.insert(assignment.task.attempt);
                lane.queue.push_back((now + PATIENCE, assignment));
            }
            None => self.returned.push(assignment.task.attempt),
        }
        None
    }

    /// The task that takes over the room, and the GPUs, of one that has ended.
    /// Room that was taken from its task, by a stop or a fault of the node, goes back to the cell.
    pub fn succeed(&mut self, ended: &Assignment, exit: &Exit) -> Option<Assignment> {
        let lane = self.lanes.get_mut(&ended.lane())?;
        while let Some((_, mut next)) = lane.queue.pop_front_if(|_| matches!(exit, Exit::Code(_))) {
            if self.queued.remove(&next.task.attempt) {
                next.task.devices = ended.task.devices;
                return Some(next);
            }
        }
        lane.running -= 1;
        if lane.running == 0 {
            let orphans = self.lanes.remove(&ended.lane())?.queue;
            orphans.iter().for_each(|(_, orphan)| self.withdraw(orphan.task.attempt));
        }
        None
    }

    pub fn withdraw(&mut self, attempt: AttemptId) {
        self.returned.extend(self.queued.take(&attempt));
    }

    pub fn hand_back_overdue(&mut self, now: Time) {
        for lane in self.lanes.values_mut().take(if self.queued.is_empty() { 0 } else { usize::MAX }) {
            while let Some((_, overdue)) = lane.queue.pop_front_if(|(due, _)| *due <= now) {
                self.returned.extend(self.queued.take(&overdue.task.attempt));
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.queued.is_empty()
    }

    /// The attempts that will never start here, to be reported as returned.
    pub fn take_returned(&mut self) -> Vec<AttemptId> {
        std::mem::take(&mut self.returned)
    }
}
