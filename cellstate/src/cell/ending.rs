//! The end of an attempt, and what it means for its task.

use smallvec::SmallVec;

use super::{Cell, Timer};
use crate::limits::{MAX_LOSSES, MAX_SPAN};
use crate::state::WARMED_AT_ONCE;
use crate::{
    Attempt, AttemptId, Change, Ending, Exit, Fate, Job, JobId, Misconduct, Outcome, Recurrence, Report,
    Span, StopReason, TaskId, TaskPhase, Usage,
};

/// A service that ran this long was healthy, and its backoff starts again from the shortest.
const HEALTHY_RUN: Span = Span::from_secs(60);

/// How long a node that could not start a task takes no work. Empty as it is, it would attract it all.
const AFTER_FAULT: Span = Span::from_secs(30);

const ALWAYS_TIMED: u32 = 8;
const TIMED_ONE_IN: u32 = 16;

impl Cell {
    /// Calls `end` for each of many results, which is much quicker in a large cell than ending them one by one.
    #[inline]
    pub fn end_each<T>(
        &mut self,
        results: Vec<T>,
        attempt: impl Fn(&T) -> AttemptId,
        mut end: impl FnMut(&mut Self, T),
    ) {
        // Some of the ends finish their jobs too.
        self.expect_changes(results.len() + results.len() / 4);
        let mut results = results.into_iter();
        while results.len() > 0 {
            let mut stages = SmallVec::<[_; WARMED_AT_ONCE]>::new();
            for result in results.as_slice().iter().take(WARMED_AT_ONCE) {
                stages.extend(
                    self.state.attempt(attempt(result)).map(|live| (live.task.stage_id(), live.charge.node)),
                );
            }
            stages.iter().for_each(|(_, node)| self.state.warm_node(*node));
            self.state.warm(stages.into_iter().map(|(stage, _)| stage));
            results.by_ref().take(WARMED_AT_ONCE).for_each(|result| end(self, result));
        }
    }

    /// [`Cell::end`] for attempts that have succeeded with nothing measured. It is quickest with a stage's together, oldest first.
    pub fn end_in_success(&mut self, mut attempts: &[AttemptId]) {
        self.expect_changes(attempts.len() + 1);
        while let [id, others @ ..] = &attempts[self.end_run(attempts)..] {
            self.end(*id, Exit::SUCCESS.into());
            attempts = others;
        }
    }

    /// Ends the first attempts for as long as nothing follows from their success, and says how many.
    /// Nothing does for an untroubled task of a stage that has another attempt to end after it.
    #[inline]
    fn end_run(&mut self, attempts: &[AttemptId]) -> usize {
        let Some(first) = attempts.first().and_then(|id| self.state.attempt(*id)) else { return 0 };
        let (stage, job, earlier) =
            (first.task.stage_id(), &self.state.jobs[&first.task.job], self.unsealed.len());
        if !job.stage(stage.stage).is_untroubled()
            || !self.blame.is_empty()
            || !self.state.attempts.twins.is_empty()
        {
            return 0;
        }
        let is_plain = |attempt: &&Attempt| {
            attempt.task.stage_id() == stage && attempt.stop.is_none() && !attempt.is_queued
        };
        // In order, so that none is ended twice.
        let is_followed =
            |pair: &&[AttemptId]| pair[0] < pair[1] && self.state.attempt(pair[1]).filter(is_plain).is_some();
        let count = if is_plain(&first) { attempts.windows(2).take_while(is_followed).count() } else { 0 };
        let (outcome, fate, account) = (Outcome::Succeeded, Fate::Succeeded, job.account);
        self.unsealed.extend(attempts[..count].iter().map(|id| {
            let Attempt { task, charge, scheduler, .. } = *self.state.attempts.at(id.slot() as u32);
            self.slots.give_back(*id, scheduler);
            Change::Ended(Ending {
                attempt: *id,
                task,
                charge,
                account,
                was_queued: false,
                outcome,
                fate,
                report: None,
            })
        }));
        let run = &self.unsealed[earlier..];
        if !run.is_empty() {
            self.state.apply(run);
            self.news.room_freed = true;
        }
        if self.hands_out_room() {
            self.freed.extend(run.iter().filter_map(Change::ending).map(|ending| ending.charge.node));
        }
        run.len()
    }

