//! Simulated results as tables, which the terminal and the page share, and as CSV.

use anyhow::Result;
use itertools::Itertools;
use maud::{Markup, Render, html};
use ohm_cellstate::{Name, RefusalKind};
use serde_json::Value;

use super::Unit;
use super::text::csv_field;
use crate::lab::{self, Outcome};
use crate::sim::{QueueResult, RunResult, SchedulerResult, ThinkSource};
use crate::study;

pub(super) const LOST_RACES: &str = "Lost races";
const NOTHING: &str = "-";
const RIVALRIES_LISTED: usize = 12;

/// A heading that starts with `>` is that of a column of numbers.
#[derive(Clone, Debug)]
pub struct Table {
    pub headings: Vec<String>,
    pub rows: Vec<Vec<String>>,
}

impl Table {
    /// Columns that have nothing in them are left out.
    pub(crate) fn new<H: ToString>(
        headings: impl IntoIterator<Item = H>,
        rows: impl IntoIterator<Item = Vec<String>>,
    ) -> Self {
        let rows = Vec::from_iter(rows);
        let kept = |cells: Vec<String>| {
            let is_used = |column: usize| rows.iter().any(|row| row[column] != NOTHING);
            cells
                .into_iter()
                .enumerate()
                .filter(|(column, _)| is_used(*column))
                .map(|(_, cell)| cell)
                .collect()
        };
        let headings = kept(headings.into_iter().map(|heading| heading.to_string()).collect());
        Self { headings, rows: rows.iter().cloned().map(kept).collect() }
    }
}

impl Render for Table {
    fn render(&self) -> Markup {
        let is_number = |column: usize| self.headings[column].starts_with('>');
        html! { div.scroll { table {
            thead { tr { @for (at, heading) in self.headings.iter().enumerate() { th.number[is_number(at)] { (heading.trim_start_matches('>')) } } } }
            tbody { @for row in &self.rows { tr { @for (at, cell) in row.iter().enumerate() { td.number[is_number(at)] { (cell) } } } } }
        } } }
    }
}

impl Unit {
    pub(crate) fn or_dash(self, value: Option<f64>) -> String {
        value.map_or(NOTHING.into(), |value| self.show(value))
    }
}

/// A table whose rows start with what tells their case from the others.
fn labelled(outcomes: &[Outcome], headings: &[&str], rows: impl Fn(&Outcome) -> Vec<Vec<String>>) -> Table {
    let is_one_scenario = outcomes.iter().map(|outcome| &outcome.label.scenario).all_equal();
    let keys =
        outcomes.iter().take(1).flat_map(|outcome| &outcome.label.settings).map(|setting| &*setting.key);
    let rows = outcomes.iter().flat_map(|outcome| {
        let scenario = if is_one_scenario { NOTHING } else { &outcome.label.scenario };
        let values = outcome.label.settings.iter().map(|setting| setting.value.clone());
        let label: Vec<_> = [scenario.into()].into_iter().chain(values).collect();
        rows(outcome).into_iter().map(move |row| [label.clone(), row].concat())
    });
    Table::new(["Scenario"].into_iter().chain(keys).chain(headings.iter().copied()), rows)
}

/// Each with its title. A figure is the mean over the seeds.
pub fn tables(outcomes: &[Outcome]) -> Vec<(&'static str, Table)> {
    let mut tables = vec![
        ("Work", work(outcomes)),
        ("Backups", backups(outcomes)),
        ("Schedulers", schedulers(outcomes)),
        ("Queues", queues(outcomes)),
    ];
    tables.extend((outcomes.len() == 1).then(|| (LOST_RACES, rivalries(&outcomes[0].runs[0]))));
    tables.retain(|(_, table)| !table.rows.is_empty());
    tables
}

