//! The loop that moves virtual time from one thing that happens to the next.

use anyhow::{Error, Result};
use itertools::Itertools;
use ohm_cellstate::{Batch, Cell, Change, Fate, NodeId, Span, State, Time, require};
use ohm_schedulers::{Scheduler, Seating};
use rustc_hash::FxHashSet;

use super::arrivals::Arrivals;
use super::attempts::AttemptLog;
use super::jobs::Jobs;
use super::machines::Machines;
use super::offers::{ALLOCATOR_THINKS, Allocator};
use super::overseer::Overseer;
use super::tally::Tally;
use super::thread::Thread;
use super::troubles::Troubles;
use super::{Observers, Plan, RunResult, Stuck};
use crate::scenario::Architecture;

/// After this long without a change, the schedulers' periodic rounds only renew their holds, and most are skipped.
const SETTLES_IN: Span = Span::from_secs(60);
/// Longer than any of the cell's own timers. With nothing else to come, a cell that stays as it is for so long is stuck.
const STUCK_AFTER: Span = Span::from_secs(400);
/// So is one whose threads have each lost this often in a row, as they can if they think for longer than a hold lasts.
const STUCK_AFTER_COMMITS: usize = 100;
const LATEST: Time = Time(1000 * 365 * 86_400 * 1_000_000);
/// A thread with no work that is further behind than this, and than there are nodes, takes a new copy when it gets some.
const CHANGES_SLEPT_THROUGH: u64 = 4096;
const STEPS_PER_PROGRESS: u64 = 4096;
const SMALLEST_PROGRESS: f64 = 0.01;
const STUCK_JOBS_EXPLAINED: usize = 5;

pub(super) struct Engine<'a> {
    plan: &'a Plan<'a>,
    cell: Cell,
    threads: Vec<Thread>,
    allocator: Option<Allocator>,
    overseer: Option<Overseer>,
    /// The nodes that are set aside as slow.
    aside: FxHashSet<NodeId>,
    arrivals: Arrivals<'a>,
    jobs: Jobs<'a>,
    machines: Machines,
    troubles: Troubles,
    tally: Tally,
    attempts: Option<AttemptLog<'a>>,
    progress: Option<&'a dyn Fn(f64)>,
    reported: f64,
    checks_invariants: bool,
    last_change: Time,
    /// When a job last arrived, or a task started or ended.
    last_progress: Time,
    /// Those since then that lost a claim.
    fruitless_commits: usize,
}

impl<'a> Engine<'a> {
    pub fn new(plan: &'a Plan<'a>, seed: u64, observers: Observers<'a>) -> Result<Self> {
        let mut cell = Cell::open(State::default(), Time::default());
        let seatings = plan.running_lineup()?.install(&mut cell)?;
        let mut machines = Machines::new();
        let troubles = Troubles::new(plan, seed, &mut machines, &mut cell)?;
        cell.seal();
        let thread = |seating: Seating| {
            let limit = plan.round_limit(seating.id.scheduler);
            Thread::new(Scheduler::new(Seating { seed, limit, ..seating }, &cell))
        };
        let threads: Vec<_> = seatings.into_iter().map(thread).collect();
        Ok(Self {
            allocator: (plan.scenario.architecture == Architecture::Offers)
                .then(|| Allocator::new(threads.len())),
            overseer: Overseer::new(plan, seed, &cell),
            aside: FxHashSet::default(),
            arrivals: Arrivals::new(plan, seed)?,
            jobs: Jobs::new(plan),
            tally: Tally::new(plan, seed, troubles.level(&cell)),
            attempts: observers.attempts.map(AttemptLog::new).transpose()?,
            progress: observers.progress,
            reported: 0.0,
            checks_invariants: observers.checks_invariants,
            last_change: Time::default(),
            last_progress: Time::default(),
            plan,
            cell,
            threads,
            machines,
            troubles,
            fruitless_commits: 0,
        })
    }

