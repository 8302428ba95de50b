//! What users are shown of backups: the record of each, and the metrics.

use anyhow::Result;
use ohm_cellstate::{
    Attempt, Change, Ending, Fate, Grounds, Misconduct, Outcome, Span, State, Symptom, Target,
};
use ohm_schedulers::speculation::Straggler;
use prometheus::{Counter, IntCounterVec, Opts, Registry};
use strum::{VariantArray, VariantNames};
use tokio::sync::oneshot;

use super::App;
use super::metrics::register;
use super::recorder::Durable;
use super::targets::{Found, task_name};
use crate::api::{BackupState, BackupView, Backups, StragglerView, timestamp};
use crate::store::Backup;

const BACKUPS_SHOWN: usize = 100;
const STRAGGLERS_SHOWN: usize = 20;

pub fn record(state: &State, original: &Attempt, backup: &Attempt, grounds: Option<Grounds>) -> Backup {
    let node = |attempt: &Attempt| state.room().node(attempt.charge.node).spec.name.clone();
    Backup {
        id: backup.id,
        task: backup.task,
        number: backup.number,
        node: node(backup),
        original_number: original.number,
        original_node: node(original),
        started: backup.since,
        grounds,
    }
}

pub fn view(durable: &Durable<'_>, found: &Found<'_>) -> Result<Backups> {
    if !found.job.speculates() {
        return Ok(Backups::default());
    }
    let view = |(backup, outcome): (Backup, Option<Outcome>)| BackupView {
        task: task_name(&found.job, backup.task),
        attempt: backup.number,
        node: backup.node,
        original_attempt: backup.original_number,
        original_node: backup.original_node,
        started: timestamp(backup.started),
        state: match (outcome, durable.state.attempt(backup.id)) {
            (Some(outcome), _) => ended_as(outcome),
            (_, Some(live)) if !live.counts() => BackupState::Lost,
            _ => BackupState::Running,
        },
        symptom: backup.grounds.map(|grounds| grounds.symptom),
        reason: backup.grounds.map(|grounds| grounds.to_string()),
    };
    Ok(Backups {
        backups: durable.store.backups_of(found.target, BACKUPS_SHOWN)?.into_iter().map(view).collect(),
        backup_count: durable.store.count_backups(found.target)?,
    })
}

/// Asks the speculation scheduler for the target's stragglers that have no backup.
pub async fn stragglers(app: &App, target: Target) -> Option<Vec<StragglerView>> {
    let (sender, receiver) = oneshot::channel();
    app.schedulers.stragglers(target.job, |stragglers| _ = sender.send(stragglers));
    let stragglers = receiver.await.ok()?.into_iter().filter(move |straggler| target.covers(straggler.task));
    let describe = move |durable: &mut Durable<'_>| {
        let (job, room) = (durable.state.job(target.job), durable.state.room());
        let view = |Straggler { task, node, grounds, restraint }| {
            Some(StragglerView {
                task: task_name(job?, task),
                node: room.node(node).spec.name.clone(),
                symptom: grounds.symptom,
                reason: grounds.to_string(),
                restraint: restraint.to_string(),
            })
        };
        Ok(stragglers.filter_map(view).take(STRAGGLERS_SHOWN).collect())
    };
    app.recorder.read(describe).await.ok()
}

fn ended_as(outcome: Outcome) -> BackupState {
    match outcome {
        Outcome::Succeeded => BackupState::Won,
        Outcome::Superseded => BackupState::Lost,
        Outcome::Evicted | Outcome::Cancelled | Outcome::Returned => BackupState::Stopped,
        Outcome::Failed | Outcome::Lost => BackupState::Failed,
    }
}

/// Something to count once it is on disk.
pub enum Event {
    Launched(Symptom),
    Ended(BackupState),
    Wasted(Span),
    SetAside(Misconduct),
}

impl Event {
    pub fn note(change: &Change, before: &State, events: &mut Vec<Self>) {
        match change {
            Change::Twinned { grounds: Some(grounds), .. } => events.push(Self::Launched(grounds.symptom)),
            Change::Ended(Ending { attempt, outcome, fate, report, .. }) => {
                if before.attempt(*attempt).is_some_and(|attempt| attempt.is_backup) {
                    events.push(Self::Ended(ended_as(*outcome)));
                }
                if *fate == Fate::Undecided {
                    events.extend(report.as_ref().map(|report| Self::Wasted(report.usage.cpu_time)));
                }
            }
            Change::NodeSet { node, status, .. } => {
                let was_aside = node.index() < before.room().node_slots()
                    && before.room().node(*node).status.set_aside.is_some();
                events
                    .extend(status.set_aside.filter(|_| !was_aside).map(|aside| Self::SetAside(aside.cause)));
            }
            _ => {}
        }
    }
}

pub struct Counters {
    launched: IntCounterVec,
    ended: IntCounterVec,
    wasted: Counter,
    set_aside: IntCounterVec,
}

impl Counters {
    pub fn new(registry: &Registry) -> Result<Self> {
        let counter = |name, help, label, values: Vec<&str>| {
            let counter = register(registry, IntCounterVec::new(Opts::new(name, help), &[label]))?;
            values.iter().for_each(|value| _ = counter.with_label_values(&[value]));
            anyhow::Ok(counter)
        };
        let symptoms = Symptom::VARIANTS.iter().map(Into::into).collect();
        let results = BackupState::VARIANTS.iter().filter(|state| **state != BackupState::Running);
        let wasted = Counter::new(
            "ohm_backup_wasted_cpu_seconds_total",
            "CPU time of attempts that left their task to a twin.",
        );
        Ok(Self {
            launched: counter(
                "ohm_backups_launched_total",
                "Backups, by their original's symptom.",
                "symptom",
                symptoms,
            )?,
            ended: counter(
                "ohm_backups_ended_total",
                "Backups that have ended, by result.",
                "result",
                results.map(Into::into).collect(),
            )?,
            wasted: register(registry, wasted)?,
            set_aside: counter(
                "ohm_nodes_set_aside_total",
                "How often a node was set aside, by cause.",
                "cause",
                Misconduct::VARIANTS.into(),
            )?,
        })
    }

    pub fn count(&self, event: Event) {
        let (counter, label): (_, &str) = match event {
            Event::Launched(symptom) => (&self.launched, symptom.into()),
            Event::Ended(state) => (&self.ended, state.into()),
            Event::SetAside(cause) => (&self.set_aside, cause.into()),
            Event::Wasted(time) => return self.wasted.inc_by(time.as_secs_f64().max(0.0)),
        };
        counter.with_label_values(&[label]).inc();
    }
}
