//! Schedulers of one's own: the example of a policy, and what is done in the place of an outside process.

#[path = "../../../examples/schedulers/deadline.rs"]
mod deadline;

use ohm_cellstate::*;
use ohm_schedulers::*;

use crate::driver::*;

#[test]
fn the_example_policy_starts_jobs_by_their_deadlines() {
    let mut d = Driver::single("policy = 'fifo'", &[], &["cpu=1"]);
    let seating = d.schedulers[0].seating().clone();
    let policy = deadline::build(&seating.spec);
    d.schedulers[0] = Scheduler::with_policy(seating, &d.cell, policy);
    let [none, late, soon, urgent] = ["count = 1", "deadline = '2h'", "deadline = '1h'", "priority = 1"]
        .map(|keys| d.submit(&format!("estimate = 1, {keys}")));
    d.settle();
    for next in [urgent, soon, late, none] {
        assert_eq!(d.running([next]), [1]);
        d.tick();
    }
}

#[test]
fn a_forecast_allows_for_an_outside_scheduler_but_does_not_speak_for_it() {
    let schedulers = [
        "name = 'mine', policy = 'outside', queues = ['mine']",
        "name = 's', policy = 'fifo', queues = ['default']",
    ];
    let mut d = Driver::new(&schedulers, &[], &["cpu=2"]);
    let jobs = ["queue = 'mine', cpu = 2, estimate = 7", "cpu = 2", "queue = 'mine', cpu = 3"];
    let targets = jobs.map(|keys| Target::from(d.submit(keys)));
    let fork = Cell::fork(d.state().clone(), d.cell.now());
    let outlooks = forecast(fork, &lineup(&schedulers, &[]), &targets, || true).unwrap();
    let [Outlook::UpTo(name), Outlook::Starts(start), Outlook::Never(Some(_))] = &outlooks[..] else {
        panic!("{outlooks:?}")
    };
    assert_eq!((&**name, start.at - d.cell.now()), ("mine", Span::from_secs(7)));
}

#[test]
fn what_stands_in_a_jobs_way_is_told_without_a_round() {
    let mut d = Driver::single("policy = 'fifo'", &["name = 'q', limit = { cpu = 2 }"], &["cpu=3", "cpu=2"]);
    d.run("queue = 'q', cpu = 2");
    for (keys, expected) in [
        ("cpu = 1", None),
        ("cpu = 1, count = 3, gang = true", None),
        ("cpu = 1, count = 4, gang = true", Some(Reason::NoRoom)),
        ("cpu = 4", Some(Reason::Unplaceable)),
        ("queue = 'q'", Some(Reason::Limit)),
    ] {
        let job = d.submit(keys);
        let found = explain_obstacle(d.state(), d.state().job(job).unwrap(), StageIndex(0), d.cell.now());
        assert_eq!(found.map(|explanation| explanation.reason), expected, "{keys}");
    }
}
