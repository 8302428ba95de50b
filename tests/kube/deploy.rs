//! The manifests in `deploy/`.

use serde_json::{Value, json};

use crate::cluster::{Cluster, DEPLOY, until};

fn may(cluster: &Cluster, verb: &str, group: &str, resource: &str, namespace: &str, name: &str) -> bool {
    let attributes =
        json!({ "verb": verb, "group": group, "resource": resource, "namespace": namespace, "name": name });
    let spec = json!({ "user": "system:serviceaccount:ohm-system:ohm", "resourceAttributes": attributes });
    cluster.post("/apis/authorization.k8s.io/v1/subjectaccessreviews", &json!({ "spec": spec }))["status"]["allowed"]
        == true
}

#[test]
#[ignore = "needs etcd and Kubernetes in $OHM_TEST_KUBE"]
fn the_manifests_apply_and_grant_little() {
    let cluster = Cluster::without_ohm();
    let said = cluster.kubectl(&format!("apply --validate=strict --kustomize {DEPLOY}"));
    assert!(!said.contains("Warning"), "{said}");

    // The namespace admits only pods that meet the restricted standard.
    let _controllers = cluster.controller_manager("deployment-controller,replicaset-controller");
    let pods: Vec<Value> = until("there are two replicas", || {
        Some(cluster.list("/api/v1/namespaces/ohm-system/pods")).filter(|pods| pods.len() == 2)
    });
    let settings = pods[0]["spec"]["volumes"][0]["configMap"]["name"].as_str().unwrap();
    let settings = cluster.get(&format!("/api/v1/namespaces/ohm-system/configmaps/{settings}"));
    assert!(settings["data"]["ohm.toml"].is_string());

    assert!(may(&cluster, "update", "coordination.k8s.io", "leases", "ohm-system", "ohm"));
    for (verb, group, resource, namespace, name) in [
        ("update", "coordination.k8s.io", "leases", "kube-system", "kube-scheduler"),
        ("update", "coordination.k8s.io", "leases", "ohm-system", "other"),
        ("list", "", "secrets", "default", ""),
        ("create", "", "pods", "default", ""),
        ("patch", "", "pods", "default", "web"),
        ("delete", "", "pods", "default", "web"),
        ("patch", "", "nodes", "", "n1"),
    ] {
        assert!(!may(&cluster, verb, group, resource, namespace, name), "{verb} {resource} {name}");
    }
}
