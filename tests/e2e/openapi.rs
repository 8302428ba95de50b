//! The OpenAPI document, against what the server really takes and answers.

use std::collections::{BTreeMap, BTreeSet};
use std::process::Command;

use serde_json::{Value, json};

use crate::api::answer;
use crate::cluster::*;

fn document(c: &Cluster) -> Value {
    answer(c.anonymous_http("GET", "/openapi.json")).1
}

fn entries(object: &Value) -> impl Iterator<Item = (&String, &Value)> {
    object.as_object().into_iter().flatten()
}

/// Each with its method and path.
fn operations(document: &Value) -> impl Iterator<Item = (&String, &String, &Value)> {
    let paths = entries(&document["paths"]);
    paths.flat_map(|(path, item)| entries(item).map(move |(method, operation)| (method, path, operation)))
}

fn resolve<'a>(document: &'a Value, value: &'a Value) -> &'a Value {
    let Some(target) = value["$ref"].as_str() else { return value };
    document.pointer(&target[1..]).unwrap_or_else(|| panic!("nothing is at {target}"))
}

fn follow_references(document: &Value, value: &Value) {
    resolve(document, value);
    let inner = entries(value).map(|(_, inner)| inner).chain(value.as_array().into_iter().flatten());
    inner.for_each(|inner| follow_references(document, inner));
}

#[test]
fn every_operation_is_described_in_full() {
    let (document, mut ids) = (document(&Cluster::serving("")), BTreeSet::new());
    follow_references(&document, &document);
    for (method, path, operation) in operations(&document) {
        let place = format!("{method} {path}");
        assert!(ids.insert(operation["operationId"].as_str().unwrap()), "{place} has another's id");
        assert!(operation["summary"].is_string() && operation["tags"][0].is_string(), "{place}");
        let parameters = operation["parameters"].as_array().into_iter().flatten();
        assert_eq!(
            Vec::from_iter(
                parameters.filter(|own| own["in"] == "path").filter_map(|own| own["name"].as_str())
            ),
            Vec::from_iter(path.split('/').filter_map(|part| part.strip_prefix('{')?.strip_suffix('}'))),
            "{place}"
        );
        let responses = &operation["responses"];
        assert!(entries(responses).count() > 1 && responses["default"].is_object(), "{place}");
        assert!(
            entries(responses).all(|(_, own)| resolve(&document, own)["description"].is_string()),
            "{place}"
        );
    }
    // A route that is only routed would be missing from the document.
    assert!(["submit_job", "read_logs", "read_cell", "metrics"].iter().all(|id| ids.contains(id)));
}

/// Real requests and answers, each with the schema that the document has for it.
struct Samples<'a> {
    c: &'a Cluster,
    token: String,
    document: Value,
    taken: BTreeMap<String, (Value, Value)>,
    succeeded: BTreeSet<String>,
}

impl Samples<'_> {
    fn call(&mut self, method: &str, url: &str, body: Value) -> Value {
        let parts = || url.split('?').next().unwrap().split('/');
        let is_meant = |(own, path, _): &(&String, &String, &Value)| {
            *own == method
                && path.split('/').count() == parts().count()
                && path.split('/').zip(parts()).all(|(own, part)| own == part || own.starts_with('{'))
        };
        let operation = operations(&self.document).find(is_meant).expect(url).2;
        let request = self.c.anonymous_http(&method.to_uppercase(), url).bearer_auth(&self.token);
        let response = if body.is_null() { request } else { request.json(&body) }.send().unwrap();
        let (status, kind) = (response.status(), response.headers().get("content-type").cloned());
        let kind =
            kind.as_ref().and_then(|kind| kind.to_str().unwrap().split(';').next()).unwrap_or_default();
        let described =
            &operation["responses"][if status.is_success() { status.as_str() } else { "default" }];
        let content = &resolve(&self.document, described)["content"][kind];
        let is_described = described.is_object() && (kind.is_empty() || content.is_object());
        assert!(is_described, "{method} {url}: nothing describes {status} with {kind:?}");

        let text = response.text().unwrap();
        let lines = text.lines().filter(|_| kind.ends_with("json"));
        let answers = Vec::from_iter(lines.map(|line| serde_json::from_str::<Value>(line).unwrap()));
        let mut take = |what: &str, schema: &Value, value: &Value| {
            let name = format!("{} {what} of {method} {url}", self.taken.len());
            self.taken.insert(name, (schema.clone(), value.clone()));
        };
        answers.iter().for_each(|answer| take("answer", &content["schema"], answer));
        if status.is_success() {
            self.succeeded.insert(operation["operationId"].as_str().unwrap().into());
            if !body.is_null() {
                take("request", &operation["requestBody"]["content"]["application/json"]["schema"], &body);
            }
        }
        answers.into_iter().next().unwrap_or_default()
    }

    fn get(&mut self, url: &str) -> Value {
        self.call("get", url, Value::Null)
    }

    fn post(&mut self, url: &str, body: Value) -> Value {
        self.call("post", url, body)
    }

    fn validate(&self) -> Ran {
        let (schemas, values): (BTreeMap<_, _>, BTreeMap<_, _>) =
            self.taken.iter().map(|(name, (schema, value))| ((name, schema), (name, value))).unzip();
        let dialect = "https://json-schema.org/draft/2020-12/schema";
        let schema =
            json!({ "$schema": dialect, "properties": schemas, "components": self.document["components"] });
        self.c.write("schema.json", schema.to_string());
        self.c.write("samples.json", json!(values).to_string());
        let mut validator = Command::new("jsonschema");
        validator.args(["--error-format", "{error.json_path}: {error.message}\n", "--instance"]);
        self.c.finish(validator.args(["samples.json", "schema.json"].map(|name| self.c.path(name))))
    }
}

