//! Jobs from the command line: flags and a command, or a file.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use ohm_cellstate::{
    After, Bytes, Count, Input, Invalid, JobRequest, Milli, OnDisconnect, OneOf, Profile, Restart, Span,
    Text, require, validate_jobs,
};

use super::client::Client;
use super::job_file::parse_jobs;
use crate::files::{Document, read_text};
use crate::flags::{key_value, one_of};
use crate::home::TOKEN_VARIABLE;
use crate::protocol::is_passed_by_default;

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Job")]
pub struct JobArgs {
    /// A job file: TOML, YAML or JSON
    #[arg(value_name = "FILE", help_heading = "Arguments", display_order = 0)]
    file: Option<PathBuf>,
    /// Taken only to say that `--` is missing before a command.
    #[arg(hide = true)]
    strays: Vec<String>,
    /// The program and its arguments, after `--`; no shell is involved
    #[arg(last = true, value_name = "COMMAND", help_heading = "Arguments")]
    command: Vec<String>,

    /// A name to show in lists
    #[arg(long)]
    name: Option<String>,
    /// The queue, and so the scheduler [default: default]
    #[arg(long, short)]
    queue: Option<String>,
    /// Higher goes first [default: 0]
    #[arg(long, allow_negative_numbers = true)]
    priority: Option<i32>,
    /// How many tasks; each gets OHM_TASK_INDEX [default: 1]
    #[arg(long, short = 'n', allow_negative_numbers = true)]
    count: Option<u64>,
    /// Make a task with this in place of `{}`; repeatable
    #[arg(long, value_name = "ITEM", conflicts_with = "count")]
    each: Vec<String>,
    /// Make a task for each line of a file (`-` for standard input), put in place of `{}`
    #[arg(long, value_name = "FILE", conflicts_with_all = ["count", "each"])]
    each_line: Option<PathBuf>,
    /// CPUs per task, such as 2, 0.5 or 500m [default: 1]
    #[arg(long, allow_hyphen_values = true)]
    cpu: Option<Milli>,
    /// Memory per task, such as 512Mi; a task that uses more is killed
    #[arg(long, allow_hyphen_values = true)]
    memory: Option<Bytes>,
    /// GPUs per task: a whole number, or a part of one
    #[arg(long, allow_hyphen_values = true)]
    gpu: Option<Milli>,
    /// A named count per task, such as licence=1; repeatable
    #[arg(long = "resource", alias = "resources", value_name = "NAME=COUNT", value_parser = key_value::<Count>)]
    resources: Vec<(String, Count)>,
    /// Free TCP ports per task, given in OHM_PORTS
    #[arg(long, allow_negative_numbers = true)]
    ports: Option<u32>,
    /// How often to run a failed task again [default: 0]
    #[arg(long, allow_negative_numbers = true)]
    retries: Option<u32>,
    /// Stop a task after this long, such as 90s or 1h30m
    #[arg(long, value_name = "DURATION", allow_hyphen_values = true)]
    time_limit: Option<Span>,
    /// How long a task is expected to take
    #[arg(long, value_name = "DURATION", allow_hyphen_values = true)]
    estimate: Option<Span>,
    /// When the job should have ended, from now; `weighted` gives it what it needs for that
    #[arg(long, value_name = "DURATION", allow_hyphen_values = true)]
    deadline: Option<Span>,
    /// What the tasks lean on most, so that `fuzzy` and `weighted` can choose nodes that are good at it
    #[arg(long, value_parser = one_of::<Profile>())]
    profile: Option<Profile>,
    /// Where the input lies, such as 1Gi@n-1,n-7; once for all tasks, or once for each
    #[arg(long = "input", alias = "inputs", value_name = "SIZE@NODES", value_parser = input)]
    inputs: Vec<Input>,
    /// Start only when these jobs have succeeded; `last` is your latest
    #[arg(long, value_name = "ID", value_delimiter = ',')]
    after: Vec<After>,
    /// Start all tasks together, and restart them together
    #[arg(long)]
    gang: bool,
    /// `always` makes a service [default: never]
    #[arg(long, value_parser = one_of::<Restart>())]
    restart: Option<Restart>,
    /// What a task does when its node has lost the server for `lost_after` [default: stop]
    #[arg(long, value_parser = one_of::<OnDisconnect>())]
    on_disconnect: Option<OnDisconnect>,
    /// The tasks are safe to run twice at once, so one that straggles may get a backup
    #[arg(long)]
    speculate: bool,
    /// Give each attempt its own OHM_OUTPUT_DIR; the winner's becomes DIR/INDEX
    #[arg(long, value_name = "DIR")]
    output: Option<String>,
    /// Whether a queue with `preempt` may evict the tasks [default: true]
    #[arg(long, value_name = "BOOL")]
    preemptible: Option<bool>,
    /// Run only on nodes with this label; repeat a key to accept any of its values
    #[arg(long, value_name = "KEY=VALUE", value_parser = key_value::<String>)]
    selector: Vec<(String, String)>,
    /// Also run on nodes with this taint; repeatable
    #[arg(long, value_name = "TAINT")]
    tolerate: Vec<String>,
    /// At most this many tasks on one node
    #[arg(long, value_name = "N")]
    max_per_node: Option<u32>,
    /// Where tasks run [default: here]
    #[arg(long, value_name = "DIR")]
    cwd: Option<String>,
    /// Set a variable, or pass on its value here; repeatable
    #[arg(long, value_name = "KEY[=VALUE]")]
    env: Vec<String>,
    /// Pass on the whole environment, and not only PATH, HOME, locale and time zone
    #[arg(long)]
    env_all: bool,
}

