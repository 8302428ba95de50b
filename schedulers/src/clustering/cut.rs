//! Where to cut the tree, and what to do about chains.

use super::points::{Point, Points, widest};
use super::tree::{Edge, Sets};

const MOST_CLUSTERS: usize = 16;
/// A cluster that spans more of a feature is a chain of similar points whose ends are not similar.
const WIDEST: f64 = 0.3;
/// Lengths that differ by less than this differ only by rounding.
const ROUNDING: f64 = 1e-9;

pub(super) type Group = Vec<Point>;

/// One way to cut the tree.
pub(super) struct Cut {
    pub clusters: usize,
    /// The variance between clusters for that within them; infinite if there is none within.
    pub f_statistic: f64,
}

/// The groups at the cut with the greatest F, and the longest edge within any.
pub(super) fn best_cut(points: &Points, edges: &[Edge]) -> (Vec<Group>, f64) {
    // F favours clusters of one row, so their number is bounded.
    let most = MOST_CLUSTERS.min(points.of_row.len() / 2).clamp(1, edges.len() + 1);
    let edges = longest_first(edges, most);
    let best = cuts(points, &edges, most)
        .into_iter()
        .max_by(|a, b| a.f_statistic.total_cmp(&b.f_statistic).then(b.clusters.cmp(&a.clusters)));
    let kept = &edges[best.map_or(0, |cut| cut.clusters - 1)..];
    (components(points, kept), kept.first().map_or(0.0, |edge| edge.length))
}

/// Only the first `sorted` are in order.
pub(super) fn longest_first(edges: &[Edge], sorted: usize) -> Vec<Edge> {
    let (mut edges, order) = (edges.to_vec(), |a: &Edge, b: &Edge| b.length.total_cmp(&a.length));
    let sorted = sorted.min(edges.len());
    if sorted < edges.len() {
        edges.select_nth_unstable_by(sorted, order);
    }
    edges[..sorted].sort_unstable_by(order);
    edges
}

/// In the order of their first points.
pub(super) fn components(points: &Points, edges: &[Edge]) -> Vec<Group> {
    let (mut sets, mut groups) = (Sets::apart(points.len()), Vec::<Group>::new());
    edges.iter().for_each(|edge| _ = sets.join(edge.ends));
    let mut group_of = vec![None; points.len()];
    for point in 0..points.len() as Point {
        let group = *group_of[sets.root(point) as usize].get_or_insert(groups.len());
        groups.resize_with(groups.len().max(group + 1), Group::new);
        groups[group].push(point);
    }
    groups
}

/// Those that some λ gives, into `most` clusters and down to 2. `edges` are [the longest first](longest_first).
pub(super) fn cuts(points: &Points, edges: &[Edge], most: usize) -> Vec<Cut> {
    let groups = components(points, &edges[most - 1..]);
    let mut spreads = Vec::from_iter(groups.iter().map(|group| Spread::of(points, group)));
    let mut sets = Sets::apart(groups.len());
    let total = spreads.iter().fold(Spread::nothing(points), |all, own| all.with(own));
    let (mut within, mut cuts) = (spreads.iter().map(|own| own.squares).sum::<f64>(), Vec::new());
    for clusters in (2..=most).rev() {
        let dropped = edges[clusters - 2];
        if edges.get(clusters - 1).is_none_or(|kept| kept.length + ROUNDING < dropped.length) {
            let between = (total.squares - within) / (clusters - 1) as f64;
            cuts.push(Cut { clusters, f_statistic: between / (within / (total.rows - clusters as f64)) });
        }
        let group_of = |end| groups.iter().position(|group| group.binary_search(&end).is_ok());
        let roots = dropped.ends.map(|end| sets.root(group_of(end).expect("every point has one") as u32));
        let [a, b] = roots.map(|root| &spreads[root as usize]);
        let joined = a.with(b);
        within += joined.squares - a.squares - b.squares;
        sets.join(roots);
        spreads[sets.root(roots[0]) as usize] = joined;
    }
    cuts
}

/// At the middle of its widest feature, until none is too wide.
pub(super) fn halve_wide(points: &Points, groups: &mut Vec<Group>) {
    let mut at = 0;
    while let Some(group) = groups.get_mut(at) {
        match widest(&points.bounds_of(group)).filter(|(_, [least, most])| most - least > WIDEST + ROUNDING) {
            Some((feature, [least, most])) => {
                let is_upper = |point: &mut Point| points.get(*point)[feature] > least.midpoint(most);
                let upper = group.extract_if(.., is_upper).collect();
                groups.push(upper);
            }
            None => at += 1,
        }
    }
}

/// Of some rows: their centre, and the sum of their squared distances from it.
struct Spread {
    rows: f64,
    centre: Vec<f64>,
    squares: f64,
}

impl Spread {
    fn nothing(points: &Points) -> Self {
        Self { rows: 0.0, centre: vec![0.0; points.features], squares: 0.0 }
    }

    fn of(points: &Points, group: &[Point]) -> Self {
        let mut spread = Self::nothing(points);
        group.iter().for_each(|point| spread.add(points.weights[*point as usize].into(), points.get(*point)));
        spread
    }

    fn with(&self, other: &Self) -> Self {
        let mut both = Self { centre: self.centre.clone(), squares: self.squares + other.squares, ..*self };
        both.add(other.rows, &other.centre);
        both
    }

    /// So many rows at one place. Updating the centre, rather than sums, keeps a spread of nothing exactly 0.
    fn add(&mut self, rows: f64, place: &[f64]) {
        let part = rows / (self.rows + rows);
        for (centre, value) in self.centre.iter_mut().zip(place) {
            self.squares += (value - *centre).powi(2) * self.rows * part;
            *centre += (value - *centre) * part;
        }
        self.rows += rows;
    }
}
