//! The real programs under random kills, on a full disk, with a cut link or a wrong clock, and with a stuck client.

use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::net::TcpStream;
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use rustix::process::{Pid, Signal};

use crate::cluster::*;
use crate::crashes::{EXCLUSIVE, SHORT_LEASE};
use crate::namespaces::Host;

/// The processes that carry the variables of this cluster's tasks.
fn task_processes(c: &Cluster) -> Vec<String> {
    let entries = fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.path());
    let is_task = |entry: &std::path::PathBuf| {
        fs::read_link(entry.join("cwd")).is_ok_and(|cwd| cwd == c.path(""))
            && fs::read(entry.join("environ"))
                .is_ok_and(|all| all.windows(11).any(|own| own == b"OHM_JOB_ID="))
    };
    entries.filter(is_task).map(|entry| fs::read_to_string(entry.join("stat")).unwrap_or_default()).collect()
}

fn tally(lines: &str) -> BTreeMap<&str, usize> {
    let mut tally = BTreeMap::new();
    lines.lines().for_each(|line| *tally.entry(line).or_default() += 1);
    tally
}

/// Nothing waits for a program to be ready, so some are killed as they start or recover.
#[test]
#[ignore = "takes most of a minute"]
fn two_hundred_kills_lose_nothing_and_repeat_nothing() {
    const KILLS: usize = 200;
    const TASKS: u64 = 12;
    // Each leaves a child behind, which holds the lock for as long as it lives.
    const TASK: &str = "t=$OHM_JOB_ID.$OHM_TASK_INDEX; exec 9> locks/$t; flock -n 9 || echo $t >> overlap; \
        sleep 600 & sleep 0.$((OHM_TASK_INDEX % 3))1; echo $t >> ran";
    let mut c = Cluster::serving("kill_grace = '200ms'");
    fs::create_dir(c.path("locks")).unwrap();
    let first_server = c.server.take().unwrap();
    let start = |which: usize| {
        let line = match which {
            0 => "serve --no-agent --config config.toml --listen 127.0.0.1:0".into(),
            _ => format!("agent --name n{which} --cpu 4"),
        };
        let log = fs::File::options().create(true).append(true).open(c.path("daemons.log")).unwrap();
        Process(c.command(&line).stdout(Stdio::null()).stderr(log).spawn().unwrap())
    };
    let mut programs = [first_server, start(1), start(2), start(3)];
    let is_over = AtomicBool::new(false);
    let jobs = std::thread::scope(|scope| {
        let submitter = scope.spawn(|| {
            let mut jobs = Vec::<u64>::new();
            while !is_over.load(Ordering::Relaxed) {
                let (key, queue) = (jobs.len(), ["fifo", "fair", "flow"][jobs.len() % 3]);
                let line = format!("submit --idempotency-key k{key} -q {queue} -n {TASKS} -- sh: {TASK}");
                jobs.extend(c.run(&line).stdout.trim().parse::<u64>());
                std::thread::sleep(Duration::from_millis(150));
            }
            jobs
        });
        let mut random = Xoshiro256PlusPlus::seed_from_u64(1);
        for _ in 0..KILLS {
            std::thread::sleep(Duration::from_millis(random.random_range(0..300)));
            let which = random.random_range(0..5) % programs.len();
            assert!(programs[which].0.try_wait().unwrap().is_none(), "program {which} has exited by itself");
            programs[which].0.kill().unwrap();
            programs[which].0.wait().unwrap();
            programs[which] = start(which);
        }
        is_over.store(true, Ordering::Relaxed);
        submitter.join().unwrap()
    });
    eventually("the server answers", || c.run("jobs").status == 0);
    assert!(jobs.len() >= 20 && jobs.iter().copied().eq(1..=jobs.len() as u64), "acknowledged: {jobs:?}");
    // One more may have been stored, and its answer lost.
    let all = c.json("status last")["id"].as_u64().unwrap();
    assert!((0..=1).contains(&(all - jobs.len() as u64)));
    c.ok(&format!("wait {}", Vec::from_iter((1..=all).map(|job| job.to_string())).join(" ")));
    let ran = c.read("ran");
    let runs = tally(&ran);
    println!("{KILLS} kills, {all} jobs, {} tasks", runs.len());
    assert_eq!((runs.len() as u64, runs.values().max()), (all * TASKS, Some(&1)));
    assert_eq!((c.read("overlap"), task_processes(&c)), (String::new(), Vec::new()));
}

