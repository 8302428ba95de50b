//! Tokens and roles, what users may do to each other's jobs, browsers' sessions, and the audit record.

use std::fs;
use std::io::Read;
use std::os::unix::fs::PermissionsExt;

use reqwest::blocking::RequestBuilder;
use serde_json::{Value, json};

use crate::api::answer;
use crate::cluster::*;

impl Cluster {
    pub fn token(&self, flags: &str) -> String {
        self.ok(&format!("token create {flags}")).trim().into()
    }

    fn run_with(&self, token: &str, line: &str) -> Ran {
        self.finish(self.command(line).env("OHM_TOKEN", token))
    }

    fn ok_with(&self, token: &str, line: &str) -> String {
        let ran = self.run_with(token, line);
        assert_eq!(ran.status, 0, "{line}: {}", ran.stderr);
        ran.stdout
    }

    fn refuses(&self, token: &str, line: &str, cause: &str) {
        let ran = self.run_with(token, line);
        assert!(ran.status == 1 && ran.stderr.contains(cause), "{line}: {}: {}", ran.status, ran.stderr);
    }

    fn call(&self, token: &str, method: &str, path: &str) -> RequestBuilder {
        self.anonymous_http(method, path).bearer_auth(token)
    }

    /// The user, the action and the subject of each entry.
    fn audit(&self, flags: &str) -> Vec<String> {
        let line =
            |entry: &Value| ["user", "action", "subject"].map(|key| entry[key].as_str().unwrap()).join(" ");
        self.json(&format!("audit {flags}")).as_array().unwrap().iter().map(line).collect()
    }
}

fn status(request: RequestBuilder) -> u16 {
    request.send().unwrap().status().as_u16()
}

struct Route {
    method: String,
    /// With names in it that nothing has, so that a call changes nothing.
    path: String,
    right: Option<String>,
}

fn all_routes(c: &Cluster) -> Vec<Route> {
    let (_, document) = answer(c.anonymous_http("GET", "/openapi.json"));
    let mut routes = Vec::new();
    for (template, operations) in document["paths"].as_object().unwrap() {
        let fill = |part| match part {
            "{action}" => "cordon",
            "{id}" | "{target}" => "999",
            _ if part.starts_with('{') => "nothing",
            _ => part,
        };
        let path = Vec::from_iter(template.split('/').map(fill)).join("/");
        for (method, operation) in operations.as_object().unwrap() {
            let right = operation["security"][0]["token"][0].as_str().map(String::from);
            routes.push(Route { method: method.to_uppercase(), path: path.clone(), right });
        }
    }
    routes
}

#[test]
fn every_route_refuses_a_missing_wrong_expired_revoked_or_lesser_token() {
    let c = Cluster::serving("");
    let (expired, revoked) = (c.token("old --role admin --expires 1ms"), c.token("gone --role admin"));
    c.ok("token revoke gone");
    let roles = [
        ("admin", "identify read work administer schedule join"),
        ("user", "identify read work"),
        ("viewer", "identify read"),
        ("agent", "identify join"),
        ("scheduler", "identify schedule"),
    ];
    let roles = roles.map(|(role, rights)| (role, rights, c.token(&format!("nothing --role {role}"))));
    let routes = all_routes(&c);
    for Route { method, path, right } in &routes {
        let Some(right) = right else {
            assert!(
                !path.starts_with("/v1/") || (&**method, &**path) == ("POST", "/v1/sessions"),
                "{path} is open"
            );
            assert!(method == "GET" || path == "/v1/sessions", "{method} {path} is open");
            continue;
        };
        let (missing, problem) = answer(c.anonymous_http(method, path));
        assert!(missing == 401 && problem["detail"].to_string().contains("Bearer"), "{method} {path}");
        for (token, cause) in
            [("ohm_wrong", "is wrong"), (&expired, "has expired"), (&revoked, "has been revoked")]
        {
            let (status, problem) = answer(c.call(token, method, path));
            assert_eq!(
                (status, &problem["detail"]),
                (401, &json!(format!("the token {cause}"))),
                "{method} {path}"
            );
        }
        for (role, rights, token) in &roles {
            let status = status(c.call(token, method, path));
            let is_held = rights.split(' ').any(|held| held == right);
            assert!(status != 401 && (status == 403) != is_held, "{role}: {method} {path}: {status}");
        }
    }
    // The document could be wrong along with the router, so what matters most is also stated here.
    for (method, path, needed) in [
        ("GET", "/v1/tokens", "administer"),
        ("POST", "/v1/tokens", "administer"),
        ("DELETE", "/v1/tokens/999", "administer"),
        ("GET", "/v1/audit", "administer"),
        ("GET", "/v1/agent/1", "join"),
        //LATER
    ] {
        let route = routes.iter().find(|route| route.method == method && route.path == path);
        assert_eq!(route.and_then(|route| route.right.as_deref()), Some(needed), "{method} {path}");
    }
    let reads = routes.iter().filter(|route| route.right.as_deref() == Some("read"));
    let changes = reads.filter(|route| route.method != "GET").map(|route| &*route.path);
    assert_eq!(Vec::from_iter(changes), ["/v1/sessions", "/v1/tickets"], "a viewer changes nothing");
}

