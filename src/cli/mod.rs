//! The command line: what each command takes, and how its result becomes an exit status.

mod access;
mod backup;
mod bench;
mod check;
mod client;
mod export;
mod forecast;
mod help;
mod job_args;
mod job_file;
mod jobs;
mod lists;
mod logs;
mod output;
mod progress;
mod run;
mod serve;
mod sim;
mod ui;

use std::io::ErrorKind;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};
use ohm_cellstate::{Invalid, Span};
use tracing_subscriber::filter::{self, LevelFilter};
use tracing_subscriber::prelude::*;

use self::client::Client;
use self::job_args::JobArgs;
use self::output::Output;
use crate::api::{NodeAction, Problem};

const FAILED: u8 = 1;
const BAD_INPUT: u8 = 2;

#[derive(Parser)]
#[command(name = "ohm", version, about = "A shared-state cluster scheduler", max_term_width = 110)]
struct Cli {
    /// Print one JSON document on standard output
    #[arg(long, global = true, display_order = 1000)]
    json: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Args)]
struct Target {
    /// A job (7, or `last` for your latest), a stage (7.map) or a task (7.3, 7.map.3); on Kubernetes also NAMESPACE/POD
    #[arg(value_name = "ID")]
    id: String,
}

#[derive(clap::Args)]
struct Targets {
    /// Jobs (7, or `last` for your latest), stages (7.map) or tasks (7.3, 7.map.3)
    #[arg(value_name = "ID", required = true)]
    ids: Vec<String>,
}

#[derive(clap::Args)]
struct Nodes {
    #[arg(value_name = "NAME", required = true)]
    names: Vec<String>,
}

#[derive(Subcommand)]
enum Command {
    /// Submit jobs, show their output and progress, and wait for them
    Run(run::RunArgs),
    /// Submit jobs and print their ids
    Submit {
        /// A repeat with the same key gives the same ids, and submits nothing
        #[arg(long, value_name = "KEY")]
        idempotency_key: Option<String>,
        /// Submit nothing; say when and where each job would start
        #[arg(long, conflicts_with = "idempotency_key")]
        dry_run: bool,
        #[command(flatten)]
        job: JobArgs,
    },
    /// Wait until jobs or tasks have finished; fail if one did
    Wait {
        #[command(flatten)]
        targets: Targets,
        /// Give up after this long
        #[arg(long, value_name = "DURATION")]
        timeout: Option<Span>,
    },
    /// Show the state of a job or task
    Status(Target),
    /// Show the output of a job or task
    Logs(logs::LogArgs),
    /// Say why tasks wait and when they should start, or why they failed or were cancelled
    Why(Target),
    /// Cancel jobs or tasks, and stop what runs of them
    Cancel(Targets),
    /// Run failed and cancelled tasks again, and revive what depended on them
    Retry(Target),
    /// Change a service's number of tasks
    Scale {
        #[command(flatten)]
        target: Target,
        #[arg(value_name = "N")]
        count: u32,
    },
    /// List jobs, the newest last
    Jobs(lists::JobFilter),
    /// List nodes
    Nodes {
        /// Group them by their hardware, and score each group for each profile
        #[arg(long)]
        clusters: bool,
    },
    /// Show the queue tree, with what each queue is due, uses and wants
    Queues,
    /// List schedulers, with what they have done since the server started
    Schedulers,
    /// Show which scheduler lost races to which, why, and on which nodes
    Conflicts {
        #[arg(long, value_name = "DURATION", default_value = "15m")]
        since: Span,
    },
    /// Print a link that opens the web page, signed in as you
    Ui,
    /// Cordon, drain, resume or remove a node
    #[command(subcommand)]
    Node(NodeCommand),
    /// Run the server, with an agent for this machine, or as a Kubernetes scheduler
    Serve(serve::ServeArgs),
    /// Make the server read its configuration again; a bad file leaves the old one in force
    Reload,
    /// Run a node
    Agent(serve::AgentArgs),
    /// Create, list and revoke tokens for users, agents and schedulers
    #[command(subcommand)]
    Token(access::TokenCommand),
    /// Store a server's address, certificate and token, for all later commands
    Login(access::LoginArgs),
    /// Show whose token is in use, its role and its groups
    Whoami,
    /// Show who changed what, the newest last
    Audit(crate::api::AuditQuery),
    /// Copy the server's state to a file, while it runs
    Backup(backup::BackupArgs),
    /// Put a backup in place in OHM_DIR, while no server runs there
    Restore(backup::RestoreArgs),
    /// Validate a configuration, a job file or a scenario
    Check { file: PathBuf },
    /// Convert another scheduler's configuration
    #[command(subcommand)]
    Import(ImportCommand),
    /// Print the server's history as a trace, for `ohm sim --trace`
    Export {
        #[arg(long, value_name = "DURATION", default_value = "7d")]
        since: Span,
    },
    /// Simulate scenarios or replay a trace, with the real schedulers in virtual time
    Sim(sim::SimArgs),
    /// Measure ohm on this machine
    #[command(subcommand)]
    Bench(bench::BenchCommand),
    /// Print a script that makes a shell complete ohm's commands and flags
    Completions { shell: clap_complete::Shell },
    /// Check a command line and do nothing, for the tests of examples
    #[command(hide = true)]
    Parse {
        #[arg(last = true)]
        words: Vec<String>,
    },
    /// Started by an agent, to run its tasks
    #[command(hide = true)]
    Keeper {
        dir: PathBuf,
        #[arg(long)]
        owner: Option<i32>,
    },
}

