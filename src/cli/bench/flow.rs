//! `ohm bench flow`.

use std::num::NonZeroU32;
use std::path::PathBuf;

use anyhow::Result;
use ohm_bench::flow::{self, Rounds};

use crate::cli::output::{Output, note};

#[derive(clap::Args)]
pub struct Args {
    /// A minimum-cost-flow problem in the DIMACS format, which may be gzipped; - is standard input
    file: PathBuf,
    /// Then time so many rounds in which 1% of the tasks leave and as many arrive
    #[arg(long, value_name = "N")]
    warm_rounds: Option<NonZeroU32>,
    /// Of the warm rounds
    #[arg(long, default_value_t = 1, requires = "warm_rounds")]
    seed: u64,
}

pub fn run(Args { file, warm_rounds, seed }: Args, output: Output) -> Result<()> {
    let measured = flow::run(&file, warm_rounds.map(|count| Rounds { count, seed }))?;
    measured.doubts.iter().for_each(|doubt| note(format_args!("ohm: {doubt}")));
    output.print(&measured, ToString::to_string)
}
