//! Where a task could run, and how long reading its input would take there.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use ohm_cellstate::{BLOCK, Bytes, Charge, Input, Job, NodeId, Room, Span, StageId, StageIndex, TaskIndex};
use rustc_hash::FxHashSet;
use smallvec::{SmallVec, smallvec};

use super::sites::{Map, Place, Sites};
use super::{Distance, Locality};

/// Of the nodes that have its parents' output, a stage prefers this many, and as many racks.
const OUTPUT_SITES: usize = 64;
/// What each of a stage's parents' tasks is taken to have left for it, unless it says.
const NOMINAL_OUTPUT: i64 = 1 << 20;
/// Breaks ties among copies, so that output gathers in one rack, and the next stage has less of it to fetch from others.
pub(crate) const AWAY: Span = Span(1);
/// Another task may need a node more, so each slot on it has a choice of so many.
const CANDIDATES_PER_SLOT: usize = 2;

/// The nearer goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Site {
    Node(NodeId),
    Rack(Place),
    Anywhere,
}

impl Site {
    pub fn distance(self) -> Distance {
        match self {
            Self::Node(_) => Distance::Node,
            Self::Rack(_) => Distance::Rack,
            Self::Anywhere => Distance::Anywhere,
        }
    }
}

/// Each with the time that reading takes on the worst node of it.
pub(crate) type Routes = SmallVec<[(Site, Span); 8]>;

impl Locality {
    /// With no task, for a stage whose tasks are all alike.
    pub fn routes(&mut self, room: &Room, job: &Job, stage: StageIndex, task: Option<TaskIndex>) -> Routes {
        let (map, sites) = self.sites(room, job, stage);
        let input = job.stage(stage).spec.input(task.unwrap_or(TaskIndex(0)));
        match input.filter(|input| map.copies(input).next().is_some()) {
            Some(input) => to_copies(input, sites.home, map),
            None if sites.output.is_empty() => smallvec![(Site::Anywhere, Span::ZERO)],
            None => Routes::from_slice(&sites.output),
        }
    }

    /// How long a task takes to read its input on a node.
    pub fn read_time(
        &mut self,
        room: &Room,
        job: &Job,
        (stage, task): (StageIndex, TaskIndex),
        node: NodeId,
    ) -> Span {
        let sites = [Site::Node(node), self.around(room, Site::Node(node)), Site::Anywhere];
        let routes = self.routes(room, job, stage, Some(task)).into_iter();
        routes.filter(|(site, _)| sites.contains(site)).map(|(_, read)| read).min().unwrap_or_default()
    }

    /// The site of which this one is a part.
    pub fn around(&mut self, room: &Room, site: Site) -> Site {
        match site {
            Site::Node(node) => Site::Rack(self.map(room).rack_of[node.index()]),
            Site::Rack(_) | Site::Anywhere => Site::Anywhere,
        }
    }

    /// Room at a site that one of the stage's routes leads to.
    pub fn admit_at(
        &mut self,
        room: &Room,
        job: &Job,
        stage: StageIndex,
        site: Site,
        admit: impl Fn(NodeId) -> Option<Charge>,
    ) -> Option<Charge> {
        let (map, sites) = self.sites(room, job, stage);
        map.admit_at((site, sites.last), room, &job.stage(stage).spec.shape.demand, admit)
    }

