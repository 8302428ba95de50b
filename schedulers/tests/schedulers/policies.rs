//! What `fifo` and `fair` decide, and what every policy must do.

use ohm_cellstate::*;
use ohm_schedulers::*;

use crate::driver::*;

const FAIR: &str = "policy = 'fair'";
const FIFO: &str = "policy = 'fifo'";

fn each_policy(nodes: &[&str], test: impl Fn(Driver)) {
    PolicyName::all().for_each(|policy| test(Driver::single(&format!("policy = '{policy}'"), &[], nodes)));
}

/// The example of the DRF paper, and the same with weights of 3 to 1.
#[test]
fn fair_equalises_dominant_shares() {
    for (weight, expected) in [(1, [3, 2]), (3, [4, 1])] {
        let mut d = Driver::single(
            FAIR,
            &[&format!("name = 'q.a', weight = {weight}"), "name = 'q.b'"],
            &["cpu=9 memory=18Gi"],
        );
        let jobs = ["queue = 'q.a', cpu = 1, memory = '4Gi'", "queue = 'q.b', cpu = 3, memory = '1Gi'"];
        let jobs = jobs.map(|keys| d.submit(&format!("count = 99, {keys}")));
        d.settle();
        assert_eq!(d.running(jobs), expected);
    }
}

#[test]
fn fair_divides_among_queues_then_users_then_jobs() {
    let mut d = Driver::single(FAIR, &["name = 'q.a'", "name = 'q.b'"], &["cpu=32"]);
    let jobs = [("ann", "default"), ("ann", "q.a"), ("ann", "q.b"), ("bob", "q.b"), ("bob", "q.b")];
    let jobs =
        jobs.map(|(user, queue)| d.submit_as(user, &format!("count = 999, estimate = 3, queue = '{queue}'")));
    for _ in 0..10 {
        d.tick();
        assert_eq!(d.running(jobs), [16, 8, 4, 2, 2]);
    }
}

#[test]
fn fair_counts_all_stages_of_a_job_together() {
    let mut d = Driver::single(FAIR, &[], &["cpu=12"]);
    let jobs =
        ["count = 99, stage = [{ name = 'a' }, { name = 'b', memory = 0, cpu = '1000m' }]", "count = 99"]
            .map(|keys| d.submit(keys));
    d.settle();
    assert!(d.running(jobs)[0].abs_diff(6) <= 1, "{:?}", d.running(jobs));
}

#[test]
fn fair_serves_a_guarantee_first_and_lends_it_when_idle() {
    let mut d = Driver::single(FAIR, &["name = 'q', guarantee = '80%'"], &["cpu=10"]);
    let borrower = d.run("count = 999, estimate = 1");
    assert_eq!(d.running([borrower]), [10]);
    let owner = d.run("count = 999, estimate = 1, queue = 'q'");
    d.tick();
    assert_eq!(d.running([borrower, owner]), [2, 8]);
}

#[test]
fn priority_goes_before_age() {
    each_policy(&["cpu=1"], |mut d| {
        let jobs = [0, 5, 0, -1, 5].map(|priority| d.submit(&format!("priority = {priority}, estimate = 1")));
        for next in [1, 4, 0, 2, 3] {
            d.tick();
            assert_eq!(d.running(jobs), std::array::from_fn(|job| u64::from(job == next)));
        }
    });
}

#[test]
fn what_passes_a_blocked_head_is_the_backfill_setting() {
    for (backfill, expected) in [("none", [0, 0, 0]), ("easy", [0, 1, 0]), ("shortest-first", [0, 0, 1])] {
        let mut d = Driver::single(&format!("{FIFO}, backfill = '{backfill}'"), &[], &["cpu=4"]);
        d.run("cpu = 3, estimate = 50, time_limit = 50");
        let head = d.submit("cpu = 4");
        let followers =
            [51, 40, 10].map(|limit| d.submit(&format!("estimate = {limit}, time_limit = {limit}")));
        d.settle();
        assert_eq!(d.running(followers), expected, "{backfill}");
        let reason = if backfill == "none" { "job 2 is ahead of it" } else { "too little free cpu" };
        assert!(d.why(followers[0]).1.contains(reason), "{:?}", d.why(followers[0]));
        assert_eq!(d.wait_of(head, |_| ()), 50, "{backfill}: nothing may delay the head");
    }
}

#[test]
fn fifo_does_not_backfill_on_a_hold_that_it_has_just_used() {
    let mut d = Driver::single(FIFO, &[], &["cpu=8"]);
    d.run("cpu = 7, estimate = 5");
    d.run("cpu = 1, estimate = 9");
    let (array, follower) = (d.submit("cpu = 4, count = 2"), d.run("count = 3"));
    (0..9).for_each(|_| d.tick());
    assert_eq!(d.running([array, follower]), [2, 0]);
}

