//! Nodes whose tasks start no process: each lasts its estimate, at the node's speeds.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::Result;
use ohm_cellstate::{AttemptId, Exit, Report, Span, Speeds, Terms, Time, Usage};
use rustc_hash::FxHashMap;

use super::next_tasks::{Assignment, NextTasks};
use super::register::Register;
use super::server_link::Runner;
use super::wire::{ToKeeper, boot_clock};
use crate::protocol::{CellId, Ended, Inventory, Order, SIMULATED_IDENTITY, ToServer};

/// How often queued tasks are checked for having waited too long.
const QUEUE_CHECK: Span = Span::from_millis(250);

#[derive(Default)]
pub struct Simulation {
    speeds: Speeds,
    cell: Option<CellId>,
    register: Register,
    running: FxHashMap<AttemptId, Running>,
    ends: BTreeSet<(Time, AttemptId)>,
    next: NextTasks,
}

struct Running {
    assignment: Assignment,
    started: Time,
    ends: Time,
    /// How it ends if it is left alone.
    exit: Exit,
}

impl Simulation {
    pub fn new(speeds: Speeds) -> Self {
        Self { speeds, ..Self::default() }
    }

    fn obey(&mut self, order: Order, now: Time) {
        match order {
            Order::Launch(stage, tasks) => {
                for task in tasks {
                    if self.register.accept(task.attempt)
                        && let Some(assignment) =
                            self.next.accept(Assignment { stage: stage.clone(), task }, now)
                    {
                        self.start(assignment, now);
                    }
                }
            }
            Order::Stop(id) if self.running.contains_key(&id) => self.end(id, Some(Exit::Stopped), now),
            Order::Stop(id) | Order::Withdraw(id) => self.next.withdraw(id),
            Order::Pace(_) | Order::Consumed(..) | Order::Publish(_) | Order::Discard(_) => {}
            Order::Forget(ids) => ids.into_iter().for_each(|id| _ = self.register.forget(id)),
        }
    }

    fn start(&mut self, assignment: Assignment, now: Time) {
        let rules = &assignment.stage.rules;
        let at_speed = |span: Span| span.times(self.speeds.slowness(rules.profile));
        let done = rules.expected_duration().map_or(Time::NEVER, |span| now + at_speed(span));
        let limit = rules.time_limit.map_or(Time::NEVER, |limit| now + limit);
        let (ends, exit) = if done <= limit { (done, Exit::SUCCESS) } else { (limit, Exit::TimedOut) };
        self.ends.insert((ends, assignment.task.attempt));
        self.running.insert(assignment.task.attempt, Running { assignment, started: now, ends, exit });
    }

    fn end(&mut self, id: AttemptId, forced: Option<Exit>, now: Time) {
        let Some(Running { assignment, started, ends, exit }) = self.running.remove(&id) else { return };
        self.ends.remove(&(ends, id));
        let report = Report {
            exit: forced.unwrap_or(exit),
            usage: Usage { run_time: now - started, ..Usage::default() },
        };
        let next = self.next.succeed(&assignment, &report.exit);
        self.register.end(Ended {
            attempt: id,
            report,
            successor: next.as_ref().map(|next| next.task.attempt),
        });
        if let Some(next) = next {
            self.start(next, now);
        }
    }
}

impl Runner for Simulation {
    async fn attach(&mut self, cell: CellId, _: Terms) -> Result<(u64, Inventory)> {
        if self.cell != Some(cell) {
            *self = Self { cell: Some(cell), ..Self::new(self.speeds) };
        }
        Ok((SIMULATED_IDENTITY, self.register.report_all()))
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
                self.end(id, None, now);
            }
            self.next.hand_back_overdue(now);
            self.next
                .take_returned()
                .into_iter()
                .for_each(|id| self.register.end(Ended::new(id, Exit::Returned)));
            let ended = self.register.take_unreported();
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
