//! What a baseline knows of one stage. Times are in seconds.

use ohm_cellstate::{AttemptId, Time};

use super::Reading;

/// Progress and bytes in a second.
pub(super) type Speeds = [f64; 2];

#[derive(Clone, Copy, Debug)]
pub(super) struct Task {
    pub attempt: AttemptId,
    pub elapsed: f64,
    /// Zero if it reports none.
    pub progress: f64,
    pub bytes: f64,
    /// Bytes a second, as a moving average.
    pub recent: f64,
    pub has_backup: bool,
    pub has_had_backup: bool,
}

impl Task {
    pub fn of(reading: &Reading, has_backup: bool) -> Self {
        let Reading { signal, recent, has_had_backup } = *reading;
        Self {
            attempt: signal.attempt,
            elapsed: signal.run_time.as_secs_f64(),
            progress: signal.progress.map_or(0.0, |(progress, _)| progress.as_f64()),
            bytes: signal.io.0 as f64,
            recent,
            has_backup,
            has_had_backup,
        }
    }

    pub fn speeds(&self) -> Speeds {
        [self.progress / self.elapsed, self.bytes / self.elapsed]
    }

    /// At its mean rate.
    pub fn left(&self) -> f64 {
        self.elapsed * (1.0 - self.progress) / self.progress
    }
}

#[derive(Debug, Default)]
pub(super) struct Stage {
    pub count: usize,
    pub waiting: usize,
    /// Without their backups.
    pub running: Vec<Task>,
    /// Of the tasks that have succeeded.
    pub finished: Vec<Speeds>,
    /// Their durations, in order.
    pub durations: Vec<f64>,
    pub last_launch: Option<Time>,
    /// Of `finished`, of its squares, and of the durations.
    sums: [Speeds; 2],
    total_duration: f64,
}

impl Stage {
    pub fn begin_pass(&mut self) {
        self.running.clear();
    }

    pub fn finish(&mut self, duration: f64, bytes: f64) -> Speeds {
        let speeds = [1.0 / duration, bytes / duration];
        self.finished.push(speeds);
        self.durations.insert(self.durations.partition_point(|other| *other <= duration), duration);
        self.total_duration += duration;
        add(&mut self.sums, speeds);
        speeds
    }

    pub fn mean_duration(&self) -> Option<f64> {
        (!self.durations.is_empty()).then(|| self.total_duration / self.durations.len() as f64)
    }

    pub fn finished_mean(&self) -> Speeds {
        self.sums[0].map(|sum| sum / self.finished.len() as f64)
    }

    /// The means and the standard deviations, of the running and the finished tasks together.
    pub fn spread(&self) -> [Speeds; 2] {
        let (mut sums, tasks) = (self.sums, (self.finished.len() + self.running.len()) as f64);
        self.running.iter().for_each(|task| add(&mut sums, task.speeds()));
        let means = sums[0].map(|sum| sum / tasks);
        [means, [0, 1].map(|at| (sums[1][at] / tasks - means[at] * means[at]).max(0.0).sqrt())]
    }

    pub fn against_usual(&self, speeds: Speeds) -> Option<f64> {
        against(self.finished_mean(), speeds).filter(|_| self.finished.len() > 1)
    }
}

/// By bytes, if tasks move any. One quick task does not make a node more than twice as fast.
pub(super) fn against(usual: Speeds, speeds: Speeds) -> Option<f64> {
    let part = if usual[1] > 0.0 { speeds[1] / usual[1] } else { speeds[0] / usual[0] };
    part.is_finite().then(|| part.min(2.0))
}

fn add(sums: &mut [Speeds; 2], speeds: Speeds) {
    for (at, speed) in speeds.into_iter().enumerate() {
        sums[0][at] += speed;
        sums[1][at] += speed * speed;
    }
}
