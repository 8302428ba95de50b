use std::path::PathBuf;

use ohm_bench::scenario::with_settings;
use ohm_bench::sim::{Observers, Plan, RunResult, SchedulerResult};
use ohm_bench::trace::Trace;
use serde::Deserialize;

pub const W1: &str = include_str!("../../../examples/scenarios/w1.toml");
pub const W2: &str = include_str!("../../../examples/scenarios/w2.toml");
pub const PLAIN: &str = "scheduler.placement=random scheduler.avoid_conflicts=false";

#[derive(Debug, Deserialize)]
pub struct Attempt {
    pub job: String,
    pub stage: String,
    pub task: u32,
    pub attempt: u32,
    pub queue: String,
    pub node: String,
    pub cpu: i64,
    pub memory: i64,
    pub submit: f64,
    pub start: f64,
    pub end: Option<f64>,
    pub speculative: bool,
    pub outcome: String,
}

/// `settings` are separated by spaces.
pub fn plan<'a>(scenario: &str, settings: &str, trace: Option<&'a Trace>) -> Result<Plan<'a>, String> {
    let settings: Vec<_> = settings.split_whitespace().map(|setting| setting.parse().unwrap()).collect();
    let scenario = with_settings(scenario.parse().unwrap(), &settings).and_then(|file| file.validate());
    scenario.and_then(|scenario| Plan::new(scenario, trace)).map_err(|fault| fault.to_string())
}

pub fn run(scenario: &str, settings: &str, seed: u64) -> RunResult {
    plan(scenario, settings, None).unwrap().run(seed, Observers::default()).unwrap()
}

/// Recounts the cell after every step. The attempts come in the order of their starts.
pub fn follow(scenario: &str, settings: &str, trace: Option<&Trace>) -> (RunResult, Vec<Attempt>) {
    let (plan, mut csv) = (plan(scenario, settings, trace).unwrap(), Vec::new());
    let observers = Observers { attempts: Some(Box::new(&mut csv)), checks_invariants: true, progress: None };
    let result = plan.run(plan.seed(), observers).unwrap();
    let mut attempts: Vec<Attempt> =
        csv::Reader::from_reader(&csv[..]).deserialize().map(Result::unwrap).collect();
    attempts.sort_by(|a, b| a.start.total_cmp(&b.start));
    (result, attempts)
}

/// Each attempt as `job start-end`, with its outcome unless it succeeded.
pub fn timeline(scenario: &str) -> Vec<String> {
    let line = |attempt: Attempt| {
        let end = attempt.end.map_or(String::new(), |end| end.to_string());
        format!("{} {}-{end} {}", attempt.job, attempt.start, attempt.outcome).replace(" succeeded", "")
    };
    follow(scenario, "", None).1.into_iter().map(line).collect()
}

pub fn scheduler<'a>(result: &'a RunResult, name: &str) -> &'a SchedulerResult {
    result.schedulers.iter().find(|scheduler| *scheduler.name == *name).unwrap()
}

/// The error names each file without its directory.
pub fn load(files: &[(&str, &[u8])]) -> Result<Trace, String> {
    let dir = tempfile::tempdir().unwrap();
    let write = |(name, bytes): &(&str, &[u8])| {
        std::fs::write(dir.path().join(name), bytes).unwrap();
        dir.path().join(name)
    };
    let paths: Vec<PathBuf> = files.iter().map(write).collect();
    Trace::load(&paths, None)
        .map_err(|error| error.to_string().replace(&format!("{}/", dir.path().display()), ""))
}

#[track_caller]
pub fn assert_near(figure: f64, expected: f64, tolerance: f64) {
    assert!(
        (figure - expected).abs() <= tolerance * expected,
        "{figure} is not within {tolerance} of {expected}"
    );
}
