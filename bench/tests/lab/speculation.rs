//! The speculation scheduler, on simulated nodes that do not say when they are slow.

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::harness::*;

const SLOW_NODES: &str = include_str!("../../../examples/scenarios/slow-nodes.toml");
const SILENT: &str = "signals.progress=false signals.bytes=false";

/// Nodes of so many CPUs, which the one scheduler fills from n-0. The first `slow` run at a tenth of their speed.
fn cell(nodes: u32, cpus: u32, slow: u32, rest: &str) -> String {
    let events = String::from_iter((0..slow).map(|node| speed(node, 0, 0.1)));
    let scheduler = "[[scheduler]]\nname = 's'\npolicy = 'fifo'\nqueues = ['default']";
    format!("{scheduler}\n[[node]]\ncount = {nodes}\ncpu = {cpus}\n{events}\n{rest}")
}

fn speed(node: u32, at: u32, speed: f64) -> String {
    format!("[[event]]\nat = {at}\nnode = 'n-{node}'\naction = 'speed'\nspeed = {speed}\n")
}

/// Keys are separated by semicolons.
fn job(keys: &str) -> String {
    format!("[[job]]\n{}\n", keys.replace(';', "\n"))
}

fn backed(keys: &str) -> String {
    job(&format!("speculate = true; {keys}"))
}

/// When the last task ended, and the backups.
fn outcome(scenario: &str, settings: &str) -> (f64, Vec<Attempt>) {
    let (result, attempts) = follow(scenario, settings, None);
    assert_eq!(result.jobs_succeeded, result.jobs);
    assert_eq!(attempts.iter().filter(|attempt| attempt.outcome == "succeeded").count() as u64, result.tasks);
    (result.makespan_s, attempts.into_iter().filter(|attempt| attempt.speculative).collect())
}

#[test]
fn the_tasks_of_a_slow_node_are_overtaken_whatever_they_report() {
    let scenario = cell(6, 4, 1, &backed("count = 16; duration = 100"));
    for (settings, limit) in
        [("", 103.0), ("signals.bytes=false", 103.0), ("signals.progress=false", 103.0), (SILENT, 300.0)]
    {
        let (end, backups) = outcome(&scenario, settings);
        assert!(end <= limit, "{settings}: {end}");
        assert_eq!(
            Vec::from_iter(backups.iter().map(|backup| &*backup.outcome)),
            ["succeeded"; 4],
            "{settings}"
        );
    }
}

#[test]
fn only_jobs_that_ask_get_backups() {
    assert_eq!(outcome(&cell(6, 4, 1, &job("count = 16; duration = 100")), "").0, 1000.0);
    let scenario = cell(6, 4, 1, &backed("count = 16; duration = 100"));
    assert_eq!(outcome(&scenario, "speculation.enabled=false").0, 1000.0);
}

#[test]
fn a_task_with_more_data_gets_no_backup_and_one_that_is_just_slow_gets_one() {
    let tasks = |size: u32| {
        let inputs = [1, 1, 1, 1, 1, 1, 1, size]
            .map(|size| format!("{{ size = '{size}G', nodes = ['n-0', 'n-1', 'n-2'] }}"));
        let keys = format!("durations = [50, 51, 49, 50, 52, 50, 48, 400]; inputs = [{}]", inputs.join(", "));
        outcome(&cell(3, 4, 0, &backed(&keys)), "").1
    };
    assert!(tasks(8).is_empty());
    // Here the copy turns out to be no faster, and is soon stopped.
    let [trial] = &tasks(1)[..] else { panic!("there should be one trial") };
    assert!(trial.task == 7 && trial.outcome == "evicted" && trial.end < Some(15.0), "{trial:?}");
}

#[test]
fn small_jobs_are_served() {
    assert!(outcome(&cell(3, 1, 1, &backed("count = 2; duration = 100")), "").0 < 105.0);
    assert!(outcome(&cell(3, 1, 1, &backed("duration = 100; estimate = 100")), "").0 < 105.0);
    assert!(outcome(&cell(3, 1, 1, &backed("duration = 100; estimate = 100")), SILENT).0 < 1000.0);
    // All of it is on the slow node, and only a trial shows that the estimate was right.
    assert!(outcome(&cell(3, 8, 1, &backed("count = 8; duration = 100; estimate = 100")), "").0 < 110.0);
}

