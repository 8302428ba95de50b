//! `ohm bench commit`: how fast real threads place and end tasks in memory, on a cell that is kept 80% full.
//!
//! Each thread is a scheduler of the default policy and placement, and also does its part of the submitting and
//! the ending, so all the work of a placement's life is inside the measured time and on the counted threads.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Barrier};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use ohm_cellstate::{
    Amounts, Archive, AttemptId, Batch, Bytes, Cell, Change, Exit, JobSpec, Milli, Name, NodeSpec, QueueId,
    Shape, ShapeId, StageSpec, State, Time, TransactionResult,
};
use ohm_schedulers::pool::{Clock, Observer, RoundReport, SharedCell, Worker};
use ohm_schedulers::{Lineup, Placement, PolicyName, Scheduler, SchedulerSpec};
use parking_lot::Mutex;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde::Serialize;

use crate::sim::conflict_fraction;

const GIB: i64 = 1 << 30;
/// Milli-CPU and GiB, in turn.
const NODES: [(i64, i64); 3] = [(16_000, 64), (32_000, 128), (32_000, 256)];
/// Milli-CPU and MiB, drawn evenly for each job.
const TASKS: [(i64, i64); 8] = [
    (500, 1024),
    (1000, 2048),
    (1000, 8192),
    (2000, 4096),
    (2000, 16_384),
    (4000, 8192),
    (4000, 32_768),
    (8000, 32_768),
];
/// A job has from 1 to this many tasks.
const LARGEST_JOB: u32 = 39;
/// How many tasks a thread ends and submits between two rounds.
const TURNOVER: usize = 256;

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub nodes: u32,
    pub threads: u16,
    pub duration: Duration,
    pub seed: u64,
    pub fullness_percent: u8,
    /// Random placement, and nothing done to avoid conflicts.
    pub is_plain_omega: bool,
}

#[derive(Clone, Debug, Serialize)]
pub struct Measured {
    pub placements_per_s: u64,
    pub nodes: u32,
    pub threads: u16,
    pub placements: u64,
    pub seconds: f64,
    pub running_tasks: usize,
    pub cpu_utilization: f64,
    pub transactions: u64,
    pub conflicts: u64,
    pub fallbacks: u64,
    pub conflict_fraction: f64,
    pub contended_fraction: f64,
    pub is_plain_omega: bool,
}

impl fmt::Display for Measured {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            placements_per_s, nodes, threads, running_tasks, transactions, conflicts, fallbacks, ..
        } = self;
        writeln!(
            f,
            "{placements_per_s} placements/s, measured in memory: {nodes} nodes, threads: {threads}"
        )?;
        writeln!(
            f,
            "{running_tasks} tasks running, {:.1}% of the CPUs in use",
            100.0 * self.cpu_utilization
        )?;
        write!(f, "{transactions} transactions: {conflicts} in conflict, {fallbacks} with a fallback")
    }
}

#[derive(Default)]
struct Results {
    all: AtomicU64,
    conflicts: AtomicU64,
    fallbacks: AtomicU64,
    /// By scheduler, what has been placed that its thread has not yet heard of. The cell too places, on standing claims.
    placed: Vec<Mutex<Vec<(AttemptId, ShapeId)>>>,
}

impl Observer for Results {
    fn sealed(&self, batch: &Arc<Batch>) {
        let placements = batch.changes.iter().filter_map(Change::placement);
        for (scheduler, placements) in &placements.chunk_by(|placement| placement.scheduler) {
            self.placed[scheduler.index()]
                .lock()
                .extend(placements.map(|placement| (placement.attempt, placement.charge.shape)));
        }
    }

    fn round_ended(&self, round: &RoundReport<'_>) {
        let count =
            |result| round.receipt.verdicts.iter().filter(|verdict| verdict.result == result).count() as u64;
        let claiming =
            round.proposal.transactions.iter().filter(|transaction| !transaction.claims.is_empty());
        self.all.fetch_add(claiming.count() as u64, Relaxed);
        self.conflicts.fetch_add(count(TransactionResult::Conflict), Relaxed);
        self.fallbacks.fetch_add(count(TransactionResult::Fallback), Relaxed);
    }
}

pub(crate) fn join_mixed_nodes(cell: &mut Cell, nodes: u32) -> Result<()> {
    for (number, (cpu, gib)) in (0..nodes).zip(NODES.into_iter().cycle()) {
        cell.join(NodeSpec::new(
            &format!("n-{number}"),
            Amounts::new(Milli(cpu), Bytes(gib * GIB), Milli(0)),
        ))?;
    }
    Ok(())
}

pub(crate) fn mixed_stages() -> [StageSpec; TASKS.len()] {
    TASKS.map(|(cpu, mib)| {
        StageSpec::new(1, Shape::from(Amounts::new(Milli(cpu), Bytes(mib << 20), Milli(0))))
    })
}

