//! `ohm bench flow`.

use crate::cluster::Cluster;

/// Two tasks want the one slot of node 2.
const GRAPH: &str =
    "p min 4 5\nn 1 -2\nn 3 1\nn 4 1\na 2 1 0 1 0\na 3 2 0 1 1\na 3 1 0 1 5\na 4 2 0 1 2\na 4 1 0 1 9\n";

#[test]
fn a_graph_gives_its_cost_and_times() {
    let cluster = Cluster::empty();
    cluster.write("g.min", GRAPH);
    let cold = cluster.json("bench flow g.min");
    assert_eq!(Vec::from_iter(cold.as_object().unwrap().keys()), ["cost", "solve_s"]);
    assert!(cold["cost"] == 7 && cold["solve_s"].as_f64().unwrap() > 0.0);
    assert_eq!(cluster.json("bench flow g.min --warm-rounds 3 --seed 2")["warm"]["rounds"], 3);
    let text = cluster.ok("bench flow g.min --warm-rounds 3");
    assert!(text.starts_with("the least cost is 7") && text.contains("replacing 1 of 2 tasks"), "{text}");
}

#[test]
fn bad_and_infeasible_graphs_fail_with_the_cause() {
    let cluster = Cluster::empty();
    cluster.write("bad.min", GRAPH.replace("a 3 2", "a 3 7"));
    cluster.fails("bench flow bad.min", 2, "bad.min:6: the head must be a whole number from 1 to 4, not `7`");
    cluster.fails("bench flow none.min", 2, "none.min");
    cluster.fails("bench flow bad.min --warm-rounds 0", 2, "--warm-rounds");
    cluster.write("full.min", "p min 2 1\nn 1 2\nn 2 -2\na 1 2 0 1 0\n");
    cluster.fails("bench flow full.min", 1, "full.min is infeasible");
}
