//! Kubernetes mode.
#![allow(dead_code, unused_imports)]

mod api;
mod objects;
mod rules;
