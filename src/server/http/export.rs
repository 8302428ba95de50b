//! Streams the history as a trace, a little at a time, so that no commit waits for it.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use axum::extract::State;
use axum::response::IntoResponse;
use ohm_bench::trace::history::{Record, VERSION};
use ohm_cellstate::limits::MAX_SPAN;
use ohm_cellstate::{Fate, Job, JobId, Name, Span, TaskId, Time};
use rustc_hash::FxHashMap;
use tokio::sync::mpsc;

use super::cluster::SinceQuery;
use super::problem::InQuery;
use super::{Shared, json_lines};
use crate::api::Problem;
use crate::server::App;
use crate::server::recorder::Durable;
use crate::store::AttemptCursor;

const USUAL_WINDOW: Span = Span::from_secs(7 * 86_400);
/// About how many jobs and attempts one read of the database covers.
const ROWS_PER_READ: usize = 4096;

/// Export the history as a trace for `ohm sim`
///
/// `since` is 7 days by default.
#[utoipa::path(
    get,
    path = "/v1/export",
    tag = "server",
    operation_id = "export_history",
    params(SinceQuery),
    responses((status = OK, body = Object, content_type = "application/x-ndjson", description = "A record on each line")),
)]
pub async fn stream(
    State(app): Shared,
    InQuery(query): InQuery<SinceQuery>,
) -> Result<impl IntoResponse, Problem> {
    let from = app.clock.now() - query.since.unwrap_or(USUAL_WINDOW);
    let mut export = app.recorder.read(move |durable| Ok(Export::begin(durable, from)?)).await?;
    let think_times = app
        .metrics
        .think_times()
        .into_iter()
        .map(|(name, (think_job, think_task))| Record::Scheduler { name, think_job, think_task });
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

/// A job whose attempts have not all been read.
struct Partial {
    job: Job,
    /// Attempts that have ended since are among those that ran then.
    as_of: Time,
    running: Vec<Run>,
    /// The last row that has been read.
    cursor: AttemptCursor,
    /// With none, the task ran only before the export's time.
    durations: BTreeMap<TaskId, Option<Span>>,
}

struct Run {
    task: TaskId,
    node: Name,
    started: Time,
    ended: Time,
}

impl Partial {
    fn new(job: Job, durable: &Durable<'_>) -> Self {
        let (state, stages) = (durable.state, job.stage_ids());
        let live = stages
            .flat_map(|stage| state.attempts_of(stage))
            .filter(|attempt| !attempt.is_queued && state.leads(attempt));
        let running = live.map(|attempt| {
            let node = state.room().node(attempt.charge.node).spec.name.clone();
            Run { task: attempt.task, node, started: attempt.since, ended: durable.now }
        });
        let (cursor, durations) = Default::default();
        Self { job, as_of: state.time(), running: running.collect(), cursor, durations }
    }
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
                .chain(nodes().map(|spec| Record::Node(Box::new(spec.into()))))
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
        let (mut rows, first) = (0, self.next_job);
        while rows < ROWS_PER_READ {
            rows += 1;
            match self.partial.take() {
                Some(partial) => rows += self.read_attempts(partial, durable)?,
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
                    self.partial = job.map(|job| Partial::new(job, durable));
                }
            }
        }
        // A whole read has found no job, and a restore leaves a gap of millions of ids.
        if self.next_job.0 - first.0 == ROWS_PER_READ as u64 {
            let unfinished = durable.state.jobs().map(|job| job.id).filter(|id| *id >= self.next_job);
            let next = unfinished.chain(durable.store.first_finished_from(self.next_job)?).min();
            self.next_job = next.unwrap_or(JobId(u64::MAX));
        }
        Ok(self)
    }

    /// Reads the next attempts of a job, and says how many.
    fn read_attempts(&mut self, mut partial: Partial, durable: &Durable<'_>) -> Result<usize> {
        let page = durable.store.attempts_after(partial.job.id, &mut partial.cursor, ROWS_PER_READ)?;
        let (rows, as_of) = (page.len(), partial.as_of);
        for past in page.into_iter().filter(|past| past.fate != Fate::Undecided && past.ended <= as_of) {
            // The agent's own measure leaves out the trips to and from the server.
            let measured = Some(past.report.usage.run_time).filter(|time| *time > Span::ZERO);
            let started = measured.map_or(past.started, |time| past.ended - time);
            self.add(&mut partial, Run { task: past.task, node: past.node, started, ended: past.ended });
        }
        if rows == ROWS_PER_READ {
            self.partial = Some(partial);
            return Ok(rows);
        }
        std::mem::take(&mut partial.running).into_iter().for_each(|run| self.add(&mut partial, run));
        let Partial { job, durations, .. } = partial;
        // A service that was scaled down has had tasks beyond its count.
        let have_run =
            durations.keys().filter(|task| task.index.0 < job.stage(task.stage).spec.count).count();
        self.tasks_that_never_ran +=
            job.stages.iter().map(|stage| u64::from(stage.spec.count)).sum::<u64>() - have_run as u64;
        let mut by_stage = vec![Vec::new(); job.stages.len()];
        durations.into_iter().for_each(|(task, duration)| by_stage[task.stage.index()].extend(duration));
        if by_stage.iter().any(|durations| !durations.is_empty()) {
            let at = (job.submitted - self.from).max(Span::ZERO);
            self.records.push(Record::job(&job, durable.state.layout().queue(job.queue), at, by_stage));
        }
        Ok(rows)
    }

    /// A task lasts as its latest attempt did, and a service's as all of them together. Only the time since `from` counts.
    fn add(&self, partial: &mut Partial, run: Run) {
        // A stage that was added after the job was read.
        let Some(stage) = partial.job.stages.get(run.task.stage.index()) else { return };
        let (rules, took) = (&stage.spec.rules, run.ended - run.started.max(self.from));
        // One that was stopped at its limit ends just short of it, so that it is not stopped again.
        let took = rules.time_limit.map_or(took, |limit| took.min(limit.times(0.999)));
        let own =
            (run.ended >= self.from).then(|| took.times(self.speeds.get(&run.node).copied().unwrap_or(1.0)));
        let duration = partial.durations.entry(run.task).or_default();
        *duration =
            own.map(|own| (own + duration.filter(|_| rules.is_service()).unwrap_or_default()).min(MAX_SPAN));
    }
}
