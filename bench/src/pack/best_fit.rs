//! The best-fit baseline of Weng et al. (ATC 2023). It scores every node, and the first of the best wins.

use std::cmp::Reverse;

use ohm_cellstate::{Claim, JobId, NodeId, Pick, Proposal, StageIndex, State, ThreadId, Transaction};

/// Those of openb's largest node, which the published score divides by.
const MOST_MILLI_CPU: f64 = 128_000.0;
const MOST_MILLI_GPU: f64 = 8_000.0;

/// For the job's only task. It has no transaction if that fits nowhere.
pub(super) fn propose(state: &State, by: ThreadId, job: JobId) -> Proposal {
    let (room, stage) = (state.room(), StageIndex(0));
    let ask = state.job(job).map(|job| job.ask(stage, state.time()));
    let best = ask.and_then(|ask| {
        let demand = &room.shape(ask.shape).demand;
        let score = |node: &NodeId| {
            let mut left = room.free(*node);
            left.add(demand, -1);
            let emptiness =
                0.5 * left.cpu.0 as f64 / MOST_MILLI_CPU + 0.5 * left.gpu.0 as f64 / MOST_MILLI_GPU;
            Reverse((100.0 * (1.0 - emptiness)) as i64)
        };
        room.nodes().map(|(node, _)| node).filter(|node| room.admit(&ask, *node).is_some()).min_by_key(score)
    });
    let transaction = |node| Transaction {
        job,
        claims: [Claim { stage, task: Pick::Next, node }].into(),
        ..Transaction::default()
    };
    let transactions = best.into_iter().map(transaction).collect();
    Proposal { by, seen: state.version(), transactions, ..Proposal::default() }
}
