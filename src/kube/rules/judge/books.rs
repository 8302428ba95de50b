//! Keeps the judge's counts right as shapes, pods, nodes and namespaces come and go.

use std::sync::Arc;

use ohm_cellstate::{NodeId, ShapeId};

use super::index::Anchor;
use super::tally::Tally;
use super::{Judge, Member, Moment};
use crate::kube::objects::{Labels, Text};
use crate::kube::rules::census::{Census, Counted};
use crate::kube::rules::class::Class;
use crate::kube::rules::site::Site;
use crate::kube::rules::tables::{Id, set};

const DEFINED: &str = "the index lists only shapes that are defined";

impl Judge {
    pub(super) fn add_shape(&mut self, shape: ShapeId, class: Arc<Class>, needs_cpu: bool) {
        let mut member = Member::new(class.clone(), needs_cpu);
        for census in &class.presence.carries {
            let tally = self.use_tally(census);
            member.uses.push(tally);
            member.counted_in.push(tally);
        }
        for (census, check) in &class.wishes.checks {
            let tally = self.use_tally(census);
            member.uses.push(tally);
            member.checks.push((tally, *check));
        }
        self.members.resize_with(self.members.len().max(shape.index() + 1), || None);
        self.members[shape.index()] = Some(member);
        self.index.add_shape(shape, &class.presence);
        self.match_with_tallies(shape, &class);
    }

    pub(super) fn remove_shape(&mut self, shape: ShapeId) {
        let Some(member) = self.members.get_mut(shape.index()).and_then(Option::take) else { return };
        assert!(member.placed.is_empty(), "the cell keeps a shape for as long as it is on a node");
        self.index.remove_shape(shape, &member.class.presence);
        member.matched_by.iter().for_each(|tally| _ = self.tallies[*tally].matched.remove(&shape));
        member.uses.into_iter().for_each(|tally| self.release_tally(tally));
    }

    fn use_tally(&mut self, census: &Arc<Census>) -> Id<Tally> {
        self.tallies.share(census).unwrap_or_else(|| {
            let anchors = self.index.anchors_for(&census.filters);
            let shapes = self.index.shapes_under(&anchors);
            let id =
                self.tallies.insert(census.clone(), Tally::new(census.clone(), anchors, &mut self.atlas));
            self.index.add_tally(id, &self.tallies[id].anchors);
            shapes.into_iter().for_each(|shape| self.rematch(shape, id));
            id
        })
    }

    fn release_tally(&mut self, id: Id<Tally>) {
        let Some(tally) = self.tallies.release(id) else { return };
        self.index.remove_tally(id, &tally.anchors);
        self.atlas.release(tally.topology, tally.ground);
        for shape in &tally.matched {
            self.members[shape.index()].as_mut().expect(DEFINED).unmatch(id, &tally, self.now);
        }
    }

    fn match_with_tallies(&mut self, shape: ShapeId, class: &Class) {
        self.index.tallies_for(&class.presence).into_iter().for_each(|tally| self.rematch(shape, tally));
    }

    /// Makes the shape and the tally know of each other if its filters match, and otherwise not.
    fn rematch(&mut self, shape: ShapeId, id: Id<Tally>) {
        let (member, tally) = (self.members[shape.index()].as_mut().expect(DEFINED), &mut self.tallies[id]);
        let pod = &member.class.presence;
        let namespace_labels = self.namespaces.get(&pod.namespace).cloned().unwrap_or_default();
        let matches = tally
            .census
            .filters
            .iter()
            .all(|filter| filter.matches(&pod.namespace, &namespace_labels, &pod.labels))
            && !(pod.is_terminating && tally.ground.is_some());
        if !if matches { tally.matched.insert(shape) } else { tally.matched.remove(&shape) } {
            return;
        }
        if matches {
            member.note_match(id, tally, self.now)
        } else {
            member.unmatch(id, tally, self.now)
        }
        if !matches!(tally.census.counted, Counted::Carriers(_)) {
            for (node, pods) in member.placed.iter() {
                tally.add(*node, if matches { pods } else { -pods }, &self.atlas, self.now);
            }
        }
    }

    pub(super) fn set_namespace(&mut self, name: &Text, labels: Option<Labels>) {
        set(&mut self.namespaces, name, labels);
        for shape in self.index.shapes_under(&[Anchor::Namespace(name.clone())]) {
            let class = self.member(shape).expect(DEFINED).class.clone();
            self.match_with_tallies(shape, &class);
        }
    }

    pub(super) fn set_site(&mut self, node: NodeId, site: Option<Arc<Site>>) {
        self.residents.resize_with(self.residents.len().max(node.index() + 1), Default::default);
        let residents = std::mem::take(&mut self.residents[node.index()]);
        let count_all = |judge: &mut Self, sign: i64| {
            residents.iter().for_each(|(shape, pods)| judge.count(*shape, node, sign * pods));
            if let Some(site) = judge.atlas.site(node) {
                judge.guarded_nodes += sign * i64::from(site.is_guarded());
                judge.discouraging_nodes += sign * i64::from(site.discouragements(&[]) > 0);
            }
        };
        count_all(self, -1);
        self.atlas.set_site(node, site);
        count_all(self, 1);
        self.residents[node.index()] = residents;
    }

    pub(super) fn charge(&mut self, shape: ShapeId, node: NodeId, pods: i64) {
        let Some(member) = self.members.get_mut(shape.index()).and_then(Option::as_mut) else { return };
        member.placed.add(node, pods);
        self.residents.resize_with(self.residents.len().max(node.index() + 1), Default::default);
        self.residents[node.index()].add(shape, pods);
        self.count(shape, node, pods);
    }

    /// Pods on a node that has been removed count for nothing.
    fn count(&mut self, shape: ShapeId, node: NodeId, pods: i64) {
        let Some((member, site)) = self.members[shape.index()].as_ref().zip(self.atlas.site(node)) else {
            return;
        };
        member
            .counted_in
            .iter()
            .for_each(|tally| self.tallies[*tally].add(node, pods, &self.atlas, self.now));
        let presence = &member.class.presence;
        self.fixtures.charge(presence, node, site, pods);
        if pods < 0 && !presence.mounts.sole_claims.is_empty()
            || pods > 0 && !presence.mounts.disks.is_empty()
        {
            // The claim is free for other nodes, or the disk can be shared on this one.
            self.storage_eased = self.now;
        }
    }
}

impl Member {
    fn note_match(&mut self, id: Id<Tally>, tally: &Tally, now: Moment) {
        self.matched_by.push(id);
        self.rematched = now;
        match tally.census.counted {
            Counted::Carriers(check) => self.checks.push((id, check)),
            Counted::Matching | Counted::Spreading(_) => self.counted_in.push(id),
        }
    }

    fn unmatch(&mut self, id: Id<Tally>, tally: &Tally, now: Moment) {
        self.matched_by.retain(|other| *other != id);
        self.rematched = now;
        match tally.census.counted {
            Counted::Carriers(_) => self.checks.retain(|(other, _)| *other != id),
            Counted::Matching | Counted::Spreading(_) => self.counted_in.retain(|other| *other != id),
        }
    }
}
