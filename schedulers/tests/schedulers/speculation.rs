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
}

/// A task's progress and megabytes so far, from its index and the seconds that it has run.
type Course = fn(u32, f64) -> (f64, f64);

impl Watched {
    fn new(nodes: usize, job: &str) -> (Self, JobId) {
        let mut driver = Driver::single("policy = 'fifo'", &[], &vec!["cpu=4"; nodes]);
        let job = driver.run(&format!("speculate = true, {job}"));
        let speculator = Speculator::new(SpeculationSpec::default(), &driver.cell);
        (Self { driver, speculator, backups: Vec::new() }, job)
    }

    fn run(&mut self, passes: u32, course: Course) {
        let Self { driver, speculator, backups } = self;
        for second in 1..=passes {
            driver.pass(seconds(1));
            speculator.catch_up(speculator.fetch(&driver.cell));
            let now = driver.cell.now();
            for attempt in driver.state().attempts().filter(|attempt| !attempt.is_backup) {
                let run_time = now - attempt.since;
                let (done, megabytes) = course(attempt.task.index.0, run_time.as_secs_f64());
                let progress = Some((Progress::try_from(done.min(0.99) as f32).unwrap(), run_time));
                let io = Bytes((megabytes * 1e6) as i64);
                speculator.hear(&Signal {
                    attempt: attempt.id,
                    run_time,
                    cpu_time: Span::ZERO,
                    io,
                    progress,
                });
            }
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
    let (mut watched, _) = Watched::new(2, "count = 1");
    watched.run(100, |_, time| (time.min(10.0) / 20.0, 0.0));
    assert!(matches!(watched.backups[..], [(0, Symptom::Stalled, 20..=45)]), "{:?}", watched.backups);
}

#[test]
fn a_phase_that_every_task_has_is_not_a_slow_node() {
    let reads_then_computes: Course = |_, time| (time / 100.0, 50.0 * time.min(20.0) + 5.0 * time);
    let slows_down: Course = |task, time| (time.min(20.0 + f64::from(task % 3)) / 200.0 + time / 1000.0, 0.0);
    for (course, tasks) in [reads_then_computes, slows_down].into_iter().flat_map(|own| [(own, 4), (own, 16)])
    {
        let (mut watched, _) = Watched::new(6, &format!("count = {tasks}"));
        watched.run(80, course);
        assert!(watched.backups.is_empty() && watched.open_nodes() == 6, "{tasks}: {:?}", watched.backups);
    }
}

#[test]
fn it_says_why_a_straggler_has_no_backup() {
    let (mut watched, job) = Watched::new(4, "count = 16");
    watched.run(5, |task, time| (time / if task < 4 { 1000.0 } else { 100.0 }, 0.0));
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
    watched.run(1, |_, _| (0.5, 0.0));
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
