//! A task with two attempts: who wins, and how they are numbered.

use ohm_cellstate::*;

use crate::commit::backup;
use crate::fixture::*;

fn twins() -> (Fixture, JobId, [AttemptId; 2]) {
    let mut f = Fixture::with_nodes(&["cpu=4", "cpu=4", "cpu=4"]);
    let job = f.start("speculate = true, retries = 1", &[0]);
    assert_eq!(backup(&mut f, job, 1), None);
    let ids = [0, 1].map(|at| f.attempts(job)[at].id);
    (f, job, ids)
}

fn numbers(f: &Fixture, job: JobId) -> Vec<u32> {
    f.attempts(job).iter().map(|attempt| attempt.number).collect()
}

#[test]
fn the_first_to_ask_wins_whoever_ends_first() {
    for first in [0, 1] {
        let (mut f, job, ids) = twins();
        let (winner, loser) = (ids[first], ids[1 - first]);
        f.step(|cell| cell.declare_winner(winner));
        f.restart();
        f.step(|cell| cell.declare_winner(loser));
        let attempt = |id| f.state().attempt(id).unwrap();
        assert!(attempt(winner).has_won && !attempt(loser).has_won && !attempt(loser).counts());
        assert!(f.state().leads(attempt(winner)) && !f.state().is_spare(attempt(winner)));

        f.end(loser, Exit::SUCCESS);
        assert_eq!(f.counts(job), [0, 1, 0, 0, 0], "the output is not in place yet");
        assert_eq!(backup(&mut f, job, 2), Some(Refusal::NoBackup));
        f.end(winner, Exit::SUCCESS);
        assert_eq!(f.final_state(job), Some(WorkState::Succeeded));
    }
}

#[test]
fn a_task_runs_again_if_its_winner_is_lost() {
    let (mut f, job, [original, copy]) = twins();
    f.step(|cell| cell.declare_winner(copy));
    f.end(copy, Exit::Lost);
    assert_eq!(f.counts(job), [1, 0, 0, 0, 0]);
    f.place(job, &[2]);
    assert_eq!(numbers(&f, job), [1, 3]);
    f.end(original, Exit::SUCCESS);
    assert_eq!(f.counts(job), [0, 1, 0, 0, 0]);
    f.end_all(job, Exit::SUCCESS);
    assert_eq!(f.final_state(job), Some(WorkState::Succeeded));
}

#[test]
fn no_later_job_waits_for_a_loser() {
    let (mut f, job, [original, copy]) = twins();
    let early = f.submit(&format!("after = [{job}]"));
    f.end(copy, Exit::SUCCESS);
    let late = f.submit(&format!("after = [{job}]"));
    [early, late].iter().for_each(|later| f.place(*later, &[1]));
    assert_eq!(f.final_state(job), None);
    f.end(original, Exit::Stopped);
    assert_eq!(f.final_state(job), Some(WorkState::Succeeded));
}

#[test]
fn no_number_is_used_twice() {
    for exit in [Exit::Code(1), Exit::Lost, Exit::Returned] {
        for first in [0, 1] {
            let (mut f, job, ids) = twins();
            f.end(ids[first], exit.clone());
            assert_eq!(backup(&mut f, job, 2), None);
            assert_eq!(numbers(&f, job), [2 - first as u32, 3]);
            f.end(f.attempts(job)[1].id, Exit::Code(1));
            f.end_all(job, exit.clone());
            f.place(job, &[0]);
            assert_eq!(numbers(&f, job), [4], "{exit}");
        }
    }
}

#[test]
fn either_of_a_pair_can_be_recalled_but_never_both() {
    for first in [0, 1] {
        let (mut f, job, ids) = twins();
        let recalled = vec![ids[first], ids[1 - first]];
        f.step(|cell| cell.oversee(&Oversight { recalled, ..Oversight::default() }));
        let stops = [first, 1 - first].map(|at| f.attempts(job)[at].stop);
        assert_eq!(stops, [Some(StopReason::Evicted), None]);
        f.step(|cell| cell.end(ids[first], Exit::Stopped.into()));
        assert!(f.counts(job) == [0, 1, 0, 0, 0] && !f.state().is_spare(&f.attempts(job)[0]));
    }
}

#[test]
fn only_a_node_that_was_set_aside_as_slow_is_restored() {
    let (mut f, _, ids) = twins();
    f.step(|cell| cell.end(ids[1], Exit::NodeFault("the disk is full".into()).into()));
    let slow_nodes = [2, 99].map(|node| (NodeId(node), Milli(200), seconds(60))).into();
    f.step(|cell| cell.oversee(&Oversight { slow_nodes, ..Oversight::default() }));
    let causes = |f: &Fixture| {
        [1, 2].map(|node| f.state().room().node(NodeId(node)).status.set_aside.map(|own| own.cause))
    };
    assert_eq!(causes(&f), [Some(Misconduct::LaunchFailed), Some(Misconduct::Slow(Milli(200)))]);
    f.step(|cell| {
        cell.oversee(&Oversight { restored: [1, 2, 99].map(NodeId).into(), ..Oversight::default() })
    });
    assert_eq!(causes(&f), [Some(Misconduct::LaunchFailed), None]);
}
