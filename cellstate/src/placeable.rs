//! Whether a job could start at all: in a cell where nothing else runs.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::{Amounts, Job, Node, NodeId, Refusal, StageIndex, State};

/// The stages that must start together with `stage`, and how many tasks of each.
/// A gang's come hardest first, so that an easy one does not take the only node that another can use.
pub fn must_start(job: &Job, stage: StageIndex) -> SmallVec<[(StageIndex, u32); 2]> {
    if !job.gang {
        return [(stage, 1)].into_iter().collect();
    }
    let mut stages: SmallVec<_> =
        job.stage_ids().map(|id| (id.stage, job.stage(id.stage).spec.count)).collect();
    stages.sort_by_key(|(index, _): &(StageIndex, u32)| {
        let shape = &job.stage(*index).spec.shape;
        Reverse((
            shape.selector.len(),
            shape.demand.gpu,
            shape.demand.named().len(),
            shape.demand.cpu,
            shape.demand.memory,
        ))
    });
    stages
}

pub enum Obstacle {
    /// The nodes have `slots` for the stage's `tasks`, beside the gang's harder stages.
    Nodes {
        stage: StageIndex,
        tasks: u32,
        slots: u32,
    },
    Limit(Refusal),
}

/// What would stop the stage even if the nodes that `counts` picks were all empty.
pub fn obstacle(
    state: &State,
    job: &Job,
    stage: StageIndex,
    counts: impl Fn(&Node) -> bool,
) -> Option<Obstacle> {
    let (room, mut total) = (state.room(), Amounts::default());
    let mut left = FxHashMap::<NodeId, Amounts>::default();
    let mut last = &job.stage(stage).spec.shape.demand;
    for (index, tasks) in must_start(job, stage) {
        let (stage, mut slots) = (job.stage(index), 0);
        let demand = &stage.spec.shape.demand;
        for (id, node) in room.nodes().filter(|(_, node)| counts(node)) {
            let Ok(alone) = room.could_hold(stage.shape, id) else { continue };
            let left = left.entry(id).or_insert_with(|| node.spec.capacity.clone());
            let taken = alone.min(left.holds(demand)).min(tasks - slots);
            left.add(demand, -i64::from(taken));
            slots += taken;
            if slots == tasks {
                break;
            }
        }
        if slots < tasks {
            return Some(Obstacle::Nodes { stage: index, tasks, slots });
        }
        total.add(demand, tasks.into());
        last = demand;
    }
    room.ledger().ever_within_limits(job.account, &total, last).err().map(Obstacle::Limit)
}
