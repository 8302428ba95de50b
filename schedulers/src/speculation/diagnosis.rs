//! Which tasks straggle, which of those hold up their stage, and which backups are no longer of use.

use ohm_cellstate::{AttemptId, State, Symptom, Time};
use rustc_hash::{FxHashMap, FxHashSet};

use super::SpeculationSpec;
use super::cohort::Cohort;
use super::health::{CERTAIN, Health, USUAL_SPELL};
use super::nodes::Nodes;
use super::norm::Basis;
use super::targets::MARGIN;
use super::track::{Track, Tracks};

/// A task that k-means sets apart needs only this chance of a slow node.
const LIKELY: f32 = 0.5;
/// On a node that seems sound, a task must be so many times as slow as its siblings, and by so many of their deviations.
const OUTLIER: (f32, f32) = (3.0, 5.0);
/// The same if it is silent, or has only an estimate to be judged by.
const OVERDUE: (f32, f32) = (3.0, 2.5);
/// A stalled task must be overdue by this factor.
const STALL_OVERDUE: f32 = 1.5;
/// A backup must be expected to bring its stage's end forward by this factor, and is recalled under the second.
const WORTH_STARTING: f32 = 1.05;
const WORTH_KEEPING: f32 = 1.01;
const WORTH_INSURING: f32 = 0.85;
/// A backup is recalled once so many passes in a row have found no use in it.
const DOUBTS: u8 = 4;
/// In seconds. A backup that has run for less gives way however far ahead it is.
const SEASONED: f32 = 30.0;
/// Twins are compared once both have run for so many seconds, and are alike if the slower has this part of the other's speed.
const COMPARED_FROM: f32 = 3.0;
const ALIKE: f32 = 0.85;
const MOST_BACKUPS: u8 = 3;
/// A stage may try so many backups of tasks that are slow on sound nodes, and two more for each backup that wins.
const TRIALS: u32 = 2;

/// A straggler. Times are in seconds.
#[derive(Clone, Copy, Debug)]
pub(super) struct Case {
    pub attempt: AttemptId,
    pub symptom: Symptom,
    pub speed: f32,
    /// At its present speed, and if its node may recover.
    pub left: f32,
    pub expected_left: f32,
    /// How long a copy would take on a standard node.
    pub copy: f32,
}

impl Case {
    pub fn is_trial(&self) -> bool {
        matches!(self.symptom, Symptom::SlowTask | Symptom::Overdue)
    }
}

/// Why a straggler has no backup.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
pub enum Restraint {
    #[strum(to_string = "a copy would not end its stage sooner")]
    NoGain,
    #[strum(to_string = "earlier backups have not helped")]
    Futile,
    #[strum(to_string = "backups have their whole budget")]
    Budget,
    #[strum(to_string = "its queue or user is at a limit")]
    Limit,
    #[strum(to_string = "no sound node on another host has spare room")]
    NoRoom,
    #[strum(to_string = "a copy would not finish first on any node with room")]
    NoWin,
}

#[derive(Debug, Default)]
pub(super) struct Findings {
    pub cases: Vec<Case>,
    pub restrained: Vec<(Case, Restraint)>,
    pub recalled: Vec<AttemptId>,
    /// Backups that are far ahead. If such a pair must give up a place, it is the original's.
    pub leading: FxHashSet<AttemptId>,
}

pub(super) struct Diagnosis<'a> {
    pub spec: &'a SpeculationSpec,
    pub state: &'a State,
    pub now: Time,
    pub health: &'a Health,
    pub nodes: &'a Nodes,
}