type Column<T> = (&'static str, Unit, fn(&T) -> Option<f64>);

fn work(outcomes: &[Outcome]) -> Table {
    let columns: [Column<RunResult>; 15] = [
        (">Jobs", Unit::Count, |run| Some(run.jobs as f64)),
        (">Tasks", Unit::Count, |run| Some(run.tasks as f64)),
        (">Succeeded", Unit::Count, |run| Some(run.jobs_succeeded as f64)),
        (">Failed", Unit::Count, |run| Some(run.jobs_failed as f64)),
        (">Unfinished", Unit::Count, |run| Some(run.jobs_unfinished as f64)),
        (">Makespan", Unit::Seconds, |run| Some(run.makespan_s)),
        (">Mean flow", Unit::Seconds, |run| run.mean_flow_s),
        (">Slowdown", Unit::Number, |run| run.mean_bounded_slowdown),
        (">Fairness", Unit::Number, |run| run.fairness),
        (">CPU", Unit::Percent, |run| Some(run.cpu_utilization)),
        (">Memory", Unit::Percent, |run| run.memory_utilization),
        (">GPU", Unit::Percent, |run| run.gpu_utilization),
        (">Late", Unit::Percent, RunResult::late_fraction),
        (">Local", Unit::Percent, |run| run.local_input_fraction),
        (">Read remotely", Unit::Bytes, |run| run.remote_input_bytes),
    ];
    labelled(outcomes, &columns.map(|column| column.0), |outcome| {
        vec![columns.iter().map(|(_, unit, figure)| unit.or_dash(outcome.mean(figure))).collect()]
    })
}

pub(crate) const BACKUP_COLUMNS: [study::Column; 7] = [
    (">Backups", Unit::Count, 0.0, |run| Some(run.speculation?.backups as f64)),
    (">Of tasks", Unit::Percent, 0.0, |run| Some(run.speculation?.backups as f64 / run.tasks as f64)),
    (">Precision", Unit::Percent, 1.0, |run| run.speculation?.precision()),
    (">Recall", Unit::Percent, 1.0, |run| run.speculation?.recall()),
    (">Won", Unit::Percent, 1.0, |run| run.speculation?.success()),
    (">Wasted CPU", Unit::Percent, -1.0, |run| run.speculation?.waste()),
    (">Set aside", Unit::Count, 0.0, |run| {
        Some(run.speculation?.nodes_set_aside as f64).filter(|count| *count > 0.0)
    }),
];

fn backups(outcomes: &[Outcome]) -> Table {
    labelled(outcomes, &BACKUP_COLUMNS.map(|column| column.0), |outcome| {
        let figures = BACKUP_COLUMNS.iter().map(|(_, unit, _, figure)| unit.or_dash(outcome.mean(figure)));
        Vec::from_iter(outcome.runs.iter().any(|run| run.speculation.is_some()).then(|| figures.collect()))
    })
}

/// The positions of the schedulers that had work.
pub(super) fn working_schedulers(outcome: &Outcome) -> impl Iterator<Item = (usize, &SchedulerResult)> {
    let has_work = |at: usize| outcome.runs.iter().any(|run| run.schedulers[at].jobs > 0);
    outcome.runs[0].schedulers.iter().enumerate().filter(move |(at, _)| has_work(*at))
}

fn schedulers(outcomes: &[Outcome]) -> Table {
    let columns: [Column<SchedulerResult>; 8] = [
        (">Threads", Unit::Count, |scheduler| Some(scheduler.threads.into())),
        (">Transactions", Unit::Count, |scheduler| Some(scheduler.transactions as f64)),
        (">Conflict fraction", Unit::Number, |scheduler| Some(scheduler.conflict_fraction)),
        (">Contended", Unit::Number, |scheduler| Some(scheduler.contended_fraction)),
        (">Budgets spent", Unit::Count, |scheduler| {
            Some(scheduler.budgets_spent as f64).filter(|count| *count > 0.0)
        }),
        (">Busyness", Unit::Percent, |scheduler| Some(scheduler.busyness)),
        (">Decision wait", Unit::Seconds, |scheduler| Some(scheduler.mean_decision_wait_s)),
        (">Start wait", Unit::Seconds, |scheduler| Some(scheduler.mean_start_wait_s)),
    ];
    let headings = [&["Scheduler", ">Thinks (job + task)"][..], &columns.map(|column| column.0)].concat();
    labelled(outcomes, &headings, |outcome| {
        let row = |(at, scheduler): (usize, &SchedulerResult)| {
            let [job, task] =
                [scheduler.think_job_s, scheduler.think_task_s].map(|time| Unit::Seconds.show(time));
            let thinks = match scheduler.think_source {
                ThinkSource::Scenario => format!("{job} + {task}"),
                ThinkSource::Measured => format!("measured {job} + {task}"),
                ThinkSource::None => "not given: 0".into(),
            };
            let figures = columns
                .iter()
                .map(|(_, unit, figure)| unit.or_dash(outcome.mean(|run| figure(&run.schedulers[at]))));
            [scheduler.name.to_string(), thinks].into_iter().chain(figures).collect()
        };
        working_schedulers(outcome).map(row).collect()
    })
}

fn queues(outcomes: &[Outcome]) -> Table {
    let columns: [Column<QueueResult>; 7] = [
        (">Jobs", Unit::Count, |queue| Some(queue.jobs as f64)),
        (">Mean flow", Unit::Seconds, |queue| queue.mean_flow_s),
        (">Mean wait", Unit::Seconds, |queue| Some(queue.mean_wait_s)),
        (">Median wait", Unit::Seconds, |queue| Some(queue.wait_p50_s)),
        (">p90", Unit::Seconds, |queue| Some(queue.wait_p90_s)),
        (">p99", Unit::Seconds, |queue| Some(queue.wait_p99_s)),
        (">Longest", Unit::Seconds, |queue| Some(queue.wait_max_s)),
    ];
    labelled(outcomes, &[&["Queue"][..], &columns.map(|column| column.0)].concat(), |outcome| {
        let names = outcome.runs.iter().flat_map(|run| &run.queues).map(|queue| &queue.name).sorted().dedup();
        let row = |name: &Name| {
            let mean = |figure: fn(&QueueResult) -> Option<f64>| {
                outcome.mean(|run| {
                    run.queues
                        .binary_search_by(|queue| queue.name.cmp(name))
                        .ok()
                        .and_then(|at| figure(&run.queues[at]))
                })
            };
            [name.to_string()]
                .into_iter()
                .chain(columns.iter().map(|(_, unit, figure)| unit.or_dash(mean(*figure))))
                .collect()
        };
        names.map(row).collect()
    })
}

pub(super) fn reason(kind: RefusalKind) -> &'static str {
    match kind {
        RefusalKind::Short => "room taken",
        RefusalKind::Stale => "node changed",
        RefusalKind::Held => "room held",
        other => other.into(),
    }
}

