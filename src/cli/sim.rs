//! `ohm sim`.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::value_parser;
use indicatif::{ProgressBar, ProgressStyle};
use ohm_bench::lab::{self, Case, Label, MOST_RUNS, Outcome};
use ohm_bench::report;
use ohm_bench::scenario::{Scenario, ScenarioFile, Setting, Sweep, with_settings};
use ohm_bench::sim::{Observers, Plan};
use ohm_bench::trace::{Format, Trace};
use ohm_cellstate::{Invalid, require};
use ohm_schedulers::{Lineup, PolicyName};
use strum::VariantNames;

use super::output::{Output, counted, note, plain, titled_tables};
use crate::files::{Document, reworded};

/// A bar has so many steps for each run.
const STEPS: f64 = 10_000.0;

#[derive(clap::Args)]
pub struct SimArgs {
    /// A configuration with nodes and work; several are compared side by side
    #[arg(value_name = "SCENARIO", required_unless_present_any = ["trace", "set"])]
    scenarios: Vec<PathBuf>,
    /// Replay recorded jobs. Give it twice if the nodes are in a file of their own
    #[arg(long, value_name = "FILE")]
    trace: Vec<PathBuf>,
    /// The trace's format, if it is not recognised
    #[arg(long, requires = "trace", ignore_case = true)]
    #[arg(value_parser = PossibleValuesParser::new(Format::VARIANTS).try_map(|name| name.parse::<Format>()))]
    format: Option<Format>,
    /// Replace a setting, as in scheduler.service.think_job=5s or scheduler.placement=random
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<Setting>,
    /// Run with each of a setting's values, as in load=1,1.2,1.4; several sweeps give every combination
    #[arg(long, value_name = "KEY=VALUES")]
    sweep: Vec<Sweep>,
    /// In place of the scenario's
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Run every case with so many seeds, counting up from the first
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u64).range(1..=MOST_RUNS as u64))]
    seeds: u64,
    /// Print CSV, with a row for each scheduler of each run
    #[arg(long)]
    csv: bool,
    /// Write a row for each attempt of a single run
    #[arg(long, value_name = "FILE.csv")]
    attempts: Option<PathBuf>,
    /// Write a self-contained HTML report, with plots
    #[arg(long, value_name = "FILE.html")]
    report: Option<PathBuf>,
}

pub fn simulate(args: SimArgs, output: Output) -> Result<()> {
    require!(!(args.csv && output.json), "--csv", "cannot go with --json");
    let sets_seed =
        args.sweep.iter().flat_map(|sweep| &sweep.0).chain(&args.set).any(|setting| setting.key == "seed");
    require!(args.seed.is_none() || !sets_seed, "--seed", "cannot go with a setting of `seed`");
    let began = Instant::now();
    let combinations = lab::combinations(&args.sweep, args.scenarios.len().max(1) * args.seeds as usize)?;
    let documents =
        args.scenarios.iter().map(|path| Document::read(path).map(Some)).collect::<Result<Vec<_>, _>>()?;
    // Before the trace, which may take a while to read.
    let mut scenarios = Vec::new();
    for document in if documents.is_empty() { &[None][..] } else { &documents } {
        for swept in &combinations {
            let mut scenario = read_scenario(document.as_ref(), &[&args.set[..], swept].concat())?;
            scenario.seed = args.seed.unwrap_or(scenario.seed);
            scenarios.push((document.as_ref().map(Document::name), swept, scenario));
        }
    }
    let runs = scenarios.len() as u64 * args.seeds;
    require!(args.attempts.is_none() || runs == 1, "--attempts", "is for a single run, and these are {runs}");

    let bar = progress_bar(runs, "reading")?;
    let trace = (!args.trace.is_empty()).then(|| Trace::load(&args.trace, args.format)).transpose()?;
    trace
        .iter()
        .flat_map(|trace| &trace.contents.doubts)
        .for_each(|doubt| bar.suspend(|| note(format_args!("ohm: {doubt}"))));
    let case = |(name, swept, scenario): (Option<&str>, &Vec<Setting>, _)| {
        let plan = Plan::new(scenario, trace.as_ref()).map_err(|fault| within(fault, name))?;
        let scenario = name.or(trace.as_ref().map(|trace| &*trace.name)).unwrap_or("settings").into();
        Ok(Case {
            label: Label {
                scenario,
                trace: trace.as_ref().map(|trace| trace.name.clone()),
                set: args.set.clone(),
                settings: swept.clone(),
            },
            plan,
        })
    };
    let cases = scenarios.into_iter().map(case).collect::<Result<Vec<_>, Invalid>>()?;
    bar.suspend(|| note_stand_ins(cases.iter().map(|case| &case.plan.lineup)));
    let inputs = [&args.scenarios[..], &args.trace].concat();
    let attempts = args.attempts.as_deref().map(|path| create(path, &inputs)).transpose()?;
    let page = Page::create(args.report, &inputs)?;

    bar.set_message("simulating");
    let advance = advance(&bar);
    let outcomes = match (attempts, &cases[..]) {
        (Some(file), [Case { label, plan }]) => {
            let observers = Observers {
                attempts: Some(Box::new(BufWriter::new(file))),
                progress: Some(&advance),
                ..Observers::default()
            };
            let run = plan.run(plan.seed(), observers)?;
            vec![Outcome { label: label.clone(), runs: vec![run] }]
        }
        _ => lab::run(&cases, args.seeds, &advance)?,
    };
    bar.finish_and_clear();
    page.write(|| report::simulation_page(&outcomes))?;
    print(&outcomes, args.csv, output)?;
    let tasks = lab::runs(&outcomes).iter().map(|run| run.result.tasks).sum();
    note(format_args!(
        "ohm: simulated {} in {}, in {:.2}s",
        counted(tasks, "task"),
        counted(runs, "run"),
        began.elapsed().as_secs_f64()
    ));
    Ok(())
}

