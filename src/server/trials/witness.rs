//! Sees what really happens on the machines and on the disk, and holds the system to its promises.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use ohm_cellstate::limits::MAX_LOSSES;
use ohm_cellstate::{
    AttemptId, Batch, Bytes, Change, Fate, JobId, OnDisconnect, Outcome, Rules, Snapshot, Start, State,
    StopReason, TaskId, TaskIndex, Version, WorkState,
};
use parking_lot::Mutex;
use strum::VariantArray;

use super::work::{CAP, CAPPED_QUEUE};
use crate::agent::next_tasks::Assignment;
use crate::store::Store;

/// What a set of runs must have come across, or it proves little.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, VariantArray)]
pub enum Sight {
    Step,
    Start,
    Conflict,
    Fallback,
    Hold,
    Eviction,
    Backup,
    Successor,
    Output,
    LostAttempt,
    Recovery,
    UnsyncedChanges,
    Reload,
    Retry,
}

#[derive(Debug, Default, PartialEq)]
pub struct Sights(BTreeMap<Sight, u64>);

impl Sights {
    pub fn add(&mut self, other: &Self) {
        other.0.iter().for_each(|(sight, times)| *self.0.entry(*sight).or_default() += times);
    }

    pub fn missing(&self) -> Vec<Sight> {
        Sight::VARIANTS.iter().copied().filter(|sight| !self.0.contains_key(sight)).collect()
    }
}

pub fn stops_with_lease(rules: &Rules) -> bool {
    !rules.is_service() && rules.on_disconnect == OnDisconnect::Stop
}

#[derive(Clone, Default)]
pub struct Witness(Arc<Mutex<Record>>);

#[derive(Default)]
struct Record {
    sights: Sights,
    durable: State,
    checked: Version,
    /// With whether it has an excuse for not succeeding.
    acknowledged: BTreeMap<JobId, bool>,
    cancelled: BTreeSet<JobId>,
    ever_durable: BTreeSet<AttemptId>,
    started: BTreeSet<AttemptId>,
    running: BTreeMap<AttemptId, (usize, Assignment)>,
    succeeded: BTreeSet<AttemptId>,
    /// Whose directory is in place.
    outputs: BTreeMap<TaskId, AttemptId>,
}

fn task_of(assignment: &Assignment) -> TaskId {
    assignment.stage.id.task(assignment.task.index)
}

impl Witness {
    pub fn saw(&self, sight: Sight) {
        *self.0.lock().sights.0.entry(sight).or_default() += 1;
    }

    pub fn sights(&self) -> Sights {
        std::mem::take(&mut self.0.lock().sights)
    }

    pub fn note_batch(&self, batch: &Batch) {
        for change in &batch.changes {
            self.saw(match change {
                Change::Placed(placement) if placement.start == Start::Backup => Sight::Backup,
                Change::Stopping { reason: StopReason::Evicted, .. } => Sight::Eviction,
                Change::Held { hold: Some(_), .. } => Sight::Hold,
                Change::Ended(ending) if ending.outcome == Outcome::Lost => Sight::LostAttempt,
                _ => continue,
            });
        }
    }

    pub fn note_acknowledged(&self, job: JobId, may_fail: bool) {
        assert_eq!(self.0.lock().acknowledged.insert(job, may_fail), None, "two jobs have the id {job}");
    }

    pub fn note_cancel(&self, job: JobId) {
        self.0.lock().cancelled.insert(job);
    }

    pub fn note_durable(&self, state: &State) {
        let mut record = self.0.lock();
        if record.durable.version() != state.version() {
            record.ever_durable.extend(state.attempts().map(|attempt| attempt.id));
            record.durable = state.clone();
        }
    }

    pub fn check_recovered(&self, state: &State, store: &Store) {
        self.saw(Sight::Recovery);
        let record = self.0.lock();
        // By way of their encoding, which leaves out what is recounted below, or what nodes say again when they return.
        let [recovered, synced] = [state, &record.durable].map(|state| {
            postcard::from_bytes::<Snapshot>(&postcard::to_stdvec(&state.snapshot()).unwrap()).unwrap()
        });
        if recovered != synced {
            let [recovered, synced] = [recovered, synced].map(|snapshot| format!("{snapshot:#?}"));
            let first = recovered.lines().zip(synced.lines()).find(|(a, b)| a != b);
            panic!("it has recovered another state than it had synced: {first:?}");
        }
        state.check_invariants().unwrap();
        for id in record.acknowledged.keys() {
            let is_finished = store.finished_job(*id).unwrap().is_some();
            assert!(state.job(*id).is_some() != is_finished, "job {id} is lost, or is there twice");
        }
    }

