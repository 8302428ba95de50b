//! `ohm serve` and `ohm agent`.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use ohm_cellstate::Invalid;
use ohm_cellstate::limits::MAX_NODES;
use rustix::process::{Resource, Rlimit};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::oneshot;
use tokio_util::task::AbortOnDropHandle;

use super::output::Output;
use crate::agent::{self, AgentOptions, Mode, NodeArgs, ServerSource};
use crate::config::Config;
use crate::home::{self, Access, Home};
use crate::kube::{self, Connection, Desk};
use crate::server::{Network, Purpose, Server, ServerOptions};

/// How long the server waits for its own agent before it reports ready without it.
const OWN_AGENT_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(30);
const STOPPING: &str =
    "stopping; services go on, other tasks until `lost_after`, and the next start picks them up";

#[derive(clap::Args)]
pub struct ServeArgs {
    /// Queues, schedulers and other settings: TOML, YAML or JSON
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    network: Network,
    /// Run no tasks on this machine
    #[arg(long)]
    no_agent: bool,
    /// Also answer /healthz, /readyz and /metrics, and nothing else, on this address, which may be any
    #[arg(long, value_name = "ADDRESS")]
    probes: Option<SocketAddr>,
    /// Schedule a Kubernetes cluster's pods, and run nothing here
    #[arg(long)]
    kubernetes: bool,
    /// [default: $KUBECONFIG, the pod's service account, or ~/.kube/config]
    #[arg(long, value_name = "FILE", requires = "kubernetes")]
    kubeconfig: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct AgentArgs {
    /// A copy of the server's join.json, or a file from `ohm token create --role agent` [default: the one in OHM_DIR]
    #[arg(long, value_name = "FILE")]
    join_file: Option<PathBuf>,
    /// Join this many nodes, NAME-0 and on, whose tasks start no process and last their `estimate`
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=MAX_NODES as i64))]
    simulate: Option<u32>,
    #[command(flatten, next_help_heading = "Node")]
    node: NodeArgs,
}

pub async fn serve(args: ServeArgs, output: Output) -> Result<()> {
    let (home, config) = (Home::from_environment()?, Config::load(args.config.as_deref())?);
    let mut interrupts = Interrupts::listen()?;
    let cluster = match args.kubernetes {
        true => Some((Connection::open(args.kubeconfig.as_deref()).await?, Arc::<Desk>::default())),
        false => None,
    };
    let purpose = cluster.as_ref().map_or(Purpose::Lasting, |(_, desk)| Purpose::Kubernetes(desk.clone()));
    let settings = config.kubernetes.clone();
    let server =
        Server::start(ServerOptions { home: home.clone(), config, network: args.network, purpose }).await?;
    let (client_access, agent_access, host) = (server.client_access(), server.agent_access(), server.host());
    let probes = match args.probes {
        Some(address) => Some(server.open_probes(address).await),
        None => None,
    };
    let announce = || {
        let mut addresses = serde_json::json!({ "url": client_access.url });
        if let Some(address) = probes.transpose()? {
            addresses["probes"] = format!("http://{address}").into();
        }
        client_access.write(&home.access_file())?;
        if agent_access.certificate.is_some() {
            addresses["tls"] = agent_access.url.clone().into();
            tracing::info!("other machines reach it at {}", agent_access.url);
        }
        tracing::info!("serving on {}; clients read {}", client_access.url, home.access_file().display());
        output.print(&addresses, |_| String::new())
    };
    let serve = async {
        if let Some((connection, desk)) = cluster {
            home::create_private_dir(home.dir())?;
            announce()?;
            return kube::schedule(connection, settings, host, desk, interrupts.next()).await;
        }
        agent_access.write(&home.join_file())?;
        let own_server = ServerSource::Own { local: client_access.endpoint(), join_file: home.join_file() };
        let _agent = match args.no_agent {
            true => None,
            false => Some(
                start_agent(home.clone(), own_server, Mode::Lasting)
                    .await
                    .context("cannot run tasks on this machine (see --no-agent)")?,
            ),
        };
        // Each agent and each waiting client takes a file. Raised only now, so that the keeper's tasks do not inherit it.
        let open_files = rustix::process::getrlimit(Resource::Nofile);
        rustix::process::setrlimit(Resource::Nofile, Rlimit { current: open_files.maximum, ..open_files })?;
        announce()?;
        interrupts.next().await;
        tracing::info!("{STOPPING}");
        Ok(())
    };
    server.run_until(serve).await
}

