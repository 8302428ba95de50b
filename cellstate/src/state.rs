//! The state, and the one function that changes it.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::attempt::Attempts;
use crate::timing::Timings;
use crate::{
    Amounts, Attempt, AttemptId, Batch, Change, Charge, Ending, Fate, Job, JobId, Layout, NodeId, OccupantId,
    Outcome, Placement, Room, Scope, Stage, StageId, Start, StopReason, TaskId, TaskSet, Time, Version,
};

/// Few enough that what is read for them is still in the nearest cache when it is used.
pub(crate) const WARMED_AT_ONCE: usize = 32;

const CACHED_NODES_AND_JOBS: usize = 2048;

/// Nodes, queues and holds; the jobs in its [`Scope`]; and, if that is the whole cell, the live attempts.
#[derive(Clone, Debug, Default)]
pub struct State {
    pub(crate) scope: Scope,
    pub(crate) version: Version,
    pub(crate) time: Time,
    pub(crate) room: Room,
    pub(crate) jobs: FxHashMap<JobId, Box<Job>>,
    pub(crate) attempts: Attempts,
    pub(crate) occupants: BTreeMap<OccupantId, Charge>,
    pub(crate) issued: Issued,
    pub(crate) timings: Timings,
    /// How many stages have tasks ready to place.
    pub(crate) ready_stages: usize,
}

/// The highest ids given out so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub(crate) struct Issued {
    pub job: u64,
    pub attempt: u64,
    pub occupant: u64,
}

impl State {
    pub fn version(&self) -> Version {
        self.version
    }

    /// When it last changed.
    pub fn time(&self) -> Time {
        self.time
    }

    #[inline]
    pub fn room(&self) -> &Room {
        &self.room
    }

    pub fn layout(&self) -> &Layout {
        self.room.ledger.layout()
    }

    #[inline]
    pub fn job(&self, id: JobId) -> Option<&Job> {
        self.jobs.get(&id).map(|job| &**job)
    }

    /// The unfinished jobs, in no particular order.
    pub fn jobs(&self) -> impl ExactSizeIterator<Item = &Job> {
        self.jobs.values().map(|job| &**job)
    }

    /// Whether any job in its scope has a task that could be placed now.
    pub fn has_ready_tasks(&self) -> bool {
        self.ready_stages > 0
    }

    /// By queue, each including its descendants: what its jobs have and what is ready to start.
    pub fn demands(&self) -> Vec<Amounts> {
        let mut demands = vec![Amounts::default(); self.layout().queue_slots()];
        for (job, stage) in self.jobs().flat_map(|job| job.stages.iter().map(move |stage| (job, stage))) {
            let ready = stage.opened.map_or(0, |_| stage.waiting.len() + stage.queued);
            for (queue, _) in self.layout().ancestry(job.queue) {
                demands[queue.index()].add(&stage.spec.shape.demand, (stage.running + ready).into());
            }
        }
        demands
    }

    pub fn last_job_id(&self) -> JobId {
        JobId(self.issued.job)
    }

    #[inline]
    pub fn stage(&self, id: StageId) -> Option<&Stage> {
        self.job(id.job)?.stages.get(id.stage.index())
    }

    #[inline]
    pub fn attempt(&self, id: AttemptId) -> Option<&Attempt> {
        self.attempts.get(id)
    }

    pub fn occupant(&self, id: OccupantId) -> Option<Charge> {
        self.occupants.get(&id).copied()
    }

    pub fn attempts(&self) -> impl Iterator<Item = &Attempt> {
        self.attempts.slots().iter().flatten()
    }

    pub fn attempts_on(&self, node: NodeId) -> impl ExactSizeIterator<Item = &Attempt> + Clone {
        self.attempts.on_node(node)
    }

    pub fn attempts_of(&self, stage: StageId) -> impl Iterator<Item = &Attempt> {
        self.stage(stage).into_iter().flat_map(|stage| stage.live.iter()).map(|slot| self.attempts.at(slot))
    }

    /// The other live attempt of the same task.
    #[inline]
    pub fn twin(&self, id: AttemptId) -> Option<&Attempt> {
        self.attempt(*self.attempts.twins.get(&id)?)
    }

    /// Whether it stands for its task: of two attempts that still count, the older does.
    pub fn leads(&self, attempt: &Attempt) -> bool {
        attempt.counts() && self.twin(attempt.id).is_none_or(|twin| attempt.id < twin.id || !twin.counts())
    }

