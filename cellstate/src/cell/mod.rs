//! The cell: the one authority, which turns requests and facts into changes.

mod commit;
mod ending;
mod evictions;
mod holds;
mod jobs;
mod mirror;
mod nodes;
mod oversight;
mod progress;
mod retry;
mod shields;
mod slots;
mod standing;
mod successors;
mod turnstile;
mod victims;

use std::collections::BTreeSet;
use std::mem::MaybeUninit;
use std::sync::Arc;

use rustc_hash::FxHashMap;

pub use self::jobs::Target;
pub use self::mirror::Heading;
pub use self::retry::Archive;
use crate::log::ChangeLog;
use crate::room::Watch;
use crate::{
    Account, AccountId, Batch, Change, Fate, Invalid, Job, JobId, Ledger, Name, NodeId, Presence, QueueId,
    Replica, RuleTag, SchedulerId, Scope, Seat, Shape, ShapeId, Sharing, Span, SpanRule, State, TaskId, Time,
    Version,
};

/// Why an operation was not carried out. Nothing has changed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Rejected {
    #[error(transparent)]
    Invalid(#[from] Invalid),
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    Forbidden(String),
    /// It makes no sense in the present state.
    #[error("{0}")]
    Conflict(String),
    /// A limit has been reached; it may work later.
    #[error("{0}")]
    Full(String),
}

/// Which schedulers should run a round.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct News {
    /// One bit for each scheduler whose waiting work has changed.
    work_for: u64,
    /// A task that did not fit before may fit now.
    room_freed: bool,
}

impl News {
    pub fn merge(&mut self, other: Self) {
        self.work_for |= other.work_for;
        self.room_freed |= other.room_freed;
    }

    pub fn is_empty(self) -> bool {
        self == Self::default()
    }

    pub fn concerns(self, scheduler: SchedulerId, waits_for_room: bool) -> bool {
        self.work_for >> scheduler.0 & 1 == 1 || self.room_freed && waits_for_room
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    Backoff(TaskId),
    SetAside(NodeId),
}

/// A node's version: a claim or a change to the node moves it, and the end of a task does not.
#[derive(Clone, Copy, Debug, Default)]
struct NodeVersion {
    version: Version,
    placer: Option<SchedulerId>,
}

/// A driver calls [`Cell::advance`], then any operations, then [`Cell::seal`].
#[derive(Debug, Default)]
pub struct Cell {
    state: State,
    unsealed: Vec<Change>,
    news: News,
    log: ChangeLog,

    // The rest follows from the state, or can be lost in a restart without harm.
    node_ids: FxHashMap<Name, NodeId>,
    node_versions: Vec<NodeVersion>,
    vacant_nodes: Vec<NodeId>,
    shape_ids: FxHashMap<Arc<Shape>, ShapeId>,
    shape_users: Vec<u32>,
    vacant_shapes: Vec<ShapeId>,
    account_ids: FxHashMap<(QueueId, Name), AccountId>,
    slots: slots::Slots,
    /// Unfinished jobs by queue, each including its descendants.
    job_counts: Vec<u32>,
    /// The same by account.
    user_job_counts: Vec<u32>,
    turnstiles: turnstile::Turnstiles,
    /// Jobs that would have had their turn if any node could hold them, and the nodes that have joined meanwhile.
    too_large: BTreeSet<turnstile::Turn>,
    joined: Vec<NodeId>,
    dependents: FxHashMap<JobId, BTreeSet<JobId>>,
    timers: BTreeSet<(Time, Timer)>,
    /// Nodes where room was freed since the last seal, while there are holds or standing claims.
    freed: Vec<NodeId>,
    hold_terms: Vec<holds::Terms>,
    survey: victims::Survey,
    shields: shields::Shields,
    /// When use was last added to the past.
    sampled: Time,
    watches: FxHashMap<NodeId, Watch>,
    standing: Vec<standing::List>,
    paces: successors::Paces,
    /// For each node, the jobs whose tasks failed there and then succeeded elsewhere.
    blame: FxHashMap<NodeId, Vec<JobId>>,
}

impl Cell {
    /// Opens a new epoch on a stored state, or on an empty one. No node counts as connected yet.
    pub fn open(state: State, now: Time) -> Self {
        let mut cell = Self::fork(state, now);
        for node in Vec::from_iter(cell.state.room.nodes().map(|(id, _)| id)) {
            cell.disconnect(node);
        }
        cell
    }

