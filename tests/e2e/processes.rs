//! What the keeper does with processes: trees, memory, GPUs and output.

use std::fs;
use std::path::Path;

use crate::cluster::*;

/// Leaves a plain child, one in a session of its own, and an orphan with no environment that ignores SIGTERM.
const LITTER: &str = "sleep 60 & echo $! >> pids; setsid sleep 60 & echo $! >> pids; \
    (setsid env -i sh -c 'trap \"\" TERM; echo $$ >> pids; while :; do sleep 1; done' &); until test $(wc -l < pids) = 3; do sleep 0.01; done";

#[test]
fn pitfall_orphaned_children() {
    let (c, _agent) = Cluster::with_node("kill_grace = '300ms'", "--cpu 2");
    for (flags, ending, cancels) in
        [("", "sleep 60", true), ("--time-limit 2s", "sleep 60", false), ("", "exit 0", false)]
    {
        c.write("pids", "");
        let job = c.submit(&format!("{flags} -- sh: {LITTER}; {ending}"));
        let pids = c.pids("pids", 3);
        if cancels {
            c.ok(&format!("cancel {job}"));
        }
        assert_eq!(c.run(&format!("wait {job}")).status, i32::from(ending != "exit 0"));
        assert!(!pids.iter().any(|pid| is_alive(*pid)), "{flags} {ending}: a process outlived its task");
    }
}

#[test]
fn stopping_one_task_leaves_another_s_orphans_alone() {
    let (c, _agent) = Cluster::with_node("kill_grace = '100ms'", "--cpu 2");
    c.submit(&format!("-- sh: {LITTER}; sleep 60"));
    let pids = c.pids("pids", 3);
    c.ok("run -- sh: setsid sleep 60 & true");
    assert!(pids.iter().all(|pid| is_alive(*pid)));
}

/// `tail` keeps a line in memory until it ends, and this one ends only after a pause.
fn hog(mebibytes: u32) -> String {
    format!("(head -c {mebibytes}M /dev/zero; sleep 2.5) | tail -n 1 > /dev/null")
}

#[test]
fn stated_memory_is_enforced_over_the_whole_tree() {
    let (c, _agent) = Cluster::with_node("", "--cpu 4 --memory 1Gi");
    let within = c.submit(&format!("--memory 200Mi -- sh: {}", hog(60)));
    c.fails(
        &format!("run --memory 100Mi -- sh: ({0} &); {0}", hog(60)),
        137,
        "used more memory than it asked for (100Mi)",
    );
    c.ok(&format!("wait {within}"));
    let attempt = &c.json("status 1")["attempts"][0];
    assert!(
        (60 << 20..200 << 20).contains(&attempt["peak_memory"].as_i64().unwrap())
            && attempt["cpu_time_s"].as_f64() > Some(0.0),
        "{attempt}"
    );
}

#[test]
fn pages_that_a_tree_shares_count_once() {
    let (c, _agent) = Cluster::with_node("", "--cpu 4 --memory 1Gi");
    c.ok("run --memory 200Mi -- sh: x=$(head -c 30M /dev/zero | tr '\\0' a); for n in 1 2 3 4 5 6 7 8 9; do (sleep 1; true) & done; wait");
}

#[test]
fn each_task_sees_only_its_own_gpus() {
    let (c, _agent) = Cluster::with_node("", "--cpu 8 --gpu 4");
    for (count, flags) in (1..).zip(["--gpu 2", "--gpu 0.5", "--gpu 0.5", "--gpu 0.5", ""]) {
        c.submit(&format!("{flags} -- sh: echo \"[${{CUDA_VISIBLE_DEVICES-unset}}]\" >> seen; sleep 60"));
        c.lines("seen", count);
    }
    assert_eq!(c.lines("seen", 5), ["[0,1]", "[2]", "[2]", "[3]", "[]"]);
}

fn sizes(dir: &Path) -> Vec<u64> {
    let size = |path: std::path::PathBuf| {
        if path.is_dir() { sizes(&path) } else { vec![path.metadata().unwrap().len()] }
    };
    fs::read_dir(dir).unwrap().flat_map(|entry| size(entry.unwrap().path())).collect()
}

#[test]
fn silent_tasks_make_no_files_and_a_flood_is_bounded() {
    let (c, _agent) = Cluster::with_node("", "--cpu 2");
    let files = sizes(&c.path("state")).len();
    c.ok("run -n 200 -- true");
    assert_eq!(sizes(&c.path("state")).len(), files);

    c.submit("-- sh: echo first; yes | head -c 150M; echo last");
    c.ok("wait last");
    assert!(sizes(&c.path("state/agents")).iter().sum::<u64>() < 65 << 20);
    let logs = c.run("logs last");
    assert!(logs.stdout.starts_with("first\n") && logs.stdout.ends_with("y\nlast\n"));
    assert!(
        logs.status == 1 && logs.stderr.contains("of its stdout were dropped here to bound the log"),
        "{}",
        logs.stderr
    );
}

#[test]
fn a_task_inherits_none_of_the_keeper_s_files_or_settings() {
    let (c, _agent) = Cluster::with_node("", "--cpu 2");
    assert_eq!(c.ok("run -- ls /proc/self/fd"), "0\n1\n2\n3\n");
    let status = c.ok("run -- cat /proc/self/status");
    let mask = |name| {
        u64::from_str_radix(status.lines().find_map(|line| line.strip_prefix(name)).unwrap(), 16).unwrap()
    };
    let huge_pages =
        |status: &str| status.lines().find(|line| line.starts_with("THP_enabled")).map(String::from);
    assert_eq!(huge_pages(&status), huge_pages(&fs::read_to_string("/proc/self/status").unwrap()));
    // The C library keeps signals 32 and 33 to itself.
    assert_eq!([mask("SigBlk:\t"), mask("SigIgn:\t") & 0x7fff_ffff], [0, 0]);
}
