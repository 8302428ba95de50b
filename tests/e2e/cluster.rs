//! A state directory, and the processes that a test starts on it.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal};
use serde_json::Value;
use tempfile::TempDir;

const PATIENCE: Duration = Duration::from_secs(60);

pub struct Cluster {
    dir: TempDir,
    pub server: Option<Process>,
}

/// Killed when it is dropped.
pub struct Process(pub Child);

pub struct Ran {
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

pub fn eventually(what: &str, mut has_happened: impl FnMut() -> bool) {
    let began = Instant::now();
    while !has_happened() {
        assert!(began.elapsed() < PATIENCE, "this never happened: {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

pub fn signal(pid: i32, signal: Signal) {
    rustix::process::kill_process(Pid::from_raw(pid).unwrap(), signal).unwrap();
}

pub fn is_alive(pid: i32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

/// Of those that start with `prefix`.
pub fn sum_of_series(metrics: &str, prefix: &str) -> f64 {
    let value = |line: &str| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap();
    metrics.lines().filter(|line| line.starts_with(prefix)).map(value).sum()
}

impl Process {
    pub fn signal(&self, number: Signal) {
        signal(self.0.id() as i32, number);
    }

    pub fn exit_status(&mut self) -> Option<i32> {
        eventually("the process exits", || self.0.try_wait().unwrap().is_some());
        self.0.wait().unwrap().code()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

impl Cluster {
    /// No server has been set up. Commands run in the directory, so tests and tasks share plain file names.
    pub fn empty() -> Self {
        Self { dir: tempfile::tempdir().unwrap(), server: None }
    }

    /// A server without nodes.
    pub fn serving(config: &str) -> Self {
        let mut cluster = Self::empty();
        cluster.write("config.toml", config);
        cluster.start_server();
        cluster
    }

    /// A server, and a node `n1` with these flags.
    pub fn with_node(config: &str, flags: &str) -> (Self, Process) {
        let cluster = Self::serving(config);
        let agent = cluster.agent(&format!("--name n1 {flags}"));
        (cluster, agent)
    }

    pub fn start_server(&mut self) {
        self.server = Some(self.daemon("serve --no-agent --config config.toml --listen 127.0.0.1:0"));
    }

    /// `kill -9`, then a new start.
    pub fn start_over(&mut self) {
        self.server = None;
        self.start_server();
    }

    pub fn agent(&self, flags: &str) -> Process {
        self.daemon(&format!("agent {flags}"))
    }

    /// Returns once it says that it is ready.
    pub fn daemon(&self, line: &str) -> Process {
        let log = File::options().create(true).append(true).open(self.path("daemons.log")).unwrap();
        let mut process = Process(
            self.command(&format!("--json {line}")).stdout(Stdio::piped()).stderr(log).spawn().unwrap(),
        );
        let mut said = String::new();
        BufReader::new(process.0.stdout.take().unwrap()).read_line(&mut said).unwrap();
        assert!(!said.is_empty() && !said.contains("\"error\""), "{line}: {said}");
        process
    }

    /// The line is split at spaces, but what follows ` -- sh: ` is one script.
    pub fn command(&self, line: &str) -> Command {
        let (flags, script) =
            line.split_once(" -- sh: ").map_or((line, None), |(flags, script)| (flags, Some(script)));
        let mut command = Command::new(env!("CARGO_BIN_EXE_ohm"));
        command
            .args(flags.split_whitespace())
            .args(script.into_iter().flat_map(|script| ["--", "sh", "-c", script]));
        command
            .current_dir(self.dir.path())
            .env("OHM_DIR", self.path("state"))
            .env("TMPDIR", self.dir.path());
        command
            .env_remove("OHM_SERVER")
            .env_remove("OHM_TOKEN")
            .env_remove("CUDA_VISIBLE_DEVICES")
            .stdin(Stdio::null());
        command
    }

    /// Its output goes to the files `out` and `err`.
    pub fn background(&self, line: &str) -> Process {
        let [out, err] = ["out", "err"].map(|name| File::create(self.path(name)).unwrap());
        Process(self.command(line).stdout(out).stderr(err).spawn().unwrap())
    }

    pub fn run(&self, line: &str) -> Ran {
        self.finish(&mut self.command(line))
    }

    pub fn finish(&self, command: &mut Command) -> Ran {
        let [out, err] = [(); 2].map(|()| tempfile::NamedTempFile::new_in(self.dir.path()).unwrap());
        let status =
            Process(command.stdout(out.reopen().unwrap()).stderr(err.reopen().unwrap()).spawn().unwrap())
                .exit_status();
        let [stdout, stderr] =
            [out, err].map(|file| String::from_utf8_lossy(&fs::read(file).unwrap()).into_owned());
        Ran { status: status.unwrap(), stdout, stderr }
    }

    pub fn ok(&self, line: &str) -> String {
        let ran = self.run(line);
        assert_eq!(ran.status, 0, "{line}: {}{}", ran.stdout, ran.stderr);
        ran.stdout
    }

    /// Checks the exit status, and that the message holds `cause`.
    pub fn fails(&self, line: &str, status: i32, cause: &str) {
        let ran = self.run(line);
        assert!(
            ran.status == status && ran.stderr.contains(cause),
            "{line}: status {}: {}",
            ran.status,
            ran.stderr
        );
    }

    pub fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.ok(&format!("--json {line}"))).unwrap()
    }

    pub fn submit(&self, line: &str) -> u64 {
        self.ok(&format!("submit {line}")).lines().next().unwrap().parse().unwrap()
    }

    /// Pending, running, succeeded, failed and cancelled.
    pub fn counts(&self, job: impl std::fmt::Display) -> [u64; 5] {
        let tasks = &self.json(&format!("status {job}"))["tasks"];
        ["pending", "running", "succeeded", "failed", "cancelled"].map(|state| tasks[state].as_u64().unwrap())
    }

    pub fn await_counts(&self, job: u64, counts: [u64; 5]) {
        eventually(&format!("job {job} has {counts:?}"), || self.counts(job) == counts);
    }

    pub fn await_node(&self, name: &str, state: &str) {
        let is_so = |node: &Value| node["name"] == name && node["state"] == state;
        eventually(&format!("{name} is {state}"), || {
            self.json("nodes").as_array().unwrap().iter().any(is_so)
        });
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path(name), contents).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    /// The names in a directory, in order, hidden ones too.
    pub fn list(&self, dir: &str) -> Vec<String> {
        let names = fs::read_dir(self.path(dir))
            .unwrap()
            .map(|entry| entry.unwrap().file_name().into_string().unwrap());
        Vec::from_iter(BTreeSet::from_iter(names))
    }

    /// Waits until a file has so many lines.
    pub fn lines(&self, name: &str, count: usize) -> Vec<String> {
        eventually(&format!("{name} has {count} lines"), || self.read(name).matches('\n').count() >= count);
        self.read(name).lines().map(String::from).collect()
    }

    pub fn pids(&self, name: &str, count: usize) -> Vec<i32> {
        self.lines(name, count).iter().map(|pid| pid.parse().unwrap()).collect()
    }

    /// The keepers that run on this cluster's directory.
    pub fn keepers(&self) -> Vec<i32> {
        let prefix = format!("ohm\0keeper\0{}/", self.dir.path().display());
        let is_keeper = |entry: &Path| {
            fs::read(entry.join("cmdline")).is_ok_and(|line| line.starts_with(prefix.as_bytes()))
        };
        let entries = fs::read_dir("/proc").unwrap().flatten().filter(|entry| is_keeper(&entry.path()));
        entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
    }

    /// From `access.json` or `join.json`.
    pub fn access(&self, file: &str) -> (String, String) {
        let access: Value = serde_json::from_str(&self.read(&format!("state/{file}"))).unwrap();
        (access["url"].as_str().unwrap().into(), access["token"].as_str().unwrap().into())
    }

    pub fn http(&self, method: &str, path: &str) -> reqwest::blocking::RequestBuilder {
        self.anonymous_http(method, path).bearer_auth(self.access("access.json").1)
    }

    pub fn anonymous_http(&self, method: &str, path: &str) -> reqwest::blocking::RequestBuilder {
        let client = http_client();
        client.request(method.parse().unwrap(), self.access("access.json").0 + path)
    }

    pub fn metrics(&self) -> String {
        self.anonymous_http("GET", "/metrics").send().unwrap().text().unwrap()
    }

    pub fn metric(&self, prefix: &str) -> f64 {
        sum_of_series(&self.metrics(), prefix)
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.read("daemons.log"));
        }
        self.server = None;
        // They stop their tasks, and exit.
        for keeper in self.keepers().into_iter().filter_map(Pid::from_raw) {
            [Signal::TERM, Signal::CONT]
                .into_iter()
                .for_each(|signal| _ = rustix::process::kill_process(keeper, signal));
        }
    }
}

#[expect(deprecated, reason = "the provider that ohm uses")]
pub fn http_client() -> reqwest::blocking::Client {
    _ = rustls::crypto::ring::default_provider().install_default();
    reqwest::blocking::Client::builder().no_proxy().tls_certs_only([]).build().unwrap()
}
