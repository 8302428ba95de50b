//! What each queue and user has in use, against their guarantees and limits.

use std::borrow::Cow;
use std::cmp::Ordering;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::limits::MAX_HELD_TASKS;
use crate::{AccountId, Amounts, Bound, Hold, Layout, Milli, Name, QueueId, Refusal, Resource, Share};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Account {
    pub queue: QueueId,
    pub user: Name,
    #[serde(skip)]
    pub used: Amounts,
    /// Its mean use, in which what is older counts for less. Nothing unless there is a `half_life`.
    pub past: Amounts,
}

/// How well a queue is served; the lowest goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Standing {
    /// Below its guarantee: the part of it that is in use.
    Under(Share),
    /// Its dominant share of the cell, divided by its weight.
    Over(Share),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Ledger {
    layout: Arc<Layout>,
    capacity: Amounts,
    /// By queue, each including its descendants.
    used: Vec<Amounts>,
    past: Vec<Amounts>,
    held: FxHashMap<QueueId, Amounts>,
    accounts: Vec<Account>,
    /// By queue: its parent, and whether any limit bears on it. It spares each task a walk through the layout.
    links: Vec<(Option<QueueId>, bool)>,
}

impl Default for Ledger {
    fn default() -> Self {
        let (layout, capacity, held, accounts) = Default::default();
        let nothing = || vec![Amounts::default()];
        Self {
            layout,
            capacity,
            used: nothing(),
            past: nothing(),
            held,
            accounts,
            links: vec![(None, false)],
        }
    }
}

impl Ledger {
    /// How often in each half-life present use is added to the past.
    pub(crate) const SAMPLES_PER_HALF_LIFE: i64 = 16;

    pub fn layout(&self) -> &Arc<Layout> {
        &self.layout
    }

    /// The total of the nodes that are members of the cell.
    pub fn capacity(&self) -> &Amounts {
        &self.capacity
    }

    pub fn used(&self, queue: QueueId) -> &Amounts {
        &self.used[queue.index()]
    }

    pub fn account(&self, id: AccountId) -> &Account {
        &self.accounts[id.index()]
    }

    pub fn accounts(&self) -> &[Account] {
        &self.accounts
    }

    pub fn standing(&self, queue: QueueId) -> Standing {
        self.standing_with(queue, self.used(queue), |_| true)
    }

    /// Its standing for the next task, in only some of the resources. What is held for it counts as used: otherwise its
    /// small tasks would keep it at its share, and its hold would bind nobody.
    #[inline]
    pub fn standing_for_turn(&self, id: QueueId, counts: impl Fn(&Resource) -> bool) -> Standing {
        let mut used = Cow::Borrowed(self.used(id));
        if let Some(held) = self.held.get(&id) {
            used.to_mut().add(held, 1);
        }
        self.standing_with(id, &used, counts)
    }

    #[inline]
    fn standing_with(&self, id: QueueId, used: &Amounts, counts: impl Fn(&Resource) -> bool) -> Standing {
        if let Some(part) = self.part_of_guarantee(id, used, &counts).filter(|part| *part < Share::WHOLE) {
            return Standing::Under(part);
        }
        let (counted, weight) = (self.with_past(used, &self.past[id.index()]), self.layout.queue(id).weight);
        let share = counted
            .largest_share(|resource| if counts(resource) { self.capacity.get(resource) } else { 0 }, weight);
        Standing::Over(share.unwrap_or_else(|| Share::new(0, 1, weight)))
    }

    pub(super) fn set_held(&mut self, holds: &[Hold]) {
        self.held.clear();
        for hold in holds {
            for (queue, _) in self.layout.ancestry(self.accounts[hold.account.index()].queue) {
                self.held.entry(queue).or_default().add(&hold.total(), 1);
            }
        }
    }

    /// The standing of a queue that has just gained room: to have filled its guarantee is still to be within it.
    pub(crate) fn standing_as_claimant(&self, id: QueueId) -> Standing {
        let part = self.part_of_guarantee(id, self.used(id), |_| true).filter(|part| *part <= Share::WHOLE);
        part.map_or_else(|| self.standing(id), Standing::Under)
    }

