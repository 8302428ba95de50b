//! Schedulers that are processes of their own.

use std::collections::BTreeMap;
use std::process::Command;
use std::time::Duration;

use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

use crate::api::answer;
use crate::cluster::*;

const CONFIG: &str = include_str!("../../examples/schedulers/cell.toml");
const SERVICE: &str = "--restart always -- true";

/// What the process of scheduler `mine` knows.
#[derive(Debug, Default, PartialEq)]
struct Mine {
    version: String,
    nodes: BTreeMap<String, Value>,
    jobs: BTreeMap<u64, Value>,
}

fn items(list: &Value) -> &[Value] {
    list.as_array().unwrap()
}

fn column(list: &Value, key: &str) -> Value {
    items(list).iter().map(|row| row[key].clone()).collect()
}

impl Mine {
    fn of(c: &Cluster) -> Self {
        let mut mine = Self::default();
        mine.follow(c, "0s");
        mine
    }

    fn path(&self, wait: &str) -> String {
        let query = (!self.version.is_empty()).then(|| format!("?since={}&wait={wait}", self.version));
        format!("/v1/schedulers/mine/cell{}", query.unwrap_or_default())
    }

    fn follow(&mut self, c: &Cluster, wait: &str) -> Value {
        let (status, view) = answer(c.http("GET", &self.path(wait)));
        assert_eq!(status, 200, "{view}");
        if view["whole"] == true {
            *self = Self::default();
        }
        let text = |value: &Value| value.as_str().unwrap().to_owned();
        self.nodes.extend(items(&view["nodes"]).iter().map(|node| (text(&node["name"]), node.clone())));
        self.jobs.extend(items(&view["jobs"]).iter().map(|job| (job["id"].as_u64().unwrap(), job.clone())));
        self.nodes.retain(|_, node| !items(&view["removed_nodes"]).contains(&node["name"]));
        self.jobs.retain(|_, job| !items(&view["finished_jobs"]).contains(&job["id"]));
        self.version = text(&view["version"]);
        view
    }

    fn post(&self, c: &Cluster, mut proposal: Value) -> (u16, Value) {
        proposal.as_object_mut().unwrap().entry("seen").or_insert(json!(self.version));
        answer(c.http("POST", "/v1/schedulers/mine/transactions").json(&proposal))
    }

    fn propose(&self, c: &Cluster, proposal: Value) -> Value {
        let (status, receipt) = self.post(c, proposal);
        assert_eq!(status, 200, "{receipt}");
        receipt
    }

    /// How many were placed, and why the others were not.
    fn claim(&self, c: &Cluster, job: u64, nodes: &[&str]) -> Value {
        let verdict = &self.propose(c, json!({ "transactions": [on(job, nodes)] }))["verdicts"][0];
        json!([verdict["placed"], column(&verdict["losses"], "reason")])
    }
}

fn on(job: u64, nodes: &[&str]) -> Value {
    json!({ "job": job, "claims": Value::from_iter(nodes.iter().map(|node| json!({ "node": node }))) })
}

/// With the nodes `n-0` and so on.
fn cell(queues: &str, nodes: &str) -> (Cluster, Process) {
    let c = Cluster::serving(&format!("{CONFIG}\n{queues}"));
    let agent = c.agent(&format!("--name n --simulate {nodes}"));
    (c, agent)
}

fn reason(c: &Cluster, job: u64) -> Value {
    let reasons = c.json(&format!("why {job}"))["reasons"].take();
    items(&reasons).iter().find(|entry| entry["state"] == "pending").unwrap()["reason"].clone()
}

fn scheduler(c: &Cluster, name: &str) -> Value {
    items(&c.json("schedulers")).iter().find(|scheduler| scheduler["name"] == name).unwrap().clone()
}

