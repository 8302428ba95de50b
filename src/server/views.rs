//! Builds the API's documents from the durable state.

use ohm_cellstate::{
    Attempt, Bound, Exit, Layout, NodeId, QueueId, Stage, StageId, State, TaskCounts, TaskId, TaskIndex,
    TaskPhase, WorkState,
};

use super::backups;
use super::recorder::Durable;
use super::targets::{Found, task_name};
use crate::api::{
    AttemptView, JobView, NodeView, Problem, QueueLoad, QueueView, SetAsideView, StageView, timestamp,
};
use crate::store::{PastAttempt, Store};

pub const ATTEMPTS_SHOWN: usize = 20;
const SYNOPSIS_LENGTH: usize = 30;

pub fn task_state(state: &State, found: &Found<'_>, task: TaskId) -> WorkState {
    let live = state.attempts_of(task.stage_id()).filter(|attempt| attempt.task == task);
    state_of(found.job.stage(task.stage), task.index, live)
}

/// `live` are the task's own attempts.
pub fn state_of<'a>(
    stage: &Stage,
    task: TaskIndex,
    live: impl IntoIterator<Item = &'a Attempt>,
) -> WorkState {
    match stage.phase(task) {
        TaskPhase::Waiting | TaskPhase::Delayed(_) => WorkState::Pending,
        TaskPhase::Aborted(abort) => abort.state(),
        TaskPhase::Placed => match live.into_iter().find(|attempt| attempt.counts()) {
            Some(attempt) if attempt.is_queued => WorkState::Pending,
            Some(_) => WorkState::Running,
            None => WorkState::Succeeded,
        },
    }
}

fn stage_counts(state: &State, found: &Found<'_>, stage: StageId) -> TaskCounts {
    match found.target.task {
        Some(index) => TaskCounts::one(task_state(state, found, stage.task(index))),
        None => found.job.stage(stage.stage).counts(),
    }
}

/// The target's state and counts.
pub fn progress(state: &State, found: &Found<'_>) -> (WorkState, TaskCounts) {
    let mut tasks = TaskCounts::default();
    found.target.stages(&found.job).for_each(|stage| tasks += stage_counts(state, found, stage));
    let has_service = || found.job.stages.iter().any(|stage| stage.spec.rules.is_service());
    let work_state = match (found.target.is_whole_job(), found.finished) {
        (true, Some(_)) => found.job.final_state(),
        (false, Some(_)) if !tasks.state().is_final() => WorkState::Cancelled,
        // Only beaten attempts can be left, and one on a node that is out of touch takes a whole lease to stop.
        (_, None) if found.job.speculates() && !has_service() => tasks.state(),
        // Its last attempt is still stopping, or a task of a gang may yet have to run again.
        (is_whole, None) if tasks.state().is_final() && (is_whole || found.job.gang) => WorkState::Running,
        _ => tasks.state(),
    };
    (work_state, tasks)
}

impl JobView {
    /// Where there is no history, the cell counts every task that has left as a success, however it ended.
    pub fn shown(mut self, store: &Store) -> Self {
        if !store.has_history() {
            self.tasks.succeeded = 0;
            self.stages.retain(|stage| !stage.state.is_final());
            self.stages.iter_mut().for_each(|stage| stage.tasks.succeeded = 0);
        }
        self
    }
}

/// Without stages and attempts, as lists show it.
pub fn job_summary(state: &State, found: &Found<'_>) -> JobView {
    let (job, (work_state, tasks)) = (&found.job, progress(state, found));
    JobView {
        id: job.id,
        target: found.name(),
        state: work_state,
        tasks,
        name: job.name.clone(),
        synopsis: job.stages[0]
            .spec
            .program
            .command
            .iter()
            .flat_map(|word| [' '].into_iter().chain(word.chars()))
            .skip(1)
            .take(SYNOPSIS_LENGTH)
            .collect(),
        owner: job.owner.clone(),
        queue: state.layout().queue(job.queue).name.clone(),
        priority: job.priority,
        deadline: job.deadline.map(timestamp),
        after: job.after.clone(),
        submitted: timestamp(job.submitted),
        finished: found.finished.map(timestamp),
        stages: Vec::new(),
        attempts: Vec::new(),
        backups: Default::default(),
    }
}

pub fn job_view(durable: &Durable<'_>, found: &Found<'_>) -> Result<JobView, Problem> {
    let (state, task) = (durable.state, found.single_task());
    let stage_view = |id: StageId| {
        let (spec, tasks) = (&found.job.stage(id.stage).spec, stage_counts(state, found, id));
        let profile = found.job.stage(id.stage).profile();
        StageView {
            name: spec.name.clone(),
            state: tasks.state(),
            tasks,
            command: spec.program.command.clone(),
            demand: (&spec.shape.demand).into(),
            time_limit_s: spec.rules.time_limit.map(|limit| limit.as_secs_f64()),
            profile,
            profile_is_learned: profile != spec.rules.profile,
        }
    };
    let past =
        task.map(|task| durable.store.attempts_of(task, ATTEMPTS_SHOWN)).transpose()?.unwrap_or_default();
    let live = found.target.stages(&found.job).flat_map(|stage| state.attempts_of(stage));
    let mut live: Vec<_> = live
        .filter(|attempt| !attempt.is_queued && task.is_none_or(|task| attempt.task == task))
        .take(ATTEMPTS_SHOWN)
        .collect();
    live.sort_by_key(|attempt| (attempt.task, attempt.number));
    let past = past.into_iter().map(|attempt| past_attempt_view(found, attempt));
    Ok(JobView {
        stages: found.target.stages(&found.job).map(stage_view).collect(),
        attempts: past
            .chain(live.into_iter().map(|attempt| live_attempt_view(durable, found, attempt)))
            .collect(),
        backups: backups::view(durable, found)?,
        ..job_summary(state, found)
    })
}

