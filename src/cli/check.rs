//! `ohm check`: validates a file without a server.

use std::path::Path;

use anyhow::Result;
use ohm_cellstate::validate_jobs;
use serde_json::json;

use super::job_file::{Kind, parse_jobs};
use super::lists::bound;
use super::output::{Output, counted, or_dash, plain, table};
use crate::api::QueueView;
use crate::config::Config;
use crate::files::Document;
use crate::server::queue_views;

pub fn check(file: &Path, output: Output) -> Result<()> {
    let document = Document::read(file)?;
    if Kind::of(&document)? == Kind::Configuration {
        let queues = queue_views(&Config::parse(&document)?.lineup.layout()?, |_| None);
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
        return output.print(&json!({ "queues": queues }), |_| {
            format!("{} is a valid configuration\n{table}", plain(document.name()))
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
