//! Pod groups: all of the minimum is bound, or none stays so.

use serde_json::{Value, json};

use crate::cluster::{Cluster, eventually, path_of};
use crate::manifests::With;
use crate::ohm::Ohm;
use crate::scenes::{labels, node, on, pod, spec};

const PLUGINS: &str = "scheduling.x-k8s.io/v1alpha1";
const VOLCANO: &str = "scheduling.volcano.sh/v1beta1";
const CONFIG: &str = "kubernetes.gang_timeout = '3s'";

fn group(name: &str, least: u32) -> Value {
    json!({ "apiVersion": PLUGINS, "kind": "PodGroup", "metadata": { "name": name }, "spec": { "minMember": least } })
}

/// Its group is the part of its name before the dash.
fn member(name: &str, cpu: u32) -> Value {
    pod(name, cpu).with(labels(json!({ "scheduling.x-k8s.io/pod-group": name.split('-').next() })))
}

fn await_phase(cluster: &Cluster, group: &Value, phase: &str) {
    eventually(&format!("the group is {phase}"), || cluster.get(&path_of(group))["status"]["phase"] == phase);
}

#[test]
#[ignore = "needs etcd and Kubernetes in $OHM_TEST_KUBE"]
fn no_gang_stays_half_bound() {
    let cluster = Cluster::start();
    [PLUGINS, VOLCANO].into_iter().for_each(|version| cluster.install_pod_groups(version));
    let ohm = cluster.ohm(CONFIG);
    for scene in [
        the_minimum_goes_in_at_once,
        volcano_groups_have_phases_and_roles,
        a_failed_binding_undoes_the_rest,
        a_last_member_is_replaced,
    ] {
        scene(&cluster, &ohm);
        cluster.clear(&ohm);
    }

    // What a leader that died partway leaves behind, beside a gang that was whole, and has members that have finished.
    cluster.create_all([node("n", 8), group("ran", 2), member("ran-1", 1), member("ran-2", 1)]);
    await_phase(&cluster, &group("ran", 2), "Running");
    ohm.stop();
    cluster.set_phase("ran-2", "Succeeded");
    cluster.create_all([
        group("lucky", 3),
        member("lucky-1", 1).with(on("n")),
        member("lucky-2", 1),
        member("lucky-3", 1),
        group("stuck", 2),
        member("stuck-1", 1).with(on("n")),
        member("stuck-2", 99),
    ]);
    let ohm = cluster.ohm(CONFIG);
    await_phase(&cluster, &group("lucky", 3), "Running");
    eventually("the stuck gang is undone", || !cluster.terminating().is_empty());
    assert_eq!(cluster.terminating(), ["stuck-1"]);
    assert_eq!(ohm.metric("ohm_kube_gangs_undone_total"), 1.0);
}

fn the_minimum_goes_in_at_once(cluster: &Cluster, ohm: &Ohm) {
    cluster.create_all([node("a", 4), member("train-1", 1), member("train-2", 2)]);
    assert!(cluster.await_waiting("train-1", "WaitingForPodGroup").contains("does not exist"));
    cluster.create(group("train", 3));
    eventually("it lacks a member", || {
        cluster.await_waiting("train-1", "WaitingForPodGroup").contains("needs 3 members")
    });
    cluster.create(member("train-3", 2));
    assert!(cluster.await_waiting("train-1", "Unschedulable").contains("no room for 3 members"));
    cluster.create(member("train-extra", 1));
    assert!(cluster.await_waiting("train-extra", "WaitingForPodGroup").contains("goes first"));
    assert!(ohm.ok("why default/train-2").contains("the gang needs"));
    assert_eq!(cluster.bound(), [""; 0]);

    cluster.create(node("b", 1));
    await_phase(cluster, &group("train", 3), "Running");
    cluster.await_waiting("train-extra", "Unschedulable");
    assert_eq!(cluster.bound(), ["train-1", "train-2", "train-3"]);
    cluster.set_phase("train-3", "Succeeded");
    cluster.await_bound("train-extra");
}

fn volcano_groups_have_phases_and_roles(cluster: &Cluster, _: &Ohm) {
    let group = group("mpi", 2)
        .with(json!({ "apiVersion": VOLCANO }))
        .with(spec(json!({ "minTaskMember": { "master": 1 } })));
    let member = |name: &str, task: &str| {
        let annotations = json!({ "scheduling.k8s.io/group-name": "mpi", "volcano.sh/task-spec": task });
        pod(name, 1).with(json!({ "metadata": { "annotations": annotations } }))
    };
    cluster.create_all([node("n", 2), group.clone()]);
    await_phase(cluster, &group, "Inqueue");
    ["w1", "w2"].into_iter().for_each(|name| _ = cluster.create(member(name, "worker")));
    eventually("it lacks a master", || {
        cluster.await_waiting("w1", "WaitingForPodGroup").contains(r#"task "master""#)
    });
    cluster.create(member("m", "master"));
    await_phase(cluster, &group, "Running");
    assert_eq!(cluster.bound(), ["m", "w1"]);
}

fn a_failed_binding_undoes_the_rest(cluster: &Cluster, _: &Ohm) {
    cluster.refuse_bindings("trio-3");
    cluster.create_all([
        node("n", 3),
        group("trio", 3),
        member("trio-1", 1),
        member("trio-2", 1),
        member("trio-3", 1),
    ]);
    eventually("the others are evicted", || cluster.terminating() == ["trio-1", "trio-2"]);
    cluster.stop_refusing();
    for name in ["trio-1", "trio-2"] {
        cluster.delete(&cluster.pod_path(name));
    }
    cluster.await_waiting("trio-3", "WaitingForPodGroup");
    cluster.create_all([member("trio-4", 1), member("trio-5", 1)]);
    await_phase(cluster, &group("trio", 3), "Running");
    assert_eq!(cluster.bound(), ["trio-3", "trio-4", "trio-5"]);
}

fn a_last_member_is_replaced(cluster: &Cluster, _: &Ohm) {
    cluster.create_all([node("n", 2), group("pair", 2), member("pair-1", 1), member("pair-2", 1)]);
    await_phase(cluster, &group("pair", 2), "Running");
    cluster.set_phase("pair-1", "Succeeded");
    cluster.set_phase("pair-2", "Failed");
    cluster.create(member("pair-3", 1));
    cluster.await_bound("pair-3");
}
