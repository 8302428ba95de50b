//! Prometheus metrics. No label holds a job, a task or a node, so the number of series does not grow with them.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use arc_swap::ArcSwap;
use ohm_cellstate::{
    Change, Name, NodeState, Outcome, Proposal, Receipt, RefusalKind, SchedulerId, Seat, Span, Start, State,
    TransactionResult, WorkState,
};
use ohm_schedulers::pool::{PassReport, RoundReport};
use ohm_schedulers::{Incidents, Seating};
use parking_lot::Mutex;
use prometheus::core::Collector;
use prometheus::{
    Counter, CounterVec, Gauge, GaugeVec, Histogram, HistogramOpts, HistogramVec, IntCounter, IntCounterVec,
    Opts, Registry, TextEncoder, exponential_buckets,
};
use rustc_hash::FxHashMap;
use strum::VariantArray;

use super::backups::{self, Event};
use super::conflicts::Conflicts;
use super::overview::Overview;
use super::think::ThinkMeter;
use crate::api::SchedulerView;

pub struct Metrics {
    registry: Registry,
    schedulers: ArcSwap<Vec<(Seating, Arc<PerScheduler>)>>,
    /// It has no seating, and outlasts every reload.
    speculation: PerScheduler,
    families: Families,
    lost_claims: IntCounterVec,
    attempts_ended: IntCounterVec,
    jobs_finished: IntCounterVec,
    backups: backups::Counters,
    syncs: Histogram,
    pub conflicts: Mutex<Conflicts>,
}

/// Those whose series are by scheduler.
struct Families {
    placements: IntCounterVec,
    transactions: IntCounterVec,
    incidents: IntCounterVec,
    busy: CounterVec,
    waits: HistogramVec,
}

impl Families {
    fn open_series(&self, name: &str) -> PerScheduler {
        let Self { placements, transactions, incidents, busy, waits } = self;
        let result = |result| transactions.with_label_values(&[name, <&str>::from(result)]);
        PerScheduler {
            name: name.into(),
            started: jiff::Timestamp::now(),
            placements: placements.with_label_values(&[name]),
            transactions: TransactionResult::VARIANTS.iter().map(result).collect(),
            incidents: INCIDENTS.map(|kind| incidents.with_label_values(&[name, kind])),
            think: Mutex::default(),
            busy: busy.with_label_values(&[name]),
            waits: waits.with_label_values(&[name]),
            longest_wait: Mutex::default(),
        }
    }
}

struct PerScheduler {
    name: Name,
    started: jiff::Timestamp,
    placements: IntCounter,
    /// In the order of [`TransactionResult`].
    transactions: Vec<IntCounter>,
    /// In the order of [`INCIDENTS`].
    incidents: [IntCounter; INCIDENTS.len()],
    busy: Counter,
    waits: Histogram,
    longest_wait: Mutex<Span>,
    think: Mutex<ThinkMeter>,
}

impl PerScheduler {
    fn count_effort(&self, incidents: Incidents, busy: Span) {
        let Incidents { panics, disagreements, swept, resyncs, budgets_spent } = incidents;
        self.incidents
            .iter()
            .zip([panics, disagreements, swept, resyncs, budgets_spent])
            .for_each(|(counter, count)| counter.inc_by(count));
        self.busy.inc_by(busy.as_secs_f64());
    }

    fn view(&self, policy: String, threads: u16, queues: Vec<Name>) -> SchedulerView {
        let count = |result: TransactionResult| self.transactions[result as usize].get();
        SchedulerView {
            name: self.name.clone(),
            policy,
            connected: None,
            threads,
            queues,
            started: self.started,
            placements: self.placements.get(),
            transactions: self.transactions.iter().map(IntCounter::get).sum(),
            conflicts: count(TransactionResult::Conflict),
            fallbacks: count(TransactionResult::Fallback),
            refusals: count(TransactionResult::Refused),
            total_wait_s: self.waits.get_sample_sum(),
            longest_wait_s: (self.waits.get_sample_count() > 0)
                .then(|| self.longest_wait.lock().as_secs_f64()),
            busy_s: self.busy.get(),
        }
    }
}

const INCIDENTS: [&str; 5] = ["panic", "disagreement", "missed_wakeup", "resync", "budget_spent"];