pub fn run(settings: Settings) -> Result<Measured> {
    let clock = Clock::start(Time::default());
    let mut cell = Cell::open(State::default(), clock.now());
    let specs = (0..settings.threads).map(|thread| SchedulerSpec {
        placement: settings.is_plain_omega.then_some(Placement::Random),
        avoid_conflicts: !settings.is_plain_omega,
        ..SchedulerSpec::new(&format!("bench-{thread}"), PolicyName::default())
    });
    let seatings = Lineup::new(specs.collect(), Default::default())?.install(&mut cell)?;
    join_mixed_nodes(&mut cell, settings.nodes)?;
    let capacity = cell.state().room().ledger().capacity().cpu.0;
    let results = Arc::new(Results {
        placed: seatings.iter().map(|_| Mutex::default()).collect(),
        ..Results::default()
    });
    let shared = SharedCell::new(cell, clock, results.clone());

    let loads = seatings.into_iter().map(|seating| Load {
        queue: seating.spec.name.clone(),
        placed: &results.placed[seating.id.scheduler.index()],
        is_blocked: false,
        rng: ChaCha8Rng::seed_from_u64(settings.seed.wrapping_add(seating.home as u64)),
        worker: Worker::new(&shared, |cell| Scheduler::new(seating, cell)),
        shared: &shared,
        owner: "bench".into(),
        stages: mixed_stages(),
        unasked_cpu: capacity * i64::from(settings.fullness_percent) / 100 / i64::from(settings.threads),
        waiting: 0,
        running: Vec::new(),
    });
    let start = Barrier::new(settings.threads.into());
    let runs = std::thread::scope(|scope| {
        let threads: Vec<_> =
            loads.map(|load| scope.spawn(|| load.run(&start, settings.duration, &results))).collect();
        threads
            .into_iter()
            .map(|thread| thread.join().ok().context("a thread panicked"))
            .collect::<Result<Vec<_>>>()
    })?;

    let placements = runs.iter().map(|(placements, _)| placements).sum();
    let seconds = runs.iter().map(|(_, time)| time.as_secs_f64()).fold(0.0, f64::max);
    let (used, running_tasks) = shared.edit(|cell| {
        let state = cell.state();
        state.check_invariants().and(state.check_capacity()).map_err(anyhow::Error::msg)?;
        anyhow::Ok((state.room().ledger().used(QueueId::ROOT).cpu.0, state.attempts().count()))
    })?;
    ensure!(placements > 0, "nothing was placed");
    let [transactions, conflicts, fallbacks] =
        [&results.all, &results.conflicts, &results.fallbacks].map(|count| count.load(Relaxed));
    Ok(Measured {
        placements_per_s: (placements as f64 / seconds) as u64,
        nodes: settings.nodes,
        threads: settings.threads,
        placements,
        seconds,
        running_tasks,
        cpu_utilization: used as f64 / capacity as f64,
        transactions,
        conflicts,
        fallbacks,
        conflict_fraction: conflict_fraction(conflicts, transactions),
        contended_fraction: conflict_fraction(conflicts + fallbacks, transactions),
        is_plain_omega: settings.is_plain_omega,
    })
}

/// One thread: a scheduler, and the work that keeps its part of the cell full.
struct Load<'a> {
    worker: Worker,
    shared: &'a SharedCell,
    placed: &'a Mutex<Vec<(AttemptId, ShapeId)>>,
    /// Its last turn placed nothing, so only ends will make room.
    is_blocked: bool,
    queue: Name,
    owner: Name,
    rng: ChaCha8Rng,
    stages: [StageSpec; TASKS.len()],
    /// How much more it must submit to reach its part of the cell.
    unasked_cpu: i64,
    waiting: usize,
    /// With the index of each one's shape.
    running: Vec<(AttemptId, ShapeId)>,
}

impl Load<'_> {
    fn run(mut self, start: &Barrier, duration: Duration, results: &Results) -> (u64, Duration) {
        // Fills the cell and replaces every task once, so that the timed part starts from a fragmented one.
        while self.unasked_cpu > 0 {
            self.turn(0);
        }
        let mut unreplaced = self.running.len() as i64;
        while unreplaced > 0 {
            unreplaced -= self.turn(TURNOVER).max(1) as i64;
        }
        if start.wait().is_leader() {
            [&results.all, &results.conflicts, &results.fallbacks]
                .iter()
                .for_each(|count| count.store(0, Relaxed));
        }
        start.wait();
        let (began, mut placements) = (Instant::now(), 0);
        while began.elapsed() < duration {
            placements += self.turn(TURNOVER);
        }
        (placements, began.elapsed())
    }

    /// Ends some tasks, picked at random, submits jobs to make up for them, and runs a round.
    fn turn(&mut self, ends: usize) -> u64 {
        // No more than the round can replace, nor than would make the cell noticeably less full.
        let ends = if self.is_blocked { TURNOVER } else { ends.saturating_sub(self.waiting) };
        let ends = ends.min(self.running.len().div_ceil(100));
        let ended: Vec<_> = (0..ends)
            .map(|_| self.running.swap_remove(self.rng.random_range(0..self.running.len())))
            .collect();
        self.unasked_cpu +=
            ended.iter().map(|(_, shape)| self.worker.state().room().shape(*shape).demand.cpu.0).sum::<i64>();
        let mut jobs = Vec::new();
        while self.unasked_cpu > 0 && self.waiting < 2 * TURNOVER {
            let stage = &self.stages[self.rng.random_range(0..TASKS.len())];
            let count = self.rng.random_range(1..=LARGEST_JOB);
            self.unasked_cpu -= stage.shape.demand.cpu.0 * i64::from(count);
            self.waiting += count as usize;
            jobs.push(JobSpec::new(self.queue.clone(), StageSpec { count, ..stage.clone() }));
        }
        self.shared.edit(|cell| {
            cell.end_each(
                ended,
                |(attempt, _)| *attempt,
                |cell, (attempt, _)| cell.end(attempt, Exit::SUCCESS.into()),
            );
            cell.submit(&self.owner, jobs, &Archive::new()).expect("the jobs are valid");
        });
        self.worker.wake();
        self.worker.step();
        let before = self.running.len();
        self.running.append(&mut self.placed.lock());
        let placed = self.running.len() - before;
        self.waiting = self.waiting.saturating_sub(placed);
        self.is_blocked = placed == 0;
        placed as u64
    }
}
