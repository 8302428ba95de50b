//! Quincy's graph for the tasks of one shape. It lasts from plan to plan, so a solve starts from the last one's optimum.
//!
//! A task sends its unit to a node, a rack or anywhere at the cost of reading its input there, or to its stage's
//! vertex for waiting. Nodes feed their rack and racks the sink, each up to its free slots: Quincy's tree, reversed.
//! That allows the same placements, and needs no vertex for a node that no task names.

use std::collections::BTreeMap;

use ohm_cellstate::{Ask, Job, NodeId, Room, Span, StageId, TaskIndex};
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use super::Assignment;
use crate::Round;
use crate::locality::{AWAY, Locality, Site, has_inputs_of_their_own};
use crate::mincost::{Arc, Cost, Network, Task, Units, Vertex, Work};
use crate::round::Quota;

/// Costs are microseconds. A longer read counts as this long.
const LONGEST_READ: Span = Span::from_secs(3600);
/// What it costs to leave out a task that must start.
const STEEP: Cost = 4 * LONGEST_READ.0;
/// Of a stage with many more tasks than its quota, only so many for each are in the graph, and a few more.
const CANDIDATES_PER_TASK: usize = 4;
const SPARE_CANDIDATES: usize = 4;
/// Sites that no task names any more are let go when there are this many for each task, by starting afresh.
const SITES_PER_TASK: usize = 8;
const SPARE_SITES: usize = 32;
/// Counting one free node's slots takes about as long as searching so many blocks for each site.
const BLOCKS_PER_NODE_COUNTED: usize = 8;

#[derive(Debug, Default)]
pub(super) struct Graph {
    network: Network,
    stages: BTreeMap<StageId, Entrant>,
    sites: FxHashMap<Site, Vertex>,
    by_vertex: FxHashMap<Vertex, Site>,
    /// The arc from each site to the one around it.
    outlets: Vec<(Site, Arc)>,
}

#[derive(Debug)]
struct Entrant {
    unscheduled: Vertex,
    /// From there to the sink: for the tasks beyond its fair share, for those that may wait, and for its minimum.
    bounds: [Arc; 3],
    /// If they differ.
    tasks: BTreeMap<TaskIndex, Task>,
    alike: Option<Alike>,
}

/// One vertex for all of a stage's tasks.
#[derive(Debug)]
struct Alike {
    vertex: Vertex,
    /// To each site or, with none, to `unscheduled`.
    arcs: Vec<(Option<Site>, Arc)>,
}

/// What the graph is brought in line with.
struct View<'a> {
    room: &'a Room,
    locality: &'a mut Locality,
}

impl Graph {
    /// The tasks to start, those on a node first and those that go anywhere last. None if the budget runs out.
    pub fn solve(
        &mut self,
        round: &mut Round<'_>,
        quotas: &[Quota],
        budget: &mut Work,
    ) -> Option<Vec<Assignment>> {
        let (state, now) = (round.replica.state(), round.now());
        let waiting = |quota: &Quota| {
            let (job, ready) = (state.job(quota.stage.job)?, round.backlog.undrafted(quota.stage));
            let may_wait = round.may_hold_out(quota.stage);
            (ready > 0).then_some((Quota { tasks: quota.tasks.min(ready), ..*quota }, job, may_wait))
        };
        let quotas = Vec::from_iter(quotas.iter().filter_map(waiting));
        let due: usize = quotas.iter().map(|(quota, ..)| quota.tasks as usize).sum();
        if self.outlets.len() > SITES_PER_TASK * CANDIDATES_PER_TASK * due + SPARE_SITES {
            *self = Self::default();
        }
        let stays = FxHashSet::from_iter(quotas.iter().map(|(quota, ..)| quota.stage));
        for stage in Vec::from_iter(self.stages.keys().copied().filter(|stage| !stays.contains(stage))) {
            self.forget(stage);
        }
        let mut view = View { room: state.room(), locality: round.locality };
        for &(quota, job, may_wait) in &quotas {
            let waiting_cost =
                may_wait.then(|| view.locality.waiting_cost(view.room, job, quota.stage.stage, now));
            self.enter(&mut view, job, quota, waiting_cost.flatten(), &job.ask(quota.stage.stage, now));
        }
        if let Some((quota, job, _)) = quotas.first() {
            let ask = job.ask(quota.stage.stage, now);
            let few = self.outlets.len() * view.room.blocks().div_ceil(BLOCKS_PER_NODE_COUNTED);
            let free = round.chooser.few_fitting(view.room, ask.shape, few);
            self.count_slots(&mut view, &ask, due, free);
        }
        self.network.solve(budget).ok()?;
        let mut assignments =
            Vec::from_iter(quotas.iter().flat_map(|(quota, ..)| self.assignments(quota.stage)));
        assignments.sort_by_key(|assignment| assignment.site.distance());
        Some(assignments)
    }

    /// Takes a stage out, and says whether any other is left.
    pub fn forget(&mut self, stage: StageId) -> bool {
        if let Some(Entrant { unscheduled, bounds, tasks, alike }) = self.stages.remove(&stage) {
            tasks.into_values().for_each(|task| self.network.remove_task(task));
            if let Some(Alike { vertex, arcs }) = alike {
                arcs.into_iter().for_each(|(_, arc)| self.network.remove_arc(arc));
                self.network.remove_vertex(vertex);
            }
            bounds.into_iter().for_each(|arc| self.network.remove_arc(arc));
            self.network.remove_vertex(unscheduled);
        }
        !self.stages.is_empty()
    }

