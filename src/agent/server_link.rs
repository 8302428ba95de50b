//! The agent's side of the WebSocket: join, relay, keep the lease, and reconnect for ever.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use ohm_cellstate::{NodeSpec, Terms, Time};
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tokio::time::{Instant, MissedTickBehavior, interval, sleep, timeout};

use super::accounts::{Accounts, Directory};
use super::gauge::Gauge;
use super::logs;
use super::socket::{Socket, TurnedAway};
use super::wire::{ToKeeper, boot_clock};
use crate::home::{Access, Endpoint};
use crate::protocol::{CellId, Hello, Inventory, ToAgent, ToServer, Users};

const FIRST_RETRY: Duration = Duration::from_millis(25);
const SLOWEST_RETRY: Duration = Duration::from_secs(1);
const JOIN_TIMEOUT: Duration = Duration::from_secs(60);

/// What runs an agent's tasks: a keeper, or a simulation.
pub trait Runner {
    /// Starts afresh for a new connection, and returns the node's identity and everything that it holds.
    async fn attach(&mut self, cell: CellId, terms: Terms) -> Result<(u64, Inventory)>;
    async fn send(&mut self, items: Vec<ToKeeper>) -> Result<()>;
    /// Loses nothing if it is dropped before it is ready.
    async fn reports(&mut self) -> Result<Vec<ToServer>>;
    fn log_dir(&self) -> Option<PathBuf>;
}

pub enum ServerSource {
    Known(Access),
    /// Read again for each connection, since a restarted server may listen elsewhere.
    JoinFile(PathBuf),
    /// The server that this agent is part of. The file has the address for other machines, so only its token is used.
    Own {
        local: Endpoint,
        join_file: PathBuf,
    },
}

impl ServerSource {
    fn access(&self) -> Result<Access> {
        let read = |path: &PathBuf| {
            Access::read(path)?
                .with_context(|| format!("{} does not exist; `ohm serve` writes it", path.display()))
        };
        match self {
            Self::Known(access) => Ok(access.clone()),
            Self::JoinFile(path) => read(path),
            Self::Own { local, join_file } => Ok(local.with(read(join_file)?.token)),
        }
    }
}

pub struct ServerLink<R> {
    server: ServerSource,
    nodes: Vec<NodeSpec>,
    runner: R,
    directory: Directory,
    process: u64,
    joined: Option<oneshot::Sender<()>>,
    retry_in: Duration,
}

impl<R: Runner> ServerLink<R> {
    pub fn new(server: ServerSource, nodes: Vec<NodeSpec>, runner: R, joined: oneshot::Sender<()>) -> Self {
        Self {
            server,
            nodes,
            runner,
            directory: Directory::open(),
            process: rand::random(),
            joined: Some(joined),
            retry_in: FIRST_RETRY,
        }
    }

    pub async fn run(mut self) -> Result<()> {
        let mut last_complaint = String::new();
        loop {
            let error = match self.session().await {
                Ok(()) => {
                    tracing::info!("the node has been removed, so its agent has stopped");
                    return Ok(());
                }
                // Once it has tasks to look after, an agent outlasts even a refusal: the server may be put right.
                Err(error) if error.is::<TurnedAway>() && self.joined.is_some() => return Err(error),
                Err(error) => format!("{error:#}"),
            };
            if error != last_complaint || self.retry_in == FIRST_RETRY {
                tracing::warn!("no link to the server, trying again: {error}");
                last_complaint = error;
            }
            // Spread out, so that the agents of a restarted server do not all come at once.
            sleep(self.retry_in.mul_f64(rand::random_range(0.5..1.0))).await;
            self.retry_in = (self.retry_in * 2).min(SLOWEST_RETRY);
        }
    }

    /// Returns `Ok` only when the node is dismissed.
    async fn session(&mut self) -> Result<()> {
        let (mut socket, terms, hello_sent) =
            timeout(JOIN_TIMEOUT, self.say_hello()).await.context("the server does not answer")??;
        let mut heartbeat = interval(terms.heartbeat_every().into());
        heartbeat.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut give_up_at = Instant::now() + JOIN_TIMEOUT;
        let mut gauge = Gauge::default();
        let mut log_reads = JoinSet::new();
        loop {
            let outgoing = tokio::select! {
                // In this order, so that after a pause the agent reads what has arrived before it judges the silence.
                biased;
                items = socket.receive() => {
                    give_up_at = Instant::now() + terms.silence().into();
                    let mut for_runner = Vec::new();
                    for item in items? {
                        match item {
                            ToAgent::Welcome => {
                                self.note_welcome();
                                for_runner.push(ToKeeper::Renew(hello_sent + terms.lease));
                            }
                            ToAgent::Heard { sent } => for_runner.push(ToKeeper::Renew(sent + terms.lease)),
                            ToAgent::Order(order) => for_runner.push(ToKeeper::Order(order)),
                            ToAgent::ReadLogs { request, reads } => {
                                let dir = self.runner.log_dir();
                                let read = move || dir.map_or(logs::nothing(&reads), |dir| logs::read(&dir, &reads));
                                log_reads.spawn_blocking(move || ToServer::Logs { request, reply: read() });
                            }
                            ToAgent::Refused { cause, is_final: true } => bail!(TurnedAway(cause)),
                            ToAgent::Refused { cause, .. } => bail!(cause),
                            ToAgent::Users(users) => self.directory.ask(users),
                            ToAgent::Dismissed => return Ok(()),
                            ToAgent::Greeting { .. } => bail!("the server greeted twice"),
                        }
                    }
                    self.runner.send(for_runner).await?;
                    continue;
                }
                _ = heartbeat.tick() => {
                    anyhow::ensure!(Instant::now() < give_up_at, "the server has gone silent");
                    vec![ToServer::Heartbeat { sent: boot_clock(), reading: gauge.read() }]
                }
                accounts = self.directory.changed() => vec![ToServer::Accounts(self.pass_on(accounts?).await?)],
                reports = self.runner.reports() => reports?,
                Some(reply) = log_reads.join_next() => vec![reply?],
            };
            timeout(terms.silence().into(), socket.send(&outgoing))
                .await
                .context("the server has stopped reading")??;
        }
    }

    async fn say_hello(&mut self) -> Result<(Socket, Terms, Time)> {
        let mut socket = Socket::connect(&self.server.access()?).await?;
        let Some(ToAgent::Greeting { cell, terms, users }) = socket.receive().await?.pop() else {
            bail!("the server did not greet")
        };
        self.directory.ask(users);
        let accounts = self.directory.answer().await?;
        let (identity, inventory) = self.runner.attach(cell, terms).await?;
        let accounts = self.pass_on(accounts).await?;
        let nodes = self.nodes.iter().map(|node| NodeSpec { identity, ..node.clone() }).collect();
        let sent = boot_clock();
        socket.send(&[ToServer::Hello(Hello { process: self.process, nodes, accounts, inventory })]).await?;
        Ok((socket, terms, sent))
    }

    /// The runner hears first, so that it knows every account that the server may send a task for.
    async fn pass_on(&mut self, accounts: Accounts) -> Result<Users> {
        let names = Users::new(accounts.keys().cloned().collect());
        self.runner.send(vec![ToKeeper::Accounts(accounts)]).await.map(|()| names)
    }

    fn note_welcome(&mut self) {
        match &self.nodes[..] {
            [node] => tracing::info!("node {} has joined with {}", node.name, node.capacity),
            nodes => tracing::info!("{} nodes have joined", nodes.len()),
        }
        self.retry_in = FIRST_RETRY;
        if let Some(joined) = self.joined.take() {
            _ = joined.send(());
        }
    }
}
