//! Grants, re-plans and ends holds. Preemption is a hold that comes with evictions.

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashMap;

use super::Cell;
use super::evictions::Case;
use crate::limits::{HOLD_LIFETIME, MAX_HELD_TASKS, MAX_HOLDS};
use crate::room::Need;
use crate::state::WARMED_AT_ONCE;
use crate::{
    Amounts, Attempt, AttemptId, Change, Evictions, Hold, HoldRequest, Job, JobId, NodeId, Refusal, Span,
    StageId, StopReason, ThreadId, Time,
};

const ATTEMPTS_PLANNED_PER_FREE: usize = 512;

/// What a hold was asked for with, so that it can be planned again.
#[derive(Clone, Debug)]
pub(super) struct Terms {
    pub stage: StageId,
    by: ThreadId,
    /// Sorted.
    nodes: Vec<NodeId>,
    /// It preempts if it has had any.
    pub victims: BTreeSet<AttemptId>,
    /// If the cell chose those, how many tasks they make room for on each node.
    pub promises: BTreeMap<NodeId, u32>,
    /// If not 0, how many tasks it is still for. Its nodes then run nothing of its user.
    extra: u32,
    lapses: Time,
    /// How often room on its nodes has been freed, or used by the holder, since it was planned.
    frees: usize,
    /// Once its start has slipped, how often it has since moved to other nodes.
    moves: Option<u32>,
}

impl Cell {
    /// Takes a hold, or renews it.
    pub(super) fn request_hold(
        &mut self,
        by: ThreadId,
        job: JobId,
        request: &HoldRequest,
    ) -> Result<(), Refusal> {
        let stage = StageId { job, stage: request.stage };
        self.state.stage(stage).ok_or(Refusal::TaskGone)?;
        let job = self.job(job);
        if !self.serves(by.scheduler, job) {
            return Err(Refusal::NotServed);
        } else if job.ready_tasks(stage.stage) == 0 {
            return Err(Refusal::TaskGone);
        }
        let (lapses, earlier) =
            (self.now() + HOLD_LIFETIME, self.hold_terms.iter().position(|terms| terms.stage == stage));
        let is_at_most = self.hold_terms.len() >= MAX_HOLDS;
        match earlier.map(|at| &mut self.hold_terms[at]) {
            // Evictions that are under way count towards its need. Once they are over, it has had its chance.
            Some(terms) if !terms.victims.is_empty() => {
                if terms.victims.iter().any(|victim| self.state.attempt(*victim).is_some()) {
                    terms.lapses = lapses;
                }
                let is_named = matches!(request.evictions, Evictions::Named(_));
                return if is_named { Err(Refusal::PointlessEviction) } else { Ok(()) };
            }
            None if is_at_most => return Err(Refusal::Unholdable),
            _ => {}
        }
        let held = self.state.room.hold(stage).into_iter().flat_map(Hold::nodes);
        let nodes = BTreeSet::from_iter(request.nodes.iter().copied().chain(held)).into_iter().collect();
        let (victims, promises) = Default::default();
        let moves = earlier.and_then(|at| self.hold_terms[at].moves);
        let mut terms = Terms { stage, by, nodes, victims, promises, extra: 0, lapses, frees: 0, moves };
        let job = self.job(stage.job);
        if request.extra > 0 && !job.gang && request.evictions == Evictions::None {
            let is_own = |attempt: &Attempt| self.job(attempt.task.job).account == job.account;
            let mut wider = Terms { extra: request.extra.min(MAX_HELD_TASKS), ..terms.clone() };
            wider.nodes.retain(|node| !self.state.attempts_on(*node).any(is_own));
            if self.plan(&wider, &wider.nodes).is_some() {
                terms = wider;
            }
        }
        self.add_victims(&mut terms, &request.evictions)?;
        let refusal = if terms.victims.is_empty() { Refusal::Unholdable } else { Refusal::PointlessEviction };
        let hold;
        (hold, terms.moves) = self.plan_steadily(&terms).ok_or(refusal)?;
        for victim in &terms.victims {
            self.stop(*victim, StopReason::Evicted);
            self.shields.spend(*victim);
        }
        self.hold_terms.retain(|other| other.stage != stage);
        self.hold_terms.push(terms);
        self.publish_hold(hold);
        Ok(())
    }

    /// Takes up a preemption that an earlier cell began: so many of the stage's tasks are to have the room of those
    /// that are [leaving](Cell::note_leaving) each node. Nothing is held if that would not be enough.
    pub fn resume_preemption(&mut self, stage: StageId, promises: BTreeMap<NodeId, u32>) {
        let nodes = Vec::from_iter(promises.keys().copied());
        let there = nodes.iter().flat_map(|node| self.state.attempts_on(*node));
        let victims = BTreeSet::from_iter(there.filter(|own| own.stop.is_some()).map(|own| own.id));
        let is_held = self.state.room.hold(stage).is_some();
        if victims.is_empty() || is_held || self.hold_terms.len() >= MAX_HOLDS {
            return;
        }
        let (by, lapses) = (ThreadId::default(), self.now() + HOLD_LIFETIME);
        let terms = Terms { stage, by, nodes, victims, promises, extra: 0, lapses, frees: 0, moves: None };
        if let Some(hold) = self.plan(&terms, &terms.nodes) {
            self.hold_terms.push(terms);
            self.publish_hold(hold);
        }
    }

