//! The mirror: what ohm makes of nodes and pods as they change, and what its commands say of them.

use serde_json::{Value, json};

use crate::cluster::{Cluster, NODES, PODS, eventually};
use crate::manifests::With;
use crate::ohm::Ohm;
use crate::scenes::{labels, node, on, pod, spec};

#[test]
#[ignore = "needs etcd and Kubernetes in $OHM_TEST_KUBE"]
fn the_cell_follows_the_cluster() {
    let cluster = Cluster::start();
    let ohm = cluster.ohm("");
    for scene in [
        room_comes_and_goes,
        a_pod_may_be_seen_before_its_node,
        a_resized_pod_is_charged_anew,
        labels_are_read_afresh,
        gates_and_claims_hold_a_pod_back,
        a_refused_binding_gives_its_room_back,
        an_owners_pods_are_one_job,
        a_job_controller_runs_to_completion,
        the_example_does_as_the_manual_says,
        commands_that_need_kubectl_say_so,
    ] {
        scene(&cluster, &ohm);
        cluster.clear(&ohm);
    }
    assert_eq!(ohm.metric("ohm_scheduler_incidents_total"), 0.0);
    assert_eq!(ohm.list("state"), ["access.json"]);

    let standby = cluster.ohm("");
    assert_eq!(standby.probe("/readyz").unwrap(), "standby\n");
    standby.fails("jobs", 1, "is a standby");
}

fn foreign() -> Value {
    spec(json!({ "schedulerName": "other" }))
}

fn room_comes_and_goes(cluster: &Cluster, ohm: &Ohm) {
    cluster.create(node("n", 4));
    cluster.create(pod("theirs", 2).with(foreign()).with(on("n")));
    cluster.create(pod("unasked", 1).with(foreign()));
    cluster.create(pod("first", 2));
    assert_eq!(cluster.await_bound("first"), "n");
    cluster.create(pod("second", 2));
    let said = cluster.await_waiting("second", "Unschedulable");
    assert!(said.starts_with("0/1 nodes are available: 1 Insufficient cpu"), "{said}");
    assert!(ohm.ok("why default/second").contains("too little free cpu"));
    assert!(ohm.ok("why default/first").contains("has run on n"));
    assert!(ohm.ok("why default/theirs").contains("counts in no queue"));
    assert_eq!(ohm.json("status default/first")["state"], "running");
    ohm.fails("why default/unasked", 1, "another scheduler");
    eventually("the event is written", || !cluster.events("FailedScheduling").is_empty());
    // One that was placed at once was told nothing.
    assert!(cluster.events("FailedScheduling").iter().all(|event| event["regarding"]["name"] == "second"));

    // A terminating pod keeps its room, and a finished one does not.
    cluster.request("DELETE", &cluster.pod_path("theirs"), None);
    cluster.create(pod("marker", 0));
    cluster.await_bound("marker");
    assert_eq!(cluster.node_of("second"), None);
    let refusal = json!({ "status": { "phase": "Failed", "reason": "OutOfcpu" } });
    cluster.patch(&format!("{}/status", cluster.pod_path("first")), refusal);
    cluster.await_bound("second");
    eventually("the refusal is counted", || ohm.metric("ohm_kube_kubelet_refusals_total") == 1.0);

    let resize = |cpu: &str| {
        cluster.patch(&format!("{NODES}/n/status"), json!({ "status": { "allocatable": { "cpu": cpu } } }));
    };
    resize("2");
    eventually("the node has shrunk", || ohm.json("nodes")[0]["capacity"]["cpu"] == 2000);
    cluster.delete(&cluster.pod_path("theirs"));
    cluster.create(pod("third", 1));
    cluster.await_waiting("third", "Unschedulable");
    resize("3");
    cluster.await_bound("third");
    assert_eq!(cluster.node_of("unasked"), None);
}

