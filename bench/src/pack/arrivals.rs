//! The order in which the pods of the packing test arrive.

use rand::seq::SliceRandom;
use rand::{Rng, RngExt};

use ohm_cellstate::{Milli, StageSpec};

/// The pods shuffled, and then random copies added at the end, or random ones removed, until they ask for `demand`.
pub(super) fn arrivals<'a>(pods: &'a [StageSpec], demand: Milli, rng: &mut impl Rng) -> Vec<&'a StageSpec> {
    let gpu = |pod: &StageSpec| pod.shape.demand.gpu.0;
    let (mut arrivals, mut asked) = (Vec::from_iter(pods), pods.iter().map(gpu).sum::<i64>());
    arrivals.shuffle(rng);
    if asked >= demand.0 {
        // They are in random order, so the last are as random as any.
        while let Some(pod) = arrivals.pop_if(|_| asked > demand.0) {
            asked -= gpu(pod);
        }
        return arrivals;
    }
    loop {
        let copy = &pods[rng.random_range(0..pods.len())];
        // As published: only its share of one GPU counts here, so the last may ask for a few GPUs too many.
        if asked + gpu(copy).min(Milli::ONE.0) > demand.0 {
            return arrivals;
        }
        asked += gpu(copy);
        arrivals.push(copy);
    }
}
