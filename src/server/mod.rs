//! The server: a cell, its scheduler threads, the recorder that makes it durable, and the HTTP API.

mod access;
mod activity;
mod agent_news;
mod agent_socket;
mod backups;
mod conflicts;
mod forecasts;
mod host;
mod http;
mod links;
mod listener;
mod metrics;
mod network;
mod node_map;
mod orders;
mod outside;
mod overview;
mod recorder;
mod rendezvous;
mod schedulers;
mod targets;
mod think;
#[cfg(test)]
mod trials;
mod views;
mod why;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use ohm_cellstate::{Cell, Name, State};
use ohm_schedulers::pool::{Clock, SharedCell};
use tokio::net::TcpListener;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use self::access::{Keyring, OwnTokens};
pub use self::host::Host;
use self::metrics::Metrics;
pub use self::metrics::register;
use self::network::Exposure;
pub use self::network::Network;
use self::recorder::{Journal, Recorder, RecorderHandle};
use self::schedulers::{Outside, Schedulers};
pub use self::views::queue_views;
use crate::config::Config;
use crate::home::{Access, Home};
use crate::kube::Desk;
use crate::protocol::CellId;
use crate::store::{Durability, Store};

/// How long requests that are under way get to finish at shutdown.
const DRAIN_REQUESTS: Duration = Duration::from_secs(5);

pub struct ServerOptions {
    pub home: Home,
    pub config: Config,
    pub network: Network,
    pub purpose: Purpose,
}

pub enum Purpose {
    Lasting,
    /// It serves one `ohm run`: nothing is synced, and no other node will join.
    Embedded,
    /// Kubernetes is the store, and its driver fills the cell.
    Kubernetes(Arc<Desk>),
}

/// What the request handlers share.
struct App {
    recorder: RecorderHandle,
    schedulers: Schedulers,
    forecasts: forecasts::Turn,
    activity: activity::Activity,
    surveyor: node_map::Surveyor,
    metrics: Arc<Metrics>,
    /// As it was at the start.
    config: Config,
    clock: Clock,
    cell_id: CellId,
    owner: Name,
    keyring: Keyring,
    own_tokens: OwnTokens,
    is_embedded: bool,
    /// In Kubernetes mode.
    desk: Option<Arc<Desk>>,
    stopping: CancellationToken,
}

pub struct Server {
    app: Arc<App>,
    http: JoinHandle<()>,
    recorder: JoinHandle<Result<()>>,
}

impl Server {
    /// Recovers the cell and starts to serve it. Nothing is scheduled or answered before recovery is complete.
    pub async fn start(options: ServerOptions) -> Result<Self> {
        let ServerOptions { home, config, network, purpose } = options;
        let (is_embedded, dir) = (matches!(purpose, Purpose::Embedded), home.server_dir());
        let outside = Outside::of(&purpose);
        let ((store, state), desk) = match purpose {
            Purpose::Lasting => (Store::open(&dir, Durability::Synced)?, None),
            Purpose::Embedded => (Store::open(&dir, Durability::Scratch)?, None),
            Purpose::Kubernetes(desk) => ((Store::blank(&dir)?, State::default()), Some(desk)),
        };
        let listener = bind(network.listen).await?;
        let Exposure { tls, local, public } = network.expose(listener.local_addr()?, &home)?;
        let owner = crate::account::name();
        let keyring = Keyring::load(&store, &state, &owner)?;
        let own_tokens = OwnTokens::open(&home, [local, public], &owner, &store, &keyring)?;

        let (clock, cell_id) = (Clock::start(state.time()), store.cell_id);
        let mut cell = Cell::open(state.clone(), clock.now());
        let seatings = config.lineup.install(&mut cell)?;
        let metrics = Arc::new(Metrics::new(&seatings)?);
        let (journal, batches) = Journal::new(metrics.clone(), desk.clone());
        let shared = SharedCell::new(cell, clock, journal.clone());
        let (recorder, handle) = Recorder::new(shared.clone(), journal, batches, store, state, &config)?;
        let schedulers =
            Schedulers::start(shared, metrics.clone(), config.lineup.clone(), seatings, outside)?;
        let recorder = tokio::task::spawn_blocking(|| recorder.run());

        let app = Arc::new(App {
            recorder: handle,
            schedulers,
            forecasts: Default::default(),
            activity: Default::default(),
            surveyor: Default::default(),
            metrics,
            config,
            clock,
            cell_id,
            owner,
            keyring,
            own_tokens,
            is_embedded,
            desk,
            stopping: CancellationToken::new(),
        });
        tokio::spawn(activity::record(app.clone()));
        let serve = listener::serve(listener, tls, http::router(app.clone()), app.stopping.clone());
        Ok(Self { app, http: tokio::spawn(serve), recorder })
    }

    /// Answers for health and metrics, which need no token, on a second address too. Returns the one that it got.
    pub async fn open_probes(&self, address: SocketAddr) -> Result<SocketAddr> {
        let listener = bind(address).await?;
        let address = listener.local_addr()?;
        let probes = axum::Router::from(http::probes()).with_state(self.app.clone());
        tokio::spawn(axum::serve(listener, probes).into_future());
        Ok(address)
    }

    pub fn host(&self) -> Host {
        Host(self.app.clone())
    }

    pub fn client_access(&self) -> Access {
        self.app.own_tokens.client.access()
    }

    pub fn agent_access(&self) -> Access {
        self.app.own_tokens.agent.access()
    }

    /// Serves until `stop` is ready, or until a write fails. Running tasks are left to their agents either way.
    pub async fn run_until<T>(mut self, stop: impl Future<Output = Result<T>>) -> Result<T> {
        let stopped = tokio::select! {
            stopped = stop => stopped,
            failed = &mut self.recorder => {
                failed.context("the recorder failed")?.context("cannot write to the disk, so the server has stopped")?;
                unreachable!("the recorder returns only an error until it is told to stop");
            }
        };
        self.app.stopping.cancel();
        _ = tokio::time::timeout(DRAIN_REQUESTS, self.http).await;
        self.app.recorder.stop();
        self.recorder.await.context("the recorder failed")??;
        stopped
    }
}

async fn bind(address: SocketAddr) -> Result<TcpListener> {
    TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))
}
