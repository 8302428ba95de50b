//! Holds, evictions and standing claims.

use ohm_cellstate::*;

use crate::fixture::*;

fn ask_for_hold(f: &mut Fixture, job: JobId, evictions: &[AttemptId]) -> Option<Refusal> {
    let nodes = f.state().room().nodes().map(|(id, _)| id).collect();
    let mut proposal = f.proposal(job);
    proposal.transactions[0].hold = Some(Box::new(HoldRequest {
        stage: StageIndex(0),
        nodes,
        extra: 0,
        evictions: if evictions.is_empty() { Evictions::None } else { Evictions::Named(evictions.into()) },
    }));
    f.commit(&proposal).hold_refusal
}

fn held(f: &mut Fixture, keys: &str) -> JobId {
    let job = f.submit(keys);
    assert_eq!(ask_for_hold(f, job, &[]), None);
    job
}

fn start_of(f: &Fixture, job: JobId) -> Option<Span> {
    f.state().room().hold(stage(job)).map(|hold| hold.start - Time::default())
}

fn ids(f: &Fixture, job: JobId) -> Vec<AttemptId> {
    f.attempts(job).iter().map(|attempt| attempt.id).collect()
}

#[test]
fn a_claim_passes_a_hold_only_if_it_ends_in_time_or_leaves_enough() {
    let mut f = Fixture::with_nodes(&["cpu=10"]);
    f.start("cpu = 5, time_limit = 50", &[0]);
    let big = held(&mut f, "cpu = 8");
    assert_eq!(start_of(&f, big), Some(seconds(50)));
    for (keys, passes) in [
        ("cpu = 3, time_limit = 51", false),
        ("cpu = 3, estimate = 1", false),
        ("cpu = 1, time_limit = 50", true),
        ("cpu = 2", true),
        ("cpu = 1", false),
    ] {
        let job = f.submit(keys);
        assert_eq!(f.refusal(job, 0), (!passes).then_some(Refusal::Held { job: big }), "{keys}");
    }
}

#[test]
fn a_hold_is_not_pinned_to_nodes() {
    let mut f = Fixture::with_nodes(&["cpu=4"; 3]);
    f.start("count = 3, cpu = 3, time_limit = 50", &[0, 1, 2]);
    let gang = held(&mut f, "gang = true, count = 2, cpu = 4");
    let small = f.submit("count = 2");
    assert_eq!([f.refusal(small, 1), f.refusal(small, 0)], [None, Some(Refusal::Held { job: gang })]);
}

#[test]
fn a_hold_is_planned_again_as_tasks_end_and_ends_when_it_is_used() {
    let mut f = Fixture::with_nodes(&["cpu=4"]);
    let (long, short) = (f.start("time_limit = 50", &[0]), f.start("time_limit = 20", &[0]));
    let big = held(&mut f, "cpu = 4");
    f.end_all(long, Exit::SUCCESS);
    assert_eq!(start_of(&f, big), Some(seconds(20)));

    f.pass(seconds(21));
    let brief = f.submit("time_limit = '1ms'");
    assert_eq!(f.refusal(brief, 0), Some(Refusal::Held { job: big }), "an overdue hold admits no backfill");
    f.end_all(short, Exit::TimedOut);
    f.place(big, &[0]);
    assert_eq!(start_of(&f, big), None);
}

#[test]
fn a_hold_lapses_unless_it_is_renewed_and_ends_with_its_job() {
    let mut f = Fixture::with_nodes(&["cpu=4"]);
    f.start("time_limit = '1h'", &[0]);
    let [renewed, forgotten, cancelled] = [(); 3].map(|()| held(&mut f, "cpu = 4"));
    f.cancel(cancelled);
    f.pass(seconds(40));
    ask_for_hold(&mut f, renewed, &[]);
    f.pass(seconds(40));
    assert_eq!([renewed, forgotten, cancelled].map(|job| start_of(&f, job).is_some()), [true, false, false]);
}

#[test]
fn no_hold_counts_on_a_service_or_on_room_that_does_not_exist() {
    let mut f = Fixture::with_nodes(&["cpu=4"]);
    f.start("restart = 'always'", &[0]);
    for keys in ["cpu = 4", "cpu = 64"] {
        let job = f.submit(keys);
        assert_eq!(ask_for_hold(&mut f, job, &[]), Some(Refusal::Unholdable));
    }
}

