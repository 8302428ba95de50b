//! One rule at a time.

use ohm_cellstate::{Bytes, Span};

use super::manifests::{node, pod};
use super::*;

const HOST: &str = "kubernetes.io/hostname";
const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";
const PREFERRED: &str = "preferredDuringSchedulingIgnoredDuringExecution";

fn container(name: &str, requests: Value) -> Value {
    json!({ "name": name, "resources": { "requests": requests } })
}

fn cpu(name: &str, cpu: &str) -> Value {
    container(name, json!({ "cpu": cpu }))
}

fn demand(pod: Value) -> Amounts {
    Rules::default().placed(&read(&pod)).demand
}

fn labelled(object: Value, labels: Value) -> Value {
    object.with(json!({ "metadata": { "labels": labels } }))
}

fn with_spec(object: Value, spec: Value) -> Value {
    object.with(json!({ "spec": spec }))
}

fn app(name: &str, app: &str) -> Value {
    labelled(pod(name, "100m", "1Mi"), json!({ "app": app, "index": name }))
}

fn on(pod: Value, node: &str) -> Value {
    with_spec(pod, json!({ "nodeName": node }))
}

fn term(key: &str, app: &str) -> Value {
    json!({ "topologyKey": key, "labelSelector": { "matchLabels": { "app": app } } })
}

fn requiring(pod: Value, side: &str, term: Value) -> Value {
    with_spec(pod, json!({ "affinity": { side: { REQUIRED: [term] } } }))
}

fn spreading(pod: Value, when: &str, more: Value) -> Value {
    let constraint = term(ZONE, "web").with(json!({ "maxSkew": 1, "whenUnsatisfiable": when })).with(more);
    with_spec(pod, json!({ "topologySpreadConstraints": [constraint] }))
}

/// `n0`, `n1` and so on, with the zones in runs.
fn nodes(count: usize, zones: usize) -> impl Iterator<Item = Value> {
    (0..count).map(move |at| {
        labelled(node(&format!("n{at}"), "4", "32Gi"), json!({ ZONE: format!("z{}", at * zones / count) }))
    })
}

fn offering(node: Value, resources: Value) -> Value {
    node.with(json!({ "status": { "allocatable": resources } }))
}

fn asking(name: &str, requests: Value) -> Value {
    with_spec(pod(name, "0", "0"), json!({ "containers": [container("main", requests)] }))
}

#[test]
fn a_request_is_the_greatest_of_the_steady_state_and_each_init_container() {
    let sidecar = |name, size| cpu(name, size).with(json!({ "restartPolicy": "Always" }));
    let mut spec = json!({
        "initContainers": [sidecar("a", "200m"), cpu("b", "1500m"), sidecar("c", "300m"), cpu("d", "400m")],
        "containers": [cpu("e", "500m"), cpu("f", "250m")],
        "overhead": { "cpu": "100m" },
    });
    assert_eq!(demand(json!({ "spec": spec })).cpu, Milli(1800));
    spec["initContainers"][1] = cpu("b", "1");
    assert_eq!(demand(json!({ "spec": spec })).cpu, Milli(1350));
    spec["resources"] = json!({ "requests": { "cpu": "3" } });
    assert_eq!(demand(json!({ "spec": spec })).cpu, Milli(3100));
}

#[test]
fn a_pod_is_summed_exactly_and_rounded_up_once() {
    let tenth = |name| container(name, json!({ "memory": "100m", "cpu": "400u" }));
    let demand = demand(json!({ "spec": { "containers": [tenth("a"), tenth("b")] } }));
    assert_eq!((demand.cpu, demand.memory, demand.count_of(PODS)), (Milli(1), Bytes(1), 1));
}