#[test]
fn every_route_refuses_another_site_s_pages() {
    let c = Cluster::serving("");
    let url = c.access("access.json").0;
    let rebound = format!("attacker.example:{}", url.rsplit(':').next().unwrap());
    let foreign: [&[(&str, &str)]; 6] = [
        &[("Origin", "https://attacker.example")],
        &[("Origin", "http://127.0.0.1:1")],
        &[("Origin", "null")],
        &[("Sec-Fetch-Site", "cross-site"), ("Sec-Fetch-Dest", "iframe")],
        &[("Sec-Fetch-Site", "same-site"), ("Sec-Fetch-Dest", "empty")],
        &[("Host", &rebound), ("Origin", &format!("http://{rebound}")), ("Sec-Fetch-Site", "same-origin")],
    ];
    let with = |request: RequestBuilder, headers: &[(&str, &str)]| {
        headers.iter().fold(request, |request, (name, value)| request.header(*name, *value))
    };
    for Route { method, path, .. } in all_routes(&c) {
        for headers in foreign {
            assert_eq!(answer(with(c.http(&method, &path), headers)).0, 403, "{method} {path} {headers:?}");
        }
    }
    let link = [("Sec-Fetch-Site", "cross-site"), ("Sec-Fetch-Dest", "document")];
    assert_eq!(status(with(c.anonymous_http("GET", "/healthz"), &link)), 200);
    assert_eq!(status(with(c.http("POST", "/v1/tickets"), &link)), 403);
    for own in
        [("Origin", &*url), ("Sec-Fetch-Site", "same-origin"), ("Host", "localhost:1"), ("Host", "[::1]")]
    {
        assert_eq!(status(with(c.http("POST", "/v1/tickets"), &[own])), 201, "{own:?}");
    }
}

const TEAMS: &str = "
queue = [{ name = 'default' }, { name = 'prod', admin = ['@ops'], submit = ['@release'] }, { name = 'prod.web' }]
user = [{ name = 'ann', groups = ['release'] }, { name = 'oli', groups = ['ops'] }]";

