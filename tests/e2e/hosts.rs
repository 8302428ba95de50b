//! Several machines and several Unix accounts.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink};

use crate::cluster::*;
use crate::namespaces::Host;

const ANN: u32 = 61001;

#[test]
#[ignore = "needs root, iproute2 and curl"]
fn three_hosts_join_with_one_file_and_run_a_job_over_tls() {
    let c = Cluster::empty();
    let (hub, nodes) = (Host::new(&c, "hub"), ["n1", "n2", "n3"].map(|name| Host::new(&c, name)));
    hub.connect(&nodes);
    let server = hub.daemon("serve --no-agent --listen 0.0.0.0:7460 --advertise 10.0.0.10");
    fs::copy(c.path("state-hub/join.json"), c.path("join.json")).unwrap();
    let join = |node: &Host<'_>| {
        node.daemon(&format!("agent --name {0} --host {0} --cpu 1 --join-file join.json", node.name))
    };
    let _agents = nodes.each_ref().map(join);

    nodes[0].log_in(&hub, "ann");
    let run_on_all = || {
        let script = "echo $OHM_NODE $(id -un) $(ip -4 -brief address show uplink | grep -o '10[0-9.]*/24')";
        let output = nodes[0].ok(Some("ann"), &format!("run -n 3 --gang --prefix -- sh: {script}"));
        let mut lines = Vec::from_iter(output.lines().map(|line| &line[line.find('n').unwrap()..]));
        lines.sort_unstable();
        assert_eq!(lines, ["n1 ann 10.0.0.1/24", "n2 ann 10.0.0.2/24", "n3 ann 10.0.0.3/24"]);
    };
    run_on_all();
    assert!(hub.ok(None, "audit --user ann").contains("10.0.0.1"));

    let access: serde_json::Value = serde_json::from_str(&c.read("join.json")).unwrap();
    c.write("pinned.pem", access["certificate"].as_str().unwrap());
    let curl = |host: &Host<'_>, url| {
        host.shell(&format!("curl -sS --noproxy '*' --cacert pinned.pem {url}/healthz"))
    };
    assert_eq!(
        [curl(&nodes[1], "https://10.0.0.10:7460"), curl(&hub, "http://127.0.0.1:7460")],
        ["ok\n", "ok\n"]
    );
    assert!(curl(&nodes[1], "-H 'Host: localhost' http://10.0.0.10:7460").contains("speaks only TLS"));

    // On that address alone, where even the server's own commands speak TLS.
    drop(server);
    let _server = hub.daemon("serve --no-agent --listen 10.0.0.10:7460");
    eventually("all have come back", || hub.ok(None, "nodes").matches("ready").count() == 3);
    run_on_all();
}

