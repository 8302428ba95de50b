//! The nodes with GPUs, grouped by what they have free, so that those which are alike are judged once.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use ohm_cellstate::{Amounts, BLOCK, Milli, NodeId, Room, Shape};
use rustc_hash::FxHashMap;

use super::mix::{Class, Constraint};
use super::prices::Prices;
use super::vacancy::{Constraints, Vacancy, WHOLE};
use crate::chooser::masks::{Bits, is_allowed, toggle};

/// Groups that would serve a task much alike are kept together, so a few from each shelf are a fair sample of all.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Label {
    /// The magnitudes of the number of whole GPUs, and of pairs of CPUs.
    whole: Option<u32>,
    cpu: Option<u32>,
    /// The largest part of a GPU, in quarters.
    part: u16,
    /// Nothing runs there. No search should miss such nodes.
    is_idle: bool,
}

impl Label {
    fn of(vacancy: &Vacancy, capacity: &Amounts) -> Self {
        Self {
            whole: vacancy.whole.checked_ilog2(),
            cpu: (vacancy.cpu / Milli::whole(2).0).checked_ilog2(),
            part: vacancy.parts.last().map_or(0, |part| 4 * part / WHOLE),
            is_idle: (vacancy.cpu, vacancy.gpu().into()) == (capacity.cpu.0, capacity.gpu.0),
        }
    }
}

/// Names a group for as long as it has nodes, and never another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct GroupId {
    shelf: usize,
    serial: u64,
}

#[derive(Debug)]
pub(super) struct Group {
    pub vacancy: Vacancy,
    pub worth: f32,
    pub is_idle: bool,
    pub nodes: BTreeSet<NodeId>,
}

#[derive(Clone, Copy, Debug, Default)]
struct Record {
    /// None for a node that takes no work, or has no GPUs.
    group: Option<GroupId>,
    /// None until its description has been looked at.
    meets: Option<Constraints>,
    is_touched: bool,
}

#[derive(Debug, Default)]
pub(super) struct Catalog {
    /// Those of its chooser.
    among: Option<Bits>,
    shelves: Vec<BTreeMap<u64, Group>>,
    /// The serial of the last group to be put on each.
    newest: Vec<u64>,
    labels: FxHashMap<Label, usize>,
    ids: FxHashMap<(usize, Vacancy), GroupId>,
    next_serial: u64,
    records: Vec<Record>,
    /// Nodes that may be in the wrong group.
    touched: Vec<NodeId>,
    /// A mask for each block.
    without_gpus: Vec<u64>,
    grouped: usize,
    /// Those that groups are told apart by, each with a shape that has it.
    constraints: Vec<(Constraint, Arc<Shape>)>,
    prices: Prices,
}

impl Catalog {
    pub fn among(among: Option<Bits>) -> Self {
        Self { among, ..Self::default() }
    }

    pub fn toggle(&mut self, node: NodeId) {
        toggle(&mut self.among, node);
        self.doubt(node);
    }

    pub fn prices(&self) -> &Prices {
        &self.prices
    }

    /// How many nodes are in its groups.
    pub fn nodes(&self) -> usize {
        self.grouped
    }

    pub fn without_gpus(&self) -> &[u64] {
        &self.without_gpus
    }

    pub fn group(&self, id: GroupId) -> Option<&Group> {
        self.shelves[id.shelf].get(&id.serial)
    }

    /// It grows with each new group.
    pub fn next_serial(&self) -> u64 {
        self.next_serial
    }

    /// For each shelf, the groups that have been formed from `serial` on, the newest first.
    pub fn since(&self, serial: u64) -> impl Iterator<Item = impl Iterator<Item = (GroupId, &Group)>> {
        self.newest.iter().enumerate().filter(move |(_, newest)| **newest >= serial).map(move |(shelf, _)| {
            let new = self.shelves[shelf].iter().rev().take_while(move |(own, _)| **own >= serial);
            new.map(move |(serial, group)| (GroupId { shelf, serial: *serial }, group))
        })
    }

    /// None if nodes of one group may differ in meeting it.
    pub fn bit_of(&self, constraint: Constraint) -> Option<Constraints> {
        self.constraints.iter().position(|(own, _)| *own == constraint).map(|at| 1 << at)
    }

    pub fn vacancy(&self, room: &Room, node: NodeId) -> Vacancy {
        Vacancy::of(room, node, self.records[node.index()].meets.unwrap_or(0))
    }

    /// The node's free room may have changed.
    #[inline]
    pub fn touch(&mut self, node: NodeId) {
        if let Some(record) = self.records.get_mut(node.index())
            && record.group.is_some()
            && !std::mem::replace(&mut record.is_touched, true)
        {
            self.touched.push(node);
        }
    }

    /// Its description or status may have too.
    pub fn doubt(&mut self, node: NodeId) {
        if let Some(record) = self.records.get_mut(node.index()) {
            record.meets = None;
            if !std::mem::replace(&mut record.is_touched, true) {
                self.touched.push(node);
            }
        }
    }

    pub fn doubt_all(&mut self) {
        (0..self.records.len()).for_each(|node| self.doubt(NodeId::from_index(node)));
    }

