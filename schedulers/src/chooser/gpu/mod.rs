//! `pack` on nodes with GPUs: a task goes where it leaves the most for the tasks that are likely to follow.

mod catalog;
mod mix;
mod offers;
mod prices;
mod vacancy;

use ohm_cellstate::{Change, Charge, NodeId, Room, Scope, ShapeId, Span, Stage, State, Time};
use rustc_hash::FxHashMap;

use self::catalog::{Catalog, Group};
use self::mix::{Constraint, Mix};
use self::offers::Offers;
use self::vacancy::{Constraints, Vacancy};
use super::masks::Bits;
use super::{Gate, Search};
use crate::territory::Territory;

/// So many nodes of a group are tried. Holds and rules about neighbours refuse some that have the room.
const TRIED_PER_GROUP: usize = 8;
/// Where the groups give no node, the best is taken of so many that admit the task.
const SAMPLED: usize = 64;
/// For each GPU beyond the first, on the last idle node of its kind. A task unlike any so far may need all of it.
const RARITY: f32 = 50.0;
/// Beside rivals it judges at most this many times the usual number of groups.
const DEEPEST: usize = 6;
const RIVALRY_LASTS: Span = Span::from_secs(30);
/// While another thread is busy, a node outside the thread's home must save this many milli-GPUs of worth.
const TOLL: f32 = 1000.0;
const TOLL_PER_VISIT: f32 = 100.0;

#[derive(Debug, Default)]
pub(super) struct GpuPacker {
    scope: Scope,
    mix: Mix,
    catalog: Catalog,
    /// At the present prices, with the bit of the shape's constraint.
    offers: FxHashMap<ShapeId, (Option<Constraints>, Offers)>,
    /// The age of the mix when the prices were set, and how many nodes have changed their group since.
    priced_at: Option<usize>,
    regrouped: usize,
    /// Until then, another thread has been given work or has placed some lately.
    rival_until: Time,
    has_rival: bool,
}

impl GpuPacker {
    /// It starts from the shapes that the cell knows. Until it sees otherwise, all threads may have a backlog.
    #[cold]
    pub fn new(room: &Room, scope: Scope, among: Option<Bits>) -> Box<Self> {
        let mut packer =
            Box::new(Self { scope, catalog: Catalog::among(among), has_rival: true, ..Self::default() });
        room.shapes().iter().for_each(|shape| packer.mix.learn(shape, 1));
        packer
    }

    /// Learns from the jobs of all schedulers, since they all want the same nodes.
    #[inline(never)]
    pub fn observe(&mut self, run: &[Change], state: &State) {
        let is_of_rival = match &run[0] {
            Change::JobAdded(job) => !self.scope.covers(job, state.layout()),
            Change::Placed(placed) => state.job(placed.task.job).is_none(),
            _ => false,
        };
        if is_of_rival {
            self.rival_until = state.time() + RIVALRY_LASTS;
        }
        if self.has_rival != (state.time() < self.rival_until) {
            self.has_rival = !self.has_rival;
            self.offers.clear();
        }
        for change in run {
            match change {
                Change::Placed(placed) | Change::Promoted(placed) => self.catalog.touch(placed.charge.node),
                Change::Occupied { charge, .. } => self.catalog.touch(charge.node),
                Change::NodeSet { node, .. } => self.catalog.doubt(*node),
                Change::ShapeDefined { id, .. } => drop(self.offers.remove(id)),
                Change::JobAdded(job) => job.stages.iter().for_each(|stage| self.learn(stage)),
                Change::StageAdded { stage, .. } => self.learn(stage),
                _ => {}
            }
        }
    }

    fn learn(&mut self, Stage { spec, .. }: &Stage) {
        self.mix.learn(&spec.shape, spec.count);
    }

    #[inline(never)]
    pub fn touch(&mut self, node: NodeId) {
        self.catalog.touch(node);
    }

    pub fn toggle(&mut self, node: NodeId) {
        self.catalog.toggle(node);
    }

    /// It has missed some changes.
    pub fn doubt_all(&mut self) {
        self.catalog.doubt_all();
        self.offers.clear();
    }

