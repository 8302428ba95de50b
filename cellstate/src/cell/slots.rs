//! The vacant slots in the table of attempts.

use crate::{AttemptId, SchedulerId};

/// A scheduler reuses the slots that its own attempts left, which are likely to be in its core's cache.
#[derive(Debug, Default)]
pub(super) struct Slots {
    by_scheduler: Vec<Vec<u32>>,
    vacant: usize,
    /// The first slot that has never been used.
    end: usize,
}

impl Slots {
    pub fn of<T>(table: &[Option<T>]) -> Self {
        let vacant: Vec<u32> =
            (0..).zip(table).filter(|(_, entry)| entry.is_none()).map(|(slot, _)| slot).collect();
        Self { vacant: vacant.len(), by_scheduler: vec![vacant], end: table.len() }
    }

    #[inline]
    pub fn available(&self) -> usize {
        AttemptId::SLOTS - self.end + self.vacant
    }

    #[inline]
    pub fn take(&mut self, scheduler: SchedulerId) -> usize {
        let own = self.by_scheduler.get_mut(scheduler.index()).and_then(Vec::pop);
        // Others' are left to them while they are few, or two schedulers would keep trading the same ones.
        let may_borrow = self.vacant > self.end / 16 || self.end == AttemptId::SLOTS;
        match own.or_else(|| self.by_scheduler.iter_mut().filter(|_| may_borrow).find_map(Vec::pop)) {
            Some(slot) => {
                self.vacant -= 1;
                slot as usize
            }
            None => {
                self.end += 1;
                self.end - 1
            }
        }
    }

    #[inline]
    pub fn give_back(&mut self, attempt: AttemptId, scheduler: SchedulerId) {
        if scheduler.index() >= self.by_scheduler.len() {
            self.by_scheduler.resize(scheduler.index() + 1, Vec::new());
        }
        self.by_scheduler[scheduler.index()].push(attempt.slot() as u32);
        self.vacant += 1;
    }
}
