//! The queue tree, and which scheduler serves each leaf.

mod access;
mod bound;
mod reclaim;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use self::access::Access;
pub use self::access::Gate;
pub use self::bound::Bound;
pub(crate) use self::bound::WHOLE;
use crate::limits::{MAX_QUEUE_DEPTH, MAX_QUEUES, MAX_SCHEDULERS};
use crate::{
    Bytes, Invalid, Milli, Name, Ordering, Principal, QueueId, QueueSpec, Quota, SchedulerId, Sharing, Span,
    check_name, did_you_mean, require,
};

const MAX_WEIGHT: Milli = Milli::whole(1_000_000);
/// A shorter one would have the cell write down its use several times a second.
const SHORTEST_HALF_LIFE: Span = Span::from_secs(10);

/// A queue with everything that it inherits filled in.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Queue {
    pub name: Name,
    pub parent: Option<QueueId>,
    pub depth: u8,
    /// Set on leaves, which are the queues that take jobs.
    pub scheduler: Option<SchedulerId>,
    pub weight: Milli,
    pub guarantee: Option<Bound>,
    /// Only where one is stated; those of the ancestors hold too.
    pub limit: Option<Bound>,
    /// For each user in each leaf below.
    pub user_limit: Option<Bound>,
    /// If `user_limit` is a multiple of the guarantee. As in YARN, a user may then pass it by one task.
    pub user_limit_factor: Option<Milli>,
    /// The part of the queue that a user may have however many others wait.
    pub min_user_share: Option<Milli>,
    pub ordering: Option<Ordering>,
    pub max_jobs: Option<u32>,
    pub user_max_jobs: Option<u32>,
    pub max_running_jobs: Option<u32>,
    /// Only where stated, as is `admin`; those of the ancestors count too.
    pub submit: Option<Vec<Principal>>,
    pub admin: Vec<Principal>,
    pub preempt: bool,
    /// Its tasks are not evicted sooner.
    pub min_run_time: Span,
    pub allow_unpreemptible: bool,
    pub max_priority: Option<i32>,
    pub max_time: Option<Span>,
    pub default_memory: Option<Bytes>,
    pub stopped: bool,
}

impl Queue {
    fn root() -> Self {
        Self {
            name: "".into(),
            parent: None,
            depth: 0,
            scheduler: None,
            weight: Milli::ONE,
            guarantee: None,
            limit: None,
            user_limit: None,
            user_limit_factor: None,
            min_user_share: None,
            ordering: None,
            max_jobs: None,
            user_max_jobs: None,
            max_running_jobs: None,
            submit: None,
            admin: Vec::new(),
            preempt: false,
            min_run_time: Span::from_secs(10),
            allow_unpreemptible: true,
            max_priority: None,
            max_time: None,
            default_memory: None,
            stopped: false,
        }
    }
}

/// What the cell knows of a scheduler: its name, and the queues that it may place work for.
#[derive(Clone, Debug, PartialEq)]
pub struct Seat {
    pub name: Name,
    /// Leaves or whole subtrees; the empty path is the whole tree.
    pub queues: Vec<Name>,
    pub lending: Lending,
}

impl Seat {
    /// The name of the scheduler that launches backups. It serves no queue.
    pub const SPECULATION: &str = "speculation";
}

/// How a scheduler's queues divide room that is beyond their guarantees.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Lending {
    #[default]
    ByWeight,
    ByGuarantee,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Layout {
    /// A queue keeps its id for good, so one that left the configuration stays here, out of `by_name`.
    queues: Vec<Queue>,
    by_name: BTreeMap<Name, QueueId>,
    /// Ids are likewise kept by name; the flag says whether the scheduler is still configured.
    schedulers: Vec<(Name, bool)>,
    access: Access,
    half_life: Option<Span>,
}

impl Default for Layout {
    fn default() -> Self {
        let (by_name, schedulers, access, half_life) = Default::default();
        Self { queues: vec![Queue::root()], by_name, schedulers, access, half_life }
    }
}

