//! What a run comes to. Times are simulated seconds, and a mean of nothing is absent.

use ohm_cellstate::{Name, RefusalKind};
use serde::Serialize;

use crate::scenario::Architecture;
use crate::trace::Remark;

#[derive(Clone, Debug, Serialize)]
pub struct RunResult {
    pub seed: u64,
    pub architecture: Architecture,
    pub simulated_s: f64,
    pub nodes: usize,
    pub jobs: u64,
    pub tasks: u64,
    pub jobs_succeeded: u64,
    /// With those that their queue refused, or that came after one that failed.
    pub jobs_failed: u64,
    pub jobs_unfinished: u64,
    pub skipped_records: u64,
    /// From the first arrival to the end of the last job that finished.
    pub makespan_s: f64,
    pub mean_flow_s: Option<f64>,
    pub mean_bounded_slowdown: Option<f64>,
    /// Jain's index of 1 ÷ each job's slowdown.
    pub fairness: Option<f64>,
    pub cpu_utilization: f64,
    pub memory_utilization: Option<f64>,
    pub gpu_utilization: Option<f64>,
    pub deadlines: u64,
    pub deadlines_missed: u64,
    /// Of the tasks with listed input, those that ran on a node that has it.
    pub local_input_fraction: Option<f64>,
    /// What the rest of those tasks read from other nodes.
    pub remote_input_bytes: Option<f64>,
    /// If any task that may have a backup has started.
    pub speculation: Option<SpeculationResult>,
    pub queues: Vec<QueueResult>,
    pub schedulers: Vec<SchedulerResult>,
    /// The most frequent first.
    pub conflicts: Vec<Rivalry>,
    pub skipped: Vec<Remark>,
    pub adjusted: Vec<Remark>,
    pub refused: Vec<Remark>,
    /// If nothing more could happen, why the oldest jobs that were left could not start.
    pub stuck: Vec<Stuck>,
    #[serde(skip)]
    pub timeline: Vec<Use>,
}

impl RunResult {
    pub fn late_fraction(&self) -> Option<f64> {
        part(self.deadlines_missed, self.deadlines)
    }
}

/// A straggler is a first attempt that a new copy on a sound node would at some time have beaten, at its speed then.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct SpeculationResult {
    pub backups: u64,
    pub backups_won: u64,
    /// First attempts that had a backup, and those that straggled by the time of their first.
    pub tasks_backed_up: u64,
    pub tasks_rightly_backed_up: u64,
    pub stragglers: u64,
    pub stragglers_backed_up: u64,
    /// How often a node was set aside as slow, and how often one of those was not.
    pub nodes_set_aside: u64,
    pub sound_nodes_set_aside: u64,
    /// Of all attempts that may have a backup, and of those that lost to their twin or gave way beside it.
    pub cpu_s: f64,
    pub wasted_cpu_s: f64,
}

impl SpeculationResult {
    pub fn precision(&self) -> Option<f64> {
        part(self.tasks_rightly_backed_up, self.tasks_backed_up)
    }

    pub fn recall(&self) -> Option<f64> {
        part(self.stragglers_backed_up, self.stragglers)
    }

    pub fn success(&self) -> Option<f64> {
        part(self.backups_won, self.backups)
    }

    pub fn waste(&self) -> Option<f64> {
        (self.backups > 0).then(|| self.wasted_cpu_s / self.cpu_s)
    }
}

fn part(some: u64, all: u64) -> Option<f64> {
    (all > 0).then(|| some as f64 / all as f64)
}

#[derive(Clone, Debug, Serialize)]
pub struct QueueResult {
    pub name: Name,
    pub jobs: u64,
    pub mean_flow_s: Option<f64>,
    pub mean_wait_s: f64,
    pub wait_p50_s: f64,
    pub wait_p90_s: f64,
    pub wait_p99_s: f64,
    pub wait_max_s: f64,
    /// Waits, each with the share of the jobs that waited no longer.
    #[serde(skip)]
    pub waits: Vec<(f64, f64)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum ThinkSource {
    Scenario,
    /// By the server that the trace was exported from.
    Measured,
    None,
}

#[derive(Clone, Debug, Serialize)]
pub struct SchedulerResult {
    pub name: Name,
    pub threads: u16,
    pub think_job_s: f64,
    pub think_task_s: f64,
    pub think_source: ThinkSource,
    pub jobs: u64,
    pub placements: u64,
    pub transactions: u64,
    pub conflicts: u64,
    pub fallbacks: u64,
    /// Solves that ran out of their work budget.
    pub budgets_spent: u64,
    pub conflict_fraction: f64,
    pub contended_fraction: f64,
    /// The part of the time that each of its threads spent thinking.
    pub busyness: f64,
    /// Until a job is first thought about.
    pub mean_decision_wait_s: f64,
    /// Until a job's first task starts.
    pub mean_start_wait_s: f64,
    /// Until each task starts.
    pub mean_task_wait_s: f64,
}

/// Claims that one scheduler lost to another.
#[derive(Clone, Debug, Serialize)]
pub struct Rivalry {
    pub loser: Name,
    pub winner: Option<Name>,
    pub reason: RefusalKind,
    pub claims: u64,
    /// By a fallback.
    pub rescued: u64,
    /// Those where it happened most.
    pub nodes: Vec<Name>,
    /// For every node, in the order in which they are listed.
    #[serde(skip)]
    pub claims_by_node: Vec<u32>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Stuck {
    pub job: Name,
    pub why: String,
}

/// The parts of the cell that were in use, on average, over a stretch of time around `at_s`.
#[derive(Clone, Copy, Debug)]
pub struct Use {
    pub at_s: f64,
    /// CPU, memory and GPU.
    pub parts: [Option<f64>; 3],
}

/// Omega's measure: transactions that lost a claim, for each that lost none.
pub fn conflict_fraction(lost: u64, transactions: u64) -> f64 {
    if lost == transactions { 0.0 } else { lost as f64 / (transactions - lost) as f64 }
}
