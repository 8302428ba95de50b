//! Tables that give back the memory of what has left them, so that churn leaves nothing behind.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::hash::Hash;
use std::marker::PhantomData;
use std::ops::{Index, IndexMut};

use rustc_hash::{FxHashMap, FxHashSet};

/// Inserts the value, or with none removes the key. Returns the old value.
pub fn set<K: Clone + Eq + Hash, V>(map: &mut FxHashMap<K, V>, key: &K, value: Option<V>) -> Option<V> {
    match value {
        Some(value) => map.insert(key.clone(), value),
        None => map.remove(key),
    }
}

/// A count for each key. Those of zero are not kept.
#[derive(Clone, Debug)]
pub struct Counts<K>(FxHashMap<K, i64>);

impl<K> Default for Counts<K> {
    fn default() -> Self {
        Self(FxHashMap::default())
    }
}

impl<K: Hash + Eq> Counts<K> {
    #[inline]
    pub fn of(&self, key: &K) -> i64 {
        self.0.get(key).copied().unwrap_or(0)
    }

    /// Returns the count as it was.
    pub fn add(&mut self, key: K, amount: i64) -> i64 {
        match self.0.entry(key) {
            Entry::Occupied(count) if *count.get() + amount == 0 => count.remove(),
            Entry::Occupied(mut count) => count.insert(*count.get() + amount),
            Entry::Vacant(count) => {
                if amount != 0 {
                    count.insert(amount);
                }
                0
            }
        }
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&K, i64)> {
        self.0.iter().map(|(key, count)| (key, *count))
    }
}

/// A set of values for each key. Empty ones are not kept.
#[derive(Clone, Debug)]
pub struct Postings<K, V>(FxHashMap<K, FxHashSet<V>>);

impl<K, V> Default for Postings<K, V> {
    fn default() -> Self {
        Self(FxHashMap::default())
    }
}

impl<K: Hash + Eq, V: Hash + Eq> Postings<K, V> {
    pub fn insert(&mut self, key: K, value: V) {
        self.0.entry(key).or_default().insert(value);
    }

    pub fn remove(&mut self, key: &K, value: &V) {
        if self.0.get_mut(key).is_some_and(|values| values.remove(value) && values.is_empty()) {
            self.0.remove(key);
        }
    }

    pub fn under(&self, key: &K) -> impl Iterator<Item = &V> + use<'_, K, V> {
        self.0.get(key).into_iter().flatten()
    }

    pub fn count_under(&self, key: &K) -> usize {
        self.0.get(key).map_or(0, FxHashSet::len)
    }

    pub fn keys(&self) -> impl Iterator<Item = &K> {
        self.0.keys()
    }
}

/// A place in a [`Pool`] of `V`.
#[derive(Debug)]
pub struct Id<V>(u32, PhantomData<fn() -> V>);

impl<V> Clone for Id<V> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<V> Copy for Id<V> {}

impl<V> PartialEq for Id<V> {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

impl<V> Eq for Id<V> {}

impl<V> Hash for Id<V> {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.0.hash(state);
    }
}

/// One value for each key, for as long as it has users. The last `SPARES` to lose theirs are kept too, for values
/// that are dear to make and soon wanted again.
#[derive(Clone, Debug)]
pub struct Pool<K, V, const SPARES: usize = 0> {
    slots: Vec<Option<Slot<K, V>>>,
    ids: FxHashMap<K, Id<V>>,
    vacant: Vec<Id<V>>,
    spares: VecDeque<Id<V>>,
}

#[derive(Clone, Debug)]
struct Slot<K, V> {
    key: K,
    value: V,
    users: u32,
}

impl<K, V, const SPARES: usize> Default for Pool<K, V, SPARES> {
    fn default() -> Self {
        Self { slots: Vec::new(), ids: FxHashMap::default(), vacant: Vec::new(), spares: VecDeque::new() }
    }
}

impl<K: Clone + Hash + Eq, V, const SPARES: usize> Pool<K, V, SPARES> {
    /// Adds a user to the key's value, if there is one.
    pub fn share(&mut self, key: &K) -> Option<Id<V>> {
        let id = *self.ids.get(key)?;
        self.spares.retain(|spare| *spare != id);
        self.slot_mut(id).users += 1;
        Some(id)
    }

    /// With one user.
    pub fn insert(&mut self, key: K, value: V) -> Id<V> {
        let id = self.vacant.pop().unwrap_or_else(|| {
            self.slots.push(None);
            Id(self.slots.len() as u32 - 1, PhantomData)
        });
        self.ids.insert(key.clone(), id);
        self.slots[id.0 as usize] = Some(Slot { key, value, users: 1 });
        id
    }

    /// Returns the value that has to go, which with spares is another.
    pub fn release(&mut self, id: Id<V>) -> Option<V> {
        self.slot_mut(id).users -= 1;
        if self.slot_mut(id).users == 0 {
            self.spares.push_back(id);
        }
        let oldest = (self.spares.len() > SPARES).then(|| self.spares.pop_front())??;
        let Slot { key, value, .. } = self.slots[oldest.0 as usize].take()?;
        self.ids.remove(&key);
        self.vacant.push(oldest);
        Some(value)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (&K, &mut V)> {
        self.slots.iter_mut().flatten().map(|slot| (&slot.key, &mut slot.value))
    }

    #[cfg(test)]
    pub fn len(&self) -> usize {
        self.ids.len()
    }
}

impl<K, V, const SPARES: usize> Pool<K, V, SPARES> {
    fn slot_mut(&mut self, id: Id<V>) -> &mut Slot<K, V> {
        self.slots[id.0 as usize].as_mut().expect("an id is not used after its release")
    }
}

impl<K, V, const SPARES: usize> Index<Id<V>> for Pool<K, V, SPARES> {
    type Output = V;

    #[inline]
    fn index(&self, id: Id<V>) -> &V {
        &self.slots[id.0 as usize].as_ref().expect("an id is not used after its release").value
    }
}

impl<K, V, const SPARES: usize> IndexMut<Id<V>> for Pool<K, V, SPARES> {
    fn index_mut(&mut self, id: Id<V>) -> &mut V {
        &mut self.slot_mut(id).value
    }
}
