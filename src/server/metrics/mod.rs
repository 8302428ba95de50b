//! Prometheus metrics. No label holds a job, a task, a node or a user, so the number of series does not grow with them.

mod cell;
mod queues;
mod scheduler;
mod series;
mod tally;

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use anyhow::Result;
use arc_swap::ArcSwap;
use ohm_cellstate::{Name, Outcome, Proposal, QueueId, Receipt, SchedulerId, Seat, Span, State, WorkState};
use ohm_schedulers::Seating;
use ohm_schedulers::pool::{Clock, PassReport, RoundReport, RoundTiming};
use parking_lot::Mutex;
use prometheus::process_collector::ProcessCollector;
use prometheus::{Counter, Gauge, Histogram, IntCounter, Registry, TextEncoder};
use strum::VariantArray;

use self::queues::QueueSeries;
use self::scheduler::SchedulerSeries;
pub use self::series::register;
use self::series::{Buckets, Open};
pub use self::tally::Tally;
use super::backups;
use super::conflicts::Conflicts;
use super::overview::Overview;
use crate::api::SchedulerView;

pub struct Metrics {
    registry: Registry,
    /// The cell's clock and the state's directory. Never set in Kubernetes mode.
    store: OnceLock<(Clock, PathBuf)>,
    schedulers: ArcSwap<Vec<(Seating, Arc<SchedulerSeries>)>>,
    /// It has no seating, and outlasts every reload.
    speculation: SchedulerSeries,
    queues: ArcSwap<QueueSeries>,
    /// In the order of [`Outcome`].
    attempts_ended: Vec<IntCounter>,
    /// In the order of [`final_states`].
    jobs_finished: Vec<IntCounter>,
    backups: backups::Counters,
    agents: Gauge,
    agent_connections: IntCounter,
    pub disk: DiskSeries,
    pub conflicts: Mutex<Conflicts>,
}

pub struct DiskSeries {
    pub syncs: Histogram,
    pub unsynced: Gauge,
    pub paused: Counter,
    pub last_backup: Gauge,
}

impl DiskSeries {
    fn open(registry: &Registry) -> Result<Self> {
        let paused = Counter::new(
            "ohm_sync_pause_seconds_total",
            "Time that scheduler threads have waited for the disk to catch up.",
        );
        Ok(Self {
            syncs: registry.histogram(
                "ohm_sync_seconds",
                "How long each group commit took.",
                Buckets { lowest: 1e-4, count: 10 },
            )?,
            unsynced: registry
                .gauge("ohm_unsynced_changes", "Changes to the cell that are not yet on disk.")?,
            paused: register(registry, paused)?,
            last_backup: registry.gauge(
                "ohm_state_backup_timestamp_seconds",
                "When `ohm backup` last copied the state; 0 if it has not since the server started.",
            )?,
        })
    }
}

/// Counts an agent as connected until it is dropped.
pub struct AgentPresence(Gauge);

impl Drop for AgentPresence {
    fn drop(&mut self) {
        self.0.dec();
    }
}

fn final_states() -> impl Iterator<Item = WorkState> {
    WorkState::VARIANTS.iter().copied().filter(|state| state.is_final())
}

fn observe_waits(histogram: &Histogram, waits: &[Span]) {
    let local = histogram.local();
    waits.iter().for_each(|wait| local.observe(wait.as_secs_f64().max(0.0)));
}

impl Metrics {
    pub fn new(seatings: &[Seating]) -> Result<Self> {
        let registry = Registry::new();
        registry.register(Box::new(ProcessCollector::for_self()))?;
        registry
            .gauges("ohm_build_info", "Always 1, with the server's version.", &["version"])?
            .with_label_values(&[env!("CARGO_PKG_VERSION")])
            .set(1.0);
        let metrics = Self {
            store: OnceLock::new(),
            schedulers: ArcSwap::default(),
            speculation: SchedulerSeries::open(Seat::SPECULATION)?,
            queues: ArcSwap::default(),
            attempts_ended: registry.counters(
                "ohm_attempts_ended_total",
                "Attempts that have ended, by outcome.",
                "outcome",
                Outcome::VARIANTS,
            )?,
            jobs_finished: registry.counters(
                "ohm_jobs_finished_total",
                "Jobs that have finished, by state.",
                "state",
                final_states(),
            )?,
            backups: backups::Counters::new(&registry)?,
            agents: registry.gauge("ohm_agents", "Agents that are connected.")?,
            agent_connections: registry
                .counter("ohm_agent_connections_total", "Connections on which an agent has said hello.")?,
            disk: DiskSeries::open(&registry)?,
            conflicts: Mutex::default(),
            registry,
        };
        metrics.speculation.threads.set(1.0);
        metrics.seat(seatings);
        Ok(metrics)
    }

    pub fn watch_store(&self, clock: Clock, dir: PathBuf) {
        _ = self.store.set((clock, dir));
    }

