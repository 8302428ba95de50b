//! The JSON documents of the HTTP API, which `--json` prints too.
//!
//! CPU and GPU are in thousandths, memory in bytes, and lengths of time in seconds.

mod access;

use std::collections::BTreeMap;

use jiff::Timestamp;
use ohm_cellstate::{
    Amounts, JobId, JobRequest, Name, NodeState, Outcome, Profile, RefusalKind, Symptom, TaskCounts, Time,
    WorkState,
};
use ohm_schedulers::Reason;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

pub use self::access::*;
use crate::protocol::Stream;

pub const IDEMPOTENCY_KEY: &str = "idempotency-key";

pub fn timestamp(time: Time) -> Timestamp {
    Timestamp::from_microsecond(time.0).unwrap_or(Timestamp::MAX)
}

/// An error, as RFC 9457 has it.
#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error, ToSchema)]
#[error("{detail}")]
pub struct Problem {
    pub status: u16,
    pub title: String,
    pub detail: String,
}

/// Jobs that are accepted together or not at all, and may come after each other by name.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Submission {
    pub job: Vec<JobRequest>,
}

#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Submitted {
    pub ids: Vec<JobId>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
}

#[derive(Debug, Serialize, ToSchema)]
pub struct SubmittedOne {
    pub id: JobId,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Resources {
    pub cpu: i64,
    pub memory: i64,
    pub gpu: i64,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schema(value_type = BTreeMap<String, i64>)]
    pub resources: BTreeMap<Name, i64>,
}

impl From<&Amounts> for Resources {
    fn from(amounts: &Amounts) -> Self {
        Self {
            cpu: amounts.cpu.0,
            memory: amounts.memory.0,
            gpu: amounts.gpu.0,
            resources: amounts.named().iter().cloned().collect(),
        }
    }
}

/// A job, or the part of it that was asked about. It never holds the values of the job's environment.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct JobView {
    pub id: JobId,
    /// How the job, stage or task is named in commands.
    pub target: String,
    pub state: WorkState,
    pub tasks: TaskCounts,
    #[schema(value_type = Option<String>)]
    pub name: Option<Name>,
    /// The beginning of its first command.
    pub synopsis: String,
    #[schema(value_type = String)]
    pub owner: Name,
    #[schema(value_type = String)]
    pub queue: Name,
    pub priority: i32,
    #[schema(value_type = Option<String>, format = DateTime)]
    pub deadline: Option<Timestamp>,
    pub after: Vec<JobId>,
    #[schema(value_type = String, format = DateTime)]
    pub submitted: Timestamp,
    #[schema(value_type = Option<String>, format = DateTime)]
    pub finished: Option<Timestamp>,
    /// Left out of lists, like the attempts.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub stages: Vec<StageView>,
    /// For one task, its attempts; otherwise some of those that are live.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub attempts: Vec<AttemptView>,
    #[serde(flatten)]
    pub backups: Backups,
}

/// Left out where there are none, and of lists.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Backups {
    /// The latest, oldest first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub backups: Vec<BackupView>,
    #[serde(skip_serializing_if = "is_zero")]
    pub backup_count: u64,
}