#[test]
fn pitfall_blocked_head() {
    each_policy(&["cpu=16"], |mut d| {
        let (huge, small) = (d.submit("cpu = 64"), d.run("count = 16"));
        (0..40).for_each(|_| d.tick());
        assert_eq!((d.running([small]), d.state().room().holds().len()), ([16], 0));
        assert_eq!(
            d.why(huge),
            (Reason::Unplaceable, "no node could hold a task of 64 cpu: too little cpu (n0 lacks 48)".into())
        );
        d.node("cpu=64");
        assert_eq!(d.wait_of(huge, |_| ()), 1);
    });
    let mut strict = Driver::single(&format!("{FIFO}, backfill = 'none'"), &[], &["cpu=16"]);
    let jobs = [strict.submit("cpu = 64"), strict.run("")];
    assert_eq!(strict.running(jobs), [0, 1]);
}

/// Keeps the node full of short tasks whose ends never coincide.
fn stream(queue: &'static str) -> impl FnMut(&mut Driver) {
    move |d| _ = d.submit(&format!("queue = '{queue}', count = 2, estimate = 7, priority = -1"))
}

#[test]
fn pitfall_big_job_starves() {
    each_policy(&["cpu=8"], |mut d| {
        (0..10).for_each(|_| (stream("default")(&mut d), d.tick()).0);
        let big = d.run("cpu = 8");
        // Under `weighted` its wait must first outweigh its size.
        let patience = if d.schedulers[0].seating().spec.policy.as_str() == "weighted" { 75 } else { 30 };
        let wait = d.wait_of(big, stream("default"));
        assert!(wait <= patience + 7, "{wait}");
    });
}

#[test]
fn a_big_job_is_not_starved_by_another_scheduler_nor_hidden_by_a_limited_queue() {
    let schedulers = [
        "name = 'x', policy = 'fair', queues = ['default', 'tiny']",
        "name = 'y', policy = 'fifo', queues = ['y']",
    ];
    let mut d = Driver::new(
        &schedulers,
        &["name = 'tiny', limit = { cpu = 1 }, guarantee = { cpu = 1 }"],
        &["cpu=8"],
    );
    d.run("queue = 'tiny', count = 9, cpu = 0.6");
    (0..10).for_each(|_| (stream("y")(&mut d), d.tick()).0);
    let big = d.run("cpu = 7");
    assert!(d.wait_of(big, stream("y")) <= 30 + 7);
}

#[test]
fn a_big_job_is_not_starved_under_a_limit() {
    for limit in ["limit", "user_limit"] {
        for policy in [FAIR, FIFO] {
            let mut d =
                Driver::single(policy, &[&format!("name = 'q', {limit} = {{ cpu = 8 }}")], &["cpu=64"]);
            (0..10).for_each(|_| (stream("q")(&mut d), d.tick()).0);
            let big = d.run("queue = 'q', cpu = 8");
            assert_eq!(d.why(big).0, Reason::Limit);
            assert!(d.wait_of(big, stream("q")) <= 30 + 7, "{limit} {policy}");
        }
    }
}

#[test]
fn a_user_at_their_limit_blocks_no_other_user() {
    let mut d = Driver::single(
        &format!("{FIFO}, backfill = 'none'"),
        &["name = 'q', user_limit = { cpu = 2 }"],
        &["cpu=8"],
    );
    let jobs = ["ann", "bob"].map(|user| d.submit_as(user, "queue = 'q', count = 5"));
    d.settle();
    assert_eq!(d.running(jobs), [2, 2]);
    assert!(d.why(jobs[0]).1.starts_with("in queue \"q\", user \"ann\" is limited to 2 cpu and uses 2"));
}

#[test]
fn of_two_held_gangs_the_older_starts_first() {
    let mut d = Driver::new(&[], &[], &["cpu=4"]);
    d.run("cpu = 1, estimate = 40");
    let older = d.run("queue = 'fair', gang = true, count = 4, estimate = 5");
    let newer = d.run("queue = 'fifo', gang = true, count = 4, estimate = 5");
    assert_eq!([d.wait_of(older, |_| ()), d.wait_of(newer, |_| ())], [40, 5]);
}

#[test]
fn the_stages_of_a_gang_are_judged_together() {
    each_policy(&["cpu=8 gpu=1", "cpu=6"], |mut d| {
        let too_large = d.run("gang = true, cpu = 6, stage = [{ name = 'a', count = 2 }, { name = 'b' }]");
        assert_eq!(d.why(too_large).0, Reason::Unplaceable);
        let tight = d.run("gang = true, stage = [{ name = 'easy', cpu = 3, count = 2 }, { name = 'hard', cpu = 8, gpu = 1 }]");
        assert_eq!(d.nodes_of(tight), [0, 1, 1]);
    });
}

/// One scheduler decides every second, the other every fifty.
#[test]
fn shares_hold_between_a_fast_and_a_slow_scheduler() {
    for (slow_job, shares) in [("cpu = 1", [20, 20]), ("cpu = 1, selector = { zone = 'none' }", [40, 0])] {
        let mut d = Driver::new(&[], &[], &["cpu=4"; 10]);
        let fast = d.run("queue = 'fifo', count = 9999, estimate = 10");
        let slow = d.run(&format!("queue = 'fair', count = 9999, estimate = 10, {slow_job}"));
        for second in 1..=200 {
            d.end_due_tasks();
            for scheduler in 0..if second % 50 == 0 { 2 } else { 1 } {
                let proposal = d.decide(scheduler);
                d.finish_round(scheduler, &proposal);
            }
            assert!(
                second < 10 || d.running([fast, slow]) == shares,
                "{second}: {:?}",
                d.running([fast, slow])
            );
        }
    }
}

