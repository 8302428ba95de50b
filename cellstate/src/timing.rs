//! How long tasks take, as declared or as learnt from those that have succeeded.

use std::collections::BTreeMap;
use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;
use serde::{Deserialize, Serialize};

use crate::learning::Leaning;
use crate::{Attempt, Job, Rules, Span, StageId, StageIndex, State, Time};

const ENOUGH_SAMPLES: u32 = 3;
/// Between this many and twice as many of the latest recurrences are remembered.
const REMEMBERED: usize = 10_000;

/// On a standard node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Timing {
    pub samples: u32,
    pub mean: Span,
    pub deviation: Span,
}

impl Timing {
    /// What is known from one figure alone.
    fn around(mean: Span) -> Self {
        Self { samples: 0, mean, deviation: Span(mean.0 / 2) }
    }

    pub fn add(&mut self, took: Span) {
        if self.samples == 0 {
            *self = Self::around(took);
        } else {
            self.deviation.0 += ((took.0 - self.mean.0).abs() - self.deviation.0) / 4;
            self.mean.0 += (took.0 - self.mean.0) / 4;
        }
        self.samples = self.samples.saturating_add(1);
    }

    /// Few tasks take longer.
    pub fn longest(&self) -> Span {
        self.mean + self.deviation + self.deviation
    }
}

/// Stands for a user, a job's name and a stage's: work that is taken to last as long each time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Recurrence(u64);

impl Recurrence {
    pub(crate) fn of(job: &Job, stage: StageIndex) -> Option<Self> {
        Some(Self(FxBuildHasher.hash_one((&job.owner, job.name.as_ref()?, &job.stage(stage).spec.name))))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Timings {
    pub durations: Memory<Timing>,
    pub profiles: Memory<Leaning>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Memory<T> {
    recent: BTreeMap<Recurrence, T>,
    older: BTreeMap<Recurrence, T>,
}

impl<T: Copy + Default> Memory<T> {
    pub fn edit(&mut self, recurrence: Recurrence, edit: impl FnOnce(&mut T)) {
        edit(
            self.recent
                .entry(recurrence)
                .or_insert_with(|| self.older.remove(&recurrence).unwrap_or_default()),
        );
        if self.recent.len() >= REMEMBERED {
            self.older = std::mem::take(&mut self.recent);
        }
    }

    pub fn get(&self, job: &Job, stage: StageIndex) -> Option<T> {
        let recurrence = Recurrence::of(job, stage)?;
        self.recent.get(&recurrence).or_else(|| self.older.get(&recurrence)).copied()
    }
}

/// How long a stage's attempts are planned for.
pub(crate) struct Expectation {
    /// On a standard node.
    known: Option<Span>,
    rules: Rules,
}

impl Expectation {
    /// An attempt that outlives it is given twice as long, up to its limit.
    #[inline]
    pub fn end(&self, attempt: &Attempt, state: &State) -> Option<Time> {
        let at_speed = |mean: Span| match state
            .room
            .node(attempt.charge.node)
            .spec
            .speeds
            .slowness(self.rules.profile)
        {
            1.0 => mean,
            slowness => mean.times(slowness),
        };
        let mut duration = self.known.map(at_speed).or(self.rules.expected_duration())?.max(Span(1));
        while attempt.since + duration < state.time {
            duration = duration + duration;
        }
        Some(attempt.since + self.rules.time_limit.map_or(duration, |limit| limit.min(duration)))
    }
}

impl State {
    pub(crate) fn expectation(&self, id: StageId) -> Expectation {
        let job = &self.jobs[&id.job];
        let stage = job.stage(id.stage);
        Expectation {
            known: self.known_timing(job, id.stage).map(|timing| timing.mean),
            rules: Rules { profile: stage.profile(), ..stage.spec.rules },
        }
    }

    /// The stage's estimate; else what its own tasks have taken; else what those of its earlier runs took.
    pub fn known_timing(&self, job: &Job, index: StageIndex) -> Option<Timing> {
        let (stage, is_enough) = (job.stage(index), |timing: &Timing| timing.samples >= ENOUGH_SAMPLES);
        (stage.spec.rules.estimate.map(Timing::around))
            .or_else(|| stage.timing.as_deref().copied().filter(is_enough))
            .or_else(|| self.timings.durations.get(job, index).filter(is_enough))
            .filter(|_| !stage.spec.rules.is_service())
    }

    /// The same or, failing that, the time limit or a guess.
    pub fn timing(&self, job: &Job, index: StageIndex) -> Timing {
        self.known_timing(job, index).unwrap_or_else(|| match job.stage(index).spec.rules.time_limit {
            Some(mean) => Timing { mean, ..Timing::default() },
            None => Timing::around(Rules::UNKNOWN_DURATION),
        })
    }
}