#[test]
fn a_job_is_its_owner_s_and_its_queue_admins() {
    let c = Cluster::serving(TEAMS);
    let _nodes = c.agent("--simulate 2");
    let [ann, bob, oli, viewer] = ["ann", "bob", "oli", "ann --role viewer"].map(|flags| c.token(flags));
    let service = "--restart always --estimate 1h --env KEY=hunter2 -- serve --password=swordfish";
    c.refuses(
        &bob,
        &format!("submit --queue prod.web {service}"),
        "\"bob\" is on no `submit` or `admin` list",
    );
    for queue in ["prod.web", "default"] {
        c.ok_with(&ann, &format!("submit --idempotency-key {queue} --queue {queue} {service}"));
    }
    assert_eq!(c.ok_with(&bob, "submit --idempotency-key default --estimate 1h -- mine"), "3\n");
    assert!(c.ok_with(&ann, "--json status last").contains("\"id\":2"));
    assert!(c.ok_with(&oli, "whoami").starts_with("oli (user, in @ops); the token expires 2"));

    let seen_by = |token| {
        ["jobs", "status 1", "why 1"].map(|line| c.ok_with(token, &format!("--json {line}"))).concat()
    };
    for (token, may_read) in [(&ann, true), (&oli, true), (&bob, false), (&viewer, false)] {
        let seen = seen_by(token);
        assert!(seen.contains("\"owner\":\"ann\"") && !seen.contains("hunter2"), "{seen}");
        assert_eq!((seen.contains("swordfish"), seen.contains("--password")), (may_read, may_read), "{seen}");
    }
    for line in ["logs {}", "logs {}.0", "scale {} 2", "cancel {}.0", "cancel {}", "retry {}"] {
        c.refuses(
            &bob,
            &line.replace("{}", "1"),
            "job 1 belongs to ann, and bob is no admin of queue \"prod.web\"",
        );
        c.refuses(&oli, &line.replace("{}", "2"), "job 2 belongs to ann");
        c.refuses(&viewer, &line.replace("{}", "1"), "has the role viewer");
    }
    c.await_counts(1, [0, 1, 0, 0, 0]);
    for (token, job) in [(&oli, 1), (&ann, 2)] {
        for line in ["logs {}", "scale {} 2", "cancel {}"] {
            c.ok_with(token, &line.replace("{}", &job.to_string()));
        }
        c.await_counts(job, [0, 0, 0, 0, 2]);
        c.refuses(&bob, &format!("retry {job}"), "belongs to ann");
        c.ok_with(token, &format!("retry {job}"));
        assert_eq!(c.json(&format!("status {job}"))["owner"], "ann");
    }
    c.ok("cancel 3");
    assert!(!c.ok("export").contains("@account"), "a trace must be one that can be replayed");
}

#[test]
fn the_cause_of_a_failure_is_hidden_with_the_command() {
    let (c, _agent) = Cluster::with_node("", "--cpu 1");
    assert_eq!(c.run("run -- swordfish").status, 127);
    let viewer = c.token("vic --role viewer");
    for line in ["status 1.0", "why 1"] {
        assert!(c.ok(line).contains("could not start: program \"swordfish\""));
        let seen = c.ok_with(&viewer, line);
        assert!(seen.contains("could not start") && !seen.contains("swordfish"), "{seen}");
    }
}

#[test]
fn a_user_s_task_waits_rather_than_run_as_the_agent_or_a_system_account() {
    let (mut c, _agent) = Cluster::with_node("", "--cpu 1");
    let owner = c.json("whoami")["name"].as_str().unwrap().to_owned();
    c.fails(&format!("token create {owner}"), 2, "is the account that runs the server");
    let names = ["no-such-account", "daemon", "nobody", "also-an-admin --role admin"];
    for name in names {
        let ran = c.run_with(&c.token(name), "submit -- touch ran");
        assert!(
            ran.status == 0 && ran.stderr.contains("no way to run as the Unix account"),
            "{}",
            ran.stderr
        );
    }
    // Nothing that a job can say gets it another account.
    let forged = json!({ "command": ["true"], "selector": { "@account": "root" } });
    assert_eq!(answer(c.call(&c.token("eve"), "POST", "/v1/jobs").json(&forged)).0, 400);
    c.start_over();
    c.ok("run -- true");
    for job in 1..=names.len() {
        assert_eq!(c.counts(job), [1, 0, 0, 0, 0]);
    }
    assert!(c.ok("why 2").contains("no way to run as the Unix account \"daemon\" on n1"));
    assert!(!c.path("ran").exists());
}

