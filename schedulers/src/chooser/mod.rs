//! The choice of node: pack, spread, random or score, in the thread's home range first.

mod score;
mod search;

use std::collections::VecDeque;
use std::ops::Range;

use ohm_cellstate::limits::MAX_FALLBACKS;
use ohm_cellstate::{Amounts, Ask, BLOCK, Charge, Fallbacks, NodeId, Profile, Room, ShapeId, nodes_in};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use self::score::Scores;
use self::search::Search;
use crate::territory::Territory;
use crate::{Placement, Seating};

/// How many rounds of freed blocks are remembered. A shape that was not used for longer starts afresh.
const REMEMBERED_ROUNDS: usize = 32;
/// `random` draws this often before it counts the nodes that fit.
const BLIND_DRAWS: usize = 8;
const FALLBACKS_PER_BLOCK: usize = 4;
/// A hold's nodes are the emptiest of this many times as many that could take the task.
const HOLD_SAMPLE: usize = 8;
/// In a large cell, where room soon comes free elsewhere too, they are fewer, and so quicker to plan.
const HOLD_NODES: [usize; 2] = [128, 8];
const LARGE_CELL: usize = 2048;

type Bits = Vec<u64>;

/// What is known about where one shape fits. It is what makes a search cost as much as has changed.
#[derive(Clone, Debug, Default)]
struct Leads {
    /// A bit for each block that may have room; cleared when a look finds none.
    blocks: Bits,
    /// For a choosy shape, the eligible nodes of each block that has been looked at.
    eligible: Vec<Option<u64>>,
    generation: u64,
    node_epoch: u64,
    /// Where `pack` last put one in this generation, and the nodes that were as tight.
    tightest: Ties,
    /// How many homes, in the thread's order, this generation has found full.
    full_homes: usize,
}

/// What decides whether a node will do for the task in hand.
pub(crate) struct Gate<'a> {
    pub room: &'a Room,
    pub ask: &'a Ask,
    pub avoid: &'a [NodeId],
    pub heeds_load: bool,
}

impl Gate<'_> {
    #[inline(always)]
    pub fn admit(&self, node: NodeId) -> Option<Charge> {
        let is_avoided = !self.avoid.is_empty() && self.avoid.contains(&node);
        if is_avoided || self.heeds_load && !self.room.is_within_offer(self.ask.shape, node) {
            None
        } else {
            self.room.admit(self.ask, node)
        }
    }
}

/// Nodes of one block that are equally good. An owner takes the first of them, and a visitor the last.
#[derive(Clone, Copy, Debug, Default)]
struct Ties {
    block: usize,
    mask: u64,
    is_visit: bool,
}

impl Ties {
    #[inline(always)]
    fn first_lane(&self) -> u32 {
        if self.is_visit { self.mask.ilog2() } else { self.mask.trailing_zeros() }
    }

    /// A task of another shape may have left some other node tighter than the rest.
    fn keep_first(&mut self) {
        if self.mask != 0 {
            self.mask = 1 << self.first_lane();
        }
    }

