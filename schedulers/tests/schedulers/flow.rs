//! The `flow` policy.

use std::sync::Arc;

use crossbeam::channel::{self, Receiver, Sender};
use ohm_cellstate::*;
use ohm_schedulers::pool::*;
use ohm_schedulers::*;
use rand::{RngExt, SeedableRng};

use crate::driver::*;
use crate::fixture::*;
use crate::threads::{PROMPTLY, shared_cell};

const FLOW: &str = "policy = 'flow'";
const AT_ONCE: &str = "policy = 'flow', delay_scheduling = false";

/// A task for each entry, which gives megabytes and the nodes that have them.
fn reading(inputs: &[(u32, &[u32])]) -> String {
    let input = |(size, nodes): &(u32, &[u32])| {
        format!(
            "{{ size = '{size}M', nodes = {:?} }}",
            Vec::from_iter(nodes.iter().map(|node| format!("n{node}")))
        )
    };
    format!("count = {}, inputs = [{}]", inputs.len(), Vec::from_iter(inputs.iter().map(input)).join(", "))
}

/// Of the tasks that run, by their index.
fn nodes_by_task(d: &Driver, job: JobId) -> Vec<u32> {
    let mut attempts = d.attempts(job);
    attempts.sort_by_key(|attempt| attempt.task.index);
    attempts.iter().map(|attempt| attempt.charge.node.0).collect()
}

/// Room on other nodes comes free so often that it seems worth waiting for.
fn churn(d: &mut Driver, node: u32) {
    for _ in 0..60 {
        let job = d.submit_as("bob", &format!("count = 100, cpu = 0.01, selector = {{ node = 'n{node}' }}"));
        d.settle();
        d.step(|cell| {
            let attempts = Vec::from_iter(cell.state().attempts_of(stage(job)).map(|attempt| attempt.id));
            attempts.into_iter().for_each(|attempt| cell.end(attempt, Exit::SUCCESS.into()));
        });
        d.tick();
    }
}

/// Nodes of one CPU, two to a rack.
fn in_racks(settings: &str, queues: &[&str], nodes: u32) -> Driver {
    let mut d = Driver::single(settings, queues, &[]);
    (0..nodes)
        .for_each(|at| _ = d.node_with("cpu=1", |spec| spec.rack = Some(format!("r{}", at / 2).into())));
    d
}

#[test]
fn a_task_that_has_a_choice_leaves_a_node_to_one_of_another_job_that_has_none() {
    let mut d = in_racks(FLOW, &[], 4);
    let jobs = [reading(&[(100, &[1, 2])]), reading(&[(100, &[1])])].map(|keys| d.submit(&keys));
    d.settle();
    assert_eq!(jobs.map(|job| d.nodes_of(job)), [[2], [1]]);
}

#[test]
fn the_reads_of_a_round_are_the_shortest_possible() {
    const NODES: u32 = 6;
    fn least(costs: &[Vec<i64>], taken: u32) -> i64 {
        let Some((own, rest)) = costs.split_first() else { return 0 };
        let free = (0..NODES).filter(|node| taken >> node & 1 == 0);
        free.map(|node| own[node as usize] + least(rest, taken | 1 << node)).min().unwrap()
    }
    for seed in 0..60 {
        let (mut rng, mut d) = (rand_chacha::ChaCha8Rng::seed_from_u64(seed), in_racks(AT_ONCE, &[], NODES));
        let (mut costs, mut jobs) = (Vec::new(), Vec::new());
        for tasks in [3, 1, rng.random_range(1..3)] {
            let inputs = Vec::from_iter(
                (0..tasks)
                    .map(|_| (rng.random_range(1..900), [(); 2].map(|_| rng.random_range(0..NODES - 1)))),
            );
            costs.extend(inputs.iter().map(|(size, copies)| {
                let times = |node: u32| {
                    copies.iter().map(move |copy| {
                        [0, 1, 4][usize::from(*copy != node) + usize::from(copy / 2 != node / 2)]
                    })
                };
                Vec::from_iter((0..NODES).map(|node| i64::from(*size) * times(node).min().unwrap()))
            }));
            jobs.push(
                d.submit(&reading(&Vec::from_iter(inputs.iter().map(|(size, copies)| (*size, &copies[..]))))),
            );
        }
        d.settle();
        let nodes = Vec::from_iter(jobs.iter().flat_map(|job| nodes_by_task(&d, *job)));
        let total: i64 = nodes.iter().zip(&costs).map(|(node, costs)| costs[*node as usize]).sum();
        assert_eq!((nodes.len(), total), (costs.len(), least(&costs, 0)), "seed {seed}");
    }
}

