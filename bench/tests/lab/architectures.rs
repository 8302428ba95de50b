//! The baselines, each on a case that shows what it costs.

use crate::harness::*;

const SLOW_THEN_QUICK: &str = r#"
    node = [{ count = 4, cpu = 1 }]
    scheduler = [
        { name = "slow", policy = "fifo", queues = ["slow"], think_job = 10 },
        { name = "quick", policy = "fifo", queues = ["quick"], think_job = 1 },
    ]
    job = [{ queue = "slow", duration = 100 }, { queue = "quick", at = 2, duration = 100 }]"#;

fn start_of_quick(settings: &str) -> f64 {
    follow(SLOW_THEN_QUICK, settings, None).1.iter().find(|attempt| attempt.queue == "quick").unwrap().start
}

#[test]
fn only_shared_state_and_partitions_let_a_quick_job_pass_a_slow_one() {
    assert_eq!(start_of_quick("architecture=shared"), 3.0);
    assert_eq!(start_of_quick("architecture=partitioned"), 3.0);
    assert_eq!(start_of_quick("architecture=multi-path"), 11.0);
    assert_eq!(start_of_quick("architecture=single-path"), 20.0);
    // The slow one's offer locks the whole cell from 1 s to 11.001 s, and the next is made a second later.
    assert_eq!(start_of_quick("architecture=offers"), 13.002);
}

#[test]
fn room_that_is_freed_during_an_offer_goes_into_another() {
    let scenario = SLOW_THEN_QUICK.replace(
        r#"[{ queue = "slow", duration = 100 }, { queue = "quick", at = 2,"#,
        r#"[{ queue = "quick", duration = 5 }, { queue = "slow", at = 3, count = 3, duration = 100 }, { queue = "quick", at = 5,"#,
    );
    let (result, attempts) = follow(&scenario, "architecture=offers", None);
    assert_eq!(
        Vec::from_iter(attempts.iter().map(|attempt| attempt.start)),
        [2.001, 9.002, 13.002, 13.002, 13.002]
    );
    assert_eq!(attempts[1].node, attempts[0].node);
    assert!(result.conflicts.is_empty());
}

#[test]
fn a_partition_lends_nothing() {
    let flow = |settings: &str| {
        run(SLOW_THEN_QUICK, &format!("job.quick.count=3 scheduler.think_job=0 {settings}"), 1).makespan_s
    };
    assert_eq!(flow(""), 102.0);
    assert_eq!(flow("architecture=partitioned"), 202.0);
    assert_eq!(flow("architecture=partitioned scheduler.quick.partition=3"), 102.0);
}

#[test]
fn a_scheduler_fifty_times_slower_gets_its_half_and_lends_what_it_cannot_use() {
    let jobs = ["fast", "slow"]
        .map(|queue| format!("{{ queue = '{queue}', count = 200, duration = 10 }},").repeat(150));
    let scenario = format!(
        r#"until = 600
        node = [{{ count = 100, cpu = 4 }}]
        scheduler = [
            {{ name = "fast", policy = "fifo", queues = ["fast"], think_job = 0.1 }},
            {{ name = "slow", policy = "fifo", queues = ["slow"], think_job = 5 }},
        ]
        job = [{}]"#,
        jobs.concat()
    );
    for (settings, cpus_each, expected) in [
        ("", 1, [50, 50]),
        ("job.slow.cpu=4", 4, [50, 50]),
        ("job.slow.cpu=64", 64, [100, 0]),
        ("scheduler.slow.think_job=1d", 1, [100, 0]),
        ("scheduler.avoid_conflicts=false", 1, [100, 0]),
    ] {
        let result = run(&scenario, settings, 1);
        let [fast, slow] = ["fast", "slow"].map(|name| scheduler(&result, name).placements);
        // 60 turns of 400 CPUs.
        let percent = [fast / 240, slow * cpus_each / 240];
        assert!(
            percent.iter().zip(expected).all(|(own, expected)| own.abs_diff(expected) <= 2),
            "{settings}: {percent:?}"
        );
    }
}