#[test]
fn a_job_most_of_whose_tasks_straggle_is_served() {
    let scenario = cell(10, 4, 3, &backed("count = 20; duration = 100"));
    let (end, backups) = outcome(&scenario, "speculation.budget=50%");
    assert!(end < 110.0 && backups.len() == 12, "{end}");
}

#[test]
fn a_wrong_estimate_costs_only_one_trial() {
    let (end, backups) = outcome(&cell(4, 32, 0, &backed("count = 32; duration = 100; estimate = 1")), "");
    assert!(end == 100.0 && backups.len() == 1, "{backups:?}");
    assert!(
        outcome(&cell(8, 8, 0, &backed("count = 32; duration = 100; estimate = 1")), SILENT).1.is_empty()
    );
}

#[test]
fn a_straggler_that_does_not_hold_up_its_stage_is_left_alone() {
    let inputs = [(1, 0), (1, 1), (1, 1), (20, 2)]
        .map(|(size, node)| format!("{{ size = '{size}G', nodes = ['n-{node}'] }}"));
    let tasks = backed(&format!("durations = [10, 10, 10, 200]; inputs = [{}]", inputs.join(", ")));
    let (end, backups) = outcome(&cell(4, 2, 1, &tasks), "");
    assert!(end == 200.0 && backups.is_empty(), "{backups:?}");
}

#[test]
fn a_node_that_turns_slow_late_in_a_task_is_waited_for() {
    let scenario = |at| cell(6, 4, 0, &(speed(0, at, 0.3) + &backed("count = 16; duration = 100")));
    assert!(outcome(&scenario(80), "").1.is_empty());
    let (end, backups) = outcome(&scenario(20), "signals.progress_error=0.1");
    assert!(end < 130.0 && backups.len() == 4, "{end}");
}

#[test]
fn backups_keep_to_the_budget_and_to_the_queues_limit() {
    let scenario = cell(6, 4, 1, &backed("count = 16; duration = 100"));
    for settings in
        ["speculation.allowance=0 speculation.budget={cpu=2}", "queue.name=default queue.limit={cpu=18}"]
    {
        let starts = Vec::from_iter(outcome(&scenario, settings).1.iter().map(|backup| backup.start));
        assert!(starts[1] < 5.0 && starts[2] >= 100.0, "{settings}: {starts:?}");
    }
}

#[test]
fn a_young_backup_gives_way_at_once_and_one_far_ahead_takes_its_originals_place() {
    let scenario = |at: u32| {
        let later = job(&format!("name = 'later'; at = {at}; count = 2; duration = 10"));
        follow(&cell(4, 2, 1, &(backed("count = 6; duration = 100") + &later)), "", None).1
    };
    let evicted = |attempts: &[Attempt]| {
        Vec::from_iter(
            attempts.iter().filter(|own| own.outcome == "evicted").map(|own| (own.speculative, own.end)),
        )
    };
    let attempts = scenario(10);
    assert_eq!(evicted(&attempts), [(true, Some(10.0)); 2]);
    assert!(attempts.iter().filter(|own| own.job == "later").all(|own| own.start == 10.0));
    assert!(attempts.iter().all(|own| own.end < Some(125.0)), "they have backups again");
    assert_eq!(evicted(&scenario(60)), [(false, Some(60.0)); 2]);
}

#[test]
fn a_backup_gives_way_to_work_that_waits_for_the_queues_limit() {
    let jobs = backed("count = 6; duration = 100") + &job("name = 'later'; at = 10; duration = 10");
    let (_, attempts) = follow(&cell(8, 2, 1, &jobs), "queue.name=default queue.limit={cpu=8}", None);
    assert_eq!(attempts.iter().find(|own| own.job == "later").unwrap().start, 10.0);
    assert_eq!(attempts.iter().filter(|own| own.outcome == "evicted").count(), 1);
}

