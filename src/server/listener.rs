//! Accepts connections: TLS from anywhere, and plain HTTP on the same port only over loopback.
//!
//! Each has a task of its own from its first byte, so one that stalls holds up no other.

use std::collections::VecDeque;
use std::io;
use std::net::IpAddr;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use axum::Router;
use axum::serve::Listener;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Notify;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_util::either::Either;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::api::Problem;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// Also how long a connection may lie idle. Clients give theirs up sooner, so they do not reuse one as it closes.
const HEADER_TIMEOUT: Duration = Duration::from_secs(120);
/// A connection from another machine is closed if it has shown no token by the time that so many more have come.
const MOST_STRANGERS: usize = 10_000;
/// The first byte of a TLS handshake, with which no HTTP request starts.
const HANDSHAKE: u8 = 22;

/// The other end of a connection. Each request has it as an extension.
pub struct Peer {
    pub address: IpAddr,
    pub has_tls: bool,
    standing: Arc<Standing>,
}

#[derive(Default)]
struct Standing {
    has_shown_token: AtomicBool,
    evicted: Notify,
}

impl Peer {
    pub fn vouch(&self) {
        self.standing.has_shown_token.store(true, Ordering::Relaxed);
    }
}

/// The latest connections from other machines. Closing the oldest, and not refusing the newest, lets no one lock
/// others out by holding connections open.
#[derive(Default)]
struct Arrivals(VecDeque<Weak<Standing>>);

impl Arrivals {
    fn add(&mut self, standing: &Arc<Standing>) {
        self.0.push_back(Arc::downgrade(standing));
        if self.0.len() > MOST_STRANGERS
            && let Some(oldest) = self.0.pop_front().and_then(|oldest| oldest.upgrade())
            && !oldest.has_shown_token.load(Ordering::Relaxed)
        {
            oldest.evicted.notify_one();
        }
    }
}

/// Returns once `stopping` is cancelled and the requests under way are answered.
pub async fn serve(
    mut listener: TcpListener,
    tls: Option<TlsAcceptor>,
    router: Router,
    stopping: CancellationToken,
) {
    let (connections, mut arrivals) = (TaskTracker::new(), Arrivals::default());
    let needs_tls = Router::new().fallback(async || {
        Problem::new(http::StatusCode::BAD_REQUEST, "off loopback this server speaks only TLS; use https://")
    });
    while let Some((stream, remote)) = stopping.run_until_cancelled(Listener::accept(&mut listener)).await {
        _ = stream.set_nodelay(true);
        let (address, standing) = (remote.ip().to_canonical(), Arc::<Standing>::default());
        if !address.is_loopback() {
            arrivals.add(&standing);
        }
        let (tls, router, needs_tls, stopping) =
            (tls.clone(), router.clone(), needs_tls.clone(), stopping.clone());
        connections.spawn(async move {
            let serve = async {
                let opened =
                    stopping.run_until_cancelled(timeout(HANDSHAKE_TIMEOUT, open(stream, tls))).await;
                let Some(Ok(Ok(stream))) = opened else { return };
                let has_tls = matches!(stream, Either::Right(_));
                let router = if has_tls || address.is_loopback() { router } else { needs_tls };
                answer(stream, Peer { address, has_tls, standing: standing.clone() }, router, &stopping)
                    .await;
            };
            tokio::select! {
                () = serve => {}
                () = standing.evicted.notified() => {}
            }
        });
    }
    drop(listener);
    connections.close();
    connections.wait().await;
}

type Stream = Either<TcpStream, Box<tokio_rustls::server::TlsStream<TcpStream>>>;

async fn open(stream: TcpStream, tls: Option<TlsAcceptor>) -> io::Result<Stream> {
    let mut first = [0];
    match tls {
        Some(tls) if stream.peek(&mut first).await? > 0 && first == [HANDSHAKE] => {
            Ok(Either::Right(Box::new(Box::pin(tls.accept(stream)).await?)))
        }
        _ => Ok(Either::Left(stream)),
    }
}

async fn answer(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    peer: Peer,
    router: Router,
    stopping: &CancellationToken,
) {
    let (peer, router) = (Arc::new(peer), TowerToHyperService::new(router));
    let service = service_fn(move |mut request: http::Request<hyper::body::Incoming>| {
        request.extensions_mut().insert(peer.clone());
        router.call(request)
    });
    let mut http = hyper::server::conn::http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(HEADER_TIMEOUT).max_buf_size(64 << 10);
    let mut connection = pin!(http.serve_connection(TokioIo::new(stream), service).with_upgrades());
    if stopping.run_until_cancelled(connection.as_mut()).await.is_none() {
        connection.as_mut().graceful_shutdown();
        _ = connection.await;
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn only_the_oldest_strangers_make_way() {
        let (mut arrivals, all) = (Arrivals::default(), vec![(); MOST_STRANGERS + 2]);
        let all = Vec::from_iter(all.iter().map(|()| Arc::<Standing>::default()));
        all[0].has_shown_token.store(true, Ordering::Relaxed);
        all.iter().for_each(|standing| arrivals.add(standing));
        let evicted = (0..all.len()).filter(|at| all[*at].evicted.notified().now_or_never().is_some());
        assert_eq!(Vec::from_iter(evicted), [1]);
    }
}
