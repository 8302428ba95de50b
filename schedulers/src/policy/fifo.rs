//! `fifo`: priority, then age. What happens behind a job that must wait is the `backfill` setting.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use ohm_cellstate::{JobId, QueueId, Span};
use rustc_hash::FxHashMap;

use crate::{Backfill, Holding, LineId, Policy, Position, Rank, Ranking, Round, SchedulerSpec};

pub(super) fn build(spec: &SchedulerSpec) -> Box<dyn Policy> {
    Box::new(Fifo { backfill: spec.backfill })
}

struct Fifo {
    backfill: Backfill,
}

/// What a queue's first blocked job allows those behind it.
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
        let mut blocked = FxHashMap::<QueueId, Behind>::default();
        let mut shortest_first = BinaryHeap::<Reverse<(Span, Position, LineId)>>::new();
        while let Some(Reverse((head, id))) = order.pop().filter(|_| !round.is_spent()) {
            let line = round.line(id);
            match blocked.get(&line.queue()) {
                Some(Behind::Wait(job)) => round.defer(id, *job),
                Some(Behind::Backfill) if self.backfill == Backfill::ShortestFirst => {
                    shortest_first.push(Reverse((line.time_limit().unwrap_or(Span(i64::MAX)), head, id)));
                }
                _ if line.is_open() => {
                    round.place(id, u32::MAX);
                    order.extend(round.line(id).head().map(|head| Reverse((head, id))));
                }
                None if line.blocks_others() => {
                    let (queue, job) = (line.queue(), head.stage.job);
                    let has_followers = !order.is_empty() || round.is_held(id);
                    blocked.extend(self.block(round, id, job, has_followers).map(|behind| (queue, behind)));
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
