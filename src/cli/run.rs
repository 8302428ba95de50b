//! `ohm run`: submit, show output and progress, wait, and pass Ctrl-C on.

use std::io::IsTerminal;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use futures_util::{StreamExt, TryStreamExt, stream};
use indicatif::ProgressBar;
use ohm_cellstate::limits::MAX_SPAN;
use ohm_cellstate::{JobId, JobRequest, Outcome, Span, TaskCounts, WorkState};
use serde::Serialize;

use super::FAILED;
use super::client::{Client, Unreachable};
use super::job_args::JobArgs;
use super::jobs::{note_failures, tally, warn};
use super::lists::scheduler_table;
use super::logs::{Printer, Style};
use super::output::{Output, counted, note};
use super::progress::{self, Progress};
use super::serve::{Interrupts, start_agent};
use crate::agent::{Mode, ServerSource};
use crate::api::{AttemptView, JobView, LogQuery, SchedulerView};
use crate::config::Config;
use crate::home::Home;
use crate::server::{Network, Purpose, Server, ServerOptions};

/// Each takes a connection. The output of later jobs is shown as earlier ones finish.
const JOBS_FOLLOWED_AT_ONCE: usize = 200;
const FAILURES_EXPLAINED: usize = 10;
const SUBMIT_PATIENCE: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct RunArgs {
    /// Use a temporary server on this machine, even if another has been set up
    #[arg(long)]
    local: bool,
    /// The configuration of the temporary server; implies --local
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Start each line of output with its task
    #[arg(long)]
    prefix: bool,
    /// A repeat with the same key follows the same jobs, and submits nothing
    #[arg(long, value_name = "KEY")]
    idempotency_key: Option<String>,
    #[command(flatten)]
    job: JobArgs,
}

#[derive(Serialize)]
struct Summary {
    ids: Vec<JobId>,
    state: WorkState,
    tasks: TaskCounts,
    seconds: f64,
    jobs: Vec<JobView>,
    /// What they did while the run lasted, for any job.
    schedulers: Vec<SchedulerView>,
}

pub async fn run(args: RunArgs, output: Output) -> Result<ExitCode> {
    let requests = args.job.requests().await?;
    let mut interrupts = Interrupts::listen()?;
    if !args.local && args.config.is_none() {
        let home = Home::from_environment()?;
        if let Some(access) = home.client_access()? {
            let client = Client::new(access, Some(home))?;
            return Run { client, args, output, is_embedded: false }.run(requests, &mut interrupts).await;
        } else if std::io::stderr().is_terminal() {
            note("ohm: no server has been set up, so this runs on a temporary one on this machine");
        }
    }
    let mut config = Config::load(args.config.as_deref())?;
    super::sim::note_stand_ins([&config.lineup]);
    // The tasks end with this process anyway, and a run that is suspended for a while should not lose them.
    config.terms.lease = MAX_SPAN;
    let dir =
        tempfile::Builder::new().prefix("ohm-").tempdir().context("cannot make a temporary directory")?;
    let (home, network) = (Home::at(dir.path()), Network::loopback());
    let server =
        Server::start(ServerOptions { home: home.clone(), config, network, purpose: Purpose::Embedded })
            .await?;
    let (client_access, agent_access) = (server.client_access(), server.agent_access());
    let run = async {
        let _agent = start_agent(home, ServerSource::Known(agent_access), Mode::Embedded).await?;
        Run { client: Client::new(client_access, None)?, args, output, is_embedded: true }
            .run(requests, &mut interrupts)
            .await
    };
    server.run_until(run).await
}

struct Run {
    client: Client,
    args: RunArgs,
    output: Output,
    is_embedded: bool,
}

impl Run {
    async fn run(self, requests: Vec<JobRequest>, interrupts: &mut Interrupts) -> Result<ExitCode> {
        let (client, began) = (&self.client, Instant::now());
        let mut submitted = std::pin::pin!(self.submit(requests));
        let mut signal = None;
        let (before, jobs) = tokio::select! {
            submitted = &mut submitted => submitted?,
            first_signal = interrupts.next() => {
                // What has been submitted can be cancelled only once its ids are known.
                signal = Some(first_signal);
                let stuck = "interrupted before the server answered; `ohm jobs` shows whether it took the submission";
                tokio::time::timeout(SUBMIT_PATIENCE, submitted).await.ok().context(stuck)??
            }
        };
        let targets: Vec<_> = jobs.iter().map(|job| job.target.clone()).collect();
        let tasks = progress::total(&jobs).total();
        let mut progress = Progress::new(tasks)?;
        let bar = progress.bar.clone();
        let show_or_cancel = async {
            let shown = self.show_output(&targets, tasks > 1, &bar).await;
            // With nowhere to write, as after `| head`, a local command would be stopped too.
            if shown.as_ref().is_err_and(|error| error.is::<std::io::Error>()) {
                self.cancel(&targets).await?;
            }
            anyhow::Ok(shown)
        };
        let mut finished =
            std::pin::pin!(async { tokio::try_join!(progress.follow(client, jobs), show_or_cancel) });
        let (jobs, shown) = tokio::select! {
            finished = &mut finished => finished?,
            first_signal = async { if let Some(signal) = signal { signal } else { interrupts.next().await } } => {
                signal = Some(first_signal);
                bar.suspend(|| note("ohm: cancelling; press Ctrl-C again to leave without waiting"));
                tokio::select! {
                    finished = async { tokio::try_join!(self.cancel(&targets), finished) } => finished?.1,
                    _ = interrupts.next() => {
                        note("ohm: left without waiting; tasks may still be running");
                        return Ok(ExitCode::from(128 + first_signal));
                    }
                }
            }
        };
        let is_whole = shown?;
        let took = began.elapsed().into();
        let status = client
            .outlast(async || self.summarise(jobs.clone(), &before, took, signal.is_none()).await)
            .await?;
        Ok(ExitCode::from(signal.map_or(status.max(u8::from(!is_whole)), |signal| 128 + signal)))
    }

