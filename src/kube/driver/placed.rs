//! Nodes, the pods that have one, and the bindings that give them one.

use ohm_cellstate::{Cell, Name, NodeId, Placement, Shape};

use super::pods::{Hindrance, Room, State};
use super::{Driver, PodId, reference};
use crate::kube::api::BindResult;
use crate::kube::objects::{Key, Node, Uid};

impl Driver {
    pub(super) fn set_node(&mut self, key: &Key, node: Option<Node>, cell: &mut Cell) {
        let (name, known) = (&key.name.0, cell.find_node(&key.name));
        let spec = node.map(|node| self.rules.node(&node));
        if spec.as_ref() == known.map(|id| &*cell.state().room().node(id).spec) {
            return;
        }
        let pods = self.by_node.list(name);
        // It may no longer be right for them, and to place them again costs little.
        for tracked in pods.iter().map(|id| &self.pods[id]) {
            if matches!(tracked.state, State::Assigned { is_bound: false, .. }) {
                self.writer.withdraw(&tracked.pod.meta.uid);
            }
        }
        let joined = spec.map(|spec| cell.join(spec));
        if let Some(Err(rejected)) = &joined {
            tracing::warn!("node {name} is left out: {rejected}");
        }
        match (joined, known) {
            (Some(Ok(_)), Some(_)) => {}
            (Some(Ok(_)), None) => pods.into_iter().for_each(|id| self.settle(id, cell)),
            (_, known) => {
                pods.into_iter().for_each(|id| self.assign(id, name.clone(), None, cell));
                known.into_iter().for_each(|node| cell.remove(node));
                self.rules.forget_node(name);
            }
        }
    }

    /// Charges the pod to its node, as it is now.
    pub(super) fn house(&mut self, id: PodId, name: Name, cell: &mut Cell) {
        let tracked = &self.pods[&id];
        let (shape, node) = (self.rules.placed(&tracked.pod), cell.find_node(&name));
        let is_leaving = tracked.pod.meta.is_terminating();
        let old = match &tracked.state {
            State::Assigned { node, room, .. } if *node == name => *room,
            _ => None,
        };
        let charge = old.and_then(|room| match room {
            Room::Attempt(attempt) => cell.state().attempt(attempt).map(|attempt| attempt.charge),
            Room::Occupant(occupant) => cell.state().occupant(occupant),
        });
        if charge.is_some_and(|charge| *cell.state().room().shape(charge.shape) == shape) {
            self.record_assignment(id, name, old, cell);
        } else {
            let new = node.map(|node| self.take_room(id, old, node, shape, cell));
            match (old, new) {
                (Some(Room::Attempt(old)), Some(Room::Attempt(successor))) => {
                    let job = cell.state().attempt(old).expect("only the driver ends attempts").task.job;
                    cell.replace(old, successor);
                    self.roster.note_if_finished(job, cell);
                    self.record_assignment(id, name, new, cell);
                }
                _ => self.assign(id, name, new, cell),
            }
        }
        self.cover(id, cell);
        if let Some(attempt) = self.pods[&id].attempt().filter(|_| is_leaving) {
            cell.note_leaving(attempt);
        }
    }

    /// One that changes its shape stays in its job, and so in its queue.
    fn take_room(
        &mut self,
        id: PodId,
        old: Option<Room>,
        node: NodeId,
        shape: Shape,
        cell: &mut Cell,
    ) -> Room {
        let before = self.pods[&id].attempt().filter(|_| old.is_some()).and_then(|old| {
            let stage = cell.state().attempt(old)?.task.stage_id();
            Some((stage.job, cell.state().stage(stage)?.spec.rules))
        });
        let stage =
            before.and_then(|(job, rules)| self.roster.enlist_in(job, &shape, rules, cell)).or_else(|| {
                let application = self.adoption(&self.pods[&id].pod, &shape, cell)?;
                Some(self.roster.enlist(application, cell))
            });
        match stage {
            Some(stage) => Room::Attempt(cell.adopt(stage, node)),
            None => Room::Occupant(cell.occupy(node, shape)),
        }
    }

    /// Gives up whatever the pod had in the cell before.
    fn assign(&mut self, id: PodId, node: Name, room: Option<Room>, cell: &mut Cell) {
        self.leave_cell(id, cell);
        self.record_assignment(id, node, room, cell);
    }

    pub(super) fn record_assignment(&mut self, id: PodId, node: Name, room: Option<Room>, cell: &Cell) {
        let tracked = &self.pods[&id];
        let is_bound = tracked.pod.spec.node_name.is_some()
            || matches!(tracked.state, State::Assigned { is_bound: true, .. });
        self.record(id, State::Assigned { node, is_bound, room }, cell.now());
    }

    /// A scheduler has placed one of a stage's tasks, which stands for any of its pods.
    pub(super) fn bind(&mut self, placement: &Placement, cell: &mut Cell) {
        let is_adopted = self.by_attempt.contains_key(&placement.attempt)
            || cell.state().attempt(placement.attempt).is_none();
        if is_adopted {
            return;
        }
        let node = cell.state().room().node(placement.charge.node).spec.name.clone();
        let mut waiting = self.by_stage.iter(&placement.task.stage_id()).peekable();
        let oldest = *waiting.peek().expect("a stage has a pod for each waiting task");
        let mut nominees =
            waiting.map_while(|id| Some((id, self.pods[&id].pod.status.nominated_node_name.as_ref()?)));
        let id = nominees.find(|(_, nominated)| nominated.0 == node).map_or(oldest, |(id, _)| id);
        drop(nominees);

        let tracked = &self.pods[&id];
        self.host.count_placement(cell.state(), placement, cell.now() - tracked.seen);
        self.writer.bind(reference(&tracked.pod.meta), node.clone());
        self.record_assignment(id, node, Some(Room::Attempt(placement.attempt)), cell);
        self.cover(id, cell);
    }

    pub(super) fn hear_of_binding(&mut self, uid: &Uid, node: Name, result: BindResult, cell: &mut Cell) {
        let is_open = |id: &PodId| matches!(self.pods[id].state, State::Assigned { is_bound: false, .. });
        let Some(id) = self.by_uid.get(uid).copied().filter(is_open) else { return };
        match result {
            BindResult::Bound => {
                let State::Assigned { room, .. } = self.pods[&id].state else { return };
                self.record(id, State::Assigned { node, is_bound: true, room }, cell.now());
            }
            BindResult::Elsewhere(node) => {
                self.leave_cell(id, cell);
                self.record(id, State::Assigned { node, is_bound: true, room: None }, cell.now());
                self.settle(id, cell);
            }
            BindResult::Gone => self.hold(id, Hindrance::Leaving, cell),
            BindResult::Withdrawn => {
                self.hold(id, Hindrance::Gathering, cell);
                self.queue_up(id, cell);
            }
            BindResult::Refused(why) => {
                self.hold(id, Hindrance::Refused(why), cell);
                let tracked = self.tracked(id);
                let backoff = Self::backoff(tracked.refusals);
                tracked.refusals = tracked.refusals.saturating_add(1);
                self.look_after(id, Some(backoff), cell.now());
                self.tell(id, cell);
            }
        }
    }
}
