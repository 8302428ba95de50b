//! The work that waits. Backups keep out of room that it could use, and give theirs up to it.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use ohm_cellstate::{Amounts, Ask, Attempt, AttemptId, NodeId, Refusal, Room, State, Time, nodes_in};
use rustc_hash::{FxHashMap, FxHashSet};

/// So many stages with ready tasks are looked at, and so many kinds of task among them are kept.
const STAGES_SEEN: usize = 4096;
const KINDS: usize = 32;

#[derive(Debug)]
struct Kind {
    ask: Ask,
    tasks: u32,
    is_gang: bool,
}

#[derive(Debug, Default)]
pub(super) struct Waiting(Vec<Kind>);

impl Waiting {
    pub fn of(state: &State, now: Time) -> Self {
        let mut kinds = BTreeMap::new();
        let jobs = state.jobs().take(if state.has_ready_tasks() { usize::MAX } else { 0 });
        let stages =
            jobs.flat_map(|job| job.stage_ids().map(move |id| (job, id.stage, job.ready_tasks(id.stage))));
        for (job, stage, tasks) in stages.filter(|(.., tasks)| *tasks > 0).take(STAGES_SEEN) {
            let ask = job.ask(stage, now);
            let key = (ask.shape, ask.account, job.gang.then_some(job.id));
            let kind = kinds.entry(key).or_insert(Kind { ask, tasks: 0, is_gang: job.gang });
            kind.tasks = kind.tasks.saturating_add(tasks);
        }
        // Others in each pass, so that none is passed over for good.
        let mut kinds = Vec::from_iter(kinds.into_values());
        let turn = (now.0 / 1_000_000) as usize * KINDS % kinds.len().max(1);
        kinds.rotate_left(turn);
        kinds.truncate(KINDS);
        Self(kinds)
    }

    pub fn asks(&self) -> impl Iterator<Item = &Ask> {
        self.0.iter().map(|kind| &kind.ask)
    }

    pub fn could_use(&self, room: &Room, node: NodeId) -> bool {
        self.asks().any(|ask| room.admit(ask, node).is_some() && room.within_limits(ask).is_ok())
    }

    /// Of `backups`, which include those that are stopping, the ones to stop so that waiting tasks can start.
    pub fn displaced(
        &self,
        state: &State,
        mut backups: Vec<&Attempt>,
        leading: &FxHashSet<AttemptId>,
    ) -> Vec<AttemptId> {
        // Those that are stopping make way anyhow, and the youngest lose least.
        backups.sort_unstable_by_key(|backup| {
            (backup.stop.is_none(), leading.contains(&backup.id), Reverse(backup.id))
        });
        let mut displaced = Vec::new();
        let loser = |backup: &Attempt| {
            if leading.contains(&backup.id) {
                state.twin(backup.id).map(|original| original.id)
            } else {
                Some(backup.id)
            }
        };
        for kind in &self.0 {
            let chosen = match state.room().within_limits(&kind.ask) {
                _ if backups.is_empty() => break,
                Ok(()) => kind.in_its_room(state.room(), &backups),
                Err(refusal) => kind.under_its_limit(state, &refusal, &backups),
            };
            let chosen = backups.extract_if(.., |backup| chosen.contains(&backup.id));
            displaced.extend(chosen.filter(|backup| backup.stop.is_none()).filter_map(loser));
        }
        displaced
    }
}

impl Kind {
    fn under_its_limit(
        &self,
        state: &State,
        refusal: &Refusal,
        backups: &[&Attempt],
    ) -> FxHashSet<AttemptId> {
        let (Refusal::UserLimit { resource } | Refusal::QueueLimit { resource, .. }) = refusal else {
            return FxHashSet::default();
        };
        let amount = |shape| state.room().shape(shape).demand.get(resource);
        let is_under = |backup: &&&Attempt| {
            let owner = state.job(backup.task.job).expect("a live attempt has a job");
            match refusal {
                Refusal::QueueLimit { queue, .. } => {
                    state.layout().ancestry(owner.queue).any(|(above, _)| above == *queue)
                }
                _ => owner.account == self.ask.account,
            }
        };
        let mut lacking = amount(self.ask.shape).saturating_mul(self.tasks.into());
        let helping = backups.iter().filter(is_under).filter(|backup| amount(backup.charge.shape) > 0);
        let needed = helping.take_while(|backup| {
            let is_needed = lacking > 0;
            lacking -= amount(backup.charge.shape);
            is_needed
        });
        needed.map(|backup| backup.id).collect()
    }

    fn in_its_room(&self, room: &Room, backups: &[&Attempt]) -> FxHashSet<AttemptId> {
        let (shape, mut lacking) = (self.ask.shape, self.tasks);
        let wanted = &room.shape(shape).demand;
        let mut roomy = (0..room.blocks()).flat_map(|block| nodes_in(block, room.fitting(wanted, block)));
        while lacking > 0
            && let Some(node) = roomy.next()
        {
            lacking = lacking.saturating_sub(room.slots(&self.ask, node));
        }
        // What each node would have free, and the backups on it that have not yet made a slot between them.
        let (mut sites, mut chosen) =
            (FxHashMap::<NodeId, (Amounts, Vec<_>)>::default(), FxHashSet::default());
        let is_usable = |node| room.is_open(node) && room.could_hold(shape, node).is_ok();
        for backup in backups.iter().filter(|backup| is_usable(backup.charge.node)) {
            if lacking == 0 {
                break;
            }
            let (free, spare) = sites
                .entry(backup.charge.node)
                .or_insert_with(|| (room.free(backup.charge.node), Vec::new()));
            let before = free.holds(wanted);
            free.add(&room.shape(backup.charge.shape).demand, 1);
            spare.push(backup.id);
            if free.holds(wanted) > before {
                lacking = lacking.saturating_sub(free.holds(wanted) - before);
                chosen.extend(spare.drain(..));
            }
        }
        if self.is_gang && lacking > 0 { FxHashSet::default() } else { chosen }
    }
}
