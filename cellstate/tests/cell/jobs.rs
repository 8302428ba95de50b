//! The life of jobs: stages, dependencies, retries, services, gangs and queued tasks.

use ohm_cellstate::WorkState::*;
use ohm_cellstate::*;

use crate::fixture::*;

fn roomy() -> Fixture {
    Fixture::with_nodes(&["cpu=100", "cpu=100"])
}

fn run(f: &mut Fixture, job: JobId, exit: Exit) {
    f.place(job, &[0]);
    f.end_all(job, exit);
}

fn task(job: JobId, stage: u16, index: u32) -> Target {
    Target { job, stage: Some(StageIndex(stage)), task: Some(TaskIndex(index)) }
}

#[test]
fn a_million_tasks_are_a_range_until_they_start() {
    let mut f = roomy();
    let job = f.start("count = 1_000_000", &[0, 0]);
    assert_eq!(f.counts(job), [999_998, 2, 0, 0, 0]);
    assert!(postcard::to_stdvec(&f.state().snapshot()).unwrap().len() < 1000);
}

#[test]
fn retries_are_spent_by_failures_only() {
    let mut f = roomy();
    let job = f.submit("retries = 2");
    for exit in [Exit::Code(1), Exit::Lost, Exit::Returned, Exit::TimedOut, Exit::NodeFault("disk".into())] {
        f.step(|cell| cell.resume(NodeId(0)));
        run(&mut f, job, exit);
    }
    f.place(job, &[1]);
    assert_eq!(f.attempts(job)[0].number, 5);
    f.end_all(job, Exit::OutOfMemory);
    assert_eq!(f.final_state(job), Some(Failed));
}

#[test]
fn losses_have_a_budget_of_their_own() {
    let mut f = roomy();
    let job = f.submit("retries = 100");
    (0..=limits::MAX_LOSSES).for_each(|_| run(&mut f, job, Exit::Lost));
    assert_eq!(f.final_state(job), Some(Failed));
}

const STAGES: &str = "stage = [{ name = 'sum', after = ['reduce'] }, { name = 'map', count = 2 }, { name = 'reduce', after = ['map'] }]";

#[test]
fn a_stage_opens_when_all_of_its_parents_have_succeeded() {
    let mut f = roomy();
    let job = f.submit(STAGES);
    for ready in [[0, 2, 0], [0, 1, 0], [0, 0, 1], [1, 0, 0]] {
        assert_eq!([0, 1, 2].map(|stage| f.job(job).ready_tasks(StageIndex(stage))), ready);
        run(&mut f, job, Exit::SUCCESS);
    }
    assert_eq!(f.final_state(job), Some(Succeeded));
}

#[test]
fn a_retry_reruns_only_what_failed_and_revives_later_stages() {
    let mut f = roomy();
    let job = f.submit(STAGES);
    run(&mut f, job, Exit::SUCCESS);
    run(&mut f, job, Exit::Code(1));
    assert_eq!((f.counts(job), f.final_state(job)), ([0, 0, 1, 1, 2], Some(Failed)));
    assert_eq!(
        f.job(job).stages[0].phase(TaskIndex(0)),
        TaskPhase::Aborted(Abort::ParentStage(StageIndex(2)))
    );
    assert!(f.retry(task(job, 2, 0)).unwrap_err().to_string().contains("\"map\" must succeed first"));
    assert!(f.retry(task(job, 1, 0)).unwrap_err().to_string().contains("nothing there has failed"));

    f.retry(job).unwrap();
    f.place(job, &[0]);
    assert_eq!(
        Vec::from_iter(f.attempts(job).iter().map(|attempt| (attempt.task.index.0, attempt.number))),
        [(1, 2)]
    );
    f.end_all(job, Exit::SUCCESS);
    (0..2).for_each(|_| run(&mut f, job, Exit::SUCCESS));
    assert_eq!(f.counts(job), [0, 0, 4, 0, 0]);
}

