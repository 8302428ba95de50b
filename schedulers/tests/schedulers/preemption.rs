//! Evictions, from a scheduler's asking to the cell's choice of victims.

use ohm_cellstate::*;
use ohm_schedulers::*;

use crate::driver::*;
use crate::fixture::*;

const OWNER: &str = "name = 'q', guarantee = '80%', preempt = true, min_run_time = 0";
const BORROWER: &str = "name = 'default', min_run_time = 0";

fn stopping(d: &Driver) -> Vec<Attempt> {
    let mut victims = Vec::from_iter(d.state().attempts().filter(|attempt| attempt.stop.is_some()).cloned());
    victims.sort_by_key(|victim| victim.id);
    victims
}

/// Lets the victims exit until there are no more, and returns their jobs.
fn evict(d: &mut Driver) -> Vec<JobId> {
    let mut jobs = Vec::new();
    while let Some(victim) = stopping(d).first() {
        jobs.push(victim.task.job);
        assert!(jobs.len() < 100, "evictions do not stop");
        d.end(victim.id, Exit::Stopped);
        d.settle();
    }
    jobs
}

#[test]
fn every_policy_reclaims_a_guarantee_from_another_scheduler_and_no_retry_is_spent() {
    for policy in PolicyName::all() {
        let own = format!("name = 'a', policy = '{policy}', queues = ['q']");
        let mut d = Driver::new(
            &[&own, "name = 'b', policy = 'fifo', queues = ['default']"],
            &[OWNER, BORROWER],
            &["cpu=5"; 2],
        );
        let (borrower, owner) = (d.run("count = 99"), d.run("queue = 'q', count = 99"));
        assert_eq!(stopping(&d).len(), 8, "{policy}: all at once");
        assert!(d.why(owner).1.ends_with("other tasks are being evicted for it"));
        assert_eq!((evict(&mut d).len(), d.counts(borrower), d.running([owner])), (8, [97, 2, 0, 0, 0], [8]));
        (0..70).for_each(|_| d.tick());
        assert_eq!((stopping(&d), d.state().room().holds()), (vec![], &[][..]));
    }
}

#[test]
fn nothing_is_evicted_unless_the_queue_asks_or_before_the_minimum_run_time() {
    let mut d = Driver::single("policy = 'fair'", &["name = 'q', guarantee = '80%'", BORROWER], &["cpu=4"]);
    _ = (d.run("count = 4"), d.run("queue = 'q'"));
    (0..70).for_each(|_| d.tick());
    assert_eq!(stopping(&d), []);

    let mut d =
        Driver::single("policy = 'fair'", &[OWNER, "name = 'default', min_run_time = 25"], &["cpu=4"]);
    _ = (d.run("count = 4"), d.run("queue = 'q'"));
    assert_eq!(d.schedulers[0].next_turning_point(), Some(Time::default() + seconds(25)));
    assert_eq!((1..).find(|_| (d.tick(), !stopping(&d).is_empty()).1), Some(25));
}

#[test]
fn victims_are_of_the_lowest_priority_and_then_the_fewest_and_the_youngest() {
    let cases: [(&[&str], u32, &[u64]); 6] = [
        (&["count = 4", "cpu = 4"], 4, &[2]),
        (&["count = 4", "cpu = 4"], 1, &[1]),
        (&["cpu = 4", "cpu = 4"], 4, &[2]),
        (&["count = 4, priority = -1", "cpu = 4"], 4, &[1; 4]),
        (&["cpu = 1, priority = -1", "cpu = 3", "cpu = 4, preemptible = false"], 3, &[2]),
        (&["gang = true, count = 4", "cpu = 2, count = 2"], 2, &[2]),
    ];
    for ((running, cpu, victims), nodes) in
        cases.into_iter().flat_map(|case| [(case, &["cpu=8"][..]), (case, &["cpu=4"; 2])])
    {
        let mut d = Driver::single("policy = 'fifo'", &[OWNER, BORROWER], nodes);
        running.iter().for_each(|keys| (d.run(keys), d.tick()).1);
        let urgent = d.run(&format!("queue = 'q', cpu = {cpu}"));
        assert_eq!(
            Vec::from_iter(evict(&mut d).iter().map(|job| job.0)),
            victims,
            "{running:?} on {nodes:?}"
        );
        assert_eq!(d.running([urgent]), [1]);
    }
}

#[test]
fn victims_that_are_slow_to_exit_count_for_every_job_that_waits_and_keep_their_room_for_it() {
    let mut d = Driver::single("policy = 'fair'", &[OWNER, BORROWER], &["cpu=10"]);
    let borrower = d.run("count = 99");
    let urgent = [(); 5].map(|()| d.run("queue = 'q'"));
    (0..90).for_each(|_| d.tick());
    assert_eq!(stopping(&d).len(), 5);
    d.cancel(urgent[0]);
    assert_eq!(evict(&mut d).len(), 5);
    assert_eq!((d.running(urgent), d.running([borrower])), ([0, 1, 1, 1, 1], [6]));
}

