//! Small scenarios whose every figure can be worked out by hand.

use crate::harness::*;

#[test]
fn figures_follow_their_definitions() {
    let scenario = r#"
        node = [{ cpu = 2, memory = 100 }]
        job = [
            { name = "a", count = 2, duration = 30, memory = 25, deadline = 30 },
            { name = "b", at = 10, duration = 2, deadline = 20 },
        ]"#;
    assert_eq!(timeline(scenario), ["a 0-30", "a 0-30", "b 30-32"]);
    let result = run(scenario, "", 1);
    assert_eq!((result.jobs, result.tasks, result.jobs_succeeded, result.jobs_unfinished), (2, 3, 2, 0));
    assert_eq!((result.makespan_s, result.mean_flow_s), (32.0, Some(26.0)));
    assert_eq!(result.mean_bounded_slowdown, Some((1.0 + 2.2) / 2.0));
    assert_near(result.cpu_utilization, 62.0 / 64.0, 1e-9);
    assert_near(result.memory_utilization.unwrap(), 15.0 / 32.0, 1e-9);
    assert_eq!((result.deadlines, result.deadlines_missed), (2, 1));
    assert_eq!((result.queues[0].mean_wait_s, result.queues[0].wait_p50_s), (10.0, 0.0));
    assert_near(result.queues[0].wait_max_s, 20.0, 1e-3);
}

#[test]
fn a_slow_scheduler_thinks_about_one_job_at_a_time() {
    for policy in ["fifo", "fair"] {
        let scenario = format!(
            r#"node = [{{ cpu = 100 }}]
            scheduler = [{{ name = "s", policy = "{policy}", queues = ["q"], think_job = 1, think_task = 0.5 }}]
            job = [{{ name = "a", count = 2, duration = 8 }}, {{ name = "b", count = 2, duration = 6 }}]"#
        );
        assert_eq!(timeline(&scenario), ["a 2-10", "a 2-10", "b 4-10", "b 4-10"]);
        let result = run(&scenario, "", 1);
        let own = scheduler(&result, "s");
        assert_eq!(
            (own.transactions, own.busyness, own.mean_decision_wait_s, own.mean_start_wait_s),
            (2, 0.4, 1.0, 3.0)
        );
    }
}

/// The test vector for Omega's loop: of three claims one is lost, and its retry succeeds.
#[test]
fn a_lost_claim_is_one_conflict_and_is_retried() {
    let scenario = r#"
        node = [{ name = "m", count = 4, cpu = 4 }]
        scheduler = [
            { name = "we", policy = "fifo", queues = ["we"], placement = "spread", think_job = 0.1, think_task = 0.005 },
            { name = "rival", policy = "fifo", queues = ["rival"] },
        ]
        job = [
            { name = "ours", queue = "we", count = 3, cpu = 2, duration = 9 },
            { queue = "rival", at = 0.05, cpu = 2, duration = 9, selector = { node = "m-0" } },
            { queue = "rival", at = 0.05, cpu = 3, duration = 9, selector = { node = "m-1" } },
        ]"#;
    let starts = |settings: &str| {
        let (result, attempts) =
            follow(scenario, &format!("scheduler.avoid_conflicts=false {settings}"), None);
        let ours = attempts.iter().filter(|attempt| attempt.job == "ours");
        (Vec::from_iter(ours.map(|attempt| attempt.start)), result)
    };
    let (times, result) = starts("");
    assert_eq!((times, scheduler(&result, "we").conflict_fraction), (vec![0.115, 0.115, 0.22], 1.0));
    let lost = &result.conflicts[0];
    assert_eq!(
        (&*lost.loser, lost.winner.as_deref(), lost.claims, &*lost.nodes[0]),
        ("we", Some("rival"), 1, "m-1")
    );
    assert_eq!(starts("scheduler.detection=coarse").0, [0.115, 0.225, 0.225]);
    assert_eq!(starts("scheduler.commit=all-or-nothing").0, [0.23; 3]);
}

