//! What a scheduler makes of the commit's answer.

use ohm_cellstate::{
    Evictions, HoldRequest, JobId, Loss, Pick, Proposal, Receipt, Refusal, StageId, Time, TransactionResult,
};

use super::{REST, SWEEP_EVERY, Scheduler};
use crate::Wait;
use crate::round::Shunned;

impl Scheduler {
    /// Learns from the outcome of a proposal, once it has caught up to the commit. A lost race needs nothing
    /// done about it: the tasks still wait, in their place, and the next round tries again on fresh state.
    pub fn hear(&mut self, proposal: &Proposal, receipt: &Receipt, now: Time) {
        self.has_news |= receipt.is_contended && !self.is_contended;
        self.is_contended = receipt.is_contended;
        for (transaction, verdict) in proposal.transactions.iter().zip(&receipt.verdicts) {
            if let Some((hold, refusal)) = transaction.hold.as_ref().zip(verdict.hold_refusal.as_ref()) {
                self.note_refused_hold(transaction.job, hold, refusal, now);
            }
            if verdict.result == TransactionResult::Committed {
                continue;
            }
            self.chooser.note_freed(transaction.claims.iter().map(|claim| claim.node));
            // A transaction that was undone as a whole leaves room that its own claims had taken.
            // And tasks, of which the cell may have started some itself.
            let is_undone = verdict.placed == 0 && transaction.claims.len() > 1;
            let is_comparable = |loss: &Loss| {
                !is_undone
                    || verdict.result == TransactionResult::Refused && loss.refusal != Refusal::TaskGone
            };
            for loss in verdict
                .losses
                .iter()
                .filter(|loss| !loss.used_fallback && loss.rival.is_none() && is_comparable(loss))
            {
                self.note_if_unexplained(
                    StageId { job: transaction.job, stage: loss.claim.stage },
                    loss,
                    now,
                );
            }
            if verdict.result == TransactionResult::Conflict && !self.seating.spec.avoid_conflicts {
                self.backlog.send_to_tail(transaction.job, self.replica.state().last_job_id());
            }
        }
    }

    fn note_refused_hold(&mut self, job: JobId, hold: &HoldRequest, refusal: &Refusal, now: Time) {
        let stage = StageId { job, stage: hold.stage };
        let Some(job) = self.replica.state().job(job).filter(|_| *refusal != Refusal::TaskGone) else {
            return;
        };
        if hold.evictions == Evictions::Fewest {
            self.backlog.note_no_evictions(stage, job.priority, refusal, now);
        } else if let Some(line) = self.backlog.line_of(stage, false) {
            self.backlog.line_mut(line).unholdable_until = now + SWEEP_EVERY;
        }
    }

    /// Left alone, a claim that the replica allows and the commit refuses would be made again for ever.
    fn note_if_unexplained(&mut self, stage: StageId, loss: &Loss, now: Time) {
        let (state, node) = (self.replica.state(), loss.claim.node);
        let Some(job) = state.job(stage.job).filter(|job| job.ready_tasks(stage.stage) > 0) else { return };
        let ask = job.ask(stage.stage, now);
        let is_allowed = state.room().within_limits(&ask).is_ok() && state.room().admits(&ask, node).is_ok();
        // Whether a hold binds depends on the queues' shares, which the rest of the same commit may have moved.
        // A rule depends on the order of the claims, which the commit takes job by job.
        // And the cell may itself have started the task that a claim names.
        if !is_allowed
            || loss.refusal == Refusal::TaskGone && loss.claim.task != Pick::Next
            || matches!(loss.refusal, Refusal::Stale | Refusal::Held { .. } | Refusal::HeadroomHeld { .. })
            || matches!(loss.refusal, Refusal::Rule(_)) && state.room().rule().is_some()
        {
            return;
        }
        self.incidents.disagreements += 1;
        let (refusal, until) = (loss.refusal.clone(), now + REST);
        if refusal.is_about_node() {
            self.shunned.retain(|other| (other.shape, other.node) != (ask.shape, node));
            self.shunned.push(Shunned { shape: ask.shape, node, refusal, until });
        } else if let Some(line) = self.backlog.line_of(stage, job.gang) {
            self.backlog.line_mut(line).close(Wait::Refused(refusal, until));
        }
    }
}