#[test]
fn it_follows_the_cell_and_places_its_own_jobs() {
    let (c, _agent) = Cluster::with_node(CONFIG, "--cpu 2 --memory 1Gi --label zone=a");
    let _others = c.agent("--name n --simulate 3 --cpu 1");
    let job = c.submit("--queue mine -n 2 --env KEY=hidden -- sh: echo $OHM_TASK_INDEX unseen >> ran");
    assert_eq!(
        (reason(&c, job), &scheduler(&c, "mine")["connected"]),
        (json!("no_scheduler"), &json!(false))
    );
    assert!(c.ok("schedulers").contains("outside (not connected)"));
    assert!(c.ok("why last").contains("it has not called this server yet"));
    assert_eq!(c.json("submit --dry-run --queue mine -- true")["forecasts"][0]["outlook"], "unknown");

    let mut mine = Mine::default();
    let view = mine.follow(&c, "0s");
    assert!(["hidden", "unseen"].iter().all(|secret| !view.to_string().contains(secret)), "{view}");
    assert_eq!((&view["whole"], mine.nodes.len()), (&json!(true), 4));
    assert_eq!(mine.nodes["n1"]["labels"], json!({ "node": "n1", "zone": "a" }));
    assert_eq!(mine.jobs[&job]["stages"][0]["ready"], 2);
    assert_eq!((reason(&c, job), c.metric("ohm_scheduler_connected")), (json!("undecided"), 1.0));

    let second = json!({ "job": job, "claims": [{ "node": "n1", "task": 1 }] });
    assert_eq!(
        mine.propose(&c, json!({ "transactions": [second] }))["verdicts"],
        json!([{ "job": job, "result": "committed", "placed": 1, "losses": [] }])
    );
    // That is counted only once it is on disk.
    assert_eq!(c.metric("ohm_placements_total{scheduler=\"mine\"}"), 1.0);
    assert_eq!(c.lines("ran", 1), ["1 unseen"]);
    let changes = mine.follow(&c, "30s");
    assert_eq!((&changes["whole"], column(&changes["nodes"], "name")), (&json!(false), json!(["n1"])));
    assert_eq!(mine.claim(&c, job, &["n1", "n1"]), json!([1, ["task_gone"]]));
    c.ok("wait last");
    mine.follow(&c, "30s");
    assert!(mine.jobs.is_empty() && mine.nodes["n1"]["free"]["cpu"] == 2000);

    std::thread::scope(|scope| {
        let waiting = scope.spawn(|| mine.follow(&c, "30s"));
        let next = c.submit("--queue mine -- true");
        assert_eq!(column(&waiting.join().unwrap()["jobs"], "id"), json!([next]));
    });
}

#[test]
fn a_lost_race_is_counted_like_any_other() {
    let (c, _nodes) = cell("", "2 --cpu 1");
    let job = c.submit(&format!("--queue mine {SERVICE}"));
    let mine = Mine::of(&c);
    let rival = c.submit(&format!("--queue fifo --selector node=n-0 {SERVICE}"));
    c.await_counts(rival, [0, 1, 0, 0, 0]);
    let mut transaction = on(job, &["n-0"]);
    for (fallbacks, result) in [(json!([]), "conflict"), (json!(["gone", "n-1"]), "fallback")] {
        transaction["fallbacks"] = fallbacks;
        let verdict = &mine.propose(&c, json!({ "transactions": [transaction] }))["verdicts"][0];
        let rescued = result == "fallback";
        let loss =
            json!({ "claim": { "node": "n-0" }, "reason": "short", "winner": "fifo", "rescued": rescued });
        assert_eq!((&verdict["result"], &verdict["losses"]), (&json!(result), &json!([loss])));
    }
    let counts = ["transactions", "conflicts", "fallbacks", "placements"];
    assert_eq!(counts.map(|key| scheduler(&c, "mine")[key].clone()), [2, 1, 1, 1]);
    assert_eq!(
        c.json("conflicts"),
        json!([{ "loser": "mine", "winner": "fifo", "reason": "short", "claims": 2, "rescued": 1, "nodes": ["n-0"] }])
    );
}

