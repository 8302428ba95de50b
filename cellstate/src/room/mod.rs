//! Who has what, and whether more fits: the part of the state that every replica carries.
//!
//! [`Room::admits`] is the one fit rule. Schedulers, the commit and `ohm why` all call it.

mod columns;
mod hold;
mod ledger;
mod load;
mod node;
mod rule;
mod shares;

use std::sync::Arc;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use self::columns::Columns;
pub use self::columns::{BLOCK, nodes_in};
pub use self::hold::Hold;
pub(crate) use self::hold::{Need, Prospect};
pub use self::ledger::{Account, Ledger, Standing};
pub(crate) use self::load::Watch;
pub use self::load::{Load, Strain};
pub use self::node::{Admission, Devices, Misconduct, Node, NodeState, NodeStatus, Presence, SetAside};
pub use self::rule::{Liking, Objection, RuleTag, SpanRule};
use crate::{
    AccountId, Amounts, Bound, Bytes, Milli, Name, NodeId, NodeSpec, QueueId, Refusal, Shape, ShapeId,
    StageId, Time,
};

/// What a waiting task asks of any node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ask {
    pub stage: StageId,
    pub shape: ShapeId,
    pub account: AccountId,
    /// When its time limit would stop it, if it started now.
    pub sure_end: Time,
}

/// The room that one task takes on one node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Charge {
    pub node: NodeId,
    pub shape: ShapeId,
    pub devices: Devices,
}

#[derive(Clone, Debug, Default)]
pub struct Room {
    nodes: Vec<Node>,
    columns: Columns,
    tainted_nodes: usize,
    shapes: Vec<Arc<Shape>>,
    /// Only for shapes with `max_per_node`.
    counts: FxHashMap<(ShapeId, NodeId), u32>,
    pub(crate) ledger: Ledger,
    holds: Vec<Hold>,
    pub(crate) rule: Option<Box<dyn SpanRule>>,
}

impl Room {
    pub fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    #[inline]
    pub fn rule(&self) -> Option<&dyn SpanRule> {
        self.rule.as_deref()
    }

    /// In their cell-wide order.
    pub fn holds(&self) -> &[Hold] {
        &self.holds
    }

    pub fn hold(&self, stage: StageId) -> Option<&Hold> {
        self.holds.iter().find(|hold| hold.stage == stage)
    }

    pub fn shape(&self, id: ShapeId) -> &Shape {
        &self.shapes[id.index()]
    }

    /// With some that no job has any more.
    pub fn shapes(&self) -> &[Arc<Shape>] {
        &self.shapes
    }

    pub fn node(&self, id: NodeId) -> &Node {
        &self.nodes[id.index()]
    }

    /// Every node that has not been removed.
    pub fn nodes(&self) -> impl Iterator<Item = (NodeId, &Node)> {
        let is_present = |(_, node): &(NodeId, &Node)| node.status.presence != Presence::Removed;
        (0..).map(NodeId).zip(&self.nodes).filter(is_present)
    }

    /// Whether the node takes work.
    #[inline]
    pub fn is_open(&self, node: NodeId) -> bool {
        self.columns.is_open(node)
    }

    /// One more than the highest node id.
    pub fn node_slots(&self) -> usize {
        self.nodes.len()
    }

    pub fn blocks(&self) -> usize {
        self.columns.blocks()
    }

    pub(crate) fn named_kinds(&self) -> impl Iterator<Item = &Name> {
        self.columns.named_kinds()
    }

    /// Free milli-CPU, free bytes, and the largest GPU demand that fits: enough to score a node quickly.
    #[inline]
    pub fn headroom(&self, node: NodeId) -> [i64; 3] {
        self.columns.free(node)
    }

