//! All the attempts of a node: obeys orders, reaps, enforces the lease, and decides when to report.

use std::cell::LazyCell;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use ohm_cellstate::{AttemptId, Exit, OnDisconnect, Report, Span, Time};
use rustc_hash::FxHashMap;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::process::Pid;

use super::FIRST_PIPE;
use super::cgroup::Cgroups;
use super::command::{Command, Defaults, Ports, TaskFault};
use super::identity::act_as;
use super::journal::Journal;
use super::output::{self, Finished, Outputs};
use super::process::Process;
use super::progress::ProgressDir;
use super::sys::{self, Spawner};
use super::traffic::{self, Connections, Traffic};
use super::tree::{self, OwnChildren, OwnIo};
use crate::agent::accounts::Accounts;
use crate::agent::logs::{self, LARGEST_WRITE};
use crate::agent::next_tasks::{Assignment, NextTasks};
use crate::agent::wire::{Machine, boot_clock};
use crate::protocol::{Ended, Inventory, Order, Stream, ToServer};

/// How often memory limits and the queue are checked.
const TICK: Span = Span::from_millis(100);
/// Every this many ticks, all tasks are measured and their samples sent.
const TICKS_PER_SAMPLE: u64 = 10;
/// A result whose room is in use again is in no hurry, and waits this long for others to share its journey.
const REPORT_DELAY: Span = Span::from_millis(10);
/// An answer is lost with its connection, and is of no use after the lease has lapsed.
const ASK_AGAIN: Span = Span::from_secs(1);

pub struct Supervisor {
    poller: OwnedFd,
    spawner: Spawner,
    children: OwnChildren,
    io: OwnIo,
    progress: ProgressDir,
    cgroups: Option<Cgroups>,
    journal: Journal,
    defaults: Defaults,
    machine: Machine,
    accounts: Accounts,
    ports: Ports,
    log_dir: PathBuf,
    buffer: Box<[u8; LARGEST_WRITE]>,
    kill_grace: Span,
    /// `None` once it has lapsed.
    lease: Option<Time>,

    /// By the number in their pipes' `epoll` tokens, which is never used again.
    processes: FxHashMap<u64, Process>,
    started: u64,
    by_attempt: FxHashMap<AttemptId, u64>,
    by_root: FxHashMap<Pid, u64>,
    /// Those whose root has ended.
    ending: Vec<u64>,
    /// The pipes that are not being read, until their reader has caught up.
    paused: Vec<(u64, Stream)>,
    next: NextTasks,
    outputs: Outputs,

    /// When to ask, or ask again, whether the candidates have won.
    ask_at: Time,
    report_at: Time,
    /// When some process next needs attention.
    attend_at: Time,
    tick_at: Time,
    ticks: u64,
    traffic: Traffic,
}

fn token(key: u64, stream: Stream) -> EventData {
    EventData::new_u64(FIRST_PIPE + 2 * key + stream as u64)
}

impl Supervisor {
    pub fn open(dir: &Path, poller: OwnedFd) -> Result<Self> {
        let cgroups = Cgroups::take_delegated().context("cannot set up the delegated cgroup")?;
        let (machine, processes, by_attempt, by_root, ending, next) = Default::default();
        let (mut journal, defaults) = (Journal::open(dir)?, Defaults::new(dir));
        let lost = journal.register.inventory().live;
        // Only their roots died with the last keeper, and the server will start them again once it hears.
        tree::kill_marked(&lost.iter().map(|attempt| defaults.marker(*attempt)).collect());
        journal.output_dirs().for_each(|(dir, account)| output::remove_as(account, dir));
        lost.into_iter().for_each(|attempt| journal.end(Ended::new(attempt, Exit::Lost)));
        Ok(Self {
            poller,
            spawner: Spawner::new()?,
            children: OwnChildren::open()
                .context("cannot list child processes; the kernel needs CONFIG_PROC_CHILDREN")?,
            io: OwnIo::open(),
            progress: ProgressDir::create(dir).context("cannot make a directory for progress")?,
            cgroups,
            journal,
            defaults,
            machine,
            accounts: Accounts::new(),
            ports: Ports::new(),
            log_dir: logs::dir_in(dir),
            buffer: Box::new([0; LARGEST_WRITE]),
            kill_grace: Span::ZERO,
            lease: None,
            processes,
            started: 0,
            by_attempt,
            by_root,
            ending,
            paused: Vec::new(),
            next,
            outputs: Outputs::new()?,
            ask_at: Time::NEVER,
            report_at: Time::NEVER,
            attend_at: Time::NEVER,
            tick_at: Time::default(),
            ticks: 0,
            traffic: Traffic::default(),
        })
    }

