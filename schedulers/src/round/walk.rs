//! How a policy walks the waiting work: user by user in their turn, each one's lines from the first, and only for as
//! long as anything could still start. A round in a full cell so costs little, however much waits.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap};
use std::ops::Bound::{Excluded, Unbounded};

use ohm_cellstate::{AccountId, JobId, Ordering, QueueId, Refusal};

use crate::turns::{Key, Merit};
use crate::{LineId, Position, Round, Wait};

/// With no more lines than this, trying them all is as quick as finding out that none can start.
pub(super) const FEW_LINES: usize = 8;
/// A rehearsal after a round that was cut short passes over no more users than this.
const MOST_SKIPPED: usize = 64;

type Head = (Position, LineId);

/// One user's lines in one queue.
#[derive(Debug, Default)]
pub(crate) struct UserLines {
    /// As they were when the round began.
    pub heads: BTreeSet<Head>,
    pub stages: usize,
    /// Whether this round has come to the user. The rest describes the last walk.
    pub is_walked: bool,
    /// The first of `heads` that the walk has not come to.
    pub(super) unvisited: Option<Head>,
    pub visited: Vec<LineId>,
    /// The visited lines that have not been passed.
    pub(super) in_play: BinaryHeap<Reverse<Head>>,
    pub(super) is_over: bool,
    /// Why the rest wait, if the walk ended early.
    pub rest: Option<Wait>,
}

/// Where a round is in its walk.
#[derive(Debug, Default)]
pub(crate) struct Walk {
    /// Every task is given room without a node, and becomes a standing claim.
    pub is_rehearsal: bool,
    /// Its drafts only count who is due the room, and will be undone.
    pub(super) is_survey: bool,
    /// No waiting task can start.
    pub is_full: bool,
    /// The round was spent before it had come to everything, so nothing is known of the rest.
    pub(super) is_partial: bool,
    pub(super) turn: Option<AccountId>,
    pub(super) skipped: usize,
    /// How often it has found some room, and gone on.
    pub(super) hopes: usize,
    /// It takes its turns from the shortlist, which has these users.
    pub(super) shortlisted: Vec<AccountId>,
}

