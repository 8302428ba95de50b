//! Recorded workloads. A trace is read once, in any order, and can then be replayed in time order as often as wanted.

mod alibaba;
mod eagle;
pub mod features;
mod google;
mod hadoop;
pub mod history;
pub(crate) mod openb;
pub(crate) mod source;
mod spool;
mod swf;
mod swim;
mod table;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::Result;
use itertools::Itertools;
use ohm_cellstate::limits::{MAX_GANG_TASKS, MAX_NODES, MAX_STAGES, MAX_TASKS_PER_STAGE};
use ohm_cellstate::{Bytes, Invalid, Name, NodeSpec, Span, Time, require};
use serde::Serialize;

use self::source::{Place, Source};
use self::spool::Spool;
use crate::scenario::{Action, Event};
use crate::work::Arrival;

/// What a memory of 1 stands for, in traces that give it as a fraction of their largest machine's.
const LARGEST_MEMORY: Bytes = Bytes(256 << 30);

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum Format {
    Swf,
    Google2011,
    Openb,
    Swim,
    Eagle,
    Rumen,
    Sls,
    Alibaba2017,
    Ohm,
}

type Read = fn(&mut Source, &mut Loader) -> Result<()>;

/// A format may have a file for jobs and another for nodes.
const READERS: [(Format, Read); 13] = [
    (Format::Swf, swf::read),
    (Format::Google2011, google::read_tasks),
    (Format::Google2011, google::read_machines),
    (Format::Openb, openb::read_pods),
    (Format::Openb, openb::read_nodes),
    (Format::Swim, swim::read),
    (Format::Eagle, eagle::read),
    (Format::Rumen, hadoop::read_rumen),
    (Format::Rumen, hadoop::read_topology),
    (Format::Sls, hadoop::read_sls),
    (Format::Sls, hadoop::read_topology),
    (Format::Alibaba2017, alibaba::read),
    (Format::Ohm, history::read),
];

/// Records that have one thing in common, and where the first of them is.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Remark {
    pub reason: String,
    pub records: u64,
    pub first: String,
}

#[derive(Clone, Debug, Default)]
pub struct Remarks(Vec<Remark>);

impl Remarks {
    pub fn add(&mut self, reason: &str, records: u64, place: impl ToString) {
        match self.0.iter_mut().find(|remark| remark.reason == reason) {
            Some(remark) => remark.records += records,
            None if records == 0 => {}
            None => self.0.push(Remark { reason: reason.into(), records, first: place.to_string() }),
        }
    }

    pub fn list(&self) -> &[Remark] {
        &self.0
    }

    pub fn total(&self) -> u64 {
        self.0.iter().map(|remark| remark.records).sum()
    }
}

/// The time that a scheduler takes over a decision.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ThinkTime {
    pub job: Span,
    pub task: Span,
}

/// All that a trace holds but its jobs.
#[derive(Debug, Default)]
pub struct Contents {
    pub jobs: u64,
    pub tasks: u64,
    /// Those that its jobs name, and `None` if some name none.
    pub queues: BTreeSet<Option<Name>>,
    /// A node with no CPU is a host of unknown size.
    pub nodes: Vec<NodeSpec>,
    pub events: Vec<Event>,
    pub think_times: BTreeMap<Name, ThinkTime>,
    /// Records that could not be used.
    pub skipped: Remarks,
    /// Records that are used, but not quite as they stand.
    pub adjusted: Remarks,
    /// What may be a sign of damage, and may as well be how the file was saved.
    pub doubts: Vec<String>,
    pub needs_ports: bool,
}

pub struct Trace {
    pub name: String,
    pub contents: Contents,
    spool: Spool,
    /// The first arrival, which is time 0 of a replay.
    origin: Time,
}

impl Trace {
    /// Reads the files of one trace, such as its jobs and its nodes.
    pub fn load(paths: &[PathBuf], format: Option<Format>) -> Result<Self> {
        let mut loader = Loader::new()?;
        for path in google::with_tables(paths)? {
            let mut source = Source::open(&path)?;
            recognise(&source, &path, format)?(&mut source, &mut loader)?;
            loader.contents.doubts.append(&mut source.doubts);
        }
        google::end_runs(&mut loader)?;
        let Loader { mut contents, spool, first_arrival, .. } = loader;
        let name = paths.iter().map(|path| path.display()).join(", ");
        let Some(origin) = first_arrival else {
            let reasons = contents.skipped.list().iter().map(|remark| {
                format!("; {} skipped, first at {}: {}", remark.records, remark.first, remark.reason)
            });
            return Err(Invalid::new(name, format!("has no job to replay{}", reasons.format(""))).into());
        };
        contents.events.iter_mut().for_each(|event| event.at = Time((event.at - origin).0.max(0)));
        Ok(Self { name, contents, spool, origin })
    }

