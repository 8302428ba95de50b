//! The `[[scheduler]]` tables of a configuration.

use ohm_cellstate::{
    Cell, CommitMode, Detection, Invalid, JobSpec, Layout, Lending, Milli, Name, Seat, Sharing, Span,
    ThreadId, require,
};
use serde::{Deserialize, Serialize};

use crate::speculation::SpeculationSpec;
use crate::{PolicyName, RoundLimit, Seating};

const MAX_THREADS: usize = 256;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SchedulerSpec {
    pub name: Name,
    pub policy: PolicyName,
    /// Leaves or whole subtrees.
    pub queues: Vec<Name>,
    #[serde(default = "one")]
    pub threads: u16,
    /// With none, its policy's.
    pub placement: Option<Placement>,
    #[serde(default)]
    pub backfill: Backfill,
    #[serde(default = "yes")]
    pub delay_scheduling: bool,
    /// How many steps a policy's solver may take in one round.
    #[serde(default = "work_budget")]
    pub work_budget: u64,
    #[serde(default)]
    pub detection: Detection,
    #[serde(default)]
    pub commit: CommitMode,
    /// False is plain Omega: no home range, fallbacks or standing claims, and a loser rejoins the tail.
    #[serde(default = "yes")]
    pub avoid_conflicts: bool,

    // Only the simulator reads these.
    pub think_job: Option<Span>,
    pub think_task: Option<Span>,
    /// Its weight, where the nodes are split among the schedulers.
    pub partition: Option<Milli>,
}

fn one() -> u16 {
    1
}

fn work_budget() -> u64 {
    200_000_000
}

fn yes() -> bool {
    true
}

impl SchedulerSpec {
    /// A scheduler with the default settings, for a queue of its own name.
    pub fn new(name: &str, policy: PolicyName) -> Self {
        Self {
            name: name.into(),
            policy,
            queues: vec![name.into()],
            threads: one(),
            placement: None,
            backfill: Backfill::default(),
            delay_scheduling: yes(),
            work_budget: work_budget(),
            detection: Detection::default(),
            commit: CommitMode::default(),
            avoid_conflicts: yes(),
            think_job: None,
            think_task: None,
            partition: None,
        }
    }

    pub fn is_outside(&self) -> bool {
        self.policy == PolicyName::OUTSIDE
    }

    pub fn placement(&self) -> Placement {
        self.placement.unwrap_or(self.policy.placement())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Placement {
    Pack,
    Spread,
    Random,
    Score,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Backfill {
    #[default]
    Easy,
    ShortestFirst,
    None,
}

/// The schedulers of a cell, and the queues that they serve.
#[derive(Clone, Debug, PartialEq)]
pub struct Lineup {
    schedulers: Vec<SchedulerSpec>,
    sharing: Sharing,
    speculation: SpeculationSpec,
}

impl Lineup {
    /// With no scheduler listed there is one for each policy, and the default policy's also takes every other queue.
    pub fn new(mut schedulers: Vec<SchedulerSpec>, sharing: Sharing) -> Result<Self, Invalid> {
        for spec in &schedulers {
            let place = format!("scheduler {:?}, queues", spec.name);
            require!(spec.queues.iter().all(|queue| !queue.is_empty()), place, "has an empty name");
        }
        if schedulers.is_empty() {
            schedulers =
                PolicyName::all().map(|policy| SchedulerSpec::new(policy.as_str(), policy)).collect();
            for spec in schedulers.iter_mut().filter(|spec| spec.policy == PolicyName::default()) {
                spec.queues.extend([JobSpec::DEFAULT_QUEUE.into(), "".into()]);
            }
        }
        Self { schedulers: Vec::new(), sharing, speculation: SpeculationSpec::default() }
            .with_schedulers(schedulers)
    }

    /// The same queues, served by other schedulers. One that lists the empty path serves any queue that no other does.
    pub fn with_schedulers(self, schedulers: Vec<SchedulerSpec>) -> Result<Self, Invalid> {
        for spec in &schedulers {
            let place = |key| format!("scheduler {:?}, {key}", spec.name);
            require!(*spec.name != *Seat::SPECULATION, place("name"), "belongs to the scheduler of backups");
            require!(spec.threads > 0, place("threads"), "must be at least 1");
            require!(
                spec.threads == 1 || !spec.is_outside(),
                place("threads"),
                "must be 1 for an outside process"
            );
            require!(!spec.queues.is_empty(), place("queues"), "lists none");
        }
        let threads: usize = schedulers.iter().map(|spec| usize::from(spec.threads)).sum();
        require!(threads <= MAX_THREADS, "threads", "{threads} in all is over the limit of {MAX_THREADS}");
        let lineup = Self { schedulers, ..self };
        lineup.layout()?;
        Ok(lineup)
    }

    pub fn with_speculation(self, speculation: SpeculationSpec) -> Result<Self, Invalid> {
        speculation.validate().map(|()| Self { speculation, ..self })
    }

    pub fn speculation(&self) -> &SpeculationSpec {
        &self.speculation
    }

    pub fn schedulers(&self) -> &[SchedulerSpec] {
        &self.schedulers
    }

    pub fn sharing(&self) -> &Sharing {
        &self.sharing
    }

    /// The queue tree that it gives a new cell.
    pub fn layout(&self) -> Result<Layout, Invalid> {
        Layout::default().reconfigured(&self.sharing, &self.seats())
    }

    /// Configures the cell, and returns a seating for each thread.
    pub fn install(&self, cell: &mut Cell) -> Result<Vec<Seating>, Invalid> {
        cell.configure(&self.sharing, &self.seats())?;
        let layout = cell.state().layout();
        let threads =
            self.schedulers.iter().flat_map(|spec| (0..spec.threads).map(move |thread| (spec, thread)));
        let homes = threads.clone().count();
        let seating = |(home, (spec, thread)): (usize, (&SchedulerSpec, u16))| {
            let scheduler = layout.scheduler_id(&spec.name).expect("it has just been seated");
            let (id, limit) = (ThreadId { scheduler, thread }, RoundLimit::default());
            Seating { spec: spec.clone(), id, home, homes, seed: 0, limit }
        };
        Ok(threads.enumerate().map(seating).collect())
    }

    fn seats(&self) -> Vec<Seat> {
        let seat = |spec: &SchedulerSpec| Seat {
            name: spec.name.clone(),
            queues: spec.queues.clone(),
            lending: spec.policy.lending(),
        };
        let speculation =
            Seat { name: Seat::SPECULATION.into(), queues: Vec::new(), lending: Lending::default() };
        self.schedulers.iter().map(seat).chain([speculation]).collect()
    }
}

impl Default for Lineup {
    fn default() -> Self {
        Self::new(Vec::new(), Sharing::default()).expect("the default lineup is valid")
    }
}