#[test]
fn a_pod_that_is_being_resized_takes_the_most_that_it_has_or_may_get() {
    let resized = |wanted, given, allocated, reason| {
        let status = cpu("a", given).with(json!({ "allocatedResources": { "cpu": allocated } }));
        let pending = json!({ "type": "PodResizePending", "reason": reason });
        let status = json!({ "containerStatuses": [status], "conditions": [pending] });
        demand(json!({ "spec": { "containers": [cpu("a", wanted)] }, "status": status })).cpu.0 / 1000
    };
    assert_eq!(
        [
            resized("3", "1", "2", "Deferred"),
            resized("1", "3", "2", ""),
            resized("3", "1", "2", "Infeasible")
        ],
        [3, 3, 2]
    );
}

#[test]
fn gpus_are_packed_as_such_and_vendors_are_kept_apart() {
    let mut m =
        Mirror::new([offering(node("n", "4", "1Gi"), json!({ "nvidia.com/gpu": "2", "amd.com/gpu": "1" }))]);
    assert_eq!(
        m.place(asking("a", json!({ "amd.com/gpu": "2" }))),
        "0/1 nodes are available: 1 Insufficient amd.com/gpu."
    );
    assert_eq!(m.place(asking("b", json!({ "nvidia.com/gpu": "2" }))), "n");
    assert_eq!(m.cell.state().room().used(m.cell.find_node("n").unwrap()).gpu, Milli(2000));

    m.put(asking("c", json!({ "nvidia.com/gpu": "40" })));
    m.put(offering(node("sliced", "4", "1Gi"), json!({ "nvidia.com/gpu": "80" })));
    assert_eq!(m.settled_fate("c"), "sliced");
    assert_eq!(m.place(asking("d", json!({ "nvidia.com/gpu": "40" }))), "sliced");
    assert_eq!(
        m.place(asking("e", json!({ "nvidia.com/gpu": "1" }))),
        "0/2 nodes are available: 2 Insufficient nvidia.com/gpu."
    );
}

#[test]
fn odd_nodes_and_requests_are_judged_like_any_other() {
    let many = Value::from_iter((0..200).map(|kind| (format!("example.com/kind-{kind:03}"), "1")));
    let mut m = Mirror::new([offering(node("n", "0", "9Ei"), many)]);
    assert_eq!(m.place(pod("a", "1m", "0")), "0/1 nodes are available: 1 Insufficient cpu.");
    assert_eq!(
        m.place(pod("b", "0", "1Ei")),
        "Unsupported: it requests more memory than ohm can count on one node"
    );
    let last = json!({ "example.com/kind-199": "1" });
    assert_eq!(m.place(asking("c", last.clone())), "n");
    assert_eq!(m.place(asking("d", last)), "0/1 nodes are available: 1 Insufficient example.com/kind-199.");
    m.delete("Pod", "c");
    assert_eq!(m.settled_fate("d"), "n");
}

#[test]
fn nodes_are_counted_by_their_first_cause() {
    let taints = json!({ "taints": [{ "key": "pool", "value": "ml", "effect": "NoSchedule" }] });
    let mut m = Mirror::new([
        with_spec(node("cordoned", "1", "1Gi"), json!({ "unschedulable": true })),
        with_spec(node("tainted", "1", "1Gi"), taints),
        node("small", "1", "1Gi"),
        offering(node("full", "1", "4Gi"), json!({ "pods": "0" })),
    ]);
    assert_eq!(
        m.place(pod("a", "2", "2Gi")),
        "0/4 nodes are available: 1 Insufficient memory, 1 Too many pods, 1 node(s) had untolerated taint(s), \
         1 node(s) were unschedulable, 2 Insufficient cpu."
    );
}

#[test]
fn pods_that_differ_in_unread_labels_share_a_shape_until_one_is_read() {
    let mut m = Mirror::new(nodes(2, 1));
    let apart = |name| requiring(app(name, "web"), "podAntiAffinity", term(HOST, "web"));
    assert_eq!([m.place(apart("a")), m.place(apart("b"))], ["n0", "n1"]);
    assert_eq!(m.shape_of("a"), m.shape_of("b"));
    let beside_b = json!({ "topologyKey": HOST, "labelSelector": { "matchLabels": { "index": "b" } } });
    assert_eq!(m.place(requiring(app("c", "db"), "podAffinity", beside_b)), "n1");
}