    /// With no `waiting_cost`, all of its quota must start.
    fn enter(&mut self, view: &mut View<'_>, job: &Job, quota: Quota, waiting_cost: Option<Span>, ask: &Ask) {
        let mut entrant = self.stages.remove(&quota.stage).unwrap_or_else(|| {
            let unscheduled = self.network.add_vertex();
            // The least gain is enough to keep a task that is beyond the fair share from starting.
            let bounds =
                [-1, STEEP, STEEP].map(|cost| self.network.add_arc(unscheduled, Network::SINK, 0, cost));
            Entrant { unscheduled, bounds, tasks: BTreeMap::new(), alike: None }
        });
        let (index, fair) = (quota.stage.stage, Units::from(quota.tasks));
        let beyond = if has_inputs_of_their_own(job.stage(index)) {
            let (room, most) = (view.room, CANDIDATES_PER_TASK * quota.tasks as usize + SPARE_CANDIDATES);
            let mut candidates =
                view.locality.candidates(room, job, index, most, |node| room.slots(ask, node));
            candidates.sort_unstable();
            for (_, task) in entrant.tasks.extract_if(.., |task, _| candidates.binary_search(task).is_err()) {
                self.network.remove_task(task);
            }
            for task in &candidates {
                entrant.tasks.entry(*task).or_insert_with(|| {
                    let mut choices = self.choices(view, job, quota.stage, Some(*task));
                    choices.push((entrant.unscheduled, 0));
                    self.network.add_task(&choices)
                });
            }
            candidates.len() as Units - fair
        } else {
            let Alike { vertex, .. } = entrant.alike.get_or_insert_with(|| {
                let (vertex, mut choices) =
                    (self.network.add_vertex(), self.choices(view, job, quota.stage, None));
                choices.push((entrant.unscheduled, 0));
                let arc = |(head, cost)| {
                    (
                        self.site_of(head),
                        self.network.add_arc(vertex, head, super::MOST_PLANNED as Units, cost),
                    )
                };
                Alike { vertex, arcs: choices.into_iter().map(arc).collect() }
            });
            self.network.set_supply(*vertex, fair);
            0
        };
        let least = Units::from(quota.guaranteed).min(fair);
        for (arc, tasks) in entrant.bounds.into_iter().zip([beyond, fair - least, least]) {
            self.network.set_capacity(arc, tasks);
        }
        self.network
            .set_cost(entrant.bounds[1], waiting_cost.map_or(STEEP / 2, |span| cost(span + AWAY) + 1));
        self.stages.insert(quota.stage, entrant);
    }

    fn choices(
        &mut self,
        view: &mut View<'_>,
        job: &Job,
        stage: StageId,
        task: Option<TaskIndex>,
    ) -> SmallVec<[(Vertex, Cost); 8]> {
        let routes = view.locality.routes(view.room, job, stage.stage, task);
        routes.into_iter().map(|(site, reading)| (self.vertex_of(view, site), cost(reading))).collect()
    }

    fn vertex_of(&mut self, view: &mut View<'_>, site: Site) -> Vertex {
        if site == Site::Anywhere {
            return Network::SINK;
        } else if let Some(vertex) = self.sites.get(&site) {
            return *vertex;
        }
        let around = view.locality.around(view.room, site);
        let (around, vertex) = (self.vertex_of(view, around), self.network.add_vertex());
        self.outlets.push((site, self.network.add_arc(vertex, around, 0, 0)));
        self.sites.insert(site, vertex);
        self.by_vertex.insert(vertex, site);
        vertex
    }

    /// None for a stage's `unscheduled`.
    fn site_of(&self, vertex: Vertex) -> Option<Site> {
        if vertex == Network::SINK { Some(Site::Anywhere) } else { self.by_vertex.get(&vertex).copied() }
    }

    /// The quotas fit the cell together, so only nodes and racks can run out. To count past `enough` is no use.
    /// `free` has all the nodes with room if they are few, which spares searching every full rack to its end.
    fn count_slots(&mut self, view: &mut View<'_>, ask: &Ask, enough: usize, free: Option<Vec<NodeId>>) {
        let (room, mut by_rack) = (view.room, FxHashMap::<Site, Units>::default());
        for node in free.iter().flatten() {
            *by_rack.entry(view.locality.around(room, Site::Node(*node))).or_default() +=
                Units::from(room.slots(ask, *node));
        }
        for &(site, arc) in &self.outlets {
            let slots = match site {
                Site::Node(node) => room.slots(ask, node).into(),
                Site::Rack(rack) if free.is_none() => {
                    let mut nodes =
                        view.locality.map(room).fitting(rack, room, &room.shape(ask.shape).demand);
                    let mut slots = 0;
                    while slots < enough as Units
                        && let Some(node) = nodes.next()
                    {
                        slots += Units::from(room.slots(ask, node));
                    }
                    slots
                }
                _ => by_rack.get(&site).copied().unwrap_or(0),
            };
            self.network.set_capacity(arc, slots);
        }
    }

    fn assignments(&self, stage: StageId) -> impl Iterator<Item = Assignment> {
        let Entrant { tasks, alike, .. } = &self.stages[&stage];
        let own = tasks
            .iter()
            .map(|(index, task)| (Some(*index), self.network.choice(*task).and_then(|to| self.site_of(to))));
        let alike = alike.iter().flat_map(|alike| &alike.arcs);
        let alike = alike
            .flat_map(|(site, arc)| std::iter::repeat_n((None, *site), self.network.flow(*arc) as usize));
        own.chain(alike).filter_map(move |(task, site)| Some(Assignment { stage, task, site: site? }))
    }
}

fn cost(span: Span) -> Cost {
    span.min(LONGEST_READ).0
}
