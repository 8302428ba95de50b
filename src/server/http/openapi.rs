//! The OpenAPI document. The routes describe themselves, and this adds what all of them share.

use std::sync::{Arc, OnceLock};

use axum::body::Bytes;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::routing::{MethodRouter, get};
use utoipa::openapi::path::Operation;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityRequirement, SecurityScheme};
use utoipa::openapi::{Content, InfoBuilder, OpenApi, Ref, RefOr, ResponseBuilder};
use utoipa::{PartialSchema, ToSchema};

use crate::api::Problem;
use crate::server::App;
use crate::server::access::Right;

const SCHEME: &str = "token";
const DESCRIPTION: &str = "\
Requests write amounts as job files do. Answers give CPUs and GPUs in thousandths, memory in bytes, and lengths of \
time in seconds. The `security` of an operation names the right that its token must have.";

fn operations(document: &mut OpenApi) -> impl Iterator<Item = &mut Operation> {
    let paths = document.paths.paths.values_mut();
    paths
        .flat_map(|path| [&mut path.get, &mut path.put, &mut path.post, &mut path.delete, &mut path.patch])
        .flatten()
}

pub fn state_right(document: &mut OpenApi, right: Right) {
    for operation in operations(document) {
        operation.security = Some(vec![SecurityRequirement::new(SCHEME, [right.to_string()])]);
    }
}

/// Most servers are never asked for it, so it is finished at the first call.
pub fn serve(document: OpenApi) -> MethodRouter<Arc<App>> {
    let shared = Arc::new((document, OnceLock::new()));
    get(async move || {
        let (document, text) = &*shared;
        let write = || Bytes::from(finished(document.clone()).to_json().expect("its keys are all texts"));
        ([(CONTENT_TYPE, "application/json")], text.get_or_init(write).clone())
    })
}

fn finished(mut document: OpenApi) -> OpenApi {
    let info = InfoBuilder::new().title("ohm").version(env!("CARGO_PKG_VERSION"));
    document.info = info.description(Some(DESCRIPTION)).build();

    let components = document.components.get_or_insert_default();
    components.add_security_scheme(SCHEME, SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer)));
    components.schemas.insert(Problem::name().into(), Problem::schema());
    let problem = ResponseBuilder::new()
        .description("The call has failed; `detail` has the cause")
        .content("application/problem+json", Content::new(Some(Ref::from_schema_name(Problem::name()))));
    components.responses.insert(Problem::name().into(), problem.into());

    for operation in operations(&mut document) {
        let responses = &mut operation.responses.responses;
        for (status, response) in responses.iter_mut() {
            // OpenAPI 3.1 requires one.
            if let RefOr::T(response) = response
                && response.description.is_empty()
            {
                let reason = status.parse().ok().and_then(|status: StatusCode| status.canonical_reason());
                response.description = reason.unwrap_or(status).into();
            }
        }
        responses.insert("default".into(), RefOr::Ref(Ref::from_response_name(Problem::name())));
    }
    document
}