#[derive(Subcommand)]
enum ImportCommand {
    /// Print a capacity-scheduler.xml or a fair-scheduler.xml as TOML, with a list of what could not be carried over
    Yarn { file: PathBuf },
}

#[derive(Subcommand)]
enum NodeCommand {
    /// Place no new work on a node
    Cordon(Nodes),
    /// Cordon a node, move its services away, and let its other tasks finish
    Drain {
        #[command(flatten)]
        nodes: Nodes,
        /// Stop the other tasks too; they run again elsewhere, and spend no retry
        #[arg(long)]
        force: bool,
    },
    /// Undo a cordon or a drain
    Resume(Nodes),
    /// Declare a node gone, so that its tasks run elsewhere at once
    Remove(Nodes),
}

pub fn main() -> ExitCode {
    let Cli { json, command } = Cli::try_parse().unwrap_or_else(|usage| {
        let json = usage.use_stderr()
            && std::env::args_os().take_while(|word| word != "--").any(|word| word == "--json");
        Output { json }
            .print_error(usage.to_string().lines().next().unwrap_or_default().trim_start_matches("error: "));
        help::with_examples(usage).exit()
    });
    let output = Output { json };
    let is_daemon = matches!(command, Command::Serve(_) | Command::Agent(_) | Command::Keeper { .. });
    let level = if is_daemon { tracing::Level::INFO } else { tracing::Level::ERROR };
    // Left on, a log line that cannot be written, as on a full disk, would panic.
    tracing_subscriber::fmt()
        .log_internal_errors(false)
        .with_writer(std::io::stderr)
        .with_target(false)
        .with_max_level(level)
        .finish()
        // It logs every failed call, which floods an outage. What matters is logged where it is handled.
        .with(filter::Targets::new().with_default(level).with_target("kube_client", LevelFilter::OFF))
        .init();
    start(command, output).unwrap_or_else(|error| {
        // Whoever read the output has seen enough, as with `| head`. A shell shows the same for any program.
        if error.downcast_ref::<std::io::Error>().is_some_and(|error| error.kind() == ErrorKind::BrokenPipe) {
            return ExitCode::from(128 + libc::SIGPIPE as u8);
        }
        output::note(format_args!("error: {error:#}"));
        output.print_error(&format!("{error:#}"));
        let is_bad_input = error.is::<Invalid>()
            || error.downcast_ref::<Problem>().is_some_and(|problem| matches!(problem.status, 400 | 413));
        ExitCode::from(if is_bad_input { BAD_INPUT } else { FAILED })
    })
}