    pub fn free(&self, id: NodeId) -> Amounts {
        let ([cpu, memory, _], node) = (self.headroom(id), self.node(id));
        let gpu = node.spec.capacity.gpu.0 - node.gpu_use().iter().map(|used| used.0).sum::<i64>();
        let mut free = Amounts::new(Milli(cpu), Bytes(memory), Milli(gpu));
        self.named_kinds().for_each(|name| free.add_named(name, self.columns.free_named(id, name)));
        free
    }

    /// What is free, without the scraps of GPUs that are too small for `demand`.
    pub fn usable(&self, node: NodeId, demand: &Amounts) -> Amounts {
        let mut free = self.free(node);
        free.gpu = Milli(self.node(node).gpus.usable_for(demand.gpu));
        free
    }

    pub fn used(&self, node: NodeId) -> Amounts {
        let mut used = self.node(node).spec.capacity.clone();
        used.add(&self.free(node), -1);
        used
    }

    /// The nodes of a block that take work and have the amounts free: the vector part of [`Room::fits`].
    #[inline]
    pub fn fitting(&self, demand: &Amounts, block: usize) -> u64 {
        self.columns.fitting(demand, block)
    }

    /// Of the nodes of a block that are in `mask`, those whose [headroom](Room::headroom) times `weights` is least.
    #[inline]
    pub fn least_in(&self, block: usize, mask: u64, weights: [f32; 3]) -> u64 {
        self.columns.least_in(block, mask, weights)
    }

    /// Whether [`Room::eligible`] can fail for this shape.
    #[inline]
    pub fn is_choosy(&self, shape: ShapeId) -> bool {
        self.tainted_nodes > 0
            || !self.shape(shape).selector.is_empty()
            || self.rule().is_some_and(|rule| rule.is_choosy(shape))
    }

    /// The tests whose answers change only when the node's description does.
    #[inline]
    pub fn eligible(&self, id: ShapeId, node: NodeId) -> Result<(), Refusal> {
        if !self.is_choosy(id) {
            return Ok(());
        }
        let (shape, spec) = (self.shape(id), &self.node(node).spec);
        match (shape.selects(spec), shape.tolerates(spec)) {
            (false, _) => Err(Refusal::Unselected),
            (_, false) => Err(Refusal::Tainted),
            _ if !shape.has_account_on(spec) => Err(Refusal::NoAccount),
            _ => self.rule().map_or(Ok(()), |rule| rule.eligible(id, node).map_err(Refusal::Rule)),
        }
    }

    /// How many tasks of the shape the node could hold if it were empty, or why not one.
    pub fn could_hold(&self, id: ShapeId, node: NodeId) -> Result<u32, Refusal> {
        self.eligible(id, node)?;
        let (shape, mut capacity) = (self.shape(id), self.node(node).spec.capacity.clone());
        if !capacity.covers(&shape.demand)
            && let Some((resource, asked)) =
                shape.demand.iter().find(|(resource, asked)| *asked > capacity.get(resource))
        {
            return Err(Refusal::Short { missing: asked - capacity.get(&resource), resource });
        }
        let piece = node::gpu_piece(shape.demand.gpu);
        capacity.gpu.0 = capacity.gpu.0 / Milli::ONE.0 * (Milli::ONE.0 / piece * piece);
        Ok(capacity.holds(&shape.demand).min(shape.max_per_node.unwrap_or(u32::MAX)))
    }

    /// The tests whose answers depend on the shape and the node alone.
    #[inline(always)]
    pub fn fits(&self, id: ShapeId, node: NodeId) -> Result<(), Refusal> {
        if self.is_only_about_room(id) && self.columns.has_room(&self.shape(id).demand, node) {
            Ok(())
        } else {
            self.fits_or_why_not(id, node)
        }
    }

    #[inline(always)]
    fn is_only_about_room(&self, id: ShapeId) -> bool {
        self.shape(id).max_per_node.is_none() && !self.is_choosy(id)
    }