    /// An attempt has done its work, and asks to put its output in place. It wins unless its twin was first.
    pub fn declare_winner(&mut self, id: AttemptId) {
        if self.state.attempt(id).is_some_and(|attempt| attempt.counts() && !attempt.has_won) {
            self.emit(Change::Won(id));
            if let Some(twin) = self.state.twin(id) {
                self.stop(twin.id, StopReason::Superseded);
            }
        }
    }

    /// Records how an attempt ended. A repeated or late report finds no attempt and changes nothing.
    #[inline]
    pub fn end(&mut self, id: AttemptId, report: Report) {
        let Some(attempt) = self.state.attempt(id) else { return };
        let Attempt { task, charge, is_queued, scheduler, .. } = *attempt;
        let job = self.job(task.job);
        let twin = self.state.twin(id).filter(|twin| twin.counts()).map(|twin| twin.id);
        let outcome = judge(&report.exit, attempt.stop);
        let fate = self.fate(job, attempt, outcome, twin.is_some());
        let (account, gang, stage) = (job.account, job.gang, job.stage(task.stage));
        let failed_on = stage.record(task.index).failed_on;
        let may_be_last = stage.live.len() == 1 || stage.running == 1 && stage.spec.rules.speculate;
        let timed = if fate == Fate::Succeeded { self.timed(job, attempt, &report) } else { None };
        let is_measured = fate == Fate::Succeeded && report.usage.run_time > Span::ZERO;
        let profiled = if is_measured { self.profiled(job, attempt, &report.usage) } else { None };
        let is_nodes_fault = matches!(report.exit, Exit::NodeFault(_));
        let is_plain = report.exit == Exit::SUCCESS && report.usage == Usage::default();
        let report = (!is_plain).then(|| Box::new(report));

        self.slots.give_back(id, scheduler);
        self.emit(Change::Ended(Ending {
            attempt: id,
            task,
            charge,
            account,
            was_queued: is_queued,
            outcome,
            fate,
            report,
        }));
        match fate {
            Fate::Succeeded => {
                timed.into_iter().for_each(|timed| self.emit(timed));
                profiled.into_iter().for_each(|profiled| self.emit(profiled));
                if let Some(twin) = twin {
                    self.stop(twin, StopReason::Superseded);
                }
                self.note_success(charge.node, failed_on, task.job);
            }
            Fate::Delayed { .. } => {
                let until = self.job(task.job).stage(task.stage).record(task.index).not_before;
                self.timers.insert((until, Timer::Backoff(task)));
            }
            _ => {}
        }
        if is_nodes_fault {
            self.set_aside(charge.node, Misconduct::LaunchFailed, AFTER_FAULT);
        }
        if gang && fate != Fate::Succeeded {
            self.stop_gang(task.job);
        }
        if may_be_last {
            self.review(task.job);
        }
    }

    /// What is to be learnt from a success, if anything still to run could use it. A long stage gives only samples.
    #[inline]
    fn timed(&self, job: &Job, attempt: &Attempt, report: &Report) -> Option<Change> {
        let stage = job.stage(attempt.task.stage);
        let is_sampled = stage.succeeded < ALWAYS_TIMED || stage.succeeded.is_multiple_of(TIMED_ONE_IN);
        let is_of_use = job.name.is_some() || !stage.waiting.is_empty() || stage.spec.rules.speculate;
        if !is_of_use
            || !is_sampled && stage.timing.is_some()
            || stage.spec.rules.estimate.is_some()
            || job.gang && stage.running > 1
        {
            return None;
        }
        // The agent's own measure leaves out the trips to and from the server.
        let took = Some(report.usage.run_time)
            .filter(|time| *time > Span::ZERO)
            .unwrap_or(self.now() - attempt.since);
        let speeds = self.state.room.node(attempt.charge.node).spec.speeds;
        let shown = || report.usage.profile(stage.spec.shape.demand.cpu, speeds);
        let slowness = speeds.slowness(stage.profile().or_else(shown));
        let recurrence = Recurrence::of(job, attempt.task.stage);
        Some(Change::Timed {
            stage: attempt.task.stage_id(),
            recurrence,
            took: took.times(1.0 / slowness).min(MAX_SPAN),
        })
    }

