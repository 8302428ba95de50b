//! Whose turn it is: the waiting users, in order down the queue tree.
//!
//! The order is kept from round to round, so a round costs as much as has changed and as it serves.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap};

use ohm_cellstate::{AccountId, Ledger, Milli, QueueId, Resource, Share, Standing};
use smallvec::SmallVec;

use crate::Position;

/// The lowest goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Key {
    /// Among equals, the larger queue.
    Queue(Standing, Reverse<Milli>),
    /// In a queue where priority evicts, that of the user's first job comes before all else.
    User(Option<Reverse<i32>>, Merit),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Merit {
    Head(Position),
    Share(Share),
    /// The policy has sent the user to the back for this round.
    Last(Share),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Child {
    Queue(QueueId),
    User(AccountId),
}

/// The children of one queue that have something to place.
#[derive(Debug, Default)]
struct Contest {
    children: BTreeSet<(Key, Child)>,
    /// Its own, in its parent's contest.
    key: Option<Key>,
    /// How many of the users below it wait mostly for each resource.
    wants: SmallVec<[(Resource, u32); 2]>,
    /// Users that its limit stops, and that are left out until its use changes.
    sleepers: Vec<AccountId>,
    is_outdated: bool,
}

#[derive(Debug, Default)]
struct Entrant {
    key: Option<Key>,
    want: Option<Resource>,
    is_outdated: bool,
    has_changed: bool,
    is_asleep: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Turns {
    /// All users are in one contest, whatever their queues.
    is_flat: bool,
    contests: Vec<Contest>,
    entrants: Vec<Entrant>,
    outdated: Vec<AccountId>,
    /// The deepest first, so that each is moved once however many below it have changed.
    outdated_queues: BinaryHeap<(u8, QueueId)>,
}

impl Turns {
    pub fn new(is_flat: bool) -> Self {
        Self { is_flat, ..Self::default() }
    }

    #[inline]
    fn entrant(&mut self, user: AccountId) -> &mut Entrant {
        if user.index() >= self.entrants.len() {
            self.entrants.resize_with(user.index() + 1, Entrant::default);
        }
        &mut self.entrants[user.index()]
    }

    /// The user's use or work has changed, which may end a wait at a limit.
    #[inline]
    pub fn note_change(&mut self, user: AccountId) {
        self.entrant(user).has_changed = true;
        self.recall(user);
    }

    /// The user is to be entered again before the next turn.
    #[inline]
    pub fn recall(&mut self, user: AccountId) {
        let entrant = self.entrant(user);
        entrant.is_asleep = false;
        if !std::mem::replace(&mut entrant.is_outdated, true) {
            self.outdated.push(user);
        }
    }

    /// Leaves a user out until its own use changes, or that of `limiting`.
    pub fn put_to_sleep(&mut self, user: AccountId, limiting: Option<QueueId>, ledger: &Ledger) {
        self.set_key(user, None, ledger);
        self.entrant(user).is_asleep = true;
        if let Some(queue) = limiting {
            self.contests[queue.index()].sleepers.push(user);
        }
    }

    pub fn is_asleep(&self, user: AccountId) -> bool {
        self.entrants.get(user.index()).is_some_and(|entrant| entrant.is_asleep)
    }

    /// Enters the outdated users again. `entry` gives the key and the want of one that waits.
    pub fn update(&mut self, ledger: &Ledger, entry: impl Fn(AccountId) -> Option<(Key, Option<Resource>)>) {
        self.contests.resize_with(ledger.layout().queue_slots(), Contest::default);
        while let Some(user) = self.outdated.pop() {
            let (key, want) = entry(user).unzip();
            let (want, entrant) = (want.flatten(), self.entrant(user));
            let has_changed = std::mem::take(&mut entrant.has_changed);
            let old_want = std::mem::replace(&mut entrant.want, want.clone());
            entrant.is_outdated = false;
            if has_changed || old_want != want {
                for (queue, _) in ledger.layout().ancestry(ledger.account(user).queue) {
                    let contest = &mut self.contests[queue.index()];
                    contest.swap_want(&old_want, &want);
                    std::mem::take(&mut contest.sleepers)
                        .into_iter()
                        .for_each(|sleeper| self.recall(sleeper));
                }
            }
            self.move_user(user, key, ledger);
        }
        self.move_queues(ledger);
    }

    /// Gives these users the keys that they have in `other`.
    pub fn copy_users(&mut self, other: &Self, users: &[AccountId], ledger: &Ledger) {
        self.contests.resize_with(ledger.layout().queue_slots(), Contest::default);
        users.iter().for_each(|user| self.move_user(*user, other.key(*user), ledger));
        self.move_queues(ledger);
    }

    /// Moves a user, and the queues above it. With no key it is out.
    pub fn set_key(&mut self, user: AccountId, key: Option<Key>, ledger: &Ledger) {
        self.move_user(user, key, ledger);
        self.move_queues(ledger);
    }

    fn move_user(&mut self, user: AccountId, key: Option<Key>, ledger: &Ledger) {
        let old = std::mem::replace(&mut self.entrant(user).key, key);
        self.move_child(self.home(user, ledger), Child::User(user), old, key, ledger);
    }

    fn move_queues(&mut self, ledger: &Ledger) {
        while let Some((_, id)) = self.outdated_queues.pop() {
            let queue = ledger.layout().queue(id);
            let is_entered = !self.contests[id.index()].children.is_empty();
            let key = is_entered.then(|| Key::Queue(self.standing(id, ledger), Reverse(queue.weight)));
            let contest = &mut self.contests[id.index()];
            let old = std::mem::replace(&mut contest.key, key);
            contest.is_outdated = false;
            self.move_child(queue.parent.unwrap_or(QueueId::ROOT), Child::Queue(id), old, key, ledger);
        }
    }

    #[inline]
    fn move_child(
        &mut self,
        parent: QueueId,
        child: Child,
        old: Option<Key>,
        key: Option<Key>,
        ledger: &Ledger,
    ) {
        let contest = &mut self.contests[parent.index()];
        if old != key {
            old.iter().for_each(|old| _ = contest.children.remove(&(*old, child)));
            contest.children.extend(key.map(|key| (key, child)));
        }
        if parent != QueueId::ROOT && !std::mem::replace(&mut contest.is_outdated, true) {
            self.outdated_queues.push((ledger.layout().queue(parent).depth, parent));
        }
    }

    fn home(&self, user: AccountId, ledger: &Ledger) -> QueueId {
        if self.is_flat { QueueId::ROOT } else { ledger.account(user).queue }
    }

    /// Hierarchical DRF (Bhattacharya et al., SoCC 2013): a child that fills one resource must not make its parent look
    /// rich to a sibling that needs another. So what the others wait for does not count against the one that is next.
    fn standing(&self, queue: QueueId, ledger: &Ledger) -> Standing {
        let wants = &self.contests[queue.index()].wants;
        if wants.len() < 2 {
            return ledger.standing_for_turn(queue, |_| true);
        }
        let next = self.first_in(queue).and_then(|user| self.entrants[user.index()].want.as_ref());
        ledger.standing_for_turn(queue, |own| {
            next.is_none_or(|next| next == own) || wants.iter().all(|(want, _)| want != own)
        })
    }

    pub fn first_in(&self, mut queue: QueueId) -> Option<AccountId> {
        loop {
            match self.contests[queue.index()].children.first()?.1 {
                Child::Queue(child) => queue = child,
                Child::User(user) => return Some(user),
            }
        }
    }

    pub fn key(&self, user: AccountId) -> Option<Key> {
        self.entrants.get(user.index())?.key
    }

    /// Whether one more task could make it another's turn. Among heads of lines it cannot.
    pub fn has_rival(&self, user: AccountId, ledger: &Ledger) -> bool {
        let by_head = matches!(self.key(user), Some(Key::User(_, Merit::Head(_))));
        let mut contests = ledger.layout().ancestry(self.home(user, ledger)).skip(by_head.into());
        contests.any(|(queue, _)| self.contests[queue.index()].children.len() > 1)
    }
}

impl Contest {
    fn swap_want(&mut self, old: &Option<Resource>, new: &Option<Resource>) {
        for (want, sign) in [(new, 1), (old, -1)].into_iter().filter(|_| old != new) {
            match self.wants.iter_mut().find(|(own, _)| Some(own) == want.as_ref()) {
                Some((_, users)) => *users = users.wrapping_add_signed(sign),
                None => self.wants.extend(want.clone().map(|want| (want, 1))),
            }
            self.wants.retain(|(_, users)| *users > 0);
        }
    }
}