fn a_pod_may_be_seen_before_its_node(cluster: &Cluster, ohm: &Ohm) {
    cluster.create(pod("early", 2).with(on("n")));
    cluster.create(pod("late", 1));
    cluster.await_waiting("late", "Unschedulable");
    for _ in 0..2 {
        assert!(ohm.ok("why default/early").contains("not in the cluster"));
        cluster.create(node("n", 2));
        eventually("the node is charged", || ohm.json("nodes")[0]["used"]["cpu"] == 2000);
        cluster.delete(NODES);
        eventually("the node is gone", || ohm.json("nodes") == json!([]));
    }
    assert_eq!(cluster.node_of("late"), None);

    // Someone else binds it.
    cluster.create(node("small", 0));
    cluster.post(
        &format!("{PODS}/late/binding"),
        &json!({ "metadata": { "name": "late" }, "target": { "name": "small" } }),
    );
    eventually("it is followed", || ohm.ok("why default/late").contains("has run on small"));
}

fn a_resized_pod_is_charged_anew(cluster: &Cluster, ohm: &Ohm) {
    cluster.create_all([node("n", 3), pod("elastic", 3)]);
    cluster.await_bound("elastic");
    cluster.create(pod("next", 2));
    cluster.await_waiting("next", "Unschedulable");
    let job = ohm.json("status default/elastic")["id"].clone();
    let mut resized = cluster.pod("elastic");
    resized["spec"]["containers"][0]["resources"]["requests"]["cpu"] = "1".into();
    assert_eq!(cluster.request("PUT", &format!("{PODS}/elastic/resize"), Some(&resized)).0, 200);
    cluster.await_bound("next");
    assert_eq!(ohm.json("status default/elastic")["id"], job);
}

fn labels_are_read_afresh(cluster: &Cluster, _: &Ohm) {
    cluster.create_all([node("n", 4), pod("noisy", 1).with(labels(json!({ "is": "loud" })))]);
    cluster.await_bound("noisy");
    let term = json!({ "topologyKey": "kubernetes.io/hostname", "labelSelector": { "matchLabels": { "is": "loud" } } });
    let shy = json!({ "affinity": { "podAntiAffinity": { "requiredDuringSchedulingIgnoredDuringExecution": [term] } } });
    cluster.create(pod("shy", 1).with(spec(shy)));
    cluster.await_waiting("shy", "Unschedulable");
    cluster.patch(&cluster.pod_path("noisy"), labels(json!({ "is": "quiet" })));
    cluster.await_bound("shy");
}

fn gates_and_claims_hold_a_pod_back(cluster: &Cluster, ohm: &Ohm) {
    let volumes = json!([{ "name": "data", "persistentVolumeClaim": { "claimName": "data" } }]);
    cluster.create_all([
        node("a", 4),
        node("b", 4),
        pod("gated", 1).with(spec(json!({ "schedulingGates": [{ "name": "example.com/wait" }] }))),
        pod("stateful", 1).with(spec(json!({ "volumes": volumes }))),
    ]);
    let why = |pod: &str| ohm.run(&format!("why default/{pod}")).stdout;
    eventually("both say why", || {
        why("gated").contains("example.com/wait") && why("stateful").contains("data")
    });
    ohm.fails("status default/gated", 1, "is in no job");
    assert_eq!(cluster.bound(), [""; 0]);

    let tightened = json!({ "schedulingGates": null, "nodeSelector": { "kubernetes.io/hostname": "b" } });
    cluster.patch(&cluster.pod_path("gated"), spec(tightened));
    assert_eq!(cluster.await_bound("gated"), "b");
    cluster.apply(
        r#"
apiVersion: v1
kind: PersistentVolume
metadata: { name: disk }
spec: { capacity: { storage: 1Gi }, accessModes: [ReadWriteOnce], hostPath: { path: /data } }
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: { name: data, annotations: { pv.kubernetes.io/bind-completed: "yes" } }
spec: { volumeName: disk, accessModes: [ReadWriteOnce], resources: { requests: { storage: 1Gi } } }
"#,
    );
    cluster.await_bound("stateful");
}