    /// A mask for each block, unless there can be none.
    #[inline]
    pub fn nodes_without_gpus(&mut self, room: &Room) -> Option<&[u64]> {
        self.update(room);
        (self.catalog.nodes() < room.node_slots()).then(|| self.catalog.without_gpus())
    }

    #[inline]
    fn update(&mut self, room: &Room) {
        self.regrouped += self.catalog.update(room);
    }

    /// None only if no node admits the task.
    pub fn choose(&mut self, search: &mut Search<'_>, gate: &Gate<'_>) -> Option<Charge> {
        let room = gate.room;
        search.next_block(0..room.node_slots())?;
        self.update(room);
        self.reprice_if_due(room);
        let charge = loop {
            match self.best_offer(search.territory, gate) {
                // Tasks that are drafted near their input take room without its knowing.
                Some(charge) if self.catalog.regroup(room, charge.node) => {}
                Some(charge) => break charge,
                None => break self.best_of_sample(search, gate)?,
            }
        };
        self.catalog.touch(charge.node);
        Some(charge)
    }

    /// That costs a look at each group, so it waits for changes in proportion to the nodes, unless much has been learnt.
    fn reprice_if_due(&mut self, room: &Room) {
        let is_due = |priced_at: usize| {
            let learnt = self.mix.age() - priced_at;
            4 * learnt > priced_at || 4 * (learnt + self.regrouped) > self.catalog.nodes()
        };
        if self.priced_at.is_none_or(is_due) {
            self.catalog.reprice(room, self.mix.classes());
            self.offers.clear();
            (self.priced_at, self.regrouped) = (Some(self.mix.age()), 0);
        }
    }

    fn best_offer(&mut self, territory: &Territory, gate: &Gate<'_>) -> Option<Charge> {
        let (Self { catalog, offers, has_rival, .. }, shape) = (self, gate.room.shape(gate.ask.shape));
        let (constraint, offers) = offers
            .entry(gate.ask.shape)
            .or_insert_with(|| (catalog.bit_of(Constraint::of(shape)), Offers::default()));
        let constraint = (*constraint)?;
        // The newest groups are then mostly the rivals'.
        let depth = if *has_rival { territory.ranges().len().min(DEEPEST) } else { 1 };
        offers.update(catalog, depth, |Group { vacancy, worth, is_idle, nodes }| {
            let left = (vacancy.meets & constraint != 0).then(|| vacancy.beside(&shape.demand))??;
            let toll = if *has_rival { toll(territory.first_visit_of(nodes)?) } else { 0.0 };
            let rarity = if *is_idle {
                RARITY * f32::from(vacancy.whole.saturating_sub(1)) / nodes.len() as f32
            } else {
                0.0
            };
            Some(catalog.prices().cost(*worth, &left) + rarity + toll)
        });
        offers.groups(catalog).find_map(|group| {
            territory.in_order(&group.nodes).take(TRIED_PER_GROUP).find_map(|node| gate.admit(node))
        })
    }

    /// For a rare constraint, and for when the best groups refuse.
    fn best_of_sample(&self, search: &mut Search<'_>, gate: &Gate<'_>) -> Option<Charge> {
        let (prices, demand) = (self.catalog.prices(), &gate.room.shape(gate.ask.shape).demand);
        let mut judged = FxHashMap::<Vacancy, f32>::default();
        let (territory, sample) = (search.territory, search.sample(SAMPLED, gate));
        let costs = sample.into_iter().map(|charge| {
            let cost =
                judged.entry(self.catalog.vacancy(gate.room, charge.node)).or_insert_with_key(|vacancy| {
                    vacancy.beside(demand).map_or(f32::MAX, |left| prices.cost(prices.worth(vacancy), &left))
                });
            (*cost + if self.has_rival { toll(territory.visit_of(charge.node)) } else { 0.0 }, charge)
        });
        costs.min_by(|(a, _), (b, _)| a.total_cmp(b)).map(|(_, charge)| charge)
    }
}

/// What a node must save to be worth the risk that another thread wants it too.
#[inline]
fn toll(visit: usize) -> f32 {
    if visit == 0 { 0.0 } else { TOLL + TOLL_PER_VISIT * (visit - 1) as f32 }
}
