//! What the web page asks of the server, without a browser.

use serde_json::{Value, json};

use crate::cluster::{Cluster, eventually};

fn get(c: &Cluster, path: &str) -> Value {
    c.http("GET", path).send().unwrap().json().unwrap()
}

fn column(list: &Value, key: &str) -> Value {
    list.as_array().unwrap().iter().map(|entry| entry[key].clone()).collect()
}

#[test]
fn every_file_of_the_page_is_served_under_its_policy() {
    let c = Cluster::serving("");
    let files = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/src/web/assets")).unwrap();
    for file in files.map(|entry| entry.unwrap().path()).filter(|file| !file.ends_with("types.js")) {
        let name = file.file_name().unwrap().to_str().unwrap();
        let path = if name == "index.html" { "/".into() } else { format!("/web/{name}") };
        let answer = c.anonymous_http("GET", &path).send().unwrap();
        let policy = answer.headers()["content-security-policy"].to_str().unwrap();
        assert!(policy.starts_with("default-src 'none'") && !policy.contains("unsafe"), "{path}");
        assert_eq!(answer.text().unwrap(), std::fs::read_to_string(&file).unwrap());
    }
    assert!(c.ok("ui").starts_with(&format!("{}/#ticket=", c.access("access.json").0)));
}

#[test]
fn the_map_is_ordered_filtered_and_paged() {
    let c = Cluster::serving("");
    let _agents = [
        c.agent("--name a --simulate 11 --cpu 4 --memory 1Gi --rack r10"),
        c.agent("--name b --simulate 2 --cpu 4 --memory 1Gi --gpu 2 --rack r9 --label zone=west"),
    ];
    c.await_counts(c.submit("--name train --gpu 1 --estimate 1h -- true"), [0, 1, 0, 0, 0]);
    c.ok("node cordon a-10");
    eventually("the map is level", || get(&c, "/v1/cell/map?state=cordoned")["names"] == json!(["a-10"]));

    let map = get(&c, "/v1/cell/map?from=1&limit=4");
    assert_eq!((&map["total"], &map["names"]), (&json!(13), &json!(["b-1", "a-0", "a-1", "a-2"])));
    assert_eq!(map["racks"], json!([{ "name": "r9", "nodes": 1 }, { "name": "r10", "nodes": 3 }]));
    assert_eq!(map["gpu"][1], Value::Null);
    for (matching, total) in [("a-1", 2), ("r10", 11), ("zone%3Dwest", 2), ("zone%3Deast", 0), ("wes", 2)] {
        assert_eq!(get(&c, &format!("/v1/cell/map?matching={matching}"))["total"], total, "{matching}");
    }
    let map = get(&c, "/v1/cell/map");
    let busy = map["tasks"].as_array().unwrap().iter().position(|tasks| tasks == 1).unwrap();
    assert_eq!([&map["cpu"][busy], &map["gpu"][busy]], [25, 50]);
    let node = get(&c, &format!("/v1/nodes/{}", map["names"][busy].as_str().unwrap()));
    assert_eq!([&node["running"][0]["task"], &node["running"][0]["job_name"]], ["1.0", "train"]);

    assert_eq!(get(&c, "/v1/cell/map?from=99999999999")["names"], json!([]));
    assert_eq!(get(&c, "/v1/cell/map?limit=20001")["detail"], "limit: must be from 1 to 20000");
    assert_eq!(get(&c, "/v1/nodes/c")["status"], 404);
}

#[test]
fn tasks_are_paged_across_stages_and_by_state() {
    let (c, _agent) = Cluster::with_node("", "--cpu 2");
    let stages = json!([
        { "name": "a", "count": 4, "command": ["sh", "-c", "exit $((OHM_TASK_INDEX % 2))"] },
        { "name": "b", "count": 1_000_000, "command": ["sleep", "600"] },
    ]);
    c.write("job.json", json!({ "stage": stages }).to_string());
    c.await_counts(c.submit("job.json"), [999_998, 2, 2, 2, 0]);
    c.ok("cancel 1.b.7");
    for (query, tasks, next) in [
        ("1/tasks?limit=4", json!(["1.a.0", "1.a.1", "1.a.2", "1.a.3"]), json!(4)),
        ("1/tasks?from=3&limit=2", json!(["1.a.3", "1.b.0"]), json!(5)),
        ("1/tasks?from=1000003", json!(["1.b.999999"]), Value::Null),
        ("1/tasks?from=99999999999", json!([]), Value::Null),
        ("1/tasks?state=failed&limit=1", json!(["1.a.1"]), json!(3)),
        ("1/tasks?state=running", json!(["1.b.0", "1.b.1"]), Value::Null),
        ("1/tasks?state=cancelled", json!(["1.b.7"]), Value::Null),
        ("1.b/tasks?state=pending&from=6&limit=2", json!(["1.b.6", "1.b.8"]), json!(9)),
        ("1.b.1/tasks", json!(["1.b.1"]), Value::Null),
    ] {
        let page = get(&c, &format!("/v1/jobs/{query}"));
        assert_eq!((column(&page["tasks"], "task"), &page["next"]), (tasks, &next), "{query}");
    }
    let tasks = &get(&c, "/v1/jobs/1/tasks?from=2&limit=5")["tasks"];
    assert_eq!(column(tasks, "state"), json!(["succeeded", "failed", "running", "running", "pending"]));
    let [failed, running] = [1, 2].map(|task| &tasks[task]["attempts"][0]);
    assert!(failed["exit_code"] == 1 && failed["ended"].is_string() && running["ended"].is_null());
    assert_eq!(get(&c, "/v1/jobs/1/tasks?limit=501")["status"], 400);
}

#[test]
fn the_tail_of_a_log_is_all_that_is_sent() {
    let (c, _agent) = Cluster::with_node("", "--cpu 2");
    c.ok("run -n 2 -- sh: head -c 100000 /dev/zero; echo end $OHM_TASK_INDEX; echo oh >&2");
    let text = c.http("GET", "/v1/jobs/1.1/logs?tail=6").send().unwrap().text().unwrap();
    let lines: Value = text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()).collect();
    assert_eq!(column(&lines, "type"), json!(["output", "output", "closed", "end"]));
    assert_eq!(column(&lines, "text"), json!(["end 1\n", "oh\n", null, null]));
    assert_eq!(lines[0]["offset"], 100_000);
}
