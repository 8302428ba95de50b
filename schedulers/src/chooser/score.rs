//! Nodes by performance: what each could do, less what it is busy with (after Feng and He, 2017).

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;

use ohm_cellstate::{BLOCK, Charge, Load, NodeId, Profile, Room, ShapeId, nodes_in};

use super::{Gate, Search};

/// The best node is taken from this many blocks with room, those with the best hardware.
const BLOCKS_SCORED: usize = 4;

#[derive(Debug, Default)]
pub(super) struct Scores {
    node_epoch: u64,
    /// For tasks with no profile, and with each.
    hardware: [Option<Hardware>; 4],
    /// The best nodes for the latest kind of task. A score only falls within a generation, so one may be too high.
    best: BinaryHeap<(u32, Reverse<NodeId>)>,
    best_for: Option<(ShapeId, Option<Profile>, u64)>,
}

#[derive(Debug)]
struct Hardware {
    by_node: Vec<f32>,
    /// By their best node, and among equals in the order of the thread's visits.
    blocks: Vec<usize>,
}

impl Hardware {
    fn of(search: &Search<'_>, profile: Option<Profile>) -> Self {
        let room = search.room;
        let values = |node: usize| {
            let spec = &room.node(NodeId::from_index(node)).spec;
            [spec.speeds.cpu.0, spec.capacity.memory.0, spec.speeds.disk.0, spec.speeds.network.0]
                .map(|value| value as f32)
        };
        let nodes = || (0..room.node_slots()).map(values);
        let best = nodes().fold([1.0f32; 4], |best, own| std::array::from_fn(|at| best[at].max(own[at])));
        let memory = Load::WEIGHTS[1];
        let [cpu, disk, network] = Profile::parts(profile).map(|part| part as f32 * (1.0 - memory));
        let weights = if profile.is_some() { [cpu, memory, disk, network] } else { Load::WEIGHTS };
        let by_node: Vec<f32> =
            nodes().map(|own| (0..4).map(|at| weights[at] * own[at] / best[at]).sum()).collect();
        let mut is_new = vec![true; room.blocks()];
        let visits =
            search.territory.ranges().iter().flat_map(|home| home.start / BLOCK..home.end.div_ceil(BLOCK));
        let mut blocks: Vec<_> = visits.filter(|block| std::mem::take(&mut is_new[*block])).collect();
        let best_in =
            |block: &usize| by_node[block * BLOCK..].iter().take(BLOCK).map(|own| own.to_bits()).max();
        blocks.sort_by_cached_key(|block| Reverse(best_in(block)));
        Self { by_node, blocks }
    }

    /// Room that is taken counts as busy, since reports lag. Bits, because those of positive floats are in order.
    #[inline]
    fn score(&self, room: &Room, id: NodeId) -> u32 {
        let (node, free) = (room.node(id), room.headroom(id));
        let (mut load, capacity) =
            (node.strain.load, [node.spec.capacity.cpu.0, node.spec.capacity.memory.0]);
        for at in 0..2 {
            load.0[at] = load.0[at].max((capacity[at] - free[at]) as f32 / capacity[at].max(1) as f32);
        }
        (self.by_node[id.index()] * (1.0 - load.overall()).max(0.0)).to_bits()
    }
}

impl Scores {
    pub fn choose(
        &mut self,
        search: &mut Search<'_>,
        profile: Option<Profile>,
        gate: &Gate<'_>,
    ) -> Option<Charge> {
        let (room, shape) = (search.room, search.shape);
        if self.node_epoch != search.leads.node_epoch {
            *self = Self { node_epoch: search.leads.node_epoch, ..Self::default() };
        }
        let hardware = &mut self.hardware[profile.map_or(0, |own| own as usize + 1)];
        let hardware = &*hardware.get_or_insert_with(|| Hardware::of(search, profile));
        if self.best_for.replace((shape, profile, search.leads.generation))
            != Some((shape, profile, search.leads.generation))
        {
            self.best.clear();
        }
        let (mut blocks, all) = (hardware.blocks.iter(), 0..room.node_slots());
        loop {
            while let Some(mut top) = self.best.peek_mut() {
                let (node, score) = (top.1.0, hardware.score(room, top.1.0));
                if score < top.0 {
                    top.0 = score;
                } else if let Some(charge) = gate.admit(node) {
                    return Some(charge);
                } else {
                    PeekMut::pop(top);
                }
            }
            let look =
                |block: &usize| search.may_have_room(*block).then(|| search.look(*block, &all)).flatten();
            let nodes = blocks
                .by_ref()
                .filter_map(look)
                .take(BLOCKS_SCORED)
                .flat_map(|(block, mask)| nodes_in(block, mask));
            self.best.extend(nodes.map(|node| (hardware.score(room, node), Reverse(node))));
            if self.best.is_empty() {
                return None;
            }
        }
    }
}