    /// What a success shows of the profile of a stage that states none, unless that is already certain.
    fn profiled(&self, job: &Job, attempt: &Attempt, usage: &Usage) -> Option<Change> {
        let stage = Some(job.stage(attempt.task.stage)).filter(|stage| stage.spec.rules.profile.is_none())?;
        let speeds = self.state.room.node(attempt.charge.node).spec.speeds;
        let shown = usage.profile(stage.spec.shape.demand.cpu, speeds)?;
        (stage.leaning.after(shown) != stage.leaning).then(|| Change::Profiled {
            stage: attempt.task.stage_id(),
            recurrence: Recurrence::of(job, attempt.task.stage),
            shown,
        })
    }

    #[inline]
    fn fate(&self, job: &Job, attempt: &Attempt, outcome: Outcome, has_twin: bool) -> Fate {
        let stage = job.stage(attempt.task.stage);
        let (rules, record) = (&stage.spec.rules, stage.record(attempt.task.index));
        match outcome {
            Outcome::Succeeded if !rules.is_service() => Fate::Succeeded,
            Outcome::Superseded => Fate::Undecided,
            _ if has_twin => Fate::Undecided,
            _ if attempt.task.index.0 >= stage.spec.count => Fate::Dropped,
            _ if attempt.stop == Some(StopReason::Cancelled) => Fate::Cancelled,
            Outcome::Succeeded | Outcome::Failed if rules.is_service() => {
                let before = if self.now() - attempt.since >= HEALTHY_RUN { 0 } else { record.failures };
                Fate::Delayed { short_runs: (before + 1).try_into().unwrap_or(u8::MAX) }
            }
            Outcome::Failed if record.failures.max(job.gang_failures) >= rules.retries => Fate::Failed,
            Outcome::Lost if record.losses >= MAX_LOSSES && !rules.is_service() => Fate::Failed,
            _ => Fate::Requeued,
        }
    }

    /// Asks for an attempt to be stopped. It keeps its room until its end is reported.
    pub(super) fn stop(&mut self, id: AttemptId, reason: StopReason) {
        if self.state.attempt(id).is_some_and(|attempt| attempt.stop < Some(reason)) {
            self.emit(Change::Stopping { attempt: id, reason });
        }
    }

    /// Stops the attempt, and with it the rest of its gang.
    pub(super) fn stop_with_gang(&mut self, id: AttemptId, reason: StopReason) {
        let Some(attempt) = self.state.attempt(id) else { return };
        let (job, was_stopping) = (attempt.task.job, attempt.stop.is_some());
        self.stop(id, reason);
        if self.job(job).gang && !was_stopping {
            self.stop_gang(job);
        }
    }

    fn stop_gang(&mut self, job: JobId) {
        let reason = StopReason::GangBroken;
        let members = || self.job(job).stage_ids().flat_map(|stage| self.state.attempts_of(stage));
        // A gang is stopped all at once, so two members that are stopping mean that the rest are too.
        if members().take(2).filter(|member| member.stop >= Some(reason)).count() < 2 {
            for id in Vec::from_iter(members().map(|member| member.id)) {
                self.stop(id, reason);
            }
        }
    }

    pub(super) fn end_backoff(&mut self, task: TaskId) {
        let phase = self.state.stage(task.stage_id()).map(|stage| stage.phase(task.index));
        if matches!(phase, Some(TaskPhase::Delayed(until)) if until <= self.now()) {
            self.emit(Change::BackoffEnded(task));
        }
    }
}

/// A success counts even if a stop was on its way: the work is done, and must not be done again.
#[inline]
fn judge(exit: &Exit, stop: Option<StopReason>) -> Outcome {
    match (exit, stop) {
        (_, Some(StopReason::Superseded)) => Outcome::Superseded,
        (Exit::Code(0), _) => Outcome::Succeeded,
        (Exit::Returned, _) => Outcome::Returned,
        (_, Some(StopReason::Cancelled | StopReason::ScaledDown)) => Outcome::Cancelled,
        (_, Some(StopReason::Evicted | StopReason::Drained | StopReason::GangBroken)) => Outcome::Evicted,
        (Exit::Lost | Exit::Stopped | Exit::NodeFault(_), _) => Outcome::Lost,
        _ => Outcome::Failed,
    }
}