    pub fn run(mut self) -> Result<RunResult> {
        let until = self.plan.scenario.until;
        let mut steps = 0u64;
        let is_cut_off = loop {
            match self.next_step()? {
                Some(now) if until.is_none_or(|until| now <= until) => self.step(now)?,
                next => break next.is_some(),
            }
            steps += 1;
            if steps.is_multiple_of(STEPS_PER_PROGRESS) {
                self.report_progress(self.part_done());
            }
        };
        self.report_progress(1.0);
        // Services run on, and stuck jobs wait on, to the end that was asked for.
        let end = until.filter(|_| is_cut_off || !self.jobs.live().is_empty()).unwrap_or(self.last_progress);
        let stuck = (!is_cut_off).then(|| self.stuck_jobs());
        self.attempts.map(AttemptLog::finish).transpose()?;
        let result = self.tally.result(self.plan, self.jobs, self.cell.state(), end, stuck);
        Ok(RunResult { speculation: self.machines.gauges.score, ..result })
    }

    /// When something next happens, unless nothing more can.
    fn next_step(&mut self) -> Result<Option<Time>> {
        let arrival = self.arrivals.next_due();
        if arrival.is_none() && self.jobs.live().is_empty() {
            return Ok(None);
        }
        let (commit, alarm) = (self.threads.iter())
            .fold((Time::NEVER, Time::NEVER), |(commit, alarm), thread| {
                (commit.min(thread.commits_at()), alarm.min(thread.alarm()))
            });
        let offer = self.allocator.as_ref().map_or(Time::NEVER, Allocator::next_due);
        let turning_point =
            self.threads.iter().filter_map(|thread| thread.scheduler.next_turning_point()).min();
        let outside = [arrival, turning_point.filter(|due| *due > self.cell.now())]
            .into_iter()
            .flatten()
            .min()
            .unwrap_or(Time::NEVER);
        let outside = outside.min(self.machines.next_due()).min(self.troubles.next_planned());
        let sure = outside.min(commit).min(offer);

        let (now, spell) = (self.cell.now(), self.troubles.next_recurring().min(self.next_pass()));
        let mut alarm = if self.allocator.is_some() { Time::NEVER } else { alarm };
        let quiet_for = now - self.last_change;
        if quiet_for >= SETTLES_IN && commit == Time::NEVER && alarm < sure.min(spell) {
            alarm = alarm.max(now + quiet_for).min(sure).min(spell);
            self.cell.prolong_holds(alarm - now);
        }
        let next = sure.min(spell).min(alarm).min(self.cell.next_deadline().unwrap_or(Time::NEVER));
        let scenario = &self.plan.scenario;
        // A job may be waiting for a node's spell to pass, and hardly any lasts twenty times the mean.
        let longest_spell =
            || scenario.spells.iter().filter_map(|spell| spell.lasts).max().unwrap_or_default().times(20.0);
        let is_stuck = outside == Time::NEVER
            && (sure == Time::NEVER || self.fruitless_commits > STUCK_AFTER_COMMITS * self.threads.len())
            && next > self.last_progress + STUCK_AFTER + longest_spell()
            && (scenario.until.is_none() || spell == Time::NEVER);
        require!(
            is_stuck || next <= LATEST || scenario.until.is_some(),
            "until",
            "is required, since the run would last over 1,000 years"
        );
        Ok((!is_stuck).then_some(next))
    }

    #[inline]
    fn next_pass(&self) -> Time {
        self.overseer
            .as_ref()
            .map_or(Time::NEVER, |overseer| overseer.next_due(&self.machines.gauges, self.cell.now()))
    }

