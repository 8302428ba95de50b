//! Why a claim, an eviction or a hold was not granted.

use crate::{JobId, NodeState, Objection, QueueId, Resource, Time};

#[derive(Clone, Debug, PartialEq, Eq, strum::EnumDiscriminants)]
#[strum_discriminants(
    name(RefusalKind),
    derive(
        PartialOrd,
        Ord,
        Hash,
        strum::IntoStaticStr,
        strum::VariantArray,
        serde::Serialize,
        serde::Deserialize,
        utoipa::ToSchema
    ),
    strum(serialize_all = "snake_case"),
    serde(rename_all = "snake_case")
)]
pub enum Refusal {
    /// The job's queue belongs to another scheduler.
    NotServed,
    /// The task no longer waits for this attempt.
    TaskGone,
    /// The claims are not exactly the gang's tasks.
    GangIncomplete,
    /// The job has not set `speculate`, or the task has a backup already.
    NoBackup,
    QueueLimit {
        queue: QueueId,
        resource: Resource,
    },
    UserLimit {
        resource: Resource,
    },
    /// What is left under the queue's limit, or its limit for the user, is held for this job.
    HeadroomHeld {
        queue: QueueId,
        job: JobId,
    },

    NodeClosed(NodeState),
    Unselected,
    Tainted,
    /// Its agent cannot run tasks as the job's owner.
    NoAccount,
    /// A backup may not share a host with its original.
    SameHost,
    Short {
        resource: Resource,
        missing: i64,
    },
    /// The node has `max_per_node` of the stage's tasks.
    Crowded,
    /// It offers less than it has, because of its load. Only schedulers that heed that say so, never the commit.
    Overloaded,
    Held {
        job: JobId,
    },
    /// The driver's rule said no.
    Rule(Objection),
    /// Coarse detection: the node's version has moved.
    Stale,

    /// The victim is gone, protected, or no worse a claimant than the job.
    NotEvictable,
    /// The job would start without these evictions, or would not start with them.
    PointlessEviction,
    /// Nothing that it may evict would make room. With a time, that may well have changed by then.
    NoVictims(Option<Time>),
    /// The nodes will never have the room, or there are too many holds.
    Unholdable,
}

impl Refusal {
    /// Whether another node might do.
    pub fn is_about_node(&self) -> bool {
        use Refusal::*;
        matches!(
            self,
            NodeClosed(_)
                | Unselected
                | Tainted
                | NoAccount
                | SameHost
                | Short { .. }
                | Crowded
                | Held { .. }
                | Rule(_)
                | Stale
        )
    }

    /// Whether another scheduler's commit can cause it.
    pub fn is_race(&self) -> bool {
        use Refusal::*;
        matches!(
            self,
            Short { .. }
                | Crowded
                | Held { .. }
                | Rule(_)
                | Stale
                | QueueLimit { .. }
                | UserLimit { .. }
                | HeadroomHeld { .. }
        )
    }
}