impl Layout {
    /// The layout that follows this one. A queue that only a scheduler names is implied, like a parent.
    pub fn reconfigured(&self, sharing: &Sharing, seats: &[Seat]) -> Result<Self, Invalid> {
        let (specs, half_life) = (with_implied(&sharing.queues, seats)?, sharing.half_life);
        let is_long_enough = half_life.is_none_or(|span| span >= SHORTEST_HALF_LIFE);
        require!(is_long_enough, "half_life", "must be at least {SHORTEST_HALF_LIFE}");
        let mut next = Self { by_name: BTreeMap::new(), half_life, ..self.clone() };
        next.queues.iter_mut().for_each(|queue| queue.scheduler = None);
        let known: BTreeMap<_, _> = self.queues.iter().map(|queue| &queue.name).zip(0..).collect();
        // A path sorts after its prefixes, so parents come first.
        for (name, spec) in &specs {
            let queue = next.resolve(spec).map_err(|fault| fault.within(format_args!("queue {name:?}")))?;
            let id = known.get(name).map_or(QueueId::from_index(next.queues.len()), |id| QueueId(*id));
            match next.queues.get_mut(id.index()) {
                Some(old) => *old = queue,
                None => next.queues.push(queue),
            }
            next.by_name.insert(name.clone(), id);
        }
        next.sum_guarantees()?;
        next.seat(seats)?;
        next.weigh_by_guarantees(&specs, seats);
        next.set_access(sharing)?;
        Ok(next)
    }

    fn resolve(&self, spec: &QueueSpec) -> Result<Queue, Invalid> {
        let parent_id = spec.name.rsplit_once('.').map_or(QueueId::ROOT, |(path, _)| self.by_name[path]);
        let parent = self.queue(parent_id);
        let weight = spec.weight.unwrap_or(Milli::ONE);
        require!(weight <= MAX_WEIGHT, "weight", "is over the limit of {MAX_WEIGHT}");
        require!(spec.max_time != Some(Span::ZERO), "max_time", "must be more than 0");

        let outer_limit = self.limit_of(parent_id);
        let limit = spec.limit.as_ref().map(|quota| outer_limit.narrowed(quota, &outer_limit));
        let ceiling = limit.as_ref().unwrap_or(&outer_limit);
        let outer_guarantee = self.ancestry(parent_id).find_map(|(_, queue)| queue.guarantee.as_ref());
        let guarantee = spec.guarantee.as_ref();
        let guarantee =
            guarantee.map(|quota| outer_guarantee.unwrap_or(&Bound::ALL).narrowed(quota, &Bound::NOTHING));
        require!(
            !guarantee.as_ref().is_some_and(|own| own.exceeds(ceiling)),
            "guarantee",
            "is above the limit"
        );
        let user_limit = spec.user_limit.as_ref().map(|quota| ceiling.narrowed(quota, ceiling));
        let has_both = spec.user_limit.is_some() && spec.user_limit_factor.is_some();
        require!(!has_both, "user_limit_factor", "cannot go with `user_limit`");
        require!(
            spec.user_limit_factor <= Some(MAX_WEIGHT),
            "user_limit_factor",
            "is over the limit of {MAX_WEIGHT}"
        );
        let user_limit_factor =
            spec.user_limit_factor.or(parent.user_limit_factor).filter(|_| user_limit.is_none());
        let by_factor = |factor| guarantee.as_ref().unwrap_or(&Bound::NOTHING).times(factor);
        let user_limit = user_limit.or(user_limit_factor.map(by_factor));
        let min_user_share = match spec.min_user_share {
            Some(Quota::Relative(billionths)) => Some(Milli(billionths * Milli::ONE.0 / WHOLE)),
            Some(Quota::Absolute(_)) => return Err(Invalid::new("min_user_share", "must be a percentage")),
            None => parent.min_user_share,
        };
        Ok(Queue {
            name: spec.name.clone(),
            parent: Some(parent_id),
            depth: parent.depth + 1,
            scheduler: None,
            weight,
            guarantee,
            user_limit: user_limit.or_else(|| parent.user_limit.clone()),
            limit,
            user_limit_factor,
            min_user_share,
            ordering: spec.ordering.or(parent.ordering),
            max_jobs: spec.max_jobs,
            user_max_jobs: spec.user_max_jobs.or(parent.user_max_jobs),
            max_running_jobs: spec.max_running_jobs,
            submit: spec.submit.clone(),
            admin: spec.admin.clone(),
            min_run_time: spec.min_run_time.unwrap_or(parent.min_run_time),
            preempt: spec.preempt.unwrap_or(parent.preempt),
            allow_unpreemptible: spec.allow_unpreemptible.unwrap_or(parent.allow_unpreemptible),
            max_priority: spec.max_priority.into_iter().chain(parent.max_priority).min(),
            max_time: spec.max_time.into_iter().chain(parent.max_time).min(),
            default_memory: spec.default_memory.or(parent.default_memory),
            stopped: spec.stopped || parent.stopped,
        })
    }

