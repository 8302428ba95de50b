//! What the tests of pods, queues, gangs and preemption have in common. Each plays several scenes in one cluster.

use serde_json::{Value, json};

use crate::cluster::{Cluster, NODES, eventually};
use crate::manifests::{self, With};
use crate::ohm::Ohm;

/// Only CPU is ever short.
pub fn node(name: &str, cpu: u32) -> Value {
    manifests::node(name, &cpu.to_string(), "100Gi")
}

/// `name` may be `namespace/name`.
pub fn pod(name: &str, cpu: u32) -> Value {
    let (namespace, name) = name.split_once('/').unwrap_or(("default", name));
    manifests::pod(name, &cpu.to_string(), "1Mi").with(json!({ "metadata": { "namespace": namespace } }))
}

pub fn labels(labels: Value) -> Value {
    json!({ "metadata": { "labels": labels } })
}

pub fn spec(spec: Value) -> Value {
    json!({ "spec": spec })
}

pub fn on(node: &str) -> Value {
    spec(json!({ "nodeName": node }))
}

impl Cluster {
    pub fn create_namespaces(&self, names: &[&str]) {
        let namespace =
            |name| json!({ "apiVersion": "v1", "kind": "Namespace", "metadata": { "name": name } });
        self.create_all(names.iter().map(namespace));
    }

    pub fn all_pods(&self) -> Vec<Value> {
        self.list("/api/v1/pods")
    }

    /// The names of the pods of any namespace that pass, sorted.
    pub fn pods_that(&self, passes: impl Fn(&Value) -> bool) -> Vec<String> {
        let pods = self.all_pods().into_iter().filter(passes);
        let mut names = Vec::from_iter(pods.map(|pod| pod["metadata"]["name"].as_str().unwrap().to_owned()));
        names.sort();
        names
    }

    pub fn bound(&self) -> Vec<String> {
        self.pods_that(|pod| pod["spec"]["nodeName"].is_string())
    }

    /// With no kubelet, a pod that is evicted stays so.
    pub fn terminating(&self) -> Vec<String> {
        self.pods_that(|pod| pod["metadata"]["deletionTimestamp"].is_string())
    }

    /// Makes the API server refuse to bind the pods of this name, until the policy `refuse` is deleted.
    pub fn refuse_bindings(&self, name: &str) {
        self.refuse("pods/binding", name, json!({ "kind": "Binding", "target": { "name": "none" } }));
    }

    pub fn refuse_evictions(&self, name: &str) {
        self.refuse("pods/eviction", name, json!({ "apiVersion": "policy/v1", "kind": "Eviction" }));
    }

    fn refuse(&self, resource: &str, name: &str, probe: Value) {
        self.apply(&format!(
            r#"
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {{ name: refuse }}
spec:
  matchConstraints:
    resourceRules: [{{ apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [{resource}] }}]
  validations: [{{ expression: "!(request.name in ['{name}', 'probe'])", message: not this one }}]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {{ name: refuse }}
spec: {{ policyName: refuse, validationActions: [Deny] }}
"#
        ));
        let path = format!("{}{}", self.pod_path("probe"), resource.trim_start_matches("pods"));
        let probe = probe.with(json!({ "metadata": { "name": "probe" } }));
        eventually("the policy is in force", || {
            self.request("POST", &path, Some(&probe)).1.to_string().contains("not this one")
        });
    }

    pub fn stop_refusing(&self) {
        for kind in ["validatingadmissionpolicybindings", "validatingadmissionpolicies"] {
            self.delete(&format!("/apis/admissionregistration.k8s.io/v1/{kind}/refuse"));
        }
    }

    /// Removes every pod and node, and checks that ohm keeps nothing of them.
    pub fn clear(&self, ohm: &Ohm) {
        let mut namespaces =
            Vec::from_iter(self.all_pods().into_iter().map(|pod| pod["metadata"]["namespace"].clone()));
        namespaces.dedup();
        for namespace in namespaces {
            self.delete(&format!("/api/v1/namespaces/{}/pods", namespace.as_str().unwrap()));
        }
        self.delete(NODES);
        eventually("the cell is empty", || {
            ohm.metric("ohm_kube_pods") == 0.0
                && ohm.json("jobs") == json!([])
                && ohm.json("nodes") == json!([])
        });
    }
}

impl Ohm {
    /// Until it has so many pods in its cell that wait.
    pub fn await_waiting(&self, pods: u32) {
        eventually("the pods wait", || self.metric("ohm_kube_pods{phase=\"waiting\"}") == f64::from(pods));
    }
}
