//! Streams a target's output, which stays on the nodes, as lines of JSON.
//!
//! The history says which ended attempts wrote anything, so a million silent tasks cost no call to any node.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use axum::extract::State;
use axum::response::IntoResponse;
use base64::Engine;
use ohm_cellstate::{AttemptId, Fate, Job, Name, Outcome, Target, TaskId, require};
use rustc_hash::{FxHashMap, FxHashSet};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep, timeout};

use super::jobs::TargetPath;
use super::problem::{InPath, InQuery};
use super::{Shared, json_lines};
use crate::api::{LogData, LogLine, LogQuery, Problem};
use crate::protocol::{LogChunk, LogRead, Order, PACE_EVERY, ToAgent};
use crate::server::access::Caller;
use crate::server::links::Link;
use crate::server::recorder::Durable;
use crate::server::targets::{self, task_name};
use crate::server::{App, views};

const HISTORY_PAGE: usize = 4096;
const READS_PER_CALL: usize = 1024;
/// How often running attempts are asked for more.
const POLL: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// How long the job must be left to change before it is looked at again, so that a busy one is followed in batches.
const SETTLE: Duration = Duration::from_millis(2);
/// How long to wait for a node to reconnect before its output counts as missing. A paced reader waits until it is lost.
const RECONNECT: Duration = Duration::from_secs(3);
/// A running attempt may write faster than it is read, so it gets only so many calls in a row.
const CALLS_PER_TURN: usize = 80;

/// Tells the job's nodes, again and again, that its reader is still there, even while it is not reading.
async fn keep_pacing(app: &App, target: Target) {
    loop {
        let tell_nodes = move |durable: &mut Durable<'_>| {
            let stages = durable.state.job(target.job).into_iter().flat_map(|job| target.stages(job));
            let links = stages
                .flat_map(|stage| durable.state.attempts_of(stage))
                .filter_map(|live| durable.links.of(live.charge.node));
            let mut told = FxHashSet::default();
            links
                .filter(|link| told.insert(link.id))
                .for_each(|link| link.send([ToAgent::Order(Order::Pace(target.job))]));
            Ok(())
        };
        sleep(PACE_EVERY).await;
        _ = app.recorder.read(tell_nodes).await;
    }
}

/// Read or follow tasks' output
#[utoipa::path(
    get,
    path = "/v1/jobs/{target}/logs",
    tag = "jobs",
    operation_id = "read_logs",
    params(TargetPath, LogQuery),
    responses((status = OK, body = LogLine, content_type = "application/x-ndjson", description = "One on each line")),
)]
pub async fn stream(
    State(app): Shared,
    caller: Caller,
    InPath(TargetPath { target }): InPath<TargetPath>,
    InQuery(query): InQuery<LogQuery>,
) -> Result<impl IntoResponse, Problem> {
    let find = move |durable: &mut Durable<'_>| {
        let found = targets::find(&target, &caller.name, durable.state, durable.store)?;
        caller.check_control(durable.state, &found.job)?;
        Ok((found.job.into_owned(), found.target))
    };
    let (job, target) = app.recorder.read(find).await?;
    require!(!query.pace || target.is_whole_job(), "pace", "is only for a whole job");
    require!(query.tail != Some(0), "tail", "must be more than 0");
    let (output, body) = json_lines();
    let reader = Reader {
        app: app.clone(),
        job,
        target,
        output: output.clone(),
        cursor: 0,
        offsets: FxHashMap::default(),
        away_since: FxHashMap::default(),
        paces: query.pace,
        tail: query.tail,
    };
    tokio::spawn(async move {
        tokio::select! {
            _ = reader.run(query) => {}
            () = keep_pacing(&app, target), if query.pace => {}
            () = output.closed() => {}
            () = app.stopping.cancelled() => {}
        }
    });
    Ok(body)
}

/// An attempt whose output is wanted.
struct Source {
    attempt: AttemptId,
    task: TaskId,
    number: u32,
    node: Name,
    /// How much it wrote, once it has ended.
    size: Option<u64>,
    stands_for_task: bool,
    /// Its end was that of its task too.
    has_decided: bool,
    /// It was lost with its node, so its output is a bonus if that has come back.
    is_lost: bool,
}

/// What there is to read, as of one durable version.
#[derive(Default)]
struct Survey {
    sources: Vec<Source>,
    is_final: bool,
    changed: Option<oneshot::Receiver<()>>,
}

