//! The task and machine events of Google's 2011 trace.
//!
//! Every run of a task, from its submission to whatever ended it, is replayed for as long as it lasted. The tasks that
//! one job submitted together are a job here, which is let go as soon as the last of them has ended.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use ohm_cellstate::limits::MAX_SPAN;
use ohm_cellstate::{Amounts, Bytes, Invalid, Milli, Name, NodeSpec, Shape, Span, StageSpec, Time};
use rustc_hash::FxHashMap;

use super::source::{Place, Source};
use super::table::{Columns, Header, Row};
use super::{LARGEST_MEMORY, Loader};
use crate::scenario::Action;
use crate::work::{Arrival, stage_of};

const TASKS: Columns = Columns {
    names: &[
        "time|timestamp",
        "missing info",
        "job ID",
        "task index",
        "machine ID",
        "event type",
        "user|user name",
        "scheduling class",
        "priority",
        "CPU request",
        "memory request",
        "disk space request",
        "different machines restriction|different machine constraint",
    ],
    header: Header::Optional,
};
const MACHINES: Columns = Columns {
    names: &["time|timestamp", "machine ID", "event type", "platform ID", "CPUs", "memory"],
    header: Header::Optional,
};
const TABLES: [&str; 2] = ["machine_events", "task_events"];

/// What a CPU of 1 stands for. The trace gives only fractions of its largest machine.
const LARGEST_CPU: Milli = Milli::whole(64);
/// Earlier times mean "before the trace opened", and the largest means "after it closed".
const OPENS: Time = Time(600_000_000);
/// Tasks of a job that are submitted this close to its first are one submission.
const TOGETHER: Span = Span::from_secs(1);
/// Production work of these classes counts as services, as in the Omega paper.
const PRODUCTION_PRIORITY: i32 = 9;
const SERVICE_CLASS: u8 = 2;

/// Puts the parts of its tables in place of a directory, and the machines beside a lone part of the task events.
pub(super) fn with_tables(paths: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let parts = |table: &Path| -> Result<Vec<PathBuf>> {
        let entries = table.read_dir().and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
        let mut parts: Vec<PathBuf> = entries.map_err(|error| Invalid::new(table.display(), error))?;
        parts.retain(|part| part.file_name().is_some_and(|name| !name.to_string_lossy().starts_with('.')));
        parts.sort();
        Ok(parts)
    };
    let mut files = Vec::new();
    for path in paths {
        match path.is_dir() {
            false => files.push(path.clone()),
            true if TABLES.iter().any(|table| path.ends_with(table)) => files.extend(parts(path)?),
            true if path.join(TABLES[1]).is_dir() => files.extend(parts(&path.join(TABLES[1]))?),
            true => {
                return Err(
                    Invalid::new(path.display(), "is a directory, and has no task_events in it").into()
                );
            }
        }
    }
    let in_table = |table| files.iter().filter_map(|file| file.parent()).find(|dir| dir.ends_with(table));
    let machines = in_table(TABLES[1]).map(|tasks| tasks.with_file_name(TABLES[0]));
    if let Some(machines) = machines.filter(|machines| machines.is_dir() && in_table(TABLES[0]).is_none()) {
        files.extend(parts(&machines)?);
    }
    Ok(files)
}

fn time(row: &Row<'_>) -> Result<Option<Time>> {
    match Time(row.whole(0)?) {
        Time::NEVER => Ok(None),
        time if (Time(0)..OPENS + MAX_SPAN).contains(&time) => Ok(Some(time.max(OPENS))),
        _ => Err(row.fault(0, &format!("a number of microseconds up to {MAX_SPAN}"))),
    }
}

fn amounts(row: &Row<'_>, cpu: usize) -> Result<Option<Amounts>> {
    let scaled = |column, whole: i64| match row.optional(column, Row::number)? {
        Some(part) if !(0.0..=1.0).contains(&part) => Err(row.fault(column, "a fraction from 0 to 1")),
        part => Ok(part.map(|part| (part * whole as f64).round() as i64)),
    };
    let both = scaled(cpu, LARGEST_CPU.0)?.zip(scaled(cpu + 1, LARGEST_MEMORY.0)?);
    Ok(both.map(|(cpu, memory)| Amounts::new(Milli(cpu), Bytes(memory), Milli(0))))
}

pub(super) fn read_machines(source: &mut Source, loader: &mut Loader) -> Result<()> {
    MACHINES.read(source, |row| {
        let (at, name) = (time(row)?.unwrap_or(Time::NEVER), Name::from(row.whole::<u64>(1)?.to_string()));
        let capacity = amounts(row, 4)?.filter(|capacity| capacity.cpu.0 > 0);
        match (row.whole(2)?, capacity.map(|capacity| NodeSpec::new(&name, capacity))) {
            (3u8.., _) => return Err(row.fault(2, "0, 1 or 2")),
            (1, _) => loader.event(at, name, Action::Down),
            (_, None) => loader.skip("the machine's capacity is empty", row.place)?,
            (_, Some(spec)) if at == OPENS && !loader.node_names.contains(&name) => {
                loader.node(spec, row.place)?
            }
            (_, Some(spec)) => loader.event(at, name, Action::Join(Box::new(spec))),
        }
        Ok(())
    })
}

