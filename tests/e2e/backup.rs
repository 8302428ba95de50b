//! `ohm backup` and `ohm restore`.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use serde_json::json;

use crate::api::answer;
use crate::cluster::*;

/// It notes its process, and runs until the file of its name exists.
fn until(name: &str) -> String {
    format!("--cpu 0.1 -- sh: echo $$ >> {name}.pids; until test -e {name}; do sleep 0.02; done; echo {name}")
}

#[test]
fn a_restored_cell_keeps_what_the_backup_knew_and_stops_the_rest() {
    let (mut c, _agent) = Cluster::with_node("kill_grace = '200ms'", "--cpu 2");
    c.ok("run -- echo early");
    let [lasting, ending] = ["lasting", "ending"].map(|name| c.submit(&until(name)));
    let waiting = c.submit(&format!("--after {lasting} -- echo waited"));
    let lasting_pid = c.pids("lasting.pids", 1)[0];
    c.pids("ending.pids", 1);
    c.ok("backup cell.tar.gz");
    assert_eq!(c.path("cell.tar.gz").metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert!(c.metric("ohm_state_backup_timestamp_seconds") > 1e9);

    c.write("ending", "");
    c.ok(&format!("wait {ending}"));
    let late = c.submit(&until("late"));
    let late_pid = c.pids("late.pids", 1)[0];
    c.fails("restore --replace cell.tar.gz", 1, "already running");
    c.server = None;
    c.fails("restore cell.tar.gz", 1, "--replace");
    let restored = c.json("restore --replace cell.tar.gz");
    assert_eq!(restored["unfinished_jobs"], 3);
    assert!(fs::exists(format!("{}/cell.sqlite", restored["replaced"].as_str().unwrap())).unwrap());

    // The agent is away, so this would get the ids of `late` and of its attempt, which still runs.
    c.start_server();
    let new = c.submit("-- echo new");
    assert!(new > late && restored["next_job"] == new);
    c.ok(&format!("wait {new} {ending}"));
    eventually("the task that the backup does not know is stopped", || !is_alive(late_pid));
    assert_eq!(c.run(&format!("status {late}")).status, 1);
    assert!(is_alive(lasting_pid));
    c.write("lasting", "");
    c.ok(&format!("wait {waiting}"));
    assert_eq!(["lasting.pids", "ending.pids"].map(|name| c.lines(name, 1).len()), [1, 2]);
    let logs = [1, lasting, ending, waiting, new].map(|job| c.ok(&format!("logs {job}")));
    assert_eq!(logs, ["early\n", "lasting\n", "ending\n", "waited\n", "new\n"]);

    c.start_over();
    assert_eq!(c.ok("export").matches(r#"{"job":"#).count(), 5);
}

#[test]
fn a_backup_under_load_holds_every_job_acknowledged_before_it() {
    let c = Cluster::serving("");
    let _nodes = c.agent("--simulate 20");
    let (acknowledged, is_done) = (AtomicU64::new(0), AtomicBool::new(false));
    let submit = || {
        while !is_done.load(SeqCst) && acknowledged.load(SeqCst) < 5000 {
            let job = json!({ "command": ["x"], "count": 20, "estimate": "10ms" });
            acknowledged
                .store(answer(c.http("POST", "/v1/jobs").json(&job)).1["id"].as_u64().unwrap(), SeqCst);
        }
    };
    let mut known = 0;
    let backups = std::thread::scope(|scope| {
        scope.spawn(submit);
        let backups = [(); 3].map(|()| {
            eventually("more jobs are submitted", || acknowledged.load(SeqCst) >= (known + 20).min(5000));
            known = acknowledged.load(SeqCst);
            (known, c.json("backup")["file"].as_str().unwrap().to_owned())
        });
        is_done.store(true, SeqCst);
        backups
    });
    for (known, file) in backups {
        let mut copy = Cluster::empty();
        copy.ok(&format!("restore {}", c.path(&file).display()));
        copy.write("config.toml", "");
        copy.start_server();
        let _nodes = copy.agent("--simulate 20");
        eventually("every job succeeds", || {
            let jobs = copy.json("jobs --limit 10000");
            let jobs = jobs.as_array().unwrap();
            assert!(
                jobs.len() as u64 >= known
                    && jobs.iter().all(|job| job["id"].as_u64() <= Some(jobs.len() as u64))
            );
            jobs.iter().all(|job| job["tasks"]["succeeded"] == 20)
        });
    }
}

#[test]
fn a_damaged_backup_is_refused_and_changes_nothing() {
    let mut c = Cluster::serving("");
    c.submit("-- true");
    c.ok("backup good");
    c.fails("backup good", 2, "exists already");
    c.fails("backup nowhere/", 2, "no such directory");
    c.server = None;
    c.fails("backup new", 1, "cannot reach");
    assert_eq!(c.list(""), ["config.toml", "daemons.log", "good", "state"]);

    let good = fs::read(c.path("good")).unwrap();
    let flipped = |at: usize| [&good[..at], &[good[at] ^ 1], &good[at + 1..]].concat();
    let database = fs::read(c.path("state/server/cell.sqlite")).unwrap();
    let before = c.list("state");
    for bad in
        [vec![], database, good[..good.len() - 1].into(), flipped(good.len() / 2), flipped(good.len() - 6)]
    {
        c.write("bad", bad);
        c.fails("restore --replace bad", 2, "bad: is damaged, or was not made by `ohm backup`");
    }
    c.fails("restore --replace missing", 2, "missing: No such file");
    assert_eq!(c.list("state"), before);
    c.start_server();
    assert_eq!(c.submit("-- true"), 2);
}
