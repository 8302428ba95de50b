//! The cell's rule in Kubernetes mode: it judges and scores a node for a shape in a few lookups.

mod books;
mod domains;
mod fixtures;
mod index;
mod tally;

use std::any::Any;
use std::sync::Arc;

use ohm_cellstate::{
    BLOCK, Liking, NodeId, NodeSpec, Objection, Room, RuleTag, Shape, ShapeId, SpanRule, nodes_in,
};
use rustc_hash::FxHashMap;

use self::domains::{Atlas, locate};
use self::fixtures::Fixtures;
use self::index::Index;
use self::tally::Tally;
use super::cause::Cause;
use super::census::{Census, Check};
use super::class::Class;
use super::site::Site;
use super::tables::{Counts, Id, Pool};
use crate::kube::objects::{Disk, Labels, Map, Text};

/// What all of a pod's preferred node affinity is worth, and what each `PreferNoSchedule` taint costs.
/// They stand to each other as in kube-scheduler's default profile.
const PREFERRED_NODES: Liking = 200;
const PER_SOFT_TAINT: Liking = -300;

/// A fact that is neither a node's nor a pod's.
#[derive(Debug)]
pub enum Notice {
    Namespace(Text, Option<Labels>),
    /// For a node, by driver.
    AttachLimits(Text, Map<i64>),
    Attachment {
        node: Text,
        disk: Disk,
        sign: i64,
    },
}

/// Counts the changes that one copy of the judge has seen.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Moment(u64);

#[derive(Clone, Debug, Default)]
pub struct Judge {
    atlas: Atlas,
    /// By shape.
    members: Vec<Option<Member>>,
    /// By node.
    residents: Vec<Counts<ShapeId>>,
    tallies: Pool<Arc<Census>, Tally>,
    index: Index,
    fixtures: Fixtures,
    namespaces: FxHashMap<Text, Labels>,
    /// While there are none, a pod that asks for nothing special is not tested against nodes, or not scored.
    guarded_nodes: i64,
    discouraging_nodes: i64,
    now: Moment,
    storage_eased: Moment,
}

/// A shape that is in use.
#[derive(Clone, Debug)]
struct Member {
    class: Arc<Class>,
    needs_cpu: bool,
    placed: Counts<NodeId>,
    /// The tallies that it keeps alive.
    uses: Vec<Id<Tally>>,
    matched_by: Vec<Id<Tally>>,
    counted_in: Vec<Id<Tally>>,
    /// Its own, and those that other pods' terms put on it.
    checks: Vec<(Id<Tally>, Check)>,
    rematched: Moment,
}

impl Member {
    fn new(class: Arc<Class>, needs_cpu: bool) -> Self {
        let (uses, matched_by, counted_in, checks) = Default::default();
        Self {
            class,
            needs_cpu,
            placed: Counts::default(),
            uses,
            matched_by,
            counted_in,
            checks,
            rematched: Moment(0),
        }
    }
}

impl Judge {
    pub fn of(room: &Room) -> &Self {
        room.rule().and_then(|rule| (rule as &dyn Any).downcast_ref()).expect("the rules have been installed")
    }

    #[inline]
    fn member(&self, shape: ShapeId) -> Option<&Member> {
        self.members.get(shape.index())?.as_ref()
    }

    fn class(&self, shape: ShapeId) -> Option<&Class> {
        self.member(shape).map(|member| &*member.class)
    }

    pub fn site(&self, node: NodeId) -> Option<&Site> {
        self.atlas.site(node).map(|site| &**site)
    }

    /// The rules that look only at the node.
    pub fn check_site(&self, shape: ShapeId, node: NodeId) -> Result<(), Cause> {
        let Some((member, site)) = self.member(shape).zip(self.site(node)) else { return Ok(()) };
        member.class.wishes.check(site)?;
        if site.has_no_cpu && member.needs_cpu { Err(Cause::Resources) } else { Ok(()) }
    }

    /// The rules that look at other pods.
    pub fn check_company(&self, shape: ShapeId, node: NodeId) -> Result<(), Cause> {
        let Some((member, site)) = self.member(shape).zip(self.site(node)) else { return Ok(()) };
        self.fixtures.check(&member.class.presence, node, site)?;
        let (block, bit) = locate(node);
        let failed = member.checks.iter().filter(|check| self.passing(member, **check, block, bit) == 0);
        let causes = failed.map(|(tally, check)| match check {
            Check::Needs => Cause::Affinity,
            Check::Avoids => Cause::AntiAffinity,
            Check::IsRepelled => Cause::Repelled,
            _ if self.tallies[*tally].covered(&self.atlas, block) & bit == 0 => Cause::SpreadKey,
            _ => Cause::Skew,
        });
        causes.min().map_or(Ok(()), Err)
    }

    pub fn short_extras(&self, shape: ShapeId, node: NodeId) -> impl Iterator<Item = &Text> {
        let both = self.class(shape).zip(self.site(node)).into_iter();
        both.flat_map(move |(class, site)| self.fixtures.short_extras(&class.presence, node, site))
    }

    #[inline]
    fn passing(&self, member: &Member, (tally, check): (Id<Tally>, Check), block: usize, mask: u64) -> u64 {
        let is_first = || {
            member.checks.iter().all(|(other, own)| *own != Check::Needs || self.tallies[*other].is_empty())
        };
        let is_own = match check {
            Check::Needs => member.counted_in.contains(&tally) && is_first(),
            Check::Spreads { .. } => member.counted_in.contains(&tally),
            _ => false,
        };
        self.tallies[tally].passing(check, is_own, &self.atlas, block, mask)
    }

