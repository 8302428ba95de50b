//! `capacity`: YARN's CapacityScheduler. The queue that uses the least of its guarantee goes first, and borrows what
//! is idle. Within a leaf jobs go in order, but a user who has more than their part lets the others pass.

use ohm_cellstate::{AccountId, Amounts, Milli, QueueId, Resource};

use crate::{Habits, Line, Policy, Round, SchedulerSpec};

pub(super) fn build(spec: &SchedulerSpec) -> Box<dyn Policy> {
    Box::new(Capacity { waits_for_input: spec.delay_scheduling, active: Vec::new() })
}

struct Capacity {
    waits_for_input: bool,
    /// By leaf, for those that this round has come to: how many of its users wait, and what the others use.
    active: Vec<(QueueId, i64, Amounts)>,
}

impl Policy for Capacity {
    fn habits(&self) -> Habits {
        Habits::as_queues_say::<false>(self.waits_for_input)
    }

    fn decide(&mut self, round: &mut Round<'_>) {
        self.active.clear();
        while let Some(user) = round.next_user() {
            let Some((_, line)) = round.front(user) else { continue };
            match self.is_within_part(round, user, round.line(line)) {
                None => round.serve(user),
                Some(false) if round.send_back(user) => {}
                Some(_) => round.serve_one(user),
            }
        }
    }
}

impl Capacity {
    /// None where users do not share a queue. It is judged on the resource that the next task needs most of.
    fn is_within_part(&mut self, round: &Round<'_>, user: AccountId, line: &Line) -> Option<bool> {
        let (room, leaf) = (round.state().room(), line.queue());
        let (ledger, queue) = (room.ledger(), round.state().layout().queue(leaf));
        let floor = queue.min_user_share.filter(|_| round.users_in(leaf).len() > 1)?;
        let at = self.active.binary_search_by_key(&leaf, |(queue, ..)| *queue).unwrap_or_else(|at| {
            let mut idle = ledger.used(leaf).clone();
            round.users_in(leaf).for_each(|user| idle.add(&ledger.account(user).used, -1));
            self.active.insert(at, (leaf, round.users_in(leaf).len() as i64, idle));
            at
        });
        let ((_, users, idle), demand) = (&self.active[at], &room.shape(line.shape()).demand);
        let resource = demand.dominant(ledger.capacity()).map_or(Resource::Cpu, |(resource, _)| resource);
        let guarantee = queue.guarantee.as_ref().map_or(0, |bound| bound.of(&resource, ledger.capacity()));
        let (used, task) = (ledger.used(leaf).get(&resource), demand.get(&resource));
        let part =
            Leaf { guarantee, used, active_use: used - idle.get(&resource), users: *users }.part(floor, task);
        Some(ledger.account(user).used.get(&resource) < part)
    }
}

/// In one resource.
struct Leaf {
    guarantee: i64,
    used: i64,
    /// Of the users that wait.
    active_use: i64,
    users: i64,
}

impl Leaf {
    /// YARN's user limit, without its ceiling, which is the queue's `user_limit`.
    fn part(&self, floor: Milli, task: i64) -> i64 {
        let size = if self.used < self.guarantee { self.guarantee } else { self.used + task };
        let equal = ((self.active_use + task) as u64).div_ceil(self.users as u64);
        let least = (size as u128 * floor.0 as u128).div_ceil(Milli::ONE.0 as u128);
        equal.max(least as u64) as i64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_user_s_part_falls_with_their_number_down_to_the_floor() {
        let part = |users| Leaf { guarantee: 100, used: 99, active_use: 99, users }.part(Milli(250), 1);
        assert_eq!([1, 2, 3, 4, 5].map(part), [100, 50, 34, 25, 25]);
        assert_eq!(Leaf { guarantee: 100, used: 150, active_use: 150, users: 1 }.part(Milli::ONE, 1), 151);
    }
}
