//! The search for the node that the cell's rule likes best for a task.

use ohm_cellstate::{BLOCK, Charge, Liking, NodeId, SpanRule, nodes_in};

use super::Gate;
use super::search::Search;

impl Search<'_> {
    /// `usual` is the choice by room alone, which stands unless another node is liked better.
    /// Among equals, that one is the least by its emptiness times `sign` in the first block that has any.
    pub fn improve(&mut self, usual: Charge, rule: &dyn SpanRule, sign: f32, gate: &Gate<'_>) -> Charge {
        let Some(ceiling) = rule.best_liking(self.shape) else { return usual };
        let (block, lane) = (usual.node.index() / BLOCK, usual.node.index() % BLOCK);
        let mut best = (rule.likings(self.shape, block, 1 << lane)[lane], usual);
        let (all, territory) = (0..self.room.node_slots(), self.territory);
        self.leads.ruled.likings.resize(self.room.blocks(), Liking::MAX);
        for (visit, home) in territory.ranges().iter().enumerate() {
            let mut blocks = home.start / BLOCK..home.end.div_ceil(BLOCK);
            while let Some(block) = if visit == 0 { blocks.next() } else { blocks.next_back() } {
                if best.0 >= ceiling {
                    return best.1;
                } else if self.leads.ruled.likings[block] <= best.0 || !self.may_have_room(block) {
                    continue;
                }
                let Some((_, mut mask)) = self.look(block, &all) else { continue };
                let likings = rule.likings(self.shape, block, mask);
                let liking = |lane: NodeId| likings[lane.index()];
                let top = |mask| nodes_in(0, mask).map(liking).max().unwrap_or(Liking::MIN);
                self.leads.ruled.likings[block] = top(mask);
                while let level = top(mask)
                    && level > best.0
                {
                    let ties: u64 =
                        nodes_in(0, mask).filter(|lane| liking(*lane) == level).map(|lane| 1 << lane.0).sum();
                    match self.best_in(block, ties, sign, visit > 0, gate) {
                        Some((charge, _)) => best = (level, charge),
                        None => mask &= !ties,
                    }
                }
            }
        }
        best.1
    }
}
