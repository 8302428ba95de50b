//! Benchmarks that run fixed workloads in the simulator, each in several variants.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use itertools::Itertools;
use maud::{Markup, html};
use ohm_cellstate::{did_you_mean, require};
use serde::Serialize;

use crate::lab::{self, Case, Label, Outcome, Run};
use crate::report::{Table, Unit};
use crate::scenario::{Setting, with_settings};
use crate::sim::{Plan, RunResult};
use crate::trace::Trace;

/// So deep under the directory that was given.
const DEEPEST: usize = 3;

pub(crate) struct Workload {
    pub name: &'static str,
    pub text: &'static str,
    pub scenario: &'static str,
    pub settings: &'static str,
    /// The names of a public trace's files.
    pub files: &'static [&'static str],
    /// Whether its result depends on the seed.
    pub is_random: bool,
}

pub(crate) const TRACE: Workload =
    Workload { name: "", text: "", scenario: "", settings: "", files: &[], is_random: false };
pub(crate) const SHAPED: Workload = Workload { is_random: true, ..TRACE };
pub(crate) const YAHOO: &[&str] = &["YH1_sub.tr.gz"];
pub(crate) const STRAGGLERS: Workload = Workload {
    name: "stragglers",
    scenario: include_str!("../scenarios/stragglers.toml"),
    files: YAHOO,
    ..SHAPED
};
pub(crate) const RUMEN: Workload = Workload {
    name: "rumen",
    scenario: include_str!("../scenarios/rumen.toml"),
    files: &["19-jobs.trace.json.gz", "19-jobs.topology.json.gz"],
    ..SHAPED
};

/// A name, and the settings that make it.
pub(crate) type Variant = (String, String);

/// A benchmark's workloads, and the names of its other parts.
pub(crate) struct Syllabus {
    pub workloads: &'static [&'static [Workload]],
    pub variants: fn(&Workload) -> Vec<Variant>,
    pub others: &'static [&'static str],
}

/// Which parts of a benchmark to run.
pub struct Selection {
    /// Where the public traces are, at any small depth.
    pub traces: Option<PathBuf>,
    /// The names of parts, or their beginnings; none is all.
    pub only: Vec<String>,
    pub seeds: u64,
}

impl Selection {
    pub(crate) fn wants(&self, name: &str) -> bool {
        self.only.is_empty() || self.only.iter().any(|start| name.starts_with(&start.to_lowercase()))
    }

    /// Each with its files, unless one is missing.
    fn workloads(
        &self,
        syllabus: &Syllabus,
    ) -> impl Iterator<Item = (&'static Workload, Option<Vec<PathBuf>>)> {
        let wanted =
            syllabus.workloads.iter().copied().flatten().filter(|workload| self.wants(workload.name));
        let path = |name: &&str| find(self.traces.as_deref()?, name, DEEPEST);
        wanted.map(move |workload| (workload, workload.files.iter().map(path).collect()))
    }

    fn seeds_of(&self, workload: &Workload) -> u64 {
        if workload.is_random { self.seeds } else { 1 }
    }

    pub(crate) fn runs(&self, syllabus: &Syllabus) -> u64 {
        let present = self.workloads(syllabus).filter(|(_, paths)| paths.is_some());
        present.map(|(own, _)| (syllabus.variants)(own).len() as u64 * self.seeds_of(own)).sum()
    }

    pub(crate) fn check(&self, syllabus: &Syllabus) -> Result<()> {
        let workloads = || syllabus.workloads.iter().copied().flatten().map(|workload| workload.name);
        let names = || workloads().chain(syllabus.others.iter().copied());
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
        for (workload, _) in self.workloads(syllabus).filter(|(_, paths)| paths.is_none()) {
            let is_named = self.only.iter().any(|name| name.eq_ignore_ascii_case(workload.name));
            require!(!is_named, "--traces", "must name a directory with {}", workload.files.join(" and "));
        }
        Ok(())
    }

