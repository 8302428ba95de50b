//! Schedulers: each turns a private replica of the cell into proposals.
//!
//! A [`Scheduler`] has no thread and no clock. A driver calls [`Scheduler::decide`], commits the proposal, and
//! reports back with [`Scheduler::catch_up`] and [`Scheduler::hear`]. The [`pool`] is the driver that uses threads.

mod affinity;
mod backlog;
mod chooser;
mod clustering;
mod explain;
mod forecast;
mod line;
mod locality;
pub mod mincost;
mod policy;
pub mod pool;
mod preemption;
mod rank;
mod round;
mod scheduler;
mod settings;
pub mod speculation;
mod territory;
mod turns;

pub use affinity::{NodeCluster, NodeClusters, Tenant};
pub use clustering::Clustering;
pub use explain::{Explanation, Reason, explain_obstacle, explain_unplaceable};
pub use forecast::{ExpectedStart, Outlook, forecast};
pub use line::{Line, LineId, Position, Wait};
pub use locality::{Distance, Patience};
pub use policy::{Habits, Policy, PolicyName};
pub use rank::{Candidate, Rank, Ranked, Ranking};
pub use round::{Holding, Round, RoundLimit};
pub use scheduler::{Incidents, Scheduler, Seating, Update};
pub use settings::{Backfill, Lineup, Placement, SchedulerSpec};
