//! A line: waiting stages that are alike, in their policy's order. If the first cannot start, neither can the rest.

use std::collections::BTreeSet;

use ohm_cellstate::{AccountId, Amounts, JobId, QueueId, Refusal, ShapeId, Span, StageId, Time};

use crate::Rank;
use crate::scheduler::PATIENCE;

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
    /// There is room, but it holds out for some that is nearer its input, until the given time.
    FarFromInput(Time),
    /// There is room, but it holds out for some on nodes that suit it better, until the given time.
    Unsuited(Time),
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
    /// Its tasks would rather be near their input.
    pub has_preference: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Kind {
    Tasks,
    Gangs {
        size: u32,
    },
    /// A stage with a hold, one that waits for its input or its hardware, or a gang of several shapes, is like no other.
    Alone(StageId),
}

#[derive(Debug)]
pub struct Line {
    pub(crate) likeness: Likeness,
    pub(crate) queue: QueueId,
    /// CPU, memory and GPU for one task.
    pub(crate) demand: [i64; 3],
    /// Apart from the rest, since most looks at a line need no more, and many lines have no more.
    pub(crate) head: Option<Position>,
    pub(crate) rest: BTreeSet<Position>,
    /// Its head as its user's lines list it.
    pub(crate) listed: Option<Position>,
    /// Stages that belong to it, even if this round has drafted all their tasks.
    pub(crate) members: usize,
    pub(crate) wait: Option<Wait>,
    pub(crate) is_open: bool,
    pub(crate) formed: Time,
    /// When it formed, or last started a task.
    pub(crate) last_progress: Time,
    /// After the cell has refused it a hold, when to ask again.
    pub(crate) unholdable_until: Time,
    /// Until when it is no use asking for evictions, for a job of this priority or a lower one.
    pub(crate) refused_evictions: Option<(Time, i32)>,
    /// The state of the nodes for which `Wait::Unplaceable` was last decided, and the answer.
    pub(crate) placeable: Option<(u64, bool)>,
}

impl Line {
    pub(crate) fn new(likeness: Likeness, queue: QueueId, demand: &Amounts, last_progress: Time) -> Self {
        Self {
            likeness,
            queue,
            demand: demand.columns(),
            head: None,
            rest: BTreeSet::new(),
            listed: None,
            members: 0,
            wait: None,
            is_open: true,
            formed: last_progress,
            last_progress,
            unholdable_until: Time::default(),
            refused_evictions: None,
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

    pub fn longest_run(&self) -> Span {
        self.likeness.time_limit.unwrap_or(Span(i64::MAX))
    }

    #[inline]
    pub fn head(&self) -> Option<Position> {
        self.head
    }

    #[inline]
    pub(crate) fn insert(&mut self, position: Position) {
        let later = if self.head.is_none_or(|head| position < head) {
            self.head.replace(position)
        } else {
            Some(position)
        };
        self.rest.extend(later);
    }

    #[inline]
    pub(crate) fn remove(&mut self, position: Position) {
        if self.head == Some(position) {
            self.head = self.rest.pop_first()
        } else {
            _ = self.rest.remove(&position)
        }
    }

    /// Quicker than removing the one and inserting the other, if the head stays the head.
    #[inline]
    pub(crate) fn replace(&mut self, old: Position, new: Position) {
        if self.head == Some(old) && (new <= old || self.rest.first().is_none_or(|next| new < *next)) {
            self.head = Some(new);
        } else if old != new {
            self.remove(old);
            self.insert(new);
        }
    }

    /// Whether it is worth trying to place its head.
    #[inline]
    pub fn is_open(&self) -> bool {
        self.is_open && self.head.is_some()
    }

    /// Whether it waits for something that other jobs could take from it.
    pub fn is_blocked(&self) -> bool {
        matches!(
            self.wait,
            Some(Wait::NoRoom | Wait::Limit(_) | Wait::Behind(_) | Wait::FarFromInput(_) | Wait::Unsuited(_))
        )
    }

    /// Whether only its own user's jobs compete for what it waits for.
    pub fn is_at_user_limit(&self) -> bool {
        matches!(self.wait, Some(Wait::Limit(Refusal::UserLimit { .. })))
    }

    pub(crate) fn is_starving(&self, now: Time) -> bool {
        self.last_progress + PATIENCE <= now
    }

    /// When time alone ends its wait.
    pub(crate) fn rests_until(&self) -> Option<Time> {
        if let Some(Wait::Refused(_, until) | Wait::FarFromInput(until) | Wait::Unsuited(until)) = self.wait {
            Some(until)
        } else {
            None
        }
    }

    pub(crate) fn close(&mut self, wait: Wait) {
        (self.wait, self.is_open) = (Some(wait), false);
    }
}
