//! The speculation scheduler's real thread over many running tasks: how long is a pass, and do commits notice?

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use crossbeam::channel::{self, Sender};
use ohm_cellstate::{
    Amounts, Archive, AttemptId, Batch, Bytes, Cell, Change, JobSpec, Milli, Name, NodeSpec, Progress, Rules,
    SchedulerId, Scope, Signal, Span, StageSpec, State, Time,
};
use ohm_schedulers::Lineup;
use ohm_schedulers::pool::{Clock, Observer, Overseer, PassReport, Pool, SharedCell};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rand_distr::StandardNormal;
use serde::Serialize;

use crate::probe::{STALLED_AFTER, Waits, probe};
use crate::work::one_cpu;

const PROBED: &str = "fifo";
const CPUS: u32 = 16;
/// Of the cell's CPUs, in percent.
const IN_USE: u32 = 80;
const SLOW_NODES_ONE_IN: usize = 20;
const SLOW_SPEED: f64 = 0.2;
/// The median task, in seconds, and the deviation of the logarithm.
const DURATIONS: (f64, f64) = (600.0, 0.4);
const TASK_BYTES: f64 = 1e10;
const PROGRESS_ERROR: f64 = 0.1;
const BETWEEN_PROBES: Duration = Duration::from_micros(500);
const SUBMITTED_AT_ONCE: usize = 10_000;

#[derive(Clone, Debug, Serialize)]
pub struct Measured {
    pub tasks: u32,
    pub tasks_in_a_job: u32,
    pub backups: u64,
    /// The copy of the cell that it takes when it wakes, with the cell locked.
    pub copy_s: f64,
    /// Each with catching up, taking in a signal from every task, and its own commit.
    pub passes: Waits,
    /// Of another scheduler's jobs, from submission to placement: with no speculation, and during the passes.
    pub probes_before: Waits,
    pub probes_during: Waits,
}

struct Watcher {
    probed: SchedulerId,
    probes: Sender<(AttemptId, Instant)>,
    /// Each with the backups that it placed.
    passes: Sender<(Duration, u64)>,
}

impl Observer for Watcher {
    fn sealed(&self, batch: &Arc<Batch>) {
        let placements = batch.changes.iter().filter_map(Change::placement);
        for placement in placements.filter(|placement| placement.scheduler == self.probed) {
            _ = self.probes.send((placement.attempt, Instant::now()));
        }
    }

    fn pass_ended(&self, pass: &PassReport<'_>) {
        let placed = pass.receipt.verdicts.iter().map(|verdict| u64::from(verdict.placed)).sum();
        _ = self.passes.send((pass.busy.into(), placed));
    }
}

/// What an attempt does in a second.
struct Pace {
    attempt: AttemptId,
    since: Time,
    rate: f64,
}

impl Pace {
    fn signal(&self, now: Time, rng: &mut ChaCha8Rng) -> Signal {
        let run_time = now - self.since;
        let done = run_time.as_secs_f64() * self.rate;
        let reported = done * (1.0 + rng.random_range(-PROGRESS_ERROR..PROGRESS_ERROR));
        let progress = Progress::try_from(reported as f32).ok().map(|progress| (progress, run_time));
        Signal {
            attempt: self.attempt,
            run_time,
            cpu_time: run_time,
            io: Bytes((done * TASK_BYTES) as i64),
            progress,
        }
    }
}

