//! The two calls of an outside scheduler.

use anyhow::Context;
use axum::Json;
use axum::extract::State;
use ohm_cellstate::{Invalid, Rejected, Span};
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::routes;

use super::problem::{Body, InPath, InQuery};
use super::{Routes, Shared};
use crate::api::Problem;
use crate::server::App;
use crate::server::access::Caller;
use crate::server::outside::Line;
use crate::server::outside::contract::{CellView, Proposal, Receipt};

/// Short enough that a scheduler which proposes after each answer renews its holds in time.
const LONGEST_WAIT: Span = Span::from_secs(30);

pub fn routes() -> Routes {
    Routes::default().routes(routes!(read_cell)).routes(routes!(propose))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct CellQuery {
    /// The `version` of an earlier answer. If the server no longer knows what came after it, the answer is whole.
    since: Option<String>,
    /// With `since`, how long to wait for a change that could let the scheduler place something; at most 30 s.
    #[param(inline)]
    wait: Option<Span>,
}

/// Read the cell, or follow its changes
#[utoipa::path(
    get,
    path = "/v1/schedulers/{name}/cell",
    tag = "outside schedulers",
    params(("name" = String, Path, description = "A scheduler whose policy is `outside`"), CellQuery),
    responses((status = OK, description = "The nodes, and the scheduler's own jobs and queues", body = CellView)),
)]
async fn read_cell(
    State(app): Shared,
    caller: Caller,
    InPath(name): InPath<String>,
    InQuery(CellQuery { since, wait }): InQuery<CellQuery>,
) -> Result<Json<CellView>, Problem> {
    let line = line(&app, &caller, &name)?;
    let since = since.map(|text| text.parse()).transpose().map_err(|cause| Invalid::new("since", cause))?;
    let read = async {
        if let Some((since, wait)) = since.zip(wait) {
            let watch = tokio::time::timeout(wait.min(LONGEST_WAIT).into(), line.watch(since));
            _ = app.stopping.run_until_cancelled(watch).await;
        }
        line.read(since).await
    };
    answer(&app, &line, read).await
}

/// Post transactions, standing claims and holds
///
/// A claim that is lost or refused is no error: see its verdict. 409 means that the cell must be read again.
#[utoipa::path(
    post,
    path = "/v1/schedulers/{name}/transactions",
    tag = "outside schedulers",
    params(("name" = String, Path, description = "A scheduler whose policy is `outside`")),
    request_body = Proposal,
    responses((status = OK, description = "What was placed is on disk", body = Receipt)),
)]
async fn propose(
    State(app): Shared,
    caller: Caller,
    InPath(name): InPath<String>,
    body: Body,
) -> Result<Json<Receipt>, Problem> {
    let line = line(&app, &caller, &name)?;
    let proposal = tokio::task::spawn_blocking(move || body.parse()).await.context("parsing failed")??;
    answer(&app, &line, line.propose(proposal)).await
}

fn line(app: &App, caller: &Caller, name: &str) -> Result<Line, Problem> {
    caller.check_scheduler(name)?;
    let missing = || format!("the configuration has no scheduler {name:?} with `policy = \"outside\"`");
    Ok(app.schedulers.outside(name).ok_or_else(|| Rejected::NotFound(missing()))?)
}

/// The scheduler's replica runs ahead of the disk, so its answer waits for the next group commit.
async fn answer<T>(
    app: &App,
    line: &Line,
    work: impl Future<Output = Result<T, Rejected>>,
) -> Result<Json<T>, Problem> {
    let call = line.presence.call();
    let result = work.await;
    app.recorder.read(|_| Ok(())).await?;
    call.answered();
    Ok(Json(result?))
}
