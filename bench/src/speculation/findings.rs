//! The comparison of ways to speculate as JSON, as tables and as a page.

use maud::html;
use serde::Serialize;

use super::passes::Measured;
use crate::lab::Outcome;
use crate::probe::Waits;
use crate::report::{self, BACKUP_COLUMNS, Bars, Table, Unit};
use crate::study::{Column, Simulated, Studies, Study};

pub struct Findings {
    pub(super) studies: Studies,
    pub(super) passes: Vec<Measured>,
}

/// Keeps what virtual time gave apart from what a real thread did.
#[derive(Serialize)]
struct Document<'a> {
    #[serde(flatten)]
    studies: Simulated<'a>,
    measured: &'a [Measured],
}

const FLOW: Column = (">Mean flow", Unit::Seconds, -1.0, |run| run.mean_flow_s);
const SLOWDOWN: Column = (">Slowdown", Unit::Number, -1.0, |run| run.mean_bounded_slowdown);

fn table(study: &Study) -> Table {
    let mut table = study.table("Backups by", &[&[FLOW, SLOWDOWN][..], &BACKUP_COLUMNS].concat());
    let flow = |outcome: &Outcome| outcome.mean(FLOW.3);
    table.headings.insert(2, ">Ohm's is".into());
    for (at, (row, outcome)) in table.rows.iter_mut().zip(&study.outcomes).enumerate() {
        let ratio = flow(&study.outcomes[0])
            .zip(flow(outcome))
            .map(|(own, other)| own / other - 1.0)
            .filter(|_| at > 0);
        let sign = if ratio > Some(0.0) { "+" } else { "" };
        row.insert(2, format!("{sign}{}", Unit::Percent.or_dash(ratio)));
    }
    table
}

impl Findings {
    pub fn document(&self) -> impl Serialize {
        Document { studies: self.studies.document(), measured: &self.passes }
    }

    pub fn tables(&self) -> Vec<(String, Table)> {
        self.studies.done.iter().map(|study| (study.title(), table(study))).chain(self.pass_table()).collect()
    }

    pub fn notes(&self) -> Vec<String> {
        self.studies.notes()
    }

    fn pass_table(&self) -> Option<(String, Table)> {
        let tasks = Unit::Count.show(self.passes.first()?.tasks.into());
        let rows = self.passes.iter().flat_map(|own| {
            let [size, backups] =
                [own.tasks_in_a_job.into(), own.backups as f64].map(|count| Unit::Count.show(count));
            [
                own.passes.row(format!("A pass over jobs of {size}, with {backups} backups in all")),
                own.probes_before.row("… another scheduler's placement, before".into()),
                own.probes_during.row("… and meanwhile".into()),
            ]
        });
        let title = format!(
            "Microseconds with {tasks} running tasks, a twentieth on slow nodes (measured in memory)"
        );
        Some((title, Table::new(Waits::HEADINGS, rows)))
    }

    pub fn report(&self) -> String {
        let bars = |study: &Study, (title, unit, _, figure): &Column| {
            let bars = study
                .outcomes
                .iter()
                .filter_map(|own| Some((own.label.scenario.clone(), own.spread(figure)?)));
            html! { (Bars { title: title.trim_start_matches('>'), unit: *unit, bars: bars.collect() }) }
        };
        let plotted = |column: &&Column| [">Precision", ">Wasted CPU"].contains(&column.0);
        let body = html! {
            p { "Flow is the time from a job's submission to its end. A straggler is an attempt that a new copy on a sound node would at some time have beaten. "
                "Precision is the part of the tasks given a backup that were stragglers by then, and recall the part of the stragglers that got one. "
                "Wasted CPU is the part of all CPU time that went to attempts which lost or gave way. A line through a bar is the range of the seeds. "
                (self.notes().join(" ")) }
            @for study in &self.studies.done {
                (study.heading())
                (table(study))
                div.plots { @for column in [&FLOW].into_iter().chain(BACKUP_COLUMNS.iter().filter(plotted)) { (bars(study, column)) } }
            }
            @if let Some((title, table)) = self.pass_table() {
                h2 { "pass " span.tag.measured { "measured" } }
                p { (title) "." }
                (table)
            }
        };
        report::page("ohm bench speculation", body)
    }
}
