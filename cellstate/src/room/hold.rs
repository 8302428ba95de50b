//! Room that is kept for a waiting job.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use serde::{Deserialize, Serialize};

use super::node::{Gpus, gpu_piece};
use super::{Charge, Room};
use crate::{AccountId, Amounts, Milli, NodeId, ShapeId, StageId, Time};

/// A promise that `tasks` tasks of a stage can start at `start`, on any of a set of nodes.
///
/// It is not pinned: other work may take some of these nodes, as long as enough is left on the rest.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hold {
    pub stage: StageId,
    pub account: AccountId,
    pub tasks: u32,
    pub start: Time,
    /// Victims were evicted for it. It then goes before other holds and binds every queue.
    pub preempts: bool,
    demand: Amounts,
    /// Sorted by node.
    spare: Vec<Spare>,
    /// How many of the stage's tasks `spare` has room for.
    slots: u64,
}

/// What a node will have free when the hold starts.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Spare {
    node: NodeId,
    amounts: Amounts,
    /// What `max_per_node` leaves.
    most_tasks: u32,
}

impl Spare {
    fn slots(&self, demand: &Amounts) -> u64 {
        self.amounts.holds(demand).min(self.most_tasks).into()
    }

    /// Takes `demand` (`sign` is 1) or gives it back, and says how many slots for `held` that has added.
    #[inline]
    fn charge(&mut self, held: &Amounts, demand: &Amounts, sign: i64) -> i64 {
        let before = self.slots(held);
        self.amounts.add_tasks(demand, -sign);
        // Part of a GPU spoils a whole piece of the size that the holder needs.
        self.amounts.gpu.0 -= sign * (-demand.gpu.0).rem_euclid(gpu_piece(held.gpu));
        self.slots(held) as i64 - before as i64
    }
}

impl Hold {
    /// The one cell-wide order. A holder ignores later holds, so the first always starts and none deadlock.
    pub(super) fn rank(&self) -> impl Ord + use<> {
        (!self.preempts, self.stage)
    }

    pub fn nodes(&self) -> impl Iterator<Item = NodeId> {
        self.spare.iter().map(|spare| spare.node)
    }

    pub(crate) fn total(&self) -> Amounts {
        self.demand.times(self.tasks.into())
    }

    /// Work that it does not bind has taken some of its room.
    pub(crate) fn is_broken(&self) -> bool {
        self.slots < self.tasks.into()
    }

    /// An overdue hold lets nothing by: a limit is never zero, so no sure end is that early.
    pub(super) fn outlasted_by(&self, sure_end: Time) -> bool {
        sure_end > self.start
    }

    pub(super) fn leaves_enough(&self, node: NodeId, demand: &Amounts) -> bool {
        let Some(at) = self.position(node) else { return true };
        let lost = -self.spare[at].clone().charge(&self.demand, demand, 1);
        lost == 0 || self.slots.saturating_add_signed(-lost) >= self.tasks.into()
    }

    pub(super) fn charge(&mut self, node: NodeId, demand: &Amounts, sign: i64) {
        if let Some(at) = self.position(node) {
            self.slots = self.slots.saturating_add_signed(self.spare[at].charge(&self.demand, demand, sign));
        }
    }

    fn position(&self, node: NodeId) -> Option<usize> {
        self.spare.binary_search_by_key(&node, |spare| spare.node).ok()
    }
}

/// What a hold is to be planned for.
pub(crate) struct Need {
    pub stage: StageId,
    pub shape: ShapeId,
    pub account: AccountId,
    pub tasks: u32,
    pub preempts: bool,
}

impl Room {
    /// The earliest hold that `nodes` (sorted) can honour, given when their present charges end. That is
    /// a long list, so it is made only if they lack the room now, or if those that are being evicted must count.
    pub(crate) fn plan_hold(
        &self,
        need: &Need,
        nodes: &[NodeId],
        ends: impl Iterator<Item = (Time, Charge)>,
        now: Time,
    ) -> Option<Hold> {
        let shape = self.shape(need.shape);
        let demand = shape.demand.clone();
        let outlook = |node: &NodeId| {
            let most_tasks =
                shape.max_per_node.map_or(u32::MAX, |max| max.saturating_sub(self.count(need.shape, *node)));
            let (amounts, gpus) = (self.usable(*node, &demand), self.node(*node).gpus.clone());
            (Spare { node: *node, amounts, most_tasks }, gpus)
        };
        let mut outlooks: Vec<(Spare, Gpus)> = nodes.iter().map(outlook).collect();
        let mut slots: u64 = outlooks.iter().map(|(spare, _)| spare.slots(&demand)).sum();
        let mut start = now;
        let ends = ends.take(if slots < need.tasks.into() || need.preempts { usize::MAX } else { 0 });
        let mut ends: BinaryHeap<_> = ends.map(Reverse).collect();
        while let Some(Reverse((end, charge))) = ends.pop() {
            if end > start && slots >= need.tasks.into() {
                break;
            }
            start = start.max(end);
            let (spare, gpus) = &mut outlooks[nodes.binary_search(&charge.node).ok()?];
            let freed = &self.shape(charge.shape).demand;
            slots -= spare.slots(&demand);
            gpus.charge(freed.gpu, charge.devices, -1);
            spare.amounts.add(freed, 1);
            spare.amounts.gpu = Milli(gpus.usable_for(demand.gpu));
            spare.most_tasks = spare.most_tasks.saturating_add((charge.shape == need.shape).into());
            slots += spare.slots(&demand);
        }
        let spare =
            outlooks.into_iter().map(|(spare, _)| spare).filter(|spare| spare.slots(&demand) > 0).collect();
        let Need { stage, account, tasks, preempts, .. } = *need;
        Some(Hold { stage, account, tasks, start, preempts, demand, spare, slots })
            .filter(|hold| !hold.is_broken())
    }
}
