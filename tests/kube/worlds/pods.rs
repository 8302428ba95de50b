//! Random pods.

use serde_json::{Value, json};

use super::{GOOD_CLAIMS, RESOURCES, With, World, amount, overhead};

const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";
const PREFERRED: &str = "preferredDuringSchedulingIgnoredDuringExecution";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rule {
    Resources,
    NodeSelector,
    NodeAffinity,
    Taints,
    HostPorts,
    Affinity,
    AntiAffinity,
    Spread,
    Volumes,
    /// These decide nothing, so what is left is the pod count and other pods' anti-affinity.
    Preferences,
}

impl World {
    pub fn any_rule(&mut self) -> Rule {
        use Rule::*;
        let often = [Resources, Resources, Spread, Spread, Volumes, NodeAffinity, Affinity, AntiAffinity];
        let all = [
            Resources,
            NodeSelector,
            NodeAffinity,
            Taints,
            HostPorts,
            Affinity,
            AntiAffinity,
            Spread,
            Volumes,
            Preferences,
        ];
        self.one_of(&[&often[..], &all].concat())
    }

    /// A pod that tries the rule, and at times a second. Unless the rule is about taints, it tolerates the node's.
    pub fn newcomer(&mut self, rule: Rule, node: usize) -> Value {
        let spec = &self.nodes[node]["spec"];
        let cordon = json!({ "key": "node.kubernetes.io/unschedulable", "operator": "Exists" });
        let mut tolerations = spec["taints"].as_array().unwrap().clone();
        tolerations.extend((spec["unschedulable"] == true).then_some(cordon));
        let pod = self.plain_pod().with(json!({ "spec": { "tolerations": tolerations } }));
        let (pod, other) = (self.add(rule, pod), self.any_rule());
        if other != rule && self.chance(20) { self.add(other, pod) } else { pod }
    }

    pub(super) fn plain_pod(&mut self) -> Value {
        self.pods_made += 1;
        let name = self.own_name(format_args!("p{}", self.pods_made));
        let labels = json!({ self.key("own"): name })
            .with(self.maybe(90, |world| json!({ world.key("app"): world.one_of(&["web", "web", "db"]) })))
            .with(self.maybe(60, |world| json!({ world.key("tier"): world.one_of(&["1", "2"]) })));
        json!({
            "apiVersion": "v1", "kind": "Pod",
            "metadata": { "name": name, "namespace": self.any_namespace(), "labels": labels },
            "spec": { "containers": [{ "name": "main", "image": "pause" }], "initContainers": [] },
        })
    }

    pub(super) fn add(&mut self, rule: Rule, mut pod: Value) -> Value {
        let spec = match rule {
            Rule::Resources => self.resources(&mut pod),
            Rule::NodeSelector => json!({ "nodeSelector": self.node_labels() }),
            Rule::NodeAffinity => self.node_affinity(),
            Rule::Taints => json!({ "tolerations": self.some(2, Self::toleration) }),
            Rule::HostPorts => {
                let is_udp = self.chance(20);
                let port = json!({ "containerPort": 80, "hostPort": self.one_of(&[80, 80, 80, 443, 0]), "protocol": if is_udp { "UDP" } else { "TCP" } })
                    .with(self.maybe(60, |world| json!({ "hostIP": world.one_of(&["0.0.0.0", "127.0.0.1", "127.0.0.2"]) })));
                let is_init = self.chance(35);
                self.add_container(&mut pod, is_init, json!({ "ports": [port] }));
                json!({})
            }
            Rule::Affinity => json!({ "affinity": { "podAffinity": { REQUIRED: self.pod_terms() } } }),
            Rule::AntiAffinity => {
                json!({ "affinity": { "podAntiAffinity": { REQUIRED: self.pod_terms() } } })
            }
            Rule::Spread => {
                let narrowed = self.maybe(30, |world| {
                    let term = json!({ "matchExpressions": [{ "key": world.key("disk"), "operator": "NotIn", "values": ["hdd"] }] });
                    json!({ "affinity": { "nodeAffinity": { REQUIRED: { "nodeSelectorTerms": [term] } } } })
                });
                json!({ "topologySpreadConstraints": self.constraints("DoNotSchedule") }).with(narrowed)
            }
            Rule::Volumes => {
                pod["metadata"]["namespace"] = self.own_name(0).into();
                json!({ "volumes": self.volumes() })
            }
            Rule::Preferences => self.preferences(),
        };
        pod.with(json!({ "spec": spec }))
    }

