//! Puts forecasts into words, for `ohm why` and `ohm submit --dry-run`.

use anyhow::Result;
use ohm_cellstate::JobRequest;
use reqwest::Method;

use super::client::Client;
use super::output::{Output, counted, plain, seconds};
use crate::api::{DryRun, Forecast, Submission};

const NODES_SHOWN: usize = 5;

pub async fn dry_run(client: &Client, job: Vec<JobRequest>, output: Output) -> Result<()> {
    let names = Vec::from_iter(job.iter().map(|job| job.name.as_ref().map(|name| name.0.to_string())));
    let request = client.request(Method::POST, &["forecasts"])?.json(&Submission { job });
    output.print(&client.json(request).await?, |DryRun { forecasts }| {
        let line = |((name, forecast), number): ((&Option<_>, _), usize)| match (name, names.len()) {
            (_, 1) => plain(describe(forecast)),
            (Some(name), _) => plain(format_args!("{name}: {}", describe(forecast))),
            (None, jobs) => plain(format_args!("{number} of {jobs}: {}", describe(forecast))),
        };
        Vec::from_iter(names.iter().zip(forecasts).zip(1..).map(line)).join("\n")
    })
}

pub fn describe(forecast: &Forecast) -> String {
    match forecast {
        Forecast::Starts { wait, position, nodes, guess } => {
            let tasks = counted(nodes.values().copied().map(u64::from).sum(), "task");
            let when = if *wait > 0.0 { format!("in {}", seconds(*wait)) } else { "at once".into() };
            let shown = Vec::from_iter(nodes.keys().take(NODES_SHOWN).map(|name| &**name)).join(", ");
            let more =
                (nodes.len() > NODES_SHOWN).then(|| format!(" and {} more", nodes.len() - NODES_SHOWN));
            let doubt =
                if *guess { " (a guess: tasks before it have no estimate or time limit)" } else { "" };
            let more = more.unwrap_or_default();
            format!("number {position} in its queue; {tasks} should start {when}, on {shown}{more}{doubt}")
        }
        Forecast::Later { wait } => {
            format!("no start is expected within {}, which is as far as the forecast got", seconds(*wait))
        }
        Forecast::Unknown { cause } => format!("its start cannot be foreseen: {cause}"),
        Forecast::Never { cause } => {
            let cause = cause.as_ref().map(|cause| format!(": {cause}"));
            format!("no start is expected while the cell stays as it is{}", cause.unwrap_or_default())
        }
    }
}
