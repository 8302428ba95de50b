//! Errors as `application/problem+json`, and the extractors that give them.

use std::time::Duration;

use axum::Json;
use axum::body::{Bytes, HttpBody};
use axum::extract::{FromRequest, FromRequestParts, Path, Query, Request};
use axum::http::header::{CONTENT_TYPE, WWW_AUTHENTICATE};
use axum::http::request::Parts;
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use ohm_cellstate::{Invalid, Rejected};
use serde::de::DeserializeOwned;

use crate::api::Problem;
use crate::files::{Document, Format, MAX_BYTES, too_large};

const BODY_TIMEOUT: Duration = Duration::from_secs(60);
/// How long the rest of an oversized body is read and dropped. A client that is cut off while it is still
/// sending sees a broken connection, and not the reason.
const DISCARD_FOR: Duration = Duration::from_secs(2);

impl Problem {
    pub fn new(status: StatusCode, detail: impl ToString) -> Self {
        Self {
            status: status.as_u16(),
            title: status.canonical_reason().unwrap_or_default().into(),
            detail: detail.to_string(),
        }
    }

    pub fn stopping() -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "the server is stopping")
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let status = StatusCode::from_u16(self.status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        let mut response = (status, [(CONTENT_TYPE, "application/problem+json")], Json(self)).into_response();
        if status == StatusCode::UNAUTHORIZED {
            response.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        response
    }
}

impl From<Invalid> for Problem {
    fn from(invalid: Invalid) -> Self {
        Self::new(StatusCode::BAD_REQUEST, invalid)
    }
}

impl From<Rejected> for Problem {
    fn from(rejected: Rejected) -> Self {
        let status = match rejected {
            Rejected::Invalid(_) => StatusCode::BAD_REQUEST,
            Rejected::Forbidden(_) => StatusCode::FORBIDDEN,
            Rejected::NotFound(_) => StatusCode::NOT_FOUND,
            Rejected::Conflict(_) => StatusCode::CONFLICT,
            Rejected::Full(_) => StatusCode::TOO_MANY_REQUESTS,
        };
        Self::new(status, rejected)
    }
}

impl From<anyhow::Error> for Problem {
    fn from(error: anyhow::Error) -> Self {
        tracing::error!("{error:#}");
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, format!("{error:#}"))
    }
}

/// A request's body, of whatever content type.
pub struct Body(pub Bytes);

impl Body {
    pub fn parse<T: DeserializeOwned>(&self) -> Result<T, Invalid> {
        Document::new("body", Format::Json, &self.0)?.parse()
    }
}

impl<S: Sync> FromRequest<S> for Body {
    type Rejection = Problem;

    async fn from_request(request: Request, _: &S) -> Result<Self, Problem> {
        let declared = request.body().size_hint().lower();
        let (mut chunks, mut body) = (request.into_body().into_data_stream(), Vec::new());
        let read = async {
            while declared.max(body.len() as u64) <= MAX_BYTES as u64 {
                match chunks.next().await {
                    Some(chunk) => body.extend_from_slice(
                        &chunk.map_err(|error| Problem::new(StatusCode::BAD_REQUEST, error))?,
                    ),
                    None => return Ok(Self(body.into())),
                }
            }
            _ = tokio::time::timeout(DISCARD_FOR, async { while let Some(Ok(_)) = chunks.next().await {} })
                .await;
            Err(Problem::new(StatusCode::PAYLOAD_TOO_LARGE, too_large("body")))
        };
        let late = |_| {
            Problem::new(StatusCode::REQUEST_TIMEOUT, format!("body: did not arrive within {BODY_TIMEOUT:?}"))
        };
        tokio::time::timeout(BODY_TIMEOUT, read).await.map_err(late)?
    }
}

pub struct InPath<T>(pub T);

impl<S: Send + Sync, T: DeserializeOwned + Send> FromRequestParts<S> for InPath<T> {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, Problem> {
        let path = Path::from_request_parts(parts, state).await;
        path.map(|Path(value)| Self(value))
            .map_err(|rejection| Problem::new(rejection.status(), rejection.body_text()))
    }
}

pub struct InQuery<T>(pub T);

impl<S: Sync, T: DeserializeOwned> FromRequestParts<S> for InQuery<T> {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Problem> {
        Query::try_from_uri(&parts.uri)
            .map(|Query(value)| Self(value))
            .map_err(|rejection| Problem::new(rejection.status(), rejection.body_text()))
    }
}
