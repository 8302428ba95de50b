//! What a chooser remembers from one search to the next.

use std::collections::VecDeque;

use ohm_cellstate::{BLOCK, Charge, Liking, NodeId, Room, nodes_in};

use super::Gate;
use super::masks::Bits;

/// What is known about where one shape fits. It is what makes a search cost as much as has changed.
#[derive(Clone, Debug, Default)]
pub(super) struct Leads {
    /// A bit for each block that may have room; cleared when a look finds none.
    pub blocks: Bits,
    /// For a choosy shape, the eligible nodes of each block that has been looked at.
    pub eligible: Vec<Option<u64>>,
    pub generation: u64,
    pub node_epoch: u64,
    /// Where `pack` last put one in this generation, and the nodes that were as tight.
    pub tightest: Ties,
    /// How many homes, in the thread's order, this generation has found full.
    pub full_homes: usize,
    pub ruled: Ruled,
}

/// What the cell's rule has said. It holds for a block until room is freed there, or the rule's relief changes.
#[derive(Clone, Debug, Default)]
pub(super) struct Ruled {
    relief: u64,
    /// A bit for each block that has room, but only on nodes that the rule refuses.
    barred: Bits,
    /// For each block, no node in it is liked better than this.
    pub likings: Vec<Liking>,
}

impl Ruled {
    #[inline]
    pub fn barred(&self, word: usize) -> u64 {
        self.barred.get(word).copied().unwrap_or(0)
    }

    pub fn bar(&mut self, block: usize) {
        self.barred.resize(self.barred.len().max(block / 64 + 1), 0);
        self.barred[block / 64] |= 1 << (block % 64);
    }

    fn clear(&mut self) {
        self.barred.clear();
        self.likings.clear();
    }

    #[inline]
    fn doubt(&mut self, freed: &Bits) {
        self.barred.iter_mut().zip(freed).for_each(|(barred, freed)| *barred &= !freed);
        for (likings, freed) in self.likings.chunks_mut(64).zip(freed) {
            for block in nodes_in(0, *freed) {
                likings.get_mut(block.index()).into_iter().for_each(|liking| *liking = Liking::MAX);
            }
        }
    }
}

impl Leads {
    #[inline]
    pub fn heed(&mut self, relief: u64) {
        if std::mem::replace(&mut self.ruled.relief, relief) != relief {
            self.ruled.clear();
            self.full_homes = 0;
        }
    }

    pub fn update(&mut self, room: &Room, freed: &VecDeque<Bits>, generation: u64, node_epoch: u64) {
        let missed = (generation - self.generation) as usize;
        if self.node_epoch != node_epoch {
            self.eligible.clear();
        }
        if self.node_epoch != node_epoch || missed >= freed.len() {
            self.ruled.clear();
            self.blocks.clear();
            self.blocks.resize(room.blocks().div_ceil(64), u64::MAX);
        } else {
            for freed in freed.iter().rev().skip(1).take(missed) {
                self.blocks.iter_mut().zip(freed).for_each(|(blocks, freed)| *blocks |= freed);
                self.ruled.doubt(freed);
            }
        }
        (self.generation, self.node_epoch) = (generation, node_epoch);
        (self.tightest, self.full_homes) = (Ties::default(), 0);
    }
}

/// Nodes of one block that are equally good. An owner takes the first of them, and a visitor the last.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Ties {
    pub block: usize,
    pub mask: u64,
    pub is_visit: bool,
}

impl Ties {
    #[inline(always)]
    fn first_lane(&self) -> u32 {
        if self.is_visit { self.mask.ilog2() } else { self.mask.trailing_zeros() }
    }

    /// A task of another shape may have left some other node tighter than the rest.
    pub fn keep_first(&mut self) {
        if self.mask != 0 {
            self.mask = 1 << self.first_lane();
        }
    }

    /// Drops those that are refused.
    #[inline(always)]
    pub fn first_admitted(&mut self, gate: &Gate<'_>) -> Option<Charge> {
        while self.mask != 0 {
            let lane = self.first_lane();
            if let Some(charge) = gate.admit(NodeId((self.block * BLOCK) as u32 + lane)) {
                return Some(charge);
            }
            self.mask &= !(1 << lane);
        }
        None
    }
}
