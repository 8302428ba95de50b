//! Output directories, apart from backups.

use std::fs;

use rustix::process::Signal;

use crate::cluster::*;

#[test]
fn only_a_success_leaves_its_directory() {
    let (c, _n1) = Cluster::with_node("", "--cpu 4");
    let script = "test -z \"$(ls -A $OHM_OUTPUT_DIR)\" || exit 9; echo $OHM_ATTEMPT > $OHM_OUTPUT_DIR/by
        test $OHM_ATTEMPT -gt $OHM_TASK_INDEX";
    c.fails(&format!("run -n 3 --retries 1 --output deep/out -- sh: {script}"), 1, "exited with status 1");
    assert_eq!(c.list("deep/out"), ["0", "1"]);
    assert_eq!(["0", "1"].map(|task| c.read(&format!("deep/out/{task}/by"))), ["1\n", "2\n"]);

    c.ok("retry 1");
    c.ok("wait 1");
    assert_eq!(c.read("deep/out/2/by"), "3\n");

    let job = c.submit("--output gone -- sh: echo > $OHM_OUTPUT_DIR/part; echo > started; exec sleep 60");
    c.lines("started", 1);
    c.ok(&format!("cancel {job}"));
    c.await_counts(job, [0, 0, 0, 0, 1]);
    assert_eq!(c.list("gone"), [""; 0]);
    assert_eq!(c.ok("run --env OHM_OUTPUT_DIR=inherited -- sh: echo ${OHM_OUTPUT_DIR-unset}"), "unset\n");
}

#[test]
fn short_tasks_each_leave_theirs() {
    let c = Cluster::empty();
    c.ok("run -n 200 --output out -- sh: echo $OHM_TASK_INDEX > $OHM_OUTPUT_DIR/index");
    assert_eq!(c.list("out").len(), 200);
    assert!((0..200).all(|task| c.read(&format!("out/{task}/index")) == format!("{task}\n")));
}

#[test]
fn what_was_there_is_kept_and_said_so() {
    let (c, _n1) = Cluster::with_node("", "--cpu 4");
    fs::create_dir_all(c.path("out/0")).unwrap();
    c.write("out/0/old", "precious");
    c.write("out/1", "a file");
    c.fails("run --output out -- false", 1, "out/0 exists");
    assert_eq!(c.list("out"), ["0", "1"]);

    c.fails("run -n 2 --output out -- sh: touch $OHM_OUTPUT_DIR/new", 0, "is moved to .ohm-replaced");
    assert_eq!([c.list("out/0"), c.list("out/1")], [["new"]; 2]);
    let kept = c.list("out/.ohm-replaced");
    assert_eq!(c.read(&format!("out/.ohm-replaced/{}/old", kept[0])), "precious");
    assert_eq!(c.read(&format!("out/.ohm-replaced/{}", kept[1])), "a file");
}

#[test]
fn a_directory_that_cannot_be_made_or_moved_fails_the_task() {
    let (c, _n1) = Cluster::with_node("", "--cpu 4");
    c.write("file", "");
    c.fails("run --output file -- true", 127, "cannot make a directory in output");
    c.fails("run --cwd missing --output out -- true", 127, "cannot enter cwd");
    assert!(!c.path("missing").exists());
    c.fails("run --output out -- ./no-such-program", 127, "cannot run program");
    c.fails("run --output out -- sh: rmdir $OHM_OUTPUT_DIR", 1, "its OHM_OUTPUT_DIR is gone");
    assert_eq!(c.list("out"), [""; 0]);
}

#[test]
fn nonsense_is_refused() {
    let c = Cluster::empty();
    c.fails("run --output out --restart always -- true", 2, "output: cannot go with a service");
    c.fails("run --output= -- true", 2, "output: names no directory");
    c.fails("run --output out/{} --each a -- echo {}", 2, "named by its index");
    c.write(
        "stages.toml",
        "command = ['true']\noutput = 'out'\nstage = [{ name = 'a' }, { name = 'b', output = './out/' }]",
    );
    c.fails("check stages.toml", 2, r#"both stage "a" and stage "b""#);
    c.write("jobs.toml", "job = [{ command = ['true'] }, { command = ['true'] }]");
    c.fails("run --output out jobs.toml", 2, "an earlier job too");
}

#[test]
fn a_success_waits_for_the_server_and_outlives_its_agent() {
    let (mut c, n1) = Cluster::with_node("", "--cpu 4");
    let job = c.submit("--output out -- sh: echo $$ >> pids; touch $OHM_OUTPUT_DIR/done; until [ -e go ]; do sleep 0.02; done");
    let pid = c.pids("pids", 1)[0];
    c.server = None;
    c.write("go", "");
    eventually("the task exits", || !is_alive(pid));
    drop(n1);
    assert!(!c.path("out/0").exists());

    c.start_server();
    let _n1 = c.agent("--name n1 --cpu 4");
    c.ok(&format!("wait {job}"));
    assert_eq!([c.list("out"), c.list("out/0")], [["0"], ["done"]]);
    assert_eq!(c.pids("pids", 1), [pid], "it ran once");
}

#[test]
fn the_next_keeper_removes_what_a_dead_one_left() {
    let (c, _n1) = Cluster::with_node("", "--cpu 4");
    let job = c.submit("--output out -- sh: touch $OHM_OUTPUT_DIR/part; echo >> started; exec sleep 60");
    c.lines("started", 1);
    let first = c.list("out");
    signal(c.keepers()[0], Signal::KILL);
    c.lines("started", 2);
    let second = c.list("out");
    assert!(second.len() == 1 && second != first, "{second:?}");
    c.ok(&format!("cancel {job}"));
}

#[test]
fn a_success_that_the_cell_has_given_up_does_not_displace_the_next() {
    let (c, n1) = Cluster::with_node("lost_after = '1s'\nkill_grace = '100ms'", "--cpu 1");
    let job = c.submit(
        "--output out -- sh: echo $OHM_NODE > $OHM_OUTPUT_DIR/by; echo $$ >> pids; until [ -e go ]; do sleep 0.02; done",
    );
    c.pids("pids", 1);
    n1.signal(Signal::STOP);
    c.write("go", "");
    let _n2 = c.agent("--name n2 --cpu 1");
    c.ok(&format!("wait {job}"));
    assert_eq!(c.list("out"), ["0"], "the winner has removed what the lost node left");

    n1.signal(Signal::CONT);
    c.await_node("n1", "ready");
    c.ok("run --selector node=n1 --output later -- true");
    assert_eq!((c.list("out"), c.read("out/0/by")), (vec!["0".into()], "n2\n".into()));
}
