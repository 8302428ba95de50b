//! The pod and node lists of Alibaba's openb GPU trace (Weng et al., ATC 2023).

use std::path::Path;

use anyhow::{Result, bail};
use ohm_cellstate::{Amounts, Bytes, Milli, NodeSpec, Shape, StageSpec};

use super::source::Source;
use super::table::{Columns, Header, Row};
use super::{Contents, Loader};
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
/// The packing test needs no times, and a list may leave out the models too.
const UNTIMED_PODS: [Columns; 2] = [
    Columns { names: PODS.names.split_at(6).0, header: Header::Required },
    Columns { names: PODS.names.split_at(5).0, header: Header::Required },
];
const NODES: Columns =
    Columns { names: &["sn", "cpu_milli", "memory_mib", "gpu", "model"], header: Header::Required };

/// Both lists have CPU and memory in the same columns.
fn amounts(row: &Row<'_>, gpu: Milli) -> Result<Amounts> {
    Ok(Amounts::new(Milli(row.whole::<u32>(1)?.into()), Bytes(i64::from(row.whole::<u32>(2)?) << 20), gpu))
}

fn shape(row: &Row<'_>) -> Result<Shape> {
    let (gpus, share) = (i64::from(row.whole::<u16>(3)?), i64::from(row.whole::<u16>(4)?));
    let mut shape = Shape::from(amounts(row, Milli(gpus * share))?);
    shape.validate().map_err(|fault| fault.within(row.place))?;
    if gpus > 1 && share != Milli::ONE.0 {
        return Err(row.fault(4, "1000 for a pod of several GPUs"));
    }
    if row.len() > 5 && !row.text(5).is_empty() {
        shape.selector.push((NodeSpec::GPU_MODEL.into(), row.text(5).split('|').map(Into::into).collect()));
    }
    Ok(shape)
}

/// A node list, and the name and shape of every pod in a pod list, whether it ran or not.
pub(crate) fn read_untimed(nodes: &Path, pods: &Path) -> Result<(Contents, Vec<(String, Shape)>)> {
    let (mut loader, mut nodes, mut pods) = (Loader::new()?, Source::open(nodes)?, Source::open(pods)?);
    read_nodes(&mut nodes, &mut loader)?;
    let [with_models, without] = &UNTIMED_PODS;
    let named = |columns: &Columns| {
        let mut start = pods.start();
        _ = columns.read(&mut start, |_| bail!("only the header counts"));
        start.understood
    };
    let has_models = named(with_models) > named(without);
    let mut shapes = Vec::new();
    if has_models { with_models } else { without }.read(&mut pods, |row| {
        shapes.push((row.text(0).into(), shape(row)?));
        Ok(())
    })?;
    loader.contents.doubts.extend(nodes.doubts.into_iter().chain(pods.doubts));
    Ok((loader.contents, shapes))
}

pub(super) fn read_pods(source: &mut Source, loader: &mut Loader) -> Result<()> {
    PODS.read(source, |row| {
        let shape = shape(row)?;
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