#[test]
#[ignore = "needs root and iproute2"]
fn a_server_on_a_full_disk_stops_and_has_lost_nothing() {
    let c = Cluster::empty();
    let host = Host::new(&c, "h");
    host.shell("mkdir state-h; mount -t tmpfs -o size=2m,mode=700 none state-h");
    let mut server = host.daemon("serve --no-agent");
    // The last would wait for the server to come back.
    let mut is_accepted = || {
        let mut command = host.command(None, &format!("submit --env PAD={} -- true", "x".repeat(20_000)));
        let mut submit = Process(command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap());
        eventually("either ends", || submit.0.try_wait().unwrap().or(server.0.try_wait().unwrap()).is_some());
        submit.0.try_wait().unwrap().is_some_and(|status| status.success())
    };
    let accepted = (0..1000).take_while(|_| is_accepted()).count();
    assert!((5..1000).contains(&accepted), "{accepted}");
    assert_eq!(server.exit_status(), Some(1));
    assert!(c.read("daemons.log").contains("cannot write to the disk"));

    host.shell(&format!("mount -o remount,size=64m {}", c.path("state-h").display()));
    let _server = host.daemon("serve");
    host.ok(None, &format!("wait {}", Vec::from_iter((1..=accepted).map(|job| job.to_string())).join(" ")));
}

#[test]
#[ignore = "needs root and iproute2"]
fn a_node_with_a_full_disk_reports_its_results_and_new_work_goes_elsewhere() {
    let c = Cluster::empty();
    let host = Host::new(&c, "h");
    let _server = host.daemon("serve --no-agent");
    host.shell("mkdir -p state-h/agents/full; mount -t tmpfs -o size=1m,mode=700 none state-h/agents/full");
    let _full = host.daemon("agent --name full --cpu 1");
    host.ok(None, "submit -- sh: echo >> began; until test -e go; do sleep 0.02; done; seq 100000");
    c.lines("began", 1);
    // Only a path from the root sees the namespace's mounts.
    let filler = c.path("state-h/agents/full/filler");
    host.shell(&format!("! head -c 2M /dev/zero > {}; touch go", filler.display()));
    host.ok(None, "wait 1");

    let _sound = host.daemon("agent --name sound --cpu 1");
    host.ok(None, "submit -n 300 -- sh: echo $OHM_TASK_INDEX >> ran");
    host.ok(None, "wait 2");
    assert!(host.ok(None, "nodes").contains("set-aside"));
    let ran = c.read("ran");
    assert_eq!((tally(&ran).len(), ran.lines().count(), c.read("began")), (300, 300, "\n".into()));
}

#[test]
#[ignore = "needs root and iproute2"]
fn a_task_behind_a_cut_link_is_stopped_before_it_runs_elsewhere() {
    let c = Cluster::empty();
    c.write("config.toml", SHORT_LEASE);
    let (hub, nodes) = (Host::new(&c, "hub"), ["n1", "n2"].map(|name| Host::new(&c, name)));
    hub.connect(&nodes);
    let _server = hub.daemon("serve --no-agent --config config.toml --listen 10.0.0.10:7460");
    let join = |node: &Host<'_>| {
        node.daemon(&format!("agent --name {} --cpu 1 --join-file state-hub/join.json", node.name))
    };
    let _first = join(&nodes[0]);
    hub.ok(None, &format!("submit {EXCLUSIVE}"));
    c.lines("ran", 1);
    let _second = join(&nodes[1]);

    // Packets vanish, and neither end is told.
    hub.shell("ip link set n1 nomaster");
    hub.ok(None, "wait 1");
    assert_eq!((c.read("ran"), c.path("overlap").exists()), ("n1\nn2\n".into(), false));
    hub.shell("ip link set n1 master cell");
    assert_eq!(hub.ok(None, "run --selector node=n1 -- printenv OHM_NODE"), "n1\n");
    assert_eq!((c.read("ran"), task_processes(&c)), ("n1\nn2\n".into(), Vec::new()));
}