#[test]
fn holds_have_one_order_so_they_cannot_deadlock() {
    let mut f = Fixture::with_nodes(&["cpu=4"]);
    let (older, newer) = (f.submit("cpu = 4"), held(&mut f, "cpu = 4, queue = 'b'"));
    assert_eq!(f.refusal(older, 0), Some(Refusal::Held { job: newer }), "a hold binds other schedulers");
    ask_for_hold(&mut f, older, &[]);
    assert_eq!([f.refusal(newer, 0), f.refusal(older, 0)], [Some(Refusal::Held { job: older }), None]);
}

#[test]
fn a_hold_does_not_bind_a_queue_that_is_further_under_its_share() {
    let mut f = Fixture::with_nodes(&["cpu=4"]);
    f.start("cpu = 2", &[0]);
    let big = held(&mut f, "cpu = 4");
    let other = f.submit("queue = 'b', count = 9, cpu = 1");
    assert_eq!([(); 2].map(|()| f.refusal(other, 0)), [None, None]);
    assert!(start_of(&f, big).is_some());
}

#[test]
fn a_holder_at_its_limit_keeps_its_headroom_and_lends_the_nodes() {
    for limit in ["limit", "user_limit"] {
        let mut f = Fixture::new(&[&format!("name = 'a', {limit} = {{ cpu = 4 }}")]);
        f.node("cpu=8");
        f.start("queue = 'a', cpu = 1", &[0]);
        let big = held(&mut f, "queue = 'a', cpu = 4");
        let (own, other) = (f.submit("queue = 'a'"), f.submit("queue = 'b', count = 7"));
        assert!(matches!(f.refusal(own, 0), Some(Refusal::HeadroomHeld { job, .. }) if job == big));
        f.place(other, &[0; 7]);
    }
}

fn preempting() -> Fixture {
    let mut f = Fixture::new(&[
        "name = 'a', preempt = true, min_run_time = 0",
        "name = 'b', preempt = true, min_run_time = 0",
    ]);
    f.node("cpu=8");
    f
}

#[test]
fn pitfall_freed_space_stolen() {
    let mut f = preempting();
    let low = f.start("queue = 'a', count = 8, retries = 0", &[0; 8]);
    let (urgent, victims) = (f.submit("queue = 'a', cpu = 2, priority = 1"), ids(&f, low));
    assert_eq!(ask_for_hold(&mut f, urgent, &victims[..2]), None);
    assert_eq!(
        ask_for_hold(&mut f, urgent, &victims[2..4]),
        Some(Refusal::PointlessEviction),
        "those in flight count"
    );
    f.end(victims[0], Exit::Stopped);
    let other = f.submit("queue = 'b'");
    assert_eq!([f.refusal(other, 0), f.refusal(low, 0)], [0; 2].map(|_| Some(Refusal::Held { job: urgent })));
    f.end(victims[1], Exit::Signal(9));
    f.place(urgent, &[0]);
    assert_eq!(f.counts(low), [2, 6, 0, 0, 0], "an eviction spends no retry");
}

#[test]
fn pitfall_eviction_for_nothing() {
    let mut f = Fixture::new(&[
        "name = 'a', preempt = true, min_run_time = 0, guarantee = '50%', limit = '50%'",
        "name = 'b', min_run_time = 0",
    ]);
    f.node("cpu=8");
    let (_own, other) = (f.start("queue = 'a', cpu = 2", &[0]), f.start("queue = 'b', count = 6", &[0; 6]));
    let victims = ids(&f, other);
    for (keys, evictions) in [("cpu = 3", 3), ("cpu = 2", 1), ("cpu = 1, selector = { zone = 'x' }", 1)] {
        let urgent = f.submit(&format!("queue = 'a', {keys}"));
        assert!(ask_for_hold(&mut f, urgent, &victims[..evictions]).is_some(), "{keys}");
        assert!(f.attempts(other).iter().all(|attempt| attempt.stop.is_none()));
    }
    let fitting = f.submit("queue = 'a', cpu = 2");
    assert_eq!(ask_for_hold(&mut f, fitting, &victims[..2]), None);
}

