//! Tests of the real binary: real servers, agents, keepers and tasks, on loopback.

mod access;
mod api;
mod bad_input;
mod browser;
mod cluster;
mod crashes;
mod embedded;
mod flow;
mod fuzzy;
mod hosts;
mod glances;
mod jobs;
mod nodes;
mod output;
mod pack;
mod page;
mod processes;
mod real_data;
mod signals;
mod sim;
mod speculation;
mod teams;
mod tls;
mod text;
mod yarn;
