//! Texts and small maps that many objects have in common, and so share.

use std::borrow::Borrow;
use std::cell::RefCell;
use std::hash::BuildHasher;
use std::marker::PhantomData;
use std::ops::Deref;
use std::sync::Arc;
use std::{fmt, iter};

use ohm_cellstate::Name;
use rustc_hash::FxBuildHasher;
use serde::de::{self, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

/// A text that is cheap to copy. Equal ones that are read close together lie in memory once.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Text(pub Name);

impl From<&str> for Text {
    fn from(text: &str) -> Self {
        // A slot keeps only its latest text, so the table is bounded and needs no upkeep.
        const SLOTS: usize = 4096;
        thread_local!(static RECENT: RefCell<Vec<Name>> = RefCell::new(vec![Name::default(); SLOTS]));
        RECENT.with_borrow_mut(|recent| {
            let slot = &mut recent[FxBuildHasher.hash_one(text) as usize % SLOTS];
            if **slot != *text {
                *slot = text.into();
            }
            Self(slot.clone())
        })
    }
}

impl Deref for Text {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl Borrow<str> for Text {
    fn borrow(&self) -> &str {
        self
    }
}

impl PartialEq<str> for Text {
    fn eq(&self, other: &str) -> bool {
        **self == *other
    }
}

impl PartialEq<&str> for Text {
    fn eq(&self, other: &&str) -> bool {
        **self == **other
    }
}

impl fmt::Display for Text {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Debug for Text {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl<'de> Deserialize<'de> for Text {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        struct Reader;
        impl Visitor<'_> for Reader {
            type Value = Text;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a string")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Text, E> {
                Ok(text.into())
            }
        }
        from.deserialize_str(Reader)
    }
}

/// A few values, sorted by their keys.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Map<V>(Arc<[(Text, V)]>);

pub type Labels = Map<Text>;

impl<V> Map<V> {
    pub fn get(&self, key: &str) -> Option<&V> {
        self.0.binary_search_by(|(own, _)| (**own).cmp(key)).ok().map(|at| &self.0[at].1)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Text, &V)> + Clone {
        self.0.iter().map(|(key, value)| (key, value))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Reads a map, and skips the values of the keys that are not wanted.
    pub(super) fn read<'de, D: Deserializer<'de>>(from: D, wanted: fn(&str) -> bool) -> Result<Self, D::Error>
    where
        V: Deserialize<'de>,
    {
        struct Reader<V>(fn(&str) -> bool, PhantomData<V>);
        impl<'de, V: Deserialize<'de>> Visitor<'de> for Reader<V> {
            type Value = Map<V>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a map")
            }

            fn visit_unit<E: de::Error>(self) -> Result<Map<V>, E> {
                Ok(Map::default())
            }

            fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Map<V>, A::Error> {
                let mut next = || {
                    while let Some(key) = map.next_key::<Text>()? {
                        if self.0(&key) {
                            return Ok(Some((key, map.next_value()?)));
                        }
                        map.next_value::<de::IgnoredAny>()?;
                    }
                    Ok(None)
                };
                iter::from_fn(|| next().transpose()).collect()
            }
        }
        from.deserialize_any(Reader(wanted, PhantomData))
    }
}

impl<V> Default for Map<V> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<V> FromIterator<(Text, V)> for Map<V> {
    fn from_iter<I: IntoIterator<Item = (Text, V)>>(pairs: I) -> Self {
        let mut pairs: Vec<_> = pairs.into_iter().collect();
        pairs.sort_by(|a, b| a.0.cmp(&b.0));
        pairs.dedup_by(|a, b| a.0 == b.0);
        if pairs.is_empty() { Self::default() } else { Self(pairs.into()) }
    }
}

impl<'de, V: Deserialize<'de>> Deserialize<'de> for Map<V> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        Self::read(from, |_| true)
    }
}