    pub fn registry(&self) -> &Registry {
        &self.registry
    }

    /// A scheduler that keeps its name keeps its counts, and one that is gone takes its series with it.
    pub fn seat(&self, seatings: &[Seating]) {
        let old = self.schedulers.load_full();
        let entry = |seating: &Seating| {
            let series = match old.iter().find(|(old, _)| old.spec.name == seating.spec.name) {
                Some((_, kept)) => kept.clone(),
                None => {
                    Arc::new(SchedulerSeries::open(&seating.spec.name).expect("speculation's were opened"))
                }
            };
            series.threads.set(seating.spec.threads.into());
            (seating.clone(), series)
        };
        self.schedulers
            .store(Arc::new(seatings.iter().filter(|seating| seating.id.thread == 0).map(entry).collect()));
    }

    /// `None` for one that placed a task before a restart or a reload, and is no longer configured.
    fn scheduler(&self, id: SchedulerId) -> Option<Arc<SchedulerSeries>> {
        self.schedulers
            .load()
            .iter()
            .find(|(own, _)| own.id.scheduler == id)
            .map(|(_, series)| series.clone())
    }

    pub fn count_round(&self, round: &RoundReport<'_>) {
        let Some(scheduler) = self.scheduler(round.seating.id.scheduler) else { return };
        scheduler.count_effort(round.incidents, round.busy);
        scheduler.think.lock().record(round);
        self.count_commit(&scheduler, round.state, round.proposal, round.receipt, round.timing);
    }

    pub fn count_pass(&self, pass: &PassReport<'_>) {
        self.speculation.count_effort(pass.incidents, pass.busy);
        self.count_commit(&self.speculation, pass.state, &pass.oversight.proposal, pass.receipt, pass.timing);
    }

    fn count_commit(
        &self,
        scheduler: &SchedulerSeries,
        state: &State,
        proposal: &Proposal,
        receipt: &Receipt,
        timing: RoundTiming,
    ) {
        scheduler.count_commit(proposal, receipt, timing);
        if receipt.verdicts.iter().any(|verdict| !verdict.losses.is_empty()) {
            self.conflicts.lock().record(&scheduler.name, state, receipt);
        }
    }

    pub fn count_placements(&self, state: &State, by: SchedulerId, queue: QueueId, waits: &[Span]) {
        self.scheduler(by).iter().for_each(|scheduler| scheduler.count_placements(waits));
        self.queues.load().count_placements(state.layout(), queue, waits);
    }

    pub fn count_agent(&self) -> AgentPresence {
        self.agent_connections.inc();
        self.agents.inc();
        AgentPresence(self.agents.clone())
    }

    /// `state` is what is on disk, with all that the tally has noted.
    pub fn count_durable(&self, tally: Tally, state: &State) -> Result<()> {
        let (layout, queues) = (state.room().ledger().layout(), self.queues.load());
        if !Arc::ptr_eq(layout, &queues.layout) {
            self.queues.store(Arc::new(queues.reconfigured(layout)?));
        }
        let Tally { waits, outcomes, jobs, backups, events } = tally;
        events.into_iter().for_each(|event| self.backups.count(event));
        self.speculation.placements.inc_by(backups);
        waits.into_iter().for_each(|((by, queue), waits)| self.count_placements(state, by, queue, &waits));
        self.attempts_ended.iter().zip(outcomes).for_each(|(counter, count)| counter.inc_by(count));
        let jobs = final_states().map(|state| jobs[state as usize]);
        self.jobs_finished.iter().zip(jobs).for_each(|(counter, count)| counter.inc_by(count));
        Ok(())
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
        let view = |(Seating { spec, .. }, scheduler): &(Seating, Arc<SchedulerSeries>)| {
            let queues =
                spec.queues.iter().map(|queue| if queue.is_empty() { "*".into() } else { queue.clone() });
            scheduler.view(spec.policy.to_string(), spec.threads, queues.collect())
        };
        let speculation = self.speculation.view(Seat::SPECULATION.into(), 1, Vec::new());
        self.schedulers.load().iter().map(view).chain([speculation]).collect()
    }

    pub fn render(&self, overview: &Overview) -> Result<String> {
        let (schedulers, queues) = (self.schedulers.load_full(), self.queues.load_full());
        let schedulers = schedulers.iter().map(|(_, series)| &**series).chain([&self.speculation]);
        // A pod may join a stage long after that has opened, so only the driver knows how long it has waited.
        let (now, dir) = self.store.get().map(|(clock, dir)| (clock.now(), dir.as_path())).unzip();
        let gauges = [cell::gauges(overview, dir)?, queues.gauges(overview, now)?];
        let registries = gauges
            .into_iter()
            .chain([self.registry.clone()])
            .chain(schedulers.map(|series| series.registry.clone()))
            .chain(queues.registries());
        Ok(TextEncoder::new().encode_to_string(&series::gather(registries))?)
    }
}
