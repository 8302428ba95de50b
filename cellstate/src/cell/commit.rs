//! The commit. It trusts no scheduler: it validates against the true state, then applies.

use super::{Cell, NodeVersion};
use crate::limits::MAX_FALLBACKS;
use crate::state::WARMED_AT_ONCE;
use crate::{
    Ask, Attempt, AttemptId, Change, Charge, Claim, CommitMode, Detection, Job, Loss, NodeId, Pick,
    Placement, Proposal, Receipt, Refusal, SchedulerId, StageId, StageIndex, Start, TaskIndex, Transaction,
    TransactionResult, Verdict, Version,
};

/// What is read for more would have left the cache again before it was used.
const WARMED_CLAIMS: usize = 1024;

/// A claim that has passed every check.
///
/// The functions that pass one along are always inlined. Through memory, it stalled each placement until the
/// stores of the one before had reached the cache.
#[derive(Clone, Copy)]
pub(super) struct Grant {
    pub ask: Ask,
    pub task: TaskIndex,
    pub charge: Charge,
    pub original: Option<AttemptId>,
}

/// One transaction on its way through the commit.
struct Trial<'a> {
    proposal: &'a Proposal,
    /// The version before the proposal.
    began: Version,
    transaction: &'a Transaction,
    /// For an all-or-nothing transaction, the grants that are reserved but not yet applied.
    reserved: Option<Vec<Grant>>,
    placed: u32,
}

impl Cell {
    pub fn commit(&mut self, proposal: &Proposal) -> Receipt {
        let (began, earlier) = (self.state.version, self.unsealed.len());
        self.expect_changes(proposal.transactions.iter().map(|transaction| transaction.claims.len()).sum());
        let claims = proposal.transactions.iter().flat_map(|transaction| &transaction.claims);
        claims
            .take(if self.state.is_large() { WARMED_CLAIMS } else { 0 })
            .for_each(|claim| self.state.warm_node(claim.node));
        if self.state.is_large() {
            for transactions in
                proposal.transactions.chunks(WARMED_AT_ONCE).take(WARMED_CLAIMS / WARMED_AT_ONCE)
            {
                self.state
                    .warm(transactions.iter().map(|made| StageId { job: made.job, stage: StageIndex(0) }));
            }
        }
        proposal.released.iter().for_each(|stage| self.give_up_hold(*stage, proposal.by));
        let commit_one =
            |transaction| self.commit_one(Trial { proposal, began, transaction, reserved: None, placed: 0 });
        let verdicts = proposal.transactions.iter().map(commit_one).collect();
        self.move_claimed_versions(earlier);
        self.post_standing_claims(proposal.by, &proposal.standing);
        Receipt { verdicts, is_contended: self.is_contended() }
    }

    fn commit_one(&mut self, mut trial: Trial<'_>) -> Verdict {
        let Trial { proposal, transaction, .. } = trial;
        let losses = match self.admit_transaction(&mut trial) {
            Ok(()) => self.try_claims(&mut trial),
            Err(refusal) => {
                transaction.claims.iter().map(|claim| self.loss(&trial, claim, refusal.clone())).collect()
            }
        };
        let lost = || losses.iter().filter(|loss| !loss.used_fallback);
        let result = if losses.is_empty() {
            TransactionResult::Committed
        } else if lost().next().is_none() {
            TransactionResult::Fallback
        } else if proposal.seen != trial.began && lost().any(|loss| loss.refusal.is_race()) {
            TransactionResult::Conflict
        } else {
            TransactionResult::Refused
        };
        if let Some(grants) = trial.reserved.take() {
            grants.iter().rev().for_each(|grant| self.reserve(grant, -1));
            if matches!(result, TransactionResult::Committed | TransactionResult::Fallback) {
                grants.iter().for_each(|grant| self.grant(&mut trial, *grant));
            }
        }
        let hold_refusal = transaction
            .hold
            .as_ref()
            .and_then(|hold| self.request_hold(proposal.by, transaction.job, hold).err());
        Verdict { result, placed: trial.placed, losses, hold_refusal }
    }

    /// The checks on the transaction as a whole.
    fn admit_transaction(&self, trial: &mut Trial<'_>) -> Result<(), Refusal> {
        let claims = &trial.transaction.claims;
        let job = self.state.job(trial.transaction.job).ok_or(Refusal::TaskGone)?;
        let is_backup = |claim: &Claim| matches!(claim.task, Pick::BackupOf(_));
        if !self.serves(trial.proposal.by.scheduler, job) && !claims.iter().all(is_backup) {
            return Err(Refusal::NotServed);
        }
        if claims.iter().any(|claim| claim.stage.index() >= job.stages.len()) {
            return Err(Refusal::TaskGone);
        }
        if job.gang && !claims.is_empty() {
            let mut missing: Vec<_> = job.stages.iter().map(|stage| i64::from(stage.spec.count)).collect();
            claims.iter().for_each(|claim| missing[claim.stage.index()] -= 1);
            if job.stage_ids().any(|id| job.ready_tasks(id.stage) == 0) {
                return Err(Refusal::TaskGone);
            } else if missing.iter().any(|tasks| *tasks != 0) {
                return Err(Refusal::GangIncomplete);
            }
        }
        if job.gang || trial.proposal.mode == CommitMode::AllOrNothing {
            trial.reserved = Some(Vec::with_capacity(claims.len()));
        }
        Ok(())
    }

