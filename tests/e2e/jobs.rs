//! Jobs through the command line.

use serde_json::json;

use crate::cluster::*;

#[test]
fn items_and_arguments_stay_text() {
    let (c, _agent) = Cluster::with_node("", "--cpu 2");
    c.write("items", "\u{feff}a b\r\n\r\n$(touch pwned); *\r\n{}\r\n -n\r\n");
    c.ok("run --each-line items -- printf <%s>\\n {}");
    assert_eq!(c.ok("logs last"), "<a b>\n<$(touch pwned); *>\n<{}>\n< -n>\n");
    assert_eq!(c.ok("logs last.1"), "<$(touch pwned); *>\n");
    assert!(!c.path("pwned").exists());

    c.submit("--name \x1b[2Jboo -- echo \x07");
    assert!(
        ["jobs", "status last"]
            .iter()
            .all(|line| c.ok(line).contains("\\u{1b}[2Jboo") && !c.ok(line).contains(['\x1b', '\x07']))
    );
}

#[test]
fn a_task_gets_its_variables_and_no_others() {
    let (c, _agent) = Cluster::with_node("", "--cpu 2");
    let environment = |flags: &str| {
        let mut command = c.command(&format!("run -n 1 {flags} -- env"));
        c.finish(
            command.env("SECRET", "hunter2").env("TZ", "UTC").env("OHM_TOKEN", c.access("access.json").1),
        )
        .stdout
    };
    let plain = environment("--env A=b=c");
    for variable in [
        "OHM_JOB_ID=1",
        "OHM_STAGE=main",
        "OHM_TASK_INDEX=0",
        "OHM_TASK_COUNT=1",
        "OHM_ATTEMPT=1",
        "OHM_NODE=n1",
        "TZ=UTC",
        "A=b=c",
    ] {
        assert!(plain.lines().any(|line| line == variable), "{variable}");
    }
    assert!(!plain.contains("SECRET") && environment("--env SECRET").contains("SECRET=hunter2"));
    let all = environment("--env-all");
    assert!(all.contains("SECRET=hunter2") && !all.contains("OHM_TOKEN"));
    assert!(["status 2", "jobs", "why 2"].iter().all(|line| !c.json(line).to_string().contains("hunter2")));
}

const PIPELINE: &str = r#"
[[job]]
name = "work"
[[job.stage]]
name = "map"
each = ["a", "b", "c"]
command = ["sh", "-c", "echo {} >> ran; test {} != b || test -e fixed || { echo no >&2; exit 3; }; echo $GREETING {}"]
env = { GREETING = "hello" }
[[job.stage]]
name = "reduce"
after = ["map"]
command = ["sh", "-c", "echo reduce >> ran"]

[[job]]
name = "publish"
after = ["work"]
command = ["sh", "-c", "echo $STEP >> ran"]
env = { STEP = "publish" }
"#;

#[test]
fn retry_reruns_what_failed_and_revives_what_depended_on_it() {
    let (mut c, _agent) = Cluster::with_node("", "--cpu 1");
    c.write("pipeline.toml", PIPELINE);
    assert_eq!(c.json("submit pipeline.toml"), json!({ "ids": [1, 2] }));
    c.fails("wait 2", 1, "it comes after job 1, which did not succeed");
    assert_eq!(
        (c.counts(1), c.counts("1.map"), c.counts("1.map.1")),
        ([0, 0, 2, 1, 1], [0, 0, 2, 1, 0], [0, 0, 0, 1, 0])
    );
    assert_eq!(c.ok("why 1.map.1"), "task 1.map.1 failed: attempt 1 on n1 exited with status 3\n");
    assert!(c.ok("why 1.reduce.0").contains("it comes after stage map, which did not succeed"));
    c.fails("retry 2", 1, "retry that one");
    c.fails("status 1.0", 2, "name a task as 1.STAGE.INDEX");

    c.start_over();
    c.write("fixed", "");
    assert_eq!(c.json("retry 1"), json!({ "ids": [1, 2] }));
    c.ok("wait 2");
    assert_eq!(c.lines("ran", 6), ["a", "b", "c", "b", "reduce", "publish"]);
    assert_eq!(c.ok("logs 1"), "hello a\nhello b\nhello c\n");
    assert_eq!((c.run("logs 1").stderr, c.run("logs --all 1").stderr), ("".into(), "no\n".into()));
    c.fails("retry 1", 1, "nothing there has failed");
}

