//! What users do with jobs: submit, cancel and scale.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::progress::ALL_TASKS;
use super::retry::has_succeeded;
use super::{Archive, Cell, Rejected};
use crate::limits::{MAX_STAGES, MAX_TASKS_PER_STAGE};
use crate::{
    Abort, Change, Invalid, Job, JobId, JobSpec, Name, Parent, Presence, Queue, QueueId, Stage, StageId,
    StageIndex, StageSpec, StopReason, TaskId, TaskIndex, TaskSet, require,
};

/// A job, one of its stages, or one task.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Target {
    pub job: JobId,
    pub stage: Option<StageIndex>,
    pub task: Option<TaskIndex>,
}

impl Target {
    pub fn is_whole_job(self) -> bool {
        self.stage.is_none() && self.task.is_none()
    }

    pub fn stages(self, job: &Job) -> impl Iterator<Item = StageId> + use<> {
        job.stage_ids().filter(move |id| self.stage.is_none_or(|stage| stage == id.stage))
    }

    pub fn covers(self, task: TaskId) -> bool {
        self.job == task.job
            && self.stage.is_none_or(|stage| stage == task.stage)
            && self.tasks().contains(&task.index.0)
    }

    pub fn tasks(self) -> Range<u32> {
        self.task.map_or(ALL_TASKS, |task| task.0..task.0.saturating_add(1))
    }
}

impl From<JobId> for Target {
    fn from(job: JobId) -> Self {
        Self { job, stage: None, task: None }
    }
}

impl Cell {
    /// Accepts all the jobs or none. `archive` must hold the finished jobs that they come after.
    pub fn submit(
        &mut self,
        owner: &Name,
        mut specs: Vec<JobSpec>,
        archive: &Archive,
    ) -> Result<Vec<JobId>, Rejected> {
        let (jobs, mut queues) = (specs.len(), Vec::with_capacity(specs.len()));
        for (position, spec) in specs.iter_mut().enumerate() {
            let queue = self.admit_job(owner, spec, archive);
            queues.push(queue.map_err(|rejected| match rejected {
                Rejected::Invalid(fault) => {
                    JobSpec::locate(fault, spec.name.as_deref(), position, jobs).into()
                }
                other => other,
            })?);
        }
        self.check_job_limits(owner, &queues)?;

        let first = self.state.issued.job + 1;
        let ids: Vec<_> = (first..).map(JobId).take(specs.len()).collect();
        for ((id, spec), queue) in ids.iter().copied().zip(specs).zip(queues) {
            let parent_id = |parent: &Parent| match parent {
                Parent::Job(id) => *id,
                Parent::Sibling(position) => ids[*position],
            };
            let after: Vec<_> = spec.after.iter().map(parent_id).collect();
            let stage = |stage: StageSpec| {
                let opened = (after.is_empty() && stage.after.is_empty()).then(|| self.now());
                Stage::new(stage, Default::default(), opened)
            };
            let mut job = Job {
                id,
                name: spec.name,
                owner: owner.clone(),
                queue,
                account: Default::default(),
                priority: spec.priority,
                gang: spec.gang,
                submitted: self.now(),
                deadline: spec.deadline.map(|span| self.now() + span),
                awaited: after.iter().copied().collect(),
                is_cancelled: false,
                gang_failures: 0,
                stages: spec.stages.into_iter().map(stage).collect(),
                after,
            };
            for parent in Vec::from_iter(job.stages.iter().flat_map(|stage| stage.spec.after.iter().copied()))
            {
                job.stages[parent.index()].output.get_or_insert_default();
            }
            for StageId { stage, .. } in job.stage_ids() {
                if let Some(earlier) = self.state.timings.profiles.get(&job, stage) {
                    job.stages[stage.index()].leaning = earlier.without_lead();
                }
            }
            self.add_job(job);
        }
        for id in &ids {
            if self.state.job(*id).is_some_and(|job| !job.is_under_way()) {
                self.consult_parents(*id, archive);
            }
        }
        Ok(ids)
    }

    /// Checks a job against its queue, and fills in the queue's defaults.
    fn admit_job(&self, owner: &Name, spec: &mut JobSpec, archive: &Archive) -> Result<QueueId, Rejected> {
        let layout = self.state.layout();
        let named = || layout.leaf(spec.queue.as_deref().unwrap_or(JobSpec::DEFAULT_QUEUE));
        let id = layout.mapped(owner, spec.queue.is_some()).map_or_else(named, Ok)?;
        layout.check_submitter(owner, id).map_err(Rejected::Forbidden)?;
        let queue = layout.queue(id);
        require!(!queue.stopped, "queue", "{:?} is stopped, and takes no new jobs", queue.name);
        if let Some(max) = queue.max_priority {
            require!(spec.priority <= max, "priority", "queue {:?} allows at most {max}", queue.name);
        }
        for parent in &spec.after {
            if let Parent::Job(id) = parent {
                require!(self.state.job(*id).or(archive.get(id)).is_some(), "after", "there is no job {id}");
            }
        }
        spec.stages.iter_mut().try_for_each(|stage| admit_stage(stage, queue))?;
        Ok(id)
    }

