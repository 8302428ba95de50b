//! The commands that list jobs, nodes, queues, schedulers and conflicts, and those that act on a node.

use std::collections::BTreeMap;

use anyhow::Result;
use jiff::Timestamp;
use ohm_cellstate::{Bytes, JobId, Milli, Resource, Span, WorkState};
use reqwest::Method;
use serde::Serialize;

use super::client::Client;
use super::jobs::tally;
use super::output::{Output, between, counted, note, or_dash, plain, seconds, table};
use crate::api::{
    ClusterView, Clusters, ConflictView, JobView, NodeAction, NodeView, QueueView, Reloaded, SchedulerView,
    Scores,
};
use crate::flags::one_of;

#[derive(Default, Serialize, clap::Args)]
pub struct JobFilter {
    /// Only jobs in this state
    #[arg(long, value_parser = one_of::<WorkState>())]
    pub state: Option<WorkState>,
    /// Only jobs in this queue
    #[arg(long, short)]
    pub queue: Option<String>,
    /// Only jobs older than this one
    #[arg(long, value_name = "ID")]
    pub before: Option<u64>,
    /// At most this many, from the newest
    #[arg(long, default_value_t = 100)]
    pub limit: usize,
}

impl JobFilter {
    /// The newest first.
    pub async fn fetch(&self, client: &Client) -> Result<Vec<JobView>> {
        client.json(client.request(Method::GET, &["jobs"])?.query(self)).await
    }
}

pub async fn jobs(client: &Client, filter: JobFilter, output: Output) -> Result<()> {
    let mut jobs = filter.fetch(client).await?;
    jobs.reverse();
    if let Some(oldest) =
        jobs.first().map(|job| job.id).filter(|oldest| jobs.len() == filter.limit && *oldest > JobId(1))
    {
        note(format_args!(
            "ohm: these are the newest {}; see older ones with --before {oldest}, or raise --limit",
            filter.limit
        ));
    }
    let now = Timestamp::now();
    let row = |job: &JobView| {
        let (name, age) =
            (job.name.as_deref().unwrap_or(&job.synopsis).to_owned(), between(job.submitted, now));
        [
            job.id.to_string(),
            name,
            job.queue.to_string(),
            job.owner.to_string(),
            job.state.to_string(),
            tally(&job.tasks),
            age,
        ]
    };
    output.print(&jobs, |jobs| {
        table([">ID", "NAME OR COMMAND", "QUEUE", "OWNER", "STATE", "TASKS", ">AGE"], jobs.iter().map(row))
    })
}

pub async fn nodes(client: &Client, output: Output) -> Result<()> {
    let row = |node: &NodeView| {
        let (used, total) = (&node.used, &node.capacity);
        let rack = node.rack.iter().map(|rack| format!("rack={rack}"));
        let labels = node.labels.iter().map(|(key, value)| format!("{key}={value}"));
        let taints = node.taints.iter().map(|taint| format!("taint:{taint}"));
        let is_own = |name: &str| name != Resource::PORTS && name != Resource::DISK;
        let counts = total.resources.iter().filter(|(name, _)| is_own(name));
        let counts =
            counts.map(|(name, count)| format!("{name}:{}/{count}", used.resources.get(name).unwrap_or(&0)));
        [
            node.name.to_string(),
            node.state.to_string(),
            node.tasks.to_string(),
            format!("{}/{}", Milli(used.cpu), Milli(total.cpu)),
            format!("{}/{}", Bytes(used.memory), Bytes(total.memory)),
            or_dash((total.gpu > 0).then(|| format!("{}/{}", Milli(used.gpu), Milli(total.gpu)))),
            or_dash(node.load.map(|load| format!("{load:.2}"))),
            Vec::from_iter(counts.chain(rack).chain(labels).chain(taints)).join(" "),
        ]
    };
    let headings = ["NAME", "STATE", ">TASKS", ">CPU", ">MEMORY", ">GPU", ">LOAD", "OTHER"];
    let set_aside = |node: &NodeView| {
        let (name, aside) = (&node.name, node.set_aside.as_ref()?);
        let left = Span::from_secs(aside.until.duration_since(Timestamp::now()).as_secs().max(1));
        Some(plain(format_args!(
            "{name} is set aside for {left} more: {}; `ohm node resume {name}` ends that",
            aside.detail
        )))
    };
    output.print(&client.get(&["nodes"]).await?, |nodes: &Vec<NodeView>| {
        let lines =
            [table(headings, nodes.iter().map(row))].into_iter().chain(nodes.iter().filter_map(set_aside));
        Vec::from_iter(lines).join("\n")
    })
}

pub async fn clusters(client: &Client, output: Output) -> Result<()> {
    const NAMES_SHOWN: usize = 3;
    let row = |cluster: &ClusterView| {
        let (size, Scores { cpu, disk, network, unknown }) = (&cluster.capacity, &cluster.scores);
        let [cpu, disk, network, unknown] = [cpu, disk, network, unknown].map(|score| format!("{score:.2}"));
        let speeds =
            [cluster.speed, cluster.disk_speed, cluster.net_speed].map(|speed| format!("{speed:.2}"));
        let more = (cluster.nodes.len() > NAMES_SHOWN).then_some("…");
        [
            cluster.nodes.len().to_string(),
            Milli(size.cpu).to_string(),
            Bytes(size.memory).to_string(),
            or_dash((size.gpu > 0).then_some(Milli(size.gpu))),
            speeds.join(" "),
            cpu,
            disk,
            network,
            unknown,
            Vec::from_iter(cluster.nodes.iter().take(NAMES_SHOWN).map(|name| &**name).chain(more)).join(" "),
        ]
    };
    let headings = [
        ">NODES",
        ">CPU",
        ">MEMORY",
        ">GPU",
        "CPU/DISK/NET SPEED",
        ">FOR CPU",
        ">FOR DISK",
        ">FOR NETWORK",
        ">FOR UNKNOWN",
        "NAMES",
    ];
    output.print(&client.get(&["clusters"]).await?, |all: &Clusters| {
        table(headings, all.clusters.iter().map(row))
    })
}

