//! W1 and W2 against what Google's own simulator gives for them, and against ohm's defaults.

use ohm_bench::sim::{RunResult, SchedulerResult};
use rayon::prelude::*;

use crate::harness::*;

fn three_runs(scenario: &str, settings: &str) -> Vec<RunResult> {
    (1..=3).into_par_iter().map(|seed| run(scenario, settings, seed)).collect()
}

fn mean(runs: &[RunResult], name: &str, figure: fn(&SchedulerResult) -> f64) -> f64 {
    runs.iter().map(|run| figure(scheduler(run, name))).sum::<f64>() / runs.len() as f64
}

#[test]
fn plain_omega_gives_googles_table_for_w1() {
    let modes = [
        ("fine", "incremental"),
        ("fine", "all-or-nothing"),
        ("coarse", "incremental"),
        ("coarse", "all-or-nothing"),
    ];
    for (think, row) in [
        (0.1, [(0.027, 0.008), (0.029, 0.008), (0.042, 0.008), (0.048, 0.009)]),
        (1.0, [(0.13, 0.062), (0.17, 0.064), (0.23, 0.067), (0.33, 0.073)]),
        (5.0, [(0.48, 0.39), (1.20, 0.58), (0.82, 0.48), (2.91, 0.98)]),
    ] {
        for ((detection, commit), (conflicts, busyness)) in modes.into_iter().zip(row) {
            let settings = format!(
                "{PLAIN} scheduler.service.think_job={think} scheduler.detection={detection} scheduler.commit={commit}"
            );
            let runs = three_runs(W1, &settings);
            let ratio = mean(&runs, "service", |own| own.conflict_fraction) / conflicts;
            assert!(
                if think == 0.1 { 0.5..=2.0 } else { 0.75..=1.25 }.contains(&ratio),
                "{settings}: {ratio}"
            );
            assert_near(mean(&runs, "service", |own| own.busyness), busyness, 0.25);
            assert_near(mean(&runs, "batch", |own| own.busyness), 0.205, 0.02);
            assert_near(mean(&runs, "batch", |own| own.mean_decision_wait_s), 0.033, 0.1);
            assert!(mean(&runs, "batch", |own| own.conflict_fraction) < 0.007);
        }
    }
}

/// Google's simulator retries a second later, which with 8 threads is just when the next job comes, and gives a wait of
/// 0.002 s. Made to retry at once, as ohm does, it gives 0.0008 s.
#[test]
fn plain_omega_gives_googles_figures_for_w2() {
    for (threads, conflicts, busyness, wait) in
        [(2, 0.17, 0.89, 0.54..0.9), (8, 0.25, 0.23, 0.0006..0.0011), (32, 0.26, 0.058, 0.0..0.0005)]
    {
        let runs = three_runs(W2, &format!("{PLAIN} scheduler.batch.threads={threads}"));
        assert_near(mean(&runs, "batch", |own| own.conflict_fraction), conflicts, 0.25);
        assert_near(mean(&runs, "batch", |own| own.busyness), busyness, 0.25);
        let waited = mean(&runs, "batch", |own| own.mean_decision_wait_s);
        assert!(wait.contains(&waited), "{threads}: {waited}");
    }
}

#[test]
fn the_architectures_make_batch_jobs_wait_as_in_googles_simulator() {
    for (architecture, waits) in [
        ("single-path", [0.034, 8800.0]),
        ("multi-path", [0.034, 1.32]),
        ("offers", [0.70, 1.87]),
        ("shared", [0.033; 2]),
    ] {
        for (think, wait) in [0.1, 5.0].into_iter().zip(waits) {
            let runs = three_runs(
                W1,
                &format!("{PLAIN} architecture={architecture} scheduler.service.think_job={think}"),
            );
            assert_near(mean(&runs, "batch", |own| own.mean_decision_wait_s), wait, 0.25);
            assert_eq!(runs[0].conflicts.is_empty(), architecture != "shared");
        }
    }
}

#[test]
fn the_defaults_conflict_twenty_times_less_and_wait_no_longer() {
    for (scenario, subject, googles) in [(W1, "service", 0.48), (W2, "batch", 0.26)] {
        let (ours, plain) = (three_runs(scenario, ""), three_runs(scenario, PLAIN));
        assert!(mean(&ours, subject, |own| own.conflict_fraction) <= googles / 20.0);
        assert!(mean(&ours, subject, |own| own.contended_fraction) <= googles / 5.0);
        for name in ["batch", "service"] {
            assert!(
                mean(&ours, name, |own| own.mean_task_wait_s)
                    <= mean(&plain, name, |own| own.mean_task_wait_s),
                "{name}"
            );
        }
        assert!(
            ours.iter().zip(&plain).all(|(ours, plain)| ours.cpu_utilization >= plain.cpu_utilization - 1e-4)
        );
    }
}

#[test]
fn threads_do_not_all_race_for_each_freed_slot() {
    let conflicts =
        |settings| scheduler(&run(W2, &format!("until=100 load=2.5 {settings}"), 1), "batch").conflicts;
    assert!(10 * conflicts("") < conflicts(PLAIN), "{} {}", conflicts(""), conflicts(PLAIN));
}
