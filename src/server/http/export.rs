//! Streams the history as a trace, a little at a time, so that no commit waits for it.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use axum::extract::State;
use axum::response::IntoResponse;
use ohm_bench::trace::history::{Record, VERSION};
use ohm_cellstate::{Job, JobId, Name, Outcome, Span, StageId, StageIndex, TaskIndex, Time};
use rustc_hash::FxHashMap;
use tokio::sync::mpsc;

use super::cluster::SinceQuery;
use super::problem::InQuery;
use super::{Shared, json_lines};
use crate::api::Problem;
use crate::server::App;
use crate::server::recorder::Durable;

const USUAL_WINDOW: Span = Span::from_secs(7 * 86_400);
/// About how many jobs and attempts one read of the database covers.
const ROWS_PER_READ: u32 = 4096;

pub async fn stream(
    State(app): Shared,
    InQuery(query): InQuery<SinceQuery>,
) -> Result<impl IntoResponse, Problem> {
    let from = app.clock.now() - query.since.unwrap_or(USUAL_WINDOW);
    let mut export = app.recorder.read(move |durable| Ok(Export::begin(durable, from)?)).await?;
    let think_times = app.metrics.think_times().map(|(name, (think_job, think_task))| Record::Scheduler {
        name,
        think_job,
        think_task,
    });
    export.records.splice(1..1, think_times);
    let (output, body) = json_lines();
    // If it fails, the export lacks its last record, and no reader takes it for whole.
    tokio::spawn(export.send(app, output));
    Ok(body)
}

struct Export {
    from: Time,
    next_job: JobId,
    last_job: JobId,
    /// Of the nodes that are in the cell. Any other counts as 1.
    speeds: FxHashMap<Name, f64>,
    partial: Option<Partial>,
    tasks_that_never_ran: u64,
    records: Vec<Record>,
}

/// A job whose tasks have not all been read.
struct Partial {
    job: Job,
    next_task: u32,
    /// For each stage so far.
    durations: Vec<Vec<Span>>,
}

impl Export {
    fn begin(durable: &Durable<'_>, from: Time) -> Result<Self> {
        let (state, nodes) = (durable.state, || durable.state.room().nodes().map(|(_, node)| &*node.spec));
        let first = state.jobs().map(|job| job.id).chain(durable.store.first_finished_since(from)?).min();
        Ok(Self {
            from,
            next_job: first.unwrap_or(JobId(u64::MAX)),
            last_job: state.last_job_id(),
            speeds: nodes().map(|spec| (spec.name.clone(), spec.speeds.cpu.as_f64())).collect(),
            partial: None,
            tasks_that_never_ran: 0,
            records: [Record::OhmTrace { version: VERSION }]
                .into_iter()
                .chain(nodes().map(|spec| Record::Node(spec.into())))
                .collect(),
        })
    }

    async fn send(mut self, app: Arc<App>, output: mpsc::Sender<Vec<u8>>) -> Result<()> {
        loop {
            let is_done = self.partial.is_none() && self.next_job > self.last_job;
            self.records
                .extend(is_done.then_some(Record::End { tasks_that_never_ran: self.tasks_that_never_ran }));
            let lines: String =
                self.records.drain(..).map(|record| record.to_line()).collect::<Result<_>>()?;
            output.send(lines.into()).await?;
            if is_done {
                return Ok(());
            }
            self = app.recorder.read(|durable| Ok(self.read_on(durable)?)).await?;
        }
    }

    fn read_on(mut self, durable: &Durable<'_>) -> Result<Self> {
        let mut rows = 0;
        while rows < ROWS_PER_READ {
            rows += 1;
            match self.partial.take() {
                Some(partial) => rows += self.read_tasks(partial, durable)?,
                None if self.next_job > self.last_job => break,
                None => {
                    let id = self.next_job;
                    self.next_job.0 += 1;
                    let job = match durable.state.job(id) {
                        Some(job) => Some(job.clone()),
                        None => durable
                            .store
                            .finished_job(id)?
                            .filter(|past| past.finished >= self.from)
                            .map(|past| past.job),
                    };
                    self.partial = job.map(|job| Partial { job, next_task: 0, durations: vec![Vec::new()] });
                }
            }
        }
        Ok(self)
    }

    /// Reads the next tasks of a job, and says how many.
    ///
    /// A task lasts as its latest attempt did, and a service's as all of them together. Only the time since `from` counts.
    fn read_tasks(&mut self, mut partial: Partial, durable: &Durable<'_>) -> Result<u32> {
        let id = StageId { job: partial.job.id, stage: StageIndex::from_index(partial.durations.len() - 1) };
        let spec = &partial.job.stage(id.stage).spec;
        let tasks = partial.next_task..spec.count.min(partial.next_task.saturating_add(ROWS_PER_READ));
        let ended = durable
            .store
            .attempts_in(id, &tasks)?
            .into_iter()
            .filter(|past| past.outcome != Outcome::Superseded);
        let ended = ended.map(|past| {
            // The agent's own measure leaves out the trips to and from the server.
            let measured = Some(past.report.usage.run_time).filter(|time| *time > Span::ZERO);
            (past.task.index, past.node, measured.map_or(past.started, |time| past.ended - time), past.ended)
        });
        let is_running = |attempt: &&ohm_cellstate::Attempt| {
            tasks.contains(&attempt.task.index.0) && !attempt.is_queued && attempt.counts()
        };
        let running = durable.state.attempts_of(id).filter(is_running).map(|attempt| {
            (
                attempt.task.index,
                durable.state.room().node(attempt.charge.node).spec.name.clone(),
                attempt.since,
                durable.now,
            )
        });
        let mut durations = BTreeMap::<TaskIndex, Option<Span>>::new();
        for (task, node, started, ended) in ended.chain(running) {
            let own = (ended >= self.from).then(|| {
                (ended - started.max(self.from)).times(self.speeds.get(&node).copied().unwrap_or(1.0))
            });
            let earlier = durations.get(&task).copied().flatten().filter(|_| spec.rules.is_service());
            durations.insert(task, own.map(|own| own + earlier.unwrap_or_default()));
        }
        self.tasks_that_never_ran += (tasks.len() - durations.len()) as u64;
        partial.durations[id.stage.index()].extend(durations.into_values().flatten());

        partial.next_task = if tasks.end < spec.count { tasks.end } else { 0 };
        if partial.next_task > 0 || partial.durations.len() < partial.job.stages.len() {
            partial.durations.extend((partial.next_task == 0).then(Vec::new));
            self.partial = Some(partial);
        } else if partial.durations.iter().any(|durations| !durations.is_empty()) {
            let Partial { job, durations, .. } = partial;
            let at = (job.submitted - self.from).max(Span::ZERO);
            self.records.push(Record::job(
                &job,
                &durable.state.layout().queue(job.queue).name,
                at,
                durations,
            ));
        }
        Ok(tasks.len() as u32)
    }
}