/// The agent for the machine that a server runs on. It has joined when this returns, and ends when the handle is dropped.
pub async fn start_agent(
    home: Home,
    server: ServerSource,
    mode: Mode,
) -> Result<AbortOnDropHandle<Result<()>>> {
    let (joined, has_joined) = oneshot::channel();
    let options = AgentOptions { home, server, node: NodeArgs::default(), mode };
    let agent = AbortOnDropHandle::new(tokio::spawn(agent::run(options, joined)));
    match tokio::time::timeout(OWN_AGENT_TIMEOUT, has_joined).await {
        Ok(Err(_)) => agent.await?.and_then(|()| bail!("the agent was dismissed")),
        // A lasting one keeps trying, and what keeps it out may need the server to be up to be put right.
        Err(_) if mode == Mode::Embedded => bail!("the agent did not join"),
        _ => Ok(agent),
    }
}

pub async fn agent(args: AgentArgs, output: Output) -> Result<()> {
    let home = Home::from_environment()?;
    let server = match args.join_file {
        Some(file) => {
            let missing = || Invalid::new(file.display(), "there is no such file");
            Access::read(&file)?.ok_or_else(missing)?.tls().with_context(|| file.display().to_string())?;
            ServerSource::JoinFile(file)
        }
        None => match Access::from_environment()? {
            Some(access) if !home.join_file().exists() => ServerSource::Known(access),
            _ => ServerSource::JoinFile(home.join_file()),
        },
    };
    let mut interrupts = Interrupts::listen()?;
    let (joined, has_joined) = oneshot::channel();
    let agent = agent::run(
        AgentOptions {
            home,
            server,
            node: args.node,
            mode: args.simulate.map_or(Mode::Lasting, Mode::Simulated),
        },
        joined,
    );
    let until_interrupted = async {
        tokio::select! {
            Ok(()) = has_joined => output.print(&serde_json::json!({ "joined": true }), |_| String::new())?,
            _ = interrupts.next() => return Ok(()),
        }
        interrupts.next().await;
        tracing::info!("{STOPPING}");
        Ok(())
    };
    tokio::select! {
        dismissed = agent => dismissed,
        interrupted = until_interrupted => interrupted,
    }
}

/// Ctrl-C, SIGTERM, and the loss of the terminal.
pub struct Interrupts(Vec<(u8, Signal)>);

impl Interrupts {
    pub fn listen() -> std::io::Result<Self> {
        // Under `nohup` there is no terminal to lose, and SIGHUP must stay ignored.
        let has_terminal = std::io::IsTerminal::is_terminal(&std::io::stderr());
        let kinds = [SignalKind::interrupt(), SignalKind::terminate()]
            .into_iter()
            .chain(has_terminal.then(SignalKind::hangup));
        kinds.map(|kind| Ok((kind.as_raw_value() as u8, signal(kind)?))).collect::<Result<_, _>>().map(Self)
    }

    /// The number of the next signal.
    pub async fn next(&mut self) -> u8 {
        std::future::poll_fn(|context| {
            let number = self
                .0
                .iter_mut()
                .find_map(|(number, signal)| signal.poll_recv(context).is_ready().then_some(*number));
            number.map_or(std::task::Poll::Pending, std::task::Poll::Ready)
        })
        .await
    }
}
