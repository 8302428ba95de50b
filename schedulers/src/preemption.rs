//! When to ask for evictions, for the jobs of queues that have `preempt` on. The cell chooses the victims.

use std::collections::BTreeSet;

use ohm_cellstate::{AccountId, Evictions, Hold, HoldRequest, Refusal, Span, StageId, State, Time};

use crate::backlog::Backlog;
use crate::{Round, Wait};

/// Shares move as others' work comes and goes, so a refusal stands only this long.
const ASK_AGAIN_AFTER: Span = Span::from_secs(10);
/// Of all threads together, so that the cell has holds left for jobs that starve.
const MOST_AT_ONCE: usize = 48;
/// A user's first job may be one that no eviction helps.
const LINES_TRIED: usize = 4;

/// The users who may have a case.
#[derive(Debug, Default)]
pub(crate) struct Claimants {
    pub due: BTreeSet<AccountId>,
    resting: BTreeSet<(Time, AccountId)>,
    /// The times at which the cell has said that something changes.
    expected: BTreeSet<Time>,
}

impl Claimants {
    /// Before a round.
    pub fn wake(&mut self, now: Time) {
        while let Some(&(_, user)) = self.resting.first().filter(|(until, _)| *until <= now) {
            self.resting.pop_first();
            self.due.insert(user);
        }
        while self.expected.first().is_some_and(|expected| *expected <= now) {
            self.expected.pop_first();
        }
    }

    pub fn next_deadline(&self) -> Option<Time> {
        self.resting.first().map(|(until, _)| *until)
    }

    pub fn next_expected(&self) -> Option<Time> {
        self.expected.first().copied()
    }
}

impl Backlog {
    pub fn note_no_evictions(&mut self, stage: StageId, priority: i32, refusal: &Refusal, now: Time) {
        let Some(line) = self.line_of(stage, false) else { return };
        let expected = if let Refusal::NoVictims(expected) = refusal { *expected } else { None };
        let until = expected.unwrap_or(Time::NEVER).min(now + ASK_AGAIN_AFTER);
        self.line_mut(line).refused_evictions = Some((until, priority));
        self.claimants.resting.insert((until, self.line(line).account()));
        self.claimants.expected.extend(expected);
    }
}

fn preempting_holds(state: &State) -> impl Iterator<Item = &Hold> {
    state.room().holds().iter().take_while(|hold| hold.preempts)
}

impl Round<'_> {
    /// Tasks that others were evicted for start first, whatever the policy would now prefer.
    pub(crate) fn place_preemptors(&mut self) {
        let held = preempting_holds(self.state()).map(|hold| (hold.stage, hold.account, hold.tasks));
        for (stage, user, tasks) in Vec::from_iter(held) {
            let Some(line) = self.backlog.line_of(stage, false) else { continue };
            self.backlog.line_mut(line).is_open = true;
            self.backlog.turns.note_change(user);
            if self.place(line, tasks) == 0 && self.is_sweep {
                self.request_hold(stage, HoldRequest::default());
            }
        }
    }

    /// Once everything that can start has been drafted.
    pub(crate) fn ask_for_evictions(&mut self) {
        let mut asked = preempting_holds(self.state()).count();
        while asked < MOST_AT_ONCE
            && let Some(user) = self.backlog.claimants.due.pop_first()
        {
            let (lines, room) = (self.backlog.user(user), self.state().room());
            let has_case = |(_, id): &(_, _)| {
                let (line, is_known) = (self.line(*id), self.backlog.has_visited(*id));
                let stage = line.head()?.stage;
                let is_blocked = matches!(line.wait, Some(Wait::NoRoom | Wait::Limit(_)));
                let is_served = room.hold(stage).is_some_and(|hold| hold.preempts);
                Some((stage, line.refused_evictions)).filter(|_| !is_served && (is_blocked || !is_known))
            };
            let is_behind = lines.is_walked && matches!(lines.rest, Some(Wait::Behind(_)));
            let is_new = |(stage, refused): &(StageId, Option<(Time, i32)>)| {
                let priority = || self.state().job(stage.job).map(|job| job.priority);
                refused.is_none_or(|(until, refused)| until <= self.now || Some(refused) < priority())
            };
            let cases = lines.heads.iter().filter_map(has_case).take(if is_behind { 1 } else { LINES_TRIED });
            for (stage, _) in Vec::from_iter(cases.filter(is_new)) {
                self.request_hold(
                    stage,
                    HoldRequest { evictions: Evictions::Fewest, ..HoldRequest::default() },
                );
                asked += 1;
            }
        }
    }
}