#[test]
fn no_job_gets_more_than_its_share_however_near_its_input_is() {
    let mut d = in_racks(AT_ONCE, &["name = 'q', weight = 3"], 8);
    let everywhere = Vec::from_iter(0..8);
    let near = d.submit(&reading(&[(100, &everywhere[..]); 20]));
    let far = d.submit(&format!("queue = 'q', {}", reading(&[(900, &[0][..]); 20])));
    d.settle();
    assert_eq!((d.running([near, far]), d.nodes_of(far).contains(&0)), ([2, 6], true));
}

#[test]
fn a_task_waits_by_the_size_of_its_input_and_its_room_is_lent() {
    let mut d = in_racks(FLOW, &[], 6);
    d.run("selector = { node = 'n0' }");
    churn(&mut d, 5);
    let jobs = [0, 100, 9000].map(|size| d.submit(&reading(&[(size, &[0][..]); 2])));
    let other = d.run("count = 99, estimate = 1");
    assert_eq!((d.running(jobs), d.running([other])), ([2, 0, 0], [3]));
    d.cancel(jobs[0]);
    d.end_all(jobs[0], Exit::SUCCESS);
    let waits = [1, 2].map(|at| d.wait_of(jobs[at], |_| {}));
    assert!((15..=21).contains(&waits[0]) && (30..=31).contains(&(waits[0] + waits[1])), "{waits:?}");
}

#[test]
fn tasks_within_a_guarantee_do_not_wait() {
    let mut d = in_racks(FLOW, &["name = 'q', guarantee = { cpu = 2 }"], 6);
    d.run("selector = { node = 'n0' }");
    churn(&mut d, 5);
    let job = d.run(&format!("queue = 'q', {}", reading(&[(900, &[0][..]); 4])));
    assert_eq!((d.running([job]), d.nodes_of(job).contains(&1), d.why(job).0), ([2], true, Reason::Locality));
}

#[test]
fn shapes_share_the_nodes_and_the_small_leave_the_large_their_room() {
    let mut d =
        Driver::single(AT_ONCE, &[], &["cpu=4 memory=8Gi", "cpu=4 memory=8Gi", "cpu=4 memory=8Gi gpu=1"]);
    let small = d.submit(&format!(
        "memory = '3Gi', {}",
        reading(&[(100, &[0, 1][..]), (100, &[0, 2]), (100, &[0, 1])])
    ));
    let large = d.submit(&format!("cpu = 4, {}", reading(&[(100, &[0])])));
    let shared_gpu = d.run(&format!("cpu = 0.5, gpu = 0.5, {}", reading(&[(100, &[0][..]); 3])));
    assert_eq!(
        [small, large, shared_gpu].map(|job| nodes_by_task(&d, job)),
        [vec![1, 2, 1], vec![0], vec![2, 2]]
    );
}

#[test]
fn a_plan_for_more_than_one_round_is_still_the_optimum() {
    // Only if every task takes the second of its nodes does the last one get its own.
    let mut d = Driver::single(FLOW, &[], &[]);
    d.step(|cell| {
        (0..600).for_each(|at| _ = cell.join(NodeSpec::new(&format!("n{at}"), amounts("cpu=1"))).unwrap())
    });
    let copies = Vec::from_iter((0..599).map(|at| vec![at, at + 1]).chain([vec![0]]));
    let job = d.run(&reading(&Vec::from_iter(copies.iter().map(|nodes| (100, &nodes[..])))));
    assert_eq!(nodes_by_task(&d, job), Vec::from_iter((1..600).chain([0])));
}

