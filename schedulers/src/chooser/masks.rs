//! Sets of nodes or blocks, as a bit for each.

use std::ops::Range;

use ohm_cellstate::{BLOCK, NodeId};

pub(super) type Bits = Vec<u64>;

/// With no masks, every node is.
#[inline]
pub(super) fn allowed(among: Option<&[u64]>, block: usize) -> u64 {
    among.map_or(u64::MAX, |masks| masks.get(block).copied().unwrap_or(0))
}

#[inline]
pub(super) fn is_allowed(among: Option<&[u64]>, node: NodeId) -> bool {
    allowed(among, node.index() / BLOCK) >> (node.index() % BLOCK) & 1 == 1
}

pub(super) fn toggle(among: &mut Option<Bits>, node: NodeId) {
    let (masks, block) = (among.get_or_insert_default(), node.index() / BLOCK);
    masks.resize(masks.len().max(block + 1), 0);
    masks[block] ^= 1 << (node.index() % BLOCK);
}

/// The bits of the 64 positions from `64 * word` that lie in `range`.
#[inline]
pub(super) fn within(word: usize, range: &Range<usize>) -> u64 {
    let below = |position: usize| {
        1u64.checked_shl(position.saturating_sub(word * 64).min(64) as u32).map_or(u64::MAX, |bit| bit - 1)
    };
    below(range.end) & !below(range.start)
}
