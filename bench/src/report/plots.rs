//! The plots of simulated results, and the page of `ohm sim`.

use itertools::Itertools;
use maud::{Markup, html};
use ohm_cellstate::Span;

use super::tables::{LOST_RACES, notes, reason, rivalries, tables, working_schedulers};
use super::{Chart, Series, Unit, page};
use crate::lab::{Label, Outcome};
use crate::sim::{RunResult, SchedulerResult};

/// More lines than this cannot be told apart, and more cases are not looked at one by one.
const MOST_LINES: usize = 7;
const MOST_DETAILED: usize = 24;
const NODE_BINS: usize = 100;

pub fn simulation_page(outcomes: &[Outcome]) -> String {
    let (first, tables, notes) = (&outcomes[0], tables(outcomes), notes(outcomes));
    let scenarios = outcomes.iter().map(|outcome| &outcome.label.scenario).unique().join(", ");
    let body = html! {
        p {
            "Every figure is simulated: ohm's own cell and schedulers ran in virtual time. "
            @if let Some(trace) = &first.label.trace { "The trace is " code { (trace) } ". " }
            @if !first.label.set.is_empty() { "All cases have " code { (first.label.set.iter().join(", ")) } ". " }
            @match first.runs.len() {
                1 => { "The seed is " (first.runs[0].seed) "." }
                seeds => { "A figure is the mean of " (seeds) " seeds, and a bar in a plot is their range." }
            }
        }
        @if !notes.is_empty() { ul { @for note in notes { li { (note) } } } }
        @for (axis, setting) in first.label.settings.iter().enumerate() {
            h2 { "Against " (setting.key) }
            (sweep_plots(outcomes, axis, &setting.key))
        }
        h2 { "Figures" }
        @for (title, table) in tables.iter().filter(|(title, _)| *title != LOST_RACES) { h3 { (title) } (table) }
        p {
            "The conflict fraction is the number of transactions that lost a claim for each that lost none; "
            "contended counts a claim that a fallback rescued as lost too. Busyness is the part of its time that a thread thinks. "
            "A job's decision wait ends when it is first thought about, and its start wait when its first task starts. "
            "Jobs that are still waiting count up to the end."
        }
        h2 { @if outcomes.len() == 1 { "Over the run" } @else { "Case by case" } }
        @if first.runs.len() > 1 { p { "These are of the first seed." } }
        @for outcome in outcomes.iter().take(MOST_DETAILED) {
            @if outcomes.len() == 1 {
                (details(&outcome.runs[0]))
            } @else {
                details open[outcomes.len() <= 4] { summary { (name(&outcome.label, outcomes, None)) } (details(&outcome.runs[0])) }
            }
        }
        @if outcomes.len() > MOST_DETAILED { p { "Only the first " (MOST_DETAILED) " cases are shown." } }
    };
    page(&format!("ohm sim: {scenarios}"), body)
}

/// What tells a case from the others, but for one swept key.
fn name(label: &Label, all: &[Outcome], except: Option<usize>) -> String {
    let is_telling = all.iter().any(|other| other.label.scenario != label.scenario);
    let settings = label.settings.iter().enumerate().filter(|(axis, _)| Some(*axis) != except);
    is_telling
        .then(|| label.scenario.clone())
        .into_iter()
        .chain(settings.map(|(_, setting)| setting.to_string()))
        .join(", ")
}

