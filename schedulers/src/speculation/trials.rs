//! Bounds the backups that a stage gets on a suspicion which only a copy can test.

use ohm_cellstate::{Span, Time};

use super::norm::{Basis, Norm};

/// However the others have fared, there may be another after so long, or after so many of its tasks' durations.
const ANOTHER_AFTER: (Span, f32) = (Span::from_secs(60), 3.0);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Suspicion {
    /// Its node seems sound, so it may just be long.
    Task,
    /// It has stalled, or the tasks on its node lag. They may just be the long ones, or all in one phase.
    Place,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Trials {
    /// In the stage.
    tasks: u32,
    /// By suspicion.
    made: [u32; 2],
    borne_out: u32,
    last: Time,
}

impl Trials {
    pub fn new(tasks: u32) -> Self {
        Self { tasks, ..Self::default() }
    }

    /// `duration` is that of the stage's tasks, in seconds.
    pub fn allow(
        &self,
        suspicion: Suspicion,
        norm: &Norm,
        is_silent: bool,
        (duration, now): (f32, Time),
    ) -> bool {
        let (at_first, for_each_success) = match (suspicion, norm.basis, norm.bandwidth) {
            // A silent copy shows nothing until it ends, which is too late for the rest to follow.
            (Suspicion::Place, ..) if is_silent => (16.max(self.tasks / 4), 4),
            (Suspicion::Place, ..) => (8, 4),
            // One copy is enough to test an estimate.
            (_, Basis::Estimate, _) => (1, 2),
            // Without bytes, a task with more data looks the same.
            (_, _, None) => (2, 2),
            (_, _, Some(_)) => (5, 2),
        };
        let rest = ANOTHER_AFTER.0.max(Span::from_secs_f64((ANOTHER_AFTER.1 * duration).into()));
        self.made[suspicion as usize] < at_first + for_each_success * self.borne_out
            || now - self.last >= rest
    }

    pub fn note_launch(&mut self, suspicion: Suspicion, now: Time) {
        self.made[suspicion as usize] += 1;
        self.last = now;
    }

    /// A backup has won, or has shown itself to be much the faster.
    pub fn note_success(&mut self) {
        self.borne_out += 1;
    }
}
