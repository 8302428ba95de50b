//! What an outside scheduler reads and writes.
//!
//! It names nodes, queues and stages, since the cell reuses their ids. Nothing here holds a command or an environment.

use std::collections::BTreeMap;

use jiff::Timestamp;
use ohm_cellstate::{JobId, Name, NodeState, RefusalKind, TransactionResult};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// By resource: `cpu` and `gpu` in thousandths, `memory` in bytes, and any others as counts.
#[derive(Debug, Default, Serialize, ToSchema)]
pub struct Quantities(pub BTreeMap<String, i64>);

/// The cell as one scheduler sees it, or what has changed in that.
#[derive(Debug, Serialize, ToSchema)]
pub struct CellView {
    /// For the next call's `since`, and for `seen`.
    pub version: String,
    /// This is everything, so forget what came before. Otherwise each node and job replaces the one of its name or id.
    pub whole: bool,
    pub nodes: Vec<CellNode>,
    #[schema(value_type = Vec<String>)]
    pub removed_nodes: Vec<Name>,
    /// The unfinished jobs of the scheduler's queues, oldest first.
    pub jobs: Vec<CellJob>,
    /// These may include some that it was never shown.
    pub finished_jobs: Vec<JobId>,
    /// All the leaves that it serves, in every answer.
    pub queues: Vec<CellQueue>,
}

#[derive(Debug, Serialize, ToSchema)]
pub struct CellNode {
    #[schema(value_type = String)]
    pub name: Name,
    /// Only one that is `ready` takes work.
    pub state: NodeState,
    pub capacity: Quantities,
    /// Negative where the node has shrunk.
    pub free: Quantities,
    /// On each device. A task's `gpu` is a part of one, or a number of whole ones.
    pub gpus_free: Vec<i64>,
    /// All that a selector sees, so with `node` and any `rack`.
    #[schema(value_type = BTreeMap<String, String>)]
    pub labels: BTreeMap<Name, Name>,
    #[schema(value_type = Vec<String>)]
    pub taints: Vec<Name>,
    /// These three are 1 on a standard node.
    pub speed: f64,
    pub disk_speed: f64,
    pub net_speed: f64,
}

#[derive(Debug, Serialize, ToSchema)]
pub struct CellQueue {
    #[schema(value_type = String)]
    pub name: Name,
    pub used: Quantities,
    /// What its limit and those above it leave. A resource that is not listed has no limit.
    pub headroom: Quantities,
}

#[derive(Debug, Serialize, ToSchema)]
pub struct CellJob {
    pub id: JobId,
    #[schema(value_type = Option<String>)]
    pub name: Option<Name>,
    #[schema(value_type = String)]
    pub owner: Name,
    #[schema(value_type = String)]
    pub queue: Name,
    pub priority: i32,
    /// One transaction must claim all the tasks of all its stages.
    pub gang: bool,
    #[schema(value_type = String, format = DateTime)]
    pub submitted: Timestamp,
    #[schema(value_type = Option<String>, format = DateTime)]
    pub deadline: Option<Timestamp>,
    pub stages: Vec<CellStage>,
}

#[derive(Debug, Serialize, ToSchema)]
pub struct CellStage {
    #[schema(value_type = String)]
    pub name: Name,
    /// How many of its tasks may be claimed now.
    pub ready: u32,
    pub running: u32,
    /// Of one task.
    pub demand: Quantities,
    /// A node must have each of these labels, with one of the values.
    #[schema(value_type = BTreeMap<String, Vec<String>>)]
    pub selector: BTreeMap<Name, Vec<Name>>,
    /// A node may have no other taints.
    #[schema(value_type = Vec<String>)]
    pub tolerate: Vec<Name>,
    pub max_per_node: Option<u32>,
    pub estimate_s: Option<f64>,
    pub time_limit_s: Option<f64>,
    /// The nodes where its tasks last failed, which a retry should avoid.
    #[schema(value_type = Vec<String>)]
    pub failed_on: Vec<Name>,
    /// Of its first 256 ready tasks, or one for all.
    pub inputs: Vec<CellInput>,
    /// If room is held for it, when that is expected to be free.
    #[schema(value_type = Option<String>, format = DateTime)]
    pub held_for: Option<Timestamp>,
}

#[derive(Debug, Serialize, ToSchema)]
pub struct CellInput {
    /// Null if every task reads it.
    pub task: Option<u32>,
    pub size: i64,
    /// Those that have a copy. With none, it is the output of the stages before.
    #[schema(value_type = Vec<String>)]
    pub nodes: Vec<Name>,
}

/// What a scheduler has decided from one version of the cell.
#[derive(Debug, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Proposal {
    /// The `version` that it was decided from.
    pub seen: String,
    /// Tried in order.
    #[serde(default)]
    pub transactions: Vec<Transaction>,
    /// What it would start next if there were room, in order. Replaces the last proposal's.
    #[serde(default)]
    pub standing: Vec<StandingClaim>,
    /// Replaces the last proposal's. Each lapses unless it is listed again within a minute.
    #[serde(default)]
    pub holds: Vec<Hold>,
}

#[derive(Debug, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Transaction {
    pub job: JobId,
    pub claims: Vec<Claim>,
    /// Up to 16 nodes to try for claims that lose their own.
    #[serde(default)]
    pub fallbacks: Vec<String>,
}

/// One task on one node.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Claim {
    pub node: String,
    /// Needed only if the job has several.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stage: Option<String>,
    /// Its index. With none, the lowest that is ready.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub task: Option<u32>,
}

/// Tasks that the cell may start in room that comes free, when their queue is the furthest under its share. Not for a gang.
#[derive(Debug, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct StandingClaim {
    pub job: JobId,
    pub stage: Option<String>,
    pub tasks: u32,
    /// With null, any that admits them.
    pub nodes: Option<Vec<String>>,
}

/// Room to be kept, as tasks end, for a stage's next task, or for all its tasks in a gang.
#[derive(Debug, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Hold {
    pub job: JobId,
    pub stage: Option<String>,
    /// Where it may be.
    #[serde(default)]
    pub nodes: Vec<String>,
    /// In place of `nodes`: the cell evicts tasks to make the room, if the queue has `preempt` and the shares allow it.
    #[serde(default)]
    pub evict: bool,
}

#[derive(Debug, Serialize, ToSchema)]
pub struct Receipt {
    /// One for each transaction, in order.
    pub verdicts: Vec<Verdict>,
    /// For each hold, in order: null, or why it was not granted.
    pub holds: Vec<Option<RefusalKind>>,
}

#[derive(Debug, Serialize, ToSchema)]
pub struct Verdict {
    pub job: JobId,
    pub result: TransactionResult,
    pub placed: u32,
    pub losses: Vec<Loss>,
}

/// A claim that did not get its node.
#[derive(Debug, Serialize, ToSchema)]
pub struct Loss {
    pub claim: Claim,
    pub reason: RefusalKind,
    /// The scheduler that has placed something there since `seen`.
    #[schema(value_type = Option<String>)]
    pub winner: Option<Name>,
    /// A fallback had room for it.
    pub rescued: bool,
}
