//! Every policy on real threads in one cell, while `flow` plans a very large batch: do the others notice?
//!
//! The probes are one-task jobs, submitted one at a time to each of the other policies' queues in turn.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use crossbeam::channel::{self, Receiver, Sender};
use itertools::Itertools;
use ohm_cellstate::{
    Amounts, Archive, AttemptId, Batch, Bytes, Cell, Change, Exit, Input, JobSpec, Milli, Name, NodeSpec,
    SchedulerId, StageSpec, State, Time, Version,
};
use ohm_schedulers::pool::{Clock, Observer, Pool, RoundReport, SharedCell};
use ohm_schedulers::{Lineup, PolicyName};
use parking_lot::Mutex;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde::Serialize;

use crate::probe::{STALLED_AFTER, Waits, probe};
use crate::work::one_cpu;

const PLANNER: &str = "flow";
const CPUS: usize = 12;
const NODES_PER_RACK: usize = 40;
const LARGEST_JOB: usize = 2000;
const COPIES: usize = 3;
/// Half of all copies lie on one in so many nodes.
const HOT_NODES: usize = 5;
/// Tasks for each hundred slots: in the batch, and then in the warm rounds.
const LOADS: [usize; 2] = [90, 110];
const QUIET_PROBES: usize = 2000;
const WARM_ROUNDS: usize = 20;

#[derive(Clone, Debug, Serialize)]
pub struct Measured {
    pub nodes: usize,
    /// In the batch, each with an input of its own.
    pub tasks: usize,
    /// From the batch's submission to its first placement, and to its last.
    pub planned_s: f64,
    pub placed_s: f64,
    /// Of the probes, from submission to placement: before the batch, while it is planned, and while it is placed.
    pub quiet: Waits,
    pub planning: Waits,
    pub placing: Waits,
    /// Of the planner, with more tasks than slots, from when 1% have ended and as many arrived until it has no more to do.
    pub warm: Waits,
}

struct Watcher {
    planner: SchedulerId,
    planned: Mutex<Vec<AttemptId>>,
    probes: Sender<(AttemptId, Instant)>,
    /// The version that the planner had seen, in each round that found nothing to do.
    rests: Sender<Version>,
}

impl Observer for Watcher {
    fn sealed(&self, batch: &Arc<Batch>) {
        for placement in batch.changes.iter().filter_map(Change::placement) {
            match placement.scheduler == self.planner {
                true => self.planned.lock().push(placement.attempt),
                false => _ = self.probes.send((placement.attempt, Instant::now())),
            }
        }
    }

    fn round_ended(&self, round: &RoundReport<'_>) {
        if round.seating.id.scheduler == self.planner && round.proposal.transactions.is_empty() {
            _ = self.rests.send(round.proposal.seen);
        }
    }
}

struct Race {
    shared: Arc<SharedCell>,
    watcher: Arc<Watcher>,
    probes: Receiver<(AttemptId, Instant)>,
    rests: Receiver<Version>,
    others: Vec<Name>,
    nodes: Vec<Name>,
    rng: ChaCha8Rng,
}

impl Race {
    /// Of sizes with a heavy tail.
    fn jobs(&mut self, mut tasks: usize) -> Vec<JobSpec> {
        let mut jobs = Vec::new();
        while tasks > 0 {
            let count = ((10.0 / self.rng.random::<f64>()) as usize).min(LARGEST_JOB).min(tasks);
            let inputs = Some((0..count).map(|_| self.input()).collect());
            jobs.push(JobSpec::new(
                PLANNER.into(),
                StageSpec { inputs, ..StageSpec::new(count as u32, one_cpu()) },
            ));
            tasks -= count;
        }
        jobs
    }

    fn input(&mut self) -> Input {
        let size = Bytes(self.rng.random_range(64 << 20..640 << 20));
        let copy = |_| {
            let among =
                if self.rng.random() { self.nodes.len().div_ceil(HOT_NODES) } else { self.nodes.len() };
            self.nodes[self.rng.random_range(0..among)].clone()
        };
        Input { size, nodes: (0..COPIES).map(copy).collect() }
    }

