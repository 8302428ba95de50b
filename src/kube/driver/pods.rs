//! Where each pod stands, and its way into the cell.

use ohm_cellstate::{AttemptId, Cell, Name, OccupantId, Span, StageId, Time};
use rustc_hash::FxHashSet;

use super::gangs::Membership;
use super::jobs::Application;
use super::{Driver, PodId, Timer};
use crate::kube::api::{Unreadable, Update};
use crate::kube::objects::{Pod, Uid};
use crate::kube::rules::Unjudged;

/// Most pods are placed, and most gangs and claims complete, before anything need be said.
pub const FIRST_LOOK: Span = Span::from_millis(500);
const RAREST_LOOK: Span = Span::from_secs(30);
const RAREST_RETRY: Span = Span::from_secs(10);

/// A pod of this scheduler, or one that has a node.
pub struct Tracked {
    pub pod: Box<Pod>,
    pub state: State,
    pub membership: Option<Membership>,
    pub seen: Time,
    /// When to look in on it next, and how long that is after the last time.
    due: Time,
    pub interval: Span,
    pub refusals: u8,
    /// Its eviction has been ordered, and not refused.
    pub is_doomed: bool,
}

pub enum State {
    /// It is not in the cell.
    Held(Hindrance),
    Waiting(StageId),
    /// Until it `is_bound`, its binding has had no answer. It has no room while its node is unknown.
    Assigned {
        node: Name,
        is_bound: bool,
        room: Option<Room>,
    },
}

#[derive(Clone, Copy)]
pub enum Room {
    Attempt(AttemptId),
    Occupant(OccupantId),
}

#[derive(PartialEq)]
pub enum Hindrance {
    Gated,
    Leaving,
    Unjudged(Box<Unjudged>),
    NoQueue(String),
    /// Its queue has as many jobs as it may.
    Full(String),
    /// The API server refused its binding.
    Refused(String),
    /// Its group decides when it goes in.
    Gathering,
}

#[derive(Clone, Copy, strum::IntoStaticStr, strum::VariantArray)]
#[strum(serialize_all = "lowercase")]
pub enum Phase {
    Held,
    Waiting,
    Binding,
    Bound,
}

impl State {
    fn phase(&self) -> Phase {
        match self {
            Self::Held(_) => Phase::Held,
            Self::Waiting(_) => Phase::Waiting,
            Self::Assigned { is_bound: false, .. } => Phase::Binding,
            Self::Assigned { .. } => Phase::Bound,
        }
    }

    /// Whether there may be anything to tell it, or to try again.
    fn needs_looks(&self) -> bool {
        !matches!(self, Self::Assigned { .. } | Self::Held(Hindrance::Gated | Hindrance::Leaving))
    }
}

impl Tracked {
    /// The watch has the last word, but a binding is answered before it shows there.
    pub fn node(&self) -> Option<&Name> {
        let assigned = if let State::Assigned { node, .. } = &self.state { Some(node) } else { None };
        self.pod.spec.node_name.as_ref().map(|node| &node.0).or(assigned)
    }

    pub fn attempt(&self) -> Option<AttemptId> {
        if let State::Assigned { room: Some(Room::Attempt(id)), .. } = self.state { Some(id) } else { None }
    }
}

impl Driver {
    pub(super) fn hear_of_pods(&mut self, update: Update<Box<Pod>>, cell: &mut Cell) {
        match update {
            Update::Changed(pod) => pod.into_iter().for_each(|pod| self.note_pod(pod, cell)),
            Update::Deleted(pod) => {
                let Some(id) = self.by_uid.get(uid(&pod)).copied() else { return };
                // The watch leaves out finished pods, and only one that is really deleted has that on record.
                if pod.is_ok_and(|pod| !pod.meta.is_terminating()) {
                    self.note_finished_member(id);
                }
                self.forget(id, cell);
            }
            Update::Listed(pods) => {
                let listed = FxHashSet::from_iter(pods.iter().map(uid));
                let gone = self.by_uid.iter().filter(|(uid, _)| !listed.contains(uid)).map(|(_, id)| *id);
                Vec::from_iter(gone).into_iter().for_each(|id| self.forget(id, cell));
                let mut pods = Vec::from_iter(pods.into_iter().flatten());
                pods.sort_by_cached_key(|pod| (pod.spec.node_name.is_none(), pod.meta.creation_timestamp));
                pods.into_iter().for_each(|pod| self.note_pod(pod, cell));
            }
        }
    }

