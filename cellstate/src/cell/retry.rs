//! Runs aborted tasks again in place, and revives whatever was aborted because of them.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::jobs::no_such_job;
use super::progress::ALL_TASKS;
use super::{Cell, Rejected, Target};
use crate::{Abort, Change, Job, JobId, StageId, TaskSet, WorkState};

/// Finished jobs, which the driver fetches from its history for an operation that needs them.
pub type Archive = BTreeMap<JobId, Job>;

pub(super) fn has_succeeded(archive: &Archive, job: JobId) -> bool {
    archive.get(&job).is_some_and(|job| job.final_state() == WorkState::Succeeded)
}

impl Cell {
    /// Returns the jobs that wait again. `archive` must hold those that have finished among the target, the jobs
    /// that depend on it directly or not, and the parents that any of these awaited.
    pub fn retry(&mut self, mut target: Target, archive: &Archive) -> Result<Vec<JobId>, Rejected> {
        let id = target.job;
        let job = self.state.job(id).or(archive.get(&id)).ok_or_else(|| no_such_job(id))?;
        if job.gang {
            target = id.into();
        }
        self.check_retry(job, target, archive)?;
        if self.state.job(id).is_none() {
            self.add_job(archive[&id].clone());
        }
        for stage in self.job(id).stage_ids() {
            let is_target = target.stage.is_none_or(|index| index == stage.stage);
            self.revive(stage, &ALL_TASKS, |abort| {
                matches!(abort, Abort::ParentStage(_) | Abort::ParentJob(_))
            });
            if is_target {
                self.revive(stage, &target.tasks(), |_| true);
            }
        }
        self.consult_parents(id, archive);

        let mut dependents = FxHashMap::<JobId, Vec<&Job>>::default();
        for job in archive.values() {
            job.awaited.iter().for_each(|parent| dependents.entry(*parent).or_default().push(job));
        }
        let mut revived = vec![id];
        let mut next = 0;
        while let Some(parent) = revived.get(next) {
            next += 1;
            for job in dependents.get(parent).into_iter().flatten() {
                if self.state.job(job.id).is_none() && self.revive_dependent(job) {
                    // With another parent that has failed, it is aborted again, now in that one's name.
                    self.consult_parents(job.id, archive);
                    revived.extend(self.state.job(job.id).map(|job| job.id));
                }
            }
        }
        Ok(revived)
    }

    fn check_retry(&self, job: &Job, target: Target, archive: &Archive) -> Result<(), Rejected> {
        let conflict = |cause: String| Err(Rejected::Conflict(format!("job {}: {cause}", job.id)));
        let has_failed =
            |parent: &&JobId| self.state.job(**parent).is_none() && !has_succeeded(archive, **parent);
        if let Some(parent) = job.awaited.iter().find(has_failed) {
            return conflict(format!("it comes after job {parent}, which did not succeed; retry that one"));
        }
        let queue = self.state.layout().queue(job.queue);
        if queue.scheduler.is_none() || queue.stopped {
            return conflict(format!("its queue {:?} no longer takes jobs", queue.name));
        }
        self.state.layout().check_submitter(&job.owner, job.queue).map_err(Rejected::Forbidden)?;
        let aborted = target.stages(job).flat_map(|id| job.stage(id.stage).aborted());
        let aborts: Vec<_> = aborted.filter(|(_, tasks)| !tasks.slice(&target.tasks()).is_empty()).collect();
        match aborts[..] {
            [] => conflict("nothing there has failed or been cancelled".into()),
            [(Abort::ParentStage(parent), _)] if target.stage.is_some() => conflict(format!(
                "stage {:?} must succeed first; retry that one",
                job.stage(*parent).spec.name
            )),
            _ => Ok(()),
        }
    }

    /// Brings back a finished job if it was aborted only because a parent was, and says whether it was.
    pub(super) fn revive_dependent(&mut self, job: &Job) -> bool {
        let is_parents = |abort| matches!(abort, Abort::ParentJob(_));
        let is_dependent =
            job.stages.iter().flat_map(|stage| stage.aborted()).any(|(abort, _)| is_parents(*abort));
        if !is_dependent || self.state.layout().queue(job.queue).scheduler.is_none() {
            return false;
        }
        self.add_job(job.clone());
        job.stage_ids().for_each(|stage| self.revive(stage, &ALL_TASKS, is_parents));
        true
    }

    fn revive(&mut self, stage: StageId, within: &std::ops::Range<u32>, wanted: impl Fn(Abort) -> bool) {
        let mut tasks = TaskSet::default();
        for (_, aborted) in
            self.job(stage.job).stage(stage.stage).aborted().iter().filter(|(abort, _)| wanted(*abort))
        {
            tasks.insert_all(&aborted.slice(within));
        }
        if !tasks.is_empty() {
            self.emit(Change::Revived { stage, tasks: Box::new(tasks) });
        }
    }
}
