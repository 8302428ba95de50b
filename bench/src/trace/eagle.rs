//! The `.tr` files of the Hawk and Eagle simulators: a job per line, with the duration of each task.

use anyhow::Result;
use ohm_cellstate::Span;

use super::Loader;
use super::source::Source;
use super::table::{Columns, Header};
use crate::work::{Arrival, one_cpu, stage_of};

const COLUMNS: Columns = Columns {
    names: &["arrival", "task count", "mean duration", "a task's duration"],
    header: Header::None { is_open: true },
};
const FIRST_DURATION: usize = 3;

pub(super) fn read(source: &mut Source, loader: &mut Loader) -> Result<()> {
    COLUMNS.read(source, |row| {
        let (at, tasks, _mean) = (row.time(0)?, row.whole::<usize>(1)?, row.span(2)?);
        let durations =
            (FIRST_DURATION..row.len()).map(|column| row.span(column)).collect::<Result<Vec<_>>>()?;
        if durations.len() != tasks {
            return Err(row
                .place
                .fault(format_args!("lists {} durations for {tasks} tasks", durations.len())));
        } else if let Some(negative) = durations.iter().position(|duration| *duration < Span::ZERO) {
            return Err(row.fault(FIRST_DURATION + negative, "a number from 0"));
        }
        let (spec, work) = stage_of(durations, one_cpu());
        loader.job(Arrival::new(at, spec, work), row.place)
    })
}
