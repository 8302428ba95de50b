//! Hadoop's traces: Rumen's job histories, the input of its Scheduler Load Simulator, and their topologies.

use anyhow::Result;
use ohm_cellstate::limits::{MAX_JOBS_PER_SUBMISSION, MAX_NODES, MAX_SPAN, MAX_TASKS_PER_STAGE};
use ohm_cellstate::{Amounts, Bytes, Milli, Name, NodeSpec, Span, StageIndex, StageSpec, Time};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::Loader;
use super::source::{Place, Source};
use crate::work::{Arrival, one_cpu, stage_of};

/// Milliseconds. Rumen writes -1 for a time that it does not know.
#[derive(Clone, Copy, Deserialize)]
struct Millis(i64);

impl Millis {
    fn time(self) -> Option<Time> {
        self.0.checked_mul(1000).filter(|micros| (0..1 << 60).contains(micros)).map(Time)
    }

    fn until(self, end: Self) -> Option<Span> {
        Some(end.time()? - self.time()?).filter(|span| (Span::ZERO..=MAX_SPAN).contains(span))
    }
}

/// `keys` are those that tell this kind of file: one job may be longer than the start that a file is recognised by.
fn read_objects<T: DeserializeOwned>(
    source: &mut Source,
    keys: &[&str],
    mut record: impl FnMut(T, &Place) -> Result<()>,
) -> Result<()> {
    source.understood += u64::from(source.start_has_any(keys));
    let mut lines_read = 0;
    while let Some(object) = source.next_object(&mut lines_read)? {
        record(object, &source.place)?;
    }
    Ok(())
}

/// Adds a stage, unless it has no task. Reduces come after every stage of maps.
fn add_stage(job: &mut Arrival, is_reduce: bool, durations: Vec<Span>, demand: Amounts) {
    if durations.is_empty() {
        return;
    }
    let (spec, work) = stage_of(durations, demand.into());
    let kind = if is_reduce { "reduce" } else { "map" };
    let is_map = |at: &usize| job.stages[*at].0.name.starts_with("map");
    let after =
        (0..job.stages.len()).filter(|at| is_reduce && is_map(at)).map(StageIndex::from_index).collect();
    let name = match job.stages.iter().filter(|(other, _)| other.name.starts_with(kind)).count() {
        0 => kind.into(),
        alike => format!("{kind}-{alike}").into(),
    };
    job.stages.push((StageSpec { name, after, ..spec }, work));
}

