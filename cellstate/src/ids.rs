//! Identifiers. Each is its own type, so one cannot be passed for another.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// A short text that is copied often: the name of a node, queue, user, label or resource.
pub type Name = Arc<str>;

macro_rules! table_id {
    ($($(#[$doc:meta])* $name:ident($int:ty);)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(pub $int);

        impl $name {
            pub fn from_index(index: usize) -> Self {
                Self(index.try_into().expect("the limits keep every table within its id"))
            }

            pub fn index(self) -> usize {
                self.0 as usize
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    )*};
}

table_id! {
    /// Never reused; a lower id is an older job.
    #[derive(utoipa::ToSchema)]
    JobId(u64);
    NodeId(u32);
    QueueId(u32);
    /// One user in one leaf queue.
    AccountId(u32);
    /// A class of tasks that fit the same nodes.
    ShapeId(u32);
    SchedulerId(u8);
    /// The position of a stage in its job.
    StageIndex(u16);
    /// The position of a task in its stage.
    TaskIndex(u32);
    /// Work that takes room in the cell but was not placed by it.
    OccupantId(u64);
    /// A bound on how many of some tasks may be evicted.
    BudgetId(u64);
}

impl QueueId {
    pub const ROOT: Self = Self(0);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct StageId {
    pub job: JobId,
    pub stage: StageIndex,
}

impl StageId {
    pub fn task(self, index: TaskIndex) -> TaskId {
        TaskId { job: self.job, stage: self.stage, index }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TaskId {
    pub job: JobId,
    pub stage: StageIndex,
    pub index: TaskIndex,
}

impl TaskId {
    pub fn stage_id(self) -> StageId {
        StageId { job: self.job, stage: self.stage }
    }
}

/// One try at running a task. It is never reused, and a higher id is a younger attempt.
///
/// The low bits are its slot in the table of live attempts, so finding one needs no hashing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct AttemptId(pub u64);

impl AttemptId {
    const SLOT_BITS: u32 = 24;
    pub(crate) const SLOTS: usize = 1 << Self::SLOT_BITS;

    pub(crate) fn new(serial: u64, slot: usize) -> Self {
        Self(serial << Self::SLOT_BITS | slot as u64)
    }

    /// Counts the attempts of the cell, from 1.
    pub const fn serial(self) -> u64 {
        self.0 >> Self::SLOT_BITS
    }

    /// No two live attempts share one, and they are reused, so a driver can keep a table by it.
    pub fn slot(self) -> usize {
        self.0 as usize & (Self::SLOTS - 1)
    }
}

impl fmt::Display for AttemptId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A point in the cell's life: an epoch, raised at each start, and the number of changes since.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Version(u64);

impl Version {
    const CHANGE_BITS: u32 = 42;
    pub(crate) const LAST_EPOCH: u64 = u64::MAX >> Self::CHANGE_BITS;

    pub(crate) fn start_of(epoch: u64) -> Self {
        Self(epoch << Self::CHANGE_BITS)
    }

    pub fn epoch(self) -> u64 {
        self.0 >> Self::CHANGE_BITS
    }

    pub(crate) fn next_epoch(self) -> Self {
        Self::start_of(self.epoch() + 1)
    }

    /// Whether a batch from this version can come next after `last`: it carries on, or opens the next epoch.
    pub fn follows(self, last: Self) -> bool {
        self == last || self == last.next_epoch()
    }

    pub(crate) fn plus(self, changes: usize) -> Self {
        Self(self.0 + changes as u64)
    }

    pub(crate) fn minus(self, changes: usize) -> Self {
        Self(self.0 - changes as u64)
    }

    /// How many changes lie between `earlier` and this version, if they share an epoch.
    pub fn since(self, earlier: Self) -> u64 {
        self.0.saturating_sub(earlier.0)
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.epoch(), self.0 & ((1 << Self::CHANGE_BITS) - 1))
    }
}

impl FromStr for Version {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parse = |(epoch, changes): (&str, &str)| {
            let changes = changes.parse::<u64>().ok().filter(|changes| changes >> Self::CHANGE_BITS == 0)?;
            Some(Self(epoch.parse::<u64>().ok()?.checked_mul(1 << Self::CHANGE_BITS)? | changes))
        };
        text.split_once('.').and_then(parse).ok_or_else(|| format!("{text:?} is not a version of the cell"))
    }
}

/// One thread of one scheduler.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ThreadId {
    pub scheduler: SchedulerId,
    pub thread: u16,
}

impl ThreadId {
    /// The one of a scheduler's `threads` that has this job.
    pub fn dealt(job: JobId, scheduler: SchedulerId, threads: u16) -> Self {
        Self { scheduler, thread: (job.0 % u64::from(threads)) as u16 }
    }
}
