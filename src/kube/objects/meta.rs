//! What every object has.

use std::fmt;

use jiff::Timestamp;
use serde::{Deserialize, Deserializer};

use super::{Labels, Text};

/// Tells an object from an earlier one of the same name.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize)]
pub struct Uid(pub Text);

impl fmt::Display for Uid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Meta {
    pub name: Text,
    /// Empty for an object of the whole cluster.
    pub namespace: Text,
    pub uid: Uid,
    pub labels: Labels,
    /// Only those in [`annotation`].
    #[serde(deserialize_with = "annotation::read")]
    pub annotations: Labels,
    /// The owner that is its controller.
    #[serde(rename = "ownerReferences", deserialize_with = "controller")]
    pub controller: Option<Owner>,
    pub creation_timestamp: Option<Timestamp>,
    pub deletion_timestamp: Option<Timestamp>,
}

impl Meta {
    pub fn key(&self) -> Key {
        Key { namespace: self.namespace.clone(), name: self.name.clone() }
    }

    pub fn is_terminating(&self) -> bool {
        self.deletion_timestamp.is_some()
    }
}

/// Names an object among those of its kind.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key {
    pub namespace: Text,
    pub name: Text,
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.namespace.is_empty() {
            self.name.fmt(f)
        } else {
            write!(f, "{}/{}", self.namespace, self.name)
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
pub struct Owner {
    pub kind: Text,
    pub name: Text,
    pub uid: Uid,
    controller: Option<bool>,
}

fn controller<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Owner>, D::Error> {
    let owners: Vec<Owner> = super::or_default(from)?;
    Ok(owners.into_iter().find(|owner| owner.controller == Some(true)))
}

/// The annotations that are kept. Others can be very large.
pub mod annotation {
    use super::{Deserializer, Labels};

    pub const VOLCANO_GROUP: &str = "scheduling.k8s.io/group-name";
    pub const VOLCANO_TASK: &str = "volcano.sh/task-spec";
    pub const BIND_COMPLETED: &str = "pv.kubernetes.io/bind-completed";
    /// Marks the API server's copy of a static pod, which deleting does not stop.
    pub const MIRROR: &str = "kubernetes.io/config.mirror";

    pub(super) fn read<'de, D: Deserializer<'de>>(from: D) -> Result<Labels, D::Error> {
        Labels::read(from, |key| [VOLCANO_GROUP, VOLCANO_TASK, BIND_COMPLETED, MIRROR].contains(&key))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub struct Namespace {
    #[serde(rename = "metadata")]
    pub meta: Meta,
}
