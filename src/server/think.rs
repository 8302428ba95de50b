//! Measures how long a scheduler takes over a job and over a task, for the simulator to replay.

use ohm_cellstate::Span;
use ohm_schedulers::pool::RoundReport;

/// The sums of a least-squares fit of a round's time to its jobs and its tasks.
#[derive(Clone, Copy, Debug, Default)]
pub struct ThinkMeter {
    jobs_jobs: f64,
    jobs_tasks: f64,
    tasks_tasks: f64,
    jobs_time: f64,
    tasks_time: f64,
}

impl ThinkMeter {
    pub fn record(&mut self, round: &RoundReport<'_>) {
        let claims = round.proposal.transactions.iter().map(|transaction| transaction.claims.len());
        let (jobs, tasks) = (claims.clone().filter(|claims| *claims > 0).count(), claims.sum::<usize>());
        self.add(jobs as f64, tasks as f64, round.busy.as_secs_f64());
    }

    fn add(&mut self, jobs: f64, tasks: f64, seconds: f64) {
        self.jobs_jobs += jobs * jobs;
        self.jobs_tasks += jobs * tasks;
        self.tasks_tasks += tasks * tasks;
        self.jobs_time += jobs * seconds;
        self.tasks_time += tasks * seconds;
    }

    /// For a job and for a task, once it has claimed anything. Where the fit cannot tell them apart, it is all the job's.
    pub fn times(&self) -> Option<(Span, Span)> {
        let Self { jobs_jobs, jobs_tasks, tasks_tasks, jobs_time, tasks_time } = *self;
        let determinant = jobs_jobs * tasks_tasks - jobs_tasks * jobs_tasks;
        let task = (jobs_jobs * tasks_time - jobs_tasks * jobs_time) / determinant;
        let task = if determinant > 1e-9 * jobs_jobs * tasks_tasks {
            task.clamp(0.0, tasks_time / tasks_tasks)
        } else {
            0.0
        };
        let job = (jobs_time - task * jobs_tasks) / jobs_jobs;
        (jobs_jobs > 0.0).then(|| (Span::from_secs_f64(job.max(0.0)), Span::from_secs_f64(task)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fitted(rounds: &[(f64, f64, f64)]) -> Option<(Span, Span)> {
        let mut meter = ThinkMeter::default();
        rounds.iter().for_each(|(jobs, tasks, seconds)| meter.add(*jobs, *tasks, *seconds));
        meter.times()
    }

    #[test]
    fn it_tells_a_jobs_cost_from_a_tasks() {
        let millis = |job, task| Some((Span::from_millis(job), Span::from_millis(task)));
        assert_eq!(fitted(&[(1.0, 10.0, 0.15), (2.0, 4.0, 0.22), (0.0, 0.0, 9.0)]), millis(100, 5));
        assert_eq!(fitted(&[(1.0, 3.0, 0.1), (2.0, 6.0, 0.2)]), millis(100, 0));
        assert_eq!(fitted(&[(1.0, 1.0, 0.3), (1.0, 50.0, 0.1)]), millis(200, 0));
        assert_eq!(fitted(&[(0.0, 0.0, 1.0)]), None);
    }
}
