//! Every order in which the steps of racing schedulers can fall.
//!
//! The cell is touched only under its one lock, so a thread's steps are: fetch and decide, then commit. Any run of
//! real threads is one of these orders.

use ohm_cellstate::*;

use crate::driver::*;

/// Calls `run` with each distinct order of the given numbers of steps.
fn each_order(left: &mut [u8], order: &mut Vec<usize>, run: &mut impl FnMut(&[usize])) {
    if left.iter().all(|steps| *steps == 0) {
        return run(order);
    }
    for actor in 0..left.len() {
        if left[actor] > 0 {
            left[actor] -= 1;
            order.push(actor);
            each_order(left, order, run);
            order.pop();
            left[actor] += 1;
        }
    }
}

#[test]
fn no_order_overcommits_places_twice_or_strands_a_task() {
    for settings in ["", "detection = 'coarse'", "commit = 'all-or-nothing'", "avoid_conflicts = false"] {
        let scheduler =
            |name, policy| format!("name = '{name}', policy = '{policy}', queues = ['{name}'], {settings}");
        let schedulers = [scheduler("x", "fifo"), scheduler("y", "fair"), scheduler("z", "fair")];
        let (mut orders, mut conflicts) = (0, 0);
        // Three schedulers with one round each, the end of a running task, and a cancellation.
        each_order(&mut [2, 2, 2, 1, 1], &mut Vec::new(), &mut |order| {
            let mut d =
                Driver::new(&schedulers.each_ref().map(String::as_str), &[], &["cpu=4 gpu=1", "cpu=3"]);
            let earlier = d.run("queue = 'x', cpu = 1");
            let jobs = [
                "queue = 'x', count = 2, cpu = 2",
                "queue = 'y', gang = true, count = 2, cpu = 3",
                "queue = 'z', count = 3, gpu = 0.5",
            ];
            let jobs = jobs.map(|keys| d.submit(&format!("estimate = 1, {keys}")));
            let mut proposals = [None, None, None];
            for actor in order.iter().copied() {
                match (actor, proposals.get_mut(actor).and_then(Option::take)) {
                    (0..3, None) => proposals[actor] = Some(d.decide(actor)),
                    (0..3, Some(proposal)) => d.finish_round(actor, &proposal),
                    (3, _) => d.end_all(earlier, Exit::SUCCESS),
                    _ => d.cancel(Target {
                        job: jobs[2],
                        stage: Some(StageIndex(0)),
                        task: Some(TaskIndex(0)),
                    }),
                }
            }
            (orders, conflicts) = (orders + 1, conflicts + d.count(TransactionResult::Conflict));
            (0..5).for_each(|_| d.tick());
            assert_eq!(
                jobs.map(|job| d.final_state(job).map(|_| d.job(job).counts().finished())),
                [2, 2, 3].map(Some),
                "{settings} {order:?}"
            );
        });
        assert_eq!(orders, 5040);
        assert!(conflicts > 1000, "{settings}: {conflicts}");
    }
}