    /// A cell that goes on from a copy of another's state, in a new epoch, with the same nodes in touch.
    pub fn fork(mut state: State, now: Time) -> Self {
        assert_eq!(state.scope, Scope::Cell);
        (state.version, state.time) = (state.version.next_epoch(), now.max(state.time));
        let mut cell = Self { state, ..Self::default() };
        cell.rebuild_indexes();
        let layout = cell.state.room.ledger.layout().clone();
        // So that the new epoch is on record even if nothing else happens.
        cell.emit(Change::Configured(layout));
        for stage in cell.state.room.holds().iter().map(|hold| hold.stage).collect::<Vec<_>>() {
            cell.emit(Change::Held { stage, hold: None });
        }
        cell.sampled = cell.now();
        cell.recount_turnstiles();
        cell
    }

    fn rebuild_indexes(&mut self) {
        let room = &self.state.room;
        self.node_versions =
            vec![NodeVersion { version: self.state.version, placer: None }; room.node_slots()];
        for id in (0..room.node_slots()).map(NodeId::from_index) {
            let node = room.node(id);
            match node.status.presence {
                Presence::Removed => self.vacant_nodes.push(id),
                _ => _ = self.node_ids.insert(node.spec.name.clone(), id),
            }
            self.timers.extend(node.status.set_aside.map(|aside| (aside.until, Timer::SetAside(id))));
        }
        self.user_job_counts = vec![0; room.ledger.accounts().len()];
        let accounts = room.ledger.accounts().iter().zip((0..).map(AccountId));
        self.account_ids =
            accounts.map(|(account, id)| ((account.queue, account.user.clone()), id)).collect();
        self.slots = slots::Slots::of(self.state.attempts.slots());

        self.shape_users = vec![0; room.shapes().len()];
        self.state.occupants.values().for_each(|charge| self.shape_users[charge.shape.index()] += 1);
        let mut jobs: Vec<_> = self.state.jobs.keys().copied().collect();
        jobs.sort_unstable();
        for id in jobs {
            self.index_job(id);
            let job = &self.state.jobs[&id];
            for (stage_id, stage) in job.stage_ids().zip(&job.stages) {
                self.shape_users[stage.shape.index()] += 1;
                for task in stage.delayed().into_iter().flat_map(|delayed| delayed.iter()) {
                    self.timers.insert((stage.record(task).not_before, Timer::Backoff(stage_id.task(task))));
                }
            }
        }
        for (shape, id) in self.state.room.shapes().iter().zip((0..).map(ShapeId)) {
            match self.shape_users[id.index()] {
                0 => self.vacant_shapes.push(id),
                _ => _ = self.shape_ids.insert(shape.clone(), id),
            }
        }
    }

    #[inline]
    pub fn state(&self) -> &State {
        &self.state
    }

    pub fn now(&self) -> Time {
        self.state.time
    }

    /// Moves the time on, never back, and does what has fallen due.
    pub fn advance(&mut self, now: Time) {
        assert!(
            self.unsealed.is_empty() || now <= self.now(),
            "a batch has one time, so seal before advancing"
        );
        self.state.time = now.max(self.now());
        while let Some(&(due, timer)) = self.timers.first()
            && due <= self.now()
        {
            self.timers.pop_first();
            match timer {
                Timer::Backoff(task) => self.end_backoff(task),
                Timer::SetAside(node) => self.end_set_aside(node),
            }
        }
        self.lapse_holds();
        if self.next_sample().is_some_and(|due| due <= self.now()) {
            self.sampled = self.now();
            self.emit(Change::UseSampled);
        }
    }

    fn next_sample(&self) -> Option<Time> {
        let half_life = self.state.layout().half_life().filter(|_| !self.state.room.ledger.is_blank())?;
        Some((self.sampled + Span(half_life.0 / Ledger::SAMPLES_PER_HALF_LIFE)).max(self.now()))
    }

