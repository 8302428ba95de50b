//! The running sums of a simulation. Their size does not grow with its length.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use hdrhistogram::Histogram;
use hdrhistogram::iterators::IterationValue;
use itertools::Itertools;
use ohm_cellstate::{
    Bytes, NodeId, Proposal, QueueId, Receipt, RefusalKind, SchedulerId, Span, State, Time, TransactionResult,
};
use ohm_schedulers::{Incidents, SchedulerSpec};

use super::jobs::{Jobs, LiveJob};
use super::usage::{Level, Usage};
use super::{Plan, QueueResult, Rivalry, RunResult, SchedulerResult, Stuck, conflict_fraction, seconds};
use crate::trace::Remarks;
use crate::work::Arrival;

/// A job that is shorter is judged as if it took this long (Feitelson's bounded slowdown).
const SLOWDOWN_BOUND: Span = Span::from_secs(10);
const NODES_NAMED: usize = 8;

#[derive(Clone, Copy, Default)]
struct Mean {
    sum: f64,
    count: u64,
}

impl Mean {
    fn add(&mut self, value: f64) {
        *self = Self { sum: self.sum + value, count: self.count + 1 };
    }

    fn value(self) -> Option<f64> {
        (self.count > 0).then(|| self.sum / self.count as f64)
    }
}

#[derive(Clone, Default)]
struct BySchedulers {
    transactions: u64,
    conflicts: u64,
    fallbacks: u64,
    budgets_spent: u64,
    busy: Span,
    decision_wait: Mean,
    start_wait: Mean,
    task_wait: Mean,
}

struct ByQueue {
    waits: Histogram<u64>,
    wait: Mean,
    flow: Mean,
}

#[derive(Default)]
struct Losses {
    rescued: u64,
    by_node: BTreeMap<NodeId, u32>,
}

pub(super) struct Tally {
    pub adjusted: Remarks,
    refused: Remarks,
    seed: u64,
    until: Time,
    jobs: u64,
    tasks: u64,
    succeeded: u64,
    deadlines: u64,
    deadlines_missed: u64,
    first_arrival: Option<Time>,
    last_finish: Time,
    flow: Mean,
    slowdown: Mean,
    /// Of 1 ÷ slowdown, and of its square.
    pace: [Mean; 2],
    local_reads: Mean,
    /// The bytes that each of those tasks fetched from another node.
    remote_reads: Mean,
    schedulers: Vec<BySchedulers>,
    queues: Vec<Option<ByQueue>>,
    losses: BTreeMap<(SchedulerId, Option<SchedulerId>, RefusalKind), Losses>,
    pub usage: Usage,
}

impl Tally {
    pub fn new(plan: &Plan<'_>, seed: u64, level: Level) -> Self {
        Self {
            adjusted: plan.adjusted.clone(),
            refused: Remarks::default(),
            seed,
            until: plan.scenario.until.unwrap_or(Time::NEVER),
            jobs: 0,
            tasks: 0,
            succeeded: 0,
            deadlines: 0,
            deadlines_missed: 0,
            first_arrival: None,
            last_finish: Time::default(),
            flow: Mean::default(),
            slowdown: Mean::default(),
            pace: Default::default(),
            local_reads: Mean::default(),
            remote_reads: Mean::default(),
            schedulers: vec![BySchedulers::default(); plan.think_times.len()],
            queues: (0..plan.layout.queue_slots()).map(|_| None).collect(),
            losses: BTreeMap::new(),
            usage: Usage::new(level),
        }
    }

    pub fn jobs(&self) -> u64 {
        self.jobs
    }

    pub fn note_arrival(&mut self, job: &Arrival) {
        self.first_arrival.get_or_insert(job.at);
        (self.jobs, self.tasks) = (self.jobs + 1, self.tasks + job.tasks());
    }

    pub fn note_refusal(&mut self, cause: &str, job: &str, deadline: Option<Span>) {
        self.refused.add(cause, 1, job);
        self.deadlines += u64::from(deadline.is_some());
        self.deadlines_missed += u64::from(deadline.is_some());
    }

    /// The round began at `round`, and thinks about this job from `from`.
    pub fn note_decision(&mut self, job: &mut LiveJob, round: Time, from: Time, took: Span) {
        self.end_decision_wait(job, round);
        let busy = &mut self.schedulers[job.scheduler.index()].busy;
        *busy = *busy + ((from + took).min(self.until) - from).max(Span::ZERO);
    }

    fn end_decision_wait(&mut self, job: &mut LiveJob, now: Time) {
        if !std::mem::replace(&mut job.has_been_decided, true) {
            self.schedulers[job.scheduler.index()]
                .decision_wait
                .add((now - job.ready.unwrap_or(now)).as_secs_f64());
        }
    }

    /// Also for a job that has not started by the end, so that starving one does not flatter the waits.
    pub fn note_start(&mut self, job: &mut LiveJob, now: Time) {
        if std::mem::replace(&mut job.has_started, true) {
            return;
        }
        self.end_decision_wait(job, now);
        let wait = now - job.ready.unwrap_or(now);
        self.schedulers[job.scheduler.index()].start_wait.add(wait.as_secs_f64());
        let queue = self.queue(job.queue);
        queue.wait.add(wait.as_secs_f64());
        queue.waits.record(wait.0.unsigned_abs()).expect("it grows as needed");
    }

