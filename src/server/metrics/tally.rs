//! What a transaction on the database adds to the counters, once it is committed.

use ohm_cellstate::{Change, Outcome, QueueId, SchedulerId, Span, Start, State, WorkState};
use rustc_hash::FxHashMap;
use strum::VariantArray;

use crate::server::backups::Event;

#[derive(Default)]
pub struct Tally {
    pub(super) waits: FxHashMap<(SchedulerId, QueueId), Vec<Span>>,
    pub(super) outcomes: [u64; Outcome::VARIANTS.len()],
    pub(super) jobs: [u64; WorkState::VARIANTS.len()],
    pub(super) backups: u64,
    pub(super) events: Vec<Event>,
}

impl Tally {
    pub fn note(&mut self, change: &Change, before: &State) {
        Event::note(change, before, &mut self.events);
        match change {
            Change::Twinned { .. } => self.backups += 1,
            Change::Placed(placement) | Change::Promoted(placement) if placement.start == Start::Now => {
                if let Some(job) = before.job(placement.task.job) {
                    let ready = job.stage(placement.task.stage).ready_since(placement.task.index);
                    self.waits
                        .entry((placement.scheduler, job.queue))
                        .or_default()
                        .push(before.time() - ready);
                }
            }
            Change::Ended(ending) => self.outcomes[ending.outcome as usize] += 1,
            Change::JobFinished(job) => {
                before.job(*job).iter().for_each(|job| self.jobs[job.final_state() as usize] += 1)
            }
            _ => {}
        }
    }
}
