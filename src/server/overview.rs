//! Totals of the durable state, published so that metrics and lists of queues wait for no lock and no disk.

use std::collections::BTreeMap;
use std::sync::Arc;

use arc_swap::ArcSwap;
use ohm_cellstate::{Amounts, Milli, NodeState, QueueId, Span, State, TaskCounts, Time};
use ohm_schedulers::pool::Clock;

use super::views::queue_views;
use crate::api::{QueueLoad, QueueView};
use crate::store::Size;

/// Building one looks at every node and job. After one that took a time t, the next waits this many t.
pub const COST_RATIO: u32 = 50;
/// One that is quicker to build than this is always built, so a small cell's is never behind.
const NEGLIGIBLE: Span = Span(20);

#[derive(Default)]
pub struct Overview {
    pub capacity: Amounts,
    pub used: Amounts,
    pub nodes: BTreeMap<NodeState, u64>,
    pub queues: Vec<QueueView>,
    /// These two are of the jobs that have not finished.
    pub jobs: usize,
    pub tasks: TaskCounts,
    /// For each of `queues`.
    pub appetites: Vec<Appetite>,
    pub holds: usize,
    pub stored: Size,
}

/// What a queue, with its descendants, has and wants.
pub struct Appetite {
    pub used: Amounts,
    pub demand: Amounts,
    /// The earliest that any stage's next task has been ready since.
    pub waits_since: Option<Time>,
}

impl Overview {
    fn of(state: &State, stored: Size) -> Self {
        let (ledger, layout) = (state.room().ledger(), state.layout());
        let mut nodes = BTreeMap::new();
        state.room().nodes().for_each(|(_, node)| *nodes.entry(node.status.state()).or_default() += 1);
        let mut loads = vec![QueueLoad::default(); layout.queue_slots()];
        let mut tasks = TaskCounts::default();
        let (demands, mut waits_since) = (state.demands(), vec![Time::NEVER; layout.queue_slots()]);
        for job in state.jobs() {
            let counts = job.counts();
            tasks += counts;
            let ready = job.stages.iter().filter(|stage| stage.has_ready_tasks());
            let since = ready.filter_map(|stage| Some(stage.ready_since(stage.waiting.first()?))).min();
            for (queue, _) in layout.ancestry(job.queue) {
                waits_since[queue.index()] = waits_since[queue.index()].min(since.unwrap_or(Time::NEVER));
                let load = &mut loads[queue.index()];
                (load.jobs, load.running, load.pending) =
                    (load.jobs + 1, load.running + counts.running, load.pending + counts.pending);
            }
        }
        let resources =
            ledger.capacity().iter().filter(|(resource, _)| demands[QueueId::ROOT.index()].get(resource) > 0);
        let shares: Vec<_> = resources
            .map(|(resource, total)| (ledger.fair_shares(&resource, &demands), resource, total))
            .collect();
        let queues = queue_views(layout, |id| {
            let percents = shares.iter().map(|(shares, resource, total)| {
                [demands[id.index()].get(resource), shares[id.index()]]
                    .map(|amount| 100.0 * amount as f64 / *total as f64)
            });
            let [demand_percent, fair_share_percent] =
                percents.max_by(|a, b| a[0].total_cmp(&b[0])).unwrap_or_default();
            Some(QueueLoad {
                used: ledger.used(id).into(),
                used_percent: 100.0 * ledger.used(id).dominant_share(ledger.capacity(), Milli::ONE).as_f64(),
                demand_percent,
                fair_share_percent,
                ..std::mem::take(&mut loads[id.index()])
            })
        });
        let appetite = |(id, _): (QueueId, _)| Appetite {
            used: ledger.used(id).clone(),
            demand: demands[id.index()].clone(),
            waits_since: Some(waits_since[id.index()]).filter(|since| *since != Time::NEVER),
        };
        Self {
            appetites: layout.queues().map(appetite).collect(),
            capacity: ledger.capacity().clone(),
            used: ledger.used(QueueId::ROOT).clone(),
            nodes,
            queues,
            jobs: state.jobs().len(),
            tasks,
            holds: state.room().holds().len(),
            stored,
        }
    }
}

/// Of CPU, memory and GPU; `None` for one of which there is none.
pub fn percents_used(used: &Amounts, capacity: &Amounts) -> [Option<f64>; 3] {
    [(used.cpu.0, capacity.cpu.0), (used.memory.0, capacity.memory.0), (used.gpu.0, capacity.gpu.0)]
        .map(|(used, total)| (total > 0).then(|| 100.0 * used as f64 / total as f64))
}

#[derive(Default)]
pub struct Publisher {
    published: Arc<ArcSwap<Overview>>,
    is_behind: bool,
    not_before: Time,
}

impl Publisher {
    pub fn published(&self) -> Arc<ArcSwap<Overview>> {
        self.published.clone()
    }

    pub fn next_deadline(&self) -> Time {
        if self.is_behind { self.not_before } else { Time::NEVER }
    }

    pub fn publish(&mut self, state: &State, stored: Size, has_changed: bool, clock: Clock) {
        self.is_behind |= has_changed;
        let began = clock.now();
        if self.next_deadline() <= began {
            self.published.store(Arc::new(Overview::of(state, stored)));
            let excess = (clock.now() - began).0 - NEGLIGIBLE.0;
            (self.is_behind, self.not_before) = (false, began + Span(excess.max(0) * i64::from(COST_RATIO)));
        }
    }
}