#[test]
fn a_dependent_is_cancelled_until_every_failed_parent_is_retried() {
    let mut f = roomy();
    let jobs =
        ["name = 'end', after = ['left', 'right']", "name = 'left'", "name = 'right'", "after = ['end']"];
    let [end, left, right, after_end] = f.try_submit("ann", &jobs).unwrap()[..] else { panic!() };
    [left, right].into_iter().for_each(|job| run(&mut f, job, Exit::Code(1)));
    assert_eq!([end, after_end].map(|job| f.final_state(job)), [Some(Cancelled); 2]);
    assert!(f.retry(end).unwrap_err().to_string().contains("retry that one"));

    assert_eq!(f.retry(left), Ok(vec![left]));
    assert_eq!(f.job(end).stages[0].phase(TaskIndex(0)), TaskPhase::Aborted(Abort::ParentJob(right)));
    run(&mut f, left, Exit::SUCCESS);
    assert_eq!(f.retry(right), Ok(vec![right, end, after_end]));
    [right, end, after_end].into_iter().for_each(|job| run(&mut f, job, Exit::SUCCESS));
    assert_eq!(f.state().jobs().len(), 0);
}

#[test]
fn a_job_may_come_after_one_that_has_finished() {
    let mut f = roomy();
    let (good, bad) = (f.submit(""), f.submit(""));
    run(&mut f, good, Exit::SUCCESS);
    run(&mut f, bad, Exit::Code(1));
    let [ready, revived, unwanted] = [good, bad, bad].map(|parent| f.submit(&format!("after = [{parent}]")));
    assert_eq!(f.job(ready).ready_tasks(StageIndex(0)), 1);
    f.cancel(unwanted);
    assert_eq!(f.retry(bad), Ok(vec![bad, revived]), "what its owner cancelled stays cancelled");
}

#[test]
fn a_long_chain_is_cancelled_without_recursion() {
    let mut f = roomy();
    let link = |n: usize| {
        request(&format!(
            "name = 'j{n}', after = [{}]",
            if n > 0 { format!("'j{}'", n - 1) } else { String::new() }
        ))
    };
    let specs = validate_jobs((0..20_000).map(link).collect()).unwrap();
    let first = f.step(|cell| cell.submit(&"ann".into(), specs, &Archive::new())).unwrap()[0];
    f.cancel(first);
    assert_eq!(f.finished.len(), 20_000);
    assert_eq!(f.retry(first).unwrap().len(), 20_000);
}

#[test]
fn a_submission_is_taken_whole_or_not_at_all() {
    let mut f = roomy();
    let version = f.state().version();
    for (bad, message) in [
        (
            "name = 'x', queue = 'defualt'",
            "job \"x\", queue: there is no queue \"defualt\" (queues: a, b, default); did you mean `default`?",
        ),
        ("after = [99]", "job[1], after: there is no job 99"),
    ] {
        assert_eq!(f.try_submit("ann", &["", bad]).unwrap_err().to_string(), message);
    }
    assert_eq!(f.state().version(), version);
}

#[test]
fn one_task_can_be_cancelled_and_a_success_beats_a_late_cancel() {
    let mut f = roomy();
    let job = f.start("count = 4", &[0, 0]);
    [0, 1, 3].into_iter().for_each(|index| f.cancel(task(job, 0, index)));
    let attempts = f.attempts(job);
    f.end(attempts[0].id, Exit::Stopped);
    f.end(attempts[1].id, Exit::SUCCESS);
    assert_eq!(f.counts(job), [1, 0, 1, 0, 2]);
}

#[test]
fn a_job_may_gain_tasks_of_a_new_shape() {
    let mut f = roomy();
    let job = f.start("", &[0]);
    f.step(|cell| cell.add_stage(job, StageSpec::new(2, amounts("cpu=7").into()))).unwrap();
    f.place(job, &[1, 1]);
    assert_eq!(f.state().room().used(NodeId(1)), amounts("cpu=14"));
}

