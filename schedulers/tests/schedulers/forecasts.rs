//! Forecasts, against what then happens.

use ohm_cellstate::*;
use ohm_schedulers::*;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::driver::*;
use crate::fixture::*;

fn scheduler(policy: &str) -> String {
    format!("name = 's', queues = ['default'], policy = '{policy}'")
}

fn outlooks(d: &Driver, policy: &str, jobs: &[JobId], mut steps: usize) -> Vec<Outlook> {
    let targets = Vec::from_iter(jobs.iter().map(|job| Target::from(*job)));
    let may_go_on = || steps.checked_sub(1).map(|left| steps = left).is_some();
    let fork = Cell::fork(d.state().clone(), d.cell.now());
    forecast(fork, &lineup(&[&scheduler(policy)], &[]), &targets, may_go_on).unwrap()
}

fn start(outlook: &Outlook) -> &ExpectedStart {
    let Outlook::Starts(start) = outlook else { panic!("{outlook:?}") };
    start
}

#[test]
fn jobs_start_when_they_were_expected_to() {
    let mut waited = 0;
    for (seed, policy) in (0..20).zip(["fifo", "fair"].into_iter().cycle()) {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let mut d = Driver::new(&[&scheduler(policy)], &[], &["cpu=4", "cpu=4"]);
        let jobs = Vec::from_iter((0..12).map(|_| {
            let (cpu, count, time) =
                (random.random_range(1..5), random.random_range(1..4), random.random_range(1..20));
            d.submit(&format!("cpu = {cpu}, count = {count}, estimate = {time}, time_limit = {time}"))
        }));
        let (expected, began) = (outlooks(&d, policy, &jobs, usize::MAX), d.cell.now());
        let mut starts = vec![None; jobs.len()];
        d.settle();
        while starts.contains(&None) {
            for (job, start) in jobs.iter().zip(&mut starts).filter(|(_, start)| start.is_none()) {
                *start = (d.running([*job]) != [0]).then_some(d.cell.now());
            }
            d.tick();
        }
        assert_eq!(
            Vec::from_iter(expected.iter().map(|outlook| Some(start(outlook).at))),
            starts,
            "seed {seed}"
        );
        waited += starts.iter().filter(|start| **start > Some(began)).count();
    }
    assert!(waited > 100);
}

#[test]
fn a_job_that_backfills_comes_first_in_its_queue() {
    let mut d = Driver::new(&[&scheduler("fifo")], &[], &["cpu=4"]);
    d.run("cpu = 3, time_limit = 3600");
    let jobs =
        ["cpu = 4", "cpu = 1, time_limit = 7200", "cpu = 1, time_limit = 60"].map(|keys| d.submit(keys));
    let summary =
        |outlook| (start(outlook).position, start(outlook).at - d.cell.now(), start(outlook).is_guess);
    assert_eq!(
        Vec::from_iter(outlooks(&d, "fifo", &jobs, usize::MAX).iter().map(summary)),
        [(2, seconds(3600), false), (3, seconds(3660), true), (1, seconds(0), false)]
    );
    let Outlook::After(time) = outlooks(&d, "fifo", &jobs[..1], 20)[0] else { panic!("it was cut short") };
    assert!(d.cell.now() < time && time < d.cell.now() + seconds(3600));
}

#[test]
fn work_behind_a_service_or_too_large_never_starts() {
    let mut d = Driver::new(&[&scheduler("fair")], &[], &["cpu=4"]);
    d.run("cpu = 3, restart = 'always'");
    let jobs = ["cpu = 2", "cpu = 5"].map(|keys| d.submit(keys));
    for (outlook, words) in
        outlooks(&d, "fair", &jobs, 1000).iter().zip(["no node has room", "no node could hold"])
    {
        assert!(matches!(outlook, Outlook::Never(Some(cause)) if cause.contains(words)), "{outlook:?}");
    }
}
