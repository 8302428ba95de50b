//! Nodes whose tasks start no process: each lasts its estimate, divided by the node's speed.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use anyhow::Result;
use ohm_cellstate::{AttemptId, Exit, Milli, Report, Span, Time, Usage};
use rustc_hash::FxHashMap;

use super::next_tasks::{Assignment, NextTasks};
use super::server_link::Runner;
use super::wire::{ToKeeper, boot_clock};
use crate::protocol::{CellId, Ended, Inventory, Order, Terms, ToServer};

/// How often queued tasks are checked for having waited too long.
const QUEUE_CHECK: Span = Span::from_millis(250);

#[derive(Default)]
pub struct Simulation {
    speed: Milli,
    cell: Option<CellId>,
    known: FxHashMap<AttemptId, Known>,
    ends: BTreeSet<(Time, AttemptId)>,
    next: NextTasks,
    /// Until acknowledged, by the order in which they ended.
    results: BTreeMap<u64, Ended>,
    ended: u64,
    reported: u64,
}

enum Known {
    Queued,
    Running { assignment: Assignment, started: Time, ends: Time },
    Ended { result: u64 },
}

impl Simulation {
    pub fn new(speed: Option<Milli>) -> Self {
        Self { speed: speed.unwrap_or(Milli::ONE), ..Self::default() }
    }

    fn obey(&mut self, order: Order, now: Time) {
        match order {
            Order::Launch(stage, tasks) => {
                for task in tasks {
                    if !self.known.contains_key(&task.attempt) {
                        self.known.insert(task.attempt, Known::Queued);
                        self.next
                            .accept(Assignment { stage: stage.clone(), task }, now)
                            .map(|task| self.start(task, now));
                    }
                }
            }
            Order::Stop(id) if matches!(self.known.get(&id), Some(Known::Running { .. })) => {
                self.end(id, Exit::Stopped, now)
            }
            Order::Stop(id) | Order::Withdraw(id) => self.next.hand_back(|_, queued| queued == id),
            Order::Forget(ids) => {
                for id in ids {
                    if let Some(Known::Ended { result }) = self.known.get(&id) {
                        self.results.remove(result);
                        self.known.remove(&id);
                    }
                }
            }
        }
    }

    fn start(&mut self, assignment: Assignment, now: Time) {
        let rules = &assignment.stage.rules;
        let at_speed = |span: Span| Span(span.0.saturating_mul(Milli::ONE.0) / self.speed.0);
        let ends = rules
            .expected_duration()
            .map(at_speed)
            .into_iter()
            .chain(rules.time_limit)
            .min()
            .map_or(Time::NEVER, |span| now + span);
        self.ends.insert((ends, assignment.task.attempt));
        self.known.insert(assignment.task.attempt, Known::Running { assignment, started: now, ends });
    }

    fn end(&mut self, id: AttemptId, exit: Exit, now: Time) {
        let Some(Known::Running { assignment, started, ends }) = self.known.remove(&id) else { return };
        self.ends.remove(&(ends, id));
        let rules = &assignment.stage.rules;
        let timed_out = exit == Exit::SUCCESS
            && rules.estimate.is_some()
            && rules.time_limit == Some(ends - started)
            && rules.estimate != rules.time_limit;
        let exit = if timed_out { Exit::TimedOut } else { exit };
        let next = self.next.succeed(&assignment, &exit);
        let report = Report { exit, usage: Usage { run_time: now - started, ..Usage::default() } };
        self.record(Ended { attempt: id, report, successor: next.as_ref().map(|next| next.task.attempt) });
        next.map(|next| self.start(next, now));
    }

    fn record(&mut self, ended: Ended) {
        self.known.insert(ended.attempt, Known::Ended { result: self.ended });
        self.results.insert(self.ended, ended);
        self.ended += 1;
    }

    fn take_unreported(&mut self) -> Vec<Ended> {
        self.next.take_returned().into_iter().for_each(|id| self.record(Ended::new(id, Exit::Returned)));
        self.results
            .range(std::mem::replace(&mut self.reported, self.ended)..)
            .map(|(_, ended)| ended.clone())
            .collect()
    }
}

impl Runner for Simulation {
    async fn attach(&mut self, cell: CellId, _: Terms) -> Result<(u64, Inventory)> {
        if self.cell != Some(cell) {
            *self = Self { cell: Some(cell), ..Self::new(Some(self.speed)) };
        }
        self.reported = 0;
        let ended = self.take_unreported();
        let live = self
            .known
            .iter()
            .filter(|(_, known)| !matches!(known, Known::Ended { .. }))
            .map(|(id, _)| *id)
            .collect();
        // One identity for all: a simulated task that is launched again after a restart harms nothing.
        Ok((0, Inventory { live, ended }))
    }

    async fn send(&mut self, items: Vec<ToKeeper>) -> Result<()> {
        let now = boot_clock();
        for item in items {
            if let ToKeeper::Order(order) = item {
                self.obey(order, now);
            }
        }
        Ok(())
    }

    async fn reports(&mut self) -> Result<Vec<ToServer>> {
        loop {
            let now = boot_clock();
            while let Some(&(_, id)) = self.ends.first().filter(|(ends, _)| *ends <= now) {
                self.end(id, Exit::SUCCESS, now);
            }
            self.next.hand_back(|due, _| due <= now);
            let ended = self.take_unreported();
            if !ended.is_empty() {
                return Ok(vec![ToServer::Ended(ended)]);
            }
            let next_end = self.ends.first().map_or(Time::NEVER, |(ends, _)| *ends);
            let wake = if self.next.is_empty() { next_end } else { next_end.min(now + QUEUE_CHECK) };
            tokio::time::sleep((wake - now).into()).await;
        }
    }

    fn log_dir(&self) -> Option<PathBuf> {
        None
    }
}
