//! `deadline`: within each queue, priority and then the earliest deadline. Jobs that have none go last, by age.
//!
//! To build it in, copy this file to `schedulers/src/policy/`, and add to `mod.rs` there `mod deadline;` and the row
//! `("deadline", deadline::build, Placement::Pack, Lending::ByWeight)` of `POLICIES`.

use std::cmp::Reverse;

use ohm_cellstate::Time;

use crate::{Candidate, Habits, Policy, Rank, Ranked, Round, SchedulerSpec};

pub(super) fn build(_: &SchedulerSpec) -> Box<dyn Policy> {
    Box::new(EarliestDeadline)
}

struct EarliestDeadline;

impl Policy for EarliestDeadline {
    fn habits(&self) -> Habits {
        Habits { ranking: by_deadline, ..Habits::default() }
    }

    /// The queues' shares say whose turn it is, and the ranking which of their jobs is in front.
    fn decide(&mut self, round: &mut Round<'_>) {
        while let Some(user) = round.next_user() {
            round.serve(user);
        }
    }
}

fn by_deadline(Candidate { job, .. }: &Candidate<'_>) -> Ranked {
    let order = job.deadline.unwrap_or(Time::NEVER).0;
    // Time alone never changes this order, so the rank does not run out.
    Ranked { rank: Rank { priority: Reverse(job.priority), tier: 0, order }, until: Time::NEVER }
}
