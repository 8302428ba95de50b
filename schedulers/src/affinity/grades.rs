//! Grades: clusters of much the same speeds, taken together. Nodes that differ only in size are as good for any work,
//! and so a cell of any variety has few grades to try.

use std::cmp::Reverse;
use std::sync::Arc;

use ohm_cellstate::{NodeId, NodeSpec, Profile, Room, ShapeId, nodes_in};
use rustc_hash::FxHashMap;

use super::hardware::{self, ByProfile, NodeClusters, Speeds};
use super::survey::Members;
use crate::Seating;
use crate::chooser::Chooser;

/// Speeds that differ by a smaller part are the same.
const SAME_SPEED: f64 = 0.05;
const SAME_SCORE: f64 = 0.01;
/// The rest of a [`GradeSet`] is for new kinds of node, until the next clustering.
const MOST_FROM_CLUSTERS: usize = 24;

/// A bit for each.
pub(super) type GradeSet = u32;

#[inline]
pub(super) fn grades_in(set: GradeSet) -> impl Iterator<Item = usize> {
    nodes_in(0, set.into()).map(NodeId::index)
}

pub(super) fn set_of(grades: impl IntoIterator<Item = usize>) -> GradeSet {
    grades.into_iter().map(|grade| 1 << grade).sum()
}

#[derive(Debug)]
pub(super) struct Grade {
    speeds: Speeds,
    /// Its nodes are those that this chooses among.
    pub chooser: Chooser,
    /// CPU, memory and GPU, of those that take work.
    pub capacity: [i64; 3],
    pub free: [i64; 3],
    /// How long a task takes here, as a multiple of its time on a standard node.
    pub slowness: ByProfile<f64>,
    /// Its score, as a multiple of the cell's mean.
    pub prices: ByProfile<f64>,
}

/// What a node has added to its grade.
#[derive(Debug)]
struct Seat {
    spec: Arc<NodeSpec>,
    grade: usize,
    capacity: [i64; 3],
    free: [i64; 3],
}

#[derive(Debug)]
pub(super) struct Grades {
    seating: Seating,
    pub all: Vec<Grade>,
    /// The grades of each score, the best first.
    pub tiers: ByProfile<Vec<GradeSet>>,
    /// By node.
    seats: Vec<Option<Seat>>,
    homes_of: FxHashMap<ShapeId, GradeSet>,
    nodes_of: FxHashMap<GradeSet, Arc<[NodeId]>>,
}

/// By what part they differ, in the speed in which they differ most.
fn distance(a: Speeds, b: Speeds) -> f64 {
    a.iter().zip(b).map(|(a, b)| a.max(b) / a.min(b) - 1.0).fold(0.0, f64::max)
}

fn nearest(among: impl Iterator<Item = Speeds>, own: Speeds) -> Option<(usize, f64)> {
    among.map(|other| distance(other, own)).enumerate().min_by(|a, b| a.1.total_cmp(&b.1))
}

/// In groups of the same merit, the greatest first.
fn ranked(mut grades: Vec<usize>, merit: impl Fn(usize) -> f64) -> Vec<Vec<usize>> {
    grades.sort_by(|a, b| merit(*b).total_cmp(&merit(*a)));
    grades.chunk_by(|a, b| merit(*a) < merit(*b) * (1.0 + SAME_SCORE)).map(Vec::from).collect()
}

impl Grades {
    pub fn new(seating: &Seating) -> Self {
        let (all, tiers, seats, homes_of, nodes_of) = Default::default();
        Self { seating: seating.clone(), all, tiers, seats, homes_of, nodes_of }
    }

    #[inline]
    pub fn of(&self, node: NodeId) -> Option<usize> {
        Some(self.seats.get(node.index())?.as_ref()?.grade)
    }

    /// Puts a new or changed node in the nearest grade, or in a new one. Says whether the cell's hardware has changed.
    pub fn follow(&mut self, room: &Room, id: NodeId) -> bool {
        let spec = Some(room.node(id)).filter(|node| node.status.is_member()).map(|node| &node.spec);
        let known = self.seats.get(id.index()).and_then(|seat| Some(&seat.as_ref()?.spec));
        let has_changed =
            spec.map(|spec| hardware::features(spec)) != known.map(|spec| hardware::features(spec));
        if has_changed {
            self.unseat(id);
            if let Some(spec) = spec {
                let own = hardware::speeds(spec);
                let is_full = self.all.len() == GradeSet::BITS as usize;
                let grade = match nearest(self.all.iter().map(|grade| grade.speeds), own) {
                    Some((grade, distance)) if distance < SAME_SPEED || is_full => grade,
                    _ => self.found(own),
                };
                self.seat(id, spec.clone(), grade);
            }
        }
        self.recount(room, id);
        has_changed
    }

