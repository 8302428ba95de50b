//! Attempts: each try at running a task, how it can end, and the table of the live ones.

use std::fmt;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::{AttemptId, Bytes, Charge, NodeId, SchedulerId, Span, TaskId, Time};

/// Closing a few gaps is not worth the attempts that it would touch.
const TOLERATED_GAPS: usize = 64;

/// It fills one cache line.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[repr(align(64))]
pub struct Attempt {
    pub id: AttemptId,
    pub task: TaskId,
    /// Counts the task's attempts from 1.
    pub number: u32,
    pub charge: Charge,
    pub scheduler: SchedulerId,
    /// When it got its room or, while it is queued, when it joined the queue.
    pub since: Time,
    /// It waits on its node for the room of another task of its stage, and has none of its own yet.
    pub is_queued: bool,
    pub is_backup: bool,
    /// It has done its work, and has been told to put its output in place. No backup may overtake it now.
    pub has_won: bool,
    /// It has been told to stop, and keeps its room until it has.
    pub stop: Option<StopReason>,
    #[serde(skip)]
    pub(crate) position_in_stage: u32,
}

const _: () = assert!(size_of::<Option<Attempt>>() == 64);

impl Attempt {
    /// False once the task's other attempt has won.
    pub fn counts(&self) -> bool {
        self.stop != Some(StopReason::Superseded)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::Display)]
#[strum(serialize_all = "kebab-case")]
pub enum StopReason {
    /// A queued attempt should not start; if it already has, it may finish. A later reason overrides an earlier one.
    Withdrawn,
    Evicted,
    Drained,
    GangBroken,
    ScaledDown,
    Cancelled,
    Superseded,
}

/// How an attempt ended, as its node saw it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Exit {
    Code(i32),
    Signal(i32),
    TimedOut,
    OutOfMemory,
    CannotStart(Box<str>),
    /// It was told to stop, whatever status it then left with.
    Stopped,
    /// Its node lost the server, or lost track of it.
    Lost,
    /// It never started, and now never will.
    Returned,
    /// The node could not start it, through no fault of the task.
    NodeFault(Box<str>),
    /// It succeeded, but its output directory could not be put in place.
    Unpublished(Box<str>),
}

impl Exit {
    pub const SUCCESS: Self = Self::Code(0);
}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Code(code) => write!(f, "exited with status {code}"),
            Self::Signal(signal) => write!(f, "was killed by signal {signal}"),
            Self::TimedOut => f.write_str("ran past its time limit"),
            Self::OutOfMemory => f.write_str("used more memory than it asked for"),
            Self::CannotStart(cause) => write!(f, "could not start: {cause}"),
            Self::Stopped => f.write_str("was stopped"),
            Self::Lost => f.write_str("was lost with its node"),
            Self::Returned => f.write_str("never started"),
            Self::NodeFault(cause) => write!(f, "could not start, through a fault of the node: {cause}"),
            Self::Unpublished(cause) => write!(f, "could not put its output in place: {cause}"),
        }
    }
}

/// What the cell makes of an [`Exit`].
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    strum::Display,
    strum::IntoStaticStr,
    strum::VariantArray,
    utoipa::ToSchema,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Outcome {
    Succeeded,
    Failed,
    Evicted,
    Lost,
    Superseded,
    Cancelled,
    /// It never started, so it does not count as an attempt.
    Returned,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    pub run_time: Span,
    pub cpu_time: Span,
    pub peak_memory: Bytes,
    /// Written to standard output and standard error together.
    pub output: Bytes,
    /// Read from storage and written to it.
    pub disk: Bytes,
    /// Its part of what its machine sent or received.
    pub network: Bytes,
    /// Read and written by its processes, to files, pipes or anything else, whether or not a cache served it.
    pub io: Bytes,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    pub exit: Exit,
    pub usage: Usage,
}

impl From<Exit> for Report {
    fn from(exit: Exit) -> Self {
        Self { exit, usage: Usage::default() }
    }
}