    fn step(&mut self, now: Time) -> Result<()> {
        self.cell.advance(now);
        // A task that ends just as its node fails has ended.
        self.machines.report(&mut self.cell);
        self.troubles.report(&mut self.machines, &mut self.cell)?;
        // So that a job which arrives now finds its parents as they are now.
        self.publish()?;
        while self.arrivals.take_due(now, |job| self.jobs.submit(job, &mut self.cell, &mut self.tally))? {
            self.last_progress = now;
        }
        self.publish()?;

        if let Some(offered) =
            self.allocator.as_mut().and_then(|allocator| allocator.offer(&mut self.threads, &mut self.cell))
        {
            self.publish()?;
            self.threads[offered].decide(
                &self.cell,
                ALLOCATOR_THINKS,
                self.plan,
                &mut self.jobs,
                &mut self.tally,
            );
        }
        self.take_turns(now)?;
        if self.next_pass() == now
            && let Some(overseer) = &mut self.overseer
        {
            overseer.pass(&self.machines.gauges, &mut self.cell);
            self.publish()?;
            self.take_turns(now)?;
        }
        if self.last_change == now {
            self.trim_log();
            self.tally.usage.note(now, self.troubles.level(&self.cell));
        }
        if self.last_progress == now {
            self.tally.usage.book(now);
            self.fruitless_commits = 0;
        }
        if self.checks_invariants {
            self.cell.state().check_invariants().map_err(Error::msg)?;
        }
        Ok(())
    }

    /// Threads take turns, a round each, until all are thinking or asleep.
    #[inline]
    fn take_turns(&mut self, now: Time) -> Result<()> {
        let mut has_acted = true;
        while std::mem::take(&mut has_acted) {
            for at in 0..self.threads.len() {
                if self.allocator.is_none() && self.threads[at].wants_round(now) {
                    self.threads[at].decide(
                        &self.cell,
                        Span::ZERO,
                        self.plan,
                        &mut self.jobs,
                        &mut self.tally,
                    );
                }
                if self.threads[at].commits_at() <= now {
                    self.commit(at)?;
                    has_acted = true;
                }
            }
        }
        Ok(())
    }

    fn commit(&mut self, thread: usize) -> Result<()> {
        let Some(proposal) = self.threads[thread].take_proposal() else { return Ok(()) };
        if let Some(allocator) = &mut self.allocator {
            allocator.release(thread, &mut self.cell);
        }
        let receipt = self.cell.commit(&proposal);
        self.fruitless_commits +=
            usize::from(receipt.verdicts.iter().any(|verdict| !verdict.losses.is_empty()));
        self.tally.note_commit(&proposal, &receipt, &self.jobs);
        self.publish()?;
        self.threads[thread].hear(&proposal, &receipt, &self.cell);
        self.tally.note_incidents(proposal.by.scheduler, self.threads[thread].scheduler.take_incidents());
        Ok(())
    }

    /// Seals what the cell has changed, and carries it out, which may change more.
    fn publish(&mut self) -> Result<()> {
        loop {
            let (batch, news) = self.cell.seal();
            if !news.is_empty() {
                self.threads.iter_mut().for_each(|thread| thread.news.merge(news));
            }
            let Some(batch) = batch else { return Ok(()) };
            self.last_change = batch.at;
            if let Some(attempts) = &mut self.attempts {
                batch.changes.iter().try_for_each(|change| attempts.note(change, self.cell.state()))?;
            }
            if !self.carry_out(&batch) {
                return Ok(());
            }
        }
    }

    /// Says whether it has changed the cell.
    fn carry_out(&mut self, batch: &Batch) -> bool {
        let (now, mut stopping, mut concerns_allocator) = (batch.at, Vec::new(), false);
        for run in batch.changes.chunk_by(Change::is_like) {
            match &run[0] {
                Change::Placed(first) => {
                    self.jobs.start(
                        first.task.stage_id(),
                        run,
                        &self.cell,
                        &mut self.machines,
                        &mut self.tally,
                    );
                    self.last_progress = now;
                }
                Change::Ended(ending) => {
                    if matches!(ending.fate, Fate::Failed | Fate::Cancelled) {
                        self.jobs.note_failure(ending.task.job);
                    }
                    (self.last_progress, concerns_allocator) = (now, true);
                    if !self.machines.gauges.is_empty() {
                        self.end_gauges(run, now);
                    }
                }
                Change::Aborted { stage, .. } => self.jobs.note_failure(stage.job),
                Change::StageOpened(stage) if let Some(job) = self.jobs.get_mut(stage.job) => {
                    _ = job.ready.get_or_insert(now)
                }
                Change::JobFinished(job) => self.jobs.finish(*job, now, &mut self.tally),
                Change::Stopping { attempt, .. } => stopping.push(*attempt),
                Change::Twinned { original, .. } => self.machines.gauges.note_backup(*original),
                Change::NodeSet { node, status, .. } => {
                    self.count_set_aside(*node, status.is_set_aside_as_slow());
                    concerns_allocator = true;
                }
                Change::JobAdded(_) | Change::BackoffEnded(_) => concerns_allocator = true,
                _ => {}
            }
        }
        if let Some(allocator) = self.allocator.as_mut().filter(|_| concerns_allocator) {
            allocator.start_timer(now);
        }
        stopping.iter().for_each(|attempt| self.machines.stop(*attempt, &mut self.cell));
        !stopping.is_empty()
    }

