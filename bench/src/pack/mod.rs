//! `ohm bench pack`: how much of a cell's GPUs can be given out, by the method of Weng et al. (ATC 2023).
//!
//! Pods arrive one at a time until they have asked for 130% of the GPUs. None leaves, and one that fits nowhere is dropped.

mod arrivals;
mod best_fit;
mod driver;

use std::fmt;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use itertools::Itertools;
use ohm_cellstate::{Milli, NodeSpec, QueueId, StageSpec, require};
use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;
use serde::Serialize;

use self::arrivals::arrivals;
use self::driver::Driver;
use crate::trace::openb;

/// How much of the GPUs the pods ask for in the end.
const LAST_PERCENT: i64 = 130;
/// Pods that ask for next to no GPU would otherwise be copied until memory ran out.
const MOST_ARRIVALS: i64 = 10_000_000;

#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Serialize,
    strum::Display,
    strum::EnumString,
    strum::VariantNames,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Placer {
    /// The default scheduler of the default lineup.
    #[default]
    Pack,
    /// The published baseline.
    BestFit,
}

pub struct Test {
    /// Both by name, so that the order of the rows does not matter.
    nodes: Vec<NodeSpec>,
    pods: Vec<StageSpec>,
    capacity: Milli,
    /// What may be a sign of damage to the files.
    pub doubts: Vec<String>,
}

/// What one seed gives.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Run {
    pub seed: u64,
    pub gpu_allocated_percent: f64,
    /// When the pods so far have asked for 100% of the GPUs.
    pub gpu_allocated_percent_at_100: f64,
    pub pods: usize,
    pub pods_placed: usize,
    #[serde(skip)]
    took: Duration,
}

/// Means over the seeds.
#[derive(Clone, Debug, Serialize)]
pub struct Measured {
    pub gpu_allocated_percent: f64,
    pub gpu_allocated_percent_at_100: f64,
    /// With the submission and commit of each pod, and the time spent on those that fit nowhere.
    pub placements_per_s: u64,
    pub placement: Placer,
    pub nodes: usize,
    pub gpus: i64,
    pub runs: Vec<Run>,
}

impl Test {
    pub fn load(node_list: &Path, pod_list: &Path) -> Result<Self> {
        let (contents, mut pods) = openb::read_untimed(node_list, pod_list)?;
        let mut nodes = contents.nodes;
        nodes.sort_by(|a, b| a.name.cmp(&b.name));
        pods.sort_by(|(a, _), (b, _)| a.cmp(b));
        let pods = Vec::from_iter(pods.into_iter().map(|(_, shape)| StageSpec::new(1, shape)));
        let capacity: i64 = nodes.iter().map(|node| node.capacity.gpu.0).sum();
        let asked: i64 = pods.iter().map(|pod| pod.shape.demand.gpu.0).sum();
        let (node_list, pod_list) = (node_list.display(), pod_list.display());
        require!(
            !nodes.is_empty(),
            node_list,
            "lists no node under a header of sn, cpu_milli, memory_mib, gpu and model"
        );
        require!(
            !pods.is_empty(),
            pod_list,
            "lists no pod under a header of name, cpu_milli, memory_mib, num_gpu and gpu_milli"
        );
        require!(capacity > 0, node_list, "has no node with a GPU");
        require!(asked > 0, pod_list, "has no pod that asks for a GPU");
        require!(
            capacity * LAST_PERCENT / 100 * pods.len() as i64 / asked <= MOST_ARRIVALS,
            pod_list,
            "it would take over {MOST_ARRIVALS} of these pods to ask for {LAST_PERCENT}% of the GPUs"
        );
        Ok(Self { nodes, pods, capacity: Milli(capacity), doubts: contents.doubts })
    }

    /// `progress` is told of each seed that is done.
    pub fn measure(
        &self,
        placer: Placer,
        seeds: impl Iterator<Item = u64>,
        progress: impl Fn(),
    ) -> Result<Measured> {
        let runs: Vec<_> = seeds.map(|seed| self.run(placer, seed).inspect(|_| progress())).try_collect()?;
        let mean = |figure: fn(&Run) -> f64| runs.iter().map(figure).sum::<f64>() / runs.len() as f64;
        Ok(Measured {
            gpu_allocated_percent: mean(|run| run.gpu_allocated_percent),
            gpu_allocated_percent_at_100: mean(|run| run.gpu_allocated_percent_at_100),
            placements_per_s: (mean(|run| run.pods_placed as f64) / mean(|run| run.took.as_secs_f64()))
                as u64,
            placement: placer,
            nodes: self.nodes.len(),
            gpus: self.capacity.0 / Milli::ONE.0,
            runs,
        })
    }

    fn run(&self, placer: Placer, seed: u64) -> Result<Run> {
        let mut rng = ChaCha8Rng::seed_from_u64(seed);
        let pods = arrivals(&self.pods, Milli(self.capacity.0 * LAST_PERCENT / 100), &mut rng);
        // Ties go to the first node, so the published method shuffles them too.
        let mut nodes = self.nodes.clone();
        nodes.shuffle(&mut rng);
        let mut driver = Driver::new(nodes, placer)?;

        let (mut asked, mut pods_placed) = (0, 0);
        let mut curve = Vec::with_capacity(pods.len());
        for pod in &pods {
            pods_placed += usize::from(driver.offer(pod)?);
            asked += pod.shape.demand.gpu.0;
            let allocated = driver.state().room().ledger().used(QueueId::ROOT).gpu.0;
            curve.push([asked, allocated].map(|gpu| 100.0 * gpu as f64 / self.capacity.0 as f64));
        }
        let state = driver.state();
        state.check_invariants().and(state.check_capacity()).map_err(anyhow::Error::msg)?;
        Ok(Run {
            seed,
            gpu_allocated_percent: allocated_at(&curve, LAST_PERCENT as f64),
            gpu_allocated_percent_at_100: allocated_at(&curve, 100.0),
            pods: pods.len(),
            pods_placed,
            took: driver.took,
        })
    }
}

/// The mean over the arrivals after which the demand rounds to `percent`. A small cell may have none, and gives the last before.
fn allocated_at(curve: &[[f64; 2]], percent: f64) -> f64 {
    let [start, end] =
        [percent - 0.5, percent + 0.5].map(|edge| curve.partition_point(|[asked, _]| *asked < edge));
    let points = &curve[start.min(end.saturating_sub(1))..end];
    points.iter().fold(0.0, |sum, [_, allocated]| sum + allocated) / points.len().max(1) as f64
}

impl fmt::Display for Measured {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            gpu_allocated_percent,
            gpu_allocated_percent_at_100,
            placements_per_s,
            placement,
            nodes,
            gpus,
            runs,
        } = self;
        writeln!(
            f,
            "{gpu_allocated_percent:.2}% of the GPUs allocated at {LAST_PERCENT}% demand, and {gpu_allocated_percent_at_100:.2}% at 100%"
        )?;
        let spread = runs.iter().map(|run| run.gpu_allocated_percent).minmax().into_option();
        match (&runs[..], spread) {
            ([first, .., last], Some((least, most))) => writeln!(
                f,
                "means of seeds {} to {}, which give from {least:.2}% to {most:.2}%",
                first.seed, last.seed
            )?,
            _ => runs.iter().try_for_each(|run| {
                writeln!(f, "seed {}: {} of {} pods placed", run.seed, run.pods_placed, run.pods)
            })?,
        }
        write!(
            f,
            "{placements_per_s} placements/s, measured in memory: {placement}, {nodes} nodes, {gpus} GPUs"
        )
    }
}
