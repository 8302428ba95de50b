//! A real Prometheus with the configuration in `grafana/`, and the dashboards' queries.

use std::fs::{self, File};
use std::process::Command;

use serde_json::Value;

use super::binary::{Cluster, Process, eventually, http_client};

pub const GRAFANA: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/grafana");

pub struct Prometheus {
    _process: Process,
    url: String,
}

/// Fails with what it said, unless it finds no fault.
pub fn promtool(c: &Cluster, line: &str, input: &str) {
    c.write("promtool.in", input);
    let mut command = Command::new("promtool");
    command.args(line.split(' ')).current_dir(format!("{GRAFANA}/prometheus"));
    let ran = c.finish(command.stdin(File::open(c.path("promtool.in")).unwrap()));
    assert_eq!(ran.status, 0, "promtool {line}: {}{}", ran.stdout, ran.stderr);
}

impl Prometheus {
    /// Only the target and the intervals differ from what is shipped.
    pub fn scraping(c: &Cluster, address: &str) -> Self {
        let config = fs::read_to_string(format!("{GRAFANA}/prometheus/prometheus.yml")).unwrap();
        let rules = format!("{GRAFANA}/prometheus/ohm-alerts.yml");
        let config = config.replace("15s", "500ms").replace("127.0.0.1:7460", address);
        c.write("prometheus.yml", config.replace("ohm-alerts.yml", &rules));
        let mut command = Command::new("prometheus");
        command.args([
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=tsdb",
            "--web.listen-address=127.0.0.1:0",
        ]);
        command.current_dir(c.path("")).stderr(File::create(c.path("prometheus.log")).unwrap());
        let _process = Process(command.spawn().expect("install Prometheus"));
        eventually("Prometheus is ready", || c.read("prometheus.log").contains("ready to receive"));
        let log = c.read("prometheus.log");
        let port = log.split_once("\"Listening on\" address=127.0.0.1:").unwrap().1.split_whitespace().next();
        Self { _process, url: format!("http://127.0.0.1:{}/api/v1", port.unwrap()) }
    }

    pub fn get(&self, path: &str, query: &[(&str, &str)]) -> Value {
        let request = http_client().get(format!("{}/{path}", self.url)).query(query);
        let mut answer: Value = request.send().unwrap().json().unwrap();
        assert!(answer["status"] == "success" && answer["warnings"].is_null(), "{query:?}: {answer}");
        answer["data"].take()
    }

    /// Whether some series has a finite value, and every label that the legend shows.
    fn answers(&self, query: &Query) -> bool {
        let is_shown = |series: &Value| {
            let mut labels = query.legend.split("{{").skip(1).map(|rest| rest.split_once("}}").unwrap().0);
            series["value"][1].as_str().unwrap().parse::<f64>().unwrap().is_finite()
                && labels.all(|label| series["metric"][label].is_string())
        };
        self.get("query", &[("query", &query.text)])["result"].as_array().unwrap().iter().any(is_shown)
    }

    /// Calls `load` until every query of the dashboards has returned data.
    pub fn await_data(&self, dashboards: &[&str], mut load: impl FnMut()) {
        let mut silent = Vec::from_iter(dashboards.iter().flat_map(|name| queries(name)));
        let count = silent.len();
        eventually("every query returns data", || {
            load();
            let before = silent.len();
            silent.retain(|query| !self.answers(query));
            if silent.len() < before {
                println!("of {count} queries, these have no data: {silent:#?}");
            }
            silent.is_empty()
        });
    }
}

#[derive(Debug)]
struct Query {
    text: String,
    legend: String,
}

/// Of its variables and its panels, filled in as Grafana does when it is opened.
fn queries(dashboard: &str) -> Vec<Query> {
    let file = fs::read(format!("{GRAFANA}/dashboards/{dashboard}.json")).unwrap();
    let dashboard: Value = serde_json::from_slice(&file).unwrap();
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let mut values = vec![("$__rate_interval".into(), "20s".to_owned()), ("$__range".into(), "1h".into())];
    let mut queries = Vec::new();
    let variables = dashboard["templating"]["list"].as_array().unwrap();
    for variable in variables.iter().filter(|variable| variable["type"] == "query") {
        let query = text(&variable["query"]);
        let (series, label) = query["label_values(".len()..query.len() - 1].rsplit_once(", ").unwrap();
        queries.push(Query { text: series.into(), legend: format!("{{{{{label}}}}}") });
        values.push((
            format!("${}", text(&variable["name"])),
            variable["allValue"].as_str().unwrap_or("ohm").into(),
        ));
    }
    for panel in dashboard["panels"].as_array().unwrap().iter().filter(|panel| panel["type"] != "row") {
        let targets = panel["targets"].as_array().unwrap().iter();
        queries.extend(
            targets
                .map(|target| Query { text: text(&target["expr"]), legend: text(&target["legendFormat"]) }),
        );
    }
    for (query, (name, value)) in
        (0..queries.len()).flat_map(|at| values.iter().map(move |value| (at, value)))
    {
        queries[query].text = queries[query].text.replace(name, value);
    }
    queries
}
