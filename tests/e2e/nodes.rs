//! Agents, and what operators do with nodes.

use serde_json::json;

use crate::cluster::*;

#[test]
fn the_server_brings_an_agent_that_detects_the_hardware() {
    let c = Cluster::empty();
    let _server = c.daemon("serve --listen 127.0.0.1:0");
    let node = &c.json("nodes")[0];
    assert_eq!(node["capacity"]["cpu"], std::thread::available_parallelism().unwrap().get() * 1000);
    assert!(
        node["capacity"]["memory"].as_u64() > Some(1 << 28)
            && node["capacity"]["resources"]["disk"].as_u64() > Some(0)
    );
    eventually("it reports its load", || c.json("nodes")[0]["load"].is_f64());
}

#[test]
fn selectors_taints_and_named_counts_choose_the_node() {
    let (c, _n1) = Cluster::with_node("", "--cpu 4 --label zone=a --resource licence=1");
    let _n2 = c.agent("--name n2 --cpu 4 --rack r2 --taint spot");
    for (flags, node) in [
        ("--selector zone=a", "n1"),
        ("--resource licence=1", "n1"),
        ("--selector rack=r2 --tolerate spot", "n2"),
        ("", "n1"),
    ] {
        assert_eq!(c.ok(&format!("run {flags} -- printenv OHM_NODE")).trim(), node, "{flags}");
    }
    let licensed = c.submit("-n 2 --resource licence=1 -- sleep 60");
    c.await_counts(licensed, [1, 1, 0, 0, 0]);
    assert_eq!(
        c.json("nodes")[0]["used"],
        json!({ "cpu": 1000, "memory": 0, "gpu": 0, "resources": { "licence": 1 } })
    );
}

#[test]
fn cordon_drain_resume_and_remove() {
    let (c, mut n1) = Cluster::with_node("", "--cpu 4");
    let script = "-- sh: echo $OHM_NODE >> ran-$OHM_JOB_ID; exec sleep 60";
    let [service, batch] = [c.submit(&format!("--restart always {script}")), c.submit(script)];
    [service, batch].iter().for_each(|job| _ = c.lines(&format!("ran-{job}"), 1));
    assert_eq!(c.json("node cordon n1")["state"], "cordoned");
    let later = c.submit("-- true");
    assert!(c.ok("why last").contains("state cordoned on n1"));
    c.ok("node resume n1");
    c.ok(&format!("wait {later}"));

    let _n2 = c.agent("--name n2 --cpu 4");
    c.fails("node remove n1", 1, "drain it first");
    c.ok("node drain n1");
    assert_eq!(
        (c.lines("ran-1", 2), c.lines("ran-2", 1)),
        (vec!["n1".into(), "n2".into()], vec!["n1".into()])
    );
    c.ok("node drain n1 --force");
    assert_eq!(c.lines("ran-2", 2), ["n1", "n2"], "it has no retries, and a drain spends none");
    c.ok("node remove n1");
    assert_eq!((n1.exit_status(), c.json("nodes").as_array().unwrap().len()), (Some(0), 1));
    c.fails("node cordon n3", 1, "there is no node \"n3\"; did you mean `n2`?");
}

#[test]
fn a_live_node_s_name_is_refused() {
    let (c, _agent) = Cluster::with_node("", "--cpu 1");
    c.fails("agent --name n1", 1, "node \"n1\" is live");
    let elsewhere =
        c.finish(c.command("agent --name n1 --join-file state/join.json").env("OHM_DIR", c.path("other")));
    assert!(
        elsewhere.status == 1 && elsewhere.stderr.contains("is live under another agent"),
        "{}",
        elsewhere.stderr
    );
    c.write("wrong.json", json!({ "url": c.access("join.json").0, "token": "wrong" }).to_string());
    c.fails("agent --name n2 --join-file wrong.json", 1, "refused the token");
    c.ok("run -- true");
}

#[test]
fn simulated_nodes_run_tasks_for_their_estimate_and_start_no_process() {
    let c = Cluster::serving("");
    let _nodes = c.agent("--simulate 200 --cpu 2");
    assert_eq!(c.json("nodes")[199]["name"], "sim-199");
    c.ok("run -n 20000 --estimate 5ms -- touch ran");
    let long = c.submit("-n 500 --estimate 1h -- touch ran");
    c.await_counts(long, [100, 400, 0, 0, 0]);
    assert_eq!(c.json("cancel last")["tasks"]["cancelled"], 500);
    assert!(!c.path("ran").exists());
}

#[test]
fn conflicts_are_listed_with_loser_winner_and_node() {
    let scheduler = |name| {
        format!(
            "[[scheduler]]\nname = '{name}'\npolicy = 'fifo'\nqueues = ['{name}']\nthreads = 4\navoid_conflicts = false\n"
        )
    };
    let c = Cluster::serving(&(scheduler("x") + &scheduler("y")));
    let _nodes = c.agent("--simulate 64 --cpu 4");
    c.write(
        "jobs.toml",
        ["x", "x", "x", "x", "y", "y", "y", "y"]
            .map(|queue| {
                format!("[[job]]\nqueue = '{queue}'\ncount = 300\nestimate = '120ms'\ncommand = ['x']\n")
            })
            .concat(),
    );
    eventually("threads race", || {
        (c.ok("run jobs.toml"), c.metric("ohm_transactions_total{result=\"conflict\"")).1 > 0.0
    });
    let conflict = &c.json("conflicts")[0];
    assert!(
        conflict["reason"] == "short"
            && conflict["claims"].as_u64() > Some(0)
            && conflict["nodes"][0].is_string(),
        "{conflict}"
    );
    assert!(["loser", "winner"].iter().all(|side| ["x", "y"].contains(&conflict[side].as_str().unwrap())));
}
