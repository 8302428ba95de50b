//! The commands that act on one job, stage or task.

use std::process::ExitCode;
use std::time::Instant;

use anyhow::Result;
use jiff::Timestamp;
use ohm_cellstate::{Bytes, JobRequest, Milli, Span, TaskCounts, WorkState};
use reqwest::Method;

use super::FAILED;
use super::client::{Client, LONG_POLL};
use super::output::{Output, between, counted, note, or_dash, plain, seconds, table};
use crate::api::{AttemptView, JobView, Scale, StageView, Submitted, Why, WhyEntry};

/// Most tasks stop at once, so `cancel` waits this long to be able to say that they have.
const CANCEL_PATIENCE: Span = Span::from_secs(2);

pub async fn submit(
    client: &Client,
    requests: Vec<JobRequest>,
    idempotency_key: Option<String>,
    output: Output,
) -> Result<()> {
    let submitted = client.submit(requests, idempotency_key).await?;
    warn_of_unplaceable(&submitted);
    output.print(&submitted, |submitted| {
        Vec::from_iter(submitted.ids.iter().map(ToString::to_string)).join("\n")
    })
}

pub fn warn_of_unplaceable(submitted: &Submitted) {
    submitted
        .warnings
        .iter()
        .for_each(|warning| note(format_args!("warning: {warning}. It waits until that changes.")));
}

pub async fn wait(client: &Client, target: &str, timeout: Option<Span>, output: Output) -> Result<ExitCode> {
    let began = Instant::now();
    let left = || {
        timeout.map_or(LONG_POLL, |timeout| {
            Span(timeout.0 - Span::from(began.elapsed()).0).clamp(Span::ZERO, LONG_POLL)
        })
    };
    let mut view = client.status_after(target, Span::ZERO).await?;
    while !view.state.is_final() && left() > Span::ZERO {
        let next = client.outlast(async || client.status_after(&view.target, left()).await);
        view = match timeout {
            Some(_) => tokio::time::timeout((left() + CANCEL_PATIENCE).into(), next)
                .await
                .unwrap_or_else(|_| Ok(view.clone()))?,
            None => next.await?,
        };
    }
    output.print(&view, headline)?;
    match view.state {
        WorkState::Succeeded => return Ok(ExitCode::SUCCESS),
        WorkState::Failed | WorkState::Cancelled => note_failures(client, &view.target).await?,
        WorkState::Pending | WorkState::Running => {
            note(format_args!("ohm: gave up waiting after {}", timeout.unwrap_or_default()))
        }
    }
    Ok(ExitCode::from(FAILED))
}

pub async fn note_failures(client: &Client, target: &str) -> Result<()> {
    let why: Why = client.get(&["jobs", target, "why"]).await?;
    why.reasons
        .iter()
        .filter(|entry| entry.state != WorkState::Succeeded)
        .for_each(|entry| note(format_args!("ohm: {}", explain(entry))));
    Ok(())
}

pub async fn status(client: &Client, target: &str, output: Output) -> Result<()> {
    output.print(&client.get(&["jobs", target]).await?, describe)
}

pub async fn why(client: &Client, target: &str, output: Output) -> Result<()> {
    output.print(&client.get(&["jobs", target, "why"]).await?, |why: &Why| match &why.reasons[..] {
        [] => format!("{} is {}, and has no tasks", why.target, why.state),
        reasons => Vec::from_iter(reasons.iter().map(explain).map(plain)).join("\n"),
    })
}

pub async fn cancel(client: &Client, target: &str, output: Output) -> Result<()> {
    let mut view: JobView = client.post(&["jobs", target, "cancel"]).await?;
    if !view.state.is_final() {
        view = client.status_after(&view.target, CANCEL_PATIENCE).await?;
    }
    output.print(&view, |view| match view.state.is_final() {
        true => headline(view),
        false => {
            format!("{} is cancelled; {} still stopping", view.target, counted(view.tasks.running, "task"))
        }
    })
}

pub async fn retry(client: &Client, target: &str, output: Output) -> Result<()> {
    output.print(&client.post(&["jobs", target, "retry"]).await?, |retried: &Submitted| {
        let ids: Vec<_> = retried.ids.iter().map(ToString::to_string).collect();
        match ids.split_first() {
            Some((job, revived @ [_, ..])) => {
                format!("retrying job {job}, and reviving what came after it: {}", revived.join(", "))
            }
            _ => format!("retrying job {}", ids.concat()),
        }
    })
}

