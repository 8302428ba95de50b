//! The Standard Workload Format of the Parallel Workloads Archive. A job is a gang, with a task for each processor.

use anyhow::Result;
use ohm_cellstate::limits::MAX_NODES;
use ohm_cellstate::{NodeSpec, Span, StageSpec};

use super::Loader;
use super::source::Source;
use super::table::{Columns, Header, Row};
use crate::work::{Arrival, Durations, one_cpu};

const COLUMNS: Columns = Columns {
    names: &[
        "job number",
        "submit time",
        "wait time",
        "run time",
        "allocated processors",
        "CPU time",
        "used memory",
        "requested processors",
        "requested time",
        "requested memory",
        "status",
        "user",
        "group",
        "executable",
        "queue",
        "partition",
        "preceding job",
        "think time",
    ],
    header: Header::None { is_open: false },
};
const JOB: usize = 0;
const SUBMIT: usize = 1;
const RUN: usize = 3;
const ALLOCATED: usize = 4;
const REQUESTED: usize = 7;
const LIMIT: usize = 8;
const STATUS: usize = 10;
const USER: usize = 11;

pub(super) fn read(source: &mut Source, loader: &mut Loader) -> Result<()> {
    let (mut processors, mut nodes) = (None, None);
    let header = |comment: &str| {
        let Some((key, value)) = comment.split_once(':') else { return };
        let number = value.split([' ', '\t', ',', ';']).find(|word| !word.is_empty());
        let number = number.and_then(|number| number.parse::<usize>().ok());
        match &*key.trim().to_lowercase() {
            "maxprocs" => processors = number,
            "maxnodes" => nodes = number,
            _ => {}
        }
    };
    COLUMNS.read_with_comments(source, header, |row| read_job(row, loader))?;
    if loader.contents.nodes.is_empty() {
        for number in 0..processors.or(nodes).unwrap_or(0).min(MAX_NODES + 1) {
            loader.node(NodeSpec::new(&format!("n-{number}"), one_cpu().demand), &source.place)?;
        }
    }
    Ok(())
}

fn read_job(row: &Row<'_>, loader: &mut Loader) -> Result<()> {
    (0..row.len()).try_for_each(|column| row.number(column).map(drop))?;
    let (at, run, limit) = (row.time(SUBMIT)?, row.span(RUN)?, row.span(LIMIT)?);
    let width = [row.whole::<i32>(REQUESTED)?, row.whole(ALLOCATED)?].into_iter().find(|width| *width > 0);
    let width = match width {
        _ if at.0 < 0 => Err("the submit time is unknown"),
        _ if run.0 < 0 => Err("the run time is unknown"),
        // Its job has a record of the whole too.
        _ if (2..=4).contains(&row.whole::<i32>(STATUS)?) => {
            Err("it is one part of a job that was checkpointed")
        }
        width => width.ok_or("the number of processors is unknown"),
    };
    let width = match width {
        Ok(width) => width.unsigned_abs(),
        Err(reason) => return loader.skip(reason, row.place),
    };
    let mut stage = StageSpec::new(width, one_cpu());
    if limit > Span::ZERO {
        stage.rules.time_limit = Some(limit.max(run));
        if run > limit {
            loader.adjust("it ran past its requested time, which is raised to match", row.place);
        }
    }
    let (name, user) = (row.whole::<i64>(JOB)?.to_string(), row.whole::<i64>(USER)?.to_string());
    let job = Arrival::new(at, stage, Durations::Same(run));
    loader.job(Arrival { name: Some(name.into()), user: Some(user.into()), gang: true, ..job }, row.place)
}