#[test]
fn a_service_restarts_with_a_backoff_that_a_healthy_run_resets() {
    let mut f = roomy();
    let service = f.submit("restart = 'always'");
    for (ran, exit, backoff) in
        [(0, Exit::Code(1), 1), (0, Exit::SUCCESS, 2), (0, Exit::Signal(9), 4), (60, Exit::Code(1), 1)]
    {
        f.place(service, &[0]);
        f.pass(seconds(ran));
        f.end_all(service, exit);
        f.restart();
        f.step(|cell| cell.join(NodeSpec::new("n0", amounts("cpu=100")))).unwrap();
        assert_eq!(f.cell.next_deadline(), Some(f.cell.now() + seconds(backoff)));
        assert_eq!(f.refusal(service, 0), Some(Refusal::TaskGone));
        f.pass(seconds(backoff));
    }
}

#[test]
fn scaling_down_and_up_never_runs_a_task_twice() {
    let mut f = roomy();
    let service = f.start("restart = 'always', count = 4", &[0; 3]);
    let scale = |f: &mut Fixture, count| f.step(|cell| cell.scale(service.into(), count)).unwrap();
    scale(&mut f, 1);
    scale(&mut f, 2);
    assert_eq!(f.counts(service), [0, 3, 0, 0, 0], "task 1 is still stopping");
    f.attempts(service)[1..].iter().for_each(|attempt| f.end(attempt.id, Exit::Stopped));
    assert_eq!(f.counts(service), [1, 1, 0, 0, 0]);
    scale(&mut f, 0);
    f.end_all(service, Exit::Stopped);
    assert_eq!(f.final_state(service), None);
    f.cancel(service);
    assert_eq!(f.final_state(service), Some(Cancelled));
    let batch = f.submit("");
    assert!(f.step(|cell| cell.scale(batch.into(), 2)).unwrap_err().to_string().contains("not a service"));
}

#[test]
fn a_gang_fails_and_restarts_as_one() {
    let mut f = roomy();
    let gang = f.submit("gang = true, count = 3, retries = 1");
    for (failing, counts) in [(1, [3, 0, 0, 0, 0]), (2, [0, 0, 1, 1, 1])] {
        f.place(gang, &[0, 0, 1]);
        let members = f.attempts(gang);
        f.end(members[0].id, Exit::SUCCESS);
        f.end(members[failing].id, Exit::Code(1));
        assert_eq!(f.attempts(gang)[0].stop, Some(StopReason::GangBroken));
        f.end_all(gang, Exit::Stopped);
        assert_eq!(f.counts(gang), counts);
    }
    f.retry(gang).unwrap();
    f.place(gang, &[0, 0, 1]);
    assert!(f.attempts(gang).iter().all(|member| member.number == 3));
}

/// Ends the running attempt as a quick success, as an agent would, and starts the oldest queued one in its room.
fn hand_over(f: &mut Fixture, job: JobId) {
    let (queued, running): (Vec<_>, Vec<_>) =
        f.attempts(job).into_iter().partition(|attempt| attempt.is_queued);
    let report =
        Report { exit: Exit::SUCCESS, usage: Usage { run_time: Span::from_millis(10), ..Usage::default() } };
    f.step(|cell| cell.hand_over(running[0].id, report, queued.first().map(|next| next.id)));
}

fn with_queue_on_node() -> (Fixture, JobId) {
    let mut f = Fixture::with_nodes(&["cpu=1 gpu=1"]);
    let job = f.start("count = 1000, gpu = 1", &[0]);
    hand_over(&mut f, job);
    f.place(job, &[0]);
    (f, job)
}

#[test]
fn short_tasks_are_queued_on_their_node_and_take_no_room_there() {
    let (mut f, job) = with_queue_on_node();
    assert_eq!(f.attempts(job).len(), 6);
    (0..100).for_each(|_| hand_over(&mut f, job));
    assert_eq!(f.counts(job), [898, 1, 101, 0, 0]);
    f.step(|cell| cell.cordon(NodeId(0)));
    assert!(
        f.attempts(job)
            .iter()
            .all(|attempt| attempt.is_queued == (attempt.stop == Some(StopReason::Withdrawn)))
    );
}

#[test]
fn a_queue_on_a_node_runs_dry_when_other_work_waits() {
    let (mut f, job) = with_queue_on_node();
    let other = f.submit("");
    f.pass(seconds(1));
    (0..6).for_each(|_| hand_over(&mut f, job));
    assert_eq!(f.refusal(other, 0), None);
}