    pub(super) fn serves(&self, scheduler: SchedulerId, job: &Job) -> bool {
        self.state.layout().queue(job.queue).scheduler == Some(scheduler)
    }

    fn try_claims(&mut self, trial: &mut Trial<'_>) -> Vec<Loss> {
        let Transaction { claims, fallbacks, .. } = trial.transaction;
        let mut losses = Vec::new();
        let mut rest = &claims[..];
        while let [claim, others @ ..] = &rest[self.grant_run(trial, rest)..] {
            if let Err(refusal) = self.try_claim(trial, claim, claim.node) {
                losses.push(self.loss(trial, claim, refusal));
            }
            rest = others;
        }
        for loss in losses.iter_mut().filter(|loss| loss.refusal.is_about_node()) {
            let mut nodes = fallbacks.iter().take(MAX_FALLBACKS);
            loss.used_fallback = nodes.any(|node| self.try_claim(trial, &loss.claim, *node).is_ok());
        }
        losses
    }

    /// Grants the first claims for as long as they are for one stage's next tasks and pass, and says how many.
    /// Their job is so looked up once. Where a placement has consequences, claims go one by one.
    #[inline]
    fn grant_run(&mut self, trial: &mut Trial<'_>, claims: &[Claim]) -> usize {
        let [first, _, ..] = claims else { return 0 };
        if trial.reserved.is_some() || !self.hold_terms.is_empty() || !self.paces.is_empty() {
            return 0;
        }
        let job = self.job(trial.transaction.job);
        let (ask, tasks) = (job.ask(first.stage, self.now()), job.stage(first.stage).next_ready());
        let (earlier, scheduler) = (self.unsealed.len(), trial.proposal.by.scheduler);
        let alike = claims.iter().take_while(|claim| (claim.stage, claim.task) == (first.stage, Pick::Next));
        for (claim, task) in alike.zip(tasks.map(TaskIndex)).take(self.slots.available()) {
            let Ok(charge) = self.check_room(trial, &ask, claim.node) else { break };
            self.state.room.reserve(&ask, [charge], 1);
            let placement =
                self.new_placement(Grant { ask, task, charge, original: None }, scheduler, Start::Now);
            self.unsealed.push(Change::Placed(placement));
        }
        let run = &self.unsealed[earlier..];
        self.state.apply_reserved(run);
        self.news.room_freed |= self.state.room.rule.is_some() && !run.is_empty();
        trial.placed += run.len() as u32;
        run.len()
    }

    #[inline]
    fn try_claim(&mut self, trial: &mut Trial<'_>, claim: &Claim, node: NodeId) -> Result<(), Refusal> {
        let grant = self.check(trial, claim, node)?;
        match &mut trial.reserved {
            Some(reserved) => {
                reserved.push(grant);
                self.reserve(&grant, 1);
            }
            None => self.grant(trial, grant),
        }
        Ok(())
    }

    #[inline(always)]
    fn check(&self, trial: &Trial<'_>, claim: &Claim, node: NodeId) -> Result<Grant, Refusal> {
        let job = self.job(trial.transaction.job);
        let stage = job.stage(claim.stage);
        let waiting = stage.opened.map(|_| &stage.waiting);
        let (task, original) = match claim.task {
            Pick::Next => (waiting.and_then(|waiting| waiting.first()), None),
            Pick::Task { index, attempt } => {
                let waits = waiting.is_some_and(|waiting| waiting.contains(index));
                ((waits && stage.next_attempt_number(index, Start::Now) == attempt).then_some(index), None)
            }
            Pick::BackupOf(original) => {
                (Some(self.check_backup(trial, claim, original, node)?.task.index), Some(original))
            }
        };
        let task = task.filter(|_| self.has_vacant_slot(trial)).ok_or(Refusal::TaskGone)?;
        let ask = job.ask(claim.stage, self.now());
        Ok(Grant { ask, task, charge: self.check_room(trial, &ask, node)?, original })
    }

