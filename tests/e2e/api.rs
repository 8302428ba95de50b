//! The HTTP API and the metrics, as a program sees them.

use std::os::unix::fs::PermissionsExt;

use reqwest::blocking::RequestBuilder;
use serde_json::{Value, json};

use crate::cluster::*;

pub fn answer(request: RequestBuilder) -> (u16, Value) {
    let response = request.send().unwrap();
    let expected =
        if response.status().is_success() { "application/json" } else { "application/problem+json" };
    assert_eq!(response.headers()["content-type"], expected);
    (response.status().as_u16(), response.json().unwrap())
}

#[test]
fn a_job_goes_from_submission_to_result() {
    let (mut c, _agent) = Cluster::with_node("", "--cpu 2 --memory 1Gi");
    let submit = |c: &Cluster| {
        answer(
            c.http("POST", "/v1/jobs")
                .header("Idempotency-Key", "k")
                .json(&json!({ "command": ["true"], "count": 3, "cpu": "500m" })),
        )
    };
    assert_eq!(submit(&c), (201, json!({ "id": 1 })));
    let (_, job) = answer(c.http("GET", "/v1/jobs/1?wait=20s"));
    assert_eq!(
        (&job["state"], &job["tasks"]),
        (
            &json!("succeeded"),
            &json!({ "pending": 0, "running": 0, "succeeded": 3, "failed": 0, "cancelled": 0 })
        )
    );
    let (_, nodes) = answer(c.http("GET", "/v1/nodes"));
    assert_eq!(
        [&nodes[0]["capacity"]["cpu"], &nodes[0]["capacity"]["memory"], &nodes[0]["used"]["cpu"]],
        [2000, 1 << 30, 0]
    );
    assert_eq!(c.metric("ohm_placements_total{scheduler=\"fair\"}"), 3.0);
    assert_eq!(c.metric("ohm_transactions_total{result=\"committed\",scheduler=\"fair\"}"), 1.0);
    c.start_over();
    assert_eq!(submit(&c), (201, json!({ "id": 1 })));
    for (path, status) in [
        ("/v1/jobs/2", 404),
        ("/v1/jobs/18446744073709551615", 404),
        ("/v1/jobs/1.3", 404),
        ("/v1/jobs/x", 400),
        ("/v1/jobs?limit=x", 400),
        ("/v2", 404),
    ] {
        assert_eq!(answer(c.http("GET", path)).0, status, "{path}");
    }
}

#[test]
fn every_route_but_health_and_metrics_needs_the_right_token() {
    let c = Cluster::serving("");
    let agent = c.access("join.json").1;
    let reads = [
        "jobs",
        "jobs/1",
        "jobs/1/why",
        "jobs/1/logs",
        "nodes",
        "queues",
        "schedulers",
        "conflicts",
        "agent/1",
    ]
    .map(|path| ("GET", path));
    let writes = ["jobs", "submissions", "jobs/1/cancel", "jobs/1/retry", "jobs/1/scale", "nodes/n/remove"]
        .map(|path| ("POST", path));
    for (method, path) in reads.into_iter().chain(writes) {
        let request =
            || c.anonymous_http(method, &format!("/v1/{path}")).json(&json!({ "command": ["true"] }));
        assert_eq!(
            [request(), request().bearer_auth("wrong")].map(|request| answer(request).0),
            [401, 401],
            "{path}"
        );
        assert_eq!(answer(request().bearer_auth(&agent)).0 == 403, path != "agent/1", "{path}");
    }
    assert_eq!(c.json("jobs"), json!([]));
    assert!(
        ["/healthz", "/readyz", "/metrics"].iter().all(|path| c
            .anonymous_http("GET", path)
            .send()
            .unwrap()
            .status()
            == 200)
    );
    let mode = |name| c.path(name).metadata().unwrap().permissions().mode() & 0o777;
    assert_eq!(["state/access.json", "state/join.json", "state/server"].map(mode), [0o600, 0o600, 0o700]);
}

#[test]
fn the_environment_can_name_the_server() {
    let c = Cluster::serving("");
    let (url, token) = c.access("access.json");
    let submit = |token: &str| {
        c.finish(
            c.command("submit -- true")
                .env("OHM_DIR", c.path("other"))
                .env("OHM_SERVER", &url)
                .env("OHM_TOKEN", token),
        )
    };
    assert_eq!(
        (submit(&token).stdout, submit("wrong").stderr),
        ("1\n".into(), "error: the token is wrong\n".into())
    );
}

#[test]
fn pitfall_metric_blow_up() {
    let c = Cluster::serving("");
    let _nodes = c.agent("--simulate 50");
    let series =
        || Vec::from_iter(c.metrics().lines().map(|line| line.rsplit_once(' ').unwrap().0.to_owned()));
    eventually("the nodes are counted", || c.metric("ohm_nodes") == 50.0);
    let before = series();
    c.write(
        "jobs.toml",
        (0..3000)
            .map(|job| format!("[[job]]\nname = 'j{job}'\nestimate = 0\ncommand = ['x']\n"))
            .collect::<String>(),
    );
    c.ok("run jobs.toml");
    assert_eq!((c.metric("ohm_jobs_finished_total"), series()), (3000.0, before));
}