/// What a transaction on the database adds to the counters, once it is committed.
#[derive(Default)]
pub struct Tally {
    waits: FxHashMap<SchedulerId, Vec<Span>>,
    outcomes: [u64; Outcome::VARIANTS.len()],
    jobs: [u64; WorkState::VARIANTS.len()],
    backups: u64,
    events: Vec<Event>,
}

impl Tally {
    pub fn note(&mut self, change: &Change, before: &State) {
        Event::note(change, before, &mut self.events);
        match change {
            Change::Twinned { .. } => self.backups += 1,
            Change::Placed(placement) | Change::Promoted(placement) if placement.start == Start::Now => {
                let ready = before
                    .stage(placement.task.stage_id())
                    .map(|stage| stage.ready_since(placement.task.index));
                self.waits
                    .entry(placement.scheduler)
                    .or_default()
                    .extend(ready.map(|ready| before.time() - ready));
            }
            Change::Ended(ending) => self.outcomes[ending.outcome as usize] += 1,
            Change::JobFinished(job) => {
                before.job(*job).iter().for_each(|job| self.jobs[job.final_state() as usize] += 1)
            }
            _ => {}
        }
    }
}

pub fn register<C: Collector + Clone + 'static>(
    registry: &Registry,
    collector: prometheus::Result<C>,
) -> Result<C> {
    let collector = collector?;
    registry.register(Box::new(collector.clone()))?;
    Ok(collector)
}

impl Metrics {
    pub fn new(seatings: &[Seating]) -> Result<Self> {
        let registry = Registry::new();
        let counter =
            |name, help, labels| register(&registry, IntCounterVec::new(Opts::new(name, help), labels));
        let placements = counter(
            "ohm_placements_total",
            "Attempts placed on a node, counted once on disk.",
            &["scheduler"],
        )?;
        let transactions = counter(
            "ohm_transactions_total",
            "Transactions with claims, by result.",
            &["scheduler", "result"],
        )?;
        let incidents = counter(
            "ohm_scheduler_incidents_total",
            "Events that should be rare, by kind.",
            &["scheduler", "kind"],
        )?;
        let busy = Opts::new(
            "ohm_scheduler_busy_seconds_total",
            "Time spent in rounds, over all of a scheduler's threads.",
        );
        let busy = register(&registry, CounterVec::new(busy, &["scheduler"]))?;
        let waits = HistogramOpts::new(
            "ohm_task_wait_seconds",
            "From when a task could first start to its placement.",
        );
        let waits = register(
            &registry,
            HistogramVec::new(waits.buckets(exponential_buckets(0.001, 4.0, 14)?), &["scheduler"]),
        )?;
        let syncs = HistogramOpts::new("ohm_sync_seconds", "How long each group commit took.");

        let families = Families { placements, transactions, incidents, busy, waits };
        let metrics = Self {
            schedulers: ArcSwap::default(),
            speculation: families.open_series(Seat::SPECULATION),
            families,
            lost_claims: counter(
                "ohm_lost_claims_total",
                "Claims that missed their first choice, by reason.",
                &["scheduler", "reason"],
            )?,
            attempts_ended: counter(
                "ohm_attempts_ended_total",
                "Attempts that have ended, by outcome.",
                &["outcome"],
            )?,
            jobs_finished: counter(
                "ohm_jobs_finished_total",
                "Jobs that have finished, by state.",
                &["state"],
            )?,
            syncs: register(
                &registry,
                Histogram::with_opts(syncs.buckets(exponential_buckets(0.0001, 3.0, 11)?)),
            )?,
            backups: backups::Counters::new(&registry)?,
            conflicts: Mutex::default(),
            registry,
        };
        Outcome::VARIANTS
            .iter()
            .for_each(|outcome| _ = metrics.attempts_ended.with_label_values(&[<&str>::from(outcome)]));
        let final_states = WorkState::VARIANTS.iter().filter(|state| state.is_final());
        final_states.for_each(|state| _ = metrics.jobs_finished.with_label_values(&[<&str>::from(state)]));
        metrics.seat(seatings);
        Ok(metrics)
    }

    pub fn registry(&self) -> &Registry {
        &self.registry
    }

