//! `ohm sim`, `ohm export` and `ohm bench conflicts`.

use serde_json::{Value, json};

use crate::cluster::Cluster;

const SCENARIO: &str = r#"
[[node]]
count = 2
cpu = 1

[[job]]
name = "=1+1"
count = 3
duration = "10s"
"#;

#[test]
fn a_scenario_gives_json_attempts_and_a_report() {
    let cluster = Cluster::empty();
    cluster.write("s.toml", SCENARIO);
    let result = cluster.json("sim s.toml --attempts a.csv --report r.html");
    let keys = [
        "jobs",
        "tasks",
        "jobs_succeeded",
        "jobs_unfinished",
        "skipped_records",
        "makespan_s",
        "mean_flow_s",
        "cpu_utilization",
    ];
    assert_eq!(json!(keys.map(|key| &result[key])), json!([1, 3, 1, 0, 0, 20.0, 20.0, 0.75]));
    assert_eq!(result["schedulers"][1]["think_source"], "none");
    let attempts = cluster.lines("a.csv", 4);
    assert_eq!(
        attempts[0],
        "job,stage,task,attempt,queue,scheduler,node,cpu,memory,submit,start,end,speculative,outcome"
    );
    assert_eq!(attempts[3], "'=1+1,main,2,1,default,fair,n-0,1000,0,0.0,10.0,20.0,false,succeeded");
    assert!(cluster.read("r.html").contains("<svg"));
    assert!(cluster.ok("check s.toml").contains("is a valid scenario"));
}

