//! The choice of node: pack, spread, random or score, in the thread's home range first.

mod gpu;
mod leads;
mod liking;
mod masks;
mod score;
mod search;

use std::collections::VecDeque;
use std::ops::Range;

use ohm_cellstate::limits::MAX_FALLBACKS;
use ohm_cellstate::{
    Amounts, Ask, BLOCK, Change, Charge, Fallbacks, NodeId, Profile, Room, Scope, ShapeId, SpanRule, State,
    nodes_in,
};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use self::gpu::GpuPacker;
use self::leads::{Leads, Ties};
use self::masks::{Bits, is_allowed, toggle, within};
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

/// Where it looks among some of the nodes, and for each shape what it has found there.
#[derive(Debug)]
struct Part {
    territory: Territory,
    leads: Vec<Leads>,
}

#[derive(Debug)]
pub(crate) struct Chooser {
    placement: Placement,
    scope: Scope,
    /// In a cell with GPUs `pack` divides those evenly, and keeps a second part for the nodes without any.
    parts: [Part; 2],
    /// The node epoch at which it last did.
    divided_at: Option<u64>,
    rng: ChaCha8Rng,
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
    among: Option<Bits>,
    /// Only for `pack`, in a cell with GPUs.
    gpus: Option<Box<GpuPacker>>,
}

impl Chooser {
    pub fn new(seating: &Seating) -> Self {
        let mut rng = ChaCha8Rng::seed_from_u64(seating.seed);
        rng.set_stream(seating.home as u64);
        Self {
            placement: seating.spec.placement(),
            scope: seating.scope(),
            parts: std::array::from_fn(|_| Part { territory: Territory::of(seating), leads: Vec::new() }),
            divided_at: None,
            rng,
            freed: VecDeque::from([Bits::new()]),
            generation: 1,
            node_epoch: 1,
            weights: [0.0; 3],
            last_packed: None,
            cursor: 0,
            least: Default::default(),
            scores: Scores::default(),
            among: None,
            gpus: None,
        }
    }

    /// One that chooses only among the nodes that are [toggled](Chooser::toggle) in.
    pub fn among_none(seating: &Seating) -> Self {
        Self { among: Some(Bits::new()), ..Self::new(seating) }
    }

    pub fn toggle(&mut self, node: NodeId) {
        toggle(&mut self.among, node);
        self.gpus.iter_mut().for_each(|gpus| gpus.toggle(node));
    }

    pub fn toggled(&self) -> impl Iterator<Item = NodeId> {
        self.among.iter().flatten().enumerate().flat_map(|(block, mask)| nodes_in(block, *mask))
    }

    pub fn node_epoch(&self) -> u64 {
        self.node_epoch
    }

    /// Sees each run of changes, before it is applied to `state`. A thread learns from them even if it has no rounds.
    #[inline(always)]
    pub fn observe(&mut self, run: &[Change], state: &State) {
        if let Some(gpus) = self.packer_for(state.room()) {
            gpus.observe(run, state);
        }
    }

