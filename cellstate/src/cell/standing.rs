//! Standing claims: how shares hold across schedulers of very different speeds.
//!
//! Freed room goes to the queue that is furthest under its share in the same critical section that frees it,
//! so the quicker scheduler cannot take it first, and threads do not all race for it. Within a queue it goes to the user
//! with the lowest share, and then to the threads in turn. Room that no standing claim fits stays free for anyone.

use std::cmp::Ordering;
use std::collections::VecDeque;

use super::Cell;
use super::commit::Grant;
use crate::limits::MAX_STANDING_CLAIMS;
use crate::{Job, Name, NodeId, Stage, StandingClaim, TaskIndex, ThreadId, Version};

/// How far down a list the cell looks for a claim that fits.
const LOOKAHEAD: usize = 4;
/// How many of a stage's waiting tasks it looks through for one whose input is on the node.
const INPUTS_SEARCHED: usize = 256;

/// Stays, even when used up, for as long as its thread waits for room.
#[derive(Debug)]
pub(super) struct List {
    by: ThreadId,
    claims: VecDeque<StandingClaim>,
    /// When it last got room, or else began to wait.
    served: Version,
}

impl Cell {
    pub(super) fn post_standing_claims(&mut self, by: ThreadId, claims: &[StandingClaim]) {
        let was_contended = self.is_contended();
        let old = self.standing.extract_if(.., |list| list.by == by).next();
        let served = old.map_or(self.state.version, |list| list.served);
        let is_allowed = |claim: &&StandingClaim| {
            let is_served = self
                .state
                .job(claim.stage.job)
                .is_some_and(|job| !job.gang && self.serves(by.scheduler, job));
            is_served && claim.tasks > 0 && self.state.stage(claim.stage).is_some()
        };
        let claims: VecDeque<_> =
            claims.iter().take(MAX_STANDING_CLAIMS).filter(is_allowed).cloned().collect();
        if !claims.is_empty() {
            let at = self.standing.partition_point(|list| list.by < by);
            self.standing.insert(at, List { by, claims, served });
        }
        // Lists are kept short while they are not served, so now is the time for longer ones.
        if !was_contended && self.is_contended() {
            self.standing.iter().for_each(|list| self.news.work_for |= 1 << list.by.scheduler.0);
        }
    }

    pub(super) fn is_contended(&self) -> bool {
        self.standing.len() > 1
    }

    pub(super) fn serve_standing_claims(&mut self, freed: &[NodeId]) {
        if !self.is_contended() {
            return;
        }
        let earlier = self.unsealed.len();
        for node in freed {
            while let Some((list, position, grant)) = self.neediest_claim(*node) {
                let List { by, claims, served } = &mut self.standing[list];
                *served = self.state.version;
                let scheduler = by.scheduler;
                claims[position].tasks -= 1;
                if claims[position].tasks == 0 {
                    claims.remove(position);
                }
                // Its scheduler should post its next tasks, or take its list down.
                self.news.work_for |= 1 << scheduler.0;
                self.place(grant, scheduler);
            }
        }
        self.move_claimed_versions(earlier);
    }

    /// The list, the position in it, and what the claim there would get.
    fn neediest_claim(&self, node: NodeId) -> Option<(usize, usize, Grant)> {
        let room = &self.state.room;
        let waiting = |claim: &StandingClaim| {
            self.state.job(claim.stage.job).filter(|job| job.ready_tasks(claim.stage.stage) > 0)
        };
        let first_fit = |(at, list): (usize, &List)| {
            let few =
                list.claims.iter().enumerate().filter_map(|(at, claim)| Some((at, claim, waiting(claim)?)));
            few.take(LOOKAHEAD).find_map(|(position, claim, job)| {
                let (stage, ask) = (job.stage(claim.stage.stage), job.ask(claim.stage.stage, self.now()));
                let charge = room.admits(&ask, node).ok()?;
                let is_accepted = claim.nodes.as_ref().is_none_or(|nodes| nodes.binary_search(&node).is_ok())
                    && (!claim.heeds_load || room.is_within_offer(ask.shape, node));
                let task = local_task(stage, &room.node(node).spec.name)
                    .or(stage.waiting.first().filter(|_| !claim.is_local))?;
                let could_go_elsewhere = || {
                    room.nodes().any(|(other, _)| {
                        other != node && room.is_open(other) && room.could_hold(ask.shape, other).is_ok()
                    })
                };
                let is_shunned = stage.record(task).failed_on == Some(node) && could_go_elsewhere();
                let is_wanted = is_accepted && !is_shunned && room.within_limits(&ask).is_ok();
                is_wanted.then_some((
                    job,
                    list.served,
                    (at, position, Grant { ask, task, charge, original: None }),
                ))
            })
        };
        let fitting =
            self.standing.iter().enumerate().filter_map(first_fit).filter(|_| self.slots.available() > 0);
        let users = |a: &Job, b: &Job| match a.account == b.account {
            true => Ordering::Equal,
            false => room.ledger.user_share(a.account).cmp(&room.ledger.user_share(b.account)),
        };
        let priorities =
            |a: &Job, b: &Job| match a.queue == b.queue && self.state.layout().queue(a.queue).preempt {
                true => b.priority.cmp(&a.priority),
                false => Ordering::Equal,
            };
        let neediest = fitting.min_by(|(a, a_served, _), (b, b_served, _)| {
            room.ledger
                .compare_turns(a.queue, b.queue)
                .then_with(|| priorities(a, b))
                .then_with(|| users(a, b))
                .then(a_served.cmp(b_served))
        });
        neediest.map(|(.., found)| found)
    }
}

fn local_task(stage: &Stage, node: &Name) -> Option<TaskIndex> {
    let mut tasks = stage.waiting.iter().take(stage.spec.inputs.as_ref()?.len().min(INPUTS_SEARCHED));
    tasks.find(|task| stage.spec.input(*task).is_some_and(|input| input.nodes.contains(node)))
}
