//! The table of attempts that `--attempts` writes.

use std::collections::BTreeMap;
use std::io::Write;

use anyhow::{Context, Result};
use ohm_cellstate::{AttemptId, Bytes, Change, Milli, Name, State, TaskIndex, Time};

use super::seconds;
use crate::report::text::csv_field;

const UNWRITABLE: &str = "cannot write the attempts";
const COLUMNS: [&str; 14] = [
    "job",
    "stage",
    "task",
    "attempt",
    "queue",
    "scheduler",
    "node",
    "cpu",
    "memory",
    "submit",
    "start",
    "end",
    "speculative",
    "outcome",
];

struct Started {
    job: Name,
    stage: Name,
    task: TaskIndex,
    number: u32,
    queue: Name,
    scheduler: Name,
    node: Name,
    cpu: Milli,
    memory: Bytes,
    submitted: Time,
    started: Time,
    is_backup: bool,
}

/// A row is written when its attempt ends.
pub(super) struct AttemptLog<'a> {
    writer: csv::Writer<Box<dyn Write + 'a>>,
    running: BTreeMap<AttemptId, Started>,
}

impl<'a> AttemptLog<'a> {
    pub fn new(output: Box<dyn Write + 'a>) -> Result<Self> {
        let mut writer = csv::Writer::from_writer(output);
        writer.write_record(COLUMNS)?;
        Ok(Self { writer, running: BTreeMap::new() })
    }

    /// `state` is the cell's just after the change's batch.
    pub fn note(&mut self, change: &Change, state: &State) -> Result<()> {
        match change {
            Change::Placed(placement) => {
                let attempt = state.attempt(placement.attempt).expect("it ends in a later batch");
                let job = state.job(attempt.task.job).expect("a live attempt has a job");
                let (layout, spec) = (state.layout(), &job.stage(attempt.task.stage).spec);
                let started = Started {
                    job: job.name.clone().unwrap_or_else(|| job.id.to_string().into()),
                    stage: spec.name.clone(),
                    task: attempt.task.index,
                    number: attempt.number,
                    queue: layout.queue(job.queue).name.clone(),
                    scheduler: layout.scheduler_name(attempt.scheduler).clone(),
                    node: state.room().node(attempt.charge.node).spec.name.clone(),
                    cpu: spec.shape.demand.cpu,
                    memory: spec.shape.demand.memory,
                    submitted: job.submitted,
                    started: attempt.since,
                    is_backup: attempt.is_backup,
                };
                self.running.insert(attempt.id, started);
            }
            Change::Ended(ending) if let Some(started) = self.running.remove(&ending.attempt) => {
                self.write(started, Some(state.time()), ending.outcome.into())?;
            }
            _ => {}
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<()> {
        std::mem::take(&mut self.running)
            .into_values()
            .try_for_each(|started| self.write(started, None, "running"))?;
        self.writer.flush().context(UNWRITABLE)
    }

    fn write(&mut self, row: Started, ended: Option<Time>, outcome: &str) -> Result<()> {
        let what = (csv_field(&row.job), csv_field(&row.stage), row.task.0, row.number);
        let place =
            (csv_field(&row.queue), csv_field(&row.scheduler), csv_field(&row.node), row.cpu.0, row.memory.0);
        let times = (seconds(row.submitted), seconds(row.started), ended.map(seconds));
        self.writer.serialize((what, place, times, row.is_backup, outcome)).context(UNWRITABLE)
    }
}
