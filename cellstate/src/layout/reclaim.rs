//! Guarantees that hold only on paper: others may borrow the room, and nothing makes them give it back.

use super::{Bound, Layout, Queue};
use crate::QueueId;

impl Layout {
    /// The highest queues that have such a guarantee.
    pub fn unreclaimable(&self) -> Vec<&Queue> {
        // For each queue, the percent of the cell that its children could keep for ever, and whether every leaf below preempts.
        let (mut kept, mut preempts) = (vec![0.0; self.queues.len()], vec![true; self.queues.len()]);
        let keeps = |id: QueueId, kept: &[f64]| {
            let queue = self.queue(id);
            let most = queue.limit.as_ref().and_then(Bound::percent).unwrap_or(100.0);
            match queue.scheduler {
                Some(_) if queue.max_time.is_some() || queue.stopped => 0.0,
                Some(_) => most,
                None => kept[id.index()].min(most),
            }
        };
        for id in self.by_name.values().rev() {
            let (queue, parent) = (self.queue(*id), self.queue(*id).parent.unwrap_or(QueueId::ROOT));
            kept[parent.index()] += keeps(*id, &kept);
            preempts[id.index()] &= queue.scheduler.is_none() || queue.preempt;
            preempts[parent.index()] &= preempts[id.index()];
        }
        let is_exposed = |id: QueueId| {
            let queue = self.queue(id);
            let Some(guarantee) = queue.guarantee.as_ref().filter(|own| !own.is_nothing()) else {
                return false;
            };
            let siblings =
                |(id, queue): (QueueId, &Queue)| Some(kept[queue.parent?.index()] - keeps(id, &kept));
            let others: f64 = self.ancestry(id).filter_map(siblings).sum();
            // Amounts may be all that there is.
            !preempts[id.index()] && !queue.stopped && others + guarantee.percent().unwrap_or(100.0) > 100.001
        };
        let is_highest =
            |(id, queue): &(QueueId, &Queue)| is_exposed(*id) && !queue.parent.is_some_and(is_exposed);
        self.queues().filter(is_highest).map(|(_, queue)| queue).collect()
    }
}