#[test]
fn a_plan_is_not_made_again_because_a_node_joins_or_the_replica_is_new() {
    let mut d = Driver::single(AT_ONCE, &[], &[]);
    for rack in ["near", "far"] {
        d.node_with("cpu=600", |spec| spec.rack = Some(rack.into()));
    }
    d.step(|cell| cell.cordon(NodeId(0)));
    let job = d.submit("count = 600, inputs = [{ size = '1G', nodes = ['n0'] }]");
    let proposal = d.decide(0);
    d.finish_round(0, &proposal);
    // A new plan would use this node.
    d.step(|cell| cell.resume(NodeId(0)));
    d.node("cpu=999");
    d.step(|cell| cell.drop_changes_before(cell.state().version()));
    d.settle();
    assert_eq!((d.nodes_of(job), d.schedulers[0].take_incidents().resyncs), (vec![1; 600], 1));
}

#[test]
fn a_solve_that_runs_out_of_budget_is_counted_and_its_tasks_start_all_the_same() {
    for (budget, spent) in [(0, 1), (1_000_000, 0)] {
        let mut d = in_racks(&format!("{FLOW}, work_budget = {budget}"), &[], 4);
        let job = d.run(&reading(&[(100, &[0, 1][..]), (100, &[1]), (100, &[1, 0]), (100, &[0])]));
        assert_eq!((d.running([job]), d.schedulers[0].take_incidents().budgets_spent), ([4], spent));
    }
}

#[test]
fn after_a_conflict_only_the_lost_task_is_placed_again_and_by_its_input() {
    let schedulers =
        ["name = 'a', policy = 'flow', queues = ['default']", "name = 'b', policy = 'fifo', queues = ['b']"];
    let mut d = Driver::new(&schedulers, &[], &["cpu=1"; 8]);
    let job = d.submit(&reading(&[(100, &[1][..]), (100, &[2]), (100, &[6, 7])]));
    let proposal = d.decide(0);
    let lost = proposal.transactions[0].claims.iter().map(|claim| claim.node.0).max().unwrap();
    d.start("queue = 'b'", &[lost]);
    d.finish_round(0, &proposal);
    let repair = d.decide(0);
    d.finish_round(0, &repair);
    assert_eq!(d.results, [TransactionResult::Conflict, TransactionResult::Committed]);
    assert_eq!((repair.transactions[0].claims.len(), nodes_by_task(&d, job)), (1, vec![1, 2, 6 + 7 - lost]));
}

#[test]
fn whatever_happens_to_jobs_and_nodes_every_job_finishes_with_no_incident() {
    let shapes = [
        "cpu = 1",
        "cpu = 3",
        "memory = '3Gi'",
        "gpu = 0.4",
        "max_per_node = 2",
        "gang = true",
        "priority = 3",
    ];
    let queues = [
        "name = 'a', limit = '50%', user_limit = { cpu = 6 }",
        "name = 'b', guarantee = '30%', preempt = true, min_run_time = 1",
    ];
    for seed in 0..24 {
        let mut rng = rand_chacha::ChaCha8Rng::seed_from_u64(seed);
        let settings =
            ["threads = 2", "work_budget = 40", "commit = 'all-or-nothing'", "detection = 'coarse'"];
        let flow =
            format!("name = 'f', {FLOW}, queues = ['a', 'b', 'default'], {}", settings[seed as usize % 4]);
        let mut d = Driver::new(&[&flow, "name = 'c', policy = 'fifo', queues = ['c']"], &queues, &[]);
        let rack = |rack: u32| move |spec: &mut NodeSpec| spec.rack = Some(format!("r{rack}").into());
        (0..6).for_each(|at| _ = d.node_with("cpu=4 memory=8Gi gpu=1", rack(at % 3)));
        for _ in 0..40 {
            let copies =
                Vec::from_iter((0..rng.random_range(1..6)).map(|_| [(); 2].map(|_| rng.random_range(0..9))));
            let own =
                reading(&Vec::from_iter(copies.iter().map(|nodes| (rng.random_range(0..900), &nodes[..]))));
            let keys = match (shapes[rng.random_range(0..shapes.len())], rng.random_range(0..4)) {
                (shape, 0) => {
                    format!("{shape}, count = 5, inputs = [{{ size = '1G', nodes = ['n2', 'n7'] }}]")
                }
                (shape, 1) => format!("{shape}, count = 4"),
                (_, 2) => format!(
                    "stage = [{{ name = 'm', {own} }}, {{ name = 'r', after = ['m'], count = 3, inputs = [{{ size = '1G' }}] }}]"
                ),
                (shape, _) => format!("{shape}, {own}"),
            };
            let (user, queue) =
                (["ann", "bob"][rng.random_range(0..2)], ["a", "b", "c", "default"][rng.random_range(0..4)]);
            let job = d.submit_as(
                user,
                &format!("queue = '{queue}', retries = 9, estimate = {}, {keys}", rng.random_range(1..9)),
            );
            let (node, attempt) =
                (NodeId(rng.random_range(0..6)), d.state().attempts().last().map(|own| own.id));
            match rng.random_range(0..16) {
                0 => _ = d.node_with("cpu=2 memory=4Gi", rack(rng.random_range(0..4))),
                1 => d.step(|cell| cell.cordon(node)),
                2 => d.cancel(job),
                3 => attempt.into_iter().for_each(|attempt| d.end(attempt, Exit::Code(1))),
                4..8 => d.step(|cell| cell.resume(node)),
                8..12 => d.tick(),
                _ => {}
            }
        }
        (0..6).for_each(|node| d.step(|cell| cell.resume(NodeId(node))));
        (0..1500).take_while(|_| (d.tick(), d.state().jobs().len()).1 > 0).for_each(drop);
        assert_eq!(d.finished.len(), 40, "seed {seed}");
        for incidents in d.schedulers.iter_mut().map(Scheduler::take_incidents) {
            assert_eq!(Incidents { budgets_spent: 0, ..incidents }, Incidents::default(), "seed {seed}");
        }
    }
}

