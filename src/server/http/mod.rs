//! The routes, and who may call them.

mod cluster;
mod export;
mod hardware;
mod jobs;
mod logs;
mod pods;
mod problem;
mod reload;
mod submit;

use std::convert::Infallible;
use std::sync::Arc;

use axum::Router;
use axum::body::Body;
use axum::extract::ws::rejection::WebSocketUpgradeRejection;
use axum::extract::{Request, State, WebSocketUpgrade};
use axum::http::header::{AUTHORIZATION, CONTENT_TYPE};
use axum::http::{HeaderMap, Method, StatusCode, Uri};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use subtle::ConstantTimeEq;
use tokio::sync::{Semaphore, mpsc};

use super::{App, agent_socket};
use crate::api::Problem;
use crate::kube;
use crate::protocol::{self, MAX_MESSAGE_BYTES};

/// Beyond this many requests at once, the answer is 429.
const MOST_REQUESTS: usize = 10_000;

type Shared = State<Arc<App>>;

pub fn router(app: Arc<App>) -> Router {
    let for_clients = Router::new()
        .route("/v1/jobs", get(jobs::list).post(submit::one))
        .route("/v1/submissions", post(submit::several))
        .route("/v1/forecasts", post(submit::dry_run))
        .route("/v1/jobs/{target}", get(jobs::status))
        .route("/v1/jobs/{target}/why", get(jobs::why))
        .route("/v1/jobs/{target}/logs", get(logs::stream))
        .route("/v1/jobs/{target}/cancel", post(jobs::cancel))
        .route("/v1/jobs/{target}/retry", post(jobs::retry))
        .route("/v1/jobs/{target}/scale", post(jobs::scale))
        .route("/v1/nodes", get(cluster::nodes))
        .route("/v1/nodes/{name}/{action}", post(cluster::act_on_node))
        .route("/v1/clusters", get(hardware::clusters))
        .route("/v1/queues", get(cluster::queues))
        .route("/v1/schedulers", get(cluster::schedulers))
        .route("/v1/conflicts", get(cluster::conflicts))
        .route("/v1/export", get(export::stream))
        .route("/v1/reload", post(reload::reload))
        .route_layer(middleware::from_fn_with_state(app.clone(), pods::admit))
        .route_layer(middleware::from_fn_with_state(
            (app.clone(), Arc::new(Semaphore::new(MOST_REQUESTS))),
            admit_client,
        ));
    probes()
        .route(protocol::PATH, get(admit_agent))
        .merge(for_clients)
        .fallback(async |uri: Uri| {
            Problem::new(StatusCode::NOT_FOUND, format!("there is no route {}", uri.path()))
        })
        .method_not_allowed_fallback(async |method: Method| {
            Problem::new(StatusCode::METHOD_NOT_ALLOWED, format!("this route does not take {method}"))
        })
        .with_state(app)
}

pub fn probes() -> Router<Arc<App>> {
    Router::new()
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(ready))
        .route("/metrics", get(metrics))
}

/// An agent's token can do only an agent's work; the owner's can do anything.
#[derive(PartialEq)]
enum Role {
    Agent,
    Owner,
}

fn check_token(app: &App, headers: &HeaderMap, needed: Role) -> Result<(), Problem> {
    let header = headers.get(AUTHORIZATION).and_then(|header| header.to_str().ok());
    let token = header
        .and_then(|header| header.split_once(' '))
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    let is = |token: &str, known: &str| bool::from(token.trim().as_bytes().ct_eq(known.as_bytes()));
    match token {
        Some((_, token)) if is(token, &app.client_token) => Ok(()),
        Some((_, token)) if is(token, &app.agent_token) && needed == Role::Agent => Ok(()),
        Some((_, token)) if is(token, &app.agent_token) => {
            Err(Problem::new(StatusCode::FORBIDDEN, "this is an agent's token"))
        }
        Some(_) => Err(Problem::new(StatusCode::UNAUTHORIZED, "the token is wrong")),
        None => Err(Problem::new(
            StatusCode::UNAUTHORIZED,
            "send `Authorization: Bearer TOKEN`, with the token in access.json",
        )),
    }
}

async fn admit_client(
    State((app, places)): State<(Arc<App>, Arc<Semaphore>)>,
    request: Request,
    next: Next,
) -> Result<Response, Problem> {
    check_token(&app, request.headers(), Role::Owner)?;
    let too_many = |_| {
        Problem::new(
            StatusCode::TOO_MANY_REQUESTS,
            format!("{MOST_REQUESTS} requests are under way; try again shortly"),
        )
    };
    let _place = places.try_acquire().map_err(too_many)?;
    Ok(next.run(request).await)
}

async fn admit_agent(
    State(app): Shared,
    headers: HeaderMap,
    upgrade: Result<WebSocketUpgrade, WebSocketUpgradeRejection>,
) -> Result<Response, Problem> {
    if app.desk.is_some() {
        return Err(Problem::new(
            StatusCode::FORBIDDEN,
            "this server schedules Kubernetes pods, and takes no agents",
        ));
    }
    check_token(&app, &headers, Role::Agent)?;
    let upgrade = upgrade.map_err(|rejection| Problem::new(rejection.status(), rejection.body_text()))?;
    let upgrade = upgrade
        .max_message_size(MAX_MESSAGE_BYTES)
        .max_frame_size(MAX_MESSAGE_BYTES)
        .read_buffer_size(16 << 10);
    Ok(upgrade.on_upgrade(|socket| agent_socket::serve(app, socket)))
}

/// An answer that is sent as it is made. The channel is short, so a client that does not read holds up only its own.
fn json_lines() -> (mpsc::Sender<Vec<u8>>, Response) {
    let (output, mut receiver) = mpsc::channel(2);
    let body = futures_util::stream::poll_fn(move |context| {
        receiver.poll_recv(context).map(|lines| lines.map(Ok::<Vec<u8>, Infallible>))
    });
    (output, ([(CONTENT_TYPE, "application/x-ndjson")], Body::from_stream(body)).into_response())
}

/// Ready means that a change could be made durable now. A standby is ready, or a rollout would wait for it for ever.
async fn ready(State(app): Shared) -> Result<&'static str, Problem> {
    match app.desk.as_ref().map(|desk| desk.role()) {
        Some(kube::Role::Standby) => Ok("standby\n"),
        Some(role @ kube::Role::Loading) => Err(Problem::new(StatusCode::SERVICE_UNAVAILABLE, role)),
        Some(kube::Role::Leader) | None => app.recorder.read(|_| Ok("ok\n")).await,
    }
}

async fn metrics(State(app): Shared) -> Result<impl IntoResponse, Problem> {
    Ok(([(CONTENT_TYPE, prometheus::TEXT_FORMAT)], app.metrics.render(&app.recorder.overview.load())?))
}