pub(super) fn run(tasks: u32, tasks_in_a_job: u32, passes: u32) -> Result<Measured> {
    let (clock, lineup) = (Clock::start(Time::default()), Lineup::default());
    let mut cell = Cell::open(State::default(), clock.now());
    let seatings = lineup.install(&mut cell)?;
    for at in 0..(u64::from(tasks) * 100).div_ceil((IN_USE * CPUS).into()) {
        cell.join(NodeSpec::new(
            &format!("n-{at}"),
            Amounts::new(Milli::whole(CPUS.into()), Bytes(0), Milli(0)),
        ))?;
    }
    let probed = cell.state().layout().scheduler_id(PROBED).context("there is no scheduler to probe")?;
    let ((placed, probes), (passed, reports)) = (channel::unbounded(), channel::unbounded());
    let shared = SharedCell::new(cell, clock, Arc::new(Watcher { probed, probes: placed, passes: passed }));
    let _pool = Pool::start(&shared, seatings)?;
    let paces = fill(&shared, tasks, tasks_in_a_job)?;

    let (queue, interval) = (Name::from(PROBED), Duration::from(lineup.speculation().interval));
    let probe_until = |is_over: &dyn Fn() -> bool, waits: &mut Vec<_>| {
        while !is_over() {
            waits.push(probe(&shared, &queue, &probes)?);
            std::thread::sleep(BETWEEN_PROBES);
        }
        anyhow::Ok(())
    };
    let (mut before, mut during, began) = (Vec::new(), Vec::new(), Instant::now());
    probe_until(&|| began.elapsed() >= interval * passes.div_ceil(4), &mut before)?;

    let began = Instant::now();
    let (_, copy_s) = shared.edit(|cell| (cell.replica(Scope::Cell), began.elapsed().as_secs_f64()));
    let overseer = Overseer::start(&shared, lineup.speculation().clone())?;
    // The first pass comes at once, before any signal.
    let (first, _) = reports.recv_timeout(STALLED_AFTER).context("no pass has ended")?;
    let (mut rng, mut times, mut backups) = (ChaCha8Rng::seed_from_u64(2), vec![first], 0);
    for _ in 0..passes {
        let (now, began) = (clock.now(), Instant::now());
        overseer.hear(paces.iter().map(|pace| pace.signal(now, &mut rng)).collect());
        probe_until(&|| !reports.is_empty() || began.elapsed() > STALLED_AFTER, &mut during)?;
        let (took, placed) = reports.try_recv().context("no pass has ended")?;
        times.push(took);
        backups += placed;
    }
    let [passes, probes_before, probes_during] = [times, before, during].map(Waits::of);
    Ok(Measured { tasks, tasks_in_a_job, backups, copy_s, passes, probes_before, probes_during })
}

/// Has the default scheduler start the tasks.
fn fill(shared: &SharedCell, tasks: u32, tasks_in_a_job: u32) -> Result<Vec<Pace>> {
    let rules =
        Rules { speculate: true, estimate: Some(Span::from_secs_f64(DURATIONS.0)), ..Rules::default() };
    let job = |first: u32| {
        let stage = StageSpec { rules, ..StageSpec::new(tasks_in_a_job.min(tasks - first), one_cpu()) };
        JobSpec::new(JobSpec::DEFAULT_QUEUE.into(), stage)
    };
    let jobs = Vec::from_iter((0..tasks).step_by(tasks_in_a_job as usize).map(job));
    for jobs in jobs.chunks(SUBMITTED_AT_ONCE) {
        shared.edit(|cell| cell.submit(&"user".into(), jobs.to_vec(), &Archive::new()))?;
    }
    let began = Instant::now();
    while shared.edit(|cell| cell.state().has_ready_tasks()) {
        anyhow::ensure!(began.elapsed() < STALLED_AFTER, "the tasks were not placed");
        std::thread::sleep(BETWEEN_PROBES);
    }
    let mut rng = ChaCha8Rng::seed_from_u64(1);
    let pace = |attempt: &ohm_cellstate::Attempt| {
        let speed =
            if attempt.charge.node.index().is_multiple_of(SLOW_NODES_ONE_IN) { SLOW_SPEED } else { 1.0 };
        let duration = DURATIONS.0 * (DURATIONS.1 * rng.sample::<f64, _>(StandardNormal)).exp();
        Pace { attempt: attempt.id, since: attempt.since, rate: speed / duration }
    };
    Ok(shared.edit(|cell| cell.state().attempts().map(pace).collect()))
}
