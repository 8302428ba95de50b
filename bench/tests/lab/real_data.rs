//! Public traces, against facts that were counted from the files by other means.

use std::path::PathBuf;

use ohm_bench::sim::Observers;
use ohm_bench::trace::Trace;
use ohm_bench::work::Arrival;
use ohm_cellstate::{Amounts, TaskIndex};

use crate::harness::*;

fn trace(files: &[&str]) -> Trace {
    let data =
        PathBuf::from(std::env::var_os("OHM_TEST_DATA").expect("OHM_TEST_DATA names the data directory"));
    Trace::load(&Vec::from_iter(files.iter().map(|file| data.join("traces").join(file))), None).unwrap()
}

fn jobs(trace: &Trace) -> Vec<Arrival> {
    trace.jobs().map(Result::unwrap).collect()
}

/// Jobs, tasks and skipped records.
fn counts(trace: &Trace) -> [u64; 3] {
    [trace.contents.jobs, trace.contents.tasks, trace.contents.skipped.total()]
}

/// The sum over all tasks of their seconds times `weight`.
fn seconds(trace: &Trace, weight: fn(&Amounts) -> i64) -> f64 {
    let stages = jobs(trace).into_iter().flat_map(|job| job.stages);
    let micros = stages.map(|(spec, work)| {
        let durations = (0..spec.count).map(|task| i128::from(work.durations.of(TaskIndex(task)).unwrap().0));
        durations.sum::<i128>() * i128::from(weight(&spec.shape.demand))
    });
    micros.sum::<i128>() as f64 / 1e6
}

fn capacity(trace: &Trace) -> Amounts {
    let mut total = Amounts::default();
    trace.contents.nodes.iter().for_each(|node| total.add(&node.capacity, 1));
    total
}

#[test]
#[ignore = "needs the traces under OHM_TEST_DATA"]
fn swf_logs() {
    for (file, expected, processors, adjusted) in [
        ("KTH-SP2.swf.gz", [28_481, 0], 100, 0),
        ("NASA-iPSC-1993-3.1-cln.swf.gz", [18_239, 0], 128, 0),
        ("hpc2n.swf", [3145, 25], 240, 320),
        ("lublin_256.swf", [10_000, 0], 256, 0),
    ] {
        let trace = trace(&[&format!("swf/{file}")]);
        let [jobs, _, skipped] = counts(&trace);
        assert_eq!(
            ([jobs, skipped], trace.contents.nodes.len(), trace.contents.adjusted.total()),
            (expected, processors, adjusted)
        );
    }
    for (file, core_seconds) in [
        ("KTH-SP2.swf.gz", 2_013_209_080.0),
        ("NASA-iPSC-1993-3.1-cln.swf.gz", 474_238_015.0),
        ("lublin_256.swf", 2_092_781_168.0),
    ] {
        assert_eq!(seconds(&trace(&[&format!("swf/{file}")]), |_| 1), core_seconds);
    }
}

#[test]
#[ignore = "needs the traces under OHM_TEST_DATA"]
fn kth_gives_the_published_flow_times() {
    let trace = trace(&["swf/KTH-SP2.swf.gz"]);
    for (backfill, flow, slowdown) in
        [("easy", 15_696.8, 92.577), ("shortest-first", 14_764.0, 69.405), ("none", 362_636.34, 6814.973)]
    {
        let scenario = format!(
            "scheduler = [{{ name = 's', policy = 'fifo', queues = ['q'], backfill = '{backfill}' }}]"
        );
        let result = plan(&scenario, "", Some(&trace)).unwrap().run(1, Observers::default()).unwrap();
        assert_near(result.mean_flow_s.unwrap(), flow, 0.005);
        assert_near(result.mean_bounded_slowdown.unwrap(), slowdown, 0.01);
    }
}

#[test]
#[ignore = "needs the traces under OHM_TEST_DATA"]
fn eagle_and_swim() {
    for (file, expected, task_seconds) in [
        ("GOOG_subtrace.tr.gz", [10_000, 312_558, 0], 439_930_849.46),
        ("YH1_sub.tr.gz", [2910, 122_878, 0], 83_276_951.10),
        ("YH_small.tr", [10, 183, 0], 3152.30),
    ] {
        let trace = trace(&[&format!("eagle/{file}")]);
        assert_eq!(counts(&trace), expected);
        assert!((seconds(&trace, |_| 1) - task_seconds).abs() < 0.01);
    }
    for (year, expected, input) in
        [(2009, [5894, 4448], 26_886_497_357_605.0), (2010, [24_442, 8324], 1_082_621_755_403_831.0)]
    {
        let jobs = jobs(&trace(&[&format!("swim/FB-{year}_samples_24_times_1hr_0.tsv")]));
        assert_eq!([jobs.len(), jobs.iter().filter(|job| job.stages.len() == 1).count()], expected);
        let bytes = jobs.iter().map(|job| match &job.stages[0] {
            (spec, work) if let Some(each) = work.unplaced_input => f64::from(spec.count) * each.0 as f64,
            _ => 0.0,
        });
        assert_near(bytes.sum(), input, 1e-8);
    }
}

