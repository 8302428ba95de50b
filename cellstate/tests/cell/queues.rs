//! The queue tree and its limits.

use ohm_cellstate::*;

use crate::fixture::*;

fn layout(queues: &[&str], seats: &[(&str, &str)]) -> Result<Layout, Invalid> {
    let seats: Vec<_> = seats
        .iter()
        .map(|(name, queue)| Seat {
            name: (*name).into(),
            queues: vec![(*queue).into()],
            lending: Lending::ByWeight,
        })
        .collect();
    Layout::default().reconfigured(&Vec::from_iter(queues.iter().map(|keys| table(keys))).into(), &seats)
}

#[test]
fn percentages_are_of_the_parent() {
    let queues = [
        "name = 'a', guarantee = '30%', limit = '50%'",
        "name = 'a.a1', guarantee = '30%', limit = '80%'",
        "name = 'a.a2', guarantee = '70%'",
        "name = 'prod.etl', guarantee = '12.5%'",
        "name = 'q', limit = { cpu = 10 }",
        "name = 'q.half', limit = '50%'",
    ];
    let layout = layout(&queues, &[("s", "")]).unwrap();
    let percents = |(id, queue): (QueueId, &Queue)| {
        (
            queue.name.to_string(),
            queue.guarantee.as_ref().and_then(Bound::percent),
            layout.limit_of(id).percent(),
        )
    };
    let expected = [
        ("a", Some(30.0), Some(50.0)),
        ("a.a1", Some(9.0), Some(40.0)),
        ("a.a2", Some(21.0), Some(50.0)),
        ("prod", Some(12.5), Some(100.0)),
        ("prod.etl", Some(12.5), Some(100.0)),
        ("q", None, None),
        ("q.half", None, None),
    ];
    assert_eq!(
        Vec::from_iter(layout.queues().map(percents)),
        expected.map(|(name, guarantee, limit)| (name.to_string(), guarantee, limit))
    );
    assert_eq!(layout.limit_of(layout.leaf("q.half").unwrap()).fixed(), [(Resource::Cpu, 5000)]);
}

#[test]
fn the_most_specific_scheduler_serves_a_leaf() {
    let layout = layout(
        &["name = 'prod.web'", "name = 'prod.etl.daily'"],
        &[("wide", "prod"), ("narrow", "prod.etl")],
    )
    .unwrap();
    let server = |leaf| &**layout.scheduler_name(layout.queue(layout.leaf(leaf).unwrap()).scheduler.unwrap());
    assert_eq!(["prod.web", "prod.etl.daily"].map(server), ["wide", "narrow"]);
    assert!(layout.leaf("prod").unwrap_err().cause.contains("has queues below it"));
}

#[test]
fn a_bad_tree_is_refused_with_its_place() {
    for (queues, seats, message) in [
        (&["name = 'x'"][..], &[("s", "y")][..], "queue \"x\": no scheduler lists it in `queues`"),
        (&["name = 'x'", "name = 'x'"], &[("s", "")], "queue \"x\": is listed twice"),
        (&["name = 'x..y'"], &[("s", "")], "queue \"x..y\": has an empty part"),
        (
            &["name = 'x', guarantee = '60%', limit = '50%'"],
            &[("s", "")],
            "queue \"x\", guarantee: is above the limit",
        ),
        (
            &["name = 'x', guarantee = '60%'", "name = 'y.z', guarantee = '60%'"],
            &[("s", "")],
            "guarantee: the queues are guaranteed more than 100% of the cell",
        ),
        (&[], &[("s", "x"), ("t", "x")], "scheduler \"t\": \"x\" is also served by \"s\""),
    ] {
        assert_eq!(layout(queues, seats).unwrap_err().to_string(), message);
    }
}