    /// None if it has no guarantee of anything that it uses.
    #[inline]
    fn part_of_guarantee(
        &self,
        id: QueueId,
        used: &Amounts,
        counts: impl Fn(&Resource) -> bool,
    ) -> Option<Share> {
        let guarantee =
            self.layout.queue(id).guarantee.as_ref().filter(|guarantee| !guarantee.is_nothing())?;
        let guaranteed =
            |resource: &_| if counts(resource) { guarantee.of(resource, &self.capacity) } else { 0 };
        let uses_nothing = || used.iter().all(|(resource, _)| !counts(&resource));
        used.largest_share(guaranteed, Milli::ONE).or_else(|| uses_nothing().then(Share::default))
    }

    /// A user's dominant share of the cell, in one queue.
    pub fn user_share(&self, user: AccountId) -> Share {
        let Account { used, past, .. } = self.account(user);
        self.with_past(used, past).dominant_share(&self.capacity, Milli::ONE)
    }

    /// The same, if the user had these amounts too. They may be negative.
    pub fn user_share_with(&self, user: AccountId, more: &Amounts) -> Share {
        let Account { used, past, .. } = self.account(user);
        let mut counted = self.with_past(used, past).into_owned();
        counted.add(more, 1);
        counted.dominant_share(&self.capacity, Milli::ONE)
    }

