//! `ohm bench pack`.

use std::path::PathBuf;

use anyhow::Result;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::value_parser;
use ohm_bench::pack::{Placer, Test};
use strum::VariantNames;

use crate::cli::output::{Output, note};
use crate::cli::sim::{advance, progress_bar};

#[derive(clap::Args)]
pub struct Args {
    /// A node list, with the columns sn, cpu_milli, memory_mib, gpu and model
    #[arg(long, value_name = "FILE")]
    nodes: PathBuf,
    /// A pod list, with the columns name, cpu_milli, memory_mib, num_gpu, gpu_milli and perhaps gpu_spec
    #[arg(long, value_name = "FILE")]
    pods: PathBuf,
    /// It decides the order of the pods and of the nodes
    #[arg(long, value_name = "N", default_value_t = 42)]
    seed: u64,
    /// Give the means of so many seeds, from --seed on
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u64).range(1..=1000))]
    seeds: u64,
    /// ohm's default, or the published baseline
    #[arg(long, default_value_t, value_parser = PossibleValuesParser::new(Placer::VARIANTS).try_map(|name| name.parse::<Placer>()))]
    placement: Placer,
}

pub fn run(Args { nodes, pods, seed, seeds, placement }: Args, output: Output) -> Result<()> {
    let test = Test::load(&nodes, &pods)?;
    test.doubts.iter().for_each(|doubt| note(format_args!("ohm: {doubt}")));
    let bar = progress_bar(seeds, "packing")?;
    let measured =
        test.measure(placement, (0..seeds).map(|later| seed.wrapping_add(later)), || advance(&bar)(1.0))?;
    bar.finish_and_clear();
    output.print(&measured, ToString::to_string)
}
