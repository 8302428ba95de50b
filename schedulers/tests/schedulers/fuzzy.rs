//! What `fuzzy` decides: which nodes suit a task, when it waits for them, and what they cost its user.

use std::sync::Arc;

use ohm_cellstate::*;
use ohm_schedulers::*;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::driver::*;
use crate::fixture::*;

const FOR_CPU: [f64; 3] = [2.0, 0.5, 0.5];
const FOR_DISK: [f64; 3] = [0.5, 2.0, 0.5];
const FOR_NETWORK: [f64; 3] = [0.5, 0.5, 2.0];

fn speeds(speeds: [f64; 3]) -> Speeds {
    let [cpu, disk, network] = speeds.map(|speed| Milli((speed * 1000.0) as i64));
    Speeds { cpu, disk, network }
}

fn join(d: &mut Driver, capacity: &str, kind: [f64; 3]) -> NodeId {
    d.node_with(capacity, |spec| spec.speeds = speeds(kind))
}

/// Node 0 suits CPU, node 1 disk and node 2 network.
fn with_three_kinds(mut d: Driver, capacity: &str) -> Driver {
    [FOR_CPU, FOR_DISK, FOR_NETWORK].into_iter().for_each(|kind| _ = join(&mut d, capacity, kind));
    d
}

fn three_kinds(capacity: &str) -> Driver {
    with_three_kinds(Driver::single("policy = 'fuzzy'", &[], &[]), capacity)
}

fn by_node(d: &Driver, job: JobId) -> [usize; 3] {
    [0, 1, 2].map(|node| d.nodes_of(job).iter().filter(|own| **own == node).count())
}

fn run_by_node(d: &mut Driver, keys: &str) -> [usize; 3] {
    let job = d.run(keys);
    by_node(d, job)
}

#[test]
fn clusters_score_by_the_resource_that_work_leans_on() {
    let nodes =
        [[32, 200, 10], [28, 200, 10], [8, 1000, 10], [8, 900, 10], [8, 200, 40], [12, 200, 34]].map(|own| {
            Arc::new(NodeSpec { speeds: speeds(own.map(f64::from)), ..NodeSpec::new("n", amounts("cpu=4")) })
        });
    let clusters = NodeClusters::of(&nodes).clusters;
    let scores =
        |profile: usize| Vec::from_iter(clusters.iter().map(|own| (own.scores[profile] * 1e4).round()));
    assert_eq!(Vec::from_iter(clusters.iter().map(|own| &own.members[..])), [[0, 1], [2, 3], [4, 5]]);
    assert_eq!(
        [0, 1, 2].map(scores),
        [[6525.0, 3900.0, 4125.0], [3575.0, 6700.0, 3675.0], [3775.0, 3900.0, 6575.0]]
    );
}

#[test]
fn work_goes_to_the_nodes_that_suit_it_under_every_placement_and_spills_from_there() {
    for placement in ["pack", "spread", "random", "score"] {
        let settings = format!("policy = 'fuzzy', placement = '{placement}'");
        let mut d = with_three_kinds(Driver::single(&settings, &[], &[]), "cpu=6");
        assert_eq!(run_by_node(&mut d, "profile = 'network', count = 3"), [0, 0, 3]);
        assert_eq!(run_by_node(&mut d, "profile = 'disk', count = 4, gang = true"), [0, 4, 0]);
        assert_eq!(run_by_node(&mut d, "profile = 'cpu', count = 7"), [6, 0, 1], "{placement}");
        assert_eq!(run_by_node(&mut d, "profile = 'cpu', count = 99"), [0, 2, 2]);
    }
}

#[test]
fn a_task_waits_only_if_suitable_room_is_due_sooner_than_it_would_lose_elsewhere() {
    // On another node it would lose 0.6 of its estimate.
    for (ahead, count, expected) in [(10, 1, 0), (100, 1, 1), (10, 7, 2)] {
        let mut d = three_kinds("cpu=1");
        d.run(&format!("profile = 'cpu', estimate = {ahead}"));
        let job = d.run(&format!("profile = 'cpu', estimate = 100, count = {count}"));
        assert_eq!(d.running([job]), [expected]);
        if expected == 0 {
            let detail = "it passes up room on slower nodes, and waits up to 1m more for nodes that suit cpu-heavy work";
            assert_eq!(d.why(job), (Reason::Hardware, detail.into()));
            assert_eq!((d.wait_of(job, |_| {}), by_node(&d, job)), (10, [1, 0, 0]));
        }
    }
}

#[test]
fn a_wait_ends_when_the_room_does_not_come_and_holds_up_no_other_job() {
    let mut d = three_kinds("cpu=1");
    d.run("profile = 'cpu', estimate = 10");
    let job = d.run("profile = 'cpu', estimate = 100");
    assert_eq!(run_by_node(&mut d, "profile = 'disk', estimate = 100"), [0, 1, 0]);
    let deadline = d.schedulers[0].next_deadline(d.cell.now());
    assert!(deadline.is_some_and(|deadline| deadline <= d.cell.now() + seconds(60)));
    d.pass(seconds(60));
    d.settle();
    assert_eq!(by_node(&d, job), [0, 0, 1]);
}