    #[inline]
    fn with_past<'a>(&self, used: &'a Amounts, past: &Amounts) -> Cow<'a, Amounts> {
        let mut counted = Cow::Borrowed(used);
        if self.layout.half_life().is_some() {
            counted.to_mut().add(past, 1);
        }
        counted
    }

    /// Whether [`Ledger::sample_use`] would change nothing.
    pub(crate) fn is_blank(&self) -> bool {
        [&self.used, &self.past].iter().all(|by_queue| by_queue[QueueId::ROOT.index()] == Amounts::default())
    }

    pub(crate) fn sample_use(&mut self) {
        let kept = (-1.0 / Self::SAMPLES_PER_HALF_LIFE as f64).exp2();
        for Account { used, past, .. } in &mut self.accounts {
            *past = past.scaled(kept);
            past.add(&used.scaled(1.0 - kept), 1);
        }
        self.sum_past();
    }

    pub(crate) fn sum_past(&mut self) {
        self.past = vec![Amounts::default(); self.layout.queue_slots()];
        for account in &self.accounts {
            self.layout
                .ancestry(account.queue)
                .for_each(|(id, _)| self.past[id.index()].add(&account.past, 1));
        }
    }

    /// The ancestors of two queues that are siblings: where the tree weighs one against the other.
    pub(crate) fn rivals(&self, mut a: QueueId, mut b: QueueId) -> (QueueId, QueueId) {
        loop {
            let (queue_a, queue_b) = (self.layout.queue(a), self.layout.queue(b));
            if queue_a.parent == queue_b.parent {
                return (a, b);
            }
            let (deeper, queue) =
                if queue_a.depth >= queue_b.depth { (&mut a, queue_a) } else { (&mut b, queue_b) };
            *deeper = queue.parent.expect("only the root has no parent, and it is never the deeper");
        }
    }

    /// `Less` if `a` is further under its share than `b`.
    pub fn compare(&self, a: QueueId, b: QueueId) -> Ordering {
        self.compare_by(a, b, |queue| self.standing(queue))
    }

    /// `Less` if `a` has its turn before `b`.
    pub(crate) fn compare_turns(&self, a: QueueId, b: QueueId) -> Ordering {
        self.compare_by(a, b, |queue| self.standing_for_turn(queue, |_| true))
    }

    fn compare_by(&self, a: QueueId, b: QueueId, standing: impl Fn(QueueId) -> Standing) -> Ordering {
        let (a, b) = self.rivals(a, b);
        if a == b { Ordering::Equal } else { standing(a).cmp(&standing(b)) }
    }

    /// About how many more tasks `a` should have to draw level with `b`, which would give up the room.
    pub fn tasks_behind(&self, a: QueueId, b: QueueId, demand: &Amounts) -> u32 {
        let (a, b) = self.rivals(a, b);
        let stays_behind = |tasks: &u32| {
            let after = |queue, sign: i64| {
                let mut used = self.used(queue).clone();
                used.add(demand, sign * i64::from(*tasks));
                self.standing_with(queue, &used, |_| true)
            };
            a != b && after(a, 1) <= after(b, -1)
        };
        (0..=MAX_HELD_TASKS.ilog2()).map(|power| 1 << power).take_while(stays_behind).last().unwrap_or(0)
    }

    /// Whether `a` could evict work of `b` for the sake of its guarantee.
    pub(super) fn could_reclaim(&self, a: QueueId, b: QueueId) -> bool {
        self.layout.queue(a).preempt
            && a != b
            && matches!(self.standing(self.rivals(a, b).0), Standing::Under(_))
    }

    /// Whether any limit is stated for the user, or at or above its queue.
    #[inline(always)]
    pub fn is_limited(&self, account: AccountId) -> bool {
        self.links[self.account(account).queue.index()].1
    }

    /// Tests only the resources that `demand` asks for, so that one full resource does not block the others.
    #[inline]
    pub fn within_limits(&self, account: AccountId, demand: &Amounts) -> Result<(), Refusal> {
        let account = self.account(account);
        self.within_user_limit(account.queue, &account.used, demand)?;
        for (id, queue) in self.layout.ancestry(account.queue) {
            if let Some(limit) = &queue.limit
                && let Some(resource) = limit.first_exceeded(self.used(id), demand, &self.capacity)
            {
                return Err(Refusal::QueueLimit { queue: id, resource });
            }
        }
        Ok(())
    }

    #[inline]
    fn within_user_limit(&self, leaf: QueueId, used: &Amounts, demand: &Amounts) -> Result<(), Refusal> {
        let queue = self.layout.queue(leaf);
        let test =
            if queue.user_limit_factor.is_some() { Bound::first_reached } else { Bound::first_exceeded };
        let resource = queue.user_limit.as_ref().and_then(|limit| test(limit, used, demand, &self.capacity));
        resource.map_or(Ok(()), |resource| Err(Refusal::UserLimit { resource }))
    }

    /// Whether tasks that come to `demand`, with the `last` of them, would be within the limits if nothing were running.
    pub fn ever_within_limits(
        &self,
        account: AccountId,
        demand: &Amounts,
        last: &Amounts,
    ) -> Result<(), Refusal> {
        let (leaf, nothing) = (self.account(account).queue, Amounts::default());
        let exceeded =
            |limit: &Option<Bound>| limit.as_ref()?.first_exceeded(&nothing, demand, &self.capacity);
        for (id, queue) in self.layout.ancestry(leaf) {
            if let Some(resource) = exceeded(&queue.limit) {
                return Err(Refusal::QueueLimit { queue: id, resource });
            }
        }
        let mut others = demand.clone();
        others.add(last, -1);
        self.within_user_limit(leaf, &others, last)
    }

    pub(crate) fn configure(&mut self, layout: Arc<Layout>) {
        self.used.resize(layout.queue_slots(), Amounts::default());
        let link = |id| {
            let (queue, mut ancestry) = (layout.queue(id), layout.ancestry(id));
            (queue.parent, queue.user_limit.is_some() || ancestry.any(|(_, above)| above.limit.is_some()))
        };
        self.links = (0..layout.queue_slots()).map(QueueId::from_index).map(link).collect();
        if layout.half_life().is_none() {
            self.accounts.iter_mut().for_each(|account| account.past = Amounts::default());
        }
        self.layout = layout;
        self.sum_past();
    }

    pub(crate) fn open(&mut self, account: Account) {
        self.accounts.push(account);
    }

    pub(super) fn add_capacity(&mut self, amounts: &Amounts, sign: i64) {
        self.capacity.add(amounts, sign);
    }

    #[inline(always)]
    pub(crate) fn charge(&mut self, account: AccountId, demand: &Amounts, tasks: i64) {
        let account = &mut self.accounts[account.index()];
        account.used.add_tasks(demand, tasks);
        let mut next = Some(account.queue);
        while let Some(queue) = next {
            self.used[queue.index()].add_tasks(demand, tasks);
            next = self.links[queue.index()].0;
        }
    }
}
