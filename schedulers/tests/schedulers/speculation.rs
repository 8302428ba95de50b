//! The speculator on signals that the simulator's even tasks never give.

use ohm_cellstate::*;
use ohm_schedulers::speculation::{Restraint, SpeculationSpec, Speculator};

use crate::driver::*;
use crate::fixture::*;

struct Watched {
    driver: Driver,
    speculator: Speculator,
    /// Each backup's task and symptom, and the second in which it started.
    backups: Vec<(u32, Symptom, u32)>,
    /// The CPUs that each attempt keeps busy.
    cpus: f64,
}

/// An attempt at one moment.
#[derive(Clone, Copy)]
struct Moment {
    task: u32,
    is_backup: bool,
    /// The seconds that it has run.
    time: f64,
}

/// Its progress and megabytes so far. It reports no progress of 0, and succeeds at 1.
type Course = fn(Moment) -> (f64, f64);

impl Watched {
    fn new(nodes: usize, job: &str) -> (Self, JobId) {
        let mut driver = Driver::single("policy = 'fifo'", &[], &vec!["cpu=4"; nodes]);
        let job = driver.run(&format!("speculate = true, {job}"));
        let speculator = Speculator::new(SpeculationSpec::default(), &driver.cell);
        (Self { driver, speculator, backups: Vec::new(), cpus: 0.0 }, job)
    }

    fn run(&mut self, passes: u32, course: Course) {
        let Self { driver, speculator, backups, cpus } = self;
        for second in 1..=passes {
            driver.pass(seconds(1));
            let (now, mut signals) = (driver.cell.now(), Vec::new());
            for attempt in Vec::from_iter(driver.state().attempts().cloned()) {
                let (run_time, task, is_backup) =
                    (now - attempt.since, attempt.task.index.0, attempt.is_backup);
                let (done, megabytes) = course(Moment { task, is_backup, time: run_time.as_secs_f64() });
                if attempt.stop.is_some() || done >= 1.0 {
                    let exit = if attempt.stop.is_some() { Exit::Stopped } else { Exit::SUCCESS };
                    driver.step(|cell| cell.end(attempt.id, exit.into()));
                    continue;
                }
                let progress = (done > 0.0).then(|| (Progress::try_from(done as f32).unwrap(), run_time));
                let (io, cpu_time) = (Bytes((megabytes * 1e6) as i64), run_time.times(*cpus));
                signals.push(Signal { attempt: attempt.id, run_time, cpu_time, io, progress });
            }
            speculator.catch_up(speculator.fetch(&driver.cell));
            signals.iter().for_each(|signal| speculator.hear(signal));
            let oversight = speculator.pass(now);
            for made in &oversight.proposal.transactions {
                let Pick::BackupOf(original) = made.claims[0].task else { panic!("it claims only backups") };
                let task = driver.state().attempt(original).unwrap().task.index.0;
                backups.push((task, made.grounds.as_ref().unwrap().symptom, second));
            }
            let receipt = driver.step(|cell| cell.oversee(&oversight));
            assert!(receipt.verdicts.iter().all(|verdict| verdict.placed == 1));
        }
    }

    fn open_nodes(&self) -> usize {
        self.driver.state().room().nodes().filter(|(_, node)| node.status.state() == NodeState::Ready).count()
    }
}

#[test]
fn a_lone_task_that_stops_getting_anywhere_gets_a_backup() {
    for (cpus, expected) in [(0.0, 25..=35), (1.0, 85..=95)] {
        let (mut watched, job) = Watched::new(2, "count = 1");
        watched.cpus = cpus;
        watched.run(150, |own| (if own.is_backup { own.time } else { own.time.min(10.0) } / 20.0, 0.0));
        let backups = &watched.backups;
        assert!(matches!(backups[..], [(0, Symptom::Stalled, at)] if expected.contains(&at)), "{backups:?}");
        assert!(watched.driver.state().job(job).is_none());
    }
}

#[test]
fn a_task_that_hangs_on_every_attempt_gets_three_backups_and_keeps_its_first_attempt() {
    let (mut watched, job) = Watched::new(3, "count = 1");
    watched.run(1000, |own| (own.time.min(10.0) / 20.0, 0.0));
    assert_eq!(watched.backups.len(), 3, "{:?}", watched.backups);
    assert!(watched.driver.attempts(job).iter().any(|attempt| !attempt.is_backup));
}

#[test]
fn a_hung_task_is_found_when_all_its_siblings_ran_on_its_node() {
    let (mut watched, job) = Watched::new(2, "count = 4");
    watched.run(100, |own| (f64::from(own.time >= 5.0 && (own.task > 0 || own.is_backup)), 0.0));
    assert!(matches!(watched.backups[..], [(0, Symptom::Overdue, _)]), "{:?}", watched.backups);
    assert!(watched.driver.state().job(job).is_none() && watched.open_nodes() == 2);
}

#[test]
fn long_tasks_that_use_up_the_trials_only_delay_the_backup_of_a_hung_one() {
    let (mut watched, job) = Watched::new(12, "count = 40");
    watched.run(400, |own| {
        let duration = match own.task {
            0 | 4 => 100.0,
            8 if !own.is_backup => f64::INFINITY,
            _ => 5.0,
        };
        (f64::from(own.time >= duration), 0.0)
    });
    assert!(watched.driver.state().job(job).is_none(), "{:?}", watched.backups);
}

