//! A scheduler's private copy of the cell.

use crate::{Ask, Batch, Change, Charge, Job, Layout, State, ThreadId};

/// Which jobs a copy of the state carries.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Scope {
    /// All of them, with their attempts.
    #[default]
    Cell,
    /// Those dealt to one of a scheduler's `threads`, without attempts.
    Thread { id: ThreadId, threads: u16 },
}

impl Scope {
    pub fn covers(self, job: &Job, layout: &Layout) -> bool {
        match self {
            Self::Cell => true,
            Self::Thread { id, threads } => layout
                .queue(job.queue)
                .scheduler
                .is_some_and(|scheduler| ThreadId::dealt(job.id, scheduler, threads) == id),
        }
    }
}

/// A copy of the state, plus a draft: room that its owner plans to claim, which counts as taken until undone.
#[derive(Debug)]
pub struct Replica {
    state: State,
    /// With no charge, only the queue ledger was drawn on.
    draft: Vec<(Ask, Option<Charge>)>,
}

impl Replica {
    pub(crate) fn of(source: &State, scope: Scope) -> Self {
        let mut state = match scope {
            Scope::Cell => return Self { state: source.clone(), draft: Vec::new() },
            Scope::Thread { .. } => {
                let State { version, time, issued, .. } = *source;
                let (room, timings) = (source.room.clone(), source.timings.clone());
                State { scope, version, time, issued, room, timings, ..State::default() }
            }
        };
        for job in source.jobs.values().filter(|job| scope.covers(job, source.layout())) {
            let mut job = job.clone();
            job.stages.iter_mut().for_each(|stage| stage.live = Default::default());
            state.insert_job(job);
        }
        Self { state, draft: Vec::new() }
    }

    #[inline]
    pub fn state(&self) -> &State {
        &self.state
    }

    /// Applies the next batch. `before` first sees each run of changes that are [alike](Change::is_like).
    #[inline]
    pub fn catch_up(&mut self, batch: &Batch, before: impl FnMut(&[Change], &State)) {
        assert_eq!(batch.from, self.state.version, "a replica takes every batch, in order");
        assert!(self.draft.is_empty(), "changes are applied to the true state");
        self.state.apply_in_runs(batch, Change::is_like, before);
    }

    #[inline]
    pub fn draft(&mut self, ask: Ask, charge: Charge) {
        self.state.room.reserve(&ask, [charge], 1);
        self.draft.push((ask, Some(charge)));
    }

    /// Counts a task against its queue and user as if it had a node.
    pub fn draft_unplaced(&mut self, ask: Ask) {
        self.state.room.charge_ledger(&ask, 1);
        self.draft.push((ask, None));
    }

    #[inline]
    pub fn drafted(&self) -> &[(Ask, Option<Charge>)] {
        &self.draft
    }

    /// Undoes all but the first `kept` entries of the draft.
    pub fn undo_draft(&mut self, kept: usize) {
        for run in self.draft[kept..].chunk_by(|a, b| a.0 == b.0 && a.1.is_some() == b.1.is_some()).rev() {
            match run[0] {
                (ask, Some(_)) => {
                    self.state.room.reserve(&ask, run.iter().filter_map(|(_, charge)| *charge), -1)
                }
                (ask, None) => self.state.room.charge_ledger(&ask, -(run.len() as i64)),
            }
        }
        self.draft.truncate(kept);
    }
}
