//! How a policy orders the jobs of one user.

use std::cmp::Reverse;

use ohm_cellstate::{Amounts, Job, Milli, Ordering, StageIndex, State, Time};

/// The lowest goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    pub priority: Reverse<i32>,
    pub tier: u8,
    pub order: i64,
}

/// A rank holds until its job changes or this time comes.
#[derive(Clone, Copy, Debug)]
pub struct Ranked {
    pub rank: Rank,
    pub until: Time,
}

/// A waiting stage, with what this round has drafted for its job counted as started.
pub struct Candidate<'a> {
    pub state: &'a State,
    pub job: &'a Job,
    pub stage: StageIndex,
    /// Of the stage.
    pub drafted: u32,
    pub used: &'a Amounts,
    /// When the job last started a task, or else began to wait.
    pub served: Time,
    pub now: Time,
}

pub type Ranking = fn(&Candidate<'_>) -> Ranked;

impl Candidate<'_> {
    /// By priority and then, if the ordering is fair, by the job's share of the cell.
    #[inline]
    pub fn in_order(&self, ordering: Ordering) -> Ranked {
        let order = match ordering {
            Ordering::Fifo => 0,
            Ordering::Fair => {
                self.used.dominant_share(self.state.room().ledger().capacity(), Milli::ONE).as_i64()
            }
        };
        Ranked { rank: Rank { priority: Reverse(self.job.priority), tier: 0, order }, until: Time::NEVER }
    }
}