#[test]
fn a_node_that_is_given_the_long_tasks_is_not_set_aside() {
    let sorted: Course = |own| (own.time / if own.task >= 12 { 100.0 } else { 20.0 }, 0.0);
    let silent: Course = |own| (f64::from(own.time >= if own.task >= 12 { 100.0 } else { 20.0 }), 0.0);
    for course in [sorted, silent] {
        let (mut watched, job) = Watched::new(6, "count = 16");
        for _ in 0..110 {
            watched.run(1, course);
            assert_eq!(watched.open_nodes(), 6);
        }
        assert!(
            watched.driver.state().job(job).is_none() && watched.backups.len() <= 4,
            "{:?}",
            watched.backups
        );
    }
}

#[test]
fn tasks_that_are_starting_up_are_not_slow() {
    // The first node's tasks are short, so its next ones start up while those on the others are under way.
    let (mut watched, _) = Watched::new(5, "count = 24");
    let course: Course = |own| ((own.time - 8.0).max(0.0) / if own.task < 4 { 10.0 } else { 30.0 }, 0.0);
    for _ in 0..80 {
        watched.run(1, course);
        let stragglers = watched.speculator.stragglers(JobId(1));
        assert!(stragglers.iter().all(|own| own.task.index.0 < 20), "{stragglers:?}");
    }
    assert!(watched.backups.iter().all(|(task, ..)| *task < 20) && watched.open_nodes() == 5);
}

#[test]
fn a_slow_node_s_late_first_reports_are_not_taken_for_a_start_up() {
    // Each reports every tenth. The sound ones have begun to by their first signal, or have finished by then.
    let courses: [Course; 2] = [
        |own| {
            (
                if own.task < 4 && !own.is_backup { (own.time / 3.0).floor() / 10.0 } else { own.time / 3.0 },
                0.0,
            )
        },
        |own| (if own.task < 4 && !own.is_backup { (own.time / 3.0).floor() / 10.0 } else { own.time }, 0.0),
    ];
    for course in courses {
        let (mut watched, _) = Watched::new(5, "count = 16");
        watched.speculator.catch_up(watched.speculator.fetch(&watched.driver.cell));
        watched.run(20, course);
        assert!(matches!(watched.backups[..], [(0..4, _, ..=5), ..]), "{:?}", watched.backups);
    }
}

#[test]
fn a_phase_that_every_task_has_is_not_a_slow_node() {
    let reads_then_computes: Course =
        |Moment { time, .. }| (time / 100.0, 50.0 * time.min(20.0) + 5.0 * time);
    let slows_down: Course =
        |Moment { task, time, .. }| (time.min(20.0 + f64::from(task % 3)) / 200.0 + time / 1000.0, 0.0);
    let rests: Course = |Moment { time, .. }| ((time.min(10.0) + (time - 60.0).max(0.0)) / 20.0, 0.0);
    for (course, tasks) in [reads_then_computes, slows_down]
        .into_iter()
        .flat_map(|own| [(own, 4), (own, 16)])
        .chain([(rests, 16)])
    {
        let (mut watched, _) = Watched::new(6, &format!("count = {tasks}"));
        watched.run(80, course);
        assert!(watched.backups.is_empty() && watched.open_nodes() == 6, "{tasks}: {:?}", watched.backups);
    }
}

#[test]
fn it_says_why_a_straggler_has_no_backup() {
    let (mut watched, job) = Watched::new(4, "count = 16");
    watched.run(5, |Moment { task, time, .. }| (time / if task < 4 { 1000.0 } else { 100.0 }, 0.0));
    let stragglers = watched.speculator.stragglers(job);
    assert_eq!(
        Vec::from_iter(stragglers.iter().map(|own| (own.task.index.0, own.restraint))),
        [0, 1, 2, 3].map(|task| (task, Restraint::NoRoom))
    );
    assert!(
        stragglers[0]
            .grounds
            .to_string()
            .starts_with("its node runs at 10% of the usual speed; about 16m35s to go")
    );
}

#[test]
fn it_drops_its_replica_when_no_job_speculates_and_the_next_is_news() {
    let (mut watched, job) = Watched::new(2, "count = 1");
    watched.run(1, |_| (0.5, 0.0));
    let Watched { mut driver, mut speculator, .. } = watched;
    let attempt = driver.attempts(job)[0].id;
    driver.step(|cell| cell.end(attempt, Exit::SUCCESS.into()));
    speculator.catch_up(speculator.fetch(&driver.cell));
    speculator.pass(driver.cell.now() + seconds(299));
    assert!(speculator.state().is_some());
    speculator.pass(driver.cell.now() + seconds(301));
    assert!(speculator.state().is_none() && !speculator.is_needed(driver.state()));
    for speculate in [false, true] {
        let rules = Rules { speculate, ..Rules::default() };
        let job =
            JobSpec::new("default".into(), StageSpec { rules, ..StageSpec::new(1, amounts("cpu=1").into()) });
        driver.cell.submit(&"user".into(), vec![job], &Archive::new()).unwrap();
        assert_eq!(driver.cell.seal().1.concerns(speculator.id().scheduler, false), speculate);
    }
}
