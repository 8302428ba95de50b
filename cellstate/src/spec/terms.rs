//! How long a node may run tasks without the server.

use serde::{Deserialize, Serialize};

use crate::{Invalid, Span, require};

/// Shorter leases would lapse in an ordinary pause of the machine.
const SHORTEST_LEASE: Span = Span::from_secs(1);

/// The terms on which an agent may run tasks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Terms {
    /// Tasks are stopped this long after the sending of the last heartbeat that was acknowledged.
    pub lease: Span,
    /// Between the polite signal and the forced one.
    pub kill_grace: Span,
}

impl Terms {
    /// From a configuration's `lost_after` and `kill_grace`.
    pub fn new(lost_after: Option<Span>, kill_grace: Option<Span>) -> Result<Self, Invalid> {
        let lease = lost_after.unwrap_or(Span::from_secs(300));
        require!(lease >= SHORTEST_LEASE, "lost_after", "must be at least {SHORTEST_LEASE}");
        Ok(Self { lease, kill_grace: kill_grace.unwrap_or(Span::from_secs(10)) })
    }

    pub fn heartbeat_every(&self) -> Span {
        Span(self.lease.0 / 8).min(Span::from_secs(2))
    }

    /// Either side drops a link that has been silent this long.
    pub fn silence(&self) -> Span {
        self.lease.min(Span::from_secs(15))
    }

    /// How long after the last contact the node's tasks have surely stopped. The margin covers clock drift
    /// and the time that a forced signal takes.
    pub fn surely_stopped_after(&self) -> Span {
        self.lease + self.kill_grace + Span(self.lease.0 / 20).max(Span::from_secs(1))
    }
}
