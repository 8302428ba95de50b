use ohm_cellstate::TransactionResult::*;
use ohm_cellstate::*;

use crate::fixture::*;

fn short(resource: &str, missing: i64) -> Option<Refusal> {
    Some(Refusal::Short { resource: Resource::from_name(resource), missing })
}

/// The test vector of Omega's simulator: a rival takes 2 CPUs on m0 and 3 on m1 while we plan 2 on each of three.
#[test]
fn detection_and_commit_modes() {
    for (detection, mode, placed) in [
        (Detection::Fine, CommitMode::Incremental, &[0, 2][..]),
        (Detection::Coarse, CommitMode::Incremental, &[2]),
        (Detection::Fine, CommitMode::AllOrNothing, &[]),
        (Detection::Coarse, CommitMode::AllOrNothing, &[]),
    ] {
        let mut f = Fixture::with_nodes(&["cpu=4"; 3]);
        let ours = f.submit("count = 3, cpu = 2");
        let proposal = Proposal { detection, mode, ..f.claims(ours, &[0, 1, 2]) };
        f.start("queue = 'b', cpu = 2", &[0]);
        f.start("queue = 'b', cpu = 3", &[1]);
        let verdict = f.commit(&proposal);
        assert_eq!((verdict.result, &f.nodes_of(ours)[..]), (Conflict, placed), "{detection} {mode}");
        assert!(verdict.losses.iter().all(|loss| loss.rival == f.state().layout().scheduler_id("b")));
    }
}

#[test]
fn coarse_detection_ignores_own_claims_ends_and_refused_transactions() {
    let mut f = Fixture::with_nodes(&["cpu=4", "cpu=1"]);
    let (earlier, ours, rival) =
        (f.start("cpu = 1", &[0]), f.submit("count = 3"), f.submit("queue = 'b', count = 2, cpu = 2"));
    let proposal = Proposal { detection: Detection::Coarse, ..f.claims(ours, &[0, 0, 0]) };
    f.end_all(earlier, Exit::SUCCESS);
    assert_eq!(f.commit(&Proposal { mode: CommitMode::AllOrNothing, ..f.claims(rival, &[0, 1]) }).placed, 0);
    assert_eq!(f.commit(&proposal).result, Committed);
}

#[test]
fn coarse_detection_still_checks_the_fit() {
    let mut f = Fixture::with_nodes(&["cpu=4"]);
    let job = f.submit("count = 2, cpu = 3");
    let verdict = f.commit(&Proposal { detection: Detection::Coarse, ..f.claims(job, &[0, 0]) });
    assert_eq!((verdict.result, verdict.placed), (Refused, 1));
}

#[test]
fn pitfall_two_winners_one_slot() {
    for (cpu, second) in [(3, Conflict), (2, Committed)] {
        let mut f = Fixture::with_nodes(&["cpu=4"]);
        let (ours, theirs) =
            (f.submit(&format!("cpu = {cpu}")), f.submit(&format!("queue = 'b', cpu = {cpu}")));
        let proposals = [f.claims(ours, &[0]), f.claims(theirs, &[0])];
        assert_eq!(proposals.map(|proposal| f.commit(&proposal).result), [Committed, second]);
        if second == Conflict {
            assert_eq!(f.counts(theirs), [1, 0, 0, 0, 0]);
            assert_eq!(
                f.job(theirs).stages[0].record(TaskIndex(0)),
                TaskRecord::default(),
                "losing spends nothing"
            );
        }
    }
}

#[test]
fn fallbacks_come_after_all_first_choices_and_pass_the_same_checks() {
    let mut f = Fixture::with_nodes(&["cpu=1"; 4]);
    let job = f.submit("count = 2");
    let mut proposal = f.claims(job, &[0, 1]);
    proposal.transactions[0].fallbacks = [1, 2, 3].map(NodeId).into_iter().collect();
    f.start("queue = 'b'", &[0]);
    f.step(|cell| cell.cordon(NodeId(2)));
    assert_eq!(f.commit(&proposal).result, Fallback);
    assert_eq!(f.nodes_of(job), [1, 3]);
}

#[test]
fn the_commit_trusts_no_scheduler() {
    let mut f = Fixture::with_nodes(&["cpu=4 memory=1Gi licence=1"]);
    f.node_with("cpu=4", |node| node.taints.push("spot".into()));
    let job = f.submit("count = 9");
    let stranger = Proposal { by: ThreadId { scheduler: SchedulerId(1), thread: 0 }, ..f.claims(job, &[0]) };
    assert_eq!(f.commit(&stranger).losses[0].refusal, Refusal::NotServed);
    assert_eq!(f.refusal(job, 1), Some(Refusal::Tainted));
    assert_eq!(f.refusal(job, 70_000), Some(Refusal::NodeClosed(NodeState::Removed)));
    let mut odd = f.claims(job, &[0]);
    odd.transactions[0].claims[0].stage = StageIndex(5);
    assert_eq!(f.commit(&odd).losses[0].refusal, Refusal::TaskGone);

    for (keys, node, refusal) in [
        ("tolerate = ['spot']", 1, None),
        ("selector = { zone = 'a' }", 0, Some(Refusal::Unselected)),
        ("selector = { node = ['n0', 'n9'] }", 0, None),
        ("memory = '1025Mi'", 0, short("memory", 1 << 20)),
        ("resources = { licence = 3 }", 0, short("licence", 2)),
        ("resources = { dongle = 1 }", 0, short("dongle", 1)),
        ("gpu = 0.5", 0, short("gpu", 500)),
        ("after = [1]", 0, Some(Refusal::TaskGone)),
    ] {
        let job = f.submit(keys);
        assert_eq!(f.refusal(job, node), refusal, "{keys}");
    }
}

