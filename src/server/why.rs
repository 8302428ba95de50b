//! `ohm why`: groups a target's tasks by the reason that they are where they are.
//!
//! The cell's own records give most reasons. For tasks that are ready, only their scheduler knows, so it is asked.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use ohm_cellstate::{
    Abort, Attempt, Exit, Fate, Gate, Job, Presence, SchedulerId, Stage, StageId, Target, TaskId, TaskIndex,
    TaskPhase, TaskSet, WorkState,
};
use ohm_schedulers::{Explanation, Reason, explain_unplaceable};
use tokio::sync::oneshot;

use super::App;
use super::recorder::Durable;
use super::targets::{Found, task_name};
use super::{backups, views};
use crate::api::{Problem, Why, WhyEntry};

const SCHEDULER_TIMEOUT: Duration = Duration::from_secs(3);
/// Failed tasks of a stage are explained one by one up to this many, and the rest are counted.
const FAILURES_EXPLAINED: usize = 1000;
const KINDS_OF_FAILURE_SHOWN: usize = 10;

/// An answer in which some entries still wait for their scheduler's word.
pub struct Draft {
    why: Why,
    questions: Vec<(usize, SchedulerId, StageId)>,
    /// The target, if it has running tasks that could get a backup.
    may_straggle: Option<Target>,
}

impl Draft {
    pub async fn complete(mut self, app: &App) -> Why {
        let ask = |(entry, scheduler, stage)| {
            let (sender, receiver) = oneshot::channel();
            app.schedulers.explain(scheduler, stage, |explanation| _ = sender.send(explanation));
            (entry, receiver)
        };
        let deadline = tokio::time::Instant::now() + SCHEDULER_TIMEOUT;
        for (entry, answer) in self.questions.into_iter().map(ask).collect::<Vec<(usize, _)>>() {
            let entry = &mut self.why.reasons[entry];
            match tokio::time::timeout_at(deadline, answer).await {
                Ok(Ok(Some(explanation))) => {
                    (entry.reason, entry.detail) = (explanation.reason, explanation.detail)
                }
                Ok(_) => {}
                Err(_) => entry.detail = "its scheduler does not answer".into(),
            }
        }
        if let Some(target) = self.may_straggle {
            let answer = tokio::time::timeout_at(deadline, backups::stragglers(app, target)).await;
            self.why.stragglers = answer.ok().flatten().unwrap_or_default();
        }
        self.why
    }
}

pub fn draft(durable: &Durable<'_>, found: &Found<'_>) -> Result<Draft, Problem> {
    let (state, tasks) = views::progress(durable.state, found);
    let may_straggle = (tasks.running > 0 && found.job.speculates()).then_some(found.target);
    let why = Why {
        id: Some(found.job.id),
        target: found.name(),
        state,
        reasons: Vec::new(),
        stragglers: Vec::new(),
        backups: backups::view(durable, found)?,
        forecast: None,
    };
    let mut drafter = Drafter { durable, found, draft: Draft { why, questions: Vec::new(), may_straggle } };
    for id in found.target.stages(&found.job) {
        let stage = found.job.stage(id.stage);
        drafter.aborted(id, stage)?;
        drafter.waiting(id, stage);
        drafter.delayed(id, stage)?;
        drafter.placed(id, stage);
    }
    Ok(drafter.draft)
}

struct Drafter<'a> {
    durable: &'a Durable<'a>,
    found: &'a Found<'a>,
    draft: Draft,
}

