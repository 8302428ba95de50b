//! No text, however wrong, makes a parser panic. The readers of traces have tests of this kind in `bench`.

#[path = "../bench/tests/lab/mangler.rs"]
mod mangler;

use ohm_bench::scenario::{ScenarioFile, Setting, Sweep, with_settings};
use ohm_cellstate::{Archive, Bytes, Cell, JobRequest, Milli, Span, State, Time, Version, validate_jobs};

pub use self::mangler::fuzz;
use crate::config::Config;
use crate::files::{Document, Format};

fn parses<T: std::str::FromStr>(bytes: &[u8]) -> bool {
    String::from_utf8_lossy(bytes).parse::<T>().is_ok()
}

fn toml(bytes: &[u8]) -> Option<Document> {
    Document::new("fuzz", Format::Toml, bytes).ok()
}

#[test]
fn amounts_and_versions() {
    fuzz(&["1.5", "500m"], 2000, parses::<Milli>);
    fuzz(&["512Mi", "2 G", "1.5 TiB", "100"], 2000, parses::<Bytes>);
    fuzz(&["100ms", "1h 30m", "2 d", "0.5"], 2000, parses::<Span>);
    fuzz(&["1.52"], 2000, parses::<Version>);
}

#[test]
fn configurations() {
    let samples = [include_str!("../examples/cell.toml"), include_str!("../examples/schedulers/cell.toml")];
    fuzz(&samples, 1000, |bytes| {
        toml(bytes).and_then(|file| Config::parse(&file).ok()).is_some_and(|own| own.lineup.layout().is_ok())
    });
}

#[test]
fn jobs() {
    let job = r#"{"priority": 5, "deadline": "1h", "retries": 2, "stage": [
        {"name": "a", "command": ["x", "{}"], "each": ["1", "2"], "cpu": 0.5, "memory": "1Gi", "gpu": "500m", "ports": 2,
         "resources": {"licence": 1}, "time_limit": "90s", "estimate": 10, "inputs": [{"size": 1000, "nodes": ["n"]}]},
        {"name": "b", "command": ["y"], "count": 3, "after": ["a"], "max_per_node": 1, "selector": {"zone": "a"}}]}"#;
    let lineup = Config::load(None).unwrap().lineup;
    fuzz(&[job], 3000, |bytes| {
        let mut cell = Cell::open(State::default(), Time::default());
        lineup.install(&mut cell).unwrap();
        let request = Document::new("fuzz", Format::Json, bytes).and_then(|file| file.parse::<JobRequest>());
        let specs = request.and_then(|request| validate_jobs(vec![request]));
        let is_taken =
            specs.is_ok_and(|specs| cell.submit(&"ann".into(), specs, &Archive::default()).is_ok());
        cell.state().demands();
        cell.state().check_invariants().unwrap();
        is_taken
    });
}

#[test]
fn scenarios_and_their_settings() {
    let samples = [
        include_str!("../examples/scenarios/mixed.toml"),
        include_str!("../examples/scenarios/stragglers.toml"),
    ];
    fuzz(&samples, 1000, |bytes| {
        toml(bytes)
            .and_then(|file| file.parse::<ScenarioFile>().ok())
            .is_some_and(|file| file.validate().is_ok())
    });
    fuzz(&["node.cpu=4", "scheduler.threads=2", "until=10s"], 1000, |bytes| {
        let setting = String::from_utf8_lossy(bytes).parse::<Setting>();
        setting.is_ok_and(|setting| with_settings(samples[1].parse().unwrap(), &[setting]).is_ok())
    });
    fuzz(&["scheduler.service.think_job=0.1s,1s,5s"], 1000, parses::<Sweep>);
}

#[test]
fn yarn_files() {
    let property = |setting: &str| {
        let (name, value) = setting.split_once('=').unwrap();
        format!("<property><name>yarn.scheduler.capacity.{name}</name><value>{value}</value></property>\n")
    };
    let settings = "root.queues=a,b root.a.capacity=70 root.b.capacity=30 root.a.maximum-capacity=90 root.a.queues=x,y \
        root.a.x.capacity=1w root.a.y.capacity=3w root.b.user-limit-factor=1.5 root.b.minimum-user-limit-percent=25 \
        maximum-applications=100 root.b.maximum-application-lifetime=60 queue-mappings=u:ann:b";
    let capacity = format!(
        "<configuration>{}</configuration>",
        String::from_iter(settings.split_whitespace().map(property))
    );
    let fair = r#"<allocations><queue name="a"><minResources>1024 mb, 2 vcores</minResources><weight>2.5</weight>
        <maxResources>50% cpu, 50% memory</maxResources><maxRunningApps>5</maxRunningApps><queue name="x">
        <maxResources>vcores=2, memory-mb=2048</maxResources></queue></queue>
        <user name="ann"><maxRunningApps>3</maxRunningApps></user></allocations>"#;
    let file = tempfile::NamedTempFile::new().unwrap();
    fuzz(&[&capacity, fair], 2000, |bytes| {
        std::fs::write(&file, bytes).unwrap();
        crate::yarn::convert(file.path()).is_ok()
    });
}
