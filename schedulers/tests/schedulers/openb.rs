//! Alibaba's openb trace (Weng et al., ATC 2023): its real pods are offered to its real nodes.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use ohm_cellstate::*;
use ohm_schedulers::pool::Pool;
use serde::Deserialize;

use crate::driver::lineup;
use crate::threads::shared_cell;

#[derive(Deserialize)]
struct NodeRow {
    sn: String,
    cpu_milli: i64,
    memory_mib: i64,
    gpu: i64,
}

#[derive(Deserialize)]
struct PodRow {
    cpu_milli: i64,
    memory_mib: i64,
    num_gpu: i64,
    gpu_milli: i64,
}

fn rows<T: serde::de::DeserializeOwned>(file: &str) -> Vec<T> {
    let data =
        PathBuf::from(std::env::var_os("OHM_TEST_DATA").expect("OHM_TEST_DATA names the data directory"));
    csv::Reader::from_path(data.join("traces/openb").join(file))
        .unwrap()
        .deserialize()
        .collect::<Result<_, _>>()
        .unwrap()
}

#[test]
#[ignore = "needs the openb trace under OHM_TEST_DATA"]
fn no_node_or_gpu_goes_over_capacity() {
    let (nodes, pods) =
        (rows::<NodeRow>("openb_node_list_all_node.csv"), rows::<PodRow>("openb_pod_list_default.csv"));
    assert_eq!((nodes.len(), nodes.iter().map(|node| node.gpu).sum::<i64>()), (1523, 6212));
    assert_eq!(
        (pods.len(), pods.iter().map(|pod| pod.num_gpu * pod.gpu_milli).sum::<i64>()),
        (8152, 6_086_800)
    );

    let schedulers = [
        "name = 'x', policy = 'fifo', queues = ['x'], threads = 2",
        "name = 'y', policy = 'fair', queues = ['y'], threads = 2",
    ];
    let node = |row: &NodeRow| {
        NodeSpec::new(
            &row.sn,
            Amounts::new(Milli(row.cpu_milli), Bytes(row.memory_mib << 20), Milli::whole(row.gpu)),
        )
    };
    let (shared, seatings, watcher, batches) =
        shared_cell(&lineup(&schedulers, &[]), nodes.iter().map(node).collect());
    let pool = Pool::start(&shared, seatings).unwrap();
    let job = |(number, pod): (usize, &PodRow)| {
        let demand = Amounts::new(
            Milli(pod.cpu_milli),
            Bytes(pod.memory_mib << 20),
            Milli(pod.num_gpu * pod.gpu_milli),
        );
        // Services, so that no room is held for a pod on the belief that another will leave.
        let rules = Rules { restart: Restart::Always, ..Rules::default() };
        JobSpec::new(
            ["x", "y"][number / 2 % 2].into(),
            StageSpec { rules, ..StageSpec::new(1, demand.into()) },
        )
    };
    shared
        .edit(|cell| {
            cell.submit(&"trace".into(), pods.iter().enumerate().map(job).collect(), &Archive::new())
        })
        .unwrap();
    while batches.recv_timeout(Duration::from_secs(2)).is_ok() {}
    drop(pool);

    // Recounted from the rows of the two files, and from nothing that the cell has summed.
    let state = shared.edit(|cell| cell.state().clone());
    let (mut cpu, mut memory, mut devices) = (vec![0; nodes.len()], vec![0; nodes.len()], BTreeMap::new());
    for attempt in state.attempts() {
        let (pod, node) = (&pods[attempt.task.job.index() - 1], attempt.charge.node.index());
        cpu[node] += pod.cpu_milli;
        memory[node] += pod.memory_mib;
        assert_eq!(attempt.charge.devices.iter().count() as i64, pod.num_gpu);
        attempt
            .charge
            .devices
            .iter()
            .for_each(|device| *devices.entry((node, device as i64)).or_insert(0) += pod.gpu_milli);
    }
    assert!(
        nodes.iter().enumerate().all(|(at, node)| cpu[at] <= node.cpu_milli && memory[at] <= node.memory_mib)
    );
    assert!(devices.iter().all(|((node, device), used)| *device < nodes[*node].gpu && *used <= 1000));
    state.check_invariants().unwrap();

    let room = state.room();
    for job in state.jobs().filter(|job| job.counts().pending > 0) {
        assert!(
            room.nodes().all(|(node, _)| room.fits(job.stages[0].shape, node).is_err()),
            "pod {} was left though it fits",
            job.id
        );
    }
    let (placed, allocated) = (state.attempts().count(), devices.values().sum::<i64>() as f64 / 62_120.0);
    println!(
        "{placed} of {} pods placed, {allocated:.1}% of the GPUs allocated, {} conflicts",
        pods.len(),
        watcher.conflicts.load(Relaxed)
    );
    assert!(placed > 7500, "{placed}");
}