    pub(super) fn check_job_limits(&self, owner: &Name, leaves: &[QueueId]) -> Result<(), Rejected> {
        let mut added = FxHashMap::<QueueId, u32>::default();
        for (id, queue) in leaves.iter().flat_map(|leaf| self.state.layout().ancestry(*leaf)) {
            let Some(max) = queue.max_jobs else { continue };
            let added = added.entry(id).or_default();
            *added += 1;
            if self.job_counts.get(id.index()).unwrap_or(&0) + *added > max {
                return Err(Rejected::Full(format!(
                    "queue {:?} allows {max} unfinished jobs at once",
                    queue.name
                )));
            }
        }
        added.clear();
        for (id, queue) in leaves.iter().map(|leaf| (*leaf, self.state.layout().queue(*leaf))) {
            let Some(max) = queue.user_max_jobs else { continue };
            let unfinished = added.entry(id).or_insert_with(|| {
                self.account_ids
                    .get(&(id, owner.clone()))
                    .map_or(0, |account| self.user_job_counts[account.index()])
            });
            *unfinished += 1;
            if *unfinished > max {
                return Err(Rejected::Full(format!(
                    "queue {:?} allows each user {max} unfinished jobs at once",
                    queue.name
                )));
            }
        }
        Ok(())
    }

    /// Gives a job its account and its shapes, and puts it in the cell. It may need a review before it can start.
    pub(super) fn add_job(&mut self, mut job: Job) {
        job.account = self.account(job.queue, &job.owner);
        let is_gated = self.state.layout().gates(&job.owner, job.queue).next().is_some();
        for (id, stage) in job.stage_ids().zip(&mut job.stages) {
            stage.opened.take_if(|_| is_gated);
            self.assign_shape(id, stage);
        }
        let id = job.id;
        self.emit(Change::JobAdded(Box::new(job)));
        self.index_job(id);
    }

    pub(super) fn assign_shape(&mut self, id: StageId, stage: &mut Stage) {
        if stage.spec.shape.max_per_node.is_some() {
            Arc::make_mut(&mut stage.spec.shape).counted_for = Some(id);
        }
        stage.shape = self.use_shape(&stage.spec.shape);
        stage.spec.shape = self.state.room.shapes()[stage.shape.index()].clone();
    }

    /// Applies the results of a job's parents that finished before it was added.
    pub(super) fn consult_parents(&mut self, id: JobId, archive: &Archive) {
        for parent in self.job(id).awaited.clone() {
            let unfinished = self.state.job(parent);
            if unfinished.is_some_and(|parent| !parent.has_only_losers_left()) {
                continue;
            }
            self.dependents.remove(&parent);
            if unfinished.is_some() || has_succeeded(archive, parent) {
                self.emit(Change::ParentSucceeded { job: id, parent });
            } else {
                self.abort_unplaced(id, Abort::ParentJob(parent));
            }
        }
        self.review(id);
    }

    /// Gives an unfinished job tasks of a new shape.
    pub fn add_stage(&mut self, id: JobId, mut spec: StageSpec) -> Result<StageId, Rejected> {
        let job = self.unfinished(id)?;
        require!(job.stages.len() < MAX_STAGES, "stage", "more than {MAX_STAGES} stages");
        require!(spec.after.iter().all(|index| index.index() < job.stages.len()), "after", "names no stage");
        require!(!job.gang || job.stages.iter().all(|stage| stage.live.is_empty()), "gang", "has started");
        admit_stage(&mut spec, self.state.layout().queue(job.queue))?;
        let stage_id = StageId { job: id, stage: StageIndex::from_index(job.stages.len()) };
        let mut stage = Stage::new(spec, Default::default(), None);
        self.assign_shape(stage_id, &mut stage);
        self.emit(Change::StageAdded { job: id, stage: Box::new(stage) });
        self.review(id);
        Ok(stage_id)
    }