    /// Half of the init containers are sidecars.
    fn add_container(&mut self, pod: &mut Value, is_init: bool, fields: Value) {
        let policy = self.maybe(if is_init { 50 } else { 0 }, |_| json!({ "restartPolicy": "Always" }));
        let containers =
            pod["spec"][if is_init { "initContainers" } else { "containers" }].as_array_mut().unwrap();
        let name = format!("{}{}", if is_init { "init" } else { "app" }, containers.len());
        containers.push(json!({ "name": name, "image": "pause" }).with(fields).with(policy));
    }

    fn resources(&mut self, pod: &mut Value) -> Value {
        let resource = if self.chance(35) { self.below(2) } else { self.below(RESOURCES.len()) };
        let mut sum = 0;
        for is_init in [false, false, true, true, true] {
            if self.chance(60) {
                let steps = self.below(if is_init { 5 } else { 3 }) as u32;
                // The API server wants CPU or memory beside huge pages, and copies a limit into a missing request.
                let limits = json!({ "cpu": "0" }).with(amount(resource, steps));
                self.add_container(
                    pod,
                    is_init,
                    json!({ "resources": { "requests": limits, "limits": limits } }),
                );
                sum += steps;
            }
        }
        let whole = self.maybe(
            if resource < 2 { 30 } else { 0 },
            |world| json!({ "resources": { "requests": amount(resource, sum + world.below(3) as u32) } }),
        );
        if whole != json!({}) {
            for list in ["containers", "initContainers"] {
                let containers = pod["spec"][list].as_array_mut().unwrap().iter_mut();
                containers
                    .filter_map(|own| own.get_mut("resources")?.as_object_mut())
                    .for_each(|own| _ = own.remove("limits"));
            }
        }
        whole.with(self.maybe(20, |_| json!({ "runtimeClassName": "heavy", "overhead": overhead() })))
    }

    fn node_labels(&mut self) -> Value {
        let disk = json!({ self.key("disk"): self.one_of(&["ssd", "hdd"]) });
        let rack = json!({ self.key("rack"): self.one_of(&["r1", ""]) });
        self.one_of(&[disk.clone(), disk.clone(), rack.clone(), disk.with(rack)])
    }

    pub(super) fn node_requirement(&mut self) -> Value {
        let (key, operator, values) = self.one_of(&[
            ("zone", "In", &["a", "b"][..]),
            ("zone", "NotIn", &["a"]),
            ("disk", "NotIn", &["ssd"]),
            ("rack", "In", &["", "r2"]),
            ("disk", "Exists", &[]),
            ("disk", "DoesNotExist", &[]),
            ("cores", "Gt", &["4"]),
            ("cores", "Lt", &["16"]),
            ("cores", "Gt", &["few"]),
        ]);
        json!({ "key": self.key(key), "operator": operator, "values": values })
    }

    fn node_affinity(&mut self) -> Value {
        let terms = self.some(2, |world| {
            let labels = world.maybe(85, |world| json!({ "matchExpressions": world.some(2, Self::node_requirement) }));
            labels.with(world.maybe(25, |world| {
                let (operator, node) = (world.one_of(&["In", "NotIn"]), world.any_node());
                json!({ "matchFields": [{ "key": "metadata.name", "operator": operator, "values": [world.node_name(node)] }] })
            }))
        });
        json!({ "affinity": { "nodeAffinity": { REQUIRED: { "nodeSelectorTerms": terms } } } })
    }

    fn toleration(&mut self) -> Value {
        let key = self.one_of(&[
            "dedicated",
            "dedicated",
            "broken",
            "broken",
            "node.kubernetes.io/unschedulable",
            "",
        ]);
        let test = match self.below(3) {
            0 | 1 if !key.is_empty() => json!({ "value": self.one_of(&["yes", ""]) })
                .with(self.maybe(50, |_| json!({ "operator": "Equal" }))),
            _ => json!({ "operator": "Exists" }),
        };
        json!({ "key": key })
            .with(test)
            .with(self.maybe(50, |world| json!({ "effect": world.one_of(&["NoSchedule", "NoExecute"]) })))
    }

