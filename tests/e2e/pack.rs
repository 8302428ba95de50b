//! `ohm bench pack`.

use serde_json::json;

use crate::cluster::Cluster;

const NODES: &str = "sn,cpu_milli,memory_mib,gpu,model\n";
const PODS: &str = "name,cpu_milli,memory_mib,num_gpu,gpu_milli";
const PACK: &str = "bench pack --nodes n.csv --pods p.csv";

/// Ten GPUs, of which two are T4s.
fn with_pods(rest: &str) -> Cluster {
    let cluster = Cluster::empty();
    cluster.write("n.csv", format!("{NODES}a,64000,1024,8,G2\nb,64000,1024,2,T4\nc,64000,1024,0,\n"));
    cluster.write("p.csv", format!("{PODS}{rest}"));
    cluster
}

#[test]
fn pods_are_copied_or_removed_until_they_ask_for_130_percent() {
    let figures = |pods: &str, placement: &str| {
        let result = with_pods(pods).json(&format!("{PACK} --placement {placement}"));
        let run = &result["runs"][0];
        let percent = result["gpu_allocated_percent"].as_f64().map(f64::round);
        json!([percent, run["pods"], run["pods_placed"]])
    };
    for placement in ["pack", "best-fit"] {
        assert_eq!(figures("\np,1000,1,1,650\n", placement), json!([65.0, 20, 10]));
        assert_eq!(figures(&"\np,1000,1,1,1000".repeat(40), placement), json!([100.0, 13, 10]));
        assert_eq!(figures(",gpu_spec\np,1000,1,1,1000,T4|A10\n", placement), json!([20.0, 13, 2]));
        assert_eq!(figures("\np,99000,1,1,1000\n", placement), json!([0.0, 13, 0]));
    }
}

#[test]
fn a_seed_gives_the_same_run_alone_and_among_others() {
    let cluster = with_pods("\np,9000,1,1,810\nq,4000,1,1,470\nr,16000,1,2,1000\ns,20000,1,0,0\n");
    let (all, one) =
        (cluster.json(&format!("{PACK} --seed 5 --seeds 3")), cluster.json(&format!("{PACK} --seed 7")));
    assert_eq!(all["runs"][2], one["runs"][0]);
    let percents = [0, 1, 2].map(|run| all["runs"][run]["gpu_allocated_percent"].as_f64().unwrap());
    assert_ne!(percents[0], percents[1]);
    assert!(
        cluster
            .ok(&format!("{PACK} --seed 5 --seeds 3"))
            .starts_with(&format!("{:.2}%", percents.iter().sum::<f64>() / 3.0))
    );
}

#[test]
fn bad_lists_are_named_with_the_place_and_cause() {
    for (pods, cause) in [
        ("\np,1000,1,1,500\nq,lots,1,1,500\n", "p.csv:3: cpu_milli is \"lots\""),
        (",gpu_spec\np,1000,1,2,500,T4\n", "p.csv:2: gpu_milli is \"500\""),
        (",gpu_spec\np,1000,1,1,500\nq,1000,1,1,500,T4\n", "p.csv:2: has 5 fields where 6 are expected"),
        ("\np,1000,1,1,1500\n", "p.csv:2, gpu"),
        ("\np,1000,1,0,0\n", "p.csv: has no pod that asks for a GPU"),
        ("\n", "p.csv: lists no pod"),
    ] {
        with_pods(pods).fails(PACK, 2, cause);
    }
    let cluster = with_pods("\np,1000,1,1,500\n");
    cluster.fails("bench pack --nodes p.csv --pods n.csv", 2, "p.csv:2");
    cluster.fails("bench pack --nodes n.csv --pods none.csv", 2, "none.csv");
    cluster.write("n.csv", format!("{NODES}a,64000,1024,0,\n"));
    cluster.fails(PACK, 2, "n.csv: has no node with a GPU");
}
