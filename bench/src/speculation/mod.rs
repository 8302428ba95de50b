//! `ohm bench speculation`.

pub mod baselines;
