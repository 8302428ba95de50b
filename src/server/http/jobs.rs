//! Reading jobs, and acting on them.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::State;
use ohm_cellstate::{Job, JobId, Rejected, Span, Target, WorkState, require};
use ohm_schedulers::Reason;
use serde::Deserialize;
use tokio::time::Instant;
use utoipa::IntoParams;

use super::problem::{Body, InPath, InQuery};
use super::{Shared, pods};
use crate::api::{Action, JobView, Problem, Scale, Submitted, Until, Why};
use crate::kube::Whereabouts;
use crate::server::access::Caller;
use crate::server::recorder::{Durable, Editor};
use crate::server::targets::{self, Found};
use crate::server::{App, forecasts, views, why};
use crate::store::JobFilter;

const LONGEST_WAIT: Span = Span::from_secs(300);
/// A beaten attempt usually stops at once, so a waiter gives it this long to leave nothing behind.
const AWAIT_LOSERS: Duration = Duration::from_millis(250);
const DEFAULT_LISTED: usize = 100;
const MOST_LISTED: usize = 10_000;

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub struct TargetPath {
    /// A job, a stage or a task: `7`, `7.3`, `7.map` or `7.map.3`. `last` is the caller's latest job.
    pub target: String,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct StatusQuery {
    /// Answer as soon as it gets as far as `until`, or after this long; at most 5 minutes.
    #[param(inline)]
    wait: Option<Span>,
    #[param(inline)]
    #[serde(default)]
    until: Until,
}

/// Show a job, a stage or a task
#[utoipa::path(
    get,
    path = "/v1/jobs/{target}",
    tag = "jobs",
    operation_id = "get_job",
    params(TargetPath, StatusQuery),
    responses((status = OK, body = JobView)),
)]
pub async fn status(
    State(app): Shared,
    caller: Caller,
    InPath(TargetPath { mut target }): InPath<TargetPath>,
    InQuery(query): InQuery<StatusQuery>,
) -> Result<Json<JobView>, Problem> {
    match pods::locate(&app, &target).await? {
        Some(Whereabouts::InCell(place, _)) => target = place,
        Some(Whereabouts::Outside(_, why)) => {
            return Err(Rejected::Conflict(format!("pod {target} is in no job: {}", why.detail)).into());
        }
        None => {}
    }
    let mut deadline = Instant::now() + query.wait.unwrap_or_default().min(LONGEST_WAIT).into();
    loop {
        let (caller, may_wait) = (caller.clone(), Instant::now() < deadline && !app.stopping.is_cancelled());
        let look = move |durable: &mut Durable<'_>| {
            let found = targets::find(&target, &caller.name, durable.state, durable.store)?;
            let (state, tasks) = views::progress(durable.state, &found);
            let has_losers = state.is_final() && found.target.is_whole_job() && found.finished.is_none();
            let is_there =
                state.is_final() && !has_losers || query.until == Until::Placed && tasks.pending == 0;
            Ok(match !may_wait || is_there {
                true => Ok(shown_to(views::job_view(durable, &found)?, &found.job, &caller, durable)),
                // By its id from now on, since `last` may come to mean another job.
                false => Err((found.name(), has_losers, durable.watch(found.job.id))),
            })
        };
        match app.recorder.read(look).await? {
            Ok(view) => return Ok(Json(view)),
            Err((name, has_losers, changed)) => {
                target = name;
                if has_losers {
                    deadline = deadline.min(Instant::now() + AWAIT_LOSERS);
                }
                _ = app.stopping.run_until_cancelled(tokio::time::timeout_at(deadline, changed)).await;
            }
        }
    }
}

/// Commands may hold secrets, and the causes of failures may quote them.
fn shown_to(mut view: JobView, job: &Job, caller: &Caller, durable: &Durable<'_>) -> JobView {
    if !caller.may_read_details(durable.state, job) {
        view.synopsis.clear();
        view.stages.iter_mut().for_each(|stage| stage.command.clear());
        view.attempts.iter_mut().for_each(|attempt| drop_cause(&mut attempt.detail));
    }
    view.shown(durable.store)
}

