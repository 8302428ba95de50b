//! Sweeps, and what is made of their results.

use std::sync::Mutex;

use ohm_bench::lab::{self, Case, Label, Outcome};
use ohm_bench::report;
use ohm_bench::scenario::Sweep;

use crate::harness::*;

fn sweep(scenario: &str, sweeps: &[&str], seeds: u64) -> Vec<Outcome> {
    let sweeps: Vec<Sweep> = sweeps.iter().map(|sweep| sweep.parse().unwrap()).collect();
    let case = |settings: Vec<_>| {
        let words = itertools::join(&settings, " ") + " until=120";
        Case {
            label: Label { scenario: "=cmd()<script>".into(), settings, ..Label::default() },
            plan: plan(scenario, &words, None).unwrap(),
        }
    };
    let cases: Vec<_> = lab::combinations(&sweeps, 1).unwrap().into_iter().map(case).collect();
    let done = Mutex::new(0.0);
    let outcomes = lab::run(&cases, seeds, &|part| *done.lock().unwrap() += part).unwrap();
    assert_near(done.into_inner().unwrap(), cases.len() as f64 * seeds as f64, 1e-9);
    outcomes
}

#[test]
fn a_sweep_runs_every_combination_as_a_single_run_would() {
    let outcomes =
        sweep(W1, &["load=1,3", "scheduler.batch.queues=['batch'],['batch','x'],['batch','y']"], 2);
    assert_eq!((outcomes.len(), outcomes[4].label.settings[1].value.as_str()), (6, "['batch','x']"));
    let json = |run| serde_json::to_string(run).unwrap();
    let single = run(W1, "load=3 until=120", 2);
    assert_eq!(json(&outcomes[3].runs[1]), json(&single));

    let too_many: Vec<Sweep> =
        "abcde".chars().map(|key| format!("{key}=1,2,3,4,5,6,7").parse().unwrap()).collect();
    assert!(lab::combinations(&too_many, 1).unwrap_err().to_string().contains("16807 runs"));
}

#[test]
fn tables_show_means_and_csv_every_run() {
    let outcomes = sweep(W1, &["scheduler.service.think_job=1s,5s"], 2);
    let (_, work) = &report::tables(&outcomes)[0];
    let jobs = (outcomes[1].runs[0].jobs + outcomes[1].runs[1].jobs) as f64 / 2.0;
    assert_eq!(
        (&*work.headings[0], &work.rows[1][..2]),
        ("scheduler.service.think_job", &["5s".into(), format!("{jobs:.0}")][..])
    );

    let csv = report::csv(&outcomes).unwrap();
    let rows: Vec<std::collections::HashMap<String, String>> =
        csv::Reader::from_reader(&csv[..]).deserialize().map(Result::unwrap).collect();
    let keys =
        ["scenario", "set scheduler.service.think_job", "seed", "scheduler_name", "scheduler_think_job_s"];
    assert_eq!(
        (rows.len(), keys.map(|key| &*rows[7][key])),
        (8, ["'=cmd()<script>", "5s", "2", "service", "5.0"])
    );
}

#[test]
fn a_page_stands_alone_and_keeps_text_as_text() {
    for outcomes in [sweep(W2, &["load=0.001,2", "scheduler.placement=pack,random"], 2), sweep(W2, &[], 1)] {
        let page = report::simulation_page(&outcomes);
        assert!(
            page.contains("=cmd()&lt;script&gt;")
                && page.contains("Use of the cell")
                && page.contains("Lost to")
        );
        assert_eq!(page.contains("batch: conflict fraction"), outcomes.len() > 1);
        assert_eq!(["<script", "http", "NaN", "inf"].into_iter().find(|text| page.contains(text)), None);
    }
}

#[test]
fn the_test_of_speed_keeps_its_cell_full_under_every_policy() {
    use ohm_bench::backlog::{Size, run};
    let size = Size { queues: 50, nodes: 100, waiting_jobs: 1000, largest_job: 5, ends_per_round: 16 };
    for policy in ohm_schedulers::PolicyName::all() {
        assert!(
            run(policy, size, std::time::Duration::from_millis(20)).unwrap().cpu_utilization > 0.85,
            "{policy}"
        );
    }
}

#[test]
fn the_race_places_the_whole_batch_and_every_probe() {
    let race = ohm_bench::race::run(200).unwrap();
    assert_eq!((race.tasks, race.quiet.count, race.warm.count), (2160, 2000, 20));
    assert!(0.0 < race.planned_s && race.planned_s <= race.placed_s && race.placed_s < 100.0, "{race:?}");
}