pub fn past_attempt_view(found: &Found<'_>, attempt: PastAttempt) -> AttemptView {
    let usage = attempt.report.usage;
    let exit_code = match attempt.report.exit {
        Exit::Code(code) => Some(code),
        Exit::Signal(signal) => Some(128 + signal),
        Exit::OutOfMemory => Some(128 + libc::SIGKILL),
        Exit::TimedOut => Some(124),
        Exit::CannotStart(_) => Some(127),
        Exit::Stopped | Exit::Lost | Exit::Returned | Exit::NodeFault(_) | Exit::Unpublished(_) => None,
    };
    AttemptView {
        task: task_name(&found.job, attempt.task),
        attempt: attempt.number,
        is_backup: attempt.is_backup,
        node: attempt.node,
        scheduler: attempt.scheduler,
        started: timestamp(attempt.started),
        outcome: Some(attempt.outcome),
        exit_code,
        detail: attempt.report.exit.to_string(),
        run_time_s: usage.run_time.as_secs_f64(),
        cpu_time_s: usage.cpu_time.as_secs_f64(),
        peak_memory: usage.peak_memory.0,
        progress: None,
        io_bytes: usage.io.0,
        disk_bytes: usage.disk.0,
        network_bytes: usage.network.0,
        ports: Vec::new(),
    }
}

pub fn live_attempt_view(durable: &Durable<'_>, found: &Found<'_>, attempt: &Attempt) -> AttemptView {
    let sample = durable
        .links
        .of(attempt.charge.node)
        .and_then(|link| link.telemetry.lock().samples.get(&attempt.id).cloned());
    let signal = sample.as_ref().map(|sample| sample.signal);
    AttemptView {
        task: task_name(&found.job, attempt.task),
        attempt: attempt.number,
        is_backup: attempt.is_backup,
        node: durable.state.room().node(attempt.charge.node).spec.name.clone(),
        scheduler: durable.state.layout().scheduler_name(attempt.scheduler).clone(),
        started: timestamp(attempt.since),
        outcome: None,
        exit_code: None,
        detail: match attempt.stop {
            _ if attempt.has_won => "putting its output in place".into(),
            Some(reason) => format!("stopping ({reason})"),
            None => "running".into(),
        },
        run_time_s: (durable.now - attempt.since).as_secs_f64(),
        cpu_time_s: signal.map_or(0.0, |signal| signal.cpu_time.as_secs_f64()),
        peak_memory: sample.as_ref().map_or(0, |sample| sample.peak_memory.0),
        // Rounded, or 0.4 would show the error of its few bits.
        progress: signal
            .and_then(|signal| signal.progress)
            .map(|(part, _)| (part.as_f64() * 1e6).round() / 1e6),
        io_bytes: signal.map_or(0, |signal| signal.io.0),
        disk_bytes: 0,
        network_bytes: 0,
        ports: sample.map(|sample| sample.ports).unwrap_or_default(),
    }
}

pub fn node_view(durable: &Durable<'_>, id: NodeId) -> NodeView {
    let (room, node) = (durable.state.room(), durable.state.room().node(id));
    NodeView {
        name: node.spec.name.clone(),
        state: node.status.state(),
        set_aside: node.status.set_aside.map(|aside| SetAsideView {
            until: timestamp(aside.until),
            cause: <&str>::from(aside.cause).into(),
            detail: aside.cause.to_string(),
        }),
        capacity: (&node.spec.capacity).into(),
        used: (&room.used(id)).into(),
        tasks: durable.state.attempts_on(id).filter(|attempt| !attempt.is_queued).count(),
        load: durable.links.of(id).and_then(|link| link.telemetry.lock().load),
        host: node.spec.host.clone(),
        address: node.spec.address.clone(),
        rack: node.spec.rack.clone(),
        labels: node.spec.labels.clone(),
        taints: node.spec.taints.clone(),
    }
}

pub fn queue_views(layout: &Layout, mut load: impl FnMut(QueueId) -> Option<QueueLoad>) -> Vec<QueueView> {
    let amounts = |bound: &Bound| {
        bound.fixed().iter().map(|(resource, amount)| (resource.to_string(), *amount)).collect()
    };
    let views = layout.queues().map(|(id, queue)| {
        let limit = layout.limit_of(id);
        QueueView {
            name: queue.name.clone(),
            scheduler: queue.scheduler.map(|scheduler| layout.scheduler_name(scheduler).clone()),
            weight: queue.weight.0 as f64 / 1000.0,
            guarantee_percent: queue.guarantee.as_ref().map_or(Some(0.0), Bound::percent),
            limit_percent: limit.percent(),
            guarantee: queue.guarantee.as_ref().map(amounts).unwrap_or_default(),
            limit: amounts(&limit),
            stopped: queue.stopped,
            load: load(id),
        }
    });
    views.collect()
}
