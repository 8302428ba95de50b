//! Going on from an old copy of the state.

use crate::{AttemptId, Span, State, Version};

/// More of something than a cell uses up in a given time: a burst, and a steady rate.
struct Allowance {
    burst: u64,
    per_hour: u64,
    highest: u64,
}

const JOBS: Allowance = Allowance { burst: 1_000_000, per_hour: 360_000, highest: 1 << 53 };
const ATTEMPTS: Allowance =
    Allowance { burst: 100_000_000, per_hour: 36_000_000, highest: AttemptId(u64::MAX).serial() };
const EPOCHS: Allowance = Allowance { burst: 1000, per_hour: 60, highest: Version::LAST_EPOCH };

impl Allowance {
    /// However old the copy is, most of the ids that are left stay free.
    fn past(&self, last: u64, age: Span) -> u64 {
        let steady = self.per_hour as f64 * age.as_secs_f64().max(0.0) / 3600.0;
        last + (self.burst + steady as u64).min((self.highest - last) / 16)
    }
}

impl State {
    /// Passes over the ids and versions that the cell may have given out in the `age` since this copy was made.
    /// Agents, logs and clients still have those, and would take a new job or attempt for the one that they know.
    pub fn skip_lost_ids(&mut self, age: Span) {
        self.issued.job = JOBS.past(self.issued.job, age);
        self.issued.attempt = ATTEMPTS.past(self.issued.attempt, age);
        self.version = Version::start_of(EPOCHS.past(self.version.epoch(), age));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn restored(mut state: State, days: i64) -> State {
        state.skip_lost_ids(Span::from_secs(days * 86_400));
        state
    }

    #[test]
    fn a_later_restore_of_the_same_copy_starts_past_an_earlier_one() {
        let ids = |days| {
            let state = restored(State::default(), days);
            (state.issued.job, state.issued.attempt, state.version.epoch())
        };
        assert_eq!([ids(-1), ids(0)], [(1_000_000, 100_000_000, 1000); 2]);
        assert_eq!(ids(1), (9_640_000, 964_000_000, 2440));
    }

    #[test]
    fn ancient_copies_leave_ids_to_give_out() {
        let state = (0..20).fold(State::default(), |state, _| restored(state, 36_500));
        assert!(ATTEMPTS.highest - state.issued.attempt > 1 << 37);
        assert!(EPOCHS.highest - state.version.epoch() > 1 << 19);
    }
}