#[test]
fn nothing_waits_on_a_guess_for_nodes_that_it_cannot_use_or_where_it_could_evict() {
    let known = "estimate = 100";
    for (queue, keys) in [
        ("", "time_limit = 100"),
        ("", &*format!("{known}, selector = {{ node = ['n1', 'n2'] }}")),
        ("", &*format!("{known}, gang = true")),
        ("", &*format!("{known}, restart = 'always'")),
        (", preempt = true", known),
    ] {
        let driver = Driver::single("policy = 'fuzzy'", &[&format!("name = 'q'{queue}")], &[]);
        let mut d = with_three_kinds(driver, "cpu=1");
        d.run("queue = 'q', profile = 'cpu', estimate = 10");
        let job = d.run(&format!("queue = 'q', profile = 'cpu', {keys}"));
        assert_eq!(d.running([job]), [1], "{keys}");
    }
}

#[test]
fn long_tasks_leave_what_the_work_that_nodes_suit_has_lately_taken_up_to_a_tenth() {
    for (lately, left) in [(1, 1), (3, 3), (30, 4)] {
        let mut d = three_kinds("cpu=40");
        let short = format!("profile = 'disk', count = {lately}, estimate = 1");
        d.run(&short);
        d.tick();
        let long = d.run("profile = 'cpu', count = 999, estimate = 1000");
        assert_eq!((by_node(&d, long), d.why(long).0), ([40, 40 - left, 40], Reason::Hardware));
        assert_eq!(run_by_node(&mut d, &short), [0, left, 0]);
    }
}

#[test]
fn room_is_due_by_when_tasks_began_and_by_how_much_they_free() {
    // The task ahead should end after 110 s, and the waiter would lose 60 s elsewhere.
    for (cpu, age, starts) in [(2, 0, 1), (2, 60, 0), (2, 115, 0), (2, 125, 1), (1, 60, 1)] {
        let mut d = three_kinds("cpu=2");
        d.run(&format!("profile = 'cpu', estimate = 100, cpu = {cpu}"));
        if cpu == 1 {
            d.run("profile = 'cpu', estimate = 1000");
        }
        d.pass(seconds(age));
        let job = d.run("profile = 'cpu', estimate = 100, cpu = 2");
        assert_eq!(d.running([job]), [starts], "{cpu} {age}");
    }
}

#[test]
fn a_user_on_fast_nodes_gets_fewer_slots_even_after_a_resync() {
    for is_resynced in [false, true] {
        let mut d = Driver::single("policy = 'fuzzy'", &[], &[]);
        join(&mut d, "cpu=4", [3.0; 3]);
        let fast = d.run("count = 4");
        join(&mut d, "cpu=20", [1.0; 3]);
        d.cancel(fast);
        d.end_all(fast, Exit::Stopped);
        let (fast, more) = (d.run("count = 4"), d.submit("count = 99"));
        let other = d.submit_as("bob", "count = 99");
        if is_resynced {
            d.step(|cell| cell.drop_changes_before(cell.state().version()));
        }
        d.settle();
        assert_eq!(d.schedulers[0].take_incidents().resyncs, u64::from(is_resynced));
        assert_eq!((by_node(&d, fast), d.running([more, other])), ([4, 0, 0], [4, 16]));
    }
}

#[test]
fn it_follows_nodes_that_join_change_and_leave() {
    let mut d = Driver::single("policy = 'fuzzy'", &[], &["cpu=8"]);
    assert_eq!(run_by_node(&mut d, "profile = 'disk'"), [1, 0, 0]);
    join(&mut d, "cpu=8", [1.0, 2.0, 1.0]);
    assert_eq!(run_by_node(&mut d, "profile = 'disk'"), [0, 1, 0]);
    let best = join(&mut d, "cpu=8", [1.0, 4.0, 1.0]);
    assert_eq!(run_by_node(&mut d, "profile = 'disk'"), [0, 0, 1]);
    d.step(|cell| cell.cordon(best));
    assert_eq!(run_by_node(&mut d, "profile = 'disk', estimate = 999"), [0, 1, 0]);
    d.step(|cell| cell.remove(best));
    let faster = NodeSpec { speeds: speeds([1.0, 9.0, 1.0]), ..NodeSpec::new("n0", amounts("cpu=8")) };
    d.step(|cell| cell.join(faster)).unwrap();
    assert_eq!(run_by_node(&mut d, "profile = 'disk'"), [1, 0, 0]);
}

