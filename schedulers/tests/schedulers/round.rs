//! What the shared round does for every policy: choose nodes, avoid conflicts, retry and survive.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering};

use ohm_cellstate::TransactionResult::*;
use ohm_cellstate::*;
use ohm_schedulers::*;

use crate::driver::*;
use crate::fixture::*;

fn placed(placement: &str, nodes: &[&str], keys: &str) -> Vec<u32> {
    let mut d = Driver::single(&format!("policy = 'fifo', placement = '{placement}'"), &[], nodes);
    let job = d.run(keys);
    d.nodes_of(job)
}

#[test]
fn pack_takes_the_tightest_fit_and_spread_the_emptiest_node() {
    assert_eq!(placed("pack", &["cpu=8", "cpu=2", "cpu=3"], "count = 6"), [1, 1, 2, 2, 2, 0]);
    assert_eq!(placed("pack", &["cpu=8 gpu=8", "cpu=8"], ""), [1], "GPUs are kept for those who need them");
    assert_eq!(placed("spread", &["cpu=4"; 4], "count = 8"), [0, 1, 2, 3, 0, 1, 2, 3]);
    assert_eq!(BTreeSet::from_iter(placed("spread", &["cpu=4"; 1000], "count = 500")).len(), 500);
}

#[test]
fn random_is_uniform_among_the_nodes_that_fit() {
    let nodes = [["cpu=1"; 49].as_slice(), &["cpu=9000"]].concat().repeat(4);
    let chosen = placed("random", &nodes, "count = 2000, cpu = 2");
    for node in [49, 99, 149, 199] {
        assert!((420..580).contains(&chosen.iter().filter(|own| **own == node).count()));
    }
}

#[test]
fn every_placement_finds_the_last_room_in_a_large_cell() {
    for placement in ["pack", "spread", "random"] {
        let mut d = Driver::single(
            &format!("policy = 'fair', threads = 3, placement = '{placement}'"),
            &[],
            &["cpu=1"; 4200],
        );
        let job = d.run("count = 9999");
        for node in [4199, 0, 4096, 63, 1400] {
            let attempt = d.state().attempts_on(NodeId(node)).next().unwrap().id;
            d.end(attempt, Exit::SUCCESS);
            d.settle();
            assert_eq!(d.running([job]), [4200], "{placement}, node {node}");
        }
    }
}

#[test]
fn a_selector_follows_changes_to_a_node() {
    let mut d = Driver::single("policy = 'fair'", &[], &["cpu=1"; 100]);
    let job = d.run("selector = { zone = 'a' }");
    let labelled =
        NodeSpec { labels: [("zone".into(), "a".into())].into(), ..NodeSpec::new("n70", amounts("cpu=1")) };
    d.step(|cell| cell.join(labelled)).unwrap();
    d.settle();
    assert_eq!(d.nodes_of(job), [70]);
}

#[test]
fn pitfall_black_hole_node_is_avoided_by_retries() {
    let mut d = Driver::single("policy = 'fair'", &[], &["cpu=1", "cpu=8"]);
    let job = d.run("retries = 2");
    for expected in [0, 1, 0] {
        assert_eq!(d.nodes_of(job), [expected]);
        d.end_all(job, Exit::Code(1));
        d.settle();
    }
}

/// Eight threads pack 1,000 alike tasks onto a half-empty cell, each always a whole round stale.
fn storm(settings: &str) -> Driver {
    let mut d = Driver::single(&format!("policy = 'fifo', threads = 8, {settings}"), &[], &["cpu=8"; 250]);
    let jobs = d.try_submit("ann", &["count = 5"; 200]).unwrap();
    d.settle();
    assert!(jobs.iter().all(|job| d.counts(*job) == [0, 5, 0, 0, 0]), "losing a race is never a failure");
    d
}

#[test]
fn pitfall_conflict_storm() {
    assert_eq!(storm("").count(Conflict), 0);
    assert!(storm("avoid_conflicts = false").count(Conflict) > 200, "plain Omega does have the storm");
    for settings in
        ["detection = 'coarse'", "commit = 'all-or-nothing'", "placement = 'random'", "placement = 'spread'"]
    {
        assert!(storm(settings).count(Conflict) <= 20, "{settings}");
    }
}

#[test]
fn pack_takes_the_room_that_another_shape_has_just_left() {
    let mut d = Driver::single("policy = 'fifo'", &[], &["cpu=2", "cpu=2", "cpu=8"]);
    let jobs = ["count = 2", "cpu = 7", "cpu = 1", "cpu = 2"].map(|keys| d.submit(keys));
    d.settle();
    assert_eq!(jobs.map(|job| d.nodes_of(job)), [vec![0, 0], vec![2], vec![2], vec![1]]);
}

#[test]
fn threads_that_wait_are_given_freed_room_in_turn() {
    let mut d = Driver::single("policy = 'fifo', threads = 3", &[], &["cpu=3"]);
    d.run("count = 3, estimate = 1");
    let jobs = [(); 3].map(|()| d.run("count = 9"));
    d.tick();
    assert_eq!((d.running(jobs), d.count(Conflict)), ([1, 1, 1], 0));
}