/// Processing takes 85.7 s, 27.3 s and 50 s on the three, and fetching the input from the first takes 6 s.
#[test]
fn a_backup_goes_where_transfer_and_processing_take_least() {
    let winner = |size: &str| {
        let node = |name, speed| {
            format!("[[node]]\nname = '{name}'\ncpu = 1\nspeed = {speed}\nlabels = {{ a = 'b' }}\n")
        };
        let tasks = backed(&format!(
            "duration = 600; estimate = 600; inputs = [{{ size = '{size}', nodes = ['n-0', 'p'] }}]"
        ));
        // The three are taken when the task starts.
        let blocker = job("count = 3; duration = 1; selector = { a = 'b' }");
        let scenario = cell(1, 1, 0, &[node("p", 7), node("q", 22), node("r", 12), blocker, tasks].concat());
        outcome(&scenario, "").1.swap_remove(0).node
    };
    assert_eq!(["600M", "6G"].map(winner), ["q", "p"]);
}

#[test]
fn a_task_on_a_node_that_is_down_does_not_wait_for_the_lease() {
    let down = "[[event]]\nat = 20\nnode = 'n-0'\naction = 'down'\n";
    let later = job("name = 'later'; after = [1]; duration = 1");
    let (_, attempts) = follow(&cell(3, 1, 0, &(backed("duration = 50") + &later + down)), "", None);
    assert_eq!(Vec::from_iter(attempts.iter().map(|own| own.start)), [0.0, 25.0, 75.0]);
}

#[test]
fn a_slow_node_is_set_aside_ever_longer_and_comes_back_when_it_recovers() {
    let work = "[[workload]]\ngap = 5\ntasks = 8\nduration = 30\nspeculate = true\n";
    let starts = |events: &str| {
        let (_, attempts) =
            follow(&format!("until = 6000\n{}", cell(12, 8, 1, &(work.to_owned() + events))), "", None);
        Vec::from_iter(attempts.iter().filter(|own| own.node == "n-0").map(|own| own.start))
    };
    let gaps = Vec::from_iter(starts("").windows(2).map(|pair| pair[1] - pair[0]).filter(|gap| *gap > 200.0));
    assert!(gaps.len() >= 2 && gaps.windows(2).all(|pair| pair[1] > 1.5 * pair[0]), "{gaps:?}");
    assert!(starts(&speed(0, 100, 1.0)).len() > 20 * starts("").len());
}

#[test]
fn a_job_that_can_run_nowhere_else_gets_a_node_that_was_set_aside() {
    let pinned = job("name = 'pinned'; at = 150; duration = 1; selector = { node = 'n-0' }");
    let anywhere = job("name = 'anywhere'; at = 140; duration = 1");
    let (_, attempts) =
        follow(&cell(6, 4, 1, &(backed("count = 16; duration = 100") + &anywhere + &pinned)), "", None);
    let find = |name: &str| attempts.iter().find(|own| own.job == name).unwrap();
    assert!(find("anywhere").node != "n-0" && find("pinned").start == 150.0);
}

#[test]
fn a_node_that_was_set_aside_comes_back_when_nothing_else_comes_free() {
    let filler = job("name = 'filler'; at = 140; count = 20; duration = 10000");
    let later = job("name = 'later'; at = 150; duration = 1");
    let (_, attempts) =
        follow(&cell(6, 4, 1, &(backed("count = 16; duration = 100") + &filler + &later)), "", None);
    let start = attempts.iter().find(|own| own.job == "later").unwrap().start;
    assert!((175.0..185.0).contains(&start), "{start}");
}

#[test]
fn no_sound_node_is_set_aside_for_an_outage_far_input_or_wrong_estimates() {
    let event = |at, action| format!("[[event]]\nat = {at}\nnode = 'n-0'\naction = '{action}'\n");
    let outage = backed("count = 16; duration = 20") + &event(5, "down") + &event(100, "up");
    let far = backed("count = 16; duration = 20; inputs = [{ size = '4G', nodes = ['n-0', 'n-1', 'n-2'] }]");
    let estimates = backed("duration = 100; estimate = 30").repeat(8);
    for (jobs, settings) in [outage, far, estimates].iter().flat_map(|jobs| [(jobs, ""), (jobs, SILENT)]) {
        let score = run(&cell(6, 4, 0, jobs), settings, 1).speculation.unwrap();
        assert_eq!(score.nodes_set_aside, 0, "{jobs} {settings}");
    }
    assert!(outcome(&cell(6, 4, 0, &backed("duration = 100; estimate = 40").repeat(8)), "").1.is_empty());
}

