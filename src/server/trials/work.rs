//! Random configurations, nodes and jobs. Every job fits on the first two nodes, which never leave for good.

use ohm_cellstate::{Amounts, Bytes, JobId, JobSpec, Milli, NodeSpec, Span, validate_jobs};
use serde_json::{Value, json};

use super::dice::Dice;
use crate::config::Config;
use crate::files::{Document, Format};

pub const LASTING_NODES: usize = 2;
pub const CAPPED_QUEUE: &str = "capped";
pub const CAP: Milli = Milli(4000);
const QUEUES: [&str; 4] = ["team.red", "team.blue", "other", CAPPED_QUEUE];
const POLICIES: [&str; 6] = ["fifo", "fair", "capacity", "weighted", "fuzzy", "flow"];
const GIB: i64 = 1 << 30;

pub fn config(dice: &mut Dice) -> Config {
    let mut schedulers = Vec::from_iter((0..dice.roll(1..=4)).map(|number| {
        json!({
            "name": format!("s{number}"),
            "policy": dice.pick(&POLICIES),
            "queues": [],
            "threads": dice.pick(&[1, 1, 2]),
            "placement": dice.pick(&["pack", "spread", "random", "score"]),
            "detection": dice.pick(&["fine", "fine", "coarse"]),
            "commit": dice.pick(&["incremental", "incremental", "all-or-nothing"]),
            "avoid_conflicts": dice.chance(80),
        })
    }));
    for queue in QUEUES {
        let at = dice.index(schedulers.len());
        schedulers[at]["queues"].as_array_mut().unwrap().push(queue.into());
    }
    schedulers.retain(|scheduler| scheduler["queues"] != json!([]));
    let queues = QUEUES.map(|name| {
        let mut queue = json!({
            "name": name,
            "weight": dice.roll(1..=3),
            "preempt": dice.chance(50),
            "min_run_time": dice.pick(&["0s", "1s"]),
        });
        maybe(&mut queue, dice.chance(30), "guarantee", "20%".into());
        maybe(&mut queue, dice.chance(15), "max_running_jobs", 2.into());
        maybe(&mut queue, name == CAPPED_QUEUE, "limit", json!({ "cpu": CAP.0 / 1000 }));
        queue
    });
    let file = json!({
        "lost_after": dice.pick(&["4s", "8s", "20s"]),
        "kill_grace": dice.pick(&["100ms", "2s"]),
        "scheduler": schedulers,
        "queue": queues,
        "speculation": { "enabled": dice.chance(90), "set_aside": "10s" },
    });
    Config::parse(&Document::new("trial", Format::Json, file.to_string().as_bytes()).unwrap()).unwrap()
}

fn maybe(table: &mut Value, is_wanted: bool, key: &str, value: Value) {
    if is_wanted {
        table[key] = value;
    }
}

pub fn node(number: usize, dice: &mut Dice) -> NodeSpec {
    let is_lasting = number < LASTING_NODES;
    let mut capacity = Amounts::default();
    capacity.cpu = Milli::whole(dice.roll(if is_lasting { 4..=8 } else { 1..=8 }).into());
    capacity.memory = Bytes(GIB * i64::from(dice.roll(if is_lasting { 4..=8 } else { 1..=8 })));
    capacity.gpu = Milli::whole(if is_lasting { 2 } else { dice.pick(&[0, 0, 1]) });
    let mut spec = NodeSpec::new(&format!("n{number}"), capacity);
    (spec.identity, spec.rack) = (number as u64 + 1, Some(format!("r{}", number % 2).into()));
    spec.speeds.cpu = dice.pick(&[spec.speeds.cpu, Milli(2000)]);
    spec
}

/// What a task's command says of it, and no scheduler reads.
#[derive(Clone, Copy)]
pub struct Nature {
    pub duration: Span,
    /// The stage's first task fails until it has had this many attempts.
    pub failures: u32,
}

impl Nature {
    pub fn of(command: &[String]) -> Self {
        Self { duration: Span(command[1].parse().unwrap()), failures: command[2].parse().unwrap() }
    }
}

pub struct Order {
    pub specs: Vec<JobSpec>,
    pub is_service: bool,
    /// It has a task that fails more often than it may, or comes after another job.
    pub may_fail: bool,
}

pub fn job(dice: &mut Dice, earlier: Option<JobId>) -> Order {
    let (is_gang, is_service) = dice.pick(&[
        (true, false),
        (false, true),
        (false, false),
        (false, false),
        (false, false),
        (false, false),
    ]);
    let stages = if is_service || dice.chance(70) { 1 } else { 2 };
    let mut may_fail = false;
    let stages = Vec::from_iter((0..stages).map(|number| {
        let is_brief = !is_gang && !is_service && dice.chance(25);
        let duration = if is_brief { dice.span(5.0, 60.0) } else { dice.span(300.0, 12_000.0) };
        let (failures, retries) = (dice.pick(&[0, 0, 0, 0, 1, 2]), dice.roll(0..=3));
        may_fail |= failures > retries || is_gang && failures > 0;
        let mut stage = json!({
            "name": format!("s{number}"),
            "command": ["work", duration.0.to_string(), failures.to_string()],
            "count": dice.roll(if is_gang || is_service { 1..=2 } else if is_brief { 10..=60 } else { 1..=10 }),
            "cpu": if is_gang { 1.0 } else { dice.pick(&[0.5, 1.0, 1.0, 2.0, 4.0]) },
            "memory": GIB / 2 * i64::from(dice.roll(if is_gang { 1..=2 } else { 1..=4 })),
        });
        let (is_batch, speculates) = (!is_service, !is_gang && !is_service && dice.chance(40));
        maybe(&mut stage, is_batch, "retries", retries.into());
        maybe(&mut stage, is_service, "restart", "always".into());
        maybe(&mut stage, speculates, "speculate", true.into());
        maybe(&mut stage, is_batch && dice.chance(30), "output", format!("out{number}").into());
        maybe(&mut stage, is_batch && !speculates && dice.chance(10), "on_disconnect", "keep".into());
        maybe(&mut stage, is_batch && dice.chance(30), "estimate", duration.as_secs_f64().into());
        maybe(&mut stage, is_batch && dice.chance(20), "time_limit", "10m".into());
        maybe(&mut stage, dice.chance(15), "gpu", dice.pick(&[0.5, 1.0]).into());
        maybe(&mut stage, dice.chance(10), "max_per_node", 1.into());
        maybe(&mut stage, dice.chance(10), "preemptible", false.into());
        maybe(&mut stage, dice.chance(10), "profile", "cpu".into());
        maybe(&mut stage, dice.chance(15), "inputs", json!([{ "size": "100Mi", "nodes": ["n2"] }]));
        maybe(&mut stage, number > 0 && !is_gang && dice.chance(70), "after", json!(["s0"]));
        stage
    }));
    let mut job = json!({ "queue": dice.pick(&QUEUES), "priority": dice.roll(0..=2), "gang": is_gang, "stage": stages });
    let parent = earlier.filter(|_| dice.chance(15));
    maybe(&mut job, parent.is_some(), "after", json!([parent]));
    maybe(&mut job, dice.chance(30), "name", "nightly".into());
    let specs = validate_jobs(vec![serde_json::from_str(&job.to_string()).unwrap()]);
    Order {
        specs: specs.unwrap_or_else(|fault| panic!("{fault}: {job}")),
        is_service,
        may_fail: may_fail || parent.is_some(),
    }
}
