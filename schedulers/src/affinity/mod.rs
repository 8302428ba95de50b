//! Placing tasks on the hardware that suits them.

mod books;
mod demand;
mod grades;
mod hardware;
mod patience;
mod survey;

use std::sync::Arc;

use ohm_cellstate::{
    Ask, AttemptId, BLOCK, Change, Charge, NodeId, Profile, QueueId, Room, SchedulerId, ShapeId, Start,
    State, Time, nodes_in,
};

pub(crate) use self::books::Surcharges;
pub use self::books::Tenant;
use self::books::{Accounts, Books, Entry};
use self::grades::{Grades, grades_in, set_of};
pub use self::hardware::{NodeCluster, NodeClusters};
pub(crate) use self::patience::Waiter;
use self::patience::{Offer, Pass, Patience};
use self::survey::Survey;
use crate::backlog::Backlog;
use crate::chooser::Gate;
use crate::{Seating, Wait};

/// Nodes to look at before the next round, each once.
#[derive(Debug, Default)]
struct Marks {
    masks: Vec<u64>,
    blocks: Vec<usize>,
}

impl Marks {
    #[inline]
    fn add(&mut self, node: NodeId) {
        let block = node.index() / BLOCK;
        self.masks.resize(self.masks.len().max(block + 1), 0);
        self.blocks.extend((self.masks[block] == 0).then_some(block));
        self.masks[block] |= 1 << (node.index() % BLOCK);
    }

    fn take(&mut self) -> impl Iterator<Item = NodeId> {
        self.blocks.drain(..).flat_map(|block| nodes_in(block, std::mem::take(&mut self.masks[block])))
    }
}

#[derive(Debug)]
pub(crate) struct Affinity {
    scheduler: SchedulerId,
    grades: Grades,
    survey: Survey,
    books: Books,
    patience: Patience,
    /// Nodes whose description or status has changed.
    described: Marks,
    /// Nodes whose free room has changed.
    charged: Marks,
}

impl Affinity {
    pub fn new(seating: &Seating, state: &State, backlog: &mut Backlog, cell: &State) -> Self {
        let (survey, books, patience, described, charged) = Default::default();
        let (scheduler, grades) = (seating.id.scheduler, Grades::new(seating));
        let mut affinity = Self { scheduler, grades, survey, books, patience, described, charged };
        affinity.restart(state, backlog);
        affinity.take_over(affinity.tenants(cell), state);
        affinity.price_again(state.room(), backlog);
        affinity
    }

    /// Whether some nodes are faster than others. If not, it has no part in a round.
    #[inline]
    pub fn matters(&self) -> bool {
        self.grades.all.len() > 1
    }

    fn serves(&self, queue: QueueId, state: &State) -> bool {
        state.layout().queue(queue).scheduler == Some(self.scheduler)
    }

    /// What it needs of the cell beside a new replica.
    pub fn tenants(&self, cell: &State) -> Vec<(AttemptId, Tenant)> {
        let jobs = self.matters().then(|| cell.jobs().filter(|job| self.serves(job.queue, cell)));
        let stages = jobs.into_iter().flatten().flat_map(|job| job.stage_ids().map(|id| (id, job.account)));
        let tenants = stages.flat_map(|(stage, account)| {
            let running = cell.attempts_of(stage).filter(|attempt| !attempt.is_queued);
            running.map(move |attempt| {
                (attempt.id, Tenant { stage, account, charge: attempt.charge, since: attempt.since })
            })
        });
        tenants.collect()
    }

    /// From a new replica, before a [restart](Affinity::restart).
    pub fn take_over(&mut self, tenants: Vec<(AttemptId, Tenant)>, state: &State) {
        self.books = Books::of(tenants, state);
    }

    /// The backlog is new, and any node may have changed.
    pub fn restart(&mut self, state: &State, backlog: &mut Backlog) {
        self.grades.all.iter_mut().for_each(|grade| grade.chooser.forget_nodes());
        self.follow_all(state.room(), backlog);
    }

