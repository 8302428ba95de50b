//! ohm and kube-scheduler, each in a cluster of its own with the same objects, must agree on whether a pod can go to
//! a given node, and on why not.
//!
//! A pod is pinned to its node by a resource that only that node has, which unlike a selector leaves its spread alone.
//! Each world gets one pod at a time. One that is bound stays, and is part of the world for the next.

use std::collections::BTreeMap;
use std::{env, fs, thread};

use serde_json::{Value, json};

use crate::cluster::{Cluster, condition, path_of, until};
use crate::manifests::{With, documents, node, pod};
use crate::worlds::{World, common_objects};

const WAVES: usize = 15;
const RESIDENTS: usize = 7;

#[derive(Default)]
struct Trial {
    /// In steps, each of which may refer to those before.
    objects: [Vec<Value>; 2],
    waves: Vec<Vec<Case>>,
}

struct Case {
    /// What it is counted under.
    subject: String,
    world: String,
    pod: Value,
}

impl Case {
    fn name(&self) -> String {
        text(&self.pod["metadata"]["name"])
    }
}

#[derive(Clone, Debug, PartialEq)]
enum Verdict {
    Bound(String),
    Waits { reason: String, message: String },
}

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().into()
}

fn pin(node: &Value, count: u32) -> Value {
    json!({ format!("pin.test/{}", text(&node["metadata"]["name"])): count.to_string() })
}

impl Trial {
    fn add_nodes(&mut self, nodes: &[Value]) {
        let pinned =
            |node: &Value| node.clone().with(json!({ "status": { "allocatable": pin(node, 1000) } }));
        self.objects[0].extend(nodes.iter().map(pinned));
    }

    fn add_case(&mut self, wave: usize, subject: &str, world: &str, mut pod: Value, node: &Value) {
        let container = &mut pod["spec"]["containers"][0];
        *container = container.take().with(json!({ "resources": { "limits": pin(node, 1) } }));
        let pod = pod.with(json!({ "metadata": { "labels": { "wave": wave.to_string() } } }));
        self.waves.resize_with(self.waves.len().max(wave + 1), Vec::new);
        self.waves[wave].push(Case { subject: subject.into(), world: world.into(), pod });
    }

    fn set_up(&self, cluster: &Cluster) {
        for objects in &self.objects {
            cluster.create_all(objects.iter().cloned());
        }
        // The API server drops these from a new object.
        for object in self.objects.iter().flatten().filter(|object| object["kind"] != "Node") {
            if let Some(status) = object.get("status") {
                cluster.patch(&format!("{}/status", path_of(object)), json!({ "status": status }));
            }
            if object["metadata"].get("deletionTimestamp").is_some() {
                assert_eq!(cluster.request("DELETE", &path_of(object), None).0, 200);
            }
        }
    }

    /// In the order of the cases.
    fn verdicts(&self, cluster: &Cluster, scheduler: &str) -> Vec<Verdict> {
        let mut all = Vec::new();
        for (wave, cases) in self.waves.iter().enumerate() {
            let first = ask(cluster, scheduler, wave, Vec::from_iter(cases));
            // A message counts the nodes of all worlds, so it is asked for again once the others' pods are in place.
            let waits = |case: &&Case| matches!(first[&case.name()], Verdict::Waits { .. });
            let second = ask(cluster, scheduler, wave, Vec::from_iter(cases.iter().filter(waits)));
            all.extend(
                cases.iter().map(|case| if waits(&case) { &second } else { &first }[&case.name()].clone()),
            );
        }
        all
    }

    /// Returns each case's subject with kube-scheduler's verdict.
    fn run(&self) -> Vec<(&str, Verdict)> {
        let (theirs, ours) = thread::scope(|scope| {
            let theirs = scope.spawn(|| {
                let cluster = Cluster::without_ohm();
                self.set_up(&cluster);
                let _scheduler = cluster.kube_scheduler();
                self.verdicts(&cluster, "default-scheduler")
            });
            let cluster = Cluster::start();
            self.set_up(&cluster);
            let _ohm = cluster.ohm("");
            let ours = self.verdicts(&cluster, "ohm");
            (theirs.join().unwrap(), ours)
        });
        // After its first difference a world is no longer the same in both clusters.
        let mut differences = BTreeMap::new();
        let cases = || self.waves.iter().flatten();
        for (case, (theirs, ours)) in cases().zip(theirs.iter().zip(&ours)).filter(|(_, (a, b))| !agree(a, b))
        {
            let Case { subject, world, pod } = case;
            differences.entry(world).or_insert_with(|| {
                format!("{subject}: {pod}\n  kube-scheduler: {theirs:?}\n  ohm: {ours:?}")
            });
        }
        let first = Vec::from_iter(differences.values().take(5).cloned()).join("\n");
        assert!(differences.is_empty(), "they differ in {} worlds:\n{first}", differences.len());
        cases().map(|case| &*case.subject).zip(theirs).collect()
    }
}

