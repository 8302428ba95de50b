//! The server: a cell, its scheduler threads, the recorder that makes it durable, and the HTTP API.

mod agent_socket;
mod backups;
mod conflicts;
mod forecasts;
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
use ohm_cellstate::{Cell, Name};
use ohm_schedulers::pool::{Clock, SharedCell};
use tokio::net::TcpListener;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use self::metrics::Metrics;
use self::recorder::{Journal, Recorder, RecorderHandle};
use self::schedulers::Schedulers;
pub use self::views::queue_views;
use crate::config::Config;
use crate::home::{Access, Home};
use crate::protocol::CellId;
use crate::store::{Durability, Store};

/// How long requests that are under way get to finish at shutdown.
const DRAIN_REQUESTS: Duration = Duration::from_secs(5);

pub struct ServerOptions {
    pub home: Home,
    pub config: Config,
    pub listen: SocketAddr,
    /// It serves one `ohm run`: nothing is synced, and no other node will join.
    pub is_embedded: bool,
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
        let ServerOptions { home, config, listen, is_embedded } = options;
        let durability = if is_embedded { Durability::Scratch } else { Durability::Synced };
        let (store, state) = Store::open(&home.server_dir(), durability)?;
        let listener =
            TcpListener::bind(listen).await.with_context(|| format!("cannot listen on {listen}"))?;
        let url = format!("http://{}", listener.local_addr()?);

        let (clock, cell_id) = (Clock::start(state.time()), store.cell_id);
        let mut cell = Cell::open(state.clone(), clock.now());
        let seatings = config.lineup.install(&mut cell)?;
        let metrics = Arc::new(Metrics::new(&seatings)?);
        let (journal, batches) = Journal::new(metrics.clone());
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
            stopping: CancellationToken::new(),
        });
        let listener = listener.tap_io(|connection| _ = connection.set_nodelay(true));
        let serve = axum::serve(listener, http::router(app.clone()))
            .with_graceful_shutdown(app.stopping.clone().cancelled_owned());
        Ok(Self { app, url, http: tokio::spawn(serve.into_future()), recorder })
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

/// Tokens outlast a restart, so that clients and agents carry on. Deleting the file replaces its token.
fn kept_or_new_token(file: &Path) -> String {
    let kept = Access::read(file).ok().flatten().map(|access| access.token).filter(|token| token.len() >= 32);
    kept.unwrap_or_else(|| format!("ohm_{:032x}{:032x}", rand::random::<u128>(), rand::random::<u128>()))
}