    /// Checks that children are not promised more than their parent has. One that states none has their sum.
    fn sum_guarantees(&mut self) -> Result<(), Invalid> {
        let mut promised: Vec<Option<Bound>> = vec![None; self.queues.len()];
        for id in self.by_name.values().rev() {
            let queue = &mut self.queues[id.index()];
            match (&queue.guarantee, promised[id.index()].take()) {
                (Some(own), Some(sum)) if sum.exceeds(own) => {
                    let cause = "its children are guaranteed more than it is";
                    return Err(
                        Invalid::new("guarantee", cause).within(format_args!("queue {:?}", queue.name))
                    );
                }
                (None, sum) => queue.guarantee = sum,
                _ => {}
            }
            if let (Some(guarantee), Some(parent)) = (&queue.guarantee, queue.parent) {
                promised[parent.index()].get_or_insert(Bound::NOTHING).add(guarantee);
            }
        }
        let is_overbooked =
            promised[QueueId::ROOT.index()].as_ref().is_some_and(|sum| sum.exceeds(&Bound::ALL));
        require!(!is_overbooked, "guarantee", "the queues are guaranteed more than 100% of the cell");
        Ok(())
    }

    fn seat(&mut self, seats: &[Seat]) -> Result<(), Invalid> {
        let serving = seats.iter().filter(|seat| *seat.name != *Seat::SPECULATION).count();
        require!(serving <= MAX_SCHEDULERS, "scheduler", "more than {MAX_SCHEDULERS} schedulers");
        for (name, is_seated) in &mut self.schedulers {
            *is_seated = seats.iter().any(|seat| seat.name == *name);
        }
        let mut served = BTreeMap::new();
        for (position, seat) in seats.iter().enumerate() {
            let place = format!("scheduler {:?}", seat.name);
            check_name("name", &seat.name, ".").map_err(|fault| fault.within(&place))?;
            require!(seats[..position].iter().all(|other| other.name != seat.name), place, "is listed twice");
            let id = self.seat_id(&seat.name);
            for path in &seat.queues {
                if let Some(other) = served.insert(path.clone(), id).filter(|other| *other != id) {
                    let other = self.scheduler_name(other);
                    return Err(Invalid::new(place, format_args!("{path:?} is also served by {other:?}")));
                }
            }
        }
        let mut is_parent = vec![false; self.queues.len()];
        self.queues()
            .filter_map(|(_, queue)| queue.parent)
            .for_each(|parent| is_parent[parent.index()] = true);
        for id in self.by_name.values().copied().filter(|id| !is_parent[id.index()]) {
            let scheduler = self.ancestry(id).find_map(|(_, queue)| served.get(&queue.name)).copied();
            let queue = &mut self.queues[id.index()];
            require!(
                scheduler.is_some(),
                format!("queue {:?}", queue.name),
                "no scheduler lists it in `queues`"
            );
            queue.scheduler = scheduler;
        }
        Ok(())
    }

    /// Siblings that state no weight, and that have only [`Lending::ByGuarantee`] below them, pool their weights and
    /// divide them by guarantee. Shares, standing claims and evictions then need no second rule for them.
    fn weigh_by_guarantees(&mut self, specs: &BTreeMap<Name, QueueSpec>, seats: &[Seat]) {
        let mut lends_by_weight = vec![false; self.queues.len()];
        let mut pools = BTreeMap::<QueueId, Vec<QueueId>>::new();
        for (name, id) in self.by_name.iter().rev() {
            let queue = self.queue(*id);
            let seat = queue
                .scheduler
                .and_then(|own| seats.iter().find(|seat| seat.name == *self.scheduler_name(own)));
            let parent = queue.parent.unwrap_or(QueueId::ROOT);
            if lends_by_weight[id.index()] || seat.is_some_and(|seat| seat.lending == Lending::ByWeight) {
                lends_by_weight[parent.index()] = true;
            } else if specs[name].weight.is_none() {
                pools.entry(parent).or_default().push(*id);
            }
        }
        for pool in pools.into_values() {
            let nothing = Bound::NOTHING;
            let guarantees = pool.iter().map(|id| self.queue(*id).guarantee.as_ref().unwrap_or(&nothing));
            let sizes = Bound::sizes(&Vec::from_iter(guarantees)).unwrap_or_default();
            let total: f64 = sizes.iter().map(|size| *size as f64).sum();
            let pooled = Milli::whole(pool.len() as i64).0 as f64;
            for (id, size) in pool.iter().zip(sizes).filter(|_| total > 0.0) {
                let weight = (pooled * size as f64 / total).round() as i64;
                self.queues[id.index()].weight = Milli(weight.max(size.signum()));
            }
        }
    }