#[test]
fn a_gang_evicts_for_all_of_itself_or_not_at_all() {
    for (size, victims) in [(8, 6), (9, 0)] {
        let mut d = Driver::single("policy = 'fifo'", &[OWNER, BORROWER], &["cpu=2"; 5]);
        d.run("count = 8");
        let gang = d.run(&format!("queue = 'q', gang = true, count = {size}"));
        assert_eq!((evict(&mut d).len(), d.running([gang])), (victims, [if victims > 0 { 8 } else { 0 }]));
    }
}

#[test]
fn a_higher_priority_evicts_in_its_own_queue_for_room_or_under_a_limit() {
    for (limit, capacity) in [("100%", "cpu=4"), ("25%", "cpu=16")] {
        let queue = format!("name = 'q', preempt = true, min_run_time = 0, limit = '{limit}'");
        let mut d = Driver::single("policy = 'fair'", &[&queue], &[capacity]);
        let (low, equal) = (d.run("queue = 'q', count = 4"), d.run("queue = 'q'"));
        assert_eq!(stopping(&d), []);
        let high = d.run("queue = 'q', priority = 1, cpu = 2");
        assert_eq!((evict(&mut d), d.running([low, equal, high])), (vec![low; 2], [2, 0, 1]), "{limit}");
    }
}

#[test]
fn a_queue_within_its_share_loses_nothing_though_the_one_over_it_cannot_be_evicted() {
    let queues = ["a", "b", "c"].map(|name| format!("name = 'q.{name}', preempt = true, min_run_time = 0"));
    let mut d = Driver::single("policy = 'fair'", &queues.each_ref().map(|own| &**own), &["cpu=12"]);
    _ = (d.run("queue = 'q.a', count = 8, preemptible = false"), d.run("queue = 'q.b', count = 4"));
    d.run("queue = 'q.c', count = 4");
    assert_eq!(stopping(&d), []);
}

#[test]
fn with_constant_demand_evictions_stop() {
    for policy in PolicyName::all() {
        let queues = [1, 2, 3].map(|at| {
            format!(
                "name = 'q.{}', weight = {at}, preempt = true, min_run_time = 0",
                ["a", "b.x", "b.y"][at - 1]
            )
        });
        let queues = queues.each_ref().map(|own| &**own);
        let mut d = Driver::single(
            &format!("policy = '{policy}'"),
            &queues,
            &["cpu=7 memory=20Gi", "cpu=9 memory=11Gi"],
        );
        for (queue, cpu, gib) in [("a", 1, 1), ("b.x", 2, 1), ("b.y", 1, 3)] {
            d.run(&format!("queue = 'q.{queue}', count = 99, cpu = {cpu}, memory = '{gib}Gi'"));
        }
        let evicted = Vec::from_iter((0..80).map(|_| (evict(&mut d).len(), d.tick()).0));
        assert!(evicted[0] >= 6 && evicted[25..].iter().all(|count| *count == 0), "{policy}: {evicted:?}");
    }
}

#[test]
fn a_guarantee_is_reclaimed_from_a_gang_that_has_borrowed_the_whole_cell() {
    let borrower = "name = 'default', guarantee = '20%', preempt = true, min_run_time = 0";
    let mut d = Driver::single("policy = 'capacity'", &[OWNER, borrower], &["cpu=10"]);
    let (gang, owner) = (d.run("gang = true, count = 10"), d.run("queue = 'q', count = 2"));
    assert_eq!((evict(&mut d).len(), d.running([gang, owner])), (10, [0, 2]));
}

#[test]
fn a_task_is_not_started_only_to_be_evicted_by_its_own_queue() {
    for policy in PolicyName::all() {
        let queue = "name = 'default', preempt = true, min_run_time = 2, min_user_share = '50%'";
        let mut d = Driver::single(&format!("policy = '{policy}'"), &[queue], &["cpu=4"]);
        d.run("count = 40, estimate = 5, priority = 1");
        let low = d.submit_as("bob", "estimate = 4, deadline = 20");
        (0..49).for_each(|_| (d.tick(), assert_eq!(d.running([low]), [0], "{policy}")).0);
    }
}

#[test]
fn a_gang_gets_no_hold_on_room_from_which_it_would_be_evicted() {
    let mut d = Driver::single("policy = 'fair'", &[OWNER, BORROWER], &["cpu=4"]);
    _ = (d.run("queue = 'q', count = 99, estimate = 7"), d.run("gang = true, count = 4"));
    (0..100).for_each(|_| (d.tick(), assert_eq!(stopping(&d), [])).0);
}

#[test]
fn a_victim_does_not_get_its_room_back_because_another_task_should_have_ended() {
    let mut d = Driver::single("policy = 'fair'", &[OWNER, BORROWER], &["cpu=4"]);
    let (_, victim) = (d.run("cpu = 3, preemptible = false"), d.run(""));
    d.pass(seconds(60));
    let urgent = d.run("queue = 'q'");
    let attempt = stopping(&d)[0].id;
    d.end(attempt, Exit::Stopped);
    assert_eq!(d.refusal(victim, 0), Some(Refusal::Held { job: urgent }));
}