/// Creates the pods, and deletes those that wait.
fn ask(cluster: &Cluster, scheduler: &str, wave: usize, cases: Vec<&Case>) -> BTreeMap<String, Verdict> {
    let named = json!({ "spec": { "schedulerName": scheduler } });
    cluster.create_all(cases.iter().map(|case| case.pod.clone().with(named.clone())));
    let mut verdicts: BTreeMap<_, _> = until(&format!("{scheduler} has judged wave {wave}"), || {
        let pods = cluster.list(&format!("/api/v1/pods?labelSelector=wave%3D{wave}"));
        pods.iter().map(|pod| Some((text(&pod["metadata"]["name"]), verdict(pod)?))).collect()
    });
    for case in cases {
        if let Some(waits @ Verdict::Waits { .. }) = verdicts.get_mut(&case.name()) {
            // The answer shows the pod as it was last, so a late binding counts.
            *waits = verdict(&cluster.request("DELETE", &path_of(&case.pod), None).1).unwrap();
        }
    }
    verdicts
}

fn verdict(pod: &Value) -> Option<Verdict> {
    let said = condition(pod, "PodScheduled");
    let waits = || Verdict::Waits { reason: text(&said["reason"]), message: text(&said["message"]) };
    pod["spec"]["nodeName"]
        .as_str()
        .map(|node| Verdict::Bound(node.into()))
        .or((said["status"] == "False").then(waits))
}

/// The counts of nodes by cause, unless kube-scheduler has given up on some nodes before it looked at them.
fn causes(verdict: &Verdict) -> Option<&str> {
    let Verdict::Waits { reason, message } = verdict else { return None };
    let causes = message.split_once(" nodes are available: ")?.1.split(". ").next()?.trim_end_matches('.');
    let is_for_each_node =
        causes.starts_with(|c: char| c.is_ascii_digit()) && !causes.contains("didn't satisfy plugin");
    (reason == "Unschedulable" && is_for_each_node).then_some(causes)
}

fn agree(theirs: &Verdict, ours: &Verdict) -> bool {
    match (theirs, ours) {
        (Verdict::Waits { .. }, Verdict::Waits { .. }) => {
            causes(theirs).is_none_or(|said| causes(ours) == Some(said))
        }
        _ => theirs == ours,
    }
}

/// For each subject, how many pods were bound and how many wait.
fn mix<'a>(verdicts: &[(&'a str, Verdict)]) -> BTreeMap<&'a str, [usize; 2]> {
    let mut mix = BTreeMap::<_, [usize; 2]>::new();
    for (subject, verdict) in verdicts {
        mix.entry(*subject).or_default()[usize::from(!matches!(verdict, Verdict::Bound(_)))] += 1;
    }
    println!("{} cases, bound and waiting: {mix:?}", verdicts.len());
    mix
}

fn setting(name: &str, default: u64) -> u64 {
    env::var(name).map_or(default, |text| text.parse().unwrap_or_else(|_| panic!("{name} is not a number")))
}

#[test]
#[ignore = "needs etcd and Kubernetes in $OHM_TEST_KUBE"]
fn seeded_cases_get_the_verdicts_of_kube_scheduler() {
    let (seed, cases) = (setting("OHM_TEST_SEED", 1), setting("OHM_TEST_CASES", 1500));
    println!("OHM_TEST_SEED={seed} OHM_TEST_CASES={cases}");
    let mut trial = Trial::default();
    trial.objects[0] = common_objects();
    for number in 0..cases.div_ceil(WAVES as u64) {
        let mut world = World::new(&format!("w{number}"), seed << 32 | number);
        trial.objects[0].extend(world.namespaces());
        trial.add_nodes(&world.nodes);
        trial.objects[1].extend(world.storage());
        for _ in 0..RESIDENTS {
            let finished =
                json!({ "status": { "phase": if world.chance(50) { "Succeeded" } else { "Failed" } } });
            trial.objects[1].push(if world.chance(8) {
                world.resident().with(finished)
            } else {
                world.resident()
            });
        }
        for wave in 0..WAVES {
            let (rule, node) = (world.any_rule(), world.any_node());
            let pod = world.newcomer(rule, node);
            trial.add_case(wave, &format!("{rule:?}"), &world.name, pod, &world.nodes[node]);
        }
    }
    let verdicts = trial.run();
    let mix = mix(&verdicts);
    if cases >= 1000 {
        assert!(
            mix.values().all(|[bound, waiting]| 8 * bound.min(waiting) >= bound + waiting),
            "lopsided: {mix:?}"
        );
        // Only the node that a pod is pinned to gets as far as these.
        for cause in [
            "ReadWriteOncePod",
            "exceed max volume count",
            "PersistentVolume's node affinity",
            "no available volume zone",
            "(missing required label)",
            "topology spread constraints,",
            "pod affinity rules",
            "match pod anti-affinity rules",
            "existing pods anti-affinity rules",
        ] {
            let count = verdicts
                .iter()
                .filter_map(|(_, verdict)| causes(verdict))
                .filter(|all| all.contains(cause))
                .count();
            println!("{count} times: {cause}");
            assert!(count > 0, "no case waits for this: {cause}");
        }
    }
}

