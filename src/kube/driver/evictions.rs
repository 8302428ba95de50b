//! Preemption. The cell chooses the victims; it is told the disruption budgets, and what came of its choice.

use std::collections::BTreeMap;

use ohm_cellstate::{AttemptId, BudgetId, Cell, Name, Span, StageId};
use rustc_hash::FxHashMap;

use super::pods::{Room, State};
use super::{Driver, PodId, reference};
use crate::kube::api::{EvictResult, ObjectRef};
use crate::kube::objects::{Key, LabelSelector, PodDisruptionBudget, Text};

#[derive(Default)]
pub struct Budgets {
    /// By namespace, and then by name.
    known: FxHashMap<Text, BTreeMap<Text, (BudgetId, LabelSelector)>>,
    newest: BudgetId,
}

impl Budgets {
    pub fn clear(&mut self, cell: &mut Cell) {
        self.known
            .drain()
            .flat_map(|(_, budgets)| budgets)
            .for_each(|(_, (id, _))| cell.set_allowance(id, None));
    }
}

impl Driver {
    pub(super) fn set_budget(&mut self, key: &Key, budget: Option<PodDisruptionBudget>, cell: &mut Cell) {
        let Budgets { known, newest } = &mut self.budgets;
        let neighbours = known.entry(key.namespace.clone()).or_default();
        let old = neighbours.remove(&key.name);
        old.iter().for_each(|(id, _)| cell.set_allowance(*id, None));
        let new = budget.and_then(|budget| {
            newest.0 += 1;
            let (id, selector) = (old.as_ref().map_or(*newest, |(id, _)| *id), budget.spec.selector?);
            cell.set_allowance(id, Some(budget.status.disruptions_allowed.try_into().unwrap_or(0)));
            Some((id, selector))
        });
        let covers_others = old != new;
        neighbours.extend(new.map(|new| (key.name.clone(), new)));
        if neighbours.is_empty() {
            known.remove(&key.namespace);
        }
        if covers_others {
            self.by_namespace.iter(&key.namespace).for_each(|id| self.cover(id, cell));
        }
    }

    /// Tells the cell which budgets cover the pod.
    pub(super) fn cover(&self, id: PodId, cell: &mut Cell) {
        let (tracked, meta) = (&self.pods[&id], &self.pods[&id].pod.meta);
        let Some(attempt) = tracked.attempt() else { return };
        let budgets = self.budgets.known.get(&meta.namespace).into_iter().flat_map(BTreeMap::values);
        cell.cover(
            attempt,
            budgets.filter(|(_, selector)| selector.matches(&meta.labels)).map(|(id, _)| *id),
        );
    }

    pub(super) fn evict_victim(&mut self, attempt: AttemptId, cell: &Cell) {
        let Some(id) = self.by_attempt.get(&attempt).copied() else { return };
        let state = cell.state();
        // Its tenant learns nothing of another's but the queue.
        let claimant = cell.evicted_for(attempt).and_then(|stage| state.job(stage.job));
        let claimant = claimant
            .map(|job| format!(" for job {} of queue {:?}", job.id, state.layout().queue(job.queue).name));
        self.evict(
            id,
            format!("Preempted by {}{}", self.settings.scheduler_name, claimant.unwrap_or_default()),
        );
        self.note_evicted_member(id);
    }

    pub(super) fn evict(&mut self, id: PodId, why: String) {
        if !std::mem::replace(&mut self.tracked(id).is_doomed, true) {
            self.writer.preempt(reference(&self.pods[&id].pod.meta), why);
            self.review_membership(id);
        }
    }

    pub(super) fn hear_of_eviction(&mut self, victim: &ObjectRef, result: EvictResult, cell: &mut Cell) {
        let Some(id) = self.by_uid.get(&victim.uid).copied() else { return };
        match result {
            EvictResult::Evicted => return,
            EvictResult::Protected => tracing::info!("a disruption budget forbids evicting {victim}"),
            EvictResult::Refused(why) => tracing::warn!("cannot evict {victim}: {why}"),
        }
        let tracked = self.tracked(id);
        tracked.is_doomed = false;
        let is_staying = !tracked.pod.meta.is_terminating();
        if let Some((attempt, node)) = tracked.attempt().zip(tracked.node().cloned()).filter(|_| is_staying) {
            let room = cell.reprieve(attempt).map(Room::Attempt);
            self.record_assignment(id, node, room, cell);
        }
        self.review_membership(id);
    }

    /// The node that room is being made on for each of the stage's oldest pods.
    pub(super) fn nominations<'a>(
        &'a self,
        stage: StageId,
        cell: &'a Cell,
    ) -> impl Iterator<Item = (PodId, &'a Name)> {
        let nodes = cell.promises(stage).into_iter().flatten().flat_map(|(node, pods)| {
            std::iter::repeat_n(&cell.state().room().node(*node).spec.name, *pods as usize)
        });
        self.by_stage.iter(&stage).zip(nodes)
    }

    /// The stage's hold has come, changed or gone.
    pub(super) fn review_nominations(&mut self, stage: StageId, cell: &Cell) {
        let is_nominated = |id: &PodId| self.pods[id].pod.status.nominated_node_name.is_some();
        let old = self.by_stage.iter(&stage).take_while(is_nominated);
        for id in Vec::from_iter(old.chain(self.nominations(stage, cell).map(|(id, _)| id))) {
            self.look_after(id, Some(Span::ZERO), cell.now());
        }
    }

    /// Keeps the room that an earlier leader was making for its nominees.
    pub(super) fn resume_preemptions(&mut self, cell: &mut Cell) {
        let mut promises = BTreeMap::<StageId, BTreeMap<_, u32>>::new();
        for tracked in self.nominees.drain(..).filter_map(|id| self.pods.get(&id)) {
            let node = tracked.pod.status.nominated_node_name.as_ref().and_then(|name| cell.find_node(name));
            if let (State::Waiting(stage), Some(node)) = (&tracked.state, node) {
                *promises.entry(*stage).or_default().entry(node).or_default() += 1;
            }
        }
        promises.into_iter().for_each(|(stage, nodes)| cell.resume_preemption(stage, nodes));
    }
}
