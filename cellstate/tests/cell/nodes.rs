//! Nodes that come, go, shrink and fail, and facts that the cell cannot refuse.

use ohm_cellstate::*;

use crate::fixture::*;

const N0: NodeId = NodeId(0);

fn state_of(f: &Fixture, node: NodeId) -> NodeState {
    f.state().room().node(node).status.state()
}

#[test]
fn work_that_the_cell_did_not_place_may_overfill_a_node() {
    let mut f = Fixture::with_nodes(&["cpu=4 memory=4Gi"]);
    f.may_overfill = true;
    let (needs_memory, needs_none) = (f.submit("memory = '1Gi'"), f.submit(""));
    let planned = Proposal { detection: Detection::Coarse, ..f.claims(needs_none, &[0]) };
    let pod = f.step(|cell| cell.occupy(N0, amounts("cpu=1 memory=6Gi").into()));
    assert_eq!(f.state().room().free(N0).memory, Bytes(-2 << 30));
    assert_eq!(f.commit(&planned).losses[0].refusal, Refusal::Stale);
    assert_eq!(
        f.refusal(needs_memory, 0),
        Some(Refusal::Short { resource: Resource::Memory, missing: 3 << 30 })
    );
    assert_eq!(f.refusal(needs_none, 0), None, "what is not asked for is not tested");
    f.restart();
    f.step(|cell| cell.vacate(pod));
    assert_eq!(f.state().room().used(N0), amounts("cpu=1"));
}

#[test]
fn a_node_may_shrink_under_its_tasks() {
    let mut f = Fixture::with_nodes(&["cpu=8 gpu=2"]);
    f.may_overfill = true;
    let job = f.start("count = 4, cpu = 3, gpu = 1", &[0, 0]);
    f.step(|cell| cell.join(NodeSpec::new("n0", amounts("cpu=4 gpu=1")))).unwrap();
    assert_eq!(f.state().room().free(N0), Amounts::new(Milli(-2000), Bytes(0), Milli(-1000)));
    f.end_all(job, Exit::SUCCESS);
    assert_eq!(f.commit(&f.claims(job, &[0, 0])).placed, 1);
}

#[test]
fn a_drain_moves_services_and_with_force_everything() {
    let mut f = Fixture::with_nodes(&["cpu=4"]);
    let (service, batch, waiting) = (f.start("restart = 'always'", &[0]), f.start("", &[0]), f.submit(""));
    let stops = |f: &Fixture| [service, batch].map(|job| f.attempts(job)[0].stop.is_some());
    f.step(|cell| cell.cordon(N0));
    assert_eq!(
        (stops(&f), f.refusal(waiting, 0)),
        ([false; 2], Some(Refusal::NodeClosed(NodeState::Cordoned)))
    );
    f.step(|cell| cell.drain(N0, false));
    assert_eq!(stops(&f), [true, false]);
    f.step(|cell| cell.drain(N0, true));
    [service, batch].into_iter().for_each(|job| f.end_all(job, Exit::Stopped));
    f.step(|cell| cell.resume(N0));
    [service, batch, waiting].into_iter().for_each(|job| f.place(job, &[0]));
}

#[test]
fn pitfall_lost_node_comes_back() {
    let mut f = Fixture::with_nodes(&["cpu=4", "cpu=4"]);
    let (job, kept) = (f.start("", &[0]), f.start("on_disconnect = 'keep'", &[0]));
    let old = f.attempts(job)[0].id;
    f.step(|cell| cell.disconnect(N0));
    assert_eq!(f.refusal(job, 1), Some(Refusal::TaskGone), "it may still be running");
    f.step(|cell| cell.lose(N0));
    assert_eq!(f.state().room().ledger().capacity().cpu, Milli::whole(4));
    f.place(job, &[1]);
    f.end(old, Exit::SUCCESS);
    assert_eq!(
        (f.attempts(job)[0].number, f.counts(job)),
        (2, [0, 1, 0, 0, 0]),
        "the old attempt's word no longer counts"
    );

    assert_eq!(f.nodes_of(kept), [0]);
    f.step(|cell| cell.remove(N0));
    f.place(kept, &[1]);
    assert!(f.cell.node_id("n0").is_err());
}

#[test]
fn a_task_left_on_a_lost_node_can_be_cancelled() {
    let mut f = Fixture::with_nodes(&["cpu=4"]);
    let kept = f.start("on_disconnect = 'keep'", &[0]);
    f.step(|cell| cell.lose(N0));
    f.cancel(kept);
    assert_eq!(f.final_state(kept), Some(WorkState::Cancelled));
}

#[test]
fn pitfall_black_hole_node_is_set_aside_for_a_while() {
    let mut f = Fixture::with_nodes(&["cpu=4", "cpu=4"]);
    let hopeless = f.submit("count = 5, retries = 1");
    for node in [0, 1].repeat(5) {
        f.place(hopeless, &[node]);
        f.end_all(hopeless, Exit::Code(1));
    }
    for _ in 0..3 {
        assert_eq!(state_of(&f, N0), NodeState::Ready);
        let job = f.start("retries = 1", &[0]);
        f.end_all(job, Exit::CannotStart("no such file".into()));
        f.place(job, &[1]);
        f.end_all(job, Exit::SUCCESS);
    }
    assert_eq!([N0, NodeId(1)].map(|node| state_of(&f, node)), [NodeState::SetAside, NodeState::Ready]);
    f.pass(seconds(300));
    assert_eq!(state_of(&f, N0), NodeState::Ready);
}

#[test]
fn a_node_that_cannot_start_tasks_is_set_aside_at_once_and_fails_none() {
    let mut f = Fixture::with_nodes(&["cpu=4"]);
    let job = f.start("", &[0]);
    f.end_all(job, Exit::NodeFault("the disk is full".into()));
    assert_eq!((state_of(&f, N0), f.counts(job)), (NodeState::SetAside, [1, 0, 0, 0, 0]));
}

#[test]
fn a_restart_raises_the_epoch_and_keeps_everything_but_connections() {
    let mut f = Fixture::with_nodes(&["cpu=4"]);
    let job = f.start("count = 3", &[0]);
    f.step(|cell| cell.cordon(N0));
    let (epoch, attempts) = (f.state().version().epoch(), f.attempts(job));
    f.restart();
    assert_eq!(
        (f.state().version().epoch(), state_of(&f, N0), f.attempts(job)),
        (epoch + 1, NodeState::Disconnected, attempts)
    );
    f.step(|cell| cell.join(NodeSpec::new("n0", amounts("cpu=4")))).unwrap();
    assert_eq!((state_of(&f, N0), f.submit("")), (NodeState::Cordoned, JobId(2)));
}
