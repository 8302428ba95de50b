//! Sets of task indexes, stored as ranges so that a million waiting tasks take a few bytes.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::TaskIndex;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Stored", into = "Stored")]
pub struct TaskSet {
    /// Most sets have no other, and tasks are taken from its start. It is `0..0` in an empty set.
    lowest: Range<u32>,
    start_by_end: BTreeMap<u32, u32>,
    len: u32,
}

/// The end and the start of each range, and the number of members.
#[derive(Serialize, Deserialize)]
struct Stored(Vec<(u32, u32)>, u32);

impl From<TaskSet> for Stored {
    fn from(set: TaskSet) -> Self {
        Self(set.ranges().map(|range| (range.end, range.start)).collect(), set.len)
    }
}

impl From<Stored> for TaskSet {
    fn from(Stored(ranges, len): Stored) -> Self {
        let mut set = Self { lowest: 0..0, start_by_end: ranges.into_iter().collect(), len };
        set.lift_lowest();
        set
    }
}

impl TaskSet {
    #[inline]
    pub fn len(&self) -> u32 {
        self.len
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline]
    pub fn first(&self) -> Option<TaskIndex> {
        self.lowest.clone().next().map(TaskIndex)
    }

    #[inline]
    pub(crate) fn lowest_range(&self) -> Range<u32> {
        self.lowest.clone()
    }

    pub fn contains(&self, index: TaskIndex) -> bool {
        self.lowest.contains(&index.0)
            || self.first_ending_after(index.0).is_some_and(|range| range.start <= index.0)
    }

    pub fn ranges(&self) -> impl Iterator<Item = Range<u32>> {
        self.ranges_ending_after(0)
    }

    fn ranges_ending_after(&self, index: u32) -> impl Iterator<Item = Range<u32>> {
        let others = self.start_by_end.range(index.saturating_add(1)..).map(|(end, start)| *start..*end);
        (self.lowest.end > index).then(|| self.lowest.clone()).into_iter().chain(others)
    }

    pub fn iter(&self) -> impl Iterator<Item = TaskIndex> {
        self.ranges().flatten().map(TaskIndex)
    }

    /// The members that lie in `within`.
    pub fn slice(&self, within: &Range<u32>) -> Self {
        let mut slice = Self::default();
        for range in self.ranges_ending_after(within.start).take_while(|range| range.start < within.end) {
            slice.insert_range(within.start.max(range.start)..within.end.min(range.end));
        }
        slice
    }

    pub fn insert(&mut self, index: TaskIndex) {
        self.insert_range(index.0..index.0 + 1);
    }

    #[inline]
    pub fn remove(&mut self, index: TaskIndex) {
        if self.first() != Some(index) {
            return self.remove_range(index.0..index.0 + 1);
        }
        (self.lowest.start, self.len) = (index.0 + 1, self.len - 1);
        if self.lowest.is_empty() {
            self.lift_lowest();
        }
    }

    pub fn insert_all(&mut self, other: &Self) {
        other.ranges().for_each(|range| self.insert_range(range));
    }

    pub fn remove_all(&mut self, other: &Self) {
        other.ranges().for_each(|range| self.remove_range(range));
    }

    pub fn insert_range(&mut self, range: Range<u32>) {
        self.edit_as_tree(&range, |set| {
            set.cut_from_tree(&range);
            set.len += range.end - range.start;
            let start = set.start_by_end.remove(&range.start).unwrap_or(range.start);
            let touching = set.first_ending_after(range.end).filter(|next| next.start == range.end);
            set.start_by_end.insert(touching.map_or(range.end, |next| next.end), start);
        });
    }

    pub fn remove_range(&mut self, range: Range<u32>) {
        self.edit_as_tree(&range, |set| set.cut_from_tree(&range));
    }

    /// Runs `edit` with every range in the tree, unless there is nothing to add or take away.
    fn edit_as_tree(&mut self, range: &Range<u32>, edit: impl FnOnce(&mut Self)) {
        if !range.is_empty() {
            self.start_by_end.extend((!self.is_empty()).then_some((self.lowest.end, self.lowest.start)));
            edit(self);
            self.lift_lowest();
        }
    }

    fn lift_lowest(&mut self) {
        self.lowest = self.start_by_end.pop_first().map_or(0..0, |(end, start)| start..end);
        if self.start_by_end.is_empty() {
            // An emptied tree keeps its root allocated, and most stay empty from here on.
            self.start_by_end.clear();
        }
    }

    fn cut_from_tree(&mut self, range: &Range<u32>) {
        while let Some(own) = self.first_ending_after(range.start).filter(|own| own.start < range.end) {
            self.start_by_end.remove(&own.end);
            self.len -= own.end.min(range.end) - own.start.max(range.start);
            for kept in [own.start..range.start, range.end..own.end] {
                if !kept.is_empty() {
                    self.start_by_end.insert(kept.end, kept.start);
                }
            }
        }
    }

    /// In the tree.
    fn first_ending_after(&self, index: u32) -> Option<Range<u32>> {
        self.start_by_end.range(index.checked_add(1)?..).next().map(|(end, start)| *start..*end)
    }
}

impl From<Range<u32>> for TaskSet {
    fn from(range: Range<u32>) -> Self {
        let len = range.len() as u32;
        Self { lowest: if len > 0 { range } else { 0..0 }, start_by_end: BTreeMap::new(), len }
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
