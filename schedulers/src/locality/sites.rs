//! Where the input of a stage's waiting tasks lies, indexed so that it can be laid over the nodes with room.

use std::collections::BTreeMap;

use ohm_cellstate::{
    Amounts, BLOCK, Charge, Input, Job, Name, NodeId, Room, Span, Stage, StageIndex, TaskIndex, nodes_in,
};
use rustc_hash::FxHashMap;

use super::routes::to_output;
use super::{Distance, Site, listed_input};

/// A node or a rack.
pub(crate) type Place = u32;

/// Nodes, as a mask for each block that has any.
#[derive(Clone, Debug, Default)]
pub(super) struct NodeSet(BTreeMap<usize, u64>);

impl NodeSet {
    fn insert(&mut self, node: NodeId) {
        *self.0.entry(node.index() / BLOCK).or_default() |= 1 << (node.index() % BLOCK);
    }

    pub(super) fn insert_all(&mut self, other: &Self) {
        other.0.iter().for_each(|(block, mask)| *self.0.entry(*block).or_default() |= mask);
    }

    pub(super) fn remove(&mut self, node: NodeId) {
        let block = node.index() / BLOCK;
        if *self.0.entry(block).and_modify(|mask| *mask &= !(1 << (node.index() % BLOCK))).or_default() == 0 {
            self.0.remove(&block);
        }
    }

    pub(super) fn len(&self) -> usize {
        self.0.values().map(|mask| mask.count_ones() as usize).sum()
    }

    /// Those that have the amounts free, from the one after `last` and round again.
    pub(super) fn fitting(
        &self,
        room: &Room,
        demand: &Amounts,
        last: NodeId,
    ) -> impl Iterator<Item = NodeId> {
        let (start, later) = (last.index() / BLOCK, !1u64 << (last.index() % BLOCK));
        let part = move |side: u64| {
            move |(block, mask): (&usize, &u64)| (*block, if *block == start { mask & side } else { *mask })
        };
        let blocks = self.0.range(start..).map(part(later)).chain(self.0.range(..=start).map(part(!later)));
        blocks.flat_map(move |(block, mask)| nodes_in(block, mask & room.fitting(demand, block)))
    }
}

/// Nodes that name no rack are all in one.
#[derive(Debug)]
pub(crate) struct Map {
    pub(super) ids: FxHashMap<Name, NodeId>,
    pub(super) rack_of: Vec<Place>,
    pub(super) racks: Vec<NodeSet>,
}

impl Map {
    pub(super) fn of(room: &Room) -> Self {
        let mut map =
            Self { ids: FxHashMap::default(), rack_of: vec![0; room.node_slots()], racks: Vec::new() };
        let mut racks = FxHashMap::default();
        for (id, node) in room.nodes() {
            let rack = *racks.entry(&node.spec.rack).or_insert(map.racks.len());
            map.racks.resize_with(map.racks.len().max(rack + 1), NodeSet::default);
            map.racks[rack].insert(id);
            map.rack_of[id.index()] = rack as Place;
            map.ids.insert(node.spec.name.clone(), id);
        }
        map
    }

    pub(super) fn copies(&self, input: &Input) -> impl Iterator<Item = NodeId> {
        input.nodes.iter().filter_map(|name| self.ids.get(name).copied())
    }

    /// Of all nodes.
    pub(super) fn part(&self, nodes: usize) -> f64 {
        nodes as f64 / self.ids.len().max(1) as f64
    }

    /// The nodes of a rack that have the amounts free.
    pub(crate) fn fitting(&self, rack: Place, room: &Room, demand: &Amounts) -> impl Iterator<Item = NodeId> {
        self.racks[rack as usize].fitting(room, demand, NodeId(u32::MAX))
    }

    /// Room on a node, or on the next in a rack after `last`. Anywhere is for the chooser.
    pub(super) fn admit_at(
        &self,
        (site, last): (Site, NodeId),
        room: &Room,
        demand: &Amounts,
        admit: impl Fn(NodeId) -> Option<Charge>,
    ) -> Option<Charge> {
        match site {
            Site::Node(node) => admit(node),
            Site::Rack(rack) => self.racks.get(rack as usize)?.fitting(room, demand, last).find_map(admit),
            Site::Anywhere => None,
        }
    }

    pub(super) fn place(&self, node: NodeId, distance: Distance) -> Place {
        if distance == Distance::Node { node.0 } else { self.rack_of[node.index()] }
    }
}

/// The nodes within one distance of some waiting task's input.
#[derive(Debug, Default)]
pub(super) struct Reach {
    pub nodes: NodeSet,
    /// If each has an input of its own. A task is taken off a list only when it is found there not to wait.
    pub tasks: FxHashMap<Place, Vec<TaskIndex>>,
}

#[derive(Debug, Default)]
pub(super) struct Sites {
    /// For the output of parents, the best first.
    pub output: Vec<(Site, Span)>,
    /// If another stage comes after it, the rack that has the input of most of its tasks.
    pub home: Option<Place>,
    /// On the node, and in the rack.
    pub reaches: [Reach; 2],
    /// So that its tasks spread over the nodes with their input, and leave others' input within reach.
    pub last: NodeId,
}

impl Sites {
    pub(super) fn of(job: &Job, stage: StageIndex, map: &Map) -> Self {
        let (mut sites, own) = (Self::default(), job.stage(stage));
        if has_inputs_of_their_own(own) {
            Vec::from_iter(own.waiting.iter())
                .into_iter()
                .rev()
                .for_each(|task| sites.add_task(own, task, map));
            let has_reader = job.stages.iter().any(|other| other.spec.after.contains(&stage));
            let racks = sites.reaches[1].tasks.iter().filter(|_| has_reader);
            let distinct = |tasks: &[TaskIndex]| tasks.chunk_by(PartialEq::eq).count();
            sites.home = racks.map(|(rack, tasks)| (distinct(tasks), *rack)).max().map(|(_, rack)| rack);
            return sites;
        }
        let Some(input) = listed_input(own) else {
            return Self { output: to_output(job, stage, map), ..sites };
        };
        for node in map.copies(input) {
            sites.reaches[0].nodes.insert(node);
            sites.reaches[1].nodes.insert_all(&map.racks[map.rack_of[node.index()] as usize]);
        }
        sites
    }

    pub(super) fn add_task(&mut self, stage: &Stage, task: TaskIndex, map: &Map) {
        let [on_node, in_rack] = &mut self.reaches;
        for node in stage.spec.input(task).into_iter().flat_map(|input| map.copies(input)) {
            on_node.nodes.insert(node);
            on_node.tasks.entry(node.0).or_default().push(task);
            let rack = map.rack_of[node.index()];
            let tasks = in_rack.tasks.entry(rack).or_default();
            if tasks.is_empty() {
                in_rack.nodes.insert_all(&map.racks[rack as usize]);
            }
            tasks.push(task);
        }
    }
}

pub(crate) fn has_inputs_of_their_own(stage: &Stage) -> bool {
    stage.spec.inputs.as_ref().is_some_and(|inputs| inputs.len() > 1)
}
