//! The policy's second run, in which every blocked task is given room, to learn which would be next.

use std::cmp::Reverse;

use ohm_cellstate::{StageId, StandingClaim};

use super::Walk;
use crate::scheduler::UNCONTENDED_STANDING_CLAIMS;
use crate::{LineId, Round, Wait};

impl Round<'_> {
    /// Starts every walk again, with the blocked lines open and no others. Says whether there are any.
    pub(crate) fn begin_rehearsal(&mut self, budget: usize) -> bool {
        if !self.backlog.visited().any(|line| line.is_blocked()) {
            return false;
        }
        let (is_partial, is_full) = (self.is_spent(), self.walk.is_full);
        (self.walk, self.budget) =
            (Walk { is_rehearsal: true, is_full, is_partial, ..Walk::default() }, budget);
        self.affinity.iter_mut().for_each(|affinity| affinity.begin_turns());
        for at in 0..self.backlog.walked.len() {
            let user = self.backlog.walked[at];
            let mut in_play = std::mem::take(&mut self.backlog.user_mut(user).in_play);
            in_play.clear();
            for at in 0..self.backlog.user(user).visited.len() {
                let line = self.backlog.user(user).visited[at];
                // The round may have ended between two turns of this user.
                if let Some(head) =
                    self.line(line).head().filter(|_| !is_partial && self.line(line).wait.is_none())
                {
                    self.park(line, head.stage, Wait::NoRoom);
                }
                self.open_for_rehearsal(line);
                in_play.extend(self.line(line).head().map(|head| Reverse((head, line))));
            }
            let lines = self.backlog.user_mut(user);
            (lines.in_play, lines.is_over) = (in_play, false);
            lines.unvisited.take_if(|_| is_partial);
            if self.backlog.sole_user().is_none() {
                self.reenter(user, false);
            }
        }
        true
    }

    pub(super) fn open_for_rehearsal(&mut self, line: LineId) {
        let line = self.backlog.line_mut(line);
        line.is_open = line.is_blocked();
    }

    pub(super) fn rehearse(&mut self, line: LineId, stage: StageId, tasks: u32) -> Result<(), Wait> {
        // Whatever the policy, the line that it would serve first in each queue is not passed over for ever.
        let blocked = self.backlog.line(line);
        if blocked.unholdable_until <= self.now && self.plan.rehearsed.insert(blocked.queue()) {
            self.hold_before_rehearsal(line);
        }
        if self.job(stage).gang {
            // It can have no standing claim, but it has had its turn.
            self.budget -= 1;
            return Err(Wait::NoRoom);
        }
        let ask = self.job(stage).ask(stage.stage, self.now);
        for _ in 0..tasks {
            self.state().room().within_limits(&ask).map_err(Wait::Limit)?;
            self.replica.draft_unplaced(ask);
        }
        Ok(())
    }

    /// Rehearsed tasks must not make a queue look behind: the next round would give the hold up, and ask for it again.
    fn hold_before_rehearsal(&mut self, line: LineId) {
        let drafted = self.replica.drafted();
        let unplaced = drafted.iter().rev().take_while(|(_, charge)| charge.is_none()).map(|(ask, _)| *ask);
        let set_aside = if self.tasks_behind(line) > 0 { Vec::from_iter(unplaced) } else { Vec::new() };
        self.replica.undo_draft(drafted.len() - set_aside.len());
        self.hold_if_starving(line);
        set_aside.into_iter().rev().for_each(|ask| self.replica.draft_unplaced(ask));
    }

    /// Adds rehearsed tasks to the standing claims.
    pub(super) fn stand(&mut self, line: LineId, stage: StageId, tasks: u32) {
        if let Some(last) = self.plan.standing.last_mut().filter(|last| last.stage == stage) {
            return last.tasks += tasks;
        }
        let nodes = self.suited_nodes(line, stage, tasks);
        // The cell offers room only to the first few, so only those pass any up.
        let is_offered_room = self.is_contended && self.plan.standing.len() < UNCONTENDED_STANDING_CLAIMS;
        let (state, now) = (self.replica.state(), self.now);
        let job = state.job(stage.job).filter(|_| is_offered_room && self.waits_for_input(stage));
        let until = job.map(|job| self.locality.stands_local_until(state.room(), job, stage.stage, now));
        let (until, line) = (until.filter(|until| now < *until), self.backlog.line_mut(line));
        line.wait = until.map(Wait::FarFromInput).or(line.wait.take());
        let (is_local, heeds_load) = (until.is_some(), self.chooser.heeds_load());
        self.plan.standing.push(StandingClaim {
            nodes,
            is_local,
            heeds_load,
            ..StandingClaim::anywhere(stage, tasks)
        });
    }
}