    fn fits_or_why_not(&self, id: ShapeId, node: NodeId) -> Result<(), Refusal> {
        if !self.is_open(node) {
            let state = self.nodes.get(node.index()).map_or(NodeState::Removed, |node| node.status.state());
            return Err(Refusal::NodeClosed(state));
        }
        self.eligible(id, node)?;
        let shape = self.shape(id);
        if let Some((resource, missing)) = self.columns.shortfall(&shape.demand, node) {
            return Err(Refusal::Short { resource, missing });
        }
        if shape.max_per_node.is_some_and(|max| self.count(id, node) >= max) {
            return Err(Refusal::Crowded);
        }
        Ok(())
    }

    /// The tests whose answers are the same on every node.
    #[inline(always)]
    pub fn within_limits(&self, ask: &Ask) -> Result<(), Refusal> {
        if self.ledger.is_limited(ask.account) { self.within_stated_limits(ask) } else { Ok(()) }
    }

    fn within_stated_limits(&self, ask: &Ask) -> Result<(), Refusal> {
        let demand = &self.shape(ask.shape).demand;
        self.ledger.within_limits(ask.account, demand)?;
        match self
            .earlier_holds(ask)
            .find_map(|hold| Some((self.headroom_held(hold, ask)?, hold)).filter(|_| self.binds(hold, ask)))
        {
            Some((queue, hold)) => Err(Refusal::HeadroomHeld { queue, job: hold.stage.job }),
            None => Ok(()),
        }
    }

    /// The queue under whose limit, or limit for each user, the task and the holder do not both fit.
    fn headroom_held(&self, hold: &Hold, ask: &Ask) -> Option<QueueId> {
        let (ledger, layout, account) =
            (&self.ledger, self.ledger.layout(), self.ledger.account(ask.account));
        let is_tight = |limit: &Option<Bound>, used: &Amounts| {
            limit.as_ref().is_some_and(|limit| {
                let mut promised = hold.total();
                promised.add(used, 1);
                limit.first_exceeded(&promised, &self.shape(ask.shape).demand, ledger.capacity()).is_some()
            })
        };
        if hold.account == ask.account && is_tight(&layout.queue(account.queue).user_limit, &account.used) {
            return Some(account.queue);
        }
        let is_shared =
            |id: QueueId| layout.ancestry(ledger.account(hold.account).queue).any(|(above, _)| above == id);
        layout
            .ancestry(account.queue)
            .find(|(id, queue)| is_tight(&queue.limit, ledger.used(*id)) && is_shared(*id))
            .map(|(id, _)| id)
    }

    /// While a limit keeps the holder from starting, only its headroom is held, and the nodes' room is lent.
    fn can_use_room(&self, hold: &Hold) -> bool {
        hold.preempts || self.ledger.within_limits(hold.account, &hold.total()).is_ok()
    }

    /// Whether the task may start on the node, given that it is [within its limits](Room::within_limits).
    #[inline(always)]
    pub fn admits(&self, ask: &Ask, node: NodeId) -> Result<Charge, Refusal> {
        self.fits(ask.shape, node)?;
        let shape = self.shape(ask.shape);
        if !self.holds.is_empty()
            && let Some(hold) = self.earlier_holds(ask).find(|hold| {
                !hold.leaves_enough(node, &shape.demand) && self.binds(hold, ask) && self.can_use_room(hold)
            })
        {
            return Err(Refusal::Held { job: hold.stage.job });
        }
        if let Some(rule) = &self.rule {
            rule.admits(ask.shape, node).map_err(Refusal::Rule)?;
        }
        Ok(self.charge_for(ask.shape, node))
    }

    /// [`Room::admits`] for a search, which tries many nodes and has no use for the reasons.
    #[inline(always)]
    pub fn admit(&self, ask: &Ask, node: NodeId) -> Option<Charge> {
        if !self.columns.has_room(&self.shape(ask.shape).demand, node) {
            None
        } else if self.is_only_about_room(ask.shape) && self.holds.is_empty() && self.rule.is_none() {
            Some(self.charge_for(ask.shape, node))
        } else {
            self.admits_among_others(ask, node)
        }
    }

