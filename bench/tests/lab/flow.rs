//! DIMACS files and warm rounds.

use std::num::NonZeroU32;

use itertools::Itertools;
use ohm_bench::flow::{self, Measured, Rounds};

/// Several sources and sinks, lower bounds, a negative cycle, a loop, parallel arcs, and a task whose arcs lie apart.
const GENERAL: &str = "c by hand
p min 8 13
n 1 5
n 2 3
n 7 1
n 5 -6
n 6 -3
a 7 3 0 1 4
a 1 3 0 4 2
a 1 4 2 6 7
a 2 3 0 3 1
a 2 4 0 2 3
a 3 4 0 2 -4
a 4 3 0 9 1
a 3 5 0 4 3
a 3 5 0 9 8
a 4 6 1 5 2
a 6 5 0 2 1
a 4 4 0 3 -2
a 7 6 0 1 5
";
/// LEMON's, here and below.
const GENERAL_COST: i128 = 36;

/// The error names the file without its directory.
fn run(text: &str, rounds: u32) -> Result<Measured, String> {
    let dir = tempfile::tempdir().unwrap();
    std::fs::write(dir.path().join("g.min"), text).unwrap();
    flow::run(&dir.path().join("g.min"), NonZeroU32::new(rounds).map(|count| Rounds { count, seed: 1 }))
        .map_err(|error| format!("{error:#}").replace(&format!("{}/", dir.path().display()), ""))
}

/// 1,100 tasks of 11 jobs for 1,000 slots, on 100 machines in 10 racks.
fn oversubscribed() -> String {
    let (sink, aggregator, rack, machine, job, task) = (1, 2, 3, 13, 113, 124);
    let mut arcs = Vec::from_iter((0..10).map(|r| (aggregator, rack + r, 100, 0)));
    arcs.extend((0..100).flat_map(|m| [(rack + m / 10, machine + m, 10, 0), (machine + m, sink, 10, 0)]));
    arcs.extend((0..11).map(|j| (job + j, sink, 100, 0)));
    for t in 0..1100 {
        let (remote, hot, any) = (100 + t * t % 887, t * 7 % 19, t * t * 3 % 97);
        let choices = [
            (machine + hot, remote * (t % 41) / 100),
            (machine + any, remote * (t % 37) / 100),
            (rack + any / 10, remote * 2 / 3),
            (aggregator, remote),
            (job + t / 100, remote + 90 * (1 + t / 100)),
        ];
        arcs.extend(choices.map(|(head, cost)| (task + t, head, 1, cost)));
    }
    let supplies = (0..1100).map(|t| format!("n {} 1\n", task + t)).join("");
    let lines = arcs
        .iter()
        .map(|(tail, head, capacity, cost)| format!("a {tail} {head} 0 {capacity} {cost}\n"))
        .join("");
    format!("p min {} {}\nn {sink} -1100\n{supplies}{lines}", task + 1099, arcs.len())
}

#[test]
fn costs_are_those_of_lemon() {
    assert_eq!(run(GENERAL, 0).unwrap().cost, GENERAL_COST);
    assert_eq!(run(&oversubscribed(), 0).unwrap().cost, 190_906);
}

#[test]
fn warm_rounds_change_the_tasks_and_follow_the_seed() {
    let [first, second] = [(); 2].map(|()| run(&oversubscribed(), 30).unwrap());
    let warm = first.warm.unwrap();
    assert_eq!((warm.rounds, warm.tasks, warm.replaced_per_round), (30, 1100, 11));
    assert_ne!(warm.cost, first.cost);
    assert_eq!(warm.cost, second.warm.unwrap().cost);
    assert!(run("p min 2 1\na 1 2 0 1 1\n", 1).unwrap_err().contains("has no tasks"));
}

#[test]
fn the_way_a_file_was_saved_changes_nothing() {
    let spaced = GENERAL.replace(' ', " \t").replace('\n', " \n\n ");
    for text in [format!("\u{feff}{}", GENERAL.replace('\n', "\r\n")), GENERAL.to_uppercase(), spaced] {
        let measured = run(&text, 0).unwrap();
        assert_eq!((measured.cost, measured.doubts.len()), (GENERAL_COST, 0), "{text}");
    }
    assert!(run(GENERAL.trim_end(), 0).unwrap().doubts[0].contains("has no line ending"));
}

#[test]
fn graphs_with_no_supply_are_circulations() {
    assert_eq!(run("p min 0 0\n", 0).unwrap().cost, 0);
    assert_eq!(run("p min 30000000 2\na 1 2 0 3 -5\na 2 1 -1 2 1\n", 0).unwrap().cost, -8);
}

#[test]
fn faults_name_the_line_and_the_cause() {
    for (from, to, message) in [
        (GENERAL, "c nothing\n", "g.min: has no line `p min NODES ARCS`"),
        ("p min 8 13\n", "", "g.min:2: expected `p min NODES ARCS`, not `n`"),
        ("p min", "p max", "g.min:2: expected `p min NODES ARCS`, not `p max`"),
        ("8 13", "9000000000 13", "g.min:2: the count of nodes must be a whole number from 0 to 33554432"),
        ("8 13", "8 60000000", "g.min:2: promises 60000000 arcs, but the file has 13"),
        ("8 13", "8 12", "g.min:20: is one arc more than the problem line's 12"),
        ("n 1 5", "p min 8 13", "g.min:3: repeats the problem line of g.min:2"),
        ("n 1 5", "x 1 5", "g.min:3: a line starts with c, n or a, not `x`"),
        ("n 1 5", "n 0 5", "g.min:3: the node must be a whole number from 1 to 8, not `0`"),
        ("n 1 5", "n 2 5", "g.min:4: node 2 has a supply already"),
        ("n 1 5", "n 1 6", "g.min: the supplies add up to 1, not to 0"),
        ("n 1 5", "n 1 5 5", "g.min:3: `5` is one field too many"),
        ("1 3 0 4 2", "1 3 0 4", "g.min:9: the cost is missing"),
        ("1 3 0 4 2", "1 3 0 4 2.5", "g.min:9: the cost must be a whole number"),
        ("1 3 0 4 2", "1 3 0 4 137438953473", "g.min:9: the cost must be a whole number from -137438953472"),
        ("1 3 0 4 2", "1 3 5 4 2", "g.min:9: the capacity must be a whole number from 5 to"),
        ("6 5 0 2 1", "6 5 68719476736 68719476736 1", "g.min: with its arcs' lower bounds, node"),
        ("1 4 2 6", "1 4 6 6", "g.min is infeasible"),
    ] {
        let error = run(&GENERAL.replace(from, to), 0).unwrap_err();
        assert!(error.starts_with(message), "{error}");
    }
}