#[test]
fn the_commit_checks_its_claims() {
    let (c, _nodes) = cell("[[queue]]\nname = 'mine'\nlimit = { cpu = 5 }", "3 --cpu 2");
    let submit = |flags: &str| c.submit(&format!("--queue mine {flags} {SERVICE}"));
    let [choosy, gang, wide] = ["--selector node=n-1", "--gang -n 3", "-n 9"].map(submit);
    let theirs = c.submit(&format!("--cpu 9 {SERVICE}"));
    let mut mine = Mine::of(&c);
    assert_eq!(Vec::from_iter(mine.jobs.keys().copied()), [choosy, gang, wide]);
    // Another node takes the id of the one that goes.
    c.ok("node remove n-2");
    let _new = c.agent("--name new --simulate 1 --cpu 2");
    for (job, nodes, expected) in [
        (theirs, &["n-0"][..], json!([0, ["not_served"]])),
        (u64::MAX, &["n-0"], json!([0, ["task_gone"]])),
        (choosy, &["n-0"], json!([0, ["unselected"]])),
        (wide, &["n-2"], json!([0, ["node_closed"]])),
        (gang, &["n-0", "n-0"], json!([0, ["gang_incomplete", "gang_incomplete"]])),
        (gang, &["n-0", "n-0", "n-0"], json!([0, ["short"]])),
        (gang, &["n-0", "n-0", "n-1"], json!([3, []])),
        (wide, &["n-1", "new-0", "new-0", "none"], json!([2, ["queue_limit", "node_closed"]])),
    ] {
        assert_eq!(mine.claim(&c, job, nodes), expected, "job {job} on {nodes:?}");
    }
    let changes = mine.follow(&c, "0s");
    assert_eq!(
        (&changes["removed_nodes"], &changes["queues"][0]["headroom"]),
        (&json!(["n-2"]), &json!({ "cpu": 0 }))
    );
    assert_eq!(reason(&c, wide), "limit");

    let many = |count: usize, item: Value| Value::from(vec![item; count]);
    let hold = json!({ "job": wide, "nodes": ["n-0"] });
    for (proposal, cause) in [
        (json!({ "seen": "1" }), "seen: \"1\" is not a version"),
        (json!({ "transaction": [] }), "did you mean `transactions`?"),
        (
            json!({ "transactions": [{ "job": wide, "claims": [{ "node": "n-0", "stage": "mian" }] }] }),
            "transactions[0], claims[0], stage: job 3 has no stage \"mian\"; did you mean `main`?",
        ),
        (
            json!({ "transactions": [{ "job": wide, "claims": [], "fallbacks": many(17, json!("n-0")) }] }),
            "more than 16",
        ),
        (json!({ "transactions": [on(wide, &vec!["n-0"; 100_001])] }), "over the limit of 100000"),
        (json!({ "standing": many(257, json!({ "job": wide, "tasks": 1 })) }), "over the limit of 256"),
        (json!({ "holds": many(9, hold.clone()) }), "over the limit of 8"),
        (json!({ "holds": many(2, hold) }), "holds[1]: is listed twice"),
        (json!({ "holds": [{ "job": wide }] }), "holds[0], nodes: list some"),
    ] {
        let (status, problem) = mine.post(&c, proposal);
        assert!(status == 400 && problem["detail"].as_str().unwrap().contains(cause), "{problem}");
    }
    assert_eq!(answer(c.http("GET", "/v1/schedulers/fair/cell")).0, 404);
}

#[test]
fn no_proposal_harms_the_cell_and_the_changes_add_up_to_it() {
    let (c, _nodes) = cell(
        "[[queue]]\nname = 'mine'\nlimit = '80%'\npreempt = true\nmin_run_time = 0",
        "4 --cpu 4 --gpu 2",
    );
    let (mut random, mut mine) = (rand::rngs::StdRng::seed_from_u64(1), Mine::of(&c));
    let kinds = [
        json!({ "count": 5, "estimate": "20ms" }),
        json!({ "count": 3, "gang": true, "gpu": 0.5, "estimate": "50ms", "priority": 1 }),
        json!({ "count": 2, "max_per_node": 1, "cpu": 2, "restart": "always" }),
        json!({ "estimate": "30ms", "stage": [{ "name": "main", "count": 2 }, { "name": "last", "after": ["main"] }] }),
    ];
    let (nodes, mut placed) = (["n-0", "n-1", "n-2", "n-3", "n-4", ""], 0);
    for latest in 1..=200u64 {
        let mut job = kinds.choose(&mut random).unwrap().clone();
        (job["command"], job["queue"]) =
            (json!(["true"]), json!(["mine", "mine", "fifo"].choose(&mut random)));
        assert_eq!(answer(c.http("POST", "/v1/jobs").json(&job)).0, 201);
        let chore = match random.random_range(0..8) {
            0 => format!("/v1/nodes/n-3/{}", ["resume", "drain?force=true"].choose(&mut random).unwrap()),
            _ => format!("/v1/jobs/{}/cancel", latest.saturating_sub(8)),
        };
        answer(c.http("POST", &chore));

        let job = |random: &mut rand::rngs::StdRng| (latest + 1).saturating_sub(random.random_range(0..8));
        let some = |random: &mut rand::rngs::StdRng| {
            Vec::from_iter((0..random.random_range(1..5)).map(|_| *nodes.choose(random).unwrap()))
        };
        let mut transaction = on(job(&mut random), &some(&mut random));
        for claim in transaction["claims"].as_array_mut().unwrap() {
            claim["stage"] = json!("main");
            claim["task"] = json!([None, None, Some(0), Some(2), Some(u32::MAX)].choose(&mut random));
        }
        transaction["fallbacks"] = json!(some(&mut random));
        let tasks = [0, 1, u32::MAX].choose(&mut random);
        let standing =
            json!({ "job": job(&mut random), "stage": "main", "tasks": tasks, "nodes": some(&mut random) });
        let mut hold = json!({ "job": job(&mut random), "stage": "main", "evict": random.random_bool(0.3) });
        hold["nodes"] = json!(if hold["evict"] == true { Vec::new() } else { some(&mut random) });
        let proposal =
            json!({ "transactions": [transaction, transaction], "standing": [standing], "holds": [hold] });
        placed += mine.propose(&c, proposal)["verdicts"][0]["placed"].as_u64().unwrap();

        assert_eq!(mine.follow(&c, "0s")["whole"], false);
        assert!(
            mine.nodes
                .values()
                .all(|node| ["cpu", "gpu"].iter().all(|kind| node["free"][kind].as_i64() >= Some(0)))
        );
        let afresh = Mine::of(&c);
        assert!(afresh.version != mine.version || afresh == mine, "{afresh:?}\n{mine:?}");
    }
    assert!(placed > 0 && !c.read("daemons.log").contains("panicked"));
}

