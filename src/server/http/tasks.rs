//! A job's tasks with their attempts, a page at a time.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use axum::Json;
use axum::extract::State;
use jiff::Timestamp;
use ohm_cellstate::{Attempt, StageId, TaskIndex, WorkState, require};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use super::jobs::drop_cause;
use super::problem::{InPath, InQuery};
use super::{Routes, Shared};
use crate::api::{AttemptView, Problem, timestamp};
use crate::server::access::Caller;
use crate::server::recorder::Durable;
use crate::server::targets::{self, Found, task_name};
use crate::server::views;

const DEFAULT_LISTED: usize = 50;
const MOST_LISTED: usize = 500;

pub fn readers() -> Routes {
    Routes::default().routes(routes!(tasks))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct TaskQuery {
    #[param(inline)]
    state: Option<Wanted>,
    /// How many tasks are passed over, whatever their state. `next` gives that for the next page.
    from: Option<u64>,
    limit: Option<usize>,
}

/// The states whose tasks the cell keeps track of. All others have succeeded.
#[derive(Clone, Copy, PartialEq, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum Wanted {
    Pending,
    Running,
    Failed,
    Cancelled,
}

impl From<Wanted> for WorkState {
    fn from(wanted: Wanted) -> Self {
        match wanted {
            Wanted::Pending => Self::Pending,
            Wanted::Running => Self::Running,
            Wanted::Failed => Self::Failed,
            Wanted::Cancelled => Self::Cancelled,
        }
    }
}

#[derive(Serialize, ToSchema)]
struct TaskPage {
    tasks: Vec<TaskView>,
    /// Null on the last page.
    next: Option<u64>,
    /// The caller may cancel and retry them, and read their logs.
    may_control: bool,
}

#[derive(Serialize, ToSchema)]
struct TaskView {
    task: String,
    state: WorkState,
    /// The latest 20 that have ended, and those that run.
    attempts: Vec<TimedAttempt>,
}

#[derive(Serialize, ToSchema)]
struct TimedAttempt {
    #[serde(flatten)]
    attempt: AttemptView,
    #[schema(value_type = Option<String>, format = DateTime)]
    ended: Option<Timestamp>,
}

/// The tasks of a job or a stage, in order, with their attempts
#[utoipa::path(
    get,
    operation_id = "list_tasks",
    tag = "jobs",
    path = "/v1/jobs/{target}/tasks",
    params(("target" = String, Path), TaskQuery),
    responses((status = OK, description = "A page of them", body = TaskPage))
)]
async fn tasks(
    State(app): Shared,
    caller: Caller,
    InPath(target): InPath<String>,
    InQuery(query): InQuery<TaskQuery>,
) -> Result<Json<TaskPage>, Problem> {
    let (limit, wanted) = (query.limit.unwrap_or(DEFAULT_LISTED), query.state.map(WorkState::from));
    require!((1..=MOST_LISTED).contains(&limit), "limit", "must be from 1 to {MOST_LISTED}");
    let is_kubernetes = app.desk.is_some();
    let read = move |durable: &mut Durable<'_>| {
        let found = targets::find(&target, &caller.name, durable.state, durable.store)?;
        let may_read_details = caller.may_read_details(durable.state, &found.job);
        let may_control = !is_kubernetes && may_read_details;
        let mut page = TaskPage { tasks: Vec::new(), next: None, may_control };
        let (lister, mut passed) = (Lister { durable, found: &found, may_read_details }, 0);
        for id in found.target.stages(&found.job) {
            let (count, asked) = (found.job.stage(id.stage).spec.count, found.target.tasks());
            let start = query.from.unwrap_or(0).saturating_sub(passed).min(count.into()) as u32;
            let room = limit - page.tasks.len();
            let mut chosen =
                lister.choose(id, start.max(asked.start)..count.min(asked.end), wanted, room + 1);
            page.next = chosen.get(room).map(|index| passed + u64::from(index.0));
            chosen.truncate(room);
            page.tasks.extend(lister.describe(id, &chosen)?);
            if page.next.is_some() {
                break;
            }
            passed += u64::from(count);
        }
        Ok(page)
    };
    app.recorder.read(read).await.map(Json)
}

struct Lister<'a> {
    durable: &'a Durable<'a>,
    found: &'a Found<'a>,
    may_read_details: bool,
}

impl Lister<'_> {
    /// The first tasks of a range that are in the wanted state.
    fn choose(
        &self,
        id: StageId,
        range: Range<u32>,
        wanted: Option<WorkState>,
        most: usize,
    ) -> Vec<TaskIndex> {
        // Where there is no history, nothing is known of a task that has ended.
        if range.is_empty() || wanted.is_none() && self.durable.store.has_history() {
            return range.take(most).map(TaskIndex).collect();
        }
        let is_wanted = |state: WorkState| wanted.map_or(!state.is_final(), |wanted| wanted == state);
        let stage = self.found.job.stage(id.stage);
        let pending =
            stage.delayed().into_iter().chain([&stage.waiting]).map(|set| (WorkState::Pending, set));
        let sets = pending.chain(stage.aborted().iter().map(|(abort, set)| (abort.state(), set)));
        let mut first = BTreeSet::new();
        for (_, set) in sets.filter(|(state, _)| is_wanted(*state)) {
            first.extend(set.slice(&range).iter().take(most));
        }
        for attempt in self.durable.state.attempts_of(id) {
            let index = attempt.task.index;
            let is_early = first.len() < most || first.last().is_some_and(|last| index < *last);
            if is_early
                && range.contains(&index.0)
                && is_wanted(views::state_of(stage, index, [attempt]))
                && first.insert(index)
                && first.len() > most
            {
                first.pop_last();
            }
        }
        first.into_iter().take(most).collect()
    }

    /// `indexes` are in order.
    fn describe(&self, id: StageId, indexes: &[TaskIndex]) -> Result<Vec<TaskView>, Problem> {
        let Self { durable, found, may_read_details } = *self;
        let (Some(first), Some(last)) = (indexes.first(), indexes.last()) else { return Ok(Vec::new()) };
        let mut live = BTreeMap::from_iter(indexes.iter().map(|index| (*index, Vec::<&Attempt>::new())));
        for attempt in durable.state.attempts_of(id).filter(|own| (first..=last).contains(&&own.task.index)) {
            live.entry(attempt.task.index).and_modify(|own| own.push(attempt));
        }
        let view = |(index, live): (TaskIndex, Vec<&Attempt>)| {
            let past = durable.store.attempts_of(id.task(index), views::ATTEMPTS_SHOWN)?;
            let past = past.into_iter().map(|past| TimedAttempt {
                ended: Some(timestamp(past.ended)),
                attempt: views::past_attempt_view(found, past),
            });
            let running = live.iter().filter(|attempt| !attempt.is_queued).map(|attempt| TimedAttempt {
                ended: None,
                attempt: views::live_attempt_view(durable, found, attempt),
            });
            let mut attempts = Vec::from_iter(past.chain(running));
            attempts.sort_by_key(|own| own.attempt.attempt);
            attempts
                .iter_mut()
                .filter(|_| !may_read_details)
                .for_each(|own| drop_cause(&mut own.attempt.detail));
            let state = views::state_of(found.job.stage(id.stage), index, live);
            Ok(TaskView { task: task_name(&found.job, id.task(index)), state, attempts })
        };
        live.into_iter().map(view).collect()
    }
}