#[test]
fn a_named_task_is_placed_only_for_the_attempt_that_it_waits_for() {
    let mut f = Fixture::with_nodes(&["cpu=4"]);
    let job = f.submit("count = 3, retries = 1");
    let mut proposal = f.claims(job, &[0]);
    proposal.transactions[0].claims[0].task = Pick::Task { index: TaskIndex(2), attempt: 1 };
    assert_eq!(f.commit(&proposal).result, Committed);
    assert_eq!(f.commit(&proposal).losses[0].refusal, Refusal::TaskGone);
    f.end_all(job, Exit::Code(1));
    assert_eq!(f.commit(&proposal).losses[0].refusal, Refusal::TaskGone);
    proposal.transactions[0].claims[0].task = Pick::Task { index: TaskIndex(2), attempt: 2 };
    assert_eq!(f.commit(&proposal).result, Committed);
}

#[test]
fn a_share_of_a_gpu_lies_on_one_device() {
    let mut f = Fixture::with_nodes(&["cpu=64 gpu=3"]);
    let parts = f.start("count = 2, gpu = 0.6", &[0, 0]);
    let small = f.start("gpu = 0.3", &[0]);
    let devices =
        |f: &Fixture, job| Vec::from_iter(f.attempts(job).iter().map(|attempt| attempt.charge.devices.0));
    assert_eq!((devices(&f, parts), devices(&f, small)), (vec![0b001, 0b010], vec![0b001]));
    let (pair, whole, half) = (f.submit("gpu = 2"), f.submit("gpu = 1"), f.submit("gpu = 0.5"));
    assert_eq!(f.refusal(pair, 0), short("gpu", 1000));
    assert_eq!(f.refusal(whole, 0), None);
    assert_eq!(f.refusal(half, 0), short("gpu", 100), "0.1 and 0.4 are free, but on two devices");
}

#[test]
fn max_per_node_counts_one_stage_only() {
    let mut f = Fixture::with_nodes(&["cpu=8"]);
    let keys = "count = 3, max_per_node = 2";
    let (one, _other) = (f.start(keys, &[0, 0]), f.start(keys, &[0, 0]));
    assert_eq!(f.refusal(one, 0), Some(Refusal::Crowded));
    f.end(f.attempts(one)[0].id, Exit::SUCCESS);
    assert_eq!(f.refusal(one, 0), None);
}

#[test]
fn pitfall_float_dust() {
    let mut f = Fixture::with_nodes(&["cpu=3"]);
    let job = f.submit("count = 301, cpu = 0.1");
    for _ in 0..10 {
        assert_eq!(f.commit(&f.claims(job, &[0; 31])).placed, 30);
        f.end_all(job, Exit::SUCCESS);
        assert_eq!(f.state().room().used(NodeId(0)), Amounts::default());
    }
    assert_eq!(Share::new(1, 3, Milli::ONE), Share::new(1 << 40, 3 << 40, Milli::ONE));
    assert_eq!(Share::new(2, 3, Milli::whole(2)), Share::new(1, 3, Milli::ONE));
    assert!(Share::new((1 << 40) + 1, 3 << 40, Milli::ONE) > Share::new(1, 3, Milli::ONE));
}

#[test]
fn pitfall_gang_deadlock() {
    let mut f = Fixture::with_nodes(&["cpu=5", "cpu=5"]);
    let (first, second) =
        (f.submit("gang = true, count = 10"), f.submit("gang = true, count = 10, queue = 'b'"));
    assert_eq!(f.commit(&f.claims(first, &[0; 5])).losses[0].refusal, Refusal::GangIncomplete);
    let everywhere = [0, 1].repeat(5);
    let proposals = [f.claims(first, &everywhere), f.claims(second, &everywhere)];
    assert_eq!(proposals.map(|proposal| f.commit(&proposal).placed), [10, 0]);
    f.end(f.attempts(first)[0].id, Exit::SUCCESS);
    assert_eq!(f.commit(&f.claims(second, &everywhere)).placed, 0, "it takes nothing until it can take all");
    f.end_all(first, Exit::SUCCESS);
    f.place(second, &everywhere);
}

