//! `ohm bench policies`: every policy on the same work in the simulator, sharing beside partitions, and their speed.

mod findings;
mod workloads;

use std::time::Duration;

use anyhow::Result;
use itertools::{Itertools, iproduct};
use ohm_schedulers::PolicyName;

pub use self::findings::Findings;
use self::workloads::{BY_ARCHITECTURE, BY_POLICY};
use crate::backlog::{self, Size};
use crate::race;
use crate::study::{Selection, Syllabus, Variant, Workload};

const SPEED: &str = "speed";
const RACE: &str = "race";
const RACING_NODES: usize = 12_500;
/// The most tasks in a job, and how many tasks end between two rounds.
const PACES: [(u32, usize); 3] = [(19, 256), (1, 256), (19, 1)];
const ONE_SCHEDULER: &str = "scheduler.name=all scheduler.queues=['default'] trace.queues=['default']";

pub struct Settings {
    pub selection: Selection,
    /// Multiplies the queues, nodes and jobs of the test of speed, and the nodes of the race.
    pub scale: u32,
    pub duration: Duration,
}

const SYLLABUS: Syllabus =
    Syllabus { workloads: &[&BY_POLICY, &BY_ARCHITECTURE], variants, others: &[SPEED, RACE] };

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
    fn timings(&self) -> impl Iterator<Item = (PolicyName, Size)> {
        let size = |(largest_job, ends_per_round)| {
            let [queues, nodes, waiting_jobs] = [1_000, 10_000, 100_000].map(|count| count * self.scale);
            Size { queues, nodes, waiting_jobs, largest_job, ends_per_round }
        };
        let all = iproduct!(PACES.map(size), PolicyName::all().collect_vec());
        all.map(|(size, policy)| (policy, size)).filter(|_| self.selection.wants(SPEED))
    }

    /// How many runs and timings there are.
    pub fn steps(&self) -> u64 {
        self.selection.runs(&SYLLABUS) + self.timings().count() as u64 + u64::from(self.selection.wants(RACE))
    }
}

pub fn run(settings: &Settings, advance: &(dyn Fn(f64) + Sync)) -> Result<Findings> {
    let selection = &settings.selection;
    selection.check(&SYLLABUS)?;
    let time = |(policy, size)| backlog::run(policy, size, settings.duration).inspect(|_| advance(1.0));
    // First, while the machine is quiet.
    let speeds = settings.timings().map(time).try_collect()?;
    let race = || race::run(RACING_NODES * settings.scale as usize).inspect(|_| advance(1.0));
    let race = selection.wants(RACE).then(race).transpose()?;
    Ok(Findings { speeds, race, studies: selection.run(&SYLLABUS, advance)? })
}
