//! Placing tasks near their input, and how long it pays to wait for that (delay scheduling; Zaharia et al., EuroSys 2010).

use std::cmp::Reverse;
use std::collections::BTreeMap;

use ohm_cellstate::{
    Amounts, BLOCK, Bytes, Change, Charge, Fate, Input, Job, Name, NodeId, Room, Span, Stage, StageId,
    StageIndex, State, TaskId, TaskIndex, Time, nodes_in,
};
use rustc_hash::{FxHashMap, FxHashSet};

const LONGEST_WAIT: Span = Span::from_secs(10);
/// How often room comes free is averaged over about this long.
const RATE_WINDOW: Span = Span::from_secs(30);
/// A stage that has started tasks, and for this many rounds has had no use for far room, has had all that it waited for.
const CONTENT_AFTER_ROUNDS: u64 = 8;
const INPUTS_SAMPLED: usize = 256;
/// Of the nodes that have its parents' output, a stage prefers this many.
const OUTPUT_NODES: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Distance {
    Node,
    Rack,
    Anywhere,
}

/// A node or a rack.
type Place = u32;

/// Nodes, as a mask for each block that has any.
#[derive(Clone, Debug, Default)]
struct NodeSet(BTreeMap<usize, u64>);

impl NodeSet {
    fn insert(&mut self, node: NodeId) {
        *self.0.entry(node.index() / BLOCK).or_default() |= 1 << (node.index() % BLOCK);
    }

    fn insert_all(&mut self, other: &Self) {
        other.0.iter().for_each(|(block, mask)| *self.0.entry(*block).or_default() |= mask);
    }

    fn remove(&mut self, node: NodeId) {
        let block = node.index() / BLOCK;
        if *self.0.entry(block).and_modify(|mask| *mask &= !(1 << (node.index() % BLOCK))).or_default() == 0 {
            self.0.remove(&block);
        }
    }

    fn len(&self) -> usize {
        self.0.values().map(|mask| mask.count_ones() as usize).sum()
    }

