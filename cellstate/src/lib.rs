//! The shared state of an ohm cell.
//!
//! A [`Cell`] is the one authority. Each operation on it validates, then emits [`Change`]s, and
//! [`State::apply`] is the only code that changes anything. A [`Replica`], and recovery from disk, run the
//! same `apply` over the same changes. Nothing here reads a clock, touches a file or starts a thread.

mod amounts;
mod attempt;
mod backup;
mod cell;
mod change;
mod ids;
mod invariants;
mod job;
mod layout;
mod learning;
pub mod limits;
mod log;
pub mod placeable;
mod refusal;
mod replica;
mod restore;
mod room;
mod schemas;
mod snapshot;
mod spec;
mod state;
mod task_set;
mod timing;
mod transaction;
mod units;

pub use amounts::{Amounts, Resource, Share};
pub use attempt::{Attempt, Exit, Outcome, Report, StopReason, Usage};
pub use backup::{Grounds, Oversight, Progress, Signal, Symptom};
pub use cell::{Archive, Cell, Heading, News, Rejected, Target};
pub use change::{Batch, Change, Ending, Fate, Placement, Start};
pub use ids::*;
pub use job::{Abort, Job, Stage, TaskCounts, TaskPhase, TaskRecord, WorkState};
pub use layout::{Bound, Gate, Layout, Lending, Queue, Seat};
pub use refusal::{Refusal, RefusalKind};
pub use replica::{Replica, Scope};
pub use room::{
    Account, Admission, Ask, BLOCK, Charge, Devices, Hold, Ledger, Liking, Load, Misconduct, Node, NodeState,
    NodeStatus, Objection, Presence, Room, RuleTag, SetAside, SpanRule, Standing, Strain, nodes_in,
};
pub use snapshot::Snapshot;
pub use spec::*;
pub use state::State;
pub use task_set::TaskSet;
pub use timing::{Recurrence, Timing};
pub use transaction::*;
pub use units::{Bytes, Milli, Span, Time};
