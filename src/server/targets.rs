//! Finds what `7`, `7.3`, `7.map`, `7.map.3` or `last` names, among unfinished jobs and in the history.

use std::borrow::Cow;

use axum::http::StatusCode;
use ohm_cellstate::{Job, JobId, Name, StageIndex, State, Target, TaskId, TaskIndex, Time, did_you_mean};

use crate::api::Problem;
use crate::store::{FinishedJob, JobFilter, Store};

pub struct Found<'a> {
    pub job: Cow<'a, Job>,
    /// `None` while the job is in the cell.
    pub finished: Option<Time>,
    pub target: Target,
}

pub fn find<'a>(text: &str, owner: &Name, state: &'a State, store: &Store) -> Result<Found<'a>, Problem> {
    let malformed = || {
        Problem::new(
            StatusCode::BAD_REQUEST,
            format!("{text:?} is not ID, ID.INDEX, ID.STAGE, ID.STAGE.INDEX or `last`"),
        )
    };
    let missing = |detail: String| Problem::new(StatusCode::NOT_FOUND, detail);
    let mut parts = text.split('.');
    let id = match parts.next() {
        Some("last") => latest_job(owner, state, store)?.ok_or_else(|| missing("you have no jobs".into()))?,
        id => JobId(id.and_then(|id| id.parse().ok()).ok_or_else(malformed)?),
    };
    let mut found = find_job(id, state, store)?;
    let stages = &found.job.stages;
    let (stage, index) = match (parts.next(), parts.next(), parts.next()) {
        (None, ..) => return Ok(found),
        (Some(index), None, _) if index.parse::<u64>().is_ok() => (None, Some(index)),
        (stage, index, None) => (stage, index),
        _ => return Err(malformed()),
    };
    let names = || stages.iter().map(|stage| &*stage.spec.name);
    let position = match stage {
        None if stages.len() == 1 => 0,
        None => {
            let detail = format!(
                "job {id} has several stages ({}), so name a task as {id}.STAGE.INDEX",
                Vec::from_iter(names()).join(", ")
            );
            return Err(Problem::new(StatusCode::BAD_REQUEST, detail));
        }
        Some(name) => names().position(|own| own == name).ok_or_else(|| {
            missing(format!("job {id} has no stage {name:?}{}", did_you_mean(name, names())))
        })?,
    };
    let count = stages[position].spec.count;
    let task = match index.map(str::parse::<u64>).transpose().map_err(|_| malformed())? {
        Some(index) if index >= count.into() => {
            return Err(missing(format!(
                "there is no task {text}: indexes start at 0, and there are {count}"
            )));
        }
        index => index.map(|index| TaskIndex(index as u32)),
    };
    found.target = Target { job: id, stage: Some(StageIndex::from_index(position)), task };
    Ok(found)
}

pub fn find_target<'a>(target: Target, state: &'a State, store: &Store) -> Result<Found<'a>, Problem> {
    Ok(Found { target, ..find_job(target.job, state, store)? })
}

fn find_job<'a>(id: JobId, state: &'a State, store: &Store) -> Result<Found<'a>, Problem> {
    if let Some(job) = state.job(id) {
        return Ok(Found::unfinished(job));
    }
    let Some(past) = store.finished_job(id)? else {
        let has_existed = (JobId(1)..=state.last_job_id()).contains(&id);
        let detail = if !store.has_history() {
            format!("there is no job {id}: this server knows only pods that have not finished; use kubectl")
        } else if has_existed {
            format!("job {id} has finished, and is past the history's retention")
        } else {
            format!("there is no job {id}")
        };
        return Err(Problem::new(StatusCode::NOT_FOUND, detail));
    };
    Ok(past.into())
}

fn latest_job(owner: &Name, state: &State, store: &Store) -> Result<Option<JobId>, Problem> {
    let unfinished = state.jobs().filter(|job| job.owner == *owner).map(|job| job.id).max();
    let finished =
        store.finished_jobs(&JobFilter { owner: Some(owner.clone()), ..JobFilter::default() }, 1)?;
    Ok(unfinished.max(finished.first().map(|past| past.job.id)))
}

impl From<FinishedJob> for Found<'_> {
    fn from(past: FinishedJob) -> Self {
        Self { target: past.job.id.into(), finished: Some(past.finished), job: Cow::Owned(past.job) }
    }
}

impl<'a> Found<'a> {
    pub fn unfinished(job: &'a Job) -> Self {
        Self { job: Cow::Borrowed(job), finished: None, target: job.id.into() }
    }

    /// The target as commands write it.
    pub fn name(&self) -> String {
        match (self.target.stage, self.target.task) {
            (Some(stage), Some(index)) => task_name(&self.job, TaskId { job: self.job.id, stage, index }),
            (Some(stage), None) => format!("{}.{}", self.job.id, self.job.stage(stage).spec.name),
            (None, _) => self.job.id.to_string(),
        }
    }

    /// The task, if the target has just one.
    pub fn single_task(&self) -> Option<TaskId> {
        let mut stages = self.target.stages(&self.job);
        let (stage, None) = (stages.next()?, stages.next()) else { return None };
        self.target
            .task
            .or((self.job.stage(stage.stage).spec.count == 1).then_some(TaskIndex(0)))
            .map(|index| stage.task(index))
    }
}

pub fn task_name(job: &Job, task: TaskId) -> String {
    match &job.stages[..] {
        [_] => format!("{}.{}", task.job, task.index),
        _ => format!("{}.{}.{}", task.job, job.stage(task.stage).spec.name, task.index),
    }
}