    fn end_gauges(&mut self, run: &[Change], now: Time) {
        for ending in run.iter().filter_map(Change::ending) {
            if let Some(((run_time, bytes), overseer)) =
                self.machines.gauges.end(ending, now).zip(self.overseer.as_mut())
            {
                overseer.note_end(ending, run_time, bytes);
            }
        }
    }

    fn count_set_aside(&mut self, node: NodeId, is_aside: bool) {
        if !is_aside {
            self.aside.remove(&node);
        } else if self.aside.insert(node) {
            let is_sound = !self.machines.is_slowed(node);
            let score = self.machines.gauges.score.get_or_insert_default();
            score.nodes_set_aside += 1;
            score.sound_nodes_set_aside += u64::from(is_sound);
        }
    }

    fn trim_log(&mut self) {
        let (state, threads) = (self.cell.state(), self.threads.iter());
        let bearable = CHANGES_SLEPT_THROUGH.max(state.room().node_slots() as u64);
        let keeps_up = |thread: &&Thread| {
            thread.scheduler.is_waiting() || state.version().since(thread.version()) <= bearable
        };
        let oldest = threads.filter(keeps_up).map(Thread::version).min().unwrap_or(state.version());
        let watched = self.overseer.as_ref().and_then(Overseer::version);
        let watched = watched
            .filter(|seen| !self.machines.gauges.is_empty() || state.version().since(*seen) <= bearable);
        let oldest = oldest.min(watched.unwrap_or(oldest));
        self.cell.drop_changes_before(oldest);
    }

    fn report_progress(&mut self, done: f64) {
        if let Some(advance) =
            self.progress.filter(|_| done - self.reported >= SMALLEST_PROGRESS || done == 1.0)
        {
            advance(done - std::mem::replace(&mut self.reported, done));
        }
    }

    fn part_done(&self) -> f64 {
        let all =
            self.plan.trace.map_or(0, |trace| trace.contents.jobs) + self.plan.scenario.jobs.len() as u64;
        // Half for arriving and half for finishing.
        let by_jobs = (2 * self.tally.jobs() - self.jobs.live().len() as u64) as f64 / (2 * all) as f64;
        let by_time = self.plan.scenario.until.map_or(0.0, |until| self.cell.now().0 as f64 / until.0 as f64);
        if self.plan.scenario.workloads.is_empty() { by_jobs.max(by_time) } else { by_time }
    }

    fn stuck_jobs(&mut self) -> Vec<Stuck> {
        let (state, now) = (self.cell.state(), self.cell.now());
        let waiting = state.jobs().sorted_by_key(|job| job.id).filter_map(|job| {
            let stage = job.stage_ids().find(|stage| job.ready_tasks(stage.stage) > 0)?;
            let why = match self.threads.iter().find(|thread| thread.scheduler.state().job(job.id).is_some())
            {
                Some(thread) if thread.is_asleep() => thread.scheduler.explain(stage, now)?.detail,
                _ if self.allocator.is_some() => "too little room is free for an offer to be made".into(),
                _ => "its scheduler loses every race; it may think for longer than a hold lasts".into(),
            };
            Some(Stuck { job: job.name.clone().unwrap_or_else(|| job.id.to_string().into()), why })
        });
        waiting.take(STUCK_JOBS_EXPLAINED).collect()
    }
}
