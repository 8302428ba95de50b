//! The dashboard for Kubernetes mode, on a real Prometheus.

#[path = "../e2e/prometheus.rs"]
mod prometheus;

use self::prometheus::{GRAFANA, Prometheus, promtool};
use crate::binary;
use crate::cluster::Cluster;
use crate::scenes::{node, pod};

#[test]
#[ignore = "needs Prometheus, and etcd and Kubernetes in $OHM_TEST_KUBE"]
fn every_panel_has_data() {
    let cluster = Cluster::start();
    let ohm = cluster.ohm("");
    let prometheus = Prometheus::scraping(&ohm, ohm.access("access.json").0.trim_start_matches("http://"));
    cluster.create(node("n", 4));
    cluster.create_all([pod("fits", 2), pod("waits", 8)]);
    cluster.await_bound("fits");
    prometheus.await_data(&["kubernetes"], || std::thread::sleep(std::time::Duration::from_millis(200)));

    let metrics = ohm.metrics();
    promtool(&ohm, "check metrics", &metrics);
    assert_eq!(ohm.metric("ohm_queue_wait_seconds_count{queue=\"default\"}"), 1.0);
    let rules = std::fs::read_to_string(format!("{GRAFANA}/prometheus/ohm-alerts.yml")).unwrap();
    let words = rules.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    words
        .filter(|word| word.starts_with("ohm_kube_"))
        .for_each(|name| assert!(metrics.contains(name), "{name}"));
}
