//! Times one-task jobs from submission to placement, in a cell with real threads.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use crossbeam::channel::Receiver;
use itertools::Itertools;
use ohm_cellstate::{Archive, AttemptId, Exit, JobSpec, Name, StageSpec};
use ohm_schedulers::pool::SharedCell;
use serde::Serialize;

use crate::report::Unit;
use crate::work::one_cpu;

pub(crate) const STALLED_AFTER: Duration = Duration::from_secs(120);

/// `placed` must get the probes' placements, and no others.
pub(crate) fn probe(
    shared: &SharedCell,
    queue: &Name,
    placed: &Receiver<(AttemptId, Instant)>,
) -> Result<Duration> {
    let (job, began) = (JobSpec::new(queue.clone(), StageSpec::new(1, one_cpu())), Instant::now());
    shared.edit(|cell| cell.submit(&"user".into(), vec![job], &Archive::new()))?;
    let (attempt, at) = placed.recv_timeout(STALLED_AFTER).context("a probe was not placed")?;
    shared.edit(|cell| cell.end(attempt, Exit::SUCCESS.into()));
    Ok(at - began)
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Waits {
    pub count: usize,
    pub median_s: f64,
    pub p99_s: f64,
    pub longest_s: f64,
}

impl Waits {
    pub(crate) const HEADINGS: [&str; 5] = ["Of", ">Samples", ">Median", ">p99", ">Longest"];

    pub(crate) fn of(waits: impl IntoIterator<Item = Duration>) -> Self {
        let waits = waits.into_iter().sorted().collect_vec();
        let at = |percent: usize| {
            waits.get(waits.len().saturating_sub(1) * percent / 100).map_or(0.0, Duration::as_secs_f64)
        };
        Self { count: waits.len(), median_s: at(50), p99_s: at(99), longest_s: at(100) }
    }

    /// In microseconds.
    pub(crate) fn row(self, name: String) -> Vec<String> {
        let times = [self.median_s, self.p99_s, self.longest_s].map(|time| Unit::Count.show(1e6 * time));
        [name, Unit::Count.show(self.count as f64)].into_iter().chain(times).collect()
    }
}
