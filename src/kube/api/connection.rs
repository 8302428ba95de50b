//! Finds the API server and the credentials, and makes single calls.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use arc_swap::ArcSwap;
use bytes::Bytes;
use http::header::{ACCEPT, CONTENT_TYPE, RETRY_AFTER, USER_AGENT};
use http::{Method, Request, StatusCode};
use kube::client::Body;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};
use ohm_cellstate::Invalid;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::Notify;
use tokio::sync::futures::Notified;

use super::failure::Failure;
use super::metrics::Metrics;

/// The API server takes the part before the slash as the manager of the fields that we write.
const AGENT: &str = concat!("ohm/", env!("CARGO_PKG_VERSION"));
const JSON: &str = "application/json";
pub const READ_TIMEOUT: Duration = Duration::from_secs(20);
const RELOAD_INTERVAL: Duration = Duration::from_secs(1);
const COMPLAINT_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Connection(Arc<Shared>);

struct Shared {
    kubeconfig: Option<PathBuf>,
    address: String,
    client: ArcSwap<Client>,
    reloaded: Mutex<Instant>,
    replaced: Notify,
    complained: Mutex<FxHashMap<&'static str, Instant>>,
    metrics: Metrics,
}

#[derive(Clone, Copy, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Purpose {
    Version,
    List,
    Watch,
    ReadPod,
    Binding,
    Eviction,
    Status,
    Event,
    Lease,
}

pub struct Call {
    purpose: Purpose,
    method: Method,
    pub path: String,
    content_type: &'static str,
    body: Vec<u8>,
}

impl Call {
    pub fn get(purpose: Purpose, path: String) -> Self {
        Self { purpose, method: Method::GET, path, content_type: JSON, body: Vec::new() }
    }

    pub fn post(purpose: Purpose, path: String, body: &impl Serialize) -> Self {
        let body = serde_json::to_vec(body).expect("every key is a string");
        Self { purpose, method: Method::POST, path, content_type: JSON, body }
    }

    pub fn put(purpose: Purpose, path: String, body: &impl Serialize) -> Self {
        Self { method: Method::PUT, ..Self::post(purpose, path, body) }
    }

    /// Merges lists by their keys, so that other conditions stay. Custom resources do not take it.
    pub fn strategic_patch(purpose: Purpose, path: String, body: &impl Serialize) -> Self {
        Self { content_type: "application/strategic-merge-patch+json", ..Self::patch(purpose, path, body) }
    }

    pub fn patch(purpose: Purpose, path: String, body: &impl Serialize) -> Self {
        let content_type = "application/merge-patch+json";
        Self { method: Method::PATCH, content_type, ..Self::post(purpose, path, body) }
    }
}

impl Connection {
    /// Without a file: `$KUBECONFIG`, the service account of the pod that this runs in, then `~/.kube/config`.
    pub async fn open(kubeconfig: Option<&Path>) -> Result<Self> {
        let (client, address) = build_client(kubeconfig).await?;
        let connection = Self(Arc::new(Shared {
            kubeconfig: kubeconfig.map(Path::to_owned),
            address,
            client: ArcSwap::from_pointee(client),
            reloaded: Mutex::new(Instant::now()),
            replaced: Notify::new(),
            complained: Mutex::default(),
            metrics: Metrics::new()?,
        }));
        let greeting = connection.call(Call::get(Purpose::Version, "/version".into()), READ_TIMEOUT).await;
        greeting
            .with_context(|| format!("cannot use the Kubernetes API server at {}", connection.address()))?;
        Ok(connection)
    }

    pub fn address(&self) -> String {
        self.0.address.clone()
    }

    pub fn register_metrics(&self, registry: &prometheus::Registry) -> prometheus::Result<()> {
        self.0.metrics.register(registry)
    }

    pub(super) fn metrics(&self) -> &Metrics {
        &self.0.metrics
    }

    /// An outage fails thousands of calls, so each topic is logged only now and then.
    pub(super) fn complain(&self, topic: &'static str, complaint: impl Display) {
        let mut complained = self.0.complained.lock();
        if complained.get(topic).is_none_or(|last| last.elapsed() >= COMPLAINT_INTERVAL) {
            complained.insert(topic, Instant::now());
            drop(complained);
            tracing::warn!("{complaint}");
        }
    }