/// The slots of a stage's live attempts. One that ends leaves a gap, so that ending it touches no other attempt.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct LiveList {
    slots: Vec<u32>,
    len: u32,
}

impl LiveList {
    const GAP: u32 = u32::MAX;

    pub fn len(&self) -> usize {
        self.len as usize
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Before the first attempt, so that a small stage's list never has to grow.
    #[inline]
    pub fn make_room(&mut self, others_waiting: u32) {
        if self.slots.capacity() == 0 {
            self.slots.reserve_exact(TOLERATED_GAPS.min(1 + others_waiting as usize));
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = u32> {
        self.slots.iter().copied().filter(|slot| *slot != Self::GAP)
    }
}

/// The live attempts, by id and by node. It maintains each stage's [`LiveList`] too.
#[derive(Clone, Debug, Default)]
pub(crate) struct Attempts {
    slots: Vec<Option<Attempt>>,
    by_node: Vec<SmallVec<[u32; 14]>>,
    /// An original and its backup, in both directions.
    pub twins: FxHashMap<AttemptId, AttemptId>,
}

impl Attempts {
    #[inline]
    pub fn get(&self, id: AttemptId) -> Option<&Attempt> {
        self.slots.get(id.slot())?.as_ref().filter(|attempt| attempt.id == id)
    }

    pub fn get_mut(&mut self, id: AttemptId) -> &mut Attempt {
        self.at_mut(id.slot() as u32)
    }

    pub fn at(&self, slot: u32) -> &Attempt {
        self.slots[slot as usize].as_ref().expect("lists hold only live attempts")
    }

    fn at_mut(&mut self, slot: u32) -> &mut Attempt {
        self.slots[slot as usize].as_mut().expect("changes name only live attempts")
    }

    pub fn slots(&self) -> &[Option<Attempt>] {
        &self.slots
    }

    pub fn on_node(&self, node: NodeId) -> impl ExactSizeIterator<Item = &Attempt> + Clone {
        self.by_node.get(node.index()).map_or(&[][..], SmallVec::as_slice).iter().map(|slot| self.at(*slot))
    }

    #[inline(always)]
    pub fn insert(&mut self, mut attempt: Attempt, in_stage: &mut LiveList) {
        let (slot, node) = (attempt.id.slot(), attempt.charge.node.index());
        if slot >= self.slots.len() {
            self.slots.resize(slot + 1, None);
        }
        if node >= self.by_node.len() {
            self.by_node.resize(node + 1, SmallVec::new());
        }
        attempt.position_in_stage = in_stage.slots.len() as u32;
        self.by_node[node].push(slot as u32);
        in_stage.slots.push(slot as u32);
        in_stage.len += 1;
        self.slots[slot] = Some(attempt);
    }

    #[inline]
    pub fn remove(&mut self, id: AttemptId, in_stage: &mut LiveList) {
        let attempt = self.slots[id.slot()].take().expect("changes name only live attempts");
        let on_node = &mut self.by_node[attempt.charge.node.index()];
        // With no early way out, whose place would be mispredicted nearly every time.
        let last = on_node.pop().expect("a live attempt is listed on its node");
        on_node.iter_mut().for_each(|slot| *slot = if *slot as usize == id.slot() { last } else { *slot });
        in_stage.slots[attempt.position_in_stage as usize] = LiveList::GAP;
        in_stage.len -= 1;
        if in_stage.slots.len() > 2 * in_stage.len() + TOLERATED_GAPS {
            in_stage.slots.retain(|slot| *slot != LiveList::GAP);
            in_stage
                .slots
                .iter()
                .zip(0..)
                .for_each(|(slot, position)| self.at_mut(*slot).position_in_stage = position);
        }
        if !self.twins.is_empty()
            && let Some(twin) = self.twins.remove(&id)
        {
            self.twins.remove(&twin);
        }
    }
}
