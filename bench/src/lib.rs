//! Benchmarks. They use the production cell and schedulers, or drive the real binary from outside.

pub mod commit;
mod report;
pub mod service;
