//! Fuzzy clustering of rows of features.
//!
//! Two rows have the similarity r = 1 − the mean difference of their standardised features. Cutting the transitive
//! closure of r at λ gives the same clusters as dropping the edges under λ from the maximum spanning tree, which takes
//! no matrix.

mod cut;
mod kd;
mod points;
#[cfg(test)]
mod tests;
mod tree;

use self::points::Points;
use self::tree::Forest;

#[derive(Clone, Debug, PartialEq)]
pub struct Clustering {
    /// By row. Clusters are numbered in the order of their first rows.
    pub labels: Vec<u32>,
    pub clusters: usize,
    /// Where the tree was cut, before clusters that were too wide were halved.
    pub lambda: f64,
    /// The sum of 1 − r over the tree.
    pub tree_weight: f64,
}

impl Clustering {
    /// `values` are finite, and make whole rows of `features` each.
    pub fn of(values: &[f64], features: usize) -> Self {
        Clusterer::new(values, features).finish()
    }
}

/// A clustering that is worked out a little at a time. A step is one row's share of a pass, or one search.
#[derive(Debug)]
pub(crate) struct Clusterer {
    points: Points,
    forest: Forest,
    steps: usize,
}

impl Clusterer {
    pub fn new(values: &[f64], features: usize) -> Self {
        let points = Points::of(values, features);
        Self { forest: Forest::of(&points), steps: points.of_row.len(), points }
    }

    /// How many it has taken so far.
    pub fn steps(&self) -> usize {
        self.steps
    }

    pub fn finish(mut self) -> Clustering {
        self.advance(usize::MAX).expect("its steps are not limited")
    }

    pub fn advance(&mut self, most_steps: usize) -> Option<Clustering> {
        let until = self.steps.saturating_add(most_steps);
        while !self.forest.is_tree() {
            if self.steps >= until {
                return None;
            }
            self.steps += self.forest.grow(&self.points);
        }
        let (points, edges) = (&self.points, self.forest.edges());
        let (mut groups, longest_kept) = cut::best_cut(points, edges);
        cut::halve_wide(points, &mut groups);
        let mut cluster_of = vec![0; points.len()];
        groups.sort_by_cached_key(|group| group.iter().min().copied());
        for (cluster, group) in (0..).zip(&groups) {
            group.iter().for_each(|point| cluster_of[*point as usize] = cluster);
        }
        let dissimilarity = |distance: f64| distance / points.features.max(1) as f64;
        Some(Clustering {
            labels: points.of_row.iter().map(|point| cluster_of[*point as usize]).collect(),
            clusters: groups.len(),
            lambda: 1.0 - dissimilarity(longest_kept),
            tree_weight: dissimilarity(edges.iter().fold(0.0, |sum, edge| sum + edge.length)),
        })
    }
}
