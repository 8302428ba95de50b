//! Which of a stage's stragglers hold it up, and which of its backups are no longer of use.

use ohm_cellstate::{AttemptId, Symptom};
use rustc_hash::{FxHashMap, FxHashSet};

use super::cohort::Cohort;
use super::health::USUAL_SPELL;
use super::symptoms::{Case, Diagnosis};
use super::targets::MARGIN;
use super::track::{Track, Tracks};

/// A straggler gets a backup if it is expected to need this part of the time until its stage's end.
const WORTH_STARTING: f32 = 0.95;
/// A backup is kept while its original needs this part of the time until the stage's end, or the second part where
/// nodes have been turning slow. It may there trail by so many times a usual spell, or what its original has left.
const WORTH_KEEPING: f32 = 0.9;
const WORTH_INSURING: f32 = 0.3;
const MAY_TRAIL: f32 = 3.0;
/// A backup is recalled once so many passes in a row have found no use in it.
const DOUBTS: u8 = 4;
/// In seconds. A backup that has run for less gives way however far ahead it is.
const SEASONED: f32 = 30.0;
/// A copy has come past its original once it is so many times as far.
const PAST: f32 = 1.02;
/// For one task, not counting those that gave way to waiting work.
const MOST_BACKUPS: u8 = 3;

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

/// One stage's stragglers, and the seconds in which it would end if each had a backup.
struct Outlook {
    cases: FxHashMap<AttemptId, Case>,
    horizon: f32,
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
        let running = || suspects.iter().filter_map(|id| tracks.get(*id));
        let resting = Vec::from_iter(running().filter(|track| track.is_resting()).map(|track| track.node));
        let all_rest =
            4 * resting.len() > 3 * cohort.size() && resting.iter().any(|node| *node != resting[0]);
        let case = |track: &Track| Some((track.attempt, self.case(track, cohort, tracks, all_rest)?));
        let cases: FxHashMap<_, _> = running().filter_map(case).collect();
        if cases.is_empty() && running().all(|track| !track.is_backup) {
            return;
        }
        let outlook = Outlook { horizon: self.horizon(cohort, &cases, tracks), cases };
        let mut doubts = Vec::new();
        for track in running() {
            let is_spare = || self.state.attempt(track.attempt).is_some_and(|own| self.state.is_spare(own));
            match (self.twin(track, tracks), outlook.cases.get(&track.attempt).copied()) {
                (Some(original), _) if is_spare() => {
                    doubts.push((track.attempt, self.needless([original, track], cohort, &outlook, findings)))
                }
                (None, Some(case)) if case.expected_left <= WORTH_STARTING * outlook.horizon => {
                    findings.restrained.push((case, Restraint::NoGain))
                }
                (None, Some(case)) if !track.may_have_backup(&case) => {
                    findings.restrained.push((case, Restraint::Futile))
                }
                (None, Some(case)) => findings.cases.push(case),
                _ => {}
            }
        }
        for (id, needless) in doubts {
            let track = tracks.get_mut(id).expect("it has just been seen");
            track.doubts = if needless.is_some() { track.doubts.saturating_add(1) } else { 0 };
            findings.recalled.extend(needless.filter(|_| track.doubts >= DOUBTS));
        }
    }

    #[inline]
    fn twin<'t>(&self, track: &Track, tracks: &'t Tracks) -> Option<&'t Track> {
        tracks.get(track.has_had_twin.then(|| self.state.twin(track.attempt))??.id)
    }

    fn horizon(&self, cohort: &Cohort, cases: &FxHashMap<AttemptId, Case>, tracks: &Tracks) -> f32 {
        let live = cohort.running.iter().filter_map(|id| tracks.get(*id)).filter(|track| !track.is_stopping);
        let soonest = |track: &Track| match cases.get(&track.attempt) {
            Some(case) => case.expected_left.min(case.copy),
            None => self.left(track, cohort),
        };
        let has_unstarted =
            |track: &Track| self.state.stage(track.stage).is_some_and(|stage| !stage.waiting.is_empty());
        let unstarted = cohort.duration.filter(|_| live.clone().next().is_some_and(has_unstarted));
        let twin = |track: &Track| self.twin(track, tracks).filter(|twin| !twin.is_stopping);
        let ends = live.map(|track| soonest(track).min(twin(track).map_or(f32::INFINITY, soonest)));
        ends.fold(unstarted.unwrap_or(0.0), f32::max)
    }

    /// The one of an original and its backup that should stop, if either should.
    fn needless(
        &self,
        pair: [&Track; 2],
        cohort: &Cohort,
        outlook: &Outlook,
        findings: &mut Findings,
    ) -> Option<AttemptId> {
        let ([original, backup], horizon) = (pair, outlook.horizon);
        let [their_case, own_case] = pair.map(|track| outlook.cases.get(&track.attempt));
        let [theirs, own] = pair.map(|track| {
            outlook
                .cases
                .get(&track.attempt)
                .map_or_else(|| self.left(track, cohort), |case| case.expected_left)
        });
        let is_known = their_case.is_some() || original.projection().is_some();
        // The original's node may be the next to turn slow, and a backup that is close behind would then win.
        let insures = self.health.is_fickle(self.now)
            && own - theirs < MAY_TRAIL * theirs.min(USUAL_SPELL.as_secs_f64() as f32);
        let at_present = their_case.map_or(theirs, |case| case.left);
        let is_of_use = match insures {
            true => at_present > WORTH_INSURING * horizon,
            false => at_present > own.max(WORTH_KEEPING * horizon) || at_present == f32::INFINITY,
        };
        if is_known && !is_of_use {
            return Some(backup.attempt);
        }
        // An original that seems stalled may be in a quiet phase, which its copy has still to go through.
        let may_come_to_rest = their_case.is_some_and(|case| case.symptom == Symptom::Stalled)
            && backup.position() <= PAST * original.position();
        let leads = is_known && theirs > MARGIN * own && backup.elapsed >= SEASONED && !may_come_to_rest;
        findings.leading.extend(leads.then_some(backup.attempt));
        // If the backup straggles too, the one that is behind makes way for a third. Silent twins may both just be long.
        let is_silent = backup.lag().is_some_and(|lag| lag.is_bound);
        let may_be_long = |case: &Case| case.may_just_be_long() || is_silent && case.suspicion.is_some();
        let case = own_case.filter(|case| !may_be_long(case) && original.may_have_backup(case))?;
        (own > MARGIN * case.copy && own > horizon).then_some(pair[usize::from(!leads)].attempt)
    }
}

impl Track {
    fn may_have_backup(&self, case: &Case) -> bool {
        self.backups < if case.may_just_be_long() { 1 } else { MOST_BACKUPS }
    }
}
