//! Runs several cases side by side, each with several seeds, on all cores.

use anyhow::Result;
use itertools::Itertools;
use ohm_cellstate::{Invalid, require};
use rayon::prelude::*;
use serde::{Serialize, Serializer};

use crate::scenario::{Setting, Sweep};
use crate::sim::{Observers, Plan, RunResult};

pub const MOST_RUNS: usize = 10_000;

/// What tells a case from the others.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Label {
    pub scenario: String,
    pub trace: Option<String>,
    /// What all the cases have in place of their scenario's settings.
    #[serde(serialize_with = "as_map")]
    pub set: Vec<Setting>,
    /// The values that the swept keys have in it.
    #[serde(serialize_with = "as_map")]
    pub settings: Vec<Setting>,
}

fn as_map<S: Serializer>(settings: &[Setting], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(settings.iter().map(|setting| (&setting.key, &setting.value)))
}

pub struct Case<'a> {
    pub label: Label,
    pub plan: Plan<'a>,
}

/// A case's results, one for each seed.
#[derive(Clone, Debug)]
pub struct Outcome {
    pub label: Label,
    pub runs: Vec<RunResult>,
}

/// One run as JSON shows it.
#[derive(Serialize)]
pub struct Run<'a> {
    #[serde(flatten)]
    pub label: &'a Label,
    #[serde(flatten)]
    pub result: &'a RunResult,
}

/// A figure over the seeds.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Spread {
    pub mean: f64,
    pub least: f64,
    pub most: f64,
}

impl Outcome {
    pub fn spread<F: Into<Option<f64>>>(&self, figure: impl Fn(&RunResult) -> F) -> Option<Spread> {
        let figures: Vec<f64> = self.runs.iter().filter_map(|run| figure(run).into()).collect();
        let (least, most) = figures.iter().copied().minmax().into_option()?;
        Some(Spread { mean: figures.iter().sum::<f64>() / figures.len() as f64, least, most })
    }

    pub fn mean<F: Into<Option<f64>>>(&self, figure: impl Fn(&RunResult) -> F) -> Option<f64> {
        self.spread(figure).map(|spread| spread.mean)
    }
}

pub fn runs(outcomes: &[Outcome]) -> Vec<Run<'_>> {
    outcomes
        .iter()
        .flat_map(|Outcome { label, runs }| runs.iter().map(move |result| Run { label, result }))
        .collect()
}

/// Every combination of the sweeps' values, the last sweep changing fastest.
pub fn combinations(sweeps: &[Sweep], runs_of_each: usize) -> Result<Vec<Vec<Setting>>, Invalid> {
    let runs = sweeps.iter().fold(runs_of_each, |runs, sweep| runs.saturating_mul(sweep.0.len()));
    require!(runs <= MOST_RUNS, "the sweep", "has {runs} runs, which is over the limit of {MOST_RUNS}");
    if let Some(key) = sweeps.iter().map(|sweep| &sweep.0[0].key).duplicates().next() {
        return Err(Invalid::new(key, "is swept twice; list all its values in one sweep"));
    }
    Ok(sweeps.iter().map(|sweep| sweep.0.clone()).multi_cartesian_product().collect())
}

/// Each case runs with `seeds` seeds, from its own up. `advance` is told of every further part of a run that is done.
pub fn run(cases: &[Case<'_>], seeds: u64, advance: &(dyn Fn(f64) + Sync)) -> Result<Vec<Outcome>> {
    let run = |plan: &Plan<'_>, turn: u64| {
        let progress = Some(advance as &dyn Fn(f64));
        plan.run(plan.seed().wrapping_add(turn), Observers { progress, ..Observers::default() })
    };
    let outcome = |Case { label, plan }: &Case<'_>| {
        let runs = (0..seeds).into_par_iter().map(|turn| run(plan, turn)).collect::<Result<_>>()?;
        Ok(Outcome { label: label.clone(), runs })
    };
    cases.par_iter().with_max_len(1).map(outcome).collect()
}
