//! What a backup shows of its original: that the task is just a long one, or that its node is slow.

use ohm_cellstate::{AttemptId, State};

use super::health::Health;
use super::track::Track;
use super::watch::Books;

/// Twins are compared once both have run for so many seconds.
const COMPARED_FROM: f32 = 3.0;
/// They are alike if the slower has this part of the other's speed.
const ALIKE: f32 = 0.85;

impl Books {
    /// Compares the speeds of a running backup and its original.
    pub(super) fn compare_twins(
        &mut self,
        id: AttemptId,
        state: &State,
        health: &mut Health,
        slow_speed: f32,
    ) {
        let Some((backup, original)) = self.pair(id, state) else { return };
        let lag = |track: &Track| track.lag().filter(|lag| track.elapsed >= COMPARED_FROM && !lag.is_bound);
        let Some((own, theirs)) = lag(backup).zip(lag(original)).map(|(own, theirs)| (own.log, theirs.log))
        else {
            return;
        };
        let is_settled = !backup.has_dropped() && !original.has_dropped();
        if (theirs - own).exp() <= slow_speed && theirs.exp() <= slow_speed {
            self.note_outrun(id, state, health);
        } else if is_settled && own.min(theirs).exp() <= slow_speed && (-(own - theirs).abs()).exp() >= ALIKE
        {
            let (twins, stage, node) = ([id, original.attempt], original.stage, original.node);
            twins.into_iter().for_each(|id| self.edit(id, |track| track.is_long = true));
            // Its mates that lag are likely to be long too.
            for mate in state.attempts_on(node).filter(|mate| mate.task.stage_id() == stage) {
                self.edit(mate.id, |track| track.is_odd = true);
            }
            health.hear_matched(node);
        }
    }

    /// For a backup that has been much faster than its original, or has beaten it.
    pub(super) fn note_outrun(&mut self, id: AttemptId, state: &State, health: &mut Health) {
        let Some((backup, original)) = self.pair(id, state) else { return };
        if !original.is_odd {
            health.hear_outrun(original.node);
        }
        if !backup.has_outrun {
            let stage = backup.stage;
            self.cohorts.entry(stage).and_modify(|cohort| cohort.trials.note_success());
            self.edit(id, |track| track.has_outrun = true);
        }
    }

    fn pair(&self, id: AttemptId, state: &State) -> Option<(&Track, &Track)> {
        let backup = self.tracks.get(id).filter(|track| track.is_backup)?;
        Some((backup, self.tracks.get(state.twin(id).filter(|twin| twin.id < id)?.id)?))
    }
}
