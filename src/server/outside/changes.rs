//! Which nodes and jobs have changed since each version that an outside scheduler was given.
//!
//! An answer holds those as they are now, so its size follows what has changed and not how often.

use std::collections::VecDeque;

use ohm_cellstate::{Change, JobId, Name, NodeId, Presence, SchedulerId, State, Version};
use ohm_schedulers::pool::Follower;
use rustc_hash::FxHashSet;

/// Enough for an answer that is lost, and for a second reader.
const VERSIONS_KEPT: usize = 16;
/// Finished jobs and removed nodes would add up for ever after a process has stopped reading.
const MOST_REMEMBERED: usize = 100_000;

#[derive(Default)]
pub struct Touched {
    pub nodes: FxHashSet<NodeId>,
    /// By name, since another node may have the id by now.
    pub removed: FxHashSet<Name>,
    pub jobs: FxHashSet<JobId>,
}

pub struct Changes {
    scheduler: SchedulerId,
    /// Each with what was touched between it and the next.
    given: VecDeque<(Version, Touched)>,
}

impl Changes {
    pub fn new(scheduler: SchedulerId) -> Self {
        Self { scheduler, given: VecDeque::new() }
    }

    pub fn note_given(&mut self, version: Version) {
        if !self.knows(version) {
            self.given.drain(..(self.given.len() + 1).saturating_sub(VERSIONS_KEPT));
            self.given.push_back((version, Touched::default()));
        }
    }

    pub fn knows(&self, version: Version) -> bool {
        self.given.iter().any(|(given, _)| *given == version)
    }

    pub fn since(&self, version: Version) -> Option<Touched> {
        let first = self.given.iter().position(|(given, _)| *given == version)?;
        let mut all = Touched::default();
        for (_, touched) in self.given.range(first..) {
            all.nodes.extend(&touched.nodes);
            all.removed.extend(touched.removed.iter().cloned());
            all.jobs.extend(&touched.jobs);
        }
        Some(all)
    }
}

impl Follower for Changes {
    fn observe(&mut self, run: &[Change], before: &State) {
        let Some((_, touched)) = self.given.back_mut() else { return };
        touched.nodes.extend(run.iter().filter_map(node_of));
        let is_own = |job: &JobId| before.job(*job).is_some();
        match &run[0] {
            Change::NodeSet { spec, status, .. } if status.presence == Presence::Removed => {
                touched.removed.insert(spec.name.clone());
            }
            Change::JobAdded(job) if before.layout().queue(job.queue).scheduler == Some(self.scheduler) => {
                touched.jobs.insert(job.id);
            }
            Change::Held { stage, .. } => touched.jobs.extend(Some(stage.job).filter(is_own)),
            other => touched.jobs.extend(other.job().filter(is_own)),
        }
        if touched.jobs.len() + touched.removed.len() > MOST_REMEMBERED {
            self.restart();
        }
    }

    fn restart(&mut self) {
        self.given.clear();
    }
}

fn node_of(change: &Change) -> Option<NodeId> {
    match change {
        Change::Placed(placement) | Change::Promoted(placement) => Some(placement.charge.node),
        Change::Ended(ending) => Some(ending.charge.node),
        Change::Occupied { charge, .. } | Change::Vacated { charge, .. } => Some(charge.node),
        Change::NodeSet { node, .. } => Some(*node),
        _ => None,
    }
}
