mod driver;
#[path = "../../../cellstate/tests/cell/fixture.rs"]
mod fixture;
mod flow;
mod forecasts;
mod fuzzy;
mod gpus;
mod interleavings;
mod mincost;
mod openb;
mod own;
mod policies;
mod preemption;
mod round;
mod sharing;
mod speculation;
mod threads;
mod weighted;

// The example of a policy finds these in `crate`, as it would among the built-in ones.
use ohm_schedulers::{Candidate, Habits, Policy, Rank, Ranked, Round, SchedulerSpec};
