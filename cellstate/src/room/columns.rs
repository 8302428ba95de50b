//! Free amounts, in columns of 64 nodes, and the vector fit test over them.

use multiversion::multiversion;

use crate::{Amounts, Name, NodeId, Resource};

/// Nodes per block: as many as a mask has bits.
pub const BLOCK: usize = u64::BITS as usize;

/// So many are scored sooner one by one than a whole block is at once.
const FEW_NODES: u32 = 6;

/// The nodes of a block whose bits are set in `mask`.
pub fn nodes_in(block: usize, mut mask: u64) -> impl Iterator<Item = NodeId> {
    std::iter::from_fn(move || {
        let lane = (mask != 0).then(|| mask.trailing_zeros())?;
        mask &= mask - 1;
        Some(NodeId((block * BLOCK) as u32 + lane))
    })
}

#[derive(Clone, Debug, PartialEq)]
#[repr(align(64))]
struct Column([i64; BLOCK]);

const EMPTY: Column = Column([0; BLOCK]);

#[derive(Clone, Debug, PartialEq)]
struct Block {
    cpu: Column,
    memory: Column,
    /// See `Gpus::reach`.
    gpu: Column,
}

impl Block {
    #[inline(always)]
    fn score(&self, lane: usize, weights: [f32; 3]) -> f32 {
        self.cpu.0[lane] as f32 * weights[0]
            + self.memory.0[lane] as f32 * weights[1]
            + self.gpu.0[lane] as f32 * weights[2]
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Columns {
    blocks: Vec<Block>,
    /// The nodes that take work, a mask per block.
    open: Vec<u64>,
    /// Only for names that a node has, or that a fact has charged; any other fits nowhere.
    named: Vec<(Name, Vec<Column>)>,
}

fn locate(node: NodeId) -> (usize, usize) {
    (node.index() / BLOCK, node.index() % BLOCK)
}

impl Columns {
    pub fn blocks(&self) -> usize {
        self.blocks.len()
    }

    pub fn named_kinds(&self) -> impl Iterator<Item = &Name> {
        self.named.iter().map(|(name, _)| name)
    }

    pub fn make_room_for(&mut self, node: NodeId) {
        let blocks = self.blocks.len().max(locate(node).0 + 1);
        self.blocks.resize(blocks, Block { cpu: EMPTY, memory: EMPTY, gpu: EMPTY });
        self.open.resize(blocks, 0);
        self.named.iter_mut().for_each(|(_, columns)| columns.resize(blocks, EMPTY));
    }

    pub fn set_open(&mut self, node: NodeId, is_open: bool) {
        let (block, lane) = locate(node);
        self.open[block] = self.open[block] & !(1 << lane) | u64::from(is_open) << lane;
    }

    #[inline]
    pub fn is_open(&self, node: NodeId) -> bool {
        let (block, lane) = locate(node);
        self.open.get(block).is_some_and(|open| open >> lane & 1 == 1)
    }

    pub fn set_gpu_reach(&mut self, node: NodeId, reach: i64) {
        let (block, lane) = locate(node);
        self.blocks[block].gpu.0[lane] = reach;
    }

    /// Adds `amounts` to the node's free room `sign` times. GPUs are counted per device, not here.
    #[inline(always)]
    pub fn add_cpu_and_memory(&mut self, node: NodeId, amounts: &Amounts, sign: i64) {
        let (block, lane) = locate(node);
        self.blocks[block].cpu.0[lane] += sign * amounts.cpu.0;
        self.blocks[block].memory.0[lane] += sign * amounts.memory.0;
    }

    pub fn add_named(&mut self, node: NodeId, amounts: &Amounts, sign: i64) {
        let (block, lane) = locate(node);
        for (name, count) in amounts.named() {
            let kind = self.named.iter().position(|(own, _)| own == name).unwrap_or_else(|| {
                self.named.push((name.clone(), vec![EMPTY; self.blocks.len()]));
                self.named.len() - 1
            });
            self.named[kind].1[block].0[lane] += sign * count;
        }
    }

    /// Free CPU, free memory and GPU reach.
    #[inline]
    pub fn free(&self, node: NodeId) -> [i64; 3] {
        let (block, lane) = locate(node);
        let block = &self.blocks[block];
        [block.cpu.0[lane], block.memory.0[lane], block.gpu.0[lane]]
    }

    pub fn free_named(&self, node: NodeId, name: &Name) -> i64 {
        let (block, lane) = locate(node);
        self.named_column(name, block).0[lane]
    }

    fn named_column(&self, name: &Name, block: usize) -> &Column {
        self.named.iter().find(|(own, _)| own == name).map_or(&EMPTY, |(_, columns)| &columns[block])
    }

    /// The columns that a demand must be compared with. What is not asked for is not tested, even if overfull.
    #[inline(always)]
    fn test<'a>(
        &'a self,
        demand: &'a Amounts,
        block: usize,
        mut go_on: impl FnMut(Kind<'a>, &Column, i64) -> bool,
    ) {
        let Block { cpu, memory, gpu } = &self.blocks[block];
        let mut test = |kind, column, asked| asked == 0 || go_on(kind, column, asked);
        let _ = test(Kind::Cpu, cpu, demand.cpu.0)
            && test(Kind::Memory, memory, demand.memory.0)
            && test(Kind::Gpu, gpu, demand.gpu.0)
            && demand
                .named()
                .iter()
                .all(|(name, count)| test(Kind::Named(name), self.named_column(name, block), *count));
    }

    /// The open nodes of a block that have room for `demand`.
    #[inline]
    pub fn fitting(&self, demand: &Amounts, block: usize) -> u64 {
        let mut mask = self.open[block];
        self.test(demand, block, |_, column, asked| {
            mask &= at_least(&column.0, asked);
            mask != 0
        });
        mask
    }

    /// Whether one node is open and has room for `demand`.
    #[inline(always)]
    pub fn has_room(&self, demand: &Amounts, node: NodeId) -> bool {
        let ((block, lane), mut has_room) = (locate(node), self.is_open(node));
        if has_room {
            self.test(demand, block, |_, column, asked| {
                has_room = column.0[lane] >= asked;
                has_room
            });
        }
        has_room
    }

    #[inline]
    pub fn least_in(&self, block: usize, mask: u64, weights: [f32; 3]) -> u64 {
        let block = &self.blocks[block];
        if mask.count_ones() > FEW_NODES {
            return least_of_many(block, mask, weights);
        }
        let scored = nodes_in(0, mask).map(|lane| (block.score(lane.index(), weights), 1 << lane.0));
        let least = scored.fold((f32::INFINITY, 0), |(least, lanes), (score, lane)| {
            (least.min(score), if score <= least { lane } else { 0 } | if score >= least { lanes } else { 0 })
        });
        least.1
    }

    /// The first resource that one node lacks for `demand`, and how much of it.
    #[inline]
    pub fn shortfall(&self, demand: &Amounts, node: NodeId) -> Option<(Resource, i64)> {
        let (block, lane) = locate(node);
        let mut lacking = None;
        self.test(demand, block, |kind, column, asked| {
            if column.0[lane] < asked {
                lacking = Some((kind, asked - column.0[lane]));
            }
            lacking.is_none()
        });
        lacking.map(|(kind, missing)| (kind.into(), missing))
    }
}

/// A [`Resource`] that borrows its name, so that naming it costs nothing until a test fails.
#[derive(Clone, Copy)]
enum Kind<'a> {
    Cpu,
    Memory,
    Gpu,
    Named(&'a Name),
}

impl From<Kind<'_>> for Resource {
    fn from(kind: Kind<'_>) -> Self {
        match kind {
            Kind::Cpu => Self::Cpu,
            Kind::Memory => Self::Memory,
            Kind::Gpu => Self::Gpu,
            Kind::Named(name) => Self::Named(name.clone()),
        }
    }
}

/// Compiled once per instruction set; the best that the processor has is chosen at run time.
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2", "x86_64+sse4.2"))]
fn at_least(free: &[i64; BLOCK], asked: i64) -> u64 {
    let mut mask = 0;
    for (lane, free) in free.iter().enumerate() {
        mask |= u64::from(*free >= asked) << lane;
    }
    mask
}

#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2", "x86_64+sse4.2"))]
fn least_of_many(block: &Block, mask: u64, weights: [f32; 3]) -> u64 {
    // As integers that are in the same order, since the least of those can be found in parallel.
    let mut keys = [0; BLOCK];
    for (lane, key) in keys.iter_mut().enumerate() {
        let bits = block.score(lane, weights).to_bits() as i32;
        *key = if mask >> lane & 1 == 1 { bits ^ (bits >> 31 & i32::MAX) } else { i32::MAX };
    }
    let (least, mut lanes) = (keys.iter().copied().fold(i32::MAX, i32::min), 0);
    for (lane, key) in keys.iter().enumerate() {
        lanes |= u64::from(*key == least) << lane;
    }
    lanes & mask
}
