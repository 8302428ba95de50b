//! `ohm bench conflicts`: how often schedulers lose races, in the simulator and between real threads.

use std::time::Duration;

use anyhow::Result;
use itertools::{Itertools, iproduct};
use maud::html;
use ohm_cellstate::Span;
use serde::Serialize;

use crate::commit;
use crate::lab::{self, Case, Label, Outcome, Run};
use crate::report::{self, Chart, Series, Table, Unit};
use crate::scenario::{Setting, with_settings};
use crate::sim::{Plan, SchedulerResult};

const W1: &str = include_str!("../scenarios/w1.toml");
const W2: &str = include_str!("../scenarios/w2.toml");
const SCHEDULERS: [&str; 2] = ["Batch", "Service"];
const BATCH: usize = 0;
const SERVICE: usize = 1;

const PLAIN: &str = "scheduler.placement=random scheduler.avoid_conflicts=false";
/// Each way of scheduling, with the settings that make it. The partitions are in proportion to the two loads.
const OHM_AND_OMEGA: [(&str, &[&str]); 2] = [("ohm", &[]), ("plain Omega", &[PLAIN])];
const BASELINES: [(&str, &[&str]); 4] = [
    ("single-path", &[PLAIN, "architecture=single-path"]),
    ("multi-path", &[PLAIN, "architecture=multi-path"]),
    ("offers", &[PLAIN, "architecture=offers"]),
    (
        "partitioned",
        &[PLAIN, "architecture=partitioned scheduler.batch.partition=72 scheduler.service.partition=28"],
    ),
];
const MODES: [(&str, &[&str]); 4] = [
    ("fine, incremental", &[PLAIN]),
    ("fine, all-or-nothing", &[PLAIN, "scheduler.commit=all-or-nothing"]),
    ("coarse, incremental", &[PLAIN, "scheduler.detection=coarse"]),
    ("coarse, all-or-nothing", &[PLAIN, "scheduler.detection=coarse scheduler.commit=all-or-nothing"]),
];
const THINK: &str = "scheduler.service.think_job";
const THREADS: &str = "scheduler.batch.threads";

/// What Google's simulator gives, as means of three runs: a case, and its scheduler's conflict fraction and busyness.
const GOOGLE: [(&str, &str, f64, f64); 15] = [
    ("fine, incremental", "0.1s", 0.027, 0.008),
    ("fine, incremental", "1s", 0.13, 0.062),
    ("fine, incremental", "5s", 0.48, 0.39),
    ("fine, all-or-nothing", "0.1s", 0.029, 0.008),
    ("fine, all-or-nothing", "1s", 0.17, 0.064),
    ("fine, all-or-nothing", "5s", 1.20, 0.58),
    ("coarse, incremental", "0.1s", 0.042, 0.008),
    ("coarse, incremental", "1s", 0.23, 0.067),
    ("coarse, incremental", "5s", 0.82, 0.48),
    ("coarse, all-or-nothing", "0.1s", 0.048, 0.009),
    ("coarse, all-or-nothing", "1s", 0.33, 0.073),
    ("coarse, all-or-nothing", "5s", 2.91, 0.98),
    ("plain Omega", "2", 0.17, 0.89),
    ("plain Omega", "8", 0.25, 0.23),
    ("plain Omega", "32", 0.26, 0.058),
];

const RACING_NODES: u32 = 2000;
const RACING_THREADS: [u16; 3] = [2, 6, 32];
const RACING_FULLNESS: [u8; 2] = [80, 93];

