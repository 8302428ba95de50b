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
mod policies;
mod preemption;
mod round;
mod sharing;
mod speculation;
mod threads;
mod weighted;
