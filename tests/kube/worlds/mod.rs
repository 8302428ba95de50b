//! Small random clusters, and pods that try one rule each. Worlds have label keys of their own, so that many can
//! share a cluster without seeing each other.

mod pods;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

pub use self::pods::Rule;
use super::manifests::With;

const ZONE: &str = "topology.kubernetes.io/zone";
const OLD_ZONE: &str = "failure-domain.beta.kubernetes.io/zone";
const DRIVERS: [&str; 2] = ["one.csi.test", "two.csi.test"];
/// Each with the step in which it is asked for, so that exact fits are common. Half bytes show any early rounding.
const RESOURCES: [(&str, u32, &str); 7] = [
    ("cpu", 100, "m"),
    ("memory", 256, "Mi"),
    ("ephemeral-storage", 500, "m"),
    ("hugepages-2Mi", 2, "Mi"),
    ("nvidia.com/gpu", 1, ""),
    ("amd.com/gpu", 1, ""),
    ("example.com/dongle", 1, "k"),
];
const GOOD_CLAIMS: usize = 6;
/// An object with this time is one that is being deleted.
const LONG_AGO: &str = "2020-01-01T00:00:00Z";

pub struct World {
    pub name: String,
    pub nodes: Vec<Value>,
    dice: StdRng,
    pods_made: usize,
}

/// What all worlds refer to.
pub fn common_objects() -> Vec<Value> {
    vec![
        json!({
            "apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": { "name": "heavy" },
            "handler": "heavy", "overhead": { "podFixed": overhead() },
        }),
        json!({
            "apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": { "name": "at-once" },
            "provisioner": DRIVERS[0],
        }),
    ]
}

fn overhead() -> Value {
    json!({ "cpu": "200m", "memory": "512Mi" })
}

fn amount(resource: usize, steps: u32) -> Value {
    let (name, step, suffix) = RESOURCES[resource];
    json!({ name: format!("{}{suffix}", steps * step) })
}

impl World {
    pub fn new(name: &str, seed: u64) -> Self {
        let mut world =
            Self { name: name.into(), nodes: Vec::new(), dice: StdRng::seed_from_u64(seed), pods_made: 0 };
        let nodes = world.dice.random_range(3..=6);
        world.nodes = (0..nodes).map(|number| world.node(number)).collect();
        world
    }

    pub fn chance(&mut self, percent: u32) -> bool {
        self.dice.random_ratio(percent, 100)
    }

    pub fn below(&mut self, bound: usize) -> usize {
        self.dice.random_range(0..bound)
    }

    fn one_of<T: Clone>(&mut self, options: &[T]) -> T {
        options[self.below(options.len())].clone()
    }

    /// From one to `most`.
    fn some(&mut self, most: usize, mut make: impl FnMut(&mut Self) -> Value) -> Vec<Value> {
        (0..=self.below(most)).map(|_| make(self)).collect()
    }

    fn maybe(&mut self, percent: u32, make: impl FnOnce(&mut Self) -> Value) -> Value {
        if self.chance(percent) { make(self) } else { json!({}) }
    }

    fn key(&self, short: &str) -> String {
        format!("{}/{short}", self.name)
    }

    fn own_name(&self, short: impl std::fmt::Display) -> String {
        format!("{}-{short}", self.name)
    }

    pub fn any_node(&mut self) -> usize {
        self.below(self.nodes.len())
    }

    pub fn node_name(&self, number: usize) -> String {
        self.own_name(format_args!("n{number}"))
    }

    /// Mostly the first, so that pods meet.
    fn any_namespace(&mut self) -> String {
        let number = self.one_of(&[0, 0, 0, 0, 1, 2]);
        self.own_name(number)
    }

    pub fn namespaces(&mut self) -> Vec<Value> {
        let namespace = |number| {
            let labels = self.maybe(85, |world| json!({ world.key("team"): world.one_of(&["red", "blue"]) }));
            json!({ "apiVersion": "v1", "kind": "Namespace", "metadata": { "name": self.own_name(number), "labels": labels } })
        };
        (0..3).map(namespace).collect()
    }

    pub fn node(&mut self, number: usize) -> Value {
        let name = self.node_name(number);
        let mut labels = json!({ self.key("host"): name });
        for (key, percent, values) in [
            (self.key("zone"), 90, &["a", "b", "c"][..]),
            (self.key("rack"), 80, &["r1", "r2", ""]),
            (self.key("disk"), 70, &["ssd", "hdd"]),
            (self.key("cores"), 80, &["4", "8", "16", "many"]),
            (ZONE.into(), 70, &["east", "west"]),
            (OLD_ZONE.into(), 20, &["east", "west"]),
        ] {
            labels = labels.with(self.maybe(percent, |world| json!({ key: world.one_of(values) })));
        }
        let mut size = json!({ "pods": self.one_of(&["110", "110", "110", "110", "110", "110", "2", "3"]) });
        for resource in 0..RESOURCES.len() {
            let steps = self.dice.random_range(3..=9);
            size = size.with(self.maybe(93, |_| amount(resource, steps)));
        }
        let mut taints = Vec::new();
        for key in ["dedicated", "broken"] {
            let effect = self.one_of(&["NoSchedule", "NoExecute", "PreferNoSchedule"]);
            let taint = json!({ "key": key, "value": self.one_of(&["yes", ""]), "effect": effect });
            taints.extend(self.chance(25).then_some(taint));
        }
        json!({
            "apiVersion": "v1", "kind": "Node", "metadata": { "name": name, "labels": labels },
            "spec": { "taints": taints, "unschedulable": self.chance(12) },
            "status": { "allocatable": size, "capacity": { "cpu": "64", "memory": "1Ti", "pods": "500" } },
        })
    }