    /// Whether it is a backup whose original runs on, so that stopping it sets no task back.
    pub fn is_spare(&self, attempt: &Attempt) -> bool {
        attempt.is_backup
            && attempt.stop.is_none()
            && self.twin(attempt.id).is_some_and(|twin| twin.id < attempt.id && twin.stop.is_none())
    }

    /// Applies a batch. `before` sees each change with the state that it is about to change.
    #[inline]
    pub fn apply_batch(&mut self, batch: &Batch, mut before: impl FnMut(&Change, &Self)) {
        self.apply_in_runs(batch, |_, _| false, |run, state| before(&run[0], state));
    }

    /// The same, taking together each run of changes that are `alike`, which at most [`Change::is_like`] allows.
    #[inline(always)]
    pub(crate) fn apply_in_runs(
        &mut self,
        batch: &Batch,
        alike: impl Fn(&Change, &Change) -> bool,
        mut before: impl FnMut(&[Change], &Self),
    ) {
        (self.version, self.time) = (batch.from, batch.at);
        for changes in batch.changes.chunks(if self.is_large() { WARMED_AT_ONCE } else { usize::MAX }) {
            if self.is_large() {
                self.warm_for(changes);
            }
            for run in changes.chunk_by(&alike) {
                before(run, self);
                self.apply(run);
            }
        }
    }

    /// Whether it is too large to stay in the processor's caches.
    #[inline]
    pub(crate) fn is_large(&self) -> bool {
        self.room.node_slots() + self.jobs.len() > CACHED_NODES_AND_JOBS
    }

    #[inline]
    fn warm_for(&self, changes: &[Change]) {
        let mut ended = SmallVec::<[_; WARMED_AT_ONCE]>::new();
        for change in changes {
            match change {
                Change::Placed(placement) => self.warm_node(placement.charge.node),
                Change::Ended(ending) => {
                    self.warm_node(ending.charge.node);
                    ended.push(ending.task.stage_id());
                }
                _ => {}
            }
        }
        self.warm(ended.into_iter());
    }

    /// Reads what the ends of tasks of these stages will change.
    ///
    /// Tasks end all over a large cell, so each end misses the cache several times, one miss after another.
    /// In short loops that do nothing else, the processor has many of those misses in flight at once.
    #[inline]
    pub(crate) fn warm(&self, stages: impl Iterator<Item = StageId>) {
        let mut found = SmallVec::<[_; WARMED_AT_ONCE]>::new();
        stages.for_each(|stage| found.extend(self.job(stage.job).map(|job| (job, stage.stage))));
        for (job, stage) in found {
            std::hint::black_box(job.account.0 ^ u32::from(job.gang));
            // A stage that this very batch adds is not there yet.
            if let Some(stage) = job.stages.get(stage.index()) {
                stage.warm();
            }
        }
    }

    #[inline]
    pub(crate) fn warm_node(&self, node: NodeId) {
        if node.index() < self.room.node_slots() {
            let [cpu, memory, _] = self.room.headroom(node);
            std::hint::black_box(cpu ^ memory ^ self.attempts.on_node(node).len() as i64);
        }
    }

    /// Applies one change, or a run of changes that are [alike](Change::is_like).
    #[inline(always)]
    pub(crate) fn apply(&mut self, run: &[Change]) {
        self.version = self.version.plus(run.len());
        match &run[0] {
            Change::Placed(first) => self.place(first, run.iter().filter_map(Change::placement)),
            Change::Ended(first) => self.end(first, run.iter().filter_map(Change::ending)),
            other => self.apply_rare(other),
        }
    }