    /// Up to `most` waiting tasks of a stage whose tasks differ, those first that have room by their input.
    pub fn candidates(
        &mut self,
        room: &Room,
        job: &Job,
        index: StageIndex,
        most: usize,
        slots: impl Fn(NodeId) -> u32,
    ) -> Vec<TaskIndex> {
        let stage = job.stage(index);
        if stage.waiting.len() as usize <= most {
            return stage.waiting.iter().collect();
        }
        let (map, Sites { reaches, .. }) = self.sites(room, job, index);
        let (mut chosen, mut is_chosen) = (Vec::new(), FxHashSet::default());
        // So that the stages of many jobs do not all want the same nodes.
        let start =
            NodeId::from_index((job.id.0 as usize).wrapping_mul(BLOCK + 1) % room.node_slots().max(1));
        for (reach, distance) in reaches.iter_mut().zip([Distance::Node, Distance::Rack]) {
            let mut put_aside = Vec::new();
            for node in reach.nodes.fitting(room, &stage.spec.shape.demand, start) {
                let place = map.place(node, distance);
                let enough = most.min(chosen.len() + CANDIDATES_PER_SLOT * slots(node) as usize);
                while chosen.len() < enough
                    && let Some(task) = reach.tasks.get_mut(&place).and_then(Vec::pop)
                {
                    if stage.waiting.contains(task) {
                        put_aside.push((place, task));
                        chosen.extend(is_chosen.insert(task).then_some(task));
                    }
                }
                if chosen.len() == most {
                    break;
                }
            }
            put_aside
                .into_iter()
                .rev()
                .for_each(|(place, task)| reach.tasks.entry(place).or_default().push(task));
        }
        let lacking = most - chosen.len();
        chosen.extend(stage.waiting.iter().filter(|task| !is_chosen.contains(task)).take(lacking));
        chosen
    }

    pub fn map(&mut self, room: &Room) -> &Map {
        self.map.get_or_insert_with(|| Map::of(room))
    }

    fn sites(&mut self, room: &Room, job: &Job, stage: StageIndex) -> (&Map, &mut Sites) {
        let map = self.map.get_or_insert_with(|| Map::of(room));
        (map, self.sites.entry(StageId { job: job.id, stage }).or_insert_with(|| Sites::of(job, stage, map)))
    }
}

fn to_copies(input: &Input, home: Option<Place>, map: &Map) -> Routes {
    let sites = map.copies(input).flat_map(|node| [Site::Node(node), Site::Rack(map.rack_of[node.index()])]);
    let is_away =
        |site| matches!(site, Site::Node(node) if home.is_some_and(|home| home != map.rack_of[node.index()]));
    let read = |site: Site| site.distance().read(input) + if is_away(site) { AWAY } else { Span::ZERO };
    let mut routes = Routes::from_iter(sites.chain([Site::Anywhere]).map(|site| (site, read(site))));
    routes.sort_unstable();
    routes.dedup();
    routes
}

/// The best nodes and racks for fetching the output of a stage's parents, the best first. None if there is none.
pub(super) fn to_output(job: &Job, stage: StageIndex, map: &Map) -> Vec<(Site, Span)> {
    let (mut on_node, mut in_rack, mut all) =
        (BTreeMap::<NodeId, i64>::new(), BTreeMap::<Place, i64>::new(), 0);
    for (node, tasks) in job.parents_output(stage) {
        let bytes = i64::from(tasks) * NOMINAL_OUTPUT;
        *on_node.entry(node).or_default() += bytes;
        *in_rack.entry(map.rack_of[node.index()]).or_default() += bytes;
        all += bytes;
    }
    let saved = |here: i64, near: i64| Input::transfer_time(Bytes(here - near), Bytes(near));
    let nodes = on_node
        .iter()
        .map(|(node, here)| (Site::Node(*node), saved(*here, in_rack[&map.rack_of[node.index()]])));
    let racks = in_rack.iter().map(|(rack, near)| (Site::Rack(*rack), saved(0, *near)));
    let mut best = Vec::new();
    for mut sites in [Vec::from_iter(nodes), Vec::from_iter(racks)] {
        sites.sort_by_key(|(_, saved)| Reverse(*saved));
        best.extend(sites.into_iter().take(OUTPUT_SITES));
    }
    best.sort_by_key(|(_, saved)| Reverse(*saved));
    let scale =
        job.stage(stage).spec.input(TaskIndex(0)).map_or(1.0, |input| input.size.0 as f64 / all as f64);
    let worst = Input::transfer_time(Bytes(0), Bytes(all));
    let anywhere = (all > 0).then_some((Site::Anywhere, Span::ZERO));
    best.into_iter().chain(anywhere).map(|(site, saved)| (site, (worst - saved).times(scale))).collect()
}