impl Drafter<'_> {
    fn add(&mut self, first: TaskId, tasks: u32, state: WorkState, reason: Reason, detail: String) {
        self.draft.why.reasons.push(WhyEntry {
            task: task_name(&self.found.job, first),
            tasks: tasks.into(),
            state,
            reason,
            detail,
        });
    }

    /// The first of the target's tasks in a set, and all of them.
    fn among(&self, id: StageId, tasks: &TaskSet) -> Option<(TaskId, TaskSet)> {
        let tasks = tasks.slice(&self.found.target.tasks());
        Some((id.task(tasks.first()?), tasks))
    }

    fn aborted(&mut self, id: StageId, stage: &Stage) -> Result<(), Problem> {
        for (abort, tasks) in stage.aborted() {
            let Some((first, tasks)) = self.among(id, tasks) else { continue };
            let (reason, detail) = match abort {
                Abort::Failed => {
                    self.failed(id, &tasks)?;
                    continue;
                }
                Abort::Unplaceable => (
                    Reason::Unplaceable,
                    format!("no node could hold it: it asks for {}", stage.spec.shape.demand),
                ),
                Abort::Cancelled => (Reason::Cancelled, "it was cancelled".into()),
                Abort::ParentJob(parent) => (
                    Reason::Dependency,
                    format!(
                        "it comes after job {parent}, which did not succeed; `ohm retry {parent}` revives it"
                    ),
                ),
                Abort::ParentStage(parent) => {
                    let parent = &self.found.job.stage(*parent).spec.name;
                    (
                        Reason::Dependency,
                        format!(
                            "it comes after stage {parent}, which did not succeed; `ohm retry {}` revives it",
                            id.job
                        ),
                    )
                }
                Abort::Gang => (Reason::Gang, "another task of its gang failed or was cancelled".into()),
            };
            self.add(first, tasks.len(), abort.state(), reason, detail);
        }
        Ok(())
    }

    fn failed(&mut self, id: StageId, tasks: &TaskSet) -> Result<(), Problem> {
        let mut kinds: Vec<(String, TaskId, u32)> = Vec::new();
        let mut rest = tasks.clone();
        for index in tasks.iter().take(FAILURES_EXPLAINED) {
            let detail = self.last_attempt(id.task(index))?;
            match kinds.iter().position(|(known, ..)| *known == detail) {
                Some(known) => kinds[known].2 += 1,
                None if kinds.len() < KINDS_OF_FAILURE_SHOWN => kinds.push((detail, id.task(index), 1)),
                None => continue,
            }
            rest.remove(index);
        }
        kinds
            .extend(rest.first().map(|first| {
                ("it failed; ask about one task to see how".into(), id.task(first), rest.len())
            }));
        kinds.into_iter().for_each(|(detail, first, count)| {
            self.add(first, count, WorkState::Failed, Reason::Failed, detail)
        });
        Ok(())
    }

    fn last_attempt(&self, task: TaskId) -> Result<String, Problem> {
        let latest = self.durable.store.attempts_of(task, 2)?;
        let Some(last) = latest.iter().rfind(|attempt| attempt.fate != Fate::Undecided) else {
            return Ok("its last attempt is past the history's retention".into());
        };
        let spec = &self.found.job.stage(task.stage).spec;
        let limit = match last.report.exit {
            Exit::TimedOut => spec.rules.time_limit.map(|limit| format!(" of {limit}")),
            Exit::OutOfMemory => Some(format!(" ({})", spec.shape.demand.memory)),
            _ => None,
        };
        Ok(format!(
            "attempt {} on {} {}{}",
            last.number,
            last.node,
            last.report.exit,
            limit.unwrap_or_default()
        ))
    }

    fn waiting(&mut self, id: StageId, stage: &Stage) {
        let Some((first, tasks)) = self.among(id, &stage.waiting) else { return };
        let (job, state) = (&*self.found.job, self.durable.state);
        let (reason, detail) = if !job.is_under_way() && job.awaited.is_empty() && stage.spec.after.is_empty()
        {
            match job.stage_ids().find_map(|id| explain_unplaceable(state, job, id.stage)) {
                Some(detail) => (Reason::Unplaceable, detail),
                None => (Reason::Limit, self.closed_gate()),
            }
        } else if stage.opened.is_none() {
            let jobs = job.awaited.iter().take(10).map(|parent| format!("job {parent}"));
            let parents = stage.spec.after.iter().map(|parent| job.stage(*parent));
            let stages = parents
                .filter(|parent| parent.counts().state() != WorkState::Succeeded)
                .map(|parent| format!("stage {}", parent.spec.name));
            let more = (job.awaited.len() > 10).then(|| format!("{} more jobs", job.awaited.len() - 10));
            let then =
                explain_unplaceable(state, job, id.stage).map(|detail| format!("; and then, {detail}"));
            (
                Reason::Dependency,
                format!(
                    "it waits for {}{}",
                    Vec::from_iter(jobs.chain(more).chain(stages)).join(", "),
                    then.unwrap_or_default()
                ),
            )
        } else if job.ready_tasks(id.stage) == 0 {
            (Reason::Gang, "it waits for the rest of its gang to stop, so that all can start again".into())
        } else {
            let scheduler = state.layout().queue(job.queue).scheduler;
            self.draft
                .questions
                .extend(scheduler.map(|scheduler| (self.draft.why.reasons.len(), scheduler, id)));
            let Explanation { reason, detail } = Explanation::undecided();
            (reason, detail)
        };
        self.add(first, tasks.len(), WorkState::Pending, reason, detail);
    }

    fn closed_gate(&self) -> String {
        let (job, state) = (&*self.found.job, self.durable.state);
        let running = |gate: &Gate| {
            let counts = |other: &&Job| match gate {
                Gate::Queue(id) => state.layout().ancestry(other.queue).any(|(above, _)| above == *id),
                Gate::User(user) => other.owner == *user,
            };
            BTreeSet::from_iter(
                state.jobs().filter(|other| other.is_under_way()).filter(counts).map(|other| other.id),
            )
        };
        let mut gates =
            state.layout().gates(&job.owner, job.queue).map(|(gate, most)| (running(&gate), gate, most));
        let Some((running, gate, most)) = gates.find(|(running, _, most)| running.len() >= *most as usize)
        else {
            return "it waits for its turn under `max_running_jobs`".into();
        };
        let whose = match gate {
            Gate::Queue(id) => format!("queue {:?} is at its", state.layout().queue(id).name),
            Gate::User(user) => format!("user {user:?} is at their"),
        };
        let oldest = running.first().map(|oldest| format!("; the oldest that has a place is job {oldest}"));
        format!("{whose} `max_running_jobs` of {most}{}", oldest.unwrap_or_default())
    }

    fn delayed(&mut self, id: StageId, stage: &Stage) -> Result<(), Problem> {
        if let Some((first, tasks)) = stage.delayed().and_then(|delayed| self.among(id, delayed)) {
            let detail = format!(
                "{}; it restarts in {}",
                self.last_attempt(first)?,
                stage.ready_since(first.index) - self.durable.now
            );
            self.add(first, tasks.len(), WorkState::Pending, Reason::Backoff, detail);
        }
        Ok(())
    }

    fn placed(&mut self, id: StageId, stage: &Stage) {
        let (state, tasks) = (self.durable.state, self.found.target.tasks());
        let is_asked = |attempt: &&Attempt| tasks.contains(&attempt.task.index.0) && state.leads(attempt);
        let mut groups = BTreeMap::new();
        for attempt in state.attempts_of(id).filter(is_asked) {
            let is_in_touch = state.room().node(attempt.charge.node).status.presence == Presence::Connected;
            let (first, count) =
                groups.entry((attempt.is_queued, attempt.stop, is_in_touch)).or_insert((attempt, 0));
            (*first, *count) = (if attempt.task < first.task { attempt } else { *first }, *count + 1);
        }
        let has_live = !groups.is_empty();
        for ((is_queued, stop, is_in_touch), (first, count)) in groups {
            let node = &state.room().node(first.charge.node).spec.name;
            let (work_state, reason, mut detail) = match (is_queued, stop) {
                (true, _) => (
                    WorkState::Pending,
                    Reason::QueuedOnNode,
                    format!("it is queued on {node}, to start when a task of its stage ends there"),
                ),
                (_, Some(cause)) => {
                    (WorkState::Running, Reason::Stopping, format!("it is being stopped on {node} ({cause})"))
                }
                _ => (
                    WorkState::Running,
                    Reason::Running,
                    format!("it has run on {node} for {}", self.durable.now - first.since),
                ),
            };
            if !is_in_touch {
                detail += "; that node is out of touch";
            }
            self.add(first.task, count, work_state, reason, detail);
        }
        let succeeded = match self.found.target.task {
            _ if !self.durable.store.has_history() => 0,
            Some(index) => u32::from(!has_live && stage.phase(index) == TaskPhase::Placed),
            None => stage.succeeded,
        };
        // Worth an entry only where there is nothing else to say.
        if succeeded > 0 && (self.found.target.task.is_some() || succeeded == stage.spec.count) {
            self.add(
                id.task(self.found.target.task.unwrap_or(TaskIndex(0))),
                succeeded,
                WorkState::Succeeded,
                Reason::Succeeded,
                "it succeeded".into(),
            );
        }
    }
}
