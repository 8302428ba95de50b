//! Faults in the middle of a burst. The cell is exactly as large as the pods, so any room that is lost leaves a pod
//! pending, and any that is counted twice overfills a node.

use std::collections::BTreeMap;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::binary;
use crate::cluster::{Cluster, NODES, PODS, eventually, until};
use crate::manifests::{With, node, pod};
use crate::ohm::Ohm;

const NODE_COUNT: usize = 50;
const PODS_PER_NODE: usize = 20;
const POD_COUNT: usize = NODE_COUNT * PODS_PER_NODE;
/// The first pods of every 40 are a gang.
const GANG_SIZE: usize = 24;
const GANG_EVERY: usize = 40;
const GROUP_LABEL: &str = "scheduling.x-k8s.io/pod-group";
const GROUP_API: &str = "scheduling.x-k8s.io/v1alpha1";
const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/ohm-system/leases";
const SHORT_LEASE: &str = r#"kubernetes.lease = { duration = "6s", renew_deadline = "4s", retry = "250ms" }"#;
const BINDINGS_SENT: &str = "ohm_kube_requests_total{code=\"201\",purpose=\"binding\"";

fn small_node(name: &str) -> Value {
    node(name, &format!("{PODS_PER_NODE}00m"), "64Gi")
}

fn numbered_pod(number: usize) -> Value {
    let pod = pod(&format!("p{number}"), "100m", "100Mi");
    match number % GANG_EVERY < GANG_SIZE {
        true => pod
            .with(json!({ "metadata": { "labels": { GROUP_LABEL: format!("g{}", number / GANG_EVERY) } } })),
        false => pod,
    }
}

fn number_of(name: &str) -> usize {
    name[1..].parse().unwrap()
}

/// Every pod is pending, and someone else has the lease.
fn loaded_cluster() -> Cluster {
    let cluster = Cluster::start();
    cluster.install_pod_groups(GROUP_API);
    cluster.create_all((0..POD_COUNT / GANG_EVERY).map(|number| {
        let (metadata, spec) = (json!({ "name": format!("g{number}") }), json!({ "minMember": GANG_SIZE }));
        json!({ "apiVersion": GROUP_API, "kind": "PodGroup", "metadata": metadata, "spec": spec })
    }));
    cluster.create_all((0..NODE_COUNT).map(|number| small_node(&format!("n{number}"))));
    cluster.create_all((0..POD_COUNT).map(numbered_pod));
    let spec = json!({ "holderIdentity": "test", "leaseDurationSeconds": 3600, "leaseTransitions": 0 });
    cluster.post(LEASES, &json!({ "metadata": { "name": "ohm" }, "spec": spec }));
    cluster
}

/// Frees the lease, and returns once the first pods are bound. The leader is then the first of the replicas.
fn begin_burst(cluster: &Cluster, replicas: &mut [Ohm]) {
    assert_eq!(cluster.placements().len(), 0, "a standby has bound pods");
    cluster.patch(&format!("{LEASES}/ohm"), json!({ "spec": { "holderIdentity": null } }));
    binary::eventually("the burst begins", || {
        let leader = replicas.iter().position(|replica| replica.metric(BINDINGS_SENT) > 0.0);
        leader.map(|leader| replicas.swap(0, leader)).is_some()
    });
}

fn assert_in_mid_burst(cluster: &Cluster) {
    let bound = cluster.placements().len();
    assert!((1..POD_COUNT).contains(&bound), "the fault missed the burst: {bound} pods are bound");
}

/// Of the pods that have a node and are not terminating, by group.
fn gang_sizes(cluster: &Cluster) -> BTreeMap<String, usize> {
    let mut sizes = BTreeMap::new();
    for pod in cluster.list(&format!("{PODS}?labelSelector={GROUP_LABEL}&fieldSelector=spec.nodeName!%3D")) {
        let group = pod["metadata"]["labels"][GROUP_LABEL].as_str().unwrap();
        if pod["metadata"]["deletionTimestamp"].is_null() {
            *sizes.entry(group.into()).or_default() += 1;
        }
    }
    sizes
}

/// Every pod is bound, so every gang is whole; and every node is exactly full.
fn await_full_cell(cluster: &Cluster) {
    cluster.await_all_bound();
    let mut loads = BTreeMap::new();
    cluster.placements().into_values().for_each(|node| *loads.entry(node).or_default() += 1);
    let nodes = cluster.list(NODES);
    let full =
        nodes.iter().map(|node| (node["metadata"]["name"].as_str().unwrap().to_owned(), PODS_PER_NODE));
    assert_eq!(loads, BTreeMap::from_iter(full));
}

