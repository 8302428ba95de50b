//! Facts and orders about nodes: joining, leaving, cordons, and work that the cell did not place.

use std::sync::Arc;

use super::{Cell, NodeVersion, Rejected, Timer};
use crate::limits::{MAX_CELL_TOTAL, MAX_NAMED_KINDS, MAX_NODES};
use crate::{
    Admission, Attempt, AttemptId, Change, Exit, JobId, Load, Misconduct, NodeId, NodeSpec, NodeStatus,
    OccupantId, OnDisconnect, Presence, Rules, SetAside, Shape, Span, StopReason, did_you_mean,
};

/// A node is set aside once tasks of this many jobs have failed on it and then succeeded elsewhere.
const JOBS_TO_SET_ASIDE: usize = 3;
const SET_ASIDE_FOR: Span = Span::from_secs(300);

impl Cell {
    pub fn find_node(&self, name: &str) -> Option<NodeId> {
        self.node_ids.get(name).copied()
    }

    pub fn node_id(&self, name: &str) -> Result<NodeId, Rejected> {
        self.find_node(name).ok_or_else(|| {
            let hint =
                did_you_mean(name, self.state.room.nodes().take(1000).map(|(_, node)| &*node.spec.name));
            Rejected::NotFound(format!("there is no node {name:?}{hint}"))
        })
    }

    /// A node has connected, or describes itself anew. If it has shrunk it may be overfull, and takes nothing more.
    pub fn join(&mut self, spec: NodeSpec) -> Result<NodeId, Rejected> {
        spec.validate().map_err(|fault| fault.within(format_args!("node {:?}", spec.name)))?;
        let room = &self.state.room;
        let new_kinds =
            spec.capacity.named().iter().filter(|(name, _)| room.named_kinds().all(|own| own != name));
        if room.named_kinds().count() + new_kinds.count() > MAX_NAMED_KINDS {
            return Err(Rejected::Full(format!(
                "the cell may have {MAX_NAMED_KINDS} kinds of named resource"
            )));
        }
        if let Some((resource, _)) =
            spec.capacity.iter().find(|(kind, _)| room.ledger.capacity().get(kind) > MAX_CELL_TOTAL)
        {
            return Err(Rejected::Full(format!("the cell has as much {resource} as it can count")));
        }
        let (node, status) = match self.node_ids.get(&spec.name) {
            Some(node) => (*node, room.node(*node).status),
            None if self.node_ids.len() >= MAX_NODES => {
                return Err(Rejected::Full(format!("the cell has {MAX_NODES} nodes")));
            }
            None => {
                (self.vacant_nodes.pop().unwrap_or(NodeId::from_index(room.node_slots())), NodeStatus::ABSENT)
            }
        };
        self.node_ids.insert(spec.name.clone(), node);
        self.joined.push(node);
        self.set_node(node, Arc::new(spec), NodeStatus { presence: Presence::Connected, ..status });
        Ok(node)
    }

    /// The node is out of touch. It gets no new work, and its attempts are taken to run on.
    pub fn disconnect(&mut self, node: NodeId) {
        if self.state.room.node(node).status.presence == Presence::Connected {
            self.mark(node, |status| status.presence = Presence::Disconnected);
        }
    }

    /// The node's lease has run out, so its attempts have stopped, but for those that were told to carry on.
    pub fn lose(&mut self, node: NodeId) {
        self.mark(node, |status| status.presence = Presence::Lost);
        // A queued one too may have started, unseen.
        let has_stopped = |attempt: &Attempt, rules: &Rules| {
            rules.on_disconnect == OnDisconnect::Stop || attempt.stop == Some(StopReason::Cancelled)
        };
        for id in self.select_attempts(node, has_stopped) {
            self.end(id, Exit::Lost.into());
        }
    }

    /// The node is gone for good, with everything on it.
    pub fn remove(&mut self, node: NodeId) {
        if self.state.room.node(node).status.presence == Presence::Removed {
            return;
        }
        self.mark(node, |status| *status = NodeStatus::ABSENT);
        for id in self.select_attempts(node, |_, _| true) {
            self.end(id, Exit::Lost.into());
        }
        let occupants = self.state.occupants.iter().filter(|(_, charge)| charge.node == node);
        for id in Vec::from_iter(occupants.map(|(id, _)| *id)) {
            self.vacate(id);
        }
        self.node_ids.remove(&self.state.room.node(node).spec.name);
        self.blame.remove(&node);
        self.watches.remove(&node);
        self.emit(Change::Strained { node, strain: Default::default() });
        self.vacant_nodes.push(node);
    }

    pub fn report_load(&mut self, node: NodeId, load: Load) {
        if let Some(strain) =
            self.watches.entry(node).or_default().note(load, self.state.room.node(node).strain)
        {
            self.emit(Change::Strained { node, strain });
        }
    }