fn start(command: Command, output: Output) -> Result<ExitCode> {
    let mut runtime = match &command {
        // It must take over its signals before any thread exists.
        Command::Keeper { dir, owner } => {
            return crate::agent::keeper::run(dir, *owner).map(|()| ExitCode::SUCCESS);
        }
        Command::Serve(_) => tokio::runtime::Builder::new_multi_thread(),
        _ => tokio::runtime::Builder::new_current_thread(),
    };
    let runtime = runtime.enable_all().build()?;
    let result = runtime.block_on(execute(command, output));
    runtime.shutdown_background();
    result
}

async fn execute(command: Command, output: Output) -> Result<ExitCode> {
    let client = Client::from_environment;
    match command {
        Command::Run(args) => return run::run(args, output).await,
        Command::Wait { targets, timeout } => {
            return jobs::wait(&client()?, &targets.ids, timeout, output).await;
        }
        Command::Logs(args) => return logs::show(&client()?, args, output).await,
        Command::Submit { dry_run: true, job, .. } => {
            let requests = job.requests().await?;
            forecast::dry_run(&client()?, requests, output).await
        }
        Command::Submit { idempotency_key, job, .. } => {
            let requests = job.requests().await?;
            jobs::submit(&client()?, requests, idempotency_key, output).await
        }
        Command::Status(target) => jobs::status(&client()?, &target.id, output).await,
        Command::Why(target) => jobs::why(&client()?, &target.id, output).await,
        Command::Cancel(targets) => jobs::cancel(&client()?, &targets.ids, output).await,
        Command::Retry(target) => jobs::retry(&client()?, &target.id, output).await,
        Command::Scale { target, count } => jobs::scale(&client()?, &target.id, count, output).await,
        Command::Jobs(filter) => lists::jobs(&client()?, filter, output).await,
        Command::Nodes { clusters: false } => lists::nodes(&client()?, output).await,
        Command::Nodes { clusters: true } => lists::clusters(&client()?, output).await,
        Command::Queues => lists::queues(&client()?, output).await,
        Command::Schedulers => lists::schedulers(&client()?, output).await,
        Command::Conflicts { since } => lists::conflicts(&client()?, since, output).await,
        Command::Ui => ui::print_link(&client()?, output).await,
        Command::Node(command) => {
            let (action, nodes, force) = match command {
                NodeCommand::Cordon(nodes) => (NodeAction::Cordon, nodes, false),
                NodeCommand::Drain { nodes, force } => (NodeAction::Drain, nodes, force),
                NodeCommand::Resume(nodes) => (NodeAction::Resume, nodes, false),
                NodeCommand::Remove(nodes) => (NodeAction::Remove, nodes, false),
            };
            lists::act_on_nodes(&client()?, &nodes.names, action, force, output).await
        }
        Command::Serve(args) => serve::serve(args, output).await,
        Command::Reload => lists::reload(&client()?, output).await,
        Command::Agent(args) => serve::agent(args, output).await,
        Command::Token(command) => access::token(&client()?, command, output).await,
        Command::Login(args) => access::login(args, output).await,
        Command::Whoami => access::whoami(&client()?, output).await,
        Command::Audit(query) => access::audit(&client()?, query, output).await,
        Command::Backup(args) => backup::backup(&client()?, args, output).await,
        Command::Restore(args) => backup::restore(args, output),
        Command::Check { file } => check::check(&file, output),
        Command::Import(ImportCommand::Yarn { file }) => check::import_yarn(&file, output),
        Command::Export { since } => export::export(&client()?, since, output).await,
        Command::Sim(args) => sim::simulate(args, output),
        Command::Bench(command) => bench::run(command, output).await,
        Command::Completions { shell } => help::completions(shell, output),
        Command::Parse { words } => Ok(_ = Cli::parse_from(["ohm".into()].into_iter().chain(words))),
        Command::Keeper { .. } => unreachable!("it runs without a runtime"),
    }?;
    Ok(ExitCode::SUCCESS)
}