struct Study {
    id: &'static str,
    title: &'static str,
    text: &'static str,
    scenario: &'static str,
    variants: Vec<(&'static str, &'static [&'static str])>,
    key: &'static str,
    key_name: &'static str,
    values: &'static [&'static str],
    /// The scheduler whose conflicts are of interest.
    subject: usize,
}

fn studies() -> [Study; 5] {
    let study = Study {
        id: "think_time",
        title: "A slow scheduler beside a quick one",
        text: "W1, with services taking longer and longer to decide, under each architecture. \
            The batch jobs' wait shows which of them make a quick scheduler wait for a slow one.",
        scenario: W1,
        variants: [&OHM_AND_OMEGA[..], &BASELINES].concat(),
        key: THINK,
        key_name: "Service think time",
        values: &["0.1s", "0.3s", "1s", "5s", "10s"],
        subject: SERVICE,
    };
    let ours = || OHM_AND_OMEGA.to_vec();
    [
        Study { variants: study.variants.clone(), ..study },
        Study {
            id: "load",
            title: "A fuller cell",
            text: "W1 with a service think time of 5 s, and all jobs arriving faster.",
            variants: ours(),
            key: "load",
            key_name: "Load",
            values: &["0.7", "1", "1.2", "1.35"],
            ..study
        },
        Study {
            id: "threads",
            title: "More schedulers",
            text: "W2, with its batch jobs dealt to more and more threads.",
            scenario: W2,
            variants: ours(),
            key: THREADS,
            key_name: "Batch threads",
            values: &["2", "4", "8", "16", "32"],
            subject: BATCH,
        },
        Study {
            id: "threads_under_load",
            title: "Many schedulers in a fuller cell",
            text: "W2 with 32 threads, and all jobs arriving faster.",
            scenario: W2,
            variants: ours(),
            key: "load",
            key_name: "Load",
            values: &["1.2", "1.35", "1.5"],
            subject: BATCH,
        },
        Study {
            id: "modes",
            title: "Detection and commit",
            text: "W1 under plain Omega, with each way of detecting a conflict and of committing.",
            variants: MODES.to_vec(),
            values: &["0.1s", "1s", "5s"],
            ..study
        },
    ]
}

pub struct Settings {
    pub seeds: u64,
    /// In place of the workloads' own lengths, for a quick look.
    pub until: Option<Span>,
    /// Of each race between real threads.
    pub race: Duration,
}

pub struct Findings {
    studies: Vec<(Study, Vec<Outcome>)>,
    races: Vec<commit::Measured>,
    cores: usize,
    seeds: u64,
    has_full_length: bool,
}

/// Keeps what virtual time gave apart from what real threads did.
#[derive(Serialize)]
pub struct Document<'a> {
    simulated: std::collections::BTreeMap<&'static str, Vec<Run<'a>>>,
    measured: &'a [commit::Measured],
    cores: usize,
}

impl Settings {
    /// How many runs and races there are.
    pub fn steps(&self) -> u64 {
        let cases: usize = studies().iter().map(|study| study.variants.len() * study.values.len()).sum();
        cases as u64 * self.seeds + (2 * RACING_THREADS.len() * RACING_FULLNESS.len()) as u64
    }
}

pub fn run(settings: &Settings, advance: &(dyn Fn(f64) + Sync)) -> Result<Findings> {
    let simulate = |study: Study| {
        let case = |((name, variant), value): (&(&str, &[&str]), &&str)| {
            let swept = Setting::new(study.key, value);
            let words = variant.iter().flat_map(|words| words.split(' '));
            let mut all: Vec<Setting> = words.map(str::parse).try_collect().map_err(anyhow::Error::msg)?;
            all.extend(settings.until.map(|until| Setting::new("until", until.as_secs_f64())));
            all.push(swept.clone());
            let plan = Plan::new(with_settings(study.scenario.parse()?, &all)?.validate()?, None)?;
            anyhow::Ok(Case {
                label: Label { scenario: name.to_string(), settings: vec![swept], ..Label::default() },
                plan,
            })
        };
        let cases: Vec<_> = iproduct!(&study.variants, study.values).map(case).try_collect()?;
        anyhow::Ok((study, lab::run(&cases, settings.seeds, advance)?))
    };
    let race = |(fullness_percent, is_plain_omega, threads)| {
        let (nodes, duration) = (RACING_NODES, settings.race);
        commit::run(commit::Settings { nodes, threads, duration, seed: 1, fullness_percent, is_plain_omega })
            .inspect(|_| advance(1.0))
    };
    Ok(Findings {
        // First, while the machine is quiet.
        races: iproduct!(RACING_FULLNESS, [false, true], RACING_THREADS).map(race).try_collect()?,
        studies: studies().into_iter().map(simulate).try_collect()?,
        cores: std::thread::available_parallelism()?.get(),
        seeds: settings.seeds,
        has_full_length: settings.until.is_none(),
    })
}

