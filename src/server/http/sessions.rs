//! Signing a browser in, so that no lasting token is ever in a link.
//!
//! A session is a bearer token and no cookie: a browser sends a host's cookies to all its ports, and other users
//! can listen on those.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::{Extension, Json};
use ohm_cellstate::{Rejected, Span};
use serde::Serialize;
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::problem::Body;
use super::{Routes, Shared};
use crate::api::{Action, Identity, Problem, SignIn, Ticket};
use crate::server::access::{Caller, forbidden, mint};
use crate::server::listener::Peer;
use crate::server::recorder::{Durable, Editor};
use crate::store::Token;

const SESSION_LASTS: Span = Span::from_secs(12 * 3600);
/// For each token. Older ones are signed out.
const MOST_SESSIONS: usize = 32;
/// Anyone may call for a session, so little is read, and not for long.
const LONGEST_SIGN_IN: (usize, Duration) = (1024, Duration::from_secs(10));

pub fn open() -> Routes {
    Routes::default().routes(routes!(sign_in))
}

pub fn anyone() -> Routes {
    Routes::default().routes(routes!(whoami))
}

pub fn readers() -> Routes {
    Routes::default().routes(routes!(create_ticket)).routes(routes!(sign_out))
}

#[derive(Serialize, ToSchema)]
struct Session {
    token: String,
    #[serde(flatten)]
    identity: Identity,
}

fn identity(token: &Token, durable: &Durable<'_>) -> Identity {
    let groups = durable.state.layout().groups(&token.name).to_vec();
    Identity {
        token_id: token.id,
        name: token.name.clone(),
        role: token.role,
        groups,
        expires: token.expires,
    }
}

/// Say whose the token is
#[utoipa::path(get, path = "/v1/whoami", tag = "access", responses((status = 200, body = Identity)))]
async fn whoami(State(app): Shared, caller: Caller) -> Result<Json<Identity>, Problem> {
    app.recorder.read(move |durable| Ok(Json(identity(&caller, durable)))).await
}

/// Create a ticket, with which a browser can sign in once
#[utoipa::path(post, path = "/v1/tickets", tag = "access", responses((status = 201, body = Ticket)))]
async fn create_ticket(State(app): Shared, caller: Caller) -> Result<(StatusCode, Json<Ticket>), Problem> {
    if caller.parent.is_some() {
        return Err(forbidden("a browser's session cannot start another"));
    }
    Ok((StatusCode::CREATED, Json(app.keyring.issue_ticket(&caller.key))))
}

/// Exchange a ticket for a session's token
#[utoipa::path(post, path = "/v1/sessions", tag = "access", request_body = SignIn,
    responses((status = 201, body = Session)))]
async fn sign_in(
    State(app): Shared,
    Extension(peer): Extension<Arc<Peer>>,
    request: Request,
) -> Result<(StatusCode, Json<Session>), Problem> {
    let (most_bytes, patience) = LONGEST_SIGN_IN;
    let body = tokio::time::timeout(patience, axum::body::to_bytes(request.into_body(), most_bytes)).await;
    let too_long = || Problem::new(StatusCode::BAD_REQUEST, "body: is too long, or too slow, for a ticket");
    let SignIn { ticket } = Body(body.ok().and_then(Result::ok).ok_or_else(too_long)?).parse()?;

    let caller = Caller { key: app.keyring.redeem(&ticket)?, address: peer.address };
    let (secret, token) = mint(caller.name.clone(), caller.role, Some(SESSION_LASTS));
    let expires = token.expires.into_iter().chain(caller.expires).min();
    let (parent, recorder) = (caller.key.clone(), app.recorder.clone());
    let edit = move |editor: &mut Editor<'_>| {
        let token = editor.store().add_token(Token { parent: Some(caller.id), expires, ..token })?;
        caller.record(editor, Action::SignIn, "a browser");
        Ok((token, editor.store().forget_sessions(caller.id, MOST_SESSIONS)?))
    };
    let answer = move |(token, oldest): (Token, Vec<_>), durable: &mut Durable<'_>| {
        app.keyring.forget(&oldest);
        let key = app.keyring.insert(token, Some(&parent));
        Ok(Session { token: secret, identity: identity(&key.token, durable) })
    };
    Ok((StatusCode::CREATED, Json(recorder.change(edit, answer).await?)))
}

/// End the session that makes this call
#[utoipa::path(delete, path = "/v1/sessions", tag = "access", responses((status = 204)))]
async fn sign_out(State(app): Shared, caller: Caller) -> Result<StatusCode, Problem> {
    let id = caller.id;
    if caller.parent.is_none() {
        return Err(
            Rejected::Conflict("this is no browser's session; an admin can revoke the token".into()).into()
        );
    }
    let answer = move |(), _: &mut Durable<'_>| {
        caller.key.revoke();
        Ok(StatusCode::NO_CONTENT)
    };
    app.recorder.change(move |editor| Ok(editor.store().revoke_token(id)?), answer).await
}
