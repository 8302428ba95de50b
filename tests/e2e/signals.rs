//! What a node tells of its running tasks: their progress, and the bytes that they move.

use std::path::Path;

use crate::cluster::*;

#[test]
fn progress_and_bytes_are_shown_while_a_task_runs() {
    let (c, _n1) = Cluster::with_node("", "--cpu 4");
    let job = c.submit(
        "-- sh: echo $OHM_PROGRESS > path; dd if=/dev/zero of=/dev/null bs=1000000 count=5; echo 2/5 > $OHM_PROGRESS
        mkfifo go; cat go; dd if=/dev/zero of=/dev/null bs=1000000 count=20",
    );
    let attempt = || c.json(&format!("status {job}"))["attempts"][0].clone();
    let megabytes = || attempt()["io_bytes"].as_u64().unwrap() / 1_000_000;
    eventually("it is 40% done", || attempt()["progress"] == 0.4 && c.path("go").exists());
    assert!(c.ok(&format!("status {job}")).contains("running, 40% done"));
    assert_eq!(megabytes(), 10, "a child that has ended still counts");

    c.write("go", "");
    c.ok(&format!("wait {job}"));
    assert_eq!(megabytes(), 50, "so does what came after the last sample");
    assert!(!Path::new(c.read("path").trim()).exists());
}

#[test]
fn a_task_is_not_charged_with_its_neighbours_bytes_or_the_keepers() {
    let (c, _n1) = Cluster::with_node("", "--cpu 4");
    let loud = c.submit("-n 2 -- head -c 20000000 /dev/zero");
    let quiet = c.submit("-- sleep 0.2");
    c.ok(&format!("wait {loud} {quiet}"));
    let bytes = |task: &str| c.json(&format!("status {task}"))["attempts"][0]["io_bytes"].as_u64().unwrap();
    assert_eq!(["1.0", "1.1", "2.0"].map(|task| bytes(task) / 1_000_000), [40, 40, 0]);
}
