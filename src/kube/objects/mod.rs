//! The Kubernetes objects that ohm reads, cut down to the fields that it reads.
//!
//! They forgive what a later release may add: an unknown field is skipped, and an unknown word becomes a variant
//! that the rules treat with care.

mod groups;
mod labels;
mod meta;
mod node;
mod placement;
mod pod;
mod quantity;
mod selector;
mod storage;

use serde::{Deserialize, Deserializer};

pub use self::groups::*;
pub use self::labels::*;
pub use self::meta::*;
pub use self::node::*;
pub use self::placement::*;
pub use self::pod::*;
pub use self::quantity::*;
pub use self::selector::*;
pub use self::storage::*;

/// Go writes `null` for some empty lists.
fn or_default<'de, D: Deserializer<'de>, T: Default + Deserialize<'de>>(from: D) -> Result<T, D::Error> {
    Option::deserialize(from).map(Option::unwrap_or_default)
}