    /// How many such tasks have room on the node, if it admits one. A hold or a rule may yet refuse the later ones.
    pub fn slots(&self, ask: &Ask, node: NodeId) -> u32 {
        let Shape { demand, max_per_node, .. } = self.shape(ask.shape);
        let allowed = || max_per_node.map_or(u32::MAX, |max| max - self.count(ask.shape, node));
        self.admit(ask, node).map_or(0, |_| self.usable(node, demand).holds(demand).min(allowed()))
    }

    #[inline(never)]
    fn admits_among_others(&self, ask: &Ask, node: NodeId) -> Option<Charge> {
        self.admits(ask, node).ok()
    }

    /// The holds that come before any of the task's own job, and that it might outlast.
    #[inline]
    fn earlier_holds(&self, ask: &Ask) -> impl Iterator<Item = &Hold> {
        let holds = self.holds.iter().take_while(|hold| hold.stage.job != ask.stage.job);
        holds.filter(|hold| hold.outlasted_by(ask.sure_end))
    }

    /// A hold does not bind a queue that is further under its share than the holder's. Otherwise a queue
    /// that always has a job waiting would take every slot that comes free.
    /// Nor does it bind one that would evict the holder as soon as that had started.
    fn binds(&self, hold: &Hold, ask: &Ask) -> bool {
        let [own, holder] = [ask.account, hold.account].map(|account| self.ledger.account(account).queue);
        let ledger = &self.ledger;
        let would_borrow =
            || matches!(ledger.standing_for_turn(ledger.rivals(own, holder).1, |_| true), Standing::Over(_));
        hold.preempts
            || ledger.compare(own, holder).is_ge() && !(ledger.could_reclaim(own, holder) && would_borrow())
    }

    #[inline]
    pub(crate) fn charge_for(&self, shape: ShapeId, node: NodeId) -> Charge {
        let gpu = self.shape(shape).demand.gpu;
        let devices = if gpu.0 > 0 { self.node(node).gpus.choose(gpu) } else { Devices::default() };
        Charge { node, shape, devices }
    }

    fn count(&self, shape: ShapeId, node: NodeId) -> u32 {
        self.counts.get(&(shape, node)).copied().unwrap_or(0)
    }

    /// Takes room for starting tasks that ask the same (`sign` is 1), or exactly undoes that (-1).
    #[inline(always)]
    pub(crate) fn reserve(
        &mut self,
        ask: &Ask,
        charges: impl IntoIterator<Item = Charge> + Clone,
        sign: i64,
    ) {
        self.charge(ask.shape, charges.clone(), Some(ask.account), sign);
        for hold in self.holds.iter_mut().filter(|hold| hold.outlasted_by(ask.sure_end)) {
            let demand = &self.shapes[ask.shape.index()].demand;
            charges.clone().into_iter().for_each(|charge| hold.charge(charge.node, demand, sign));
        }
    }

    /// The charges are all of one shape. Leaves holds alone: the cell plans them again when room is freed.
    #[inline(always)]
    pub(crate) fn charge(
        &mut self,
        id: ShapeId,
        charges: impl IntoIterator<Item = Charge> + Clone,
        account: Option<AccountId>,
        sign: i64,
    ) {
        let (shape, mut tasks) = (&*self.shapes[id.index()], 0);
        for charge in charges.clone() {
            self.columns.add_cpu_and_memory(charge.node, &shape.demand, -sign);
            tasks += sign;
        }
        if let Some(account) = account {
            self.ledger.charge(account, &shape.demand, tasks);
        }
        if shape.demand.gpu.0 > 0
            || !shape.demand.named().is_empty()
            || shape.max_per_node.is_some()
            || self.rule.is_some()
        {
            charges.into_iter().for_each(|charge| self.charge_the_rest(charge, sign));
        }
    }