#[test]
fn standing_claims_keep_its_share_while_it_hangs_and_go_when_it_does() {
    let (c, _nodes) = cell("", "1 --cpu 10");
    let filler = c.submit(&format!("--cpu 10 {SERVICE}"));
    c.await_counts(filler, [0, 1, 0, 0, 0]);
    let [own, theirs] = ["mine", "fifo"].map(|queue| c.submit(&format!("--queue {queue} -n 20 {SERVICE}")));
    let mut mine = Mine::of(&c);
    mine.propose(&c, json!({ "standing": [{ "job": own, "tasks": 20 }] }));
    // Each question takes a round, and the other scheduler needs two to learn of its rival and leave a longer list.
    assert_eq!([own, theirs, theirs, theirs].map(|job| reason(&c, job)), ["no_room"; 4]);
    c.ok(&format!("cancel {filler}"));
    [own, theirs].into_iter().for_each(|job| c.await_counts(job, [15, 5, 0, 0, 0]));

    eventually("it is seen to have hung up", || {
        mine.follow(&c, "0s");
        _ = c.http("GET", &mine.path("30s")).timeout(Duration::from_millis(200)).send();
        reason(&c, own) == "no_scheduler"
    });
    let _more = c.agent("--name more --simulate 1 --cpu 10");
    c.await_counts(theirs, [5, 15, 0, 0, 0]);
    assert_eq!(c.counts(own), [15, 5, 0, 0, 0]);
}

#[test]
fn it_may_hold_room_and_have_tasks_evicted() {
    let queues = "[[queue]]\nname = 'mine'\npreempt = true\n[[queue]]\nname = 'fifo'\nmin_run_time = 0";
    let (c, _nodes) = cell(queues, "1 --cpu 4");
    let first = c.submit("--queue fifo --cpu 3 --estimate 1h -- true");
    c.await_counts(first, [0, 1, 0, 0, 0]);
    let gang = c.submit(&format!("--queue mine --gang -n 4 {SERVICE}"));
    let mut mine = Mine::of(&c);
    let holds = json!({ "holds": [{ "job": gang, "nodes": ["n-0"] }, { "job": first, "nodes": ["n-0"] }] });
    assert_eq!(mine.propose(&c, holds)["holds"], json!([null, "task_gone"]));
    mine.follow(&c, "30s");
    assert!(mine.jobs[&gang]["stages"][0]["held_for"].is_string());
    let small = c.submit(&format!("--queue fifo -n 4 {SERVICE}"));
    assert!(c.ok(&format!("why {small}")).contains(&format!("room held for job {gang}")));

    mine.propose(&c, json!({}));
    c.await_counts(small, [3, 1, 0, 0, 0]);
    c.ok(&format!("cancel {first}"));
    c.await_counts(small, [0, 4, 0, 0, 0]);
    c.ok(&format!("cancel {gang}"));
    let urgent = c.submit(&format!("--queue mine --cpu 2 {SERVICE}"));
    eventually("the cell evicts", || {
        mine.propose(&c, json!({}));
        mine.propose(&c, json!({ "holds": [{ "job": urgent, "evict": true }] }))["holds"] == json!([null])
    });
    c.await_counts(small, [2, 2, 0, 0, 0]);
    assert_eq!(mine.claim(&c, urgent, &["n-0"]), json!([1, []]));
}

