//! The routes, and who may call them.

mod backup;
mod cell;
mod cluster;
mod export;
mod guard;
mod hardware;
mod jobs;
mod logs;
mod openapi;
mod outside;
mod pods;
mod problem;
mod reload;
mod sessions;
mod submit;
mod tasks;
mod tokens;

use std::convert::Infallible;
use std::sync::Arc;

use axum::Router;
use axum::body::Body;
use axum::extract::ws::rejection::WebSocketUpgradeRejection;
use axum::extract::{State, WebSocketUpgrade};
use axum::http::header::CONTENT_TYPE;
use axum::http::{Method, StatusCode, Uri};
use axum::middleware::{from_fn, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use strum::VariantArray;
use tokio::sync::{Semaphore, mpsc};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use self::guard::{Guard, MOST_REQUESTS};
use super::access::{Caller, Right, forbidden};
use super::{App, agent_socket};
use crate::api::Problem;
use crate::kube;
use crate::protocol::{self, MAX_MESSAGE_BYTES};

type Shared = State<Arc<App>>;
type Routes = OpenApiRouter<Arc<App>>;

/// The routes that need no token.
fn open() -> Routes {
    probes().merge(sessions::open()).merge(crate::web::routes().into())
}

/// Every other route is here, under the right that it needs.
fn needing(right: Right) -> Routes {
    let routes = Routes::default();
    match right {
        Right::Identify => sessions::anyone(),
        Right::Read => routes
            .merge(sessions::readers())
            .merge(cell::readers())
            .merge(tasks::readers())
            .routes(routes!(jobs::list))
            .routes(routes!(jobs::status))
            .routes(routes!(jobs::why))
            .routes(routes!(cluster::nodes))
            .routes(routes!(hardware::clusters))
            .routes(routes!(cluster::queues))
            .routes(routes!(cluster::schedulers))
            .routes(routes!(cluster::conflicts)),
        Right::Work => routes
            .routes(routes!(submit::one))
            .routes(routes!(submit::several))
            .routes(routes!(submit::dry_run))
            .routes(routes!(logs::stream))
            .routes(routes!(jobs::cancel))
            .routes(routes!(jobs::retry))
            .routes(routes!(jobs::scale)),
        Right::Administer => routes
            .merge(backup::admins())
            .merge(tokens::admins())
            .routes(routes!(cluster::act_on_node))
            .routes(routes!(export::stream))
            .routes(routes!(reload::reload)),
        Right::Schedule => outside::routes(),
        Right::Join => routes.routes(routes!(admit_agent)),
    }
}

pub fn router(app: Arc<App>) -> Router {
    let (places, (mut router, mut document)) =
        (Arc::new(Semaphore::new(MOST_REQUESTS)), open().split_for_parts());
    for &right in Right::VARIANTS {
        let (mut routes, mut described) = needing(right).split_for_parts();
        if app.desk.is_some() && right != Right::Join {
            routes = routes.route_layer(from_fn_with_state(app.clone(), pods::admit));
        }
        let guard = Guard { app: app.clone(), right, places: places.clone() };
        router = router.merge(routes.route_layer(from_fn_with_state(guard, guard::admit)));
        openapi::state_right(&mut described, right);
        document.merge(described);
    }
    router
        .route("/openapi.json", openapi::serve(document))
        .fallback(async |uri: Uri| {
            Problem::new(StatusCode::NOT_FOUND, format!("there is no route {}", uri.path()))
        })
        .method_not_allowed_fallback(async |method: Method| {
            Problem::new(StatusCode::METHOD_NOT_ALLOWED, format!("this route does not take {method}"))
        })
        .layer(from_fn(guard::check_site))
        .with_state(app)
}

pub fn probes() -> Routes {
    Routes::default().routes(routes!(alive)).routes(routes!(ready)).routes(routes!(metrics))
}

/// An agent's WebSocket
///
/// The path ends in the version of the protocol, which is ohm's own.
#[utoipa::path(get, path = protocol::PATH, tag = "nodes", responses((status = 101)))]
async fn admit_agent(
    State(app): Shared,
    caller: Caller,
    upgrade: Result<WebSocketUpgrade, WebSocketUpgradeRejection>,
) -> Result<Response, Problem> {
    if app.desk.is_some() {
        return Err(forbidden("this server schedules Kubernetes pods, and takes no agents"));
    }
    let upgrade = upgrade.map_err(|rejection| Problem::new(rejection.status(), rejection.body_text()))?;
    let upgrade = upgrade
        .max_message_size(MAX_MESSAGE_BYTES)
        .max_frame_size(MAX_MESSAGE_BYTES)
        .read_buffer_size(16 << 10);
    Ok(upgrade.on_upgrade(|socket| agent_socket::serve(app, caller.key, socket)))
}

/// An answer that is sent as it is made. The channel is short, so a client that does not read holds up only its own.
fn streamed(content_type: &'static str) -> (mpsc::Sender<Vec<u8>>, Response) {
    let (output, mut receiver) = mpsc::channel(2);
    let body = futures_util::stream::poll_fn(move |context| {
        receiver.poll_recv(context).map(|chunk| chunk.map(Ok::<Vec<u8>, Infallible>))
    });
    (output, ([(CONTENT_TYPE, content_type)], Body::from_stream(body)).into_response())
}

fn json_lines() -> (mpsc::Sender<Vec<u8>>, Response) {
    streamed("application/x-ndjson")
}

/// Say that the server is alive
#[utoipa::path(get, path = "/healthz", tag = "server", responses((status = OK, body = String)))]
async fn alive() -> &'static str {
    "ok\n"
}

/// Say whether a change could be made durable now
///
/// A standby is ready, or a rollout would wait for it for ever.
#[utoipa::path(
    get,
    path = "/readyz",
    tag = "server",
    responses((status = OK, body = String)),
)]
async fn ready(State(app): Shared) -> Result<&'static str, Problem> {
    match app.desk.as_ref().map(|desk| desk.role()) {
        Some(kube::Role::Standby) => Ok("standby\n"),
        Some(role @ kube::Role::Loading) => Err(Problem::new(StatusCode::SERVICE_UNAVAILABLE, role)),
        Some(kube::Role::Leader) | None => app.recorder.read(|_| Ok("ok\n")).await,
    }
}

/// Read the metrics, in Prometheus's text format
#[utoipa::path(
    get,
    path = "/metrics",
    tag = "server",
    responses((status = OK, body = String)),
)]
async fn metrics(State(app): Shared) -> Result<impl IntoResponse, Problem> {
    Ok(([(CONTENT_TYPE, prometheus::TEXT_FORMAT)], app.metrics.render(&app.recorder.overview.load())?))
}
