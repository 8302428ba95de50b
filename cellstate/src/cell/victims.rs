//! Chooses whom to evict: backups first, then the lowest priority, and among those the fewest, the smallest and the youngest.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap};

use rustc_hash::FxHashMap;

use super::Cell;
use super::evictions::{Case, Dues};
use crate::limits::MAX_HELD_TASKS;
use crate::room::Prospect;
use crate::{
    Attempt, AttemptId, Job, JobId, Milli, NodeId, QueueId, Refusal, Share, Span, StageIndex, Time, Version,
    nodes_in,
};

/// A survey goes through every job. With more than this, one serves for a while.
const QUICK_TO_SURVEY: usize = 1000;
const SURVEY_LASTS: Span = Span::from_secs(1);
/// These keep a search short, since the cell is locked meanwhile.
const QUEUES_SEARCHED: usize = 64;
const ATTEMPTS_SEARCHED: usize = 50_000;
const NODES_SEARCHED: usize = 64;

/// Where victims may be found.
#[derive(Debug, Default)]
pub(super) struct Survey {
    version: Version,
    taken: Time,
    pub dues: Dues,
    /// By leaf, the lowest priority and the youngest first.
    running: FxHashMap<QueueId, Vec<(i32, Reverse<JobId>)>>,
    /// The leaves that have more than their due, the furthest over it first.
    over: Vec<QueueId>,
}

/// Victims, and how many tasks get room on each node.
pub(super) type Choice = (BTreeSet<AttemptId>, BTreeMap<NodeId, u32>);

/// Backups are below every priority.
type Class = Option<i32>;
/// Of some victims: the highest class, their number, their size, and how long they have run.
type Cost = (Class, usize, i64, Span);

struct Site<'a> {
    node: NodeId,
    prospect: Prospect,
    ripe: Vec<&'a Attempt>,
}

impl Cell {
    pub(super) fn update_survey(&mut self) {
        let (state, old) = (&self.state, &self.survey);
        let is_recent = old.version != Version::default() && self.now() < old.taken + SURVEY_LASTS;
        if old.version == state.version || state.jobs.len() > QUICK_TO_SURVEY && is_recent {
            return;
        }
        let mut running = FxHashMap::<_, Vec<_>>::default();
        for job in state.jobs().filter(|job| job.stages.iter().any(|stage| stage.running > 0)) {
            running.entry(job.queue).or_default().push((job.priority, Reverse(job.id)));
        }
        running.values_mut().for_each(|jobs| jobs.sort_unstable());
        let (dues, ledger) = (Dues::of(self), state.room.ledger());
        let excess = |queue: &QueueId| {
            let over = dues.exceeded(ledger, *queue).map(|(resource, due)| {
                Share::new(
                    ledger.used(*queue).get(resource) - due,
                    ledger.capacity().get(resource),
                    Milli::ONE,
                )
            });
            Some((Reverse(over.max()?), *queue))
        };
        let over = BTreeSet::from_iter(running.keys().filter_map(excess));
        let over = over.into_iter().map(|(_, queue)| queue).collect();
        self.survey = Survey { version: state.version, taken: self.now(), dues, running, over };
    }

    /// For all of a gang, or for as many of a stage's tasks as the shares allow.
    pub(super) fn choose_victims(&self, job: &Job, stage: StageIndex) -> Result<Choice, Refusal> {
        let wanted = job.ready_tasks(stage).min(if job.gang { u32::MAX } else { MAX_HELD_TASKS });
        let is_current = self.survey.version == self.state.version;
        let mut retry = (!is_current).then(|| self.survey.taken + SURVEY_LASTS);
        // A hold is for one shape, so it could not make sure that all of such a gang starts.
        let can_be_held = !job.gang || job.stages.len() == 1;
        let nodes = self.nodes_with_victims(job, stage, NODES_SEARCHED.max(2 * wanted as usize), &mut retry);
        if nodes.is_empty() || !can_be_held {
            return Err(Refusal::NoVictims(retry));
        }
        let mut case = Case::new(self, job, stage, &self.survey.dues);
        let shape = job.stage(stage).shape;
        // Nothing is evicted for tasks that fit already.
        let (room, demand) = (&self.state.room, case.demand);
        let roomy = (0..room.blocks()).flat_map(|block| nodes_in(block, room.fitting(demand, block)));
        let roomy = roomy.filter(|node| room.fits(shape, *node).is_ok() && !nodes.contains(node));
        let roomy = roomy.filter(|node| !case.is_ruled_out(*node));
        let nodes: Vec<_> = roomy.take(wanted as usize).chain(nodes.iter().copied()).collect();
        let site = |node: NodeId| {
            let mut prospect = self.state.room.prospect(shape, node, self.promised(node, job.id));
            let running = || self.state.attempts_on(node).filter(|attempt| !attempt.is_queued);
            for leaving in running().filter(|own| own.stop.is_some()) {
                prospect.free(room, leaving.charge, 1);
                case.suppose(leaving.charge.shape, node, -1);
            }
            Site { node, prospect, ripe: running().filter(|own| Case::is_ripe(self, own)).collect() }
        };
        let mut sites = Vec::from_iter(nodes.into_iter().map(site));
        let shares = case.make_room(&mut sites, wanted);
        if case.victims.is_empty() || job.gang && shares.values().sum::<u32>() < wanted {
            return Err(Refusal::NoVictims(retry));
        }
        Ok((case.victims, shares))
    }

