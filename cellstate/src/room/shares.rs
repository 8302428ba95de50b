//! Fair shares: weighted max-min with minimums, down the queue tree.

use std::cmp::Reverse;

use crate::{Amounts, Bound, Ledger, Milli, QueueId, Resource};

#[derive(Clone, Copy, Debug)]
struct Claimant {
    weight: Milli,
    minimum: i64,
    demand: i64,
}

impl Ledger {
    /// What each queue is due of one resource, given what each leaf demands. Both lists are by queue.
    pub fn fair_shares(&self, resource: &Resource, demands: &[Amounts]) -> Vec<i64> {
        let layout = self.layout();
        let amount = |bound: &Option<Bound>| bound.as_ref().map(|bound| bound.of(resource, self.capacity()));
        // A path sorts after its prefixes, so parents come first.
        let queues: Vec<_> = layout.queues().collect();
        let (mut wanted, mut children) = (vec![0i64; demands.len()], vec![Vec::new(); demands.len()]);
        for (id, queue) in queues.iter().rev() {
            let own = if queue.scheduler.is_some() {
                demands[id.index()].get(resource)
            } else {
                wanted[id.index()]
            };
            let (demand, parent) =
                (own.min(amount(&queue.limit).unwrap_or(own)), queue.parent.unwrap_or(QueueId::ROOT));
            wanted[parent.index()] = wanted[parent.index()].saturating_add(demand);
            let minimum = amount(&queue.guarantee).unwrap_or(0).min(demand);
            children[parent.index()].push((*id, Claimant { weight: queue.weight, minimum, demand }));
        }
        let mut shares = vec![0; demands.len()];
        shares[QueueId::ROOT.index()] = self.capacity().get(resource);
        for parent in [QueueId::ROOT].into_iter().chain(queues.iter().map(|(id, _)| *id)) {
            let (ids, claimants): (Vec<_>, Vec<_>) = children[parent.index()].iter().rev().copied().unzip();
            for (id, share) in ids.into_iter().zip(max_min(shares[parent.index()], &claimants)) {
                shares[id.index()] = share;
            }
        }
        shares
    }
}

/// Each gets its weight times one level, but no less than its minimum and no more than its demand.
fn max_min(capacity: i64, claimants: &[Claimant]) -> Vec<i64> {
    let minimums: Vec<_> = claimants.iter().map(|claimant| claimant.minimum).collect();
    let mut left = i128::from(capacity) - minimums.iter().copied().map(i128::from).sum::<i128>();
    if left <= 0 {
        return in_proportion(capacity, &minimums);
    }
    // As the level rises, each starts to grow at minimum ÷ weight and stops at demand ÷ weight.
    let weighted =
        claimants.iter().enumerate().filter(|(_, own)| own.weight.0 > 0 && own.minimum < own.demand);
    let mut turns: Vec<_> =
        weighted.flat_map(|(at, own)| [(own.minimum, at, true), (own.demand, at, false)]).collect();
    let weight = |at: usize| i128::from(claimants[at].weight.0);
    turns.sort_by(|a, b| (i128::from(a.0) * weight(b.1)).cmp(&(i128::from(b.0) * weight(a.1))));
    let (mut shares, mut growing, mut total_weight) = (minimums, vec![0; claimants.len()], 0);
    for (amount, at, starts) in turns {
        if i128::from(amount) * total_weight >= left * weight(at) {
            break;
        }
        (shares[at], growing[at]) = if starts { (0, claimants[at].weight.0) } else { (amount, 0) };
        let sign = if starts { 1 } else { -1 };
        (left, total_weight) = (left + sign * i128::from(amount), total_weight + sign * weight(at));
    }
    if total_weight > 0 {
        shares.iter_mut().zip(in_proportion(left as i64, &growing)).for_each(|(share, part)| *share += part);
    } else if left > 0 && claimants.iter().any(|own| own.weight.0 == 0 && own.minimum < own.demand) {
        // Those with no weight share what nobody else wants.
        let equal = |(own, share): (&Claimant, i64)| Claimant {
            weight: Milli::ONE,
            minimum: share,
            demand: own.demand,
        };
        return max_min(capacity, &Vec::from_iter(claimants.iter().zip(shares).map(equal)));
    }
    shares
}

/// The parts add up exactly: what rounding leaves goes to the largest remainders, and among equals to the first.
fn in_proportion(whole: i64, weights: &[i64]) -> Vec<i64> {
    let total = weights.iter().copied().map(i128::from).sum::<i128>().max(1);
    let scaled = |at: usize| i128::from(whole) * i128::from(weights[at]);
    let mut parts: Vec<_> = (0..weights.len()).map(|at| (scaled(at) / total) as i64).collect();
    let mut rounded: Vec<_> = (0..weights.len()).filter(|at| scaled(*at) % total > 0).collect();
    rounded.sort_by_key(|at| Reverse(scaled(*at) % total));
    rounded.truncate((whole - parts.iter().sum::<i64>()) as usize);
    rounded.into_iter().for_each(|at| parts[at] += 1);
    parts
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// Of weights, minimums and demands.
    fn shares(capacity: i64, claimants: &[(i64, i64, i64)]) -> Vec<i64> {
        let claimant = |&(weight, minimum, demand): &(i64, i64, i64)| Claimant {
            weight: Milli(weight),
            minimum: minimum.min(demand),
            demand,
        };
        max_min(capacity, &Vec::from_iter(claimants.iter().map(claimant)))
    }

    #[test]
    fn shares_follow_weights_between_minimums_and_demands() {
        let with_last = |weight, minimum| {
            shares(10_000, &[(1, 0, 2000), (1, 0, 2600), (1, 0, 4000), (weight, minimum, 5000)])
        };
        assert_eq!(with_last(1, 0), [2000, 2600, 2700, 2700]);
        assert_eq!(with_last(3, 0), [1667, 1667, 1666, 5000]);
        assert_eq!(with_last(1, 4000), [2000, 2000, 2000, 4000]);
        assert_eq!(with_last(0, 1000), [2000, 2600, 4000, 1400]);
        assert_eq!(shares(10, &[(1, 8, 9), (1, 8, 9)]), [5, 5]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]
        #[test]
        fn nothing_is_left_while_any_is_wanted_and_none_could_gain_fairly(
            capacity in 0..200i64,
            claimants in prop::collection::vec((0..4i64, 0..20i64, 0..80i64), 0..6),
        ) {
            let shares = shares(capacity, &claimants);
            prop_assert_eq!(shares.iter().sum::<i64>(), capacity.min(claimants.iter().map(|own| own.2).sum()));
            for ((weight, _, demand), share) in claimants.iter().zip(&shares) {
                prop_assert!(share <= demand);
                for ((other_weight, minimum, _), other) in claimants.iter().zip(&shares).filter(|_| share < demand) {
                    prop_assert!(other <= minimum || (other - 1) * weight <= (share + 1) * other_weight);
                }
            }
        }
    }
}
