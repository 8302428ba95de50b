//! Each fault is named with its place and its cause, and changes nothing.

use serde_json::json;

use crate::api::answer;
use crate::cluster::*;

#[test]
fn job_files() {
    let c = Cluster::serving("");
    for (name, text, message) in [
        (
            "a.toml",
            "command = ['x']\nretrys = 1",
            "a.toml:2:1, retrys: unknown key `retrys`; did you mean `retries`?",
        ),
        (
            "a.yaml",
            "command: [x]\nTime-Limit: 1",
            "a.yaml:2:1, Time-Limit: unknown key `Time-Limit`; did you mean `time_limit`?",
        ),
        (
            "a.json",
            "{\"command\": [\"x\"],\n\"cpus\": 1}",
            "a.json:2:6, cpus: unknown key `cpus`; did you mean `cpu`?",
        ),
        (
            "a.toml",
            "[[job]]\ncommand = ['x']\n[[job]]\ncommand = ['x']\ncpu = -1",
            "a.toml:5:7, job[1].cpu: -1 is negative",
        ),
        ("a.yaml", "command: [x]\nmemory: lots", "a.yaml:2:9, memory: \"lots\" is not a size"),
        ("a.toml", "command = ['x']\nmemory = '9999Pi'", "is too large"),
        (
            "a.toml",
            "command = 'echo hi'",
            "a.toml:1:11, command: invalid type: string \"echo hi\", expected a list",
        ),
        ("a.toml", "command = ['x'\ncpu = 1", "a.toml:2:1: "),
        ("a.json", "{\"command\": [\"x\"],}", "a.json:1:19: trailing comma"),
        ("a.yaml", "command: [x\ncpu: 1", "a.yaml:2:"),
        ("a.toml", "name = 'x'", "a.toml, job \"x\", command: is required"),
        ("a.toml", "# nothing", "a.toml: is empty"),
        ("a.yaml", "", "a.yaml: is empty"),
        ("a.toml", "[job]\ncommand = ['x']", "in two brackets, as in [[job]]"),
        ("a.toml", "[[job]]\n[[stage]]\nname = 'a'", "write [[job.stage]]"),
        ("a.yaml", "command: [echo, {}]", "put it in quotes"),
        ("a.yaml", "command: [x]\n---\ncommand: [y]", "list several jobs under `job:`"),
        ("a.yaml", "- command: [x]", "a.yaml:1:1: "),
        (
            "a.toml",
            "[[job]]\nname = 'a'\nafter = ['a']\ncommand = ['x']",
            "a.toml, after: a cycle: \"a\" waits for \"a\"",
        ),
        ("a.txt", "", "a.txt: the name must end in .toml, .yaml or .json"),
    ] {
        c.write(name, text);
        ["check", "submit"].iter().for_each(|verb| c.fails(&format!("{verb} {name}"), 2, message));
    }
    c.write("latin.toml", b"command = ['x']\nname = 'caf\xe9'");
    c.fails("submit latin.toml", 2, "latin.toml:2: is not UTF-8 text");
    c.write("two.toml", "[[job]]\ncommand = ['x']\n[[job]]\nname = 'b'\nqueue = 'fiffo'\ncommand = ['x']");
    c.fails(
        "submit two.toml",
        2,
        "job \"b\", queue: there is no queue \"fiffo\" (queues: capacity, default, fair, fifo, flow, fuzzy, weighted); did you mean `fifo`?",
    );
    assert_eq!((c.json("jobs"), c.submit("-- true")), (json!([]), 1));
}

#[test]
fn files_as_people_save_them_read_the_same() {
    let c = Cluster::empty();
    for (name, text) in [
        ("job.TOML", "# a job\n\ncommand = ['printenv', 'A']\nenv = { A = '007' }\ncpu = 0.5\n"),
        ("job.yml", "# a job\n\ncommand: [printenv, A]\nenv:\n  A: 007\ncpu: 0.5\n"),
        ("job.json", "{\"command\": [\"printenv\", \"A\"],\n\n\"env\": {\"A\": \"007\"}, \"cpu\": 0.5}\n"),
    ] {
        let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        for bytes in [
            text.into(),
            windows.clone().into_bytes(),
            windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        ] {
            c.write(name, bytes);
            assert_eq!(c.ok(&format!("run {name}")), "007\n", "{name}");
        }
    }
}

