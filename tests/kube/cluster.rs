//! A control plane without kubelets, as its administrator sees it. ohm's role from `deploy/` is installed.

use std::collections::BTreeMap;
use std::fs;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use kube::config::{KubeConfigOptions, Kubeconfig};
use serde_json::{Value, json};

use crate::binary::Process;
use crate::manifests::{documents, plural};
use crate::servers::{Servers, program};

pub const DEPLOY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy");
pub const PODS: &str = "/api/v1/namespaces/default/pods";
pub const NODES: &str = "/api/v1/nodes";
const PATIENCE: Duration = Duration::from_secs(120);

pub struct Cluster {
    client: kube::Client,
    pub servers: Servers,
}

/// Polls ever less often, since each look costs the API server.
pub fn until<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(began.elapsed() < PATIENCE, "this never happened: {what}");
        std::thread::sleep(
            (began.elapsed() / 4).clamp(Duration::from_millis(20), Duration::from_millis(500)),
        );
    }
}

pub fn eventually(what: &str, mut has_happened: impl FnMut() -> bool) {
    until(what, || has_happened().then_some(()));
}

/// Where an object of this kind and namespace is created.
pub fn collection_of(object: &Value) -> String {
    let (version, (plural, is_namespaced)) = (object["apiVersion"].as_str().unwrap(), plural(object));
    let root = if version.contains('/') { "apis" } else { "api" };
    let namespace = object["metadata"]["namespace"].as_str().unwrap_or("default");
    match is_namespaced {
        true => format!("/{root}/{version}/namespaces/{namespace}/{plural}"),
        false => format!("/{root}/{version}/{plural}"),
    }
}

pub fn path_of(object: &Value) -> String {
    format!("{}/{}", collection_of(object), object["metadata"]["name"].as_str().unwrap())
}

/// Null if the pod has none of this type.
pub fn condition(pod: &Value, kind: &str) -> Value {
    let mut conditions = pod["status"]["conditions"].as_array().into_iter().flatten();
    conditions.find(|condition| condition["type"] == kind).cloned().unwrap_or_default()
}

impl Cluster {
    pub fn start() -> Self {
        let cluster = Self::without_ohm();
        cluster.apply(&fs::read_to_string(format!("{DEPLOY}/access.yaml")).unwrap());
        cluster
    }

    pub fn without_ohm() -> Self {
        let servers = Servers::start();
        let client = until("the API server has made its certificate", || {
            servers.path("certs/apiserver.key").exists().then_some(())?;
            servers.runtime.block_on(async {
                let file = Kubeconfig::read_from(servers.path("admin.kubeconfig")).unwrap();
                let mut config =
                    kube::Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await.ok()?;
                (config.default_retry, config.proxy_url) = (false, None);
                config.try_into().ok()
            })
        });
        let cluster = Self { client, servers };
        cluster.await_ready();
        cluster
    }

    /// `kill -9`, then a new start. Watches cannot resume from before it.
    pub fn restart_api_server(&mut self) {
        self.servers.kill_api_server();
        self.servers.start_api_server();
        self.await_ready();
    }

    pub fn await_ready(&self) {
        eventually("the API server is ready", || {
            ["/readyz", "/api/v1/namespaces/default"]
                .iter()
                .all(|path| self.request("GET", path, None).0 == 200)
        });
    }

    /// Unthrottled, for the pods of `default-scheduler`.
    pub fn kube_scheduler(&self) -> Process {
        let flags = "--kubeconfig=admin.kubeconfig --secure-port=0 --leader-elect=false
            --kube-api-qps=10000 --kube-api-burst=10000";
        self.servers.launch("kube-scheduler", flags)
    }

    /// For example `job-controller,disruption-controller`.
    pub fn controller_manager(&self, controllers: &str) -> Process {
        let flags = format!(
            "--kubeconfig=admin.kubeconfig --secure-port=0 --leader-elect=false --kube-api-qps=1000
            --kube-api-burst=1000 --controllers={controllers}"
        );
        self.servers.launch("kube-controller-manager", &flags)
    }

    /// The line is split at spaces. Returns stdout and stderr.
    pub fn kubectl(&self, line: &str) -> String {
        let mut command = program("kubectl");
        command.arg("--kubeconfig").arg(self.servers.path("admin.kubeconfig"));
        command.arg("--cache-dir").arg(self.servers.path("kubectl-cache"));
        let ran = command.args(line.split_whitespace()).output().unwrap();
        let said = String::from_utf8([ran.stdout, ran.stderr].concat()).unwrap();
        assert!(ran.status.success(), "kubectl {line}: {said}");
        said
    }

    /// The status, or 0 if there was no answer; and the body, as a string if it is not JSON.
    pub fn request(&self, method: &str, path: &str, body: Option<&Value>) -> (u16, Value) {
        self.servers.runtime.block_on(self.send(method, path, body))
    }

    async fn send(&self, method: &str, path: &str, body: Option<&Value>) -> (u16, Value) {
        let content_type =
            if method == "PATCH" { "application/merge-patch+json" } else { "application/json" };
        let request = http::Request::builder().method(method).uri(path).header("content-type", content_type);
        let body = body.map(Value::to_string).unwrap_or_default().into_bytes();
        let exchange = async {
            let response = self.client.send(request.body(body.into()).unwrap()).await?;
            Ok::<_, kube::Error>((response.status().as_u16(), response.into_body().collect_bytes().await?))
        };
        match exchange.await {
            Ok((code, body)) => (
                code,
                serde_json::from_slice(&body).unwrap_or_else(|_| String::from_utf8_lossy(&body).into()),
            ),
            Err(error) => (0, error.to_string().into()),
        }
    }

