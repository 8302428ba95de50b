//! `ohm bench service`: starts the real server and simulated nodes as processes, and measures them over HTTP.

use std::fmt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures_util::future::try_join_all;
use maud::html;
use ohm_cellstate::require;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};

use crate::report::{self, Chart, Series, Unit};

/// Nodes have 4 CPUs and 32 GiB; tasks ask for 0.1 CPU and 500 MiB.
const TASKS_PER_NODE: u64 = 40;
/// Between two probes, so that each finds the server idle.
const PROBE_GAP: Duration = Duration::from_millis(20);
const TIMEOUT: Duration = Duration::from_secs(300);

pub struct Settings {
    /// The `ohm` binary.
    pub program: PathBuf,
    pub dir: PathBuf,
    pub nodes: u32,
    pub jobs: u32,
    pub tasks: u32,
    pub connections: u32,
    pub probes: u32,
    pub tls: bool,
}

#[derive(Debug, Serialize)]
pub struct Measured {
    /// From the first submission to the last placement on disk.
    pub placements_per_s: u64,
    pub placements: u64,
    pub seconds: f64,
    pub nodes: u32,
    pub jobs: u32,
    pub connections: u32,
    pub tls: bool,
    /// From sending a job to an idle server to reading that its placement is on disk.
    pub latency_p50_ms: Option<f64>,
    pub latency_p99_ms: Option<f64>,
    pub server_peak_memory_mib: u64,
    #[serde(skip)]
    latencies_ms: Vec<f64>,
}

impl Measured {
    fn facts(&self) -> Vec<(&'static str, String)> {
        let Self { placements_per_s, placements, seconds, nodes, jobs, connections, .. } = self;
        let kind = if self.tls { "TLS connections" } else { "connections" };
        let latency = self
            .latency_p50_ms
            .zip(self.latency_p99_ms)
            .map(|(p50, p99)| format!("p50 {p50:.2} ms, p99 {p99:.2} ms"));
        let facts = [
            ("Durable placements", Some(format!("{placements_per_s}/s: {placements} in {seconds:.3} s"))),
            ("Work", Some(format!("{jobs} jobs over {connections} {kind}, on {nodes} simulated nodes"))),
            ("Idle submit to placement", latency),
            ("Server's peak memory", Some(format!("{} MiB", self.server_peak_memory_mib))),
        ];
        facts.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
    }

    pub fn report(&self) -> String {
        let share_within =
            |(ms, rank): (&f64, u32)| (ms / 1e3, f64::from(rank) / self.latencies_ms.len() as f64);
        let body = html! {
            p { "Measured through the HTTP API of a real server, with every submission and placement synced to disk. "
                "The nodes are simulated: they join over the real protocol and start no process." }
            (report::facts(&self.facts()))
            @if !self.latencies_ms.is_empty() {
                (Chart {
                    title: "Idle submissions that had been placed",
                    x_name: "time since submission",
                    x_unit: Unit::Seconds,
                    x_marks: Vec::new(),
                    y_unit: Unit::Percent,
                    series: vec![Series::exact("", self.latencies_ms.iter().zip(1..).map(share_within))],
                })
            }
        };
        report::page("ohm bench service", body)
    }
}

impl fmt::Display for Measured {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(
            &Vec::from_iter(self.facts().iter().map(|(name, value)| format!("{name}: {value}"))).join("\n"),
        )
    }
}

