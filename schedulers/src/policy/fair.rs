//! `fair`: dominant resource fairness (Ghodsi et al., NSDI 2011), down the queue tree, then among a queue's users,
//! then among a user's jobs. Whoever has the lowest share gets one task, and the shares are compared again.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use ohm_cellstate::{AccountId, Milli, QueueId, Standing};

use crate::{Policy, Rank, Ranking, Round, SchedulerSpec};

pub(super) fn build(_: &SchedulerSpec) -> Box<dyn Policy> {
    Box::<Fair>::default()
}

/// The contenders under one queue, the neediest on top.
type Contest = BinaryHeap<Reverse<(Standing, Child)>>;

/// Empty between rounds; kept only to reuse the memory.
#[derive(Default)]
struct Fair {
    children: Vec<Contest>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Child {
    Queue(QueueId),
    User(AccountId),
}

impl Child {
    fn standing(self, round: &Round<'_>) -> Standing {
        let ledger = round.state().room().ledger();
        match self {
            Self::Queue(queue) => ledger.standing(queue),
            Self::User(user) => Standing::Over(ledger.user_share(user)),
        }
    }
}

impl Policy for Fair {
    fn ranking(&self) -> Ranking {
        |job, used, ledger| Rank {
            share: used.dominant_share(ledger.capacity(), Milli::ONE),
            ..Rank::by_priority(job)
        }
    }

    fn decide(&mut self, round: &mut Round<'_>) {
        // Taken out meanwhile, so that a panic leaves nothing of this round behind.
        let mut contests = std::mem::take(self);
        contests.enter_users(round);
        while !round.is_spent() && contests.serve_queue(round, QueueId::ROOT, true) {}
        contests.clear(QueueId::ROOT);
        *self = contests;
    }
}

impl Fair {
    fn enter_users(&mut self, round: &Round<'_>) {
        let (layout, ledger) = (round.state().layout(), round.state().room().ledger());
        self.children.resize_with(layout.queue_slots(), Contest::new);
        for user in round.users() {
            let mut newcomer = Some(Child::User(user));
            for (parent, _) in layout.ancestry(ledger.account(user).queue) {
                let Some(child) = newcomer else { break };
                let contest = &mut self.children[parent.index()];
                newcomer = contest.is_empty().then_some(Child::Queue(parent));
                contest.push(Reverse((child.standing(round), child)));
            }
        }
    }

    /// Serves the neediest under a queue once, and says whether any is left. One with no rival is served in bulk.
    fn serve_queue(&mut self, round: &mut Round<'_>, queue: QueueId, is_alone: bool) -> bool {
        let contest = &self.children[queue.index()];
        let Some(&Reverse((_, child))) = contest.peek() else { return false };
        let has_rival = contest.len() > 1;
        let wants_more = match child {
            Child::Queue(child) => self.serve_queue(round, child, is_alone && !has_rival),
            Child::User(user) => serve_user(round, user, is_alone && !has_rival),
        };
        let contest = &mut self.children[queue.index()];
        if !wants_more {
            contest.pop();
        } else if has_rival && let Some(mut top) = contest.peek_mut() {
            top.0.0 = child.standing(round);
        }
        !contest.is_empty()
    }

    fn clear(&mut self, queue: QueueId) {
        while let Some(Reverse((_, child))) = self.children[queue.index()].pop() {
            if let Child::Queue(child) = child {
                self.clear(child);
            }
        }
    }
}

/// Says whether it had anything that could start.
fn serve_user(round: &mut Round<'_>, user: AccountId, is_alone: bool) -> bool {
    let (stages, _) = round.waiting(user);
    while let Some((_, line)) = round.front(user).filter(|_| !round.is_spent()) {
        if round.place(line, if is_alone && stages == 1 { u32::MAX } else { 1 }) > 0 {
            return true;
        }
        round.pass(user);
    }
    false
}