#[test]
fn backups_do_not_take_the_room_that_they_have_made_for_a_large_task() {
    let large = job("name = 'large'; at = 10; cpu = 4; duration = 10");
    let (_, attempts) = follow(&cell(6, 4, 2, &(backed("count = 20; duration = 100") + &large)), "", None);
    assert_eq!(attempts.iter().find(|own| own.job == "large").unwrap().start, 10.0);
}

#[test]
fn backups_do_not_give_way_to_work_that_could_not_start_anyhow() {
    let evictions = |later: &str, settings| {
        let jobs = backed("count = 12; duration = 100") + &job(&format!("at = 10; duration = 500; {later}"));
        let (_, attempts) = follow(&cell(6, 6, 1, &jobs), settings, None);
        assert!(attempts.iter().any(|own| own.speculative && own.outcome == "succeeded"));
        attempts.iter().filter(|own| own.outcome == "evicted").count()
    };
    assert!(evictions("count = 10; max_per_node = 1", "speculation.set_aside=0") <= 1);
    assert_eq!(evictions("cpu = 6", "queue.name=default queue.limit={cpu=16}"), 0);
}

#[test]
fn with_no_slow_node_hardly_any_task_gets_a_backup() {
    let mut rng = ChaCha8Rng::seed_from_u64(1);
    let varied = |at: u32| {
        let (mean, spread) = (rng.random_range(5.0..200.0), rng.random_range(0.0..1.0));
        let duration =
            |_| (mean * f64::exp(spread * (rng.random::<f64>() + rng.random::<f64>() - 1.0) * 2.0)).ceil();
        backed(&format!("at = {}; durations = {:?}", 10 * at, Vec::from_iter((0..1 + at % 40).map(duration))))
    };
    let scenario = cell(40, 8, 0, &String::from_iter((0..100).map(varied)));
    for settings in ["signals.progress_error=0.1", "signals.bytes=false", SILENT] {
        let result = run(&scenario, settings, 1);
        let score = result.speculation.unwrap();
        assert!(100 * score.backups < result.tasks && score.nodes_set_aside == 0, "{settings}: {score:?}");
    }
}

#[test]
fn every_way_of_speculating_keeps_the_cell_whole_while_nodes_fail() {
    let scenario = format!("{SLOW_NODES}\n[[spell]]\nshare = 0.1\nlasts = 60\n");
    for (seed, way) in
        ["", SILENT, "baseline=hadoop2", "baseline=spark3", "baseline=flexslot"].iter().enumerate()
    {
        let settings = format!(
            "seed={seed} until=600 lost_after=20 node.count=12 spell.0.share=0.2 workload.tasks=6 {way}"
        );
        let (result, attempts) = follow(&scenario, &settings, None);
        assert!(result.speculation.unwrap().backups_won > 0, "{way}");
        let mut successes = std::collections::BTreeSet::new();
        assert!(
            attempts
                .iter()
                .filter(|own| own.outcome == "succeeded")
                .all(|own| successes.insert((&own.job, own.task)))
        );
    }
}

#[test]
fn bad_settings_are_refused() {
    for (setting, cause) in [
        ("speculation.interval=0", "speculation, interval: must be at least 100ms"),
        ("speculation.gap=1", "speculation, gap: must be over 1"),
        ("signals.progress_error=10", "progress_error: must be from 0"),
        ("baseline=mantri", "expected one of `hadoop1`"),
        (
            "scheduler.name=speculation scheduler.policy=fair scheduler.queues=['default']",
            "belongs to the scheduler of backups",
        ),
    ] {
        let fault = plan(SLOW_NODES, setting, None).err().unwrap();
        assert!(fault.contains(cause), "{fault}");
    }
}
