//! What the server and an agent say to each other over their WebSocket.
//!
//! Each binary message is a run of items in postcard encoding. The server speaks first.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes as Data;
use ohm_cellstate::{
    AttemptId, Bytes, Devices, JobId, Load, Name, NodeId, NodeSpec, Report, Rules, Signal, StageId,
    TaskIndex, Terms, Time,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// It ends in the protocol's version, so an agent of another version is turned away before anything is misread.
pub const PATH: &str = "/v1/agent/1";
pub const MAX_MESSAGE_BYTES: usize = 64 << 20;
/// Items are added to a message until it is this large.
pub const FULL_MESSAGE_BYTES: usize = 1 << 20;

/// How often [`Order::Pace`] is sent, well within the time that a new task waits for the first.
pub const PACE_EVERY: Duration = Duration::from_millis(500);
/// All simulated nodes share it: launching one of their tasks again after a restart harms nothing.
pub const SIMULATED_IDENTITY: u64 = 0;

/// Names of ohm's users, which are those of their Unix accounts too.
pub type Users = Arc<BTreeSet<Name>>;

/// The variables that a task gets from its submitter without asking, or else from its agent.
pub fn is_passed_by_default(variable: &str) -> bool {
    matches!(variable, "PATH" | "HOME" | "LANG" | "LANGUAGE" | "TZ") || variable.starts_with("LC_")
}

pub fn encode(item: &impl Serialize, message: &mut Vec<u8>) {
    *message = postcard::to_extend(item, std::mem::take(message)).expect("a vector always has room");
}

pub fn encode_all(items: impl IntoIterator<Item: Serialize>) -> Vec<u8> {
    let mut message = Vec::new();
    items.into_iter().for_each(|item| encode(&item, &mut message));
    message
}

pub fn decode<T: DeserializeOwned>(mut message: &[u8]) -> postcard::Result<Vec<T>> {
    let mut items = Vec::new();
    while !message.is_empty() {
        let (item, rest) = postcard::take_from_bytes(message)?;
        items.push(item);
        message = rest;
    }
    Ok(items)
}

/// Drawn when a server's directory is created. Attempt ids mean something only within one cell.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CellId(pub u64);

impl fmt::Display for CellId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub enum ToAgent {
    Greeting {
        cell: CellId,
        terms: Terms,
        /// Those who may have tasks, but for the server's owner.
        users: Users,
    },
    /// Replaces the greeting's.
    Users(Users),
    /// Acknowledges the hello, as [`ToAgent::Heard`] does a heartbeat.
    Welcome,
    /// Unless it is final, the agent should try again shortly.
    Refused {
        cause: String,
        is_final: bool,
    },
    /// The node has been removed, and its agent should exit.
    Dismissed,
    Heard {
        sent: Time,
    },
    Order(Order),
    ReadLogs {
        request: u64,
        reads: Vec<LogRead>,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub enum ToServer {
    Hello(Hello),
    /// `sent` is on the agent's boot clock, and comes back in the acknowledgement.
    Heartbeat {
        sent: Time,
        reading: Reading,
    },
    Ended(Vec<Ended>),
    /// Their processes have succeeded, and each waits for [`Order::Publish`] or [`Order::Discard`]. It is repeated.
    Candidates(Vec<AttemptId>),
    Samples(Vec<Sample>),
    /// Replaces the hello's.
    Accounts(Users),
    Logs {
        request: u64,
        reply: LogReply,
    },
}

/// How busy an agent's machine is.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Reading {
    pub load_average: f64,
    pub load: Load,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Hello {
    /// Drawn when the agent starts, so that it can replace its own half-open link and no other agent can.
    pub process: u64,
    pub nodes: Vec<NodeSpec>,
    /// The users that it can run tasks as.
    pub accounts: Users,
    pub inventory: Inventory,
}

/// Every attempt that the agent has been given and not told to forget.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Inventory {
    pub live: Vec<AttemptId>,
    /// In the order in which they ended.
    pub ended: Vec<Ended>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Order {
    /// An attempt that is launched twice starts once.
    Launch(Arc<StageLaunch>, Vec<TaskLaunch>),
    Stop(AttemptId),
    /// Hand it back if it is still queued; otherwise let it run.
    Withdraw(AttemptId),
    /// The candidate has won: put its output directory in place, and only then report its success.
    Publish(AttemptId),
    /// The candidate has lost, or the cell has given it up.
    Discard(AttemptId),
    /// Their results are on the server's disk.
    Forget(Vec<AttemptId>),
    /// Someone needs all of the job's output, so for a while its tasks must wait rather than overwrite what is unread.
    Pace(JobId),
    /// That reader has come this far in each stream.
    Consumed(AttemptId, [u64; 2]),
}

/// What the tasks of a stage have in common.
#[derive(Debug, Serialize, Deserialize)]
pub struct StageLaunch {
    pub id: StageId,
    pub name: Name,
    pub count: u32,
    /// `None` for the agent's own.
    pub account: Option<Name>,
    pub command: Vec<String>,
    pub cwd: Option<String>,
    pub output: Option<String>,
    pub env: BTreeMap<String, String>,
    pub rules: Rules,
    /// Zero for no limit.
    pub memory: Bytes,
    pub ports: u32,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TaskLaunch {
    pub attempt: AttemptId,
    pub node: NodeId,
    pub index: TaskIndex,
    pub number: u32,
    pub item: Option<String>,
    pub devices: Devices,
    /// It starts only in the room of a task of its stage that ends on its node.
    pub is_queued: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ended {
    pub attempt: AttemptId,
    pub report: Report,
    /// The queued attempt that started in its room.
    pub successor: Option<AttemptId>,
}

impl Ended {
    pub fn new(attempt: AttemptId, report: impl Into<Report>) -> Self {
        Self { attempt, report: report.into(), successor: None }
    }
}

/// A running attempt's use so far.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Sample {
    pub signal: Signal,
    pub peak_memory: Bytes,
    pub ports: Vec<u16>,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, strum::Display, utoipa::ToSchema,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Stream {
    Stdout,
    Stderr,
}

impl Stream {
    pub const BOTH: [Self; 2] = [Self::Stdout, Self::Stderr];
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct LogRead {
    pub job: JobId,
    pub attempt: AttemptId,
    /// For each stream, how much of it has been read or skipped.
    pub offsets: [u64; 2],
    /// What lies further than this from the end of a stream is skipped.
    pub tail: Option<u64>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct LogReply {
    pub chunks: Vec<LogChunk>,
    /// How many of the reads, from the first, reached the end of what has been written.
    pub drained: usize,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct LogChunk {
    /// The position of its read in the request.
    pub read: usize,
    pub stream: Stream,
    /// Beyond the one asked for if the part between was dropped to bound the log.
    pub offset: u64,
    pub data: Data,
}
