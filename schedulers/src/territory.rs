//! Where a thread looks for nodes, and in what order, so that threads which decide at once seldom want the same.

use std::collections::BTreeSet;
use std::ops::Range;

use ohm_cellstate::NodeId;

use crate::Seating;

/// The nodes, cut into a home for each thread.
///
/// A thread fills its own home from the near end. It then visits the others, and fills each from the far end, which
/// its owner comes to last. Jobs are dealt to threads in turn, so those that decide at once are mostly neighbours. The
/// visits therefore go by halves (opposite, then the quarters, then the eighths), and neighbours' meet only late.
#[derive(Debug)]
pub(crate) struct Territory {
    /// Its own first.
    order: Vec<usize>,
    /// The inverse of `order`.
    visits: Vec<usize>,
    /// Where each home ends, and the next begins.
    ends: Vec<usize>,
    ranges: Vec<Range<usize>>,
}

impl Territory {
    pub fn of(seating: &Seating) -> Self {
        let (home, homes) = if seating.spec.avoid_conflicts { (seating.home, seating.homes) } else { (0, 1) };
        let (bits, mut order) = (homes.next_power_of_two().ilog2(), Vec::new());
        for visit in 0..1usize << bits {
            let fraction = visit.reverse_bits().unbounded_shr(usize::BITS - bits);
            let other = (home + ((fraction * homes) >> bits)) % homes;
            if !order.contains(&other) {
                order.push(other);
            }
        }
        let mut visits = Vec::from_iter(0..homes);
        visits.sort_by_key(|visit| order[*visit]);
        Self { order, visits, ends: vec![0; homes], ranges: vec![0..0; homes] }
    }

    /// Gives each home as many of so many nodes.
    pub fn resize(&mut self, nodes: usize) {
        if self.ends.last() != Some(&nodes) {
            let homes = self.order.len();
            self.set_ends((1..=homes).map(|home| nodes * home / homes).collect());
        }
    }

    /// Gives each home as much of something that nodes have unequally, such as GPUs.
    pub fn divide(&mut self, amounts: impl Iterator<Item = i64>) {
        let sums = Vec::from_iter(amounts.scan(0, |sum, amount| {
            *sum += amount;
            Some(*sum)
        }));
        let (homes, total) = (self.order.len() as i64, sums.last().copied().unwrap_or(0));
        self.set_ends(
            (1..=homes).map(|home| sums.partition_point(|sum| *sum <= total * home / homes)).collect(),
        );
    }

    /// Gives any new nodes to the last home.
    pub fn extend(&mut self, nodes: usize) {
        if let [others @ .., last] = &self.ends[..]
            && *last < nodes
        {
            self.set_ends([others, &[nodes]].concat());
        }
    }

    fn set_ends(&mut self, ends: Vec<usize>) {
        let range = |home: &usize| home.checked_sub(1).map_or(0, |before| ends[before])..ends[*home];
        self.ranges = self.order.iter().map(range).collect();
        self.ends = ends;
    }

    /// Its own home, and then the others in the order of its visits.
    #[inline]
    pub fn ranges(&self) -> &[Range<usize>] {
        &self.ranges
    }

    /// How many homes it comes to before that of the node.
    #[inline]
    pub fn visit_of(&self, node: NodeId) -> usize {
        self.visits[self.ends.partition_point(|end| *end <= node.index())]
    }

    /// The same for the first of these nodes that it comes to.
    #[inline]
    pub fn first_visit_of(&self, nodes: &BTreeSet<NodeId>) -> Option<usize> {
        if nodes.len() <= self.ranges.len() {
            nodes.iter().map(|node| self.visit_of(*node)).min()
        } else {
            self.in_order(nodes).next().map(|node| self.visit_of(node))
        }
    }

    /// These nodes, in the order in which it would fill them.
    #[inline]
    pub fn in_order(&self, nodes: &BTreeSet<NodeId>) -> impl Iterator<Item = NodeId> {
        self.ranges.iter().enumerate().flat_map(|(visit, home)| {
            let mut nodes =
                nodes.range(NodeId::from_index(home.start)..NodeId::from_index(home.end)).copied();
            std::iter::from_fn(move || if visit == 0 { nodes.next() } else { nodes.next_back() })
        })
    }
}
