//! Queues that share a cell, and changing them while it runs.

use serde_json::{Value, json};

use crate::cluster::*;

fn scheduler(name: &str, settings: &str) -> String {
    format!("[[scheduler]]\nname = '{name}'\n{settings}\n")
}

fn column(list: &Value, key: &str) -> Value {
    list.as_array().unwrap().iter().map(|row| row[key].clone()).collect()
}

#[test]
fn queues_show_what_each_is_due_and_fair_gives_it_that() {
    let names = ["a", "b.x", "b.y", "c"];
    let queues = "[[queue]]\nname = 'b'\nweight = 2\n";
    let c = Cluster::serving(&(scheduler("s", &format!("policy = 'fair'\nqueues = {names:?}")) + queues));
    let jobs = Vec::from_iter(names.iter().zip([20, 26, 40, 50]).map(|(queue, tasks)| {
        c.submit(&format!("--queue {queue} --cpu 0.1 -n {tasks} --restart always -- true"))
    }));
    let _agent = c.daemon("agent --simulate 1 --cpu 10");
    for (job, (pending, running)) in jobs.into_iter().zip([(0, 20), (0, 26), (13, 27), (23, 27)]) {
        c.await_counts(job, [pending, running, 0, 0, 0]);
    }
    eventually("the list shows the work", || c.json("queues")[0]["running"] == 20);
    let rounded = |key| {
        Vec::from_iter(
            column(&c.json("queues"), key)
                .as_array()
                .unwrap()
                .iter()
                .map(|percent| percent.as_f64().unwrap().round()),
        )
    };
    assert_eq!(rounded("demand_percent"), [20.0, 66.0, 26.0, 40.0, 50.0]);
    assert_eq!(rounded("fair_share_percent"), [20.0, 53.0, 26.0, 27.0, 27.0]);
    assert_eq!(rounded("used_percent"), [20.0, 53.0, 26.0, 27.0, 27.0]);
    assert!(c.ok("queues").contains("\n  x "));
}

#[test]
fn a_reload_changes_limits_policies_and_threads_under_running_work() {
    let limited = |cpus: u32| format!("[[queue]]\nname = 'default'\nlimit = {{ cpu = {cpus} }}\n");
    let c = Cluster::serving(&(scheduler("old", "policy = 'fifo'\nqueues = ['default']") + &limited(2)));
    let _agent = c.daemon("agent --simulate 2 --cpu 4");
    let job = c.submit("-n 6 --restart always -- true");
    c.await_counts(job, [4, 2, 0, 0, 0]);

    let new = scheduler("new", "policy = 'fair'\nthreads = 3\nqueues = ['default', 'extra']") + &limited(5);
    c.write("config.toml", format!("lost_after = '9m'\n{new}"));
    assert!(c.json("reload")["warnings"][0].as_str().unwrap().contains("lost_after"));
    c.await_counts(job, [1, 5, 0, 0, 0]);
    c.ok("run --queue extra --estimate 1ms -- true");
    let schedulers = c.json("schedulers");
    assert_eq!(
        json!(["name", "threads", "placements"].map(|key| column(&schedulers, key))),
        json!([["new", "speculation"], [3, 1], [4, 0]])
    );
    assert!(!c.metrics().contains("\"old\"") && c.ok(&format!("why {job}")).contains("is limited to 5 cpu"));

    c.ok("reload");
    assert_eq!(c.json("schedulers")[0]["placements"], 4);
}

#[test]
fn a_bad_file_leaves_the_old_one_in_force() {
    let good = scheduler("s", "policy = 'fifo'\nqueues = ['a', 'b']");
    let c = Cluster::serving(&good);
    let job = c.submit("--queue a --estimate 1ms -- true");
    for (text, cause) in [
        (good.replace("policy", "polcy"), "config.toml:3:1, scheduler[0].polcy: unknown key"),
        (good.replace("'a', ", ""), "config.toml, queue \"a\": job 1 is unfinished in it"),
    ] {
        c.write("config.toml", text);
        c.fails("reload", 2, cause);
    }
    let _agent = c.daemon("agent --simulate 1 --cpu 1");
    c.ok(&format!("wait {job}"));

    let unconfigured = Cluster::empty();
    let _server = unconfigured.daemon("serve --no-agent --listen 127.0.0.1:0");
    unconfigured.fails("reload", 1, "without --config");
}

#[test]
fn reloads_in_a_busy_cell_lose_no_task_and_run_none_twice() {
    let lineups = [
        scheduler("one", "policy = 'fifo'\nqueues = ['a', 'b']"),
        scheduler("x", "policy = 'fair'\nthreads = 3\nqueues = ['a']")
            + &scheduler("one", "policy = 'fair'\nqueues = ['b']"),
    ];
    let mut c = Cluster::serving(&lineups[0]);
    let _agent = c.daemon("agent --simulate 3 --cpu 2");
    let mut jobs = Vec::new();
    for turn in 1..=12 {
        let work = ["--queue a -n 60", "--queue b -n 4 --gang"];
        jobs.extend(work.map(|work| c.submit(&format!("{work} --estimate 20ms -- true")).to_string()));
        c.write("config.toml", &lineups[turn % 2]);
        c.ok("reload");
    }
    c.ok(&format!("wait {}", jobs.join(" ")));
    assert_eq!(c.metric("ohm_attempts_ended_total{outcome=\"succeeded\"}"), 12.0 * 64.0);
    c.start_over();
    assert_eq!(column(&c.json("jobs"), "state"), json!(vec!["succeeded"; 24]));
}