/// An exit is written as what happened, and after a colon, whatever the node said of it.
pub fn drop_cause(exit: &mut String) {
    exit.truncate(exit.find(':').unwrap_or(exit.len()));
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct ListQuery {
    #[param(inline)]
    state: Option<WorkState>,
    queue: Option<String>,
    /// The last id of one page gives the next.
    #[param(inline)]
    before: Option<JobId>,
    /// 100 by default, and from 1 to 10,000.
    limit: Option<usize>,
}

/// List jobs, newest first
#[utoipa::path(
    get,
    path = "/v1/jobs",
    tag = "jobs",
    operation_id = "list_jobs",
    params(ListQuery),
    responses((status = OK, body = Vec<JobView>)),
)]
pub async fn list(
    State(app): Shared,
    caller: Caller,
    InQuery(query): InQuery<ListQuery>,
) -> Result<Json<Vec<JobView>>, Problem> {
    let ListQuery { state: wanted, queue, before, limit } = query;
    let limit = limit.unwrap_or(DEFAULT_LISTED);
    require!((1..=MOST_LISTED).contains(&limit), "limit", "must be from 1 to {MOST_LISTED}");
    let read = move |durable: &mut Durable<'_>| {
        let state = durable.state;
        let queue_id = queue.as_deref().map(|name| state.layout().leaf(name)).transpose()?;

        let is_listed = |job: &&Job| {
            before.is_none_or(|before| job.id < before) && queue_id.is_none_or(|queue| job.queue == queue)
        };
        let mut jobs: Vec<&Job> = state.jobs().filter(is_listed).collect();
        jobs.retain(|job| {
            wanted.is_none_or(|wanted| views::progress(state, &Found::unfinished(job)).0 == wanted)
        });
        if jobs.len() > limit {
            jobs.select_nth_unstable_by_key(limit, |job| Reverse(job.id));
        }
        let summary =
            |found: Found<'_>| shown_to(views::job_summary(state, &found), &found.job, &caller, durable);
        let mut views: Vec<_> = jobs.into_iter().take(limit).map(Found::unfinished).map(summary).collect();
        if wanted.is_none_or(WorkState::is_final) {
            for past in durable
                .store
                .finished_jobs(&JobFilter { owner: None, queue, state: wanted, before }, limit)?
            {
                views.push(summary(past.into()));
            }
        }
        views.sort_unstable_by_key(|view| Reverse(view.id));
        views.truncate(limit);
        Ok(views)
    };
    app.recorder.read(read).await.map(Json)
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct WhyQuery {
    /// Add when its next tasks should start, if any wait and that can be told.
    #[serde(default)]
    forecast: bool,
}

/// Say why its tasks are where they are
#[utoipa::path(
    get,
    path = "/v1/jobs/{target}/why",
    tag = "jobs",
    operation_id = "explain_job",
    params(TargetPath, WhyQuery),
    responses((status = OK, body = Why)),
)]
pub async fn why(
    State(app): Shared,
    caller: Caller,
    InPath(TargetPath { mut target }): InPath<TargetPath>,
    InQuery(query): InQuery<WhyQuery>,
) -> Result<Json<Why>, Problem> {
    let pod = match pods::locate(&app, &target).await? {
        Some(Whereabouts::InCell(place, state)) => Some((std::mem::replace(&mut target, place), state)),
        Some(Whereabouts::Outside(state, why)) => return Ok(Json(pods::why_outside(target, state, why))),
        None => None,
    };
    let draft = app.recorder.read(move |durable| {
        let found = targets::find(&target, &caller.name, durable.state, durable.store)?;
        Ok((why::draft(durable, &found)?, found.target, caller.may_read_details(durable.state, &found.job)))
    });
    let (draft, target, shows_causes) = draft.await?;
    let mut why = draft.complete(&app).await;
    let failures =
        why.reasons.iter_mut().filter(|entry| matches!(entry.reason, Reason::Failed | Reason::Backoff));
    failures.filter(|_| !shows_causes).for_each(|entry| drop_cause(&mut entry.detail));
    pod.into_iter().for_each(|(pod, state)| pods::narrow(&mut why, pod, state));
    // A forecast's schedulers have not seen how often room comes free, and so would not wait for any near the input.
    // And nothing says when a pod will end.
    let is_foreseeable =
        app.desk.is_none() && why.reasons.iter().all(|entry| entry.reason != Reason::Locality);
    if query.forecast && is_foreseeable && why.reasons.iter().any(|entry| entry.state == WorkState::Pending) {
        // It may have started meanwhile. The reasons stand without a forecast, so no failure here spoils them.
        let still_waiting = move |durable: &Durable<'_>| {
            let found = targets::find_target(target, durable.state, durable.store)?;
            Ok((views::progress(durable.state, &found).1.pending > 0).then_some(target))
        };
        let forecasts = forecasts::run(&app, still_waiting, |_, target| Ok(Vec::from_iter(target))).await;
        why.forecast = forecasts.into_iter().flatten().next();
    }
    Ok(Json(why))
}