    fn queue(&mut self, id: QueueId) -> &mut ByQueue {
        self.queues[id.index()].get_or_insert_with(|| ByQueue {
            waits: Histogram::new(3).expect("three digits are allowed"),
            wait: Mean::default(),
            flow: Mean::default(),
        })
    }

    pub fn note_task_waits(&mut self, scheduler: SchedulerId, tasks: u64, total_s: f64) {
        let mean = &mut self.schedulers[scheduler.index()].task_wait;
        *mean = Mean { sum: mean.sum + total_s, count: mean.count + tasks };
    }

    pub fn note_read(&mut self, size: Bytes, is_local: bool) {
        self.local_reads.add(is_local.into());
        self.remote_reads.add(if is_local { 0.0 } else { size.0 as f64 });
    }

    pub fn note_finish(&mut self, job: &LiveJob, now: Time) {
        self.last_finish = now;
        self.note_deadline(job, now, !job.has_failed);
        if !job.has_failed && !job.is_service {
            let flow = (now - job.submitted).as_secs_f64();
            self.succeeded += 1;
            self.flow.add(flow);
            self.queue(job.queue).flow.add(flow);
            let slowdown = (flow / job.critical_path.max(SLOWDOWN_BOUND).as_secs_f64()).max(1.0);
            self.slowdown.add(slowdown);
            self.pace[0].add(1.0 / slowdown);
            self.pace[1].add(1.0 / (slowdown * slowdown));
        }
    }

    fn note_deadline(&mut self, job: &LiveJob, now: Time, may_succeed: bool) {
        if let Some(deadline) = job.deadline {
            self.deadlines += 1;
            self.deadlines_missed += u64::from(!may_succeed || now > job.submitted + deadline);
        }
    }

    pub fn note_incidents(&mut self, scheduler: SchedulerId, incidents: Incidents) {
        self.schedulers[scheduler.index()].budgets_spent += incidents.budgets_spent;
    }

    /// Before the jobs hear of the commit's changes.
    pub fn note_commit(&mut self, proposal: &Proposal, receipt: &Receipt, jobs: &Jobs<'_>) {
        let verdicts = proposal.transactions.iter().zip(&receipt.verdicts);
        for (transaction, verdict) in verdicts.filter(|(transaction, _)| !transaction.claims.is_empty()) {
            let loser = jobs.live().get(&transaction.job).map_or(proposal.by.scheduler, |job| job.scheduler);
            let counts = &mut self.schedulers[loser.index()];
            counts.transactions += 1;
            counts.conflicts += u64::from(verdict.result == TransactionResult::Conflict);
            counts.fallbacks += u64::from(verdict.result == TransactionResult::Fallback);
            for loss in verdict.lost_races() {
                let losses = self.losses.entry((loser, loss.winner(), (&loss.refusal).into())).or_default();
                losses.rescued += u64::from(loss.used_fallback);
                *losses.by_node.entry(loss.claim.node).or_default() += 1;
            }
        }
    }

    /// `stuck` is none if the run was cut off, and jobs that are unfinished might yet have met their deadlines.
    pub fn result(
        mut self,
        plan: &Plan<'_>,
        mut jobs: Jobs<'_>,
        state: &State,
        end: Time,
        stuck: Option<Vec<Stuck>>,
    ) -> RunResult {
        let placements: Vec<_> = self.schedulers.iter().map(|counts| counts.task_wait.count).collect();
        for id in Vec::from_iter(jobs.live().keys().copied().sorted()) {
            let Some((job, live)) = jobs.get_mut(id).zip(state.job(id)) else { continue };
            if job.ready.is_some() {
                self.note_start(job, end);
            }
            self.note_deadline(job, end, stuck.is_none());
            for stage in live.stages.iter().filter(|stage| stage.has_ready_tasks()) {
                let (tasks, since) =
                    (stage.waiting.len(), stage.waiting.first().map_or(end, |task| stage.ready_since(task)));
                self.note_task_waits(
                    job.scheduler,
                    tasks.into(),
                    f64::from(tasks) * (end - since).as_secs_f64(),
                );
            }
        }
        let ([cpu_utilization, memory_utilization, gpu_utilization], timeline) = self.usage.finish(end);
        let (skipped, unfinished) =
            (plan.trace.map(|trace| &trace.contents.skipped), jobs.live().len() as u64);
        let schedulers = plan.lineup.schedulers().iter().zip(placements).enumerate();
        RunResult {
            seed: self.seed,
            architecture: plan.scenario.architecture,
            simulated_s: seconds(end),
            nodes: state.room().node_slots(),
            jobs: self.jobs,
            tasks: self.tasks,
            jobs_succeeded: self.succeeded,
            jobs_failed: self.jobs - self.succeeded - unfinished,
            jobs_unfinished: unfinished,
            skipped_records: skipped.map_or(0, Remarks::total),
            makespan_s: (self.last_finish - self.first_arrival.unwrap_or_default()).as_secs_f64().max(0.0),
            mean_flow_s: self.flow.value(),
            mean_bounded_slowdown: self.slowdown.value(),
            fairness: self.pace[0]
                .value()
                .zip(self.pace[1].value())
                .map(|(mean, squares)| mean * mean / squares),
            cpu_utilization: cpu_utilization.unwrap_or(0.0),
            memory_utilization,
            gpu_utilization,
            deadlines: self.deadlines,
            deadlines_missed: self.deadlines_missed,
            local_input_fraction: self.local_reads.value(),
            remote_input_bytes: self.remote_reads.value().map(|_| self.remote_reads.sum),
            speculation: None,
            queues: self.queue_results(plan),
            schedulers: schedulers
                .map(|(at, (spec, placements))| self.scheduler_result(plan, at, spec, placements, end))
                .collect(),
            conflicts: self.rivalries(plan, state),
            skipped: skipped.map_or(Vec::new(), |skipped| skipped.list().to_vec()),
            adjusted: self.adjusted.list().to_vec(),
            refused: self.refused.list().to_vec(),
            stuck: stuck.unwrap_or_default(),
            timeline,
        }
    }