    pub fn close(self) -> Result<()> {
        self.journal.close()
    }

    pub fn is_idle(&self) -> bool {
        self.processes.is_empty() && self.outputs.is_empty()
    }

    /// Readable when [`Supervisor::finish_settled`] is due.
    pub fn outputs(&self) -> impl AsFd {
        &self.outputs
    }

    /// Ticks also bound how late a lapsed lease is noticed after a suspend, which stops `epoll`'s own clock.
    pub fn next_deadline(&self) -> Time {
        if self.is_idle() {
            self.report_at
        } else {
            let lease = self.lease.unwrap_or(Time::NEVER);
            self.report_at.min(self.attend_at).min(self.tick_at).min(self.ask_at).min(lease)
        }
    }

    pub fn attach(&mut self, machine: Machine, kill_grace: Span) -> Inventory {
        (self.machine, self.kill_grace) = (machine, kill_grace);
        self.journal.register.report_all()
    }

    pub fn set_accounts(&mut self, accounts: Accounts) {
        self.accounts = accounts;
    }

    pub fn renew(&mut self, until: Time) {
        // The server may already have given up on a lease that lapsed unnoticed, so that must be acted on first.
        self.enforce_lease(boot_clock());
        self.lease = Some(until);
    }

    pub fn obey(&mut self, order: Order) -> Result<()> {
        let now = boot_clock();
        self.enforce_lease(now);
        match order {
            Order::Launch(stage, mut tasks) => {
                tasks.retain(|task| self.journal.accept(task.attempt));
                let unrecorded =
                    self.journal.write().err().map(|error| Exit::NodeFault(format!("{error:#}").into()));
                let refusal = unrecorded.or(self.lease.is_none().then_some(Exit::Returned));
                for task in tasks {
                    if let Some(exit) = &refusal {
                        self.record(Ended::new(task.attempt, exit.clone()), now);
                    } else if let Some(assignment) =
                        self.next.accept(Assignment { stage: stage.clone(), task }, now)
                    {
                        self.start(assignment);
                    }
                }
            }
            Order::Stop(id) if let Some(key) = self.by_attempt.get(&id) => {
                self.processes.get_mut(key).expect("it is indexed").stop(Exit::Stopped, now, self.kill_grace);
                self.attend_at = now;
            }
            Order::Stop(id) | Order::Withdraw(id) => self.next.withdraw(id),
            // Once the lease has lapsed, the cell may have given the task to another attempt since it answered.
            Order::Publish(id) if self.lease.is_some() => self.outputs.decide(id, Exit::SUCCESS),
            Order::Publish(_) => {}
            Order::Discard(id) => self.outputs.decide(id, Exit::Stopped),
            Order::Pace(job) => {
                let processes =
                    self.processes.values_mut().filter(|process| process.assignment.stage.id.job == job);
                processes.for_each(|process| process.pace(now));
            }
            Order::Consumed(id, offsets) => {
                let process = self.by_attempt.get(&id).and_then(|key| self.processes.get_mut(key));
                process.into_iter().for_each(|process| process.note_consumed(offsets));
            }
            Order::Forget(ids) => ids.into_iter().for_each(|id| self.journal.forget(id)),
        }
        Ok(())
    }

    fn start(&mut self, assignment: Assignment) {
        let now = boot_clock();
        let ports = self.ports.take(assignment.stage.ports);
        let started = ports.and_then(|ports| {
            self.spawn(&assignment, ports.clone(), now).inspect_err(|_| self.ports.give_back(&ports))
        });
        if let Err(error) = started {
            let exit = if error.is::<TaskFault>() { Exit::CannotStart } else { Exit::NodeFault };
            self.finish(&assignment, exit(format!("{error:#}").into()).into(), now);
        }
    }

