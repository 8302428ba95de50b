use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::tree::Edge;
use super::*;

/// CPU, disk and network.
const SIX_NODES: [[f64; 3]; 6] = [
    [32.0, 200.0, 10.0],
    [28.0, 200.0, 10.0],
    [8.0, 1000.0, 10.0],
    [8.0, 900.0, 10.0],
    [8.0, 200.0, 40.0],
    [12.0, 200.0, 34.0],
];

type Matrix = Vec<Vec<f64>>;

fn similarities(values: &[f64], features: usize) -> Matrix {
    let rows = || values.chunks(features);
    let span = |at: usize| {
        let column = || rows().map(|row| row[at]);
        column().fold(f64::MIN, f64::max) - column().fold(f64::MAX, f64::min)
    };
    let spans = Vec::from_iter((0..features).map(|at| (at, span(at))).filter(|(_, span)| *span > 0.0));
    let similarity = |a: &[f64], b: &[f64]| {
        1.0 - spans.iter().map(|(at, span)| (a[*at] - b[*at]).abs() / span / spans.len() as f64).sum::<f64>()
    };
    rows().map(|a| rows().map(|b| similarity(a, b)).collect()).collect()
}

/// The textbook's: compose the relation with itself until nothing changes.
fn closure(relation: Matrix) -> Matrix {
    let composed = |a: &Vec<f64>, b: &Vec<f64>| a.iter().zip(b).map(|(a, b)| a.min(*b)).fold(0.0, f64::max);
    let squared: Matrix =
        relation.iter().map(|a| relation.iter().map(|b| composed(a, b)).collect()).collect();
    if squared == relation { relation } else { closure(squared) }
}

/// With its edges the longest first.
fn tree(values: &[f64], features: usize) -> (Points, Vec<Edge>) {
    let mut clusterer = Clusterer::new(values, features);
    clusterer.advance(usize::MAX);
    (clusterer.points, cut::longest_first(clusterer.forest.edges(), usize::MAX))
}

fn is_near(a: f64, b: f64) -> bool {
    (a - b).abs() < 1e-9
}

#[test]
fn six_nodes_give_the_known_tree_statistics_and_clusters() {
    let values = SIX_NODES.as_flattened();
    let (points, edges) = tree(values, 3);
    let known = [([1, 3], 31, 72), ([1, 5], 23, 45), ([4, 5], 79, 90), ([0, 1], 17, 18), ([2, 3], 23, 24)];
    assert_eq!(edges.len(), known.len());
    for (Edge { ends: [a, b], length }, (ends, part, whole)) in edges.iter().zip(known) {
        assert_eq!([*a.min(b), *a.max(b)], ends);
        assert!(is_near(1.0 - length / 3.0, f64::from(part) / f64::from(whole)));
    }
    let relation = similarities(values, 3);
    assert!(is_near(relation[0][4], 1.0 / 3.0) && is_near(closure(relation)[0][4], 23.0 / 45.0));
    let statistic = |cut: &cut::Cut| (cut.clusters, (cut.f_statistic * 1000.0).round() / 1000.0);
    assert_eq!(
        Vec::from_iter(cut::cuts(&points, &edges, 5).iter().map(statistic)),
        [(5, 106.478), (4, 101.792), (3, 88.495), (2, 4.552)]
    );
    let clustering = Clustering::of(values, 3);
    assert_eq!(clustering.labels, [0, 0, 1, 1, 2, 2]);
    assert!(is_near(clustering.lambda, 79.0 / 90.0));
}

#[test]
fn a_chain_is_halved_until_its_parts_are_narrow() {
    let clustering = Clustering::of(&Vec::from_iter((0..=10).map(|tenth| f64::from(tenth) / 10.0)), 1);
    assert!(is_near(clustering.lambda, 0.9) && is_near(clustering.tree_weight, 1.0));
    assert_eq!(clustering.labels, [0, 0, 0, 1, 1, 1, 2, 2, 2, 3, 3]);
}

#[test]
fn kinds_of_identical_rows_are_the_clusters_however_close() {
    let values = [[1.0, 7.0], [100.0, 7.0], [1.1, 7.0]].repeat(1000);
    let mut clusterer = Clusterer::new(values.as_flattened(), 2);
    let clustering = clusterer.advance(20).expect("it has only three points to join");
    assert_eq!((clustering.labels, clustering.lambda), ([0, 1, 2].repeat(1000), 1.0));
}

#[test]
fn few_rows_and_extreme_values_are_clustered() {
    let outline = |values: &[f64]| {
        let Clustering { clusters, tree_weight, .. } = Clustering::of(values, 1);
        (clusters, tree_weight)
    };
    let cases: [&[f64]; 5] = [&[], &[3.0], &[0.0, -0.0, 0.0], &[f64::MIN, f64::MAX], &[0.0, 5e-324]];
    assert_eq!(cases.map(outline), [(0, 0.0), (1, 0.0), (1, 0.0), (2, 1.0), (1, 0.0)]);
}

#[test]
fn every_cut_of_the_tree_is_that_of_the_transitive_closure() {
    for seed in 0..40 {
        let mut rng = ChaCha8Rng::seed_from_u64(seed);
        // Few levels make ties and identical rows.
        let (rows, features, levels) =
            (rng.random_range(2..140), rng.random_range(1..7), [3, 10, 1_000_000][seed as usize % 3]);
        let values = Vec::from_iter((0..rows * features).map(|_| f64::from(rng.random_range(0..levels))));
        let (closure, (points, edges)) = (closure(similarities(&values, features)), tree(&values, features));
        assert_eq!(edges.len() + 1, points.len());
        let similarity = |edge: &Edge| 1.0 - edge.length / points.features as f64;
        for lambda in edges.iter().map(|edge| similarity(edge) - 1e-9).chain([1.0 - 1e-9]) {
            let kept = &edges[edges.partition_point(|edge| similarity(edge) < lambda)..];
            let groups = cut::components(&points, kept);
            let group_of = |point| groups.iter().position(|group| group.contains(point));
            let labels = Vec::from_iter(points.of_row.iter().map(group_of));
            for (own, entries) in labels.iter().zip(&closure) {
                let agrees = |(other, entry): (_, &f64)| (own == other) == (*entry >= lambda);
                assert!(labels.iter().zip(entries).all(agrees), "seed {seed}, λ {lambda}");
            }
        }
    }
}

#[test]
fn small_steps_give_the_same_clusters_and_few_are_needed() {
    let mut rng = ChaCha8Rng::seed_from_u64(1);
    let values = Vec::from_iter((0..5 * 5000).map(|_| rng.random::<f64>()));
    let (mut clusterer, mut calls) = (Clusterer::new(&values, 5), 1);
    let clustering = loop {
        match clusterer.advance(500) {
            Some(clustering) => break clustering,
            None => calls += 1,
        }
    };
    assert_eq!(clustering, Clustering::of(&values, 5));
    assert!((10..60).contains(&calls), "{calls}");
}
