//! `ohm bench speculation`: ohm's backups beside other systems' in the simulator, and the cost of a pass.

pub mod baselines;
mod findings;
mod passes;

use anyhow::Result;
use itertools::Itertools;
use strum::VariantArray;

use self::baselines::Baseline;
pub use self::findings::Findings;
use crate::study::{RUMEN, SHAPED, STRAGGLERS, Selection, Syllabus, Variant, Workload};

const PASS: &str = "pass";
const SOUND: &str = "spell.share=0";
const SILENT: &str = "signals.progress=false signals.bytes=false";

const WORKLOADS: [Workload; 7] = [
    Workload {
        name: "generated",
        text: "Generated jobs whose tasks are all as long, on nodes of which some are always slow and others at times.",
        scenario: include_str!("../../scenarios/slow-nodes.toml"),
        ..SHAPED
    },
    Workload {
        text: "Yahoo's jobs, with some skewed tasks, on nodes of which some are always slow and others at times.",
        ..STRAGGLERS
    },
    Workload { text: "A Hadoop cluster's own jobs and hosts, with the same slow nodes.", ..RUMEN },
    Workload {
        name: "sound-stragglers",
        text: "Stragglers with no slow node, so every backup is a mistake.",
        settings: SOUND,
        ..STRAGGLERS
    },
    Workload { name: "sound-rumen", text: "Rumen with no slow node.", settings: SOUND, ..RUMEN },
    Workload {
        name: "silent-stragglers",
        text: "Stragglers with tasks that report no progress and move no bytes. Of the baselines, only Spark needs neither.",
        settings: SILENT,
        ..STRAGGLERS
    },
    Workload { name: "silent-rumen", text: "Rumen with such tasks.", settings: SILENT, ..RUMEN },
];

const SYLLABUS: Syllabus = Syllabus { workloads: &[&WORKLOADS], variants, others: &[PASS] };

/// Ohm's own comes first.
fn variants(workload: &Workload) -> Vec<Variant> {
    let own = [
        ("ohm", ""),
        ("ohm, no node set aside", "speculation.set_aside=0"),
        ("none", "speculation.enabled=false"),
    ];
    let own =
        own.into_iter().filter(|(_, settings)| workload.settings != SOUND || !settings.contains("set_aside"));
    let can_run = |baseline: &&Baseline| {
        workload.settings != SILENT || matches!(baseline, Baseline::Spark3 | Baseline::Spark4)
    };
    let baselines = Baseline::VARIANTS
        .iter()
        .filter(can_run)
        .map(|baseline| (baseline.to_string(), format!("baseline={baseline}")));
    own.map(|(name, settings)| (name.into(), settings.into())).chain(baselines).collect()
}

pub struct Settings {
    pub selection: Selection,
    /// The tasks that a timed pass is over.
    pub tasks: u32,
    /// How many passes are timed for each size of job.
    pub passes: u32,
}

impl Settings {
    /// The tasks in each job of a timing.
    fn sizes(&self) -> impl Iterator<Item = u32> {
        [1, 20, self.tasks].into_iter().filter(|_| self.selection.wants(PASS))
    }

    /// How many runs and timings there are.
    pub fn steps(&self) -> u64 {
        self.selection.runs(&SYLLABUS) + self.sizes().count() as u64
    }
}

pub fn run(settings: &Settings, advance: &(dyn Fn(f64) + Sync)) -> Result<Findings> {
    settings.selection.check(&SYLLABUS)?;
    let time = |job| passes::run(settings.tasks, job, settings.passes).inspect(|_| advance(1.0));
    // First, while the machine is quiet.
    let passes = settings.sizes().map(time).try_collect()?;
    Ok(Findings { passes, studies: settings.selection.run(&SYLLABUS, advance)? })
}
