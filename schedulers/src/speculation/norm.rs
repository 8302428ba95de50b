//! What a task would do on a sound node, and what its falling short of that says of its node.

use super::health::{Clue, Witness};
use super::pauses::PROMPT;
use super::track::Track;

/// The most that a task counts against any speed of its node, in nats: it may be odd for reasons of its own.
const STRONG: f32 = 6.0;
/// A stage's tasks on one node count for no more than so many, since they could all be odd in one way.
const INDEPENDENT_TASKS: f32 = 3.0;
/// The most that they count together if nothing like them runs elsewhere: an estimate may be wrong, and a drop in
/// speed may be the next phase.
const WEAK: f32 = 2.5;
/// In seconds. A run time is uncertain by about as much.
const START_UP: f32 = 0.2;
const OVERTAKEN: f32 = 1.02;
/// One task may take so many times as long over its start-up as the others.
const LATE_START: f32 = 1.5;

/// What a norm comes from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Basis {
    #[default]
    Nothing,
    Estimate,
    /// Siblings on its own node, which say nothing of that.
    Mates,
    /// Siblings on other nodes, of which few still run.
    Finished,
    /// Siblings that run on other nodes now.
    Peers,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Norm {
    pub basis: Basis,
    pub rate: Option<f32>,
    pub bandwidth: Option<f32>,
    /// Enough siblings have finished, or none has and there is an estimate, so that a silent task can be called late.
    pub is_settled: bool,
    /// The furthest that a running sibling has come without slowing down: of the silent ones, and of the rest.
    pub frontier: [f32; 2],
    /// Of the logarithm of a task's speed about the norm, and of the norm itself.
    pub variances: [f32; 2],
    /// The standard deviation of a sound task's lag.
    pub spread: f32,
    /// The seconds until a task first reports.
    pub start_up: f32,
    /// The stage's tasks on its node, which share the norm's error.
    pub mates: f32,
}

/// A speed, as the logarithm of a part of the norm.
#[derive(Clone, Copy, Debug)]
pub(super) struct Lag {
    pub log: f32,
    /// It is no faster than this, and may be slower.
    pub is_bound: bool,
}

impl Lag {
    const BEHIND: f32 = -0.4;
    const NEARLY_DUE: f32 = 0.35;

    #[inline]
    pub fn is_behind(self) -> bool {
        self.log < Self::BEHIND
    }

    /// A silent task shows that only when it is nearly due, which is when its mates on the node finish.
    #[inline]
    pub fn may_be_behind(self) -> bool {
        self.log < if self.is_bound { Self::NEARLY_DUE } else { Self::BEHIND }
    }
}

impl Norm {
    /// A task is slow only if its progress and its bytes both are. Slow progress alone is more data, and few bytes
    /// alone are another phase.
    #[inline]
    pub fn lag(&self, rate: Option<f32>, bandwidth: Option<f32>, run_time: f32) -> Option<Lag> {
        let part = |own: Option<f32>, usual: Option<f32>| Some(own? / usual?);
        let (by_rate, by_bytes) = (part(rate, self.rate), part(bandwidth, self.bandwidth));
        // All that is known of the progress of a silent task is that it has not finished.
        let at_most = part(Some(1.0 / run_time), self.rate).filter(|_| {
            self.is_settled && rate.is_none() && (by_bytes.is_none() || self.basis != Basis::Peers)
        });
        let measured = [by_rate, by_bytes].into_iter().flatten().reduce(f32::max);
        let is_bound = at_most > measured;
        Some(Lag { log: if is_bound { at_most } else { measured }?.ln(), is_bound })
    }

    #[inline]
    pub fn witness(&self, lag: Lag, run_time: f32) -> Option<Witness> {
        let variance = self.variances[0] + self.mates * self.variances[1] + (START_UP / run_time).powi(2);
        let is_weak = matches!(self.basis, Basis::Nothing | Basis::Estimate);
        let (log_speed, is_bound, weight) = (lag.log, lag.is_bound, self.weight(is_weak));
        (self.basis != Basis::Mates).then_some(Witness { log_speed, is_bound, variance, weight, is_weak })
    }

    #[inline]
    fn weight(&self, is_weak: bool) -> f32 {
        (if is_weak { WEAK } else { STRONG * self.mates.min(INDEPENDENT_TASKS) }) / self.mates
    }
}

impl Track {
    /// Whether a peer has come past this point at full speed. Until one has, a slowdown may be a phase of every task.
    #[inline]
    fn is_overtaken(&self) -> bool {
        self.norm.basis == Basis::Peers
            && self.norm.frontier[usize::from(self.rate().is_some())] > OVERTAKEN * self.position()
    }

    /// Whether it has taken about as long as its siblings to report, and has not yet shown its speed since.
    #[inline]
    fn is_starting_up(&self) -> bool {
        let (usual, first) = (self.norm.start_up, self.pauses.first().unwrap_or(self.elapsed));
        usual > PROMPT && self.is_warming_up() && first <= LATE_START * usual && self.elapsed < 5.0 * usual
    }

    /// Its progress and bytes in a second, as far as a change in them can be trusted.
    #[inline]
    pub fn speeds(&self) -> [Option<f32>; 2] {
        let surge = if self.is_overtaken() { self.trend.surge } else { self.trend.surge.max(1.0) };
        [self.rate(), self.bandwidth()].map(|mean| Some(mean? * surge))
    }

    #[inline]
    pub fn lag(&self) -> Option<Lag> {
        if self.is_starting_up() {
            return None;
        }
        let [rate, bandwidth] = self.speeds();
        let lag =
            self.norm.lag(rate, bandwidth, self.elapsed).filter(|_| self.elapsed > 0.0 && !self.is_long)?;
        // Bytes that have stopped coming were its start, and say no more than its not having finished.
        Some(Lag { is_bound: lag.is_bound || rate.is_none() && self.has_no_traffic(), ..lag })
    }

    /// How it compares with its siblings, and with itself at its best.
    #[inline]
    pub fn clue(&self, lag: Option<Lag>) -> Clue {
        let (norm, has_peers) = (&self.norm, self.norm.basis == Basis::Peers);
        let is_telling = self.has_dropped() && norm.mates > 0.0 && (!has_peers || self.is_overtaken());
        let slowdown = is_telling.then(|| Witness {
            log_speed: self.trend.drop.ln(),
            is_bound: true,
            variance: (self.trend.error / self.trend.drop).powi(2),
            weight: norm.weight(!has_peers),
            is_weak: !has_peers,
        });
        let level = lag
            .filter(|lag| (has_peers || slowdown.is_none()) && !(self.is_odd && lag.is_behind()))
            .and_then(|lag| norm.witness(lag, self.elapsed));
        [level, slowdown]
    }
}
