//! One search for a node that a shape fits, block by block.

use std::ops::Range;

use ohm_cellstate::{BLOCK, Charge, NodeId, Room, ShapeId, SpanRule, nodes_in};
use smallvec::SmallVec;

use super::masks::{allowed, within};
use super::{Gate, Leads, Ties, emptiness};
use crate::territory::Territory;

/// `spread` takes the emptiest node of this many blocks with room.
const SPREAD_BLOCKS: usize = 4;

pub(super) struct Search<'a> {
    pub room: &'a Room,
    pub shape: ShapeId,
    pub leads: &'a mut Leads,
    pub territory: &'a Territory,
    pub weights: [f32; 3],
    /// A mask for each block, or none for all nodes.
    pub among: Option<&'a [u64]>,
    pub rule: Option<&'a dyn SpanRule>,
}

impl Search<'_> {
    /// For questions about several tasks: under a rule such as affinity, the first can open nodes to the next.
    #[inline]
    pub fn ignoring_rule(self) -> Self {
        Self { rule: None, ..self }
    }

    /// A word's worth of the blocks that are worth a look.
    #[inline]
    fn leads(&self, word: usize) -> u64 {
        self.leads.blocks[word] & !self.rule.map_or(0, |_| self.leads.ruled.barred(word))
    }

    /// The tightest fit in the first block that has one. Taking the first keeps the later blocks empty.
    #[inline(always)]
    pub fn pack(&mut self, gate: &Gate<'_>) -> Option<Charge> {
        self.leads.tightest.first_admitted(gate).or_else(|| self.pack_afresh(gate))
    }

    #[inline(never)]
    fn pack_afresh(&mut self, gate: &Gate<'_>) -> Option<Charge> {
        let (charge, ties) = self.find_in_order(|search, block, mask, is_visit| {
            search.best_in(block, mask, 1.0, is_visit, gate)
        })?;
        self.leads.tightest = ties;
        Some(charge)
    }

    /// The nodes that admit the task, from as many of the first blocks as it takes to find so many.
    pub fn sample(&mut self, wanted: usize, gate: &Gate<'_>) -> Vec<Charge> {
        let mut found = Vec::new();
        self.find_in_order(|_, block, mask, is_visit| {
            let earlier = found.len();
            found.extend(nodes_in(block, mask).filter_map(|node| gate.admit(node)));
            if is_visit {
                found[earlier..].reverse();
            }
            (found.len() >= wanted).then_some(())
        });
        found
    }

    /// Offers `find` each block with nodes that fit, those nodes, and whether they are in another's home.
    #[inline(always)]
    fn find_in_order<T>(&mut self, mut find: impl FnMut(&Self, usize, u64, bool) -> Option<T>) -> Option<T> {
        for (visit, mut range) in
            self.territory.ranges().iter().cloned().enumerate().skip(self.leads.full_homes)
        {
            let is_own = visit == 0;
            let mut is_full = true;
            while let Some((block, mask)) =
                if is_own { self.next_block(range.clone()) } else { self.last_block(range.clone()) }
            {
                if let Some(found) = find(self, block, mask, !is_own) {
                    return Some(found);
                }
                is_full = false;
                if is_own { range.start = (block + 1) * BLOCK } else { range.end = block * BLOCK }
            }
            self.leads.full_homes += usize::from(is_full && visit == self.leads.full_homes);
        }
        None
    }

    /// The emptiest node of the first few blocks with room, from `cursor` on in the thread's home.
    pub fn spread(&mut self, cursor: usize, gate: &Gate<'_>) -> Option<Charge> {
        let (home, others) = (&self.territory.ranges()[0], self.territory.ranges()[1..].iter().cloned());
        let start = home.start + cursor % home.len().max(1) / BLOCK * BLOCK;
        let mut found = SmallVec::<[Charge; SPREAD_BLOCKS]>::new();
        for (visit, mut range) in [start..home.end, home.start..start].into_iter().chain(others).enumerate() {
            while found.len() < SPREAD_BLOCKS
                && let Some((block, mask)) = self.next_block(range.clone())
            {
                found.extend(self.best_in(block, mask, -1.0, visit > 1, gate).map(|(charge, _)| charge));
                range.start = (block + 1) * BLOCK;
            }
        }
        let fullness = |charge: &Charge| -emptiness(self.room, self.weights, charge.node);
        found.into_iter().min_by(|a, b| fullness(a).total_cmp(&fullness(b)))
    }

    /// The admitted node with the least emptiness times `sign`.
    #[inline]
    pub fn best_in(
        &self,
        block: usize,
        mut mask: u64,
        sign: f32,
        is_visit: bool,
        gate: &Gate<'_>,
    ) -> Option<(Charge, Ties)> {
        while mask != 0 {
            let least = self.room.least_in(block, mask, self.weights.map(|weight| sign * weight));
            let mut ties = Ties { block, mask: least, is_visit };
            if let Some(charge) = ties.first_admitted(gate) {
                return Some((charge, ties));
            }
            mask &= !least;
        }
        None
    }

    /// The first block with nodes in the range that fit, and those nodes.
    #[inline]
    pub fn next_block(&mut self, nodes: Range<usize>) -> Option<(usize, u64)> {
        let blocks = nodes.start / BLOCK..nodes.end.div_ceil(BLOCK);
        (blocks.start / 64..blocks.end.div_ceil(64)).find_map(|word| {
            let leads = nodes_in(word, self.leads(word) & within(word, &blocks));
            leads.map(NodeId::index).find_map(|block| self.look(block, &nodes))
        })
    }

    /// The nodes in the range that fit.
    pub fn fitting(mut self, mut range: Range<usize>) -> impl Iterator<Item = NodeId> {
        let blocks = std::iter::from_fn(move || {
            self.next_block(range.clone()).inspect(|(block, _)| range.start = (block + 1) * BLOCK)
        });
        blocks.flat_map(|(block, mask)| nodes_in(block, mask))
    }

    pub fn last_block(&mut self, nodes: Range<usize>) -> Option<(usize, u64)> {
        let blocks = nodes.start / BLOCK..nodes.end.div_ceil(BLOCK);
        (blocks.start / 64..blocks.end.div_ceil(64)).rev().find_map(|word| {
            let leads = nodes_in(0, (self.leads(word) & within(word, &blocks)).reverse_bits());
            leads.map(|bit| word * 64 + 63 - bit.index()).find_map(|block| self.look(block, &nodes))
        })
    }

    #[inline]
    pub fn may_have_room(&self, block: usize) -> bool {
        self.leads(block / 64) >> (block % 64) & 1 == 1
    }

    #[inline]
    pub fn look(&mut self, block: usize, nodes: &Range<usize>) -> Option<(usize, u64)> {
        let (room, shape) = (self.room, self.shape);
        let passing = |mask, test: &dyn Fn(NodeId) -> bool| {
            nodes_in(block, mask)
                .filter(|node| test(*node))
                .fold(0, |mask, node| mask | 1 << (node.index() % BLOCK))
        };
        let mut mask = room.fitting(&room.shape(shape).demand, block) & allowed(self.among, block);
        if mask != 0 && room.is_choosy(shape) {
            self.leads.eligible.resize(room.blocks(), None);
            let all = within(block, &(0..room.node_slots()));
            mask &= *self.leads.eligible[block]
                .get_or_insert_with(|| passing(all, &|node| room.eligible(shape, node).is_ok()));
        }
        if room.shape(shape).max_per_node.is_some() {
            mask = passing(mask, &|node| room.fits(shape, node).is_ok());
        }
        if mask == 0 {
            self.leads.blocks[block / 64] &= !(1 << (block % 64));
        } else if let Some(rule) = self.rule {
            mask = rule.admitting(shape, block, mask);
            if mask == 0 {
                self.leads.ruled.bar(block);
            }
        }
        Some((block, mask & within(block, nodes))).filter(|(_, mask)| *mask != 0)
    }
}
