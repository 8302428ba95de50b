//! Backups of real processes. A straggler never ends by itself, so no test rests on how long anything takes.

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::cluster::*;

/// Every attempt says who it is, in its log and in its directory.
const SIGN: &str = "echo $OHM_TASK_INDEX $OHM_NODE | tee $OHM_OUTPUT_DIR/by; echo $$ >> pids-$OHM_NODE";
const JOB: &str = "-n 4 --speculate --output results -- sh:";

/// Four tasks fill the cell, so exactly one starts on `sick`.
fn cell(config: &str, sick_host: &str) -> (Cluster, [Process; 2]) {
    let c = Cluster::serving(&format!("{config}\n[speculation]\ninterval = '200ms'"));
    let agents = ["well --host well --cpu 3".into(), format!("sick --host {sick_host} --cpu 1")];
    let agents = agents.map(|flags: String| c.agent(&format!("--name {flags}")));
    (c, agents)
}

/// The straggler, and then its backup, wait for the file `go`.
fn race() -> String {
    format!(
        "{JOB} {SIGN}; sleep 0.3; [ $OHM_NODE$OHM_ATTEMPT = well1 ] || until [ -e go ]; do sleep 0.01; done"
    )
}

fn backups(c: &Cluster) -> Vec<Value> {
    c.json("status 1")["backups"].as_array().cloned().unwrap_or_default()
}

/// Checks that logs and directories agree and hold each task once, and returns the winners' nodes.
fn winners(c: &Cluster, shown: &str) -> Vec<String> {
    let files = Vec::from_iter((0..4).map(|task| c.read(&format!("results/{task}/by"))));
    let mut lines = Vec::from_iter(shown.split_inclusive('\n'));
    lines.sort_unstable();
    assert_eq!(lines, files);
    assert_eq!([c.ok("logs 1"), c.ok("logs -f 1")], [files.concat(), files.concat()]);
    eventually("no other directory is left", || c.list("results") == ["0", "1", "2", "3"]);
    files.iter().map(|line| line[2..].trim().into()).collect()
}

#[test]
fn a_task_that_reports_slow_progress_is_overtaken() {
    let (c, _agents) = cell("", "sick");
    let steps = "[ $OHM_NODE = sick ] && steps=1000 pause=1 || steps=5 pause=0.2
        for step in $(seq $steps); do sleep $pause; echo $step/$steps > $OHM_PROGRESS; done";
    let shown = c.ok(&format!("run {JOB} {SIGN}; {steps}"));
    assert_eq!(winners(&c, &shown), ["well"; 4]);

    eventually("the job leaves the cell", || c.json("status 1")["finished"].is_string());
    assert!(!is_alive(c.pids("pids-sick", 1)[0]));
    let [backup] = &backups(&c)[..] else { panic!("{:?}", backups(&c)) };
    let keys = ["state", "node", "attempt", "original_node", "original_attempt"];
    assert_eq!(json!(keys.map(|key| &backup[key])), json!(["won", "well", 2, "sick", 1]));
    let (task, reason) = (backup["task"].as_str().unwrap(), backup["reason"].as_str().unwrap());
    for command in ["status 1", "why 1", &format!("status {task}"), &format!("why {task}")] {
        assert!(c.ok(command).contains(reason), "{command}");
    }
    assert_eq!(c.json(&format!("why 1.{}", u8::from(task == "1.0")))["backups"], Value::Null);
    assert_eq!(c.ok("logs --all 1").lines().count(), 5);

    for metric in [
        "ohm_backups_launched_total",
        "ohm_backups_ended_total{result=\"won\"}",
        "ohm_placements_total{scheduler=\"speculation\"}",
        "ohm_transactions_total{result=\"committed\",scheduler=\"speculation\"}",
    ] {
        assert_eq!(c.metric(metric), 1.0, "{metric}");
    }
    assert!(c.metric("ohm_backup_wasted_cpu_seconds_total") > 0.0);
    let last = c.json("schedulers").as_array().unwrap().last().unwrap().clone();
    assert_eq!(json!([last["name"], last["placements"]]), json!(["speculation", 1]));
}

