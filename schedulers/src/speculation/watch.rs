//! The speculator's replica, and what it derives from the changes: a track for each attempt, a cohort for each stage.

use ohm_cellstate::{
    Attempt, AttemptId, Batch, Change, Ending, Job, Outcome, Placement, Presence, Replica, Signal, StageId,
    Start, State, TaskIndex, Time, Usage,
};
use rustc_hash::FxHashMap;

use super::cohort::Cohort;
use super::health::Health;
use super::nodes::Nodes;
use super::track::{Track, Tracks};
use crate::locality::{Locality, listed_input};

pub(super) struct Watch {
    pub replica: Replica,
    pub books: Books,
}

#[derive(Default)]
pub(super) struct Books {
    pub tracks: Tracks,
    pub cohorts: FxHashMap<StageId, Cohort>,
    pub nodes: Nodes,
    pub locality: Locality,
}

impl Watch {
    /// What `earlier` knew of the attempts that still run is kept.
    pub fn new(replica: Replica, earlier: Option<Self>) -> Self {
        let (state, mut earlier) =
            (replica.state(), earlier.map(|earlier| earlier.books).unwrap_or_default());
        let mut books = Books { nodes: Nodes::of(state.room(), state.time()), ..Books::default() };
        books.cohorts.extend(earlier.cohorts.drain().filter(|(stage, _)| state.stage(*stage).is_some()));
        books.cohorts.values_mut().for_each(|cohort| cohort.running.clear());
        for attempt in state.attempts().filter(|attempt| !attempt.is_queued) {
            let Attempt { id, task, charge, since, is_backup, has_won, stop, .. } = *attempt;
            let new = || Track::new(id, task.stage_id(), charge.node, since, is_backup);
            let mut track = earlier.tracks.remove(id).unwrap_or_else(new);
            track.is_stopping = stop.is_some() || has_won;
            track.has_had_twin |= state.twin(id).is_some();
            books.start(track, task.index, state);
        }
        Self { replica, books }
    }

    pub fn apply(&mut self, batch: &Batch, health: &mut Health) {
        self.replica.catch_up(batch, |run, state| {
            self.books.locality.observe(run, state);
            run.iter().for_each(|change| self.books.observe(change, state, health));
        });
    }
}

impl Books {
    /// `state` is from before the change.
    #[inline]
    fn observe(&mut self, change: &Change, state: &State, health: &mut Health) {
        match change {
            Change::Placed(Placement { start: Start::Queued, .. }) => {}
            Change::Placed(placement) | Change::Promoted(placement) => {
                let Placement { attempt, task, charge, start, .. } = *placement;
                self.nodes.note_start();
                self.start(
                    Track::new(attempt, task.stage_id(), charge.node, state.time(), start == Start::Backup),
                    task.index,
                    state,
                );
            }
            Change::Ended(ending) => {
                if ending.outcome == Outcome::Succeeded {
                    self.note_outrun(ending.attempt, state, health);
                }
                self.end(ending, state.time());
            }
            Change::Twinned { original, backup, .. } => {
                let Some(track) = self.tracks.get_mut(*original) else { return };
                (track.backups, track.has_had_twin) = (track.backups.saturating_add(1), true);
                let inherited = (track.backups, track.is_long);
                self.edit(*backup, |track| (track.backups, track.is_long) = inherited);
            }
            Change::Stopping { attempt, .. } => self.edit(*attempt, |track| track.is_stopping = true),
            Change::Won(attempt) => {
                self.note_outrun(*attempt, state, health);
                self.edit(*attempt, |track| track.is_stopping = true);
            }
            Change::JobFinished(job) => {
                for stage in state.job(*job).into_iter().flat_map(Job::stage_ids) {
                    self.cohorts.entry(stage).and_modify(|cohort| {
                        cohort.is_over = true;
                        cohort.review_now();
                    });
                }
            }
            Change::NodeSet { node, spec, status } => {
                let old = (node.index() < state.room().node_slots()).then(|| state.room().node(*node));
                let is_new = old.is_none_or(|old| {
                    old.spec.speeds != spec.speeds || old.status.presence == Presence::Removed
                });
                // An operator who resumes a node has seen to it.
                let is_resumed = status.set_aside.is_none()
                    && old
                        .and_then(|old| old.status.set_aside)
                        .is_some_and(|aside| aside.until > state.time())
                    && !self.nodes.is_needed(*node)
                    && !health.of(*node).is_sound();
                if is_new || is_resumed {
                    health.forget(*node);
                }
                self.nodes.note(*node, *status, is_new, state.time());
            }
            _ => {}
        }
    }

    pub(super) fn edit(&mut self, id: AttemptId, edit: impl FnMut(&mut Track)) {
        self.tracks.get_mut(id).into_iter().for_each(edit);
    }

    #[inline]
    fn start(&mut self, mut track: Track, task: TaskIndex, state: &State) {
        let StageId { job, stage } = track.stage;
        if let Some(job) = state.job(job).filter(|job| job.stage(stage).spec.rules.speculate) {
            if listed_input(job.stage(stage)).is_some() {
                let read = self.locality.read_time(state.room(), job, (stage, task), track.node);
                track.fetches_for = read.as_secs_f64() as f32;
            }
            let cohort = self.cohorts.entry(track.stage).or_insert_with(|| Cohort::new(state, job, stage));
            cohort.is_over = false;
            cohort.running.push(track.attempt);
            cohort.review_soon();
            self.tracks.insert(track);
        }
    }

    #[inline]
    fn end(&mut self, ending: &Ending, now: Time) {
        let Some(track) = self.tracks.remove(ending.attempt) else { return };
        let measured = ending.report.as_ref().map(|report| report.usage).filter(|usage| usage.run_time.0 > 0);
        let usage = measured.unwrap_or(Usage { run_time: now - track.since, ..Usage::default() });
        if let Some(cohort) = self.cohorts.get_mut(&track.stage) {
            cohort.note_end(&track, (ending.outcome == Outcome::Succeeded).then_some(usage));
        }
    }

    #[inline]
    pub fn hear(&mut self, signal: &Signal) {
        let Some(track) = self.tracks.get_mut(signal.attempt) else { return };
        let had_dropped = track.has_dropped();
        if track.hear(signal)
            && let Some(cohort) = self.cohorts.get_mut(&track.stage)
        {
            // If its siblings have slowed down too, that must be known before their nodes are judged.
            if track.has_dropped() == had_dropped { cohort.review_soon() } else { cohort.review_now() }
        }
    }
}
