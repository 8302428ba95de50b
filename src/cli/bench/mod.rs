//! `ohm bench`.

mod cluster;
mod flow;
mod pack;

use std::path::PathBuf;

use anyhow::Result;
use clap::value_parser;
use ohm_bench::report::Table;
use ohm_bench::study::Selection;
use ohm_bench::{commit, conflicts, policies, service, speculation};
use ohm_cellstate::Span;
use ohm_cellstate::limits::{MAX_NODES, MAX_SCHEDULERS};

use super::output::{Output, titled_tables};
use super::sim::{Page, advance, progress_bar};

#[derive(clap::Subcommand)]
pub enum BenchCommand {
    /// Placements per second in memory, on a cell that is kept 80% full of mixed shapes
    Commit {
        #[arg(long, default_value_t = 10_000, value_parser = value_parser!(u32).range(10..=MAX_NODES as i64))]
        nodes: u32,
        /// Scheduler threads; they also do all the submitting and ending
        #[arg(long, default_value_t = 2, value_parser = value_parser!(u16).range(1..=MAX_SCHEDULERS as i64))]
        threads: u16,
        /// How long to measure, after the cell has been filled and turned over once
        #[arg(long, default_value = "2s")]
        duration: Span,
        #[arg(long, default_value_t = 1)]
        seed: u64,
    },
    /// Cluster the rows of a file as nodes are clustered by their hardware, and time it
    Cluster(cluster::Args),
    /// Conflict rates: ohm, plain Omega and the other architectures in the simulator, and real threads racing
    Conflicts {
        /// Simulated figures are means over so many
        #[arg(long, default_value_t = 3, value_parser = value_parser!(u64).range(1..=100))]
        seeds: u64,
        /// Simulate only this long, for a quick look
        #[arg(long, value_name = "DURATION")]
        until: Option<Span>,
        /// How long real threads race in each setting
        #[arg(long, default_value = "500ms")]
        duration: Span,
        /// Also write a self-contained HTML report, with plots
        #[arg(long, value_name = "FILE")]
        report: Option<PathBuf>,
    },
    /// Solve a DIMACS file with the flow policy's solver, cold and in warm rounds
    Flow(flow::Args),
    /// How much of a cell's GPUs can be given out: the openb packing test
    Pack(pack::Args),
    /// Every policy on the same work in the simulator, sharing beside static partitions, and each policy's speed
    Policies {
        /// A directory with public traces; without it only generated work runs
        #[arg(long, value_name = "DIR")]
        traces: Option<PathBuf>,
        /// Run only these, such as mixed,locality,partitions,speed,race
        #[arg(long, value_name = "NAMES", value_delimiter = ',')]
        only: Vec<String>,
        /// Simulated figures are means over so many
        #[arg(long, default_value_t = 3, value_parser = value_parser!(u64).range(1..=100))]
        seeds: u64,
        /// Measure speed with so many times 1,000 queues, 10,000 nodes and 100,000 waiting jobs
        #[arg(long, default_value_t = 1, value_parser = value_parser!(u32).range(1..=20))]
        scale: u32,
        /// How long to measure each speed
        #[arg(long, default_value = "1s")]
        duration: Span,
        /// Also write a self-contained HTML report, with plots
        #[arg(long, value_name = "FILE")]
        report: Option<PathBuf>,
    },
    /// Durable placements per second and idle latency, through a real server and simulated nodes
    Service {
        /// Each holds 40 tasks
        #[arg(long, default_value_t = 500, value_parser = value_parser!(u32).range(1..=MAX_NODES as i64))]
        nodes: u32,
        #[arg(long, default_value_t = 100, value_parser = value_parser!(u32).range(1..))]
        jobs: u32,
        /// Tasks per job
        #[arg(long, default_value_t = 100, value_parser = value_parser!(u32).range(1..))]
        tasks: u32,
        #[arg(long, default_value_t = 16, value_parser = value_parser!(u32).range(1..=500))]
        connections: u32,
        /// One-task jobs that are then submitted one at a time, for the latency
        #[arg(long, default_value_t = 100)]
        probes: u32,
        /// Clients and nodes speak TLS, as they would from other machines
        #[arg(long)]
        tls: bool,
        /// Where the server keeps its state meanwhile; the figures are those of this disk
        #[arg(long, default_value = ".")]
        dir: PathBuf,
        /// Also write a self-contained HTML report
        #[arg(long, value_name = "FILE")]
        report: Option<PathBuf>,
    },
    /// Backups by ohm, Hadoop, Spark, LATE, MCP and FlexSlot's detector in the simulator, and the time of a pass
    Speculation {
        /// A directory with public traces; without it only generated work runs
        #[arg(long, value_name = "DIR")]
        traces: Option<PathBuf>,
        /// Run only these, such as generated,stragglers,rumen,sound,silent,pass
        #[arg(long, value_name = "NAMES", value_delimiter = ',')]
        only: Vec<String>,
        /// Simulated figures are means over so many
        #[arg(long, default_value_t = 10, value_parser = value_parser!(u64).range(1..=100))]
        seeds: u64,
        /// Time passes over so many running tasks
        #[arg(long, default_value_t = 100_000, value_parser = value_parser!(u32).range(100..=10_000_000))]
        tasks: u32,
        /// How many passes to time, a second apart, for each size of job
        #[arg(long, default_value_t = 10, value_parser = value_parser!(u32).range(1..=100))]
        passes: u32,
        /// Also write a self-contained HTML report, with plots
        #[arg(long, value_name = "FILE")]
        report: Option<PathBuf>,
    },
}