    /// Says whether all of it could be shown.
    async fn show_output(&self, jobs: &[String], shares_streams: bool, bar: &ProgressBar) -> Result<bool> {
        let style = Style { prefix: self.args.prefix, shares_streams, keeps_stdout: self.output.json };
        let show = async |job: &String| {
            let mut printer = Printer::new(style, bar.clone());
            printer
                .read(
                    &self.client,
                    job,
                    LogQuery { follow: true, all: true, winners: true, pace: true, tail: None },
                )
                .await?;
            Ok(printer.is_whole)
        };
        stream::iter(jobs)
            .map(show)
            .buffer_unordered(JOBS_FOLLOWED_AT_ONCE)
            .try_fold(true, async |all, one| Ok(all && one))
            .await
    }

    async fn cancel(&self, jobs: &[String]) -> Result<()> {
        let cancel = async |job: &String| {
            self.client.outlast(async || self.client.post::<JobView>(&["jobs", job, "cancel"]).await).await
        };
        stream::iter(jobs).map(cancel).buffered(JOBS_FOLLOWED_AT_ONCE).try_for_each(async |_| Ok(())).await
    }

    /// Returns the schedulers' counts from before, and the jobs.
    async fn submit(&self, requests: Vec<JobRequest>) -> Result<(Vec<SchedulerView>, Vec<JobView>)> {
        let client = &self.client;
        let before = client.get(&["schedulers"]).await.map_err(|error| match error.is::<Unreachable>() {
            true => anyhow!("{error}; start it with `ohm serve`, or use --local"),
            false => error,
        })?;
        let submitted = client.submit(requests, self.args.idempotency_key.clone()).await?;
        warn(&submitted);
        let (first, last) =
            submitted.ids.first().zip(submitted.ids.last()).context("the server accepted no job")?;
        Ok((before, client.outlast(async || progress::fetch(client, *first, *last).await).await?))
    }

    /// Returns the exit status.
    async fn summarise(
        &self,
        mut jobs: Vec<JobView>,
        before: &[SchedulerView],
        took: Span,
        explains: bool,
    ) -> Result<u8> {
        let (client, tasks) = (&self.client, progress::total(&jobs));
        let unsuccessful = || jobs.iter().filter(|job| job.state != WorkState::Succeeded);
        let state = unsuccessful()
            .map(|job| job.state)
            .min_by_key(|state| *state != WorkState::Failed)
            .unwrap_or(WorkState::Succeeded);
        let mut status = if state == WorkState::Succeeded { 0 } else { FAILED };
        let mut speaks_for_itself = false;
        if let [job] = &mut jobs[..]
            && tasks.total() == 1
        {
            *job = client.status_after(&job.target, Span::ZERO).await?;
            let has_counted = |attempt: &&AttemptView| {
                attempt.outcome.is_some_and(|outcome| outcome != Outcome::Superseded)
            };
            let last = job.attempts.iter().rfind(has_counted).filter(|_| state == WorkState::Failed);
            status = last.and_then(|attempt| attempt.exit_code?.try_into().ok()).unwrap_or(status);
            // As in a shell, a command that chose its own status needs no comment. Higher ones may be ohm's.
            speaks_for_itself = !self.args.job.is_file()
                && last.is_some_and(|attempt| attempt.exit_code.is_some_and(|code| code < 124));
        }
        for job in jobs
            .iter()
            .filter(|job| job.state != WorkState::Succeeded && explains && !speaks_for_itself)
            .take(FAILURES_EXPLAINED)
        {
            note_failures(client, &job.target).await?;
        }

        let mut schedulers: Vec<SchedulerView> = client.get(&["schedulers"]).await?;
        schedulers.iter_mut().zip(before).for_each(|(now, then)| subtract(now, then));
        if !self.output.json && (self.args.job.is_file() || tasks.total() > 1) {
            note("");
            note(format_args!(
                "{} finished in {took}; tasks: {}",
                counted(jobs.len() as u64, "job"),
                tally(&tasks)
            ));
            if !self.is_embedded {
                note("Meanwhile, in the whole cell:");
            }
            scheduler_table(&schedulers).lines().for_each(note);
        }
        let summary = Summary {
            ids: jobs.iter().map(|job| job.id).collect(),
            state,
            tasks,
            seconds: took.as_secs_f64(),
            jobs,
            schedulers,
        };
        self.output.print(&summary, |_| String::new())?;
        Ok(status)
    }
}

/// Leaves what a scheduler has done since `then`. If the server has restarted meanwhile, its counts already are that.
fn subtract(now: &mut SchedulerView, then: &SchedulerView) {
    if now.started != then.started {
        return;
    }
    now.placements -= then.placements;
    now.transactions -= then.transactions;
    now.conflicts -= then.conflicts;
    now.fallbacks -= then.fallbacks;
    now.refusals -= then.refusals;
    now.total_wait_s -= then.total_wait_s;
    now.busy_s -= then.busy_s;
    // An unchanged record was set before the run, and says nothing about it.
    now.longest_wait_s.take_if(|longest| Some(*longest) == then.longest_wait_s);
}
