//! The hook for a driver's own rules, such as anti-affinity and topology spread.

use std::any::Any;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::{BLOCK, NodeId, NodeSpec, Shape, ShapeId, nodes_in};

/// What a rule has against a node, in words that fit before "on 3 nodes".
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Objection(pub &'static str);

/// How much a task would like a node. More is better.
pub type Liking = i64;

/// Rules whose answer for one node may depend on what runs on others.
///
/// Each replica carries its own copy and keeps it current, and the commit asks the cell's copy last. Two plans
/// that clash on different nodes are so caught, which a node's version cannot do.
pub trait SpanRule: Any + fmt::Debug + Send + Sync {
    /// A shape has come into use, or with `None` gone out of use, when no task of it is left on any node.
    fn defined(&mut self, id: ShapeId, shape: Option<&Shape>);

    /// A node has joined or changed, or with `None` been removed. Its tasks may leave after that.
    fn described(&mut self, node: NodeId, spec: Option<&NodeSpec>);

    /// A task has come to the node (`sign` is 1) or left it (-1).
    fn charged(&mut self, shape: ShapeId, node: NodeId, sign: i64);

    /// See [`Cell::notify`](crate::Cell::notify).
    fn noticed(&mut self, _notice: &RuleTag) {}

    /// Whether [`SpanRule::eligible`] can fail for this shape.
    fn is_choosy(&self, _shape: ShapeId) -> bool {
        false
    }

    /// The tests whose answers change only when the node's description does.
    fn eligible(&self, _shape: ShapeId, _node: NodeId) -> Result<(), Objection> {
        Ok(())
    }

    /// The other tests.
    fn admits(&self, shape: ShapeId, node: NodeId) -> Result<(), Objection>;

    /// Those of a block's nodes in `mask` that it [admits](SpanRule::admits) the shape to.
    fn admitting(&self, shape: ShapeId, block: usize, mask: u64) -> u64 {
        let admitted = nodes_in(block, mask).filter(|node| self.admits(shape, *node).is_ok());
        admitted.map(|node| 1 << (node.index() % BLOCK)).sum()
    }

    /// Changes whenever a node may have come to admit the shape or to be liked better, other than by room that was
    /// freed on it or a change to the nodes. Until then, a search need not look again where it has looked.
    fn relief(&self, shape: ShapeId) -> u64;

    /// No node is liked better than this. `None` if all are liked the same.
    fn best_liking(&self, _shape: ShapeId) -> Option<Liking> {
        None
    }

    /// By lane, for a block's nodes in `mask`.
    fn likings(&self, _shape: ShapeId, _block: usize, _mask: u64) -> [Liking; BLOCK] {
        [0; BLOCK]
    }

    fn copy(&self) -> Box<dyn SpanRule>;
}

impl Clone for Box<dyn SpanRule> {
    fn clone(&self) -> Self {
        self.copy()
    }
}

/// Shared data that only the driver's rule can read. Two tags are equal if they share it.
///
/// It is stored without the data, so a driver with a rule builds its cell anew at each start.
#[derive(Clone)]
pub struct RuleTag(pub Arc<dyn Any + Send + Sync>);

impl RuleTag {
    pub fn read<T: Any + Send + Sync>(&self) -> Option<Arc<T>> {
        self.0.clone().downcast().ok()
    }
}

impl PartialEq for RuleTag {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for RuleTag {}

impl Hash for RuleTag {
    fn hash<H: Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.0).cast::<()>().addr().hash(state);
    }
}

impl fmt::Debug for RuleTag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("RuleTag")
    }
}

impl Serialize for RuleTag {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_unit()
    }
}

impl<'de> Deserialize<'de> for RuleTag {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        <()>::deserialize(from).map(|nothing| Self(Arc::new(nothing)))
    }
}