#[test]
#[ignore = "needs jsonschema, of python3-jsonschema"]
fn real_requests_and_answers_match_their_schemas() {
    let config = include_str!("../../examples/schedulers/cell.toml");
    let config = format!("{config}\n[[queue]]\nname = 'mine'\nlimit = {{ cpu = 3 }}\nguarantee = '10%'");
    let (c, _agent) =
        Cluster::with_node(&config, "--cpu 4 --memory 1Gi --resource licence=2 --rack r --label zone=a");
    let (taken, succeeded) = Default::default();
    let mut api =
        Samples { c: &c, token: c.access("access.json").1, document: document(&c), taken, succeeded };

    let stages = json!({
        "name": "two", "cpu": "500m", "memory": "64Mi", "resources": { "licence": 1 }, "deadline": "1h", "time_limit": 60,
        "selector": { "zone": ["a", "b"], "rack": "r" }, "env": { "THREADS": "4" }, "ports": 1, "profile": "cpu",
        "stage": [
            { "name": "map", "each": ["text", "\\377"], "command": ["printf", "{}"] },
            { "name": "fail", "after": ["map"], "command": ["false"] },
        ],
    });
    api.post("/v1/jobs", stages.clone());
    assert_eq!(api.get("/v1/jobs/1?wait=30s")["state"], "failed");
    let service = json!({ "command": ["sleep", "600"], "cpu": 3, "restart": "always" });
    let own = json!({ "command": ["true"], "queue": "mine", "cpu": 2, "inputs": [{ "size": "1Gi", "nodes": ["n1"] }] });
    let huge = json!({ "command": ["true"], "cpu": 99 });
    let seen = api.get("/v1/schedulers/mine/cell")["version"].take();
    api.post("/v1/submissions", json!({ "job": [service, own, huge] }));
    api.get("/v1/jobs/2?wait=30s&until=placed");
    api.post("/v1/forecasts", json!({ "job": [stages, own, huge] }));
    let proposal = json!({
        "seen": seen,
        "transactions": [{ "job": 3, "claims": [{ "node": "n1", "stage": "main", "task": 0 }], "fallbacks": ["n1"] }],
        "standing": [{ "job": 3, "tasks": 1, "nodes": ["n1"] }],
        "holds": [{ "job": 3, "nodes": ["n1"] }],
    });
    let verdict = api.post("/v1/schedulers/mine/transactions", proposal)["verdicts"][0].take();
    assert_eq!(verdict["result"], "conflict", "{verdict}");
    for url in
        ["1.map.0", "1/logs?all=true", "3/why?forecast=true", "4/why?forecast=true", "99", "1?wait=soon"]
    {
        api.get(&format!("/v1/jobs/{url}"));
    }

    let document = api.document.clone();
    for (_, path, _) in operations(&document).filter(|(method, ..)| *method == "get") {
        api.get(
            &path
                .replace("{target}", "1")
                .replace("schedulers/{name}", "schedulers/mine")
                .replace("{name}", "n1"),
        );
    }
    api.post("/v1/jobs/2/scale", json!({ "count": 2 }));
    for url in ["jobs/2/cancel", "jobs/1/retry", "nodes/n1/drain?force=true", "reload", "backup"] {
        api.post(&format!("/v1/{url}"), Value::Null);
    }

    let token = api.post("/v1/tokens", json!({ "name": "ann", "role": "viewer", "expires": "1d" }));
    api.call("delete", &format!("/v1/tokens/{}", token["id"]), Value::Null);
    api.get("/v1/audit");
    let ticket = api.post("/v1/tickets", Value::Null)["ticket"].take();
    api.token = api.post("/v1/sessions", json!({ "ticket": ticket }))["token"].as_str().unwrap().into();
    api.call("delete", "/v1/sessions", Value::Null);

    let untried = operations(&document).filter(|(.., own)| own["responses"]["101"].is_null());
    let untried =
        untried.filter_map(|(.., own)| own["operationId"].as_str().filter(|id| !api.succeeded.contains(*id)));
    assert_eq!(Vec::from_iter(untried), [""; 0]);
    let ran = api.validate();
    assert_eq!(ran.status, 0, "{}", ran.stderr);
    // The validator does look at them.
    let (_, job) = api.taken.values_mut().find(|(_, value)| value["synopsis"].is_string()).unwrap();
    job["tasks"]["running"] = json!("none");
    assert!(api.validate().stderr.contains("'none' is not of type 'integer'"));
}
