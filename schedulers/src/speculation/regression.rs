//! How long a stage's tasks take on nodes of any speeds, fitted to those that have run.

use nalgebra::{Matrix3, Vector3};
use ohm_cellstate::{Profile, Speeds};

/// The profile counts for as much as so many tasks.
const PRIOR_WEIGHT: f64 = 0.5;
const FEWEST_TASKS: usize = 8;

/// The parts of a task's time on a standard node that go to CPU, disk and network.
#[derive(Clone, Copy, Debug)]
pub(super) struct SpeedModel([f32; 3]);

fn slownesses(speeds: Speeds) -> [f64; 3] {
    [speeds.cpu, speeds.disk, speeds.network].map(|speed| 1.0 / speed.as_f64())
}

impl SpeedModel {
    pub fn of(profile: Option<Profile>) -> Self {
        Self(Profile::parts(profile).map(|part| part as f32))
    }

    /// From tasks' nodes and the time that they took for equal work. It stays as it is where those say nothing, as
    /// when the nodes are alike, or if the fit has a faster part make a task slower.
    pub fn fitted(self, tasks: &[(Speeds, f32)]) -> Self {
        if tasks.len() < FEWEST_TASKS || tasks.iter().all(|(speeds, _)| *speeds == tasks[0].0) {
            return self;
        }
        let standard = tasks.iter().map(|(speeds, took)| took / self.slowness(*speeds)).sum::<f32>();
        let unit = f64::from(standard) / tasks.len() as f64;
        let rows = tasks.iter().map(|(speeds, took)| (slownesses(*speeds), f64::from(*took) / unit));
        let Some(parts) = least_squares(rows, self.0.map(f64::from), PRIOR_WEIGHT) else { return self };
        let parts = parts.map(|part| part.max(0.0));
        let total: f64 = parts.iter().sum();
        if total > 0.0 { Self(parts.map(|part| (part / total) as f32)) } else { self }
    }

    /// As a multiple of the time on a standard node.
    #[inline]
    pub fn slowness(&self, speeds: Speeds) -> f32 {
        if speeds == Speeds::default() {
            return 1.0;
        }
        self.0.iter().zip(slownesses(speeds)).map(|(part, slowness)| part * slowness as f32).sum()
    }
}

/// The coefficients that fit the rows best, drawn towards `prior` with so much weight.
fn least_squares(
    rows: impl Iterator<Item = ([f64; 3], f64)>,
    prior: [f64; 3],
    weight: f64,
) -> Option<[f64; 3]> {
    let (mut gram, mut moments) = (Matrix3::identity() * weight, Vector3::from(prior) * weight);
    for (features, value) in rows.map(|(features, value)| (Vector3::from(features), value)) {
        gram += features * features.transpose();
        moments += features * value;
    }
    Some(gram.cholesky()?.solve(&moments).into())
}

#[cfg(test)]
mod tests {
    use ohm_cellstate::Milli;

    use super::*;

    #[test]
    fn bandwidth_is_fitted_to_cpus_and_memory() {
        let rows = [(1.0, 2.0, 7.0), (2.0, 2.0, 11.0), (2.0, 4.0, 12.0), (4.0, 4.0, 20.0), (4.0, 8.0, 22.0)];
        let rows = rows.into_iter().map(|(cpus, memory, bandwidth)| ([1.0, cpus, memory], bandwidth));
        let fit = least_squares(rows, [0.0; 3], 0.0).unwrap();
        assert!(fit.iter().zip([2.0, 4.0, 0.5]).all(|(own, right)| (own - right).abs() < 1e-9), "{fit:?}");
    }

    #[test]
    fn tasks_that_lean_on_the_disk_show_it_without_a_profile() {
        let kinds = [[2000, 500, 500], [500, 2000, 500], [500, 500, 2000]]
            .map(|speeds| speeds.map(Milli))
            .map(|[cpu, disk, network]| Speeds { cpu, disk, network });
        let took = |speeds: Speeds| (speeds, 30.0 * speeds.slowness(Some(Profile::Disk)) as f32);
        let model = SpeedModel::of(None).fitted(&kinds.map(took).repeat(10));
        let [by_cpu, by_disk, _] = kinds.map(|speeds| model.slowness(speeds));
        assert!((by_cpu - 1.7).abs() < 0.05 && (by_disk - 1.1).abs() < 0.05, "{model:?}");
        assert_eq!(SpeedModel::of(None).fitted(&[took(kinds[1]); 20]).slowness(kinds[1]), 2.0);
    }
}