impl JobArgs {
    pub fn is_file(&self) -> bool {
        self.file.is_some()
    }

    /// Validated here too, so that a fault is reported with its file, and with no server.
    pub async fn requests(&self) -> Result<Vec<JobRequest>> {
        let usage = "give a job file, or `--` and then a command, as in `ohm run -- echo hello`";
        let (source, written) = match (&self.file, self.command.is_empty()) {
            (None, false) => (None, vec![JobRequest::default()]),
            (Some(file), true) if self.strays.is_empty() && (file.extension().is_some() || file.exists()) => {
                (Some(file.display()), parse_jobs(&Document::read(file)?)?)
            }
            _ => return Err(Invalid::new("usage", usage).into()),
        };
        let here = std::env::current_dir().context("cannot tell the current directory")?;
        let (mut flags, defaults) =
            (self.flags()?, JobRequest { env: Some(self.passed_environment()), ..JobRequest::default() });
        for after in flags.after.iter_mut().flatten().filter(|after| **after == After::Name("last".into())) {
            *after = After::Id(Client::from_environment()?.status_after("last", Span::ZERO).await?.id);
        }
        let mut requests = Vec::with_capacity(written.len());
        for job in written {
            let mut request = flags.clone();
            request.inherit(&job);
            request.inherit(&defaults);
            request.name = request.name.or(job.name);
            request.queue = request.queue.or(job.queue);
            request.priority = request.priority.or(job.priority);
            request.deadline = request.deadline.or(job.deadline);
            request.gang = request.gang.or(job.gang);
            request.after = some(request.after.into_iter().chain(job.after).flatten().collect());
            request.stage = job.stage;
            request.cwd.get_or_insert_default();
            for cwd in request
                .stage
                .iter_mut()
                .flatten()
                .map(|stage| &mut stage.cwd)
                .chain([&mut request.cwd])
                .flatten()
            {
                *cwd = absolute(&here, cwd)?;
            }
            requests.push(request);
        }
        validate_jobs(requests.clone()).map_err(|fault| match source {
            Some(file) => fault.within(file),
            None => fault,
        })?;
        Ok(requests)
    }

    fn flags(&self) -> Result<JobRequest, Invalid> {
        let flags = self.clone();
        let mut selector = BTreeMap::<String, OneOf>::new();
        for (key, value) in flags.selector {
            selector.entry(key).or_insert(OneOf(Vec::new())).0.push(Text(value));
        }
        let variable = |entry: &String| match entry.split_once('=') {
            Some((key, value)) => Ok((key.into(), Text(value.into()))),
            None => std::env::var(entry)
                .map(|value| (entry.clone(), Text(value)))
                .map_err(|error| Invalid::new(format_args!("--env {entry}"), error)),
        };
        Ok(JobRequest {
            name: flags.name.map(Text),
            queue: flags.queue,
            priority: flags.priority,
            gang: flags.gang.then_some(true),
            after: some(flags.after),
            command: some(flags.command),
            count: flags.count,
            each: flags.each_line.as_deref().map(read_lines).transpose()?.or(some(flags.each)),
            cpu: flags.cpu,
            memory: flags.memory,
            gpu: flags.gpu,
            resources: some(flags.resources).map(BTreeMap::from_iter),
            ports: flags.ports,
            retries: flags.retries,
            time_limit: flags.time_limit,
            estimate: flags.estimate,
            deadline: flags.deadline,
            profile: flags.profile,
            inputs: some(flags.inputs),
            restart: flags.restart,
            on_disconnect: flags.on_disconnect,
            speculate: flags.speculate.then_some(true),
            preemptible: flags.preemptible,
            selector: (!selector.is_empty()).then_some(selector),
            tolerate: some(flags.tolerate),
            max_per_node: flags.max_per_node,
            cwd: flags.cwd,
            output: flags.output,
            env: Some(flags.env.iter().map(variable).collect::<Result<_, _>>()?),
            ..JobRequest::default()
        })
    }

    fn passed_environment(&self) -> BTreeMap<String, Text> {
        let variables = std::env::vars_os()
            .filter_map(|(key, value)| Some((key.into_string().ok()?, Text(value.into_string().ok()?))));
        variables
            .filter(|(key, _)| is_passed_by_default(key) || self.env_all && key != TOKEN_VARIABLE)
            .collect()
    }
}

fn input(text: &str) -> Result<Input, String> {
    let (size, nodes) = text.split_once('@').ok_or("write SIZE@NODES, as in 1Gi@n-1,n-7")?;
    Ok(Input { size: size.parse()?, nodes: nodes.split(',').map(|node| node.trim().into()).collect() })
}

fn some<T>(list: Vec<T>) -> Option<Vec<T>> {
    (!list.is_empty()).then_some(list)
}

fn absolute(here: &Path, dir: &str) -> Result<String, Invalid> {
    let path: PathBuf = here.join(dir).components().collect();
    path.into_os_string()
        .into_string()
        .map_err(|path| Invalid::new("cwd", format_args!("{path:?} is not UTF-8")))
}

/// Blank lines make no task. Other lines are kept exactly, since a name may begin or end with a space.
fn read_lines(file: &Path) -> Result<Vec<String>, Invalid> {
    let lines: Vec<_> = read_text(file)?
        .split(['\n', '\r'])
        .filter(|line| !line.trim().is_empty())
        .map(String::from)
        .collect();
    require!(!lines.is_empty(), file.display(), "has no lines, so there would be no task");
    Ok(lines)
}
