//! What a chooser remembers from one search to the next.

use std::collections::VecDeque;

use ohm_cellstate::{BLOCK, Charge, NodeId, Room};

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
}

impl Leads {
    pub fn update(&mut self, room: &Room, freed: &VecDeque<Bits>, generation: u64, node_epoch: u64) {
        let missed = (generation - self.generation) as usize;
        if self.node_epoch != node_epoch {
            self.eligible.clear();
        }
        if self.node_epoch != node_epoch || missed >= freed.len() {
            self.blocks.clear();
            self.blocks.resize(room.blocks().div_ceil(64), u64::MAX);
        } else {
            for freed in freed.iter().rev().skip(1).take(missed) {
                self.blocks.iter_mut().zip(freed).for_each(|(blocks, freed)| *blocks |= freed);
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
