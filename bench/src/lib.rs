//! The simulator and the benchmarks. They use the production cell and schedulers, or drive the real binary from outside.

pub mod backlog;
pub mod cluster;
pub mod commit;
pub mod conflicts;
pub mod flow;
pub mod lab;
pub mod pack;
pub mod policies;
mod probe;
pub mod race;
pub mod report;
pub mod scenario;
pub mod service;
pub mod sim;
pub mod speculation;
pub mod study;
pub mod trace;
pub mod work;
