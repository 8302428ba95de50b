//! What a driver knows against evictions, beyond what queues and jobs say. Only the cell chooses victims, so no
//! replica carries it.

use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use super::Cell;
use crate::{AttemptId, BudgetId, JobId, Span, Time};

/// How long a task is left alone after its eviction has been refused.
const REPRIEVE: Span = Span::from_secs(30);

#[derive(Debug, Default)]
pub(super) struct Shields {
    /// Jobs for which nothing is evicted.
    pub meek: FxHashSet<JobId>,
    /// How many more of the tasks that each budget covers may be evicted.
    allowances: FxHashMap<BudgetId, u32>,
    by_attempt: FxHashMap<AttemptId, Shield>,
}

#[derive(Debug, Default)]
struct Shield {
    budgets: SmallVec<[BudgetId; 1]>,
    spared_until: Time,
}

impl Shields {
    pub fn budgets(&self, id: AttemptId) -> &[BudgetId] {
        self.by_attempt.get(&id).map_or(&[], |shield| &shield.budgets)
    }

    pub fn allowance(&self, budget: BudgetId) -> u32 {
        self.allowances.get(&budget).copied().unwrap_or(u32::MAX)
    }

    /// From when it may be evicted, unless a budget forbids that.
    pub fn lifts(&self, id: AttemptId) -> Option<Time> {
        let Some(shield) = self.by_attempt.get(&id) else { return Some(Time::default()) };
        shield.budgets.iter().all(|budget| self.allowance(*budget) > 0).then_some(shield.spared_until)
    }

    /// Counts an eviction against its budgets, until the driver knows better.
    pub fn spend(&mut self, victim: AttemptId) {
        for budget in self.by_attempt.get(&victim).iter().flat_map(|shield| &shield.budgets) {
            self.allowances.entry(*budget).and_modify(|left| *left = left.saturating_sub(1));
        }
    }

    pub fn spare(&mut self, id: AttemptId, now: Time) {
        let shield = self.by_attempt.entry(id).or_default();
        shield.spared_until = now + REPRIEVE;
        for budget in &shield.budgets {
            self.allowances.entry(*budget).and_modify(|left| *left += 1);
        }
    }

    pub fn pass_on(&mut self, old: AttemptId, new: AttemptId) {
        if let Some(shield) = self.by_attempt.remove(&old) {
            self.by_attempt.insert(new, shield);
        }
    }

    pub fn forget(&mut self, id: AttemptId) {
        self.by_attempt.remove(&id);
    }
}

impl Cell {
    /// Says how many of the tasks that a budget covers may be evicted, or that the budget is gone.
    pub fn set_allowance(&mut self, budget: BudgetId, allowance: Option<u32>) {
        _ = match allowance {
            Some(allowance) => self.shields.allowances.insert(budget, allowance),
            None => self.shields.allowances.remove(&budget),
        };
    }

    /// Says which budgets cover an attempt, until it is [released](Cell::release).
    pub fn cover(&mut self, id: AttemptId, budgets: impl IntoIterator<Item = BudgetId>) {
        let budgets = SmallVec::from_iter(budgets);
        if !budgets.is_empty() || self.shields.by_attempt.contains_key(&id) {
            self.shields.by_attempt.entry(id).or_default().budgets = budgets;
        }
    }
}
