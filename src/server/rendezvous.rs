//! What the tasks of a gang are told, so that they can find each other.

use std::ops::Range;

use ohm_cellstate::{Attempt, Job, JobId, NodeSpec, State};
use rustc_hash::FxHashMap;

/// Just below those that agents give out.
const MASTER_PORTS: Range<u16> = 16_000..NodeSpec::PORTS.start;
/// Every node of a gang is sent the whole list, and Linux takes no longer variable than 128 KiB.
const LONGEST_PEER_LIST: usize = 64 << 10;

/// The variables of the gangs that are being launched, worked out once for all their nodes.
#[derive(Default)]
pub struct Rendezvous(FxHashMap<JobId, Vec<(String, String)>>);

impl Rendezvous {
    pub fn variables(&mut self, state: &State, job: &Job) -> &[(String, String)] {
        if job.gang { self.0.entry(job.id).or_insert_with(|| variables(state, job)) } else { &[] }
    }
}

fn variables(state: &State, job: &Job) -> Vec<(String, String)> {
    let mut members: Vec<_> = job.stage_ids().flat_map(|stage| state.attempts_of(stage)).collect();
    members.sort_unstable_by_key(|member| member.task);
    let address = |member: &Attempt| &*state.room().node(member.charge.node).spec.address;
    let Some(master) = members.first() else { return Vec::new() };
    let peers = Vec::from_iter(members.iter().map(|member| address(member))).join(",");
    let variables = [
        ("OHM_MASTER_ADDR", Some(address(master).into())),
        ("OHM_MASTER_PORT", Some(master_port(state, master).to_string())),
        ("OHM_PEERS", Some(peers).filter(|peers| peers.len() <= LONGEST_PEER_LIST)),
    ];
    variables.into_iter().filter_map(|(key, value)| Some((key.into(), value?))).collect()
}

/// It follows from the state, so a launch that is sent again after a restart names the same one. Gangs that start one
/// after another get different ports, and one that would share an older one's on its node takes the next.
fn master_port(state: &State, master: &Attempt) -> u16 {
    let leads_gang = |other: &&Attempt| {
        (other.task.stage.0, other.task.index.0) == (0, 0)
            && state.job(other.task.job).is_some_and(|job| job.gang)
    };
    let older = state.attempts_on(master.charge.node).filter(|other| other.id < master.id).filter(leads_gang);
    let mut serials: Vec<_> = older.chain([master]).map(|attempt| attempt.id.serial()).collect();
    serials.sort_unstable();
    last_port(&serials)
}

fn last_port(serials: &[u64]) -> u16 {
    let (mut is_taken, mut offset) = (vec![false; MASTER_PORTS.len()], 0);
    for serial in serials {
        let first = (serial % is_taken.len() as u64) as usize;
        offset = (first..is_taken.len()).chain(0..first).find(|offset| !is_taken[*offset]).unwrap_or(first);
        is_taken[offset] = true;
    }
    MASTER_PORTS.start + offset as u16
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn masters_on_one_node_share_no_port() {
        let serials = [3999, 7999, 8000, 8005];
        assert_eq!(
            [1, 2, 3, 4].map(|masters| last_port(&serials[..masters])),
            [19_999, 16_000, 16_001, 16_005]
        );
    }
}