/// The job, and when its tasks were submitted.
type SubmissionKey = (u64, Time);

/// What has been submitted and has not yet ended. It carries over from one part of the table to the next.
#[derive(Default)]
pub(super) struct Runs {
    tasks: FxHashMap<(u64, u32), Run>,
    submissions: BTreeMap<SubmissionKey, Submission>,
    latest: Time,
}

struct Run {
    submitted: Time,
    scheduled: Option<Time>,
    /// Of its submission.
    stage: usize,
}

struct Submission {
    job: Arrival,
    stages: Vec<(Shape, Vec<Span>)>,
    open_runs: usize,
    place: Place,
}

pub(super) fn read_tasks(source: &mut Source, loader: &mut Loader) -> Result<()> {
    TASKS.read(source, |row| {
        let (task, event, demand) = ((row.whole(2)?, row.whole(3)?), row.whole(5)?, amounts(row, 9)?);
        let Some(now) = time(row)? else { return Ok(()) };
        if now < loader.google.latest {
            return Err(row.place.fault("is earlier than the event before it; the parts must come in order"));
        }
        loader.google.latest = now;
        match (event, loader.google.tasks.get_mut(&task)) {
            (0u8, _) => {
                end_run(loader, task, now)?;
                submit(loader, task, now, demand, row)?;
            }
            (1, Some(run)) => run.scheduled = Some(now),
            (1, None) => {
                submit(loader, task, now, demand, row)?;
                if let Some(run) = loader.google.tasks.get_mut(&task) {
                    run.scheduled = Some(now);
                    loader.adjust(
                        "the task has no usable submission, and arrives when it was scheduled",
                        row.place,
                    );
                }
            }
            (2..=6, _) => end_run(loader, task, now)?,
            (7 | 8, _) => {}
            _ => return Err(row.fault(5, "a number from 0 to 8")),
        }
        Ok(())
    })
}

fn submit(
    loader: &mut Loader,
    task: (u64, u32),
    now: Time,
    demand: Option<Amounts>,
    row: &Row<'_>,
) -> Result<()> {
    let Some(demand) = demand else { return loader.skip("the event's request is empty", row.place) };
    let (priority, class) = (row.whole(8)?, row.whole::<u8>(7)?);
    let is_spread = row.optional(12, Row::whole::<u8>)? == Some(1);
    let shape = Shape { max_per_node: is_spread.then_some(1), ..demand.into() };
    let Runs { tasks, submissions, .. } = &mut loader.google;
    let recent = submissions.range((task.0, now - TOGETHER)..=(task.0, now)).next().map(|((_, at), _)| *at);
    let submitted = recent.unwrap_or(now);
    let submission = submissions.entry((task.0, submitted)).or_insert_with(|| {
        let queue =
            if priority >= PRODUCTION_PRIORITY && class >= SERVICE_CLASS { "service" } else { "batch" };
        let (name, user) = (Some(task.0.to_string().into()), Some(row.text(6).into()));
        let job = Arrival { at: now, name, user, queue: Some(queue.into()), priority, ..Arrival::default() };
        Submission { job, stages: Vec::new(), open_runs: 0, place: row.place.clone() }
    });
    let stage = submission.stages.iter().position(|(own, _)| *own == shape).unwrap_or_else(|| {
        submission.stages.push((shape, Vec::new()));
        submission.stages.len() - 1
    });
    submission.open_runs += 1;
    tasks.insert(task, Run { submitted, scheduled: None, stage });
    Ok(())
}

fn end_run(loader: &mut Loader, task: (u64, u32), now: Time) -> Result<()> {
    let Some(run) = loader.google.tasks.remove(&task) else { return Ok(()) };
    let key = (task.0, run.submitted);
    let submission = loader.google.submissions.get_mut(&key).expect("it stays while it has an open run");
    match run.scheduled {
        Some(scheduled) => submission.stages[run.stage].1.push(now - scheduled),
        None => loader.contents.skipped.add(
            "the task was never scheduled, so its duration is unknown",
            1,
            &submission.place,
        ),
    }
    submission.open_runs -= 1;
    if submission.open_runs > 0 {
        return Ok(());
    }
    let Submission { mut job, stages, place, .. } =
        loader.google.submissions.remove(&key).expect("it was just there");
    for (number, (shape, durations)) in stages.into_iter().filter(|(_, runs)| !runs.is_empty()).enumerate() {
        let (spec, work) = stage_of(durations, shape);
        job.stages.push((StageSpec { name: format!("s{number}").into(), ..spec }, work));
    }
    if job.stages.is_empty() { Ok(()) } else { loader.job(job, &place) }
}

/// Ends what still runs when the last part does.
pub(super) fn end_runs(loader: &mut Loader) -> Result<()> {
    let mut open: Vec<_> = loader.google.tasks.keys().copied().collect();
    open.sort_unstable();
    for task in open {
        let Runs { tasks, submissions, latest } = &loader.google;
        if let Run { submitted, scheduled: Some(_), .. } = tasks[&task] {
            let place = &submissions[&(task.0, submitted)].place;
            loader.contents.adjusted.add(
                "the task still ran at the end of the trace, and ends there",
                1,
                place,
            );
        }
        end_run(loader, task, *latest)?;
    }
    Ok(())
}
