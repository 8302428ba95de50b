//! Which job and stage a pod is a task of.

use std::sync::Arc;

use ohm_cellstate::limits::{MAX_SPAN, MAX_STAGES, MAX_TASKS_PER_STAGE};
use ohm_cellstate::{
    Cell, Heading, JobId, QueueId, Rejected, Restart, Rules, Shape, Span, StageId, StageSpec,
};
use rustc_hash::FxHashMap;

use super::gangs::GroupKey;
use super::pods::Hindrance;
use super::{Driver, queues};
use crate::kube::objects::{Pod, PreemptionPolicy, RestartPolicy, Uid, annotation};

/// A change to a job costs a look at each of its stages, and a stage outlasts its pods. An owner whose pods
/// have more shapes than this goes on in another job.
const STAGES_PER_JOB: usize = 64;
/// The priority of `system-cluster-critical`.
const CRITICAL: i32 = 2_000_000_000;

/// What a pod asks of the cell.
pub struct Application {
    pub heading: Heading,
    /// With none, it is a job of its own.
    source: Option<Source>,
    pub shape: Shape,
    pub rules: Rules,
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Source {
    Owner(Uid),
    Group(GroupKey),
}

/// The rest of a heading follows from the source.
#[derive(Clone, PartialEq, Eq, Hash)]
struct JobKey {
    source: Source,
    owner: ohm_cellstate::Name,
    queue: QueueId,
    priority: i32,
    gang: bool,
    may_evict: bool,
}

impl Application {
    fn key(&self) -> Option<JobKey> {
        let Heading { ref owner, queue, priority, gang, may_evict, .. } = self.heading;
        Some(JobKey { source: self.source.clone()?, owner: owner.clone(), queue, priority, gang, may_evict })
    }

    pub fn is_met_by(&self, id: StageId, cell: &Cell) -> bool {
        let job = cell.state().job(id.job).expect("a pod's job is in the cell");
        job.queue == self.heading.queue && *job.stage(id.stage).spec.shape == self.shape
    }
}

/// The job that takes each source's next pods.
#[derive(Default)]
pub struct Roster {
    open: FxHashMap<JobKey, JobId>,
    keys: FxHashMap<JobId, JobKey>,
    /// Cloned for each stage, so that all share one program.
    blank: Option<StageSpec>,
}

impl Roster {
    /// Adds a waiting task, unless that takes a job for which its queue has no place.
    pub fn admit(&mut self, application: Application, cell: &mut Cell) -> Result<StageId, Rejected> {
        if application.key().is_none_or(|key| !self.open.contains_key(&key)) {
            cell.has_place_for(&application.heading)?;
        }
        Ok(self.enlist(application, cell))
    }

    pub fn enlist(&mut self, application: Application, cell: &mut Cell) -> StageId {
        let (key, Application { heading, shape, rules, .. }) = (application.key(), application);
        let open = key.as_ref().and_then(|key| self.open.get(key)).copied();
        if let Some(stage) = open.and_then(|job| self.enlist_in(job, &shape, rules, cell)) {
            return stage;
        }
        let job = cell.open_job(heading, [self.stage(0, 1, shape, rules)]);
        if let Some(key) = key {
            self.keys.insert(job, key.clone());
            self.open.insert(key, job).map(|full| self.keys.remove(&full));
        }
        StageId { job, stage: Default::default() }
    }

    /// None if the job has no such stage, and too many others.
    pub fn enlist_in(&mut self, job: JobId, shape: &Shape, rules: Rules, cell: &mut Cell) -> Option<StageId> {
        let own = cell.state().job(job)?;
        let is_alike = |id: &StageId| {
            let spec = &own.stage(id.stage).spec;
            *spec.shape == *shape && spec.rules == rules && spec.count < MAX_TASKS_PER_STAGE
        };
        if let Some(stage) = own.stage_ids().find(is_alike) {
            cell.enlist(stage);
            return Some(stage);
        }
        // A gang is evicted as a whole, so it stays one job for as long as it can.
        let (stages, most) = (own.stages.len(), if own.gang { 2 * MAX_STAGES } else { STAGES_PER_JOB });
        (stages < most).then(|| cell.open_stage(job, self.stage(stages, 1, shape.clone(), rules)))
    }

    pub fn stage(&mut self, position: usize, count: u32, shape: Shape, rules: Rules) -> StageSpec {
        let blank = self.blank.get_or_insert_with(|| StageSpec::new(0, Shape::default())).clone();
        let name = if position == 0 { blank.name.clone() } else { format!("shape-{position}").into() };
        StageSpec { name, count, shape: Arc::new(shape), rules, ..blank }
    }

