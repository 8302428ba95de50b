//! Builds what an outside scheduler reads from its replica.

use std::collections::BTreeMap;

use ohm_cellstate::{Amounts, Input, Job, Name, NodeId, Presence, QueueId, Span, StageId, State};

use super::changes::Touched;
use super::contract::{CellInput, CellJob, CellNode, CellQueue, CellStage, CellView, Quantities};
use crate::api::timestamp;

/// A job is sent again whenever it changes, so its size must not grow with its tasks.
const INPUTS_SHOWN: usize = 256;

/// What has been `touched`, or with none, everything.
pub fn cell(state: &State, leaves: &[QueueId], touched: Option<Touched>) -> CellView {
    let (room, whole) = (state.room(), touched.is_none());
    let Touched { nodes, mut removed, jobs } = touched.unwrap_or_else(|| Touched {
        nodes: room.nodes().map(|(id, _)| id).collect(),
        jobs: state.jobs().map(|job| job.id).collect(),
        ..Touched::default()
    });
    let is_present = |id: &NodeId| room.node(*id).status.presence != Presence::Removed;
    let nodes = Vec::from_iter(sorted(nodes).into_iter().filter(is_present).map(|id| node(state, id)));
    nodes.iter().for_each(|returned| _ = removed.remove(&returned.name));
    let jobs = sorted(jobs);
    CellView {
        version: state.version().to_string(),
        whole,
        nodes,
        removed_nodes: sorted(removed),
        jobs: jobs.iter().filter_map(|id| Some(job(state, state.job(*id)?))).collect(),
        finished_jobs: jobs.into_iter().filter(|id| state.job(*id).is_none()).collect(),
        queues: leaves.iter().map(|leaf| queue(state, *leaf)).collect(),
    }
}

fn sorted<T: Ord>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut items = Vec::from_iter(items);
    items.sort_unstable();
    items
}

fn quantities(amounts: &Amounts) -> Quantities {
    Quantities(amounts.iter().map(|(resource, amount)| (resource.to_string(), amount)).collect())
}

fn node(state: &State, id: NodeId) -> CellNode {
    let (node, free) = (state.room().node(id), state.room().free(id));
    let spec = &node.spec;
    let mut labels = spec.labels.clone();
    labels
        .extend(["node", "rack"].into_iter().filter_map(|key| Some((key.into(), spec.label(key)?.clone()))));
    let free = spec.capacity.iter().map(|(resource, _)| (resource.to_string(), free.get(&resource)));
    CellNode {
        name: spec.name.clone(),
        state: node.status.state(),
        capacity: quantities(&spec.capacity),
        free: Quantities(free.collect()),
        gpus_free: node.gpus_free().map(|free| free.0).collect(),
        labels,
        taints: spec.taints.clone(),
        speed: spec.speeds.cpu.as_f64(),
        disk_speed: spec.speeds.disk.as_f64(),
        net_speed: spec.speeds.network.as_f64(),
    }
}

fn queue(state: &State, leaf: QueueId) -> CellQueue {
    let (ledger, layout, mut headroom) = (state.room().ledger(), state.layout(), BTreeMap::new());
    for (resource, total) in ledger.capacity().iter() {
        let limits = layout.ancestry(leaf).filter_map(|(id, queue)| {
            let limit = queue.limit.as_ref()?.of(&resource, ledger.capacity());
            (limit < total).then(|| limit - ledger.used(id).get(&resource))
        });
        headroom.extend(limits.min().map(|left| (resource.to_string(), left)));
    }
    let name = layout.queue(leaf).name.clone();
    CellQueue { name, used: quantities(ledger.used(leaf)), headroom: Quantities(headroom) }
}

fn job(state: &State, job: &Job) -> CellJob {
    CellJob {
        id: job.id,
        name: job.name.clone(),
        owner: job.owner.clone(),
        queue: state.layout().queue(job.queue).name.clone(),
        priority: job.priority,
        gang: job.gang,
        submitted: timestamp(job.submitted),
        deadline: job.deadline.map(timestamp),
        stages: job.stage_ids().map(|id| stage(state, job, id)).collect(),
    }
}

fn stage(state: &State, job: &Job, id: StageId) -> CellStage {
    let (room, stage, ready) = (state.room(), job.stage(id.stage), job.ready_tasks(id.stage));
    let (shape, rules) = (&stage.spec.shape, stage.spec.rules);
    let input = |task, input: &Input| CellInput { task, size: input.size.0, nodes: input.nodes.clone() };
    let inputs = match stage.spec.inputs.as_deref() {
        None => Vec::new(),
        Some([for_all]) => vec![input(None, for_all)],
        Some(_) => {
            let next = stage.waiting.iter().take(INPUTS_SHOWN.min(ready as usize));
            next.filter_map(|task| Some(input(Some(task.0), stage.spec.input(task)?))).collect()
        }
    };
    let name_of = |node: &NodeId| -> Name { room.node(*node).spec.name.clone() };
    CellStage {
        name: stage.spec.name.clone(),
        ready,
        running: stage.running,
        demand: quantities(&shape.demand),
        selector: shape.wanted_labels().iter().cloned().collect(),
        tolerate: shape.tolerate.clone(),
        max_per_node: shape.max_per_node,
        estimate_s: rules.estimate.map(Span::as_secs_f64),
        time_limit_s: rules.time_limit.map(Span::as_secs_f64),
        failed_on: stage.suspects().iter().map(name_of).collect(),
        inputs,
        held_for: room.hold(id).map(|hold| timestamp(hold.start)),
    }
}