    pub(super) async fn fetch<T: DeserializeOwned>(&self, call: Call, limit: Duration) -> Result<T, Failure> {
        serde_json::from_slice(&self.call(call, limit).await?).map_err(Failure::broken)
    }

    pub(super) async fn call(&self, call: Call, limit: Duration) -> Result<Bytes, Failure> {
        let began = Instant::now();
        let body = self.stream(call, limit).await?;
        within(limit.saturating_sub(began.elapsed()), body.collect_bytes()).await?.map_err(Failure::broken)
    }

    /// Returns once the head of a successful answer is in.
    pub(super) async fn stream(&self, call: Call, limit: Duration) -> Result<Body, Failure> {
        let request = Request::builder()
            .method(call.method)
            .uri(call.path)
            .header(USER_AGENT, AGENT)
            .header(ACCEPT, JSON)
            .header(CONTENT_TYPE, call.content_type)
            .body(Body::from(call.body))
            .map_err(Failure::broken)?;
        let client = self.0.client.load_full();
        let response =
            within(limit, client.send(request)).await.and_then(|sent| sent.map_err(Failure::broken));
        let code = response.as_ref().ok().map(|response| response.status());
        let labels = [call.purpose.into(), code.as_ref().map_or("none", StatusCode::as_str)];
        self.metrics().requests.with_label_values(&labels).inc();

        let (head, body) = response?.into_parts();
        if head.status.is_success() {
            return Ok(body);
        }
        if head.status == StatusCode::UNAUTHORIZED {
            self.reconnect().await;
        }
        let retry_after_s = head.headers.get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
        let body = within(limit, body.collect_bytes()).await?.map_err(Failure::broken)?;
        Err(Failure::rejected(head.status, &body, Duration::from_secs(retry_after_s.unwrap_or(0))))
    }

    /// Ready once the connections that are open now have been given up.
    pub(super) fn replaced(&self) -> Notified<'_> {
        self.0.replaced.notified()
    }

    /// Opens new connections from now on, with the credentials read afresh. Left to itself, the client rereads a
    /// token file once a minute, and a kubeconfig or a certificate never.
    pub(super) async fn reconnect(&self) {
        {
            let mut reloaded = self.0.reloaded.lock();
            if reloaded.elapsed() < RELOAD_INTERVAL {
                return;
            }
            *reloaded = Instant::now();
        }
        match build_client(self.0.kubeconfig.as_deref()).await {
            Ok((client, address)) if address == self.0.address => {
                self.0.client.store(Arc::new(client));
                self.0.replaced.notify_waiters();
            }
            Ok((_, other)) => {
                self.complain("reload", format_args!("restart ohm to use the cluster at {other}"))
            }
            Err(error) => self.complain("reload", format_args!("cannot reload the credentials: {error:#}")),
        }
    }
}

pub async fn within<T>(limit: Duration, work: impl Future<Output = T>) -> Result<T, Failure> {
    tokio::time::timeout(limit, work).await.map_err(|_| Failure::Silent)
}

/// The client, and the address that it calls.
async fn build_client(kubeconfig: Option<&Path>) -> Result<(Client, String)> {
    let is_set = |variable| std::env::var_os(variable).is_some_and(|value| !value.is_empty());
    let (source, file) = match kubeconfig {
        Some(path) => (path.display().to_string(), Some(Kubeconfig::read_from(path))),
        None if is_set("KUBECONFIG") => ("$KUBECONFIG".into(), Some(Kubeconfig::read())),
        None if is_set("KUBERNETES_SERVICE_HOST") => ("this pod's service account".into(), None),
        None => ("~/.kube/config (see --kubeconfig)".into(), Some(Kubeconfig::read())),
    };
    let invalid = |error: &dyn Display| Invalid::new(&source, error.to_string());
    let mut config = match file {
        Some(file) => {
            let file = file.map_err(|error| invalid(&error))?;
            let config = Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await;
            config.map_err(|error| invalid(&error))?
        }
        None => Config::incluster().map_err(|error| invalid(&error))?,
    };
    // The client's own retries would write after the lease has run out, and hide that an outcome is unknown.
    config.default_retry = false;
    config.disable_compression = true;
    let address = config.cluster_url.to_string().trim_end_matches('/').to_owned();
    // This may run a credential plugin.
    let client = tokio::task::spawn_blocking(|| Client::try_from(config)).await?;
    Ok((client.map_err(|error| invalid(&error))?, address))
}
