//! What users wrote stays text: on a terminal, in reports and in spreadsheets. The page has its own test.

use std::process::Command;

use crate::cluster::Cluster;

/// It would clear a terminal in two ways, forge a line, turn what follows round, and run in a browser.
pub const HOSTILE: &str = "\x1b[2J\u{9b}2J\nforged\u{202e}<img src=x onerror=alert(1)>";
const AS_SHOWN: &str = r"\u{1b}[2J\u{9b}2J\nforged\u{202e}";

fn assert_inert(what: &str, text: &str) {
    assert!(!text.contains(['\x1b', '\u{9b}', '\u{202e}']), "{what}: {text:?}");
}

#[test]
fn no_table_or_message_commands_the_terminal() {
    let (c, _agent) = Cluster::with_node("", "--cpu 2");
    let job = serde_json::json!({ "name": HOSTILE, "command": [HOSTILE] });
    c.write("job.json", job.to_string());
    c.write("two.json", serde_json::json!({ "job": [job, { "command": ["true"] }] }).to_string());
    c.write("key.json", serde_json::json!({ HOSTILE: 1 }).to_string());
    c.write("queue.json", serde_json::json!({ "command": ["true"], "queue": HOSTILE }).to_string());
    for line in [
        "run job.json",
        "wait 1",
        "jobs",
        "status 1",
        "status 1.0",
        "why 1",
        "cancel 1",
        "submit --dry-run two.json",
        "check key.json",
        "submit queue.json",
    ] {
        let ran = c.run(line);
        let text = ran.stdout + &ran.stderr;
        assert_inert(line, &text);
        assert!(text.contains("forged") && !text.contains("\nforged"), "{line}: {text}");
        let ran = c.run(&format!("--json {line}"));
        assert_inert(line, &(ran.stdout + &ran.stderr));
    }
    assert!(c.ok("jobs").contains(AS_SHOWN));
    assert_eq!(c.json("status 1")["name"], HOSTILE);
}

#[test]
fn reports_and_spreadsheets_only_show_names() {
    let c = Cluster::empty();
    let job = |name: &str, cpu: u32| serde_json::json!({ "name": name, "cpu": cpu, "duration": "1s" });
    let scenario = serde_json::json!({
        "scheduler": [{ "name": "-A1", "policy": "fifo", "queues": ["default"] }],
        "node": [{ "name": "-A2", "cpu": 4 }],
        "job": [job("=HYPERLINK(\"x\")", 1), job("a;@SUM(1)", 1), job(HOSTILE, 1), job(&format!("big{HOSTILE}"), 5)],
    });
    c.write("=1+\x1b.json", scenario.to_string());
    let tables = c.ok("sim =1+\x1b.json --attempts a.csv --report r.html");
    let report = c.read("r.html");
    assert!(tables.contains(AS_SHOWN), "{tables}");
    assert!(report.contains("&lt;img src=x") && !report.contains("<img"));

    let (attempts, runs) = (c.read("a.csv"), c.ok("sim =1+\x1b.json --csv"));
    for (what, text) in [("tables", &tables), ("report", &report), ("attempts", &attempts), ("runs", &runs)] {
        assert_inert(what, text);
    }
    let cells = |text: &str, delimiter| {
        let mut reader = csv::ReaderBuilder::new();
        let rows = reader.flexible(true).delimiter(delimiter).from_reader(text.as_bytes()).into_records();
        Vec::from_iter(rows.flat_map(|row| Vec::from_iter(row.unwrap().iter().map(String::from))))
    };
    for (text, guarded) in [(&attempts, ["'=HYPERLINK(\"x\")", "'-A2"]), (&runs, [r"'=1+\u{1b}", "'-A1"])] {
        assert!(
            guarded.iter().all(|own| cells(text, b',').iter().any(|cell| cell.starts_with(own))),
            "{text}"
        );
        for cell in [b',', b';'].into_iter().flat_map(|delimiter| cells(text, delimiter)) {
            assert!(!cell.starts_with(['=', '+', '-', '@']), "{cell:?} in {text}");
        }
    }
}

#[test]
#[ignore = "needs `script`, from util-linux"]
fn logs_are_tamed_on_a_terminal_and_exact_in_a_pipe() {
    let (c, _agent) = Cluster::with_node("", "--cpu 2");
    let output = "\x1b[31mred é\x1b]0;title\x07";
    c.write("output", output);
    c.ok("run -- cat output");
    assert_eq!(c.ok("logs 1"), output);
    let mut terminal = Command::new("script");
    terminal.args(["--quiet", "--command", "\"$OHM\" logs 1", "/dev/null"]);
    terminal.env("OHM", env!("CARGO_BIN_EXE_ohm")).env("OHM_DIR", c.path("state"));
    terminal.env_remove("OHM_SERVER").env_remove("OHM_TOKEN").stdin(std::process::Stdio::null());
    assert_eq!(c.finish(&mut terminal).stdout, "\x1b[31mred é\\u{1b}]0;title\\u{7}\x1b[0m");
}
