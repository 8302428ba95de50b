//! The pod and node lists of Alibaba's openb GPU trace (Weng et al., ATC 2023).

use anyhow::Result;
use ohm_cellstate::{Amounts, Bytes, Milli, NodeSpec, Shape, StageSpec};

use super::Loader;
use super::source::Source;
use super::table::{Columns, Header, Row};
use crate::work::{Arrival, Durations};

const PODS: Columns = Columns {
    names: &[
        "name",
        "cpu_milli",
        "memory_mib",
        "num_gpu",
        "gpu_milli",
        "gpu_spec",
        "creation_time",
        "deletion_time",
        "scheduled_time",
    ],
    header: Header::Required,
};
const NODES: Columns =
    Columns { names: &["sn", "cpu_milli", "memory_mib", "gpu", "model"], header: Header::Required };

/// Both lists have CPU and memory in the same columns.
fn amounts(row: &Row<'_>, gpu: Milli) -> Result<Amounts> {
    Ok(Amounts::new(Milli(row.whole::<u32>(1)?.into()), Bytes(i64::from(row.whole::<u32>(2)?) << 20), gpu))
}

pub(super) fn read_pods(source: &mut Source, loader: &mut Loader) -> Result<()> {
    PODS.read(source, |row| {
        let gpu = Milli(i64::from(row.whole::<u16>(3)?) * i64::from(row.whole::<u16>(4)?));
        let mut shape = Shape::from(amounts(row, gpu)?);
        if !row.text(5).is_empty() {
            shape
                .selector
                .push((NodeSpec::GPU_MODEL.into(), row.text(5).split('|').map(Into::into).collect()));
        }
        match (row.time(6)?, row.optional(7, Row::time)?, row.optional(8, Row::time)?) {
            (_, _, None) => {
                loader.skip("the pod was never scheduled, so its duration is unknown", row.place)?
            }
            (created, _, Some(scheduled)) if scheduled < created => {
                return Err(row.fault(8, "a time after its creation"));
            }
            (created, Some(deleted), Some(scheduled)) if deleted >= scheduled => {
                let job =
                    Arrival::new(created, StageSpec::new(1, shape), Durations::Same(deleted - scheduled));
                loader.job(Arrival { name: Some(row.text(0).into()), ..job }, row.place)?;
            }
            _ => loader.skip("the pod was not deleted after it was scheduled", row.place)?,
        }
        Ok(())
    })
}

pub(super) fn read_nodes(source: &mut Source, loader: &mut Loader) -> Result<()> {
    NODES.read(source, |row| {
        let mut node = NodeSpec::new(row.text(0), amounts(row, Milli::whole(row.whole::<u16>(3)?.into()))?);
        if !row.text(4).is_empty() {
            node.labels.insert(NodeSpec::GPU_MODEL.into(), row.text(4).into());
        }
        node.validate().map_err(|fault| fault.within(row.place))?;
        loader.node(node, row.place)
    })
}
