//! What a pod without a node is told, in its `PodScheduled` condition and by `ohm why`.

use ohm_cellstate::placeable::obstacle;
use ohm_cellstate::{AccountId, Amounts, Cell, Job, JobId, Refusal, Shape, Span, StageId, Time, WorkState};
use ohm_schedulers::{Explanation, Reason};
use rustc_hash::FxHashMap;
use std::sync::Arc;

use super::pods::{FIRST_LOOK, Hindrance, State, Tracked};
use super::{Driver, PodId, reference};
use crate::kube::api::Wait;
use crate::kube::objects::{ConditionKind, Text};
use crate::kube::{Whereabouts, rules};

/// The only reason for which autoscalers add nodes.
const UNSCHEDULABLE: &str = "Unschedulable";
const OVER_QUOTA: &str = "QuotaExceeded";
const QUEUED: &str = "Queued";

/// A pod that has room and waits all the same is told so only once looks at it are this rare.
const QUEUED_AFTER: Span = Span::from_secs(4);
/// After judging this many nodes, it lets go of the cell for a while.
const NODES_PER_SPELL: usize = 50_000;
const REST: Span = Span::from_millis(20);

/// Pods that wait for the same thing: their user and shape, their job if it is a gang, and whether that is under way.
type Likeness = (AccountId, Arc<Shape>, Option<JobId>, bool);

#[derive(Default)]
pub struct Verdicts {
    /// None is older than a pod is at its first look.
    recent: FxHashMap<Likeness, Wait>,
    expires: Time,
    nodes_judged: usize,
    pub rests_until: Time,
}

impl Verdicts {
    fn of(&mut self, id: StageId, cell: &Cell) -> Wait {
        if self.expires <= cell.now() {
            (self.recent, self.expires) = (FxHashMap::default(), cell.now() + FIRST_LOOK);
        }
        let job = cell.state().job(id.job).expect("a pod's job is in the cell");
        let likeness = (
            job.account,
            job.stage(id.stage).spec.shape.clone(),
            job.gang.then_some(job.id),
            job.is_under_way(),
        );
        let verdict = self.recent.entry(likeness).or_insert_with(|| {
            self.nodes_judged += cell.state().room().node_slots();
            judge(job, id, cell)
        });
        if self.nodes_judged >= NODES_PER_SPELL {
            (self.nodes_judged, self.rests_until) = (0, cell.now() + REST);
        }
        verdict.clone()
    }
}

fn wait(reason: &'static str, message: impl ToString) -> Wait {
    Wait { reason, message: message.to_string(), nominated: None }
}

/// The messages leave out what changes with every pod, such as a queue's use, since each change is a write.
fn judge(job: &Job, id: StageId, cell: &Cell) -> Wait {
    let (state, room, layout) = (cell.state(), cell.state().room(), cell.state().layout());
    let queue = &layout.queue(job.queue).name;
    if !job.is_under_way() && obstacle(state, job, id.stage, |node| node.status.is_member()).is_none() {
        return wait(
            OVER_QUOTA,
            format_args!("queue {queue:?}, or its namespace, is at its `max_running_jobs`"),
        );
    }
    let mut total = Amounts::default();
    job.stages
        .iter()
        .filter(|_| job.gang)
        .for_each(|stage| total.add(&stage.spec.shape.demand, stage.spec.count.into()));
    let limits = room
        .within_limits(&job.ask(id.stage, cell.now()))
        .and_then(|()| room.ledger().within_limits(job.account, &total));
    // A limit that is a part of the cell allows nothing of what no node has, and then it is nodes that lack.
    let exists = |resource| room.ledger().capacity().get(resource) > 0;
    match &limits {
        Err(Refusal::QueueLimit { queue, resource }) if exists(resource) => {
            let queue = &layout.queue(*queue).name;
            return wait(
                OVER_QUOTA,
                format_args!("it would take queue {queue:?} over its limit of {resource}"),
            );
        }
        Err(Refusal::UserLimit { resource }) if exists(resource) => {
            return wait(
                OVER_QUOTA,
                format_args!("it would take its namespace over its limit of {resource} in queue {queue:?}"),
            );
        }
        Err(Refusal::HeadroomHeld { .. }) => {
            return wait(
                OVER_QUOTA,
                format_args!("what is left under the limits of queue {queue:?} is held for an earlier job"),
            );
        }
        _ => {}
    }
    let diagnosis = rules::diagnose(room, job.stage(id.stage).shape);
    match diagnosis.fitting {
        0 => wait(UNSCHEDULABLE, diagnosis),
        _ if job.gang => {
            let (nodes, members) = (room.nodes().count(), job.counts().total());
            wait(
                UNSCHEDULABLE,
                format_args!(
                    "0/{nodes} nodes are available: there is no room for {members} members of its PodGroup at once."
                ),
            )
        }
        _ => wait(
            QUEUED,
            format_args!("it waits in queue {queue:?} for room that is due to others first; see `ohm why`"),
        ),
    }
}