    /// When [`Cell::advance`] next has something to do.
    pub fn next_deadline(&self) -> Option<Time> {
        self.timers
            .first()
            .map(|(due, _)| *due)
            .into_iter()
            .chain(self.next_lapse())
            .chain(self.next_sample())
            .min()
    }

    /// Hands out freed room, and appends all changes since the last call to the log as one batch.
    #[inline]
    pub fn seal(&mut self) -> (Option<Arc<Batch>>, News) {
        let is_idle = self.unsealed.is_empty() && self.hold_terms.is_empty() && self.paces.is_empty();
        if is_idle { (None, std::mem::take(&mut self.news)) } else { self.seal_changes() }
    }

    fn seal_changes(&mut self) -> (Option<Arc<Batch>>, News) {
        if !self.joined.is_empty() {
            self.reconsider_too_large();
        }
        let mut freed = std::mem::take(&mut self.freed);
        if self.hands_out_room() {
            freed.sort_unstable();
            freed.dedup();
            self.review_holds(&freed);
            self.serve_standing_claims(&freed);
        }
        self.queue_successors();
        let news = std::mem::take(&mut self.news);
        if self.unsealed.is_empty() {
            return (None, news);
        }
        let changes = std::mem::take(&mut self.unsealed);
        let batch =
            Arc::new(Batch { from: self.state.version.minus(changes.len()), at: self.now(), changes });
        self.log.push(batch.clone());
        (Some(batch), news)
    }

    /// The batches that bring a replica up to date. If the log has dropped some, it needs a new copy.
    pub fn changes_since(&self, version: Version) -> Option<impl Iterator<Item = &Arc<Batch>>> {
        self.log.since(version)
    }

    /// Says that every replica has fetched the changes up to `version`, so their memory can be reused while it is warm.
    pub fn drop_changes_before(&mut self, version: Version) {
        self.log.drop_before(version);
    }

    pub fn replica(&self, scope: Scope) -> Replica {
        assert!(self.unsealed.is_empty(), "a replica starts between batches");
        Replica::of(&self.state, scope)
    }

    /// Sets the queue tree and its schedulers. A change that would strand a job is refused.
    pub fn configure(&mut self, sharing: &Sharing, seats: &[Seat]) -> Result<(), Invalid> {
        let layout = self.state.layout().reconfigured(sharing, seats)?;
        let stranded = self.state.jobs().filter(|job| layout.queue(job.queue).scheduler.is_none());
        if let Some(job) = stranded.min_by_key(|job| job.id) {
            let place = format!("queue {:?}", layout.queue(job.queue).name);
            let cause = format!(
                "job {} is unfinished in it, so the configuration must have it as a leaf; `stopped` lets it empty",
                job.id
            );
            return Err(Invalid::new(place, cause));
        }
        self.standing.clear();
        self.emit(Change::Configured(Arc::new(layout)));
        self.recount_turnstiles();
        Ok(())
    }

    /// Installs the rule that spans nodes. Only replicas taken afterwards carry it.
    pub fn set_rule(&mut self, mut rule: Box<dyn SpanRule>) {
        let room = &self.state.room;
        room.nodes().for_each(|(id, node)| rule.described(id, Some(&node.spec)));
        let shapes = (0..).map(ShapeId).zip(room.shapes()).filter(|(id, _)| self.shape_users[id.index()] > 0);
        shapes.for_each(|(id, shape)| rule.defined(id, Some(shape)));
        let placed =
            self.state.attempts().filter(|attempt| !attempt.is_queued).map(|attempt| &attempt.charge);
        for charge in placed.chain(self.state.occupants.values()) {
            rule.charged(charge.shape, charge.node, 1);
        }
        self.state.room.rule = Some(rule);
    }

    /// Tells the rule, and each copy of it in its turn, of a fact that is neither a node's nor a task's.
    pub fn notify(&mut self, notice: RuleTag) {
        self.emit(Change::Noticed(notice));
    }

