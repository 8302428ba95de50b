//! The hook for rules that span nodes, such as anti-affinity and topology spread.

use std::fmt;

use crate::{Name, NodeId, NodeSpec, Shape};

/// A rule whose answer for one node depends on what runs on others.
///
/// Each replica carries its own copy and keeps it current, and the commit asks the cell's copy last. Two plans
/// that clash on different nodes are so caught, which a node's version cannot do.
pub trait SpanRule: fmt::Debug + Send + Sync {
    /// An error names the rule that forbids the placement.
    fn admits(&self, shape: &Shape, node: NodeId) -> Result<(), Name>;

    /// A task of `shape` has come to the node (`sign` is 1) or left it (-1).
    fn charged(&mut self, shape: &Shape, node: NodeId, sign: i64);

    /// A node has joined or changed.
    fn described(&mut self, node: NodeId, spec: &NodeSpec);

    fn copy(&self) -> Box<dyn SpanRule>;
}

impl Clone for Box<dyn SpanRule> {
    fn clone(&self) -> Self {
        self.copy()
    }
}
