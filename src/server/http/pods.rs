//! What the routes do differently in Kubernetes mode.

use axum::extract::{Request, State};
use axum::http::{Method, StatusCode};
use axum::middleware::Next;
use axum::response::Response;
use ohm_cellstate::WorkState;

use super::Shared;
use crate::api::{Problem, Why, WhyEntry};
use crate::kube::{Role, Whereabouts};
use crate::server::App;

/// Turns away what only kubectl can do, and questions that only the leader can answer.
pub async fn admit(State(app): Shared, request: Request, next: Next) -> Result<Response, Problem> {
    let Some(desk) = &app.desk else { return Ok(next.run(request).await) };
    let advice = match Vec::from_iter(request.uri().path().split('/').skip(2))[..] {
        ["reload" | "cell" | "whoami" | "tickets" | "sessions" | "audit"] => {
            return Ok(next.run(request).await);
        }
        ["tokens", ..] => "it has nowhere to keep tokens, so it has only the one in access.json",
        ["jobs", _, "logs"] => "use `kubectl logs`",
        ["backup"] => "Kubernetes holds its state, so there is nothing to back up",
        ["export"] => "it keeps no history",
        ["jobs", _, "cancel"] => "use `kubectl delete`",
        ["jobs", _, "retry"] => "a pod's owner replaces it, or use `kubectl apply`",
        ["jobs", _, "scale"] => "use `kubectl scale`",
        ["nodes", _, _] => "use `kubectl cordon`, `uncordon`, `drain` or `delete node`",
        _ if request.method() == Method::POST => {
            "submit work with kubectl, naming this scheduler in `spec.schedulerName`; there is no speculation here"
        }
        _ if desk.role() == Role::Leader => return Ok(next.run(request).await),
        _ => return Err(Problem::new(StatusCode::CONFLICT, desk.role())),
    };
    Err(Problem::new(StatusCode::CONFLICT, format!("this server schedules Kubernetes pods: {advice}")))
}

/// Where the pod is, if the target is `namespace/pod`.
pub async fn locate(app: &App, target: &str) -> Result<Option<Whereabouts>, Problem> {
    let Some((desk, (namespace, name))) = app.desk.as_ref().zip(target.split_once('/')) else {
        return Ok(None);
    };
    let missing = || {
        let detail =
            format!("there is no pod {target:?}, or it has finished, or waits for another scheduler");
        Problem::new(StatusCode::NOT_FOUND, detail)
    };
    desk.locate(namespace, name).await.ok_or_else(missing).map(Some)
}

pub fn why_outside(pod: String, state: WorkState, explanation: ohm_schedulers::Explanation) -> Why {
    let (reason, detail) = (explanation.reason, explanation.detail);
    Why {
        id: None,
        reasons: vec![WhyEntry { task: pod.clone(), tasks: 1, state, reason, detail }],
        target: pod,
        state,
        stragglers: Vec::new(),
        backups: Default::default(),
        forecast: None,
    }
}

/// Narrows what is said of a pod's stage to the pod, which is in the given state.
pub fn narrow(why: &mut Why, pod: String, state: WorkState) {
    if why.reasons.iter().any(|entry| entry.state == state) {
        why.reasons.retain(|entry| entry.state == state);
        why.state = state;
    }
    why.reasons.iter_mut().for_each(|entry| (entry.task, entry.tasks) = (pod.clone(), 1));
    why.target = pod;
}
