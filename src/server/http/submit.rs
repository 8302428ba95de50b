//! Submitting jobs.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use ohm_cellstate::limits::MAX_NAME_BYTES;
use ohm_cellstate::{
    Bytes, Cell, Invalid, JobId, JobRequest, JobSpec, Name, Parent, StageId, Target, require, validate_jobs,
};
use ohm_schedulers::explain_unplaceable;
use rustc_hash::FxHashMap;

use super::Shared;
use super::problem::Body;
use crate::api::{Action, DryRun, IDEMPOTENCY_KEY, Problem, Submission, Submitted, SubmittedOne};
use crate::server::access::Caller;
use crate::server::recorder::{Durable, Editor};
use crate::server::{App, forecasts};

/// A larger body is parsed off the threads that serve requests.
const QUICK_TO_PARSE: usize = 64 << 10;
const MOST_WARNINGS: usize = 100;

type Parse = fn(&Body) -> Result<Vec<JobRequest>, Invalid>;

/// Submit a job
#[utoipa::path(
    post,
    path = "/v1/jobs",
    tag = "jobs",
    operation_id = "submit_job",
    params(("Idempotency-Key" = Option<String>, Header, nullable = false, description = "A repeat gets the first answer's id")),
    request_body = JobRequest,
    responses((status = CREATED, body = SubmittedOne, description = "It is on disk")),
)]
pub async fn one(
    State(app): Shared,
    caller: Caller,
    headers: HeaderMap,
    body: Body,
) -> Result<(StatusCode, Json<SubmittedOne>), Problem> {
    let Submitted { ids, warnings } =
        submit(app, caller, &headers, body, |body| Ok(vec![body.parse()?])).await?;
    Ok((StatusCode::CREATED, Json(SubmittedOne { id: ids[0], warnings })))
}

/// Submit several jobs, all or none
#[utoipa::path(
    post,
    path = "/v1/submissions",
    tag = "jobs",
    operation_id = "submit_jobs",
    params(("Idempotency-Key" = Option<String>, Header, nullable = false, description = "A repeat gets the first answer's ids")),
    request_body = Submission,
    responses((status = CREATED, body = Submitted, description = "They are on disk")),
)]
pub async fn several(
    State(app): Shared,
    caller: Caller,
    headers: HeaderMap,
    body: Body,
) -> Result<(StatusCode, Json<Submitted>), Problem> {
    let submitted = submit(app, caller, &headers, body, parse_several).await?;
    Ok((StatusCode::CREATED, Json(submitted)))
}

async fn submit(
    app: Arc<App>,
    caller: Caller,
    headers: &HeaderMap,
    body: Body,
    parse: Parse,
) -> Result<Submitted, Problem> {
    let key = headers.get(IDEMPOTENCY_KEY).map(|key| String::from_utf8_lossy(key.as_bytes()).into_owned());
    let is_valid = |key: &String| (1..=MAX_NAME_BYTES).contains(&key.len());
    require!(
        key.as_ref().is_none_or(is_valid),
        "Idempotency-Key",
        "must be 1 to {MAX_NAME_BYTES} bytes long"
    );
    let specs = validated(body, parse, caller.account(&app.owner).cloned()).await?;
    let is_embedded = app.is_embedded;
    app.recorder
        .change(move |editor| accept(editor, &caller, specs, key, is_embedded), |submitted, _| Ok(submitted))
        .await
}

/// Say when and where jobs would start
///
/// They are submitted only to a copy of the cell. One forecast runs at a time, and a wait of 2 s for that gets 429.
#[utoipa::path(
    post,
    path = "/v1/forecasts",
    tag = "jobs",
    operation_id = "forecast_jobs",
    request_body = Submission,
    responses((status = OK, body = DryRun)),
)]
pub async fn dry_run(State(app): Shared, caller: Caller, body: Body) -> Result<Json<DryRun>, Problem> {
    let specs = validated(body, parse_several, caller.account(&app.owner).cloned()).await?;
    let read = |durable: &Durable<'_>| Ok((durable.store.archive_of(parents(&specs))?, specs));
    let submit = move |cell: &mut Cell, (archive, specs)| {
        Ok(cell.submit(&caller.name, specs, &archive)?.into_iter().map(Target::from).collect())
    };
    Ok(Json(DryRun { forecasts: forecasts::run(&app, read, submit).await? }))
}

