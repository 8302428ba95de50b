//! A time as leader, and the check that every write passes.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::sync::{oneshot, watch};
use tokio::time::{Instant, sleep};
use tokio_util::task::AbortOnDropHandle;

use super::connection::{Call, Connection, READ_TIMEOUT};
use super::failure::Failure;
use super::lease::{Candidate, LeaseSettings};

/// How much longer than the server we wait, so that as a rule it is the server that ends a request.
const ANSWER_GRACE: Duration = Duration::from_secs(1);

/// Ends only when another holder is seen. While renewals fail, writes wait: if the same record can then be
/// renewed, nobody else has led, and an outage of the API server has cost nothing but its own length.
pub struct Term {
    standing: watch::Receiver<Standing>,
    /// A write may yet take effect, so the next leader must not start early.
    is_unsettled: Arc<AtomicBool>,
    renewals: Option<(oneshot::Sender<()>, AbortOnDropHandle<()>)>,
}

#[derive(Clone, Copy)]
enum Standing {
    Unopposed,
    Renewed { write_until: Instant, rivals_wait_until: Instant },
    Over,
}

impl Standing {
    fn renewed(sent: Instant, settings: &LeaseSettings) -> Self {
        Self::Renewed {
            write_until: sent + settings.renew_deadline,
            rivals_wait_until: sent + settings.duration,
        }
    }

    /// How long a write that begins now may take, if one may begin.
    fn allowance(self, now: Instant) -> Option<Duration> {
        match self {
            Self::Unopposed => Some(READ_TIMEOUT),
            Self::Renewed { write_until, rivals_wait_until } => {
                (now < write_until).then(|| READ_TIMEOUT.min(rivals_wait_until - now))
            }
            Self::Over => None,
        }
    }
}

impl Term {
    /// Returns once this process leads.
    pub async fn campaign(connection: &Connection, settings: &LeaseSettings) -> Self {
        let mut candidate = Candidate::new(connection, settings);
        let (publish, standing) = watch::channel(Standing::renewed(candidate.win().await, settings));
        let (resign, resignation) = oneshot::channel();
        let task = AbortOnDropHandle::new(tokio::spawn(keep_renewing(candidate, publish, resignation)));
        Self { standing, is_unsettled: Arc::default(), renewals: Some((resign, task)) }
    }

    /// Without an election.
    pub fn unopposed() -> Self {
        Self { standing: watch::channel(Standing::Unopposed).1, is_unsettled: Arc::default(), renewals: None }
    }

    pub async fn lost(&self) {
        if self.standing.clone().wait_for(|standing| matches!(standing, Standing::Over)).await.is_err() {
            std::future::pending().await
        }
    }

    /// Lets a standby take over at once.
    pub async fn resign(self) {
        if let Some((resign, task)) = self.renewals
            && !self.is_unsettled.load(Ordering::Relaxed)
        {
            _ = resign.send(());
            _ = task.await;
        }
    }

    pub(super) fn mandate(&self, connection: &Connection) -> Mandate {
        connection.metrics().leading.set(1);
        let (standing, is_unsettled) = (self.standing.clone(), self.is_unsettled.clone());
        Mandate { connection: connection.clone(), standing, is_unsettled }
    }
}

async fn keep_renewing(
    mut candidate: Candidate,
    publish: watch::Sender<Standing>,
    mut resignation: oneshot::Receiver<()>,
) {
    let is_resigning = loop {
        tokio::select! {
            asked = &mut resignation => break asked.is_ok(),
            () = sleep(candidate.settings.retry) => {}
        }
        match candidate.renew().await {
            Ok(Some(sent)) => _ = publish.send(Standing::renewed(sent, &candidate.settings)),
            Ok(None) => {
                tracing::warn!("the lease is no longer ours");
                break false;
            }
            Err(failure) => candidate.recover("renew", &failure).await,
        }
    };
    publish.send_replace(Standing::Over);
    if is_resigning && let Err(failure) = candidate.release().await {
        candidate.recover("release", &failure).await;
    }
}

/// The only way to write anything but the lease.
pub struct Mandate {
    pub connection: Connection,
    standing: watch::Receiver<Standing>,
    is_unsettled: Arc<AtomicBool>,
}

impl Mandate {
    /// Waits while the lease is overdue, and for ever once it is lost.
    pub async fn write(&self, call: Call) -> Result<(), Failure> {
        self.write_noting_expiry(call).await.0
    }

    /// Also says when the server gives up on the request, which it is told to do before a rival can lead.
    pub async fn write_noting_expiry(&self, mut call: Call) -> (Result<(), Failure>, Instant) {
        let mut standing = self.standing.clone();
        let allowance = loop {
            if let Some(allowance) = standing.borrow_and_update().allowance(Instant::now()) {
                break allowance;
            }
            // A term that was dropped renews nothing.
            if standing.changed().await.is_err() {
                std::future::pending::<()>().await;
            }
        };
        call.path += &format!("?timeout={}ms", allowance.as_millis().max(1));
        let limit = allowance + ANSWER_GRACE;
        let expiry = Instant::now() + limit;
        (self.connection.call(call, limit).await.map(drop), expiry)
    }

    pub fn leave_unsettled(&self) {
        self.is_unsettled.store(true, Ordering::Relaxed);
    }
}

impl Drop for Mandate {
    fn drop(&mut self) {
        let metrics = self.connection.metrics();
        metrics.leading.set(0);
        metrics.backlog.reset();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_begins_before_the_deadline_and_ends_before_a_rival_can_lead() {
        let sent = Instant::now();
        let [duration, renew_deadline, retry] = [15, 10, 2].map(Duration::from_secs);
        let settings =
            LeaseSettings { namespace: "ohm".into(), name: "ohm".into(), duration, renew_deadline, retry };
        let standing = Standing::renewed(sent, &settings);
        let allowance_s =
            |after_s| standing.allowance(sent + Duration::from_secs(after_s)).map(|t| t.as_secs());
        assert_eq!([0, 9, 10, 60].map(allowance_s), [Some(15), Some(6), None, None]);
    }
}