pub async fn act_on_nodes(
    client: &Client,
    names: &[String],
    action: NodeAction,
    force: bool,
    output: Output,
) -> Result<()> {
    let mut nodes: Vec<NodeView> = Vec::new();
    for name in names {
        let request =
            client.request(Method::POST, &["nodes", name, &action.to_string()])?.query(&[("force", force)]);
        nodes.push(client.json(request).await?);
    }
    output.print_each(&nodes, |node| {
        plain(format_args!("{} is {}, with {}", node.name, node.state, counted(node.tasks as u64, "task")))
    })
}

pub fn bound(percent: Option<f64>, amounts: &BTreeMap<String, i64>) -> String {
    let amount =
        |(name, amount): (&String, &i64)| format!("{} {name}", Resource::from_name(name).show(*amount));
    percent.map_or_else(
        || Vec::from_iter(amounts.iter().map(amount)).join(", "),
        |percent| format!("{}%", (percent * 100.0).round() / 100.0),
    )
}

pub async fn queues(client: &Client, output: Output) -> Result<()> {
    let row = |queue: &QueueView| {
        let load = queue.load.clone().unwrap_or_default();
        [
            format!("{}{}", indented(&queue.name), if queue.stopped { " (stopped)" } else { "" }),
            or_dash(queue.scheduler.as_ref()),
            queue.weight.to_string(),
            bound(queue.guarantee_percent, &queue.guarantee),
            bound(queue.limit_percent, &queue.limit),
            format!("{:.1}%", load.fair_share_percent),
            format!("{:.1}%", load.used_percent),
            format!("{:.1}%", load.demand_percent),
            load.jobs.to_string(),
            load.running.to_string(),
            load.pending.to_string(),
        ]
    };
    let headings = [
        "QUEUE",
        "SCHEDULER",
        ">WEIGHT",
        ">GUARANTEE",
        ">LIMIT",
        ">SHARE",
        ">USE",
        ">DEMAND",
        ">JOBS",
        ">RUNNING",
        ">PENDING",
    ];
    output.print(&client.get(&["queues"]).await?, |queues: &Vec<QueueView>| {
        let mut tree: Vec<_> = queues.iter().collect();
        // By name, `a-b` would come between `a` and its children.
        tree.sort_by(|a, b| a.name.split('.').cmp(b.name.split('.')));
        table(headings, tree.into_iter().map(row))
    })
}

fn indented(path: &str) -> String {
    let (parents, name) = path.rsplit_once('.').unwrap_or(("", path));
    "  ".repeat(parents.split_terminator('.').count()) + name
}

pub async fn reload(client: &Client, output: Output) -> Result<()> {
    let reloaded: Reloaded = client.post(&["reload"]).await?;
    reloaded.warnings.iter().for_each(|warning| note(format_args!("ohm: {warning}")));
    output.print(&reloaded, |reloaded| plain(format_args!("{} is in force", reloaded.file.display())))
}

pub async fn schedulers(client: &Client, output: Output) -> Result<()> {
    output.print(&client.get(&["schedulers"]).await?, |schedulers: &Vec<_>| scheduler_table(schedulers))
}

pub fn scheduler_table(schedulers: &[SchedulerView]) -> String {
    let row = |scheduler: &SchedulerView| {
        let has_placed = scheduler.placements > 0;
        [
            scheduler.name.to_string(),
            scheduler.policy.clone()
                + if scheduler.connected == Some(false) { " (not connected)" } else { "" },
            scheduler.threads.to_string(),
            scheduler.placements.to_string(),
            scheduler.transactions.to_string(),
            scheduler.conflicts.to_string(),
            scheduler.fallbacks.to_string(),
            or_dash(has_placed.then(|| seconds(scheduler.total_wait_s / scheduler.placements as f64))),
            or_dash(scheduler.longest_wait_s.map(seconds)),
        ]
    };
    let headings = [
        "SCHEDULER",
        "POLICY",
        ">THREADS",
        ">PLACEMENTS",
        ">TRANSACTIONS",
        ">CONFLICTS",
        ">FALLBACKS",
        ">MEAN WAIT",
        ">LONGEST WAIT",
    ];
    table(headings, schedulers.iter().map(row))
}

pub async fn conflicts(client: &Client, since: Span, output: Output) -> Result<()> {
    let row = |conflict: &ConflictView| {
        let (reason, nodes) = (<&str>::from(conflict.reason).replace('_', " "), conflict.nodes.join(" "));
        [
            conflict.loser.to_string(),
            or_dash(conflict.winner.as_ref()),
            reason,
            conflict.claims.to_string(),
            conflict.rescued.to_string(),
            nodes,
        ]
    };
    let conflicts: Vec<ConflictView> =
        client.json(client.request(Method::GET, &["conflicts"])?.query(&[("since", since)])).await?;
    output.print(&conflicts, |conflicts| match conflicts.is_empty() {
        true => format!("no conflicts in the last {since}"),
        false => {
            table(["LOSER", "WINNER", "REASON", ">CLAIMS", ">RESCUED", "NODES"], conflicts.iter().map(row))
        }
    })
}