    /// Aborts what waits and stops what runs. Cancelling a finished job only keeps a retry of its parent from reviving it.
    pub fn cancel(&mut self, target: Target, archive: &Archive) -> Result<(), Rejected> {
        if self.state.job(target.job).is_none() {
            let job = archive.get(&target.job).ok_or_else(|| no_such_job(target.job))?;
            if !self.revive_dependent(job) {
                return Ok(());
            }
        }
        if target.is_whole_job() {
            self.emit(Change::JobCancelled(target.job));
        }
        for id in target.stages(self.job(target.job)) {
            self.abort(id, self.job(id.job).stage(id.stage).unplaced(&target.tasks()), Abort::Cancelled);
            self.stop_tasks(id, &target.tasks(), StopReason::Cancelled);
        }
        let attempts = target.stages(self.job(target.job)).flat_map(|stage| self.state.attempts_of(stage));
        let nodes: BTreeSet<_> = attempts.map(|attempt| attempt.charge.node).collect();
        self.consult_parents(target.job, archive);
        // A lost node will report nothing, so what was left running there is given up now.
        for node in nodes {
            if self.state.room.node(node).status.presence == Presence::Lost {
                self.lose(node);
            }
        }
        Ok(())
    }

    /// Fails the waiting tasks of a stage that no node can hold, in a cell that no node will join.
    pub fn give_up(&mut self, id: StageId) {
        if let Some(stage) = self.state.stage(id) {
            self.abort(id, stage.unplaced(&ALL_TASKS), Abort::Unplaceable);
            self.review(id.job);
        }
    }

    /// Changes a service's number of tasks. The highest indexes come and go.
    pub fn scale(&mut self, target: Target, count: u32) -> Result<(), Rejected> {
        let job = self.unfinished(target.job)?;
        let conflict = |cause: &str| Err(Rejected::Conflict(format!("job {} {cause}", job.id)));
        let mut services = target.stages(job).filter(|id| job.stage(id.stage).spec.rules.is_service());
        let id = match (services.next(), services.next()) {
            (None, _) => {
                return conflict("is not a service: only tasks with `restart = \"always\"` can be scaled");
            }
            (_, Some(_)) => return conflict("has several services; name one as ID.STAGE"),
            _ if job.gang => return conflict("is a gang, whose size is fixed"),
            _ if job.is_cancelled => return conflict("has been cancelled"),
            (Some(id), None) => id,
        };
        let stage = job.stage(id.stage);
        let items = stage.spec.program.each.len();
        require!(target.task.is_none(), "target", "a single task cannot be scaled");
        require!(
            count <= MAX_TASKS_PER_STAGE,
            "count",
            "{count} is over the limit of {MAX_TASKS_PER_STAGE} tasks"
        );
        require!(items == 0 || count as usize <= items, "count", "the job's `each` has only {items} items");

        // A task that is still stopping from an earlier scale-down is requeued when it has.
        let mut added = TaskSet::from(stage.spec.count..count);
        self.state.attempts_of(id).for_each(|attempt| added.remove(attempt.task.index));
        self.emit(Change::Rescaled { stage: id, count, added: Box::new(added) });
        self.stop_tasks(id, &(count..u32::MAX), StopReason::ScaledDown);
        self.review(id.job);
        Ok(())
    }

    fn stop_tasks(&mut self, stage: StageId, tasks: &Range<u32>, reason: StopReason) {
        let attempts = self.state.attempts_of(stage).filter(|attempt| tasks.contains(&attempt.task.index.0));
        for id in attempts.map(|attempt| attempt.id).collect::<Vec<_>>() {
            self.stop_with_gang(id, reason);
        }
    }

    fn unfinished(&self, id: JobId) -> Result<&Job, Rejected> {
        let is_past = (1..=self.state.issued.job).contains(&id.0);
        let missing =
            || if is_past { Rejected::Conflict(format!("job {id} has finished")) } else { no_such_job(id) };
        self.state.job(id).ok_or_else(missing)
    }
}

pub(super) fn no_such_job(id: JobId) -> Rejected {
    Rejected::NotFound(format!("there is no job {id}"))
}

fn admit_stage(stage: &mut StageSpec, queue: &Queue) -> Result<(), Invalid> {
    let name = &queue.name;
    require!(
        stage.rules.preemptible || queue.allow_unpreemptible,
        "preemptible",
        "queue {name:?} forbids false"
    );
    if let Some(max) = queue.max_time {
        let limit = stage.rules.time_limit.get_or_insert(max);
        require!(*limit <= max, "time_limit", "queue {name:?} allows at most {max}");
    }
    if let Some(memory) = queue.default_memory.filter(|_| stage.shape.demand.memory.0 == 0) {
        Arc::make_mut(&mut stage.shape).demand.memory = memory;
    }
    Ok(())
}
