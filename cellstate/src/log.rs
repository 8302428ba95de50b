//! The bounded log of recent changes, from which replicas catch up.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::{Batch, Version};

/// A replica that falls further behind takes a fresh copy instead, which by then is the cheaper way.
const KEPT_CHANGES: u64 = 1 << 17;
/// Every batch has an allocation of its own, so many small ones cost more than their changes.
const KEPT_BATCHES: usize = 1 << 13;

#[derive(Debug, Default)]
pub(crate) struct ChangeLog {
    batches: VecDeque<Arc<Batch>>,
}

impl ChangeLog {
    pub fn push(&mut self, batch: Arc<Batch>) {
        let is_old = |old: &Arc<Batch>| batch.from.since(old.to()) > KEPT_CHANGES;
        while self.batches.len() >= KEPT_BATCHES || self.batches.front().is_some_and(is_old) {
            self.batches.pop_front();
        }
        self.batches.push_back(batch);
    }

    /// Keeps the newest, which tells a replica that is level from one that is not.
    pub fn drop_before(&mut self, version: Version) {
        while self.batches.len() > 1 && self.batches.pop_front_if(|batch| batch.to() <= version).is_some() {}
    }

    /// The batches after `version`, unless some of them have been dropped.
    pub fn since(&self, version: Version) -> Option<impl Iterator<Item = &Arc<Batch>>> {
        let newer = self.batches.iter().rev().take_while(|batch| batch.from >= version).count();
        let first = self.batches.len() - newer;
        let next =
            self.batches.get(first).map_or_else(|| Some(self.batches.back()?.to()), |batch| Some(batch.from));
        (next? == version).then(|| self.batches.range(first..))
    }
}
