//! Changes: the facts that the cell emits and that every copy of the state applies.
//!
//! They are stored as they are, so a released variant keeps its position and its fields.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{
    Abort, Account, AccountId, Ask, AttemptId, Charge, Grounds, Hold, Job, JobId, Layout, NodeId, NodeSpec,
    NodeStatus, OccupantId, Outcome, Profile, Recurrence, Report, RuleTag, SchedulerId, Shape, ShapeId, Span,
    Stage, StageId, StopReason, Strain, TaskId, TaskSet, Time, Version,
};

/// The changes of one critical section.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Batch {
    pub from: Version,
    pub at: Time,
    pub changes: Vec<Change>,
}

impl Batch {
    pub fn to(&self) -> Version {
        self.from.plus(self.changes.len())
    }
}

/// A change that moves room says so in full, so a replica can apply it without knowing the job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Change {
    Configured(Arc<Layout>),
    NodeSet {
        node: NodeId,
        spec: Arc<NodeSpec>,
        status: NodeStatus,
    },
    ShapeDefined {
        id: ShapeId,
        shape: Arc<Shape>,
    },
    AccountOpened(Box<Account>),
    Occupied {
        id: OccupantId,
        charge: Charge,
    },
    Vacated {
        id: OccupantId,
        charge: Charge,
    },
    Held {
        stage: StageId,
        hold: Option<Box<Hold>>,
    },

    /// Submitted, or back from the history for a retry.
    JobAdded(Box<Job>),
    StageAdded {
        job: JobId,
        stage: Box<Stage>,
    },
    ParentSucceeded {
        job: JobId,
        parent: JobId,
    },
    StageOpened(StageId),
    Aborted {
        stage: StageId,
        tasks: Box<TaskSet>,
        abort: Abort,
    },
    /// Aborted tasks wait again, with a fresh budget.
    Revived {
        stage: StageId,
        tasks: Box<TaskSet>,
    },
    BackoffEnded(TaskId),
    /// Every task of a gang's stage waits again, those that had succeeded too.
    Regrouped(StageId),
    Rescaled {
        stage: StageId,
        count: u32,
        added: Box<TaskSet>,
    },
    JobCancelled(JobId),
    /// It leaves the cell.
    JobFinished(JobId),

    Placed(Placement),
    Twinned {
        original: AttemptId,
        backup: AttemptId,
        grounds: Option<Box<Grounds>>,
    },
    /// A queued attempt takes the room that its predecessor has just left.
    Promoted(Placement),
    Stopping {
        attempt: AttemptId,
        reason: StopReason,
    },
    Ended(Ending),

    /// Every user's present use is added to their past, which fades a step.
    UseSampled,
    Strained {
        node: NodeId,
        strain: Strain,
    },
    /// One of the stage's tasks has succeeded, and would have taken so long on a standard node.
    Timed {
        stage: StageId,
        recurrence: Option<Recurrence>,
        took: Span,
    },
    /// One of the stage's tasks has succeeded, and what it used shows this profile.
    Profiled {
        stage: StageId,
        recurrence: Option<Recurrence>,
        shown: Profile,
    },
    /// See [`Attempt::has_won`](crate::Attempt::has_won).
    Won(AttemptId),
    /// Nothing has the shape any more. Only a cell with a rule says so.
    ShapeReleased(ShapeId),
    /// See [`Cell::notify`](crate::Cell::notify).
    Noticed(RuleTag),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Placement {
    pub attempt: AttemptId,
    pub task: TaskId,
    pub charge: Charge,
    pub account: AccountId,
    pub sure_end: Time,
    pub scheduler: SchedulerId,
    pub start: Start,
}

impl Placement {
    pub(crate) fn ask(&self) -> Ask {
        Ask {
            stage: self.task.stage_id(),
            shape: self.charge.shape,
            account: self.account,
            sure_end: self.sure_end,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Start {
    Now,
    /// Beside a running attempt of the same task.
    Backup,
    /// When a task of the same stage on the same node ends.
    Queued,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ending {
    pub attempt: AttemptId,
    pub task: TaskId,
    pub charge: Charge,
    pub account: AccountId,
    pub was_queued: bool,
    pub outcome: Outcome,
    pub fate: Fate,
    /// Left out for a plain success with nothing measured.
    pub report: Option<Box<Report>>,
}

/// What the end of an attempt means for its task.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fate {
    Succeeded,
    Failed,
    Cancelled,
    Requeued,
    Delayed {
        short_runs: u8,
    },
    /// Its service has been scaled down past it.
    Dropped,
    /// Its other attempt decides, or has decided.
    Undecided,
}

impl Change {
    #[inline]
    pub fn placement(&self) -> Option<&Placement> {
        if let Self::Placed(placement) = self { Some(placement) } else { None }
    }

    #[inline]
    pub fn ending(&self) -> Option<&Ending> {
        if let Self::Ended(ending) = self { Some(ending) } else { None }
    }

    /// Whether both start, or both end, tasks of one stage in the same way, so that they can be booked together.
    #[inline(always)]
    pub fn is_like(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Placed(a), Self::Placed(b)) => {
                a.task.stage_id() == b.task.stage_id() && (a.start, a.sure_end) == (b.start, b.sure_end)
            }
            (Self::Ended(a), Self::Ended(b)) => {
                a.task.stage_id() == b.task.stage_id()
                    && (a.was_queued, a.outcome, a.fate) == (b.was_queued, b.outcome, b.fate)
            }
            _ => false,
        }
    }

    /// The job whose tasks this change moves.
    #[inline]
    pub fn job(&self) -> Option<JobId> {
        use Change::*;
        match self {
            Placed(Placement { task, .. }) | Promoted(Placement { task, .. }) => Some(task.job),
            Ended(Ending { task, .. }) | BackoffEnded(task) => Some(task.job),
            JobAdded(job) => Some(job.id),
            StageAdded { job, .. } | ParentSucceeded { job, .. } | JobCancelled(job) | JobFinished(job) => {
                Some(*job)
            }
            StageOpened(stage) | Regrouped(stage) => Some(stage.job),
            Aborted { stage, .. } | Revived { stage, .. } | Rescaled { stage, .. } => Some(stage.job),
            Configured(_) | NodeSet { .. } | ShapeDefined { .. } | AccountOpened(_) | Occupied { .. } => None,
            Vacated { .. } | Held { .. } | Twinned { .. } | Stopping { .. } | Won(_) => None,
            UseSampled | Strained { .. } | Timed { .. } | Profiled { .. } => None,
            ShapeReleased(_) | Noticed(_) => None,
        }
    }
}