#[test]
fn a_silent_task_is_judged_by_its_siblings() {
    let (c, _agents) = cell("", "sick");
    let shown = c.ok(&format!("run {JOB} {SIGN}; [ $OHM_NODE = sick ] && exec sleep 600; sleep 0.3"));
    assert_eq!(winners(&c, &shown), ["well"; 4]);
    let export = c.ok("export");
    let job = export.lines().find(|line| line.contains("durations")).unwrap();
    let job: Value = serde_json::from_str(job).unwrap();
    let durations = job["job"]["keys"]["stage"][0]["durations"].as_array().unwrap();
    assert_eq!(durations.len(), 4);
    for (task, duration) in durations.iter().enumerate() {
        let attempts = c.json(&format!("status 1.{task}"))["attempts"].clone();
        let winner = attempts.as_array().unwrap().iter().find(|attempt| attempt["outcome"] == "succeeded");
        assert_eq!(*duration, format!("{:.0}us", winner.unwrap()["run_time_s"].as_f64().unwrap() * 1e6));
    }
}

#[test]
fn no_one_waits_for_a_loser_whose_agent_is_frozen() {
    let (c, [_well, sick]) = cell("lost_after = '10m'", "sick");
    let mut run = c.background(&format!("run {}", race().replace("-e go", "-e go-$OHM_NODE")));
    let loser = c.pids("pids-sick", 1)[0];
    c.pids("pids-well", 4);
    sick.signal(Signal::STOP);
    c.write("go-well", "");
    assert_eq!(run.exit_status(), Some(0));
    c.ok("wait 1");
    c.ok("run --after 1 --selector node=well -- true");
    assert!(is_alive(loser));

    // It succeeds, too late.
    c.write("go-sick", "");
    eventually("the loser exits", || !is_alive(loser));
    sick.signal(Signal::CONT);
    eventually("the job leaves the cell", || c.json("status 1")["finished"].is_string());
    assert_eq!(winners(&c, &c.read("out")), ["well"; 4]);
}

#[test]
fn a_task_on_a_node_that_is_out_of_touch_does_not_wait_for_the_lease() {
    let (c, [_well, sick]) = cell("lost_after = '10m'", "sick");
    c.submit(&format!("{JOB} {SIGN}; [ $OHM_NODE = well ] || exec sleep 600"));
    c.pids("pids-sick", 1);
    drop(sick);
    c.ok("wait 1");
    assert_eq!(winners(&c, &c.ok("logs 1")), ["well"; 4]);
    assert_eq!(backups(&c)[0]["state"], "won");
}

#[test]
fn pitfall_both_copies_finish_while_the_server_is_down() {
    let (mut c, _agents) = cell("", "sick");
    let mut run = c.background(&format!("run {}", race()));
    let twins = [c.pids("pids-sick", 1)[0], c.pids("pids-well", 4)[3]];
    assert_eq!(backups(&c)[0]["state"], "running");
    c.server = None;
    c.write("go", "");
    eventually("both have succeeded", || !twins.into_iter().any(is_alive));
    c.start_server();

    assert_eq!(run.exit_status(), Some(0));
    let has_original_won = winners(&c, &c.read("out")).contains(&"sick".into());
    assert_eq!(backups(&c)[0]["state"], if has_original_won { "lost" } else { "won" });
    assert_eq!(c.counts(1), [0, 0, 4, 0, 0]);
}

