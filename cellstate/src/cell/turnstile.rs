//! `max_running_jobs`: a job's first stage opens only when each queue above it, and its user, have a place for it.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::Cell;
use crate::{Gate, Job, JobId};

type Turn = (Reverse<i32>, JobId);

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
        self.take_places(gates);
        true
    }

    fn take_places(&mut self, gates: Gates) {
        gates.into_iter().for_each(|(gate, _)| self.turnstiles.entry(gate).or_default().running += 1);
    }

    /// For a job that is about to finish. Returns the gates at which to [let others in](Cell::let_in) once it has.
    pub(super) fn leave_turnstiles(&mut self, id: JobId) -> Gates {
        let job = &self.state.jobs[&id];
        let gates = self.gates(job);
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