    fn pod_selector(&mut self) -> Value {
        let expression = |key: String, operator, values: &[&str]| json!({ "labelSelector": { "matchExpressions": [{ "key": key, "operator": operator, "values": values }] } });
        let (app, tier) = (self.key("app"), self.key("tier"));
        match self.below(14) {
            0 => json!({}),
            1 => json!({ "labelSelector": {} }),
            2 => expression(app, "In", &["web", "db"]),
            3 => expression(app, "NotIn", &["web"]),
            4 => expression(tier, self.one_of(&["Exists", "DoesNotExist"]), &[]),
            5 => json!({ "labelSelector": { "matchLabels": { app: "web", tier: "1" } } }),
            6 => {
                let pod = 1 + self.below(self.pods_made);
                json!({ "labelSelector": { "matchLabels": { self.key("own"): self.own_name(format_args!("p{pod}")) } } })
            }
            7 | 8 => json!({ "labelSelector": { "matchLabels": { app: "web" } }, "matchLabelKeys": [tier] }),
            _ => json!({ "labelSelector": { "matchLabels": { app: self.one_of(&["web", "web", "db"]) } } }),
        }
    }

    fn pod_term(&mut self) -> Value {
        let key = self.one_of(&["host", "host", "zone", "rack"]);
        json!({ "topologyKey": self.key(key) })
            .with(self.pod_selector())
            .with(self.maybe(20, |world| json!({ "namespaces": [world.any_namespace()] })))
            .with(self.maybe(30, |world| {
                json!({ "namespaceSelector": world.maybe(70, |world| json!({ "matchLabels": { world.key("team"): "red" } })) })
            }))
    }

    fn pod_terms(&mut self) -> Vec<Value> {
        let most = self.one_of(&[1, 2]);
        self.some(most, Self::pod_term)
    }

    fn constraints(&mut self, when_unsatisfiable: &str) -> Vec<Value> {
        let keys = self.one_of(&[
            &["zone"][..],
            &["zone"],
            &["host"],
            &["rack"],
            &["zone", "host"],
            &["rack", "zone"],
        ]);
        let constraint = |key: &&str| {
            let mut constraint = json!({
                "topologyKey": self.key(key), "maxSkew": self.one_of(&[1, 1, 1, 2]), "whenUnsatisfiable": when_unsatisfiable,
            });
            for policy in ["nodeAffinityPolicy", "nodeTaintsPolicy"] {
                constraint = constraint
                    .with(self.maybe(50, |world| json!({ policy: world.one_of(&["Honor", "Ignore"]) })));
            }
            let percent = if when_unsatisfiable == "DoNotSchedule" { 30 } else { 0 };
            let any_app = json!({ "labelSelector": { "matchExpressions": [{ "key": self.key("app"), "operator": "Exists" }] } });
            constraint
                .with(if self.chance(40) { any_app } else { self.pod_selector() })
                .with(self.maybe(percent, |world| json!({ "minDomains": 2 + world.below(3) })))
        };
        keys.iter().map(constraint).collect()
    }

    fn volumes(&mut self) -> Vec<Value> {
        let claim = |name: String| json!({ "persistentVolumeClaim": { "claimName": name } });
        let mut sources = self.some(2, |world| claim(format!("c{}", world.below(GOOD_CLAIMS))));
        if self.chance(20) {
            sources.push(claim(self.one_of(&["flawed", "flawed", "flawed", "flawed", "absent"]).into()));
        }
        sources.push(self.one_of(&[
            json!({ "emptyDir": {} }),
            json!({ "configMap": { "name": "settings" } }),
            json!({ "secret": { "secretName": "key" } }),
            json!({ "downwardAPI": {} }),
            json!({ "projected": { "sources": [] } }),
            json!({ "hostPath": { "path": "/data" } }),
            json!({ "nfs": { "server": "files.test", "path": "/" } }),
            json!({ "csi": { "driver": super::DRIVERS[0] } }),
            json!({ "gitRepo": { "repository": "code" } }),
        ]));
        sources
            .into_iter()
            .enumerate()
            .map(|(at, source)| source.with(json!({ "name": format!("v{at}") })))
            .collect()
    }

    fn preferences(&mut self) -> Value {
        let pods = |world: &mut Self| {
            world.maybe(50, |world| json!({ PREFERRED: [{ "weight": 1 + world.below(100), "podAffinityTerm": world.pod_term() }] }))
        };
        let nodes = self.maybe(50, |world| {
            let term = |world: &mut Self| json!({ "weight": 1 + world.below(100), "preference": { "matchExpressions": [world.node_requirement()] } });
            json!({ PREFERRED: world.some(2, term) })
        });
        json!({ "affinity": { "nodeAffinity": nodes, "podAffinity": pods(self), "podAntiAffinity": pods(self) } })
            .with(self.maybe(50, |world| json!({ "topologySpreadConstraints": world.constraints("ScheduleAnyway") })))
    }
}