#[test]
fn a_namespace_label_can_bring_a_pod_under_anti_affinity_and_free_it() {
    let red = json!({ "namespaceSelector": { "matchLabels": { "team": "red" } } });
    let guard = on(requiring(app("guard", "db"), "podAntiAffinity", term(HOST, "web").with(red)), "n0");
    let mut m = Mirror::new(nodes(1, 1).chain([guard]));
    let newcomer = app("a", "web").with(json!({ "metadata": { "namespace": "new" } }));
    assert_eq!(m.place(newcomer), "NamespaceNotReady: its namespace has not been seen yet");
    m.put(json!({ "kind": "Namespace", "metadata": { "name": "new", "labels": { "team": "red" } } }));
    assert_eq!(
        m.settled_fate("a"),
        "0/1 nodes are available: 1 node(s) didn't satisfy existing pods anti-affinity rules."
    );
    m.edit("Namespace", "new", json!({ "metadata": { "labels": { "team": "blue" } } }));
    assert_eq!(m.settled_fate("a"), "n0");
}

#[test]
fn a_spread_waits_for_a_full_zone_until_that_leaves_or_a_pod_terminates() {
    let mut m = Mirror::new(nodes(2, 2).chain([on(pod("filler", "4", "0"), "n1")]));
    let web = |name| spreading(app(name, "web"), "DoNotSchedule", json!({}));
    assert_eq!(m.place(web("a")), "n0");
    assert_eq!(
        m.place(web("b")),
        "0/2 nodes are available: 1 Insufficient cpu, 1 node(s) didn't match pod topology spread constraints."
    );
    m.edit("Pod", "a", json!({ "metadata": { "deletionTimestamp": "2020-01-01T00:00:00Z" } }));
    assert_eq!(m.settled_fate("b"), "n0");
    assert!(m.place(web("c")).starts_with("0/2"));
    m.delete("Node", "n1");
    assert_eq!(m.settled_fate("c"), "n0");
}

#[test]
fn a_pod_that_waits_for_affinity_holds_up_no_other_under_any_policy() {
    for policy in ["fifo", "fair", "capacity", "weighted", "fuzzy", "flow"] {
        let mut m = Mirror::with_scheduler(&format!("policy = '{policy}'"), nodes(200, 200));
        let follower = requiring(app("a", "web"), "podAffinity", term(HOST, "db"));
        assert!(m.place(follower).starts_with("0/200"), "{policy}");
        m.cell.advance(m.cell.now() + Span::from_secs(100));
        m.put(with_spec(app("b", "db"), json!({ "nodeSelector": { HOST: "n150" } })));
        assert_eq!(m.settled_fate("a"), "n150", "{policy}");
        assert!(m.cell.state().room().holds().is_empty(), "{policy}");
    }
}

#[test]
fn threads_that_decide_at_once_cannot_break_a_rule_together() {
    let mut m = Mirror::with_scheduler("policy = 'fair'\nthreads = 4", nodes(300, 10));
    for number in 0..200 {
        m.put(spreading(app(&format!("web{number}"), "web"), "DoNotSchedule", json!({})));
        m.put(requiring(app(&format!("db{number}"), "db"), "podAntiAffinity", term(ZONE, "db")));
    }
    m.settle();
    let mut counts = BTreeMap::<_, [u32; 2]>::new();
    for pod in m.pods.keys() {
        if let Some(node) = m.fate(pod).strip_prefix('n') {
            counts.entry(node.parse::<usize>().unwrap() / 30).or_default()
                [usize::from(pod.starts_with("db"))] += 1;
        }
    }
    assert_eq!(Vec::from_iter(counts.into_values()), [[20, 1]; 10]);
}