    #[inline(always)]
    fn check_room(&self, trial: &Trial<'_>, ask: &Ask, node: NodeId) -> Result<Charge, Refusal> {
        self.state.room.within_limits(ask)?;
        let charge = self.state.room.admits(ask, node)?;
        if trial.proposal.detection == Detection::Coarse && self.moved(trial, node).is_some() {
            return Err(Refusal::Stale);
        }
        Ok(charge)
    }

    fn check_backup(
        &self,
        trial: &Trial<'_>,
        claim: &Claim,
        id: AttemptId,
        node: NodeId,
    ) -> Result<&Attempt, Refusal> {
        let (job, room) = (self.job(trial.transaction.job), &self.state.room);
        let is_running = |attempt: &&Attempt| {
            (attempt.task.job, attempt.task.stage) == (job.id, claim.stage)
                && !attempt.is_queued
                && attempt.stop.is_none()
        };
        let original = self.state.attempt(id).filter(is_running).ok_or(Refusal::TaskGone)?;
        let is_reserved = trial.reserved.iter().flatten().any(|grant| grant.original == Some(id));
        let is_taken = original.has_won || self.state.twin(id).is_some() || is_reserved;
        if !job.stage(claim.stage).spec.rules.speculate || is_taken {
            return Err(Refusal::NoBackup);
        }
        if node.index() < room.node_slots()
            && room.node(node).spec.host == room.node(original.charge.node).spec.host
        {
            return Err(Refusal::SameHost);
        }
        Ok(original)
    }

    #[inline]
    fn has_vacant_slot(&self, trial: &Trial<'_>) -> bool {
        self.slots.available() > trial.reserved.as_ref().map_or(0, Vec::len)
    }

    /// The node's version, if it has moved since the proposal's replica last caught up.
    fn moved(&self, trial: &Trial<'_>, node: NodeId) -> Option<&NodeVersion> {
        self.node_versions.get(node.index()).filter(|moved| moved.version > trial.proposal.seen)
    }

    /// Moves the version of each node that has been claimed since the batch had `earlier` changes.
    /// This waits for the end of a proposal, so that its own claims do not make a node stale.
    pub(super) fn move_claimed_versions(&mut self, earlier: usize) {
        for change in &self.unsealed[earlier..] {
            if let Change::Placed(Placement { charge, scheduler, .. }) = change {
                self.node_versions[charge.node.index()] =
                    NodeVersion { version: self.state.version, placer: Some(*scheduler) };
            }
        }
    }

    fn loss(&self, trial: &Trial<'_>, claim: &Claim, refusal: Refusal) -> Loss {
        let rival = self.moved(trial, claim.node).and_then(|moved| moved.placer);
        Loss { claim: *claim, refusal, rival, used_fallback: false }
    }

    /// Takes the room and the task without emitting anything (`sign` is 1), or gives them back (-1).
    /// No version moves, so a transaction that is refused causes no conflict for another.
    fn reserve(&mut self, grant: &Grant, sign: i64) {
        self.state.room.reserve(&grant.ask, [grant.charge], sign);
        if grant.original.is_none() {
            let job = self.state.jobs.get_mut(&grant.ask.stage.job).expect("the job was just checked");
            let waiting = &mut job.stages[grant.ask.stage.stage.index()].waiting;
            if sign > 0 { waiting.remove(grant.task) } else { waiting.insert(grant.task) }
        }
    }

    #[inline(always)]
    fn grant(&mut self, trial: &mut Trial<'_>, grant: Grant) {
        trial.placed += 1;
        let backup = self.place(grant, trial.proposal.by.scheduler);
        if let Some(original) = grant.original {
            self.emit(Change::Twinned { original, backup, grounds: trial.transaction.grounds.clone() });
        }
    }

    /// Starts a granted task. The caller then [moves the node's version](Cell::move_claimed_versions).
    #[inline(always)]
    pub(super) fn place(&mut self, grant: Grant, scheduler: SchedulerId) -> AttemptId {
        let start = if grant.original.is_some() { Start::Backup } else { Start::Now };
        let placement = self.new_placement(grant, scheduler, start);
        self.emit(Change::Placed(placement));
        if !self.hold_terms.is_empty() {
            self.use_hold(grant.ask.stage, grant.charge.node);
        }
        self.paces.note_fresh_room(grant.ask.stage, grant.charge.node, self.state.time);
        placement.attempt
    }

    #[inline(always)]
    pub(super) fn new_placement(&mut self, grant: Grant, scheduler: SchedulerId, start: Start) -> Placement {
        let Grant { ask: Ask { stage, account, sure_end, .. }, task, charge, .. } = grant;
        self.state.issued.attempt += 1;
        let attempt = AttemptId::new(self.state.issued.attempt, self.slots.take(scheduler));
        Placement { attempt, task: stage.task(task), charge, account, sure_end, scheduler, start }
    }
}
