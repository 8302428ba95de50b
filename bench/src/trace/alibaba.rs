//! The batch tasks of Alibaba's 2017 trace. It has no dependencies, so each row is a job, with a task per instance.

use anyhow::Result;
use ohm_cellstate::{Amounts, Bytes, Milli, StageSpec};

use super::source::Source;
use super::table::{Columns, Header, Row};
use super::{LARGEST_MEMORY, Loader};
use crate::work::{Arrival, Durations};

const COLUMNS: Columns = Columns {
    names: &[
        "create_timestamp|task_create_time",
        "modify_timestamp|task_end_time",
        "job_id",
        "task_id",
        "instance_num|number_of_instances",
        "status",
        "plan_cpu|number_of_cpus_requested_per_instance_in_the_task",
        "plan_mem|normalized_memory_requested_per_instance_in_the_task",
    ],
    header: Header::Optional,
};
const STATUSES: [&str; 7] =
    ["Terminated", "Ready", "Waiting", "Running", "Failed", "Cancelled", "Interrupted"];
const CPU_PER_CORE: f64 = 100.0;

pub(super) fn read(source: &mut Source, loader: &mut Loader) -> Result<()> {
    COLUMNS.read(source, |row| {
        let (created, ended, instances) = (row.time(0)?, row.time(1)?, row.whole(4)?);
        let name = format!("{}.{}", row.whole::<u64>(2)?, row.whole::<u64>(3)?);
        let status = STATUSES.iter().position(|status| status.eq_ignore_ascii_case(row.text(5)));
        let status = status.ok_or_else(|| row.fault(5, "a status such as Terminated"))?;
        let (cpu, memory) = (row.optional(6, Row::number)?, row.optional(7, Row::number)?);
        let unusable = match cpu {
            _ if status != 0 => format!("its status is {}, so its duration is unknown", STATUSES[status]),
            _ if ended <= created => "it does not end after it was created".into(),
            _ if instances == 0 => "it has no instances".into(),
            None | Some(0.0) => "it asks for no CPU".into(),
            Some(cpu) => {
                let cpu = Milli((cpu / CPU_PER_CORE * 1000.0).round() as i64);
                let memory = Bytes((memory.unwrap_or(0.0) * LARGEST_MEMORY.0 as f64) as i64);
                let stage = StageSpec::new(instances, Amounts::new(cpu, memory, Milli(0)).into());
                let job = Arrival::new(created, stage, Durations::Same(ended - created));
                return loader.job(Arrival { name: Some(name.into()), ..job }, row.place);
            }
        };
        loader.skip(&unusable, row.place)
    })
}