    fn add_victims(&mut self, terms: &mut Terms, evictions: &Evictions) -> Result<(), Refusal> {
        if *evictions != Evictions::None {
            if self.shields.meek.contains(&terms.stage.job) {
                return Err(Refusal::NoVictims(None));
            }
            self.update_survey();
        }
        let job = self.job(terms.stage.job);
        match evictions {
            Evictions::None => {}
            Evictions::Named(named) => {
                let mut case = Case::new(self, job, terms.stage.stage, &self.survey.dues);
                let was_limited = case.take_named(named, tasks_to_hold(job, terms.stage).into())?;
                if !was_limited && self.plan(terms, &terms.nodes).is_some_and(|hold| hold.start <= self.now())
                {
                    return Err(Refusal::PointlessEviction);
                }
                terms.victims = case.victims;
            }
            Evictions::Fewest => {
                (terms.victims, terms.promises) = self.choose_victims(job, terms.stage.stage)?;
                terms.nodes = terms.promises.keys().copied().collect();
            }
        }
        Ok(())
    }

    /// The room on a node that evictions have been made for, on behalf of other jobs than this one.
    pub(super) fn promised(&self, node: NodeId, except: JobId) -> Amounts {
        let mut total = Amounts::default();
        for terms in self.hold_terms.iter().filter(|terms| terms.stage.job != except) {
            if let Some((tasks, stage)) = terms.promises.get(&node).zip(self.state.stage(terms.stage)) {
                total.add(&stage.spec.shape.demand, (*tasks).into());
            }
        }
        total
    }

    /// A task of the stage has started, which ends its hold unless that is for more.
    pub(super) fn use_hold(&mut self, stage: StageId, node: NodeId) {
        let Some(terms) = self.hold_terms.iter_mut().find(|terms| terms.stage == stage) else { return };
        if terms.extra > 0 {
            let Ok(at) = terms.nodes.binary_search(&node) else { return };
            terms.nodes.remove(at);
            terms.extra -= 1;
        }
        let used = Some(node).filter(|node| terms.promises.contains_key(node));
        if let Some(used) = used.or(terms.promises.keys().next().copied()) {
            terms.promises.entry(used).and_modify(|tasks| *tasks -= 1);
            terms.promises.retain(|_, tasks| *tasks > 0);
            terms.frees += 1;
        }
        if terms.promises.is_empty() && terms.extra == 0 {
            self.release_hold(stage);
        }
    }

    /// Tasks outlive their estimates, so other nodes will often look sooner than those that are half drained, and a hold
    /// that always moved would never start. So each move, after its start has slipped, needs twice the gain of the last.
    fn plan_steadily(&self, terms: &Terms) -> Option<(Hold, Option<u32>)> {
        let (best, now) = (self.plan(terms, &terms.nodes)?, self.now());
        let old = self.state.room.hold(terms.stage).filter(|_| terms.victims.is_empty() && best.start > now);
        let Some((old, moves)) =
            old.and_then(|old| Some((old, terms.moves.or((best.start > old.start).then_some(0))?)))
        else {
            return Some((best, terms.moves));
        };
        let stays = |kept: &Hold| kept.start - now <= (best.start - now).times(f64::from(moves + 1).exp2());
        Some(
            match self
                .plan(
                    terms,
                    &Vec::from_iter(old.nodes().filter(|node| terms.nodes.binary_search(node).is_ok())),
                )
                .filter(stays)
            {
                Some(kept) => (kept, Some(moves)),
                None => (best, Some(moves + 1)),
            },
        )
    }