    async fn succeed(&self, method: &str, path: &str, body: Option<&Value>) -> Value {
        let (code, answer) = self.send(method, path, body).await;
        assert!((200..300).contains(&code), "{method} {path}: {code} {answer}");
        answer
    }

    pub fn get(&self, path: &str) -> Value {
        self.servers.runtime.block_on(self.succeed("GET", path, None))
    }

    pub fn list(&self, path: &str) -> Vec<Value> {
        serde_json::from_value(self.get(path)["items"].take()).unwrap()
    }

    pub fn post(&self, path: &str, body: &Value) -> Value {
        self.servers.runtime.block_on(self.succeed("POST", path, Some(body)))
    }

    /// A JSON merge patch.
    pub fn patch(&self, path: &str, patch: Value) -> Value {
        self.servers.runtime.block_on(self.succeed("PATCH", path, Some(&patch)))
    }

    /// At once, as a kubelet does when a pod has stopped. A path without a name deletes the whole collection.
    pub fn delete(&self, path: &str) {
        self.servers.runtime.block_on(self.succeed(
            "DELETE",
            path,
            Some(&json!({ "gracePeriodSeconds": 0 })),
        ));
    }

    pub fn create(&self, object: Value) -> Value {
        self.post(&collection_of(&object), &object)
    }

    /// Several at a time, so in no fixed order.
    pub fn create_all(&self, objects: impl IntoIterator<Item = Value>) {
        self.servers.runtime.block_on(
            futures_util::stream::iter(objects).for_each_concurrent(16, |object| async move {
                _ = self.succeed("POST", &collection_of(&object), Some(&object)).await
            }),
        );
    }

    /// Creates each document, in order.
    pub fn apply(&self, yaml: &str) {
        documents(yaml).into_iter().for_each(|object| _ = self.create(object));
    }

    /// Defines `PodGroup` in `scheduling.x-k8s.io/v1alpha1` or in `scheduling.volcano.sh/v1beta1`.
    pub fn install_pod_groups(&self, api_version: &str) {
        let (group, version) = api_version.split_once('/').unwrap();
        let schema =
            json!({ "openAPIV3Schema": { "type": "object", "x-kubernetes-preserve-unknown-fields": true } });
        self.create(json!({
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {
                "name": format!("podgroups.{group}"),
                "annotations": { "api-approved.kubernetes.io": "unapproved, for tests" },
            },
            "spec": {
                "group": group,
                "scope": "Namespaced",
                "names": { "kind": "PodGroup", "plural": "podgroups" },
                "versions": [
                    { "name": version, "served": true, "storage": true, "schema": schema, "subresources": { "status": {} } },
                ],
            },
        }));
        eventually("PodGroups are served", || {
            self.request("GET", &format!("/apis/{api_version}/podgroups"), None).0 == 200
        });
    }

    /// `name` is in `default`, unless it is `namespace/name`. The same holds below.
    pub fn pod_path(&self, name: &str) -> String {
        let (namespace, name) = name.split_once('/').unwrap_or(("default", name));
        format!("/api/v1/namespaces/{namespace}/pods/{name}")
    }

    pub fn pod(&self, name: &str) -> Value {
        self.get(&self.pod_path(name))
    }

    pub fn node_of(&self, name: &str) -> Option<String> {
        self.pod(name)["spec"]["nodeName"].as_str().map(String::from)
    }

    /// Returns its node.
    pub fn await_bound(&self, name: &str) -> String {
        until(&format!("{name} is bound"), || self.node_of(name))
    }

    /// Waits for `PodScheduled=False` with this reason, and returns the message. The pod must not be bound.
    pub fn await_waiting(&self, name: &str, reason: &str) -> String {
        until(&format!("{name} waits as {reason}"), || {
            let pod = self.pod(name);
            assert_eq!(pod["spec"]["nodeName"], Value::Null, "{name} was bound");
            let said = condition(&pod, "PodScheduled");
            (said["reason"] == reason).then(|| said["message"].as_str().unwrap_or_default().into())
        })
    }

    /// As a kubelet would.
    pub fn set_phase(&self, name: &str, phase: &str) {
        self.patch(&format!("{}/status", self.pod_path(name)), json!({ "status": { "phase": phase } }));
    }

    /// The node of each bound pod in `default`.
    pub fn placements(&self) -> BTreeMap<String, String> {
        let text = |value: &Value| value.as_str().unwrap().to_owned();
        let pods = self.list(&format!("{PODS}?fieldSelector=spec.nodeName!%3D"));
        pods.iter().map(|pod| (text(&pod["metadata"]["name"]), text(&pod["spec"]["nodeName"]))).collect()
    }

    /// Until no pod in `default` is without a node.
    pub fn await_all_bound(&self) {
        eventually("every pod is bound", || {
            self.list(&format!("{PODS}?fieldSelector=spec.nodeName%3D&limit=1")).is_empty()
        });
    }

    /// About any pod, in `events.k8s.io/v1`.
    pub fn events(&self, reason: &str) -> Vec<Value> {
        self.list(&format!("/apis/events.k8s.io/v1/events?fieldSelector=reason%3D{reason}"))
    }
}
