mod driver;
#[path = "../../../cellstate/tests/cell/fixture.rs"]
mod fixture;
mod interleavings;
mod openb;
mod policies;
mod round;
mod threads;
