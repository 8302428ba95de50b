//! Queues: who may use them, their policies, shares and limits.

use serde_json::{Value, json};

use crate::cluster::{Cluster, eventually};
use crate::manifests::With;
use crate::ohm::Ohm;
use crate::scenes::{labels, node, pod};

const POLICIES: [&str; 6] = ["fifo", "fair", "capacity", "weighted", "fuzzy", "flow"];
const CONFIG: &str = r#"
queue = [
    { name = "fifo", submit = ["*"] }, { name = "fair", submit = ["*"] }, { name = "capacity", submit = ["*"] },
    { name = "weighted", submit = ["*"] }, { name = "fuzzy", submit = ["*"] }, { name = "flow", submit = ["*"] },
    { name = "red", weight = 3 }, { name = "blue" }, { name = "vip", submit = ["red"] },
    { name = "capped", submit = ["*"], limit = { cpu = 2 } },
    { name = "single", submit = ["*"], max_jobs = 2, max_running_jobs = 1 },
]
"#;

fn in_queue(name: &str) -> Value {
    labels(json!({ "ohm/queue": name }))
}

#[test]
#[ignore = "needs etcd and Kubernetes in $OHM_TEST_KUBE"]
fn pods_are_shared_out_by_their_queues() {
    let cluster = Cluster::start();
    cluster.create_namespaces(&["red", "blue"]);
    let ohm = cluster.ohm(CONFIG);
    for scene in [
        each_policy_places_by_priority,
        namespaces_get_their_shares,
        jobs_wait_for_a_place,
        rights_are_checked,
    ] {
        scene(&cluster, &ohm);
        cluster.clear(&ohm);
    }
    assert_eq!(ohm.metric("ohm_scheduler_incidents_total"), 0.0);

    cluster.create_all([node("n", 8), pod("first", 2).with(in_queue("capped"))]);
    cluster.await_bound("first");
    ohm.stop();
    cluster.create(pod("second", 1).with(in_queue("capped")));
    let ohm = cluster.ohm(CONFIG);
    assert!(
        cluster.await_waiting("second", "QuotaExceeded").contains(r#"queue "capped" over its limit of cpu"#)
    );
    assert_eq!(ohm.metric("ohm_placements_total"), 0.0);
    // A label cannot move what runs out from under its limit.
    cluster.patch(&cluster.pod_path("first"), in_queue("fair"));
    cluster.create(pod("marker", 0));
    cluster.await_bound("marker");
    assert_eq!(cluster.node_of("second"), None);
    cluster.delete(&cluster.pod_path("first"));
    cluster.await_bound("second");
}

fn each_policy_places_by_priority(cluster: &Cluster, ohm: &Ohm) {
    cluster.create(json!({
        "apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": { "name": "high" }, "value": 10,
    }));
    for policy in POLICIES {
        let own = |name: &str| {
            let selector = json!({ "spec": { "nodeSelector": { "kubernetes.io/hostname": policy } } });
            pod(&format!("{policy}-{name}"), 1).with(in_queue(policy)).with(selector)
        };
        cluster.create_all([own("low-1"), own("low-2")]);
        cluster.create(own("urgent").with(json!({ "spec": { "priorityClassName": "high" } })));
    }
    ohm.await_waiting(18);
    cluster.create_all(POLICIES.map(|policy| node(policy, 1)));
    for policy in POLICIES {
        assert_eq!(cluster.await_bound(&format!("{policy}-urgent")), policy);
        cluster.set_phase(&format!("{policy}-urgent"), "Succeeded");
    }
    eventually("the room is used again", || cluster.bound().len() == 12);
    for policy in POLICIES {
        assert_eq!(ohm.metric(&format!("ohm_placements_total{{scheduler=\"{policy}\"}}")), 2.0, "{policy}");
    }
}

fn namespaces_get_their_shares(cluster: &Cluster, ohm: &Ohm) {
    for team in ["blue", "red"] {
        cluster.create_all((0..8).map(|n| pod(&format!("{team}/{team}-{n}"), 1)));
    }
    ohm.await_waiting(16);
    cluster.create(node("n", 8));
    eventually("the node is full", || cluster.bound().len() == 8);
    assert_eq!(cluster.bound().iter().filter(|name| name.starts_with("red")).count(), 6);
}

fn jobs_wait_for_a_place(cluster: &Cluster, _: &Ohm) {
    cluster.create(node("n", 8));
    cluster.create(pod("one", 1).with(in_queue("single")));
    cluster.await_bound("one");
    ["two", "three"].into_iter().for_each(|name| _ = cluster.create(pod(name, 1).with(in_queue("single"))));
    assert!(cluster.await_waiting("two", "QuotaExceeded").contains("max_running_jobs"));
    assert!(cluster.await_waiting("three", "QuotaExceeded").contains("2 unfinished jobs"));
    for (ends, starts) in [("one", "two"), ("two", "three")] {
        cluster.set_phase(ends, "Succeeded");
        cluster.await_bound(starts);
    }
}

fn rights_are_checked(cluster: &Cluster, ohm: &Ohm) {
    let wishes = [
        ("red/allowed", "vip"),
        ("blue/unlisted", "vip"),
        ("blue/trespasser", "red"),
        ("blue/inventor", "new"),
    ];
    cluster.create_all(
        wishes.map(|(name, queue)| pod(name, 1).with(in_queue(queue))).into_iter().chain([node("n", 8)]),
    );
    cluster.await_bound("red/allowed");
    for (name, cause) in [
        ("unlisted", "on no `submit` list"),
        ("trespasser", "has no `submit` list"),
        ("inventor", "no queue"),
    ] {
        assert!(cluster.await_waiting(&format!("blue/{name}"), "QueueRefused").contains(cause));
        assert!(ohm.ok(&format!("why blue/{name}")).contains(cause));
    }

    let mut config: Value = serde_json::from_str(&ohm.read("config.json")).unwrap();
    config["queue"].as_array_mut().unwrap().push(json!({ "name": "new", "submit": ["blue"] }));
    ohm.write("config.json", config.to_string());
    ohm.ok("reload");
    cluster.await_bound("blue/inventor");
    cluster.patch(&cluster.pod_path("blue/unlisted"), labels(json!({ "ohm/queue": null })));
    cluster.await_bound("blue/unlisted");
    assert_eq!(ohm.json("status blue/unlisted")["queue"], "blue");
    assert_eq!(cluster.node_of("blue/trespasser"), None);
}