struct Reader {
    app: Arc<App>,
    job: Job,
    target: Target,
    output: mpsc::Sender<Vec<u8>>,
    /// How far the history has been read.
    cursor: u64,
    /// For attempts that are partly sent.
    offsets: FxHashMap<AttemptId, [u64; 2]>,
    /// The nodes that have had no link when they were last asked.
    away_since: FxHashMap<Name, Instant>,
    paces: bool,
    tail: Option<u64>,
}

impl Reader {
    async fn run(mut self, query: LogQuery) -> Result<()> {
        let mut survey = self.survey().await?;
        if !query.all {
            let is_live: FxHashSet<_> = survey
                .sources
                .iter()
                .filter(|source| source.size.is_none())
                .map(|source| source.task)
                .collect();
            survey.sources.retain(|source| {
                source.stands_for_task && (source.size.is_none() || !is_live.contains(&source.task))
            });
        }
        survey.sources.sort_by_key(|source| (source.task, source.attempt));
        loop {
            // What has been shown cannot be taken back, so an attempt that may yet lose is not shown.
            if query.winners || query.follow && !query.all {
                survey.sources.retain(|source| source.has_decided || !self.speculates(source.task));
            }
            let (began, offsets) = (Instant::now(), self.offsets.clone());
            for sources in survey
                .sources
                .chunk_by(|a, b| a.node == b.node)
                .flat_map(|sources| sources.chunks(READS_PER_CALL))
            {
                self.read(sources, query.follow && !survey.is_final).await?;
            }
            if !query.follow || survey.is_final {
                return self.send(&[LogLine::End]).await;
            }
            // The more there was to ask in vain, the longer the pause, so that following costs a bounded share.
            let in_vain =
                if offsets == self.offsets { began.elapsed().min(LONGEST_PAUSE / 4) } else { Duration::ZERO };
            let patience = match survey.sources.iter().any(|source| source.size.is_none()) {
                true if in_vain.is_zero() => 5 * SETTLE,
                true => POLL.max(4 * in_vain),
                false => Duration::MAX,
            };
            if let Some(changed) = survey.changed {
                _ = timeout(patience, changed).await;
            }
            sleep(in_vain.clamp(SETTLE, POLL)).await;
            survey = self.survey().await?;
            // Ended attempts stay in the order in which they ended, which puts a stage's output after its parents'.
            let ended = survey.sources.partition_point(|source| source.size.is_some());
            survey.sources[ended..].sort_by(|a, b| (&a.node, a.task).cmp(&(&b.node, b.task)));
        }
    }

    fn speculates(&self, task: TaskId) -> bool {
        self.job.stages.get(task.stage.index()).is_some_and(|stage| stage.spec.rules.speculate)
    }

