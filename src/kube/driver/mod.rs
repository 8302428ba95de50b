//! Mirrors the cluster into the cell, and carries out what the schedulers commit there.
//!
//! All of it runs with the cell locked, and begins with the commits since it last ran. So it never acts on a task
//! that a scheduler has placed meanwhile, and no scheduler sees half of a change.

mod evictions;
mod feed;
mod gangs;
mod index;
mod jobs;
mod meters;
mod placed;
mod pods;
mod queues;
mod verdicts;

use std::collections::BTreeSet;

use ohm_cellstate::{AttemptId, Cell, Change, Name, StageId, StopReason, Time};
use rustc_hash::FxHashMap;

use self::evictions::Budgets;
pub use self::feed::{Feed, Post};
use self::gangs::{GroupKey, Groups};
use self::index::{Index, PodId};
use self::jobs::Roster;
pub use self::meters::Meters;
use self::pods::Tracked;
use self::verdicts::Verdicts;
use super::Settings;
use super::api::{Answer, ObjectRef, Writer};
use super::objects::{Meta, Text, Uid};
use super::rules::Rules;
use crate::server::Host;

/// So that the cell is never locked for long by timers.
const TIMERS_PER_STEP: usize = 1024;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    Pod(PodId),
    Group(Box<GroupKey>),
}

pub struct Driver {
    settings: Settings,
    host: Host,
    rules: Rules,
    writer: Writer,
    meters: Meters,

    pods: FxHashMap<PodId, Box<Tracked>>,
    newest: PodId,
    by_uid: FxHashMap<Uid, PodId>,
    by_attempt: FxHashMap<AttemptId, PodId>,
    by_namespace: Index<Text>,
    /// Whether or not the node is known.
    by_node: Index<Name>,
    /// Those that wait.
    by_stage: Index<StageId>,

    roster: Roster,
    groups: Groups,
    budgets: Budgets,
    verdicts: Verdicts,
    timers: BTreeSet<(Time, Timer)>,
    /// Pods that were nominated to a node before they were first seen.
    nominees: Vec<PodId>,
}

impl Driver {
    pub fn new(settings: Settings, host: Host, rules: Rules, writer: Writer, meters: Meters) -> Self {
        let (pods, newest, by_uid, by_attempt, by_namespace, by_node, by_stage) = Default::default();
        let (roster, groups, budgets, verdicts, timers, nominees) = Default::default();
        Self {
            settings,
            host,
            rules,
            writer,
            meters,
            pods,
            newest,
            by_uid,
            by_attempt,
            by_namespace,
            by_node,
            by_stage,
            roster,
            groups,
            budgets,
            verdicts,
            timers,
            nominees,
        }
    }

    /// Never returns.
    pub async fn run(&mut self, feed: &mut Feed) {
        loop {
            match self.timers.first().map(|(due, _)| (*due).max(self.verdicts.rests_until)) {
                Some(due) => {
                    _ = tokio::time::timeout_at(self.host.clock().instant(due).into(), feed.await_calls())
                        .await
                }
                None => feed.await_calls().await,
            }
            self.step(feed);
        }
    }

    pub fn step(&mut self, feed: &mut Feed) {
        self.host.clone().edit(|cell| {
            self.absorb(feed, cell);
            feed.calls().for_each(|call| call(self, cell));
            self.keep_time(cell);
            self.follow_up(cell);
        })
    }

    fn absorb(&mut self, feed: &mut Feed, cell: &mut Cell) {
        let mut is_reconfigured = false;
        for batch in feed.batches() {
            for change in &batch.changes {
                match change {
                    Change::Placed(placement) => self.bind(placement, cell),
                    Change::Stopping { attempt, reason: StopReason::Evicted } => {
                        self.evict_victim(*attempt, cell)
                    }
                    Change::Held { stage, .. } => self.review_nominations(*stage, cell),
                    Change::Configured(_) => is_reconfigured = true,
                    _ => {}
                }
            }
        }
        if is_reconfigured {
            let mut waiting =
                Vec::from_iter(self.pods.iter().filter(|(_, pod)| pod.node().is_none()).map(|(id, _)| *id));
            waiting.sort_unstable();
            waiting.into_iter().for_each(|id| self.settle(id, cell));
        }
    }

    fn hear_answer(&mut self, answer: Answer, cell: &mut Cell) {
        match answer {
            Answer::Binding { pod, node, result } => self.hear_of_binding(&pod.uid, node, result, cell),
            Answer::Eviction { victim, result } => self.hear_of_eviction(&victim, result, cell),
        }
    }

    fn keep_time(&mut self, cell: &mut Cell) {
        for _ in 0..TIMERS_PER_STEP {
            let is_due = |(due, _): &(Time, Timer)| (*due).max(self.verdicts.rests_until) <= cell.now();
            match self.timers.first().is_some_and(is_due).then(|| self.timers.pop_first()).flatten() {
                Some((_, Timer::Pod(id))) => self.look_in_on(id, cell),
                Some((_, Timer::Group(key))) => self.groups.touch(&key),
                None => break,
            }
        }
    }

    /// One pod's rules can change what others look like, and a member's change what its group may do.
    fn follow_up(&mut self, cell: &mut Cell) {
        loop {
            let outdated = self.rules.take_outdated();
            for uid in &outdated {
                self.by_uid.get(uid).copied().into_iter().for_each(|id| self.settle(id, cell));
            }
            if !self.review_groups(cell) && outdated.is_empty() {
                break;
            }
        }
        self.rules.notify(cell);
        self.resume_preemptions(cell);
    }

    /// Leaves the cell empty, for the next term.
    pub fn clear(mut self, feed: &mut Feed) {
        self.host.clone().edit(|cell| {
            self.absorb(feed, cell);
            Vec::from_iter(self.pods.keys().copied()).into_iter().for_each(|id| self.forget(id, cell));
            self.budgets.clear(cell);
            let nodes = Vec::from_iter(cell.state().room().nodes().map(|(id, _)| id));
            nodes.into_iter().for_each(|node| cell.remove(node));
            debug_assert!(self.by_node.is_empty() && self.by_stage.is_empty() && self.roster.is_empty());
            debug_assert!(self.by_attempt.is_empty() && cell.state().jobs().len() == 0);
        })
    }

    /// Moves a timer from one time to another. [`Time::NEVER`] stands for none.
    fn reset(&mut self, timer: Timer, old: Time, new: Time) {
        if old != new {
            self.timers.remove(&(old, timer.clone()));
            self.timers.extend((new != Time::NEVER).then_some((new, timer)));
        }
    }
}

fn reference(meta: &Meta) -> ObjectRef {
    ObjectRef { namespace: meta.namespace.0.clone(), name: meta.name.0.clone(), uid: meta.uid.clone() }
}