    fn apply_rare(&mut self, change: &Change) {
        let (now, has_attempts) = (self.time, self.scope == Scope::Cell);
        match change {
            Change::Placed(_) | Change::Ended(_) => unreachable!("`apply` takes these"),
            Change::Configured(layout) => self.room.ledger.configure(layout.clone()),
            Change::NodeSet { node, spec, status } => self.room.set_node(*node, spec, *status),
            Change::ShapeDefined { id, shape } => self.room.define_shape(*id, shape.clone()),
            Change::ShapeReleased(id) => self.room.rule.iter_mut().for_each(|rule| rule.defined(*id, None)),
            Change::Noticed(notice) => self.room.rule.iter_mut().for_each(|rule| rule.noticed(notice)),
            Change::AccountOpened(account) => self.room.ledger.open((**account).clone()),
            Change::Held { stage, hold } => self.room.set_hold(*stage, hold.as_deref().cloned()),
            Change::UseSampled => self.room.ledger.sample_use(),
            Change::Strained { node, strain } => self.room.set_strain(*node, *strain),
            Change::Timed { stage, recurrence, took } => {
                self.edit_stage(*stage, |stage, _, _| stage.timing.get_or_insert_default().add(*took));
                if let Some(recurrence) = recurrence {
                    self.timings.durations.edit(*recurrence, |timing| timing.add(*took));
                }
            }
            Change::Profiled { stage, recurrence, shown } => {
                self.edit_stage(*stage, |stage, _, _| stage.leaning = stage.leaning.after(*shown));
                if let Some(recurrence) = recurrence {
                    self.timings.profiles.edit(*recurrence, |leaning| *leaning = leaning.after(*shown));
                }
            }
            Change::Occupied { id, charge } => {
                self.issued.occupant = id.0;
                self.room.charge(charge.shape, [*charge], None, 1);
                self.occupants.extend(has_attempts.then_some((*id, *charge)));
            }
            Change::Vacated { id, charge } => {
                self.room.charge(charge.shape, [*charge], None, -1);
                self.occupants.remove(id);
            }

            Change::JobAdded(job) => {
                self.issued.job = self.issued.job.max(job.id.0);
                if self.scope.covers(job, self.layout()) {
                    self.insert_job(job.clone());
                }
            }
            Change::JobFinished(job) => drop(self.jobs.remove(job)),
            Change::StageAdded { job, stage } => {
                if let Some(job) = self.jobs.get_mut(job) {
                    self.ready_stages += usize::from(stage.has_ready_tasks());
                    job.stages.push((**stage).clone());
                }
            }
            Change::ParentSucceeded { job, parent } => {
                self.edit_job(*job, |job| _ = job.awaited.remove(parent))
            }
            Change::JobCancelled(job) => self.edit_job(*job, |job| job.is_cancelled = true),
            Change::StageOpened(stage) => self.edit_stage(*stage, |stage, _, _| stage.opened = Some(now)),
            Change::Aborted { stage, tasks, abort } => self.edit_stage(*stage, |stage, _, _| {
                stage.forget(tasks);
                stage.aborted_mut(*abort).insert_all(tasks);
            }),
            Change::Revived { stage, tasks } => {
                self.edit_job(stage.job, |job| (job.is_cancelled, job.gang_failures) = (false, 0));
                self.edit_stage(*stage, |stage, _, _| {
                    stage.opened =
                        stage.opened.map(|opened| if stage.waiting.is_empty() { now } else { opened });
                    stage.forget(tasks);
                    stage.refund(tasks);
                    stage.waiting.insert_all(tasks);
                });
            }
            Change::BackoffEnded(TaskId { job, stage, index }) => {
                self.edit_stage(StageId { job: *job, stage: *stage }, |stage, _, _| {
                    stage.forget(&TaskSet::from_iter([*index]));
                    stage.waiting.insert(*index);
                });
            }
            Change::Regrouped(stage) => self.edit_stage(*stage, |stage, _, _| {
                stage.succeeded = 0;
                stage.waiting = TaskSet::from(0..stage.spec.count);
                if let Some(delayed) = stage.delayed().cloned() {
                    stage.waiting.remove_all(&delayed);
                }
            }),
            Change::Rescaled { stage, count, added } => self.edit_stage(*stage, |stage, _, _| {
                stage.forget(&TaskSet::from(*count..stage.spec.count));
                stage.waiting.insert_all(added);
                stage.spec.count = *count;
            }),

            Change::Promoted(placement) => self.promote(placement),
            Change::Twinned { original, backup, .. } if has_attempts => {
                self.attempts.twins.extend([(*original, *backup), (*backup, *original)]);
            }
            Change::Stopping { attempt, reason } if has_attempts => {
                self.attempts.get_mut(*attempt).stop = Some(*reason)
            }
            Change::Won(attempt) if has_attempts => self.attempts.get_mut(*attempt).has_won = true,
            Change::Twinned { .. } | Change::Stopping { .. } | Change::Won(_) => {}
        }
    }

    pub(crate) fn insert_job(&mut self, job: Box<Job>) {
        self.ready_stages += job.stages.iter().filter(|stage| stage.has_ready_tasks()).count();
        self.jobs.insert(job.id, job);
    }

