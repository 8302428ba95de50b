//! What the speculation scheduler hears from nodes, and what it asks of the cell.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{AttemptId, Bytes, Milli, NodeId, Proposal, Span};

/// The part of a task that is done.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd, Serialize, Deserialize)]
#[serde(try_from = "f32")]
pub struct Progress(f32);

impl Progress {
    pub fn as_f64(self) -> f64 {
        self.0.into()
    }
}

impl TryFrom<f32> for Progress {
    type Error = &'static str;

    #[inline]
    fn try_from(part: f32) -> Result<Self, Self::Error> {
        if (0.0..=1.0).contains(&part) { Ok(Self(part)) } else { Err("progress must be from 0 to 1") }
    }
}

/// What a running attempt has done so far. Signals are many and soon stale, so they are not part of the cell.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Signal {
    pub attempt: AttemptId,
    pub run_time: Span,
    pub cpu_time: Span,
    /// As in [`Usage`](crate::Usage).
    pub io: Bytes,
    /// As the task last reported it, and how long it had run by then.
    pub progress: Option<(Progress, Span)>,
}

/// Why a task was taken for a straggler.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    strum::IntoStaticStr,
    strum::VariantArray,
    utoipa::ToSchema,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Symptom {
    /// The tasks on its node are slow, or the node says that it is.
    SlowNode,
    /// It alone is far slower than its siblings, and not for having more data.
    SlowTask,
    /// It has stopped getting anywhere.
    Stalled,
    /// It reports nothing, and has run far longer than its siblings or its estimate.
    Overdue,
    /// Its node is out of touch.
    Unreachable,
}

/// The case for a backup.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grounds {
    pub symptom: Symptom,
    /// The original's, as a part of what is usual.
    pub speed: Milli,
    /// How much longer the original was expected to take, if it was expected to end.
    pub left: Option<Span>,
    /// How long the backup was expected to take.
    pub copy: Span,
}

impl fmt::Display for Grounds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let percent = (self.speed.as_f64() * 100.0).round();
        match self.symptom {
            Symptom::SlowNode => write!(f, "its node runs at {percent}% of the usual speed"),
            Symptom::SlowTask => write!(f, "it runs at {percent}% of its siblings' speed"),
            Symptom::Stalled => f.write_str("it has stalled"),
            Symptom::Overdue => f.write_str("it reports nothing, and is long overdue"),
            Symptom::Unreachable => f.write_str("its node is out of touch"),
        }?;
        match self.left {
            Some(left) => {
                write!(f, "; about {} to go, against {} for a copy", left.rounded(), self.copy.rounded())
            }
            None => write!(f, "; a copy should take about {}", self.copy.rounded()),
        }
    }
}

/// Everything that the speculation scheduler decided in one pass.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Oversight {
    /// A transaction for each backup.
    pub proposal: Proposal,
    /// Attempts to stop while their twins run on, because work waits for room or they can no longer win.
    pub recalled: Vec<AttemptId>,
    /// Nodes to set aside, each with its speed and for how long.
    pub slow_nodes: Vec<(NodeId, Milli, Span)>,
    /// Nodes that were set aside as slow, and should take work again.
    pub restored: Vec<NodeId>,
}

impl Oversight {
    pub fn is_empty(&self) -> bool {
        self.proposal.transactions.is_empty()
            && self.recalled.is_empty()
            && self.slow_nodes.is_empty()
            && self.restored.is_empty()
    }
}
