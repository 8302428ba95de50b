//! The agent's side of the WebSocket: join, relay, keep the lease, and reconnect for ever.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use futures_util::{SinkExt, StreamExt};
use ohm_cellstate::{NodeSpec, Terms, Time};
use tokio::net::TcpStream;
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tokio::time::{Instant, MissedTickBehavior, interval, sleep, timeout};
use tokio_tungstenite::tungstenite::client::IntoClientRequest;
use tokio_tungstenite::tungstenite::http::header::AUTHORIZATION;
use tokio_tungstenite::tungstenite::protocol::WebSocketConfig;
use tokio_tungstenite::tungstenite::{self, Message};
use tokio_tungstenite::{MaybeTlsStream, WebSocketStream, connect_async_with_config};

use super::gauge::Gauge;
use super::logs;
use super::wire::{ToKeeper, boot_clock};
use crate::home::Access;
use crate::protocol::{self, CellId, Hello, Inventory, MAX_MESSAGE_BYTES, ToAgent, ToServer};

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
}

/// The server will never take this agent, so trying again is pointless.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct TurnedAway(String);

pub struct ServerLink<R> {
    server: ServerSource,
    nodes: Vec<NodeSpec>,
    runner: R,
    process: u64,
    joined: Option<oneshot::Sender<()>>,
    retry_in: Duration,
}

impl<R: Runner> ServerLink<R> {
    pub fn new(server: ServerSource, nodes: Vec<NodeSpec>, runner: R, joined: oneshot::Sender<()>) -> Self {
        Self { server, nodes, runner, process: rand::random(), joined: Some(joined), retry_in: FIRST_RETRY }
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
                reports = self.runner.reports() => reports?,
                Some(reply) = log_reads.join_next() => vec![reply?],
            };
            timeout(terms.silence().into(), socket.send(&outgoing))
                .await
                .context("the server has stopped reading")??;
        }
    }

    async fn say_hello(&mut self) -> Result<(Socket, Terms, Time)> {
        let access = match &self.server {
            ServerSource::Known(access) => access.clone(),
            ServerSource::JoinFile(path) => Access::read(path)?
                .with_context(|| format!("{} does not exist; `ohm serve` writes it", path.display()))?,
        };
        let mut socket = Socket::connect(&access).await?;
        let Some(ToAgent::Greeting { cell, terms }) = socket.receive().await?.pop() else {
            bail!("the server did not greet")
        };
        let (identity, inventory) = self.runner.attach(cell, terms).await?;
        let nodes = self.nodes.iter().map(|node| NodeSpec { identity, ..node.clone() }).collect();
        let sent = boot_clock();
        socket.send(&[ToServer::Hello(Hello { process: self.process, nodes, inventory })]).await?;
        Ok((socket, terms, sent))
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

struct Socket(WebSocketStream<MaybeTlsStream<TcpStream>>);

impl Socket {
    async fn connect(access: &Access) -> Result<Self> {
        let address = access
            .url
            .strip_prefix("http://")
            .ok_or_else(|| TurnedAway(format!("{} is not an http:// address", access.url)))?;
        let mut request =
            format!("ws://{}{}", address.trim_end_matches('/'), protocol::PATH).into_client_request()?;
        request.headers_mut().insert(AUTHORIZATION, format!("Bearer {}", access.token).parse()?);
        let config = WebSocketConfig::default()
            .max_message_size(Some(MAX_MESSAGE_BYTES))
            .max_frame_size(None)
            .read_buffer_size(16 << 10);
        match connect_async_with_config(request, Some(config), true).await {
            Ok((socket, _)) => Ok(Self(socket)),
            Err(tungstenite::Error::Http(response)) if response.status() == 401 => {
                bail!(TurnedAway(format!(
                    "{} refused the token; an agent needs the one in the server's join.json",
                    access.url
                )))
            }
            Err(tungstenite::Error::Http(response)) if response.status() == 404 => {
                bail!(TurnedAway(format!(
                    "{} does not speak this agent's protocol; run the same version of ohm on both",
                    access.url
                )))
            }
            Err(error) => Err(anyhow!("cannot reach {}: {error}", access.url)),
        }
    }

    async fn send(&mut self, items: &[ToServer]) -> Result<()> {
        Ok(self.0.send(Message::binary(protocol::encode_all(items))).await?)
    }

    async fn receive(&mut self) -> Result<Vec<ToAgent>> {
        loop {
            match self.0.next().await.transpose().map_err(|error| anyhow!("{error}"))? {
                Some(Message::Binary(message)) => return Ok(protocol::decode(&message)?),
                None | Some(Message::Close(_)) => bail!("the server closed the link"),
                Some(_) => {}
            }
        }
    }
}
