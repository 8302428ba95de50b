//! `fifo`: within each queue, priority and then age. What happens behind a job that must wait is the `backfill` setting.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use ohm_cellstate::{AccountId, JobId, QueueId, Span};
use rustc_hash::FxHashMap;

use crate::{Backfill, Habits, Holding, LineId, Policy, Position, Round, SchedulerSpec};

pub(super) fn build(spec: &SchedulerSpec) -> Box<dyn Policy> {
    Box::new(Fifo { backfill: spec.backfill, is_plain_omega: !spec.avoid_conflicts })
}

struct Fifo {
    backfill: Backfill,
    is_plain_omega: bool,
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
    fn habits(&self) -> Habits {
        Habits { ignores_queues: self.is_plain_omega, ..Habits::default() }
    }

    fn decide(&mut self, round: &mut Round<'_>) {
        let mut blocked = FxHashMap::<Followers, Behind>::default();
        let mut shortest_first = BinaryHeap::<Reverse<(Span, Position, LineId)>>::new();
        while let Some(user) = round.next_user() {
            let Some((head, id)) = round.front(user) else { continue };
            let line = round.line(id);
            let groups = [Followers::User(user), Followers::Queue(line.queue())];
            let strictest = groups.into_iter().filter_map(|group| Some((group, *blocked.get(&group)?)));
            match strictest.max_by_key(|(_, behind)| matches!(behind, Behind::Wait { .. })) {
                Some((group, Behind::Wait { job, except })) if except != Some(id) => {
                    blocked.insert(group, Behind::Wait { job, except: None });
                    round.defer(user, job);
                }
                Some((_, Behind::Backfill)) if self.backfill == Backfill::ShortestFirst => {
                    shortest_first.push(Reverse((line.longest_run(), head, id)));
                    round.pass(user);
                }
                behind => {
                    if behind.is_none() && line.is_blocked() {
                        let group = groups[usize::from(!line.is_at_user_limit())];
                        let has_followers = round.users_in(line.queue()).len() > 1
                            || round.lines_of(user) > 1
                            || round.is_held(id);
                        blocked.extend(
                            self.block(round, id, head.stage.job, has_followers)
                                .map(|behind| (group, behind)),
                        );
                    }
                    // A line that closes now comes round again, as a blocked one.
                    let most = if round.has_no_rival(user) { u32::MAX } else { 1 };
                    if round.line(id).is_open() { _ = round.place(id, most) } else { round.pass(user) }
                }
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
        let wait = Behind::Wait { job, except: Some(line) };
        // Jobs in the head's own line need what it needs, so they cannot overtake it.
        if self.backfill == Backfill::None || !has_followers {
            return Some(wait);
        }
        // A hold costs planning, so it is not asked for until something might pass the head.
        if !round.is_held(line) && round.is_smallest(line) {
            return Some(Behind::Backfill);
        } else if !round.is_held(line) && round.is_full() {
            return Some(if round.is_rehearsal() { wait } else { Behind::Backfill });
        }
        match round.hold(line) {
            Holding::InForce => Some(Behind::Backfill),
            Holding::Requested => Some(wait),
            Holding::Impossible => None,
        }
    }
}
