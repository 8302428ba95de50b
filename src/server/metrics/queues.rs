//! The series of queues.

use std::sync::Arc;

use anyhow::Result;
use ohm_cellstate::{Layout, Name, QueueId, Span, Time};
use prometheus::{Histogram, Registry};
use rustc_hash::FxHashMap;

use super::series::{Buckets, Open, labelled};
use crate::server::overview::Overview;

/// A cell may have a hundred times as many, and each has some thirty series.
const MOST_SHOWN: usize = 1000;

#[derive(Clone)]
struct Waits {
    registry: Registry,
    histogram: Histogram,
}

impl Waits {
    fn open(queue: &str) -> Result<Self> {
        let registry = labelled("queue", queue)?;
        let help = "From when a leaf queue's task could first start to its placement.";
        Ok(Self { histogram: registry.histogram("ohm_queue_wait_seconds", help, Buckets::WAITS)?, registry })
    }
}

#[derive(Default)]
pub struct QueueSeries {
    pub layout: Arc<Layout>,
    /// The queues nearest the root. Only leaves have waits.
    shown: FxHashMap<Name, Option<Waits>>,
}

impl QueueSeries {
    /// A leaf that keeps its name keeps its counts.
    pub fn reconfigured(&self, layout: &Arc<Layout>) -> Result<Self> {
        let mut queues = Vec::from_iter(layout.queues().map(|(_, queue)| queue));
        queues.sort_by_key(|queue| queue.depth);
        let mut shown = FxHashMap::default();
        for queue in queues.into_iter().take(MOST_SHOWN) {
            let open = |_| self.waits(&queue.name).cloned().map_or_else(|| Waits::open(&queue.name), Ok);
            shown.insert(queue.name.clone(), queue.scheduler.map(open).transpose()?);
        }
        Ok(Self { layout: layout.clone(), shown })
    }

    fn waits(&self, queue: &str) -> Option<&Waits> {
        self.shown.get(queue)?.as_ref()
    }

    pub fn count_placements(&self, layout: &Layout, queue: QueueId, waits: &[Span]) {
        if let Some(Waits { histogram, .. }) = self.waits(&layout.queue(queue).name) {
            super::observe_waits(histogram, waits);
        }
    }

    pub fn registries(&self) -> impl Iterator<Item = Registry> {
        self.layout.queues().filter_map(|(_, queue)| Some(self.waits(&queue.name)?.registry.clone()))
    }

    /// Without `now`, how long tasks have waited is left out.
    pub fn gauges(&self, overview: &Overview, now: Option<Time>) -> Result<Registry> {
        let registry = Registry::new();
        let gauges = |name, help| registry.gauges(name, help, &["queue"]);
        let share = gauges("ohm_queue_share_ratio", "A queue's dominant share of the cell.")?;
        let due = gauges("ohm_queue_fair_share_ratio", "The part of the cell that a queue is due.")?;
        let demand =
            gauges("ohm_queue_demand_ratio", "What a queue uses and has ready, as a part of the cell.")?;
        let jobs = gauges("ohm_queue_jobs", "A queue's unfinished jobs.")?;
        let longest_wait = gauges(
            "ohm_queue_longest_wait_seconds",
            "The longest that the next task of any of a queue's stages has been ready.",
        )?;
        let tasks = registry.gauges(
            "ohm_queue_tasks",
            "A queue's unfinished tasks, by state.",
            &["queue", "state"],
        )?;
        let amounts = |name, help| registry.gauges(name, help, &["queue", "resource"]);
        let used = amounts("ohm_queue_used", "What a queue's tasks have: CPUs, bytes, GPUs or a count.")?;
        let wanted =
            amounts("ohm_queue_demand", "What a queue's tasks have, and what its ready ones ask for.")?;

        let mut left_out = 0;
        for (queue, appetite) in overview.queues.iter().zip(&overview.appetites) {
            let name = &*queue.name;
            let Some(load) = queue.load.as_ref().filter(|_| self.shown.contains_key(name)) else {
                left_out += 1;
                continue;
            };
            share.with_label_values(&[name]).set(load.used_percent / 100.0);
            due.with_label_values(&[name]).set(load.fair_share_percent / 100.0);
            demand.with_label_values(&[name]).set(load.demand_percent / 100.0);
            jobs.with_label_values(&[name]).set(load.jobs as f64);
            tasks.with_label_values(&[name, "pending"]).set(load.pending as f64);
            tasks.with_label_values(&[name, "running"]).set(load.running as f64);
            if let Some(now) = now {
                let wait = appetite.waits_since.map_or(Span::ZERO, |since| now - since);
                longest_wait.with_label_values(&[name]).set(wait.as_secs_f64().max(0.0));
            }
            for (resource, _) in overview.capacity.iter() {
                for (gauge, amounts) in [(&used, &appetite.used), (&wanted, &appetite.demand)] {
                    let amount = resource.in_base_units(amounts.get(&resource));
                    gauge.with_label_values(&[name, &resource.to_string()]).set(amount);
                }
            }
        }
        registry
            .gauge("ohm_queues_left_out", "Queues that have no series, being too many.")?
            .set(left_out.into());
        Ok(registry)
    }
}
