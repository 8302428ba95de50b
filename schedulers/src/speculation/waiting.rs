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

/// A node as it would be without some backups.
struct Site {
    free: Amounts,
    /// How many more tasks `max_per_node` lets in.
    allowed: u32,
    /// The backups that have not yet made a slot between them.
    spare: Vec<AttemptId>,
}

#[derive(Debug, Default)]
pub(super) struct Waiting {
    kinds: Vec<Kind>,
    /// The nodes on which room is being made for it.
    claimed: FxHashSet<NodeId>,
}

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
        Self { kinds, claimed: FxHashSet::default() }
    }

    pub fn asks(&self) -> impl Iterator<Item = &Ask> {
        self.kinds.iter().map(|kind| &kind.ask)
    }

    pub fn could_use(&self, room: &Room, node: NodeId) -> bool {
        self.claimed.contains(&node)
            || self.asks().any(|ask| room.admit(ask, node).is_some() && room.within_limits(ask).is_ok())
    }

    /// Of `backups`, which include those that are stopping, the ones to stop so that waiting tasks can start.
    pub fn displaced(
        &mut self,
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
        for kind in &self.kinds {
            if backups.is_empty() {
                break;
            }
            let (mut chosen, startable) = kind.in_its_room(state, &backups);
            match state.room().within_limits(&kind.ask) {
                Ok(()) => {
                    let making_way = backups.iter().filter(|backup| chosen.contains(&backup.id));
                    self.claimed.extend(making_way.map(|backup| backup.charge.node));
                }
                Err(refusal) => chosen = kind.under_its_limit(state, &refusal, &backups, startable),
            }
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
        tasks: u32,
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
        let mut lacking = amount(self.ask.shape).saturating_mul(tasks.into());
        let helping = backups.iter().filter(is_under).filter(|backup| amount(backup.charge.shape) > 0);
        let mut net = state.room().shape(self.ask.shape).demand.clone();
        helping.clone().for_each(|backup| net.add(&state.room().shape(backup.charge.shape).demand, -1));
        if net.get(resource) > 0 && state.room().ledger().within_limits(self.ask.account, &net).is_err() {
            return FxHashSet::default();
        }
        let needed = helping.take_while(|backup| {
            let is_needed = lacking > 0;
            lacking -= amount(backup.charge.shape);
            is_needed
        });
        needed.map(|backup| backup.id).collect()
    }

    /// The backups that stand in its way, and how many of its tasks would have room without them.
    fn in_its_room(&self, state: &State, backups: &[&Attempt]) -> (FxHashSet<AttemptId>, u32) {
        let (room, shape, mut lacking) = (state.room(), self.ask.shape, self.tasks);
        let wanted = &room.shape(shape).demand;
        let mut roomy = (0..room.blocks()).flat_map(|block| nodes_in(block, room.fitting(wanted, block)));
        while lacking > 0
            && let Some(node) = roomy.next()
        {
            lacking = lacking.saturating_sub(room.slots(&self.ask, node));
        }
        let (mut sites, mut chosen) = (FxHashMap::<NodeId, Site>::default(), FxHashSet::default());
        let is_usable = |node| room.is_open(node) && room.could_hold(shape, node).is_ok();
        for backup in backups.iter().filter(|backup| is_usable(backup.charge.node)) {
            if lacking == 0 {
                break;
            }
            let node = backup.charge.node;
            let site = sites.entry(node).or_insert_with(|| {
                let alike =
                    || state.attempts_on(node).filter(|own| own.charge.shape == shape && !own.is_queued);
                let allowed = room
                    .shape(shape)
                    .max_per_node
                    .map_or(u32::MAX, |most| most.saturating_sub(alike().count() as u32));
                Site { free: room.free(node), allowed, spare: Vec::new() }
            });
            let slots = |site: &Site| site.free.holds(wanted).min(site.allowed);
            let before = slots(site);
            site.free.add(&room.shape(backup.charge.shape).demand, 1);
            site.allowed = site.allowed.saturating_add((backup.charge.shape == shape).into());
            site.spare.push(backup.id);
            if slots(site) > before {
                lacking = lacking.saturating_sub(slots(site) - before);
                chosen.extend(site.spare.drain(..));
            }
        }
        if self.is_gang && lacking > 0 { Default::default() } else { (chosen, self.tasks - lacking) }
    }
}