#[test]
fn retries_run_a_task_again_until_they_are_spent() {
    let (c, _agent) = Cluster::with_node("", "--cpu 2");
    assert_eq!(c.ok("run --retries 5 -- sh: echo $OHM_ATTEMPT; test $OHM_ATTEMPT = 3"), "1\n2\n3\n");
    let ran = c.run("run --retries 1 -- sh: echo $OHM_ATTEMPT; exit 9");
    assert_eq!((ran.status, &*ran.stdout), (9, "1\n2\n"));
}

#[test]
fn higher_priority_goes_first() {
    let c = Cluster::serving("");
    for queue in ["fifo", "fair"] {
        ["0", "5", "-1"].iter().for_each(|priority| {
            _ = c.submit(&format!("-q {queue} --priority {priority} -- sh: echo {priority} >> {queue}"))
        });
    }
    let _agent = c.agent("--name n1 --cpu 1");
    assert_eq!(["fifo", "fair"].map(|queue| c.lines(queue, 3)), [["5", "0", "-1"]; 2]);
}

#[test]
fn why_gives_the_reason_that_decided() {
    let config = "[[scheduler]]\nname = 's'\npolicy = 'fifo'\nbackfill = 'none'\nqueues = ['default', 'small']\n[[queue]]\nname = 'small'\nlimit = { cpu = 1 }";
    let (c, _agent) = Cluster::with_node(config, "--cpu 4 --memory 1Gi --label zone=a");
    let running = c.submit("-q small -n 2 -- sleep 60");
    c.await_counts(running, [1, 1, 0, 0, 0]);
    for (flags, reason, detail) in [
        ("--after 1", "dependency", "it waits for job 1"),
        ("--selector zone=b", "unplaceable", "no match for selector zone=b on n1"),
        ("--memory 3Gi", "unplaceable", "too little memory (n1 lacks 2Gi)"),
        ("--gang -n 5", "unplaceable", "the gang needs 5 times 1 cpu at once, and the nodes could hold 4"),
        ("--cpu 4", "no_room", "too little free cpu (n1 lacks 1)"),
        ("--cpu 1", "behind", "job 6 is ahead of it"),
    ] {
        let submitted = c.run(&format!("submit {flags} -- true"));
        assert_eq!(
            (submitted.status, submitted.stderr.contains(detail)),
            (0, reason == "unplaceable"),
            "{flags}"
        );
        let why = &c.json("why last")["reasons"][0];
        assert!(
            why["reason"] == reason && why["detail"].as_str().unwrap().contains(detail),
            "{flags}: {why}"
        );
    }
    assert!(c.ok("why 1.1").contains("queue \"small\" is limited to 1 cpu and uses 1"));
    assert!(c.ok("why 1.0").contains("it has run on n1"));
    c.ok("cancel 6");
    assert_eq!(c.ok("why 6"), "task 6.0 cancelled: it was cancelled\n");

    let _large = c.agent("--name n2 --cpu 1 --memory 4Gi");
    c.ok("wait 4");
    c.fails("wait 3 --timeout 100ms", 1, "gave up waiting");
}

#[test]
fn a_service_restarts_scales_and_keeps_to_max_per_node() {
    let (c, _agent) = Cluster::with_node("", "--cpu 8");
    let service = c.submit("--restart always -n 3 --max-per-node 2 --ports 2 -- sh: echo $OHM_PORTS >> ports; echo $$ >> pids; exec sleep 60");
    c.await_counts(service, [1, 2, 0, 0, 0]);
    assert!(c.ok("why 1.2").contains("max_per_node (2) reached on n1"));
    let ports = c.lines("ports", 2);
    assert_eq!(std::collections::BTreeSet::from_iter(ports.iter().flat_map(|line| line.split(','))).len(), 4);
    eventually("the ports are shown", || c.ok("status 1").contains(&ports[0].replace(',', ", ")));

    c.ok("scale 1 1");
    c.await_counts(service, [0, 1, 0, 0, 0]);
    let alive: Vec<_> = c.pids("pids", 2).into_iter().filter(|pid| is_alive(*pid)).collect();
    assert_eq!(alive.len(), 1);
    signal(alive[0], rustix::process::Signal::KILL);
    assert!(is_alive(c.pids("pids", 3)[2]));
    assert_eq!(c.json("cancel 1")["state"], "cancelled");
    c.fails("scale 1 2", 1, "has finished");
}