    /// Nodes that could hold the task and run something that it might evict. Brings `retry` forward to when more will.
    fn nodes_with_victims(
        &self,
        job: &Job,
        stage: StageIndex,
        most: usize,
        retry: &mut Option<Time>,
    ) -> BTreeSet<NodeId> {
        let (Survey { running, over, .. }, room) = (&self.survey, &self.state.room);
        let is_ahead = |queue: &&QueueId| room.ledger.compare(**queue, job.queue).is_gt();
        let others = over.iter().filter(is_ahead).take(QUEUES_SEARCHED).flat_map(|queue| &running[queue]);
        let own = running
            .get(&job.queue)
            .into_iter()
            .flatten()
            .take_while(|(priority, _)| *priority < job.priority);
        let mut jobs: Vec<_> = others.chain(own).take(ATTEMPTS_SEARCHED).collect();
        jobs.sort_by_key(|(priority, _)| *priority);
        let stages = jobs.iter().filter_map(|(_, Reverse(id))| self.state.job(*id)).flat_map(Job::stage_ids);
        let mut nodes = BTreeSet::new();
        for attempt in stages.flat_map(|stage| self.state.attempts_of(stage)).take(ATTEMPTS_SEARCHED) {
            let node = attempt.charge.node;
            let is_usable = || room.is_open(node) && room.could_hold(job.stage(stage).shape, node).is_ok();
            match Case::ripens(self, attempt).filter(|_| is_usable()) {
                Some(ripens) if ripens > self.now() => {
                    *retry = Some(retry.map_or(ripens, |at| at.min(ripens)))
                }
                Some(_) if nodes.insert(node) && nodes.len() >= most => break,
                _ => {}
            }
        }
        nodes
    }
}

