//! The commands that act on one job, stage or task.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::Result;
use futures_util::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use ohm_cellstate::{Bytes, JobRequest, Milli, Span, TaskCounts, WorkState};
use reqwest::Method;

use super::client::{Client, LONG_POLL};
use super::output::{Output, between, counted, note, or_dash, plain, seconds, table};
use super::{FAILED, forecast};
use crate::api::{
    AttemptView, BackupView, Backups, JobView, Scale, StageView, StragglerView, Submitted, Why, WhyEntry,
};

/// Most tasks stop at once, so `cancel` waits this long to be able to say that they have.
const CANCEL_PATIENCE: Duration = Duration::from_secs(2);

pub async fn submit(
    client: &Client,
    requests: Vec<JobRequest>,
    idempotency_key: Option<String>,
    output: Output,
) -> Result<()> {
    let submitted = client.submit(requests, idempotency_key).await?;
    warn(&submitted);
    output.print(&submitted, |submitted| {
        Vec::from_iter(submitted.ids.iter().map(ToString::to_string)).join("\n")
    })
}

pub fn warn(submitted: &Submitted) {
    submitted.warnings.iter().for_each(|warning| note(format_args!("warning: {warning}")));
}

/// Fails before anything is done if one of them does not exist, and fixes what `last` means.
async fn look_up(client: &Client, targets: &[String]) -> Result<Vec<JobView>> {
    stream::iter(targets).then(|target| client.status_after(target, Span::ZERO)).try_collect().await
}

pub async fn wait(
    client: &Client,
    targets: &[String],
    timeout: Option<Span>,
    output: Output,
) -> Result<ExitCode> {
    let mut views = look_up(client, targets).await?;
    let all_finished = async {
        for view in &mut views {
            while !view.state.is_final() {
                *view = client.outlast(async || client.status_after(&view.target, LONG_POLL).await).await?;
            }
        }
        anyhow::Ok(())
    };
    let finished = tokio::time::timeout(timeout.map_or(Duration::MAX, Into::into), all_finished).await;
    if finished.ok().transpose()?.is_none() {
        note(format_args!("ohm: gave up waiting after {}", timeout.unwrap_or_default()));
        views = look_up(client, &Vec::from_iter(views.into_iter().map(|view| view.target))).await?;
    }
    output.print_each(&views, headline)?;
    for view in views.iter().filter(|view| matches!(view.state, WorkState::Failed | WorkState::Cancelled)) {
        note_failures(client, &view.target).await?;
    }
    Ok(ExitCode::from(if views.iter().all(|view| view.state == WorkState::Succeeded) { 0 } else { FAILED }))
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
    let request = client.request(Method::GET, &["jobs", target, "why"])?.query(&[("forecast", true)]);
    output.print(&client.json(request).await?, |why: &Why| match &why.reasons[..] {
        [] => format!("{} is {}, and has no tasks", why.target, why.state),
        reasons => {
            let stragglers = why.stragglers.iter().map(explain_straggler);
            let backups = why.backups.backups.iter().map(explain_backup).chain(unlisted(&why.backups));
            let forecast = why.forecast.as_ref().map(forecast::describe);
            Vec::from_iter(
                reasons.iter().map(explain).chain(stragglers).chain(backups).chain(forecast).map(plain),
            )
            .join("\n")
        }
    })
}

pub async fn cancel(client: &Client, targets: &[String], output: Output) -> Result<()> {
    let mut views = look_up(client, targets).await?;
    for view in &mut views {
        if view.state.is_final() {
            note(format_args!("ohm: {} had already finished", view.target));
        }
        *view = client.post(&["jobs", &view.target, "cancel"]).await?;
    }
    let until = Instant::now() + CANCEL_PATIENCE;
    for view in views.iter_mut().filter(|view| !view.state.is_final()) {
        *view =
            client.status_after(&view.target, until.saturating_duration_since(Instant::now()).into()).await?;
    }
    output.print_each(&views, |view| match view.state.is_final() {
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
        let cancelled = (view.tasks.cancelled > 0)
            .then(|| format!("; `ohm retry` restarts the {} that were cancelled", view.tasks.cancelled));
        format!(
            "{} is scaled to {}{}",
            view.target,
            counted(count.into(), "task"),
            cancelled.unwrap_or_default()
        )
    })
}