    /// `state` is from before the changes.
    #[inline]
    pub fn observe(&mut self, run: &[Change], state: &State, surcharges: &mut Surcharges) {
        if state.room().ledger().capacity().gpu.0 > 0 {
            self.grades.all.iter_mut().for_each(|grade| grade.chooser.observe(run, state));
        }
        match &run[0] {
            Change::NodeSet { node, .. } => self.described.add(*node),
            Change::ShapeDefined { id, .. } => self.grades.note_shape_changed(*id),
            _ if self.matters() => self.observe_room(run, state, surcharges),
            _ => {}
        }
    }

    fn observe_room(&mut self, run: &[Change], state: &State, surcharges: &mut Surcharges) {
        let accounts = &mut Accounts { room: state.room(), grades: &self.grades, surcharges };
        for change in run {
            match change {
                Change::Placed(own) | Change::Promoted(own) if own.start != Start::Queued => {
                    self.charged.add(own.charge.node);
                    if self.serves(state.room().ledger().account(own.account).queue, state) {
                        let (stage, charge, now) = (own.task.stage_id(), own.charge, state.time());
                        let entry =
                            Entry::of(Tenant { stage, account: own.account, charge, since: now }, state);
                        self.books.start(own.attempt, entry, accounts);
                        self.patience.note_progress(stage, now);
                        if let Some(profile) = entry.profile {
                            let task = columns(state.room(), charge.shape);
                            self.patience.note_demand(profile, task, self.books.in_use(profile), now);
                        }
                    }
                }
                Change::Ended(ending) => {
                    self.charged.add(ending.charge.node);
                    self.books.end(ending.attempt, accounts);
                }
                Change::Occupied { charge, .. } | Change::Vacated { charge, .. } => {
                    self.charged.add(charge.node)
                }
                _ => {}
            }
        }
    }

    /// Before a round. Nodes are clustered only while work waits.
    pub fn refresh(&mut self, state: &State, backlog: &mut Backlog, is_sweep: bool) {
        let (room, grades) = (state.room(), self.grades.all.len());
        if !self.described.blocks.is_empty() {
            self.follow(room);
        }
        if self.matters()
            && state.has_ready_tasks()
            && let Some((members, clusters)) = self.survey.advance(room)
        {
            self.grades.adopt(members, clusters);
            self.follow_all(room, backlog);
        } else if self.grades.all.len() != grades {
            self.follow_all(room, backlog);
        }
        if is_sweep {
            self.patience.retain(|stage| state.stage(stage).is_some());
            self.grades.all.iter_mut().for_each(|grade| grade.chooser.doubt_leads());
        }
        if self.matters() {
            self.recount(room);
            self.patience.begin_turns();
        }
    }

    fn follow(&mut self, room: &Room) {
        for node in self.described.take() {
            if self.grades.follow(room, node) {
                self.survey.note_change();
            }
        }
        self.grades.note_nodes_changed(room);
    }

    fn follow_all(&mut self, room: &Room, backlog: &mut Backlog) {
        (0..room.node_slots()).for_each(|node| self.described.add(NodeId::from_index(node)));
        self.follow(room);
        self.grades.score();
        self.price_again(room, backlog);
    }

    fn price_again(&mut self, room: &Room, backlog: &mut Backlog) {
        self.books.price_again(&mut Accounts {
            room,
            grades: &self.grades,
            surcharges: &mut backlog.surcharges,
        });
        backlog.set_waits_for_hardware(self.matters());
        backlog.upset();
    }

    /// Brings the grades in line with the room, so that searches see what has been freed.
    pub fn recount(&mut self, room: &Room) {
        let mut changed = 0;
        for node in self.charged.take() {
            if let Some(grade) = self.grades.of(node) {
                self.grades.recount(room, node);
                self.grades.all[grade].chooser.note_freed([node]);
                changed |= 1 << grade;
            }
        }
        grades_in(changed).for_each(|grade| self.grades.all[grade].chooser.refresh(room));
    }

    /// After the replica has drafted it.
    pub fn draft(
        &mut self,
        ask: &Ask,
        charge: Charge,
        now: Time,
        state: &State,
        surcharges: &mut Surcharges,
    ) {
        let entry = Entry::of(Tenant { stage: ask.stage, account: ask.account, charge, since: now }, state);
        self.books.draft(entry, &mut Accounts { room: state.room(), grades: &self.grades, surcharges });
        self.grades.recount(state.room(), charge.node);
    }

