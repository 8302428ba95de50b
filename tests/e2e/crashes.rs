//! `kill -9` and freezing of the server, the agent and the keeper, and damage to what is stored.

use std::fs;
use std::process::Stdio;
use std::time::Duration;

use rustix::process::Signal;

use crate::cluster::*;

pub const SHORT_LEASE: &str = "lost_after = '2s'\nkill_grace = '200ms'";
/// Fails, with a mark, if an earlier attempt is still running. The sleep is a child, so killing the root is not enough.
pub const EXCLUSIVE: &str = "-- sh: exec 9> lock; flock -n 9 || touch overlap; echo $OHM_NODE >> ran; test $OHM_ATTEMPT != 1 || sleep 60; true";

#[test]
fn a_killed_server_loses_no_job_and_runs_no_task_twice() {
    let mut c = Cluster::empty();
    let serve = |c: &Cluster| Some(c.daemon("serve --listen 127.0.0.1:0"));
    c.server = serve(&c);
    let long = c.submit("--cpu 0.1 -- sh: echo $$ >> long; until test -e go; do sleep 0.05; done; echo done");
    let pid = c.pids("long", 1)[0];
    let mut jobs = Vec::new();
    for round in 0..8 {
        let script = "echo $OHM_JOB_ID.$OHM_TASK_INDEX >> ran";
        jobs.push(c.submit(&format!("-n 150 --cpu 0.25 -q fifo -- sh: {script}")));
        jobs.push(c.submit(&format!("-n 10 --cpu 0.25 -- sh: sleep 0.05; {script}")));
        c.lines("ran", round * 100 + 30);
        jobs.push(c.submit(&format!("--cpu 0.25 --after {} -- sh: {script}", jobs[jobs.len() - 1])));
        c.server = None;
        c.server = serve(&c);
        assert_eq!(
            c.json("jobs").as_array().unwrap().len(),
            jobs.len() + 1,
            "an acknowledged job is missing"
        );
    }
    jobs.iter().for_each(|job| _ = c.ok(&format!("wait {job}")));
    let mut ran = c.lines("ran", 8 * 161);
    let runs = ran.len();
    ran.sort_unstable();
    ran.dedup();
    assert_eq!((runs, ran.len()), (8 * 161, 8 * 161));
    assert!(is_alive(pid));
    c.write("go", "");
    c.ok(&format!("wait {long}"));
    assert_eq!((c.pids("long", 1), c.ok("logs 1")), (vec![pid], "done\n".into()));
}

#[test]
fn run_outlasts_a_restart_and_shows_each_line_once() {
    let (mut c, _agent) = Cluster::with_node("", "--cpu 1");
    let mut run =
        c.background("run -- sh: echo before; until test -e go; do sleep 0.02; done; echo after; exit 5");
    c.lines("out", 1);
    c.server.as_ref().unwrap().signal(Signal::TERM);
    assert_eq!(c.server.as_mut().unwrap().exit_status(), Some(0));
    c.write("go", "");
    c.start_server();
    assert_eq!((run.exit_status(), c.read("out")), (Some(5), "before\nafter\n".into()));
}

#[test]
fn pitfall_agent_restart_repeats_work() {
    let (mut c, agent) = Cluster::with_node("", "--cpu 2");
    let job = c.submit("-n 2 -- sh: echo $$ >> ran; until test -e go$OHM_TASK_INDEX; do sleep 0.02; done; echo $$ >> ended; exit $OHM_TASK_INDEX");
    c.pids("ran", 2);
    drop(agent);
    c.write("go0", "");
    let first = c.pids("ended", 1)[0];
    eventually("the first task ends", || !is_alive(first));
    let agent = c.agent("--name n1 --cpu 2");
    c.await_counts(job, [0, 1, 1, 0, 0]);

    // This time the keeper goes too, having nothing left to do, and only its journal has the result.
    c.server = None;
    drop(agent);
    c.write("go1", "");
    eventually("the keeper exits", || c.keepers().is_empty());
    c.start_server();
    let _agent = c.agent("--name n1 --cpu 2");
    c.fails("wait 1", 1, "attempt 1 on n1 exited with status 1");
    assert_eq!(c.pids("ran", 2).len(), 2);
}

#[test]
fn pitfall_lost_node_comes_back() {
    let (c, frozen) = Cluster::with_node(SHORT_LEASE, "--cpu 1");
    let job = c.submit(EXCLUSIVE);
    c.lines("ran", 1);
    let _n2 = c.agent("--name n2 --cpu 1");
    frozen.signal(Signal::STOP);
    c.ok(&format!("wait {job}"));
    assert_eq!((c.lines("ran", 2), c.path("overlap").exists()), (vec!["n1".into(), "n2".into()], false));
    c.await_node("n1", "lost");
    frozen.signal(Signal::CONT);
    c.await_node("n1", "ready");
    let outcomes = c.json("status 1")["attempts"]
        .as_array()
        .unwrap()
        .iter()
        .map(|attempt| attempt["outcome"].clone())
        .collect::<Vec<_>>();
    assert_eq!((outcomes, c.counts(job)), (vec!["lost".into(), "succeeded".into()], [0, 0, 1, 0, 0]));
}

