//! The simulator: the production cell and schedulers, in virtual time. One seed gives one result.

mod agenda;
mod arrivals;
mod attempts;
mod engine;
mod gauges;
mod jobs;
mod machines;
mod meters;
mod offers;
mod overseer;
mod plan;
mod result;
mod tally;
mod thread;
mod troubles;
mod usage;

use std::io::Write;

use anyhow::Result;
use ohm_cellstate::Time;
use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

pub use self::plan::Plan;
pub use self::result::*;

/// What a caller may follow of a run, beside its result.
#[derive(Default)]
pub struct Observers<'a> {
    /// Gets a row of CSV for each attempt.
    pub attempts: Option<Box<dyn Write + 'a>>,
    /// Told now and then how much more of the run is done. The parts add up to 1.
    pub progress: Option<&'a dyn Fn(f64)>,
    /// Recounts the whole cell after every step. For tests, since it makes a run quadratic.
    pub checks_invariants: bool,
}

impl Plan<'_> {
    /// The scenario's own.
    pub fn seed(&self) -> u64 {
        self.scenario.seed
    }

    pub fn run<'a>(&'a self, seed: u64, observers: Observers<'a>) -> Result<RunResult> {
        engine::Engine::new(self, seed, observers)?.run()
    }
}

/// Each purpose has its own random numbers, so that a change to one part of a scenario leaves the others as they were.
#[derive(Clone, Copy)]
enum Stream {
    Spells,
    Estimates,
    Skew,
    Blocks,
    Signals,
    Targets,
    Workload(usize),
}

impl Stream {
    fn of(self, seed: u64) -> ChaCha8Rng {
        let mut rng = ChaCha8Rng::seed_from_u64(seed);
        // Scheduler threads count theirs up from 0.
        rng.set_stream(match self {
            Self::Spells => u64::MAX,
            Self::Estimates => u64::MAX - 1,
            Self::Skew => u64::MAX - 2,
            Self::Blocks => u64::MAX - 3,
            Self::Signals => 1 << 62,
            Self::Targets => (1 << 62) + 1,
            Self::Workload(position) => u64::MAX - 4 - position as u64,
        });
        rng
    }
}

fn seconds(time: Time) -> f64 {
    (time - Time::default()).as_secs_f64()
}
