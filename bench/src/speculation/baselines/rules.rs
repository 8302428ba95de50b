//! Which of a stage's tasks each baseline backs up. Times are in seconds.

use ohm_cellstate::{AttemptId, Span, Time};
use ohm_schedulers::speculation::Groups;

use super::Baseline;
use super::stage::{Speeds, Stage, Task};

/// Hadoop 1 and LATE judge no task sooner.
const MINUTE: f64 = 60.0;
/// The same for MCP and FlexSlot's detector.
const JUDGED_FROM: f64 = 10.0;

/// Each with its urgency.
type Chosen = Vec<(AttemptId, f64)>;

pub(super) fn choose(baseline: Baseline, stage: &Stage, now: Time, load: impl Fn() -> f64) -> Chosen {
    match baseline {
        Baseline::Hadoop1 => hadoop_1(stage),
        Baseline::Hadoop2 => hadoop_2(stage, now),
        Baseline::Spark3 => spark(stage, 0.75, 1.5),
        Baseline::Spark4 => spark(stage, 0.9, 3.0),
        Baseline::Late => late(stage),
        Baseline::Mcp => mcp(stage, load),
        Baseline::FlexSlot => flex_slot(stage),
    }
}

/// Of the tasks that have had no backup, those to which `urgency` gives one.
fn rate(stage: &Stage, urgency: impl Fn(&Task) -> Option<f64>) -> Chosen {
    stage
        .running
        .iter()
        .filter(|task| !task.has_had_backup)
        .filter_map(|task| Some((task.attempt, urgency(task)?)))
        .collect()
}

fn hadoop_1(stage: &Stage) -> Chosen {
    const BEHIND: f64 = 0.2;
    let done = stage.finished.len() as f64 + stage.running.iter().map(|task| task.progress).sum::<f64>();
    let mean = done / stage.count as f64;
    rate(stage, |task| (task.elapsed >= MINUTE && mean - task.progress > BEHIND).then_some(task.elapsed))
}

fn hadoop_2(stage: &Stage, now: Time) -> Chosen {
    const AFTER_A_LAUNCH: Span = Span::from_secs(15);
    let backups = stage.running.iter().filter(|task| task.has_backup).count();
    let may_launch = 20 * stage.finished.len() >= stage.count
        && stage.waiting == 0
        && stage.last_launch.is_none_or(|last| now - last >= AFTER_A_LAUNCH)
        && backups < 10.max(stage.count / 100).max(stage.running.len() / 10);
    let Some(copy) = stage.mean_duration().filter(|_| may_launch) else { return Chosen::new() };
    let left = |task: &Task| task.elapsed / task.progress.max(1e-4) - task.elapsed;
    let gains = rate(stage, |task| Some(left(task) - copy).filter(|gain| *gain > 0.0));
    gains.into_iter().max_by(|a, b| a.1.total_cmp(&b.1)).into_iter().collect()
}

/// With the test of the data rate that it has had since 3.4.
fn spark(stage: &Stage, quantile: f64, multiplier: f64) -> Chosen {
    const SHORTEST: f64 = 0.1;
    const INEFFICIENT: f64 = 0.75;
    if stage.durations.len() < 1.max((quantile * stage.count as f64) as usize) {
        return Chosen::new();
    }
    let threshold = SHORTEST.max(multiplier * stage.durations[stage.durations.len() / 2]);
    let usual = stage.finished_mean()[1];
    rate(stage, |task| {
        let is_efficient = usual > 0.0 && task.speeds()[1] >= INEFFICIENT * usual;
        (task.elapsed > if is_efficient { 2.0 * threshold } else { threshold }).then_some(task.elapsed)
    })
}

fn late(stage: &Stage) -> Chosen {
    let mut rates = Vec::from_iter(
        stage.running.iter().map(Task::speeds).chain(stage.finished.iter().copied()).map(|speeds| speeds[0]),
    );
    let quarter = rates.len() / 4;
    let threshold = *rates.select_nth_unstable_by(quarter, f64::total_cmp).1;
    rate(stage, |task| (task.elapsed >= MINUTE && task.speeds()[0] < threshold).then(|| task.left()))
}

/// Slow is a standard deviation under the mean in both rate and bandwidth, as in the Hadoop that it was built on.
fn mcp(stage: &Stage, load: impl Fn() -> f64) -> Chosen {
    let [means, deviations] = stage.spread();
    let is_low = |at: usize, speed: f64| speed < means[at] - deviations[at].min(means[at] / 2.0);
    rate(stage, |task| {
        let size = Some(task.bytes / task.progress).filter(|size| size.is_normal());
        let recent_rate = size.map_or(task.speeds()[0], |size| task.recent / size);
        let is_slow = is_low(0, recent_rate) && (means[1] == 0.0 || is_low(1, task.recent));
        let (left, copy) =
            ((1.0 - task.progress) / recent_rate, size.map_or(1.0 / means[0], |size| size / means[1]));
        (task.elapsed >= JUDGED_FROM && is_slow && is_profitable(left, copy, load())).then_some(left)
    })
}

