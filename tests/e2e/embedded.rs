//! `ohm run` where no server has been set up.

use std::fs;
use std::path::PathBuf;
use std::process::Stdio;

use rustix::process::Signal;

use crate::cluster::*;

#[test]
fn every_example_runs() {
    let c = Cluster::empty();
    let files = |dir| {
        fs::read_dir(format!("{}/{dir}", env!("CARGO_MANIFEST_DIR")))
            .unwrap()
            .map(|file| file.unwrap().path())
    };
    let is_document = |file: &PathBuf| file.extension().is_some_and(|extension| extension != "sh");
    for file in files("examples").chain(files("examples/scenarios")).filter(is_document) {
        c.ok(&format!("check {}", file.display()));
    }
    let ran = c.run(concat!("run ", env!("CARGO_MANIFEST_DIR"), "/examples/mix.toml"));
    assert_eq!(ran.status, 0, "{}", ran.stderr);
    assert!(
        ran.stdout.contains("words: siemens has 7 letters\n") && ran.stdout.contains("flaky: attempt 2\n")
    );
    let table: Vec<Vec<_>> = ran
        .stderr
        .lines()
        .skip_while(|line| !line.starts_with("SCHEDULER"))
        .map(|line| line.split_whitespace().collect())
        .collect();
    assert_eq!(
        Vec::from_iter(table.iter().map(|row| (row[0], row[3])).filter(|row| row.1 != "0")),
        [("SCHEDULER", "PLACEMENTS"), ("fifo", "42"), ("fair", "68")]
    );
    assert!(
        !c.path("state").exists() && fs::read_dir(c.path("")).unwrap().count() == 0,
        "it leaves nothing behind"
    );
    eventually("the keeper exits", || c.keepers().is_empty());
}

#[test]
fn a_single_task_behaves_as_a_local_command() {
    let c = Cluster::empty();
    let ran = c.run("run -- sh: printf 'no newline'; echo oops >&2; exit 7");
    assert_eq!((ran.status, &*ran.stdout, &*ran.stderr), (7, "no newline", "oops\n"));
    c.fails("run -- sh: kill -SEGV $$", 139, "killed by signal 11");
    c.fails("run --time-limit 50ms -- sleep 60", 124, "ran past its time limit of 50ms");
    c.fails("run -- no-such-program", 127, "program \"no-such-program\" was not found on PATH");
    c.fails("run -- /dev/null", 127, "cannot run program \"/dev/null\": Permission denied");
    c.fails("run --cwd nowhere -- true", 127, "/nowhere\": No such file or directory");
    c.fails("run --cpu 9999 -- true", 1, "no node could hold a task of 9999 cpu: too little cpu");
}

#[test]
fn output_is_passed_on_byte_for_byte() {
    let c = Cluster::empty();
    let bytes: Vec<u8> = (0..3_000_000u32).map(|n| (n.wrapping_mul(2_654_435_761) >> 13) as u8).collect();
    c.write("binary", &bytes);
    assert_eq!(c.background("run -- cat binary").exit_status(), Some(0));
    assert!(fs::read(c.path("out")).unwrap() == bytes);
}

#[test]
fn lines_of_several_tasks_stay_whole() {
    let out =
        Cluster::empty().ok("run -n 4 --cpu 0.1 --prefix -- sh: printf a$OHM_TASK_INDEX; sleep 0.2; echo b");
    let mut lines: Vec<_> = out.lines().collect();
    lines.sort_unstable();
    assert_eq!(lines, ["[1.0] a0b", "[1.1] a1b", "[1.2] a2b", "[1.3] a3b"]);
}

#[test]
fn json_is_the_only_thing_on_standard_output() {
    let summary = Cluster::empty().json("run -n 3 -- echo noise");
    assert_eq!((&summary["state"], &summary["tasks"]["succeeded"]), (&"succeeded".into(), &3.into()));
}

#[test]
fn output_is_live_and_ctrl_c_reaches_the_task() {
    let c = Cluster::empty();
    let mut run = c.background("run -- sh: trap 'echo cleaned up; exit' TERM; echo $$; sleep 60 & wait");
    let task = c.pids("out", 1)[0];
    run.signal(Signal::INT);
    assert_eq!(run.exit_status(), Some(130));
    assert!(c.read("out").ends_with("cleaned up\n") && !is_alive(task));
}

#[test]
fn its_tasks_end_when_it_is_killed_or_no_one_reads() {
    let c = Cluster::empty();
    let run = c.background("run --restart always -- sh: echo $$; exec sleep 60");
    let task = c.pids("out", 1)[0];
    drop(run);
    eventually("the task and the keeper end", || !is_alive(task) && c.keepers().is_empty());

    let mut unread = Process(c.command("run -- yes").stdout(Stdio::piped()).spawn().unwrap());
    unread.0.stdout = None;
    assert_eq!(unread.exit_status(), Some(141));
}

#[test]
fn a_known_server_that_is_down_is_an_error() {
    let mut c = Cluster::serving("");
    c.server = None;
    c.fails("run -- touch ran", 1, "cannot reach the server");
    c.fails("submit -- touch ran", 1, "cannot reach the server");
    fs::remove_file(c.path("state/access.json")).unwrap();
    c.fails("run -- touch ran", 1, "is not ready");
    assert!(!c.path("ran").exists());
    c.ok("run --local -- touch ran");
    Cluster::empty().fails("jobs", 1, "no server has been set up");
}

#[test]
fn the_benchmarks_run() {
    let c = Cluster::empty();
    let commit = c.json("bench commit --nodes 500 --threads 2 --duration 100ms");
    assert!(
        commit["placements_per_s"].as_u64() > Some(0)
            && (0.75..0.85).contains(&commit["cpu_utilization"].as_f64().unwrap()),
        "{commit}"
    );
    let service = c.json("bench service --nodes 20 --jobs 30 --tasks 20 --probes 3 --report report.html");
    assert!(service["placements"] == 600 && service["latency_p50_ms"].as_f64() > Some(0.0), "{service}");
    assert!(c.read("report.html").contains("<polyline"));
    c.fails("bench service --nodes 1", 2, "--nodes: this work needs 253 nodes");
}

#[test]
fn a_task_waits_for_a_slow_reader_rather_than_lose_output() {
    let c = Cluster::empty();
    let mut run = Process(c.command("run -- head -c 150M /dev/zero").stdout(Stdio::piped()).spawn().unwrap());
    std::thread::sleep(std::time::Duration::from_secs(3));
    let bytes = std::io::copy(&mut run.0.stdout.take().unwrap(), &mut std::io::sink()).unwrap();
    assert_eq!((bytes, run.exit_status()), (150 << 20, Some(0)));
}
