//! `fifo`: priority, then age. What happens behind a job that must wait is the `backfill` setting.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use ohm_cellstate::{AccountId, JobId, QueueId, Span};
use rustc_hash::FxHashMap;

use crate::{Backfill, Holding, LineId, Policy, Position, Rank, Ranking, Round, SchedulerSpec};

pub(super) fn build(spec: &SchedulerSpec) -> Box<dyn Policy> {
    Box::new(Fifo { backfill: spec.backfill })
}

struct Fifo {
    backfill: Backfill,
}

/// The jobs that compete with a blocked one.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Followers {
    Queue(QueueId),
    User(AccountId),
}

/// What the first blocked job allows its followers.
#[derive(Clone, Copy)]
enum Behind {
    /// To start where its hold lets them.
    Backfill,
    Wait(JobId),
}

impl Policy for Fifo {
    fn ranking(&self) -> Ranking {
        |job, _, _| Rank::by_priority(job)
    }

    fn decide(&mut self, round: &mut Round<'_>) {
        let mut order: BinaryHeap<_> =
            round.lines().filter_map(|(id, line)| Some(Reverse((line.head()?, id)))).collect();
        let mut blocked = FxHashMap::<Followers, Behind>::default();
        let mut shortest_first = BinaryHeap::<Reverse<(Span, Position, LineId)>>::new();
        while let Some(Reverse((head, id))) = order.pop().filter(|_| !round.is_spent()) {
            let line = round.line(id);
            let (user, queue) = (Followers::User(line.account()), Followers::Queue(line.queue()));
            let must_wait = |behind: &&Behind| matches!(behind, Behind::Wait(_));
            match [user, queue].iter().filter_map(|followers| blocked.get(followers)).max_by_key(must_wait) {
                Some(Behind::Wait(job)) => round.defer(id, *job),
                Some(Behind::Backfill) if self.backfill == Backfill::ShortestFirst => {
                    shortest_first.push(Reverse((line.time_limit().unwrap_or(Span(i64::MAX)), head, id)));
                }
                _ if line.is_open() => {
                    round.place(id, u32::MAX);
                    order.extend(round.line(id).head().map(|head| Reverse((head, id))));
                }
                None if line.is_blocked() => {
                    let followers = if line.is_at_user_limit() { user } else { queue };
                    let has_followers = !order.is_empty() || round.is_held(id);
                    let behind = self.block(round, id, head.stage.job, has_followers);
                    blocked.extend(behind.map(|behind| (followers, behind)));
                }
                _ => {}
            }
        }
        while let Some(Reverse((limit, _, id))) = shortest_first.pop() {
            if round.place(id, u32::MAX) > 0 {
                shortest_first.extend(round.line(id).head().map(|head| Reverse((limit, head, id))));
            }
        }
    }
}

impl Fifo {
    fn block(&self, round: &mut Round<'_>, line: LineId, job: JobId, has_followers: bool) -> Option<Behind> {
        // Jobs in the head's own line need what it needs, so they cannot overtake it.
        if self.backfill == Backfill::None || !has_followers {
            return Some(Behind::Wait(job));
        }
        match round.hold(line) {
            Holding::InForce => Some(Behind::Backfill),
            Holding::Requested => Some(Behind::Wait(job)),
            Holding::Impossible => None,
        }
    }
}