    fn edit_job(&mut self, id: JobId, edit: impl FnOnce(&mut Job)) {
        if let Some(job) = self.jobs.get_mut(&id) {
            edit(job);
        }
    }

    /// Does nothing for a job outside the scope. `edit` is also told whether the job is a gang.
    #[inline(always)]
    fn edit_stage(&mut self, id: StageId, edit: impl FnOnce(&mut Stage, Option<&mut Attempts>, bool)) {
        let Some(job) = self.jobs.get_mut(&id.job) else { return };
        let stage = &mut job.stages[id.stage.index()];
        self.ready_stages -= usize::from(stage.has_ready_tasks());
        edit(stage, (self.scope == Scope::Cell).then_some(&mut self.attempts), job.gang);
        self.ready_stages += usize::from(stage.has_ready_tasks());
    }

    #[inline(always)]
    fn place<'a>(&mut self, first: &Placement, run: impl DoubleEndedIterator<Item = &'a Placement> + Clone) {
        if first.start != Start::Queued {
            self.room.reserve(&first.ask(), run.clone().map(|placement| placement.charge), 1);
        }
        self.place_in_reserved_room(first, run);
    }

    /// [`State::apply`] for a run of placements whose room the commit took as it checked them.
    #[inline(always)]
    pub(crate) fn apply_reserved(&mut self, run: &[Change]) {
        self.version = self.version.plus(run.len());
        if let Some(Change::Placed(first)) = run.first() {
            self.place_in_reserved_room(first, run.iter().filter_map(Change::placement));
        }
    }

    #[inline(always)]
    fn place_in_reserved_room<'a>(
        &mut self,
        first: &Placement,
        run: impl DoubleEndedIterator<Item = &'a Placement> + Clone,
    ) {
        let (is_queued, is_backup, since) =
            (first.start == Start::Queued, first.start == Start::Backup, self.time);
        self.issued.attempt = run.clone().next_back().unwrap_or(first).attempt.serial();
        self.edit_stage(first.task.stage_id(), |stage, mut attempts, _| {
            for &Placement { attempt: id, task, charge, scheduler, start, .. } in run {
                if !is_backup {
                    stage.waiting.remove(task.index);
                    *(if is_queued { &mut stage.queued } else { &mut stage.running }) += 1;
                }
                if let Some(attempts) = &mut attempts {
                    let number = stage.next_attempt_number(task.index, start);
                    let attempt = Attempt {
                        id,
                        task,
                        number,
                        charge,
                        scheduler,
                        since,
                        is_queued,
                        is_backup,
                        has_won: false,
                        stop: None,
                        position_in_stage: 0,
                    };
                    stage.live.make_room(stage.waiting.len());
                    attempts.insert(attempt, &mut stage.live);
                }
                if is_backup {
                    stage.count_attempt(task.index);
                }
            }
        });
    }

    fn promote(&mut self, placement: &Placement) {
        let now = self.time;
        self.room.reserve(&placement.ask(), [placement.charge], 1);
        self.edit_stage(placement.task.stage_id(), |stage, attempts, _| {
            stage.queued -= 1;
            stage.running += 1;
            if let Some(attempts) = attempts {
                let attempt = attempts.get_mut(placement.attempt);
                (attempt.is_queued, attempt.charge, attempt.since) = (false, placement.charge, now);
                attempt.stop = attempt.stop.filter(|reason| *reason != StopReason::Withdrawn);
            }
        });
    }

    #[inline(always)]
    fn end<'a>(&mut self, first: &Ending, run: impl Iterator<Item = &'a Ending> + Clone) {
        let (Ending { task, charge, account, was_queued, outcome, fate, .. }, now) = (first, self.time);
        if !was_queued {
            self.room.charge(charge.shape, run.clone().map(|ending| ending.charge), Some(*account), -1);
        }
        if *outcome == Outcome::Failed {
            self.edit_job(task.job, |job| {
                job.gang_failures += u32::from(job.gang) * run.clone().count() as u32
            });
        }
        self.edit_stage(task.stage_id(), |stage, mut attempts, gang| {
            for ending in run {
                if *fate != Fate::Undecided {
                    *(if *was_queued { &mut stage.queued } else { &mut stage.running }) -= 1;
                }
                stage.settle(ending.task.index, ending.charge.node, *outcome, *fate, gang, now);
                if let Some(attempts) = &mut attempts {
                    attempts.remove(ending.attempt, &mut stage.live);
                }
            }
        });
    }
}
