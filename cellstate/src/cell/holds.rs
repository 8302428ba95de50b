//! Grants, re-plans and ends holds. Preemption is a hold that comes with evictions.

use std::collections::BTreeSet;

use super::Cell;
use crate::limits::{HOLD_LIFETIME, MAX_HOLDS};
use crate::room::Need;
use crate::{
    Amounts, Attempt, AttemptId, Change, Hold, HoldRequest, Job, JobId, NodeId, QueueId, Refusal, Span,
    StageId, StopReason, ThreadId, Time,
};

const ATTEMPTS_PLANNED_PER_FREE: usize = 512;

/// What a hold was asked for with, so that it can be planned again.
#[derive(Clone, Debug)]
pub(super) struct Terms {
    stage: StageId,
    by: ThreadId,
    /// Sorted.
    nodes: Vec<NodeId>,
    preempts: bool,
    lapses: Time,
    /// How often room has been freed on its nodes since it was planned.
    frees: usize,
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
        let renewed = self.hold_terms.iter().find(|terms| terms.stage == stage);
        if renewed.is_none() && self.hold_terms.len() >= MAX_HOLDS {
            return Err(Refusal::Unholdable);
        }
        let nodes = BTreeSet::from_iter(request.nodes.iter().copied()).into_iter().collect();
        let preempts = !request.evictions.is_empty() || renewed.is_some_and(|terms| terms.preempts);
        let terms = Terms { stage, by, nodes, preempts, lapses: self.now() + HOLD_LIFETIME, frees: 0 };