/// The leader neither overfills the cell nor has lost count of it.
fn assert_one_more_fits_only_when_one_leaves(cluster: &Cluster, leaver: &str) {
    cluster.create(pod("extra", "100m", "100Mi"));
    cluster.await_waiting("extra", "Unschedulable");
    let room = cluster.await_bound(leaver);
    cluster.set_phase(leaver, "Succeeded");
    assert_eq!(cluster.await_bound("extra"), room);
}

#[test]
#[ignore = "needs etcd and Kubernetes in $OHM_TEST_KUBE"]
fn a_standby_finishes_the_burst_of_a_leader_that_was_killed() {
    let cluster = loaded_cluster();
    let mut replicas = [(); 2].map(|()| cluster.ohm(SHORT_LEASE));
    begin_burst(&cluster, &mut replicas);
    replicas[0].signal(Signal::KILL);
    assert_in_mid_burst(&cluster);
    await_full_cell(&cluster);
    assert_one_more_fits_only_when_one_leaves(&cluster, "p39");
    assert_eq!(cluster.get(&format!("{LEASES}/ohm"))["spec"]["leaseTransitions"], 2);
    // The second leader sent no Binding for a pod that the first had bound.
    assert_eq!(replicas[1].metric("ohm_kube_bindings_total{result=\"elsewhere\""), 0.0);
}

#[test]
#[ignore = "needs etcd and Kubernetes in $OHM_TEST_KUBE"]
fn a_paused_leader_writes_no_more_and_can_lead_again() {
    let cluster = loaded_cluster();
    let mut replicas = [(); 2].map(|()| cluster.ohm(SHORT_LEASE));
    begin_burst(&cluster, &mut replicas);
    let [paused, successor] = replicas;
    paused.signal(Signal::STOP);
    let bound_by_paused = cluster.placements().len();
    assert_in_mid_burst(&cluster);
    await_full_cell(&cluster);

    paused.signal(Signal::CONT);
    eventually("it stands by", || paused.metric("ohm_kube_leader") == 0.0);
    // It had decided on all the rest. Only those that had passed the check before the pause may have left.
    let requests = paused.probe("/metrics").unwrap();
    let requests = requests.lines().filter(|line| line.contains("purpose=\"binding\"")).collect::<Vec<_>>();
    let sent = binary::sum_of_series(&requests.join("\n"), "ohm_kube_requests_total");
    assert!(
        sent <= (bound_by_paused + 64) as f64,
        "{sent} were sent, and {bound_by_paused} before the pause"
    );

    paused.signal(Signal::STOP);
    successor.stop();
    assert_eq!(cluster.get(&format!("{LEASES}/ohm"))["spec"]["holderIdentity"], Value::Null);
    paused.signal(Signal::CONT);
    assert_one_more_fits_only_when_one_leaves(&cluster, "p39");
}

#[test]
#[ignore = "needs etcd and Kubernetes in $OHM_TEST_KUBE"]
fn a_burst_outlasts_a_restart_of_the_api_server() {
    let mut cluster = loaded_cluster();
    let mut replicas = [cluster.ohm(SHORT_LEASE)];
    begin_burst(&cluster, &mut replicas);
    cluster.restart_api_server();
    await_full_cell(&cluster);
    let [ohm] = &replicas;
    assert!(
        ohm.metric("ohm_kube_requests_total{code=\"none\",purpose=\"binding\"") > 0.0,
        "no outcome was unknown"
    );
    let bound = || ohm.metric("ohm_kube_bindings_total{result=\"bound\"");
    eventually("each binding has its answer", || bound() >= POD_COUNT as f64);
    assert_eq!([bound(), ohm.metric("ohm_kube_bindings_total")], [POD_COUNT as f64; 2]);
    assert_one_more_fits_only_when_one_leaves(&cluster, "p39");
}

