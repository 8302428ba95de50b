//! Moves jobs on: opens stages whose parents have succeeded, aborts those whose parents have not, and finishes jobs.

use super::Cell;
use crate::{Abort, Change, Job, JobId, Stage, StageId, TaskSet, WorkState};

/// Every index that a task can have.
pub(super) const ALL_TASKS: std::ops::Range<u32> = 0..u32::MAX;

impl Cell {
    /// Brings a job, and whatever waits for it, up to date. A list, not recursion, since chains can be long.
    pub(super) fn review(&mut self, job: JobId) {
        let mut next = Some(job);
        let mut affected = Vec::new();
        while let Some(id) = next {
            if self.state.job(id).is_some() {
                self.regroup_gang(id);
                while self.pass_gates(id) {}
                let job = self.job(id);
                if self.is_finished(job) {
                    affected.extend(self.finish(id));
                } else if job.has_only_losers_left() {
                    // A loser on a node that is out of touch takes a whole lease to stop.
                    affected.extend(self.tell_dependents(id, true));
                }
            }
            next = affected.pop();
        }
    }

    /// Opens or aborts the stages whose parents have ended, and says whether that may decide others.
    fn pass_gates(&mut self, id: JobId) -> bool {
        let mut has_aborted = false;
        for stage_id in self.job(id).stage_ids() {
            let job = self.job(id);
            let stage = job.stage(stage_id.stage);
            if stage.opened.is_some() {
                continue;
            }
            let parents = || stage.spec.after.iter().map(|index| (*index, job.stage(*index)));
            if let Some((index, _)) =
                parents().find(|(_, parent)| parent.is_quiet() && !parent.aborted().is_empty())
            {
                has_aborted |= self.abort(stage_id, stage.waiting.clone(), Abort::ParentStage(index));
            } else if job.awaited.is_empty()
                && parents().all(|(_, parent)| parent.is_done())
                && (job.is_under_way() || self.pass_turnstiles(id))
            {
                self.emit(Change::StageOpened(stage_id));
            }
        }
        has_aborted
    }

    /// Once a broken gang has wholly stopped, all of it runs again or none of it does.
    fn regroup_gang(&mut self, id: JobId) {
        let job = self.job(id);
        if !job.gang
            || job.stages.iter().any(|stage| !stage.live.is_empty())
            || job.stages.iter().all(Stage::is_quiet)
        {
            return;
        }
        if job.stages.iter().any(|stage| !stage.aborted().is_empty()) {
            return self.abort_unplaced(id, Abort::Gang);
        }
        for stage in job.stage_ids() {
            if self.job(id).stage(stage.stage).succeeded > 0 {
                self.emit(Change::Regrouped(stage));
            }
        }
    }

    fn is_finished(&self, job: &Job) -> bool {
        let has_failed_parent = || job.awaited.iter().any(|parent| self.state.job(*parent).is_none());
        let awaits_scaling =
            |stage: &Stage| stage.spec.count == 0 && !job.is_cancelled && !has_failed_parent();
        job.stages.iter().all(|stage| stage.is_quiet() && !awaits_scaling(stage))
    }

    /// Returns the jobs that were waiting for it.
    fn finish(&mut self, id: JobId) -> Vec<JobId> {
        let job = self.job(id);
        let (succeeded, queue, account) = (job.final_state() == WorkState::Succeeded, job.queue, job.account);
        let awaited: Vec<_> = job.awaited.iter().copied().collect();
        for stage in job.stage_ids() {
            self.release_hold(stage);
            self.paces.forget(stage);
            self.release_shape(self.job(id).stage(stage.stage).shape);
        }
        for parent in awaited {
            if let Some(waiting) = self.dependents.get_mut(&parent) {
                waiting.remove(&id);
            }
        }
        self.state.layout().ancestry(queue).for_each(|(queue, _)| self.job_counts[queue.index()] -= 1);
        self.user_job_counts[account.index()] -= 1;
        let gates = (!self.turnstiles.is_empty()).then(|| self.leave_turnstiles(id));
        self.emit(Change::JobFinished(id));
        gates.into_iter().for_each(|gates| self.let_in(gates));
        self.tell_dependents(id, succeeded)
    }

    fn tell_dependents(&mut self, id: JobId, succeeded: bool) -> Vec<JobId> {
        let dependents = Vec::from_iter(self.dependents.remove(&id).unwrap_or_default());
        for job in dependents.iter().copied() {
            if succeeded {
                self.emit(Change::ParentSucceeded { job, parent: id });
            } else {
                self.abort_unplaced(job, Abort::ParentJob(id));
            }
        }
        dependents
    }

    /// Enters a job that has just been added in the indexes.
    pub(super) fn index_job(&mut self, id: JobId) {
        let (job, layout) = (&self.state.jobs[&id], self.state.layout());
        self.job_counts.resize(layout.queue_slots(), 0);
        layout.ancestry(job.queue).for_each(|(queue, _)| self.job_counts[queue.index()] += 1);
        self.user_job_counts.resize(self.state.room.ledger.accounts().len(), 0);
        self.user_job_counts[job.account.index()] += 1;
        for parent in &job.awaited {
            self.dependents.entry(*parent).or_default().insert(id);
        }
    }

    pub(super) fn abort_unplaced(&mut self, job: JobId, abort: Abort) {
        for stage in self.job(job).stage_ids() {
            self.abort(stage, self.job(job).stage(stage.stage).unplaced(&ALL_TASKS), abort);
        }
    }

    /// Says whether there was any task to abort.
    pub(super) fn abort(&mut self, stage: StageId, tasks: TaskSet, abort: Abort) -> bool {
        let is_any = !tasks.is_empty();
        if is_any {
            self.emit(Change::Aborted { stage, tasks: Box::new(tasks), abort });
        }
        is_any
    }
}
