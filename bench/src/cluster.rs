//! `ohm bench cluster`: the clustering that the `fuzzy` policy does, on any rows of features.

use std::fmt;
use std::time::Instant;

use ohm_schedulers::Clustering;
use serde::Serialize;

use crate::trace::features::Features;

#[derive(Clone, Debug, Serialize)]
pub struct Measured {
    pub rows: usize,
    pub features: usize,
    pub clusters: usize,
    pub lambda: f64,
    pub tree_weight: f64,
    /// All but reading the file.
    pub solve_s: f64,
}

pub fn run(table: &Features) -> Measured {
    let (began, features) = (Instant::now(), table.names.len());
    let Clustering { labels, clusters, lambda, tree_weight } = Clustering::of(&table.values, features);
    Measured {
        rows: labels.len(),
        features,
        clusters,
        lambda,
        tree_weight,
        solve_s: began.elapsed().as_secs_f64(),
    }
}

impl fmt::Display for Measured {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { rows, features, clusters, lambda, tree_weight, solve_s } = self;
        writeln!(f, "rows         {rows}\nfeatures     {features}\nclusters     {clusters}")?;
        write!(f, "lambda       {lambda:.6}\ntree weight  {tree_weight:.6}\nsolved in    {solve_s:.3} s")
    }
}
