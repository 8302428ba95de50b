//! The speculation scheduler's commit. Its backups pass the checks of any claim; the rest is checked here.

use super::Cell;
use crate::{Misconduct, Oversight, Receipt, StopReason};

impl Cell {
    pub fn oversee(&mut self, oversight: &Oversight) -> Receipt {
        for id in &oversight.recalled {
            let pair = self.state.attempt(*id).zip(self.state.twin(*id));
            if pair.is_some_and(|(own, twin)| own.stop.is_none() && twin.stop.is_none()) {
                self.stop(*id, StopReason::Evicted);
            }
        }
        let slots = self.state.room.node_slots();
        for node in oversight.restored.iter().filter(|node| node.index() < slots) {
            if self.state.room.node(*node).status.is_set_aside_as_slow() {
                self.mark(*node, |status| status.set_aside = None);
            }
        }
        for (node, speed, span) in oversight.slow_nodes.iter().filter(|(node, ..)| node.index() < slots) {
            self.set_aside(*node, Misconduct::Slow(*speed), *span);
        }
        self.commit(&oversight.proposal)
    }
}
