mod driver;
#[path = "../../../cellstate/tests/cell/fixture.rs"]
mod fixture;
mod forecasts;
mod interleavings;
mod openb;
mod policies;
mod round;
mod threads;
