//! Jobs and stages in the cell, and where each of their tasks stands.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{AddAssign, Range};

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::attempt::LiveList;
use crate::learning::Leaning;
use crate::{
    AccountId, Ask, Fate, JobId, Name, NodeId, Outcome, QueueId, ShapeId, Span, StageId, StageIndex,
    StageSpec, Start, TaskIndex, TaskSet, Time, Timing,
};

/// The state of a job or a task, as users see it.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    strum::Display,
    strum::EnumString,
    strum::IntoStaticStr,
    strum::VariantArray,
    strum::VariantNames,
    utoipa::ToSchema,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum WorkState {
    Pending,
    Running,
    Succeeded,
    Failed,
    Cancelled,
}

impl WorkState {
    pub fn is_final(self) -> bool {
        !matches!(self, Self::Pending | Self::Running)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
pub struct TaskCounts {
    pub pending: u64,
    pub running: u64,
    pub succeeded: u64,
    pub failed: u64,
    pub cancelled: u64,
}

impl TaskCounts {
    pub fn one(state: WorkState) -> Self {
        let [pending, running, succeeded, failed, cancelled] =
            std::array::from_fn(|at| (at == state as usize).into());
        Self { pending, running, succeeded, failed, cancelled }
    }

    pub fn finished(&self) -> u64 {
        self.succeeded + self.failed + self.cancelled
    }

    pub fn total(&self) -> u64 {
        self.pending + self.running + self.finished()
    }

    pub fn state(&self) -> WorkState {
        match self {
            Self { pending: 1.., running: 0, succeeded: 0, failed: 0, .. } => WorkState::Pending,
            Self { pending: 1.., .. } | Self { running: 1.., .. } => WorkState::Running,
            Self { failed: 1.., .. } => WorkState::Failed,
            Self { cancelled: 1.., .. } => WorkState::Cancelled,
            Self { succeeded: 1.., .. } => WorkState::Succeeded,
            // A service that is scaled to nothing.
            _ => WorkState::Pending,
        }
    }
}

impl AddAssign for TaskCounts {
    fn add_assign(&mut self, other: Self) {
        self.pending += other.pending;
        self.running += other.running;
        self.succeeded += other.succeeded;
        self.failed += other.failed;
        self.cancelled += other.cancelled;
    }
}

/// Why a task will not run again unless it is retried.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Abort {
    /// Its last attempt failed or was lost, and its budget is spent.
    Failed,
    /// No node could hold it, and none will join.
    Unplaceable,
    Cancelled,
    ParentJob(JobId),
    ParentStage(StageIndex),
    /// Another task of its gang was aborted.
    Gang,
}

impl Abort {
    pub fn state(self) -> WorkState {
        if matches!(self, Self::Failed | Self::Unplaceable) {
            WorkState::Failed
        } else {
            WorkState::Cancelled
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TaskPhase {
    Waiting,
    /// A service's task, until its backoff ends.
    Delayed(Time),
    Aborted(Abort),
    /// It has a live attempt, or has succeeded. Telling which takes the attempts.
    Placed,
}

/// The past of a task that has had a setback. Most tasks have none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TaskRecord {
    /// How many numbers its attempts have used. While it has live attempts, one less.
    pub attempts: u32,
    /// For a service, how many short runs it has had in a row.
    pub failures: u32,
    pub losses: u32,
    pub failed_on: Option<NodeId>,
    pub not_before: Time,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Setbacks {
    delayed: TaskSet,
    aborted: Vec<(Abort, TaskSet)>,
    records: BTreeMap<TaskIndex, TaskRecord>,
    suspects: Vec<NodeId>,
}

/// How many of a stage's tasks have succeeded on each node.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Output(BTreeMap<NodeId, u32>);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stage {
    pub spec: StageSpec,
    pub shape: ShapeId,
    /// When all that it comes after had succeeded.
    pub opened: Option<Time>,
    pub waiting: TaskSet,
    pub queued: u32,
    pub running: u32,
    pub succeeded: u32,
    setbacks: Option<Box<Setbacks>>,
    pub(crate) timing: Option<Box<Timing>>,
    pub(crate) leaning: Leaning,
    /// Only if another stage comes after it.
    pub(crate) output: Option<Box<Output>>,
    /// The slots of its live attempts, in states that track attempts.
    #[serde(skip)]
    pub(crate) live: LiveList,
}

impl Stage {
    const MOST_SUSPECTS: usize = 8;
    const LONGEST_BACKOFF: Span = Span::from_secs(60);

    pub(crate) fn new(spec: StageSpec, shape: ShapeId, opened: Option<Time>) -> Self {
        let waiting = TaskSet::from(0..spec.count);
        Self {
            spec,
            shape,
            opened,
            waiting,
            queued: 0,
            running: 0,
            succeeded: 0,
            setbacks: None,
            timing: None,
            leaning: Leaning::default(),
            output: None,
            live: LiveList::default(),
        }
    }

    #[inline]
    pub fn has_ready_tasks(&self) -> bool {
        self.opened.is_some() && !self.waiting.is_empty()
    }

    /// The lowest tasks that may be placed, as far as they are consecutive.
    #[inline]
    pub(crate) fn next_ready(&self) -> Range<u32> {
        if self.opened.is_some() { self.waiting.lowest_range() } else { 0..0 }
    }

    /// Reads the fields that the end of an attempt uses. See [`State::warm`](crate::State::warm).
    #[inline]
    pub(crate) fn warm(&self) {
        let Self { spec, opened, waiting, running, setbacks, live, .. } = self;
        let flags = [spec.rules.is_service(), opened.is_some(), setbacks.is_some()].map(u32::from);
        std::hint::black_box(flags.iter().sum::<u32>() ^ waiting.len() ^ running ^ live.len() as u32);
    }

    /// A success of any of its tasks is just that.
    #[inline]
    pub fn is_untroubled(&self) -> bool {
        self.setbacks.is_none() && !self.spec.rules.is_service()
    }

    pub fn delayed(&self) -> Option<&TaskSet> {
        self.setbacks.as_ref().map(|setbacks| &setbacks.delayed).filter(|delayed| !delayed.is_empty())
    }

    pub fn aborted(&self) -> &[(Abort, TaskSet)] {
        self.setbacks.as_ref().map_or(&[], |setbacks| &setbacks.aborted)
    }

    /// The nodes where its tasks last failed, which retries should avoid.
    #[inline]
    pub fn suspects(&self) -> &[NodeId] {
        self.setbacks.as_ref().map_or(&[], |setbacks| &setbacks.suspects)
    }

    #[inline]
    pub fn record(&self, task: TaskIndex) -> TaskRecord {
        self.setbacks.as_ref().and_then(|setbacks| setbacks.records.get(&task)).copied().unwrap_or_default()
    }

    #[inline]
    pub fn next_attempt_number(&self, task: TaskIndex, start: Start) -> u32 {
        self.record(task).attempts + 1 + u32::from(start == Start::Backup)
    }

    /// Uses up a number, other than by an ending that decides the task.
    #[cold]
    pub(crate) fn count_attempt(&mut self, task: TaskIndex) {
        self.setbacks.get_or_insert_default().records.entry(task).or_default().attempts += 1;
    }

    /// When a task could first start its present attempt; for one in a backoff, when it will.
    pub fn ready_since(&self, task: TaskIndex) -> Time {
        self.record(task).not_before.max(self.opened.unwrap_or_default())
    }

    pub fn phase(&self, task: TaskIndex) -> TaskPhase {
        if self.waiting.contains(task) {
            TaskPhase::Waiting
        } else if self.delayed().is_some_and(|delayed| delayed.contains(task)) {
            TaskPhase::Delayed(self.record(task).not_before)
        } else {
            let abort = self.aborted().iter().find(|(_, tasks)| tasks.contains(task));
            abort.map_or(TaskPhase::Placed, |(abort, _)| TaskPhase::Aborted(*abort))
        }
    }

    pub fn counts(&self) -> TaskCounts {
        let pending = self.waiting.len() + self.queued + self.delayed().map_or(0, TaskSet::len);
        let (running, succeeded) = (self.running.into(), self.succeeded.into());
        let mut counts = TaskCounts { pending: pending.into(), running, succeeded, ..TaskCounts::default() };
        for (abort, tasks) in self.aborted() {
            let count =
                if abort.state() == WorkState::Failed { &mut counts.failed } else { &mut counts.cancelled };
            *count += u64::from(tasks.len());
        }
        counts
    }

    /// The tasks in `range` that wait, now or after a backoff.
    pub(crate) fn unplaced(&self, range: &Range<u32>) -> TaskSet {
        let mut tasks = self.waiting.slice(range);
        if let Some(delayed) = self.delayed() {
            tasks.insert_all(&delayed.slice(range));
        }
        tasks
    }

    /// Nothing of it runs or waits. Only a state that tracks attempts can tell.
    #[inline]
    pub(crate) fn is_quiet(&self) -> bool {
        self.live.is_empty() && self.waiting.is_empty() && self.delayed().is_none()
    }

    /// Every task has succeeded, though an attempt that lost to its twin may still be stopping.
    pub(crate) fn is_done(&self) -> bool {
        self.is_quiet() || self.spec.rules.speculate && self.succeeded == self.spec.count
    }

    /// Takes tasks out of whichever sets they are in.
    pub(crate) fn forget(&mut self, tasks: &TaskSet) {
        self.waiting.remove_all(tasks);
        if let Some(setbacks) = &mut self.setbacks {
            setbacks.delayed.remove_all(tasks);
            setbacks.aborted.iter_mut().for_each(|(_, aborted)| aborted.remove_all(tasks));
            setbacks.aborted.retain(|(_, aborted)| !aborted.is_empty());
        }
    }

    pub(crate) fn aborted_mut(&mut self, abort: Abort) -> &mut TaskSet {
        let aborted = &mut self.setbacks.get_or_insert_default().aborted;
        let at = aborted.iter().position(|(own, _)| *own == abort).unwrap_or_else(|| {
            aborted.push((abort, TaskSet::default()));
            aborted.len() - 1
        });
        &mut aborted[at].1
    }

    pub(crate) fn refund(&mut self, tasks: &TaskSet) {
        let Some(setbacks) = &mut self.setbacks else { return };
        for range in tasks.ranges() {
            for (_, record) in setbacks.records.range_mut(TaskIndex(range.start)..TaskIndex(range.end)) {
                (record.failures, record.losses) = (0, 0);
            }
        }
    }

    /// Books the end of an attempt. A gang remembers its successes too, since a restart runs them again.
    #[inline]
    pub(crate) fn settle(
        &mut self,
        task: TaskIndex,
        node: NodeId,
        outcome: Outcome,
        fate: Fate,
        gang: bool,
        at: Time,
    ) {
        match fate {
            Fate::Succeeded => {
                self.succeeded += 1;
                self.output.iter_mut().for_each(|output| *output.0.entry(node).or_default() += 1);
            }
            Fate::Requeued => self.waiting.insert(task),
            Fate::Delayed { .. } => self.setbacks.get_or_insert_default().delayed.insert(task),
            Fate::Failed => self.aborted_mut(Abort::Failed).insert(task),
            Fate::Cancelled => self.aborted_mut(Abort::Cancelled).insert(task),
            Fate::Dropped | Fate::Undecided => {}
        }
        if fate == Fate::Succeeded && !gang {
            if let Some(setbacks) = &mut self.setbacks {
                setbacks.records.remove(&task);
                setbacks.suspects.retain(|suspect| *suspect != node);
            }
        } else if !matches!(outcome, Outcome::Returned | Outcome::Superseded) {
            self.setbacks.get_or_insert_default().remember(task, node, outcome, fate, at);
        } else if fate != Fate::Undecided && self.spec.rules.speculate && self.record(task).attempts > 0 {
            // Its number is free again, but a backup of it may have had the next.
            self.count_attempt(task);
        }
    }
}

impl Setbacks {
    fn remember(&mut self, task: TaskIndex, node: NodeId, outcome: Outcome, fate: Fate, at: Time) {
        let record = self.records.entry(task).or_default();
        (record.attempts, record.not_before) = (record.attempts + u32::from(fate != Fate::Undecided), at);
        match (fate, outcome) {
            (Fate::Delayed { short_runs }, _) => {
                record.failures = short_runs.into();
                let backoff = Span::from_secs(1 << (short_runs - 1).min(16));
                record.not_before = at + backoff.min(Stage::LONGEST_BACKOFF);
            }
            (Fate::Undecided, _) => {}
            (_, Outcome::Failed) => record.failures += 1,
            (_, Outcome::Lost) => record.losses += 1,
            _ => {}
        }
        if outcome == Outcome::Failed {
            record.failed_on = Some(node);
            self.suspects.retain(|suspect| *suspect != node);
            self.suspects.insert(0, node);
            self.suspects.truncate(Stage::MOST_SUSPECTS);
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Job {
    pub id: JobId,
    pub name: Option<Name>,
    pub owner: Name,
    pub queue: QueueId,
    pub account: AccountId,
    pub priority: i32,
    pub gang: bool,
    pub submitted: Time,
    /// It is soft: missing it stops nothing.
    pub deadline: Option<Time>,
    pub after: Vec<JobId>,
    /// Those of `after` that have not yet succeeded.
    pub awaited: BTreeSet<JobId>,
    /// The whole job was cancelled, which ends even a service with no tasks.
    pub is_cancelled: bool,
    /// A gang's tasks share one budget of retries.
    pub gang_failures: u32,
    pub stages: SmallVec<[Stage; 1]>,
}

impl Job {
    #[inline]
    pub fn stage(&self, index: StageIndex) -> &Stage {
        &self.stages[index.index()]
    }

    pub fn stage_ids(&self) -> impl Iterator<Item = StageId> + use<> {
        let job = self.id;
        (0..self.stages.len()).map(move |index| StageId { job, stage: StageIndex::from_index(index) })
    }

    pub fn counts(&self) -> TaskCounts {
        let mut counts = TaskCounts::default();
        self.stages.iter().for_each(|stage| counts += stage.counts());
        counts
    }

    #[inline]
    pub fn speculates(&self) -> bool {
        self.stages.iter().any(|stage| stage.spec.rules.speculate)
    }

    /// Every task has succeeded, so only a beaten attempt can keep it in the cell.
    pub(crate) fn has_only_losers_left(&self) -> bool {
        self.speculates() && self.final_state() == WorkState::Succeeded
    }

    /// Whether it has had a stage that could start, and so counts against `max_running_jobs`.
    pub fn is_under_way(&self) -> bool {
        self.stages.iter().any(|stage| stage.opened.is_some())
    }

    /// The nodes that have output of a stage's parents, each with a number of their tasks. A node may come twice.
    pub fn parents_output(&self, index: StageIndex) -> impl Iterator<Item = (NodeId, u32)> {
        let outputs =
            self.stage(index).spec.after.iter().filter_map(|parent| self.stage(*parent).output.as_ref());
        outputs.flat_map(|output| &output.0).map(|(node, tasks)| (*node, *tasks))
    }

    /// The state that it ends in, once nothing of it runs or waits.
    pub fn final_state(&self) -> WorkState {
        match self.counts().state() {
            WorkState::Failed => WorkState::Failed,
            WorkState::Succeeded if self.stages.iter().all(|stage| !stage.spec.rules.is_service()) => {
                WorkState::Succeeded
            }
            _ => WorkState::Cancelled,
        }
    }

    /// How many of a stage's tasks may be placed now. A gang waits until all of it has stopped.
    #[inline]
    pub fn ready_tasks(&self, index: StageIndex) -> u32 {
        let is_regrouping = |stage: &Stage| stage.running > 0 || stage.delayed().is_some();
        let stage = self.stage(index);
        if stage.opened.is_none() || self.gang && self.stages.iter().any(is_regrouping) {
            0
        } else {
            stage.waiting.len()
        }
    }

    #[inline]
    pub fn ask(&self, index: StageIndex, now: Time) -> Ask {
        let stage = self.stage(index);
        let sure_end = stage.spec.rules.time_limit.map_or(Time::NEVER, |limit| now + limit);
        Ask {
            stage: StageId { job: self.id, stage: index },
            shape: stage.shape,
            account: self.account,
            sure_end,
        }
    }
}