#[test]
fn run_time_follows_speeds_profiles_and_input() {
    let scenario = r#"
        node = [
            { name = "fast", cpu = 9, speed = 2, disk_speed = 0.5, net_speed = 0.5, rack = "a" },
            { name = "near", cpu = 9, rack = "a" },
            { name = "far", cpu = 9, rack = "b" },
        ]
        job = [
            { name = "plain", at = 0, duration = 10, selector = { node = "fast" } },
            { name = "cpu", at = 1, duration = 10, profile = "cpu", selector = { node = "fast" } },
            { name = "disk", at = 2, duration = 10, profile = "disk", selector = { node = "fast" } },
            { name = "local", at = 3, duration = 10, inputs = [{ size = "1G", nodes = ["near"] }], selector = { node = "near" } },
            { name = "rack", at = 4, duration = 10, inputs = [{ size = "1G", nodes = ["far", "fast"] }], selector = { node = "near" } },
            { name = "remote", at = 5, duration = 10, inputs = [{ size = "1G", nodes = ["far"] }], selector = { node = "near" } },
        ]"#;
    assert_eq!(
        timeline(scenario),
        ["plain 0-5", "cpu 1-12", "disk 2-19", "local 3-13", "rack 4-24", "remote 5-55"]
    );
    assert_eq!(run(scenario, "", 1).local_input_fraction, Some(1.0 / 3.0));
}

#[test]
fn stages_and_jobs_wait_for_their_parents() {
    let scenario = r#"
        node = [{ cpu = 8 }]
        [[job]]
        name = "child"
        after = ["parent"]
        duration = 1
        [[job]]
        name = "parent"
        duration = 5
        stage = [{ name = "reduce", after = ["map"] }, { name = "map", durations = [10, 20] }]
        [[job]]
        name = "late"
        at = 100
        after = [2]
        duration = 1"#;
    assert_eq!(
        timeline(scenario),
        ["parent 0-10", "parent 0-20", "parent 20-25", "child 25-26", "late 100-101"]
    );
    let (result, attempts) = follow(scenario, "", None);
    assert_eq!((&*attempts[2].stage, result.queues[0].mean_wait_s), ("reduce", 0.0));
    assert_eq!(result.mean_bounded_slowdown, Some((1.0 + 2.6 + 1.0) / 3.0));
}

#[test]
fn a_time_limit_fails_a_job_and_those_after_it() {
    let scenario = r#"
        node = [{ cpu = 8 }]
        job = [
            { name = "slow", duration = 50, time_limit = 10, retries = 1 },
            { name = "waiting", after = ["slow"], duration = 1 },
            { name = "later", at = 99, after = ["slow"], duration = 1 },
            { name = "exact", at = 30, duration = 10, time_limit = 10 },
        ]"#;
    assert_eq!(timeline(scenario), ["slow 0-10 failed", "slow 10-20 failed", "exact 30-40"]);
    let result = run(scenario, "", 1);
    assert_eq!((result.jobs_succeeded, result.jobs_failed, result.jobs_unfinished), (1, 3, 0));
}