impl Diagnosis<'_> {
    /// `suspects` are those of the cohort's attempts that may straggle, and its backups.
    pub fn examine(
        &self,
        cohort: &mut Cohort,
        suspects: &[AttemptId],
        tracks: &mut Tracks,
        findings: &mut Findings,
    ) {
        self.compare_twins(suspects, tracks);
        let running = || suspects.iter().filter_map(|id| tracks.get(*id));
        let cases: FxHashMap<_, _> =
            running().filter_map(|track| Some((track.attempt, self.case(track, cohort, tracks)?))).collect();
        if cases.is_empty() && running().all(|track| !track.is_backup) {
            return;
        }
        let left = |track: &Track, of_case: fn(&Case) -> f32| {
            cases.get(&track.attempt).map_or_else(|| self.left(track, cohort), of_case)
        };
        let twin = |track: &Track| self.state.twin(track.attempt).and_then(|twin| tracks.get(twin.id));
        // When the stage would end if every straggler had a backup.
        let soonest = |track: &Track| {
            let own = |track| left(track, |case| case.expected_left.min(case.copy));
            if track.is_backup || track.backups > 0 { twin(track).map(own) } else { None }
                .map_or(own(track), |other| other.min(own(track)))
        };
        let live = cohort.running.iter().filter_map(|id| tracks.get(*id)).filter(|track| !track.is_stopping);
        let stage = running().next().and_then(|track| self.state.stage(track.stage));
        let unstarted = cohort.duration.filter(|_| stage.is_some_and(|stage| !stage.waiting.is_empty()));
        let horizon = live.map(soonest).fold(unstarted.unwrap_or(0.0), f32::max);

        let mut doubts = Vec::new();
        for track in running() {
            let attempt = self.state.attempt(track.attempt).expect("a track is of a live attempt");
            let case = cases.get(&track.attempt).copied();
            match (twin(track), case) {
                (Some(original), _) if self.state.is_spare(attempt) => {
                    let is_known = cases.contains_key(&original.attempt) || original.projection().is_some();
                    let [theirs, own] = [original, track].map(|track| left(track, |case| case.expected_left));
                    // Where nodes have been turning slow, the original's may be next, and a backup close behind would win.
                    let insures = self.health.is_fickle(self.now)
                        && own - theirs < theirs.min(USUAL_SPELL.as_secs_f64() as f32);
                    let least = if insures { WORTH_INSURING } else { WORTH_KEEPING };
                    let is_idle = is_known && left(original, |case| case.left) <= least * horizon;
                    let leads = is_known && theirs > MARGIN * own && track.run_time() >= SEASONED;
                    findings.leading.extend(leads.then_some(track.attempt));
                    // Only one of the two can be replaced by a third.
                    let is_slow = case.is_some_and(|case| {
                        !case.is_trial() && own > MARGIN * case.copy && own > WORTH_STARTING * horizon
                    });
                    let loser = if leads && !is_idle { original.attempt } else { track.attempt };
                    doubts.push((
                        track.attempt,
                        (is_idle || is_slow && original.backups < MOST_BACKUPS).then_some(loser),
                    ));
                }
                (None, Some(case)) if case.expected_left <= WORTH_STARTING * horizon => {
                    findings.restrained.push((case, Restraint::NoGain))
                }
                (None, Some(case)) if track.backups >= if case.is_trial() { 1 } else { MOST_BACKUPS } => {
                    findings.restrained.push((case, Restraint::Futile))
                }
                (None, Some(case)) => findings.cases.push(case),
                _ => {}
            }
        }
        for (id, loser) in doubts {
            let track = tracks.get_mut(id).expect("it has just been seen");
            track.doubts = if loser.is_some() { track.doubts.saturating_add(1) } else { 0 };
            findings.recalled.extend(loser.filter(|_| track.doubts >= DOUBTS));
        }
    }

    /// A task whose copy lags as it does is just a long one.
    fn compare_twins(&self, suspects: &[AttemptId], tracks: &mut Tracks) {
        for id in suspects {
            let lag = |id| {
                let track = tracks
                    .get(id)
                    .filter(|track| track.run_time() >= COMPARED_FROM && !track.has_dropped())?;
                track.lag().filter(|lag| !lag.is_bound).map(|lag| lag.log.exp())
            };
            let Some(twin) = self.state.twin(*id).map(|twin| twin.id) else { continue };
            let Some((slower, faster)) = lag(*id).zip(lag(twin)).map(|(a, b)| (a.min(b), a.max(b))) else {
                continue;
            };
            if slower <= self.spec.slow_speed() && slower / faster >= ALIKE {
                [*id, twin]
                    .into_iter()
                    .for_each(|id| tracks.get_mut(id).into_iter().for_each(|track| track.is_long = true));
            }
        }
    }

    /// Of a task that does not straggle.
    fn left(&self, track: &Track, cohort: &Cohort) -> f32 {
        let by_siblings =
            || (cohort.duration.unwrap_or(0.0) * self.slowness(track, cohort) - track.run_time()).max(0.0);
        track.projection().map_or_else(by_siblings, |(left, _)| left)
    }

    fn slowness(&self, track: &Track, cohort: &Cohort) -> f32 {
        cohort.model.slowness(self.state.room().node(track.node).spec.speeds)
    }

    fn case(&self, track: &Track, cohort: &mut Cohort, tracks: &Tracks) -> Option<Case> {
        let (attempt, age, slowness) = (track.attempt, track.age(self.now), self.slowness(track, cohort));
        if track.is_stopping || self.now - track.since < self.spec.min_run_time {
            return None;
        }
        let projected = track.rate().map(|rate| 1.0 / rate / slowness);
        let endless = |symptom, copy| Case {
            attempt,
            symptom,
            speed: 0.0,
            left: f32::INFINITY,
            expected_left: f32::INFINITY,
            copy,
        };
        if self.nodes.is_out_of_touch(track.node, self.now) {
            return Some(endless(Symptom::Unreachable, projected.or(cohort.duration).unwrap_or(age)));
        }
        let usual = projected.into_iter().chain(cohort.duration).reduce(f32::max);
        if let Some(usual) =
            usual.filter(|usual| track.is_stalled() && age > STALL_OVERDUE * usual * slowness)
        {
            return Some(endless(Symptom::Stalled, usual));
        }
        let verdict = self.health.of(track.node);
        let is_slow = |speed: f32| speed <= self.spec.slow_speed();
        let lag = track.lag().map(|lag| lag.log.exp());
        let declared = cohort.model.slowness(self.nodes.usual_speeds()) / slowness;
        let is_apart = |cohort: &mut Cohort| cohort.sets_apart(track, tracks, self.spec.gap.as_f64() as f32);
        let (symptom, speed) = if verdict.chance >= CERTAIN
            || verdict.chance >= LIKELY && lag.is_some_and(is_slow) && is_apart(cohort)
        {
            (Symptom::SlowNode, verdict.speed)
        } else if is_slow(declared) {
            (Symptom::SlowNode, 1.0)
        } else {
            self.outlier(track, cohort).filter(|_| is_apart(cohort))?
        };
        let (left, whole) = track.projection().or_else(|| {
            // Its siblings on sound nodes have run as long as it, and have not finished either.
            let at_least = (track.norm.basis == Basis::Peers).then_some(age);
            let whole = cohort.duration.map(|usual| usual * slowness).or(at_least)? / speed;
            Some((if symptom == Symptom::Overdue { age } else { (whole - age).max(age / 2.0) }, whole))
        })?;
        let copy = match (symptom, cohort.duration) {
            (Symptom::Overdue, Some(usual)) => usual,
            _ => whole * speed / slowness,
        };
        let slow_for =
            if symptom == Symptom::SlowNode { verdict.stays_slow_for(self.now) } else { f32::INFINITY };
        let expected_left = if left > slow_for { slow_for + (left - slow_for) * speed } else { left };
        Some(Case { attempt, symptom, speed: speed * declared.min(1.0), left, expected_left, copy })
    }

    /// A task that is far slower than the spread of its siblings can explain.
    fn outlier(&self, track: &Track, cohort: &Cohort) -> Option<(Symptom, f32)> {
        let (lag, is_silent) = (track.lag().map(|lag| lag.log.exp()), track.rate().is_none());
        let is_beyond = |speed: f32, (factor, deviations): (f32, f32)| {
            speed * factor.max((deviations * track.norm.spread()).exp()) <= 1.0
        };
        if !is_silent {
            let bounds = if track.norm.basis == Basis::Estimate { OVERDUE } else { (OUTLIER.0, OUTLIER.1) };
            return lag.filter(|speed| is_beyond(*speed, bounds)).map(|speed| (Symptom::SlowTask, speed));
        }
        let at_most = cohort.duration? * self.slowness(track, cohort) / track.run_time();
        // One that moves bytes as fast as the rest has more data. One that computes as hard as they do may have.
        let has_more_data =
            track.norm.bandwidth.is_some() && lag.is_some_and(|speed| speed > self.spec.slow_speed());
        let patience = if track.computes_like(cohort.cpus) { 2.0 } else { 1.0 };
        (!has_more_data && !track.is_long && is_beyond(at_most * patience, OVERDUE))
            .then_some((Symptom::Overdue, at_most))
    }
}

impl Cohort {
    pub fn may_try(&self) -> bool {
        self.trials.made < TRIALS + 2 * self.trials.won
    }
}
