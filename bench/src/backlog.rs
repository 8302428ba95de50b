//! How fast a policy places tasks in memory when the cell is full and very much waits, in many queues.
//!
//! One thread does everything: it ends tasks, submits a job for each that has started, and runs the rounds.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use ohm_cellstate::{
    Archive, AttemptId, Batch, Cell, Change, Exit, JobSpec, Name, QueueId, QueueSpec, Quota, Span, StageSpec,
    State, Time,
};
use ohm_schedulers::pool::{Clock, Observer, SharedCell, Step, Worker};
use ohm_schedulers::{Lineup, PolicyName, Scheduler, SchedulerSpec};
use parking_lot::Mutex;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde::Serialize;

use crate::commit::{join_mixed_nodes, mixed_stages};

const LEAVES_PER_TEAM: u32 = 25;
const USERS_PER_QUEUE: u32 = 2;
const JOBS_WITH_DEADLINE: u32 = 5;

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Size {
    pub queues: u32,
    pub nodes: u32,
    pub waiting_jobs: u32,
    /// A job has from 1 to this many tasks.
    pub largest_job: u32,
    /// How many tasks end between two rounds.
    pub ends_per_round: usize,
}

#[derive(Clone, Debug, Serialize)]
pub struct Measured {
    pub policy: &'static str,
    #[serde(flatten)]
    pub size: Size,
    /// While the cell is empty at first, and the scheduler has only just been given the jobs.
    pub filling_per_s: u64,
    /// Once it is full, counting the time of the ends and the submissions too.
    pub placements_per_s: u64,
    /// The same in the time of the rounds alone, which is all that a server's scheduler thread does.
    pub in_rounds_per_s: u64,
    pub cpu_utilization: f64,
}

#[derive(Default)]
struct Placed(Mutex<Vec<AttemptId>>);

impl Observer for Placed {
    fn sealed(&self, batch: &Arc<Batch>) {
        self.0
            .lock()
            .extend(batch.changes.iter().filter_map(Change::placement).map(|placement| placement.attempt));
    }
}

struct Load {
    size: Size,
    leaves: Vec<Name>,
    users: Vec<Name>,
    stages: Vec<StageSpec>,
    rng: ChaCha8Rng,
    /// How many more tasks should wait.
    lacking: i64,
}

impl Load {
    fn top_up(&mut self, cell: &mut Cell) {
        while self.lacking > 0 {
            let Self { leaves, users, stages, rng, .. } = self;
            let (Some(leaf), Some(user), Some(stage)) =
                (leaves.choose(rng), users.choose(rng), stages.choose(rng))
            else {
                return;
            };
            let mut stage = StageSpec { count: rng.random_range(1..=self.size.largest_job), ..stage.clone() };
            stage.rules.estimate = Some(Span::from_secs(rng.random_range(10..1000)));
            self.lacking -= i64::from(stage.count);
            let deadline = rng
                .random_ratio(1, JOBS_WITH_DEADLINE)
                .then(|| Span::from_secs(rng.random_range(100..10_000)));
            let job = JobSpec { deadline, ..JobSpec::new(leaf.clone(), stage) };
            cell.submit(user, vec![job], &Archive::new()).expect("the job is valid");
        }
    }
}

pub fn run(policy: PolicyName, size: Size, duration: Duration) -> Result<Measured> {
    let leaves = Vec::from_iter(
        (0..size.queues).map(|at| Name::from(format!("all.team-{}.q-{at}", at / LEAVES_PER_TEAM))),
    );
    let guarantee = Some(Quota::Relative(500_000_000 / i64::from(size.queues)));
    let queues = Vec::from_iter(
        leaves.iter().map(|name| QueueSpec { guarantee: guarantee.clone(), ..QueueSpec::named(name) }),
    );
    let clock = Clock::start(Time::default());
    let mut cell = Cell::open(State::default(), clock.now());
    let seating = Lineup::new(vec![SchedulerSpec::new("all", policy)], queues.into())?
        .install(&mut cell)?
        .swap_remove(0);
    join_mixed_nodes(&mut cell, size.nodes)?;
    let placed = Arc::new(Placed::default());
    let shared = SharedCell::new(cell, clock, placed.clone());
    let mut worker = Worker::new(&shared, |cell| Scheduler::new(seating, cell));
    let mut load = Load {
        size,
        leaves,
        users: (0..USERS_PER_QUEUE).map(|user| format!("user-{user}").into()).collect(),
        stages: mixed_stages().into(),
        rng: ChaCha8Rng::seed_from_u64(1),
        lacking: i64::from(size.waiting_jobs) * i64::from(size.largest_job + 1) / 2,
    };
    let mut running = Vec::new();
    let mut turn = |ends: usize| {
        let ended = Vec::from_iter(
            (0..ends.min(running.len()))
                .map(|_| running.swap_remove(load.rng.random_range(0..running.len()))),
        );
        shared.edit(|cell| {
            cell.end_each(ended, |attempt| *attempt, |cell, attempt| cell.end(attempt, Exit::SUCCESS.into()));
            load.top_up(cell);
        });
        let began = Instant::now();
        worker.wake();
        while matches!(worker.step(), Step::Busy) {}
        let rounds = began.elapsed();
        let started = placed.0.lock().len();
        running.append(&mut placed.0.lock());
        load.lacking += started as i64;
        (started, rounds)
    };
    let rate = |tasks: usize, time: Duration| (tasks as f64 / time.as_secs_f64()) as u64;
    let (filled, filling) = turn(0);
    // Replaces every task once, so that the timed part starts from a fragmented cell.
    let mut unreplaced = filled;
    while unreplaced > 0 {
        unreplaced = unreplaced.saturating_sub(turn(256).0.max(1));
    }
    let (began, mut placements, mut rounds) = (Instant::now(), 0, Duration::ZERO);
    while began.elapsed() < duration {
        let (started, took) = turn(size.ends_per_round);
        (placements, rounds) = (placements + started, rounds + took);
    }
    let [filling_per_s, placements_per_s, in_rounds_per_s] =
        [rate(filled, filling), rate(placements, began.elapsed()), rate(placements, rounds)];
    ensure!(placements > 0, "nothing was placed");
    shared.edit(|cell| {
        let ledger = cell.state().room().ledger();
        let cpu_utilization = ledger.used(QueueId::ROOT).cpu.as_f64() / ledger.capacity().cpu.as_f64();
        cell.state().check_invariants().and(cell.state().check_capacity()).map_err(anyhow::Error::msg)?;
        anyhow::Ok(Measured {
            policy: policy.as_str(),
            size,
            filling_per_s,
            placements_per_s,
            in_rounds_per_s,
            cpu_utilization,
        })
    })
}