    fn seat_id(&mut self, name: &Name) -> SchedulerId {
        self.scheduler_id(name).unwrap_or_else(|| {
            if self.schedulers.len() <= MAX_SCHEDULERS {
                self.schedulers.push((name.clone(), false));
            }
            let vacant = self.schedulers.iter().rposition(|(_, is_seated)| !is_seated);
            let vacant = vacant.expect("there are no more seats than ids");
            self.schedulers[vacant] = (name.clone(), true);
            SchedulerId::from_index(vacant)
        })
    }

    pub fn queue(&self, id: QueueId) -> &Queue {
        &self.queues[id.index()]
    }

    pub fn half_life(&self) -> Option<Span> {
        self.half_life
    }

    /// One more than the highest queue id.
    pub fn queue_slots(&self) -> usize {
        self.queues.len()
    }

    /// The configured queues by name, without the root.
    pub fn queues(&self) -> impl Iterator<Item = (QueueId, &Queue)> {
        self.by_name.values().map(|id| (*id, self.queue(*id)))
    }

    /// A queue, then its parents up to the root.
    pub fn ancestry(&self, id: QueueId) -> impl Iterator<Item = (QueueId, &Queue)> {
        std::iter::successors(Some(id), |id| self.queue(*id).parent).map(|id| (id, self.queue(id)))
    }

    /// The nearest stated limit at or above a queue.
    pub fn limit_of(&self, id: QueueId) -> Bound {
        self.ancestry(id).find_map(|(_, queue)| queue.limit.clone()).unwrap_or(Bound::ALL)
    }

    /// The queue that takes jobs under this name.
    pub fn find_leaf(&self, name: &str) -> Option<QueueId> {
        self.by_name.get(name).copied().filter(|id| self.queue(*id).scheduler.is_some())
    }

    /// The same, or why there is none.
    pub fn leaf(&self, name: &str) -> Result<QueueId, Invalid> {
        if let Some(id) = self.find_leaf(name) {
            return Ok(id);
        }
        let leaves =
            || self.queues().filter(|(_, queue)| queue.scheduler.is_some()).map(|(_, queue)| &*queue.name);
        let cause = match self.by_name.get(name) {
            Some(_) => format!("{name:?} has queues below it, and only those take jobs"),
            None => {
                let some: Vec<_> = leaves().take(10).collect();
                format!(
                    "there is no queue {name:?} (queues: {}){}",
                    some.join(", "),
                    did_you_mean(name, leaves())
                )
            }
        };
        Err(Invalid::new("queue", cause))
    }

    pub fn scheduler_id(&self, name: &str) -> Option<SchedulerId> {
        self.schedulers.iter().position(|(own, _)| **own == *name).map(SchedulerId::from_index)
    }

    pub fn scheduler_name(&self, id: SchedulerId) -> &Name {
        &self.schedulers[id.index()].0
    }
}

fn with_implied(specs: &[QueueSpec], seats: &[Seat]) -> Result<BTreeMap<Name, QueueSpec>, Invalid> {
    let mut all = BTreeMap::new();
    for spec in specs {
        let is_new = all.insert(spec.name.clone(), spec.clone()).is_none();
        require!(is_new, format!("queue {:?}", spec.name), "is listed twice");
    }
    let served = seats.iter().flat_map(|seat| &seat.queues).filter(|path| !path.is_empty());
    for path in specs.iter().map(|spec| &spec.name).chain(served) {
        let place = format!("queue {path:?}");
        check_name(&place, path, ".")?;
        require!(path.split('.').all(|part| !part.is_empty()), place, "has an empty part");
        require!(
            path.split('.').count() <= MAX_QUEUE_DEPTH,
            place,
            "is deeper than {MAX_QUEUE_DEPTH} levels"
        );
        for end in path.match_indices('.').map(|(at, _)| at).chain([path.len()]) {
            all.entry(path[..end].into()).or_insert_with(|| QueueSpec::named(&path[..end]));
        }
    }
    require!(all.len() <= MAX_QUEUES, "queue", "more than {MAX_QUEUES} queues");
    Ok(all)
}