        let victims = self.check_victims(job, stage, &request.evictions)?;
        let hold = self.plan(&terms, &victims).ok_or(Refusal::Unholdable)?;
        if !victims.is_empty() {
            let would_start =
                |hold: &Hold, victims| hold.start <= self.now() && self.has_headroom(hold, victims);
            let none = BTreeSet::new();
            if !would_start(&hold, &victims)
                || self.plan(&terms, &none).is_some_and(|hold| would_start(&hold, &none))
            {
                return Err(Refusal::PointlessEviction);
            }
        }
        victims.into_iter().for_each(|victim| self.stop(victim, StopReason::Evicted));
        self.hold_terms.retain(|other| other.stage != stage);
        self.hold_terms.push(terms);
        self.publish_hold(hold);
        Ok(())
    }

    /// The victims, with the rest of their gangs, if the job may evict them all.
    fn check_victims(
        &self,
        job: &Job,
        stage: StageId,
        named: &[AttemptId],
    ) -> Result<BTreeSet<AttemptId>, Refusal> {
        let mut victims = BTreeSet::new();
        for id in named {
            let attempt =
                self.state.attempt(*id).filter(|attempt| !attempt.is_queued).ok_or(Refusal::NotEvictable)?;
            let owner = self.job(attempt.task.job);
            if victims.insert(*id) && owner.gang {
                victims.extend(
                    owner.stage_ids().flat_map(|stage| self.state.attempts_of(stage)).map(|member| member.id),
                );
            }
        }
        let ledger = &self.state.room.ledger;
        let mut judged = BTreeSet::new();
        for victim in
            victims.iter().filter_map(|id| self.state.attempt(*id)).filter(|victim| !victim.is_backup)
        {
            let owner = self.job(victim.task.job);
            let may_evict = ledger.layout().queue(job.queue).preempt
                && owner.stage(victim.task.stage).spec.rules.preemptible
                && match owner.queue == job.queue {
                    true => owner.priority < job.priority,
                    false => {
                        !judged.insert(owner.queue) || self.would_stay_ahead(owner, job, stage, &victims)
                    }
                };
            if !may_evict {
                return Err(Refusal::NotEvictable);
            }
        }
        Ok(victims)
    }

    /// Judged on the shares as they would be after the move, so the victim can never evict back.
    fn would_stay_ahead(
        &self,
        victim: &Job,
        job: &Job,
        stage: StageId,
        victims: &BTreeSet<AttemptId>,
    ) -> bool {
        let ledger = &self.state.room.ledger;
        let (theirs, ours) = ledger.rivals(victim.queue, job.queue);
        let (mut left, mut gained) = (ledger.used(theirs).clone(), ledger.used(ours).clone());
        gained.add(&job.stage(stage.stage).spec.shape.demand, tasks_to_hold(job, stage).into());
        left.add(&self.leaving(theirs, victims), -1);
        ledger.standing_with(theirs, &left) >= ledger.standing_with(ours, &gained)
    }

    /// What the victims take with them out of a queue and its descendants.
    fn leaving(&self, queue: QueueId, victims: &BTreeSet<AttemptId>) -> Amounts {
        let mut total = Amounts::default();
        for victim in victims.iter().filter_map(|id| self.state.attempt(*id)) {
            if self.state.layout().ancestry(self.job(victim.task.job).queue).any(|(above, _)| above == queue)
            {
                total.add(&self.state.room.shape(victim.charge.shape).demand, 1);
            }
        }
        total
    }

    /// Whether the holder would be within its limits once the victims, and those already stopping, have gone.
    fn has_headroom(&self, hold: &Hold, victims: &BTreeSet<AttemptId>) -> bool {
        let mut ledger = self.state.room.ledger.clone();
        let stopping = hold
            .nodes()
            .flat_map(|node| self.state.attempts_on(node))
            .filter(|attempt| attempt.stop.is_some());
        let leaving: BTreeSet<_> =
            stopping.map(|attempt| attempt.id).chain(victims.iter().copied()).collect();
        for attempt in
            leaving.iter().filter_map(|id| self.state.attempt(*id)).filter(|attempt| !attempt.is_queued)
        {
            ledger.charge(
                self.job(attempt.task.job).account,
                &self.state.room.shape(attempt.charge.shape).demand,
                -1,
            );
        }
        ledger.within_limits(hold.account, &hold.total()).is_ok()
    }

    fn plan(&self, terms: &Terms, victims: &BTreeSet<AttemptId>) -> Option<Hold> {
        let (room, job) = (&self.state.room, self.state.job(terms.stage.job)?);
        let (stage, tasks) = (job.stage(terms.stage.stage), tasks_to_hold(job, terms.stage));
        if tasks == 0
            || room
                .ledger
                .ever_within_limits(job.account, &stage.spec.shape.demand.times(tasks.into()))
                .is_err()
        {
            return None;
        }
        let is_usable = |node: &NodeId| {
            !matches!(
                room.fits(stage.shape, *node),
                Err(Refusal::NodeClosed(_) | Refusal::Unselected | Refusal::Tainted)
            )
        };
        let nodes: Vec<_> = terms.nodes.iter().copied().filter(is_usable).collect();
        let running =
            nodes.iter().flat_map(|node| self.state.attempts_on(*node)).filter(|attempt| !attempt.is_queued);
        let end = |attempt: &Attempt| match attempt.stop.is_some() || victims.contains(&attempt.id) {
            true => Some((self.now(), attempt.charge)),
            false => Some((self.expected_end(attempt)?, attempt.charge)),
        };
        let need = Need {
            stage: terms.stage,
            shape: stage.shape,
            account: job.account,
            tasks,
            preempts: terms.preempts,
        };
        room.plan_hold(&need, &nodes, running.filter_map(end), self.now())
    }

    /// An attempt that outlives its estimate is given twice as long, up to its limit.
    pub fn expected_end(&self, attempt: &Attempt) -> Option<Time> {
        let rules = &self.job(attempt.task.job).stage(attempt.task.stage).spec.rules;
        let mut duration = rules.expected_duration()?.max(Span(1));
        while attempt.since + duration < self.now() {
            duration = duration + duration;
        }
        Some(attempt.since + rules.time_limit.map_or(duration, |limit| limit.min(duration)))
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
                || frees > 0 && (terms.preempts || terms.frees * ATTEMPTS_PLANNED_PER_FREE >= attempts())
            {
                terms.frees = 0;
                stale.push(at);
            }
        }
        let plan = |at: usize| (self.hold_terms[at].stage, self.plan(&self.hold_terms[at], &BTreeSet::new()));
        for (stage, hold) in stale.into_iter().map(plan).collect::<Vec<_>>() {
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
            self.hold_terms.remove(at);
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
