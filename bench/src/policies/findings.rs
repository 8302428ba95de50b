//! The comparison of policies as JSON, as tables and as a page.

use maud::html;
use serde::Serialize;

use crate::backlog::{Measured, Size};
use crate::lab::Outcome;
use crate::probe::Waits;
use crate::race;
use crate::report::{self, Chart, Series, Table, Unit};
use crate::study::{Column, Simulated, Studies, Study};

pub struct Findings {
    pub(super) studies: Studies,
    pub(super) speeds: Vec<Measured>,
    pub(super) race: Option<race::Measured>,
}

/// Keeps what virtual time gave apart from what a real thread did.
#[derive(Serialize)]
struct Document<'a> {
    #[serde(flatten)]
    studies: Simulated<'a>,
    measured: &'a [Measured],
    race: Option<&'a race::Measured>,
}

const COLUMNS: [Column; 10] = [
    (">Mean flow", Unit::Seconds, -1.0, |run| run.mean_flow_s),
    (">Slowdown", Unit::Number, -1.0, |run| run.mean_bounded_slowdown),
    (">Fairness", Unit::Number, 1.0, |run| run.fairness),
    (">Longest wait", Unit::Seconds, -1.0, |run| {
        run.queues.iter().map(|queue| queue.wait_max_s).reduce(f64::max)
    }),
    (">Local", Unit::Percent, 1.0, |run| run.local_input_fraction),
    (">Read remotely", Unit::Bytes, -1.0, |run| run.remote_input_bytes),
    (">Deadlines met", Unit::Percent, 1.0, |run| run.late_fraction().map(|late| 1.0 - late)),
    (">CPU", Unit::Percent, 0.0, |run| Some(run.cpu_utilization)),
    (">Makespan", Unit::Seconds, -1.0, |run| Some(run.makespan_s)),
    (">Unfinished", Unit::Count, 0.0, |run| (run.jobs_unfinished > 0).then_some(run.jobs_unfinished as f64)),
];

fn study_table(study: &Study) -> Table {
    study.table("Scheduling", &COLUMNS)
}

impl Findings {
    pub fn document(&self) -> impl Serialize {
        Document { studies: self.studies.document(), measured: &self.speeds, race: self.race.as_ref() }
    }

    pub fn tables(&self) -> Vec<(String, Table)> {
        let studies = self.studies.done.iter().map(|study| (study.title(), study_table(study)));
        studies.chain(self.speed_table()).chain(self.race_table()).collect()
    }

    pub fn notes(&self) -> Vec<String> {
        self.studies.notes()
    }

    fn speed_table(&self) -> Option<(String, Table)> {
        let Size { queues, nodes, waiting_jobs, .. } = self.speeds.first()?.size;
        let [queues, nodes, jobs] = [queues, nodes, waiting_jobs].map(|count| Unit::Count.show(count.into()));
        let row = |own: &Measured| {
            let Size { largest_job, ends_per_round, .. } = own.size;
            let tasks = if largest_job == 1 { "1".into() } else { format!("1 to {largest_job}") };
            let rates = [own.filling_per_s, own.in_rounds_per_s, own.placements_per_s]
                .map(|rate| Unit::Count.show(rate as f64));
            [own.policy.into(), tasks, ends_per_round.to_string()].into_iter().chain(rates).collect()
        };
        let headings = [
            "Policy",
            ">Tasks in a job",
            ">Ends in a round",
            ">Filling the cell",
            ">Full",
            ">With ends and submissions",
        ];
        let title = format!(
            "Tasks placed a second, with {queues} queues, {nodes} nodes and {jobs} waiting jobs (measured in memory)"
        );
        Some((title, Table::new(headings, self.speeds.iter().map(row))))
    }

    fn race_table(&self) -> Option<(String, Table)> {
        let race = self.race.as_ref()?;
        let [nodes, tasks] = [race.nodes, race.tasks].map(|count| Unit::Count.show(count as f64));
        let [planned, placed] = [race.planned_s, race.placed_s].map(|time| Unit::Seconds.show(time));
        let rows = [
            ("A job of another policy, before".into(), race.quiet),
            (format!("While flow plans, for {planned}"), race.planning),
            (format!("While it places, until {placed}"), race.placing),
            ("Flow itself, at 110% load, once 1% of tasks are replaced".into(), race.warm),
        ];
        let title = format!(
            "Microseconds to placement with all policies racing, as flow gets {tasks} tasks on {nodes} nodes (measured in memory)"
        );
        Some((title, Table::new(Waits::HEADINGS, rows.map(|(name, waits)| waits.row(name)))))
    }

    pub fn report(&self) -> String {
        let waits = |outcomes: &[Outcome], at: usize, title: &str| {
            let series = outcomes.iter().filter_map(|outcome| {
                Some(Series::exact(
                    &outcome.label.scenario,
                    outcome.runs[0].queues.get(at)?.waits.iter().copied(),
                ))
            });
            let (x_unit, y_unit) = (Unit::Seconds, Unit::Percent);
            html! { (Chart { title, x_name: "wait", x_unit, x_marks: Vec::new(), y_unit, series: series.collect() }) }
        };
        let body = html! {
            p { "Flow is the time from a job's submission to its end, and slowdown is that over the time that it would take alone, or over 10 s. "
                "Fairness is Jain's index of the jobs' slowdowns, inverted; it is 1 if all are slowed alike. Plots are of the first seed. " (self.notes().join(" ")) }
            @for study in &self.studies.done {
                @let outcomes = &study.outcomes;
                (study.heading())
                (study_table(study))
                div.plots { @for (at, queue) in outcomes[0].runs[0].queues.iter().enumerate().take(2).filter(|(_, own)| own.wait_max_s > 0.0) {
                    (waits(outcomes, at, &format!("Jobs of queue {} that waited no longer", queue.name)))
                } }
            }
            @if let Some((title, table)) = self.speed_table() {
                h2 { "speed " span.tag.measured { "measured" } }
                p { (title) ". One thread runs the rounds, and also ends the tasks and submits the jobs." }
                (table)
            }
            @if let Some((title, table)) = self.race_table() {
                h2 { "race " span.tag.measured { "measured" } }
                p { (title) "." }
                (table)
            }
        };
        report::page("ohm bench policies", body)
    }
}
