//! Things that are due at a time. Of those due at once, the one that was added first comes first.

use std::cmp::Ordering;
use std::collections::BinaryHeap;

use ohm_cellstate::Time;

pub(super) struct Agenda<T> {
    entries: BinaryHeap<Entry<T>>,
    added: u64,
}

struct Entry<T> {
    order: (Time, u64),
    item: T,
}

impl<T> Agenda<T> {
    pub fn new() -> Self {
        Self { entries: BinaryHeap::new(), added: 0 }
    }

    pub fn add(&mut self, due: Time, item: T) {
        self.added += 1;
        self.entries.push(Entry { order: (due, self.added), item });
    }

    pub fn peek(&self) -> Option<(Time, &T)> {
        self.entries.peek().map(|entry| (entry.order.0, &entry.item))
    }

    pub fn next_due(&self) -> Time {
        self.peek().map_or(Time::NEVER, |(due, _)| due)
    }

    pub fn take_due(&mut self, now: Time) -> Option<T> {
        if self.next_due() <= now { self.entries.pop().map(|entry| entry.item) } else { None }
    }
}

impl<T> Ord for Entry<T> {
    fn cmp(&self, other: &Self) -> Ordering {
        other.order.cmp(&self.order)
    }
}

impl<T> PartialOrd for Entry<T> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl<T> PartialEq for Entry<T> {
    fn eq(&self, other: &Self) -> bool {
        self.order == other.order
    }
}

impl<T> Eq for Entry<T> {}