#[test]
fn pitfall_preemption_ping_pong() {
    let mut f = preempting();
    let jobs = [f.start("queue = 'a', count = 99", &[0; 8]), f.submit("queue = 'b', count = 99")];
    let mut evictions = 0;
    for (claimant, victim) in [(jobs[1], jobs[0]), (jobs[0], jobs[1])].repeat(20) {
        let victim = ids(&f, victim)[0];
        if ask_for_hold(&mut f, claimant, &[victim]).is_none() {
            f.end(victim, Exit::Stopped);
            f.place(claimant, &[0]);
            evictions += 1;
        }
    }
    assert_eq!((evictions, jobs.map(|job| f.counts(job)[1])), (4, [4, 4]));
}

#[test]
fn only_what_may_be_evicted_is() {
    let mut f = preempting();
    let (protected, equal) =
        (f.start("queue = 'a', cpu = 4, preemptible = false", &[0]), f.start("queue = 'a', cpu = 4", &[0]));
    for (keys, victim) in
        [("queue = 'a', priority = 9", protected), ("queue = 'a'", equal), ("queue = 'default'", equal)]
    {
        let (job, victims) = (f.submit(keys), ids(&f, victim));
        assert_eq!(ask_for_hold(&mut f, job, &victims), Some(Refusal::NotEvictable), "{keys}");
    }
}

#[test]
fn pitfall_half_a_gang_evicted() {
    let mut f = preempting();
    let gang = f.start("queue = 'a', gang = true, count = 4, cpu = 2", &[0; 4]);
    let (urgent, members) = (f.submit("queue = 'a', cpu = 4, priority = 1"), ids(&f, gang));
    assert_eq!(ask_for_hold(&mut f, urgent, &members[..2]), None);
    assert!(f.attempts(gang).iter().all(|member| member.stop.is_some()));
    members[..3].iter().for_each(|member| f.end(*member, Exit::Stopped));
    assert_eq!(f.job(gang).ready_tasks(StageIndex(0)), 0);
    f.end(members[3], Exit::Stopped);
    assert_eq!(f.job(gang).ready_tasks(StageIndex(0)), 4);
}

fn stand(f: &mut Fixture, job: JobId, nodes: Option<&[NodeId]>) -> bool {
    let claim = StandingClaim { nodes: nodes.map(Into::into), ..StandingClaim::anywhere(stage(job), 100) };
    let proposal = Proposal { standing: vec![claim], transactions: Vec::new(), ..f.proposal(job) };
    f.step(|cell| cell.commit(&proposal)).is_contended
}

#[test]
fn freed_room_goes_to_the_queue_furthest_under_its_share() {
    let mut f = Fixture::new(&["name = 'a', weight = 1", "name = 'b', weight = 3"]);
    f.node("cpu=8");
    let (fast, slow) = (f.start("queue = 'a', count = 99", &[0; 8]), f.submit("queue = 'b', count = 99"));
    assert_eq!([stand(&mut f, fast, None), stand(&mut f, slow, None)], [false, true]);
    for _ in 0..3 {
        [fast, slow].into_iter().for_each(|job| f.end_all(job, Exit::SUCCESS));
        assert_eq!([fast, slow].map(|job| f.counts(job)[1]), [2, 6]);
    }
}

#[test]
fn room_that_a_standing_claim_cannot_use_is_lent() {
    let mut f = Fixture::with_nodes(&["cpu=4", "cpu=4"]);
    let (fast, slow) =
        (f.start("queue = 'a', count = 99", &[0, 1].repeat(4)), f.submit("queue = 'b', count = 99"));
    stand(&mut f, fast, None);
    stand(&mut f, slow, Some(&[NodeId(7)]));
    f.end_all(fast, Exit::SUCCESS);
    assert_eq!([fast, slow].map(|job| f.counts(job)[1]), [8, 0]);
}

#[test]
fn a_retry_keeps_its_standing_claim_where_it_has_no_other_node() {
    let mut f = Fixture::with_nodes(&["cpu=2"]);
    let (busy, flaky) =
        (f.start("queue = 'a', count = 99", &[0]), f.start("queue = 'b', count = 2, retries = 1", &[0]));
    [busy, flaky].into_iter().for_each(|job| _ = stand(&mut f, job, None));
    f.end_all(flaky, Exit::Code(1));
    assert_eq!(f.attempts(flaky)[0].number, 2);
}
