//! Tests of the simulator and the trace readers, on the real cell and schedulers.

mod architectures;
mod flow;
mod formats;
mod fuzz;
mod fuzzy;
mod harness;
mod locality;
mod mangler;
mod omega;
mod pack;
mod real_data;
mod reports;
mod scenarios;
mod speculation;