    fn soft_checks<'a>(&'a self, member: &'a Member) -> impl Iterator<Item = (&'a Tally, Check)> {
        member
            .checks
            .iter()
            .filter(|(_, check)| !check.is_hard())
            .map(|(tally, check)| (&self.tallies[*tally], *check))
    }

    fn tick(&mut self) {
        self.now.0 += 1;
    }

    #[cfg(test)]
    pub fn topologies(&self) -> usize {
        self.atlas.topologies.len()
    }

    /// Whether nothing is left of shapes, pods and disks.
    #[cfg(test)]
    pub fn is_blank(&self) -> bool {
        self.members.iter().all(Option::is_none)
            && self.residents.iter().all(Counts::is_empty)
            && self.tallies.len() == 0
            && self.index.is_empty()
            && self.fixtures.is_empty()
    }
}

impl SpanRule for Judge {
    fn defined(&mut self, id: ShapeId, shape: Option<&Shape>) {
        self.tick();
        self.remove_shape(id);
        if let Some(shape) = shape
            && let Some(class) = shape.rule_tag.as_ref().and_then(RuleTag::read)
        {
            self.add_shape(id, class, shape.demand.cpu.0 > 0);
        }
    }

    fn described(&mut self, node: NodeId, spec: Option<&NodeSpec>) {
        self.tick();
        let site = spec.map(|spec| spec.rule_tag.as_ref().and_then(RuleTag::read).unwrap_or_default());
        if site.as_ref() != self.atlas.site(node) {
            self.set_site(node, site);
        }
    }

    fn charged(&mut self, shape: ShapeId, node: NodeId, sign: i64) {
        self.tick();
        self.charge(shape, node, sign);
    }

    fn noticed(&mut self, notices: &RuleTag) {
        self.tick();
        for notice in notices.read::<Vec<Notice>>().iter().flat_map(|notices| notices.iter()) {
            match notice {
                Notice::Namespace(name, labels) => self.set_namespace(name, labels.clone()),
                Notice::AttachLimits(node, limits) => self.fixtures.set_limits(node, limits),
                Notice::Attachment { node, disk, sign } => self.fixtures.count_attachment(node, disk, *sign),
            }
            if matches!(notice, Notice::AttachLimits(..) | Notice::Attachment { sign: ..0, .. }) {
                self.storage_eased = self.now;
            }
        }
    }

    fn is_choosy(&self, shape: ShapeId) -> bool {
        self.guarded_nodes > 0 || self.class(shape).is_some_and(|class| class.wishes.is_choosy())
    }

    fn eligible(&self, shape: ShapeId, node: NodeId) -> Result<(), Objection> {
        Ok(self.check_site(shape, node)?)
    }

    fn admits(&self, shape: ShapeId, node: NodeId) -> Result<(), Objection> {
        Ok(self.check_company(shape, node)?)
    }

    fn admitting(&self, shape: ShapeId, block: usize, mask: u64) -> u64 {
        let Some(member) = self.member(shape) else { return mask };
        let mut mask =
            member.checks.iter().fold(mask, |mask, check| self.passing(member, *check, block, mask));
        let presence = &member.class.presence;
        for node in nodes_in(block, if presence.has_fixtures() { mask } else { 0 }) {
            if self.site(node).is_some_and(|site| self.fixtures.check(presence, node, site).is_err()) {
                mask &= !locate(node).1;
            }
        }
        mask
    }

    fn relief(&self, shape: ShapeId) -> u64 {
        let Some(member) = self.member(shape) else { return 0 };
        let eased = member.checks.iter().map(|(tally, check)| self.tallies[*tally].eased(*check));
        let storage = (!member.class.presence.mounts.is_empty()).then_some(self.storage_eased);
        eased.chain(storage).fold(member.rematched, Moment::max).0
    }

    fn best_liking(&self, shape: ShapeId) -> Option<Liking> {
        let member = self.member(shape)?;
        let for_nodes = match member.class.wishes.preferred_nodes.is_empty() {
            true => (self.discouraging_nodes > 0).then_some(0),
            false => Some(PREFERRED_NODES),
        };
        let for_pods = self.soft_checks(member).map(|(tally, check)| tally.best_liking(check, &self.atlas));
        for_pods.chain(for_nodes).reduce(|a, b| a + b)
    }

    fn likings(&self, shape: ShapeId, block: usize, mask: u64) -> [Liking; BLOCK] {
        let mut likings = [0; BLOCK];
        let Some(member) = self.member(shape) else { return likings };
        let (preferred, tolerations) =
            (&member.class.wishes.preferred_nodes, &member.class.wishes.tolerations);
        let total = preferred.iter().map(|term| Liking::from(term.weight)).sum::<Liking>().max(1);
        let looks_at_nodes = !preferred.is_empty() || self.discouraging_nodes > 0;
        for node in nodes_in(block, if looks_at_nodes { mask } else { 0 }) {
            let Some(site) = self.site(node) else { continue };
            let met = preferred.iter().filter(|term| term.preference.matches(&site.name, &site.labels));
            likings[node.index() % BLOCK] =
                PREFERRED_NODES * met.map(|term| Liking::from(term.weight)).sum::<Liking>() / total
                    + PER_SOFT_TAINT * site.discouragements(tolerations) as Liking;
        }
        for (tally, check) in self.soft_checks(member) {
            tally.add_likings(check, &self.atlas, block, mask, &mut likings);
        }
        likings
    }

    fn copy(&self) -> Box<dyn SpanRule> {
        Box::new(self.clone())
    }
}