    /// A scheduler that keeps its name keeps its counts, and one that is gone takes its series with it.
    pub fn seat(&self, seatings: &[Seating]) {
        let old = self.schedulers.load_full();
        let entry = |seating: &Seating| {
            let kept = old.iter().find(|(old, _)| old.spec.name == seating.spec.name);
            (
                seating.clone(),
                kept.map_or_else(
                    || Arc::new(self.families.open_series(&seating.spec.name)),
                    |(_, kept)| kept.clone(),
                ),
            )
        };
        self.schedulers
            .store(Arc::new(seatings.iter().filter(|seating| seating.id.thread == 0).map(entry).collect()));
        let gone = old
            .iter()
            .map(|(old, _)| &old.spec.name)
            .filter(|name| seatings.iter().all(|new| new.spec.name != **name));
        gone.for_each(|name| self.close_series(name));
    }

    fn close_series(&self, name: &str) {
        let Families { placements, transactions, incidents, busy, waits } = &self.families;
        _ = [
            placements.remove_label_values(&[name]),
            busy.remove_label_values(&[name]),
            waits.remove_label_values(&[name]),
        ];
        let remove = |family: &IntCounterVec, label: &str| _ = family.remove_label_values(&[name, label]);
        TransactionResult::VARIANTS.iter().for_each(|result| remove(transactions, result.into()));
        INCIDENTS.iter().for_each(|kind| remove(incidents, kind));
        RefusalKind::VARIANTS.iter().for_each(|reason| remove(&self.lost_claims, reason.into()));
    }

    /// `None` for one that placed a task before a restart or a reload, and is no longer configured.
    fn scheduler(&self, id: SchedulerId) -> Option<Arc<PerScheduler>> {
        self.schedulers
            .load()
            .iter()
            .find(|(own, _)| own.id.scheduler == id)
            .map(|(_, metrics)| metrics.clone())
    }

    pub fn count_round(&self, round: &RoundReport<'_>) {
        let Some(scheduler) = self.scheduler(round.seating.id.scheduler) else { return };
        scheduler.count_effort(round.incidents, round.busy);
        scheduler.think.lock().record(round);
        self.count_commit(&scheduler, round.state, round.proposal, round.receipt);
    }

    pub fn count_pass(&self, pass: &PassReport<'_>) {
        self.speculation.count_effort(pass.incidents, pass.busy);
        self.count_commit(&self.speculation, pass.state, &pass.oversight.proposal, pass.receipt);
    }

    fn count_commit(&self, scheduler: &PerScheduler, state: &State, proposal: &Proposal, receipt: &Receipt) {
        let verdicts = proposal.transactions.iter().zip(&receipt.verdicts);
        for (_, verdict) in verdicts.filter(|(transaction, _)| !transaction.claims.is_empty()) {
            scheduler.transactions[verdict.result as usize].inc();
            for loss in &verdict.losses {
                self.lost_claims
                    .with_label_values(&[&*scheduler.name, RefusalKind::from(&loss.refusal).into()])
                    .inc();
            }
        }
        if receipt.verdicts.iter().any(|verdict| !verdict.losses.is_empty()) {
            self.conflicts.lock().record(&scheduler.name, state, receipt);
        }
    }

    pub fn count_sync(&self, took: Duration) {
        self.syncs.observe(took.as_secs_f64());
    }

    pub fn count_placements(&self, by: SchedulerId, waits: &[Span]) {
        if let Some(scheduler) = self.scheduler(by) {
            let (histogram, mut longest) = (scheduler.waits.local(), scheduler.longest_wait.lock());
            waits.iter().for_each(|wait| histogram.observe(wait.as_secs_f64().max(0.0)));
            *longest = waits.iter().copied().fold(*longest, Span::max);
            scheduler.placements.inc_by(waits.len() as u64);
        }
    }

    pub fn count_durable(&self, tally: &mut Tally) {
        tally.events.drain(..).for_each(|event| self.backups.count(event));
        self.speculation.placements.inc_by(std::mem::take(&mut tally.backups));
        for (id, waits) in tally.waits.iter_mut().filter(|(_, waits)| !waits.is_empty()) {
            self.count_placements(*id, waits);
            waits.clear();
        }
        let add = |counters: &IntCounterVec, label: &str, count: &mut u64| {
            if *count > 0 {
                counters.with_label_values(&[label]).inc_by(std::mem::take(count));
            }
        };
        Outcome::VARIANTS
            .iter()
            .zip(&mut tally.outcomes)
            .for_each(|(outcome, count)| add(&self.attempts_ended, outcome.into(), count));
        WorkState::VARIANTS
            .iter()
            .zip(&mut tally.jobs)
            .for_each(|(state, count)| add(&self.jobs_finished, state.into(), count));
    }