#[test]
fn logs_can_be_followed_and_a_submission_repeated() {
    let (c, _agent) = Cluster::with_node("", "--cpu 2");
    let line = "--idempotency-key once -- sh: echo early; until test -e go; do sleep 0.02; done; echo late";
    assert_eq!([c.submit(line), c.submit(line)], [1, 1]);
    let mut follower = c.background("logs -f 1");
    assert_eq!(c.lines("out", 1), ["early"]);
    assert_eq!(c.ok("logs 1"), "early\n");
    c.write("go", "");
    assert_eq!((follower.exit_status(), c.read("out")), (Some(0), "early\nlate\n".into()));
    assert_eq!(
        c.json("logs 1")["logs"],
        json!([{ "task": "1.0", "attempt": 1, "stream": "stdout", "text": "early\nlate\n" }])
    );
    assert_eq!((c.submit(line), c.json("jobs").as_array().unwrap().len()), (1, 1));
}

#[test]
fn short_tasks_each_run_once_within_the_node_s_room_and_let_others_in() {
    let (c, _agent) = Cluster::with_node("", "--cpu 2 --gpu 2");
    // Making the directory fails if another task has the same GPU at that moment.
    let array = c.submit("-n 1500 --gpu 1 -- sh: mkdir gpu$CUDA_VISIBLE_DEVICES && echo $OHM_TASK_INDEX >> ran && rmdir gpu$CUDA_VISIBLE_DEVICES");
    c.lines("ran", 100);
    c.ok("run --priority 1 --cpu 1 -- sh: wc -l < ran > seen");
    c.ok(&format!("wait {array}"));
    let mut ran = c.pids("ran", 1500);
    ran.sort_unstable();
    assert_eq!(ran, Vec::from_iter(0..1500));
    assert!(c.pids("seen", 1)[0] < 1500, "the other job had to wait for the whole array");
    assert_eq!(c.metric("ohm_placements_total"), 1501.0);
    assert!(c.metric("ohm_transactions_total") < 500.0, "the node's own queue was not used");
}

#[test]
fn a_large_array_of_short_tasks_can_be_cancelled() {
    let (c, _agent) = Cluster::with_node("", "--cpu 2");
    let array = c.submit("-n 1000000 -- sh: echo >> ran");
    c.lines("ran", 200);
    c.ok("cancel 1");
    c.fails("wait 1", 1, "cancelled");
    let [.., succeeded, _, cancelled] = c.counts(array);
    assert!(
        succeeded + cancelled == 1_000_000 && (0..=2).contains(&(c.read("ran").len() as u64 - succeeded))
    );
    assert_eq!(c.json("nodes")[0]["used"]["cpu"], 0);
}

#[test]
fn jobs_are_listed_and_filtered() {
    let (c, _agent) = Cluster::with_node("", "--cpu 2");
    ["run -- true", "run -q fifo -- false", "submit -- sleep 60", "submit --cpu 9 -q fifo -- true"]
        .iter()
        .for_each(|line| _ = c.run(line));
    c.await_counts(3, [0, 1, 0, 0, 0]);
    let ids = |flags| {
        Vec::from_iter(
            c.json(&format!("jobs {flags}"))
                .as_array()
                .unwrap()
                .iter()
                .map(|job| job["id"].as_u64().unwrap()),
        )
    };
    let filters = ["", "--state failed", "--state running", "-q fifo", "--limit 2", "--before 3"];
    assert_eq!(filters.map(ids), [&[1, 2, 3, 4][..], &[2], &[3], &[2, 4], &[3, 4], &[1, 2]]);
    eventually("the queues show the work", || {
        c.json("queues")[1]["running"] == 1 && c.json("queues")[3]["pending"] == 1
    });
    assert_eq!(
        Vec::from_iter(c.json("schedulers").as_array().unwrap().iter().map(|row| row["placements"].clone())),
        [1, 2, 0, 0, 0, 0, 0]
    );
}

#[test]
fn several_jobs_can_be_chained_awaited_and_cancelled_at_once() {
    let (c, _agent) = Cluster::with_node("", "--cpu 2");
    c.submit("-- sh: sleep 0.1; echo first >> ran");
    c.submit("--after last -- sh: echo second >> ran; false");
    c.fails("wait 1 2", 1, "task 2.0 failed");
    assert_eq!(c.lines("ran", 2), ["first", "second"]);
    c.fails("submit --after 2 -- true", 0, "it is cancelled until that is retried");
    c.fails("submit --memory 512 --cpu 9 -- true", 0, "for mebibytes, write 512Mi");
    c.submit("-- sleep 60");
    c.fails("cancel 4 5 99", 1, "there is no job 99");
    assert_eq!(c.counts(4), [1, 0, 0, 0, 0]);
    assert_eq!(c.ok("cancel 4 5"), "4 cancelled\n5 cancelled\n");
}