/// Nodes that each of the published manifests fits some of: large and small, tainted, and in several zones.
fn varied_nodes(world: &str) -> Vec<Value> {
    let taint = |key: &str| json!({ "spec": { "taints": [{ "key": key, "value": "value1", "effect": "NoSchedule" }] } });
    let dongles = |count: &str| json!({ "status": { "allocatable": { "example.com/dongle": count } } });
    let kinds = [
        ("4", "antarctica-east1", dongles("3")),
        ("4", "antarctica-east1", dongles("2")),
        ("1", "antarctica-west1", json!({})),
        ("900m", "arctic", json!({})),
        ("50m", "antarctica-west1", json!({})),
        ("4", "arctic", taint("example-key")),
        ("4", "antarctica-east1", taint("another-key")),
    ];
    let make = |(number, (cpu, zone, more)): (usize, (&str, &str, Value))| {
        let labels =
            json!({ "topology.kubernetes.io/zone": zone, "zone": zone, "node": format!("n{number}") });
        node(&format!("{world}-n{number}"), cpu, "4Gi")
            .with(json!({ "metadata": { "labels": labels } }))
            .with(more)
    };
    kinds.into_iter().enumerate().map(make).collect()
}

#[test]
#[ignore = "needs $OHM_TEST_DATA, and etcd and Kubernetes in $OHM_TEST_KUBE"]
fn published_manifests_get_the_verdicts_of_kube_scheduler() {
    let folder = fs::read_dir(format!("{}/kube", env::var("OHM_TEST_DATA").unwrap())).unwrap();
    let mut paths = Vec::from_iter(folder.map(|entry| entry.unwrap().path()));
    paths.sort();
    let (mut trial, mut worlds) = (Trial::default(), 0);
    for path in &paths {
        for document in documents(&fs::read_to_string(path).unwrap()) {
            let mut template = match document["kind"].as_str().unwrap() {
                "Pod" => document,
                "Job" | "ReplicaSet" => document["spec"]["template"].clone(),
                "PriorityClass" => {
                    trial.objects[0].push(document);
                    continue;
                }
                _ => continue,
            };
            // kube-scheduler knows no gangs.
            if let Some(labels) = template.pointer_mut("/metadata/labels").and_then(Value::as_object_mut) {
                labels.remove("scheduling.x-k8s.io/pod-group");
            }
            worlds += 1;
            let (world, subject) = (format!("m{worlds}"), path.file_stem().unwrap().to_string_lossy());
            let nodes = varied_nodes(&world);
            trial.objects[0]
                .push(json!({ "apiVersion": "v1", "kind": "Namespace", "metadata": { "name": world } }));
            trial.add_nodes(&nodes);
            // Of the same priority, so that it is not evicted.
            trial.objects[1].push(pod("resident", "0", "0").with(json!({
                "metadata": { "namespace": world, "labels": { "security": "S1" } },
                "spec": { "nodeName": nodes[0]["metadata"]["name"], "priorityClassName": template["spec"]["priorityClassName"] },
            })));
            for (wave, node) in nodes.iter().enumerate() {
                let own = json!({ "apiVersion": "v1", "kind": "Pod", "metadata": { "name": format!("{world}-p{wave}"), "namespace": world } });
                trial.add_case(wave, &subject, &world, template.clone().with(own), node);
            }
        }
    }
    let verdicts = trial.run();
    let mix = mix(&verdicts);
    assert_eq!(mix.len(), paths.len());
    for (subject, [bound, waiting]) in mix {
        assert!(
            waiting > 0 && (bound == 0) == subject.contains("gates"),
            "{subject}: {bound} bound, {waiting} waiting"
        );
    }
}