    pub(crate) fn run(&self, syllabus: &Syllabus, advance: &(dyn Fn(f64) + Sync)) -> Result<Studies> {
        let mut studies = Studies::default();
        for (workload, paths) in self.workloads(syllabus) {
            let Some(paths) = paths else {
                studies.left_out.insert(workload.name, workload.files);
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
            let cases: Vec<_> = (syllabus.variants)(workload).into_iter().map(case).try_collect()?;
            studies
                .done
                .push(Study { workload, outcomes: lab::run(&cases, self.seeds_of(workload), advance)? });
        }
        Ok(studies)
    }
}

fn find(dir: &Path, name: &str, depth: usize) -> Option<PathBuf> {
    Some(dir.join(name)).filter(|path| path.exists()).or_else(|| {
        let depth = depth.checked_sub(1)?;
        dir.read_dir().ok()?.flatten().filter_map(|entry| find(&entry.path(), name, depth)).min()
    })
}

/// With 1 if more is better, -1 if less is, and 0 if neither.
pub(crate) type Column = (&'static str, Unit, f64, fn(&RunResult) -> Option<f64>);

pub(crate) struct Study {
    pub workload: &'static Workload,
    pub outcomes: Vec<Outcome>,
}

impl Study {
    fn method(&self) -> String {
        match self.outcomes[0].runs.len() {
            1 => "simulated".into(),
            seeds => format!("simulated; mean of {seeds} seeds"),
        }
    }

    pub fn title(&self) -> String {
        format!("{} ({})", self.workload.name, self.method())
    }

    pub fn heading(&self) -> Markup {
        html! {
            h2 { (self.workload.name) " " span.tag { (self.method()) } }
            p { (self.workload.text) }
        }
    }

    /// A star marks the best of a column, unless all are alike.
    pub fn table(&self, variant: &str, columns: &[Column]) -> Table {
        let cell = |outcome: &Outcome, (_, unit, sense, figure): &Column| {
            let own = unit.or_dash(outcome.mean(figure));
            let all = || self.outcomes.iter().filter_map(|other| other.mean(figure));
            let best = unit.or_dash(all().max_by(|a, b| (a * sense).total_cmp(&(b * sense))));
            let is_best = *sense != 0.0 && own == best && !all().map(|figure| unit.show(figure)).all_equal();
            if is_best { format!("* {own}") } else { own }
        };
        let row = |outcome: &Outcome| {
            [outcome.label.scenario.clone()]
                .into_iter()
                .chain(columns.iter().map(|column| cell(outcome, column)))
                .collect()
        };
        Table::new(
            [variant].into_iter().chain(columns.iter().map(|column| column.0)),
            self.outcomes.iter().map(row),
        )
    }
}

/// For each workload that did not run, the files that it needs.
type LeftOut = BTreeMap<&'static str, &'static [&'static str]>;

#[derive(Default)]
pub(crate) struct Studies {
    pub done: Vec<Study>,
    left_out: LeftOut,
}

#[derive(Serialize)]
pub(crate) struct Simulated<'a> {
    simulated: BTreeMap<&'static str, Vec<Run<'a>>>,
    left_out: &'a LeftOut,
}

impl Studies {
    pub fn document(&self) -> Simulated<'_> {
        let simulated =
            self.done.iter().map(|study| (study.workload.name, lab::runs(&study.outcomes))).collect();
        Simulated { simulated, left_out: &self.left_out }
    }

    pub fn notes(&self) -> Vec<String> {
        let missing = format!(
            "Left out, since --traces names no directory with their files: {}.",
            self.left_out.keys().join(", ")
        );
        let notes =
            [(!self.done.is_empty(), "A star marks the best.".into()), (!self.left_out.is_empty(), missing)];
        notes.into_iter().filter_map(|(applies, note)| applies.then_some(note)).collect()
    }
}
