//! The web page: files that are built into the binary, and draw what they read from the API.

use axum::Router;
use axum::http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS,
};
use axum::routing::get;

/// Only the server's own files run, nothing else is fetched, and the browser refuses to parse any string as HTML.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'";

struct Asset {
    path: &'static str,
    media_type: &'static str,
    text: &'static str,
}

macro_rules! assets {
    ($($media_type:literal: $($file:literal),+;)+) => {
        &[
            Asset { path: "/", media_type: "text/html; charset=utf-8", text: include_str!("assets/index.html") },
            $($(Asset {
                path: concat!("/web/", $file),
                media_type: concat!($media_type, "; charset=utf-8"),
                text: include_str!(concat!("assets/", $file)),
            },)+)+
        ]
    };
}

const ASSETS: &[Asset] = assets! {
    "text/css": "style.css";
    "image/svg+xml": "icon.svg";
    "text/javascript": "actions.js", "api.js", "cell.js", "dom.js", "feeds.js", "format.js", "job.js", "jobs.js",
        "logs.js", "main.js", "map-layout.js", "map.js", "node.js", "plot.js", "queues.js", "route.js",
        "schedulers.js", "timeline.js", "widgets.js";
};

/// They hold nothing of the cell, and so need no token.
pub fn routes<S: Clone + Send + Sync + 'static>() -> Router<S> {
    ASSETS.iter().fold(Router::new(), |router, asset| {
        let headers = [
            (CONTENT_TYPE, asset.media_type),
            (CONTENT_SECURITY_POLICY, POLICY),
            (X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (REFERRER_POLICY, "no-referrer"),
            (CACHE_CONTROL, "no-cache"),
        ];
        router.route(asset.path, get((headers, asset.text)))
    })
}