#[test]
fn a_killed_or_stuck_keeper_leaves_no_process_to_overlap() {
    for fault in [Signal::KILL, Signal::STOP] {
        let (c, _agent) = Cluster::with_node(SHORT_LEASE, "--cpu 1");
        c.submit(EXCLUSIVE);
        c.lines("ran", 1);
        signal(c.keepers()[0], fault);
        c.ok("wait 1");
        assert_eq!((c.lines("ran", 2).len(), c.path("overlap").exists()), (2, false), "{fault:?}");
    }
}

#[test]
fn when_the_lease_lapses_only_services_and_kept_tasks_run_on() {
    let (mut c, _agent) = Cluster::with_node(SHORT_LEASE, "--cpu 3");
    let jobs = ["", "--restart always", "--on-disconnect keep"]
        .map(|flags| c.submit(&format!("{flags} -- sh: echo $$ >> pid-$OHM_JOB_ID; exec sleep 60")));
    let pids = jobs.map(|job| c.pids(&format!("pid-{job}"), 1)[0]);
    c.server = None;
    eventually("the batch task is stopped", || !is_alive(pids[0]));
    c.start_server();
    c.pids("pid-1", 2);
    assert_eq!(pids.map(is_alive), [false, true, true]);
    assert_eq!(jobs.map(|job| c.read(&format!("pid-{job}")).lines().count()), [2, 1, 1]);
}

#[test]
fn a_lost_node_s_service_is_replaced_and_the_old_one_stopped_when_it_returns() {
    let (c, agent) = Cluster::with_node(SHORT_LEASE, "--cpu 2");
    ["--restart always", "--on-disconnect keep"]
        .iter()
        .for_each(|flags| _ = c.submit(&format!("{flags} -- sh: echo $$ >> pid-$OHM_JOB_ID; exec sleep 60")));
    let (old, kept) = (c.pids("pid-1", 1)[0], c.pids("pid-2", 1)[0]);
    let _n2 = c.agent("--name n2 --cpu 2");
    drop(agent);
    c.pids("pid-1", 2);
    let _back = c.agent("--name n1 --cpu 2");
    eventually("the old replica is stopped", || !is_alive(old));
    assert!(is_alive(kept) && c.pids("pid-2", 1) == [kept]);
}

#[test]
fn a_restart_with_a_shorter_lease_waits_out_the_longer_one() {
    let (mut c, agent) = Cluster::with_node("lost_after = '5s'\nkill_grace = 0", "--cpu 1");
    c.submit(EXCLUSIVE);
    c.lines("ran", 1);
    drop(agent);
    c.write("config.toml", "lost_after = '1s'\nkill_grace = 0");
    c.start_over();
    let _n2 = c.agent("--name n2 --cpu 1");
    c.ok("wait 1");
    assert!(!c.path("overlap").exists());
}

#[test]
fn a_node_that_joins_a_new_cell_stops_the_old_one_s_services() {
    let (mut c, _agent) = Cluster::with_node("", "--cpu 1");
    c.submit("--restart always -- sh: echo $$ >> pid; exec sleep 60");
    let service = c.pids("pid", 1)[0];
    c.server = None;
    fs::remove_dir_all(c.path("state/server")).unwrap();
    c.start_server();
    assert_eq!(c.ok("run -- printenv OHM_JOB_ID"), "1\n");
    eventually("the old service is stopped", || !is_alive(service));
}

#[test]
fn a_second_server_on_the_directory_is_refused() {
    let c = Cluster::serving("");
    let access = c.access("access.json");
    c.fails("serve --listen 127.0.0.1:0", 1, "another server is already running");
    assert_eq!((c.access("access.json"), c.submit("-- true")), (access, 1));
}

#[test]
fn a_damaged_or_newer_database_is_refused_and_left_as_it_is() {
    let mut c = Cluster::serving("");
    c.submit("--name findable -- true");
    c.server.as_ref().unwrap().signal(Signal::TERM);
    c.server.as_mut().unwrap().exit_status();
    let file = c.path("state/server/cell.sqlite");
    let whole = fs::read(&file).unwrap();
    let changed = |at: usize, byte: u8| [&whole[..at], &[byte], &whole[at + 1..]].concat();
    let name = whole.windows(8).position(|bytes| bytes == b"findable").unwrap();
    for (bytes, cause) in [
        (Vec::new(), "it is missing or empty"),
        (whole[..whole.len() / 2].to_vec(), "malformed"),
        (changed(name, b'F'), "a checksum does not match"),
        // The last byte of the header's `user_version`.
        (changed(63, 99), "from a newer version of ohm"),
    ] {
        fs::write(&file, &bytes).unwrap();
        c.fails("serve --listen 127.0.0.1:0", 1, cause);
        assert!(fs::read(&file).unwrap() == bytes, "{cause}");
    }
}

