//! Whether one task straggles, why, and how long it and a copy of it would take.

use ohm_cellstate::{AttemptId, Grounds, Milli, Span, State, Symptom, Time};

use super::SpeculationSpec;
use super::cohort::Cohort;
use super::health::{CERTAIN, Health};
use super::nodes::Nodes;
use super::norm::Basis;
use super::track::{Track, Tracks};
use super::trials::Suspicion;

/// A task that k-means sets apart needs only this chance of a slow node.
const LIKELY: f32 = 0.5;
/// On a node that seems sound, a task must lag its siblings by this factor or the gap, and by so many of their standard deviations.
const OUTLIER: (f32, f32) = (2.0, 5.0);
/// If it is silent, or has only an estimate to be judged by: by this factor, and by so many deviations.
const OVERDUE: (f32, f32) = (3.0, 2.5);

/// A straggler. Times are in seconds.
#[derive(Clone, Copy, Debug)]
pub(super) struct Case {
    pub attempt: AttemptId,
    pub symptom: Symptom,
    /// None if there is no doubt.
    pub suspicion: Option<Suspicion>,
    pub speed: f32,
    /// At its present speed, and if its node may recover.
    pub left: f32,
    pub expected_left: f32,
    /// How long a copy would take on a node of the usual speeds.
    pub copy: f32,
}

impl Case {
    pub fn may_just_be_long(&self) -> bool {
        self.suspicion == Some(Suspicion::Task)
    }

    pub fn grounds(&self) -> Grounds {
        let span = |seconds: f32| Span::from_secs_f64(seconds.into());
        Grounds {
            symptom: self.symptom,
            speed: Milli((self.speed * 1000.0).round() as i64),
            left: (self.left.is_finite() && self.symptom != Symptom::Overdue).then(|| span(self.left)),
            copy: span(self.copy),
        }
    }
}

pub(super) struct Diagnosis<'a> {
    pub spec: &'a SpeculationSpec,
    pub state: &'a State,
    pub now: Time,
    pub health: &'a Health,
    pub nodes: &'a Nodes,
}

impl Diagnosis<'_> {
    /// Of a task that does not straggle.
    pub fn left(&self, track: &Track, cohort: &Cohort) -> f32 {
        let by_siblings =
            || (cohort.duration.unwrap_or(0.0) * self.slowness(track, cohort) - track.elapsed).max(0.0);
        track.projection().map_or_else(by_siblings, |(left, _)| left)
    }

    fn slowness(&self, track: &Track, cohort: &Cohort) -> f32 {
        cohort.model.slowness(self.state.room().node(track.node).spec.speeds)
    }

    /// `all_rest` says that its siblings have come to rest too.
    pub fn case(&self, track: &Track, cohort: &mut Cohort, tracks: &Tracks, all_rest: bool) -> Option<Case> {
        let (attempt, age, slowness) = (track.attempt, track.elapsed, self.slowness(track, cohort));
        if track.is_stopping || self.now - track.since < self.spec.min_run_time {
            return None;
        }
        let usual_slowness = cohort.model.slowness(self.nodes.usual_speeds());
        let projected = track.rate().map(|rate| 1.0 / (rate * slowness));
        let endless = |symptom, copy: f32| Case {
            attempt,
            symptom,
            suspicion: (symptom == Symptom::Stalled).then_some(Suspicion::Place),
            speed: 0.0,
            left: f32::INFINITY,
            expected_left: f32::INFINITY,
            copy: copy * usual_slowness,
        };
        if self.nodes.is_out_of_touch(track.node, self.now) {
            return Some(endless(Symptom::Unreachable, projected.or(cohort.duration).unwrap_or(age)));
        }
        let usual = projected.into_iter().chain(cohort.duration).reduce(f32::max);
        let is_stalled = |usual: &f32| track.pauses.is_stalled(age, usual * slowness, cohort.longest_pause);
        if let Some(usual) = usual.filter(is_stalled).filter(|_| !all_rest) {
            return Some(endless(Symptom::Stalled, usual));
        }
        let verdict = self.health.of(track.node);
        let is_slow = |speed: f32| speed <= self.spec.slow_speed();
        let lag = track.lag().map(|lag| lag.log.exp());
        let declared = usual_slowness / slowness;
        let is_apart = |cohort: &mut Cohort| cohort.sets_apart(track, tracks, self.spec.gap.as_f64() as f32);
        let (symptom, speed) = if verdict.chance >= CERTAIN
            || verdict.chance >= LIKELY && lag.is_some_and(is_slow) && is_apart(cohort)
        {
            (Symptom::SlowNode, verdict.speed)
        } else if is_slow(declared) {
            (Symptom::SlowNode, 1.0)
        } else {
            self.outlier(track, cohort).filter(|_| track.norm.basis == Basis::Estimate || is_apart(cohort))?
        };
        let (left, whole) = track.projection().or_else(|| {
            // Its siblings on sound nodes have run as long as it, and have not finished either.
            let at_least = (track.norm.basis == Basis::Peers).then_some(age);
            let whole = cohort.duration.map(|usual| usual * slowness).or(at_least)? / speed;
            Some((if symptom == Symptom::Overdue { age } else { (whole - age).max(age / 2.0) }, whole))
        })?;
        let copy = usual_slowness
            * match (symptom, cohort.duration) {
                (Symptom::Overdue, Some(usual)) => usual,
                _ => whole * speed / slowness,
            };
        let slow_for =
            if symptom == Symptom::SlowNode { verdict.stays_slow_for(self.now) } else { f32::INFINITY };
        let expected_left = if left > slow_for { slow_for + (left - slow_for) * speed } else { left };
        let suspicion = match symptom {
            Symptom::SlowNode => (!verdict.is_proven && !is_slow(declared)).then_some(Suspicion::Place),
            _ => Some(Suspicion::Task),
        };
        Some(Case {
            attempt,
            symptom,
            suspicion,
            speed: speed * declared.min(1.0),
            left,
            expected_left,
            copy,
        })
    }

    /// A task that is far slower than the spread of its siblings can explain.
    fn outlier(&self, track: &Track, cohort: &Cohort) -> Option<(Symptom, f32)> {
        let (lag, is_silent) = (track.lag().map(|lag| lag.log.exp()), track.rate().is_none());
        let is_beyond = |speed: f32, (factor, deviations): (f32, f32)| {
            speed * factor.max((deviations * track.norm.spread).exp()) <= 1.0
        };
        if !is_silent {
            let bounds = if track.norm.basis == Basis::Estimate {
                OVERDUE
            } else {
                (OUTLIER.0.max(self.spec.gap.as_f64() as f32), OUTLIER.1)
            };
            return lag.filter(|speed| is_beyond(*speed, bounds)).map(|speed| (Symptom::SlowTask, speed));
        }
        let at_most = cohort.duration? * self.slowness(track, cohort) / track.elapsed;
        // One that moves bytes as fast as the rest has more data. One that computes as hard as they do may have.
        let has_more_data =
            track.norm.bandwidth.is_some() && lag.is_some_and(|speed| speed > self.spec.slow_speed());
        let patience =
            if track.norm.basis != Basis::Estimate && track.computes_like(cohort.cpus) { 2.0 } else { 1.0 };
        (!has_more_data && !track.is_long && is_beyond(at_most * patience, OVERDUE))
            .then_some((Symptom::Overdue, at_most))
    }
}
