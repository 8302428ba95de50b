//! The agent: a node's link to the server.
//!
//! It starts no task itself. The [`keeper`], a process of its own, does, so tasks outlive a dead or frozen agent
//! and are still stopped when the lease lapses.

mod accounts;
mod gauge;
mod hardware;
pub mod keeper;
mod keeper_link;
mod logs;
pub mod next_tasks;
pub mod register;
mod server_link;
mod simulation;
mod socket;
mod wire;

use std::path::PathBuf;

use anyhow::{Context, Result};
use ohm_cellstate::{Invalid, NodeSpec, check_name};
use tokio::sync::oneshot;

pub use self::hardware::{NodeArgs, host_name};
use self::keeper_link::KeeperLink;
use self::server_link::ServerLink;
pub use self::server_link::ServerSource;
use self::simulation::Simulation;
use crate::home::{self, Home};

pub struct AgentOptions {
    pub home: Home,
    pub server: ServerSource,
    pub node: NodeArgs,
    pub mode: Mode,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// Tasks run on when this process ends, until their lease lapses.
    Lasting,
    /// Tasks are stopped as soon as this process ends.
    Embedded,
    /// So many nodes whose tasks start no process.
    Simulated(u32),
}

/// Runs until the node is removed or turned away for good. `joined` hears of the first time that it is accepted.
pub async fn run(options: AgentOptions, joined: oneshot::Sender<()>) -> Result<()> {
    let AgentOptions { home, server, node, mode } = options;
    let name = node
        .name
        .clone()
        .unwrap_or_else(|| if let Mode::Simulated(_) = mode { "sim".into() } else { host_name() });
    check_name("--name", &name, ".")?;
    node.host.iter().try_for_each(|host| check_name("--host", host, "."))?;
    let dir: PathBuf = home.agent_dir(&name);
    home::create_private_dir(&dir)?;
    let _lock = home::try_lock(&dir.join("agent.lock"))?.with_context(|| {
        format!("node {name:?} is live: its agent is already running here; give this one another --name")
    })?;
    let checked =
        |spec: NodeSpec| spec.validate().map(|()| spec).map_err(|fault: Invalid| fault.within("the node"));

    if let Mode::Simulated(count) = mode {
        let nodes = (0..count)
            .map(|number| checked(node.simulated(&format!("{name}-{number}"))))
            .collect::<Result<_, _>>()?;
        return ServerLink::new(server, nodes, Simulation::new(node.simulated(&name).speeds), joined)
            .run()
            .await;
    }
    let (spec, gpus) = node.detect(&name, &dir)?;
    let keeper =
        KeeperLink::new(dir, wire::Machine { node: spec.name.clone(), gpus }, mode == Mode::Embedded);
    ServerLink::new(server, vec![checked(spec)?], keeper, joined).run().await
}