#[test]
#[ignore = "needs the traces under OHM_TEST_DATA"]
fn alibaba_and_openb() {
    let batch = trace(&["alibaba2017/batch_task.csv.gz"]);
    assert_eq!((batch.contents.jobs, batch.contents.skipped.total()), (66_982, 80_553 - 66_982));
    assert_eq!(seconds(&batch, |demand| demand.cpu.0), 10.0 * 452_298_708_985.0);
    assert!(jobs(&batch).is_sorted_by_key(|job| job.at));

    let pods = trace(&["openb/openb_pod_list_default.csv", "openb/openb_node_list_all_node.csv"]);
    assert_eq!(counts(&pods), [7255, 7255, 897]);
    assert_eq!(seconds(&pods, |demand| demand.cpu.0).round(), 2_506_537_593_492.0);
    let total = capacity(&pods);
    assert_eq!((total.cpu.0, total.memory.0 >> 20, total.gpu.0), (125_514_000, 612_028_416, 6_212_000));
}

#[test]
#[ignore = "needs the traces under OHM_TEST_DATA"]
fn hadoop() {
    let rumen = trace(&["hadoop/19-jobs.trace.json.gz", "hadoop/19-jobs.topology.json.gz"]);
    assert_eq!((rumen.contents.tasks, rumen.contents.skipped.list()[0].records), (8404, 8573 + 3256 - 8404));
    assert_eq!(seconds(&rumen, |_| 1), 5_166_471.228);
    let racks: std::collections::BTreeSet<_> = rumen.contents.nodes.iter().map(|node| &node.rack).collect();
    assert_eq!((rumen.contents.nodes.len(), racks.len()), (1545, 41));
    for (file, expected, task_seconds) in
        [("2jobs2min-rumen-jh.json", [2, 192, 0], 3986.286), ("inputsls.json", [2, 5, 0], 91.566)]
    {
        let trace = trace(&[&format!("hadoop/{file}")]);
        assert_eq!((counts(&trace), seconds(&trace, |_| 1)), (expected, task_seconds));
    }
}

#[test]
#[ignore = "needs the traces under OHM_TEST_DATA"]
fn google_2011() {
    let google = trace(&["google2011"]);
    let (contents, total) = (&google.contents, capacity(&google));
    assert_eq!((contents.nodes.len(), total.cpu.as_f64() / 64.0), (12_477, 6603.25));
    assert_near(total.memory.0 as f64 / (256u64 << 30) as f64, 5862.75133, 1e-8);
    assert_eq!(contents.nodes.len() + contents.events.len() + 32, 37_780);
    // Every scheduling is one task, and every submission is that or is reported.
    let skipped = |part: &str| {
        contents.skipped.list().iter().find(|remark| remark.reason.contains(part)).unwrap().records
    };
    assert_eq!((contents.tasks, contents.tasks + skipped("never scheduled")), (189_994, 201_491));
    assert_eq!((skipped("request is empty"), skipped("capacity is empty")), (291, 32));
    assert_eq!(contents.adjusted.list().last().unwrap().records, 131_409);

    let result = plan("", "", Some(&google)).unwrap().run(1, Observers::default()).unwrap();
    assert_eq!((result.jobs_succeeded, result.tasks), (contents.jobs, 189_994));
    assert_eq!(counts(&trace(&["google2011/task_events/part-00000-of-00500.csv.gz"])), counts(&google));
}

#[test]
#[ignore = "needs the traces under OHM_TEST_DATA"]
fn the_standard_workloads_run_to_their_end() {
    for (scenario, files, jobs) in [
        (include_str!("../../../examples/scenarios/mixed.toml"), &["eagle/YH1_sub.tr.gz"][..], 2910),
        (
            include_str!("../../../examples/scenarios/locality.toml"),
            &["swim/FB-2009_samples_24_times_1hr_0.tsv"],
            5894,
        ),
    ] {
        let trace = trace(files);
        let result = plan(scenario, "", Some(&trace)).unwrap().run(1, Observers::default()).unwrap();
        assert_eq!((result.jobs, result.jobs_succeeded), (jobs, jobs));
    }
}