    /// Claims, volumes, attach limits and attachments.
    pub fn storage(&mut self) -> Vec<Value> {
        let mut objects = Vec::new();
        for number in 0..GOOD_CLAIMS {
            objects.extend([self.volume(number), self.claim(&format!("c{number}"), number)]);
        }
        let flaws = [
            json!({ "metadata": { "annotations": null }, "spec": { "volumeName": "", "storageClassName": "at-once" } }),
            json!({ "metadata": { "annotations": null } }),
            json!({ "status": { "phase": "Lost" } }),
            json!({ "metadata": { "deletionTimestamp": LONG_AGO } }),
            json!({ "spec": { "volumeName": "gone" } }),
        ];
        objects.push(self.claim("flawed", 0).with(self.one_of(&flaws)));
        for node in (0..self.nodes.len()).map(|number| self.node_name(number)).collect::<Vec<_>>() {
            let drivers = DRIVERS.map(|name| {
                let limit = self
                    .maybe(80, |world| json!({ "allocatable": { "count": world.one_of(&[1, 1, 2, 2, 3]) } }));
                json!({ "name": name, "nodeID": node }).with(limit)
            });
            objects.push(json!({
                "apiVersion": "storage.k8s.io/v1", "kind": "CSINode", "metadata": { "name": node }, "spec": { "drivers": drivers },
            }));
            let volume = self.below(GOOD_CLAIMS);
            let source = json!({ "persistentVolumeName": self.own_name(format_args!("v{volume}")) });
            objects.extend(self.chance(35).then(|| json!({
                "apiVersion": "storage.k8s.io/v1", "kind": "VolumeAttachment", "metadata": { "name": node },
                "spec": { "attacher": Self::driver_of(volume), "nodeName": node, "source": source },
            })));
        }
        objects
    }

    fn driver_of(volume: usize) -> &'static str {
        DRIVERS[usize::from(volume == 0)]
    }

    fn volume(&mut self, number: usize) -> Value {
        let name = self.own_name(format_args!("v{number}"));
        let labels = self.maybe(
            25,
            |world| json!({ world.one_of(&[ZONE, OLD_ZONE]): world.one_of(&["east", "west", "west__east"]) }),
        );
        let affinity = self.maybe(25, |world| {
            let terms = world.some(2, |world| json!({ "matchExpressions": [world.node_requirement()] }));
            json!({ "nodeAffinity": { "required": { "nodeSelectorTerms": terms } } })
        });
        let spec = json!({
            "capacity": { "storage": "1Gi" }, "accessModes": ["ReadWriteMany"],
            "csi": { "driver": Self::driver_of(number), "volumeHandle": name },
        });
        json!({
            "apiVersion": "v1", "kind": "PersistentVolume", "metadata": { "name": name, "labels": labels }, "spec": spec.with(affinity),
        })
    }

    fn claim(&mut self, name: &str, volume: usize) -> Value {
        json!({
            "apiVersion": "v1", "kind": "PersistentVolumeClaim",
            "metadata": { "name": name, "namespace": self.own_name(0), "annotations": { "pv.kubernetes.io/bind-completed": "yes" } },
            "spec": {
                "accessModes": [self.one_of(&["ReadWriteOnce", "ReadWriteMany", "ReadWriteOncePod"])],
                "resources": { "requests": { "storage": "1Gi" } },
                "volumeName": self.own_name(format_args!("v{volume}")),
            },
        })
    }

    /// A pod that is on a node, whether it fits there or not.
    pub fn resident(&mut self) -> Value {
        let mut pod = self.plain_pod();
        for (rule, percent) in [
            (Rule::Resources, 35),
            (Rule::HostPorts, 45),
            (Rule::AntiAffinity, 15),
            (Rule::Affinity, 10),
            (Rule::Volumes, 25),
            (Rule::Preferences, 15),
        ] {
            if self.chance(percent) {
                pod = self.add(rule, pod);
            }
        }
        if self.chance(15) {
            pod = self.being_resized(pod);
        }
        let node = self.any_node();
        pod.with(json!({ "spec": { "nodeName": self.node_name(node), "schedulerName": "nobody" } }))
            .with(self.maybe(15, |_| json!({ "metadata": { "deletionTimestamp": LONG_AGO } })))
    }

    fn being_resized(&mut self, mut pod: Value) -> Value {
        let [wanted, given, allocated] = [(); 3].map(|()| {
            let steps = self.one_of(&[1, 1, 4]);
            amount(0, steps).with(amount(1, steps))
        });
        pod["spec"]["containers"]
            .as_array_mut()
            .unwrap()
            .push(json!({ "name": "resized", "image": "pause", "resources": { "requests": wanted } }));
        pod["spec"].as_object_mut().unwrap().remove("resources");
        let status = json!({
            "name": "resized", "image": "pause", "imageID": "", "ready": true, "restartCount": 0,
            "resources": { "requests": given }, "allocatedResources": allocated,
        });
        let pending = json!({ "type": "PodResizePending", "status": "True", "reason": self.one_of(&["Infeasible", "Deferred"]) });
        pod.with(json!({ "status": { "containerStatuses": [status], "conditions": [pending] } }))
    }
}