#[test]
fn a_gangs_members_find_each_other_again_after_a_restart() {
    let (c, _first) = Cluster::with_node("", "--cpu 1 --address 127.0.0.2");
    let _second = c.agent("--name n2 --cpu 1 --address 127.0.0.3");
    c.write(
        "member.sh",
        r#"echo "$OHM_NODE $OHM_PEERS $OHM_MASTER_ADDR $OHM_MASTER_PORT" > "seen-$OHM_ATTEMPT-$OHM_TASK_INDEX"
        until [ -s "seen-$OHM_ATTEMPT-$((1 - OHM_TASK_INDEX))" ]; do sleep 0.01; done
        [ "$OHM_ATTEMPT$OHM_TASK_INDEX" != 11 ]"#,
    );
    c.ok("run --gang -n 2 --retries 1 -- sh member.sh");
    let ports = [1, 2].map(|attempt| {
        let [master, other] = [0, 1].map(|task| c.read(&format!("seen-{attempt}-{task}")));
        let (master, other): (Vec<_>, Vec<_>) =
            (master.split_whitespace().collect(), other.split_whitespace().collect());
        let [here, there] =
            [master[0], other[0]].map(|node| if node == "n1" { "127.0.0.2" } else { "127.0.0.3" });
        assert_eq!((master[1], master[2], &master[1..]), (&*format!("{here},{there}"), here, &other[1..]));
        master[3].parse::<u16>().unwrap()
    });
    assert_ne!(ports[0], ports[1]);
    c.write("alone.sh", r#"[ -z "$OHM_PEERS$OHM_MASTER_PORT" ]"#);
    c.ok("run -n 2 -- sh alone.sh");
}

#[test]
fn a_dry_run_and_why_say_when_and_where_work_will_start() {
    let c = Cluster::serving("");
    let _agent = c.daemon("agent --simulate 1 --cpu 4");
    let first = c.submit("--queue fifo --cpu 3 --estimate 1h -- true");
    c.await_counts(first, [0, 1, 0, 0, 0]);
    let node = c.json("nodes")[0]["name"].as_str().unwrap().to_owned();
    assert_eq!(
        c.ok("submit --dry-run --cpu 0.5 -n 3 -- true"),
        format!("number 1 in its queue; 2 tasks should start at once, on {node}\n")
    );
    c.submit("--queue fifo --cpu 4 --estimate 2h -- true");
    let foreseen = c.json("submit --dry-run --queue fifo --cpu 4 -- true")["forecasts"][0].clone();
    assert_eq!(c.submit("--queue fifo --cpu 4 -- true"), first + 2);
    for forecast in [&foreseen, &c.json("why last")["forecast"]] {
        assert_eq!((&forecast["position"], &forecast["nodes"]), (&json!(2), &json!({ &node: 1 })));
        assert!((10_700.0..=10_800.0).contains(&forecast["wait"].as_f64().unwrap()), "{forecast}");
    }
    assert!(c.ok(&format!("submit --dry-run --after {first} -- true")).contains("should start in"));
    assert!(c.ok("submit --dry-run --cpu 5 -- true").contains("no node could hold a task of 5 cpu"));
    assert_eq!(c.json(&format!("why {first}")).get("forecast"), None);
    c.fails("submit --dry-run --queue absent -- true", 2, "there is no queue");
}

#[test]
fn an_evicted_process_gets_notice_and_runs_again_without_spending_a_retry() {
    let config = "kill_grace = '30s'\n[[queue]]\nname = 'default'\nmin_run_time = '1s'\n\
        [[queue]]\nname = 'capacity'\nguarantee = '100%'\npreempt = true\n";
    let (c, _agent) = Cluster::with_node(config, "--cpu 1");
    c.write("work.sh", "test -e saved && exit\ntrap 'sleep 0.2; echo saved >> log; touch saved; exit 0' TERM\necho began >> log\nsleep 99 & wait\n");
    let borrower = c.submit("-- sh work.sh");
    c.lines("log", 1);
    c.write("urgent.sh", "echo urgent >> log");
    c.ok("run --queue capacity --deadline 1h --profile cpu --input 1Gi@n1 -- sh urgent.sh");
    c.ok(&format!("wait {borrower}"));
    assert_eq!(c.read("log"), "began\nsaved\nurgent\n");
    assert_eq!(
        column(&c.json(&format!("status {borrower}.0"))["attempts"], "outcome"),
        json!(["evicted", "succeeded"])
    );
    assert!(c.ok("status last").contains("within its deadline"));
}

#[test]
fn lists_and_mappings_know_the_unix_groups_and_a_job_says_that_it_waits_for_its_turn() {
    let group = Cluster::empty().finish(std::process::Command::new("id").arg("-gn")).stdout;
    let c = Cluster::serving(&format!(
        "[[queue]]\nname = 'ours'\nsubmit = ['@{0}']\nmax_running_jobs = 1\n[[queue]]\nname = 'theirs'\nsubmit = ['ann']\nguarantee = '50%'\n\
        [[mapping]]\nuser = '@{0}'\nqueue = 'ours'\n",
        group.trim()
    ));
    let _agent = c.daemon("agent --simulate 1");
    c.fails("submit --queue theirs -- true", 1, "is on no `submit` or `admin` list of queue \"theirs\"");
    let [_, second] = [(); 2].map(|()| c.submit("-- true"));
    assert!(c.ok(&format!("why {second}")).contains("queue \"ours\" is at its `max_running_jobs` of 1"));
    assert!(
        c.json("check config.toml")["warnings"][0]
            .as_str()
            .unwrap()
            .contains("reclaim the guarantee of \"theirs\"")
    );
}
