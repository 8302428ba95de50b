//! `fair`: dominant resource fairness (Ghodsi et al., NSDI 2011), down the queue tree, then among a queue's users,
//! then among a user's jobs. Whoever has the lowest share gets one task, and the shares are compared again.

use crate::{Habits, Policy, Round, SchedulerSpec};

pub(super) fn build(spec: &SchedulerSpec) -> Box<dyn Policy> {
    Box::new(Fair(habits(spec)))
}

pub(super) fn habits(spec: &SchedulerSpec) -> Habits {
    Habits::as_queues_say::<true>(spec.delay_scheduling)
}

pub(super) struct Fair(pub Habits);

impl Policy for Fair {
    fn habits(&self) -> Habits {
        self.0
    }

    fn decide(&mut self, round: &mut Round<'_>) {
        while let Some(user) = round.next_user() {
            round.serve(user);
        }
    }
}
