//! The last hour of the cell's use and the schedulers' counts, for the page's plots. It is sampled from what is
//! published anyway, so it costs a commit nothing.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use jiff::Timestamp;
use ohm_cellstate::{Name, Span};
use parking_lot::Mutex;
use serde::Serialize;
use tokio::time::MissedTickBehavior;
use utoipa::ToSchema;

use super::App;
use super::overview::percents_used;
use crate::api::{SchedulerView, timestamp};

const EVERY: Span = Span::from_secs(2);
const SAMPLES_KEPT: usize = 1800;
const SAMPLES_LISTED: usize = 150;

#[derive(Clone, Serialize, ToSchema)]
pub struct Sample {
    #[schema(value_type = String, format = DateTime)]
    time: Timestamp,
    /// These three are what tasks have been given, in percent, or null if the cell has none.
    cpu: Option<f64>,
    memory: Option<f64>,
    gpu: Option<f64>,
    running: u64,
    pending: u64,
    #[schema(value_type = BTreeMap<String, Effort>)]
    schedulers: BTreeMap<Name, Effort>,
}

/// What a scheduler has done since it started.
#[derive(Clone, Serialize, ToSchema)]
struct Effort {
    placements: u64,
    transactions: u64,
    conflicts: u64,
    fallbacks: u64,
    busy_s: f64,
}

impl Sample {
    fn take(app: &App) -> Self {
        let overview = app.recorder.overview.load();
        let [cpu, memory, gpu] = percents_used(&overview.used, &overview.capacity);
        let effort = |view| {
            let SchedulerView { name, placements, transactions, conflicts, fallbacks, busy_s, .. } = view;
            (name, Effort { placements, transactions, conflicts, fallbacks, busy_s })
        };
        Self {
            time: timestamp(app.clock.now()),
            cpu,
            memory,
            gpu,
            running: overview.tasks.running,
            pending: overview.tasks.pending,
            schedulers: app.metrics.scheduler_views().into_iter().map(effort).collect(),
        }
    }
}

/// The oldest first, each with its number.
#[derive(Default)]
pub struct Activity(Mutex<VecDeque<(usize, Sample)>>);

impl Activity {
    /// Thinned by their numbers, so that a plot keeps its shape from one call to the next.
    pub fn over(&self, period: Span) -> Vec<Sample> {
        let wanted = ((period.0 / EVERY.0) as usize).clamp(1, SAMPLES_KEPT);
        let samples = self.0.lock();
        let recent = samples.range(samples.len().saturating_sub(wanted + 1)..);
        let stride = (recent.len().max(2) - 1).div_ceil(SAMPLES_LISTED);
        recent.filter(|(number, _)| number % stride == 0).map(|(_, sample)| sample.clone()).collect()
    }

    fn add(&self, sample: Sample) {
        let mut samples = self.0.lock();
        let number = samples.back().map_or(0, |(last, _)| last + 1);
        if samples.len() > SAMPLES_KEPT {
            samples.pop_front();
        }
        samples.push_back((number, sample));
    }
}

/// Returns when the server stops.
pub async fn record(app: Arc<App>) {
    let mut ticks = tokio::time::interval(EVERY.into());
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    while app.stopping.run_until_cancelled(ticks.tick()).await.is_some() {
        app.activity.add(Sample::take(&app));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_period_gives_few_samples_and_an_hour_is_kept() {
        let activity = Activity::default();
        assert!(activity.over(EVERY).is_empty());
        for running in 0..=6000 {
            let (time, cpu, memory, gpu, pending, schedulers) = Default::default();
            activity.add(Sample { time, cpu, memory, gpu, running, pending, schedulers });
        }
        for (seconds, first, count) in [(0, 5999, 2), (300, 5850, 151), (900, 5550, 151), (86_400, 4200, 151)]
        {
            let samples = activity.over(Span::from_secs(seconds));
            assert_eq!((samples[0].running, samples.len()), (first, count), "{seconds} s");
        }
    }
}
