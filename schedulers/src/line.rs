//! A line: waiting stages that are alike, in their policy's order. If the first cannot start, neither can the rest.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use ohm_cellstate::{
    AccountId, Amounts, Job, JobId, Ledger, QueueId, Refusal, ShapeId, Share, Span, StageId, Time,
};

/// A policy's order within a line; the lowest goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    pub priority: Reverse<i32>,
    pub share: Share,
}

impl Rank {
    pub fn by_priority(job: &Job) -> Self {
        Self { priority: Reverse(job.priority), share: Share::default() }
    }
}

/// Ranks a job, given what it uses, with what this round has drafted for it.
pub type Ranking = fn(&Job, &Amounts, &Ledger) -> Rank;

/// A stage's place in its line. Among equal ranks, the older job goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position {
    pub rank: Rank,
    pub(crate) turn: Turn,
    pub stage: StageId,
}

/// The job's id or, for a job sent to the tail, the newest id at the time and a count to break ties.
pub(crate) type Turn = (JobId, u64);

/// Why the tasks of a line do not start.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Wait {
    NoRoom,
    /// A queue's or a user's limit.
    Limit(Refusal),
    /// No node that takes work could hold it even if empty, or it alone is over a limit.
    Unplaceable,
    /// The policy lets nothing pass this job.
    Behind(JobId),
    /// The commit refused what the replica allows, so the line rests until the given time.
    Refused(Refusal, Time),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LineId(pub(crate) u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Likeness {
    pub account: AccountId,
    pub shape: ShapeId,
    pub time_limit: Option<Span>,
    pub kind: Kind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Kind {
    Tasks,
    Gangs {
        size: u32,
    },
    /// A stage with a hold, or a gang of several shapes, is like no other.
    Alone(StageId),
}

#[derive(Debug)]
pub struct Line {
    pub(crate) likeness: Likeness,
    queue: QueueId,
    /// CPU, memory and GPU for one task.
    pub(crate) demand: [i64; 3],
    pub(crate) positions: BTreeSet<Position>,
    /// Its head as its user's lines list it.
    pub(crate) listed: Option<Position>,
    /// Stages that belong to it, even if this round has drafted all their tasks.
    pub(crate) members: usize,
    pub(crate) wait: Option<Wait>,
    pub(crate) is_open: bool,
    /// When it formed, or last started a task.
    pub(crate) last_progress: Time,
    /// After the cell has refused it a hold, when to ask again.
    pub(crate) unholdable_until: Time,
    /// The state of the nodes for which `Wait::Unplaceable` was last decided, and the answer.
    pub(crate) placeable: Option<(u64, bool)>,
}

impl Line {
    pub(crate) fn new(likeness: Likeness, queue: QueueId, demand: &Amounts, last_progress: Time) -> Self {
        Self {
            likeness,
            queue,
            demand: [demand.cpu.0, demand.memory.0, demand.gpu.0],
            positions: BTreeSet::new(),
            listed: None,
            members: 0,
            wait: None,
            is_open: true,
            last_progress,
            unholdable_until: Time::default(),
            placeable: None,
        }
    }

    pub fn queue(&self) -> QueueId {
        self.queue
    }

    pub fn account(&self) -> AccountId {
        self.likeness.account
    }

    pub fn shape(&self) -> ShapeId {
        self.likeness.shape
    }

    pub fn time_limit(&self) -> Option<Span> {
        self.likeness.time_limit
    }

    #[inline]
    pub fn head(&self) -> Option<Position> {
        self.positions.first().copied()
    }

    /// Whether it is worth trying to place its head.
    #[inline]
    pub fn is_open(&self) -> bool {
        self.is_open && !self.positions.is_empty()
    }

    /// Whether it waits for something that other jobs could take from it.
    pub fn is_blocked(&self) -> bool {
        matches!(self.wait, Some(Wait::NoRoom | Wait::Limit(_) | Wait::Behind(_)))
    }

    /// Whether only its own user's jobs compete for what it waits for.
    pub fn is_at_user_limit(&self) -> bool {
        matches!(self.wait, Some(Wait::Limit(Refusal::UserLimit { .. })))
    }

    pub(crate) fn close(&mut self, wait: Wait) {
        (self.wait, self.is_open) = (Some(wait), false);
    }
}
