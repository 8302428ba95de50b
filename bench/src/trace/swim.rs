//! SWIM's samples of Facebook's MapReduce jobs. They give only bytes, so tasks and durations come from a model.

use anyhow::Result;
use ohm_cellstate::{Bytes, Input, Span, StageIndex, StageSpec};

use super::Loader;
use super::source::Source;
use super::table::{Columns, Header};
use crate::work::{Arrival, Durations, Work, one_cpu};

const COLUMNS: Columns = Columns {
    names: &[
        "job|job name|name",
        "submit time|submit",
        "gap|inter job submit gap",
        "input bytes|map input bytes|input",
        "shuffle bytes|shuffle",
        "output bytes|reduce output bytes|output",
    ],
    header: Header::Optional,
};

/// A task for each so many bytes, which takes so long.
const MAP: (u64, Span) = (128 << 20, Span::from_secs(20));
const REDUCE: (u64, Span) = (1 << 30, Span::from_secs(60));

pub(super) fn read(source: &mut Source, loader: &mut Loader) -> Result<()> {
    let stage = |name: &str, bytes: u64, (per_task, duration)| {
        let tasks = bytes.div_ceil(per_task).max(1);
        let spec = StageSpec {
            name: name.into(),
            ..StageSpec::new(tasks.try_into().unwrap_or(u32::MAX), one_cpu())
        };
        (spec, Work::from(Durations::Same(duration)), Bytes((bytes / tasks) as i64))
    };
    COLUMNS.read(source, |row| {
        if ["total", "totals", "sum"].contains(&row.text(0).to_lowercase().trim_end_matches(':')) {
            return loader.skip("it is a row of totals", row.place);
        }
        let (at, _gap) = (row.time(1)?, row.span(2)?);
        let (input, shuffle, _output) = (row.whole(3)?, row.whole(4)?, row.whole::<u64>(5)?);
        let (maps, work, size) = stage("map", input, MAP);
        let work = Work { unplaced_input: Some(size), ..work };
        let mut job = Arrival { name: Some(row.text(0).into()), ..Arrival::new(at, maps, work) };
        if shuffle > 0 {
            let (reduces, work, size) = stage("reduce", shuffle, REDUCE);
            let inputs = Some([Input { size, nodes: Vec::new() }].into());
            job.stages.push((StageSpec { after: vec![StageIndex(0)], inputs, ..reduces }, work));
        }
        loader.job(job, row.place)
    })
}
