//! Groups a stage's tasks by progress rate and bandwidth, and names the group that straggles, if one does.

const MOST_GROUPS: usize = 5;
const MOST_STEPS: usize = 32;
/// Of more tasks than this, the centres are found from a sample.
const SAMPLED: usize = 256;

/// Progress rate and bandwidth.
pub type Point = [f32; 2];

fn distance(a: Point, b: Point) -> f32 {
    ((a[0] - b[0]).powi(2) + (a[1] - b[1]).powi(2)).sqrt()
}

/// The centres of k-means, on points whose features are each divided by their greatest.
#[derive(Clone, Debug)]
pub struct Groups {
    centres: Vec<Point>,
    scale: Point,
}

impl Groups {
    /// Fewer than `k` if there are fewer distinct points. The first centre is the point with the least sum, and each
    /// next the farthest from those before it.
    pub fn of(points: &[Point], k: usize) -> Self {
        let greatest = |at: usize| points.iter().map(|point| point[at]).fold(f32::MIN_POSITIVE, f32::max);
        let mut groups = Self { centres: Vec::new(), scale: [0, 1].map(greatest) };
        let points = Vec::from_iter(points.iter().map(|point| groups.scaled(*point)));
        groups.centres.extend(points.iter().min_by(|a, b| (a[0] + a[1]).total_cmp(&(b[0] + b[1]))));
        while groups.centres.len() < k {
            let gaps = points.iter().map(|point| (groups.nearest(*point).1, *point));
            match gaps.max_by(|a, b| a.0.total_cmp(&b.0)) {
                Some((gap, point)) if gap > 0.0 => groups.centres.push(point),
                _ => break,
            }
        }
        for _ in 0..MOST_STEPS {
            let mut sums = vec![([0.0; 2], 0.0); groups.centres.len()];
            for point in &points {
                let (sum, count) = &mut sums[groups.nearest(*point).0];
                (*sum, *count) = ([sum[0] + point[0], sum[1] + point[1]], *count + 1.0);
            }
            let filled = sums.into_iter().filter(|(_, count)| *count > 0.0);
            let moved = Vec::from_iter(filled.map(|(sum, count)| sum.map(|total: f32| total / count)));
            if std::mem::replace(&mut groups.centres, moved) == groups.centres {
                break;
            }
        }
        groups
    }

    /// Of those for each k from 2, the one with the least Davies-Bouldin index.
    fn best(points: &[Point]) -> Option<Self> {
        let all = (2..=MOST_GROUPS.min(points.len() / 2)).map(|k| Self::of(points, k));
        let rated =
            all.filter(|groups| groups.centres.len() > 1).map(|groups| (groups.index(points), groups));
        rated.min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, groups)| groups)
    }

    fn scaled(&self, point: Point) -> Point {
        [point[0] / self.scale[0], point[1] / self.scale[1]]
    }

    fn nearest(&self, scaled: Point) -> (usize, f32) {
        let gaps = self.centres.iter().map(|centre| distance(*centre, scaled)).enumerate();
        gaps.fold((0, f32::INFINITY), |best, own| if own.1 < best.1 { own } else { best })
    }

    /// The Davies-Bouldin index.
    fn index(&self, points: &[Point]) -> f32 {
        let mut sums = vec![(0.0, 0.0); self.centres.len()];
        for (group, gap) in points.iter().map(|point| self.nearest(self.scaled(*point))) {
            sums[group] = (sums[group].0 + gap, sums[group].1 + 1.0);
        }
        let scatter = |group: usize| sums[group].0 / f32::max(sums[group].1, 1.0);
        let groups = 0..self.centres.len();
        let worst = |own: usize| {
            let overlap =
                |other| (scatter(own) + scatter(other)) / distance(self.centres[own], self.centres[other]);
            groups.clone().filter(|other| *other != own).map(overlap).fold(0.0, f32::max)
        };
        groups.clone().map(worst).sum::<f32>() / self.centres.len() as f32
    }

    /// The bandwidth of a group's centre, as a part of the greatest.
    fn bandwidth(&self, group: usize) -> f32 {
        self.centres[group][1]
    }

    fn slowest(&self, except: Option<usize>) -> Option<usize> {
        let groups = (0..self.centres.len()).filter(|group| Some(*group) != except);
        groups.min_by(|a, b| self.bandwidth(*a).total_cmp(&self.bandwidth(*b)))
    }

    /// Whether the point is in the group with the least bandwidth, of several.
    pub fn is_in_slowest(&self, point: Point) -> bool {
        self.centres.len() > 1 && Some(self.nearest(self.scaled(point)).0) == self.slowest(None)
    }

    /// The best grouping, if its slowest group is at most a quarter of the tasks and the next is `gap` times as fast.
    /// Speed is bandwidth, so a task that only has more data is not slow.
    pub(super) fn with_stragglers(points: &[Point], gap: f32) -> Option<Self> {
        let slowest = points.iter().min_by(|a, b| a[1].total_cmp(&b[1])).filter(|_| points.len() > SAMPLED);
        let sample = points.iter().step_by(points.len().div_ceil(SAMPLED).max(1)).chain(slowest);
        let groups = Self::best(&Vec::from_iter(sample.copied()))?;
        let slowest = groups.slowest(None)?;
        let is_apart = groups.bandwidth(groups.slowest(Some(slowest))?) >= gap * groups.bandwidth(slowest);
        let size = || points.iter().filter(|point| groups.is_in_slowest(**point)).count();
        (is_apart && size() <= points.len().div_ceil(4)).then_some(groups)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NORMAL: [Point; 5] = [[1.0, 10.0], [1.04, 10.4], [0.96, 9.6], [1.01, 10.1], [0.98, 9.8]];
    const SKEWED: [Point; 2] = [[0.3, 10.0], [0.29, 9.7]];
    const SLOW: [Point; 2] = [[0.2, 2.0], [0.22, 2.2]];

    fn stragglers(points: &[Point]) -> Vec<Point> {
        let groups = Groups::with_stragglers(points, 1.5);
        points.iter().copied().filter(|point| groups.iter().any(|own| own.is_in_slowest(*point))).collect()
    }

    #[test]
    fn the_index_chooses_three_groups_and_skew_is_not_slowness() {
        let points = [&NORMAL[..], &SKEWED, &SLOW].concat();
        let [two, three, four] = [2, 3, 4].map(|k| Groups::of(&points, k).index(&points));
        assert!(
            (two - 0.3087).abs() < 1e-4 && (three - 0.0587).abs() < 1e-4 && four > three,
            "{two} {three}"
        );
        assert_eq!(stragglers(&points), SLOW);
    }

    #[test]
    fn a_small_gap_a_large_group_and_equal_tasks_give_no_straggler() {
        assert!(stragglers(&[&NORMAL[..], &[[0.91, 9.1], [0.9, 9.0]]].concat()).is_empty());
        assert!(stragglers(&[&NORMAL[..], &SLOW, &SLOW].concat()).is_empty());
        assert!(stragglers(&[NORMAL[0]; 8]).is_empty());
    }

    #[test]
    fn one_straggler_among_thousands_is_not_lost_in_the_sample() {
        let mut points = NORMAL.repeat(1000);
        points[1234] = SLOW[0];
        assert_eq!(stragglers(&points), [SLOW[0]]);
    }
}
