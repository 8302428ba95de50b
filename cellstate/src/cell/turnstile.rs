//! `max_running_jobs`: a job's first stage opens only when each queue above it, and its user, have a place for it.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::Cell;
use crate::placeable::obstacle;
use crate::{Change, Gate, Job, JobId, Stage};

pub(super) type Turn = (Reverse<i32>, JobId);

fn turn(job: &Job) -> Turn {
    (Reverse(job.priority), job.id)
}

#[derive(Debug, Default)]
pub(super) struct Turnstile {
    running: u32,
    /// A job waits at the first of its gates that it found full.
    waiting: BTreeSet<Turn>,
}

pub(super) type Turnstiles = FxHashMap<Gate, Turnstile>;
pub(super) type Gates = SmallVec<[(Gate, u32); 2]>;

impl Cell {
    pub(super) fn gates(&self, job: &Job) -> Gates {
        self.state.layout().gates(&job.owner, job.queue).collect()
    }

    /// Takes a place at each of the job's gates, or else makes it wait, and says whether it may go on.
    pub(super) fn pass_turnstiles(&mut self, id: JobId) -> bool {
        let (gates, turn) = (self.gates(self.job(id)), turn(self.job(id)));
        for (gate, most) in &gates {
            let turnstile = self.turnstiles.entry(gate.clone()).or_default();
            if turnstile.running >= *most {
                turnstile.waiting.insert(turn);
                return false;
            }
        }
        if !gates.is_empty() && !self.is_placeable(self.job(id)) {
            self.too_large.insert(turn);
            return false;
        }
        self.take_places(gates);
        true
    }

    /// For a job that turns out to be running, whatever the limits say.
    pub(super) fn force_turnstiles(&mut self, id: JobId) {
        let gates = self.leave_turnstiles(id);
        self.take_places(gates);
        self.job(id).stage_ids().for_each(|stage| self.emit(Change::StageOpened(stage)));
    }

    /// One that is not would keep its place for ever.
    fn is_placeable(&self, job: &Job) -> bool {
        let mut stages = job.stage_ids().take(if job.gang { 1 } else { usize::MAX });
        stages.all(|id| obstacle(&self.state, job, id.stage, |node| node.status.is_member()).is_none())
    }

    /// Gives the jobs that no node could hold another chance, if one that has joined since the last call could help.
    pub(super) fn reconsider_too_large(&mut self) {
        let (joined, room) = (std::mem::take(&mut self.joined), &self.state.room);
        let is_helped = |(_, job): &Turn| {
            let fits = |stage: &Stage| joined.iter().any(|node| room.could_hold(stage.shape, *node).is_ok());
            self.state.jobs[job].stages.iter().any(fits)
        };
        for (_, job) in Vec::from_iter(self.too_large.extract_if(.., is_helped)) {
            self.review(job);
        }
    }

    fn take_places(&mut self, gates: Gates) {
        gates.into_iter().for_each(|(gate, _)| self.turnstiles.entry(gate).or_default().running += 1);
    }

    /// For a job that is about to finish. Returns the gates at which to [let others in](Cell::let_in) once it has.
    pub(super) fn leave_turnstiles(&mut self, id: JobId) -> Gates {
        let job = &self.state.jobs[&id];
        let gates = self.gates(job);
        self.too_large.remove(&turn(job));
        for (gate, _) in &gates {
            let turnstile = self.turnstiles.entry(gate.clone()).or_default();
            turnstile.waiting.remove(&turn(job));
            turnstile.running -= u32::from(job.is_under_way());
        }
        gates
    }

    pub(super) fn let_in(&mut self, gates: Gates) {
        for (gate, most) in gates {
            while let Some(turnstile) = self.turnstiles.get_mut(&gate).filter(|own| own.running < most)
                && let Some((_, job)) = turnstile.waiting.pop_first()
            {
                self.review(job);
            }
        }
    }

    /// After a start, or a change to the limits.
    pub(super) fn recount_turnstiles(&mut self) {
        self.turnstiles.clear();
        self.too_large.clear();
        let mut waiting = Vec::new();
        for id in Vec::from_iter(self.state.jobs.keys().copied()) {
            match self.job(id) {
                job if job.is_under_way() => self.take_places(self.gates(job)),
                job if job.awaited.is_empty() => waiting.push(turn(job)),
                _ => {}
            }
        }
        waiting.sort_unstable();
        waiting.into_iter().for_each(|(_, job)| self.review(job));
    }
}