    /// There is one from the first time that the cell has GPUs.
    #[inline(always)]
    fn packer_for(&mut self, room: &Room) -> Option<&mut GpuPacker> {
        if room.ledger().capacity().gpu.0 > 0 && self.placement == Placement::Pack && self.gpus.is_none() {
            self.gpus = Some(GpuPacker::new(room, self.scope, self.among.clone()));
        }
        self.gpus.as_deref_mut()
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
            if let Some(gpus) = &mut self.gpus {
                gpus.touch(node);
            }
        }
    }

    /// Forgets where shapes fit.
    pub fn note_nodes_changed(&mut self) {
        self.node_epoch += 1;
    }

    /// Forgets everything that it knows about the nodes, since it may have missed changes.
    pub fn forget_nodes(&mut self) {
        self.note_nodes_changed();
        self.gpus.iter_mut().for_each(|gpus| gpus.doubt_all());
    }

    /// Makes every shape look at every block again.
    pub fn doubt_leads(&mut self) {
        self.generation += REMEMBERED_ROUNDS as u64 + 1;
    }

    pub fn note_shape_changed(&mut self, shape: ShapeId) {
        for leads in self.parts.iter_mut().filter_map(|part| part.leads.get_mut(shape.index())) {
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
        match self.packer_for(room) {
            Some(_) => self.divide_gpus(room),
            None => self.parts[0].territory.resize(room.node_slots()),
        }
        let total = room.ledger().capacity();
        self.weights = total.columns().map(|total| 1.0 / total.max(1) as f32);
    }

    /// Machines of one kind mostly join together, so equal ranges would leave some threads with none of them.
    /// This looks at every node, so it waits until a sixteenth may have changed.
    #[inline(never)]
    fn divide_gpus(&mut self, room: &Room) {
        let [all, without_gpus] = self.parts.each_mut().map(|part| &mut part.territory);
        if self.divided_at.is_none_or(|epoch| 16 * (self.node_epoch - epoch) > room.node_slots() as u64) {
            let gpus =
                || (0..room.node_slots()).map(|node| room.node(NodeId::from_index(node)).spec.capacity.gpu.0);
            all.divide(gpus());
            without_gpus.divide(gpus().map(|gpus| (gpus == 0).into()));
            self.divided_at = Some(self.node_epoch);
        }
        all.extend(room.node_slots());
        without_gpus.extend(room.node_slots());
    }

    /// Whether some node has the room, leaving aside holds and rules that span nodes.
    pub fn may_fit(&mut self, room: &Room, shape: ShapeId) -> bool {
        let mut search = self.search(room, shape).ignoring_rule();
        search.next_block(0..room.node_slots()).is_some()
    }

    /// The same for so many tasks at once.
    pub fn may_fit_all(&mut self, room: &Room, shape: ShapeId, tasks: u32) -> bool {
        let (mut search, mut range, mut slots) =
            (self.search(room, shape).ignoring_rule(), 0..room.node_slots(), 0u64);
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

    /// All the nodes that have the room, unless they are more than `most`.
    pub fn few_fitting(&mut self, room: &Room, shape: ShapeId, most: usize) -> Option<Vec<NodeId>> {
        let nodes = Vec::from_iter(
            self.search(room, shape).ignoring_rule().fitting(0..room.node_slots()).take(most + 1),
        );
        (nodes.len() <= most).then_some(nodes)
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
        let charge = self.choose_by_room(gate, profile)?;
        Some(gate.room.rule().map_or(charge, |rule| self.improve(charge, rule, gate)))
    }

    #[inline(never)]
    fn improve(&mut self, usual: Charge, rule: &dyn SpanRule, gate: &Gate<'_>) -> Charge {
        let sign = if self.placement == Placement::Pack { 1.0 } else { -1.0 };
        self.search(gate.room, gate.ask.shape).improve(usual, rule, sign, gate)
    }

    #[inline(always)]
    fn choose_by_room(&mut self, gate: &Gate<'_>, profile: Option<Profile>) -> Option<Charge> {
        let Gate { room, ask, .. } = *gate;
        match self.placement {
            Placement::Pack if self.gpus.is_some() => self.pack_beside_gpus(gate),
            Placement::Pack => self.pack(gate, None),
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
                let home = self.parts[0].territory.ranges()[0].clone();
                let all = 0..room.node_slots();
                let elsewhere = (home != all).then_some(all);
                [home].into_iter().chain(elsewhere).find_map(|range| self.draw(room, ask.shape, range, gate))
            }
        }
    }

    #[inline(always)]
    fn pack(&mut self, gate: &Gate<'_>, without_gpus: Option<&[u64]>) -> Option<Charge> {
        let is_after_another = self.last_packed.replace(gate.ask.shape) != Some(gate.ask.shape);
        let mut search = self.search_among(gate.room, gate.ask.shape, without_gpus);
        if is_after_another {
            search.leads.tightest.keep_first();
        }
        search.pack(gate)
    }

    /// A task that needs no GPU goes to a node without any, if it can.
    #[inline(never)]
    fn pack_beside_gpus(&mut self, gate: &Gate<'_>) -> Option<Charge> {
        let (mut gpus, room, shape) = (self.gpus.take()?, gate.room, gate.ask.shape);
        let needs_none = room.shape(shape).demand.gpu.0 == 0;
        let charge = needs_none.then(|| self.pack(gate, Some(gpus.nodes_without_gpus(room)?))).flatten();
        let charge = charge.or_else(|| gpus.choose(&mut self.search(room, shape), gate));
        self.gpus = Some(gpus);
        charge
    }

    /// Uniform among the admitted nodes of the range.
    fn draw(&mut self, room: &Room, shape: ShapeId, range: Range<usize>, gate: &Gate<'_>) -> Option<Charge> {
        let draws = if range.is_empty() { 0 } else { BLIND_DRAWS };
        let drawn = (0..draws).map(|_| self.rng.random_range(range.clone()));
        let mut drawn = drawn.map(NodeId::from_index).filter(|node| is_allowed(self.among.as_deref(), *node));
        if let Some(charge) = drawn.find_map(|node| gate.admit(node)) {
            return Some(charge);
        }
        let mut nodes = Vec::from_iter(self.search(room, shape).fitting(range));
        std::iter::from_fn(|| {
            (!nodes.is_empty()).then(|| nodes.swap_remove(self.rng.random_range(0..nodes.len())))
        })
        .find_map(|node| gate.admit(node))
    }

    /// Nodes with room to spare, a few from each block, so that one rival is unlikely to have taken them all.
    /// They are from the middle of its free nodes, which neither the owner of a home nor a visitor takes first.
    pub fn fallbacks(&mut self, room: &Room, shape: ShapeId) -> Fallbacks {
        let (mut search, mut nodes) = (self.search(room, shape), Fallbacks::new());
        for mut range in search.territory.ranges()[search.leads.full_homes..].iter().cloned() {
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
        // Room is no use where the rule says no. A gang's first tasks may change what it says to the rest.
        let is_allowed = |node| tasks > 1 || room.rule().is_none_or(|rule| rule.admits(shape, node).is_ok());
        let could_hold =
            |node: &NodeId| room.is_open(*node) && room.could_hold(shape, *node).is_ok() && is_allowed(*node);
        let all = || self.parts[0].territory.ranges().iter().cloned().flatten();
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
        self.search_among(room, shape, None)
    }

    #[inline(always)]
    fn search_among<'a>(
        &'a mut self,
        room: &'a Room,
        shape: ShapeId,
        without_gpus: Option<&'a [u64]>,
    ) -> Search<'a> {
        let part = usize::from(without_gpus.is_some());
        let is_current =
            |leads: &Leads| (leads.generation, leads.node_epoch) == (self.generation, self.node_epoch);
        if !self.parts[part].leads.get(shape.index()).is_some_and(is_current) {
            self.update_leads(room, shape, part);
        }
        let Part { territory, leads } = &mut self.parts[part];
        let leads = &mut leads[shape.index()];
        room.rule().into_iter().for_each(|rule| leads.heed(rule.relief(shape)));
        Search {
            room,
            rule: room.rule(),
            shape,
            leads,
            territory,
            among: without_gpus.or(self.among.as_deref()),
            weights: self.weights,
        }
    }

    fn update_leads(&mut self, room: &Room, shape: ShapeId, part: usize) {
        let leads = &mut self.parts[part].leads;
        if shape.index() >= leads.len() {
            leads.resize(shape.index() + 1, Leads::default());
        }
        leads[shape.index()].update(room, &self.freed, self.generation, self.node_epoch);
    }
}

#[inline]
fn emptiness(room: &Room, weights: [f32; 3], node: NodeId) -> f32 {
    let free = room.headroom(node);
    free[0] as f32 * weights[0] + free[1] as f32 * weights[1] + free[2] as f32 * weights[2]
}