#[test]
fn tokens_are_kept_only_as_hashes_and_outlast_a_crash() {
    let mut c = Cluster::serving("");
    let [kept, first, second] =
        ["ann --expires never", "bob", "bob --expires 1h"].map(|flags| c.token(flags));
    assert_eq!(c.ok("token revoke bob"), "revoked token 4 of bob (user)\nrevoked token 5 of bob (user)\n");
    let own = ["access.json", "join.json"].map(|file| c.access(file).1);
    c.start_over();
    assert_eq!(["access.json", "join.json"].map(|file| c.access(file).1), own);
    assert_eq!(c.ok_with(&kept, "whoami"), "ann (user); the token never expires\n");
    c.refuses(&second, "jobs", "the token has been revoked");
    let listed = c.json("token list");
    let states = listed.as_array().unwrap().iter().map(|token| token["state"].as_str().unwrap());
    assert_eq!(Vec::from_iter(states), ["valid", "valid", "valid", "revoked", "revoked"]);

    let files = c.list("state/server").into_iter().map(|file| format!("state/server/{file}"));
    let stored =
        Vec::from_iter(files.chain(["daemons.log".into()]).flat_map(|file| fs::read(c.path(&file)).unwrap()));
    let shown = format!("{}{listed}{}", String::from_utf8_lossy(&stored), c.ok("audit"));
    assert!(shown.contains("token 5 of bob"));
    assert!([&kept, &first, &second, &own[0], &own[1]].iter().all(|token| !shown.contains(&token[4..])));
    let mode = |name| c.path(name).metadata().unwrap().permissions().mode() & 0o777;
    assert_eq!(["state/access.json", "state/join.json", "state/server"].map(mode), [0o600, 0o600, 0o700]);

    for (flags, cause) in [
        ("a/b", "may hold only letters"),
        ("@ops", "may hold only letters"),
        ("70000", "would be taken for a token's id"),
        ("x --expires 0", "must be more than 0"),
        ("x --expires soon", "`never`"),
        ("x --role root", "admin, user, viewer, agent, scheduler"),
        ("x --out config.toml", "config.toml: cannot be created"),
        ("a/b --out new.json", "may hold only letters"),
    ] {
        c.fails(&format!("token create {flags}"), 2, cause);
    }
    c.fails("token revoke ann bob", 1, "there is no token \"bob\"");
    assert!(c.json("token list") == listed && !c.path("new.json").exists());
}

#[test]
fn revoking_a_token_ends_its_streams_and_its_agents_links() {
    let c = Cluster::serving("");
    c.ok("token create rack-1 --role agent --out rack-1.json");
    let _agents = [c.agent("--name n1 --cpu 1 --join-file rack-1.json"), c.agent("--name n2 --cpu 1")];
    c.submit("--selector node=n2 -- sh: echo started; exec sleep 600");
    let token = c.token("ann --role admin");
    let mut stream = c.call(&token, "GET", "/v1/jobs/1/logs?follow=true").send().unwrap();
    let poll = c.call(&token, "GET", "/v1/jobs/1?wait=300");
    let poll = std::thread::spawn(|| status(poll));
    stream.read_exact(&mut [0]).unwrap();

    c.ok("token revoke ann rack-1");
    let mut rest = String::new();
    stream.read_to_string(&mut rest).unwrap();
    assert!(rest.contains("started") && !rest.contains("\"end\""), "{rest}");
    assert_eq!(poll.join().unwrap(), 401);
    c.await_node("n1", "disconnected");
    eventually("the agent says why", || {
        c.read("daemons.log").contains("refused the token (the token has been revoked)")
    });
    assert_eq!(c.counts(1), [0, 1, 0, 0, 0]);

    // It reads its file again for each attempt.
    c.ok("token create rack-1 --role agent --out new.json");
    fs::rename(c.path("new.json"), c.path("rack-1.json")).unwrap();
    c.await_node("n1", "ready");

    let brief = c.token("bob --role admin --expires 1s");
    assert_eq!(status(c.call(&brief, "GET", "/v1/jobs/1?wait=300")), 401);
}

#[test]
fn the_server_s_own_tokens_are_replaced_when_they_are_revoked() {
    let mut c = Cluster::empty();
    c.server = Some(c.daemon("serve --listen 127.0.0.1:0"));
    let old = ["access.json", "join.json"].map(|file| c.access(file).1);
    assert_eq!(c.ok("token revoke 1 2").matches(".json has a new one").count(), 2);
    assert_eq!(old.each_ref().map(|token| status(c.call(token, "GET", "/v1/whoami"))), [401, 401]);
    assert_eq!(c.ok("run -- echo joined again"), "joined again\n");

    // An old copy of the file brings nothing back.
    c.server = None;
    c.write("state/access.json", json!({ "url": "http://127.0.0.1:1", "token": old[0] }).to_string());
    c.server = Some(c.daemon("serve --listen 127.0.0.1:0 --no-agent"));
    assert_eq!(
        [&old[0], &c.access("access.json").1].map(|token| status(c.call(token, "GET", "/v1/jobs"))),
        [401, 200]
    );
}