#[test]
#[ignore = "needs etcd and Kubernetes in $OHM_TEST_KUBE"]
fn an_expired_watch_is_made_good_by_a_new_list() {
    let mut cluster = loaded_cluster();
    let mut replicas = [cluster.ohm("")];
    begin_burst(&cluster, &mut replicas);
    let [ohm] = &replicas;
    ohm.signal(Signal::STOP);
    // These changes fall between two lives of the API server, so no watch can ever show them.
    cluster.restart_api_server();
    for name in cluster.placements().keys() {
        cluster.delete(&cluster.pod_path(name));
        cluster.create(numbered_pod(number_of(name)));
    }
    cluster.create(small_node("late"));
    cluster.create_all((0..PODS_PER_NODE).map(|number| pod(&format!("q{number}"), "100m", "100Mi")));
    cluster.restart_api_server();

    ohm.signal(Signal::CONT);
    await_full_cell(&cluster);
    assert!(ohm.log().contains("the watch of pods has expired"));
    assert!(ohm.metric("ohm_kube_lists_total{kind=\"pods\"") >= 2.0);
    assert_one_more_fits_only_when_one_leaves(&cluster, "q0");
}

#[test]
#[ignore = "needs etcd and Kubernetes in $OHM_TEST_KUBE"]
fn pods_and_nodes_are_deleted_while_their_bindings_are_under_way() {
    let cluster = loaded_cluster();
    let mut replicas = [cluster.ohm("kubernetes.gang_timeout = \"3s\"")];
    begin_burst(&cluster, &mut replicas);
    let [ohm] = &replicas;
    ohm.signal(Signal::STOP);
    let placed = cluster.placements();
    let unbound: Vec<usize> =
        (0..POD_COUNT).filter(|number| !placed.contains_key(&format!("p{number}"))).collect();

    // A gang that has not begun loses a member for good.
    let is_untouched = |first: &usize| (*first..first + GANG_SIZE).all(|member| unbound.contains(&member));
    let lost = (0..POD_COUNT).step_by(GANG_EVERY).rfind(is_untouched).expect("the fault missed the burst");
    cluster.delete(&cluster.pod_path(&format!("p{lost}")));
    // Pods are replaced by others of the same name, which a Binding for the old one would put on the wrong node.
    let replaced =
        unbound.iter().filter(|number| *number % GANG_EVERY >= GANG_SIZE).step_by(7).take(PODS_PER_NODE);
    let replaced: Vec<String> = replaced.map(|number| format!("p{number}")).collect();
    for name in &replaced {
        cluster.delete(&cluster.pod_path(name));
        let selector = json!({ "spec": { "nodeSelector": { "kubernetes.io/hostname": "special" } } });
        cluster.create(numbered_pod(number_of(name)).with(selector));
    }
    let deleted: Vec<String> = (0..NODE_COUNT).step_by(10).map(|number| format!("n{number}")).collect();
    deleted.iter().for_each(|name| cluster.delete(&format!("{NODES}/{name}")));
    ohm.signal(Signal::CONT);
    eventually("the bindings have ended", || ohm.metric("ohm_kube_writes_pending") == 0.0);
    assert_eq!(replaced.iter().filter_map(|name| cluster.node_of(name)).count(), 0);

    // The test stands in for the pod collector, the kubelets and the pods' owners.
    let short_gang = format!("g{}", lost / GANG_EVERY);
    let replace_the_dead = || {
        for pod in cluster.list(&format!("{PODS}?fieldSelector=spec.nodeName!%3D")) {
            let name = pod["metadata"]["name"].as_str().unwrap();
            if deleted.iter().any(|node| pod["spec"]["nodeName"] == **node)
                || !pod["metadata"]["deletionTimestamp"].is_null()
            {
                cluster.delete(&cluster.pod_path(name));
                cluster.create(numbered_pod(number_of(name)));
            }
        }
    };
    cluster.create_all(deleted.iter().map(|name| small_node(&format!("new-{name}"))));
    let sizes = until("no gang is half bound", || {
        replace_the_dead();
        Some(gang_sizes(&cluster)).filter(|sizes| {
            sizes.values().all(|size| *size == GANG_SIZE) && sizes.len() >= POD_COUNT / GANG_EVERY - 1
        })
    });
    assert!(!sizes.contains_key(&short_gang));

    // The new node is just large enough for the pods that need it, and they have left as much room elsewhere.
    cluster.create(numbered_pod(lost));
    eventually("the gang is whole", || {
        replace_the_dead();
        gang_sizes(&cluster).get(&short_gang) == Some(&GANG_SIZE)
    });
    cluster.create_all((0..replaced.len()).map(|number| pod(&format!("q{number}"), "100m", "100Mi")));
    eventually("only the replaced pods wait", || cluster.placements().len() == POD_COUNT);
    assert_eq!(replaced.len(), PODS_PER_NODE);
    cluster.create(small_node("special"));
    await_full_cell(&cluster);
    assert!(replaced.iter().all(|name| cluster.await_bound(name) == "special"));
}