    /// After a task has left the job.
    pub fn note_if_finished(&mut self, job: JobId, cell: &Cell) {
        if cell.state().job(job).is_none()
            && let Some(key) = self.keys.remove(&job)
        {
            self.open.remove(&key);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.open.is_empty() && self.keys.is_empty()
    }
}

impl Driver {
    pub(super) fn is_ours(&self, pod: &Pod) -> bool {
        pod.spec.scheduler_name.0 == self.settings.scheduler_name
    }

    /// For a pod that has no node.
    pub(super) fn application(&self, pod: &Pod, shape: Shape, cell: &Cell) -> Result<Application, Hindrance> {
        let (layout, open) = (cell.state().layout(), self.settings.open_queues);
        let id = queues::choose(layout, &pod.meta.namespace.0, self.named_queue(pod), open)
            .map_err(Hindrance::NoQueue)?;
        let (queue, name) = (layout.queue(id), &layout.queue(id).name);
        if queue.stopped {
            return Err(Hindrance::NoQueue(format!("queue {name:?} is stopped, and takes no new pods")));
        } else if let Some(max) = queue.max_priority.filter(|max| pod.spec.priority > *max) {
            return Err(Hindrance::NoQueue(format!("queue {name:?} allows a priority of at most {max}")));
        }
        Ok(self.application_to(id, pod, shape, cell))
    }

    /// For one that has. A label that it has no right to does not free it from its namespace's share.
    /// None if it counts in no queue.
    pub(super) fn adoption(&self, pod: &Pod, shape: &Shape, cell: &Cell) -> Option<Application> {
        if !self.is_ours(pod) && (!self.settings.evict_others || belongs_to_node(pod)) {
            return None;
        }
        let choose = |named| {
            queues::choose(cell.state().layout(), &pod.meta.namespace.0, named, self.settings.open_queues)
        };
        let queue = choose(self.named_queue(pod)).or_else(|_| choose(None)).ok()?;
        let mut application = self.application_to(queue, pod, shape.clone(), cell);
        application.heading.gang = self.group_of(pod).is_some_and(|key| self.groups.lacks_members(&key));
        Some(application)
    }

    fn named_queue<'a>(&'a self, pod: &'a Pod) -> Option<&'a str> {
        pod.meta
            .labels
            .get(queues::LABEL)
            .map(|name| &**name)
            .or_else(|| self.groups.queue(&self.group_of(pod)?))
    }

    fn application_to(&self, id: QueueId, pod: &Pod, shape: Shape, cell: &Cell) -> Application {
        let (Pod { meta, spec, .. }, queue) = (pod, cell.state().layout().queue(id));
        let (name, source) = match (self.group_of(pod), &meta.controller) {
            (Some(group), _) => (format!("podgroup/{}", group.name()), Some(Source::Group(group))),
            (None, Some(owner)) => (
                format!("{}/{}", owner.kind.to_lowercase(), owner.name),
                Some(Source::Owner(owner.uid.clone())),
            ),
            (None, None) => (format!("pod/{}", meta.name), None),
        };
        let heading = Heading {
            name: name.into(),
            owner: meta.namespace.0.clone(),
            queue: id,
            priority: spec.priority.min(queue.max_priority.unwrap_or(i32::MAX)),
            gang: false,
            may_evict: spec.preemption_policy != PreemptionPolicy::Never,
        };
        // The kubelet enforces it, so such a pod may use room that is held for later.
        let time_limit = spec.active_deadline_seconds.map(|deadline| {
            let seconds = deadline.saturating_add(spec.termination_grace_period_seconds.unwrap_or(0));
            Span::from_secs(seconds.clamp(1, MAX_SPAN.as_secs_f64() as i64))
        });
        let is_vital = belongs_to_node(pod) || heading.priority >= CRITICAL;
        let rules = Rules {
            time_limit,
            restart: if spec.restart_policy == RestartPolicy::Always {
                Restart::Always
            } else {
                Restart::Never
            },
            preemptible: !is_vital || !queue.allow_unpreemptible,
            ..Rules::default()
        };
        Application { heading, source, shape, rules }
    }
}

/// Evicting it gains nothing, since it comes straight back.
fn belongs_to_node(pod: &Pod) -> bool {
    pod.meta.annotations.get(annotation::MIRROR).is_some()
        || pod.meta.controller.as_ref().is_some_and(|owner| owner.kind == "DaemonSet")
}
