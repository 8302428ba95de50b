//! Everything that is said to the API server: lists and watches, writes, and the election.

mod binding;
mod class;
mod connection;
mod events;
mod eviction;
mod failure;
mod job;
mod lane;
mod lease;
mod metrics;
mod status;
mod term;
mod watch;
mod writer;

use std::fmt;

use ohm_cellstate::Name;
use serde::Deserialize;

pub use self::binding::BindResult;
pub use self::connection::Connection;
pub use self::eviction::EvictResult;
pub use self::job::Answer;
pub use self::lease::LeaseSettings;
pub use self::status::{GroupPhase, Wait};
pub use self::term::Term;
pub use self::watch::{Kind, Unreadable, Update};
pub use self::writer::Writer;
use super::objects::Uid;

/// One object, and no later one of the same name.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
pub struct ObjectRef {
    /// Empty for a kind that has none.
    #[serde(default)]
    pub namespace: Name,
    pub name: Name,
    pub uid: Uid,
}

impl ObjectRef {
    fn pod_path(&self, subresource: &str) -> String {
        format!("/api/v1/namespaces/{}/pods/{}{subresource}", self.namespace, self.name)
    }
}

impl fmt::Display for ObjectRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.namespace.is_empty() {
            true => f.write_str(&self.name),
            false => write!(f, "{}/{}", self.namespace, self.name),
        }
    }
}
