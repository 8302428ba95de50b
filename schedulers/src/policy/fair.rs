//! `fair`: dominant resource fairness (Ghodsi et al., NSDI 2011), down the queue tree, then among a queue's users,
//! then among a user's jobs. Whoever has the lowest share gets one task, and the shares are compared again.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;

use ohm_cellstate::{AccountId, Milli, QueueId, Standing};

use crate::{LineId, Policy, Position, Rank, Ranking, Round, SchedulerSpec};

pub(super) fn build(_: &SchedulerSpec) -> Box<dyn Policy> {
    Box::<Fair>::default()
}

/// The contenders under one parent, the neediest on top.
type Contest<Key, Id> = BinaryHeap<Reverse<(Key, Id)>>;

/// Empty between rounds; kept only to reuse the memory.
#[derive(Default)]
struct Fair {
    children: Vec<Contest<Standing, Child>>,
    lines: Vec<Contest<Position, LineId>>,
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
            Self::User(user) => {
                Standing::Over(ledger.account(user).used.dominant_share(ledger.capacity(), Milli::ONE))
            }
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
        contests.enter_lines(round);
        while !round.is_spent() && contests.serve_queue(round, QueueId::ROOT, true) {}
        contests.clear(QueueId::ROOT);
        *self = contests;
    }
}

impl Fair {
    fn enter_lines(&mut self, round: &Round<'_>) {
        let layout = round.state().layout();
        self.children.resize_with(layout.queue_slots(), Contest::new);
        self.lines.resize_with(round.state().room().ledger().accounts().len(), Contest::new);
        for (id, line) in round.lines().filter(|(_, line)| line.is_open()) {
            let contest = &mut self.lines[line.account().index()];
            let mut newcomer = contest.is_empty().then_some(Child::User(line.account()));
            contest.extend(line.head().map(|head| Reverse((head, id))));
            for (parent, _) in layout.ancestry(line.queue()) {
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
            Child::User(user) => self.serve_user(round, user, is_alone && !has_rival),
        };
        let contest = &mut self.children[queue.index()];
        if !wants_more {
            contest.pop();
        } else if has_rival && let Some(mut top) = contest.peek_mut() {
            top.0.0 = child.standing(round);
        }
        !contest.is_empty()
    }

    fn serve_user(&mut self, round: &mut Round<'_>, user: AccountId, is_alone: bool) -> bool {
        let contest = &mut self.lines[user.index()];
        let is_alone = is_alone && contest.len() == 1;
        let Some(mut top) = contest.peek_mut() else { return false };
        let id = top.0.1;
        round.place(id, if is_alone && round.line(id).len() == 1 { u32::MAX } else { 1 });
        match round.line(id).head().filter(|_| round.line(id).is_open()) {
            Some(head) => {
                top.0.0 = head;
                drop(top);
            }
            None => _ = PeekMut::pop(top),
        }
        !contest.is_empty()
    }

    fn clear(&mut self, queue: QueueId) {
        while let Some(Reverse((_, child))) = self.children[queue.index()].pop() {
            match child {
                Child::Queue(child) => self.clear(child),
                Child::User(user) => self.lines[user.index()].clear(),
            }
        }
    }
}