#[test]
#[ignore = "needs the traces under OHM_TEST_DATA"]
fn on_stragglers_and_rumen_backups_are_precise_and_waste_under_half_of_mcps() {
    for (scenario, files, jobs) in [
        (include_str!("../../../examples/scenarios/stragglers.toml"), &["eagle/YH1_sub.tr.gz"][..], 2910),
        (
            include_str!("../../../examples/scenarios/rumen.toml"),
            &["hadoop/19-jobs.trace.json.gz", "hadoop/19-jobs.topology.json.gz"],
            18,
        ),
    ] {
        let trace = trace(files);
        let run =
            |settings| plan(scenario, settings, Some(&trace)).unwrap().run(1, Observers::default()).unwrap();
        let [own, mcp, none] = ["", "baseline=mcp", "speculation.enabled=false"].map(run);
        assert_eq!([&own, &mcp, &none].map(|run| run.jobs_succeeded), [jobs; 3]);
        assert!(own.mean_flow_s.unwrap() < 0.8 * none.mean_flow_s.unwrap());
        let [own, mcp] = [own, mcp].map(|run| run.speculation.unwrap());
        assert!(own.precision().unwrap() >= 0.9 && 2.0 * own.wasted_cpu_s < mcp.wasted_cpu_s, "{own:?}");
    }
}

fn plan_under<'a>(scenario: &str, trace: &'a Trace, policy: &str) -> ohm_bench::sim::Plan<'a> {
    let settings = format!("scheduler.name=s scheduler.queues=['default'] scheduler.policy={policy}");
    plan(scenario, &settings, Some(trace)).unwrap()
}

fn under_policy(scenario: &str, trace: &Trace, policy: &str) -> ohm_bench::sim::RunResult {
    plan_under(scenario, trace, policy).run(1, Observers::default()).unwrap()
}

#[test]
#[ignore = "needs the traces under OHM_TEST_DATA"]
fn on_mixed_weighted_is_quicker_than_fifo_and_fair_and_misses_the_fewest_deadlines() {
    let (scenario, trace) =
        (include_str!("../../../examples/scenarios/mixed.toml"), trace(&["eagle/YH1_sub.tr.gz"]));
    let [fifo, fair, weighted] =
        ["fifo", "fair", "weighted"].map(|policy| under_policy(scenario, &trace, policy));
    let [fifo_flow, fair_flow, flow] = [&fifo, &fair, &weighted].map(|run| run.mean_flow_s.unwrap());
    assert!(4.0 * flow <= fifo_flow && flow < fair_flow, "{flow} beside {fifo_flow} and {fair_flow}");
    assert!(2 * weighted.deadlines_missed <= fifo.deadlines_missed.min(fair.deadlines_missed));
}

#[test]
#[ignore = "needs the traces under OHM_TEST_DATA"]
fn on_mixed_fuzzy_is_a_quarter_quicker_than_fair_and_no_less_fair() {
    let (scenario, trace) =
        (include_str!("../../../examples/scenarios/mixed.toml"), trace(&["eagle/YH1_sub.tr.gz"]));
    let [fair, fuzzy] = ["fair", "fuzzy"].map(|policy| under_policy(scenario, &trace, policy));
    let [fair_flow, flow] = [&fair, &fuzzy].map(|run| run.mean_flow_s.unwrap());
    assert!(flow <= 0.75 * fair_flow, "{flow} beside {fair_flow}");
    assert!(fuzzy.fairness >= fair.fairness && fuzzy.jobs_succeeded == fair.jobs_succeeded);
}

#[test]
#[ignore = "needs the traces under OHM_TEST_DATA"]
fn on_locality_fair_runs_nearly_all_maps_by_their_input() {
    let trace = trace(&["swim/FB-2009_samples_24_times_1hr_0.tsv"]);
    let result = under_policy(include_str!("../../../examples/scenarios/locality.toml"), &trace, "fair");
    assert!(result.local_input_fraction >= Some(0.95), "{:?}", result.local_input_fraction);
}

#[test]
#[ignore = "needs the traces under OHM_TEST_DATA"]
fn on_locality_flow_reads_under_half_as_much_remotely_as_fair_and_is_no_slower_or_less_fair() {
    let trace = trace(&["swim/FB-2009_samples_24_times_1hr_0.tsv"]);
    let [fair, flow] = ["fair", "flow"].map(|policy| {
        let plan = plan_under(include_str!("../../../examples/scenarios/locality.toml"), &trace, policy);
        (1..=3).map(|seed| plan.run(seed, Observers::default()).unwrap()).fold((0.0, 0.0, 0.0), |sum, run| {
            (
                sum.0 + run.remote_input_bytes.unwrap(),
                sum.1 + run.mean_flow_s.unwrap(),
                sum.2 + run.fairness.unwrap(),
            )
        })
    });
    assert!(2.0 * flow.0 <= fair.0 && flow.1 <= fair.1 && flow.2 >= fair.2, "{flow:?} beside {fair:?}");
}
