//! Preemption. No kubelet runs, so a victim stays until the test removes it.

use serde_json::{Value, json};

use crate::cluster::{Cluster, condition, eventually, until};
use crate::manifests::With;
use crate::ohm::Ohm;
use crate::scenes::{labels, node, on, pod, spec};

const CONFIG: &str = r#"
queue = [
    { name = "default", preempt = true, min_run_time = "0s" },
    { name = "red", preempt = true, guarantee = "50%" },
]
"#;

fn class(name: &str) -> Value {
    spec(json!({ "priorityClassName": name }))
}

fn await_nominated(cluster: &Cluster, name: &str) -> String {
    until("the pod is nominated", || {
        cluster.pod(name)["status"]["nominatedNodeName"].as_str().map(String::from)
    })
}

fn await_victims(cluster: &Cluster) -> Vec<String> {
    until("a pod is evicted", || Some(cluster.terminating()).filter(|victims| !victims.is_empty()))
}

/// Until ohm has heard of all pods so far, and has had a round with them.
fn settle(cluster: &Cluster, marker: &str) {
    cluster.create(pod(marker, 0));
    cluster.await_bound(marker);
}

#[test]
#[ignore = "needs etcd and Kubernetes in $OHM_TEST_KUBE"]
fn room_is_made_within_budgets_and_kept_across_a_restart() {
    let cluster = Cluster::start();
    cluster.create_namespaces(&["red"]);
    for (name, value, policy) in [("middle", 5, None), ("high", 10, None), ("polite", 20, Some("Never"))] {
        cluster.create(json!({
            "apiVersion": "scheduling.k8s.io/v1",
            "kind": "PriorityClass",
            "metadata": { "name": name },
            "value": value,
            "preemptionPolicy": policy,
        }));
    }
    let ohm = cluster.ohm(CONFIG);
    for scene in [
        only_what_is_in_the_way_goes,
        some_pods_never_evict,
        a_budget_spares_its_pods,
        a_refusal_leads_to_another_victim,
        a_queue_reclaims_its_guarantee,
    ] {
        scene(&cluster, &ohm);
        cluster.clear(&ohm);
    }

    cluster.create_all([node("n", 2), pod("low-1", 1).with(on("n")), pod("low-2", 1).with(on("n"))]);
    settle(&cluster, "marker");
    cluster.create(pod("urgent", 2).with(class("high")));
    assert_eq!(await_nominated(&cluster, "urgent"), "n");
    eventually("both are evicted", || cluster.terminating() == ["low-1", "low-2"]);
    assert_eq!(condition(&cluster.pod("low-1"), "DisruptionTarget")["reason"], "PreemptionByScheduler");
    ohm.stop();
    cluster.delete(&cluster.pod_path("low-1"));
    cluster.create(pod("opportunist", 1));
    let _ohm = cluster.ohm(CONFIG);
    settle(&cluster, "second-marker");
    assert_eq!([cluster.node_of("urgent"), cluster.node_of("opportunist")], [None, None]);
    cluster.delete(&cluster.pod_path("low-2"));
    assert_eq!(cluster.await_bound("urgent"), "n");
}

fn only_what_is_in_the_way_goes(cluster: &Cluster, _: &Ohm) {
    let with_port = |name: &str| {
        let mut pod = pod(name, 1);
        pod["spec"]["containers"][0]["ports"] = json!([{ "containerPort": 80, "hostPort": 80 }]);
        pod
    };
    cluster.create_all([
        node("n", 8),
        with_port("listener").with(on("n")),
        pod("bystander", 1).with(on("n")),
    ]);
    settle(cluster, "marker");
    cluster.create(with_port("urgent").with(class("high")));
    assert_eq!(await_nominated(cluster, "urgent"), "n");
    assert_eq!(await_victims(cluster), ["listener"]);
    settle(cluster, "second-marker");
    assert_eq!(cluster.node_of("urgent"), None);
    cluster.delete(&cluster.pod_path("listener"));
    cluster.await_bound("urgent");
    assert_eq!(cluster.terminating(), [""; 0]);
}

fn some_pods_never_evict(cluster: &Cluster, _: &Ohm) {
    let theirs = pod("theirs", 2).with(spec(json!({ "schedulerName": "other" })));
    cluster.create_all([node("a", 1), node("b", 2), pod("low", 1).with(on("a")), theirs.with(on("b"))]);
    settle(cluster, "marker");
    cluster.create_all([
        pod("polite", 1).with(class("polite")),
        pod("equal", 1),
        pod("wide", 2).with(class("high")),
    ]);
    ["polite", "equal", "wide"].into_iter().for_each(|name| _ = cluster.await_waiting(name, "Unschedulable"));
    assert_eq!(cluster.terminating(), [""; 0]);
    cluster.delete(&cluster.pod_path("low"));
    cluster.await_bound("polite");
}

/// The victim of choice is `cheap`, on node `a`.
fn fill_two_nodes(cluster: &Cluster) {
    let cheap = pod("cheap", 1).with(on("a")).with(labels(json!({ "app": "db" })));
    cluster.create_all([
        node("a", 1),
        node("b", 1),
        cheap,
        pod("dear", 1).with(on("b")).with(class("middle")),
    ]);
    ["cheap", "dear"].into_iter().for_each(|name| cluster.set_phase(name, "Running"));
    settle(cluster, "marker");
}

fn expect_dear_to_go(cluster: &Cluster) {
    cluster.create(pod("urgent", 1).with(class("high")));
    assert_eq!(await_victims(cluster), ["dear"]);
    eventually("it is nominated there", || await_nominated(cluster, "urgent") == "b");
    cluster.delete(&cluster.pod_path("dear"));
    assert_eq!(cluster.await_bound("urgent"), "b");
}

fn a_budget_spares_its_pods(cluster: &Cluster, ohm: &Ohm) {
    let budget = cluster.create(json!({
        "apiVersion": "policy/v1",
        "kind": "PodDisruptionBudget",
        "metadata": { "name": "db" },
        "spec": { "minAvailable": 1, "selector": { "matchLabels": { "app": "db" } } },
    }));
    fill_two_nodes(cluster);
    expect_dear_to_go(cluster);
    assert!(!ohm.log().contains("forbids evicting"), "it was not even tried");
    cluster.delete(&crate::cluster::path_of(&budget));
}

fn a_refusal_leads_to_another_victim(cluster: &Cluster, ohm: &Ohm) {
    cluster.refuse_evictions("cheap");
    fill_two_nodes(cluster);
    expect_dear_to_go(cluster);
    assert!(ohm.log().contains("cannot evict default/cheap"));
    cluster.stop_refusing();
}

fn a_queue_reclaims_its_guarantee(cluster: &Cluster, _: &Ohm) {
    cluster.create_all(
        (0..4).map(|n| pod(&format!("borrower-{n}"), 1).with(class("high"))).chain([node("n", 4)]),
    );
    cluster.await_all_bound();
    cluster.create_all((0..4).map(|n| pod(&format!("red/owner-{n}"), 1)));
    let mut gone = 0;
    eventually("red has half", || {
        let victims = cluster.terminating();
        victims.iter().for_each(|victim| cluster.delete(&cluster.pod_path(victim)));
        gone += victims.len();
        cluster.bound().iter().filter(|name| name.starts_with("owner")).count() == 2
    });
    assert_eq!((gone, cluster.terminating().len()), (2, 0));
}