fn is_zero(count: &u64) -> bool {
    *count == 0
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct BackupView {
    pub task: String,
    pub attempt: u32,
    #[schema(value_type = String)]
    pub node: Name,
    pub original_attempt: u32,
    #[schema(value_type = String)]
    pub original_node: Name,
    #[schema(value_type = String, format = DateTime)]
    pub started: Timestamp,
    pub state: BackupState,
    /// These two are of the original.
    pub symptom: Option<Symptom>,
    pub reason: Option<String>,
}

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
    ToSchema,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum BackupState {
    Running,
    Won,
    /// Its twin succeeded first.
    Lost,
    /// It gave way to waiting work, could no longer win, or was cancelled.
    Stopped,
    Failed,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct StageView {
    #[schema(value_type = String)]
    pub name: Name,
    pub state: WorkState,
    pub tasks: TaskCounts,
    pub command: Vec<String>,
    pub demand: Resources,
    pub time_limit_s: Option<f64>,
    pub profile: Option<Profile>,
    /// The profile is not stated, but taken from what its tasks, or those of its earlier runs, have used.
    pub profile_is_learned: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct AttemptView {
    pub task: String,
    pub attempt: u32,
    pub is_backup: bool,
    #[schema(value_type = String)]
    pub node: Name,
    #[schema(value_type = String)]
    pub scheduler: Name,
    #[schema(value_type = String, format = DateTime)]
    pub started: Timestamp,
    /// None while it runs.
    pub outcome: Option<Outcome>,
    /// As a shell would give it: 128 and up for a signal, 124 for a time limit, 127 if it could not start.
    pub exit_code: Option<i32>,
    pub detail: String,
    pub run_time_s: f64,
    pub cpu_time_s: f64,
    pub peak_memory: i64,
    /// From 0 to 1, while it runs, if it reports any.
    pub progress: Option<f64>,
    /// Read and written, whether or not a cache served it.
    pub io_bytes: i64,
    /// These two are 0 until it has ended.
    pub disk_bytes: i64,
    pub network_bytes: i64,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ports: Vec<u16>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Until {
    #[default]
    Finished,
    /// No task is pending.
    Placed,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Why {
    /// None for a pod that is in no job.
    pub id: Option<JobId>,
    pub target: String,
    pub state: WorkState,
    pub reasons: Vec<WhyEntry>,
    /// The first of those that have no backup.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub stragglers: Vec<StragglerView>,
    #[serde(flatten)]
    pub backups: Backups,
    /// For its next tasks, if it was asked for and could be made.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub forecast: Option<Forecast>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(tag = "outlook", rename_all = "lowercase")]
pub enum Forecast {
    Starts {
        wait: f64,
        position: usize,
        #[schema(value_type = BTreeMap<String, u32>)]
        nodes: BTreeMap<Name, u32>,
        guess: bool,
    },
    /// It waits at least this long.
    Later { wait: f64 },
    /// Not unless the cell changes.
    Never { cause: Option<String> },
    /// It is for an outside scheduler to say.
    Unknown { cause: String },
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct StragglerView {
    pub task: String,
    #[schema(value_type = String)]
    pub node: Name,
    pub symptom: Symptom,
    pub reason: String,
    /// Why it has no backup.
    pub restraint: String,
}

/// For each job of a submission, in order.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct DryRun {
    pub forecasts: Vec<Forecast>,
}

/// The reason that some tasks have in common.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct WhyEntry {
    /// The first of them.
    pub task: String,
    pub tasks: u64,
    pub state: WorkState,
    pub reason: Reason,
    pub detail: String,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Scale {
    pub count: u32,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct LogQuery {
    pub follow: bool,
    /// Earlier attempts too, and not only the one that stands for each task.
    pub all: bool,
    /// Of a task with `speculate`, only the attempt that decides it, once it has. `follow` without `all` implies it.
    pub winners: bool,
    /// Tasks wait for this reader rather than overwrite what it has not read.
    pub pace: bool,
    /// Of each stream, no more than its last so many bytes.
    pub tail: Option<u64>,
}

/// One line of a stream of logs.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "lowercase")]
pub enum LogLine {
    Output {
        task: String,
        attempt: u32,
        stream: Stream,
        offset: u64,
        #[serde(flatten)]
        data: LogData,
    },
    /// Some output could not be had.
    Missing { task: String, attempt: u32, cause: String },
    /// The attempt has ended, and all its output has been sent.
    Closed { task: String, attempt: u32 },
    /// Without it, the stream was cut short.
    End,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum LogData {
    Text(String),
    /// For what is not UTF-8.
    Base64(String),
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct NodeView {
    #[schema(value_type = String)]
    pub name: Name,
    pub state: NodeState,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub set_aside: Option<SetAsideView>,
    pub capacity: Resources,
    pub used: Resources,
    pub tasks: usize,
    /// The machine's one-minute load average, while it is connected.
    pub load: Option<f64>,
    #[schema(value_type = String)]
    pub host: Name,
    #[schema(value_type = String)]
    pub address: Name,
    #[schema(value_type = Option<String>)]
    pub rack: Option<Name>,
    #[schema(value_type = BTreeMap<String, String>)]
    pub labels: BTreeMap<Name, Name>,
    #[schema(value_type = Vec<String>)]
    pub taints: Vec<Name>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct SetAsideView {
    #[schema(value_type = String, format = DateTime)]
    pub until: Timestamp,
    pub cause: String,
    pub detail: String,
}

/// Nodes of similar hardware. Its figures are their means.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct ClusterView {
    #[schema(value_type = Vec<String>)]
    pub nodes: Vec<Name>,
    pub capacity: Resources,
    pub speed: f64,
    pub disk_speed: f64,
    pub net_speed: f64,
    pub scores: Scores,
}

/// How well work of each profile is served, where 1 is the cell's best in every respect.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Scores {
    pub cpu: f64,
    pub disk: f64,
    pub network: f64,
    pub unknown: f64,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Clusters {
    /// The similarity at which nodes are joined.
    pub lambda: f64,
    pub clusters: Vec<ClusterView>,
}

#[derive(Clone, Copy, Debug, Deserialize, strum::Display, ToSchema)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum NodeAction {
    Cordon,
    Drain,
    Resume,
    Remove,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct QueueView {
    #[schema(value_type = String)]
    pub name: Name,
    /// Only leaves have one.
    #[schema(value_type = Option<String>)]
    pub scheduler: Option<Name>,
    pub weight: f64,
    /// In percent of the cell, or null where amounts are given.
    pub guarantee_percent: Option<f64>,
    pub limit_percent: Option<f64>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub guarantee: BTreeMap<String, i64>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub limit: BTreeMap<String, i64>,
    pub stopped: bool,
    #[serde(flatten)]
    pub load: Option<QueueLoad>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct QueueLoad {
    pub used: Resources,
    /// Of the cell, in the resource that it uses most of.
    pub used_percent: f64,
    /// What it uses and what is ready to start, in the resource that it wants most of, and what it is due of that one.
    pub demand_percent: f64,
    pub fair_share_percent: f64,
    pub jobs: u64,
    pub running: u64,
    pub pending: u64,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Reloaded {
    #[schema(value_type = String)]
    pub file: std::path::PathBuf,
    pub warnings: Vec<String>,
}

/// The counts are since it started, with the server or at a reload.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct SchedulerView {
    #[schema(value_type = String)]
    pub name: Name,
    pub policy: String,
    /// Only for an outside process.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub connected: Option<bool>,
    pub threads: u16,
    #[schema(value_type = Vec<String>)]
    pub queues: Vec<Name>,
    #[schema(value_type = String, format = DateTime)]
    pub started: Timestamp,
    pub placements: u64,
    pub transactions: u64,
    pub conflicts: u64,
    pub fallbacks: u64,
    pub refusals: u64,
    /// From when a task could first have started to when it was placed, summed over the placements.
    pub total_wait_s: f64,
    pub longest_wait_s: Option<f64>,
    pub busy_s: f64,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct ConflictView {
    #[schema(value_type = String)]
    pub loser: Name,
    /// None if the race was lost to no one placement, as with a queue's limit.
    #[schema(value_type = Option<String>)]
    pub winner: Option<Name>,
    pub reason: RefusalKind,
    pub claims: u64,
    /// How many of them a fallback node took.
    pub rescued: u64,
    /// Those where it happened most.
    #[schema(value_type = Vec<String>)]
    pub nodes: Vec<Name>,
}
