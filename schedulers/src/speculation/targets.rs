//! Where a backup would finish first: the least of transfer plus processing time, among sound nodes with spare room.

use std::collections::BTreeMap;

use ohm_cellstate::{Ask, Attempt, Charge, Job, NodeId, Room, ShapeId, Speeds, Time, nodes_in};
use rustc_hash::FxHashMap;

use super::health::Health;
use super::regression::SpeedModel;
use super::waiting::Waiting;
use crate::locality::{Locality, Site};

/// The original must have so many times as long to go as its copy would take.
pub(super) const MARGIN: f32 = 1.2;
/// A search takes in the nodes of so many blocks with room, and keeps so many kinds of them.
const BLOCKS_SEARCHED: usize = 64;
const KINDS_KEPT: usize = 32;

/// Nodes with room for one shape, by their speeds, the soundest last.
#[derive(Debug, Default)]
struct Shortlist {
    kinds: Vec<Vec<NodeId>>,
    blocks_seen: usize,
}

/// It lasts for one pass.
pub(super) struct Targets<'a> {
    health: &'a Health,
    waiting: &'a Waiting,
    now: Time,
    shortlists: FxHashMap<ShapeId, Shortlist>,
}

impl<'a> Targets<'a> {
    pub fn new(health: &'a Health, waiting: &'a Waiting, now: Time) -> Self {
        Self { health, waiting, now, shortlists: FxHashMap::default() }
    }

    /// The room, and the seconds that a copy would take there if it takes `standard` on a standard node.
    ///
    /// Links form a tree of nodes, racks and the cell, so the shortest path from any copy of the input to a node is
    /// the route of the nearest site that has the node.
    pub fn best(
        &mut self,
        (room, locality): (&Room, &mut Locality),
        (job, original): (&Job, &Attempt),
        model: SpeedModel,
        standard: f32,
    ) -> Option<(Charge, f32)> {
        let Self { health, waiting, now, .. } = *self;
        let (stage, host) = (original.task.stage, &room.node(original.charge.node).spec.host);
        let ask = job.ask(stage, now);
        let spare = |node| {
            room.admit(&ask, node)
                .filter(|_| !health.of(node).is_shunned(now) && !waiting.could_use(room, node))
        };
        let suspects = job.stage(stage).suspects();
        let admit =
            |node| spare(node).filter(|_| room.node(node).spec.host != *host && !suspects.contains(&node));
        let mut offers = Vec::new();
        for (site, read) in locality.routes(room, job, stage, Some(original.task.index)) {
            let mut offer = |charge: Charge| {
                let processing = standard * model.slowness(room.node(charge.node).spec.speeds);
                let [time, doubtful] = [1.0, health.of(charge.node).slowness]
                    .map(|factor| processing * factor + read.as_secs_f64() as f32);
                offers.push((doubtful, (charge, time)));
            };
            if site == Site::Anywhere {
                let shortlist = self.shortlists.entry(ask.shape).or_default();
                shortlist.refresh(room, &ask, health, |node| spare(node).is_some());
                shortlist
                    .kinds
                    .iter()
                    .filter_map(|nodes| nodes.iter().rev().copied().find_map(admit))
                    .for_each(offer);
            } else {
                locality.admit_at(room, job, stage, site, admit).into_iter().for_each(&mut offer);
            }
        }
        offers.into_iter().min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, best)| best)
    }
}

impl Shortlist {
    /// Drops the nodes that have filled up, and searches on once few are left.
    fn refresh(&mut self, room: &Room, ask: &Ask, health: &Health, is_spare: impl Fn(NodeId) -> bool) {
        self.kinds.retain_mut(|nodes| {
            while nodes.pop_if(|node| !is_spare(*node)).is_some() {}
            !nodes.is_empty()
        });
        if self.kinds.iter().map(Vec::len).sum::<usize>() > 1 || self.blocks_seen == room.blocks() {
            return;
        }
        let (mut kinds, mut searched) = (BTreeMap::<_, Vec<_>>::new(), 0);
        let mut add = |node: NodeId| {
            let Speeds { cpu, disk, network } = room.node(node).spec.speeds;
            kinds
                .entry((cpu.0.saturating_add(disk.0).saturating_add(network.0), cpu, disk))
                .or_default()
                .push(node);
        };
        self.kinds.drain(..).flatten().for_each(&mut add);
        // From the far end, where schedulers that pack come last.
        while searched < BLOCKS_SEARCHED && self.blocks_seen < room.blocks() {
            self.blocks_seen += 1;
            let block = room.blocks() - self.blocks_seen;
            let spare = nodes_in(block, room.fitting(&room.shape(ask.shape).demand, block))
                .filter(|node| is_spare(*node));
            searched += usize::from(spare.map(&mut add).count() > 0);
        }
        self.kinds.extend(kinds.into_values().rev().take(KINDS_KEPT));
        for nodes in &mut self.kinds {
            nodes.sort_unstable_by(|a, b| {
                health.of(*b).slowness.total_cmp(&health.of(*a).slowness).then(a.cmp(b))
            });
        }
    }
}
