//! The packing test on the openb trace, against the means that Weng et al. publish for seeds 42 to 51.

use std::path::PathBuf;

use ohm_bench::pack::{Placer, Test};

fn allocated(pod_list: &str, placer: Placer, seeds: usize) -> f64 {
    let data = std::env::var_os("OHM_TEST_DATA").expect("OHM_TEST_DATA names the data directory");
    let file = |name: &str| PathBuf::from(&data).join(format!("traces/openb/openb_{name}.csv"));
    let test = Test::load(&file("node_list_gpu_node"), &file(&format!("pod_list_{pod_list}"))).unwrap();
    test.measure(placer, (42..).take(seeds), || ()).unwrap().gpu_allocated_percent
}

#[test]
#[ignore = "needs the openb trace under OHM_TEST_DATA"]
fn best_fit_gives_the_published_figure() {
    let percent = allocated("default", Placer::BestFit, 10);
    assert!((percent - 93.08).abs() <= 0.3, "{percent}");
}

#[test]
#[ignore = "needs the openb trace under OHM_TEST_DATA"]
fn pack_beats_fragmentation_gradient_descent() {
    for (pod_list, published) in
        [("default", 95.39), ("gpuspec33", 94.55), ("multigpu50", 97.18), ("cpu250", 93.41)]
    {
        let percent = allocated(pod_list, Placer::Pack, 3);
        assert!(percent > published, "{pod_list}: {percent}");
    }
}
