//! `pack` on nodes with GPUs: each kind of stranding, what it learns, and several threads.

use ohm_cellstate::*;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::driver::Driver;
use crate::fixture::*;

/// With the default lineup, whose schedulers have all seen these jobs come and go.
fn after(jobs: &[&str], nodes: &[&str]) -> Driver {
    let mut d = Driver::new(&[], &[], nodes);
    show(&mut d, jobs);
    d
}

fn show(d: &mut Driver, jobs: &[&str]) {
    d.settle();
    for job in d.try_submit("ann", jobs).unwrap() {
        d.cancel(job);
    }
    d.settle();
}

fn nodes_for(d: &mut Driver, keys: &str) -> Vec<u32> {
    let job = d.run(keys);
    d.nodes_of(job)
}

fn occupy(d: &mut Driver, node: u32, demand: &str) {
    d.step(|cell| cell.occupy(NodeId(node), amounts(demand).into()));
}

fn with_models(models: &[(&str, &str)]) -> Driver {
    let mut d = Driver::new(&[], &[], &[]);
    for (model, capacity) in models {
        d.node_with(capacity, |node| _ = node.labels.insert(NodeSpec::GPU_MODEL.into(), (*model).into()));
    }
    d
}

#[test]
fn a_share_of_a_gpu_leaves_a_part_that_others_can_use() {
    let mut d = after(&["gpu = 0.4, count = 20"], &["cpu=8 gpu=1"; 2]);
    occupy(&mut d, 0, "gpu=0.5");
    occupy(&mut d, 1, "gpu=0.3");
    assert_eq!(nodes_for(&mut d, "gpu = 0.3"), [1]);
    assert_eq!(nodes_for(&mut d, "gpu = 0.4, count = 2").len(), 2);
}

#[test]
fn a_share_does_not_break_a_whole_gpu() {
    let mut d = after(&["gpu = 1, count = 20"], &["cpu=2 gpu=1", "cpu=64 gpu=4"]);
    occupy(&mut d, 1, "gpu=0.5");
    assert_eq!(nodes_for(&mut d, "gpu = 0.5"), [1]);
}

#[test]
fn no_task_takes_the_cpu_or_memory_that_a_gpu_needs() {
    for (expected, task) in [("cpu = 4", "cpu = 6"), ("memory = '16Gi'", "memory = '24Gi'")] {
        for gpu in [0, 1] {
            let nodes = ["cpu=8 memory=32Gi gpu=2", "cpu=32 memory=128Gi gpu=2"];
            let mut d = after(&[&format!("{expected}, gpu = 1, count = 20")], &nodes);
            assert_eq!(nodes_for(&mut d, &format!("{task}, gpu = {gpu}")), [1], "{task} with {gpu}");
            let rest = d.run(&format!("{expected}, gpu = 1, count = 4"));
            assert_eq!(d.running([rest]), [4 - gpu]);
        }
    }
}

#[test]
fn cpu_is_kept_for_gpus_before_any_task_has_asked_for_one() {
    let mut d = Driver::new(&[], &[], &["cpu=4 gpu=1", "cpu=16 gpu=1"]);
    assert_eq!(nodes_for(&mut d, "cpu = 4"), [1]);
}

#[test]
fn tasks_without_gpus_fill_the_other_nodes_first_and_then_one_at_a_time() {
    let mut nodes = ["cpu=8 gpu=1"; 130];
    nodes[0] = "cpu=2";
    let mut d = Driver::new(&[], &[], &nodes);
    let placed = nodes_for(&mut d, "count = 6");
    assert_eq!(placed, [0, 0, placed[2], placed[2], placed[2], placed[2]]);
}

#[test]
fn a_model_in_demand_is_left_to_those_who_need_it() {
    let mut d = with_models(&[("t4", "cpu=8 gpu=1"), ("a10", "cpu=16 gpu=2")]);
    show(&mut d, &["gpu = 1, count = 10, selector = { gpu-model = 't4' }", "gpu = 1, count = 10"]);
    assert_eq!(nodes_for(&mut d, "gpu = 1, count = 3"), [1, 1, 0]);
}

#[test]
fn a_task_with_a_constraint_of_its_own_strands_nothing_either() {
    let mut d = with_models(&[("t4", "cpu=64 gpu=1"), ("a10", "cpu=8 gpu=1"), ("a10", "cpu=16 gpu=1")]);
    show(&mut d, &["gpu = 1, cpu = 4, count = 20"]);
    assert_eq!(nodes_for(&mut d, "cpu = 6, selector = { gpu-model = 'a10' }"), [2]);
}

#[test]
fn the_last_whole_node_is_kept_for_a_task_that_needs_it() {
    let mut d = after(&["gpu = 1, count = 40", "gpu = 4"], &["cpu=8 gpu=4", "cpu=64 gpu=8"]);
    occupy(&mut d, 1, "gpu=4");
    occupy(&mut d, 1, "gpu=0.5");
    assert_eq!(nodes_for(&mut d, "gpu = 1, count = 3"), [1; 3]);
    assert_eq!(nodes_for(&mut d, "gpu = 4"), [0]);
}

#[test]
fn the_only_large_node_is_kept_for_a_task_unlike_any_so_far() {
    let mut d = after(&["gpu = 1, cpu = 12, count = 20"], &["cpu=128 gpu=8", "cpu=96 gpu=8", "cpu=96 gpu=8"]);
    assert_ne!(nodes_for(&mut d, "gpu = 1, cpu = 20"), [0]);
    assert_eq!(nodes_for(&mut d, "gpu = 8, cpu = 120"), [0]);
}