#[test]
fn a_task_on_a_node_that_is_down_is_replaced_when_the_server_would() {
    let scenario = |events: &str| {
        format!(
            r#"lost_after = 20
            kill_grace = 4
            node = [{{ count = 2, cpu = 1 }}]
            scheduler = [{{ name = "s", policy = "fifo", queues = ["q"] }}]
            job = [{{ name = "a", duration = 100 }}]
            event = [{{ at = 10, node = "n-0", action = "down" }}, {events}]"#
        )
    };
    assert_eq!(timeline(&scenario("")), ["a 0-35 lost", "a 35-135"]);
    assert_eq!(
        timeline(&scenario(r#"{ at = 15, node = "n-0", action = "up" }"#)),
        ["a 0-15 lost", "a 15-115"]
    );
    let both_down =
        scenario(r#"{ at = 11, node = "n-1", action = "down" }, { at = "1d", node = "n-1", action = "up" }"#);
    assert_eq!(timeline(&both_down), ["a 0-35 lost", "a 86400-86500"]);
    let (_, attempts) = follow(&scenario(""), "", None);
    assert_eq!((attempts[1].attempt, &*attempts[1].node), (2, "n-1"));
}

#[test]
fn a_lost_member_restarts_its_whole_gang() {
    let scenario = r#"
        node = [{ count = 2, cpu = 1 }]
        job = [{ name = "g", count = 2, gang = true, duration = 100 }]
        event = [{ at = 10, node = "n-0", action = "down" }, { at = 20, node = "n-0", action = "up" }]"#;
    assert_eq!(timeline(scenario), ["g 0-20 lost", "g 0-20 evicted", "g 20-120", "g 20-120"]);
}

#[test]
fn a_change_of_speed_applies_to_what_is_left() {
    let scenario = r#"
        node = [{ cpu = 1 }]
        job = [{ name = "a", duration = 100 }, { name = "b", duration = 10 }]
        event = [{ at = 50, node = "n", action = "speed", speed = 0.1 }, { at = 150, node = "n", action = "speed", speed = 2 }]"#;
    assert_eq!(timeline(scenario), ["a 0-170", "b 170-175"]);
}

#[test]
fn a_drain_moves_a_service_and_a_cordon_holds_work_back() {
    let scenario = r#"
        until = 100
        node = [{ count = 2, cpu = 2 }]
        scheduler = [{ name = "s", policy = "fifo", queues = ["q"] }]
        job = [{ name = "web", restart = "always" }, { name = "b", at = 30, duration = 5 }]
        event = [
            { at = 10, node = "n-0", action = "drain" },
            { at = 20, node = "n-1", action = "cordon" },
            { at = 40, node = "n-0", action = "resume" },
        ]"#;
    assert_eq!(timeline(scenario), ["web 0-10 evicted", "web 10- running", "b 40-45"]);
    let result = run(scenario, "", 1);
    assert_eq!((result.simulated_s, result.jobs_unfinished), (100.0, 1));
    assert_near(result.cpu_utilization, 105.0 / 400.0, 1e-9);
}

#[test]
fn a_job_that_can_never_start_ends_the_run_and_says_why() {
    let scenario = r#"
        node = [{ cpu = 4 }]
        job = [{ name = "huge", cpu = 64, duration = 1 }, { name = "small", duration = 50 }]"#;
    let result = run(scenario, "", 1);
    assert_eq!((result.simulated_s, result.jobs_unfinished, &*result.stuck[0].job), (50.0, 1, "huge"));
    assert!(result.stuck[0].why.contains("no node could hold"), "{:?}", result.stuck);
    assert_near(result.queues[0].wait_max_s, 50.0, 1e-3);
    assert_near(run(scenario, "until=1000", 1).queues[0].wait_max_s, 1000.0, 1e-3);
}

#[test]
fn a_hold_outlasts_a_long_quiet_time() {
    let scenario = r#"
        node = [{ cpu = 2 }]
        scheduler = [{ name = "a", policy = "fifo", queues = ["a"] }, { name = "b", policy = "fifo", queues = ["b"] }]
        job = [
            { name = "first", queue = "a", duration = "9d", time_limit = "9d" },
            { name = "wide", queue = "b", at = 1, cpu = 2, duration = 10 },
            { name = "jumper", queue = "a", at = "3d", duration = "30d" },
        ]"#;
    assert_eq!(timeline(scenario), ["first 0-777600", "wide 777600-777610", "jumper 777610-3369610"]);
}

#[test]
fn a_queue_that_refuses_a_job_is_reported() {
    let scenario = r#"
        node = [{ cpu = 4 }]
        queue = [{ name = "q", max_jobs = 1 }]
        job = [{ queue = "q", duration = 5 }, { name = "extra", queue = "q", duration = 5 }]"#;
    let result = run(scenario, "", 1);
    assert_eq!((result.jobs_failed, &*result.refused[0].first), (1, "extra"));
    assert!(result.refused[0].reason.contains("allows 1 unfinished"));
}

#[test]
fn work_that_is_refused_or_stranded_flatters_no_figure() {
    let scenario = r#"
        node = [{ cpu = 1 }]
        queue = [{ name = "q", max_time = 60 }]
        job = [
            { queue = "q", at = 5, duration = 1, time_limit = 61, deadline = 99 },
            { queue = "q", at = 5, duration = 1, time_limit = 62 },
            { name = "huge", cpu = 9, duration = 1, deadline = 99 },
            { after = ["huge"], duration = 1, deadline = 99 },
            { duration = 40 },
        ]
        event = [{ at = "1h", node = "n", action = "down" }]"#;
    let result = run(scenario, "", 1);
    assert_eq!((result.deadlines, result.deadlines_missed, result.queues[0].mean_wait_s), (3, 3, 20.0));
    assert_eq!((result.refused.len(), result.refused[0].records, &*result.refused[0].first), (1, 2, "1"));
    assert_eq!((result.simulated_s, result.cpu_utilization), (40.0, 1.0));
}

#[test]
fn a_node_that_is_down_is_neither_in_use_nor_there() {
    let scenario = r#"
        until = 100
        node = [{ count = 2, cpu = 1 }]
        scheduler = [{ name = "s", policy = "fifo", queues = ["q"] }]
        job = [{ duration = 999 }]
        event = [{ at = 20, node = "n-0", action = "down" }]"#;
    assert_near(run(scenario, "", 1).cpu_utilization, 20.0 / 120.0, 1e-9);
}

#[test]
fn the_end_of_a_spell_undoes_no_event() {
    let scenario = r#"
        node = [{ count = 2, cpu = 1 }]
        job = [{ name = "a", at = "1h", count = 2, duration = 100 }]
        event = [{ at = 1, node = "n-0", action = "down" }, { at = 1, node = "n-1", action = "speed", speed = 0.5 }]
        spell = [{ share = 0.5, lasts = 10, speed = 0.9 }]"#;
    assert_eq!(timeline(scenario), ["a 3600-3800", "a 3800-4000"]);
    let (_, attempts) = follow(&scenario.replace(", speed = 0.9", ""), "", None);
    assert!(attempts.len() > 2 && attempts.iter().all(|attempt| attempt.node == "n-1"));
}

#[test]
fn spells_keep_a_run_going_only_up_to_until() {
    let stuck = "node = [{ count = 200, cpu = 1 }]\njob = [{ cpu = 5, duration = 1 }]\nspell = [{ share = 0.1, lasts = 10 }]";
    assert_eq!(run(stuck, "", 1).stuck.len(), 1);
    assert_eq!(run(stuck, "job.cpu=1 spell.share=1", 1).stuck.len(), 1);
    let service = "until = '100d'\nnode = [{ cpu = 1 }]\njob = [{ restart = 'always' }]\nspell = [{ share = 0.01, lasts = '10m' }]";
    assert_near(follow(service, "", None).1.len() as f64, 144.0, 0.3);
}

#[test]
fn the_default_schedulers_take_settings() {
    let scenario =
        "node = [{ count = 2, cpu = 1 }]\njob = [{ queue = 'mine', count = 2, duration = 10, ports = 1 }]";
    assert_eq!(run(scenario, "scheduler.fair.think_task=1", 1).makespan_s, 12.0);
    assert_eq!(run(scenario, "architecture=partitioned", 1).makespan_s, 10.0);
}

#[test]
fn a_scheduler_that_is_slow_over_tasks_also_commits_each_job() {
    let scenario = "node = [{ cpu = 9 }]\njob = [{ duration = 9 }, { duration = 9 }]";
    assert_eq!(scheduler(&run(scenario, "scheduler.think_task=1", 1), "fair").mean_start_wait_s, 1.5);
}

#[test]
fn generated_work_has_its_means_and_spells_their_share() {
    let scenario = r#"
        until = 20000
        node = [{ count = 200, cpu = 4 }]
        workload = [{ gap = 2, tasks = 4, duration = 10 }]"#;
    let result = run(scenario, "", 1);
    assert_near(result.jobs as f64, 10_000.0, 0.03);
    assert_near(result.tasks as f64 / result.jobs as f64, 1.0 / (1.0 - (-0.25f64).exp()), 0.03);
    assert_near(result.mean_flow_s.unwrap(), 10.0, 0.03);
    assert_near(run(scenario, "load=2", 1).jobs as f64, 20_000.0, 0.03);

    let slowed = |spell: &str| {
        let scenario = format!("spell = [{spell}]\n{}", scenario.replace("tasks = 4, ", ""));
        run(
            &scenario,
            "scheduler.name=s scheduler.policy=fifo scheduler.queues=['q'] scheduler.placement=random",
            1,
        )
        .mean_flow_s
        .unwrap()
    };
    assert_near(slowed("{ share = 0.1, speed = 0.2 }"), 14.0, 0.06);
    assert_near(slowed("{ share = 0.25, speed = 0.5, lasts = 2000 }"), 12.5, 0.06);
}

const STORMY: &str = r#"
    until = 400
    lost_after = 10
    node = [{ name = "small", count = 9, cpu = 4, memory = 8 }, { name = "big", count = 3, cpu = 8, memory = 32, speed = 2 }]
    scheduler = [
        { name = "a", policy = "fifo", queues = ["a"], threads = 3, think_job = 0.3, think_task = 0.01 },
        { name = "b", policy = "fair", queues = ["b", "c"], think_job = 0.002 },
    ]
    workload = [
        { queue = "a", gap = 2, tasks = 5, duration = 6, memory = 1 },
        { queue = "b", gap = 5, tasks = 2, duration = 15, cpu = 3, memory = 5, time_limit = 30 },
        { queue = "c", gap = 25, tasks = 4, duration = 20, cpu = 2, gang = true },
    ]
    spell = [{ share = 0.1, lasts = 30 }, { share = 0.1, speed = 0.3, lasts = 20 }]"#;

#[test]
fn no_node_is_overfull_under_any_architecture() {
    for (seed, architecture) in
        (1..=15).zip(["shared", "single-path", "multi-path", "offers", "partitioned"].iter().cycle())
    {
        let (result, attempts) = follow(STORMY, &format!("seed={seed} architecture={architecture}"), None);
        assert!(
            result.jobs_succeeded > 50 && attempts.iter().any(|attempt| attempt.outcome == "lost"),
            "seed {seed}"
        );
        assert_eq!(result.jobs, result.jobs_succeeded + result.jobs_failed + result.jobs_unfinished);
        for starting in &attempts {
            let is_there = |other: &&Attempt| {
                other.node == starting.node
                    && other.start <= starting.start
                    && other.end.is_none_or(|end| end > starting.start)
            };
            let (cpu, memory) = attempts
                .iter()
                .filter(is_there)
                .fold((0, 0), |sum, other| (sum.0 + other.cpu, sum.1 + other.memory));
            let capacity = if starting.node.starts_with("big") { (8000, 32) } else { (4000, 8) };
            assert!(
                cpu <= capacity.0 && memory <= capacity.1 && starting.submit <= starting.start,
                "seed {seed}: {starting:?}"
            );
        }
    }
}

#[test]
fn one_seed_gives_one_result_and_settings_leave_the_work_alone() {
    let json = |settings, seed| serde_json::to_string(&run(STORMY, settings, seed)).unwrap();
    assert_eq!(json(PLAIN, 7), json(PLAIN, 7));
    assert_ne!(json(PLAIN, 7), json(PLAIN, 8).replace("\"seed\":8", "\"seed\":7"));
    assert_eq!(run(STORMY, PLAIN, 7).tasks, run(STORMY, "scheduler.a.threads=1", 7).tasks);
}

#[test]
fn faults_name_their_place_and_cause() {
    let nodes = "node = [{ count = 2, cpu = 1 }]\n";
    let job = "job = [{ duration = 1 }]\n";
    for (scenario, settings, message) in [
        (job.into(), "", "node: there is none"),
        (nodes.into(), "", "job: there is no work"),
        (format!("{nodes}job = [{{ name = 'a' }}]"), "", "job \"a\", duration: is required"),
        (format!("{nodes}job = [{{ count = 3, durations = [1] }}]"), "", "durations: lists 1 for 3 tasks"),
        (format!("{nodes}job = [{{ duration = 1, restart = 'always' }}]"), "", "until: is required"),
        (
            format!("{nodes}job = [{{ duration = 1, after = [1] }}]"),
            "",
            "job[0], after: 1 is not the number of an earlier job",
        ),
        (
            format!("{nodes}job = [{{ duration = 1, at = 5 }}, {{ duration = 1, after = [1] }}]"),
            "",
            "job[1], at: is before",
        ),
        (
            format!("{nodes}job = [{{ duration = 1, inputs = [{{ size = 1, nodes = ['n-9'] }}] }}]"),
            "",
            "inputs: there is no node \"n-9\"",
        ),
        (format!("{nodes}workload = [{{ gap = 1, duration = 1 }}]"), "", "until: is required at the top"),
        (
            format!("{nodes}{job}event = [{{ at = 1, node = 'n1', action = 'down' }}]"),
            "",
            "event[0], node: there is no node \"n1\"; did you mean `n-1`?",
        ),
        (
            format!("{nodes}{job}event = [{{ at = 1, node = 'n-1', action = 'speed' }}]"),
            "",
            "event[0], speed: must be given",
        ),
        (
            format!("{job}node = [{{ cpu = 1 }}, {{ cpu = 2 }}]"),
            "",
            "node[1], name: there is a node \"n\" already",
        ),
        (format!("{job}node = [{{ cpu = 1, count = 4000000000 }}]"), "", "over the limit of 1000000 nodes"),
        (W1.into(), "workload.batch.gap=0", "workload[0], gap: must be more than 0"),
        (W1.into(), "workload.1.queue=servce", "workload[1], queue: there is no queue \"servce\""),
        (W1.into(), "load=nan", "load: must be from"),
        (W1.into(), "scheduler.servce.threads=2", "did you mean `service`?"),
        (W1.into(), "load=2 scheduler.think=2 until=5", "scheduler.think=2: unknown"),
        (W1.into(), "until=soon load=2", "until=soon: \"soon\" is not a duration"),
    ] {
        let fault = plan(&scenario, settings, None).err().unwrap();
        assert!(fault.contains(message), "{fault:?} lacks {message:?}");
    }
}

/// The small tasks outlive what is learnt of them, and belong to the large job's user and to another.
#[test]
fn a_large_job_does_not_starve_among_wrong_estimates_or_other_users() {
    let durations = Vec::from_iter((0..900).map(|task| 20 + task * 37 % 23));
    let stream = |keys: &str| format!("[[job]]\n{keys}\ndurations = {durations:?}\n");
    for (policy, nodes) in itertools::iproduct!(ohm_schedulers::PolicyName::all(), [1, 2, 4]) {
        let own_queue = format!("queue = '{policy}'\nat = 6\nuser = ");
        for small in [
            stream("queue = 'other'"),
            stream(&format!("{own_queue}'u'")) + &stream(&format!("{own_queue}'v'")),
        ] {
            let scenario = format!(
                "until = 500\n[[node]]\ncount = {nodes}\ncpu = 8\n{small}[[job]]\nqueue = 'other'\ncount = {}\nduration = 6\n\
                [[job]]\nduration = 7\nqueue = 'other'\ncount = {nodes}\nmax_per_node = 1\npriority = 1\n\
                [[job]]\nname = 'large'\nqueue = '{policy}'\nuser = 'u'\nat = 5\ncpu = 8\nduration = 20\n",
                7 * nodes
            );
            let start =
                follow(&scenario, "", None).1.into_iter().find(|own| own.job == "large").map(|own| own.start);
            assert!(start.is_some_and(|start| start < 150.0), "{policy} on {nodes}: {start:?}");
        }
    }
}

/// The small tasks end at different times, so no node empties by itself.
#[test]
fn a_slow_queue_of_whole_nodes_reaches_its_share() {
    let durations = Vec::from_iter((0..40_000).map(|task| 7.0 + f64::from(task * 37 % 61) / 10.0));
    let scenario = |queues: [&str; 2]| {
        format!(
            "until = 900\n[[node]]\ncount = 100\ncpu = 4\n\
            [[scheduler]]\nname = 'fast'\npolicy = 'fair'\nqueues = {}\nthink_job = 0.1\n\
            [[scheduler]]\nname = 'slow'\npolicy = 'fair'\nqueues = {}\nthink_job = 5\n\
            [[job]]\nqueue = 'a'\ndurations = {durations:?}\n[[job]]\nqueue = 'b'\nat = 20\ncpu = 4\ncount = 9999\nduration = 10\n",
            queues[0], queues[1]
        )
    };
    let mut shares = Vec::new();
    for (policy, queues) in
        itertools::iproduct!(ohm_schedulers::PolicyName::all(), [["['a']", "['b']"], ["['a', 'b']", "['c']"]])
    {
        let (plan, mut csv) =
            (plan(&scenario(queues), &format!("scheduler.policy={policy}"), None).unwrap(), Vec::new());
        plan.run(1, ohm_bench::sim::Observers { attempts: Some(Box::new(&mut csv)), ..Default::default() })
            .unwrap();
        let attempts: Vec<Attempt> =
            csv::Reader::from_reader(&csv[..]).deserialize().map(Result::unwrap).collect();
        let used = |own: &Attempt| {
            own.cpu as f64 * (own.end.unwrap_or(900.0) - own.start.max(300.0)).max(0.0) / 4000.0 / 600.0
        };
        shares
            .push(["a", "b"].map(|queue| {
                attempts.iter().filter(|own| own.queue == queue).map(used).sum::<f64>().round()
            }));
    }
    assert!(shares.as_flattened().iter().all(|share| (45.0..=55.0).contains(share)), "{shares:?}");
}

#[test]
fn a_hold_is_not_asked_for_and_given_up_for_ever_at_one_instant() {
    let scenario = "scheduler = [{ name = 's', policy = 'fair', queues = ['a', 'b'] }]\nqueue = [{ name = 'b', weight = 2 }]\n\
        node = [{ count = 2, cpu = 8 }, { name = 'm', count = 6, cpu = 4, memory = '16Gi', net_speed = 0.5 }]\n\
        [[job]]\nqueue = 'b'\ncount = 60\ncpu = 2\nduration = 600\n\
        [[job]]\nqueue = 'a'\nat = 144\ncount = 300\nmemory = '6Gi'\nduration = 1\n\
        [[job]]\nqueue = 'a'\nuser = 'w'\ncount = 60\nmemory = '1Gi'\nduration = 600\nprofile = 'network'\n\
        inputs = [{ size = '1Ki', nodes = ['m-2'] }]\n";
    let (sender, result) = std::sync::mpsc::channel();
    std::thread::spawn(move || sender.send(run(scenario, "", 1).jobs_succeeded));
    assert_eq!(result.recv_timeout(std::time::Duration::from_secs(60)), Ok(3));
}
