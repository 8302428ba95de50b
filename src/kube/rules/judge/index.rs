//! Finds the tallies that may match a new shape, and the shapes that a new tally may match, without trying them all.

use ohm_cellstate::ShapeId;
use rustc_hash::FxHashSet;

use super::tally::Tally;
use crate::kube::objects::{Operator, Text};
use crate::kube::rules::census::PodFilter;
use crate::kube::rules::class::Presence;
use crate::kube::rules::tables::{Id, Postings};

/// Something that is true of a pod. A shape is listed under all of its own, and a tally under a few, of which every
/// pod that it matches has one.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Anchor {
    Any,
    Namespace(Text),
    Label(Text, Text),
}

fn anchors_of(presence: &Presence) -> impl Iterator<Item = Anchor> {
    let labels = presence.labels.iter().map(|(key, value)| Anchor::Label(key.clone(), value.clone()));
    labels.chain([Anchor::Namespace(presence.namespace.clone()), Anchor::Any])
}

#[derive(Clone, Debug, Default)]
pub struct Index {
    shapes: Postings<Anchor, ShapeId>,
    tallies: Postings<Anchor, Id<Tally>>,
}

impl Index {
    pub fn add_shape(&mut self, shape: ShapeId, presence: &Presence) {
        anchors_of(presence).for_each(|anchor| self.shapes.insert(anchor, shape));
    }

    pub fn remove_shape(&mut self, shape: ShapeId, presence: &Presence) {
        anchors_of(presence).for_each(|anchor| self.shapes.remove(&anchor, &shape));
    }

    pub fn add_tally(&mut self, tally: Id<Tally>, anchors: &[Anchor]) {
        anchors.iter().for_each(|anchor| self.tallies.insert(anchor.clone(), tally));
    }

    pub fn remove_tally(&mut self, tally: Id<Tally>, anchors: &[Anchor]) {
        anchors.iter().for_each(|anchor| self.tallies.remove(anchor, &tally));
    }

    /// Of the ways to list a tally with these filters, the one with the least company.
    pub fn anchors_for(&self, filters: &[PodFilter]) -> Box<[Anchor]> {
        let mut ways = Vec::<Box<[Anchor]>>::new();
        for filter in filters {
            ways.extend(filter.selector.is_none().then(Box::default));
            for label in filter.requirements().filter(|requirement| requirement.operator == Operator::In) {
                ways.push(
                    label
                        .values
                        .iter()
                        .map(|value| Anchor::Label(label.key.clone(), value.clone()))
                        .collect(),
                );
            }
            if filter.namespace_selector.is_none() {
                ways.push(filter.namespaces.iter().cloned().map(Anchor::Namespace).collect());
            }
        }
        let company = |anchor| self.shapes.count_under(anchor) + self.tallies.count_under(anchor);
        let best = ways.iter().min_by_key(|way| way.iter().map(company).sum::<usize>());
        best.cloned().unwrap_or_else(|| [Anchor::Any].into())
    }

    pub fn shapes_under(&self, anchors: &[Anchor]) -> FxHashSet<ShapeId> {
        anchors.iter().flat_map(|anchor| self.shapes.under(anchor)).copied().collect()
    }

    pub fn tallies_for(&self, presence: &Presence) -> FxHashSet<Id<Tally>> {
        anchors_of(presence).flat_map(|anchor| self.tallies.under(&anchor)).copied().collect()
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.shapes.keys().count() + self.tallies.keys().count() == 0
    }
}
