//! Calls the server's API.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use ohm_cellstate::{Invalid, JobRequest, Span};
use parking_lot::Mutex;
use reqwest::header::HeaderValue;
use reqwest::{Method, RequestBuilder, Response};
use serde::de::DeserializeOwned;

use super::output::note;
use crate::api::{IDEMPOTENCY_KEY, JobView, Problem, Submission, Submitted};
use crate::files::{MAX_BYTES, too_large};
use crate::home::{Access, Home};

/// The longest that one call waits for a job.
pub const LONG_POLL: Span = Span::from_secs(30);
/// A server that sends nothing for this long, beyond a long poll, is taken to be stuck.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(90);
/// How long a command that is already waiting for a job outlasts a restart of the server.
const OUTAGE: Duration = Duration::from_secs(600);
const RECONNECT_EVERY: Duration = Duration::from_millis(200);

/// The server did not answer, so the call may work later.
#[derive(Debug, thiserror::Error)]
#[error("cannot reach the server at {url}: {cause}")]
pub struct Unreachable {
    url: String,
    cause: String,
    /// The request may have been carried out all the same.
    may_have_arrived: bool,
}

pub struct Client {
    http: reqwest::Client,
    access: Mutex<Access>,
    /// Where a restarted server says how to reach it now.
    home: Option<Home>,
    away_since: Mutex<Option<Instant>>,
}

impl Client {
    pub fn from_environment() -> Result<Self> {
        let home = Home::from_environment()?;
        let missing = || {
            format!(
                "no server has been set up: there is no {}; start one with `ohm serve`, or use `ohm login`",
                home.access_file().display()
            )
        };
        Self::new(home.client_access()?.with_context(missing)?, Some(home))
    }

    pub fn new(access: Access, home: Option<Home>) -> Result<Self> {
        // A proxy from the environment would be sent the token.
        let http = reqwest::Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none());
        let http = match access.tls()? {
            Some(tls) => http.tls_backend_preconfigured(tls),
            // Reading the system's certificates would take longer than the call.
            None => http.tls_certs_only([]),
        };
        let http = http.connect_timeout(Duration::from_secs(10)).build()?;
        Ok(Self { http, access: access.into(), home, away_since: Mutex::default() })
    }

    pub fn url(&self) -> String {
        self.access.lock().url.clone()
    }

    /// Each part of the path is escaped, so a name cannot reach another route.
    pub fn request(&self, method: Method, path: &[&str]) -> Result<RequestBuilder> {
        let access = self.access.lock();
        let mut address = access.address()?;
        if let Some(part) = path.iter().find(|part| part.chars().all(|c| c == '.')) {
            return Err(Invalid::new(format_args!("{part:?}"), "is not an id or a name").into());
        }
        address
            .path_segments_mut()
            .expect("an HTTP address has a path")
            .pop_if_empty()
            .push("v1")
            .extend(path);
        Ok(self.http.request(method, address).bearer_auth(&access.token))
    }

    pub async fn send(&self, request: RequestBuilder) -> Result<Response> {
        let response = request.send().await.map_err(|error| self.unreachable(error))?;
        let status = response.status();
        if status.is_success() {
            *self.away_since.lock() = None;
            return Ok(response);
        }
        match response.json::<Problem>().await {
            Ok(problem) if problem.status == 503 => Err(self.unreachable(problem).into()),
            Ok(problem) => Err(problem.into()),
            Err(_) => Err(anyhow!(
                "{} answered {status}, and does not seem to be an ohm server",
                self.access.lock().url
            )),
        }
    }

    pub async fn json<T: DeserializeOwned>(&self, request: RequestBuilder) -> Result<T> {
        let body = self
            .send(request.timeout(ANSWER_TIMEOUT))
            .await?
            .bytes()
            .await
            .map_err(|error| self.unreachable(error))?;
        serde_json::from_slice(&body).context("the server's answer is not what this version of ohm expects")
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &[&str]) -> Result<T> {
        self.json(self.request(Method::GET, path)?).await
    }

    pub async fn post<T: DeserializeOwned>(&self, path: &[&str]) -> Result<T> {
        self.json(self.request(Method::POST, path)?).await
    }

    pub async fn submit(&self, job: Vec<JobRequest>, idempotency_key: Option<String>) -> Result<Submitted> {
        let body = serde_json::to_vec(&Submission { job })?;
        if body.len() > MAX_BYTES {
            return Err(too_large("the submission").into());
        }
        // With a key, it is safe to ask again when the answer is lost.
        let key = idempotency_key.unwrap_or_else(|| format!("{:032x}", rand::random::<u128>()));
        let key = HeaderValue::try_from(key)
            .map_err(|_| Invalid::new("--idempotency-key", "holds a control character"))?;
        let body = bytes::Bytes::from(body);
        let send = async || {
            self.json(
                self.request(Method::POST, &["submissions"])?
                    .header(IDEMPOTENCY_KEY, &key)
                    .body(body.clone()),
            )
            .await
        };
        match send().await {
            Err(error) if error.downcast_ref::<Unreachable>().is_some_and(|error| error.may_have_arrived) => {
                self.outlast(send).await
            }
            other => other,
        }
    }

    /// The target's status once it has finished, or after `patience`.
    pub async fn status_after(&self, target: &str, patience: Span) -> Result<JobView> {
        self.json(self.request(Method::GET, &["jobs", target])?.query(&[("wait", patience)])).await
    }

    /// Repeats a call for as long as it fails only because the server is away.
    pub async fn outlast<T>(&self, mut call: impl AsyncFnMut() -> Result<T>) -> Result<T> {
        loop {
            match call().await {
                Err(error) if error.is::<Unreachable>() && self.home.is_some() => {
                    if self.away_since.lock().get_or_insert_with(Instant::now).elapsed() > OUTAGE {
                        return Err(error);
                    }
                }
                other => return other,
            }
            self.note_outage();
            tokio::time::sleep(RECONNECT_EVERY).await;
            if let Some(access) = self.home.as_ref().and_then(|home| home.client_access().ok()?) {
                *self.access.lock() = access;
            }
        }
    }

    fn note_outage(&self) {
        static NOTED: std::sync::Once = std::sync::Once::new();
        NOTED.call_once(|| note("ohm: the server is away; waiting for it to come back"));
    }

    pub fn unreachable(&self, error: impl Into<anyhow::Error>) -> Unreachable {
        let error = error.into();
        let may_have_arrived =
            !error.downcast_ref::<reqwest::Error>().is_some_and(reqwest::Error::is_connect);
        Unreachable {
            url: self.access.lock().url.clone(),
            cause: error.root_cause().to_string(),
            may_have_arrived,
        }
    }
}