    fn change(&self, ended: Vec<AttemptId>, jobs: Vec<JobSpec>) -> Result<Version> {
        self.shared.edit(|cell| {
            ended.into_iter().for_each(|attempt| cell.end(attempt, Exit::SUCCESS.into()));
            cell.submit(&"user".into(), jobs, &Archive::new())?;
            Ok(cell.state().version())
        })
    }

    fn probe_while(&self, goes_on: impl Fn(usize) -> bool) -> Result<Waits> {
        let mut waits = Vec::new();
        for queue in self.others.iter().cycle() {
            if !goes_on(waits.len()) {
                break;
            }
            waits.push(probe(&self.shared, queue, &self.probes)?);
        }
        Ok(Waits::of(waits))
    }

    fn replace(&mut self, ends: usize, arrivals: usize) -> Result<Duration> {
        let mut running = self.watcher.planned.lock();
        let pick = |_| {
            let at = self.rng.random_range(0..running.len());
            running.swap_remove(at)
        };
        let ended = (0..ends).map(pick).collect();
        drop(running);
        let jobs = self.jobs(arrivals);
        let (version, began) = (self.change(ended, jobs)?, Instant::now());
        while self.rests.recv_timeout(STALLED_AFTER).context("the planner does not come to rest")? < version {
        }
        Ok(began.elapsed())
    }
}

pub fn run(nodes: usize) -> Result<Measured> {
    let clock = Clock::start(Time::default());
    let mut cell = Cell::open(State::default(), clock.now());
    let mut seatings = Lineup::default().install(&mut cell)?;
    // With no task ending meanwhile, one that waited for its input would only wait out its patience.
    seatings.iter_mut().for_each(|seating| seating.spec.delay_scheduling = false);
    let names = Vec::from_iter((0..nodes).map(|at| Name::from(format!("n-{at}"))));
    for (at, name) in names.iter().enumerate() {
        let capacity = Amounts::new(Milli::whole(CPUS as i64), Bytes(0), Milli(0));
        let rack = Some(format!("r-{}", at / NODES_PER_RACK).into());
        cell.join(NodeSpec { rack, ..NodeSpec::new(name, capacity) })?;
    }
    let planner = cell.state().layout().scheduler_id(PLANNER).context("there is no planner")?;
    let ((placed, probes), (rested, rests)) = (channel::unbounded(), channel::unbounded());
    let watcher = Arc::new(Watcher { planner, planned: Mutex::default(), probes: placed, rests: rested });
    let shared = SharedCell::new(cell, clock, watcher.clone());
    let _pool = Pool::start(&shared, seatings)?;
    let others =
        PolicyName::all().map(PolicyName::as_str).filter(|name| *name != PLANNER).map(Name::from).collect();
    let rng = ChaCha8Rng::seed_from_u64(1);
    let mut race = Race { shared, watcher: watcher.clone(), probes, rests, others, nodes: names, rng };

    let [tasks, crowd] = LOADS.map(|percent| nodes * CPUS * percent / 100);
    let (batch, quiet) = (race.jobs(tasks), race.probe_while(|probes| probes < QUIET_PROBES)?);
    race.change(Vec::new(), batch)?;
    let began = Instant::now();
    let until_placed = |tasks: usize| {
        let waits =
            race.probe_while(|_| watcher.planned.lock().len() < tasks && began.elapsed() < STALLED_AFTER);
        waits.map(|waits| (waits, began.elapsed().as_secs_f64()))
    };
    let ((planning, planned_s), (placing, placed_s)) = (until_placed(1)?, until_placed(tasks)?);
    race.replace(0, crowd - tasks)?;
    let warm: Vec<_> = (0..WARM_ROUNDS).map(|_| race.replace(crowd / 100, crowd / 100)).try_collect()?;
    Ok(Measured { nodes, tasks, planned_s, placed_s, quiet, planning, placing, warm: Waits::of(warm) })
}