    /// In the order of their arrival.
    pub fn jobs(&self) -> impl Iterator<Item = Result<Arrival>> {
        self.spool.in_order().map_ok(|job| Arrival { at: Time((job.at - self.origin).0), ..job })
    }
}

/// The reader that gets furthest into the start of the file. The one of a damaged file so gets to name the damage.
fn recognise(source: &Source, path: &Path, named: Option<Format>) -> Result<Read> {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let by_extension = [(".swf", Format::Swf), (".tr", Format::Eagle)]
        .into_iter()
        .find_map(|(extension, format)| name.trim_end_matches(".gz").ends_with(extension).then_some(format));
    let mut scored = Vec::new();
    for (format, read) in READERS.into_iter().filter(|(format, _)| named.is_none_or(|named| named == *format))
    {
        let mut start = source.start();
        _ = read(&mut start, &mut Loader::new()?);
        scored.push(((start.understood, Some(format) == by_extension), format, read));
    }
    let best = scored.into_iter().max_set_by_key(|(score, ..)| *score);
    let formats = <Format as strum::VariantNames>::VARIANTS.join(", ");
    match best[..] {
        [(_, _, read), ..] if named.is_some() || best.len() == 1 => Ok(read),
        [((0, _), ..), ..] => {
            let place = source.start().first_line()?;
            Err(place.fault(format_args!(
                "is in no format that ohm knows; name one with --format ({formats}) to see what is wrong"
            )))
        }
        // A topology serves both of Hadoop's formats.
        [(_, Format::Rumen, read), (_, Format::Sls, _)] => Ok(read),
        _ => {
            let names = best.iter().map(|(_, format, _)| format).dedup().join(" or ");
            Err(Invalid::new(path.display(), format_args!("could be {names}; say which with --format"))
                .into())
        }
    }
}

/// Where readers put what they find.
struct Loader {
    contents: Contents,
    spool: Spool,
    first_arrival: Option<Time>,
    node_names: BTreeSet<Name>,
    google: google::Runs,
}

impl Loader {
    fn new() -> Result<Self> {
        let (contents, first_arrival, node_names, google) = Default::default();
        Ok(Self { contents, spool: Spool::new()?, first_arrival, node_names, google })
    }

    fn job(&mut self, job: Arrival, place: &Place) -> Result<()> {
        let most_tasks = if job.gang { MAX_GANG_TASKS } else { MAX_TASKS_PER_STAGE.into() };
        if job.stages.len() > MAX_STAGES || job.tasks() > most_tasks {
            return self.skip("the job is over a limit on tasks or stages", place);
        }
        for (spec, _) in &job.stages {
            spec.shape.validate().map_err(|fault| fault.within(place))?;
        }
        self.first_arrival = Some(self.first_arrival.map_or(job.at, |first| first.min(job.at)));
        self.contents.jobs += 1;
        self.contents.needs_ports |= job.needs_ports();
        self.contents.tasks += job.tasks();
        self.contents.queues.insert(job.queue.clone());
        self.spool.push(&job)
    }

    fn node(&mut self, spec: NodeSpec, place: &Place) -> Result<()> {
        require!(self.node_names.len() < MAX_NODES, place, "is over the limit of {MAX_NODES} nodes");
        require!(self.node_names.insert(spec.name.clone()), place, "there is a node {:?} already", spec.name);
        self.contents.nodes.push(spec);
        Ok(())
    }

    fn event(&mut self, at: Time, node: Name, action: Action) {
        self.contents.events.push(Event { at, node, action });
    }

    /// Returns as [`Loader::job`] does, in whose place it is called.
    fn skip(&mut self, reason: &str, place: &Place) -> Result<()> {
        self.contents.skipped.add(reason, 1, place);
        Ok(())
    }

    fn adjust(&mut self, reason: &str, place: &Place) {
        self.contents.adjusted.add(reason, 1, place);
    }
}
