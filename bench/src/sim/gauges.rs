//! The truth about the attempts of stages that speculate: how far each is, what its agent would report, and
//! whether it straggles.

use ohm_cellstate::{AttemptId, Bytes, Ending, Fate, Milli, Outcome, Progress, Signal, Span, Time};
use rand::RngExt;
use rand_chacha::ChaCha8Rng;
use rustc_hash::FxHashMap;

use super::SpeculationResult;
use crate::scenario::Signals;

#[derive(Clone, Copy)]
pub(super) struct Load {
    pub bytes: Bytes,
    pub cpus: Milli,
    pub is_backup: bool,
}

struct Gauge {
    attempt: AttemptId,
    load: Load,
    since: Time,
    /// How long all of it takes when its node is as fast as it says.
    usual: Span,
    /// The part that was done when its speed last changed, and that time.
    done: (f64, Time),
    /// The part that it does in a microsecond. None once its node is down.
    rate: Option<f64>,
    /// At some time a new copy on a sound node would have finished first.
    straggles: bool,
    has_had_backup: bool,
}

impl Gauge {
    #[inline]
    fn done(&self, now: Time) -> f64 {
        (self.done.0 + self.rate.unwrap_or(0.0) * (now - self.done.1).0 as f64).min(1.0)
    }

    fn set_end(&mut self, finishes: Time, now: Time) {
        self.done = (self.done(now), now);
        self.rate = Some(if finishes == Time::NEVER {
            0.0
        } else {
            (1.0 - self.done.0) / (finishes - now).0.max(1) as f64
        });
        self.straggles |= finishes != Time::NEVER && finishes - now > self.usual + Span(1);
    }
}

#[derive(Default)]
pub(super) struct Gauges {
    all: Vec<Gauge>,
    positions: FxHashMap<AttemptId, usize>,
    /// None until a task that speculates has started.
    pub score: Option<SpeculationResult>,
}

impl Gauges {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub fn start(&mut self, attempt: AttemptId, load: Load, usual: Span, finishes: Time, now: Time) {
        let (done, rate) = ((0.0, now), None);
        let mut gauge =
            Gauge { attempt, load, since: now, usual, done, rate, straggles: false, has_had_backup: false };
        gauge.set_end(finishes, now);
        self.positions.insert(attempt, self.all.len());
        self.all.push(gauge);
        self.score.get_or_insert_default().backups += u64::from(load.is_backup);
    }

    fn get_mut(&mut self, attempt: AttemptId) -> Option<&mut Gauge> {
        self.positions.get(&attempt).map(|at| &mut self.all[*at])
    }

    pub fn set_end(&mut self, attempt: AttemptId, finishes: Time, now: Time) {
        self.get_mut(attempt).into_iter().for_each(|gauge| gauge.set_end(finishes, now));
    }

    pub fn halt(&mut self, attempt: AttemptId, now: Time) {
        if let Some(gauge) = self.get_mut(attempt) {
            (gauge.done, gauge.rate, gauge.straggles) = ((gauge.done(now), now), None, true);
        }
    }

    pub fn note_backup(&mut self, original: AttemptId) {
        let Some(gauge) = self.get_mut(original) else { return };
        let is_first = !std::mem::replace(&mut gauge.has_had_backup, true) && !gauge.load.is_backup;
        let (straggles, score) = (gauge.straggles, self.score.get_or_insert_default());
        score.tasks_backed_up += u64::from(is_first);
        score.tasks_rightly_backed_up += u64::from(is_first && straggles);
    }

    /// Returns how long it ran, and all its bytes.
    pub fn end(&mut self, ending: &Ending, now: Time) -> Option<(Span, Bytes)> {
        let at = self.positions.remove(&ending.attempt)?;
        let gauge = self.all.swap_remove(at);
        self.all.get(at).into_iter().for_each(|moved| _ = self.positions.insert(moved.attempt, at));
        let (score, is_backup) = (self.score.get_or_insert_default(), gauge.load.is_backup);
        let stopped = if gauge.rate.is_some() { now } else { gauge.done.1 };
        let cpu_s = (stopped - gauge.since).as_secs_f64() * gauge.load.cpus.as_f64();
        score.cpu_s += cpu_s;
        score.wasted_cpu_s += if ending.fate == Fate::Undecided { cpu_s } else { 0.0 };
        score.backups_won += u64::from(is_backup && ending.outcome == Outcome::Succeeded);
        score.stragglers += u64::from(!is_backup && gauge.straggles);
        score.stragglers_backed_up += u64::from(!is_backup && gauge.straggles && gauge.has_had_backup);
        Some((now - gauge.since, gauge.load.bytes))
    }

    #[inline]
    pub fn signals(&self, now: Time, kinds: Signals, rng: &mut ChaCha8Rng) -> impl Iterator<Item = Signal> {
        self.all.iter().filter(move |gauge| gauge.rate.is_some() && gauge.since < now).map(move |gauge| {
            let (done, run_time) = (gauge.done(now), now - gauge.since);
            let reported = done * (1.0 + kinds.progress_error * f64::from(2.0 * rng.random::<f32>() - 1.0));
            let progress = Progress::try_from(reported.min(1.0) as f32).ok().filter(|_| kinds.progress);
            Signal {
                attempt: gauge.attempt,
                run_time,
                cpu_time: Span(run_time.0.saturating_mul(gauge.load.cpus.0) / Milli::ONE.0),
                io: Bytes((gauge.load.bytes.0 as f64 * done) as i64),
                progress: progress.map(|progress| (progress, run_time)),
            }
        })
    }
}