#[test]
fn two_schedulers_cannot_spend_the_same_headroom() {
    let mut f = Fixture::unconfigured();
    let seats = ["x", "y"].map(|name| Seat {
        name: name.into(),
        queues: vec![format!("team.{name}").into()],
        lending: Lending::ByWeight,
    });
    f.step(|cell| cell.configure(&vec![table("name = 'team', limit = '50%'")].into(), &seats)).unwrap();
    ["cpu=4"; 2].into_iter().for_each(|capacity| _ = f.node(capacity));
    let jobs = ["x", "y"].map(|leaf| f.submit(&format!("queue = 'team.{leaf}', cpu = 3")));
    let proposals = [f.claims(jobs[0], &[0]), f.claims(jobs[1], &[1])];
    let [_, verdict] = proposals.map(|proposal| f.commit(&proposal));
    assert_eq!(
        (verdict.result, RefusalKind::from(&verdict.losses[0].refusal)),
        (TransactionResult::Conflict, RefusalKind::QueueLimit)
    );
    f.node("cpu=4");
    assert_eq!(f.refusal(jobs[1], 1), None, "a percentage follows the cell");
}

#[test]
fn a_user_limit_binds_each_user_apart() {
    let mut f = Fixture::new(&["name = 'default', user_limit = { cpu = 2 }"]);
    f.node("cpu=8");
    let (anns, bobs) = (f.start("count = 3", &[0, 0]), f.submit_as("bob", ""));
    assert_eq!(
        [f.refusal(anns, 0), f.refusal(bobs, 0)],
        [Some(Refusal::UserLimit { resource: Resource::Cpu }), None]
    );
    assert_eq!(&*f.job(bobs).owner, "bob");
}

#[test]
fn pitfall_one_full_resource_blocks_all() {
    let mut f = Fixture::new(&["name = 'default', limit = { cpu = 100, gpu = 1 }"]);
    f.node("cpu=8 gpu=4");
    let (gpus, plain) = (f.start("count = 2, gpu = 1", &[0]), f.submit(""));
    assert!(matches!(f.refusal(gpus, 0), Some(Refusal::QueueLimit { resource: Resource::Gpu, .. })));
    assert_eq!(f.refusal(plain, 0), None);
}

#[test]
fn pitfall_quota_outlives_the_job() {
    let mut f = Fixture::new(&["name = 'default', limit = { gpu = 2 }"]);
    f.node("cpu=8 gpu=4");
    let job = f.start("gpu = 2", &[0]);
    f.step(|cell| cell.drain(NodeId(0), true));
    f.restart();
    let attempt = f.attempts(job)[0].id;
    (0..2).for_each(|_| f.end(attempt, Exit::Stopped));
    assert_eq!(*f.state().room().ledger().used(f.job(job).queue), Amounts::default());
}

#[test]
fn a_queue_checks_and_completes_what_is_submitted() {
    let rules = "max_jobs = 2, max_priority = 5, max_time = '1h', default_memory = '1Gi', allow_unpreemptible = false";
    let mut f =
        Fixture::new(&[&format!("name = 'a', {rules}"), "name = 'a.x'", "name = 'b', stopped = true"]);
    for (keys, cause) in [
        ("queue = 'b'", "is stopped"),
        ("queue = 'a.x', priority = 6", "priority: queue \"a.x\" allows at most 5"),
        ("queue = 'a.x', time_limit = '2h'", "time_limit: queue \"a.x\" allows at most 1h"),
        ("queue = 'a.x', preemptible = false", "forbids false"),
    ] {
        assert!(f.try_submit("ann", &[keys]).unwrap_err().to_string().contains(cause), "{keys}");
    }
    let job = f.submit("queue = 'a.x'");
    let spec = &f.job(job).stages[0].spec;
    assert_eq!((spec.shape.demand.memory, spec.rules.time_limit), (Bytes(1 << 30), Some(seconds(3600))));
    assert!(matches!(f.try_submit("ann", &["queue = 'a.x'"; 2]), Err(Rejected::Full(_))));
    f.cancel(job);
    assert!(f.try_submit("ann", &["queue = 'a.x'"; 2]).is_ok());
}

#[test]
fn no_configuration_strands_a_job() {
    let mut f = Fixture::new(&[]);
    let job = f.submit("queue = 'b'");
    let only_a = [Seat { name: "a".into(), queues: vec!["a".into()], lending: Lending::ByWeight }];
    assert!(
        f.step(|cell| cell.configure(&Sharing::default(), &only_a))
            .unwrap_err()
            .cause
            .contains("job 1 is unfinished in it")
    );
    f.cancel(job);
    f.step(|cell| cell.configure(&Sharing::default(), &only_a)).unwrap();
    assert!(f.retry(job).unwrap_err().to_string().contains("no longer takes jobs"));
}
