//! The keeper's rules, for processes that exist only as times.

use std::collections::BTreeMap;

use ohm_cellstate::{AttemptId, Bytes, Exit, Progress, Report, Signal, Span, Time, Usage};

use crate::agent::next_tasks::{Assignment, NextTasks};
use crate::agent::register::Register;
use crate::protocol::{Ended, Inventory, Order, Sample, ToServer};
use crate::server::trials::dice::Dice;
use crate::server::trials::witness::{Witness, stops_with_lease};
use crate::server::trials::work::Nature;

const TICK: Span = Span::from_secs(1);

pub struct Keeper {
    machine: usize,
    memory: Bytes,
    /// How many times as long as they should the tasks that start now take.
    pub slowness: f64,
    /// It is on disk, and outlasts the keeper.
    register: Register,
    lease: Option<Time>,
    kill_grace: Span,
    next: NextTasks,
    processes: BTreeMap<AttemptId, Process>,
    candidates: BTreeMap<AttemptId, (Assignment, Report)>,
    has_results: bool,
    tick_at: Time,
    witness: Witness,
}

struct Process {
    assignment: Assignment,
    started: Time,
    ends: Time,
    exit: Exit,
    is_stopping: bool,
}

impl Keeper {
    pub fn new(machine: usize, memory: Bytes, witness: Witness) -> Self {
        let (register, lease, kill_grace, next, processes, candidates, has_results, tick_at) =
            Default::default();
        Self {
            machine,
            memory,
            slowness: 1.0,
            register,
            lease,
            kill_grace,
            next,
            processes,
            candidates,
            has_results,
            tick_at,
            witness,
        }
    }

    pub fn is_empty(&self) -> bool {
        let Inventory { live, ended } = self.register.inventory();
        live.is_empty() && ended.is_empty() && self.processes.is_empty()
    }

    /// Its processes die with it, and the next keeper finds them in the register.
    pub fn kill(&mut self) {
        std::mem::take(&mut self.processes).into_keys().for_each(|id| self.witness.note_exit(id, false));
        (self.lease, self.next, self.candidates) = Default::default();
        self.register.inventory().live.into_iter().for_each(|id| self.record(Ended::new(id, Exit::Lost)));
    }

    pub fn attach(&mut self, kill_grace: Span) -> Inventory {
        self.kill_grace = kill_grace;
        self.register.report_all()
    }

    pub fn renew(&mut self, until: Time, dice: &mut Dice) {
        self.lease = Some(until);
        self.attend(dice);
    }

    pub fn obey(&mut self, order: Order, dice: &mut Dice) {
        match order {
            Order::Launch(stage, tasks) => {
                for task in tasks {
                    if !self.register.accept(task.attempt) {
                    } else if self.lease.is_none() {
                        self.record(Ended::new(task.attempt, Exit::Returned));
                    } else if let Some(own) =
                        self.next.accept(Assignment { stage: stage.clone(), task }, dice.now())
                    {
                        self.start(own, dice);
                    }
                }
            }
            Order::Stop(id) if self.processes.contains_key(&id) => self.stop(id, Exit::Stopped, dice),
            Order::Stop(id) | Order::Withdraw(id) => self.next.withdraw(id),
            Order::Publish(id) if self.lease.is_some() => self.decide(id, Exit::SUCCESS, dice),
            Order::Discard(id) => self.decide(id, Exit::Stopped, dice),
            Order::Forget(ids) => ids.into_iter().for_each(|id| _ = self.register.forget(id)),
            Order::Publish(_) | Order::Pace(_) | Order::Consumed(..) => {}
        }
        self.attend(dice);
    }

    fn start(&mut self, assignment: Assignment, dice: &mut Dice) {
        let (Assignment { stage, task }, now) = (&assignment, dice.now());
        let Nature { duration, failures } = Nature::of(&stage.command);
        let exit = Exit::Code((task.index.0 == 0 && task.number <= failures).into());
        let ends = now + duration.times(self.slowness * f64::from(dice.roll(90..=110)) / 100.0);
        self.witness.note_start(self.machine, self.memory, &assignment);
        self.processes
            .insert(task.attempt, Process { assignment, started: now, ends, exit, is_stopping: false });
    }