#[test]
fn input_comes_before_hardware_unless_the_read_is_cheaper_and_hardware_decides_among_its_copies() {
    let mut d = three_kinds("cpu=4");
    let reader = |nodes| format!("profile = 'disk', inputs = [{{ size = '1G', nodes = {nodes} }}]");
    assert_eq!(run_by_node(&mut d, &reader("['n2']")), [0, 0, 1]);
    assert_eq!(run_by_node(&mut d, &reader("['n0', 'n1', 'n2']")), [0, 1, 0]);
    assert_eq!(run_by_node(&mut d, &reader("['gone']")), [0, 1, 0]);
    // The read takes 40 s, and a task loses 0.6 of its estimate.
    for (estimate, expected) in [(60, [0, 0, 1]), (70, [0, 1, 0])] {
        assert_eq!(run_by_node(&mut d, &format!("estimate = {estimate}, {}", reader("['n2']"))), expected);
    }
}

#[test]
fn a_standing_claim_takes_only_suitable_room_while_that_is_due() {
    let schedulers =
        ["name = 'a', policy = 'fuzzy', queues = ['a']", "name = 'b', policy = 'fair', queues = ['b']"];
    for (estimate, expected) in [(100, [1, 0, 0]), (1, [0, 1, 0])] {
        let mut d = with_three_kinds(Driver::new(&schedulers, &["name = 'a', weight = 3"], &[]), "cpu=1");
        d.run("queue = 'a', profile = 'cpu', estimate = 10");
        d.run("queue = 'b'");
        d.run("queue = 'b'");
        d.run("queue = 'b', count = 9");
        let job = d.run(&format!("queue = 'a', profile = 'cpu', estimate = {estimate}"));
        for node in [1, 0] {
            let attempt = d.state().attempts_on(NodeId(node)).next().unwrap().id;
            d.end(attempt, Exit::SUCCESS);
        }
        assert_eq!(by_node(&d, job), expected);
    }
}

#[test]
fn a_profile_is_learnt_from_most_tasks_and_outlasts_the_job_and_a_restart() {
    let mut d = three_kinds("cpu=9");
    let job = d.run("name = 'nightly', count = 9");
    let finish = |d: &mut Driver, busy| {
        let Attempt { id, charge, .. } = d.attempts(job)[0];
        let usage = Usage::of_work(busy, Milli::ONE, d.state().room().node(charge.node).spec.speeds);
        d.step(|cell| {
            cell.end(id, Report { exit: Exit::SUCCESS, usage: Usage { run_time: seconds(20), ..usage } })
        });
        d.job(job).stages[0].profile()
    };
    let (idle, computing, sending) = ([0.1; 3], [9.0, 1.0, 1.0], [1.0, 1.0, 9.0]);
    let (cpu, network) = (Some(Profile::Cpu), Some(Profile::Network));
    assert_eq!(
        [idle, computing, sending, sending, sending, computing].map(|busy| finish(&mut d, busy)),
        [None, cpu, cpu, network, network, network]
    );
    d.end_all(job, Exit::SUCCESS);
    assert_eq!(run_by_node(&mut d, "name = 'nightly', count = 2"), [0, 0, 2]);
    assert_eq!(run_by_node(&mut d, "name = 'nightly', profile = 'disk'"), [0, 1, 0]);
    d.restart();
    let [again, other] = ["nightly", "weekly"].map(|name| d.submit(&format!("name = '{name}'")));
    assert_eq!([again, other].map(|job| d.job(job).stages[0].profile()), [network, None]);
}

#[test]
fn all_work_ends_without_incident_while_nodes_of_every_kind_come_and_go() {
    for (seed, placement) in (0..).zip(["pack", "spread", "random", "score"]) {
        let settings = format!("policy = 'fuzzy', threads = 2, placement = '{placement}'");
        let (mut d, mut rng) = (Driver::single(&settings, &[], &["cpu=4"]), ChaCha8Rng::seed_from_u64(seed));
        let mut jobs = Vec::new();
        for second in 0..120 {
            join(&mut d, "cpu=2", [(); 3].map(|()| rng.random_range(0.3..3.0)));
            let node = NodeId(rng.random_range(1..=second + 1));
            match rng.random_range(0..8) {
                _ if !d.state().room().is_open(node) => {}
                0 => d.step(|cell| cell.lose(node)),
                1 => d.step(|cell| cell.cordon(node)),
                2 => d.step(|cell| cell.drop_changes_before(cell.state().version())),
                _ => {}
            }
            let profile = ["", "profile = 'cpu',", "profile = 'disk',", "profile = 'network',"]
                .choose(&mut rng)
                .unwrap();
            let kind = ["cpu = 1", "cpu = 2", "gang = true", "max_per_node = 1"].choose(&mut rng).unwrap();
            let (count, estimate) = (rng.random_range(1..20), rng.random_range(1..20));
            let keys = format!("{profile} {kind}, count = {count}, estimate = {estimate}");
            jobs.push(d.submit_as(["ann", "bob", "cy"][second as usize % 3], &keys));
            d.tick();
        }
        assert!((0..300).any(|_| (d.tick(), d.state().jobs().len() == 0).1), "{placement}");
        assert!(jobs.iter().all(|job| d.final_state(*job) == Some(WorkState::Succeeded)));
        for scheduler in &mut d.schedulers {
            assert_eq!(
                Incidents { resyncs: 0, ..scheduler.take_incidents() },
                Incidents::default(),
                "{placement}"
            );
        }
    }
}