    #[inline(always)]
    fn emit(&mut self, change: Change) {
        match &change {
            // Under a rule such as affinity, one task's arrival can make room for another.
            Change::Placed(_) | Change::Promoted(_) => self.news.room_freed |= self.state.room.rule.is_some(),
            Change::Ended(ending) if ending.fate == Fate::Succeeded => self.note_freed(ending.charge.node),
            other => self.note_news(other),
        }
        self.state.apply(std::slice::from_ref(&change));
        self.unsealed.push(change);
    }

    /// Makes room in the batch, and writes to it at once. Other threads have read that memory as earlier batches,
    /// and taking it back from their caches is far quicker in one sweep than a change at a time.
    fn expect_changes(&mut self, count: usize) {
        self.unsealed.reserve(count);
        if self.state.is_large() {
            self.unsealed.spare_capacity_mut()[..count].fill_with(MaybeUninit::zeroed);
        }
    }

    fn note_news(&mut self, change: &Change) {
        let queue = match change {
            Change::JobAdded(job) => Some(job.queue),
            Change::JobFinished(_) => None,
            other => other.job().and_then(|job| self.state.job(job)).map(|job| job.queue),
        };
        if let Some(scheduler) = queue.and_then(|queue| self.state.layout().queue(queue).scheduler) {
            self.news.work_for |= 1 << scheduler.0;
        }
        match change {
            Change::JobAdded(job) if job.speculates() => self.note_speculation(),
            Change::StageAdded { stage, .. } if stage.spec.rules.speculate => self.note_speculation(),
            Change::Ended(ending) => self.note_freed(ending.charge.node),
            Change::Vacated { charge, .. } => self.note_freed(charge.node),
            Change::NodeSet { node, .. } => self.note_freed(*node),
            Change::Occupied { .. } => self.news.room_freed |= self.state.room.rule.is_some(),
            Change::Strained { node, strain } if strain.offer > self.state.room.node(*node).strain.offer => {
                self.note_freed(*node)
            }
            Change::Held { .. } | Change::Noticed(_) => self.news.room_freed = true,
            Change::Configured(_) => self.news.work_for = u64::MAX,
            _ => {}
        }
    }

    fn note_speculation(&mut self) {
        if let Some(scheduler) = self.state.layout().scheduler_id(Seat::SPECULATION) {
            self.news.work_for |= 1 << scheduler.0;
        }
    }

    #[inline]
    fn note_freed(&mut self, node: NodeId) {
        self.news.room_freed = true;
        if self.hands_out_room() {
            self.freed.push(node);
        }
    }

    #[inline]
    fn hands_out_room(&self) -> bool {
        !self.hold_terms.is_empty() || !self.standing.is_empty()
    }

    /// For jobs that the caller knows to be unfinished.
    #[inline]
    fn job(&self, id: JobId) -> &Job {
        &self.state.jobs[&id]
    }

    fn use_shape(&mut self, shape: &Arc<Shape>) -> ShapeId {
        let id = self.shape_ids.get(shape).copied().unwrap_or_else(|| {
            let id = self.vacant_shapes.pop().unwrap_or(ShapeId::from_index(self.shape_users.len()));
            self.shape_users.resize(self.shape_users.len().max(id.index() + 1), 0);
            self.shape_ids.insert(shape.clone(), id);
            self.emit(Change::ShapeDefined { id, shape: shape.clone() });
            id
        });
        self.shape_users[id.index()] += 1;
        id
    }

    fn release_shape(&mut self, id: ShapeId) {
        self.shape_users[id.index()] -= 1;
        if self.shape_users[id.index()] == 0 {
            self.shape_ids.remove(self.state.room.shape(id));
            self.vacant_shapes.push(id);
            if self.state.room.rule.is_some() {
                self.emit(Change::ShapeReleased(id));
            }
        }
    }

    fn account(&mut self, queue: QueueId, user: &Name) -> AccountId {
        let key = (queue, user.clone());
        self.account_ids.get(&key).copied().unwrap_or_else(|| {
            let id = AccountId::from_index(self.account_ids.len());
            self.account_ids.insert(key, id);
            self.emit(Change::AccountOpened(Box::new(Account {
                queue,
                user: user.clone(),
                used: Default::default(),
                past: Default::default(),
            })));
            id
        })
    }
}
