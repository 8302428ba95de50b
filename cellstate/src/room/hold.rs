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

/// What a node would have for tasks of one shape, as its present charges end.
#[derive(Clone)]
pub(crate) struct Prospect {
    shape: ShapeId,
    spare: Spare,
    gpus: Gpus,
    promised_gpu: Milli,
}

impl Prospect {
    pub fn amounts(&self) -> &Amounts {
        &self.spare.amounts
    }

    pub fn slots(&self, room: &Room) -> u64 {
        self.spare.slots(&room.shape(self.shape).demand)
    }

    /// Counts a charge as ended (`sign` is 1), or as not ended after all (-1).
    pub fn free(&mut self, room: &Room, charge: Charge, sign: i64) {
        let (freed, Spare { amounts, most_tasks, .. }) = (&room.shape(charge.shape).demand, &mut self.spare);
        self.gpus.charge(freed.gpu, charge.devices, -sign);
        amounts.add(freed, sign);
        amounts.gpu = Milli(self.gpus.usable_for(room.shape(self.shape).demand.gpu) - self.promised_gpu.0);
        if charge.shape == self.shape {
            *most_tasks = most_tasks.saturating_add_signed(sign as i32);
        }
    }

    /// Counts one task of its shape as placed.
    pub fn fill(&mut self, room: &Room) {
        let demand = &room.shape(self.shape).demand;
        self.spare.amounts.add(demand, -1);
        self.spare.most_tasks -= 1;
        self.promised_gpu.0 += demand.gpu.0;
    }
}

impl Room {
    pub(crate) fn prospect(&self, id: ShapeId, node: NodeId, promised: Amounts) -> Prospect {
        let shape = self.shape(id);
        let most_tasks = shape.max_per_node.map_or(u32::MAX, |max| max.saturating_sub(self.count(id, node)));
        let (mut amounts, gpus) = (self.usable(node, &shape.demand), self.node(node).gpus.clone());
        amounts.add(&promised, -1);
        Prospect { shape: id, spare: Spare { node, amounts, most_tasks }, gpus, promised_gpu: promised.gpu }
    }

    /// The earliest hold that `nodes` (sorted) can honour, given when their present charges end. That is
    /// a long list, so it is made only if they lack the room now, or if those that are being evicted must count.
    /// `promised` is what evictions on a node have been made for, on behalf of others.
    pub(crate) fn plan_hold(
        &self,
        need: &Need,
        nodes: &[NodeId],
        ends: impl Iterator<Item = (Time, Charge)>,
        promised: impl Fn(NodeId) -> Amounts,
        now: Time,
    ) -> Option<Hold> {
        let demand = self.shape(need.shape).demand.clone();
        let prospect = |node: &NodeId| self.prospect(need.shape, *node, promised(*node));
        let mut prospects: Vec<_> = nodes.iter().map(prospect).collect();
        let mut slots: u64 = prospects.iter().map(|prospect| prospect.spare.slots(&demand)).sum();
        let mut start = now;
        let ends = ends.take(if slots < need.tasks.into() || need.preempts { usize::MAX } else { 0 });
        let mut ends: BinaryHeap<_> = ends.map(Reverse).collect();
        while let Some(Reverse((end, charge))) = ends.pop() {
            if end > start && slots >= need.tasks.into() {
                break;
            }
            start = start.max(end);
            let prospect = &mut prospects[nodes.binary_search(&charge.node).ok()?];
            slots -= prospect.spare.slots(&demand);
            prospect.free(self, charge, 1);
            slots += prospect.spare.slots(&demand);
        }
        let spare = prospects.into_iter().map(|prospect| prospect.spare);
        let spare = spare.filter(|spare| spare.slots(&demand) > 0).collect();
        let Need { stage, account, tasks, preempts, .. } = *need;
        Some(Hold { stage, account, tasks, start, preempts, demand, spare, slots })
            .filter(|hold| !hold.is_broken())
    }
}