/// YARN's paths start at `root`, which ohm's leave out.
fn queue_path(name: String) -> Name {
    name.strip_prefix("root.").unwrap_or(&name).into()
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct RumenJob {
    #[serde(rename = "jobID")]
    id: Name,
    user: Option<Name>,
    queue: Option<String>,
    priority: Option<RumenPriority>,
    submit_time: Millis,
    map_tasks: Option<Vec<RumenTask>>,
    reduce_tasks: Option<Vec<RumenTask>>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
enum RumenPriority {
    VeryLow = -2,
    Low = -1,
    #[serde(alias = "DEFAULT")]
    Normal = 0,
    High = 1,
    VeryHigh = 2,
}

#[derive(Deserialize)]
struct RumenTask {
    attempts: Option<Vec<RumenAttempt>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct RumenAttempt {
    result: Option<String>,
    start_time: Millis,
    finish_time: Millis,
}

pub(super) fn read_rumen(source: &mut Source, loader: &mut Loader) -> Result<()> {
    read_objects(source, &["\"jobID\"", "\"mapTasks\"", "\"computonsPer"], |record: RumenJob, place| {
        let Some(at) = record.submit_time.time() else {
            return loader.skip("the job's submit time is unknown", place);
        };
        let mut job = Arrival {
            at,
            name: Some(record.id),
            user: record.user,
            queue: record.queue.map(queue_path),
            priority: record.priority.map_or(0, |priority| priority as i32),
            ..Arrival::default()
        };
        for (is_reduce, tasks) in [(false, record.map_tasks), (true, record.reduce_tasks)] {
            let duration = |task: &RumenTask| {
                let success = task
                    .attempts
                    .iter()
                    .flatten()
                    .find(|attempt| attempt.result.as_deref() == Some("SUCCESS"))?;
                success.start_time.until(success.finish_time)
            };
            let tasks = tasks.unwrap_or_default();
            let durations: Vec<_> = tasks.iter().filter_map(duration).collect();
            let unknown = (tasks.len() - durations.len()) as u64;
            loader.contents.skipped.add(
                "the task never succeeded, so its duration is unknown",
                unknown,
                place,
            );
            add_stage(&mut job, is_reduce, durations, one_cpu().demand);
        }
        if job.stages.is_empty() {
            loader.skip("the job has no task that succeeded", place)
        } else {
            loader.job(job, place)
        }
    })
}

/// A job, or the size of the cluster.
#[derive(Deserialize)]
struct SlsRecord {
    #[serde(rename = "num.nodes")]
    nodes: Option<usize>,
    #[serde(rename = "num.racks")]
    racks: Option<usize>,
    #[serde(rename = "job.start.ms")]
    start: Option<Millis>,
    #[serde(rename = "job.id")]
    id: Option<Name>,
    #[serde(rename = "job.user")]
    user: Option<Name>,
    #[serde(rename = "job.queue.name")]
    queue: Option<String>,
    #[serde(rename = "job.count")]
    count: Option<usize>,
    #[serde(rename = "job.tasks", default)]
    tasks: Vec<SlsTasks>,
}

#[derive(Deserialize)]
struct SlsTasks {
    count: Option<u32>,
    #[serde(rename = "container.start.ms")]
    start: Option<Millis>,
    #[serde(rename = "container.end.ms")]
    end: Option<Millis>,
    #[serde(rename = "container.duration.ms")]
    duration: Option<Millis>,
    #[serde(rename = "container.type")]
    kind: Option<String>,
    #[serde(rename = "container.vcores")]
    cores: Option<u32>,
    #[serde(rename = "container.memory-mb")]
    mebibytes: Option<u32>,
}

pub(super) fn read_sls(source: &mut Source, loader: &mut Loader) -> Result<()> {
    read_objects(
        source,
        &["\"job.start.ms\"", "\"job.tasks\"", "\"num.nodes\""],
        |record: SlsRecord, place| {
            if let Some(nodes) = record.nodes {
                let rack = |number| format!("r-{}", number % record.racks.unwrap_or(1).max(1));
                return (0..nodes.min(MAX_NODES + 1))
                    .try_for_each(|number| loader.node(host(&format!("n-{number}"), &rack(number)), place));
            }
            let at = record
                .start
                .and_then(Millis::time)
                .ok_or_else(|| place.fault("has no `job.start.ms` from 0"))?;
            let (copies, tasks) = (
                record.count.unwrap_or(1),
                record.tasks.iter().map(|tasks| u64::from(tasks.count.unwrap_or(1))),
            );
            if copies > MAX_JOBS_PER_SUBMISSION || tasks.sum::<u64>() > MAX_TASKS_PER_STAGE.into() {
                return Err(
                    place.fault("its counts are over the limits on jobs at once, or tasks in a stage")
                );
            }
            let mut kinds = std::collections::BTreeMap::<_, Vec<Span>>::new();
            for tasks in record.tasks {
                let (count, between) = (tasks.count.unwrap_or(1), tasks.start.zip(tasks.end));
                let Some(duration) = tasks
                    .duration
                    .map(|end| (Millis(0), end))
                    .or(between)
                    .and_then(|(start, end)| start.until(end))
                else {
                    loader.contents.skipped.add("the container has no duration", count.into(), place);
                    continue;
                };
                let is_reduce = tasks.kind.is_some_and(|kind| kind.eq_ignore_ascii_case("reduce"));
                let kind = (is_reduce, tasks.cores.unwrap_or(1), tasks.mebibytes.unwrap_or(0));
                kinds.entry(kind).or_default().extend(std::iter::repeat_n(duration, count as usize));
            }
            let queue = record.queue.map(queue_path);
            let mut job = Arrival { at, name: record.id, user: record.user, queue, ..Arrival::default() };
            for ((is_reduce, cores, mebibytes), durations) in kinds {
                let demand =
                    Amounts::new(Milli::whole(cores.into()), Bytes(i64::from(mebibytes) << 20), Milli(0));
                add_stage(&mut job, is_reduce, durations, demand);
            }
            if job.stages.is_empty() {
                return loader.skip("the job has no container with a duration", place);
            }
            std::iter::repeat_n(job, copies).try_for_each(|job| loader.job(job, place))
        },
    )
}

/// The root, a rack or a host, in Rumen's words or in SLS's.
#[derive(Deserialize)]
struct Branch {
    #[serde(alias = "rack", alias = "node")]
    name: String,
    #[serde(alias = "nodes")]
    children: Option<Vec<Branch>>,
}

/// Of unknown size. Rumen escapes the dots in names.
fn host(name: &str, rack: &str) -> NodeSpec {
    NodeSpec {
        rack: Some(rack.replace('\\', "").into()),
        ..NodeSpec::new(&name.replace('\\', ""), Amounts::default())
    }
}

pub(super) fn read_topology(source: &mut Source, loader: &mut Loader) -> Result<()> {
    fn add_hosts(parent: &Branch, loader: &mut Loader, place: &Place) -> Result<()> {
        parent.children.iter().flatten().try_for_each(|child| match child.children {
            Some(_) => add_hosts(child, loader, place),
            None => loader.node(host(&child.name, &parent.name), place),
        })
    }
    read_objects(source, &["\"children\"", "\"rack\""], |root: Branch, place| add_hosts(&root, loader, place))
}