    fn note_pod(&mut self, pod: Box<Pod>, cell: &mut Cell) {
        let id = match self.by_uid.get(&pod.meta.uid).copied() {
            Some(id) if self.pods[&id].pod == pod => return,
            Some(id) => {
                self.tracked(id).pod = pod;
                id
            }
            None if pod.spec.node_name.is_none() && !self.is_ours(&pod) => return,
            None => self.track(pod, cell.now()),
        };
        self.settle(id, cell);
    }

    fn track(&mut self, pod: Box<Pod>, seen: Time) -> PodId {
        self.newest.0 += 1;
        let (id, state) = (self.newest, State::Held(Hindrance::Gated));
        self.by_uid.insert(pod.meta.uid.clone(), id);
        self.by_namespace.set(&pod.meta.namespace, id, true);
        self.nominees.extend(pod.status.nominated_node_name.as_ref().map(|_| id));
        self.meters.count(state.phase(), 1);
        let (membership, interval, refusals, is_doomed) = Default::default();
        let tracked =
            Tracked { pod, state, membership, seen, due: Time::NEVER, interval, refusals, is_doomed };
        self.pods.insert(id, Box::new(tracked));
        id
    }

    pub(super) fn forget(&mut self, id: PodId, cell: &mut Cell) {
        if !matches!(self.pods[&id].state.phase(), Phase::Bound) {
            self.writer.withdraw(&self.pods[&id].pod.meta.uid);
        }
        self.hold(id, Hindrance::Leaving, cell);
        let Tracked { pod, state, membership, .. } = *self.pods.remove(&id).expect("it is tracked");
        self.meters.count(state.phase(), -1);
        self.groups.shift(id, membership.as_ref(), None);
        self.by_uid.remove(&pod.meta.uid);
        self.by_namespace.set(&pod.meta.namespace, id, false);
        self.rules.forget_pod(&pod.meta.uid);
    }

    pub(super) fn tracked(&mut self, id: PodId) -> &mut Tracked {
        self.pods.get_mut(&id).expect("the indexes hold only tracked pods")
    }

    /// Brings the cell in line with what is known of the pod.
    pub(super) fn settle(&mut self, id: PodId, cell: &mut Cell) {
        let tracked = &self.pods[&id];
        match (tracked.node(), &tracked.state) {
            (Some(node), _) => self.house(id, node.clone(), cell),
            (None, State::Held(Hindrance::Refused(_))) => {}
            (None, _) => self.queue_up(id, cell),
        }
        self.review_membership(id);
    }

    pub(super) fn queue_up(&mut self, id: PodId, cell: &mut Cell) {
        let (application, tracked) = (self.apply(id, cell), &self.pods[&id]);
        let group = self.group_of(&tracked.pod);
        let stays_in_group = group.as_ref() == tracked.membership.as_ref().map(|(group, _)| group);
        match (application, &tracked.state) {
            (Ok(new), State::Waiting(stage)) if stays_in_group && new.is_met_by(*stage, cell) => {}
            (Ok(_), _) if group.is_some() => self.hold(id, Hindrance::Gathering, cell),
            (Ok(application), _) => self.enlist(id, application, cell),
            (Err(hindrance), _) => self.hold(id, hindrance, cell),
        }
    }

    pub(super) fn apply(&mut self, id: PodId, cell: &Cell) -> Result<Application, Hindrance> {
        let pod = &self.pods[&id].pod;
        if pod.meta.is_terminating() {
            return Err(Hindrance::Leaving);
        } else if !pod.spec.scheduling_gates.is_empty() {
            return Err(Hindrance::Gated);
        }
        let shape = self.rules.waiting(pod).map_err(|why| Hindrance::Unjudged(Box::new(why)))?;
        self.application(pod, shape, cell)
    }