    fn queue_results(&self, plan: &Plan<'_>) -> Vec<QueueResult> {
        let queues =
            plan.layout.queues().filter_map(|(id, queue)| Some((queue, self.queues[id.index()].as_ref()?)));
        let results = queues.map(|(queue, ByQueue { waits, wait, flow })| {
            // The histogram would go through all its buckets for each quantile.
            let running_count = |count: &mut u64, bucket: IterationValue<u64>| {
                *count += bucket.count_at_value();
                Some((*count, Span(waits.median_equivalent(bucket.value_iterated_to()) as i64)))
            };
            let buckets = Vec::from_iter(waits.iter_recorded().scan(0, running_count));
            let at = |share: f64| {
                let rank = (share * waits.len() as f64).ceil() as u64;
                let bucket = buckets.get(buckets.partition_point(|(count, _)| *count < rank));
                bucket.map_or(0.0, |(_, wait)| wait.as_secs_f64())
            };
            QueueResult {
                name: queue.name.clone(),
                jobs: wait.count,
                mean_flow_s: flow.value(),
                mean_wait_s: wait.value().unwrap_or(0.0),
                wait_p50_s: at(0.5),
                wait_p90_s: at(0.9),
                wait_p99_s: at(0.99),
                wait_max_s: at(1.0),
                waits: (0..=200)
                    .map(|step| f64::from(step) / 200.0)
                    .map(|share| (at(share), share))
                    .collect(),
            }
        });
        results.collect()
    }

    fn scheduler_result(
        &self,
        plan: &Plan<'_>,
        at: usize,
        spec: &SchedulerSpec,
        placements: u64,
        end: Time,
    ) -> SchedulerResult {
        let BySchedulers {
            transactions,
            conflicts,
            fallbacks,
            budgets_spent,
            busy,
            decision_wait,
            start_wait,
            task_wait,
        } = self.schedulers[at];
        let ((think, think_source), threads) =
            (plan.think_times[at], if plan.is_monolithic() { 1 } else { spec.threads });
        SchedulerResult {
            name: spec.name.clone(),
            threads,
            think_job_s: think.job.as_secs_f64(),
            think_task_s: think.task.as_secs_f64(),
            think_source,
            jobs: start_wait.count,
            placements,
            transactions,
            conflicts,
            fallbacks,
            budgets_spent,
            conflict_fraction: conflict_fraction(conflicts, transactions),
            contended_fraction: conflict_fraction(conflicts + fallbacks, transactions),
            busyness: busy.as_secs_f64() / f64::from(threads) / seconds(end.max(Time(1))),
            mean_decision_wait_s: decision_wait.value().unwrap_or(0.0),
            mean_start_wait_s: start_wait.value().unwrap_or(0.0),
            mean_task_wait_s: task_wait.value().unwrap_or(0.0),
        }
    }

    fn rivalries(&self, plan: &Plan<'_>, state: &State) -> Vec<Rivalry> {
        let name = |scheduler: SchedulerId| plan.layout.scheduler_name(scheduler).clone();
        let rivalries = self.losses.iter().map(|((loser, winner, reason), Losses { rescued, by_node })| {
            let worst = by_node.iter().sorted_by_key(|(_, claims)| Reverse(**claims)).take(NODES_NAMED);
            let nodes = (0..state.room().node_slots()).map(NodeId::from_index);
            Rivalry {
                loser: name(*loser),
                winner: winner.map(|winner| state.layout().scheduler_name(winner).clone()),
                reason: *reason,
                claims: by_node.values().copied().map(u64::from).sum(),
                rescued: *rescued,
                nodes: worst.map(|(node, _)| state.room().node(*node).spec.name.clone()).collect(),
                claims_by_node: nodes.map(|node| by_node.get(&node).copied().unwrap_or(0)).collect(),
            }
        });
        rivalries.sorted_by_key(|rivalry| Reverse(rivalry.claims)).collect()
    }
}