#[test]
fn scenarios_and_sweeps_stand_side_by_side() {
    let cluster = Cluster::empty();
    cluster.write("s.toml", SCENARIO);
    cluster.write("t.yaml", "node: [{cpu: 1}]\njob:\n- duration: 1m\n");
    let line = "sim s.toml t.yaml --sweep node.speed=1,2 --seed 5 --seeds 2";
    let runs = cluster.json(line);
    let brief = |run: &Value| {
        format!("{} {} {} {}", run["scenario"], run["settings"]["node.speed"], run["seed"], run["makespan_s"])
    };
    assert_eq!(
        [0, 3, 7].map(|at| brief(&runs[at])),
        [r#""s.toml" "1" 5 20.0"#, r#""s.toml" "2" 6 10.0"#, r#""t.yaml" "2" 6 30.0"#]
    );
    assert_eq!(cluster.ok(line), cluster.ok(line));
    assert_eq!(cluster.ok(&format!("{line} --csv")).lines().count(), 1 + 8 * 6);
}

#[test]
fn bad_input_is_placed_and_overwrites_nothing() {
    let cluster = Cluster::empty();
    cluster.write("s.toml", SCENARIO);
    cluster.write("typo.toml", SCENARIO.replace("duration", "duraton"));
    cluster.write("job.toml", "command = ['true']\nduration = 5");
    cluster.write("cut.tr", "1 2 5 5 5\n2 2 5 5");
    cluster.write("r.html", "an earlier report");
    for (line, cause) in [
        ("sim typo.toml", "typo.toml:9:1, job[0].duraton: unknown key `duraton`; did you mean `duration`?"),
        ("check typo.toml", "did you mean `duration`?"),
        ("sim s.toml --set node.cpus=2", "node.cpus=2: unknown key `cpus`; did you mean `cpu`?"),
        ("sim s.toml --trace cut.tr --report r.html", "cut.tr:2: lists 1 durations for 2 tasks"),
        ("sim s.toml --trace cut.tr --format swf", "cut.tr:1: has 5 fields where 18 are expected"),
        ("sim s.toml --trace none.swf", "none.swf: No such file"),
        ("sim s.toml --seeds 2 --attempts a.csv", "is for a single run"),
        ("sim s.toml --attempts s.toml", "is an input"),
        ("run s.toml", "is a scenario"),
        ("check job.toml", "duration: is a key only of the jobs in a scenario"),
    ] {
        cluster.fails(line, 2, cause);
    }
    assert_eq!(
        (cluster.read("s.toml"), cluster.read("r.html")),
        (SCENARIO.into(), "an earlier report".into())
    );
}

#[test]
fn history_replays_under_another_configuration() {
    let (cluster, _agent) = Cluster::with_node("", "--cpu 2 --speed 2");
    cluster.write(
        "jobs.toml",
        r#"[[job]]
        name = "etl"
        queue = "fifo"
        env = { PASSWORD = "hunter2" }
        stage = [{ name = "map", count = 2, command = ["sleep", "0.3"] }, { name = "reduce", after = ["map"], command = ["true"] }]
        [[job]]
        name = "mail"
        after = ["etl"]
        command = ["true"]"#,
    );
    cluster.ok("run jobs.toml");
    let service = cluster.submit("--name web --restart always -- sleep 600");
    cluster.submit("--cpu 64 -n 5 -- true");
    cluster.await_counts(service, [0, 1, 0, 0, 0]);

    let export = cluster.ok("export");
    assert!(!export.contains("hunter2") && !export.contains("sleep"), "{export}");
    cluster.write("week.jsonl", &export);
    cluster.write("week.json", cluster.json("export").to_string());
    cluster.write("small.toml", "[[node]]\ncpu = 1");
    for trace in ["week.jsonl", "week.json"] {
        let result = cluster.json(&format!("sim small.toml --trace {trace} --attempts a.csv"));
        assert_eq!(
            json!(["jobs_succeeded", "tasks", "skipped_records"].map(|key| &result[key])),
            json!([3, 5, 5])
        );
        assert_eq!(result["schedulers"][0]["think_source"], "measured");
    }
    let mut attempts = csv::Reader::from_path(cluster.path("a.csv")).unwrap();
    let attempts: Vec<_> = attempts.records().map(Result::unwrap).filter(|row| &row[0] != "web").collect();
    assert_eq!(Vec::from_iter(attempts.iter().map(|row| &row[1])), ["map", "map", "reduce", "main"]);
    // It took at least 0.3 s on a node of speed 2.
    assert!(attempts[0][11].parse::<f64>().unwrap() - attempts[0][10].parse::<f64>().unwrap() >= 0.6);

    cluster.write("now.jsonl", cluster.ok("export --since 1ms"));
    assert_eq!(cluster.json("sim --trace now.jsonl")["tasks"], 1);
}

#[test]
fn an_export_keeps_every_task_that_ran_and_no_default_of_its_queue() {
    let config = "[[queue]]\nname = 'q'\nmax_time = '1h'\ndefault_memory = '64Mi'";
    let cluster = Cluster::serving(config);
    let _agent = cluster.daemon("agent --simulate 50 --cpu 100 --memory 64Gi");
    let service = cluster.submit("--restart always -n 3 -- true");
    cluster.await_counts(service, [0, 3, 0, 0, 0]);
    cluster.ok(&format!("scale {service} 1"));
    cluster.ok("run --queue q -n 5000 --estimate 1ms -- true");
    cluster.run("run --time-limit 50ms --estimate 1h -- true");
    cluster.write("week.jsonl", cluster.ok("export"));
    cluster.write("new.toml", config.replace("1h", "10m").replace("64Mi", "1Gi"));
    let result = cluster.json("sim new.toml --trace week.jsonl --attempts a.csv");
    assert_eq!(
        json!(["jobs_succeeded", "tasks", "skipped_records"].map(|key| &result[key])),
        json!([3, 5004, 0])
    );
    assert_eq!(cluster.read("a.csv").matches(",1000,1073741824,").count(), 5000);
}

#[test]
fn the_conflict_benchmark_keeps_simulated_and_measured_apart() {
    let cluster = Cluster::empty();
    let findings = cluster.json("bench conflicts --seeds 1 --until 30s --duration 100ms --report r.html");
    assert_eq!(findings["simulated"]["threads"][4]["schedulers"][0]["threads"], 32);
    let races = findings["measured"].as_array().unwrap();
    assert!(
        races.len() == 12 && races.iter().all(|race| race["transactions"].as_u64() > Some(0)),
        "{races:?}"
    );
    let page = cluster.read("r.html");
    assert!(page.contains(">simulated<") && page.contains(">measured<") && !page.contains("NaN"));
}

#[test]
fn the_comparison_of_policies_shows_what_sharing_gains_and_what_it_left_out() {
    let cluster = Cluster::empty();
    let result = cluster.json("bench policies --only teams,partitions --seeds 1 --report r.html");
    let flow = |study: &str, case: usize| result["simulated"][study][case]["mean_flow_s"].as_f64().unwrap();
    assert!(
        flow("teams", 3) < flow("teams", 0) && flow("partitions-w1-busy", 0) < flow("partitions-w1-busy", 1)
    );
    assert_eq!(result["left_out"], json!({ "partitions-mixed": ["YH1_sub.tr.gz"] }));
    assert!(cluster.read("r.html").contains("<svg"));
    cluster.fails("bench policies --only mixed", 2, "YH1_sub.tr.gz");
}

#[test]
fn the_comparison_of_backups_scores_every_baseline_and_times_a_pass() {
    let cluster = Cluster::empty();
    let result = cluster
        .json("bench speculation --only generated,pass --seeds 1 --tasks 400 --passes 2 --report r.html");
    let runs = result["simulated"]["generated"].as_array().unwrap();
    let names = Vec::from_iter(runs.iter().map(|run| run["scenario"].as_str().unwrap()));
    assert_eq!(names[2..], ["none", "hadoop1", "hadoop2", "spark3", "spark4", "late", "mcp", "flexslot"]);
    assert!(runs[3..].iter().all(|run| run["speculation"]["backups_won"].as_u64() > Some(0)));
    assert!(runs[2..].iter().all(|run| run["mean_flow_s"].as_f64() > runs[0]["mean_flow_s"].as_f64()));
    assert_eq!(result["measured"][1]["passes"]["count"], 3);
    assert!(cluster.read("r.html").contains("<svg"));
    cluster.fails("bench speculation --only rumen", 2, "19-jobs.trace.json.gz");
}