    pub(super) fn enlist(&mut self, id: PodId, application: Application, cell: &mut Cell) {
        if !matches!(self.pods[&id].state, State::Held(_)) {
            self.hold(id, Hindrance::Gathering, cell);
        }
        match self.roster.admit(application, cell) {
            Ok(stage) => self.record(id, State::Waiting(stage), cell.now()),
            Err(rejected) => self.hold(id, Hindrance::Full(rejected.to_string()), cell),
        }
    }

    /// Takes the pod out of the cell.
    pub(super) fn hold(&mut self, id: PodId, hindrance: Hindrance, cell: &mut Cell) {
        if !matches!(&self.pods[&id].state, State::Held(old) if *old == hindrance) {
            self.leave_cell(id, cell);
            self.record(id, State::Held(hindrance), cell.now());
        }
    }

    /// The caller then [records](Driver::record) another state.
    pub(super) fn leave_cell(&mut self, id: PodId, cell: &mut Cell) {
        match self.pods[&id].state {
            State::Waiting(stage) => {
                cell.withdraw(stage);
                self.roster.note_if_finished(stage.job, cell);
            }
            State::Assigned { room: Some(Room::Attempt(attempt)), .. } => {
                let job = cell.state().attempt(attempt).expect("only the driver ends attempts").task.job;
                cell.release(attempt);
                self.roster.note_if_finished(job, cell);
            }
            State::Assigned { room: Some(Room::Occupant(occupant)), .. } => cell.vacate(occupant),
            State::Assigned { room: None, .. } | State::Held(_) => {}
        }
    }

    /// The one way to change a pod's state. The cell must agree already.
    pub(super) fn record(&mut self, id: PodId, state: State, now: Time) {
        self.index(id, false);
        let needs_looks = state.needs_looks();
        self.tracked(id).state = state;
        self.index(id, true);
        self.look_after(id, needs_looks.then_some(FIRST_LOOK), now);
        self.review_membership(id);
    }

    fn index(&mut self, id: PodId, is_in: bool) {
        let tracked = &self.pods[&id];
        self.meters.count(tracked.state.phase(), if is_in { 1 } else { -1 });
        match &tracked.state {
            State::Held(_) => {}
            State::Waiting(stage) => self.by_stage.set(stage, id, is_in),
            State::Assigned { node, .. } => self.by_node.set(node, id, is_in),
        }
        if let Some(attempt) = tracked.attempt() {
            _ = if is_in { self.by_attempt.insert(attempt, id) } else { self.by_attempt.remove(&attempt) };
        }
    }

    pub(super) fn look_after(&mut self, id: PodId, interval: Option<Span>, now: Time) {
        let (tracked, due) = (self.tracked(id), interval.map_or(Time::NEVER, |interval| now + interval));
        tracked.interval = interval.unwrap_or_default();
        let old = std::mem::replace(&mut tracked.due, due);
        self.reset(Timer::Pod(id), old, due);
    }

    /// How long a pod whose binding was refused stays out.
    pub(super) fn backoff(refusals: u8) -> Span {
        Span::from_secs(1 << refusals.min(8)).min(RAREST_RETRY)
    }

    /// A pod that keeps waiting is looked at ever more rarely, so that each costs little, whatever their number.
    pub(super) fn look_in_on(&mut self, id: PodId, cell: &mut Cell) {
        let Tracked { state, interval, .. } = &*self.pods[&id];
        let may_retry = matches!(state, State::Held(Hindrance::Full(_) | Hindrance::Refused(_)));
        let next = interval.times(2.0).clamp(FIRST_LOOK, if may_retry { RAREST_RETRY } else { RAREST_LOOK });
        self.look_after(id, Some(next), cell.now());
        if may_retry {
            self.queue_up(id, cell);
        }
        // One that has just moved on is about to be placed, for all that is known.
        if !may_retry || matches!(self.pods[&id].state, State::Held(Hindrance::Full(_))) {
            self.tell(id, cell);
        }
    }
}

fn uid(pod: &Result<Box<Pod>, Unreadable>) -> &Uid {
    pod.as_ref().map_or_else(|Unreadable(object)| &object.uid, |pod| &pod.meta.uid)
}
