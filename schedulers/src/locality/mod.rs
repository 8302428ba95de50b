//! Placing tasks near their input.

mod delay;
mod routes;
mod sites;

use std::cmp::Reverse;
use std::collections::BTreeMap;

use ohm_cellstate::{
    Bytes, Change, Charge, Fate, Input, Job, NodeId, Pick, Room, Span, Stage, StageId, StageIndex, Start,
    State, TaskId, TaskIndex, Time,
};
use rustc_hash::FxHashSet;

use self::delay::Holdout;
pub use self::delay::Patience;
pub(crate) use self::routes::{AWAY, Site};
pub(crate) use self::sites::has_inputs_of_their_own;
use self::sites::{Map, Sites};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Distance {
    Node,
    Rack,
    Anywhere,
}

impl Distance {
    pub(crate) fn read(self, input: &Input) -> Span {
        match self {
            Self::Node => Span::ZERO,
            Self::Rack => Input::transfer_time(input.size, Bytes(0)),
            Self::Anywhere => Input::transfer_time(Bytes(0), input.size),
        }
    }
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

#[derive(Debug, Default)]
pub(crate) struct Locality {
    patience: Patience,
    map: Option<Map>,
    /// Raised whenever the map is outdated.
    map_epoch: u64,
    sites: BTreeMap<StageId, Sites>,
    waits: BTreeMap<StageId, Holdout>,
    /// Counts those in or after which room was handed out.
    rounds: u64,
    has_seen_placement: bool,
    /// How many stages have passed up room in this round.
    passes: usize,
    /// Drafted in this round, or evicted or failed since the last: tasks that may have to be listed again.
    taken: FxHashSet<TaskId>,
    /// Per second, as of a time, and how many have come free since.
    release: (f64, Time, usize),
}

impl Locality {
    pub fn new(patience: Patience) -> Self {
        Self { patience, ..Self::default() }
    }

    /// Routes that were given under another are outdated.
    pub fn map_epoch(&self) -> u64 {
        self.map_epoch
    }

    /// Whether this round has drafted it.
    pub fn is_taken(&self, task: TaskId) -> bool {
        self.taken.contains(&task)
    }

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
                    self.map_epoch += 1;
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

    /// Before a round.
    pub fn refresh(&mut self, state: &State) {
        self.passes = 0;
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
        if !sites.output.is_empty() {
            return sites.output.iter().find_map(|(site, _)| {
                let charge = map.admit_at((*site, sites.last), room, &stage.spec.shape.demand, &admit)?;
                Some(Spot { charge, task: None, distance: site.distance() })
            });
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
    pub fn take(&mut self, job: &Job, index: StageIndex, spot: &Spot) -> Option<Pick> {
        let (id, stage) = (StageId { job: job.id, stage: index }, job.stage(index));
        self.note_start(id, spot.distance);
        self.sites.entry(id).and_modify(|sites| sites.last = spot.charge.node);
        let next = || stage.waiting.iter().find(|task| !self.taken.contains(&id.task(*task)));
        let task = has_inputs_of_their_own(stage).then(|| spot.task.or_else(next)).flatten()?;
        self.taken.insert(id.task(task));
        Some(Pick::Task { index: task, attempt: stage.next_attempt_number(task, Start::Now) })
    }
}
