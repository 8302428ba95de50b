//! Real threads on one cell.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use crossbeam::channel::{self, Receiver, Sender};
use ohm_cellstate::*;
use ohm_schedulers::pool::*;
use ohm_schedulers::*;
use rand::{RngExt, SeedableRng};

use crate::driver::{lineup, place_everything};
use crate::fixture::*;

/// Far below the period of the sweep, which would hide a missed wake-up.
pub const PROMPTLY: Duration = Duration::from_secs(10);

pub struct Watcher {
    batches: Sender<Arc<Batch>>,
    pub conflicts: AtomicU64,
    pub rounds: AtomicU64,
}

impl Observer for Watcher {
    fn sealed(&self, batch: &Arc<Batch>) {
        _ = self.batches.send(batch.clone());
    }

    fn round_ended(&self, round: &RoundReport<'_>) {
        let conflicts =
            round.receipt.verdicts.iter().filter(|verdict| verdict.result == TransactionResult::Conflict);
        self.conflicts.fetch_add(conflicts.count() as u64, Relaxed);
        self.rounds.fetch_add(1, Relaxed);
    }
}

pub fn shared_cell(
    lineup: &Lineup,
    nodes: Vec<NodeSpec>,
) -> (Arc<SharedCell>, Vec<Seating>, Arc<Watcher>, Receiver<Arc<Batch>>) {
    let (clock, (sender, batches)) = (Clock::start(Time::default()), channel::unbounded());
    let mut cell = Cell::open(State::default(), clock.now());
    let seatings = lineup.install(&mut cell).unwrap();
    nodes.into_iter().for_each(|node| _ = cell.join(node).unwrap());
    let watcher = Arc::new(Watcher { batches: sender, conflicts: 0.into(), rounds: 0.into() });
    (SharedCell::new(cell, clock, watcher.clone()), seatings, watcher, batches)
}

fn nodes(capacities: &[&str]) -> Vec<NodeSpec> {
    capacities
        .iter()
        .enumerate()
        .map(|(number, capacity)| NodeSpec::new(&format!("n{number}"), amounts(capacity)))
        .collect()
}

fn submit(shared: &SharedCell, jobs: &[String]) {
    let specs = validate_jobs(jobs.iter().map(|keys| request(keys)).collect()).unwrap();
    shared.edit(|cell| cell.submit(&"ann".into(), specs, &Archive::new())).unwrap();
}

/// Takes its time between reading the cell and committing, so that races happen however few cores there are.
struct Thinking(Box<dyn FnMut() + Send>);

impl Policy for Thinking {
    fn decide(&mut self, round: &mut Round<'_>) {
        place_everything(round);
        self.0();
    }
}

