//! The series of one scheduler.

use anyhow::Result;
use ohm_cellstate::{Name, Proposal, Receipt, RefusalKind, Span, TransactionResult};
use ohm_schedulers::Incidents;
use ohm_schedulers::pool::RoundTiming;
use parking_lot::Mutex;
use prometheus::{Counter, Gauge, Histogram, IntCounter, Registry};
use strum::VariantArray;

use super::series::{Buckets, Open, labelled, register};
use crate::api::SchedulerView;
use crate::server::think::ThinkMeter;

const INCIDENTS: [&str; 5] = ["panic", "disagreement", "missed_wakeup", "resync", "budget_spent"];

pub struct SchedulerSeries {
    pub registry: Registry,
    pub name: Name,
    pub threads: Gauge,
    pub placements: IntCounter,
    pub think: Mutex<ThinkMeter>,
    started: jiff::Timestamp,
    /// In the order of [`TransactionResult`].
    transactions: Vec<IntCounter>,
    claims: IntCounter,
    /// In the order of [`RefusalKind`].
    lost_claims: Vec<IntCounter>,
    fallbacks: IntCounter,
    /// In the order of [`INCIDENTS`].
    incidents: Vec<IntCounter>,
    busy: Counter,
    deciding: Histogram,
    committing: Histogram,
    lag: Histogram,
    waits: Histogram,
    longest_wait: Mutex<Span>,
}

impl SchedulerSeries {
    pub fn open(name: &str) -> Result<Self> {
        let registry = labelled("scheduler", name)?;
        let busy = Counter::new(
            "ohm_scheduler_busy_seconds_total",
            "Time spent in rounds, over all of a scheduler's threads.",
        );
        Ok(Self {
            name: name.into(),
            started: jiff::Timestamp::now(),
            threads: registry.gauge("ohm_scheduler_threads", "A scheduler's threads.")?,
            placements: registry
                .counter("ohm_placements_total", "Attempts placed on a node, counted once on disk.")?,
            transactions: registry.counters(
                "ohm_transactions_total",
                "Transactions with claims, by result.",
                "result",
                TransactionResult::VARIANTS,
            )?,
            claims: registry.counter("ohm_claims_total", "Claims that were proposed.")?,
            lost_claims: registry.counters(
                "ohm_lost_claims_total",
                "Claims that missed their first choice, by reason.",
                "reason",
                RefusalKind::VARIANTS,
            )?,
            fallbacks: registry.counter("ohm_fallbacks_total", "Lost claims that a fallback node saved.")?,
            incidents: registry.counters(
                "ohm_scheduler_incidents_total",
                "Events that should be rare, by kind.",
                "kind",
                INCIDENTS,
            )?,
            busy: register(&registry, busy)?,
            deciding: registry.histogram(
                "ohm_scheduler_decision_seconds",
                "From the start of a round to its proposal, for those with claims.",
                Buckets { lowest: 1e-5, count: 12 },
            )?,
            committing: registry.histogram(
                "ohm_scheduler_commit_seconds",
                "Waiting for the cell's lock and committing, for proposals with claims.",
                Buckets { lowest: 4e-6, count: 11 },
            )?,
            lag: registry.histogram(
                "ohm_scheduler_replica_lag_changes",
                "Changes that a proposal with claims had not seen when it was committed.",
                Buckets { lowest: 1.0, count: 10 },
            )?,
            waits: registry.histogram(
                "ohm_task_wait_seconds",
                "From when a task could first start to its placement.",
                Buckets::WAITS,
            )?,
            longest_wait: Mutex::default(),
            think: Mutex::default(),
            registry,
        })
    }

    pub fn count_effort(&self, incidents: Incidents, busy: Span) {
        let Incidents { panics, disagreements, swept, resyncs, budgets_spent } = incidents;
        self.incidents
            .iter()
            .zip([panics, disagreements, swept, resyncs, budgets_spent])
            .for_each(|(counter, count)| counter.inc_by(count));
        self.busy.inc_by(busy.as_secs_f64());
    }

    pub fn count_commit(&self, proposal: &Proposal, receipt: &Receipt, timing: RoundTiming) {
        let verdicts = proposal.transactions.iter().zip(&receipt.verdicts);
        let mut claims = 0;
        for (transaction, verdict) in verdicts.filter(|(transaction, _)| !transaction.claims.is_empty()) {
            claims += transaction.claims.len() as u64;
            self.transactions[verdict.result as usize].inc();
            for loss in &verdict.losses {
                self.lost_claims[RefusalKind::from(&loss.refusal) as usize].inc();
                self.fallbacks.inc_by(loss.used_fallback.into());
            }
        }
        // Rounds that find nothing to do are many and quick, and would hide the others.
        if claims > 0 {
            self.claims.inc_by(claims);
            self.deciding.observe(timing.deciding.as_secs_f64());
            self.committing.observe(timing.committing.as_secs_f64());
            self.lag.observe(timing.lag as f64);
        }
    }

    pub fn count_placements(&self, waits: &[Span]) {
        super::observe_waits(&self.waits, waits);
        let mut longest = self.longest_wait.lock();
        *longest = waits.iter().copied().fold(*longest, Span::max);
        self.placements.inc_by(waits.len() as u64);
    }

    pub fn view(&self, policy: String, threads: u16, queues: Vec<Name>) -> SchedulerView {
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
