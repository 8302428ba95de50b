//! The server: a cell, its scheduler threads, the recorder that makes it durable, and the HTTP API.

mod agent_socket;
mod backups;
mod conflicts;
mod forecasts;
mod host;
mod http;
mod links;
mod metrics;
mod orders;
mod overview;
mod recorder;
mod rendezvous;
mod schedulers;
mod targets;
mod think;
mod views;
mod why;

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::serve::ListenerExt;
use ohm_cellstate::{Cell, Name, State};
use ohm_schedulers::pool::{Clock, SharedCell};
use tokio::net::TcpListener;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

pub use self::host::Host;
use self::metrics::Metrics;
pub use self::metrics::register;
use self::recorder::{Journal, Recorder, RecorderHandle};
use self::schedulers::Schedulers;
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
    pub listen: SocketAddr,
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
    metrics: Arc<Metrics>,
    /// As it was at the start.
    config: Config,
    clock: Clock,
    cell_id: CellId,
    owner: Name,
    client_token: String,
    agent_token: String,
    is_embedded: bool,
    /// In Kubernetes mode.
    desk: Option<Arc<Desk>>,
    stopping: CancellationToken,
}

pub struct Server {
    app: Arc<App>,
    url: String,
    http: JoinHandle<std::io::Result<()>>,
    recorder: JoinHandle<Result<()>>,
}

impl Server {
    /// Recovers the cell and starts to serve it. Nothing is scheduled or answered before recovery is complete.
    pub async fn start(options: ServerOptions) -> Result<Self> {
        let ServerOptions { home, config, listen, purpose } = options;
        let (is_embedded, dir) = (matches!(purpose, Purpose::Embedded), home.server_dir());
        let ((store, state), desk) = match purpose {
            Purpose::Lasting => (Store::open(&dir, Durability::Synced)?, None),
            Purpose::Embedded => (Store::open(&dir, Durability::Scratch)?, None),
            Purpose::Kubernetes(desk) => ((Store::blank(&dir)?, State::default()), Some(desk)),
        };
        let listener = bind(listen).await?;
        let url = format!("http://{}", listener.local_addr()?);

        let (clock, cell_id) = (Clock::start(state.time()), store.cell_id);
        let mut cell = Cell::open(state.clone(), clock.now());
        let seatings = config.lineup.install(&mut cell)?;
        let metrics = Arc::new(Metrics::new(&seatings)?);
        let (journal, batches) = Journal::new(metrics.clone(), desk.clone());
        let shared = SharedCell::new(cell, clock, journal.clone());
        let (recorder, handle) = Recorder::new(shared.clone(), journal, batches, store, state, &config)?;
        let schedulers = Schedulers::start(shared, metrics.clone(), config.lineup.clone(), seatings)?;
        let recorder = tokio::task::spawn_blocking(|| recorder.run());

        let app = Arc::new(App {
            recorder: handle,
            schedulers,
            forecasts: Default::default(),
            metrics,
            config,
            clock,
            cell_id,
            owner: crate::account::name(),
            client_token: kept_or_new_token(&home.access_file()),
            agent_token: kept_or_new_token(&home.join_file()),
            is_embedded,
            desk,
            stopping: CancellationToken::new(),
        });
        let listener = listener.tap_io(|connection| _ = connection.set_nodelay(true));
        let serve = axum::serve(listener, http::router(app.clone()))
            .with_graceful_shutdown(app.stopping.clone().cancelled_owned());
        Ok(Self { app, url, http: tokio::spawn(serve.into_future()), recorder })
    }

    /// Answers for health and metrics, which need no token, on a second address too. Returns the one that it got.
    pub async fn open_probes(&self, address: SocketAddr) -> Result<SocketAddr> {
        let listener = bind(address).await?;
        let address = listener.local_addr()?;
        tokio::spawn(axum::serve(listener, http::probes().with_state(self.app.clone())).into_future());
        Ok(address)
    }

    pub fn host(&self) -> Host {
        Host(self.app.clone())
    }

    pub fn client_access(&self) -> Access {
        Access { url: self.url.clone(), token: self.app.client_token.clone() }
    }

    pub fn agent_access(&self) -> Access {
        Access { url: self.url.clone(), token: self.app.agent_token.clone() }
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

/// Tokens outlast a restart, so that clients and agents carry on. Deleting the file replaces its token.
fn kept_or_new_token(file: &Path) -> String {
    let kept = Access::read(file).ok().flatten().map(|access| access.token).filter(|token| token.len() >= 32);
    kept.unwrap_or_else(|| format!("ohm_{:032x}{:032x}", rand::random::<u128>(), rand::random::<u128>()))
}