/// SQLite itself takes a damaged write-ahead log for one that ends early.
#[test]
fn damage_to_the_latest_commits_is_reported() {
    let mut c = Cluster::serving("");
    (0..20).for_each(|_| _ = c.submit("-- true"));
    c.server = None;
    let file = c.path("state/server/cell.sqlite-wal");
    let (whole, middle) = (fs::read(&file).unwrap(), fs::metadata(&file).unwrap().len() as usize * 3 / 4);
    for bytes in [whole[..middle].to_vec(), [&whole[..middle], b"damage", &whole[middle + 6..]].concat()] {
        fs::write(&file, &bytes).unwrap();
        c.fails("serve --listen 127.0.0.1:0", 1, "its latest commits are missing");
        assert!(fs::read(&file).unwrap() == bytes);
    }
    fs::write(&file, whole).unwrap();
    c.start_server();
    assert_eq!(c.submit("-- true"), 21);
}

#[test]
fn a_configuration_that_would_strand_a_job_is_refused() {
    let mut c = Cluster::serving("[[queue]]\nname = 'old'");
    c.submit("-q old -- true");
    c.server = None;
    c.fails("serve --listen 127.0.0.1:0", 2, "queue \"old\": job 1 is unfinished in it");
    c.start_server();
    assert_eq!(c.counts(1), [1, 0, 0, 0, 0]);
}

/// What a start must read, and what the disk must hold, follow what is kept and not what has ever happened.
#[test]
fn pitfall_slow_restart() {
    let mut c = Cluster::serving("[history]\nkeep = '1s'");
    let _nodes = c.agent("--simulate 100 --cpu 4");
    let live = c.submit("-n 10 --estimate 1d -- true");
    c.submit("-n 400000 --estimate 1ms -- true");
    eventually("the history expires", || c.run("status 2").stderr.contains("past the history's retention"));
    eventually("its attempts do", || c.metric("ohm_history_attempts") == 0.0);
    c.start_over();
    assert_eq!((c.counts(live), c.submit("-- true")), ([0, 10, 0, 0, 0], 3));
    // The log is folded at 16 MiB, and a snapshot of what was then live is under 1 MiB. All of it would be 31.
    assert!(c.metric("ohm_recovery_bytes") < f64::from(18 << 20));
}

#[test]
fn run_shows_all_output_through_a_long_absence_of_the_agent() {
    let (c, agent) = Cluster::with_node("", "--cpu 1");
    let mut run = Process(
        c.command("run -- sh: head -c 40M /dev/zero; touch written").stdout(Stdio::piped()).spawn().unwrap(),
    );
    eventually("the task ends with its output unread", || {
        c.path("written").exists() && c.counts(1) == [0, 0, 1, 0, 0]
    });
    drop(agent);
    let mut output = run.0.stdout.take().unwrap();
    let reader = std::thread::spawn(move || std::io::copy(&mut output, &mut std::io::sink()).unwrap());
    std::thread::sleep(Duration::from_secs(4));
    let _agent = c.agent("--name n1 --cpu 1");
    assert_eq!((reader.join().unwrap(), run.exit_status()), (40 << 20, Some(0)));
}

#[test]
fn output_that_was_shown_is_not_missed_when_its_node_has_gone() {
    let (mut c, _n1) = Cluster::with_node("", "--cpu 1");
    let _n2 = c.agent("--name n2 --cpu 1");
    let stages = "[[stage]]\nname = 'a'\nselector = { node = 'n1' }\ncommand = ['echo', 'a']\n[[stage]]\nname = 'b'\nafter = ['a']\n\
        selector = { node = 'n2' }\ncommand = ['sh', '-c', 'echo b; until test -e go; do sleep 0.02; done']";
    c.write("job.toml", stages);
    let mut run = c.background("run job.toml");
    c.lines("out", 2);
    c.ok("node remove n1");
    c.start_over();
    c.write("go", "");
    assert_eq!((run.exit_status(), c.read("out")), (Some(0), "a\nb\n".into()), "{}", c.read("err"));
    c.fails("logs 1", 1, "its output is on node n1, which is not connected");
}

/// Stored types are encoded without field names, so changing one breaks this until it gets a new format and a migration.
#[test]
fn a_database_of_format_1_opens_whole() {
    let mut c = Cluster::empty();
    fs::create_dir_all(c.path("state/server")).unwrap();
    c.write("state/server/cell.sqlite", include_bytes!("../fixtures/format-1.sqlite"));
    c.write("config.toml", "[history]\nkeep = '3650d'\n[[queue]]\nname = 'team.etl'");
    c.start_server();
    let counts = [[0, 0, 50, 0, 0], [1, 2, 0, 0, 0], [0, 0, 1, 1, 0], [0, 0, 0, 0, 1], [0, 2, 0, 0, 0]];
    assert_eq!([1, 2, 3, 4, 5].map(|job| c.counts(job)), counts);
    assert!(c.ok("why 3").contains("attempt 2 on sim-") && c.ok("why 3").contains("ran past its time limit"));
    assert_eq!((c.json("retry 3")["ids"].to_string(), c.submit("-- true")), ("[3,4]".into(), 6));
}