#[test]
fn a_second_round_changes_nothing() {
    each_policy(&["cpu=4", "cpu=2"], |mut d| {
        ["cpu = 3, count = 3", "cpu = 64", "gang = true, count = 5", "count = 9"]
            .into_iter()
            .for_each(|keys| _ = d.run(keys));
        assert_eq!(d.decide(0).transactions, []);
    });
}

#[test]
fn a_proposal_that_is_never_committed_loses_nothing() {
    each_policy(&["cpu=4", "cpu=2"], |mut d| {
        ["cpu = 2, count = 2", "count = 9"].into_iter().for_each(|keys| _ = d.submit(keys));
        let first = d.decide(0);
        assert!(!first.transactions.is_empty());
        let refused = |made: &Transaction| Verdict {
            result: TransactionResult::Conflict,
            placed: 0,
            losses: made
                .claims
                .iter()
                .map(|claim| Loss {
                    claim: *claim,
                    refusal: Refusal::Stale,
                    rival: None,
                    used_fallback: false,
                })
                .collect(),
            hold_refusal: None,
        };
        let receipt =
            Receipt { verdicts: first.transactions.iter().map(refused).collect(), is_contended: false };
        d.schedulers[0].hear(&first, &receipt, Time::default());
        assert_eq!(d.decide(0).transactions, first.transactions);
    });
}

#[test]
fn why_tells_each_node_s_own_reason() {
    let mut d = Driver::single(
        FAIR,
        &[],
        &["cpu=2 memory=8Gi", "cpu=1 memory=8Gi", "cpu=8 memory=1Gi", "cpu=8 memory=8Gi"],
    );
    d.step(|cell| cell.cordon(NodeId(3)));
    d.run("cpu = 1.5, memory = '2Gi'");
    let job = d.run("cpu = 2, memory = '2Gi'");
    let expected = "no node has room for 2 cpu, 2Gi memory: state cordoned on n3; \
        too little free cpu on 2 nodes (the closest, n1, lacks 1); too little free memory (n2 lacks 1Gi)";
    assert_eq!(d.why(job), (Reason::NoRoom, expected.into()));
}

#[test]
fn jobs_of_many_shapes_start_in_order_and_each_knows_why_it_waits() {
    for policy in [FAIR, FIFO] {
        for (limit, reason) in [("100%", Reason::NoRoom), ("25%", Reason::Limit)] {
            let capacity = if reason == Reason::Limit { "cpu=8 memory=99Gi" } else { "cpu=2 memory=99Gi" };
            let mut d = Driver::single(policy, &[&format!("name = 'q', limit = '{limit}'")], &[capacity]);
            let huge = d.submit("queue = 'q', cpu = 64");
            let jobs: [_; 60] = std::array::from_fn(|job| {
                d.submit(&format!("queue = 'q', estimate = 1, memory = '{}Mi'", job + 1))
            });
            for pair in 0..29 {
                d.tick();
                assert_eq!(
                    d.running(jobs),
                    std::array::from_fn(|job| u64::from(job / 2 == pair)),
                    "{policy} {limit}"
                );
                assert_eq!(
                    [d.why(huge).0, d.why(jobs[59]).0],
                    [Reason::Unplaceable, reason],
                    "{policy} {limit}"
                );
            }
        }
    }
}

#[test]
fn a_standing_claim_does_not_let_a_job_pass_a_head_that_blocks_it() {
    let schedulers = [
        "name = 'x', policy = 'fifo', queues = ['default'], backfill = 'none'",
        "name = 'y', policy = 'fair', queues = ['y']",
    ];
    let mut d = Driver::new(&schedulers, &[], &["cpu=4"]);
    d.run("queue = 'y', cpu = 3");
    d.run("queue = 'y', estimate = 1");
    let jobs = [d.submit("cpu = 2"), d.submit("cpu = 1"), d.run("queue = 'y', cpu = 4")];
    d.tick();
    assert_eq!(d.running(jobs), [0, 0, 0]);
}

#[test]
fn a_line_that_comes_to_its_user_s_limit_stops_blocking_other_users() {
    let mut d = Driver::single(
        &format!("{FIFO}, backfill = 'none'"),
        &["name = 'q', user_limit = { cpu = 8 }"],
        &["cpu=8"],
    );
    d.run("cpu = 8, estimate = 1");
    let first = d.submit("queue = 'q', cpu = 4");
    (1..12).for_each(|limit| _ = d.submit(&format!("queue = 'q', cpu = 8, time_limit = {limit}")));
    let other = d.submit_as("bob", "queue = 'q'");
    d.settle();
    d.tick();
    assert_eq!(d.running([first, other]), [1, 1]);
}
