//! Rows as points: each feature scaled to run from 0 to 1, constant features dropped, and identical rows merged.

use std::hash::{Hash, Hasher};

use rustc_hash::{FxBuildHasher, FxHashMap};

pub(super) type Point = u32;

#[derive(Debug)]
pub(super) struct Points {
    pub features: usize,
    values: Vec<f64>,
    /// How many rows each stands for.
    pub weights: Vec<u32>,
    /// Points are numbered in the order of their first rows.
    pub of_row: Vec<Point>,
}

#[derive(PartialEq)]
struct Row<'a>(&'a [f64]);

impl Eq for Row<'_> {}

impl Hash for Row<'_> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        // Adding 0 turns −0 into 0, which it equals.
        self.0.iter().for_each(|value| state.write_u64((value + 0.0).to_bits().swap_bytes()));
    }
}

/// The least and the greatest value of each feature.
pub(super) fn bounds<'a>(rows: impl Iterator<Item = &'a [f64]>, features: usize) -> Vec<[f64; 2]> {
    let mut bounds = vec![[f64::INFINITY, f64::NEG_INFINITY]; features];
    for row in rows {
        for ([least, most], value) in bounds.iter_mut().zip(row) {
            *least = if *value < *least { *value } else { *least };
            *most = if *value > *most { *value } else { *most };
        }
    }
    bounds
}

/// Which feature spans the most, and its bounds.
pub(super) fn widest(bounds: &[[f64; 2]]) -> Option<(usize, [f64; 2])> {
    bounds.iter().copied().enumerate().max_by(|(_, a), (_, b)| (a[1] - a[0]).total_cmp(&(b[1] - b[0])))
}

impl Points {
    pub fn of(values: &[f64], features: usize) -> Self {
        let rows = values.chunks_exact(features);
        // In halves, so that the span of any two finite numbers is finite.
        let halves = bounds(rows.clone(), features).into_iter().map(|bounds| bounds.map(|bound| bound / 2.0));
        let varying = Vec::from_iter(halves.enumerate().filter(|(_, [least, most])| least < most));
        let mut known = FxHashMap::with_capacity_and_hasher(rows.len(), FxBuildHasher);
        let (values, weights, of_row) = Default::default();
        let mut points = Self { features: varying.len(), values, weights, of_row };
        for row in rows {
            let point = *known.entry(Row(row)).or_insert_with(|| {
                let scaled =
                    varying.iter().map(|(at, [least, most])| (row[*at] / 2.0 - least) / (most - least));
                points.values.extend(scaled);
                points.weights.push(0);
                points.weights.len() as Point - 1
            });
            points.weights[point as usize] += 1;
            points.of_row.push(point);
        }
        points
    }

    pub fn len(&self) -> usize {
        self.weights.len()
    }

    #[inline]
    pub fn get(&self, point: Point) -> &[f64] {
        &self.values[point as usize * self.features..][..self.features]
    }

    pub fn bounds_of(&self, points: &[Point]) -> Vec<[f64; 2]> {
        bounds(points.iter().map(|point| self.get(*point)), self.features)
    }
}