impl Driver {
    /// Writes the pod's condition, if that has changed.
    pub(super) fn tell(&mut self, id: PodId, cell: &Cell) {
        let tracked = &self.pods[&id];
        let verdict = match &tracked.state {
            State::Waiting(stage) => {
                let nominated = self.nominations(*stage, cell).find(|(nominee, _)| *nominee == id);
                Wait { nominated: nominated.map(|(_, node)| node.clone()), ..self.verdicts.of(*stage, cell) }
            }
            State::Held(Hindrance::Gated | Hindrance::Leaving) | State::Assigned { .. } => return,
            State::Held(hindrance) => self.describe(tracked, hindrance).1,
        };
        let is_told = tracked.pod.condition(ConditionKind::PodScheduled).is_some_and(|told| {
            told.reason == verdict.reason
                && told.message == *verdict.message
                && tracked.pod.status.nominated_node_name.as_ref().map(|node| &node.0)
                    == verdict.nominated.as_ref()
        });
        let may_be_next = verdict.reason == QUEUED && tracked.interval < QUEUED_AFTER;
        if !is_told && !may_be_next {
            self.writer.report(reference(&tracked.pod.meta), verdict);
        }
    }

    fn describe(&self, tracked: &Tracked, hindrance: &Hindrance) -> (Reason, Wait) {
        match hindrance {
            Hindrance::Gated => {
                let gates = Vec::from_iter(tracked.pod.spec.scheduling_gates.iter().map(|gate| &*gate.name));
                (
                    Reason::Dependency,
                    wait("SchedulingGated", format_args!("it has scheduling gates: {}", gates.join(", "))),
                )
            }
            Hindrance::Leaving => (Reason::Stopping, wait("Terminating", "it is being deleted")),
            Hindrance::Unjudged(why) => (Reason::Unplaceable, wait(why.reason(), why)),
            Hindrance::NoQueue(why) => (Reason::Refused, wait("QueueRefused", why)),
            Hindrance::Full(why) => (Reason::Limit, wait(OVER_QUOTA, why)),
            Hindrance::Refused(why) => {
                (Reason::Backoff, wait("SchedulerError", format_args!("its binding was refused: {why}")))
            }
            Hindrance::Gathering => {
                let group =
                    tracked.membership.as_ref().map(|(key, _)| (key.name(), self.groups.shortfall(key)));
                let (name, shortfall) = group.unwrap_or_default();
                (Reason::Gang, wait("WaitingForPodGroup", format_args!("PodGroup {name:?} {shortfall}")))
            }
        }
    }

    pub fn locate(&self, namespace: &Text, name: &Text, cell: &Cell) -> Option<Whereabouts> {
        let tracked = self
            .by_namespace
            .iter(namespace)
            .map(|id| &self.pods[&id])
            .find(|own| own.pod.meta.name == *name)?;
        let stage_name = |id: StageId| Some(format!("{}.{}", id.job, cell.state().stage(id)?.spec.name));
        let outside = |state, reason, detail| Whereabouts::Outside(state, Explanation { reason, detail });
        Some(match (&tracked.state, tracked.attempt().and_then(|id| cell.state().attempt(id))) {
            (_, Some(attempt)) => {
                let task = format!("{}.{}", stage_name(attempt.task.stage_id())?, attempt.task.index);
                Whereabouts::InCell(task, WorkState::Running)
            }
            (State::Waiting(stage), _) => Whereabouts::InCell(stage_name(*stage)?, WorkState::Pending),
            (State::Held(hindrance), _) => {
                let (reason, verdict) = self.describe(tracked, hindrance);
                outside(WorkState::Pending, reason, verdict.message)
            }
            (State::Assigned { node, room, .. }, _) => {
                let remark =
                    if room.is_some() { "and counts in no queue" } else { "which is not in the cluster" };
                outside(WorkState::Running, Reason::Running, format!("it is on {node}, {remark}"))
            }
        })
    }
}