/// Cancel a job, a stage or a task
#[utoipa::path(
    post,
    path = "/v1/jobs/{target}/cancel",
    tag = "jobs",
    operation_id = "cancel_job",
    params(TargetPath),
    responses((status = OK, body = JobView)),
)]
pub async fn cancel(
    State(app): Shared,
    caller: Caller,
    InPath(TargetPath { target }): InPath<TargetPath>,
) -> Result<Json<JobView>, Problem> {
    let cancel = |editor: &mut Editor<'_>, target: Target| {
        let archive = editor.store().archive_around(target.job, editor.state(), false)?;
        Ok(editor.cell(|cell| cell.cancel(target, &archive))?)
    };
    act(app, caller, Action::Cancel, target, cancel, view_of).await
}

/// Run again what has failed or was cancelled
#[utoipa::path(
    post,
    path = "/v1/jobs/{target}/retry",
    tag = "jobs",
    operation_id = "retry_job",
    params(TargetPath),
    responses((status = OK, body = Submitted, description = "The jobs that wait again")),
)]
pub async fn retry(
    State(app): Shared,
    caller: Caller,
    InPath(TargetPath { target }): InPath<TargetPath>,
) -> Result<Json<Submitted>, Problem> {
    let users = app.clone();
    let retry = move |editor: &mut Editor<'_>, target: Target| {
        let archive = editor.store().archive_around(target.job, editor.state(), true)?;
        // Their tokens may be long gone.
        let accounts = archive.values().filter_map(|job| job.stages.first()?.spec.shape.account());
        accounts.for_each(|account| users.keyring.note_user(account));
        Ok(editor.cell(|cell| cell.retry(target, &archive))?)
    };
    act(app, caller, Action::Retry, target, retry, |ids, _, _| Ok(Submitted { ids, warnings: Vec::new() }))
        .await
}

/// Change a service's number of tasks
#[utoipa::path(
    post,
    path = "/v1/jobs/{target}/scale",
    tag = "jobs",
    operation_id = "scale_job",
    params(TargetPath),
    request_body = Scale,
    responses((status = OK, body = JobView)),
)]
pub async fn scale(
    State(app): Shared,
    caller: Caller,
    InPath(TargetPath { target }): InPath<TargetPath>,
    body: Body,
) -> Result<Json<JobView>, Problem> {
    let Scale { count } = body.parse()?;
    let scale = move |editor: &mut Editor<'_>, target| Ok(editor.cell(|cell| cell.scale(target, count))?);
    act(app, caller, Action::Scale, target, scale, view_of).await
}

fn view_of((): (), target: Target, durable: &Durable<'_>) -> Result<JobView, Problem> {
    views::job_view(durable, &targets::find_target(target, durable.state, durable.store)?)
}

async fn act<T: Send + 'static, R: Send + 'static>(
    app: Arc<App>,
    caller: Caller,
    action: Action,
    target: String,
    edit: impl FnOnce(&mut Editor<'_>, Target) -> Result<T, Problem> + Send + 'static,
    answer: fn(T, Target, &Durable<'_>) -> Result<R, Problem>,
) -> Result<Json<R>, Problem> {
    let find_and_edit = move |editor: &mut Editor<'_>| {
        let found = targets::find(&target, &caller.name, editor.state(), editor.store())?;
        caller.check_control(editor.state(), &found.job)?;
        let (target, mut subject) = (found.target, format!("job {} of {}", found.name(), found.job.owner));
        let edited = edit(editor, target)?;
        if let Some(job) = editor.state().job(target.job).filter(|_| action == Action::Scale) {
            subject +=
                &format!(" to {}", target.stages(job).map(|id| job.stage(id.stage).spec.count).sum::<u32>());
        }
        caller.record(editor, action, &subject);
        Ok((edited, target))
    };
    app.recorder
        .change(find_and_edit, move |(edited, target), durable| answer(edited, target, durable))
        .await
        .map(Json)
}
