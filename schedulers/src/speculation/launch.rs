//! Turns stragglers into claims, the one with most time left first, while there are budget and room.

use ohm_cellstate::{Amounts, Bound, Claim, Pick, Start, Time, Transaction};

use super::SpeculationSpec;
use super::diagnosis::{Findings, Restraint};
use super::symptoms::Case;
use super::targets::{MARGIN, Targets};
use super::watch::Watch;

/// Keeps the commit short.
const MOST_TRIED: usize = 1024;
/// A task that has had so many attempts gets no backup. Unlike the speculator's own counts, this outlasts a restart.
const MOST_ATTEMPTS: u32 = 32;

/// What backups have, and may have.
pub(super) struct Budget {
    pub used: Amounts,
    pub backups: u32,
}

impl Watch {
    pub(super) fn launch(
        &mut self,
        findings: &mut Findings,
        mut budget: Budget,
        mut targets: Targets<'_>,
        (spec, now): (&SpeculationSpec, Time),
    ) -> Vec<Transaction> {
        findings
            .cases
            .sort_by(|a, b| b.expected_left.total_cmp(&a.expected_left).then(a.attempt.cmp(&b.attempt)));
        let (bound, mut transactions) = (Bound::of_cell(&spec.budget), Vec::new());
        for case in findings.cases.drain(..) {
            if transactions.len() == MOST_TRIED {
                break;
            }
            match self.claim(&case, (&mut budget, &bound), &mut targets, (spec, now)) {
                Ok(transaction) => transactions.push(transaction),
                Err(restraint) => findings.restrained.push((case, restraint)),
            }
        }
        self.replica.undo_draft(0);
        transactions
    }

    fn claim(
        &mut self,
        case: &Case,
        (budget, bound): (&mut Budget, &Bound),
        targets: &mut Targets<'_>,
        (spec, now): (&SpeculationSpec, Time),
    ) -> Result<Transaction, Restraint> {
        let (state, room) = (self.replica.state(), self.replica.state().room());
        let original = state.attempt(case.attempt).expect("a track is of a live attempt");
        let job = state.job(original.task.job).expect("a live attempt has a job");
        let cohort = self.books.cohorts.get_mut(&original.task.stage_id()).expect("a track has a cohort");
        let (ask, demand) = (job.ask(original.task.stage, now), &room.shape(original.charge.shape).demand);
        let track = self.books.tracks.get(case.attempt).expect("a case has a track");
        let is_silent = track.lag().is_some_and(|lag| lag.is_bound);
        let is_allowed = |suspicion| {
            cohort.trials.allow(suspicion, &track.norm, is_silent, (cohort.duration.unwrap_or(0.0), now))
        };
        let number = job.stage(original.task.stage).next_attempt_number(original.task.index, Start::Backup);
        if !case.suspicion.is_none_or(is_allowed) || number > MOST_ATTEMPTS {
            return Err(Restraint::Futile);
        }
        if budget.backups >= spec.allowance
            && bound.first_exceeded(&budget.used, demand, room.ledger().capacity()).is_some()
        {
            return Err(Restraint::Budget);
        }
        room.within_limits(&ask).map_err(|_| Restraint::Limit)?;
        let standard = case.copy / cohort.model.slowness(self.books.nodes.usual_speeds());
        let (charge, copy) = targets
            .best((room, &mut self.books.locality), (job, original), cohort.model, standard)
            .ok_or(Restraint::NoRoom)?;
        if case.left <= MARGIN * copy {
            return Err(Restraint::NoWin);
        }
        case.suspicion.into_iter().for_each(|suspicion| cohort.trials.note_launch(suspicion, now));
        budget.used.add(demand, 1);
        budget.backups += 1;
        let transaction = Transaction {
            job: job.id,
            claims: [Claim {
                stage: original.task.stage,
                task: Pick::BackupOf(case.attempt),
                node: charge.node,
            }]
            .into(),
            grounds: Some(Box::new(Case { copy, ..*case }.grounds())),
            ..Transaction::default()
        };
        self.replica.draft(ask, charge);
        Ok(transaction)
    }
}
