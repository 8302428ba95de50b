//! Clustering the nodes again as they come and go, a little in each round.

use std::sync::Arc;

use ohm_cellstate::{NodeId, NodeSpec, Room};

use super::hardware::{self, NodeClusters};
use crate::clustering::Clusterer;

/// What one round may spend on a clustering that is under way.
const STEPS_PER_ROUND: usize = 1024;
/// The next one starts when rounds and changes have earned what the last one cost. A small cell so follows each
/// change, and a large one is clustered when about a sixth of it has changed, or after many rounds.
const EARNED_BY_ROUND: usize = 4;
const EARNED_BY_CHANGE: usize = 32;

/// The nodes as they were when a clustering began.
#[derive(Debug)]
pub(super) struct Members {
    pub ids: Vec<NodeId>,
    pub specs: Vec<Arc<NodeSpec>>,
}

#[derive(Debug, Default)]
pub(super) struct Survey {
    under_way: Option<(Members, Clusterer)>,
    is_outdated: bool,
    /// In steps.
    debt: usize,
}

impl Survey {
    /// A node has joined, left or changed its hardware.
    pub fn note_change(&mut self) {
        (self.is_outdated, self.debt) = (true, self.debt.saturating_sub(EARNED_BY_CHANGE));
    }

    /// One round's work.
    pub fn advance(&mut self, room: &Room) -> Option<(Members, NodeClusters)> {
        self.debt = self.debt.saturating_sub(EARNED_BY_ROUND);
        if self.is_outdated && self.debt == 0 && self.under_way.is_none() {
            let members = room.nodes().filter(|(_, node)| node.status.is_member());
            let (ids, specs): (_, Vec<_>) = members.map(|(id, node)| (id, node.spec.clone())).unzip();
            let clusterer = hardware::clusterer(&specs);
            (self.under_way, self.is_outdated) = (Some((Members { ids, specs }, clusterer)), false);
        }
        let clustering = self.under_way.as_mut()?.1.advance(STEPS_PER_ROUND)?;
        let (members, clusterer) = self.under_way.take()?;
        self.debt = clusterer.steps();
        let clusters = NodeClusters::described(&clustering, &members.specs);
        Some((members, clusters))
    }
}

#[cfg(test)]
mod tests {
    use ohm_cellstate::{Amounts, Bytes, Cell, Milli, Speeds, State, Time};
    use rand::{RngExt, SeedableRng};
    use rand_chacha::ChaCha8Rng;

    use super::*;

    #[test]
    fn nodes_that_join_one_by_one_are_clustered_only_now_and_then() {
        const NODES: usize = 50_000;
        let (mut cell, mut rng) =
            (Cell::open(State::default(), Time::default()), ChaCha8Rng::seed_from_u64(1));
        let (mut survey, mut sizes) = (Survey::default(), Vec::new());
        for number in 0..NODES {
            let [cpu, disk, network, cpus, memory] = [(); 5].map(|()| Milli(rng.random_range(500..4000)));
            let node = NodeSpec::new(&format!("n{number}"), Amounts::new(cpus, Bytes(memory.0), Milli(0)));
            cell.join(NodeSpec { speeds: Speeds { cpu, disk, network }, ..node }).unwrap();
            survey.note_change();
            sizes.extend(survey.advance(cell.state().room()).map(|(members, _)| members.ids.len()));
        }
        assert_eq!(sizes[..4], [1, 2, 3, 4]);
        assert!(
            sizes.iter().sum::<usize>() < 15 * NODES && sizes[sizes.len() - 1] > NODES * 3 / 4,
            "{sizes:?}"
        );
    }
}