    /// None if the nodes will never have the room or, with victims, will not have it as soon as those have gone.
    fn plan(&self, terms: &Terms, nodes: &[NodeId]) -> Option<Hold> {
        let (room, job) = (&self.state.room, self.state.job(terms.stage.job)?);
        let (stage, preempts) = (job.stage(terms.stage.stage), !terms.victims.is_empty());
        let promised =
            terms.promises.values().sum::<u32>().max(terms.extra).min(job.ready_tasks(terms.stage.stage));
        let tasks = tasks_to_hold(job, terms.stage).max(promised);
        if tasks == 0
            || room
                .ledger
                .ever_within_limits(
                    job.account,
                    &stage.spec.shape.demand.times(tasks.into()),
                    &stage.spec.shape.demand,
                )
                .is_err()
        {
            return None;
        }
        let is_usable = |node: &NodeId| {
            !matches!(
                room.fits(stage.shape, *node),
                Err(Refusal::NodeClosed(_)
                    | Refusal::Unselected
                    | Refusal::Tainted
                    | Refusal::NoAccount
                    | Refusal::Rule(_))
            )
        };
        let nodes: Vec<_> = nodes.iter().copied().filter(is_usable).collect();
        let running =
            nodes.iter().flat_map(|node| self.state.attempts_on(*node)).filter(|attempt| !attempt.is_queued);
        if self.state.is_large() && nodes.len() <= WARMED_AT_ONCE {
            self.state.warm(running.clone().map(|attempt| attempt.task.stage_id()));
        }
        let mut expectations = FxHashMap::default();
        let end = |attempt: &Attempt| match attempt.stop.is_some() || terms.victims.contains(&attempt.id) {
            true => Some((self.now(), attempt.charge)),
            // An estimate may be wrong, and victims would then have gone for nothing.
            false if preempts => None,
            false => {
                let stage = attempt.task.stage_id();
                let expected = expectations.entry(stage).or_insert_with(|| self.state.expectation(stage));
                Some((expected.end(attempt, &self.state)?, attempt.charge))
            }
        };
        let need = Need { stage: terms.stage, shape: stage.shape, account: job.account, tasks, preempts };
        let promised = |node| if preempts { self.promised(node, job.id) } else { Amounts::default() };
        room.plan_hold(&need, &nodes, running.filter_map(end), promised, self.now())
    }

    pub fn expected_end(&self, attempt: &Attempt) -> Option<Time> {
        self.state.expectation(attempt.task.stage_id()).end(attempt, &self.state)
    }

    fn publish_hold(&mut self, hold: Hold) {
        if self.state.room.hold(hold.stage) != Some(&hold) {
            self.emit(Change::Held { stage: hold.stage, hold: Some(Box::new(hold)) });
        }
    }

    /// Plans again each hold whose nodes or job have changed. Freed room can only bring a hold forward, so on nodes
    /// with very many attempts, which planning has to go through, that waits until enough has been freed.
    pub(super) fn review_holds(&mut self, freed: &[NodeId]) {
        let (state, mut stale) = (&self.state, Vec::new());
        for (at, terms) in self.hold_terms.iter_mut().enumerate() {
            let frees = freed.iter().filter(|node| terms.nodes.binary_search(node).is_ok()).count();
            terms.frees += frees;
            let attempts = || terms.nodes.iter().map(|node| state.attempts_on(*node).len()).sum::<usize>();
            if state.room.hold(terms.stage).is_none_or(Hold::is_broken)
                || state.jobs[&terms.stage.job].ready_tasks(terms.stage.stage) == 0
                || !terms.victims.is_empty() && terms.frees > 0
                || frees > 0 && terms.frees * ATTEMPTS_PLANNED_PER_FREE >= attempts()
            {
                terms.frees = 0;
                stale.push(at);
            }
        }
        let mut plans = Vec::new();
        for at in stale {
            let (hold, moves) = self.plan_steadily(&self.hold_terms[at]).unzip();
            self.hold_terms[at].moves = moves.flatten();
            plans.push((self.hold_terms[at].stage, hold));
        }
        for (stage, hold) in plans {
            match hold {
                Some(hold) => self.publish_hold(hold),
                None => self.release_hold(stage),
            }
        }
    }

    pub(super) fn give_up_hold(&mut self, stage: StageId, by: ThreadId) {
        if self.hold_terms.iter().any(|terms| terms.stage == stage && terms.by == by) {
            self.release_hold(stage);
        }
    }

    pub(super) fn release_hold(&mut self, stage: StageId) {
        if let Some(at) = self.hold_terms.iter().position(|terms| terms.stage == stage) {
            // The others were planned around what it had been promised.
            if !self.hold_terms.remove(at).victims.is_empty() {
                self.hold_terms.iter_mut().for_each(|terms| terms.frees += 1);
            }
            self.emit(Change::Held { stage, hold: None });
        }
    }

    pub(super) fn lapse_holds(&mut self) {
        while let Some(terms) = self.hold_terms.iter().find(|terms| terms.lapses <= self.now()) {
            self.release_hold(terms.stage);
        }
    }

    /// For a driver that skips over rounds which would only have renewed the holds.
    pub fn prolong_holds(&mut self, by: Span) {
        self.hold_terms.iter_mut().for_each(|terms| terms.lapses = terms.lapses + by);
    }

    pub(super) fn next_lapse(&self) -> Option<Time> {
        self.hold_terms.iter().map(|terms| terms.lapses).min()
    }
}

fn tasks_to_hold(job: &Job, stage: StageId) -> u32 {
    job.ready_tasks(stage.stage).min(if job.gang { u32::MAX } else { 1 })
}