/// Stays in its first round that has work until it is let go.
struct Stalled {
    policy: Box<dyn Policy>,
    gate: Option<(Sender<()>, Receiver<()>)>,
}

impl Policy for Stalled {
    fn habits(&self) -> Habits {
        self.policy.habits()
    }

    fn decide(&mut self, round: &mut Round<'_>) {
        self.policy.decide(round);
        if let Some((entered, release)) = self.gate.take() {
            entered.send(()).unwrap();
            _ = release.recv();
        }
    }
}

#[test]
fn a_solve_that_takes_for_ever_delays_no_other_policy() {
    let nodes = Vec::from_iter((0..4).map(|at| NodeSpec::new(&format!("n{at}"), amounts("cpu=8"))));
    let (shared, seatings, _, batches) = shared_cell(&Lineup::default(), nodes);
    let ((entered, is_solving), (release, released)) = (channel::unbounded(), channel::unbounded());
    let worker = |seating: Seating| {
        let gate = (&*seating.spec.name == "flow").then(|| (entered.clone(), released.clone()));
        let policy = Box::new(Stalled { policy: seating.spec.policy.build(&seating.spec), gate });
        Worker::new(&shared, |cell| Scheduler::with_policy(seating, cell, policy))
    };
    let (_pool, release) = (Pool::start_workers(seatings.into_iter().map(worker)).unwrap(), release);
    let submit = |shared: &Arc<SharedCell>, keys: String| {
        let specs = validate_jobs(vec![request(&keys)]).unwrap();
        shared.edit(|cell| cell.submit(&"ann".into(), specs, &Archive::new())).unwrap()[0]
    };
    let next_placed = || {
        let mut batches = std::iter::from_fn(|| batches.recv_timeout(PROMPTLY).ok());
        batches.find_map(|batch| batch.changes.iter().find_map(Change::placement).map(|own| own.task.job))
    };
    let planned = submit(&shared, format!("queue = 'flow', {}", reading(&[(100, &[0, 1][..]); 3])));
    is_solving.recv_timeout(PROMPTLY).unwrap();
    for policy in PolicyName::all().filter(|policy| policy.as_str() != "flow") {
        let job = submit(&shared, format!("queue = '{policy}'"));
        assert_eq!(next_placed(), Some(job), "{policy}");
    }
    drop(release);
    assert_eq!(next_placed(), Some(planned));
}