#[test]
fn it_reads_the_cell_anew_after_a_reload_a_restart_or_falling_behind() {
    let (mut c, _nodes) = cell("", "2 --cpu 2");
    let job = c.submit(&format!("--queue mine -n 3 {SERVICE}"));
    let (mut mine, mut standby) = (Mine::of(&c), Mine::of(&c));
    for action in ["cordon", "resume"].repeat(10) {
        answer(c.http("POST", &format!("/v1/nodes/n-1/{action}")));
        assert_eq!(mine.follow(&c, "0s")["whole"], false);
    }
    assert_eq!(standby.claim(&c, job, &["n-0"]), json!([1, []]));
    assert_eq!(standby.follow(&c, "30s")["whole"], true);

    c.ok("reload");
    assert_eq!(mine.follow(&c, "30s")["whole"], true);
    assert_eq!(mine.claim(&c, job, &["n-1"]), json!([1, []]));
    c.start_over();
    assert_eq!(mine.post(&c, json!({ "transactions": [on(job, &["n-1"])] })).0, 409);
    assert_eq!(mine.follow(&c, "30s")["whole"], true);
    assert_eq!(mine.jobs[&job]["stages"][0]["running"], 2);

    c.write("config.toml", CONFIG.replace("\"outside\"", "\"fifo\""));
    c.ok("reload");
    c.await_counts(job, [0, 3, 0, 0, 0]);
    assert_eq!(mine.post(&c, json!({})).0, 404);
    assert!(!c.metrics().contains("ohm_scheduler_connected{"));
}

#[test]
fn a_built_in_policy_stands_in_where_no_process_can_connect() {
    let c = Cluster::empty();
    c.write("cell.toml", CONFIG);
    c.write(
        "scenario.toml",
        format!("{CONFIG}\n[[node]]\nname = 'n'\ncpu = 1\n[[job]]\nqueue = 'mine'\nduration = 1"),
    );
    for line in ["run --local --config cell.toml --queue mine -- true", "sim scenario.toml"] {
        c.fails(line, 0, "scheduler \"mine\" is an outside process, so `fair` stands in for it");
    }
    assert_eq!(c.json("sim scenario.toml")["jobs_succeeded"], 1);
    c.write("cell.toml", CONFIG.replace("\"outside\"", "\"outside\"\nthreads = 2"));
    c.fails("check cell.toml", 2, "must be 1 for an outside process");
}

#[test]
#[ignore = "needs python3"]
fn the_python_example_races_the_built_in_schedulers_and_finishes_its_jobs() {
    let (c, _nodes) = cell("", "16 --cpu 4");
    let token = c.ok("token create mine --role scheduler");
    let mut python = Command::new("python3");
    python.args([concat!(env!("CARGO_MANIFEST_DIR"), "/examples/schedulers/smallest_first.py"), "mine"]);
    python.env("OHM_DIR", c.path("none")).env("OHM_SERVER", c.access("access.json").0);
    let _python = Process(python.env("OHM_TOKEN", token.trim()).spawn().unwrap());
    eventually("it connects", || scheduler(&c, "mine")["connected"] == true);

    let (mut rounds, mut jobs) = (0, Vec::new());
    eventually("it loses a commit", || {
        for round in 0..50 {
            let job = |queue| json!({ "command": ["true"], "queue": queue, "count": 6, "estimate": "150ms", "gang": round % 5 == 0 });
            let submission = json!({ "job": (["mine", "default", "fifo"].map(job)) });
            jobs.extend_from_slice(items(
                &answer(c.http("POST", "/v1/submissions").json(&submission)).1["ids"],
            ));
            std::thread::sleep(Duration::from_millis(40));
        }
        rounds += 50;
        scheduler(&c, "mine")["conflicts"] != 0
    });
    for job in jobs {
        assert_eq!(
            answer(c.http("GET", &format!("/v1/jobs/{job}?wait=25s"))).1["state"],
            "succeeded",
            "job {job}"
        );
    }
    println!("{}{}", c.ok("schedulers"), c.ok("conflicts"));
    assert_eq!(scheduler(&c, "mine")["placements"], 6 * rounds);
    let is_lost_to_built_in =
        |lost: &Value| lost["loser"] == "mine" && ["fair", "fifo"].iter().any(|name| lost["winner"] == *name);
    assert!(items(&c.json("conflicts")).iter().any(is_lost_to_built_in));
}