pub async fn scale(client: &Client, target: &str, count: u32, output: Output) -> Result<()> {
    let view =
        client.json(client.request(Method::POST, &["jobs", target, "scale"])?.json(&Scale { count })).await?;
    output.print(&view, |view: &JobView| {
        format!("{} is scaled to {}", view.target, counted(count.into(), "task"))
    })
}

pub fn explain(entry: &WhyEntry) -> String {
    let others = if entry.tasks > 1 { format!(" (and {} more)", entry.tasks - 1) } else { String::new() };
    format!("task {}{others} {}: {}", entry.task, entry.state, entry.detail)
}

/// Such as "3 running, 1 failed", without what there is none of.
pub fn tally(tasks: &TaskCounts) -> String {
    let TaskCounts { pending, running, succeeded, failed, cancelled } = *tasks;
    let counts = [pending, running, succeeded, failed, cancelled]
        .into_iter()
        .zip(<WorkState as strum::VariantArray>::VARIANTS);
    let parts: Vec<_> =
        counts.filter(|(count, _)| *count > 0).map(|(count, state)| format!("{count} {state}")).collect();
    if parts.is_empty() { "no tasks".into() } else { parts.join(", ") }
}

fn headline(view: &JobView) -> String {
    let name = view.name.as_ref().map(|name| format!(" ({name})")).unwrap_or_default();
    let tasks = if view.tasks.total() == 1 { String::new() } else { format!(": {}", tally(&view.tasks)) };
    plain(format_args!("{}{name} {}{tasks}", view.target, view.state))
}

fn describe(view: &JobView) -> String {
    let now = Timestamp::now();
    let mut facts = format!(
        "queue {}, owner {}, priority {}, submitted {} ago",
        view.queue,
        view.owner,
        view.priority,
        between(view.submitted, now)
    );
    view.finished.inspect(|finished| facts += &format!(", took {}", between(view.submitted, *finished)));
    if !view.after.is_empty() {
        facts += &format!(
            ", after {}",
            Vec::from_iter(view.after.iter().take(10).map(ToString::to_string)).join(" ")
        );
    }
    let stage = |stage: &StageView| {
        let quoted = |argument: &String| {
            if argument.is_empty() || argument.contains(char::is_whitespace) {
                format!("{argument:?}")
            } else {
                argument.clone()
            }
        };
        let demand = &stage.demand;
        let (memory, gpu) = (
            (demand.memory > 0).then_some(Bytes(demand.memory)),
            (demand.gpu > 0).then_some(Milli(demand.gpu)),
        );
        let command = Vec::from_iter(stage.command.iter().map(quoted)).join(" ");
        [
            stage.name.to_string(),
            tally(&stage.tasks),
            Milli(demand.cpu).to_string(),
            or_dash(memory),
            or_dash(gpu),
            shortened(&command),
        ]
    };
    let attempt = |attempt: &AttemptView| {
        let ports: Vec<_> = attempt.ports.iter().map(ToString::to_string).collect();
        let ports = if ports.is_empty() { String::new() } else { format!(" on port {}", ports.join(", ")) };
        let outcome = attempt.outcome.map(|outcome| format!("{outcome}: ")).unwrap_or_default();
        [
            attempt.task.clone(),
            attempt.attempt.to_string(),
            attempt.node.to_string(),
            seconds(attempt.run_time_s),
            seconds(attempt.cpu_time_s),
            or_dash((attempt.peak_memory > 0).then_some(Bytes(attempt.peak_memory))),
            format!("{outcome}{}{ports}", attempt.detail),
        ]
    };
    let stages =
        table(["STAGE", "TASKS", ">CPU", ">MEMORY", ">GPU", "COMMAND"], view.stages.iter().map(stage));
    let mut text = format!("{}\n{}\n\n{stages}", headline(view), plain(facts));
    if !view.attempts.is_empty() {
        let headings = ["TASK", ">ATTEMPT", "NODE", ">TIME", ">CPU TIME", ">PEAK MEMORY", "STATE"];
        text = format!("{text}\n\n{}", table(headings, view.attempts.iter().map(attempt)));
    }
    text
}

fn shortened(command: &str) -> String {
    command.char_indices().nth(100).map_or_else(|| command.into(), |(end, _)| format!("{}…", &command[..end]))
}
