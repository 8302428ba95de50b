//! `ohm check` and `ohm import`, which work on a file, without a server.

use std::path::Path;

use anyhow::Result;
use ohm_bench::sim::Plan;
use ohm_cellstate::{JobRequest, Layout, validate_jobs};
use ohm_schedulers::Lineup;
use serde_json::json;

use super::job_file::{Kind, parse_jobs};
use super::lists::bound;
use super::output::{Output, counted, note, or_dash, plain, table};
use super::sim::read_scenario;
use crate::api::QueueView;
use crate::config::Config;
use crate::files::Document;
use crate::server::queue_views;

pub fn check(file: &Path, output: Output) -> Result<()> {
    let document = Document::read(file)?;
    let has_duration = |job: &JobRequest| {
        job.stage
            .iter()
            .flatten()
            .chain([job])
            .any(|tasks| tasks.duration.is_some() || tasks.durations.is_some())
    };
    let kind = match Kind::of(&document)? {
        // Its nodes are a trace's.
        Kind::Jobs if parse_jobs(&document)?.iter().any(has_duration) => Kind::Scenario,
        kind => kind,
    };
    if matches!(kind, Kind::Configuration | Kind::Scenario) {
        let (what, lineup) = match kind {
            Kind::Scenario => ("scenario", check_scenario(&document)?),
            _ => ("configuration", Config::parse(&document)?.lineup),
        };
        let layout = lineup.layout()?;
        let (queues, warnings) = (queue_views(&layout, |_| None), Vec::from_iter(unreclaimable(&layout)));
        warnings.iter().for_each(|warning| note(format_args!("warning: {warning}")));
        let row = |queue: &QueueView| {
            let (guarantee, limit) =
                (bound(queue.guarantee_percent, &queue.guarantee), bound(queue.limit_percent, &queue.limit));
            [
                queue.name.to_string(),
                or_dash(queue.scheduler.as_ref()),
                queue.weight.to_string(),
                guarantee,
                limit,
            ]
        };
        let table = table(["QUEUE", "SCHEDULER", ">WEIGHT", ">GUARANTEE", ">LIMIT"], queues.iter().map(row));
        return output.print(&json!({ "queues": queues, "warnings": warnings }), |_| {
            format!("{} is a valid {what}\n{table}", plain(document.name()))
        });
    }
    let jobs = validate_jobs(parse_jobs(&document)?).map_err(|fault| fault.within(document.name()))?;
    let tasks: u64 = jobs.iter().flat_map(|job| &job.stages).map(|stage| u64::from(stage.count)).sum();
    output.print(&json!({ "jobs": jobs.len(), "tasks": tasks }), |_| {
        plain(format_args!(
            "{} is valid: {}, {}",
            document.name(),
            counted(jobs.len() as u64, "job"),
            counted(tasks, "task")
        ))
    })
}

fn unreclaimable(layout: &Layout) -> Option<String> {
    const NAMED: usize = 10;
    let queues = layout.unreclaimable();
    let names = queues.iter().take(NAMED).map(|queue| format!("{:?}", queue.name));
    let names =
        Vec::from_iter(names.chain((queues.len() > NAMED).then(|| format!("{} more", queues.len() - NAMED))));
    (!names.is_empty()).then(|| {
        format!(
            "nothing can reclaim the guarantee of {}: other queues may borrow it for as long as their tasks run; \
             set `preempt` on it, or `max_time` or a lower `limit` on them",
            names.join(", ")
        )
    })
}

pub fn import_yarn(file: &Path, output: Output) -> Result<()> {
    let converted = crate::yarn::convert(file)?;
    converted
        .not_carried
        .iter()
        .for_each(|remark| note(format_args!("not carried over as it was: {remark}")));
    output.print(&converted, |converted| converted.configuration.trim_end().into())
}

/// One that lacks nodes or work is checked as far as it can be without the trace that would bring them.
fn check_scenario(document: &Document) -> Result<Lineup> {
    let scenario = read_scenario(Some(document), &[])?;
    if scenario.nodes.is_empty() || scenario.jobs.is_empty() && scenario.workloads.is_empty() {
        return Ok(scenario.lineup);
    }
    Ok(Plan::new(scenario, None).map_err(|fault| fault.within(document.name()))?.lineup)
}
