//! `ohm bench cluster`.

use std::path::PathBuf;

use anyhow::Result;
use ohm_bench::cluster;
use ohm_bench::trace::features::Features;

use crate::cli::output::{Output, note};

#[derive(clap::Args)]
pub struct Args {
    /// A header that names the features, then a row of numbers for each node; `-` is standard input
    #[arg(value_name = "FILE.csv")]
    file: PathBuf,
}

pub fn run(args: &Args, output: Output) -> Result<()> {
    let features = Features::load(&args.file)?;
    features.doubts.iter().for_each(|doubt| note(format_args!("ohm: {doubt}")));
    output.print(&cluster::run(&features), ToString::to_string)
}