    async fn survey(&mut self) -> Result<Survey> {
        let (target, mut sources) = (self.target, Vec::new());
        loop {
            let mut cursor = self.cursor;
            let read = move |durable: &mut Durable<'_>| {
                let page = durable.store.attempts_with_output(target, &mut cursor, HISTORY_PAGE)?;
                let (is_last, mut survey) = (page.len() < HISTORY_PAGE, Survey::default());
                for (past, stands_for_task) in page.into_iter().filter(|(past, _)| target.covers(past.task)) {
                    let size = Some(past.report.usage.output.0 as u64);
                    survey.sources.push(Source {
                        attempt: past.id,
                        task: past.task,
                        number: past.number,
                        node: past.node,
                        size,
                        stands_for_task,
                        has_decided: matches!(past.fate, Fate::Succeeded | Fate::Failed | Fate::Cancelled),
                        is_lost: past.outcome == Outcome::Lost,
                    });
                }
                if is_last {
                    let (state, found) =
                        (durable.state, targets::find_target(target, durable.state, durable.store)?);
                    let live = target.stages(&found.job).flat_map(|stage| state.attempts_of(stage));
                    survey.sources.extend(
                        live.filter(|live| !live.is_queued && live.counts() && target.covers(live.task)).map(
                            |live| {
                                let node = state.room().node(live.charge.node).spec.name.clone();
                                Source {
                                    attempt: live.id,
                                    task: live.task,
                                    number: live.number,
                                    node,
                                    size: None,
                                    stands_for_task: state.leads(live),
                                    has_decided: false,
                                    is_lost: false,
                                }
                            },
                        ),
                    );
                    survey.is_final = views::progress(state, &found).0.is_final();
                    survey.changed = Some(durable.watch(target.job));
                }
                Ok((survey, cursor))
            };
            let (page, cursor) = self.app.recorder.read(read).await?;
            self.cursor = cursor;
            sources.extend(page.sources);
            if page.changed.is_some() {
                return Ok(Survey { sources, ..page });
            }
        }
    }

    /// Reads sources that are all on one node. With `will_ask_again`, running ones can wait for a node that is away.
    async fn read(&mut self, mut sources: &[Source], will_ask_again: bool) -> Result<()> {
        let can_wait = |sources: &[Source]| {
            sources.iter().all(|source| source.is_lost || will_ask_again && source.size.is_none())
        };
        let mut calls = 0;
        while let Some(first) = sources.first() {
            let offsets = |source: &Source| self.offsets.get(&source.attempt).copied().unwrap_or_default();
            let reads: Vec<_> = sources
                .iter()
                .map(|source| LogRead {
                    job: self.job.id,
                    attempt: source.attempt,
                    offsets: offsets(source),
                    tail: self.tail,
                })
                .collect();
            let (link, may_return) = self.link(&first.node).await?;
            let reply = match link {
                Some(link) => {
                    let begun = reads.iter().filter(|read| self.paces && read.offsets != [0; 2]);
                    link.send(begun.map(|read| ToAgent::Order(Order::Consumed(read.attempt, read.offsets))));
                    link.read_logs(reads).await
                }
                None => None,
            };
            let mut lines = Vec::new();
            let done = match reply {
                None if can_wait(sources) => return Ok(()),
                None => {
                    let away_since = self.away_since.entry(first.node.clone()).or_insert_with(Instant::now);
                    if may_return && (self.paces || away_since.elapsed() < RECONNECT) {
                        sleep(POLL).await;
                        continue;
                    }
                    let cause = format!("its output is on node {}, which is not connected", first.node);
                    lines.extend(
                        sources
                            .iter()
                            .filter(|source| !source.is_lost)
                            .map(|source| self.missing(source, cause.clone())),
                    );
                    sources.len()
                }
                Some(reply) => {
                    self.away_since.remove(&first.node);
                    let mut chunks = reply.chunks.into_iter().peekable();
                    for (position, source) in sources.iter().enumerate().take(reply.drained.saturating_add(1))
                    {
                        while let Some(chunk) = chunks.next_if(|chunk| chunk.read == position) {
                            self.note_chunk(source, chunk, &mut lines);
                        }
                        if position < reply.drained {
                            self.note_drained(source, &mut lines);
                        }
                    }
                    calls = if reply.drained == 0 && first.size.is_none() { calls + 1 } else { 0 };
                    reply.drained.max(usize::from(calls >= CALLS_PER_TURN)).min(sources.len())
                }
            };
            self.send(&lines).await?;
            sources = &sources[done..];
        }
        Ok(())
    }

    /// The node's link, and whether its lease may still be running.
    async fn link(&self, node: &Name) -> Result<(Option<Arc<Link>>, bool), Problem> {
        let node = node.clone();
        let read = move |durable: &mut Durable<'_>| {
            let is_member = durable
                .links
                .node_id(&node)
                .is_some_and(|id| durable.state.room().node(id).status.is_member());
            Ok((durable.links.named(&node), is_member))
        };
        self.app.recorder.read(read).await
    }

    fn missing(&self, source: &Source, cause: String) -> LogLine {
        LogLine::Missing { task: task_name(&self.job, source.task), attempt: source.number, cause }
    }

    fn note_chunk(&mut self, source: &Source, chunk: LogChunk, lines: &mut Vec<LogLine>) {
        let LogChunk { stream, offset, data, .. } = chunk;
        self.offsets.entry(source.attempt).or_default()[stream as usize] = offset + data.len() as u64;
        let data = match String::from_utf8(data.into()) {
            Ok(text) => LogData::Text(text),
            Err(binary) => LogData::Base64(base64::prelude::BASE64_STANDARD.encode(binary.as_bytes())),
        };
        lines.push(LogLine::Output {
            task: task_name(&self.job, source.task),
            attempt: source.number,
            stream,
            offset,
            data,
        });
    }

    fn note_drained(&mut self, source: &Source, lines: &mut Vec<LogLine>) {
        let Some(size) = source.size else { return };
        let task = task_name(&self.job, source.task);
        let read: u64 = self.offsets.remove(&source.attempt).unwrap_or_default().iter().sum();
        if read < size {
            let cause =
                format!("node {} no longer has {} of its {size} bytes of output", source.node, size - read);
            lines.push(self.missing(source, cause));
        }
        lines.push(LogLine::Closed { task, attempt: source.number });
    }

    async fn send(&self, lines: &[LogLine]) -> Result<()> {
        let mut text = Vec::new();
        for line in lines {
            serde_json::to_writer(&mut text, line)?;
            text.push(b'\n');
        }
        if !text.is_empty() {
            self.output.send(text).await?;
        }
        Ok(())
    }
}
