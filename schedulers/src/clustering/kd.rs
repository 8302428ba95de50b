//! A k-d tree that finds, by city-block distance, the nearest point outside a point's own component.

use std::ops::Range;

use super::points::{Point, Points, widest};

/// The points of a leaf are compared all at once.
const LEAF: usize = 32;
const MIXED: u32 = u32::MAX;
/// Splitting a box costs about a step for so many of its points.
const SPLIT_PER_STEP: usize = 32;

#[derive(Debug)]
struct Node {
    /// Positions in `order`. Only the last leaf is not full.
    range: Range<usize>,
    /// The first of two; 0 in a leaf.
    children: usize,
    /// That of all its points, or `MIXED`.
    component: u32,
}

/// It knows points by their positions in `order`, in which neighbours are close.
#[derive(Debug)]
pub(super) struct KdTree {
    features: usize,
    pub order: Vec<Point>,
    nodes: Vec<Node>,
    /// By node and feature, for the nodes that have been split.
    bounds: Vec<[f64; 2]>,
    split: usize,
    /// By leaf and feature.
    columns: Vec<[f64; LEAF]>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Neighbour {
    pub distance: f64,
    pub position: Option<u32>,
}

impl KdTree {
    pub fn unsplit(points: &Points) -> Self {
        Self {
            features: points.features,
            order: (0..points.len() as Point).collect(),
            nodes: vec![Node { range: 0..points.len(), children: 0, component: MIXED }],
            bounds: Vec::new(),
            split: 0,
            columns: vec![[f64::INFINITY; LEAF]; points.len().div_ceil(LEAF) * points.features],
        }
    }

    /// Splits one more box, and returns the steps that it took. None once the tree is whole.
    pub fn split_next(&mut self, points: &Points) -> Option<usize> {
        let range = self.nodes.get(self.split)?.range.clone();
        let own = &mut self.order[range.clone()];
        let bounds = points.bounds_of(own);
        if own.len() > LEAF {
            let half = own.len().div_ceil(2 * LEAF) * LEAF;
            if let Some((feature, _)) = widest(&bounds) {
                let mut keyed = Vec::from_iter(own.iter().map(|point| (points.get(*point)[feature], *point)));
                // The bits of floats that are not negative are in order.
                keyed.select_nth_unstable_by_key(half, |(value, _)| value.to_bits());
                own.iter_mut().zip(keyed).for_each(|(place, (_, point))| *place = point);
            }
            self.nodes[self.split].children = self.nodes.len();
            let halves = [range.start..range.start + half, range.start + half..range.end];
            self.nodes.extend(halves.map(|range| Node { range, children: 0, component: MIXED }));
        } else {
            let columns = &mut self.columns[range.start / LEAF * self.features..];
            for (lane, point) in own.iter().enumerate() {
                columns.iter_mut().zip(points.get(*point)).for_each(|(column, value)| column[lane] = *value);
            }
        }
        self.bounds.extend(bounds);
        self.split += 1;
        Some(range.len().div_ceil(SPLIT_PER_STEP))
    }

    /// `components` is by position.
    pub fn note_components(&mut self, components: &[u32]) {
        for at in (0..self.nodes.len()).rev() {
            let common = |all: &[u32]| if all.iter().all(|own| *own == all[0]) { all[0] } else { MIXED };
            self.nodes[at].component = match self.nodes[at].children {
                0 => common(&components[self.nodes[at].range.clone()]),
                first => common(&[first, first + 1].map(|child| self.nodes[child].component)),
            };
        }
    }

    /// With no position, there is none nearer than `within`.
    pub fn nearest_outside(&self, from: &[f64], own: u32, components: &[u32], within: f64) -> Neighbour {
        let mut search =
            Search { from, own, components, best: Neighbour { distance: within, position: None } };
        self.visit(&self.nodes[0], &mut search);
        search.best
    }

    fn visit(&self, node: &Node, search: &mut Search<'_>) {
        if node.children == 0 {
            return self.scan(node, search);
        }
        let [first, second] =
            [node.children, node.children + 1].map(|child| (self.gap(child, search), child));
        for (gap, child) in if first.0 <= second.0 { [first, second] } else { [second, first] } {
            if gap < search.best.distance {
                self.visit(&self.nodes[child], search);
            }
        }
    }

    /// No point of the box that is of any use is nearer.
    #[inline]
    fn gap(&self, node: usize, search: &Search<'_>) -> f64 {
        if self.nodes[node].component == search.own {
            return f64::INFINITY;
        }
        let greater = |a: f64, b: f64| if a > b { a } else { b };
        let bounds = self.bounds[node * self.features..].iter().zip(search.from);
        bounds.map(|([least, most], value)| greater(greater(least - value, value - most), 0.0)).sum()
    }

    #[inline]
    fn scan(&self, leaf: &Node, search: &mut Search<'_>) {
        let mut distances = [0.0; LEAF];
        for (column, from) in self.columns[leaf.range.start / LEAF * self.features..].iter().zip(search.from)
        {
            distances.iter_mut().zip(column).for_each(|(distance, value)| *distance += (value - from).abs());
        }
        // Most leaves have nothing nearer, which is quicker to see without a branch for each point.
        if !distances.iter().fold(false, |any, distance| any | (*distance < search.best.distance)) {
            return;
        }
        for (position, distance) in leaf.range.clone().zip(distances) {
            if distance < search.best.distance && search.components[position] != search.own {
                search.best = Neighbour { distance, position: Some(position as u32) };
            }
        }
    }
}

struct Search<'a> {
    from: &'a [f64],
    own: u32,
    components: &'a [u32],
    best: Neighbour,
}
