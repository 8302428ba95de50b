//! The metrics, and the dashboards and alerts in `grafana/`.

#[path = "prometheus.rs"]
mod prometheus;

use std::collections::BTreeSet;
use std::fs;

use serde_json::json;

use self::prometheus::{GRAFANA, Prometheus, promtool};
use crate::api::answer;
use crate::cluster::{self as binary, *};

fn series(c: &Cluster) -> Vec<String> {
    let metrics = c.metrics();
    let lines = metrics.lines().filter(|line| !line.starts_with('#'));
    lines.map(|line| line.rsplit_once(' ').unwrap().0.into()).collect()
}

/// The names of ohm's metrics in a text, a histogram's without its suffix.
fn names(text: &str) -> BTreeSet<&str> {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && !"_:".contains(c));
    let names = words.filter(|word| word.starts_with("ohm_") && !word.ends_with('_'));
    names
        .map(|name| ["_bucket", "_sum", "_count"].iter().fold(name, |name, end| name.trim_end_matches(end)))
        .collect()
}

#[test]
fn a_queues_share_use_demand_and_wait_are_what_its_jobs_make_them() {
    let c = Cluster::serving("queue = [{ name = 'teams.a', weight = 3 }, { name = 'teams.b' }]");
    let agent = c.agent("--simulate 2 --cpu 4");
    let running = c.submit("-q teams.a -n 8 --estimate 1h -- x");
    c.await_counts(running, [0, 8, 0, 0, 0]);
    c.submit("-q teams.b -n 3 --cpu 2 --estimate 1h -- x");
    eventually("the job is counted", || c.metric("ohm_queue_jobs{queue=\"teams\"}") == 2.0);
    for (series, value) in [
        (r#"ohm_queue_fair_share_ratio{queue="teams.b"}"#, 0.25),
        (r#"ohm_queue_share_ratio{queue="teams.a"}"#, 1.0),
        (r#"ohm_queue_demand_ratio{queue="teams.b"}"#, 0.75),
        (r#"ohm_queue_used{queue="teams",resource="cpu"}"#, 8.0),
        (r#"ohm_queue_demand{queue="teams",resource="cpu"}"#, 14.0),
        (r#"ohm_queue_wait_seconds_count{queue="teams.a"}"#, 8.0),
        (r#"ohm_queue_wait_seconds_count{queue="teams.b"}"#, 0.0),
        (r#"ohm_queue_longest_wait_seconds{queue="teams.a"}"#, 0.0),
        (r#"ohm_claims_total{scheduler="fair"}"#, 8.0),
        ("ohm_scheduler_decision_seconds_count", 1.0),
        ("ohm_scheduler_commit_seconds_count", 1.0),
        ("ohm_scheduler_replica_lag_changes_count", 1.0),
        ("ohm_agents", 1.0),
    ] {
        assert_eq!(c.metric(series), value, "{series}");
    }
    let wait = || c.metric(r#"ohm_queue_longest_wait_seconds{queue="teams.b"}"#);
    let earlier = wait();
    eventually("the wait grows, though nothing changes", || wait() > earlier);
    drop(agent);
    eventually("the agent is missed", || c.metric("ohm_agents") == 0.0);
    assert_eq!(c.metric("ohm_agent_connections_total"), 1.0);

    c.ok("cancel 2");
    c.write("config.toml", "queue = [{ name = 'teams.a' }, { name = 'teams.c' }]");
    c.ok("reload");
    eventually("the series follow the queues", || {
        let metrics = c.metrics();
        !metrics.contains("teams.b") && metrics.contains(r#"ohm_queue_tasks{queue="teams.c""#)
    });
    assert_eq!(c.metric(r#"ohm_queue_wait_seconds_count{queue="teams.a"}"#), 8.0);
}

#[test]
fn pitfall_metric_blow_up() {
    let c = Cluster::serving("");
    let _first = c.agent("--simulate 1 --name first");
    eventually("the node is counted", || c.metric("ohm_nodes") == 1.0);
    let before = series(&c);
    let _nodes = c.agent("--simulate 500");
    let job = |job| format!("[[job]]\nname = 'j{job}'\nestimate = 0\ncommand = ['x']\n");
    c.write("jobs.toml", String::from_iter((0..3000).map(job)));
    c.ok("run jobs.toml");
    assert_eq!((c.metric("ohm_jobs_finished_total"), series(&c)), (3000.0, before));
}

#[test]
fn only_the_thousand_queues_nearest_the_root_have_series() {
    let c = Cluster::serving(&String::from_iter(
        (0..1500).map(|user| format!("[[queue]]\nname = 'a.u{user}'\n")),
    ));
    let (queues, metrics) = (c.json("queues").as_array().unwrap().len(), c.metrics());
    assert_eq!(metrics.matches("\nohm_queue_jobs{").count(), 1000);
    assert_eq!(c.metric("ohm_queues_left_out"), queues as f64 - 1000.0);
    assert!(metrics.contains(r#"ohm_queue_jobs{queue="weighted"}"#));
}

#[test]
fn every_metric_is_documented_and_every_alert_reads_real_ones_and_is_tested() {
    let c = Cluster::serving(include_str!("../../examples/schedulers/cell.toml"));
    let _node = c.agent("--simulate 1");
    eventually("the node is counted", || c.metric("ohm_nodes") == 1.0);
    let read = |path: &str| fs::read_to_string(format!("{GRAFANA}/{path}")).unwrap();
    let (metrics, page, rules) =
        (c.metrics(), read("../docs/monitoring.md"), read("prometheus/ohm-alerts.yml"));
    let (served, mut documented, mut alerted) = (names(&metrics), names(&page), names(&rules));
    // tests/kube looks for these.
    for names in [&mut documented, &mut alerted] {
        names.retain(|name| !name.starts_with("ohm_kube_"));
    }
    assert_eq!(served, documented);
    assert_eq!(alerted.difference(&served).next(), None);

    let tests = read("prometheus/ohm-alerts.test.yml");
    for alert in rules.split("- alert: ").skip(1) {
        let name = alert.lines().next().unwrap();
        assert!(alert.contains("action: ") && tests.contains(&format!("alertname=\"{name}\"")), "{name}");
    }
}

#[test]
#[ignore = "needs Prometheus"]
fn promtool_passes_the_configuration_the_rules_and_their_tests() {
    let c = Cluster::empty();
    promtool(&c, "check config prometheus.yml", "");
    promtool(&c, "test rules ohm-alerts.test.yml", "");
}

/// Plain Omega beside ohm's defaults, so that there are conflicts to show.
const RIVALS: &str = "
    scheduler = [
        { name = 'plain', policy = 'fifo', queues = ['teams'], threads = 4, detection = 'coarse', avoid_conflicts = false },
        { name = 'tuned', policy = 'fair', queues = ['default'], threads = 2 },
    ]
    queue = [{ name = 'default' }, { name = 'teams.a' }, { name = 'teams.b' }]";

#[test]
#[ignore = "needs Prometheus"]
fn prometheus_scrapes_a_loaded_server_and_every_panel_has_data() {
    let c = Cluster::serving(RIVALS);
    let _nodes = c.agent("--simulate 100 --gpu 1");
    let prometheus = Prometheus::scraping(&c, c.access("access.json").0.trim_start_matches("http://"));
    let job = |queue| json!({ "command": ["x"], "queue": queue, "count": 20, "memory": "1Gi", "estimate": "100ms" });
    let jobs = Vec::from_iter(["default", "teams.a", "teams.b"].repeat(10).into_iter().map(job));
    prometheus.await_data(&["cell", "schedulers", "queues"], || {
        let (_, submitted) = answer(c.http("POST", "/v1/submissions").json(&json!({ "job": jobs })));
        c.ok(&format!("wait {}", submitted["ids"][29]));
    });
    promtool(&c, "check metrics", &c.metrics());
    eventually("every rule has been evaluated without a fault", || {
        let groups = prometheus.get("rules", &[])["groups"].take();
        let mut rules =
            groups.as_array().unwrap().iter().flat_map(|group| group["rules"].as_array().unwrap());
        rules.all(|rule| rule["health"] == "ok")
    });
    println!(
        "{} placements, {} claims lost",
        c.metric("ohm_placements_total"),
        c.metric("ohm_lost_claims_total")
    );
}