#[test]
fn preferences_find_one_node_among_thousands_for_as_long_as_it_has_room() {
    let mut m = Mirror::new(nodes(5000, 5));
    let wish = json!({ "weight": 1, "preference": { "matchExpressions": [{ "key": HOST, "operator": "In", "values": ["n4321"] }] } });
    let picky = |name| {
        with_spec(pod(name, "2", "0"), json!({ "affinity": { "nodeAffinity": { PREFERRED: [wish] } } }))
    };
    assert_eq!(["a", "b", "c"].map(|name| m.place(picky(name))), ["n4321", "n4321", "n0"]);
    m.delete("Pod", "a");
    assert_eq!(m.place(picky("d")), "n4321");

    let even = |name| spreading(app(name, "web"), "ScheduleAnyway", json!({}));
    assert_eq!(
        ["e", "f", "g", "h", "i"].map(|name| m.place(even(name))),
        ["n0", "n1000", "n2000", "n3000", "n4000"]
    );

    let leaning = |side: &str, app| json!({ "affinity": { side: { PREFERRED: [{ "weight": 10, "podAffinityTerm": term(HOST, app) }] } } });
    m.put(on(with_spec(app("magnet", "db"), leaning("podAffinity", "cache")), "n2500"));
    assert_eq!(m.place(app("j", "cache")), "n2500");
    assert_eq!(m.place(with_spec(app("k", "x"), leaning("podAffinity", "db"))), "n2500");
    assert_eq!(m.place(app("l", "x")), "n0");
    assert_ne!(m.place(with_spec(app("m", "y"), leaning("podAntiAffinity", "x"))), "n0");
    m.edit("Node", "n0", json!({ "spec": { "taints": [{ "key": "tired", "effect": "PreferNoSchedule" }] } }));
    assert_ne!(m.place(app("o", "z")), "n0");
}

#[test]
fn what_cannot_be_judged_waits_with_its_reason() {
    let class = json!({ "kind": "StorageClass", "metadata": { "name": "late" }, "volumeBindingMode": "WaitForFirstConsumer" });
    let claim = json!({ "kind": "PersistentVolumeClaim", "metadata": { "name": "a-data" }, "spec": { "storageClassName": "late" } });
    let mut m = Mirror::new(nodes(2, 2).chain([class]));
    let with = |name, spec| with_spec(pod(name, "0", "0"), spec);
    let ephemeral = json!({ "volumes": [{ "name": "data", "ephemeral": {} }] });
    assert_eq!(m.place(with("a", ephemeral)), r#"VolumeNotReady: persistentvolumeclaim "a-data" not found"#);
    m.put(claim.clone());
    assert!(m.settled_fate("a").ends_with("was not created for this pod"));
    let owned =
        claim.with(json!({ "metadata": { "ownerReferences": [{ "uid": "a", "controller": true }] } }));
    m.put(owned.clone());
    assert!(m.settled_fate("a").starts_with("Unsupported: "));
    m.put(owned.with(json!({ "metadata": { "annotations": { "pv.kubernetes.io/bind-completed": "yes" } }, "spec": { "volumeName": "v" } })));
    assert!(m.settled_fate("a").ends_with(r#"persistentvolume "v", which is not found"#));
    m.put(json!({ "kind": "PersistentVolume", "metadata": { "name": "v", "labels": { ZONE: "z1" } } }));
    assert_eq!(m.settled_fate("a"), "n1");

    for (name, spec, word) in [
        ("b", json!({ "resourceClaims": [{ "name": "gpu" }] }), "resourceClaims"),
        ("c", json!({ "volumes": [{ "iscsi": {}, "name": "disk" }] }), r#""disk" is an inline iscsi volume"#),
        ("d", json!({ "volumes": [{ "name": "disk", "hologram": {} }] }), "hologram"),
        (
            "e",
            json!({ "topologySpreadConstraints": [{ "whenUnsatisfiable": "Ponder" }] }),
            "whenUnsatisfiable",
        ),
    ] {
        let fate = m.place(with(name, spec));
        assert!(fate.starts_with("Unsupported: ") && fate.contains(word), "{fate}");
    }
}