#[test]
fn an_old_mix_is_forgotten() {
    let mut d = with_models(&[("t4", "cpu=8 gpu=1"), ("a10", "cpu=8 gpu=1")]);
    // The second is asked for less in all, and only more of late.
    for (model, jobs, other) in [("t4", 400, 1), ("a10", 300, 0)] {
        let job = format!("gpu = 1, count = 64, selector = {{ gpu-model = '{model}' }}");
        show(&mut d, &vec![&*job; jobs]);
        let any = d.run("gpu = 1");
        assert_eq!(d.nodes_of(any), [other]);
        d.end_all(any, Exit::SUCCESS);
    }
}

#[test]
fn one_busy_scheduler_looks_beyond_its_home() {
    for queue in ["fifo", "fair", "capacity"] {
        for best in 0..12 {
            let mut d = after(&["gpu = 1, count = 20"], &["cpu=8 gpu=1"; 12]);
            d.pass(seconds(60));
            occupy(&mut d, best, "gpu=0.5");
            assert_eq!(nodes_for(&mut d, &format!("queue = '{queue}', gpu = 0.5")), [best]);
        }
    }
}

#[test]
fn threads_that_pack_at_once_seldom_want_the_same_node() {
    // Each kind would lie in few homes, if those were equal ranges.
    let nodes = [&["cpu=8"; 200][..], &["cpu=32 gpu=4"; 48]].concat();
    let mut d = Driver::single("policy = 'fair', threads = 4", &[], &nodes);
    let mut rng = ChaCha8Rng::seed_from_u64(1);
    for _ in 0..50 {
        let jobs = ["gpu = 0.3", "gpu = 0.5, cpu = 4", "gpu = 0.7", "gpu = 1, cpu = 8", "cpu = 4"];
        d.try_submit("ann", &[(); 4].map(|()| *jobs.choose(&mut rng).unwrap())).unwrap();
        d.settle();
    }
    assert_eq!((d.count(TransactionResult::Committed), d.results.len()), (200, 200));
}

#[test]
fn whatever_happens_to_the_nodes_no_task_that_fits_is_left() {
    for seed in 0..8 {
        let mut rng = ChaCha8Rng::seed_from_u64(seed);
        let capacities = ["cpu=8 gpu=2", "cpu=16 gpu=4 licence=1", "cpu=4", "cpu=6 gpu=1"];
        let mut d =
            with_models(&Vec::from_iter(["t4", "a10", "l4"].into_iter().cycle().zip(capacities.repeat(4))));
        d.may_overfill = true;
        let mut jobs = Vec::new();
        for _ in 0..120 {
            let node = NodeId(rng.random_range(0..16));
            match rng.random_range(0..12) {
                0 => d.step(|cell| cell.cordon(node)),
                1 | 2 => d.step(|cell| cell.resume(node)),
                3 => {
                    let spec = NodeSpec::clone(&d.state().room().node(node).spec);
                    let capacity = amounts(capacities.choose(&mut rng).unwrap());
                    d.step(|cell| cell.join(NodeSpec { capacity, ..spec })).unwrap();
                }
                4..=6 => {
                    let attempts = Vec::from_iter(d.state().attempts_on(node).map(|attempt| attempt.id));
                    attempts.into_iter().for_each(|attempt| d.end(attempt, Exit::SUCCESS));
                }
                _ => {
                    let gpu = [0.0, 0.15, 0.5, 0.8, 1.0, 2.0].choose(&mut rng).unwrap();
                    let rule = [
                        "priority = 0",
                        "max_per_node = 1",
                        "resources = { licence = 1 }",
                        "selector = { gpu-model = 't4' }",
                    ];
                    let (rule, cpu) = (rule.choose(&mut rng).unwrap(), rng.random_range(1..4));
                    jobs.push(d.run(&format!("gpu = {gpu}, cpu = {cpu}, count = 3, {rule}")));
                }
            }
            d.settle();
            let room = d.state().room();
            for job in
                jobs.iter().filter_map(|job| d.state().job(*job)).filter(|job| job.counts().pending > 0)
            {
                let ask = job.ask(StageIndex(0), d.cell.now());
                assert!(room.nodes().all(|(node, _)| room.admit(&ask, node).is_none()), "seed {seed}");
            }
        }
        assert!(
            d.schedulers.iter_mut().all(|scheduler| scheduler.take_incidents().panics == 0),
            "seed {seed}"
        );
    }
}

#[test]
fn fuzzy_packs_gpus_within_the_cluster_that_suits() {
    let mut d = Driver::new(&[], &[], &[]);
    for (capacity, disk) in
        [("cpu=8", 1), ("cpu=8 gpu=1", 1), ("cpu=8 gpu=1", 4), ("cpu=8 gpu=1", 4), ("cpu=2", 4)]
    {
        d.node_with(capacity, |node| node.speeds.disk = Milli::whole(disk));
    }
    show(&mut d, &["gpu = 0.4, count = 20"]);
    [(1, "gpu=0.7"), (2, "gpu=0.5"), (3, "gpu=0.3")]
        .into_iter()
        .for_each(|(node, part)| occupy(&mut d, node, part));
    let on_disks = |keys: &str| format!("queue = 'fuzzy', profile = 'disk', {keys}");
    assert_eq!(nodes_for(&mut d, &on_disks("gpu = 0.3")), [3]);
    assert_eq!(nodes_for(&mut d, &on_disks("count = 2")), [4, 4]);
    assert_eq!(nodes_for(&mut d, &on_disks("gpu = 0.3, count = 3"))[2], 1);
}