#[test]
#[ignore = "needs root, iproute2 and curl"]
fn a_task_has_only_its_user_s_rights() {
    let c = Cluster::empty();
    let host = Host::new(&c, "hub");
    for (dir, owner, mode) in
        [("ann", ANN, 0o700), ("bob", ANN + 1, 0o700), ("roots", 0, 0o755), ("roots/0", 0, 0o755)]
    {
        fs::create_dir(c.path(dir)).unwrap();
        chown(c.path(dir), Some(owner), Some(owner)).unwrap();
        fs::set_permissions(c.path(dir), Permissions::from_mode(mode)).unwrap();
    }
    let _server = host.daemon("serve --listen 127.0.0.1:7460");
    ["ann", "bob", "svc", "late"].into_iter().for_each(|user| host.log_in(&host, user));
    let as_ann = |line: &str| host.run(Some("ann"), line);

    assert_eq!(host.ok(None, "run -- id -un"), "root\n");
    let ids = as_ann("run -- sh: grep -E '^(Uid|Gid|Groups|CapPrm)' /proc/self/status > /dev/stdout").stdout;
    assert_eq!(
        Vec::from_iter(ids.split_whitespace()).join(" "),
        "Uid: 61001 61001 61001 61001 Gid: 61001 61001 61001 61001 Groups: 61001 61100 CapPrm: 0000000000000000"
    );

    let script = "echo $$ > bob/pid; echo 40% > $OHM_PROGRESS; exec sleep 300";
    let bobs = host.ok(Some("bob"), &format!("submit --cpu 0.1 --env KEY=hunter2 -- sh: {script}"));
    let (bobs, pid) = (bobs.trim(), c.pids("bob/pid", 1)[0]);
    eventually("progress is read", || {
        host.ok(None, &format!("--json status {bobs}")).contains("\"progress\":0.4")
    });
    for forbidden in [
        "cat state-hub/access.json",
        "cat state-hub/join.json",
        "cat state-hub/server/cell.sqlite",
        "ls state-hub/agents",
        "cat /proc/$PPID/environ",
        "kill -0 $PPID",
        &format!("cat /proc/{pid}/environ"),
        &format!("kill -0 {pid}"),
    ] {
        let ran = as_ann(&format!("run --env LC_ALL=C --cpu 0.1 -- sh: {forbidden}"));
        let is_denied = ["Permission denied", "not permitted"].iter().any(|words| ran.stderr.contains(words));
        assert!(ran.status != 0 && is_denied, "{forbidden}: {}", ran.stderr);
    }
    host.ok(Some("bob"), &format!("cancel {bobs}"));
    eventually("the keeper stops it", || !is_alive(pid));

    // The keeper makes and renames output directories, and must not lend root's rights for that.
    assert_eq!(as_ann("run --output ann/out -- sh: echo done > $OHM_OUTPUT_DIR/result").status, 0);
    assert_eq!(
        ["ann/out", "ann/out/0", "ann/out/0/result"].map(|file| c.path(file).metadata().unwrap().uid()),
        [ANN; 3]
    );
    symlink(c.path("roots"), c.path("ann/link")).unwrap();
    for flags in ["--output roots", "--output ann/link", "--output bob/out", "--cwd bob"] {
        let ran = as_ann(&format!("run {flags} -- true"));
        assert!(ran.status == 127 && ran.stderr.contains("Permission denied"), "{flags}: {}", ran.stderr);
    }
    let swap = "own=$(basename $OHM_OUTPUT_DIR); mv ann/swapped ann/away; ln -s ../roots ann/swapped; echo $own > ann/own;
        until [ -d roots/$own ]; do sleep 0.01; done";
    host.ok(Some("ann"), &format!("submit --output ann/swapped -- sh: {swap}"));
    let planted = c.lines("ann/own", 1).remove(0);
    fs::create_dir(c.path("roots").join(&planted)).unwrap();
    assert_eq!((as_ann("wait last").status, c.list("roots")), (1, vec![planted, "0".into()]));

    // From the API, with no directory and no environment.
    let access: serde_json::Value = serde_json::from_str(&c.read("ann.json")).unwrap();
    c.write("job.json", r#"{"command": ["sh", "-c", "echo $HOME $PWD"]}"#);
    c.write("header", format!("Authorization: Bearer {}", access["token"].as_str().unwrap()));
    host.shell("curl -sSf --noproxy '*' -H @header -d @job.json http://127.0.0.1:7460/v1/jobs");
    assert_eq!(as_ann("logs -f last").stdout, format!("{0} {0}\n", c.path("ann").display()));

    for user in ["svc", "late"] {
        host.ok(Some(user), "submit -- id -u");
        assert!(
            host.ok(Some(user), "why last").contains(&format!("no way to run as the Unix account {user:?}"))
        );
    }
    host.shell("echo late:x:61003:61003::/:/bin/sh >> /etc/passwd");
    // A new token has the agents look at once.
    host.ok(None, "token create another");
    assert_eq!(host.ok(Some("late"), "logs -f last"), "61003\n");
    assert!(host.ok(Some("svc"), "status last").contains("pending"));
}