#[test]
fn flags() {
    let c = Cluster::serving("");
    c.write("blank", "\n \n");
    for (line, message) in [
        ("--cpu -1 -- x", "'--cpu <CPU>': -1 is negative"),
        ("--cpu 1000000 -- x", "cpu: 1000000 is over the limit of 100000"),
        ("--time-limit soon -- x", "\"soon\" is not a duration"),
        ("-n 0 -- x", "count: gives no task"),
        ("--resource licence=0.5 -- x", "is not a count"),
        ("--after 5 -- x", "after: there is no job 5"),
        ("--each a -- echo", "each: the command has no `{}`"),
        ("--each-line blank -- echo {}", "blank: has no lines"),
        ("--each-line missing -- echo {}", "missing: No such file"),
        ("--env NOT_SET_HERE -- x", "--env NOT_SET_HERE: environment variable not found"),
        ("echo hello", "`--` and then a command"),
    ] {
        c.fails(&format!("submit {line}"), 2, message);
    }
    assert_eq!(c.run("--json submit -n 0 -- x").stdout, "{\"error\":\"count: gives no task\"}\n");
    assert!(c.run("submit --bogus --json").stdout.starts_with("{\"error\":\"unexpected argument"));
    c.fails("agent --cpu 0", 2, "cpu: must be more than 0");
    c.fails("agent --name ../x", 2, "--name: \"../x\" starts with a dot");
    assert_eq!(c.json("jobs"), json!([]));
}

#[test]
fn configurations() {
    let c = Cluster::empty();
    let scheduler = "[[scheduler]]\nname = 's'\nqueues = ['a']\n";
    for (text, message) in [
        (
            format!("{scheduler}policy = 'fare'"),
            "c.toml:4:10, scheduler[0].policy: there is no policy \"fare\" (policies: fifo, fair, capacity, weighted, fuzzy, flow, outside); did you mean `fair`?",
        ),
        (
            format!("{scheduler}policy = 'fair'\nthreads = 0"),
            "c.toml, scheduler \"s\", threads: must be at least 1",
        ),
        (
            format!("{scheduler}policy = 'fair'\n[[queue]]\nname = 'b'"),
            "c.toml, queue \"b\": no scheduler lists it",
        ),
        (
            "[[queue]]\nname = 'a'\nwieght = 2".into(),
            "c.toml:3:1, queue[0].wieght: unknown key `wieght`; did you mean `weight`?",
        ),
        ("[[queue]]\nname = 'a'\nlimit = '150%'".into(), "c.toml:3:9, queue[0].limit: invalid value"),
        ("[[queue]]\nname = 'a'\nlimit = { cpus = 4 }".into(), "unknown key `cpus`; did you mean `cpu`?"),
        ("lost_after = '10ms'".into(), "c.toml, lost_after: must be at least 1s"),
    ] {
        c.write("c.toml", text);
        ["check c.toml", "serve --listen 127.0.0.1:0 --config c.toml"]
            .iter()
            .for_each(|line| c.fails(line, 2, message));
    }
    assert!(!c.path("state").exists());
    c.write("c.toml", "[[queue]]\nname = 'a.b'\nguarantee = '30%'\nlimit = { cpu = 100 }");
    let queue = &c.json("check c.toml")["queues"][1];
    assert_eq!(
        [&queue["name"], &queue["guarantee_percent"], &queue["limit_percent"]],
        [&json!("a.b"), &json!(30.0), &json!(null)]
    );
}

#[test]
fn request_bodies() {
    let c = Cluster::serving("");
    for (body, status, detail) in [
        ("{\"command\": [\"x\"], \"memory\": -5}".into(), 400, "body:1:31, memory: -5 is negative"),
        ("{\"comand\": []}".into(), 400, "did you mean `command`?"),
        ("{\"command\": [\"x\"], \"queue\": \"nope\"}".into(), 400, "queue: there is no queue \"nope\""),
        ("{\"stage\": [".repeat(100_000), 400, "recursion limit exceeded"),
        (
            format!("{{\"command\": [\"{}\"]}}", "x".repeat(1 << 20)),
            400,
            "command: entry 1 is over 131071 bytes",
        ),
        (" ".repeat(33 << 20), 413, "body: is over the limit of 32 MiB"),
    ] {
        let (got, problem) = answer(c.http("POST", "/v1/jobs").body::<String>(body));
        assert!(got == status && problem["detail"].as_str().unwrap().contains(detail), "{problem}");
    }
    assert_eq!(c.json("jobs"), json!([]));
}