    /// Drops those that are refused.
    #[inline(always)]
    fn first_admitted(&mut self, gate: &Gate<'_>) -> Option<Charge> {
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

#[derive(Debug)]
pub(crate) struct Chooser {
    placement: Placement,
    territory: Territory,
    rng: ChaCha8Rng,
    leads: Vec<Leads>,
    /// The blocks where room was freed in each recent generation; the last is still being filled.
    freed: VecDeque<Bits>,
    generation: u64,
    /// Raised whenever a node's description or status changes.
    node_epoch: u64,
    /// What one unit of free CPU, memory and GPU adds to a node's emptiness.
    weights: [f32; 3],
    last_packed: Option<ShapeId>,
    cursor: usize,
    /// What [`Chooser::has_room_for`] was last asked, and what it knows.
    least: (Amounts, Leads),
    scores: Scores,
    /// If it may choose only some nodes, a mask of them for each block.
    pub among: Option<Bits>,
}

impl Chooser {
    pub fn new(seating: &Seating) -> Self {
        let mut rng = ChaCha8Rng::seed_from_u64(seating.seed);
        rng.set_stream(seating.home as u64);
        Self {
            placement: seating.spec.placement(),
            territory: Territory::of(seating),
            rng,
            leads: Vec::new(),
            freed: VecDeque::from([Bits::new()]),
            generation: 1,
            node_epoch: 1,
            weights: [0.0; 3],
            last_packed: None,
            cursor: 0,
            least: Default::default(),
            scores: Scores::default(),
            among: None,
        }
    }

    pub fn node_epoch(&self) -> u64 {
        self.node_epoch
    }

    #[inline]
    pub fn note_freed(&mut self, nodes: impl IntoIterator<Item = NodeId>) {
        let freed = self.freed.back_mut().expect("there is always an open generation");
        for node in nodes {
            let (word, bit) = (node.index() / BLOCK / 64, node.index() / BLOCK % 64);
            if word >= freed.len() {
                freed.resize(word + 1, 0);
            }
            freed[word] |= 1 << bit;
        }
    }

    /// Forgets everything that it knows about the nodes.
    pub fn note_nodes_changed(&mut self) {
        self.node_epoch += 1;
    }

    /// Makes every shape look at every block again.
    pub fn doubt_leads(&mut self) {
        self.generation += REMEMBERED_ROUNDS as u64 + 1;
    }

    pub fn note_shape_changed(&mut self, shape: ShapeId) {
        if let Some(leads) = self.leads.get_mut(shape.index()) {
            *leads = Leads::default();
        }
    }

    /// Makes what has been noted as freed count in the searches that follow.
    pub fn refresh(&mut self, room: &Room) {
        self.generation += 1;
        let mut open = if self.freed.len() > REMEMBERED_ROUNDS { self.freed.pop_front() } else { None }
            .unwrap_or_default();
        open.fill(0);
        self.freed.push_back(open);
        self.territory.resize(room.node_slots());
        let total = room.ledger().capacity();
        self.weights = [total.cpu.0, total.memory.0, total.gpu.0].map(|total| 1.0 / total.max(1) as f32);
    }

    /// Whether some node has the room, leaving aside holds and rules that span nodes.
    pub fn may_fit(&mut self, room: &Room, shape: ShapeId) -> bool {
        let mut search = self.search(room, shape);
        search.next_block(0..room.node_slots()).is_some()
    }

    /// The same for so many tasks at once.
    pub fn may_fit_all(&mut self, room: &Room, shape: ShapeId, tasks: u32) -> bool {
        let (mut search, mut range, mut slots) = (self.search(room, shape), 0..room.node_slots(), 0u64);
        while slots < tasks.into()
            && let Some((block, mask)) = search.next_block(range.clone())
        {
            let enough = u64::from(tasks) <= slots + u64::from(mask.count_ones());
            let on_each = nodes_in(block, mask).map(|node| {
                u64::from(room.usable(node, &room.shape(shape).demand).holds(&room.shape(shape).demand))
            });
            slots += if enough { tasks.into() } else { on_each.sum::<u64>() };
            range.start = (block + 1) * BLOCK;
        }
        slots >= tasks.into()
    }

    /// Whether any node that takes work has these amounts free.
    pub fn has_room_for(&mut self, room: &Room, amounts: &Amounts) -> bool {
        let (known_for, leads) = &mut self.least;
        if !amounts.covers(known_for) {
            *leads = Leads::default();
        }
        known_for.clone_from(amounts);
        leads.update(room, &self.freed, self.generation, self.node_epoch);
        leads.blocks.iter_mut().enumerate().any(|(word, bits)| {
            nodes_in(word, *bits & within(word, &(0..room.blocks()))).map(NodeId::index).any(|block| {
                let has_room = room.fitting(amounts, block) != 0;
                *bits &= !(u64::from(!has_room) << (block % 64));
                has_room
            })
        })
    }

    /// Whether it keeps within what nodes offer under their load.
    #[inline]
    pub fn heeds_load(&self) -> bool {
        self.placement == Placement::Score
    }

    #[inline(always)]
    pub fn choose(&mut self, gate: &Gate<'_>, profile: Option<Profile>) -> Option<Charge> {
        let Gate { room, ask, .. } = *gate;
        match self.placement {
            Placement::Pack => {
                let is_after_another = self.last_packed.replace(ask.shape) != Some(ask.shape);
                let mut search = self.search(room, ask.shape);
                if is_after_another {
                    search.leads.tightest.keep_first();
                }
                search.pack(gate)
            }
            Placement::Spread => {
                self.cursor += BLOCK;
                let cursor = self.cursor;
                self.search(room, ask.shape).spread(cursor, gate)
            }
            Placement::Score => {
                let mut scores = std::mem::take(&mut self.scores);
                let charge = scores.choose(&mut self.search(room, ask.shape), profile, gate);
                self.scores = scores;
                charge
            }
            Placement::Random => {
                let home = self.territory.ranges()[0].clone();
                let all = 0..room.node_slots();
                let elsewhere = (home != all).then_some(all);
                [home].into_iter().chain(elsewhere).find_map(|range| self.draw(room, ask.shape, range, gate))
            }
        }
    }

    /// Uniform among the admitted nodes of the range.
    fn draw(
        &mut self,
        room: &Room,
        shape: ShapeId,
        mut range: Range<usize>,
        gate: &Gate<'_>,
    ) -> Option<Charge> {
        let draws = if range.is_empty() { 0 } else { BLIND_DRAWS };
        let drawn = (0..draws).map(|_| self.rng.random_range(range.clone()));
        let mut drawn =
            drawn.filter(|node| allowed(self.among.as_deref(), node / BLOCK) >> (node % BLOCK) & 1 == 1);
        if let Some(charge) = drawn.find_map(|node| gate.admit(NodeId::from_index(node))) {
            return Some(charge);
        }
        let (mut search, mut nodes) = (self.search(room, shape), Vec::new());
        while let Some((block, mask)) = search.next_block(range.clone()) {
            nodes.extend(nodes_in(block, mask));
            range.start = (block + 1) * BLOCK;
        }
        std::iter::from_fn(|| {
            (!nodes.is_empty()).then(|| nodes.swap_remove(self.rng.random_range(0..nodes.len())))
        })
        .find_map(|node| gate.admit(node))
    }

    /// Nodes with room to spare, a few from each block, so that one rival is unlikely to have taken them all.
    /// They are from the middle of its free nodes, which neither the owner of a home nor a visitor takes first.
    pub fn fallbacks(&mut self, room: &Room, shape: ShapeId) -> Fallbacks {
        let (mut search, mut nodes) = (self.search(room, shape), Fallbacks::new());
        for mut range in search.homes[search.leads.full_homes..].iter().cloned() {
            while let Some((block, mask)) = search.last_block(range.clone()) {
                let passed = (mask.count_ones() as usize).saturating_sub(FALLBACKS_PER_BLOCK) / 2;
                for node in nodes_in(block, mask)
                    .skip(passed)
                    .take(FALLBACKS_PER_BLOCK.min(MAX_FALLBACKS - nodes.len()))
                {
                    nodes.push(node);
                }
                if nodes.len() == MAX_FALLBACKS {
                    return nodes;
                }
                range.end = block * BLOCK;
            }
        }
        nodes
    }

    /// Where to ask for a hold for so many tasks: the emptiest of a sample of the nodes that could take one.
    pub fn hold_nodes(&mut self, room: &Room, shape: ShapeId, tasks: u32) -> Vec<NodeId> {
        let wanted = HOLD_NODES[usize::from(room.node_slots() > LARGE_CELL)].max(4 * tasks as usize);
        // Each from another place, or all holds would count on the same room.
        let start =
            if room.node_slots() > LARGE_CELL { self.rng.random_range(0..room.node_slots()) } else { 0 };
        let could_hold = |node: &NodeId| room.is_open(*node) && room.could_hold(shape, *node).is_ok();
        let all = || self.territory.ranges().iter().cloned().flatten();
        let nodes = all().skip(start).chain(all().take(start)).map(NodeId::from_index);
        let mut nodes: Vec<_> = nodes.filter(could_hold).take(HOLD_SAMPLE * wanted).collect();
        if nodes.len() > wanted {
            nodes.select_nth_unstable_by(wanted, |a, b| {
                emptiness(room, self.weights, *b).total_cmp(&emptiness(room, self.weights, *a))
            });
            nodes.truncate(wanted);
        }
        nodes
    }

    #[inline(always)]
    fn search<'a>(&'a mut self, room: &'a Room, shape: ShapeId) -> Search<'a> {
        let is_current =
            |leads: &Leads| (leads.generation, leads.node_epoch) == (self.generation, self.node_epoch);
        if !self.leads.get(shape.index()).is_some_and(is_current) {
            self.update_leads(room, shape);
        }
        let leads = &mut self.leads[shape.index()];
        Search {
            room,
            shape,
            leads,
            homes: self.territory.ranges(),
            weights: self.weights,
            among: self.among.as_deref(),
        }
    }

    fn update_leads(&mut self, room: &Room, shape: ShapeId) {
        if shape.index() >= self.leads.len() {
            self.leads.resize(shape.index() + 1, Leads::default());
        }
        self.leads[shape.index()].update(room, &self.freed, self.generation, self.node_epoch);
    }
}

impl Leads {
    fn update(&mut self, room: &Room, freed: &VecDeque<Bits>, generation: u64, node_epoch: u64) {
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

#[inline]
fn emptiness(room: &Room, weights: [f32; 3], node: NodeId) -> f32 {
    let free = room.headroom(node);
    free[0] as f32 * weights[0] + free[1] as f32 * weights[1] + free[2] as f32 * weights[2]
}

#[inline]
fn allowed(among: Option<&[u64]>, block: usize) -> u64 {
    among.map_or(u64::MAX, |masks| masks.get(block).copied().unwrap_or(0))
}

/// The bits of the 64 positions from `64 * word` that lie in `range`.
#[inline]
fn within(word: usize, range: &Range<usize>) -> u64 {
    let below = |position: usize| {
        1u64.checked_shl(position.saturating_sub(word * 64).min(64) as u32).map_or(u64::MAX, |bit| bit - 1)
    };
    below(range.end) & !below(range.start)
}
