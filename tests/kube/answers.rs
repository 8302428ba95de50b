//! Answers other than success, each from the real API server; and what is written beside bindings.

use serde_json::{Value, json};

use crate::binary;
use crate::cluster::{Cluster, condition, eventually, path_of, until};
use crate::manifests::{With, documents, node, pod};
use crate::ohm::Ohm;
use crate::servers::free_address;

fn answers(ohm: &Ohm, purpose: &str, code: u16) -> f64 {
    ohm.metric(&format!("ohm_kube_requests_total{{code=\"{code}\",purpose=\"{purpose}\""))
}

/// Admission settings take a moment to reach the API server's cache.
fn await_dry_run_answer(cluster: &Cluster, name: &str, code: u16) {
    let binding = json!({ "metadata": { "name": name }, "target": { "kind": "Node", "name": "n1" } });
    let path = format!("{}/binding?dryRun=All", cluster.pod_path(name));
    eventually(&format!("bindings get {code}"), || cluster.request("POST", &path, Some(&binding)).0 == code);
}

#[test]
#[ignore = "needs etcd and Kubernetes in $OHM_TEST_KUBE"]
fn a_refused_binding_frees_its_room_and_one_in_doubt_keeps_it() {
    let cluster = Cluster::start();
    cluster.create(node("n1", "1", "1Gi"));
    let rules = json!([{ "apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods/binding"] }]);
    let admission = |kind: &str, more: Value| {
        let head = json!({ "apiVersion": "admissionregistration.k8s.io/v1", "kind": kind, "metadata": { "name": "test" } });
        cluster.create(head.with(more))
    };
    let validation = json!({ "expression": "object.metadata.name != 'denied'", "message": "not this one" });
    let policy = json!({ "matchConstraints": { "resourceRules": rules }, "validations": [validation] });
    admission("ValidatingAdmissionPolicy", json!({ "spec": policy }));
    admission(
        "ValidatingAdmissionPolicyBinding",
        json!({ "spec": { "policyName": "test", "validationActions": ["Deny"] } }),
    );
    // Nothing listens there.
    let webhook = json!({
        "name": "down.example.com",
        "clientConfig": { "url": format!("https://{}", free_address()) },
        "rules": rules,
        "matchConditions": [{ "name": "one-pod", "expression": "object.metadata.name == 'doubted'" }],
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
    });
    let webhook = admission("ValidatingWebhookConfiguration", json!({ "webhooks": [webhook] }));
    cluster.create_all([pod("denied", "600m", "1Mi"), pod("doubted", "300m", "1Mi")]);
    await_dry_run_answer(&cluster, "denied", 422);
    await_dry_run_answer(&cluster, "doubted", 500);

    let ohm = cluster.ohm("");
    let message = cluster.await_waiting("denied", "SchedulerError");
    assert!(message.contains("not this one"), "{message}");
    cluster.create(pod("next", "600m", "1Mi"));
    cluster.await_bound("next");

    eventually("it is sent again", || answers(&ohm, "binding", 500) >= 3.0);
    cluster.create(pod("surplus", "300m", "1Mi"));
    cluster.await_waiting("surplus", "Unschedulable");
    cluster.delete(&path_of(&webhook));
    cluster.await_bound("doubted");
    assert_eq!(cluster.node_of("surplus"), None);
}

#[test]
#[ignore = "needs etcd and Kubernetes in $OHM_TEST_KUBE"]
fn a_throttled_burst_is_bound_and_then_each_event_is_written() {
    const POD_COUNT: usize = 200;
    let cluster = Cluster::start();
    cluster.apply(
        "
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: PriorityLevelConfiguration
metadata: {name: narrow}
spec:
  type: Limited
  limited: {nominalConcurrencyShares: 2, borrowingLimitPercent: 0, limitResponse: {type: Reject}}
---
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
metadata: {name: narrow}
spec:
  matchingPrecedence: 100
  priorityLevelConfiguration: {name: narrow}
  rules:
    - subjects: [{kind: ServiceAccount, serviceAccount: {name: ohm, namespace: ohm-system}}]
      resourceRules: [{apiGroups: [''], resources: [pods/binding], verbs: [create], namespaces: [default]}]
",
    );
    cluster.create_all((0..4).map(|number| node(&format!("n{number}"), "8", "8Gi")));
    cluster.create_all((0..POD_COUNT).map(|number| pod(&format!("p{number}"), "10m", "1Mi")));
    let ohm = cluster.ohm("");
    cluster.await_all_bound();
    assert!(answers(&ohm, "binding", 429) > 0.0);
    assert_eq!(ohm.metric("ohm_kube_bindings_total{result=\"refused\""), 0.0);

    eventually("the events are written", || {
        ohm.metric("ohm_kube_events_total{result=\"written\"") >= POD_COUNT as f64
    });
    let events = cluster.events("Scheduled");
    assert_eq!(events.len(), POD_COUNT);
    for (pod, node) in cluster.placements() {
        let note = format!("Successfully assigned default/{pod} to {node}");
        assert!(
            events.iter().any(|event| event["note"] == note && event["regarding"]["name"] == pod),
            "{note}"
        );
    }
}