#[test]
fn pitfall_cancel_meets_commit() {
    let mut f = Fixture::with_nodes(&["cpu=4"]);
    let before = f.submit("count = 2");
    let proposal = f.claims(before, &[0]);
    f.cancel(before);
    assert_eq!(f.commit(&proposal).losses[0].refusal, Refusal::TaskGone);

    let after = f.start("count = 2", &[0]);
    f.cancel(after);
    assert_eq!(f.attempts(after)[0].stop, Some(StopReason::Cancelled));
    assert_eq!(f.state().room().used(NodeId(0)), amounts("cpu=1"), "one that is stopping keeps its room");
    f.end_all(after, Exit::Returned);
    assert_eq!([before, after].map(|job| f.counts(job)), [[0, 0, 0, 0, 2]; 2]);
    assert_eq!(*f.state().room().ledger().used(QueueId::ROOT), Amounts::default());
}

pub fn backup(f: &mut Fixture, job: JobId, node: u32) -> Option<Refusal> {
    let mut proposal =
        Proposal { by: ThreadId { scheduler: SchedulerId(1), thread: 0 }, ..f.claims(job, &[node]) };
    proposal.transactions[0].claims[0].task = Pick::BackupOf(f.attempts(job)[0].id);
    f.commit(&proposal).losses.pop().map(|loss| loss.refusal)
}

#[test]
fn pitfall_copy_on_the_slow_host() {
    let mut f = Fixture::with_nodes(&["cpu=4", "cpu=4", "cpu=4"]);
    f.node_with("cpu=4", |node| node.host = "n0".into());
    let (plain, job) = (f.start("cpu = 1", &[0]), f.start("speculate = true", &[0]));
    assert_eq!(backup(&mut f, plain, 1), Some(Refusal::NoBackup));
    assert_eq!(backup(&mut f, job, 3), Some(Refusal::SameHost));
    assert_eq!(backup(&mut f, job, 1), None);
    assert_eq!(backup(&mut f, job, 2), Some(Refusal::NoBackup));
    assert_eq!(Vec::from_iter(f.attempts(job).iter().map(|attempt| attempt.number)), [1, 2]);
}

#[test]
fn pitfall_both_copies_finish() {
    for (first, second) in
        [(Exit::SUCCESS, Exit::SUCCESS), (Exit::SUCCESS, Exit::Signal(15)), (Exit::Code(1), Exit::SUCCESS)]
    {
        let mut f = Fixture::with_nodes(&["cpu=4", "cpu=4"]);
        let job = f.start("speculate = true", &[0]);
        backup(&mut f, job, 1);
        let attempts = f.attempts(job);
        f.end(attempts[1].id, first.clone());
        assert_eq!(f.attempts(job)[0].stop, (first == Exit::SUCCESS).then_some(StopReason::Superseded));
        f.end(attempts[0].id, second.clone());
        f.end(attempts[0].id, second);
        assert_eq!((f.counts(job), f.final_state(job)), ([0, 0, 1, 0, 0], Some(WorkState::Succeeded)));
    }
}

#[test]
fn a_rule_that_spans_nodes_catches_plans_on_different_nodes() {
    let mut f = Fixture::new(&[]);
    for rack in ["r1", "r1", "r2"] {
        f.node_with("cpu=4", |node| node.rack = Some(rack.into()));
    }
    f.cell.set_rule(Box::new(OnePerRack::default()));
    let jobs = f
        .step(|cell| cell.submit(&"ann".into(), vec![tagged("a", 1), tagged("b", 1)], &Archive::new()))
        .unwrap();
    let proposals = [f.claims(jobs[0], &[0]), f.claims(jobs[1], &[1])];
    let [_, verdict] = proposals.map(|proposal| f.commit(&proposal));
    assert_eq!(
        (verdict.result, &verdict.losses[0].refusal),
        (Conflict, &Refusal::Rule(Objection("one-per-rack")))
    );
    f.end_all(jobs[0], Exit::SUCCESS);
    assert_eq!(f.refusal(jobs[1], 1), None);
}

#[test]
fn a_replica_has_all_the_room_but_only_its_own_jobs() {
    let mut f = Fixture::with_nodes(&["cpu=8"]);
    let mut replica =
        f.cell.replica(Scope::Thread { id: ThreadId { scheduler: SchedulerId(0), thread: 1 }, threads: 2 });
    let [own, _other_threads, _other_schedulers] =
        ["cpu = 1", "cpu = 2", "queue = 'b', cpu = 3"].map(|keys| f.start(keys, &[0]));
    f.cell
        .changes_since(replica.state().version())
        .unwrap()
        .for_each(|batch| replica.catch_up(batch, |_, _| {}));
    assert_eq!(Vec::from_iter(replica.state().jobs().map(|job| job.id)), [own]);
    assert_eq!(replica.state().room().used(NodeId(0)), amounts("cpu=6"));
    assert_eq!(replica.state().version(), f.state().version());
}

#[test]
fn the_log_is_bounded_and_says_when_it_has_dropped_changes() {
    let mut f = Fixture::with_nodes(&["cpu=1"]);
    let early = f.state().version();
    for _ in 0..5000 {
        for change in [Cell::cordon, Cell::resume] {
            change(&mut f.cell, NodeId(0));
            f.cell.seal();
        }
    }
    assert!(f.cell.changes_since(early).is_none());
    assert_eq!(f.cell.changes_since(f.state().version()).map(Iterator::count), Some(0));
}
