//! Objects for tests to create.

use serde_json::{Value, json};

pub fn node(name: &str, cpu: &str, memory: &str) -> Value {
    let size = json!({ "cpu": cpu, "memory": memory, "pods": "110" });
    json!({
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": { "name": name, "labels": { "kubernetes.io/hostname": name } },
        "status": { "capacity": size, "allocatable": size, "conditions": [{ "type": "Ready", "status": "True" }] },
    })
}

/// For ohm, in `default`.
pub fn pod(name: &str, cpu: &str, memory: &str) -> Value {
    let container = json!({ "name": "main", "image": "pause", "resources": { "requests": { "cpu": cpu, "memory": memory } } });
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": { "name": name },
        "spec": { "schedulerName": "ohm", "containers": [container] },
    })
}

pub trait With {
    /// Merges tables, and replaces all else.
    fn with(self, more: Value) -> Value;
}

impl With for Value {
    fn with(self, more: Value) -> Value {
        let (Value::Object(mut table), Value::Object(fields)) = (self, &more) else { return more };
        for (key, value) in fields {
            let merged = table.remove(key).unwrap_or_default().with(value.clone());
            table.insert(key.clone(), merged);
        }
        table.into()
    }
}

pub fn documents(yaml: &str) -> Vec<Value> {
    serde_saphyr::from_multiple(yaml).unwrap()
}

/// The name of the object's kind in paths, and whether it lives in a namespace.
pub fn plural(object: &Value) -> (String, bool) {
    const OF_THE_CLUSTER: &str =
        "Node Namespace PersistentVolume StorageClass CSINode CSIDriver VolumeAttachment
        PriorityClass RuntimeClass ClusterRole ClusterRoleBinding FlowSchema PriorityLevelConfiguration
        CustomResourceDefinition DeviceClass ValidatingAdmissionPolicy ValidatingAdmissionPolicyBinding
        ValidatingWebhookConfiguration";
    let kind = object["kind"].as_str().unwrap();
    let plural = match kind.to_lowercase() {
        name if name.ends_with('s') => name + "es",
        name if name.ends_with('y') => name.trim_end_matches('y').to_owned() + "ies",
        name => name + "s",
    };
    (plural, !OF_THE_CLUSTER.split_whitespace().any(|other| other == kind))
}
