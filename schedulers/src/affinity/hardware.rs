//! Clusters of nodes with similar hardware, and how well each serves each profile.

use std::sync::Arc;

use ohm_cellstate::{Amounts, Bytes, Milli, NodeSpec, Profile};

use crate::clustering::{Clusterer, Clustering};

const FEATURES: usize = 6;

/// Of CPU, disk and network.
pub(super) type Speeds = [f64; 3];
/// A figure for each of [`PROFILES`].
pub(super) type ByProfile<T> = [T; 4];

pub(super) const PROFILES: ByProfile<Option<Profile>> =
    [Some(Profile::Cpu), Some(Profile::Disk), Some(Profile::Network), None];

#[inline]
pub(super) fn index(profile: Option<Profile>) -> usize {
    profile.map_or(Profile::ALL.len(), |profile| profile as usize)
}

pub(super) fn speeds(node: &NodeSpec) -> Speeds {
    [node.speeds.cpu, node.speeds.disk, node.speeds.network].map(Milli::as_f64)
}

pub(super) fn features(node: &NodeSpec) -> [f64; FEATURES] {
    let ([cpu, disk, network], size) = (speeds(node), &node.capacity);
    [cpu, disk, network, size.cpu.as_f64(), size.memory.0 as f64, size.gpu.as_f64()]
}

pub(super) fn clusterer(nodes: &[Arc<NodeSpec>]) -> Clusterer {
    Clusterer::new(&Vec::from_iter(nodes.iter().flat_map(|node| features(node))), FEATURES)
}

pub(super) fn best(all: impl Iterator<Item = Speeds>) -> Speeds {
    all.fold([0.0; 3], |best, own| std::array::from_fn(|at| best[at].max(own[at])))
}

/// Work of no known profile is taken to lean on all three alike.
pub(super) fn weighed(values: Speeds) -> ByProfile<f64> {
    PROFILES.map(|profile| {
        let weights = profile.map_or([1.0 / 3.0; 3], |_| Profile::parts(profile));
        weights.iter().zip(values).map(|(weight, value)| weight * value).sum()
    })
}

pub(super) fn scores(speeds: Speeds, best: Speeds) -> ByProfile<f64> {
    weighed(std::array::from_fn(|at| speeds[at] / best[at]))
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeCluster {
    /// Positions among the nodes that were given.
    pub members: Vec<usize>,
    /// Their mean CPU, memory and GPUs.
    pub capacity: Amounts,
    /// Their mean speeds of CPU, disk and network.
    pub speeds: [f64; 3],
    /// For work that leans on CPU, on disk, on network, and on nothing known.
    pub scores: [f64; 4],
}

#[derive(Clone, Debug, PartialEq)]
pub struct NodeClusters {
    pub lambda: f64,
    /// In the order of their first nodes.
    pub clusters: Vec<NodeCluster>,
}

impl NodeClusters {
    pub fn of(nodes: &[Arc<NodeSpec>]) -> Self {
        Self::described(&clusterer(nodes).finish(), nodes)
    }

    pub(super) fn described(clustering: &Clustering, nodes: &[Arc<NodeSpec>]) -> Self {
        let mut members = vec![Vec::new(); clustering.clusters];
        clustering.labels.iter().enumerate().for_each(|(at, label)| members[*label as usize].push(at));
        let best = best(nodes.iter().map(|node| speeds(node)));
        let describe = |members: Vec<usize>| {
            let mut sums = [0.0; FEATURES];
            for at in &members {
                sums.iter_mut().zip(features(&nodes[*at])).for_each(|(sum, own)| *sum += own);
            }
            let [speeds @ .., cpus, memory, gpus] = sums.map(|sum| sum / members.len() as f64);
            let [cpus, gpus] = [cpus, gpus].map(|count| Milli((count * Milli::ONE.0 as f64).round() as i64));
            let capacity = Amounts::new(cpus, Bytes(memory.round() as i64), gpus);
            NodeCluster { members, capacity, speeds, scores: scores(speeds, best) }
        };
        Self { lambda: clustering.lambda, clusters: members.into_iter().map(describe).collect() }
    }
}