    /// Takes in new and touched nodes, and says how many have changed their group.
    #[inline]
    pub fn update(&mut self, room: &Room) -> usize {
        if self.records.len() < room.node_slots() {
            self.touched.extend((self.records.len()..room.node_slots()).map(NodeId::from_index));
            self.records.resize(room.node_slots(), Record::default());
            self.without_gpus.resize(room.blocks(), 0);
        }
        let mut moved = 0;
        while let Some(node) = self.touched.pop() {
            moved += usize::from(self.regroup(room, node));
        }
        moved
    }

    /// Says whether the node was in the wrong group.
    pub fn regroup(&mut self, room: &Room, node: NodeId) -> bool {
        let (spec, record) = (&room.node(node).spec, &mut self.records[node.index()]);
        let is_own = is_allowed(self.among.as_deref(), node);
        let has_gpus = is_own && spec.capacity.gpu.0 > 0;
        record.is_touched = false;
        if record.meets.is_none() {
            let is_met = |shape: &Shape| has_gpus && shape.selects(spec) && shape.tolerates(spec);
            let met = self.constraints.iter().enumerate().filter(|(_, (_, shape))| is_met(shape));
            record.meets = Some(met.map(|(at, _)| 1 << at).sum());
            let (mask, lane) = (&mut self.without_gpus[node.index() / BLOCK], node.index() % BLOCK);
            *mask = *mask & !(1 << lane) | u64::from(is_own && !has_gpus) << lane;
        }
        let old = record.group;
        let vacancy = (has_gpus && room.is_open(node)).then(|| self.vacancy(room, node));
        if old.and_then(|old| self.group(old)).map(|group| &group.vacancy) == vacancy.as_ref() {
            return false;
        }
        old.into_iter().for_each(|old| self.leave(old, node));
        self.records[node.index()].group =
            vacancy.map(|vacancy| self.enter(Label::of(&vacancy, &spec.capacity), vacancy, node));
        true
    }

    fn leave(&mut self, id: GroupId, node: NodeId) {
        let shelf = &mut self.shelves[id.shelf];
        let nodes = &mut shelf.get_mut(&id.serial).expect("a group lasts while it has nodes").nodes;
        nodes.remove(&node);
        self.grouped -= 1;
        if nodes.is_empty()
            && let Some(group) = shelf.remove(&id.serial)
        {
            self.ids.remove(&(id.shelf, group.vacancy));
        }
    }

    fn enter(&mut self, label: Label, vacancy: Vacancy, node: NodeId) -> GroupId {
        let shelf = *self.labels.entry(label).or_insert_with(|| {
            self.shelves.push(BTreeMap::new());
            self.newest.push(0);
            self.shelves.len() - 1
        });
        let groups = &mut self.shelves[shelf];
        self.grouped += 1;
        match self.ids.entry((shelf, vacancy)) {
            Entry::Occupied(id) => {
                groups.entry(id.get().serial).and_modify(|group| _ = group.nodes.insert(node));
                *id.get()
            }
            Entry::Vacant(unknown) => {
                let (serial, vacancy) = (self.next_serial, unknown.key().1.clone());
                (self.newest[shelf], self.next_serial) = (serial, serial + 1);
                groups.insert(
                    serial,
                    Group {
                        worth: self.prices.worth(&vacancy),
                        is_idle: label.is_idle,
                        vacancy,
                        nodes: [node].into(),
                    },
                );
                *unknown.insert(GroupId { shelf, serial })
            }
        }
    }

    /// Works out what each group is worth to these classes, of which the weightiest come first.
    pub fn reprice(&mut self, room: &Room, classes: &[Class]) {
        self.tell_apart_by(classes);
        self.update(room);
        let priced = classes.iter().filter_map(|class| Some((class, self.bit_of(class.constraint)?)));
        let groups = self.shelves.iter().flat_map(BTreeMap::values);
        self.prices =
            Prices::new(&Vec::from_iter(priced), groups.map(|group| (&group.vacancy, group.nodes.len())));
        for group in self.shelves.iter_mut().flat_map(BTreeMap::values_mut) {
            group.worth = self.prices.worth(&group.vacancy);
        }
    }

    /// Old constraints stay until a new one is needed, since that costs a look at every node with GPUs.
    fn tell_apart_by(&mut self, classes: &[Class]) {
        let plain = Arc::new(Shape::default());
        let mut wanted = vec![(Constraint::of(&plain), plain)];
        for class in classes {
            if wanted.iter().all(|(own, _)| *own != class.constraint) {
                wanted.push((class.constraint, class.example.clone()));
            }
        }
        wanted.truncate(Constraints::BITS as usize);
        if wanted.iter().any(|(constraint, _)| self.bit_of(*constraint).is_none()) {
            self.constraints = wanted;
            let groups = self.shelves.iter().flat_map(BTreeMap::values);
            let nodes = Vec::from_iter(groups.flat_map(|group| group.nodes.iter().copied()));
            nodes.into_iter().for_each(|node| self.doubt(node));
        }
    }
}