fn parse_several(body: &Body) -> Result<Vec<JobRequest>, Invalid> {
    Ok(body.parse::<Submission>()?.job)
}

/// Their tasks are to run as `account`.
async fn validated(body: Body, parse: Parse, account: Option<Name>) -> Result<Vec<JobSpec>, Problem> {
    let is_quick = body.0.len() <= QUICK_TO_PARSE;
    let validate = move || {
        let mut specs = validate_jobs(parse(&body)?)?;
        if let Some(account) = account {
            let stages = specs.iter_mut().flat_map(|spec| &mut spec.stages);
            stages.for_each(|stage| Arc::make_mut(&mut stage.shape).set_account(account.clone()));
        }
        Ok::<_, Invalid>(specs)
    };
    Ok(if is_quick {
        validate()
    } else {
        tokio::task::spawn_blocking(validate).await.map_err(anyhow::Error::from)?
    }?)
}

fn parents(specs: &[JobSpec]) -> impl Iterator<Item = JobId> {
    let after = specs.iter().flat_map(|spec| &spec.after);
    after.filter_map(|parent| if let Parent::Job(id) = parent { Some(*id) } else { None })
}

fn accept(
    editor: &mut Editor<'_>,
    caller: &Caller,
    specs: Vec<JobSpec>,
    key: Option<String>,
    is_embedded: bool,
) -> Result<Submitted, Problem> {
    let owner = &caller.name;
    if let Some(earlier) =
        key.as_ref().map(|key| editor.store().submission(owner, key)).transpose()?.flatten()
    {
        return Ok(Submitted { ids: earlier.map(JobId).collect(), warnings: Vec::new() });
    }
    let archive = editor.store().archive_of(parents(&specs))?;
    let ids = editor.cell(|cell| cell.submit(owner, specs, &archive))?;
    if let (Some(first), Some(last)) = (ids.first(), ids.last()) {
        if let Some(key) = key {
            editor.write(|store| store.record_submission(owner, &key, first.0..=last.0));
        }
        let subject = if first == last { format!("job {first}") } else { format!("jobs {first} to {last}") };
        caller.record(editor, Action::Submit, &subject);
    }
    let unplaceable = find_unplaceable(editor.state(), &ids);
    let consequence = if is_embedded { "" } else { "; it waits until that changes" };
    let warnings = unplaceable.iter().map(|(_, cause)| format!("{cause}{consequence}"));
    let warnings =
        warnings.chain(ids.iter().filter_map(|id| oddity(editor.state(), *id))).take(MOST_WARNINGS).collect();
    if is_embedded {
        editor.cell(|cell| unplaceable.iter().for_each(|(stage, _)| cell.give_up(*stage)));
    }
    Ok(Submitted { ids, warnings })
}

/// What is valid in a job that has just been submitted, but is unlikely to be what was meant.
fn oddity(state: &ohm_cellstate::State, id: JobId) -> Option<String> {
    let Some(job) = state.job(id) else {
        return Some(format!(
            "job {id}: it comes after a job that did not succeed, so it is cancelled until that is retried"
        ));
    };
    let Bytes(memory) = job
        .stages
        .iter()
        .map(|stage| stage.spec.shape.demand.memory)
        .find(|memory| (1..1 << 20).contains(&memory.0))?;
    Some(format!("job {id}: memory is only {memory} bytes; for mebibytes, write {memory}Mi"))
}

/// The stages that the cell as it is could never start, each with its place and cause.
fn find_unplaceable(state: &ohm_cellstate::State, ids: &[JobId]) -> Vec<(StageId, String)> {
    let (mut stages, mut judged) = (Vec::new(), FxHashMap::default());
    for job in ids.iter().filter_map(|id| state.job(*id)) {
        for (id, stage) in job.stage_ids().zip(&job.stages).take(if job.gang { 1 } else { usize::MAX }) {
            let likeness = (stage.shape, job.account, job.gang.then_some(job.id));
            if let Some(cause) =
                judged.entry(likeness).or_insert_with(|| explain_unplaceable(state, job, id.stage))
            {
                let name =
                    (job.stages.len() > 1 && !job.gang).then(|| format!(", stage {}", stage.spec.name));
                stages.push((id, format!("job {}{}: {cause}", job.id, name.unwrap_or_default())));
            }
        }
    }
    stages
}