    /// Starts again from a clustering. Every node must then be [followed](Grades::follow).
    pub fn adopt(&mut self, members: Members, NodeClusters { mut clusters, .. }: NodeClusters) {
        clusters.sort_by_key(|cluster| Reverse(cluster.members.len()));
        // Each next is the farthest from those so far, so that a few unusual nodes are not lost among the many.
        let mut leaders = Vec::from_iter(clusters.first().map(|largest| largest.speeds));
        let mut gaps = vec![f64::INFINITY; clusters.len()];
        while let Some(last) = leaders.last().filter(|_| leaders.len() < MOST_FROM_CLUSTERS) {
            gaps.iter_mut().zip(&clusters).for_each(|(gap, own)| *gap = gap.min(distance(*last, own.speeds)));
            match gaps.iter().zip(&clusters).max_by(|a, b| a.0.total_cmp(b.0)) {
                Some((gap, farthest)) if *gap >= SAME_SPEED => leaders.push(farthest.speeds),
                _ => break,
            }
        }
        (self.all, self.seats) = Default::default();
        leaders.iter().for_each(|speeds| _ = self.found(*speeds));
        let mut sizes = vec![0.0; leaders.len()];
        for cluster in clusters {
            let (grade, _) =
                nearest(leaders.iter().copied(), cluster.speeds).expect("any cluster gives a leader");
            sizes[grade] += cluster.members.len() as f64;
            for (mean, own) in self.all[grade].speeds.iter_mut().zip(cluster.speeds) {
                *mean += (own - *mean) * cluster.members.len() as f64 / sizes[grade];
            }
            cluster
                .members
                .iter()
                .for_each(|at| self.seat(members.ids[*at], members.specs[*at].clone(), grade));
        }
    }

    fn found(&mut self, speeds: Speeds) -> usize {
        let (capacity, free, slowness, prices) = Default::default();
        let chooser = Chooser::among_none(&self.seating);
        self.all.push(Grade { speeds, chooser, capacity, free, slowness, prices });
        self.all.len() - 1
    }

    fn seat(&mut self, id: NodeId, spec: Arc<NodeSpec>, grade: usize) {
        self.seats.resize_with(self.seats.len().max(id.index() + 1), || None);
        self.seats[id.index()] = Some(Seat { spec, grade, capacity: [0; 3], free: [0; 3] });
        self.all[grade].chooser.toggle(id);
    }

    fn unseat(&mut self, id: NodeId) {
        if let Some(mut seat) = self.seats.get_mut(id.index()).and_then(Option::take) {
            self.all[seat.grade].chooser.toggle(id);
            self.all[seat.grade].count(&mut seat, [0; 3], [0; 3]);
        }
    }

    /// What is free on the node may have changed.
    #[inline]
    pub fn recount(&mut self, room: &Room, id: NodeId) {
        let Some(Some(seat)) = self.seats.get_mut(id.index()) else { return };
        let (size, grade) = (&seat.spec.capacity, &mut self.all[seat.grade]);
        let (capacity, free) = match room.is_open(id) {
            true => (size.columns(), room.headroom(id).map(|free| free.max(0))),
            false => Default::default(),
        };
        grade.count(seat, capacity, free);
    }

    /// After nodes have been followed.
    pub fn note_nodes_changed(&mut self, room: &Room) {
        for Grade { chooser, .. } in &mut self.all {
            chooser.note_nodes_changed();
            chooser.refresh(room);
        }
        self.homes_of.clear();
        self.nodes_of.clear();
    }

    pub fn note_shape_changed(&mut self, shape: ShapeId) {
        self.all.iter_mut().for_each(|grade| grade.chooser.note_shape_changed(shape));
        self.homes_of.remove(&shape);
    }

