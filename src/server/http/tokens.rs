//! Creating, listing and revoking tokens, and reading the audit record.

use std::time::Duration;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use ohm_cellstate::{Rejected, Span, check_name, require};
use utoipa_axum::routes;

use super::problem::{Body, InPath, InQuery};
use super::{Routes, Shared};
use crate::api::{
    Action, AuditEntry, AuditQuery, IssuedToken, Lifetime, Problem, Role, TokenId, TokenRequest, TokenState,
    TokenView,
};
use crate::server::App;
use crate::server::access::{Caller, Key, Right, forbidden, mint};
use crate::server::recorder::{Durable, Editor};
use crate::store::Token;

const PERSON_LASTS: Span = Span::from_secs(90 * 86_400);
/// Until then its holder is told why it is refused, and the list shows whose it was.
const ENDED_IS_KEPT: Duration = Duration::from_secs(30 * 86_400);
const MOST_TOKENS: usize = 100_000;
const DEFAULT_LISTED: usize = 100;
const MOST_LISTED: usize = 10_000;

pub fn admins() -> Routes {
    Routes::default()
        .routes(routes!(list_tokens, create_token))
        .routes(routes!(revoke_token))
        .routes(routes!(audit))
}

fn view(app: &App, key: &Key) -> TokenView {
    let Token { id, name, role, created, expires, .. } = key.token.clone();
    let file = app.own_tokens.holding(&key.token).map(|own| own.file.display().to_string());
    TokenView { id, name, role, state: key.state(), created, expires, file }
}

fn subject(Token { id, name, role, .. }: &Token) -> String {
    format!("token {id} of {name} ({role})")
}

/// List tokens, oldest first
#[utoipa::path(get, path = "/v1/tokens", tag = "access", responses((status = 200, body = Vec<TokenView>)))]
async fn list_tokens(State(app): Shared) -> Json<Vec<TokenView>> {
    let mut views = Vec::from_iter(app.keyring.tokens().iter().map(|key| view(&app, key)));
    views.sort_unstable_by_key(|view| view.id);
    Json(views)
}

/// Create a token
#[utoipa::path(post, path = "/v1/tokens", tag = "access", request_body = TokenRequest,
    responses((status = 201, body = IssuedToken)))]
async fn create_token(
    State(app): Shared,
    caller: Caller,
    body: Body,
) -> Result<(StatusCode, Json<IssuedToken>), Problem> {
    if caller.parent.is_some() {
        return Err(forbidden("a browser's session cannot create tokens"));
    }
    let TokenRequest { name, role, expires } = body.parse()?;
    let is_owners = name == app.owner;
    if !is_owners {
        check_name("name", &name, ".")?;
        require!(name.parse::<i64>().is_err(), "name", "{name:?} would be taken for a token's id");
    }
    require!(
        !(is_owners && role == Role::User),
        "name",
        "{name:?} is the account that runs the server, whose tasks can read its tokens; make it an admin, or take another name"
    );
    let lifetime = match expires {
        Some(Lifetime::Lasts(span)) => Some(span),
        Some(Lifetime::Endless) => None,
        None => Right::Read.is_held_by(role).then_some(PERSON_LASTS),
    };
    let ((secret, token), recorder, counted) =
        (mint(name, role, lifetime), app.recorder.clone(), app.clone());
    let edit = move |editor: &mut Editor<'_>| {
        counted.keyring.forget(&editor.store().forget_ended_tokens(token.created - ENDED_IS_KEPT)?);
        if counted.keyring.tokens().len() >= MOST_TOKENS {
            return Err(Rejected::Full(format!("there are {MOST_TOKENS} tokens")).into());
        }
        let token = editor.store().add_token(token)?;
        caller.record(editor, Action::CreateToken, &subject(&token));
        Ok(token)
    };
    let answer = move |token: Token, _: &mut Durable<'_>| {
        if Right::Work.is_held_by(role) && !is_owners {
            app.keyring.note_user(&token.name);
        }
        let (key, endpoint) = (app.keyring.insert(token, None), app.own_tokens.agent.endpoint.clone());
        Ok(IssuedToken {
            url: endpoint.url,
            token: secret,
            certificate: endpoint.certificate,
            view: view(&app, &key),
        })
    };
    Ok((StatusCode::CREATED, Json(recorder.change(edit, answer).await?)))
}

/// Revoke a token, and end its sessions, streams and agents' links
///
/// If one of the server's own files holds it, that gets a new one.
#[utoipa::path(delete, path = "/v1/tokens/{id}", tag = "access", params(("id" = i64, Path)),
    responses((status = 200, body = TokenView)))]
async fn revoke_token(
    State(app): Shared,
    caller: Caller,
    InPath(id): InPath<TokenId>,
) -> Result<Json<TokenView>, Problem> {
    let key = app.keyring.tokens().into_iter().find(|key| key.token.id == id);
    let key = key.ok_or_else(|| Rejected::NotFound(format!("there is no token {id}")))?;
    if key.state() == TokenState::Revoked {
        return Ok(Json(view(&app, &key)));
    }
    let (token, is_own, recorder) =
        (key.token.clone(), app.own_tokens.holding(&key.token).is_some(), app.recorder.clone());
    let edit = move |editor: &mut Editor<'_>| {
        editor.write(|store| store.revoke_token(id));
        caller.record(editor, Action::RevokeToken, &subject(&token));
        let successor = is_own.then(|| mint(token.name, token.role, None)).map(|(secret, token)| {
            let token = editor.store().add_token(token)?;
            caller.record(editor, Action::CreateToken, &subject(&token));
            anyhow::Ok((secret, token))
        });
        Ok(successor.transpose())
    };
    let answer = move |successor: anyhow::Result<Option<(String, Token)>>, _: &mut Durable<'_>| {
        let (revoked, own) = (view(&app, &key), app.own_tokens.holding(&key.token));
        // The file comes first, so that an agent that is cut off finds the new token in it.
        let replaced = successor.and_then(|successor| {
            successor.zip(own).map_or(Ok(()), |((secret, token), own)| {
                app.keyring.insert(token, None);
                own.replace(secret)
            })
        });
        key.revoke();
        replaced?;
        Ok(TokenView { state: key.state(), ..revoked })
    };
    recorder.change(edit, answer).await.map(Json)
}

/// Read the audit record, newest first
#[utoipa::path(get, path = "/v1/audit", tag = "access", params(AuditQuery),
    responses((status = 200, body = Vec<AuditEntry>)))]
async fn audit(
    State(app): Shared,
    InQuery(query): InQuery<AuditQuery>,
) -> Result<Json<Vec<AuditEntry>>, Problem> {
    let limit = query.limit.unwrap_or(DEFAULT_LISTED);
    require!((1..=MOST_LISTED).contains(&limit), "limit", "must be from 1 to {MOST_LISTED}");
    app.recorder.read(move |durable| Ok(durable.store.audit_entries(&query, limit)?)).await.map(Json)
}