pub(super) fn rivalries(run: &RunResult) -> Table {
    let rows = run.conflicts.iter().take(RIVALRIES_LISTED).map(|rivalry| {
        let [claims, rescued] = [rivalry.claims, rivalry.rescued].map(|count| Unit::Count.show(count as f64));
        let (winner, reason) = (rivalry.winner.as_deref().unwrap_or(NOTHING), reason(rivalry.reason));
        vec![
            rivalry.loser.to_string(),
            winner.into(),
            reason.into(),
            claims,
            rescued,
            rivalry.nodes.iter().take(5).join(", "),
        ]
    });
    Table::new(["Loser", "Lost to", "Reason", ">Claims", ">Rescued by a fallback", "Mostly on"], rows)
}

/// What a reader must know to trust the figures: work that was left out or changed, and jobs that could not start.
pub fn notes(outcomes: &[Outcome]) -> Vec<String> {
    let of_run =
        |run: &RunResult| {
            let remarks =
                [("skipped", &run.skipped), ("adjusted", &run.adjusted), ("not admitted", &run.refused)];
            let remarks = remarks.into_iter().flat_map(|(what, remarks)| {
                remarks.iter().map(move |remark| {
                    format!(
                        "{} {what}: {} (first: {})",
                        Unit::Count.show(remark.records as f64),
                        remark.reason,
                        remark.first
                    )
                })
            });
            Vec::from_iter(remarks.chain(
                run.stuck.iter().map(|stuck| format!("job {} could not start: {}", stuck.job, stuck.why)),
            ))
        };
    outcomes.iter().flat_map(|outcome| of_run(&outcome.runs[0])).unique().collect()
}

/// A row for each scheduler of each run, with every single figure of the JSON result.
pub fn csv(outcomes: &[Outcome]) -> Result<Vec<u8>> {
    let figures = |object: Value, prefix: &'static str| {
        let Value::Object(fields) = object else { unreachable!("a result is a struct") };
        fields.into_iter().filter(|(key, _)| key != "speculation").filter_map(move |(key, value)| match value
        {
            Value::Array(_) | Value::Object(_) => None,
            Value::Null => Some((format!("{prefix}{key}"), String::new())),
            Value::String(text) => Some((format!("{prefix}{key}"), text)),
            number => Some((format!("{prefix}{key}"), number.to_string())),
        })
    };
    let mut writer = csv::Writer::from_writer(Vec::new());
    let runs = lab::runs(outcomes);
    let rows =
        runs.iter().flat_map(|run| run.result.schedulers.iter().map(move |scheduler| (run, scheduler)));
    for (number, (run, scheduler)) in rows.enumerate() {
        let settings = run
            .label
            .set
            .iter()
            .chain(&run.label.settings)
            .map(|setting| (format!("set {}", setting.key), setting.value.clone()));
        let row = [("scenario".into(), run.label.scenario.clone())].into_iter().chain(settings);
        let row = row.chain(figures(serde_json::to_value(run.result)?, ""));
        let row = row.chain(figures(serde_json::to_value(run.result.speculation.unwrap_or_default())?, ""));
        let (headings, values): (Vec<String>, Vec<String>) =
            row.chain(figures(serde_json::to_value(scheduler)?, "scheduler_")).unzip();
        for record in (number == 0).then_some(headings).into_iter().chain([values]) {
            writer.write_record(record.iter().map(|field| csv_field(field).into_owned()))?;
        }
    }
    Ok(writer.into_inner()?)
}
