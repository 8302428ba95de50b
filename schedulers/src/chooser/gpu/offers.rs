//! The best few groups of nodes for one shape, kept from one task to the next.

use super::catalog::{Catalog, Group, GroupId};

const KEPT: usize = 16;
/// On each shelf it judges the newest few groups that have room, which bounds the cost whatever the size of the cell.
const JUDGED_PER_SHELF: usize = 8;
const LOOKED_AT_PER_SHELF: usize = 24;

#[derive(Clone, Debug, Default)]
pub(super) struct Offers {
    /// With their costs, the least last.
    best: Vec<(f32, GroupId)>,
    /// The least cost that has been dropped. One that is no less may not be among the best.
    bar: Option<f32>,
    /// The groups before this serial have had their turn.
    judged_to: u64,
}

impl Offers {
    /// Judges the groups that are new, and all of them if those that it kept are gone. No `cost` is no room.
    /// It looks `depth` times as far as usual.
    pub fn update(&mut self, catalog: &Catalog, depth: usize, cost: impl Fn(&Group) -> Option<f32>) {
        while self.best.pop_if(|(_, id)| catalog.group(*id).is_none()).is_some() {}
        if self.best.is_empty() {
            (self.bar, self.judged_to) = (None, 0);
        }
        for shelf in catalog.since(std::mem::replace(&mut self.judged_to, catalog.next_serial())) {
            let costs =
                shelf.take(depth * LOOKED_AT_PER_SHELF).filter_map(|(id, group)| Some((cost(group)?, id)));
            costs.take(depth * JUDGED_PER_SHELF).for_each(|(cost, id)| self.consider(catalog, cost, id));
        }
    }

    #[inline]
    fn consider(&mut self, catalog: &Catalog, cost: f32, id: GroupId) {
        if self.bar.is_some_and(|bar| cost >= bar) {
            return;
        }
        self.best.insert(self.best.partition_point(|(own, _)| *own > cost), (cost, id));
        if self.best.len() > KEPT {
            let (dropped, id) = self.best.remove(0);
            self.bar = catalog.group(id).map(|_| dropped).or(self.bar);
        }
    }

    /// The best first.
    pub fn groups<'a>(&self, catalog: &'a Catalog) -> impl Iterator<Item = &'a Group> {
        self.best.iter().rev().filter_map(|(_, id)| catalog.group(*id))
    }
}
