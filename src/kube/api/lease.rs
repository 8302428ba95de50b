//! The election, on a `Lease`. Only the local monotonic clock is trusted, and never the times in the record.

use std::time::Duration;

use http::StatusCode;
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta};
use k8s_openapi::jiff::Timestamp;
use ohm_cellstate::Name;
use tokio::time::{Instant, sleep};

use super::connection::{Call, Connection, Purpose};
use super::failure::{Failure, jittered};

#[derive(Clone, Debug)]
pub struct LeaseSettings {
    pub namespace: Name,
    pub name: Name,
    /// How long a record must stay unchanged before another replica takes it.
    pub duration: Duration,
    /// How long after a renewal the leader may still begin a write.
    pub renew_deadline: Duration,
    pub retry: Duration,
}

pub struct Candidate {
    pub connection: Connection,
    pub settings: LeaseSettings,
    /// New for each campaign. So if the record names us, nobody else has led since we began to.
    identity: String,
    /// The record as we last wrote it, unless a call has failed since.
    written: Option<Lease>,
}

/// Another's claim, and since when it has looked like this.
struct Sighting {
    spec: LeaseSpec,
    since: Instant,
}

impl Sighting {
    fn has_lapsed(&self) -> bool {
        let lasts_s = self.spec.lease_duration_seconds.and_then(|seconds| seconds.try_into().ok());
        self.since.elapsed() >= Duration::from_secs(lasts_s.unwrap_or(0))
    }
}

impl Candidate {
    pub fn new(connection: &Connection, settings: &LeaseSettings) -> Self {
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let identity = format!("{host}_{:016x}", rand::random::<u64>());
        Self { connection: connection.clone(), settings: settings.clone(), identity, written: None }
    }

    /// Returns when the winning write was sent.
    pub async fn win(&mut self) -> Instant {
        let mut rival = None;
        loop {
            match self.try_to_win(&mut rival).await {
                Ok(Some(sent)) => {
                    tracing::info!("leading as {}", self.identity);
                    return sent;
                }
                Ok(None) => {}
                Err(failure) if failure.is(StatusCode::CONFLICT) => {}
                Err(failure) => self.recover("take", &failure).await,
            }
            sleep(jittered(self.settings.retry)).await;
        }
    }

    async fn try_to_win(&mut self, rival: &mut Option<Sighting>) -> Result<Option<Instant>, Failure> {
        let found = self.read().await?;
        // A record that was deleted says nothing: whoever held it may still be writing.
        if let Some(spec) = found.as_ref().map(|lease| lease.spec.clone().unwrap_or_default()) {
            let holder = spec.holder_identity.as_deref().unwrap_or_default();
            if holder.is_empty() || holder == self.identity {
                *rival = None;
            } else if rival.as_ref().is_none_or(|rival| rival.spec != spec) {
                if rival.as_ref().is_none_or(|rival| rival.spec.holder_identity != spec.holder_identity) {
                    tracing::info!("standing by while {holder} leads");
                }
                *rival = Some(Sighting { spec, since: Instant::now() });
            }
        }
        if rival.as_ref().is_some_and(|rival| !rival.has_lapsed()) {
            return Ok(None);
        }
        let mut lease = found.unwrap_or_else(|| Lease {
            metadata: ObjectMeta { name: Some(self.settings.name.to_string()), ..ObjectMeta::default() },
            spec: None,
        });
        if !self.holds(&lease) {
            let transitions = lease.spec.as_ref().and_then(|spec| spec.lease_transitions);
            lease.spec = Some(LeaseSpec {
                holder_identity: Some(self.identity.clone()),
                lease_duration_seconds: Some(self.settings.duration.as_secs_f64().ceil() as i32),
                acquire_time: Some(MicroTime(Timestamp::now())),
                lease_transitions: Some(transitions.map_or(0, |count| count.saturating_add(1))),
                ..LeaseSpec::default()
            });
        }
        self.write(lease).await.map(Some)
    }

    /// When the renewal was sent, or nothing if the lease is no longer ours.
    pub async fn renew(&mut self) -> Result<Option<Instant>, Failure> {
        self.amend(|_| {}).await
    }

    pub async fn release(&mut self) -> Result<(), Failure> {
        self.amend(|spec| spec.holder_identity = None).await.map(drop)
    }

    async fn amend(&mut self, change: impl Fn(&mut LeaseSpec)) -> Result<Option<Instant>, Failure> {
        loop {
            let (lease, is_fresh) = match self.written.take() {
                Some(lease) => (Some(lease), false),
                None => (self.read().await?, true),
            };
            let Some(mut lease) = lease.filter(|lease| self.holds(lease)) else { return Ok(None) };
            change(lease.spec.get_or_insert_default());
            match self.write(lease).await {
                Err(failure) if failure.is(StatusCode::CONFLICT) && !is_fresh => {}
                sent => return sent.map(Some),
            }
        }
    }

    fn holds(&self, lease: &Lease) -> bool {
        lease.spec.as_ref().and_then(|spec| spec.holder_identity.as_ref()) == Some(&self.identity)
    }

    async fn read(&self) -> Result<Option<Lease>, Failure> {
        match self.connection.fetch(Call::get(Purpose::Lease, self.path()), self.call_timeout()).await {
            Err(failure) if failure.is_missing() => Ok(None),
            found => found.map(Some),
        }
    }

    /// The record's version makes this fail if anyone else has written since it was read.
    async fn write(&mut self, mut lease: Lease) -> Result<Instant, Failure> {
        lease.spec.get_or_insert_default().renew_time = Some(MicroTime(Timestamp::now()));
        let call = match lease.metadata.resource_version {
            Some(_) => Call::put(Purpose::Lease, self.path(), &lease),
            None => Call::post(Purpose::Lease, self.collection(), &lease),
        };
        let sent = Instant::now();
        self.written = Some(self.connection.fetch(call, self.call_timeout()).await?);
        Ok(sent)
    }

    /// Leaves time for a second try before the deadline.
    fn call_timeout(&self) -> Duration {
        self.settings.renew_deadline / 2
    }

    fn collection(&self) -> String {
        format!("/apis/coordination.k8s.io/v1/namespaces/{}/leases", self.settings.namespace)
    }

    fn path(&self) -> String {
        format!("{}/{}", self.collection(), self.settings.name)
    }

    pub async fn recover(&self, verb: &str, failure: &Failure) {
        let LeaseSettings { namespace, name, .. } = &self.settings;
        self.connection
            .complain("lease", format_args!("cannot {verb} the lease {namespace}/{name}: {failure}"));
        // If the server's machine has vanished, every pooled connection and every watch is as dead as this one.
        if matches!(failure, Failure::Silent) {
            self.connection.reconnect().await;
        }
    }
}