impl Findings {
    pub fn document(&self) -> Document<'_> {
        let simulated =
            self.studies.iter().map(|(study, outcomes)| (study.id, lab::runs(outcomes))).collect();
        Document { simulated, measured: &self.races, cores: self.cores }
    }

    /// Each with a title that says whether it is simulated or measured.
    pub fn tables(&self) -> Vec<(String, Table)> {
        let simulated = self.studies.iter().map(|(study, outcomes)| {
            (
                format!("{} (simulated; mean of {} seeds)", study.title, self.seeds),
                self.study_table(study, outcomes),
            )
        });
        [(format!("In short (simulated; mean of {} seeds)", self.seeds), self.summary())]
            .into_iter()
            .chain(simulated)
            .chain([(format!("Real threads (measured on {} cores)", self.cores), self.race_table())])
            .collect()
    }

    /// ohm beside plain Omega, at each workload's usual load and at the highest.
    fn summary(&self) -> Table {
        let cases = [
            ("W1", "load", "1"),
            ("W1", "load", "1.35"),
            ("W2", "threads", "32"),
            ("W2", "threads_under_load", "1.5"),
        ];
        let row = |((workload, id, value), (variant, _)): ((&str, &str, &str), (&str, _))| {
            let (study, outcomes) = self.studies.iter().find(|(study, _)| study.id == id)?;
            let outcome = outcomes.iter().find(|outcome| {
                (&*outcome.label.scenario, &*outcome.label.settings[0].value) == (variant, value)
            })?;
            Some(vec![
                format!("{workload}, {}", SCHEDULERS[study.subject].to_lowercase()),
                Unit::Percent.or_dash(outcome.mean(|run| run.cpu_utilization)),
                variant.into(),
                shown(outcome, study.subject, Unit::Number, |own| own.conflict_fraction),
                shown(outcome, study.subject, Unit::Number, |own| own.contended_fraction),
                shown(outcome, BATCH, Unit::Seconds, |own| own.mean_task_wait_s),
                shown(outcome, SERVICE, Unit::Seconds, |own| own.mean_task_wait_s),
            ])
        };
        let headings = [
            "Workload, scheduler",
            ">CPU",
            "Scheduling",
            ">Conflict fraction",
            ">Contended",
            ">Batch task wait",
            ">Service task wait",
        ];
        Table::new(headings, iproduct!(cases, OHM_AND_OMEGA).filter_map(row))
    }

    fn study_table(&self, study: &Study, outcomes: &[Outcome]) -> Table {
        let row = |outcome: &Outcome| {
            let (variant, value) = (&outcome.label.scenario, &outcome.label.settings[0].value);
            let of = |at, unit, figure| shown(outcome, at, unit, figure);
            let google =
                GOOGLE.iter().find(|case| (case.0, case.1) == (variant, value) && self.has_full_length);
            vec![
                variant.clone(),
                value.clone(),
                of(study.subject, Unit::Number, |own| own.conflict_fraction),
                Unit::Number.or_dash(google.map(|case| case.2)),
                of(study.subject, Unit::Number, |own| own.contended_fraction),
                of(study.subject, Unit::Percent, |own| own.busyness),
                Unit::Percent.or_dash(google.map(|case| case.3)),
                of(BATCH, Unit::Seconds, |own| own.mean_decision_wait_s),
                of(BATCH, Unit::Seconds, |own| own.mean_task_wait_s),
                of(SERVICE, Unit::Seconds, |own| own.mean_task_wait_s),
                Unit::Percent.or_dash(outcome.mean(|run| run.cpu_utilization)),
            ]
        };
        let subject = SCHEDULERS[study.subject];
        let (key, conflicts, busy) =
            (format!(">{}", study.key_name), format!(">{subject} conflicts"), format!(">{subject} busyness"));
        let headings = ["Scheduling", &key, &conflicts, ">Google's", ">Contended", &busy, ">Google's"];
        let waits = [">Batch decision wait", ">Batch task wait", ">Service task wait", ">CPU"];
        Table::new(headings.into_iter().chain(waits), outcomes.iter().map(row))
    }

    fn race_table(&self) -> Table {
        let row = |race: &commit::Measured| {
            let counts = [race.threads.into(), race.transactions, race.placements_per_s]
                .map(|count| Unit::Count.show(count as f64));
            let fractions =
                [race.conflict_fraction, race.contended_fraction].map(|fraction| Unit::Number.show(fraction));
            [&[variant(race).into(), Unit::Percent.show(race.cpu_utilization)][..], &counts, &fractions]
                .concat()
        };
        let headings = [
            "Scheduling",
            ">CPU",
            ">Threads",
            ">Transactions",
            ">Placements/s",
            ">Conflict fraction",
            ">Contended",
        ];
        Table::new(headings, self.races.iter().map(row))
    }

    pub fn report(&self) -> String {
        let race_chart = |title, y_unit, figure: fn(&commit::Measured) -> f64| {
            let series = self.races.chunks(RACING_THREADS.len()).map(|races| {
                let name = format!("{}, {:.0}% full", variant(&races[0]), 100.0 * races[0].cpu_utilization);
                Series::exact(name, races.iter().map(|race| (race.threads.into(), figure(race))))
            });
            let x_marks =
                RACING_THREADS.iter().map(|threads| (f64::from(*threads), threads.to_string())).collect();
            Chart { title, x_name: "threads", x_unit: Unit::Count, x_marks, y_unit, series: series.collect() }
        };
        let (_, by_think_time) = &self.studies[0];
        let at_5s = by_think_time
            .iter()
            .filter(|outcome| outcome.label.settings[0].value == "5s")
            .take(OHM_AND_OMEGA.len());
        let body = html! {
            p { "How often schedulers that share one cell lose a race for a node, and what that costs. "
                "The conflict fraction is the number of transactions that lost a claim for each that lost none; "
                "contended counts a claim that a fallback rescued as lost too. "
                "Plain Omega places at random and does nothing to avoid conflicts." }
            p { "W1 has 1,000 nodes, a batch job every second and a service every 20 s, each kind with a scheduler of its own. "
                "W2 has eight times as many batch jobs, each an eighth as long. Simulated figures are means of " (self.seeds)
                " seeds, and a bar in a plot is their range. Those headed Google's were measured on Google's own Omega simulator." }
            h2 { "In short " span.tag { "simulated" } }
            (self.summary())
            @for (study, outcomes) in &self.studies {
                h2 { (study.title) " " span.tag { "simulated" } }
                p { (study.text) }
                (report::sweep_plots(outcomes, 0, study.key_name))
                details open[outcomes.len() <= 12] { summary { "Figures" } (self.study_table(study, outcomes)) }
            }
            h2 { "Who lost to whom, and where " span.tag { "simulated" } }
            p { "W1 with a service think time of 5 s, and the first seed." }
            @for outcome in at_5s { h3 { (outcome.label.scenario) } (report::details(&outcome.runs[0])) }
            h2 { "Real threads " span.tag.measured { "measured" } }
            p { "Threads race in real time for " (Unit::Count.show(RACING_NODES.into())) " nodes in memory, with no think time but their own. "
                "This machine has " (self.cores) " cores, so no more threads than that run at once." }
            div.plots {
                (race_chart("Conflict fraction", Unit::Number, |race| race.conflict_fraction))
                (race_chart("Contended fraction", Unit::Number, |race| race.contended_fraction))
                (race_chart("Million placements a second", Unit::Number, |race| race.placements_per_s as f64 / 1e6))
            }
            (self.race_table())
        };
        report::page("ohm bench conflicts", body)
    }
}

fn shown(outcome: &Outcome, scheduler: usize, unit: Unit, figure: fn(&SchedulerResult) -> f64) -> String {
    unit.or_dash(outcome.mean(|run| figure(&run.schedulers[scheduler])))
}

fn variant(race: &commit::Measured) -> &'static str {
    OHM_AND_OMEGA[usize::from(race.is_plain_omega)].0
}
