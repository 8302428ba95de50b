//! The running counts of one census, and what a check makes of them.

use std::collections::BTreeMap;
use std::sync::Arc;

use ohm_cellstate::{BLOCK, Liking, NodeId, ShapeId, nodes_in};
use rustc_hash::FxHashSet;

use super::Moment;
use super::domains::{Atlas, Domain, Ground, Topology};
use super::index::Anchor;
use crate::kube::rules::census::{Census, Check, Counted};
use crate::kube::rules::tables::{Counts, Id};

/// What a preferred term's weight, of up to 100, is multiplied by.
const PER_WEIGHT: Liking = 2;
/// What a pod in the domain costs under `ScheduleAnyway`, divided by `maxSkew`.
const PER_SKEW: Liking = 100;

#[derive(Clone, Debug)]
pub struct Tally {
    pub census: Arc<Census>,
    /// Where the index has it.
    pub anchors: Box<[Anchor]>,
    /// The shapes that its filters match.
    pub matched: FxHashSet<ShapeId>,
    pub topology: Id<Topology>,
    /// Only for a spread.
    pub ground: Option<Id<Ground>>,
    counts: Counts<Id<Domain>>,
    /// For a spread, how many domains have each count but zero.
    levels: BTreeMap<i64, u32>,
    /// When a count last fell.
    fell: Moment,
    /// When a domain last got its first pod or, for a spread, the least count rose.
    rose: Moment,
}

impl Tally {
    pub fn new(census: Arc<Census>, anchors: Box<[Anchor]>, atlas: &mut Atlas) -> Self {
        let ground = match &census.counted {
            Counted::Spreading(field) => Some(atlas.use_ground(&census.key, field)),
            Counted::Matching | Counted::Carriers(_) => None,
        };
        Self {
            topology: atlas.use_topology(&census.key),
            census,
            anchors,
            matched: FxHashSet::default(),
            ground,
            counts: Counts::default(),
            levels: BTreeMap::new(),
            fell: Moment::default(),
            rose: Moment::default(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.counts.is_empty()
    }

    pub fn add(&mut self, node: NodeId, pods: i64, atlas: &Atlas, now: Moment) {
        let is_counted = |_: &_| self.ground.is_none_or(|ground| atlas.grounds[ground].nodes.contains(node));
        let Some(domain) = atlas.topologies[self.topology].domain(node).filter(is_counted) else { return };
        let least = self.least(atlas);
        let old = self.counts.add(domain, pods);
        if self.ground.is_some() {
            if old > 0 {
                let domains = self.levels.entry(old).or_default();
                *domains -= 1;
                if *domains == 0 {
                    self.levels.remove(&old);
                }
            }
            if old + pods > 0 {
                *self.levels.entry(old + pods).or_default() += 1;
            }
        }
        if pods < 0 {
            self.fell = now;
        } else if if self.ground.is_some() { self.least(atlas) > least } else { old == 0 } {
            self.rose = now;
        }
    }

    /// The smallest count among the domains of a spread.
    fn least(&self, atlas: &Atlas) -> i64 {
        let is_in_all =
            self.ground.is_some_and(|ground| atlas.grounds[ground].domains() == self.counts.len());
        self.levels.first_key_value().filter(|_| is_in_all).map_or(0, |(count, _)| *count)
    }

    /// The nodes of a block that are in a domain that it counts.
    #[inline]
    pub fn covered(&self, atlas: &Atlas, block: usize) -> u64 {
        self.ground
            .map_or(&atlas.topologies[self.topology].labelled, |ground| &atlas.grounds[ground].nodes)
            .of(block)
    }

    /// The covered nodes in `mask`, in groups with the count of their domain.
    #[inline]
    fn counts_in<'a>(
        &'a self,
        atlas: &'a Atlas,
        block: usize,
        mask: u64,
    ) -> impl Iterator<Item = (i64, u64)> {
        let mask = mask & self.covered(atlas, block);
        let (all_zero, mask) = if self.is_empty() { (Some((0, mask)), 0) } else { (None, mask) };
        let domains = atlas.topologies[self.topology].split(block, mask);
        all_zero.into_iter().chain(domains.map(|(domain, nodes)| (self.counts.of(&domain), nodes)))
    }

    /// The nodes in `mask` that pass a hard check. `is_own` says that the pod would itself be counted and, for
    /// affinity, be the first of its group.
    #[inline]
    pub fn passing(&self, check: Check, is_own: bool, atlas: &Atlas, block: usize, mask: u64) -> u64 {
        let (allowed, outside) = match check {
            Check::Needs => (i64::from(!is_own)..=i64::MAX, 0),
            Check::Avoids | Check::IsRepelled => (0..=0, mask & !self.covered(atlas, block)),
            Check::Spreads { max_skew, min_domains } => {
                let domains = self.ground.map_or(0, |ground| atlas.grounds[ground].domains());
                let least = if domains as i64 >= min_domains.into() { self.least(atlas) } else { 0 };
                (0..=least + i64::from(max_skew) - i64::from(is_own), 0)
            }
            Check::Leans(_) | Check::Evens { .. } => return mask,
        };
        let inside = self.counts_in(atlas, block, mask).filter(|(count, _)| allowed.contains(count));
        inside.fold(outside, |passing, (_, nodes)| passing | nodes)
    }

    /// Company is liked once however much there is, so that one pod's arrival seldom makes a search look again.
    fn liking(check: Check, count: i64) -> Liking {
        match check {
            Check::Leans(weight @ 1..) => PER_WEIGHT * Liking::from(weight) * count.min(1),
            Check::Leans(weight) => PER_WEIGHT * Liking::from(weight) * count,
            Check::Evens { max_skew } => -(PER_SKEW / Liking::from(max_skew).clamp(1, PER_SKEW)) * count,
            Check::Needs | Check::Avoids | Check::IsRepelled | Check::Spreads { .. } => 0,
        }
    }

    pub fn best_liking(&self, check: Check, atlas: &Atlas) -> Liking {
        let best_count =
            if let Check::Leans(1..) = check { self.counts.len() as i64 } else { self.least(atlas) };
        Self::liking(check, best_count)
    }

    pub fn add_likings(
        &self,
        check: Check,
        atlas: &Atlas,
        block: usize,
        mask: u64,
        likings: &mut [Liking; BLOCK],
    ) {
        // A node that is in no domain of a spread comes after all that are.
        let most = self.levels.last_key_value().map_or(0, |(count, _)| *count);
        let outside = self.ground.map(|_| (most + 1, mask & !self.covered(atlas, block)));
        for (count, nodes) in
            self.counts_in(atlas, block, mask).chain(outside).filter(|(count, _)| *count > 0)
        {
            nodes_in(0, nodes).for_each(|lane| likings[lane.index()] += Self::liking(check, count));
        }
    }

    /// When the check may last have become kinder to some node.
    pub fn eased(&self, check: Check) -> Moment {
        match check {
            Check::Needs | Check::Spreads { .. } => self.fell.max(self.rose),
            Check::Leans(1..) => self.rose,
            Check::Avoids | Check::IsRepelled | Check::Leans(_) | Check::Evens { .. } => self.fell,
        }
    }
}