fn is_profitable(left: f64, copy: f64, load: f64) -> bool {
    left / copy > (1.0 + 2.0 * load) / (1.0 + load)
}

fn flex_slot(stage: &Stage) -> Chosen {
    let is_judged = |task: &Task| task.elapsed >= JUDGED_FROM;
    let point = |[rate, bandwidth]: Speeds| {
        [rate, if bandwidth > 0.0 { bandwidth } else { rate }].map(|speed| speed as f32)
    };
    if stage.running.iter().all(|task| task.has_had_backup || !is_judged(task)) {
        return Chosen::new();
    }
    let running = stage.running.iter().filter(|task| is_judged(task)).map(Task::speeds);
    let groups = Groups::of(&Vec::from_iter(running.chain(stage.finished.iter().copied()).map(point)), 2);
    rate(stage, |task| (is_judged(task) && groups.is_in_slowest(point(task.speeds()))).then(|| task.left()))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Tasks are numbered in order, each as its progress and time, and have 100 bytes.
    fn stage(running: &[(f64, f64)], finished: &[f64]) -> Stage {
        let task = |(id, (progress, elapsed)): (u64, &(f64, f64))| Task {
            attempt: AttemptId(id),
            elapsed: *elapsed,
            progress: *progress,
            bytes: 100.0 * progress,
            recent: 100.0 * progress / elapsed,
            has_backup: false,
            has_had_backup: false,
        };
        let mut stage = Stage::default();
        (stage.count, stage.running) =
            (running.len() + finished.len(), (0..).zip(running).map(task).collect());
        finished.iter().for_each(|duration| _ = stage.finish(*duration, 100.0));
        stage
    }

    fn chosen(baseline: Baseline, stage: &Stage) -> Vec<(u64, f64)> {
        let chosen = choose(baseline, stage, Time(0), || 0.0);
        chosen.into_iter().map(|(id, urgency)| (id.0, (urgency * 10.0).round() / 10.0)).collect()
    }

    #[test]
    fn hadoop_1_needs_a_minute_and_a_fifth_of_the_task() {
        let tasks = stage(&[(0.3, 60.0), (0.3, 59.0), (0.81, 900.0)], &[10.0; 97]);
        assert_eq!(chosen(Baseline::Hadoop1, &tasks), [(0, 60.0)]);
    }

    #[test]
    fn hadoop_2_takes_the_greatest_gain_and_then_rests() {
        let mut tasks = stage(&[(0.4, 60.0), (0.3, 60.0)], &[50.0]);
        assert_eq!(chosen(Baseline::Hadoop2, &tasks), [(1, 90.0)]);
        tasks.last_launch = Some(Time(0));
        assert_eq!(chosen(Baseline::Hadoop2, &tasks), []);
    }

    #[test]
    fn spark_waits_twice_as_long_for_a_task_that_moves_data_well() {
        let qualifies = |elapsed: f64, bytes: f64| {
            let mut tasks = stage(&[(0.5, elapsed)], &[20.0; 9]);
            tasks.running[0].bytes = bytes;
            !chosen(Baseline::Spark4, &tasks).is_empty()
        };
        assert_eq!([60.0, 61.0].map(|elapsed| qualifies(elapsed, 10.0)), [false, true]);
        assert_eq!([120.0, 121.0].map(|elapsed| qualifies(elapsed, 600.0)), [false, true]);
        assert_eq!(chosen(Baseline::Spark4, &stage(&[(0.1, 900.0); 2], &[20.0; 8])), []);
    }

    #[test]
    fn late_prefers_the_task_with_most_time_left() {
        let tasks = stage(&[&[(0.9, 300.0), (0.3, 60.0)], &[(0.6, 60.0); 6][..]].concat(), &[]);
        assert_eq!(chosen(Baseline::Late, &tasks), [(0, 33.3), (1, 140.0)]);
    }

    #[test]
    fn mcp_asks_more_of_a_backup_under_load_and_spares_skew() {
        assert!(is_profitable(70.0, 50.0, 0.0) && !is_profitable(70.0, 50.0, 1.0));
        let mut tasks = stage(&[(0.1, 20.0); 2], &[50.0; 8]);
        (tasks.running[1].bytes, tasks.running[1].recent) = (40.0, 2.0);
        assert_eq!(chosen(Baseline::Mcp, &tasks), [(0, 180.0)]);
    }

    #[test]
    fn flex_slot_always_finds_a_slow_group() {
        let tasks = stage(&[(0.5, 20.0), (0.51, 20.0), (0.49, 20.0), (0.45, 20.0)], &[]);
        assert_eq!(chosen(Baseline::FlexSlot, &tasks), [(3, 24.4)]);
    }
}