#[test]
#[ignore = "needs faketime"]
fn a_wall_clock_that_jumps_disturbs_no_task() {
    let mut c = Cluster::empty();
    c.write("config.toml", "lost_after = '5s'");
    c.write("offset", "+0");
    let library =
        c.finish(std::process::Command::new("faketime").args(["-m", "now", "printenv", "LD_PRELOAD"])).stdout;
    let start = |c: &Cluster, line: &str| {
        let mut command = c.command(line);
        command.env("LD_PRELOAD", library.trim()).env("FAKETIME_TIMESTAMP_FILE", c.path("offset"));
        command.env("FAKETIME_NO_CACHE", "1").env("DONT_FAKE_MONOTONIC", "1");
        let process = Process(command.stderr(fs::File::create(c.path(&line[..5])).unwrap()).spawn().unwrap());
        eventually("it has started", || !c.read(&line[..5]).is_empty());
        process
    };
    let serve = |c: &Cluster| Some(start(c, "serve --no-agent --config config.toml --listen 127.0.0.1:0"));
    c.server = serve(&c);
    let _agent = start(&c, "agent --name n1 --cpu 2");
    let long = c.submit("--time-limit 1h -- sh: echo >> ran; until test -e go; do sleep 0.02; done");
    c.lines("ran", 1);
    let year = |c: &Cluster| {
        c.json("audit").as_array().unwrap().last().unwrap()["time"].as_str().unwrap()[..4].to_owned()
    };
    let mut years = vec![year(&c)];
    for (offset, restarts) in [("+1y", false), ("-1y", false), ("-2y", true), ("+10d", true), ("+0", true)] {
        c.write("offset", offset);
        if restarts {
            c.server = None;
            c.server = serve(&c);
        }
        c.ok("run -- sleep 0.5");
        years.push(year(&c));
    }
    assert!(years[1] > years[0] && years[2] < years[0], "the clock has not jumped: {years:?}");
    c.write("go", "");
    c.ok(&format!("wait {long}"));
    assert_eq!((c.read("ran"), c.json("jobs").as_array().unwrap().len()), ("\n".into(), 6));
}

#[test]
fn clients_that_never_read_hold_up_no_one_and_cost_little() {
    let (c, _agent) = Cluster::with_node("kill_grace = '200ms'", "--cpu 2");
    let flood = c.submit("-- sh: trap '' TERM; echo $$ > pid; exec yes");
    let (pid, (url, token)) = (c.pids("pid", 1)[0], c.access("access.json"));
    let ask = |path: String| {
        let mut stream = TcpStream::connect(url.trim_start_matches("http://")).unwrap();
        write!(stream, "GET {path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {token}\r\n\r\n")
            .unwrap();
        stream
    };
    let stuck = Vec::from_iter((0..10).map(|_| ask(format!("/v1/jobs/{flood}/logs?follow=true"))));
    stuck.iter().for_each(|stream| assert!(stream.peek(&mut [0]).unwrap() > 0));
    // More than the server could hold without its being noticed below.
    let written = || c.json(&format!("status {flood}"))["attempts"][0]["io_bytes"].as_u64();
    eventually("the task has written a gigabyte", || written() > Some(1 << 30));
    assert_eq!(c.ok("run -- echo served"), "served\n");
    c.ok(&format!("cancel {flood}"));
    c.await_counts(flood, [0, 0, 0, 0, 1]);
    assert!(rustix::process::test_kill_process(Pid::from_raw(pid).unwrap()).is_err());
    assert!(c.metric("process_resident_memory_bytes") < f64::from(300 << 20));
    // Nor do they keep it from stopping.
    let mut c = c;
    c.server.as_ref().unwrap().signal(Signal::TERM);
    assert_eq!(c.server.as_mut().unwrap().exit_status(), Some(0));
}