#[test]
fn a_lost_first_choice_falls_back() {
    // The first has no room at home, and the other's tightest fit is its own too.
    let schedulers =
        ["name = 'a', policy = 'fifo', queues = ['fifo']", "name = 'b', policy = 'fair', queues = ['fair']"];
    let mut d = Driver::new(&schedulers, &[], &["cpu=0.5", "cpu=1", "cpu=1", "cpu=2"]);
    d.step(|cell| cell.cordon(NodeId(1)));
    let jobs = ["queue = 'fifo'", "queue = 'fair'"].map(|keys| d.submit(keys));
    d.settle();
    assert_eq!((&d.results[..], jobs.map(|job| d.nodes_of(job)[0])), (&[Committed, Fallback][..], [2, 3]));
}

#[test]
fn a_loser_keeps_its_place_except_in_plain_omega() {
    for (avoid_conflicts, expected) in [(true, [1, 0]), (false, [0, 1])] {
        let ours = format!(
            "name = 'ours', policy = 'fifo', queues = ['default'], avoid_conflicts = {avoid_conflicts}"
        );
        let mut d =
            Driver::new(&["name = 'rival', policy = 'fifo', queues = ['rival']", &ours], &[], &["cpu=1"]);
        d.submit("queue = 'rival', estimate = 1");
        let jobs = [d.submit(""), d.run("")];
        d.tick();
        assert_eq!((d.count(Conflict), d.running(jobs)), (1, expected));
    }
}

#[test]
fn pitfall_endless_rejection() {
    let mut d = Driver::single("policy = 'fair'", &[], &[]);
    for (capacity, rack) in [("cpu=2", "r1"), ("cpu=8", "r2")] {
        d.node_with(capacity, |node| node.rack = Some(rack.into()));
    }
    // The replica was taken before this, so it lacks the rule, and believes in the node that scores best.
    d.cell.set_rule(Box::new(OnePerRack::default()));
    let job =
        d.step(|cell| cell.submit(&"ann".into(), vec![tagged("default", 3)], &Archive::new())).unwrap()[0];
    d.settle();
    assert_eq!(d.nodes_of(job), [0, 1]);
    assert!(d.results.len() <= 3, "{:?}", d.results);
    assert!(d.schedulers[0].take_incidents().disagreements > 0);
    assert_eq!(d.why(job), (Reason::Refused, "the commit keeps refusing it: one-per-rack".into()));
}

#[test]
fn a_panic_in_a_policy_costs_one_round() {
    static HAS_PANICKED: AtomicBool = AtomicBool::new(false);
    struct Fragile;
    impl Policy for Fragile {
        fn decide(&mut self, round: &mut Round<'_>) {
            place_everything(round);
            assert!(
                HAS_PANICKED.swap(true, Ordering::Relaxed),
                "a fault in the policy, after it has drafted"
            );
        }
    }
    let mut d = Driver::single("policy = 'fair'", &[], &["cpu=4"]);
    d.schedulers[0] = Scheduler::with_policy(d.schedulers[0].seating().clone(), &d.cell, Box::new(Fragile));
    let job = d.run("count = 4");
    assert_eq!((d.why(job).0, d.schedulers[0].take_incidents().panics), (Reason::PolicyFailed, 1));
    assert_eq!(d.schedulers[0].next_deadline(d.cell.now()), Some(d.cell.now() + seconds(1)));
    d.tick();
    assert_eq!(d.running([job]), [4]);
}

#[test]
fn a_scheduler_that_falls_off_the_log_starts_from_a_copy() {
    let mut d = Driver::single("policy = 'fair'", &[], &["cpu=4"]);
    let job = d.submit("count = 4");
    d.node("cpu=1");
    let version = d.state().version();
    d.cell.drop_changes_before(version);
    d.settle();
    assert_eq!((d.running([job]), d.schedulers[0].take_incidents().resyncs), ([4], 1));
}

/// The periodic sweep judges everything afresh, so whatever it finds was missed by the indexes.
#[test]
fn nothing_is_left_to_the_sweep_and_every_job_finishes() {
    use rand::{RngExt, SeedableRng};
    let shapes = [
        "cpu = 1",
        "cpu = 3",
        "cpu = 0.5, memory = '3Gi'",
        "gpu = 0.4",
        "gang = true, cpu = 2",
        "max_per_node = 1",
        "time_limit = 30",
    ];
    for seed in 0..24 {
        let mut rng = rand_chacha::ChaCha8Rng::seed_from_u64(seed);
        let mut d = Driver::new(&[], &["name = 'fair', limit = '60%'"], &["cpu=4 memory=8Gi gpu=1"; 5]);
        for _ in 0..60 {
            let (queue, shape) = (
                ["fifo", "fair", "default"][rng.random_range(0..3)],
                shapes[rng.random_range(0..shapes.len())],
            );
            d.submit(&format!(
                "queue = '{queue}', {shape}, count = {}, estimate = {}",
                rng.random_range(1..6),
                rng.random_range(1..25)
            ));
            d.tick();
        }
        (0..1500).take_while(|_| (d.tick(), d.state().jobs().len()).1 > 0).for_each(drop);
        assert_eq!(d.finished.len(), 60, "seed {seed}");
        for scheduler in &mut d.schedulers {
            assert_eq!(scheduler.take_incidents(), Incidents::default(), "seed {seed}");
        }
    }
}