fn with_notes(tables: Vec<(String, Table)>, notes: Vec<String>) -> String {
    format!("{}\n\n{}", titled_tables(tables), notes.join("\n")).trim_end().into()
}

pub async fn run(command: BenchCommand, output: Output) -> Result<()> {
    match command {
        BenchCommand::Commit { nodes, threads, duration, seed } => output.print(
            &commit::run(commit::Settings {
                nodes,
                threads,
                duration: duration.into(),
                seed,
                fullness_percent: 80,
                is_plain_omega: false,
            })?,
            ToString::to_string,
        ),
        BenchCommand::Cluster(args) => cluster::run(&args, output),
        BenchCommand::Conflicts { seeds, until, duration, report } => {
            let (settings, page) =
                (conflicts::Settings { seeds, until, race: duration.into() }, Page::create(report, &[])?);
            let bar = progress_bar(settings.steps(), "racing and simulating")?;
            let findings = conflicts::run(&settings, &advance(&bar))?;
            bar.finish_and_clear();
            page.write(|| findings.report())?;
            output.print(&findings.document(), |_| titled_tables(findings.tables()))
        }
        BenchCommand::Flow(args) => flow::run(args, output),
        BenchCommand::Pack(args) => pack::run(args, output),
        BenchCommand::Policies { traces, only, seeds, scale, duration, report } => {
            let page = Page::create(report, &[])?;
            let settings = policies::Settings {
                selection: Selection { traces, only, seeds },
                scale,
                duration: duration.into(),
            };
            let bar = progress_bar(settings.steps(), "timing and simulating")?;
            let findings = policies::run(&settings, &advance(&bar))?;
            bar.finish_and_clear();
            page.write(|| findings.report())?;
            output.print(&findings.document(), |_| with_notes(findings.tables(), findings.notes()))
        }
        BenchCommand::Speculation { traces, only, seeds, tasks, passes, report } => {
            let page = Page::create(report, &[])?;
            let settings =
                speculation::Settings { selection: Selection { traces, only, seeds }, tasks, passes };
            let bar = progress_bar(settings.steps(), "timing and simulating")?;
            let findings = speculation::run(&settings, &advance(&bar))?;
            bar.finish_and_clear();
            page.write(|| findings.report())?;
            output.print(&findings.document(), |_| with_notes(findings.tables(), findings.notes()))
        }
        BenchCommand::Service { nodes, jobs, tasks, connections, probes, tls, dir, report } => {
            let (program, page) = (std::env::current_exe()?, Page::create(report, &[])?);
            let measured = service::run(&service::Settings {
                program,
                dir,
                nodes,
                jobs,
                tasks,
                connections,
                probes,
                tls,
            })
            .await?;
            page.write(|| measured.report())?;
            output.print(&measured, ToString::to_string)
        }
    }
}
