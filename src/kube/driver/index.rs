//! Sets of pods by some key.

use std::collections::BTreeSet;
use std::hash::Hash;

use rustc_hash::FxHashMap;

/// Never reused. A lower one is an older pod.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PodId(pub u64);

/// A key goes with its last pod.
pub struct Index<K>(FxHashMap<K, BTreeSet<PodId>>);

impl<K> Default for Index<K> {
    fn default() -> Self {
        Self(FxHashMap::default())
    }
}

impl<K: Clone + Eq + Hash> Index<K> {
    pub fn set(&mut self, key: &K, pod: PodId, is_in: bool) {
        match self.0.get_mut(key) {
            Some(pods) if is_in => _ = pods.insert(pod),
            None if is_in => _ = self.0.insert(key.clone(), [pod].into()),
            Some(pods) => {
                pods.remove(&pod);
                if pods.is_empty() {
                    self.0.remove(key);
                }
            }
            None => {}
        }
    }

    /// The oldest first.
    pub fn iter(&self, key: &K) -> impl Iterator<Item = PodId> + use<'_, K> {
        self.0.get(key).into_iter().flatten().copied()
    }

    /// For a caller that will change them.
    pub fn list(&self, key: &K) -> Vec<PodId> {
        self.iter(key).collect()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
