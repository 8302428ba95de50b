//! The cell at a glance, in answers whose size is bounded.

use std::collections::BTreeMap;

use axum::Json;
use axum::extract::State;
use jiff::Timestamp;
use ohm_cellstate::{Name, NodeState, Rejected, Span, require};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use super::problem::{InPath, InQuery};
use super::{Routes, Shared};
use crate::api::{NodeView, Problem, Resources, timestamp};
use crate::kube;
use crate::server::activity::Sample;
use crate::server::node_map::{MOST_MAPPED, MapQuery, NodeMap};
use crate::server::recorder::Durable;
use crate::server::targets::task_name;
use crate::server::views::node_view;

const USUAL_PERIOD: Span = Span::from_secs(15 * 60);
const TASKS_LISTED: usize = 100;

pub fn readers() -> Routes {
    Routes::default()
        .routes(routes!(cell))
        .routes(routes!(map))
        .routes(routes!(activity))
        .routes(routes!(node))
}

#[derive(Serialize, ToSchema)]
struct CellTotals {
    version: &'static str,
    #[schema(value_type = String, format = DateTime)]
    now: Timestamp,
    /// What this replica is doing, if the server schedules pods. Only the leader's totals are the cluster's.
    kubernetes: Option<Replica>,
    capacity: Resources,
    used: Resources,
    nodes: BTreeMap<NodeState, u64>,
    /// Those that have not finished.
    jobs: usize,
    running: u64,
    pending: u64,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum Replica {
    Standby,
    Loading,
    Leader,
}

/// The cell's totals
#[utoipa::path(
    get, path = "/v1/cell", operation_id = "read_totals", tag = "server",
    responses((status = 200, description = "The totals", body = CellTotals)),
)]
async fn cell(State(app): Shared) -> Json<CellTotals> {
    let overview = app.recorder.overview.load();
    Json(CellTotals {
        version: env!("CARGO_PKG_VERSION"),
        now: timestamp(app.clock.now()),
        kubernetes: app.desk.as_ref().map(|desk| match desk.role() {
            kube::Role::Standby => Replica::Standby,
            kube::Role::Loading => Replica::Loading,
            kube::Role::Leader => Replica::Leader,
        }),
        capacity: (&overview.capacity).into(),
        used: (&overview.used).into(),
        nodes: overview.nodes.clone(),
        jobs: overview.jobs,
        running: overview.tasks.running,
        pending: overview.tasks.pending,
    })
}

/// The state and use of many nodes, in columns
#[utoipa::path(
    get, path = "/v1/cell/map", operation_id = "map_nodes", tag = "nodes",
    params(MapQuery),
    responses((status = 200, description = "A page of nodes", body = NodeMap)),
)]
async fn map(State(app): Shared, InQuery(query): InQuery<MapQuery>) -> Result<Json<NodeMap>, Problem> {
    let is_in_range = query.limit.is_none_or(|limit| (1..=MOST_MAPPED).contains(&limit));
    require!(is_in_range, "limit", "must be from 1 to {MOST_MAPPED}");
    Ok(Json(app.surveyor.survey(&app.recorder).await?.map(&query)))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct ActivityQuery {
    /// How far back, by default `15m`. An hour is kept.
    #[param(value_type = Option<String>)]
    since: Option<Span>,
}

/// Recent samples of the cell's use and the schedulers' counts, oldest first
#[utoipa::path(
    get, path = "/v1/activity", operation_id = "read_activity", tag = "server",
    params(ActivityQuery),
    responses((status = 200, description = "At most 151 samples", body = Vec<Sample>)),
)]
async fn activity(State(app): Shared, InQuery(query): InQuery<ActivityQuery>) -> Json<Vec<Sample>> {
    Json(app.activity.over(query.since.unwrap_or(USUAL_PERIOD)))
}

#[derive(Serialize, ToSchema)]
struct NodeDetail {
    #[serde(flatten)]
    node: NodeView,
    /// Up to 100 of its tasks.
    running: Vec<Resident>,
}

#[derive(Serialize, ToSchema)]
struct Resident {
    task: String,
    #[schema(value_type = Option<String>)]
    job_name: Option<Name>,
    #[schema(value_type = String, format = DateTime)]
    started: Timestamp,
}

/// One node, and what runs on it
#[utoipa::path(
    get, path = "/v1/nodes/{name}", operation_id = "read_node", tag = "nodes",
    params(("name" = String, Path)),
    responses((status = 200, description = "The node", body = NodeDetail)),
)]
async fn node(State(app): Shared, InPath(name): InPath<String>) -> Result<Json<NodeDetail>, Problem> {
    let read = move |durable: &mut Durable<'_>| {
        let state = durable.state;
        // A node of Kubernetes has no link.
        let search = || state.room().nodes().find(|(_, node)| *node.spec.name == name).map(|(id, _)| id);
        let id = durable.links.node_id(&name).or_else(search);
        let id = id.ok_or_else(|| Rejected::NotFound(format!("there is no node {name:?}")))?;
        let mut attempts = Vec::from_iter(state.attempts_on(id).filter(|attempt| !attempt.is_queued));
        attempts.sort_unstable_by_key(|attempt| attempt.task);
        let running = attempts.into_iter().take(TASKS_LISTED).filter_map(|attempt| {
            let job = state.job(attempt.task.job)?;
            let (task, started) = (task_name(job, attempt.task), timestamp(attempt.since));
            Some(Resident { task, job_name: job.name.clone(), started })
        });
        Ok(NodeDetail { node: node_view(durable, id), running: running.collect() })
    };
    app.recorder.read(read).await.map(Json)
}