fn a_refused_binding_gives_its_room_back(cluster: &Cluster, _: &Ohm) {
    cluster.refuse_bindings("unwelcome");
    cluster.create_all([node("n", 1), pod("unwelcome", 1)]);
    assert!(cluster.await_waiting("unwelcome", "SchedulerError").contains("not this one"));
    cluster.create(pod("welcome", 1));
    cluster.await_bound("welcome");
    cluster.stop_refusing();
    cluster.delete(&cluster.pod_path("welcome"));
    cluster.await_bound("unwelcome");
}

fn an_owners_pods_are_one_job(cluster: &Cluster, ohm: &Ohm) {
    let owner = json!({ "apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "web", "uid": "1", "controller": true });
    let replica = |n: u32, memory: u32| {
        let replica = crate::manifests::pod(&format!("web-{n}"), "0", &format!("{memory}Mi"));
        replica.with(json!({ "metadata": { "ownerReferences": [owner] } }))
    };
    cluster.create_all((0..10).map(|n| replica(n, 1)).chain([node("n", 1)]));
    cluster.await_all_bound();
    (0..5).for_each(|n| cluster.delete(&cluster.pod_path(&format!("web-{n}"))));
    let tasks = json!({ "pending": 0, "running": 5, "succeeded": 0, "failed": 0, "cancelled": 0 });
    eventually("five are left", || ohm.json("jobs")[0]["tasks"] == tasks);
    assert_eq!(ohm.json("jobs").as_array().unwrap().len(), 1);
    assert_eq!(ohm.json("jobs")[0]["name"], "replicaset/web");

    // More shapes than one job takes.
    cluster.create_all((10..90).map(|n| replica(n, n)));
    cluster.await_all_bound();
    assert_eq!(ohm.json("jobs").as_array().unwrap().len(), 2);
}

fn a_job_controller_runs_to_completion(cluster: &Cluster, _: &Ohm) {
    let _controller = cluster.controller_manager("job-controller");
    let template = json!({ "spec": pod("any", 1)["spec"] }).with(spec(json!({ "restartPolicy": "Never" })));
    cluster.create(node("n", 3));
    cluster.create(json!({
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": { "name": "batch" },
        "spec": { "completions": 9, "parallelism": 5, "completionMode": "Indexed", "template": template },
    }));
    eventually("the job is complete", || {
        let running =
            cluster.pods_that(|pod| pod["spec"]["nodeName"] == "n" && pod["status"]["phase"] == "Pending");
        assert!(running.len() <= 3, "{running:?}");
        running.iter().for_each(|name| cluster.set_phase(name, "Succeeded"));
        cluster.get("/apis/batch/v1/namespaces/default/jobs/batch")["status"]["succeeded"] == 9
    });
}

fn the_example_does_as_the_manual_says(cluster: &Cluster, ohm: &Ohm) {
    let _controller = cluster.controller_manager("job-controller");
    cluster.create_all([node("a", 4), node("b", 4)]);
    cluster.kubectl(concat!("apply -f ", env!("CARGO_MANIFEST_DIR"), "/examples/kubernetes/pods.yaml"));
    eventually("the job's pods are bound", || cluster.bound().len() == 4);
    assert_eq!(cluster.placements().into_values().filter(|node| node == "a").count(), 2);
    cluster.await_waiting("huge", "Unschedulable");
    assert!(cluster.kubectl("describe pod huge").contains("PodScheduled"));
    assert!(ohm.ok("jobs").contains("job/naps") && ohm.ok("why default/huge").contains("no node could hold"));
    // Only their controller would lift these.
    for name in cluster.bound() {
        cluster.patch(&cluster.pod_path(&name), json!({ "metadata": { "finalizers": null } }));
    }
}

fn commands_that_need_kubectl_say_so(_: &Cluster, ohm: &Ohm) {
    for line in ["submit -- true", "run -- true", "submit --dry-run -- true"] {
        ohm.fails(line, 1, "there is no speculation");
    }
    for line in ["cancel 1", "retry 1", "scale 1 2", "logs 1", "node cordon n"] {
        ohm.fails(line, 1, "kubectl");
    }
    assert!(!ohm.ok("schedulers").contains("speculation"));
    assert_eq!(ohm.json("conflicts"), json!([]));
    assert_eq!(ohm.http("GET", "/v1/agent/1").send().unwrap().status(), 403);
}