impl Round<'_> {
    /// The user whose turn it is, in one queue, until the round is spent or nothing more can start. It has a front line.
    #[inline]
    pub fn next_user(&mut self) -> Option<AccountId> {
        if self.is_spent() || self.walk.is_full && !self.walk.is_rehearsal && !self.is_sweep {
            return None;
        } else if let Some(only) = self.backlog.sole_user() {
            return self.front(only).map(|_| only);
        }
        if let Some((last, key)) =
            self.walk.turn.take().and_then(|last| Some((last, self.backlog.turns.key(last)?)))
        {
            // Whether one that goes by its share has more to place need not be known until its next turn.
            let ledger = self.replica.state().room().ledger();
            match key {
                Key::User(None, Merit::Share(_)) => {
                    let share = self.backlog.surcharges.share(last, ledger);
                    self.backlog.turns.set_key(last, Some(Key::User(None, Merit::Share(share))), ledger)
                }
                _ => self.reenter(last, matches!(key, Key::User(_, Merit::Last(_)))),
            }
        }
        while self.walk.skipped < MOST_SKIPPED {
            let user = self.backlog.turns.first_in(QueueId::ROOT)?;
            if self.front(user).is_some() {
                return Some(*self.walk.turn.insert(user));
            }
            self.walk.skipped += usize::from(self.walk.is_partial);
            self.reenter(user, false);
        }
        None
    }

    /// Puts a user behind the others of its queue for the rest of the round. Says whether it was not there already.
    pub fn send_back(&mut self, user: AccountId) -> bool {
        let is_new = self.backlog.sole_user().is_none()
            && !matches!(self.backlog.turns.key(user), Some(Key::User(_, Merit::Last(_))));
        if is_new {
            self.reenter(user, true);
        }
        is_new
    }

    /// Whether the user would keep the turn while one of its jobs takes all that it can.
    #[inline]
    pub fn has_no_rival(&self, user: AccountId) -> bool {
        self.backlog.sole_user().is_some()
            || !self.backlog.turns.has_rival(user, self.state().room().ledger())
    }

    /// How the policy orders the user's queue.
    #[inline]
    fn ordering(&self, user: AccountId) -> Ordering {
        self.backlog.ordering(user, self.state().room().ledger())
    }

    pub(super) fn reenter(&mut self, user: AccountId, is_last: bool) {
        let (front, ledger) = (self.front(user), self.replica.state().room().ledger());
        let key = front.map(|(head, _)| self.backlog.key(user, head, is_last, ledger));
        self.backlog.turns.set_key(user, key, ledger);
    }

    /// How many stages a user has waiting.
    #[inline]
    pub fn waiting(&self, user: AccountId) -> usize {
        self.backlog.user(user).stages
    }

    pub fn lines_of(&self, user: AccountId) -> usize {
        self.backlog.user(user).heads.len()
    }

    /// Those that have work waiting.
    pub fn users_in(&self, leaf: QueueId) -> impl ExactSizeIterator<Item = AccountId> {
        self.backlog.users_in(leaf).iter().copied()
    }

    /// Gives the user a turn: one task, or all that its job can take if nothing could come between.
    #[inline]
    pub fn serve(&mut self, user: AccountId) {
        let keeps_order = self.waiting(user) == 1 || self.ordering(user) == Ordering::Fifo;
        self.serve_up_to(user, if keeps_order && self.has_no_rival(user) { u32::MAX } else { 1 });
    }

    pub fn serve_one(&mut self, user: AccountId) {
        self.serve_up_to(user, 1);
    }

    #[inline]
    fn serve_up_to(&mut self, user: AccountId, most: u32) {
        if self.front(user).is_some_and(|(_, line)| self.place(line, most) == 0) {
            self.pass(user);
        }
    }

    /// How many lines there are, of all users.
    pub fn line_count(&self) -> usize {
        self.backlog.line_count()
    }

    /// The user's first line that has not been [passed](Round::pass), open or not, with its head.
    #[inline]
    pub fn front(&mut self, user: AccountId) -> Option<(Position, LineId)> {
        if !self.backlog.user(user).is_walked {
            self.begin_walk(user);
        }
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

    fn begin_walk(&mut self, user: AccountId) {
        self.backlog.walked.push(user);
        let lines = self.backlog.user_mut(user);
        lines.visited.clear();
        lines.in_play.clear();
        lines.unvisited = lines.heads.first().copied().filter(|_| !self.walk.is_partial);
        (lines.is_walked, lines.is_over, lines.rest) = (true, false, None);
    }

    /// Leaves the user's front line for this round.
    pub fn pass(&mut self, user: AccountId) {
        let Some(Reverse((_, line))) = self.backlog.user_mut(user).in_play.pop() else { return };
        self.note_passed(line);
        // A policy must get to see the first line that could start at all, since that is the one to hold room for.
        if self.line_count() > FEW_LINES
            && self.line(line).wait != Some(Wait::Unplaceable)
            && let Some(wait) = self.common_obstacle(user)
        {
            self.end_walk(user, wait);
        }
    }

    /// Leaves all the user's remaining lines, because the policy lets nothing pass `job`.
    pub fn defer(&mut self, user: AccountId, job: JobId) {
        if !self.walk.is_rehearsal {
            for Reverse((_, line)) in std::mem::take(&mut self.backlog.user_mut(user).in_play) {
                self.backlog.line_mut(line).close(Wait::Behind(job));
            }
            // For what it learns of the cell, which may end the round.
            _ = self.line_count() > FEW_LINES && self.common_obstacle(user).is_some();
        }
        self.end_walk(user, Wait::Behind(job));
    }

    fn end_walk(&mut self, user: AccountId, wait: Wait) {
        let lines = self.backlog.user_mut(user);
        lines.is_over = true;
        if !self.walk.is_rehearsal {
            lines.rest = Some(wait);
        }
    }

    /// Brings a line into play, open unless what it last waited for is sure to hold still.
    fn visit(&mut self, user: AccountId, head @ (_, id): Head) {
        let lines = self.backlog.user_mut(user);
        lines.unvisited = lines.heads.range((Excluded(head), Unbounded)).next().copied();
        lines.visited.push(id);
        lines.in_play.push(Reverse(head));
        if self.walk.is_rehearsal {
            let wait = lines.rest.clone().unwrap_or(Wait::NoRoom);
            self.park(id, head.0.stage, wait);
            return self.open_for_rehearsal(id);
        }
        let (room, line) = (self.replica.state().room(), self.backlog.line_mut(id));
        let is_judged = line.placeable.is_some_and(|(epoch, _)| epoch == self.chooser.node_epoch());
        // A limit that it has since reached must show, since it changes whom the line blocks.
        if line.placeable == Some((self.chooser.node_epoch(), true))
            && !self.chooser.may_fit(room, line.shape())
            && (!room.ledger().is_limited(user)
                || room.ledger().within_limits(user, &room.shape(line.shape()).demand).is_ok())
        {
            return line.close(Wait::NoRoom);
        }
        let still_waits = match line.wait {
            Some(Wait::Unplaceable) => is_judged,
            Some(Wait::Refused(_, until)) => self.now < until,
            Some(
                Wait::NoRoom | Wait::Limit(_) | Wait::Behind(_) | Wait::FarFromInput(_) | Wait::Unsuited(_),
            )
            | None => false,
        };
        line.wait.take_if(|_| !still_waits);
        line.is_open = !still_waits;
    }

    /// Of the users that the round has come to, those at a limit are left out of the next ones, until that may have changed.
    pub(crate) fn end_walks(&mut self) {
        let (ledger, may_sleep) = (self.replica.state().room().ledger(), self.backlog.sole_user().is_none());
        for at in 0..self.backlog.walked.len() {
            let user = self.backlog.walked[at];
            match self.backlog.user(user).rest.as_ref().filter(|_| may_sleep) {
                Some(&Wait::Limit(Refusal::QueueLimit { queue, .. })) => {
                    self.backlog.turns.put_to_sleep(user, Some(queue), ledger)
                }
                Some(Wait::Limit(Refusal::UserLimit { .. })) => {
                    self.backlog.turns.put_to_sleep(user, None, ledger)
                }
                _ => self.backlog.turns.recall(user),
            }
        }
    }
}