    fn spawn(&mut self, assignment: &Assignment, ports: Vec<u16>, now: Time) -> Result<()> {
        let Assignment { stage, task } = assignment;
        let missing = |name| TaskFault(format!("the node no longer has the Unix account {name:?}"));
        let account =
            stage.account.as_ref().map(|name| self.accounts.get(name).cloned().ok_or_else(|| missing(name)));
        let account = account.transpose()?;
        let progress = match &account {
            Some(account) => self
                .progress
                .file_of(account, task.attempt)
                .context("cannot make a directory for progress")?,
            None => self.progress.file(task.attempt),
        };
        let compose = || {
            Command::new(assignment, account.clone(), &self.machine, &self.defaults, &ports, &progress.path)
        };
        let mut command = act_as(account.as_deref(), compose).context("cannot switch to its account")??;
        let cgroups = self.cgroups.as_ref().filter(|_| stage.memory.0 > 0);
        let cgroup = cgroups
            .map(|cgroups| cgroups.create(task.attempt, stage.memory))
            .transpose()
            .context("cannot make its cgroup")?;
        if let Some(dir) = &command.output {
            self.journal.note_output_dir(task.attempt, dir.path(), account.clone());
            self.journal.write()?;
            act_as(account.as_deref(), || command.make_output_dir())??;
        }
        let mut process =
            Process::start(&mut self.spawner, assignment, &command, cgroup, ports, progress, now)
                .inspect_err(|_| {
                    command.output.iter().for_each(|dir| output::remove_as(account.as_deref(), &dir.path()))
                })?;
        self.started += 1;
        let watch = |stream| {
            epoll::add(&self.poller, process.reader(stream), token(self.started, stream), EventFlags::IN)
        };
        let watched = Stream::BOTH.into_iter().try_for_each(watch);
        if let Err(error) = watched {
            process.stop(
                Exit::NodeFault(format!("cannot watch its output: {error}").into()),
                now,
                Span::ZERO,
            );
        }
        if !process.ports.is_empty() {
            // So that its ports can be seen at the next tick.
            self.ticks = 0;
        }
        self.attend_at = self.attend_at.min(process.attend(now, self.kill_grace));
        self.by_attempt.insert(task.attempt, self.started);
        self.by_root.insert(process.root, self.started);
        self.processes.insert(self.started, process);
        Ok(())
    }

    pub fn drain_pipe(&mut self, event: u64) -> Result<()> {
        let (key, stream) = ((event - FIRST_PIPE) / 2, Stream::BOTH[(event - FIRST_PIPE) as usize % 2]);
        let Some(process) = self.processes.get_mut(&key) else { return Ok(()) };
        process.drain(stream, &mut self.buffer, &self.log_dir);
        if process.must_pause(stream, boot_clock()) {
            epoll::modify(&self.poller, process.reader(stream), token(key, stream), EventFlags::empty())?;
            self.paused.push((key, stream));
        }
        Ok(())
    }

    fn resume_pipes(&mut self, now: Time) -> Result<()> {
        let must_wait = |(key, stream): &(u64, Stream)| {
            self.processes.get(key).is_some_and(|process| process.must_pause(*stream, now))
        };
        for (key, stream) in self.paused.extract_if(.., |pipe| !must_wait(pipe)) {
            if let Some(process) = self.processes.get(&key) {
                epoll::modify(&self.poller, process.reader(stream), token(key, stream), EventFlags::IN)?;
            }
        }
        Ok(())
    }

    /// An attempt ends only when its root and everything that it started have.
    pub fn reap(&mut self) -> Result<()> {
        // So far it is the keeper's own.
        self.io.take();
        while let Some(reaped) = sys::reap_any() {
            let (io, root_of) = (self.io.take(), self.by_root.remove(&reaped.pid));
            self.ending.extend(root_of);
            let inherited = sys::own_peak_memory();
            for key in &self.ending {
                let process = self.processes.get_mut(key).expect("it is indexed");
                if root_of == Some(*key) || process.strays.contains(&reaped.pid) {
                    process.note_reaped(&reaped, io, inherited);
                }
            }
        }
        if self.ending.is_empty() {
            return Ok(());
        }
        let now = boot_clock();
        self.adopt_strays(now)?;
        self.enforce_lease(now);
        for key in self.ending.extract_if(.., |key| self.processes[key].strays.is_empty()).collect::<Vec<_>>()
        {
            let mut process = self.processes.remove(&key).expect("it is indexed");
            let report = process.report(now, &mut self.buffer, &self.log_dir);
            self.by_attempt.remove(&process.assignment.task.attempt);
            self.ports.give_back(&process.ports);
            match process.output {
                Some(dir) => {
                    self.outputs.add(Finished { assignment: process.assignment, report, dir });
                    self.ask_at = now;
                }
                None => self.finish(&process.assignment, report, now),
            }
        }
        Ok(())
    }

    /// Ends the attempts whose output directories are now in place, or gone.
    pub fn finish_settled(&mut self) {
        let now = boot_clock();
        self.enforce_lease(now);
        for Finished { assignment, report, .. } in self.outputs.take_settled() {
            self.finish(&assignment, report, now);
        }
    }

