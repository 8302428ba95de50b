//! The attempts that a node has been given and not yet told to forget, with the results of those that have ended.

use std::collections::BTreeMap;

use ohm_cellstate::AttemptId;
use rustc_hash::FxHashMap;

use crate::protocol::{Ended, Inventory};

#[derive(Default)]
pub struct Register {
    /// With the key of its result, once it has ended.
    known: FxHashMap<AttemptId, Option<u64>>,
    /// By the order in which they ended, which a successor's report depends on.
    results: BTreeMap<u64, Ended>,
    ended: u64,
    reported: u64,
}

impl Register {
    /// Says whether the attempt is new. One that is launched again must not start again.
    pub fn accept(&mut self, attempt: AttemptId) -> bool {
        let is_new = !self.known.contains_key(&attempt);
        self.known.entry(attempt).or_default();
        is_new
    }

    pub fn end(&mut self, ended: Ended) {
        self.known.insert(ended.attempt, Some(self.ended));
        self.results.insert(self.ended, ended);
        self.ended += 1;
    }

    /// Says whether it had a result to forget.
    pub fn forget(&mut self, attempt: AttemptId) -> bool {
        let result = self.known.get(&attempt).copied().flatten().and_then(|key| self.results.remove(&key));
        result.is_some() && self.known.remove(&attempt).is_some()
    }

    pub fn inventory(&self) -> Inventory {
        let live =
            self.known.iter().filter(|(_, result)| result.is_none()).map(|(attempt, _)| *attempt).collect();
        Inventory { live, ended: self.results.values().cloned().collect() }
    }

    /// The results since the last call.
    pub fn take_unreported(&mut self) -> Vec<Ended> {
        self.results
            .range(std::mem::replace(&mut self.reported, self.ended)..)
            .map(|(_, ended)| ended.clone())
            .collect()
    }

    /// The inventory for a new connection, which covers every result so far.
    pub fn report_all(&mut self) -> Inventory {
        self.reported = self.ended;
        self.inventory()
    }
}
