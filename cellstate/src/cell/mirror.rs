//! For a driver that mirrors another system, which decides when tasks come and go.
//!
//! The tasks of a stage are interchangeable: the driver adds and withdraws them by number, and says which is which
//! only once they are placed. Nothing is ever requeued, so the waiting ones are always a stage's highest, and one
//! that leaves counts as a success. A job lasts for as long as it has a task.

use std::collections::{BTreeMap, BTreeSet};

use super::commit::Grant;
use super::{Cell, Rejected};
use crate::{
    AttemptId, Change, Ending, Fate, Job, JobId, Name, NodeId, Outcome, QueueId, Stage, StageId, StageIndex,
    StageSpec, Start, StopReason, TaskSet,
};

/// A job apart from its tasks.
#[derive(Clone, Debug)]
pub struct Heading {
    pub name: Name,
    pub owner: Name,
    pub queue: QueueId,
    pub priority: i32,
    pub gang: bool,
    pub may_evict: bool,
}

impl Cell {
    /// Whether the limits on unfinished jobs allow another.
    pub fn has_place_for(&self, heading: &Heading) -> Result<(), Rejected> {
        self.check_job_limits(&heading.owner, &[heading.queue])
    }

    /// Adds a job as it is, with none of its queue's checks and defaults.
    pub fn open_job(&mut self, heading: Heading, stages: impl IntoIterator<Item = StageSpec>) -> JobId {
        let Heading { name, owner, queue, priority, gang, may_evict } = heading;
        let (id, now) = (JobId(self.state.issued.job + 1), self.now());
        self.add_job(Job {
            id,
            name: Some(name),
            owner,
            queue,
            account: Default::default(),
            priority,
            gang,
            submitted: now,
            deadline: None,
            after: Vec::new(),
            awaited: BTreeSet::new(),
            is_cancelled: false,
            gang_failures: 0,
            stages: stages.into_iter().map(|spec| Stage::new(spec, Default::default(), Some(now))).collect(),
        });
        self.shields.meek.extend((!may_evict).then_some(id));
        self.review(id);
        id
    }

    /// The same for a stage.
    pub fn open_stage(&mut self, job: JobId, spec: StageSpec) -> StageId {
        let id = StageId { job, stage: StageIndex::from_index(self.job(job).stages.len()) };
        let mut stage =
            Stage::new(spec, Default::default(), self.job(job).is_under_way().then(|| self.now()));
        self.assign_shape(id, &mut stage);
        self.emit(Change::StageAdded { job, stage: Box::new(stage) });
        id
    }

    /// Gives a stage one more waiting task.
    pub fn enlist(&mut self, stage: StageId) {
        let count = self.job(stage.job).stage(stage.stage).spec.count + 1;
        self.emit(Change::Rescaled { stage, count, added: Box::new(TaskSet::from(count - 1..count)) });
    }

    /// Takes a waiting task away.
    pub fn withdraw(&mut self, id: StageId) {
        let stage = self.job(id.job).stage(id.stage);
        assert!(!stage.waiting.is_empty(), "only a waiting task is withdrawn");
        self.emit(Change::Rescaled { stage: id, count: stage.spec.count - 1, added: Box::default() });
        self.close_if_empty(id.job);
    }

    /// One of the stage's waiting tasks turns out to be on a node, whether it fits or not.
    pub fn adopt(&mut self, id: StageId, node: NodeId) -> AttemptId {
        if !self.job(id.job).is_under_way() {
            self.force_turnstiles(id.job);
        }
        let (job, earlier) = (self.job(id.job), self.unsealed.len());
        let task = job.stage(id.stage).waiting.first().expect("only a waiting task is adopted");
        let scheduler = self.state.layout().queue(job.queue).scheduler.expect("a job's queue is a leaf");
        let ask = job.ask(id.stage, self.now());
        let grant = Grant { ask, task, charge: self.state.room.charge_for(ask.shape, node), original: None };
        let placement = self.new_placement(grant, scheduler, Start::Now);
        self.emit(Change::Placed(placement));
        self.move_claimed_versions(earlier);
        placement.attempt
    }

    /// A placed task has gone. Nothing follows for the rest of its job, even in a gang.
    pub fn release(&mut self, id: AttemptId) {
        let Some(attempt) = self.state.attempt(id).cloned() else { return };
        let account = self.job(attempt.task.job).account;
        self.slots.give_back(id, attempt.scheduler);
        self.shields.forget(id);
        self.emit(Change::Ended(Ending {
            attempt: id,
            task: attempt.task,
            charge: attempt.charge,
            account,
            was_queued: false,
            // Of any other, a gang would keep a record.
            outcome: Outcome::Returned,
            fate: Fate::Succeeded,
            report: None,
        }));
        self.close_if_empty(attempt.task.job);
    }

    /// Releases a task that goes on as another, with another shape. Whoever waits for its room still does.
    pub fn replace(&mut self, old: AttemptId, new: AttemptId) {
        if let Some(reason) = self.state.attempt(old).and_then(|attempt| attempt.stop) {
            self.stop(new, reason);
            for terms in &mut self.hold_terms {
                if terms.victims.remove(&old) {
                    terms.victims.insert(new);
                }
            }
        }
        self.shields.pass_on(old, new);
        self.release(old);
    }

    /// The task is on its way out, so nothing need be evicted for its room.
    pub fn note_leaving(&mut self, id: AttemptId) {
        self.stop(id, StopReason::Cancelled);
    }

    /// The stage that an attempt is being evicted for.
    pub fn evicted_for(&self, victim: AttemptId) -> Option<StageId> {
        self.hold_terms.iter().find(|terms| terms.victims.contains(&victim)).map(|terms| terms.stage)
    }

    /// How many of a stage's tasks evictions are making room for, on each node.
    pub fn promises(&self, stage: StageId) -> Option<&BTreeMap<NodeId, u32>> {
        self.hold_terms.iter().find(|terms| terms.stage == stage).map(|terms| &terms.promises)
    }

    /// An eviction was refused. The task goes on under a new id, and is left alone for a while.
    pub fn reprieve(&mut self, victim: AttemptId) -> Option<AttemptId> {
        let attempt = self.state.attempt(victim)?;
        let (stage, node) = (attempt.task.stage_id(), attempt.charge.node);
        if let Some(claimant) = self.evicted_for(victim) {
            self.release_hold(claimant);
        }
        self.enlist(stage);
        let new = self.adopt(stage, node);
        self.shields.pass_on(victim, new);
        self.shields.spare(new, self.now());
        self.release(victim);
        Some(new)
    }

    fn close_if_empty(&mut self, job: JobId) {
        if self.job(job).stages.iter().all(Stage::is_quiet) {
            self.shields.meek.remove(&job);
            self.emit(Change::JobCancelled(job));
            self.review(job);
        }
    }
}