#[test]
#[ignore = "needs etcd and Kubernetes in $OHM_TEST_KUBE"]
fn a_report_keeps_other_conditions_and_repeats_fold_into_a_series() {
    let cluster = Cluster::start();
    let n1 = path_of(&cluster.create(node("n1", "1", "1Gi")));
    cluster.create(pod("large", "2", "1Mi"));
    let status = format!("{}/status", cluster.pod_path("large"));
    cluster.patch(
        &status,
        json!({ "status": { "conditions": [{ "type": "example.com/Mine", "status": "True" }] } }),
    );
    let ohm = cluster.ohm("");
    let first = cluster.await_waiting("large", "Unschedulable");
    assert_eq!(condition(&cluster.pod("large"), "example.com/Mine")["status"], "True");

    // An old time shows whether it is moved.
    let mut conditions = cluster.pod("large")["status"]["conditions"].take();
    conditions
        .as_array_mut()
        .unwrap()
        .iter_mut()
        .for_each(|said| said["lastTransitionTime"] = "2020-01-01T00:00:00Z".into());
    cluster.patch(&status, json!({ "status": { "conditions": conditions } }));
    for is_cordoned in [true, false] {
        cluster.patch(&n1, json!({ "spec": { "unschedulable": is_cordoned } }));
        eventually("the message changes", || {
            (cluster.await_waiting("large", "Unschedulable") != first) == is_cordoned
        });
    }
    assert_eq!(
        condition(&cluster.pod("large"), "PodScheduled")["lastTransitionTime"],
        "2020-01-01T00:00:00Z"
    );
    let series = until("the first event is repeated", || {
        cluster
            .events("FailedScheduling")
            .into_iter()
            .find(|event| event["series"]["count"].as_u64() >= Some(2))
    });
    assert_eq!(series["note"], first);
    assert!(cluster.kubectl("describe pod large").contains(&first));

    // A new leader finds it said already.
    ohm.stop();
    let ohm = cluster.ohm("");
    cluster.create(pod("small", "100m", "1Mi"));
    cluster.await_bound("small");
    eventually("all is written", || ohm.metric("ohm_kube_writes_pending") == 0.0);
    assert_eq!(answers(&ohm, "status", 200), 0.0);
}

#[test]
#[ignore = "needs etcd and Kubernetes in $OHM_TEST_KUBE"]
fn a_rotated_token_is_read_when_the_old_one_is_refused() {
    let cluster = Cluster::start();
    cluster.create(node("n1", "8", "8Gi"));
    let ohm = cluster.ohm("");
    // A token is good only for the account of the same UID.
    let account =
        documents("{apiVersion: v1, kind: ServiceAccount, metadata: {name: ohm, namespace: ohm-system}}")
            .remove(0);
    cluster.delete(&path_of(&account));
    cluster.create(account);
    ohm.write("token", cluster.token());
    eventually("the old token is refused", || ohm.metric("ohm_kube_requests_total{code=\"401\"") > 0.0);
    cluster.create(pod("web", "1", "1Gi"));
    cluster.await_bound("web");
    assert_eq!(ohm.metric("ohm_kube_bindings_total{result=\"refused\""), 0.0);
}

#[test]
fn a_cluster_that_cannot_be_used_is_named_with_the_cause() {
    let home = binary::Cluster::empty();
    let fails = |file: &str, causes: &[&str]| {
        let mut command =
            home.command(&format!("serve --kubernetes --kubeconfig {file} --listen 127.0.0.1:0"));
        let ran = home.finish(command.env_remove("HTTPS_PROXY").env_remove("https_proxy"));
        assert!(ran.status != 0 && causes.iter().all(|cause| ran.stderr.contains(cause)), "{}", ran.stderr);
    };
    fails("missing.yaml", &["missing.yaml", "No such file"]);
    home.write("empty.yaml", "{}");
    fails("empty.yaml", &["empty.yaml", "context"]);
    let server = format!("http://{}", free_address());
    let config = json!({
        "current-context": "c",
        "clusters": [{ "name": "c", "cluster": { "server": server } }],
        "contexts": [{ "name": "c", "context": { "cluster": "c" } }],
    });
    home.write("down.yaml", config.to_string());
    fails("down.yaml", &[&server, "refused"]);
}