/// For a cell to which no outside process can connect.
pub fn note_stand_ins<'a>(lineups: impl IntoIterator<Item = &'a Lineup>) {
    let outside = lineups.into_iter().flat_map(Lineup::schedulers).filter(|spec| spec.is_outside());
    for name in BTreeSet::from_iter(outside.map(|spec| &spec.name)) {
        let policy = PolicyName::default();
        note(format_args!("ohm: scheduler {name:?} is an outside process, so `{policy}` stands in for it"));
    }
}

fn print(outcomes: &[Outcome], as_csv: bool, output: Output) -> Result<()> {
    let (notes, seeds) = (report::notes(outcomes), outcomes[0].runs.len());
    if as_csv || output.json {
        notes.iter().for_each(|text| note(format_args!("ohm: {text}")));
    }
    if as_csv {
        return Ok(std::io::stdout().lock().write_all(&report::csv(outcomes)?)?);
    } else if output.json {
        return output.print_each(&lab::runs(outcomes), |_| String::new());
    }
    let means = (seeds > 1).then(|| format!("Figures are means of {seeds} seeds."));
    let notes = Vec::from_iter(means.into_iter().chain(notes).map(plain)).join("\n");
    output
        .print(&(), |()| format!("{}\n\n{notes}", titled_tables(report::tables(outcomes))).trim_end().into())
}

pub fn read_scenario(document: Option<&Document>, settings: &[Setting]) -> Result<Scenario, Invalid> {
    // As it stands first, since only its own text can give a fault a position.
    let mut file = document.map(Document::parse::<ScenarioFile>).transpose()?.unwrap_or_default();
    if !settings.is_empty() {
        let table = document.map(Document::parse).transpose()?.unwrap_or_default();
        file = with_settings(table, settings)
            .map_err(|fault| Invalid { cause: reworded(&fault.cause, ""), ..fault })?;
    }
    file.validate().map_err(|fault| within(fault, document.map(Document::name)))
}

fn within(fault: Invalid, scenario: Option<&str>) -> Invalid {
    scenario.into_iter().fold(fault, Invalid::within)
}

/// The file for a report, if one was asked for.
pub struct Page(Option<File>);

impl Page {
    pub fn create(path: Option<PathBuf>, inputs: &[PathBuf]) -> Result<Self> {
        path.map(|path| create(&path, inputs)).transpose().map(Self)
    }

    pub fn write(self, html: impl FnOnce() -> String) -> Result<()> {
        self.0.map_or(Ok(()), |mut file| file.write_all(html().as_bytes())).context("cannot write the report")
    }
}

/// Opens a file for results before the work starts, so that the work is not done in vain.
fn create(path: &Path, inputs: &[PathBuf]) -> Result<File> {
    let is_input = path.canonicalize().is_ok_and(|path| {
        inputs.iter().any(|input| input.canonicalize().is_ok_and(|input| path.starts_with(input)))
    });
    require!(!is_input, path.display(), "is an input, and would be overwritten");
    File::create(path).with_context(|| format!("cannot write {}", path.display()))
}

/// It shows only on a terminal.
pub fn progress_bar(runs: u64, message: &'static str) -> Result<ProgressBar> {
    let style =
        ProgressStyle::with_template("{elapsed:>3} [{bar:20}] {percent:>3}% {msg}")?.progress_chars("=> ");
    let bar = ProgressBar::new(runs * STEPS as u64).with_style(style).with_message(message);
    if !bar.is_hidden() {
        bar.enable_steady_tick(std::time::Duration::from_millis(200));
    }
    Ok(bar.with_finish(indicatif::ProgressFinish::AndClear))
}

pub fn advance(bar: &ProgressBar) -> impl Fn(f64) + Sync {
    |runs| bar.inc((runs * STEPS).round() as u64)
}
