//! Unlike nodes: their clusters, and profiles that are learnt from real processes.

use std::io::Write;
use std::net::{TcpListener, TcpStream};

use serde_json::json;

use crate::cluster::*;

fn three_kinds() -> (Cluster, [Process; 3]) {
    let c = Cluster::serving("");
    let agents = [("cpu", "--speed"), ("disk", "--disk-speed"), ("network", "--net-speed")]
        .map(|(name, flag)| c.agent(&format!("--name {name} --cpu 1 --memory 1Gi {flag} 2")));
    (c, agents)
}

#[test]
fn clusters_are_listed_and_why_tells_of_a_wait_for_one() {
    assert_eq!(Cluster::serving("").json("nodes --clusters")["clusters"], json!([]));
    let (c, _agents) = three_kinds();
    let _twin = c.agent("--name disk-2 --cpu 1 --memory 1Gi --disk-speed 2");
    let clusters = &c.json("nodes --clusters")["clusters"];
    assert_eq!((clusters.as_array().unwrap().len(), &clusters[1]["nodes"]), (3, &json!(["disk", "disk-2"])));
    assert!((clusters[1]["scores"]["disk"].as_f64().unwrap() - 0.8).abs() < 1e-9);
    let text = c.ok("nodes --clusters");
    assert!(
        text.lines().any(|line| line.contains("1.00 2.00 1.00") && line.ends_with("disk disk-2")),
        "{text}"
    );

    let first = c.submit("--queue fuzzy --profile network --estimate 1m -- sleep 600");
    c.await_counts(first, [0, 1, 0, 0, 0]);
    let second = c.submit("--queue fuzzy --profile network --estimate 1h -- sh: echo $OHM_NODE > node");
    eventually("it waits for its node", || {
        c.json(&format!("why {second}"))["reasons"][0]["reason"] == "hardware"
    });
    c.ok(&format!("cancel {first}"));
    assert_eq!(c.lines("node", 1), ["network"]);
}

#[test]
fn a_profile_is_learnt_from_what_a_process_does_and_the_next_run_goes_by_it() {
    let (c, _agents) = three_kinds();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    let sender = std::thread::spawn(move || {
        let mut peer = listener.accept().unwrap().0;
        for _ in 0..250 {
            peer.write_all(&[0; 1 << 20]).unwrap();
            std::thread::sleep(std::time::Duration::from_millis(10));
        }
    });
    // The system's temporary directory may be in memory.
    let on_disk = tempfile::NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    for (profile, script) in [
        ("cpu", "i=0; while [ $i -lt 400000 ]; do i=$((i+1)); done".into()),
        ("disk", format!("dd if=/dev/zero of={} bs=1M count=128; sleep 0.1", on_disk.path().display())),
        ("network", format!("bash -c 'cat < /dev/tcp/127.0.0.1/{port} > /dev/null'")),
    ] {
        c.ok(&format!("run --queue fuzzy --name {profile}-work -- sh: {script}"));
        let stage = &c.json("status last")["stages"][0];
        assert_eq!((&stage["profile"], &stage["profile_is_learned"]), (&json!(profile), &json!(true)));
        assert!(c.ok("status last").contains(&format!("{profile} (learned)")));
        assert_eq!(
            c.ok(&format!("run --queue fuzzy --name {profile}-work -- sh: echo $OHM_NODE")).trim(),
            profile
        );
    }
    sender.join().unwrap();
    c.ok("run -- sleep 0.5");
    assert!(c.json("status last")["stages"][0]["profile"].is_null());
}

#[test]
fn the_traffic_of_other_programs_is_not_learnt_by_a_task_that_sleeps_or_has_no_connection() {
    let c = Cluster::serving("");
    let _agent = c.agent("--name n --cpu 2 --memory 1Gi");
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let (mut near, mut far) = (TcpStream::connect(address).unwrap(), listener.accept().unwrap().0);
    let port = address.port();
    let jobs = [
        c.submit(&format!("-- sh: bash -c 'exec sleep 3 3< /dev/tcp/127.0.0.1/{port}'")),
        c.submit("-- sh: for i in 1 2 3 4 5 6 7 8 9 10; do sleep 0.3; done"),
    ];
    std::thread::scope(|scope| {
        scope.spawn(move || std::io::copy(&mut far, &mut std::io::sink()));
        for _ in 0..300 {
            near.write_all(&[0; 1 << 20]).unwrap();
            std::thread::sleep(std::time::Duration::from_millis(10));
        }
        drop(near);
    });
    for job in jobs {
        c.ok(&format!("wait {job}"));
        assert_eq!(c.json(&format!("status {job}"))["stages"][0]["profile"], json!(null));
    }
}

#[test]
fn a_file_of_features_is_clustered_or_refused() {
    let c = Cluster::empty();
    c.write("f.csv", "cpu,disk,net\n32,200,10\n28,200,10\n8,1000,10\n8,900,10\n8,200,40\n12,200,34\n");
    let measured = c.json("bench cluster f.csv");
    let weight = 1.0 / 24.0 + 1.0 / 18.0 + 11.0 / 90.0 + 22.0 / 45.0 + 41.0 / 72.0;
    assert!((measured["tree_weight"].as_f64().unwrap() - weight).abs() < 1e-9);
    assert!(measured["clusters"] == 3 && measured["solve_s"].is_f64());
    c.write("f.csv", "cpu,disk\n1,fast\n");
    c.fails("bench cluster f.csv", 2, "f.csv:2: disk is \"fast\", where a number is expected");
    c.fails("bench cluster none.csv", 2, "none.csv");
}