#[test]
fn racing_threads_conflict_and_retry_but_never_overcommit_or_place_twice() {
    let shapes = [
        "cpu = 1",
        "cpu = 3",
        "cpu = 0.5, memory = '3Gi'",
        "gpu = 0.4",
        "gpu = 2",
        "gang = true, cpu = 2",
        "max_per_node = 1",
    ];
    let mut conflicts = BTreeMap::new();
    for seed in 0..24 {
        let mut rng = rand_chacha::ChaCha8Rng::seed_from_u64(seed);
        let settings = ["", "detection = 'coarse'", "commit = 'all-or-nothing'", "avoid_conflicts = false"]
            [seed as usize % 4];
        let placement = ["pack", "spread", "random"][seed as usize % 3];
        let scheduler = |name, policy| {
            format!(
                "name = '{name}', policy = '{policy}', queues = ['{name}'], threads = 2, placement = '{placement}', {settings}"
            )
        };
        let schedulers = [scheduler("x", "fifo"), scheduler("y", "fair"), scheduler("slow", "fair")];
        let lineup = lineup(&schedulers.each_ref().map(String::as_str), &["name = 'y', limit = { cpu = 8 }"]);
        let (shared, seatings, watcher, batches) =
            shared_cell(&lineup, nodes(&["cpu=4 memory=8Gi gpu=2"; 3]));
        let worker = |seating: Seating| {
            Worker::new(&shared, |cell| match &*seating.spec.name {
                "slow" => Scheduler::with_policy(
                    seating,
                    cell,
                    Box::new(Thinking(Box::new(|| std::thread::sleep(Duration::from_micros(100))))),
                ),
                _ => Scheduler::new(seating, cell),
            })
        };
        let _pool = Pool::start_workers(seatings.into_iter().map(worker)).unwrap();
        let counts: Vec<u64> = (0..150).map(|_| rng.random_range(1..5)).collect();
        let job = |count| {
            format!(
                "count = {count}, queue = '{}', {}",
                ["x", "y", "slow"][rng.random_range(0..3)],
                shapes[rng.random_range(0..shapes.len())]
            )
        };
        submit(&shared, &Vec::from_iter(counts.iter().map(job)));

        // Every version that ever existed is recounted, from the log alone.
        let (mut replayed, mut placed, mut finished) = (State::default(), BTreeSet::new(), BTreeMap::new());
        while finished.len() < counts.len() {
            let batch = batches
                .recv_timeout(PROMPTLY)
                .unwrap_or_else(|_| panic!("seed {seed}: the cell has stalled"));
            let mut started = Vec::new();
            replayed.apply_batch(&batch, |change, before| match change {
                Change::Placed(placement) => {
                    assert!(
                        placed.insert(placement.task),
                        "seed {seed}: {:?} is placed twice",
                        placement.task
                    );
                    started.push(placement.attempt);
                }
                Change::JobFinished(job) => {
                    _ = finished.insert(*job, before.job(*job).unwrap().counts().succeeded)
                }
                _ => {}
            });
            replayed
                .check_invariants()
                .and(replayed.check_capacity())
                .unwrap_or_else(|fault| panic!("seed {seed}: {fault}"));
            let limited = replayed.layout().leaf("y").unwrap();
            assert!(replayed.room().ledger().used(limited).cpu <= Milli::whole(8), "seed {seed}");
            started
                .into_iter()
                .for_each(|attempt| shared.edit(|cell| cell.end(attempt, Exit::SUCCESS.into())));
        }
        assert_eq!(Vec::from_iter(finished.into_values()), counts, "seed {seed}");
        *conflicts.entry(settings).or_insert(0) += watcher.conflicts.load(Relaxed);
    }
    println!("conflicts: {conflicts:?}");
    assert!(conflicts.values().all(|count| *count > 0), "some settings saw no race: {conflicts:?}");
}

#[test]
fn pitfall_missed_wake_up() {
    let lineup = lineup(&["name = 's', policy = 'fifo', queues = ['default']"], &[]);
    let (shared, mut seatings, _, batches) = shared_cell(&lineup, nodes(&["cpu=1"]));
    let pod = shared.edit(|cell| cell.occupy(NodeId(0), amounts("cpu=1").into()));
    submit(&shared, &[String::new()]);
    // The only running work ends after the task has been judged not to fit, and before the thread sleeps.
    let ender = shared.clone();
    let policy = Thinking(Box::new(move || ender.edit(|cell| cell.vacate(pod))));
    let _pool = Pool::start_workers([Worker::new(&shared, |cell| {
        Scheduler::with_policy(seatings.remove(0), cell, Box::new(policy))
    })])
    .unwrap();
    let mut batches = std::iter::from_fn(|| batches.recv_timeout(PROMPTLY).ok());
    assert!(batches.any(|batch| batch.changes.iter().any(|change| matches!(change, Change::Placed(_)))));
}

#[test]
fn threads_sleep_while_nothing_can_start() {
    let (shared, seatings, watcher, _) = shared_cell(&Lineup::default(), nodes(&["cpu=2"]));
    let _pool = Pool::start(&shared, seatings).unwrap();
    submit(
        &shared,
        &["queue = 'fifo', count = 99", "queue = 'fifo', cpu = 2", "queue = 'fair', count = 99", "cpu = 64"]
            .map(String::from),
    );
    std::thread::sleep(Duration::from_millis(300));
    assert!(watcher.rounds.load(Relaxed) < 30, "{} rounds", watcher.rounds.load(Relaxed));
}
