//! Rounds in which some tasks leave and as many arrive, each solved from the last.

use std::num::NonZeroU32;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use ohm_cellstate::require;
use ohm_schedulers::mincost::{MAX_COST, Task};
use rand::seq::index;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde::Serialize;

use super::dimacs::Problem;
use super::layout::{Choice, Layout};
use super::solve;

/// One task in so many leaves in each round.
const TURNOVER: usize = 100;

#[derive(Clone, Copy, Debug)]
pub struct Rounds {
    pub count: NonZeroU32,
    pub seed: u64,
}

#[derive(Clone, Debug, Serialize)]
pub struct Warm {
    pub rounds: u32,
    pub tasks: usize,
    pub replaced_per_round: usize,
    pub median_s: f64,
    pub worst_s: f64,
    /// After the last round. A cold solve gave the same.
    pub cost: i128,
}

/// It has the choices of `model`, but joins the job of `leaver`, so that the arcs from jobs to the sink stay wide enough.
/// A task's dearest choice is taken to be its job, where it waits for a penalty over the next dearest.
fn newcomer(model: &[Choice], leaver: &[Choice]) -> Vec<Choice> {
    match (model, leaver) {
        ([places @ .., _], [.., (_, remote), (job, waiting)]) if let Some((_, dearest)) = places.last() => {
            [places, &[(*job, MAX_COST.min(dearest + waiting - remote))]].concat()
        }
        _ => leaver.to_vec(),
    }
}

pub(super) fn measure(problem: &Problem, Rounds { count, seed }: Rounds) -> Result<Warm> {
    let (layout, mut random) = (Layout::new(problem)?, ChaCha8Rng::seed_from_u64(seed));
    let (mut ids, mut originals): (Vec<Task>, Vec<Vec<Choice>>) = Default::default();
    let mut network = layout.build(|network, choices| {
        ids.push(network.add_task(choices));
        originals.push(choices.to_vec());
    });
    require!(
        !ids.is_empty(),
        &problem.file,
        "has no tasks to replace: nodes with a supply of 1 and no arcs in"
    );
    solve(&mut network, problem)?;
    originals.iter_mut().for_each(|choices| choices.sort_by_key(|&(_, cost)| cost));
    let (mut present, replaced, mut times) = (originals.clone(), ids.len().div_ceil(TURNOVER), Vec::new());
    for round in 1..=count.get() {
        let leavers = index::sample(&mut random, ids.len(), replaced).into_vec();
        for &leaver in &leavers {
            present[leaver] = newcomer(&originals[random.random_range(0..ids.len())], &originals[leaver]);
        }
        let start = Instant::now();
        leavers.iter().for_each(|&leaver| network.remove_task(ids[leaver]));
        leavers.iter().for_each(|&leaver| ids[leaver] = network.add_task(&present[leaver]));
        solve(&mut network, problem).with_context(|| format!("in warm round {round}"))?;
        times.push(start.elapsed().as_secs_f64());
    }
    let mut cold = layout.build(|_, _| {});
    present.iter().for_each(|choices| _ = cold.add_task(choices));
    solve(&mut cold, problem)?;
    let [cost, cold_cost] = [network, cold].map(|network| problem.forced_cost + network.total_cost());
    ensure!(cost == cold_cost, "the warm rounds end at a cost of {cost}, but a cold solve at {cold_cost}");
    times.sort_by(f64::total_cmp);
    let (median_s, worst_s) = (times[times.len() / 2], times[times.len() - 1]);
    Ok(Warm { rounds: count.get(), tasks: ids.len(), replaced_per_round: replaced, median_s, worst_s, cost })
}
