//! What every request passes before its handler: the checks on where it comes from, and on its token.

use std::net::IpAddr;
use std::sync::Arc;

use axum::Extension;
use axum::body::{Body, HttpBody};
use axum::extract::{FromRequestParts, Request, State};
use axum::http::header::{AUTHORIZATION, HOST, ORIGIN};
use axum::http::request::Parts;
use axum::http::uri::Authority;
use axum::http::{HeaderMap, Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use tokio::sync::Semaphore;

use crate::api::{Action, Problem};
use crate::home::is_loopback;
use crate::server::App;
use crate::server::access::{Caller, Right, forbidden};
use crate::server::listener::Peer;

/// Beyond this many requests at once, the answer is 429.
pub const MOST_REQUESTS: usize = 10_000;

fn text(headers: &HeaderMap, name: impl axum::http::header::AsHeaderName) -> Option<&str> {
    headers.get(name).map(|value| value.to_str().unwrap_or_default())
}

/// Refuses what a browser sends on behalf of another site's page.
pub async fn check_site(
    Extension(peer): Extension<Arc<Peer>>,
    request: Request,
    next: Next,
) -> Result<Response, Problem> {
    let (headers, host) = (request.headers(), text(request.headers(), HOST));
    // A site can point its own name at this address, but it has no certificate for that name here.
    let names_loopback = |host: &str| host.parse::<Authority>().is_ok_and(|host| is_loopback(host.host()));
    if let Some(host) = host.filter(|host| !peer.has_tls && !names_loopback(host)) {
        return Err(forbidden(format!(
            "without TLS, the server must be called localhost or by a loopback address, and not {host:?}"
        )));
    }
    let follows_a_link =
        request.method() == Method::GET && text(headers, "sec-fetch-dest") == Some("document");
    let is_own = match (text(headers, "sec-fetch-site"), text(headers, ORIGIN)) {
        (Some("same-origin"), _) | (None | Some("none"), None) => true,
        (Some(_), _) => follows_a_link,
        (None, Some(origin)) => origin
            .strip_prefix(if peer.has_tls { "https://" } else { "http://" })
            .is_some_and(|own| Some(own) == host),
    };
    if !is_own {
        return Err(forbidden("requests from another site's pages are refused"));
    }
    Ok(next.run(request).await)
}

#[derive(Clone)]
pub struct Guard {
    pub app: Arc<App>,
    pub right: Right,
    /// One for each request under way, shared by all guards.
    pub places: Arc<Semaphore>,
}

impl Guard {
    fn identify(&self, headers: &HeaderMap, address: IpAddr) -> Result<Caller, Problem> {
        let missing = || {
            Problem::new(
                StatusCode::UNAUTHORIZED,
                "send `Authorization: Bearer TOKEN`, with the token in access.json",
            )
        };
        let (_, secret) = text(headers, AUTHORIZATION)
            .and_then(|header| header.split_once(' '))
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
            .ok_or_else(missing)?;
        Ok(Caller { key: self.app.keyring.find(secret.trim())?, address })
    }

    async fn run(&self, caller: &Caller, mut request: Request, next: Next) -> Result<Response, Problem> {
        if !self.right.is_held_by(caller.role) {
            let (name, role, right) = (&caller.name, caller.role, self.right);
            return Err(forbidden(format!(
                "the token of {name} has the role {role}, which lacks the right to {right}"
            )));
        }
        request.extensions_mut().insert(caller.clone());
        // A change is carried out once it has begun, so its caller should hear of it.
        if request.method() != Method::GET {
            return Ok(next.run(request).await);
        }
        let response = tokio::select! {
            biased;
            response = next.run(request) => response,
            lapsed = caller.key.lapse() => return Err(lapsed),
        };
        if response.body().size_hint().exact().is_some() {
            return Ok(response);
        }
        let key = caller.key.clone();
        Ok(response.map(|body| {
            Body::from_stream(body.into_data_stream().take_until(async move { key.lapse().await }))
        }))
    }
}

pub async fn admit(
    State(guard): State<Guard>,
    Extension(peer): Extension<Arc<Peer>>,
    request: Request,
    next: Next,
) -> Result<Response, Problem> {
    let caller = guard.identify(request.headers(), peer.address)?;
    peer.vouch();
    let too_many = |_| {
        let detail = format!("{MOST_REQUESTS} requests are under way; try again shortly");
        Problem::new(StatusCode::TOO_MANY_REQUESTS, detail)
    };
    // A crowd of clients must not keep an agent from renewing its lease.
    let _place =
        (guard.right != Right::Join).then(|| guard.places.try_acquire()).transpose().map_err(too_many)?;
    let (method, uri) = (request.method().clone(), request.uri().clone());
    let response = guard.run(&caller, request, next).await.into_response();
    if response.status() == StatusCode::FORBIDDEN {
        let call = format!("{method} {}", uri.path());
        let record = guard.app.recorder.change(
            move |editor| {
                caller.record(editor, Action::Refused, &call);
                Ok(())
            },
            |(), _| Ok(()),
        );
        record.await?;
    }
    Ok(response)
}

impl<S: Sync> FromRequestParts<S> for Caller {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Problem> {
        Ok(parts.extensions.get().cloned().ok_or_else(|| anyhow::anyhow!("an open route has no caller"))?)
    }
}
