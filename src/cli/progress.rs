//! Follows the jobs of a run to their end, with a bar on a terminal and an occasional line elsewhere.

use std::io::IsTerminal;
use std::time::{Duration, Instant};

use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};
use ohm_cellstate::{JobId, Span, TaskCounts};

use super::client::Client;
use super::jobs::{explain, tally};
use super::lists::JobFilter;
use super::output::note;
use crate::api::{JobView, Why};

const REFRESH: Span = Span::from_millis(100);
const LINE_EVERY: Duration = Duration::from_secs(5);
/// When nothing of the run has been running for this long, it says why.
const STALLED: Duration = Duration::from_secs(2);
const JOBS_PER_PAGE: usize = 10_000;

pub struct Progress {
    pub bar: ProgressBar,
    has_several_tasks: bool,
    last_line: Instant,
    last_running: Instant,
    last_explanation: String,
}

impl Progress {
    /// A single task gets no bar: it behaves as a local command would.
    pub fn new(tasks: u64) -> Result<Self> {
        let style = ProgressStyle::with_template("{elapsed:>3} [{bar:20}] {pos}/{len} {wide_msg}")?
            .progress_chars("=> ");
        let bar = if tasks > 1 { ProgressBar::new(tasks).with_style(style) } else { ProgressBar::hidden() };
        let now = Instant::now();
        Ok(Self {
            bar,
            has_several_tasks: tasks > 1,
            last_line: now,
            last_running: now,
            last_explanation: String::new(),
        })
    }

    /// `jobs` are one submission's, so their ids are consecutive. Returns them once all have finished.
    pub async fn follow(&mut self, client: &Client, mut jobs: Vec<JobView>) -> Result<Vec<JobView>> {
        while let Some(first) = jobs.iter().position(|job| !job.state.is_final()) {
            self.show(client, &jobs, first).await;
            let began = Instant::now();
            jobs[first] =
                client.outlast(async || client.status_after(&jobs[first].target, REFRESH).await).await?;
            let rest = jobs[first + 1..].iter().filter(|job| !job.state.is_final()).map(|job| job.id);
            if let Some((oldest, newest)) = rest.clone().min().zip(rest.max()) {
                let waited = began.elapsed();
                for job in client.outlast(async || fetch(client, oldest, newest).await).await? {
                    let at = (job.id.0 - jobs[0].id.0) as usize;
                    jobs[at] = job;
                }
                // Listing very many jobs takes a bounded share of the server's time.
                tokio::time::sleep((4 * (began.elapsed() - waited)).saturating_sub(waited)).await;
            }
        }
        self.bar.finish_and_clear();
        Ok(jobs)
    }

    async fn show(&mut self, client: &Client, jobs: &[JobView], first_unfinished: usize) {
        let tasks = total(jobs);
        self.bar.set_length(tasks.total());
        self.bar.set_position(tasks.finished());
        self.bar.set_message(tally(&TaskCounts { succeeded: 0, ..tasks }));
        if self.has_several_tasks && !std::io::stderr().is_terminal() && self.last_line.elapsed() > LINE_EVERY
        {
            self.last_line = Instant::now();
            note(format_args!("ohm: {}", tally(&tasks)));
        }
        if tasks.running > 0 {
            self.last_running = Instant::now();
        } else if self.last_running.elapsed() > STALLED {
            self.last_running = Instant::now();
            let why = client.get::<Why>(&["jobs", &jobs[first_unfinished].target, "why"]).await.ok();
            let waiting = why.iter().flat_map(|why| &why.reasons).find(|entry| !entry.state.is_final());
            // Compared by kind, since the details hold amounts and times that keep changing.
            if let Some((kind, entry)) =
                waiting.map(|entry| (format!("{} {:?}", entry.task, entry.reason), entry))
                && std::mem::replace(&mut self.last_explanation, kind.clone()) != kind
            {
                self.bar.suspend(|| note(format_args!("ohm: {}", explain(entry))));
            }
        }
    }
}

pub fn total(jobs: &[JobView]) -> TaskCounts {
    let mut tasks = TaskCounts::default();
    jobs.iter().for_each(|job| tasks += job.tasks);
    tasks
}

/// The jobs from `oldest` to `newest`, in order.
pub async fn fetch(client: &Client, oldest: JobId, newest: JobId) -> Result<Vec<JobView>> {
    let mut jobs = Vec::new();
    for start in (oldest.0..=newest.0).step_by(JOBS_PER_PAGE) {
        let limit = JOBS_PER_PAGE.min((newest.0 - start + 1) as usize);
        let page = JobFilter { before: Some(start + limit as u64), limit, ..JobFilter::default() }
            .fetch(client)
            .await?;
        anyhow::ensure!(
            page.len() == limit && page[limit - 1].id.0 == start,
            "some of the jobs are past the history's retention"
        );
        jobs.extend(page.into_iter().rev());
    }
    Ok(jobs)
}