    /// For a job and for a task, of each scheduler that has placed any since the server started.
    pub fn think_times(&self) -> Vec<(Name, (Span, Span))> {
        let schedulers = self.schedulers.load();
        schedulers
            .iter()
            .filter_map(|(seating, own)| Some((seating.spec.name.clone(), own.think.lock().times()?)))
            .collect()
    }

    pub fn scheduler_views(&self) -> Vec<SchedulerView> {
        let view = |(Seating { spec, .. }, scheduler): &(Seating, Arc<PerScheduler>)| {
            let queues =
                spec.queues.iter().map(|queue| if queue.is_empty() { "*".into() } else { queue.clone() });
            scheduler.view(spec.policy.to_string(), spec.threads, queues.collect())
        };
        let speculation = self.speculation.view(Seat::SPECULATION.into(), 1, Vec::new());
        self.schedulers.load().iter().map(view).chain([speculation]).collect()
    }

    pub fn render(&self, overview: &Overview) -> Result<String> {
        let mut families = self.registry.gather();
        families.extend(gauges(overview)?.gather());
        Ok(TextEncoder::new().encode_to_string(&families)?)
    }
}

/// Made anew for each scrape, so that whatever has left the cell takes its series with it.
fn gauges(overview: &Overview) -> Result<Registry> {
    let registry = Registry::new();
    let gauge = |name, help, labels| register(&registry, GaugeVec::new(Opts::new(name, help), labels));
    let nodes = gauge("ohm_nodes", "Nodes, by state.", &["state"])?;
    for state in NodeState::VARIANTS.iter().filter(|state| **state != NodeState::Removed) {
        nodes
            .with_label_values(&[state.to_string()])
            .set(overview.nodes.get(state).copied().unwrap_or(0) as f64);
    }
    let capacity =
        gauge("ohm_cell_capacity", "What the cell has: CPUs, bytes, GPUs or a count.", &["resource"])?;
    let used =
        gauge("ohm_cell_used", "What tasks have been given: CPUs, bytes, GPUs or a count.", &["resource"])?;
    for (resource, total) in overview.capacity.iter() {
        capacity.with_label_values(&[resource.to_string()]).set(resource.in_base_units(total));
        used.with_label_values(&[resource.to_string()])
            .set(resource.in_base_units(overview.used.get(&resource)));
    }
    let share = gauge("ohm_queue_share_ratio", "A queue's dominant share of the cell.", &["queue"])?;
    let due = gauge("ohm_queue_fair_share_ratio", "The part of the cell that a queue is due.", &["queue"])?;
    let demand = gauge(
        "ohm_queue_demand_ratio",
        "What a queue uses and has ready, as a part of the cell.",
        &["queue"],
    )?;
    let tasks = gauge("ohm_queue_tasks", "A queue's unfinished tasks, by state.", &["queue", "state"])?;
    for (name, load) in overview.queues.iter().filter_map(|queue| Some((&*queue.name, queue.load.as_ref()?)))
    {
        share.with_label_values(&[name]).set(load.used_percent / 100.0);
        due.with_label_values(&[name]).set(load.fair_share_percent / 100.0);
        demand.with_label_values(&[name]).set(load.demand_percent / 100.0);
        tasks.with_label_values(&[name, "pending"]).set(load.pending as f64);
        tasks.with_label_values(&[name, "running"]).set(load.running as f64);
    }
    for (name, help, value) in [
        ("ohm_holds", "Waiting jobs for which room is held.", overview.holds as u64),
        (
            "ohm_recovery_bytes",
            "The snapshot and the log, which a restart would read.",
            overview.stored.recovery_bytes,
        ),
        ("ohm_history_jobs", "Finished jobs that are kept.", overview.stored.jobs),
        ("ohm_history_attempts", "Ended attempts that are kept.", overview.stored.attempts),
    ] {
        register(&registry, Gauge::new(name, help))?.set(value as f64);
    }
    Ok(registry)
}
