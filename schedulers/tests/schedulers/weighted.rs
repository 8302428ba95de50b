//! What `weighted` decides: the order of jobs, deadlines, and the choice of node.

use ohm_cellstate::*;

use crate::driver::*;
use crate::fixture::*;

fn weighted(nodes: &[&str]) -> Driver {
    Driver::single("policy = 'weighted'", &[], nodes)
}

#[test]
fn the_least_work_goes_first_unless_a_priority_outweighs_that() {
    for (priority, expected) in [(0, [0, 0, 1]), (5, [1, 0, 0])] {
        let mut d = weighted(&["cpu=1"]);
        let jobs =
            [&*format!("count = 50, estimate = 9, priority = {priority}"), "estimate = 90", "estimate = 9"];
        let jobs = jobs.map(|keys| d.submit(keys));
        d.settle();
        assert_eq!(d.running(jobs), expected);
    }
}

#[test]
fn a_large_job_is_not_starved_by_small_ones_of_its_own_priority() {
    let mut d = weighted(&["cpu=8"]);
    let stream = |d: &mut Driver| _ = d.submit("count = 2, estimate = 5");
    (0..10).for_each(|_| (stream(&mut d), d.tick()).0);
    let large = d.run("cpu = 8, count = 3, estimate = 20");
    assert!((30..200).contains(&d.wait_of(large, stream)));

    // Those that pile up age more quickly than it does.
    let mut d = weighted(&["cpu=2"]);
    let flood = |d: &mut Driver| _ = d.submit("estimate = 5");
    let large = (flood(&mut d), d.tick(), d.run("cpu = 2, estimate = 35")).2;
    (0..300).for_each(|_| (flood(&mut d), d.tick()).0);
    assert!(d.counts(large)[2] == 1 || d.wait_of(large, flood) < 60);
}

#[test]
fn a_job_with_a_deadline_gets_the_room_that_it_needs_and_no_more() {
    let mut d = weighted(&["cpu=10"]);
    let (ordinary, urgent) = (
        d.submit("count = 999, estimate = 1, priority = 9"),
        d.run("count = 20, estimate = 30, deadline = 210"),
    );
    assert_eq!(d.running([ordinary, urgent]), [6, 4]);
    let took = (1..).find(|_| (d.tick(), d.final_state(urgent).is_some()).1);
    assert!(took.is_some_and(|seconds| (150..=210).contains(&seconds)), "{took:?}");
}

#[test]
fn deadlines_go_earliest_first_within_four_fifths_of_the_cell_and_may_use_the_rest_if_it_is_spare() {
    let mut d = weighted(&["cpu=10"]);
    let ordinary = d.submit("count = 2, estimate = 1, priority = 9");
    let jobs =
        [90, 70].map(|deadline| d.submit(&format!("count = 31, estimate = 10, deadline = {deadline}")));
    d.settle();
    assert_eq!((d.running([ordinary]), d.running(jobs)), ([2], [2, 6]));
    d.tick();
    assert_eq!(d.running(jobs).iter().sum::<u64>(), 10);
}

#[test]
fn a_deadline_that_cannot_be_met_takes_nothing_from_one_that_can_and_kills_nothing() {
    let mut d = weighted(&["cpu=1"]);
    let jobs = [
        "estimate = 10, deadline = 5",
        "estimate = 10, deadline = 15",
        "estimate = 2, deadline = 20",
        "estimate = 1",
    ];
    let jobs = jobs.map(|keys| d.submit(keys));
    d.settle();
    let running = |d: &Driver| d.state().attempts().next().unwrap().task.job;
    let mut order = Vec::from_iter((0..23).map(|_| (running(&d), d.tick()).0));
    order.dedup();
    assert_eq!(order, [2, 1, 3, 0].map(|at| jobs[at]));
    assert_eq!(d.final_state(jobs[0]), Some(WorkState::Succeeded));
}

#[test]
fn a_task_goes_to_the_node_that_is_best_at_its_work_and_least_busy() {
    let mut d = weighted(&[]);
    for [cpu, disk, network] in [[2, 1, 1], [1, 2, 1], [1, 1, 2]].map(|speeds| speeds.map(Milli::whole)) {
        d.node_with("cpu=8", |spec| spec.speeds = Speeds { cpu, disk, network });
    }
    let node_of = |d: &mut Driver, keys| {
        let job = d.run(keys);
        d.nodes_of(job)[0]
    };
    assert_eq!(["", "profile = 'disk'", "profile = 'network'"].map(|keys| node_of(&mut d, keys)), [0, 1, 2]);
    (0..9).for_each(|_| d.step(|cell| cell.report_load(NodeId(0), Load([0.9, 0.8, 0.5, 0.5]))));
    assert_eq!(node_of(&mut d, "profile = 'cpu'"), 1);
}

#[test]
fn an_overloaded_node_offers_less_until_it_has_recovered() {
    let mut d = weighted(&["cpu=16"]);
    let job = d.run("count = 999, estimate = 1");
    let slots = [0.95, 0.95, 0.7, 0.5, 0.5].map(|load| {
        d.step(|cell| cell.report_load(NodeId(0), Load([load; 4])));
        d.tick();
        d.running([job])[0]
    });
    assert_eq!(slots, [12, 9, 9, 9, 10]);
    assert!(d.why(job).1.ends_with("too high a load on n0"), "{:?}", d.why(job));
}

#[test]
fn durations_are_learnt_by_user_and_name_on_a_standard_node_and_outlast_a_restart() {
    let mut f = Fixture::new(&[]);
    f.node_with("cpu=1", |spec| spec.speeds.cpu = Milli::whole(2));
    let expected = |f: &mut Fixture, user, keys| {
        let job = f.submit_as(user, keys);
        let timing = f.state().timing(f.job(job), StageIndex(0));
        [timing.mean, timing.longest()].map(Span::as_secs_f64)
    };
    for (run, took) in [(0, 50), (1, 60), (2, 1), (2, 40), (3, 100)] {
        assert_eq!(expected(&mut f, "ann", "name = 'x'")[0] == 60.0, run < 3, "it takes three samples");
        let job = f.start("name = 'x'", &[0]);
        f.pass(seconds(took));
        f.end_all(job, if took == 1 { Exit::Code(1) } else { Exit::SUCCESS });
    }
    f.restart();
    assert_eq!(expected(&mut f, "ann", "name = 'x', time_limit = 999"), [124.0625, 231.875]);
    assert_eq!(expected(&mut f, "ann", "name = 'x', estimate = 10"), [10.0, 20.0]);
    assert_eq!(expected(&mut f, "bob", "name = 'x', time_limit = 999"), [999.0, 999.0]);
}