pub fn explain(entry: &WhyEntry) -> String {
    let others = if entry.tasks > 1 { format!(" (and {} more)", entry.tasks - 1) } else { String::new() };
    format!("task {}{others} {}: {}", entry.task, entry.state, entry.detail)
}

fn explain_straggler(StragglerView { task, node, reason, restraint, .. }: &StragglerView) -> String {
    format!("task {task} straggles on {node}: {reason}. It has no backup: {restraint}")
}

fn explain_backup(backup: &BackupView) -> String {
    let BackupView { task, node, original_node, state, .. } = backup;
    let reason = backup.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
    format!("task {task} got a backup on {node} ({state}), as it straggled on {original_node}{reason}")
}

fn unlisted(Backups { backups, backup_count }: &Backups) -> Option<String> {
    let more = backup_count.checked_sub(backups.len() as u64).filter(|more| *more > 0)?;
    Some(format!("and {}; ask about a stage or a task to see those", counted(more, "earlier backup")))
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
    if let Some(finished) = view.finished {
        facts += &format!(", took {}", between(view.submitted, finished));
    }
    facts += &match (view.deadline, view.finished) {
        (Some(deadline), end) if deadline < end.unwrap_or(now) => {
            format!(", {} past its deadline", between(deadline, end.unwrap_or(now)))
        }
        (Some(deadline), None) => format!(", due in {}", between(now, deadline)),
        (Some(_), Some(_)) => ", within its deadline".into(),
        (None, _) => String::new(),
    };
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
            or_dash(stage.time_limit_s.map(seconds)),
            or_dash(
                stage
                    .profile
                    .map(|own| format!("{own}{}", if stage.profile_is_learned { " (learned)" } else { "" })),
            ),
            shortened(&command),
        ]
    };
    let attempt = |attempt: &AttemptView| {
        let ports: Vec<_> = attempt.ports.iter().map(ToString::to_string).collect();
        let ports = if ports.is_empty() { String::new() } else { format!(" on port {}", ports.join(", ")) };
        let outcome = attempt.outcome.map(|outcome| format!("{outcome}: ")).unwrap_or_default();
        let progress =
            attempt.progress.map(|part| format!(", {:.0}% done", part * 100.0)).unwrap_or_default();
        [
            attempt.task.clone(),
            format!("{}{}", if attempt.is_backup { "(backup) " } else { "" }, attempt.attempt),
            attempt.node.to_string(),
            seconds(attempt.run_time_s),
            seconds(attempt.cpu_time_s),
            or_dash((attempt.peak_memory > 0).then_some(Bytes(attempt.peak_memory))),
            format!("{outcome}{}{ports}{progress}", attempt.detail),
        ]
    };
    let stages = table(
        ["STAGE", "TASKS", ">CPU", ">MEMORY", ">GPU", ">LIMIT", "PROFILE", "COMMAND"],
        view.stages.iter().map(stage),
    );
    let mut text = format!("{}\n{}\n\n{stages}", headline(view), plain(facts));
    if !view.attempts.is_empty() {
        let headings = ["TASK", ">ATTEMPT", "NODE", ">TIME", ">CPU TIME", ">PEAK MEMORY", "STATE"];
        text = format!("{text}\n\n{}", table(headings, view.attempts.iter().map(attempt)));
    }
    if !view.backups.backups.is_empty() {
        let row = |backup: &BackupView| {
            [
                backup.task.clone(),
                backup.node.to_string(),
                backup.state.to_string(),
                backup.original_node.to_string(),
                or_dash(backup.reason.as_ref()),
            ]
        };
        let headings = ["TASK", "BACKUP ON", "STATE", "ORIGINAL ON", "REASON"];
        text = format!("{text}\n\n{}", table(headings, view.backups.backups.iter().map(row)));
        text.extend(unlisted(&view.backups).map(|line| format!("\n{line}")));
    }
    text
}

fn shortened(command: &str) -> String {
    command.char_indices().nth(100).map_or_else(|| command.into(), |(end, _)| format!("{}…", &command[..end]))
}
