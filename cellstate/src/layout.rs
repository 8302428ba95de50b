//! The queue tree, and which scheduler serves each leaf.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::limits::{MAX_QUEUE_DEPTH, MAX_QUEUES, MAX_SCHEDULERS};
use crate::{
    Amounts, Bytes, Invalid, Milli, Name, QueueId, QueueSpec, Quota, Resource, SchedulerId, Span, check_name,
    did_you_mean, require,
};

/// 100%, in the billionths that fractions are counted in.
pub(crate) const WHOLE: i64 = 1_000_000_000;
/// Thirds written as 33.34% may overshoot by this much, as YARN allows.
const ROUNDING_ALLOWANCE: i64 = WHOLE / 2000;
const MAX_WEIGHT: Milli = Milli::whole(1_000_000);

/// A guarantee or a limit: fixed amounts of some resources, and a fraction of the cell for the others.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Bound {
    fraction: i64,
    fixed: Vec<(Resource, i64)>,
}

impl Bound {
    const ALL: Self = Self { fraction: WHOLE, fixed: Vec::new() };
    const NOTHING: Self = Self { fraction: 0, fixed: Vec::new() };

    /// In percent of the cell, unless it names amounts.
    pub fn percent(&self) -> Option<f64> {
        self.fixed.is_empty().then(|| self.fraction as f64 * 100.0 / WHOLE as f64)
    }

    pub fn fixed(&self) -> &[(Resource, i64)] {
        &self.fixed
    }

    pub fn of(&self, resource: &Resource, cell: &Amounts) -> i64 {
        self.fixed_amount(resource).unwrap_or_else(|| part(cell.get(resource), self.fraction))
    }

    pub(crate) fn is_nothing(&self) -> bool {
        self.fraction == 0 && self.fixed.iter().all(|(_, amount)| *amount == 0)
    }

    /// The first resource of `demand` that would go over this limit, on top of `used`.
    /// The whole cell is no limit: what lacks then is room, and the refusal should say so.
    pub(crate) fn first_exceeded(
        &self,
        used: &Amounts,
        demand: &Amounts,
        cell: &Amounts,
    ) -> Option<Resource> {
        let exceeds = |(resource, asked): &(Resource, i64)| {
            (self.fraction < WHOLE || self.fixed_amount(resource).is_some())
                && used.get(resource).saturating_add(*asked) > self.of(resource, cell)
        };
        demand.iter().find(exceeds).map(|(resource, _)| resource)
    }

    fn fixed_amount(&self, resource: &Resource) -> Option<i64> {
        self.fixed.iter().find(|(own, _)| own == resource).map(|(_, amount)| *amount)
    }

    /// What `quota` comes to inside this bound. Resources that it does not name get `unnamed`'s fraction.
    fn narrowed(&self, quota: &Quota, unnamed: &Self) -> Self {
        match quota {
            Quota::Relative(fraction) => Self {
                fraction: part(self.fraction, *fraction),
                fixed: self
                    .fixed
                    .iter()
                    .map(|(name, amount)| (name.clone(), part(*amount, *fraction)))
                    .collect(),
            },
            Quota::Absolute(amounts) => Self { fraction: unnamed.fraction, fixed: amounts.clone() },
        }
    }

    fn add(&mut self, other: &Self) {
        self.fraction += other.fraction;
        for (resource, amount) in &other.fixed {
            match self.fixed.iter_mut().find(|(own, _)| own == resource) {
                Some((_, own)) => *own = own.saturating_add(*amount),
                None => self.fixed.push((resource.clone(), *amount)),
            }
        }
    }

    /// Whether this is plainly more than `other`, whatever the size of the cell.
    fn exceeds(&self, other: &Self) -> bool {
        let over = |(resource, amount): &(Resource, i64)| {
            other
                .fixed_amount(resource)
                .is_some_and(|limit| *amount > part(limit, WHOLE + ROUNDING_ALLOWANCE))
        };
        self.fraction > other.fraction + ROUNDING_ALLOWANCE || self.fixed.iter().any(over)
    }
}

fn part(amount: i64, billionths: i64) -> i64 {
    (i128::from(amount) * i128::from(billionths) / i128::from(WHOLE)).try_into().unwrap_or(i64::MAX)
}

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
    pub max_jobs: Option<u32>,
    pub preempt: bool,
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
            max_jobs: None,
            preempt: false,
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
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Layout {
    /// A queue keeps its id for good, so one that left the configuration stays here, out of `by_name`.
    queues: Vec<Queue>,
    by_name: BTreeMap<Name, QueueId>,
    /// Ids are likewise kept by name; the flag says whether the scheduler is still configured.
    schedulers: Vec<(Name, bool)>,
}

impl Default for Layout {
    fn default() -> Self {
        Self { queues: vec![Queue::root()], by_name: BTreeMap::new(), schedulers: Vec::new() }
    }
}

impl Layout {
    /// The layout that follows this one. A queue that only a scheduler names is implied, like a parent.
    pub fn reconfigured(&self, specs: &[QueueSpec], seats: &[Seat]) -> Result<Self, Invalid> {
        let specs = with_implied(specs, seats)?;
        let mut next = Self { by_name: BTreeMap::new(), ..self.clone() };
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
        Ok(Queue {
            name: spec.name.clone(),
            parent: Some(parent_id),
            depth: parent.depth + 1,
            scheduler: None,
            weight,
            guarantee,
            user_limit: user_limit.or_else(|| parent.user_limit.clone()),
            limit,
            max_jobs: spec.max_jobs,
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
        require!(seats.len() <= MAX_SCHEDULERS, "scheduler", "more than {MAX_SCHEDULERS} schedulers");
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

    fn seat_id(&mut self, name: &Name) -> SchedulerId {
        self.scheduler_id(name).unwrap_or_else(|| {
            if self.schedulers.len() < MAX_SCHEDULERS {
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