    /// Those that have the amounts free, from the one after `last` and round again.
    fn fitting(&self, room: &Room, demand: &Amounts, last: NodeId) -> impl Iterator<Item = NodeId> {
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
struct Map {
    ids: FxHashMap<Name, NodeId>,
    rack_of: Vec<Place>,
    racks: Vec<NodeSet>,
}

impl Map {
    fn of(room: &Room) -> Self {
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

    fn copies(&self, input: &Input) -> impl Iterator<Item = NodeId> {
        input.nodes.iter().filter_map(|name| self.ids.get(name).copied())
    }

    fn place(&self, node: NodeId, distance: Distance) -> Place {
        if distance == Distance::Node { node.0 } else { self.rack_of[node.index()] }
    }
}

/// The nodes within one distance of some waiting task's input.
#[derive(Debug, Default)]
struct Reach {
    nodes: NodeSet,
    /// If each has an input of its own. A task is taken off a list only when it is found there not to wait.
    tasks: FxHashMap<Place, Vec<TaskIndex>>,
}

#[derive(Debug, Default)]
struct Sites {
    /// For the output of parents, the best first.
    preferred: Vec<NodeId>,
    /// On the node, and in the rack.
    reaches: [Reach; 2],
    /// So that its tasks spread over the nodes with their input, and leave others' input within reach.
    last: NodeId,
}

impl Sites {
    fn of(job: &Job, stage: StageIndex, map: &Map) -> Self {
        let (mut sites, own) = (Self::default(), job.stage(stage));
        if has_inputs_of_their_own(own) {
            Vec::from_iter(own.waiting.iter())
                .into_iter()
                .rev()
                .for_each(|task| sites.add_task(own, task, map));
            return sites;
        }
        let mut nodes = Vec::from_iter(listed_input(own).into_iter().flat_map(|input| map.copies(input)));
        if listed_input(own).is_none() {
            sites.preferred = by_output(job, stage, map);
            nodes.extend(sites.preferred.first());
        }
        for node in nodes {
            sites.reaches[0].nodes.insert(node);
            sites.reaches[1].nodes.insert_all(&map.racks[map.rack_of[node.index()] as usize]);
        }
        sites
    }

    fn add_task(&mut self, stage: &Stage, task: TaskIndex, map: &Map) {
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

/// The nodes with output of a stage's parents, by how little time it would take to fetch the rest to them.
fn by_output(job: &Job, stage: StageIndex, map: &Map) -> Vec<NodeId> {
    let (mut on_node, mut in_rack) = (BTreeMap::<NodeId, i64>::new(), FxHashMap::<Place, i64>::default());
    for (node, tasks) in job.parents_output(stage) {
        *on_node.entry(node).or_default() += i64::from(tasks) << 20;
        *in_rack.entry(map.rack_of[node.index()]).or_default() += i64::from(tasks) << 20;
    }
    let saved = |node: &NodeId| {
        let (here, near) = (on_node[node], in_rack[&map.rack_of[node.index()]]);
        Input::transfer_time(Bytes(here - near), Bytes(near))
    };
    let mut nodes = Vec::from_iter(on_node.keys().copied());
    nodes.sort_by_cached_key(|node| Reverse(saved(node)));
    nodes.truncate(OUTPUT_NODES);
    nodes
}

fn has_inputs_of_their_own(stage: &Stage) -> bool {
    stage.spec.inputs.as_ref().is_some_and(|inputs| inputs.len() > 1)
}

/// The first input of a stage that says where its data lies.
pub(crate) fn listed_input(stage: &Stage) -> Option<&Input> {
    stage.spec.inputs.as_ref()?.first().filter(|input| !input.nodes.is_empty())
}

/// A gang is placed as a whole, wherever that is possible.
#[inline]
pub(crate) fn has_preference(job: &Job, stage: StageIndex) -> bool {
    let spec = &job.stage(stage).spec;
    (spec.inputs.is_some() || !spec.after.is_empty()) && !job.gang
}

/// Room for a task, and which task if that matters.
pub(crate) struct Spot {
    pub charge: Charge,
    pub task: Option<TaskIndex>,
    pub distance: Distance,
}

/// Of a stage that has passed up room.
#[derive(Debug)]
struct Holdout {
    /// Until when it waits for a node, and for a rack.
    until: [Time; 2],
    /// How many of its tasks waited at first.
    tasks: u32,
    /// When it last met room that was far from its input.
    round: u64,
    /// A good part of the nodes have input for it.
    is_spread: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Locality {
    map: Option<Map>,
    sites: BTreeMap<StageId, Sites>,
    waits: BTreeMap<StageId, Holdout>,
    /// Counts those in or after which room was handed out.
    rounds: u64,
    has_seen_placement: bool,
    /// Drafted in this round, or evicted or failed since the last: tasks that may have to be listed again.
    taken: FxHashSet<TaskId>,
    /// Per second, as of a time, and how many have come free since.
    release: (f64, Time, usize),
}

impl Locality {
    /// `state` is from before the changes.
    #[inline]
    pub fn observe(&mut self, run: &[Change], state: &State) {
        match &run[0] {
            Change::Placed(_) => self.has_seen_placement = true,
            Change::Ended(ending) => {
                self.count_releases(run.len(), state.time());
                if ending.fate == Fate::Requeued && self.sites.contains_key(&ending.task.stage_id()) {
                    self.taken.extend(run.iter().filter_map(Change::ending).map(|ending| ending.task));
                }
            }
            _ if self.map.is_none() => {}
            Change::NodeSet { node, spec, .. } => {
                let is_known = self.map.as_ref().is_some_and(|map| map.ids.get(&spec.name) == Some(node));
                if !is_known || state.room().node(*node).spec.rack != spec.rack {
                    (self.map, self.sites) = Default::default();
                }
            }
            Change::BackoffEnded(task) => _ = self.taken.insert(*task),
            Change::Revived { stage, .. } | Change::Rescaled { stage, .. } => _ = self.sites.remove(stage),
            Change::JobFinished(job) => {
                for stage in state.job(*job).into_iter().flat_map(Job::stage_ids) {
                    self.sites.remove(&stage);
                    self.waits.remove(&stage);
                }
            }
            _ => {}
        }
    }

    #[inline]
    fn count_releases(&mut self, tasks: usize, now: Time) {
        if now - self.release.1 >= Span::from_secs(1) {
            self.release = (self.release_rate(now), now, 0);
        }
        self.release.2 += tasks;
    }

    fn release_rate(&self, now: Time) -> f64 {
        let ((rate, since, fresh), window) = (self.release, RATE_WINDOW.as_secs_f64());
        (rate + fresh as f64 / window) * (-(now - since).as_secs_f64() / window).exp()
    }

    /// Before a round.
    pub fn refresh(&mut self, state: &State) {
        self.rounds += u64::from(std::mem::take(&mut self.has_seen_placement));
        let mut taken = if self.taken.is_empty() { return } else { Vec::from_iter(self.taken.drain()) };
        taken.sort_unstable_by_key(|task| Reverse(*task));
        for task in taken {
            if let Some((sites, map)) = self.sites.get_mut(&task.stage_id()).zip(self.map.as_ref())
                && let Some(stage) =
                    state.stage(task.stage_id()).filter(|stage| stage.waiting.contains(task.index))
                && has_inputs_of_their_own(stage)
            {
                sites.add_task(stage, task.index, map);
            }
        }
    }

    /// The nearest room to the input of any of a stage's waiting tasks, if there is some in its rack.
    pub fn find(
        &mut self,
        room: &Room,
        job: &Job,
        index: StageIndex,
        admit: impl Fn(NodeId) -> Option<Charge>,
    ) -> Option<Spot> {
        let (id, stage) = (StageId { job: job.id, stage: index }, job.stage(index));
        let map = self.map.get_or_insert_with(|| Map::of(room));
        let sites = self.sites.entry(id).or_insert_with(|| Sites::of(job, index, map));
        if let Some(charge) = sites.preferred.iter().find_map(|node| admit(*node)) {
            return Some(Spot { charge, task: None, distance: Distance::Node });
        }
        let is_gone =
            |task: &mut TaskIndex| !stage.waiting.contains(*task) || self.taken.contains(&id.task(*task));
        sites.reaches.iter_mut().zip([Distance::Node, Distance::Rack]).find_map(|(reach, distance)| {
            let mut spent = Vec::new();
            let spot = reach.nodes.fitting(room, &stage.spec.shape.demand, sites.last).find_map(|node| {
                let task = match reach.tasks.get_mut(&map.place(node, distance)) {
                    Some(tasks) => {
                        while tasks.pop_if(is_gone).is_some() {}
                        spent.extend(tasks.is_empty().then_some(node));
                        Some(*tasks.last()?)
                    }
                    None => None,
                };
                Some(Spot { charge: admit(node)?, task, distance })
            });
            spent.into_iter().for_each(|node| reach.nodes.remove(node));
            spot
        })
    }

    /// Says which task takes a spot, if the stage's tasks differ.
    pub fn take(&mut self, job: &Job, index: StageIndex, spot: &Spot) -> Option<TaskIndex> {
        let (id, stage) = (StageId { job: job.id, stage: index }, job.stage(index));
        self.sites.entry(id).and_modify(|sites| sites.last = spot.charge.node);
        let next = || stage.waiting.iter().find(|task| !self.taken.contains(&id.task(*task)));
        let task = has_inputs_of_their_own(stage).then(|| spot.task.or_else(next)).flatten()?;
        self.taken.insert(id.task(task));
        Some(task)
    }

    /// Until when a standing claim is only for nodes with input. It cannot see what it passes up; if the input is spread
    /// widely, that is taken to be little for as long as tasks start.
    pub fn stands_local_until(&mut self, room: &Room, job: &Job, stage: StageIndex, now: Time) -> Time {
        let id = StageId { job: job.id, stage };
        if self
            .waits
            .get(&id)
            .is_some_and(|own| own.is_spread && own.tasks != job.ready_tasks(stage) && own.until[0] <= now)
        {
            self.waits.remove(&id);
        }
        self.holds_out_until(room, job, stage, Distance::Rack, now)
    }

    /// Until when a stage passes up room at this distance. The clock starts with the first call, and tasks that start
    /// near their input do not reset it while the stage still passes up room for others.
    pub fn holds_out_until(
        &mut self,
        room: &Room,
        job: &Job,
        stage: StageIndex,
        distance: Distance,
        now: Time,
    ) -> Time {
        let Some(input) = listed_input(job.stage(stage)).filter(|_| distance > Distance::Node) else {
            return now;
        };
        let (rate, map) = (self.release_rate(now), self.map.get_or_insert_with(|| Map::of(room)));
        let (id, tasks, round) = (StageId { job: job.id, stage }, job.ready_tasks(stage), self.rounds);
        if self
            .waits
            .get(&id)
            .is_some_and(|own| own.tasks != tasks && own.round + CONTENT_AFTER_ROUNDS < round)
        {
            self.waits.remove(&id);
        }
        let holdout = self.waits.entry(id).or_insert_with(|| {
            let mut in_racks = NodeSet::default();
            map.copies(input)
                .for_each(|node| in_racks.insert_all(&map.racks[map.rack_of[node.index()] as usize]));
            let wait =
                |nodes: usize, cost| worthwhile_wait(rate, nodes as f64 / map.ids.len().max(1) as f64, cost);
            let (near, far) =
                (Input::transfer_time(input.size, Bytes(0)), Input::transfer_time(Bytes(0), input.size));
            let for_node = now + wait(map.copies(input).count(), far);
            let own = job.stage(stage);
            let inputs = own.waiting.iter().take(INPUTS_SAMPLED).filter_map(|task| own.spec.input(task));
            let is_spread =
                4 * FxHashSet::from_iter(inputs.flat_map(|input| &input.nodes)).len() >= map.ids.len();
            Holdout {
                is_spread,
                until: [for_node, for_node + wait(in_racks.len(), far - near)],
                tasks,
                round,
            }
        });
        holdout.round = round;
        holdout.until[distance as usize - 1]
    }
}

/// The time in which, with 95% certainty, room comes free on one of a part of the nodes; none if even the mean
/// is longer than reading from elsewhere takes.
fn worthwhile_wait(releases_per_s: f64, part: f64, remote_cost: Span) -> Span {
    let mean = 1.0 / (releases_per_s * part);
    if mean > remote_cost.as_secs_f64() {
        Span::ZERO
    } else {
        Span::from_secs_f64(20f64.ln() * mean).min(LONGEST_WAIT)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_wait_follows_how_often_room_comes_free() {
        let wait = |rate| (worthwhile_wait(rate, 0.03, Span::from_secs(8)).as_secs_f64() * 1000.0).round();
        assert_eq!([20.0, 2.0, 0.0, 5.0].map(wait), [4993.0, 0.0, 0.0, 10_000.0]);
    }
}