impl<'a> Case<'a> {
    /// Makes room for one task after another, each where it costs least.
    fn make_room(&mut self, sites: &mut [Site<'a>], wanted: u32) -> BTreeMap<NodeId, u32> {
        let mut bids = BinaryHeap::from_iter((0..sites.len()).map(|at| Reverse((Cost::default(), at))));
        let (mut shares, mut losers, mut left) = (BTreeMap::new(), BTreeSet::new(), wanted);
        // A cost only rises as others are taken, so one that is still the least when worked out anew is the least.
        while let Some(Reverse((_, at))) = bids.pop().filter(|_| left > 0) {
            self.gain(1);
            let mut prospect = sites[at].prospect.clone();
            let units = self.clear_slot(&sites[at], &mut prospect);
            let cost = units.as_ref().map(|units| self.cost(units));
            let units = units.unwrap_or_default();
            let is_least = |cost: &Cost| bids.peek().is_none_or(|Reverse((next, _))| cost <= next);
            let is_taken = cost.as_ref().is_some_and(is_least);
            if is_taken && losers.iter().all(|queue| self.stays_ahead(*queue)) {
                let lost = units.iter().map(|unit| unit[0]).filter(|first| !self.cell.state.is_spare(first));
                losers.extend(lost.map(|first| self.cell.job(first.task.job).queue));
                sites[at].prospect = prospect;
                sites[at].prospect.fill(&self.cell.state.room);
                self.suppose(self.shape, sites[at].node, 1);
                *shares.entry(sites[at].node).or_default() += 1;
                left -= 1;
                bids.push(Reverse((Cost::default(), at)));
                for member in units.iter().filter(|unit| unit.len() > 1).flatten() {
                    let is_there = |(other, site): &(usize, &mut Site<'_>)| {
                        *other != at && site.node == member.charge.node
                    };
                    if let Some((other, site)) = sites.iter_mut().enumerate().find(is_there) {
                        site.prospect.free(&self.cell.state.room, member.charge, 1);
                        bids.push(Reverse((Cost::default(), other)));
                    }
                }
            } else {
                units.iter().for_each(|unit| self.toggle(unit, false));
                self.gain(-1);
                bids.extend(cost.filter(|_| !is_taken).map(|cost| Reverse((cost, at))));
            }
        }
        shares
    }

    /// Takes victims on one node until the task that has just been gained fits there. If it cannot, it takes none.
    fn clear_slot(&mut self, site: &Site<'a>, prospect: &mut Prospect) -> Option<Vec<Vec<&'a Attempt>>> {
        let room = &self.cell.state.room;
        let set = |prospect: &mut Prospect, unit: &[&Attempt], sign| {
            let here = unit.iter().filter(|member| member.charge.node == site.node);
            here.for_each(|member| prospect.free(room, member.charge, sign));
        };
        let (mut units, mut rest) = (Vec::<Vec<_>>::new(), site.ripe.clone());
        loop {
            let limit = self.check_limits(1).err();
            let is_ruled_out = self.is_ruled_out(site.node);
            if limit.is_none() && prospect.slots(room) > 0 && !is_ruled_out {
                break;
            }
            let merit = |(at, attempt): (usize, &&Attempt)| {
                // A rule does not say who is in its way, so any may be.
                let help = self.help(attempt, prospect, limit.as_ref()).or(is_ruled_out.then_some(0))?;
                let size = self.size(attempt);
                let is_gang = self.cell.job(attempt.task.job).gang;
                Some((self.class(attempt), is_gang, Reverse(help), size, Reverse(attempt.id), at))
            };
            let Some((.., at)) = rest.iter().enumerate().filter_map(merit).min() else {
                units.iter().for_each(|unit| self.toggle(unit, false));
                return None;
            };
            let attempt = rest.swap_remove(at);
            let unit = self.unit(attempt);
            if self.take(&unit) {
                set(prospect, &unit, 1);
                units.push(unit);
            } else if !self.victims.contains(&attempt.id) {
                rest.retain(|other| {
                    other.task.stage_id() != attempt.task.stage_id() || self.cell.state.is_spare(other)
                });
            }
        }
        // A later and larger victim may have made an earlier one needless.
        units.retain(|unit| {
            self.toggle(unit, false);
            set(prospect, unit, -1);
            let is_needed =
                prospect.slots(room) == 0 || self.check_limits(1).is_err() || self.is_ruled_out(site.node);
            if is_needed {
                self.toggle(unit, true);
                set(prospect, unit, 1);
            }
            is_needed
        });
        Some(units)
    }

    /// How much of what still lacks a victim would give, in thousandths for each resource. None if nothing.
    fn help(&self, victim: &Attempt, prospect: &Prospect, limit: Option<&Refusal>) -> Option<i64> {
        let (has, owner) = (self.demand_of(victim), self.cell.job(victim.task.job));
        let part =
            |given: i64, lacking: i64| (1000 * given.min(lacking) as u64).div_ceil(lacking as u64) as i64;
        let of_room = self.demand.iter().filter_map(|(resource, asked)| {
            let lacking = asked - prospect.amounts().get(&resource);
            (lacking > 0).then(|| part(has.get(&resource), lacking))
        });
        let is_under = |queue| self.ledger.layout().ancestry(owner.queue).any(|(above, _)| above == queue);
        let of_limit = match limit {
            Some(Refusal::QueueLimit { queue, resource }) if is_under(*queue) => Some(resource),
            Some(Refusal::UserLimit { resource }) if owner.account == self.job.account => Some(resource),
            _ => None,
        };
        let of_limit = of_limit.map(|resource| part(has.get(resource), self.demand.get(resource)));
        Some(of_room.chain(of_limit).sum()).filter(|help| *help > 0)
    }

    fn size(&self, victim: &Attempt) -> i64 {
        self.demand_of(victim).dominant_share(self.ledger.capacity(), Milli::ONE).as_i64()
    }

    fn class(&self, victim: &Attempt) -> Class {
        (!self.cell.state.is_spare(victim)).then(|| self.cell.job(victim.task.job).priority)
    }

    fn cost(&self, units: &[Vec<&Attempt>]) -> Cost {
        let add = |(class, count, size, run): Cost, victim: &&Attempt| {
            (
                class.max(self.class(victim)),
                count + 1,
                size.saturating_add(self.size(victim)),
                run + (self.cell.now() - victim.since),
            )
        };
        units.iter().flatten().fold(Cost::default(), add)
    }
}