pub async fn run(settings: &Settings) -> Result<Measured> {
    let Settings { nodes, jobs, tasks, connections, probes, tls, .. } = *settings;
    let placements = u64::from(jobs) * u64::from(tasks);
    let needed = (placements + u64::from(probes)).div_ceil(TASKS_PER_NODE);
    require!(needed <= nodes.into(), "--nodes", "this work needs {needed} nodes, since no task ends");

    let dir = tempfile::Builder::new()
        .prefix("ohm-bench-")
        .tempdir_in(&settings.dir)
        .context("cannot make the server's directory")?;
    let mut serve = vec!["serve", "--no-agent", "--listen", "127.0.0.1:0"];
    if tls {
        serve.extend(["--advertise", "127.0.0.1"]);
    }
    let server = start(settings, dir.path(), &serve).await?;
    let _agent = start(
        settings,
        dir.path(),
        &["agent", "--simulate", &nodes.to_string(), "--cpu", "4", "--memory", "32Gi"],
    )
    .await?;
    let read = |name| anyhow::Ok(serde_json::from_slice::<Access>(&std::fs::read(dir.path().join(name))?)?);
    // The agents' file has the address that other machines use.
    let access = Access { token: read("access.json")?.token, ..read("join.json")? };
    let pinned = access.certificate.as_ref().map(|pem| reqwest::Certificate::from_pem(pem.as_bytes()));
    let http = reqwest::Client::builder().no_proxy().tls_certs_only(pinned.transpose()?);
    let api = Api { http: http.timeout(TIMEOUT).build()?, access };

    let body = job(tasks);
    let submit_share = async |connection: u32| {
        let mut last = None;
        for _ in (connection..jobs).step_by(connections as usize) {
            last = Some(api.submit(&body).await?);
        }
        anyhow::Ok(last)
    };
    let began = Instant::now();
    let newest = try_join_all((0..connections).map(submit_share)).await?.into_iter().flatten().max();
    api.await_placement(newest.context("nothing was submitted")?).await?;
    while api.durable_placements().await? < placements {
        ensure!(began.elapsed() < TIMEOUT, "not all tasks were placed within {TIMEOUT:?}");
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
    let seconds = began.elapsed().as_secs_f64();

    let (mut latencies_ms, probe) = (Vec::new(), job(1));
    for _ in 0..probes {
        tokio::time::sleep(PROBE_GAP).await;
        let began = Instant::now();
        api.await_placement(api.submit(&probe).await?).await?;
        latencies_ms.push(began.elapsed().as_secs_f64() * 1000.0);
    }
    latencies_ms.sort_by(f64::total_cmp);
    let percentile = |percent: usize| {
        latencies_ms.get((latencies_ms.len() * percent).div_ceil(100).checked_sub(1)?).copied()
    };
    let server_peak_memory_mib = peak_memory_mib(&server)?;
    api.check_nodes(placements + u64::from(probes)).await?;
    Ok(Measured {
        placements_per_s: (placements as f64 / seconds) as u64,
        placements,
        seconds,
        nodes,
        jobs,
        connections,
        tls,
        latency_p50_ms: percentile(50),
        latency_p99_ms: percentile(99),
        server_peak_memory_mib,
        latencies_ms,
    })
}

fn job(tasks: u32) -> String {
    json!({ "command": ["/bin/true"], "count": tasks, "cpu": 0.1, "memory": "500Mi", "estimate": "1d" })
        .to_string()
}

/// Returns once the process says that it is ready. It is killed when the handle is dropped.
async fn start(settings: &Settings, dir: &Path, arguments: &[&str]) -> Result<Child> {
    let log = dir.join(format!("{}.log", arguments[0]));
    let mut command = Command::new(&settings.program);
    command
        .args(arguments)
        .arg("--json")
        .env("OHM_DIR", dir)
        .env_remove("OHM_SERVER")
        .env_remove("OHM_TOKEN");
    let mut child = command
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(std::fs::File::create(&log)?)
        .kill_on_drop(true)
        .spawn()?;
    let mut lines = BufReader::new(child.stdout.take().context("it has no output")?).lines();
    let line = tokio::time::timeout(TIMEOUT, lines.next_line()).await??;
    let is_ready = line
        .and_then(|line| serde_json::from_str::<Value>(&line).ok())
        .is_some_and(|said| said.get("error").is_none());
    ensure!(is_ready, "`ohm {}` did not start: {}", arguments[0], std::fs::read_to_string(&log)?.trim());
    Ok(child)
}

fn peak_memory_mib(process: &Child) -> Result<u64> {
    let status =
        std::fs::read_to_string(format!("/proc/{}/status", process.id().context("the server has exited")?))?;
    let kibibytes = status
        .lines()
        .find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next()?.parse::<u64>().ok());
    Ok(kibibytes.context("the kernel gives no peak memory")? / 1024)
}

#[derive(Deserialize)]
struct Access {
    url: String,
    token: String,
    certificate: Option<String>,
}

struct Api {
    http: reqwest::Client,
    access: Access,
}

impl Api {
    async fn get(&self, path: &str) -> Result<reqwest::Response> {
        Ok(self
            .http
            .get(format!("{}{path}", self.access.url))
            .bearer_auth(&self.access.token)
            .send()
            .await?
            .error_for_status()?)
    }

    async fn submit(&self, job: &str) -> Result<u64> {
        let request = self
            .http
            .post(format!("{}/v1/jobs", self.access.url))
            .bearer_auth(&self.access.token)
            .body(job.to_owned());
        request.send().await?.error_for_status()?.json::<Value>().await?["id"]
            .as_u64()
            .context("the server gave no id")
    }

    async fn await_placement(&self, job: u64) -> Result<()> {
        let status: Value = self.get(&format!("/v1/jobs/{job}?wait=120&until=placed")).await?.json().await?;
        ensure!(status["tasks"]["pending"] == 0, "job {job} was not placed");
        Ok(())
    }

    async fn durable_placements(&self) -> Result<u64> {
        let metrics = self.get("/metrics").await?.text().await?;
        let series = metrics.lines().filter(|line| line.starts_with("ohm_placements_total{"));
        Ok(series.filter_map(|line| line.rsplit(' ').next()?.parse::<u64>().ok()).sum())
    }

    /// A fast wrong answer is no result.
    async fn check_nodes(&self, expected_tasks: u64) -> Result<()> {
        let nodes: Vec<Value> = self.get("/v1/nodes").await?.json().await?;
        let tasks = || nodes.iter().filter_map(|node| node["tasks"].as_u64());
        ensure!(
            tasks().sum::<u64>() == expected_tasks,
            "the nodes have {} tasks, not {expected_tasks}",
            tasks().sum::<u64>()
        );
        ensure!(tasks().all(|tasks| tasks <= TASKS_PER_NODE), "a node is over its capacity");
        Ok(())
    }
}
