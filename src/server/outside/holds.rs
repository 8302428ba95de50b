//! An outside scheduler lists the holds that it wants in every proposal. This decides which the cell must hear of.
//!
//! Planning one locks the cell, and may be news that makes the scheduler propose again, so it is done only now and then.

use ohm_cellstate::{Hold, RefusalKind, Span, StageId, State, Time, Verdict};
use rustc_hash::FxHashMap;

use super::contract::Proposal;

/// As many as a built-in scheduler's thread may have.
pub const MOST_HOLDS: usize = 8;
const ASK_AGAIN_AFTER: Span = Span::from_secs(10);

#[derive(Clone, Copy)]
struct Answer {
    at: Time,
    evicts: bool,
    refusal: Option<RefusalKind>,
}

#[derive(Default)]
pub struct Holds {
    answers: FxHashMap<StageId, Answer>,
}

#[derive(Default)]
pub struct Plan {
    pub released: Vec<StageId>,
    /// Positions among the posted holds.
    pub asked: Vec<usize>,
}

impl Holds {
    /// `wanted` has the stage of each posted hold.
    pub fn plan(&mut self, posted: &Proposal, wanted: &[StageId], state: &State, now: Time) -> Plan {
        let (room, mut plan) = (state.room(), Plan::default());
        let own = || room.holds().iter().filter(|hold| state.job(hold.stage.job).is_some());
        // A claim may need its job's hold, and victims must not have gone for nothing.
        let is_needed = |hold: &&Hold| {
            let is_claimed = posted.transactions.iter().any(|transaction| transaction.job == hold.stage.job);
            wanted.contains(&hold.stage) || hold.preempts || is_claimed
        };
        plan.released.extend(own().filter(|hold| !is_needed(hold)).map(|hold| hold.stage));
        let mut held = own().count() - plan.released.len();

        self.answers.retain(|stage, _| wanted.contains(stage));
        for (position, (stage, hold)) in wanted.iter().zip(&posted.holds).enumerate() {
            let is_held = room.hold(*stage).is_some();
            let still_stands = |answer: &Answer| {
                let is_lasting = answer.refusal.map_or(is_held, |refusal| refusal != RefusalKind::TaskGone);
                is_lasting && answer.evicts == hold.evict && now < answer.at + ASK_AGAIN_AFTER
            };
            if self.answers.get(stage).is_some_and(still_stands) {
                continue;
            } else if is_held || held < MOST_HOLDS {
                held += usize::from(!is_held);
                plan.asked.push(position);
                self.answers.insert(*stage, Answer { at: now, evicts: hold.evict, refusal: None });
            } else {
                self.answers.remove(stage);
            }
        }
        plan
    }

    /// Takes the verdicts on those that were `asked` for, and says why each wanted hold was not granted.
    pub fn hear(
        &mut self,
        wanted: &[StageId],
        asked: &[usize],
        verdicts: &[Verdict],
    ) -> Vec<Option<RefusalKind>> {
        for (position, verdict) in asked.iter().zip(verdicts) {
            let refusal = verdict.hold_refusal.as_ref().map(RefusalKind::from);
            self.answers.entry(wanted[*position]).and_modify(|answer| answer.refusal = refusal);
        }
        let refusal =
            |stage| self.answers.get(stage).map_or(Some(RefusalKind::Unholdable), |own| own.refusal);
        wanted.iter().map(refusal).collect()
    }
}