    pub fn cordon(&mut self, node: NodeId) {
        self.close(node, |status| status.admission = Admission::Cordoned);
    }

    /// Moves services away and lets batch tasks finish; with `force`, requeues those too.
    pub fn drain(&mut self, node: NodeId, force: bool) {
        self.close(node, |status| status.admission = Admission::Draining);
        for id in self.select_attempts(node, |_, rules| force || rules.is_service()) {
            self.stop_with_gang(id, StopReason::Drained);
        }
    }

    pub fn resume(&mut self, node: NodeId) {
        self.blame.remove(&node);
        self.mark(node, |status| (status.admission, status.set_aside) = (Admission::Open, None));
    }

    /// Charges a node for work that the cell cannot refuse, whether it fits or not.
    pub fn occupy(&mut self, node: NodeId, shape: Shape) -> OccupantId {
        let shape = self.use_shape(&Arc::new(shape));
        let id = OccupantId(self.state.issued.occupant + 1);
        self.emit(Change::Occupied { id, charge: self.state.room.charge_for(shape, node) });
        self.move_version(node);
        id
    }

    pub fn vacate(&mut self, id: OccupantId) {
        if let Some(charge) = self.state.occupants.get(&id).copied() {
            self.emit(Change::Vacated { id, charge });
            self.release_shape(charge.shape);
        }
    }

    /// A task has succeeded on `node`. If it failed on another before, that one was probably at fault.
    /// A job that fails everywhere so counts against no node.
    #[inline]
    pub(super) fn note_success(&mut self, node: NodeId, failed_on: Option<NodeId>, job: JobId) {
        if !self.blame.is_empty() {
            self.blame.remove(&node);
        }
        if let Some(suspect) = failed_on.filter(|suspect| *suspect != node) {
            self.blame_node(suspect, job);
        }
    }

    fn blame_node(&mut self, node: NodeId, job: JobId) {
        let jobs = self.blame.entry(node).or_default();
        if !jobs.contains(&job) {
            jobs.push(job);
        }
        if jobs.len() >= JOBS_TO_SET_ASIDE {
            self.blame.remove(&node);
            self.set_aside(node, Misconduct::TasksFailed, SET_ASIDE_FOR);
        }
    }

    pub(super) fn set_aside(&mut self, node: NodeId, cause: Misconduct, span: Span) {
        let (status, until) = (self.state.room.node(node).status, self.now() + span);
        if status.is_member() && status.set_aside.is_none_or(|earlier| earlier.until < until) {
            self.timers.insert((until, Timer::SetAside(node)));
            self.close(node, |status| status.set_aside = Some(SetAside { until, cause }));
        }
    }

    pub(super) fn end_set_aside(&mut self, node: NodeId) {
        if self.state.room.node(node).status.set_aside.is_some_and(|aside| aside.until <= self.now()) {
            self.mark(node, |status| status.set_aside = None);
        }
    }

    /// Marks a node so that it takes no new work, which includes what is queued on it.
    fn close(&mut self, node: NodeId, edit: impl FnOnce(&mut NodeStatus)) {
        self.mark(node, edit);
        for id in self.select_attempts(node, |attempt, _| attempt.is_queued) {
            self.stop(id, StopReason::Withdrawn);
        }
    }

    pub(super) fn mark(&mut self, id: NodeId, edit: impl FnOnce(&mut NodeStatus)) {
        let node = self.state.room.node(id);
        let mut status = node.status;
        edit(&mut status);
        if status != node.status && node.status.presence != Presence::Removed {
            self.set_node(id, node.spec.clone(), status);
        }
    }

    fn set_node(&mut self, node: NodeId, spec: Arc<NodeSpec>, status: NodeStatus) {
        self.emit(Change::NodeSet { node, spec, status });
        self.move_version(node);
    }

    fn move_version(&mut self, node: NodeId) {
        self.node_versions.resize(self.state.room.node_slots(), Default::default());
        self.node_versions[node.index()] = NodeVersion { version: self.state.version, placer: None };
    }

    /// Oldest first, so that the order does not depend on the history of the node's list.
    fn select_attempts(&self, node: NodeId, wanted: impl Fn(&Attempt, &Rules) -> bool) -> Vec<AttemptId> {
        let rules = |attempt: &Attempt| &self.job(attempt.task.job).stage(attempt.task.stage).spec.rules;
        let attempts = self.state.attempts_on(node).filter(|attempt| wanted(attempt, rules(attempt)));
        let mut ids: Vec<_> = attempts.map(|attempt| attempt.id).collect();
        ids.sort_unstable();
        ids
    }
}