    #[inline(never)]
    fn charge_the_rest(&mut self, charge: Charge, sign: i64) {
        let Charge { node, devices, .. } = charge;
        let shape = &*self.shapes[charge.shape.index()];
        self.columns.add_named(node, &shape.demand, -sign);
        if shape.demand.gpu.0 > 0 {
            let gpus = &mut self.nodes[node.index()].gpus;
            gpus.charge(shape.demand.gpu, devices, sign);
            self.columns.set_gpu_reach(node, gpus.reach());
        }
        if shape.max_per_node.is_some() {
            let count = self.counts.entry((charge.shape, node)).or_default();
            *count = count.wrapping_add_signed(sign as i32);
            if *count == 0 {
                self.counts.remove(&(charge.shape, node));
            }
        }
        if let Some(rule) = &mut self.rule {
            rule.charged(charge.shape, node, sign);
        }
    }

    pub(crate) fn charge_ledger(&mut self, ask: &Ask, times: i64) {
        self.ledger.charge(ask.account, &self.shapes[ask.shape.index()].demand, times);
    }

    pub(crate) fn define_shape(&mut self, id: ShapeId, shape: Arc<Shape>) {
        self.rule.iter_mut().for_each(|rule| rule.defined(id, Some(&shape)));
        match self.shapes.get_mut(id.index()) {
            Some(unused) => *unused = shape,
            None => self.shapes.push(shape),
        }
    }

    /// Adds the next node, or changes one under whatever runs on it.
    pub(crate) fn set_node(&mut self, id: NodeId, spec: &Arc<NodeSpec>, status: NodeStatus) {
        if id.index() == self.nodes.len() {
            self.columns.make_room_for(id);
            self.nodes.push(Node {
                spec: spec.clone(),
                status,
                strain: Strain::default(),
                gpus: Default::default(),
            });
        } else {
            self.count_node(id, -1);
            let node = &mut self.nodes[id.index()];
            (node.spec, node.status) = (spec.clone(), status);
        }
        self.count_node(id, 1);
        let gpus = &mut self.nodes[id.index()].gpus;
        gpus.resize(spec.capacity.gpu);
        self.columns.set_gpu_reach(id, gpus.reach());
        self.columns.set_open(id, status.state() == NodeState::Ready);
        if let Some(rule) = &mut self.rule {
            rule.described(id, (status.presence != Presence::Removed).then_some(spec));
        }
    }

    pub(crate) fn set_strain(&mut self, node: NodeId, strain: Strain) {
        self.nodes[node.index()].strain = strain;
    }

    /// Whether a task stays within what a node offers under its load. An empty node takes any one task.
    pub fn is_within_offer(&self, shape: ShapeId, id: NodeId) -> bool {
        let Node { spec, strain, .. } = self.node(id);
        let used = spec.capacity.cpu.0 - self.headroom(id)[0];
        used == 0 || used + self.shape(shape).demand.cpu.0 <= strain.offered(spec.capacity.cpu).0
    }

    fn count_node(&mut self, id: NodeId, sign: i64) {
        let Node { spec, status, .. } = &self.nodes[id.index()];
        self.columns.add_cpu_and_memory(id, &spec.capacity, sign);
        self.columns.add_named(id, &spec.capacity, sign);
        if status.is_member() {
            self.ledger.add_capacity(&spec.capacity, sign);
        }
        if !spec.taints.is_empty() {
            self.tainted_nodes = self.tainted_nodes.wrapping_add_signed(sign as isize);
        }
    }

    pub(crate) fn set_hold(&mut self, stage: StageId, hold: Option<Hold>) {
        self.holds.retain(|other| other.stage != stage);
        self.holds.extend(hold);
        self.holds.sort_by_key(Hold::rank);
        self.ledger.set_held(&self.holds);
    }
}
