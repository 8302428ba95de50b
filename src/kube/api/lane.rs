//! A queue in which a newer entry replaces a waiting one with the same key, and no key runs twice at once.

use std::collections::VecDeque;
use std::hash::Hash;

use rustc_hash::{FxHashMap, FxHashSet};
use tokio::time::Instant;

/// An empty lane keeps room for so many, and gives back what a burst took.
const IDLE_CAPACITY: usize = 256;

pub struct Lane<K, J> {
    /// With the time of arrival. Keys that were removed are skipped when they reach the front.
    order: VecDeque<(K, Instant)>,
    waiting: FxHashMap<K, J>,
    running: FxHashSet<K>,
}

impl<K, J> Default for Lane<K, J> {
    fn default() -> Self {
        Self { order: VecDeque::new(), waiting: FxHashMap::default(), running: FxHashSet::default() }
    }
}

impl<K: Clone + Eq + Hash, J> Lane<K, J> {
    pub fn waiting(&self) -> usize {
        self.waiting.len()
    }

    pub fn running(&self) -> usize {
        self.running.len()
    }

    pub fn pending(&self) -> usize {
        self.waiting() + self.running()
    }

    /// Returns the job that it replaces, whose place it takes.
    pub fn push(&mut self, key: K, job: J) -> Option<J> {
        let replaced = self.waiting.insert(key.clone(), job);
        if replaced.is_none() && !self.running.contains(&key) {
            self.order.push_back((key, Instant::now()));
        }
        replaced
    }

    pub fn remove(&mut self, key: &K) -> Option<J> {
        self.waiting.remove(key)
    }

    /// Since when the next job has waited.
    pub fn front(&mut self) -> Option<Instant> {
        while let Some((key, since)) = self.order.front() {
            if self.waiting.contains_key(key) && !self.running.contains(key) {
                return Some(*since);
            }
            self.order.pop_front();
        }
        self.order.shrink_to(IDLE_CAPACITY);
        self.waiting.shrink_to(IDLE_CAPACITY);
        None
    }

    pub fn start(&mut self) -> Option<(K, J)> {
        self.front()?;
        let (key, _) = self.order.pop_front()?;
        self.running.insert(key.clone());
        self.waiting.remove_entry(&key)
    }

    /// A job that is to be tried again goes to the back, unless a newer one has come.
    pub fn end(&mut self, key: K, again: Option<J>) {
        self.running.remove(&key);
        if let Some(job) = self.waiting.remove(&key).or(again) {
            self.push(key, job);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_newest_job_of_a_key_takes_the_oldest_place() {
        let mut lane = Lane::default();
        let replaced = [('a', 1), ('b', 2), ('c', 3), ('a', 4)].map(|(key, job)| lane.push(key, job));
        assert_eq!(replaced, [None, None, None, Some(1)]);
        assert_eq!(lane.remove(&'b'), Some(2));
        assert_eq!([lane.start(), lane.start(), lane.start()], [Some(('a', 4)), Some(('c', 3)), None]);
    }

    #[test]
    fn a_retry_never_overtakes_or_outlives_a_newer_job() {
        let mut lane = Lane::default();
        lane.push('a', 1);
        assert_eq!(lane.start(), Some(('a', 1)));
        lane.push('a', 2);
        assert_eq!(lane.start(), None);
        lane.end('a', Some(1));
        assert_eq!(lane.start(), Some(('a', 2)));
        lane.end('a', None);
        assert_eq!(lane.pending(), 0);
    }
}
