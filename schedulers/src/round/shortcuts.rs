//! Ends or narrows a walk, once it is known that little or nothing more can start.

use std::collections::BTreeSet;

use ohm_cellstate::{AccountId, Ask, JobId, ShapeId, Span, StageId, StageIndex};

use super::walk::FEW_LINES;
use crate::backlog::Backlog;
use crate::chooser::Gate;
use crate::{LineId, Round, Wait};

const SHORTLISTED_PER_LINE: usize = 2;

impl Round<'_> {
    /// What stops even the smallest waiting task of this user.
    pub(super) fn common_obstacle(&mut self, user: AccountId) -> Option<Wait> {
        let (room, least) = (self.replica.state().room(), self.backlog.least_demand());
        if room.ledger().is_limited(user)
            && let Err(refusal) = room.ledger().within_limits(user, &least)
        {
            return Some(Wait::Limit(refusal));
        } else if self.walk.is_rehearsal {
            return None;
        }
        (self.walk.is_full, self.walk.hopes) = (self.is_full(), self.walk.hopes + 1);
        if !self.walk.is_full && self.walk.hopes >= FEW_LINES && self.walk.hopes.is_power_of_two() {
            self.narrow(user);
        }
        self.walk.is_full.then_some(Wait::NoRoom)
    }

    /// Whether no node has room for even the smallest waiting task.
    pub fn is_full(&mut self) -> bool {
        self.walk.is_full
            || !self.chooser.has_room_for(self.replica.state().room(), &self.backlog.least_demand())
    }

    /// What room there is may fit few shapes, or be held; and a hold that binds this user binds those who come later.
    /// If few lines could still start, the walk goes on with only their queues. This costs no more than it has so far.
    fn narrow(&mut self, user: AccountId) {
        let (room, heeds_load) = (self.replica.state().room(), self.chooser.heeds_load());
        let (backlog, most) = (&*self.backlog, SHORTLISTED_PER_LINE * self.walk.hopes);
        let held = room.holds().iter().filter_map(|hold| backlog.line_of(hold.stage, false));
        let mut lines =
            Vec::from_iter(held.filter(|line| !backlog.has_visited(*line) || backlog.line(*line).is_open()));
        let from = |shape: ShapeId| backlog.by_shape().range((shape, Span::ZERO, LineId(0))..).copied();
        let shapes =
            std::iter::successors(from(ShapeId(0)).next(), |(shape, ..)| from(ShapeId(shape.0 + 1)).next());
        for (tried, (shape, shortest, _)) in shapes.enumerate() {
            let stage = StageId { job: JobId(0), stage: StageIndex(0) };
            let ask = &Ask { stage, shape, account: user, sure_end: self.now + shortest };
            if self.chooser.choose(&Gate { room, ask, avoid: &[], heeds_load }, None).is_some() {
                lines.extend(
                    from(shape).take_while(|(own, ..)| *own == shape).take(most + 1).map(|(.., line)| line),
                );
            }
            if tried >= most || lines.len() > most {
                return;
            }
        }
        lines.retain(|line| backlog.line(*line).head().is_some());
        self.walk.is_full = lines.is_empty();
        let leaves = BTreeSet::from_iter(lines.iter().map(|line| backlog.line(*line).queue()));
        let users = leaves.into_iter().flat_map(|leaf| backlog.users_in(leaf)).copied();
        let users = Vec::from_iter(users.take(2 * most));
        if !self.is_sweep && backlog.sole_user().is_none() && (1..2 * most).contains(&users.len()) {
            self.close_shortlist();
            let Backlog { turns, shortlist, .. } = &mut *self.backlog;
            shortlist.copy_users(turns, &users, self.replica.state().room().ledger());
            std::mem::swap(turns, shortlist);
            self.walk.shortlisted = users;
        }
    }

    /// Goes back to the turns of all users, and says whether the walk had been narrowed.
    pub(crate) fn close_shortlist(&mut self) -> bool {
        let users = std::mem::take(&mut self.walk.shortlisted);
        if !users.is_empty() {
            let Backlog { turns, shortlist, .. } = &mut *self.backlog;
            std::mem::swap(turns, shortlist);
            turns.copy_users(shortlist, &users, self.replica.state().room().ledger());
            users
                .iter()
                .for_each(|user| shortlist.set_key(*user, None, self.replica.state().room().ledger()));
        }
        !users.is_empty()
    }
}
