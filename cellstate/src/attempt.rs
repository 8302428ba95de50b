//! Attempts: each try at running a task, how it can end, and the table of the live ones.

use std::fmt;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::{AttemptId, Bytes, Charge, NodeId, SchedulerId, Span, TaskId, Time};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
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
    /// It has been told to stop, and keeps its room until it has.
    pub stop: Option<StopReason>,
    #[serde(skip)]
    pub(crate) position_on_node: u32,
    #[serde(skip)]
    pub(crate) position_in_stage: u32,
}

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

/// The live attempts, by id and by node. Each stage keeps its own list of slots, which this table maintains too.
#[derive(Clone, Debug, Default)]
pub(crate) struct Attempts {
    slots: Vec<Option<Attempt>>,
    by_node: Vec<Vec<u32>>,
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

    pub fn on_node(&self, node: NodeId) -> impl ExactSizeIterator<Item = &Attempt> {
        self.by_node.get(node.index()).map_or(&[][..], Vec::as_slice).iter().map(|slot| self.at(*slot))
    }

    #[inline]
    pub fn insert(&mut self, mut attempt: Attempt, in_stage: &mut Vec<u32>) {
        let (slot, node) = (attempt.id.slot(), attempt.charge.node.index());
        if slot >= self.slots.len() {
            self.slots.resize(slot + 1, None);
        }
        if node >= self.by_node.len() {
            self.by_node.resize(node + 1, Vec::new());
        }
        attempt.position_on_node = self.by_node[node].len() as u32;
        attempt.position_in_stage = in_stage.len() as u32;
        self.by_node[node].push(slot as u32);
        in_stage.push(slot as u32);
        self.slots[slot] = Some(attempt);
    }

    #[inline]
    pub fn remove(&mut self, id: AttemptId, in_stage: &mut Vec<u32>) {
        let attempt = self.slots[id.slot()].take().expect("changes name only live attempts");
        let on_node = &mut self.by_node[attempt.charge.node.index()];
        on_node.swap_remove(attempt.position_on_node as usize);
        if let Some(&moved) = on_node.get(attempt.position_on_node as usize) {
            self.at_mut(moved).position_on_node = attempt.position_on_node;
        }
        in_stage.swap_remove(attempt.position_in_stage as usize);
        if let Some(&moved) = in_stage.get(attempt.position_in_stage as usize) {
            self.at_mut(moved).position_in_stage = attempt.position_in_stage;
        }
        if !self.twins.is_empty()
            && let Some(twin) = self.twins.remove(&id)
        {
            self.twins.remove(&twin);
        }
    }
}