    /// As the replica undoes all but the first `kept` of its draft.
    pub fn undo_draft(&mut self, kept: usize, room: &Room, surcharges: &mut Surcharges) {
        let accounts = &mut Accounts { room, grades: &self.grades, surcharges };
        while let Some(entry) = self.books.undraft(kept, accounts) {
            self.charged.add(entry.charge.node);
        }
    }

    /// Whether no node is better for the profile.
    pub fn is_best(&self, node: NodeId, profile: Option<Profile>) -> bool {
        self.grades.of(node).is_some_and(|grade| self.grades.is_best(grade, profile))
    }

    /// How much longer a task takes on one node than on another, as a part of its time on a standard node.
    pub fn loss(&self, node: NodeId, other: NodeId, profile: Option<Profile>) -> f64 {
        let grades = self.grades.of(node).zip(self.grades.of(other));
        grades.map_or(0.0, |(grade, other)| self.grades.loss(grade, other, profile))
    }

    /// Room in the best grade that has any and is not passed up.
    pub fn choose(
        &mut self,
        gate: &Gate<'_>,
        profile: Option<Profile>,
        waiter: Option<Waiter>,
        now: Time,
    ) -> Result<Option<Charge>, Wait> {
        let (room, shape, mut first_pass) = (gate.room, gate.ask.shape, None::<Pass>);
        let demand = columns(room, shape);
        let has_room = |grade: &usize| (0..3).all(|at| demand[at] <= self.grades.all[*grade].free[at]);
        let mut untried = set_of((0..self.grades.all.len()).filter(has_room));
        while let Some(grade) = self.grades.first_of(untried, profile, demand) {
            untried &= !(1 << grade);
            let Some(charge) = self.grades.all[grade].chooser.choose(gate, profile) else { continue };
            let Some(waiter) = waiter.filter(|_| !self.grades.is_best(grade, profile)) else {
                return Ok(Some(charge));
            };
            let homes = self.grades.homes_of(room, shape);
            let (grades, books) = (&self.grades, &self.books);
            let offer = Offer { room, grades, books, grade, shape, profile, homes, leaves_reserve: true };
            let Some(pass) = self.patience.judge(&waiter, &offer, now) else { return Ok(Some(charge)) };
            first_pass = first_pass.filter(|first| first.until <= pass.until).or(Some(pass));
            if pass.is_for_itself {
                break;
            }
        }
        let Some((waiter, pass)) = waiter.zip(first_pass) else { return Ok(None) };
        self.patience.note_pass(&waiter, (profile, demand), pass, now);
        Err(Wait::Unsuited(pass.until))
    }

    /// The nodes for a standing claim, unless any will do. A reserve is left only by one that has just passed up
    /// room: in a full cell, it would be another scheduler that took it.
    pub fn accepted_nodes(
        &mut self,
        room: &Room,
        (shape, profile): (ShapeId, Option<Profile>),
        (waiter, has_passed): (Waiter, bool),
        now: Time,
    ) -> Option<Arc<[NodeId]>> {
        let (homes, grades, books) = (self.grades.homes_of(room, shape), &self.grades, &self.books);
        let is_accepted = |&grade: &usize| {
            let offer =
                Offer { room, grades, books, grade, shape, profile, homes, leaves_reserve: has_passed };
            self.patience.judge(&waiter, &offer, now).is_none()
        };
        let accepted = set_of((0..self.grades.all.len()).filter(is_accepted));
        (homes & !accepted != 0).then(|| {
            self.patience.start_clock(waiter.stage, now);
            self.grades.nodes_of(accepted)
        })
    }

    /// Before a rehearsal, in which the same stages come again.
    pub fn begin_turns(&mut self) {
        self.patience.begin_turns();
    }
}

/// CPU, memory and GPU.
fn columns(room: &Room, shape: ShapeId) -> [i64; 3] {
    room.shape(shape).demand.columns()
}

#[inline]
fn add(sum: &mut [i64; 3], columns: [i64; 3], times: i64) {
    sum.iter_mut().zip(columns).for_each(|(sum, own)| *sum += own * times);
}
