//! `ohm bench policies`: every policy on the same work in the simulator, sharing beside partitions, and their speed.

mod findings;
mod workloads;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use itertools::{Itertools, iproduct};
use ohm_cellstate::{did_you_mean, require};
use ohm_schedulers::PolicyName;

pub use self::findings::Findings;
use self::workloads::{BY_ARCHITECTURE, BY_POLICY, Workload};
use crate::backlog::{self, Size};
use crate::lab::{self, Case, Label};
use crate::race;
use crate::scenario::{Setting, with_settings};
use crate::sim::Plan;
use crate::trace::Trace;

const SPEED: &str = "speed";
const RACE: &str = "race";
const RACING_NODES: usize = 12_500;
/// The most tasks in a job, and how many tasks end between two rounds.
const PACES: [(u32, usize); 3] = [(19, 256), (1, 256), (19, 1)];
const ONE_SCHEDULER: &str = "scheduler.name=all scheduler.queues=['default'] trace.queues=['default']";

pub struct Settings {
    /// Where the public traces are, at any small depth.
    pub traces: Option<PathBuf>,
    /// The names of workloads, or their beginnings; none is all.
    pub only: Vec<String>,
    pub seeds: u64,
    /// Multiplies the queues, nodes and jobs of the test of speed, and the nodes of the race.
    pub scale: u32,
    pub duration: Duration,
}

/// A name, and the settings that make it.
type Variant = (String, String);

fn variants(workload: &Workload) -> Vec<Variant> {
    if BY_ARCHITECTURE.iter().any(|own| own.name == workload.name) {
        return ["shared", "partitioned"].map(|name| (name.into(), format!("architecture={name}"))).into();
    }
    let schedulers = if workload.files.is_empty() { "" } else { ONE_SCHEDULER };
    let of = |policy: PolicyName| (policy.to_string(), format!("{schedulers} scheduler.policy={policy}"));
    let (fair, settings) = of(PolicyName::default());
    let undelayed = (format!("{fair}, no delay"), format!("{settings} scheduler.delay_scheduling=false"));
    PolicyName::all().map(of).chain((workload.name == "locality").then_some(undelayed)).collect()
}

impl Settings {
    fn wants(&self, name: &str) -> bool {
        self.only.is_empty() || self.only.iter().any(|start| name.starts_with(&start.to_lowercase()))
    }

    fn workloads(&self) -> impl Iterator<Item = (&'static Workload, Option<Vec<PathBuf>>)> {
        let wanted = BY_POLICY.iter().chain(&BY_ARCHITECTURE).filter(|workload| self.wants(workload.name));
        wanted.map(|workload| (workload, workload.paths(self.traces.as_deref())))
    }

    fn seeds_of(&self, workload: &Workload) -> u64 {
        if workload.is_random { self.seeds } else { 1 }
    }

    fn timings(&self) -> impl Iterator<Item = (PolicyName, Size)> {
        let size = |(largest_job, ends_per_round)| {
            let [queues, nodes, waiting_jobs] = [1_000, 10_000, 100_000].map(|count| count * self.scale);
            Size { queues, nodes, waiting_jobs, largest_job, ends_per_round }
        };
        let all = iproduct!(PACES.map(size), PolicyName::all().collect_vec());
        all.map(|(size, policy)| (policy, size)).filter(|_| self.wants(SPEED))
    }

    /// How many runs and timings there are.
    pub fn steps(&self) -> u64 {
        let present = self.workloads().filter(|(_, paths)| paths.is_some());
        present.map(|(own, _)| variants(own).len() as u64 * self.seeds_of(own)).sum::<u64>()
            + self.timings().count() as u64
            + u64::from(self.wants(RACE))
    }

    fn check(&self) -> Result<()> {
        let names =
            || BY_POLICY.iter().chain(&BY_ARCHITECTURE).map(|workload| workload.name).chain([SPEED, RACE]);
        for start in &self.only {
            let is_known = names().any(|name| name.starts_with(&start.to_lowercase()));
            require!(
                is_known,
                "--only",
                "{start:?} is none of {}{}",
                names().join(", "),
                did_you_mean(start, names())
            );
        }
        require!(self.traces.as_ref().is_none_or(|dir| dir.is_dir()), "--traces", "is not a directory");
        for (workload, _) in self.workloads().filter(|(_, paths)| paths.is_none()) {
            let is_named = self.only.iter().any(|name| name.eq_ignore_ascii_case(workload.name));
            require!(!is_named, "--traces", "must name a directory with {}", workload.files.join(" and "));
        }
        Ok(())
    }
}

pub fn run(settings: &Settings, advance: &(dyn Fn(f64) + Sync)) -> Result<Findings> {
    settings.check()?;
    let time = |(policy, size)| backlog::run(policy, size, settings.duration).inspect(|_| advance(1.0));
    // First, while the machine is quiet.
    let mut findings =
        Findings { speeds: settings.timings().map(time).try_collect()?, ..Findings::default() };
    if settings.wants(RACE) {
        findings.race = Some(race::run(RACING_NODES * settings.scale as usize)?);
        advance(1.0);
    }
    for (workload, paths) in settings.workloads() {
        let Some(paths) = paths else {
            findings.left_out.insert(workload.name, workload.files);
            continue;
        };
        let trace = (!paths.is_empty()).then(|| Trace::load(&paths, None)).transpose()?;
        let case = |(name, own): Variant| {
            let words = workload.settings.split_whitespace().chain(own.split_whitespace());
            let set: Vec<Setting> = words.map(str::parse).try_collect().map_err(anyhow::Error::msg)?;
            let plan =
                Plan::new(with_settings(workload.scenario.parse()?, &set)?.validate()?, trace.as_ref())?;
            let trace = trace.as_ref().map(|trace| trace.name.clone());
            anyhow::Ok(Case { label: Label { scenario: name, trace, set, settings: Vec::new() }, plan })
        };
        let cases: Vec<_> = variants(workload).into_iter().map(case).try_collect()?;
        findings.studies.push((workload, lab::run(&cases, settings.seeds_of(workload), advance)?));
    }
    Ok(findings)
}