    /// A root keeps its orphans while it lives, so a child of the keeper that is no root belongs to an ending task.
    fn adopt_strays(&mut self, now: Time) -> Result<()> {
        for stray in self.children.list()?.into_iter().filter(|child| !self.by_root.contains_key(child)) {
            let session = rustix::process::getsid(Some(stray)).ok();
            let is_known = self.ending.iter().any(|key| self.processes[key].strays.contains(&stray));
            // Its root has ended too, since the reaping above, and it is dealt with in that one's turn.
            let is_early = session.is_some_and(|session| self.by_root.contains_key(&session));
            if is_known || is_early {
                continue;
            }
            // One that has left its session could be any ending task's, so they all wait for it.
            let owner = self.ending.iter().find(|key| Some(self.processes[key].root) == session).copied();
            for key in self.ending.iter().filter(|key| owner.is_none_or(|owner| owner == **key)) {
                self.processes.get_mut(key).expect("it is indexed").adopt(stray, now, self.kill_grace);
            }
            self.attend_at = now;
        }
        Ok(())
    }

    fn finish(&mut self, assignment: &Assignment, report: Report, now: Time) {
        let next = self.next.succeed(assignment, &report.exit);
        let successor = next.as_ref().map(|next| next.task.attempt);
        self.record(Ended { attempt: assignment.task.attempt, report, successor }, now);
        if let Some(next) = next {
            // Starting it takes a while, in which the result should not be lost. A failure is logged in `attend`.
            _ = self.journal.write();
            self.start(next);
        }
    }

    fn record(&mut self, ended: Ended, now: Time) {
        let can_wait = ended.successor.is_some() && !self.next.is_empty();
        self.report_at = self.report_at.min(if can_wait { now + REPORT_DELAY } else { now });
        self.journal.end(ended);
    }

    fn enforce_lease(&mut self, now: Time) {
        if self.lease.take_if(|until| *until <= now).is_some() {
            self.abandon(now, |process| {
                let rules = &process.assignment.stage.rules;
                !rules.is_service() && rules.on_disconnect == OnDisconnect::Stop
            });
        }
    }

    pub fn stop_everything(&mut self) {
        self.lease = None;
        self.abandon(boot_clock(), |_| true);
        self.outputs.candidates().into_iter().for_each(|id| self.outputs.decide(id, Exit::Lost));
    }

    fn abandon(&mut self, now: Time, must_stop: impl Fn(&Process) -> bool) {
        self.next.hand_back_overdue(Time::NEVER);
        for process in self.processes.values_mut().filter(|process| must_stop(process)) {
            process.stop(Exit::Lost, now, self.kill_grace);
        }
        self.attend_at = now;
    }

    /// Does what has fallen due, and returns what the server should now be told.
    pub fn attend(&mut self) -> Result<Vec<ToServer>> {
        let (now, mut reports) = (boot_clock(), Vec::new());
        self.enforce_lease(now);
        if self.tick_at <= now {
            reports.extend(self.tick(now));
        }
        if self.attend_at <= now {
            self.attend_at = self
                .processes
                .values_mut()
                .map(|process| process.attend(now, self.kill_grace))
                .min()
                .unwrap_or(Time::NEVER);
        }
        self.resume_pipes(now)?;
        self.next.take_returned().into_iter().for_each(|id| self.record(Ended::new(id, Exit::Returned), now));
        // On a full disk the results are still in memory, and the server is told all the same.
        _ = self.journal.write().inspect_err(|error| tracing::error!("{error:#}"));
        if self.report_at <= now {
            self.report_at = Time::NEVER;
            reports.push(ToServer::Ended(self.journal.register.take_unreported()));
        }
        if self.ask_at <= now {
            let candidates = Some(self.outputs.candidates()).filter(|candidates| !candidates.is_empty());
            self.ask_at = if candidates.is_some() { now + ASK_AGAIN } else { Time::NEVER };
            reports.extend(candidates.map(ToServer::Candidates));
        }
        Ok(reports)
    }

    fn tick(&mut self, now: Time) -> Option<ToServer> {
        let samples_all = self.ticks.is_multiple_of(TICKS_PER_SAMPLE);
        self.next.hand_back_overdue(now);
        let mut samples = Vec::new();
        for process in self.processes.values_mut() {
            if samples_all {
                samples.push(process.sample(now));
            } else if process.needs_watching() {
                process.measure(now);
            }
        }
        if let Some(moved) = self.traffic.take(now) {
            let connections: LazyCell<_> = LazyCell::new(Connections::read);
            let most = self.processes.values_mut().map(|process| (process.most_moved(&connections), process));
            traffic::divide(moved, most.collect()).for_each(|(part, process)| process.note_traffic(part));
        }
        // With very many processes, measuring takes a bounded part of the keeper's time.
        let took = boot_clock() - now;
        (self.tick_at, self.attend_at) = (now + TICK.max(Span(took.0 * 10)), now);
        self.ticks += 1;
        (!samples.is_empty()).then_some(ToServer::Samples(samples))
    }
}