#[test]
fn both_copies_finish_with_no_output_directory() {
    let (c, _agents) = cell("", "sick");
    c.submit(&race().replace("--output results", "").replace("| tee $OHM_OUTPUT_DIR/by", ""));
    let twins = [c.pids("pids-sick", 1)[0], c.pids("pids-well", 4)[3]];
    let server = c.server.as_ref().unwrap();
    server.signal(Signal::STOP);
    c.write("go", "");
    eventually("both have succeeded", || !twins.into_iter().any(is_alive));
    server.signal(Signal::CONT);

    eventually("the job leaves the cell", || c.json("status 1")["finished"].is_string());
    let ended = |outcome| c.metric(&format!("ohm_attempts_ended_total{{outcome=\"{outcome}\"}}"));
    assert_eq!(["succeeded", "superseded"].map(ended), [4.0, 1.0]);
    assert_eq!(Vec::from_iter(c.ok("logs 1").lines().map(|line| &line[..1])), ["0", "1", "2", "3"]);
}

#[test]
fn an_original_that_wins_stops_its_backup_across_a_restart() {
    let (mut c, _agents) = cell("", "sick");
    c.submit(&race().replace("-e go", "-e go-$OHM_NODE"));
    let backup = c.pids("pids-well", 4)[3];
    c.start_over();
    assert_eq!(backups(&c)[0]["state"], "running");
    assert_eq!(c.ok("logs 1").lines().count(), 4, "one attempt stands for a task that has two");
    c.write("go-sick", "");
    c.ok("wait 1");
    assert!(winners(&c, &c.ok("logs 1")).contains(&"sick".into()));
    eventually("the backup is stopped", || !is_alive(backup));
    assert_eq!(backups(&c)[0]["state"], "lost");
}

#[test]
fn pitfall_copy_on_the_slow_host() {
    let (c, _agents) = cell("", "well");
    let job = c.submit(&race());
    c.await_counts(job, [0, 1, 3, 0, 0]);
    eventually("it is seen to straggle", || c.ok("why 1").contains("straggles"));
    assert_eq!(backups(&c).len(), 0);

    let _other = c.agent("--name other --host other --cpu 1");
    c.pids("pids-other", 1);
    assert_eq!(Vec::from_iter(backups(&c).iter().map(|backup| &backup["node"])), ["other"]);
    c.ok("cancel 1");
    c.await_counts(job, [0, 0, 3, 0, 1]);
    assert_eq!(backups(&c)[0]["state"], "stopped");
    assert_eq!(c.list("results").len(), 3);
}

#[test]
fn a_backup_gives_way_to_waiting_work() {
    let (c, _agents) = cell("", "sick");
    let job = c.submit(&race());
    c.pids("pids-well", 4);
    c.ok("run --cpu 3 -- true");
    assert_eq!(backups(&c)[0]["state"], "stopped");
    assert_eq!(c.counts(job), [0, 1, 3, 0, 0]);
    assert!(c.metric("ohm_backups_ended_total{result=\"stopped\"}") >= 1.0);
    c.write("go", "");
    c.ok("wait 1");
    winners(&c, &c.ok("logs 1"));
}

#[test]
fn a_slow_node_is_set_aside_until_it_is_resumed() {
    let c = Cluster::serving("[speculation]\ninterval = '200ms'");
    let _agents = ["a", "b", "sick"].map(|node| c.agent(&format!("--name {node} --host {node} --cpu 3")));
    c.ok("run -n 9 --speculate -- sh: [ $OHM_NODE = sick ] && steps=1000 pause=1 || steps=10 pause=0.2
        for step in $(seq $steps); do sleep $pause; echo $step/$steps > $OHM_PROGRESS; done");
    c.await_node("sick", "set-aside");
    let aside = c.json("nodes")[2]["set_aside"].clone();
    assert!(aside["cause"] == "slow" && aside["until"].is_string(), "{aside}");
    assert!(c.ok("nodes").contains("more: its tasks run at"));
    assert_eq!(c.metric("ohm_nodes_set_aside_total{cause=\"slow\"}"), 1.0);
    let resumed = c.json("node resume sick");
    assert_eq!(json!([resumed["state"], resumed["set_aside"]]), json!(["ready", null]));
    c.ok("run --selector node=sick -- true");
}