#[test]
fn a_ticket_signs_one_browser_in() {
    let mut c = Cluster::serving("");
    let token = c.token("ann --role admin --expires 1h");
    let ticket = |c: &Cluster| answer(c.call(&token, "POST", "/v1/tickets")).1["ticket"].clone();
    let redeem = |c: &Cluster, ticket: &Value| {
        answer(c.anonymous_http("POST", "/v1/sessions").json(&json!({ "ticket": ticket })))
    };
    let sign_in = |c: &Cluster| redeem(c, &ticket(c)).1["token"].as_str().unwrap().to_owned();
    let works = |c: &Cluster, session: &str| status(c.call(session, "GET", "/v1/nodes")) == 200;

    let once = ticket(&c);
    assert!(!works(&c, once.as_str().unwrap()), "a ticket is no token");
    let (created, session) = redeem(&c, &once);
    let parent = answer(c.call(&token, "GET", "/v1/whoami")).1;
    assert_eq!((created, &session["name"], &session["expires"]), (201, &json!("ann"), &parent["expires"]));
    assert_eq!(
        [&once, &json!(token), &json!("x".repeat(2000))].map(|ticket| redeem(&c, ticket).0),
        [401, 401, 400]
    );

    let (oldest, leaving) = (session["token"].as_str().unwrap(), sign_in(&c));
    let request = json!({ "name": "ann", "role": "admin" });
    assert_eq!(
        ["/v1/tokens", "/v1/tickets"].map(|path| status(c.call(oldest, "POST", path).json(&request))),
        [403, 403]
    );
    assert_eq!([&leaving, &token].map(|token| status(c.call(token, "DELETE", "/v1/sessions"))), [204, 409]);
    c.start_over();
    assert_eq!([oldest, &leaving].map(|session| works(&c, session)), [true, false]);

    let (latest, unused) = (Vec::from_iter((0..32).map(|_| sign_in(&c))), ticket(&c));
    assert_eq!([oldest, &latest[0]].map(|session| works(&c, session)), [false, true]);
    c.ok("token revoke ann");
    assert!(!works(&c, &latest[31]) && redeem(&c, &unused).0 == 401);
    c.start_over();
    assert!(!works(&c, &latest[31]));
}

#[test]
fn the_audit_record_has_every_change_and_refusal_after_a_crash() {
    let mut c = Cluster::serving("");
    let _nodes = c.agent("--simulate 1");
    let [ann, oli] = ["ann", "oli --role admin"].map(|flags| c.token(flags));
    c.write(
        "two.toml",
        "[[job]]\ncommand = ['a']\nestimate = '1h'\n[[job]]\ncommand = ['b']\nestimate = '1h'",
    );
    for line in
        ["submit two.toml", "submit --restart always --estimate 1h -- c", "scale 3 2", "jobs", "cancel 1"]
    {
        c.ok_with(&ann, line);
    }
    c.await_counts(1, [0, 0, 0, 0, 1]);
    c.refuses(&ann, "node drain sim-0", "lacks the right to administer");
    c.refuses(&ann, "cancel 9", "there is no job 9");
    for line in ["retry 1", "node drain --force sim-0", "node resume sim-0", "reload", "token revoke ann"] {
        c.ok_with(&oli, line);
    }
    c.start_over();
    let expected = [
        "ann submit jobs 1 to 2",
        "ann submit job 3",
        "ann scale job 3 of ann to 2",
        "ann cancel job 1 of ann",
        "ann refused POST /v1/nodes/sim-0/drain",
        "oli retry job 1 of ann",
        "oli drain node sim-0, by force",
        "oli resume node sim-0",
        "oli reload config.toml",
        "oli revoke-token token 3 of ann (user)",
    ];
    assert_eq!(c.audit("")[2..], expected);
    assert_eq!(c.audit("--user ann --before 7 --limit 2"), expected[2..4]);
    assert_eq!(c.audit("--action create-token").len(), 2);
    let last = &c.json("audit --limit 1")[0];
    assert_eq!(
        [&last["number"], &last["token"], &last["address"]],
        [&json!(12), &json!(4), &json!("127.0.0.1")]
    );
}