/// For each scheduler, its conflict fraction, busyness and wait against one swept key, with a line for each other case.
pub(crate) fn sweep_plots(outcomes: &[Outcome], axis: usize, x_name: &str) -> Markup {
    let values = Vec::from_iter(outcomes.iter().map(|outcome| &outcome.label.settings[axis].value).unique());
    let number = |value: &&String| {
        value.parse::<f64>().ok().or(value.parse().map(Span::as_secs_f64).ok()).filter(|x| x.is_finite())
    };
    let positions: Option<Vec<_>> = values.iter().map(number).collect();
    let positions = positions.unwrap_or_else(|| (0..values.len()).map(|at| at as f64).collect());
    let marks = Vec::from_iter(positions.into_iter().zip(values.into_iter().cloned()));
    let lines =
        Vec::from_iter(outcomes.iter().map(|outcome| name(&outcome.label, outcomes, Some(axis))).unique());
    let schedulers =
        outcomes.iter().flat_map(working_schedulers).map(|(_, scheduler)| &scheduler.name).unique();
    type Figure = fn(&SchedulerResult) -> f64;
    let figures: [(&str, Unit, Figure); 3] = [
        ("conflict fraction", Unit::Number, |scheduler| scheduler.conflict_fraction),
        ("busyness", Unit::Percent, |scheduler| scheduler.busyness),
        ("mean wait to start", Unit::Seconds, |scheduler| scheduler.mean_start_wait_s),
    ];
    let series = |line: &String, scheduler: &str, figure: Figure| {
        let point = |outcome: &Outcome| {
            let (x, _) = marks.iter().find(|(_, value)| *value == outcome.label.settings[axis].value)?;
            Some((
                *x,
                outcome
                    .spread(|run| run.schedulers.iter().find(|own| *own.name == *scheduler).map(figure))?,
            ))
        };
        let on_line = outcomes.iter().filter(|outcome| name(&outcome.label, outcomes, Some(axis)) == *line);
        Series {
            name: line.clone(),
            points: on_line.filter_map(point).sorted_by(|a, b| a.0.total_cmp(&b.0)).collect(),
        }
    };
    html! {
        @for scheduler in schedulers { @for lines in lines.chunks(MOST_LINES) { div.plots {
            @for (title, y_unit, figure) in figures {
                @let series = lines.iter().map(|line| series(line, scheduler, figure)).collect();
                (Chart { title: &format!("{scheduler}: {title}"), x_name, x_unit: Unit::Number, x_marks: marks.clone(), y_unit, series })
            }
        } } }
    }
}

/// One run's use of the cell over time, its waits, and where its races were lost.
pub(crate) fn details(run: &RunResult) -> Markup {
    let chart = |title, x_name, x_unit, y_unit, series| Chart {
        title,
        x_name,
        x_unit,
        x_marks: Vec::new(),
        y_unit,
        series,
    };
    let used = ["CPU", "memory", "GPU"].into_iter().enumerate().map(|(resource, name)| {
        Series::exact(
            name,
            run.timeline.iter().filter_map(|point| Some((point.at_s, point.parts[resource]?))),
        )
    });
    let largest = run.queues.iter().sorted_by_key(|queue| std::cmp::Reverse(queue.jobs)).take(MOST_LINES);
    let waits = largest.map(|queue| Series::exact(&queue.name, queue.waits.iter().copied()));
    let bin = run.nodes.div_ceil(NODE_BINS);
    let losses = run.conflicts.iter().take(MOST_LINES).map(|rivalry| {
        let bins = rivalry.claims_by_node.chunks(bin).enumerate();
        let points = bins.map(|(at, claims)| {
            ((at * bin) as f64, f64::from(claims.iter().sum::<u32>()) / claims.len() as f64)
        });
        let winner = rivalry.winner.as_deref().unwrap_or("no one");
        Series::exact(format_args!("{} lost to {winner}: {}", rivalry.loser, reason(rivalry.reason)), points)
    });
    html! {
        div.plots {
            (chart("Use of the cell", "simulated time", Unit::Seconds, Unit::Percent, used.filter(|series| !series.points.is_empty()).collect()))
            (chart("Jobs that had started, by queue", "wait", Unit::Seconds, Unit::Percent, waits.collect()))
            @if !run.conflicts.is_empty() {
                (chart("Claims lost on each node", "node, in the order listed", Unit::Count, Unit::Number, losses.collect()))
            }
        }
        @if run.conflicts.is_empty() { p { "No scheduler lost a race." } } @else { (rivalries(run)) }
    }
}
