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
    /// To wait. In a rehearsal the head's own line goes on, until a job of another line is next.
    Wait { job: JobId, except: Option<LineId> },
}

impl Policy for Fifo {
    fn ranking(&self) -> Ranking {
        |job, _, _| Rank::by_priority(job)
    }

    fn decide(&mut self, round: &mut Round<'_>) {
        let front =
            |round: &mut Round<'_>, user| round.front(user).map(|(head, line)| Reverse((head, line, user)));
        let mut order: BinaryHeap<_> =
            round.users().into_iter().filter_map(|user| front(round, user)).collect();
        let mut blocked = FxHashMap::<Followers, Behind>::default();
        let mut shortest_first = BinaryHeap::<Reverse<(Span, Position, LineId)>>::new();
        while let Some(Reverse((head, id, user))) = order.pop().filter(|_| !round.is_spent()) {
            let line = round.line(id);
            let groups = [Followers::User(user), Followers::Queue(line.queue())];
            let strictest = groups.into_iter().filter_map(|group| Some((group, *blocked.get(&group)?)));
            match strictest.max_by_key(|(_, behind)| matches!(behind, Behind::Wait { .. })) {
                Some((group, Behind::Wait { job, except })) if except != Some(id) => {
                    blocked.insert(group, Behind::Wait { job, except: None });
                    round.defer(user, job);
                }
                Some((_, Behind::Backfill)) if self.backfill == Backfill::ShortestFirst => {
                    shortest_first.push(Reverse((line.time_limit().unwrap_or(Span(i64::MAX)), head, id)));
                    round.pass(user);
                }
                behind => {
                    if behind.is_none() && line.is_blocked() {
                        let group = groups[usize::from(!line.is_at_user_limit())];
                        let has_followers =
                            !order.is_empty() || round.waiting(user).1 > 1 || round.is_held(id);
                        blocked.extend(
                            self.block(round, id, head.stage.job, has_followers)
                                .map(|behind| (group, behind)),
                        );
                    }
                    // A line that closes now comes round again, as a blocked one.
                    if round.line(id).is_open() { _ = round.place(id, u32::MAX) } else { round.pass(user) }
                }
            }
            order.extend(front(round, user));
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
        let wait = Behind::Wait { job, except: Some(line) };
        // Jobs in the head's own line need what it needs, so they cannot overtake it.
        if self.backfill == Backfill::None || !has_followers {
            return Some(wait);
        }
        match round.hold(line) {
            Holding::InForce => Some(Behind::Backfill),
            Holding::Requested => Some(wait),
            Holding::Impossible => None,
        }
    }
}
