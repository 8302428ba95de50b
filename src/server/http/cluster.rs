//! Nodes, queues, schedulers and conflicts.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use ohm_cellstate::{NodeId, Rejected, Seat, Span};
use serde::Deserialize;
use utoipa::IntoParams;

use super::Shared;
use super::problem::{InPath, InQuery};
use crate::api::{Action, ConflictView, NodeAction, NodeView, Problem, QueueView, SchedulerView};
use crate::protocol::ToAgent;
use crate::server::access::Caller;
use crate::server::links::Link;
use crate::server::recorder::{Durable, Editor};
use crate::server::views::node_view;

const RECENT: Span = Span::from_secs(15 * 60);

/// List nodes
#[utoipa::path(
    get,
    path = "/v1/nodes",
    tag = "nodes",
    operation_id = "list_nodes",
    responses((status = OK, body = Vec<NodeView>)),
)]
pub async fn nodes(State(app): Shared) -> Result<Json<Vec<NodeView>>, Problem> {
    let read = |durable: &mut Durable<'_>| {
        Ok(durable.state.room().nodes().map(|(id, _)| node_view(durable, id)).collect())
    };
    app.recorder.read(read).await.map(Json)
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct ActionQuery {
    /// For `drain`: requeue batch tasks too, rather than let them finish.
    #[serde(default)]
    force: bool,
}

/// Cordon, drain, resume or remove a node
#[utoipa::path(
    post,
    path = "/v1/nodes/{name}/{action}",
    tag = "nodes",
    params(("name" = String, Path), ("action" = inline(NodeAction), Path), ActionQuery),
    responses((status = OK, body = NodeView)),
)]
pub async fn act_on_node(
    State(app): Shared,
    caller: Caller,
    InPath((name, action)): InPath<(String, NodeAction)>,
    InQuery(ActionQuery { force }): InQuery<ActionQuery>,
) -> Result<Json<NodeView>, Problem> {
    let edit = move |editor: &mut Editor<'_>| {
        let acted = editor.cell_and_links(|cell, links| {
            let (node, mut dismissed) = (cell.node_id(&name)?, None);
            match action {
                NodeAction::Cordon => cell.cordon(node),
                NodeAction::Drain => cell.drain(node, force),
                NodeAction::Resume => cell.resume(node),
                // Their replacements would start while they still ran.
                NodeAction::Remove
                    if links.named(&name).is_some() && cell.state().attempts_on(node).len() > 0 =>
                {
                    return Err(Rejected::Conflict(format!(
                        "node {name:?} is live and has tasks; drain it first"
                    )));
                }
                NodeAction::Remove => {
                    cell.remove(node);
                    dismissed = links.remove(node, &name);
                }
            }
            Ok((node, dismissed))
        })?;
        let recorded = match action {
            NodeAction::Cordon => Action::Cordon,
            NodeAction::Drain => Action::Drain,
            NodeAction::Resume => Action::Resume,
            NodeAction::Remove => Action::Remove,
        };
        caller.record(editor, recorded, &format!("node {name}{}", if force { ", by force" } else { "" }));
        Ok(acted)
    };
    let answer = |(node, dismissed): (NodeId, Option<Arc<Link>>), durable: &mut Durable<'_>| {
        if let Some(link) = dismissed {
            link.send([ToAgent::Dismissed]);
        }
        Ok(node_view(durable, node))
    };
    app.recorder.change(edit, answer).await.map(Json)
}

/// List queues, with their use and shares
#[utoipa::path(
    get,
    path = "/v1/queues",
    tag = "scheduling",
    operation_id = "list_queues",
    responses((status = OK, body = Vec<QueueView>)),
)]
pub async fn queues(State(app): Shared) -> Json<Vec<QueueView>> {
    Json(app.recorder.overview.load().queues.clone())
}

/// List schedulers, with their counts
#[utoipa::path(
    get,
    path = "/v1/schedulers",
    tag = "scheduling",
    operation_id = "list_schedulers",
    responses((status = OK, body = Vec<SchedulerView>)),
)]
pub async fn schedulers(State(app): Shared) -> Json<Vec<SchedulerView>> {
    let mut views = app.schedulers.views();
    views.retain(|view| app.desk.is_none() || *view.name != *Seat::SPECULATION);
    Json(views)
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct SinceQuery {
    /// How far back.
    #[param(inline)]
    pub since: Option<Span>,
}

/// List who has lost races to whom, the most frequent first
///
/// `since` is 15 minutes by default.
#[utoipa::path(
    get,
    path = "/v1/conflicts",
    tag = "scheduling",
    operation_id = "list_conflicts",
    params(SinceQuery),
    responses((status = OK, body = Vec<ConflictView>)),
)]
pub async fn conflicts(State(app): Shared, InQuery(query): InQuery<SinceQuery>) -> Json<Vec<ConflictView>> {
    Json(app.metrics.conflicts.lock().since(app.clock.now() - query.since.unwrap_or(RECENT)))
}