    /// Some ignore the polite signal.
    fn stop(&mut self, id: AttemptId, exit: Exit, dice: &mut Dice) {
        let process = self.processes.get_mut(&id).unwrap();
        if !std::mem::replace(&mut process.is_stopping, true) {
            let takes = dice.pick(&[Span::from_millis(1), self.kill_grace]);
            (process.exit, process.ends) = (exit, process.ends.min(dice.now() + takes));
        }
    }

    fn decide(&mut self, id: AttemptId, exit: Exit, dice: &mut Dice) {
        if let Some((assignment, report)) = self.candidates.remove(&id) {
            if exit == Exit::SUCCESS {
                self.witness.note_output(&assignment);
            }
            self.finish(&assignment, Report { exit, ..report }, dice);
        }
    }

    fn finish(&mut self, assignment: &Assignment, report: Report, dice: &mut Dice) {
        let next = self.next.succeed(assignment, &report.exit);
        let successor = next.as_ref().map(|next| next.task.attempt);
        self.record(Ended { attempt: assignment.task.attempt, report, successor });
        next.into_iter().for_each(|next| self.start(next, dice));
    }

    fn record(&mut self, ended: Ended) {
        self.register.end(ended);
        self.has_results = true;
    }

    pub fn next_deadline(&self) -> Time {
        self.processes.values().map(|process| process.ends).fold(self.lease.unwrap_or(Time::NEVER), Time::min)
    }

    pub fn attend(&mut self, dice: &mut Dice) {
        let now = dice.now();
        self.next.hand_back_overdue(now);
        if self.lease.take_if(|until| *until <= now).is_some() {
            self.next.hand_back_overdue(Time::NEVER);
            let doomed =
                self.processes.iter().filter(|(_, own)| stops_with_lease(&own.assignment.stage.rules));
            Vec::from_iter(doomed.map(|(id, _)| *id))
                .into_iter()
                .for_each(|id| self.stop(id, Exit::Lost, dice));
        }
        for (id, process) in Vec::from_iter(self.processes.extract_if(.., |_, process| process.ends <= now)) {
            let Process { assignment, started, exit, .. } = process;
            self.witness.note_exit(id, exit == Exit::SUCCESS);
            let report = Report { exit, usage: Usage { run_time: now - started, ..Usage::default() } };
            if report.exit == Exit::SUCCESS && assignment.stage.output.is_some() {
                self.candidates.insert(id, (assignment, report));
                self.tick_at = now;
            } else {
                self.finish(&assignment, report, dice);
            }
        }
        self.next.take_returned().into_iter().for_each(|id| self.record(Ended::new(id, Exit::Returned)));
    }

    pub fn reports_at(&self) -> Time {
        match self.has_results {
            true => Time::default(),
            false if self.processes.is_empty() && self.candidates.is_empty() => Time::NEVER,
            false => self.tick_at,
        }
    }

    pub fn take_reports(&mut self, now: Time) -> Vec<ToServer> {
        let mut reports = Vec::new();
        if std::mem::take(&mut self.has_results) {
            reports.push(ToServer::Ended(self.register.take_unreported()));
        }
        if self.reports_at() <= now {
            self.tick_at = now + TICK;
            reports.push(ToServer::Candidates(self.candidates.keys().copied().collect()));
            reports.push(ToServer::Samples(self.processes.values().map(|own| own.sample(now)).collect()));
        }
        reports
    }
}

impl Process {
    fn sample(&self, now: Time) -> Sample {
        let (attempt, run_time) = (self.assignment.task.attempt, now - self.started);
        let part = run_time.as_secs_f64() / (self.ends - self.started).as_secs_f64();
        let progress = Progress::try_from(part as f32).ok().map(|part| (part, run_time));
        let signal = Signal { attempt, run_time, cpu_time: run_time, io: Bytes(0), progress };
        Sample { signal, peak_memory: Bytes(0), ports: Vec::new() }
    }
}