    /// After grades have been added.
    pub fn score(&mut self) {
        let best = hardware::best(self.all.iter().map(|grade| grade.speeds));
        let scores = Vec::from_iter(self.all.iter().map(|grade| hardware::scores(grade.speeds, best)));
        let sizes = Vec::from_iter(self.all.iter().map(|grade| grade.capacity[0].max(1) as f64));
        let mean = |profile: usize| {
            scores.iter().zip(&sizes).map(|(own, size)| own[profile] * size).sum::<f64>()
                / sizes.iter().sum::<f64>()
        };
        let means: ByProfile<f64> = std::array::from_fn(mean);
        for (grade, scores) in self.all.iter_mut().zip(&scores) {
            grade.slowness = hardware::weighed(grade.speeds.map(f64::recip));
            grade.prices = std::array::from_fn(|profile| scores[profile] / means[profile]);
        }
        self.tiers = std::array::from_fn(|profile| {
            let by_score = ranked(Vec::from_iter(0..self.all.len()), |grade| scores[grade][profile]);
            // Where the three speeds balance, work of no known profile is taken to compute.
            let by_cpu = |tier| match hardware::PROFILES[profile] {
                None => ranked(tier, |grade| self.all[grade].speeds[0]),
                Some(_) => vec![tier],
            };
            by_score.into_iter().flat_map(by_cpu).map(set_of).collect()
        });
    }

    /// The best of these and, among equally good ones, the emptiest.
    #[inline]
    pub fn first_of(&self, grades: GradeSet, profile: Option<Profile>, demand: [i64; 3]) -> Option<usize> {
        let best =
            self.tiers[hardware::index(profile)].iter().map(|tier| tier & grades).find(|own| *own != 0)?;
        grades_in(best)
            .map(|grade| (grade, self.all[grade].emptiness(demand)))
            .min_by(|a, b| b.1.total_cmp(&a.1))
            .map(|(grade, _)| grade)
    }

    /// Those that are tried before it.
    pub fn better_than(&self, grade: usize, profile: Option<Profile>) -> GradeSet {
        self.tiers[hardware::index(profile)].iter().take_while(|tier| *tier >> grade & 1 == 0).sum()
    }

    #[inline]
    pub fn is_best(&self, grade: usize, profile: Option<Profile>) -> bool {
        self.tiers[hardware::index(profile)][0] >> grade & 1 == 1
    }

    /// How much longer a task takes in one than in another, as a part of its time on a standard node. If its profile
    /// is not known, the least that this could be.
    #[inline]
    pub fn loss(&self, grade: usize, other: usize, profile: Option<Profile>) -> f64 {
        let loss =
            |own: Profile| self.all[grade].slowness[own as usize] - self.all[other].slowness[own as usize];
        profile.map_or_else(|| Profile::ALL.map(loss).into_iter().fold(f64::MAX, f64::min), loss).max(0.0)
    }

    /// Those with a node that takes work and could hold the shape if it were empty.
    pub fn homes_of(&mut self, room: &Room, shape: ShapeId) -> GradeSet {
        *self.homes_of.entry(shape).or_insert_with(|| {
            let could_hold = |node| room.is_open(node) && room.could_hold(shape, node).is_ok();
            set_of((0..self.all.len()).filter(|grade| self.all[*grade].chooser.toggled().any(could_hold)))
        })
    }

    /// Sorted.
    pub fn nodes_of(&mut self, grades: GradeSet) -> Arc<[NodeId]> {
        let is_in =
            |(_, seat): &(_, &Option<Seat>)| seat.as_ref().is_some_and(|seat| grades >> seat.grade & 1 == 1);
        let nodes = || (0..).map(NodeId).zip(&self.seats).filter(is_in).map(|(id, _)| id).collect();
        self.nodes_of.entry(grades).or_insert_with(nodes).clone()
    }
}

impl Grade {
    #[inline]
    fn count(&mut self, seat: &mut Seat, capacity: [i64; 3], free: [i64; 3]) {
        for at in 0..3 {
            self.capacity[at] += capacity[at] - seat.capacity[at];
            self.free[at] += free[at] - seat.free[at];
        }
        (seat.capacity, seat.free) = (capacity, free);
    }

    /// The least part that is free of any resource that is asked for.
    #[inline]
    fn emptiness(&self, demand: [i64; 3]) -> f64 {
        let part = |at: usize| self.free[at] as f64 / self.capacity[at].max(1) as f64;
        (0..3).filter(|at| demand[*at] > 0).map(part).fold(1.0, f64::min)
    }
}
