//! How a policy walks a user's lines: from the first, and only for as long as anything could still start.
//!
//! A round in a full cell so costs as much as there are users waiting, however many jobs and kinds of task they have.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap};
use std::ops::Bound::{Excluded, Unbounded};

use ohm_cellstate::{AccountId, JobId};

use crate::{LineId, Position, Round, Wait};

/// With no more lines than this, trying them all is as quick as finding out that none can start.
const FEW_LINES: usize = 8;

type Head = (Position, LineId);

/// One user's lines in one queue.
#[derive(Debug, Default)]
pub(crate) struct UserLines {
    /// As they were when the round began.
    pub heads: BTreeSet<Head>,
    pub stages: usize,
    /// The first of `heads` that the walk has not come to.
    unvisited: Option<Head>,
    pub visited: Vec<LineId>,
    /// The visited lines that have not been passed.
    in_play: BinaryHeap<Reverse<Head>>,
    is_over: bool,
    /// Why the rest wait, if the walk ended early.
    pub rest: Option<Wait>,
}

impl UserLines {
    pub fn begin_walk(&mut self) {
        self.visited.clear();
        self.in_play.clear();
        (self.unvisited, self.is_over, self.rest) = (self.heads.first().copied(), false, None);
    }
}

impl Round<'_> {
    /// The users that have work waiting, once for each queue.
    pub fn users(&self) -> Vec<AccountId> {
        self.backlog.users().collect()
    }

    /// How many stages a user has waiting, and in how many lines.
    #[inline]
    pub fn waiting(&self, user: AccountId) -> (usize, usize) {
        (self.backlog.user(user).stages, self.backlog.user(user).heads.len())
    }

    /// The user's first line that has not been [passed](Round::pass), open or not, with its head.
    #[inline]
    pub fn front(&mut self, user: AccountId) -> Option<(Position, LineId)> {
        loop {
            let lines = self.backlog.user(user);
            let in_play = lines.in_play.peek().map(|Reverse(head)| *head);
            if lines.is_over {
                return None;
            } else if let Some((position, line)) = in_play
                && self.line(line).head() != Some(position)
            {
                let moved = self.line(line).head().map(|head| Reverse((head, line)));
                let in_play = &mut self.backlog.user_mut(user).in_play;
                match moved {
                    Some(moved) => *in_play.peek_mut()? = moved,
                    None => _ = in_play.pop(),
                }
            } else if let Some(next) =
                lines.unvisited.filter(|next| in_play.is_none_or(|first| *next < first))
            {
                self.visit(user, next);
            } else {
                return in_play;
            }
        }
    }

    /// Leaves the user's front line for this round.
    pub fn pass(&mut self, user: AccountId) {
        let Some(Reverse((_, line))) = self.backlog.user_mut(user).in_play.pop() else { return };
        // A policy must get to see the first line that could start at all, since that is the one to hold room for.
        if self.waiting(user).1 > FEW_LINES
            && self.line(line).wait != Some(Wait::Unplaceable)
            && let Some(wait) = self.common_obstacle(user)
        {
            self.end_walk(user, wait);
        }
    }

    /// Leaves all the user's remaining lines, because the policy lets nothing pass `job`.
    pub fn defer(&mut self, user: AccountId, job: JobId) {
        if !self.is_rehearsal {
            for Reverse((_, line)) in std::mem::take(&mut self.backlog.user_mut(user).in_play) {
                self.backlog.line_mut(line).close(Wait::Behind(job));
            }
        }
        self.end_walk(user, Wait::Behind(job));
    }

    fn end_walk(&mut self, user: AccountId, wait: Wait) {
        let lines = self.backlog.user_mut(user);
        lines.is_over = true;
        if !self.is_rehearsal {
            lines.rest = Some(wait);
        }
    }

    /// What stops even the smallest waiting task of this user.
    fn common_obstacle(&mut self, user: AccountId) -> Option<Wait> {
        let (room, least) = (self.replica.state().room(), self.backlog.least_demand());
        if let Err(refusal) = room.ledger().within_limits(user, &least) {
            return Some(Wait::Limit(refusal));
        }
        // It may take a look at every block, which must not cost more than the lines that it spares.
        let is_worth_a_look = !self.is_rehearsal && self.backlog.line_count() * FEW_LINES >= room.blocks();
        self.is_full = self.is_full || is_worth_a_look && !self.chooser.has_room_for(room, &least);
        (self.is_full && !self.is_rehearsal).then_some(Wait::NoRoom)
    }

    /// Brings a line into play, open unless what it last waited for is sure to hold still.
    fn visit(&mut self, user: AccountId, head @ (_, id): Head) {
        let lines = self.backlog.user_mut(user);
        lines.unvisited = lines.heads.range((Excluded(head), Unbounded)).next().copied();
        lines.visited.push(id);
        lines.in_play.push(Reverse(head));
        if self.is_rehearsal {
            let wait = lines.rest.clone().unwrap_or(Wait::NoRoom);
            self.park(id, head.0.stage, wait);
            return self.open_for_rehearsal(id);
        }
        let (room, line) = (self.replica.state().room(), self.backlog.line_mut(id));
        let is_judged = line.placeable.is_some_and(|(epoch, _)| epoch == self.chooser.node_epoch());
        let still_waits = match line.wait {
            // A limit that it has since reached must show, since it changes whom the line blocks.
            Some(Wait::NoRoom) => {
                is_judged
                    && !self.chooser.may_fit(room, line.shape())
                    && room.ledger().within_limits(user, &room.shape(line.shape()).demand).is_ok()
            }
            Some(Wait::Unplaceable) => is_judged,
            Some(Wait::Refused(_, until)) => self.now < until,
            Some(Wait::Limit(_) | Wait::Behind(_)) | None => false,
        };
        line.wait.take_if(|_| !still_waits);
        line.is_open = !still_waits;
    }

    /// Starts every walk again, with the blocked lines open and no others. Says whether there are any.
    pub(crate) fn begin_rehearsal(&mut self, budget: usize) -> bool {
        if !self.backlog.visited().any(|line| line.is_blocked()) {
            return false;
        }
        // After a round that was cut short, nothing is known of the lines that it did not come to.
        let is_complete = !self.is_spent();
        (self.is_rehearsal, self.budget) = (true, budget);
        for user in self.users() {
            let mut in_play = BinaryHeap::new();
            for line in self.backlog.user(user).visited.clone() {
                self.open_for_rehearsal(line);
                in_play.extend(self.line(line).head().map(|head| Reverse((head, line))));
            }
            let lines = self.backlog.user_mut(user);
            (lines.in_play, lines.is_over) = (in_play, false);
            lines.unvisited.take_if(|_| !is_complete);
        }
        true
    }

    fn open_for_rehearsal(&mut self, line: LineId) {
        let line = self.backlog.line_mut(line);
        line.is_open = line.is_blocked();
    }
}