    pub fn check_cell(&self, state: &State) {
        if std::mem::replace(&mut self.0.lock().checked, state.version()) != state.version() {
            state.check_invariants().unwrap();
            state.check_capacity().unwrap();
            let used = state.room().ledger().used(state.layout().find_leaf(CAPPED_QUEUE).unwrap());
            assert!(used.cpu <= CAP, "a queue is over its limit, with {used}");
        }
    }

    pub fn note_start(&self, machine: usize, memory: Bytes, new: &Assignment) {
        self.saw(if new.task.is_queued { Sight::Successor } else { Sight::Start });
        let (mut record, id, rules) = (self.0.lock(), new.task.attempt, &new.stage.rules);
        assert!(record.started.insert(id), "attempt {id} has started twice");
        assert!(record.ever_durable.contains(&id), "attempt {id} has started before it was on disk");
        // A task that runs on without the server is given up only by a cancel.
        let may_overlap = rules.speculate
            || rules.is_service()
            || rules.on_disconnect == OnDisconnect::Keep && record.cancelled.contains(&new.stage.id.job);
        let twin = record.running.iter().find(|(_, (_, other))| task_of(other) == task_of(new));
        assert!(may_overlap || twin.is_none(), "attempt {id} has started beside {twin:?}");
        record.running.insert(id, (machine, new.clone()));
        let counted =
            record.running.values().filter(|(at, own)| *at == machine && stops_with_lease(&own.stage.rules));
        assert!(
            counted.map(|(_, own)| own.stage.memory.0).sum::<i64>() <= memory.0,
            "machine {machine} is overfull"
        );
    }

    pub fn note_exit(&self, id: AttemptId, has_succeeded: bool) {
        let mut record = self.0.lock();
        record.running.remove(&id);
        record.succeeded.extend(has_succeeded.then_some(id));
    }

    pub fn note_output(&self, assignment: &Assignment) {
        self.saw(Sight::Output);
        self.0.lock().outputs.insert(task_of(assignment), assignment.task.attempt);
    }

    /// The history must tell what happened, and a job that had no cause to fail must have succeeded.
    pub fn check_history(&self, store: &Store) {
        let record = self.0.lock();
        for (id, may_fail) in &record.acknowledged {
            let job = store.finished_job(*id).unwrap().unwrap_or_else(|| panic!("job {id} is lost")).job;
            let mut has_excuse = *may_fail || record.cancelled.contains(id);
            for (stage_id, stage) in job.stage_ids().zip(&job.stages) {
                let mut successes = 0;
                for task in (0..stage.spec.count).map(|index| stage_id.task(TaskIndex(index))) {
                    let attempts = store.attempts_of(task, 10_000).unwrap();
                    has_excuse |= attempts.iter().filter(|own| own.outcome == Outcome::Lost).count()
                        > MAX_LOSSES as usize;
                    let winners = Vec::from_iter(
                        attempts.iter().filter(|own| own.fate == Fate::Succeeded).map(|own| own.id),
                    );
                    assert!(winners.len() <= 1 || job.gang, "{task:?} has succeeded twice");
                    assert!(
                        winners.iter().all(|id| record.succeeded.contains(id)),
                        "{task:?} has not succeeded"
                    );
                    if stage.spec.program.output.is_some() && !winners.is_empty() && !job.gang {
                        assert_eq!(
                            record.outputs.get(&task),
                            winners.last(),
                            "{task:?} has a loser's output"
                        );
                    }
                    successes += u32::from(!winners.is_empty());
                }
                assert!(successes == stage.succeeded || job.gang, "job {id} miscounts its successes");
            }
            assert!(
                has_excuse || job.counts().state() == WorkState::Succeeded,
                "job {id} ended {:?}",
                job.counts()
            );
        }
    }
}
