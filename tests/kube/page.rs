//! The web page, on a leader and on a standby.

use serde_json::json;

use crate::browser::Browser;
use crate::cluster::Cluster;
use crate::manifests::With;
use crate::scenes::{labels, node, pod};

#[test]
#[ignore = "needs Chromium, and etcd and Kubernetes in $OHM_TEST_KUBE"]
fn the_page_shows_pods_and_offers_no_action() {
    let cluster = Cluster::start();
    let leader = cluster.ohm("");
    cluster.create_all([node("n", 4), pod("first", 3)]);
    cluster.await_bound("first");
    cluster.create_all([pod("second", 2), pod("stray", 1).with(labels(json!({ "ohm/queue": "none" })))]);
    let standby = cluster.ohm("");

    let mut page = Browser::start();
    page.open(leader.ok("ui").trim());
    page.await_text(".tiles", "Nodes 1 all ready CPU 75% 3 of 4");
    page.focus("canvas");
    page.press("Enter");
    page.await_text("[aria-label=n]", "first");
    assert_eq!(page.count("main button"), 0);
    page.choose("Queues");
    page.await_text("tbody", "default 75%");
    page.choose("Schedulers");
    page.await_text("[aria-label='Who lost to whom']", "No scheduler has lost a race");
    for (pod, place, text) in [
        ("default/first", ".timeline", "running"),
        ("default/second", "[aria-label='Why it waits']", "cpu"),
        ("default/stray", "[aria-label='Why it waits']", "no queue"),
    ] {
        page.go("#/jobs");
        page.await_text("tbody", "second");
        page.type_in("input", pod);
        page.press("Enter");
        page.await_text(place, text);
        assert_eq!(page.count("main button, .logs, .fault"), 0);
    }

    page.open(standby.ok("ui").trim());
    page.await_text("main", "This replica is a standby");
    leader.stop();
    page.await_text(".tiles", "CPU 75% 3 of 4");
    assert_eq!(page.faults().first(), None);
}
