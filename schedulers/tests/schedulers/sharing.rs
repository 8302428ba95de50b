//! How queues share a cell: under every policy, under `capacity`, and with a memory of past use.

use ohm_cellstate::*;
use ohm_schedulers::*;

use crate::driver::*;
use crate::fixture::*;

const CAPACITY: &str = "policy = 'capacity'";
const ENDLESS: &str = "count = 9999, estimate = 1";

fn policies() -> impl Iterator<Item = String> {
    PolicyName::all().map(|policy| format!("policy = '{policy}'"))
}

#[test]
fn weights_hold_between_the_queues_of_one_scheduler() {
    for policy in policies() {
        let mut d =
            Driver::single(&policy, &["name = 'default', weight = 1", "name = 'q', weight = 3"], &["cpu=8"]);
        let jobs = [d.run(ENDLESS), d.run(&format!("{ENDLESS}, queue = 'q'"))];
        d.tick();
        assert_eq!(d.running(jobs), [2, 6], "{policy}");
    }
}

#[test]
fn capacity_lends_idle_room_in_proportion_to_guarantees_and_within_limits() {
    let queues = [
        "name = 'q.a', guarantee = '10%'",
        "name = 'q.b', guarantee = '30%', limit = '80%'",
        "name = 'q.idle', guarantee = '60%'",
        "name = 'q.none'",
    ];
    let mut d = Driver::single(CAPACITY, &queues, &["cpu=100"]);
    let [b, none] = ["b", "none"].map(|queue| d.run(&format!("{ENDLESS}, queue = 'q.{queue}'")));
    assert_eq!(d.running([b, none]), [80, 20]);
    let a = d.run(&format!("{ENDLESS}, queue = 'q.a'"));
    d.tick();
    assert_eq!(d.running([a, b, none]), [25, 75, 0]);
}

#[test]
fn capacity_serves_jobs_in_order_but_shares_a_queue_among_so_many_users() {
    let users = ["a", "b", "c", "d", "e"];
    for (settings, expected) in [
        ("", [100, 0, 0, 0, 0]),
        ("min_user_share = '25%'", [25, 25, 25, 25, 0]),
        ("min_user_share = '1%'", [20; 5]),
        ("ordering = 'fair'", [20; 5]),
    ] {
        let mut d =
            Driver::single(CAPACITY, &[&format!("name = 'q', guarantee = '100%', {settings}")], &["cpu=100"]);
        let jobs = users.map(|user| d.submit_as(user, &format!("{ENDLESS}, queue = 'q'")));
        (0..2).for_each(|_| d.tick());
        assert_eq!(d.running(jobs), expected, "{settings}");
    }
}

#[test]
fn a_user_may_pass_a_multiple_of_the_guarantee_by_one_task() {
    for (factor, cpu, tasks) in [(1.0, 1, 10), (2.5, 1, 25), (1.0, 4, 3), (1.0, 50, 1)] {
        let queue = format!("name = 'q', guarantee = '10%', user_limit_factor = {factor}");
        let mut d = Driver::single(CAPACITY, &[&queue], &["cpu=100"]);
        let job = d.run(&format!("queue = 'q', count = 99, cpu = {cpu}"));
        assert_eq!((d.running([job]), d.why(job).0), ([tasks], Reason::Limit));
        let gang = d.run("queue = 'q', gang = true, count = 26");
        assert_eq!(d.why(gang).0, Reason::Unplaceable);
    }
}

/// Under n2, x fills the CPUs and y needs GPUs, as n1 does.
#[test]
fn a_child_that_fills_one_resource_does_not_starve_its_sibling() {
    let queues = ["name = 'q.n1'", "name = 'q.n2.x'", "name = 'q.n2.y'"];
    let mut d = Driver::single("policy = 'fair'", &queues, &["cpu=10.5 gpu=10"]);
    let x = d.run("queue = 'q.n2.x', count = 99");
    let [n1, y] =
        ["n1", "n2.y"].map(|queue| d.submit(&format!("queue = 'q.{queue}', {ENDLESS}, gpu = 1, cpu = 0.01")));
    for _ in 0..5 {
        d.tick();
        assert_eq!(d.running([n1, x, y]), [5, 10, 5]);
    }
}

#[test]
fn past_use_counts_against_a_share_and_fades() {
    let sharing = Sharing { half_life: Some(seconds(16)), ..Sharing::default() };
    let scheduler = table("name = 's', policy = 'fair', queues = ['default']");
    let mut d = Driver::of(&Lineup::new(vec![scheduler], sharing).unwrap(), &["cpu=10"]);
    let early = d.submit_as("ann", ENDLESS);
    (0..100).for_each(|_| d.tick());
    let late = d.submit_as("bob", ENDLESS);
    d.tick();
    assert_eq!(d.running([early, late]), [0, 10]);
    (0..100).for_each(|_| d.tick());
    assert_eq!(d.running([early, late]), [5, 5]);

    let past = |d: &Driver| d.state().room().ledger().accounts()[0].past.cpu.as_f64();
    [early, late].into_iter().for_each(|job| (d.cancel(job), d.end_all(job, Exit::Stopped)).0);
    let before = past(&d);
    d.restart();
    (0..16).for_each(|_| d.pass(seconds(1)));
    assert!((past(&d) / before - 0.5).abs() < 0.01, "{before} became {}", past(&d));
    (0..200).for_each(|_| d.pass(seconds(1)));
    assert_eq!(d.cell.next_deadline(), None, "an idle cell has nothing more to write down");
}

/// Rounds pass over most of what waits. Whatever they skip, nothing that fits may be left, and shares must hold.
#[test]
fn many_queues_of_many_shapes_leave_no_room_unused() {
    for (policy, limit) in policies().flat_map(|policy| [(policy.clone(), 100), (policy, 3)]) {
        let queues =
            Vec::from_iter((0..30).map(|at| format!("name = 'q.t{}.l{at}', limit = '{limit}%'", at % 3)));
        let mut d = Driver::single(
            &policy,
            &Vec::from_iter(queues.iter().map(|own| &**own)),
            &["cpu=7 memory=14Gi"; 30],
        );
        let mut jobs = Vec::new();
        for second in 0..25 {
            for at in (0..30).filter(|at| second == 0 || (at + second) % 5 == 0) {
                let (cpu, gib) = if second % 7 == 6 && at < 5 {
                    (0.5, 1)
                } else {
                    [(2.0, 1), (1.0, 4), (3.0, 3)][(at + second) % 3]
                };
                let keys = format!(
                    "queue = 'q.t{}.l{at}', count = 12, cpu = {cpu}, memory = '{gib}Gi', estimate = {}",
                    at % 3,
                    2 + at % 4
                );
                jobs.push(d.submit_as(["ann", "bob"][second % 2], &keys));
            }
            d.tick();
            let (state, room) = (d.state(), d.state().room());
            for job in state.jobs().filter(|job| job.ready_tasks(StageIndex(0)) > 0) {
                let ask = job.ask(StageIndex(0), d.cell.now());
                let fits = room.within_limits(&ask).is_ok()
                    && room.nodes().any(|(node, _)| room.admits(&ask, node).is_ok());
                let reason = d.why(job.id).0;
                assert!(
                    !fits && reason != Reason::Undecided,
                    "{policy} {limit}, second {second}: job {}, {reason:?}",
                    job.id
                );
            }
        }
        assert!(jobs[..30].iter().all(|job| d.counts(*job)[2] > 0), "{policy} {limit}");
    }
}
