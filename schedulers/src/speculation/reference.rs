//! What is usual for one measure of a stage's tasks, as seen from each node: by the tasks on all the others.
//!
//! Tasks are packed, so a slow node may hold most of a job. Counting by node keeps it from setting the standard.

/// Of the logarithm of sound nodes' speeds.
const NODE_VARIANCE: f32 = 0.01;
/// Of the logarithm of a stage's tasks' speeds, until they show otherwise, and how many tasks that guess counts for.
pub(super) const USUAL_VARIANCE: f32 = 0.16;
const GUESS_WEIGHT: f32 = 2.0;
/// A value that is further from the median is taken to be just so far.
const FARTHEST: f32 = 2.5;
/// What the chance of its node's being slow adds to the variance of a group's mean.
const DOUBT: f32 = 2.0;

/// The lower one, of an even number. It reorders them.
pub(super) fn median(values: &mut [f32]) -> Option<f32> {
    let middle = values.len().checked_sub(1)? / 2;
    Some(*values.select_nth_unstable_by(middle, f32::total_cmp).1)
}

#[derive(Clone, Copy, Debug, Default)]
struct Group {
    mean: f32,
    count: f32,
    weight: f32,
}

#[derive(Debug, Default)]
pub(super) struct Reference {
    groups: Vec<Group>,
    /// The sums of the groups' weights, and of their weighted means.
    totals: [f64; 2],
    /// Of a task about its node's mean.
    pub variance: f32,
    /// No more than that, and not widened by one odd task among a few.
    pub core_variance: f32,
    scratch: Vec<f32>,
}

impl Reference {
    /// Each group is the logarithms of one node's values, with the chance that the node is slow.
    pub fn fit<V: Iterator<Item = f32> + Clone>(&mut self, groups: impl Iterator<Item = (V, f32)> + Clone) {
        self.scratch.clear();
        self.scratch.extend(groups.clone().flat_map(|(values, _)| values));
        let centre = median(&mut self.scratch).unwrap_or_default();
        self.scratch.iter_mut().for_each(|value| *value = (*value - centre).abs());
        let overall = (1.48 * median(&mut self.scratch).unwrap_or_default(), self.scratch.len() as f32 - 1.0);

        let (mut misses, mut freedom, mut mates) = (0.0, 0.0, 0.0);
        self.groups.clear();
        for (values, chance) in groups {
            let values = values.map(|value| value.clamp(centre - FARTHEST, centre + FARTHEST));
            let (sum, count) =
                values.clone().fold((0.0, 0.0), |(sum, count), value| (sum + value, count + 1.0));
            let mean = sum / f32::max(count, 1.0);
            if count > 1.0 {
                misses +=
                    values.map(|value| (value - mean).abs()).sum::<f32>() * (count / (count - 1.0)).sqrt();
                (freedom, mates) = (freedom + count - 1.0, mates + count);
            }
            self.groups.push(Group { mean, count, weight: chance });
        }
        // Slow nodes widen the spread of all tasks, but not that within each node.
        let within = (1.25 * misses / f32::max(mates, 1.0), freedom);
        let shrunk = |(deviation, freedom): (f32, f32)| {
            (freedom.max(0.0) * deviation.powi(2) + GUESS_WEIGHT * USUAL_VARIANCE)
                / (freedom.max(0.0) + GUESS_WEIGHT)
        };
        self.variance = if freedom > GUESS_WEIGHT { shrunk(within) } else { shrunk(overall) };
        self.core_variance = self.variance.min(shrunk(overall));
        self.totals = [0.0; 2];
        for group in &mut self.groups {
            let chance = group.weight;
            let variance = self.variance / group.count + NODE_VARIANCE + DOUBT * (chance - 0.05).max(0.0);
            group.weight = (1.0 - chance).max(0.001) / variance;
            self.totals[0] += f64::from(group.weight);
            self.totals[1] += f64::from(group.weight * group.mean);
        }
    }

    /// The mean of all groups but one, and its variance. None if they show nothing, or are all on slow nodes.
    #[inline]
    pub fn without(&self, group: Option<usize>) -> Option<(f32, f32)> {
        let Group { mean, weight, .. } = group.map_or_else(Group::default, |group| self.groups[group]);
        let rest = self.totals[0] - f64::from(weight);
        (rest > 0.25)
            .then(|| (((self.totals[1] - f64::from(weight * mean)) / rest) as f32, 1.0 / rest as f32))
    }
}
