//! What each queue and user has in use, against their guarantees and limits.

use std::cmp::Ordering;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{AccountId, Amounts, Bound, Layout, Milli, Name, QueueId, Refusal, Share};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Account {
    pub queue: QueueId,
    pub user: Name,
    #[serde(skip)]
    pub used: Amounts,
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
    accounts: Vec<Account>,
    /// By queue: its parent, and whether any limit bears on it. It spares each task a walk through the layout.
    links: Vec<(Option<QueueId>, bool)>,
}

impl Default for Ledger {
    fn default() -> Self {
        let (layout, capacity, accounts) = Default::default();
        Self { layout, capacity, used: vec![Amounts::default()], accounts, links: vec![(None, false)] }
    }
}

impl Ledger {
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
        self.standing_with(queue, self.used(queue))
    }

    /// A user's dominant share of the cell, in one queue.
    pub fn user_share(&self, user: AccountId) -> Share {
        self.account(user).used.dominant_share(&self.capacity, Milli::ONE)
    }

    /// A queue's standing if it had `used` in use.
    pub(crate) fn standing_with(&self, queue: QueueId, used: &Amounts) -> Standing {
        let queue = self.layout.queue(queue);
        if let Some(guarantee) = queue.guarantee.as_ref().filter(|guarantee| !guarantee.is_nothing()) {
            let part_used = |(resource, used)| {
                let guaranteed = guarantee.of(&resource, &self.capacity);
                (guaranteed > 0).then(|| Share::new(used, guaranteed, Milli::ONE))
            };
            match used.iter().filter_map(part_used).max() {
                Some(part) if part < Share::new(1, 1, Milli::ONE) => return Standing::Under(part),
                None if *used == Amounts::default() => return Standing::Under(Share::default()),
                _ => {}
            }
        }
        Standing::Over(used.dominant_share(&self.capacity, queue.weight))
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
        let (a, b) = self.rivals(a, b);
        if a == b { Ordering::Equal } else { self.standing(a).cmp(&self.standing(b)) }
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
        if let Some(limit) = &self.layout.queue(account.queue).user_limit
            && let Some(resource) = limit.first_exceeded(&account.used, demand, &self.capacity)
        {
            return Err(Refusal::UserLimit { resource });
        }
        for (id, queue) in self.layout.ancestry(account.queue) {
            if let Some(limit) = &queue.limit
                && let Some(resource) = limit.first_exceeded(self.used(id), demand, &self.capacity)
            {
                return Err(Refusal::QueueLimit { queue: id, resource });
            }
        }
        Ok(())
    }

    /// Whether `demand` would be within the limits if nothing were running.
    pub fn ever_within_limits(&self, account: AccountId, demand: &Amounts) -> Result<(), Refusal> {
        let (leaf, nothing) = (self.account(account).queue, Amounts::default());
        let exceeded =
            |limit: &Option<Bound>| limit.as_ref()?.first_exceeded(&nothing, demand, &self.capacity);
        for (id, queue) in self.layout.ancestry(leaf) {
            if let Some(resource) = exceeded(&queue.limit) {
                return Err(Refusal::QueueLimit { queue: id, resource });
            }
        }
        exceeded(&self.layout.queue(leaf).user_limit)
            .map_or(Ok(()), |resource| Err(Refusal::UserLimit { resource }))
    }

    pub(crate) fn configure(&mut self, layout: Arc<Layout>) {
        self.used.resize(layout.queue_slots(), Amounts::default());
        let link = |id| {
            let (queue, mut ancestry) = (layout.queue(id), layout.ancestry(id));
            (queue.parent, queue.user_limit.is_some() || ancestry.any(|(_, above)| above.limit.is_some()))
        };
        self.links = (0..layout.queue_slots()).map(QueueId::from_index).map(link).collect();
        self.layout = layout;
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
