//! Sets of task indexes, stored as ranges so that a million waiting tasks take a few bytes.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::TaskIndex;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TaskSet {
    /// Keyed by the end of each range, so that taking the lowest index changes no key.
    start_by_end: BTreeMap<u32, u32>,
    len: u32,
}

impl TaskSet {
    pub fn len(&self) -> u32 {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn first(&self) -> Option<TaskIndex> {
        self.start_by_end.first_key_value().map(|(_, start)| TaskIndex(*start))
    }

    pub fn contains(&self, index: TaskIndex) -> bool {
        self.first_ending_after(index.0).is_some_and(|range| range.start <= index.0)
    }

    pub fn ranges(&self) -> impl Iterator<Item = Range<u32>> {
        self.start_by_end.iter().map(|(end, start)| *start..*end)
    }

    pub fn iter(&self) -> impl Iterator<Item = TaskIndex> {
        self.ranges().flatten().map(TaskIndex)
    }

    /// The members that lie in `within`.
    pub fn slice(&self, within: &Range<u32>) -> Self {
        let overlapping = self.start_by_end.range(within.start.saturating_add(1)..);
        let mut slice = Self::default();
        for (end, start) in overlapping.take_while(|(_, start)| **start < within.end) {
            slice.insert_range(within.start.max(*start)..within.end.min(*end));
        }
        slice
    }

    pub fn insert(&mut self, index: TaskIndex) {
        self.insert_range(index.0..index.0 + 1);
    }

    pub fn remove(&mut self, index: TaskIndex) {
        if let Some(mut lowest) = self.start_by_end.first_entry()
            && *lowest.get() == index.0
            && *lowest.key() > index.0 + 1
        {
            *lowest.get_mut() += 1;
            self.len -= 1;
        } else {
            self.remove_range(index.0..index.0 + 1);
        }
    }

    pub fn insert_all(&mut self, other: &Self) {
        other.ranges().for_each(|range| self.insert_range(range));
    }

    pub fn remove_all(&mut self, other: &Self) {
        other.ranges().for_each(|range| self.remove_range(range));
    }

    pub fn insert_range(&mut self, range: Range<u32>) {
        if range.is_empty() {
            return;
        }
        self.remove_range(range.clone());
        self.len += range.end - range.start;
        let start = self.start_by_end.remove(&range.start).unwrap_or(range.start);
        let touching = self.first_ending_after(range.end).filter(|next| next.start == range.end);
        self.start_by_end.insert(touching.map_or(range.end, |next| next.end), start);
    }

    pub fn remove_range(&mut self, range: Range<u32>) {
        while let Some(own) = self.first_ending_after(range.start).filter(|own| own.start < range.end)
            && !range.is_empty()
        {
            self.start_by_end.remove(&own.end);
            self.len -= own.end.min(range.end) - own.start.max(range.start);
            for kept in [own.start..range.start, range.end..own.end] {
                if !kept.is_empty() {
                    self.start_by_end.insert(kept.end, kept.start);
                }
            }
        }
        if self.len == 0 {
            // An emptied tree keeps its root allocated, and most sets stay empty from here on.
            self.start_by_end.clear();
        }
    }

    fn first_ending_after(&self, index: u32) -> Option<Range<u32>> {
        self.start_by_end.range(index.checked_add(1)?..).next().map(|(end, start)| *start..*end)
    }
}

impl From<Range<u32>> for TaskSet {
    fn from(range: Range<u32>) -> Self {
        let mut set = Self::default();
        set.insert_range(range);
        set
    }
}

impl FromIterator<TaskIndex> for TaskSet {
    fn from_iter<I: IntoIterator<Item = TaskIndex>>(indexes: I) -> Self {
        let mut set = Self::default();
        indexes.into_iter().for_each(|index| set.insert(index));
        set
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]
        #[test]
        fn behaves_as_a_plain_set(steps in prop::collection::vec((0..3u8, 0..40u32, 0..8u32), 0..60)) {
            let (mut set, mut plain) = (TaskSet::default(), BTreeSet::new());
            for (step, start, len) in steps {
                let range = start..start + len;
                let slice: Vec<_> = set.slice(&range).iter().map(|index| index.0).collect();
                prop_assert_eq!(slice, plain.range(range.clone()).copied().collect::<Vec<_>>());
                prop_assert_eq!(set.contains(TaskIndex(start)), plain.contains(&start));
                match step {
                    0 => { set.insert_range(range.clone()); plain.extend(range) }
                    1 => { set.remove_range(range.clone()); plain.retain(|index| !range.contains(index)) }
                    _ => { set.remove(TaskIndex(start)); plain.remove(&start); }
                }
                prop_assert_eq!(set.len() as usize, plain.len());
                prop_assert_eq!(&set, &plain.iter().copied().map(TaskIndex).collect::<TaskSet>());
            }
        }
    }
}
