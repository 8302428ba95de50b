//! A job after validation: defaults filled in, names resolved.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::check_amounts;
use crate::{
    Amounts, Input, Invalid, JobId, Milli, Name, NodeSpec, Profile, Span, StageId, StageIndex, TaskIndex,
    require,
};

#[derive(Clone, Debug, PartialEq)]
pub struct JobSpec {
    pub name: Option<Name>,
    /// With none, a mapping chooses, or else it is [`JobSpec::DEFAULT_QUEUE`].
    pub queue: Option<Name>,
    pub priority: i32,
    /// From its submission.
    pub deadline: Option<Span>,
    pub gang: bool,
    pub after: Vec<Parent>,
    pub stages: Vec<StageSpec>,
}

impl JobSpec {
    pub const DEFAULT_QUEUE: &str = "default";

    /// A job of one stage, for drivers that make their own work.
    pub fn new(queue: Name, stage: StageSpec) -> Self {
        let (name, priority, deadline, gang, after) = Default::default();
        Self { name, queue: Some(queue), priority, deadline, gang, after, stages: vec![stage] }
    }

    /// Says which of a submission's `jobs` a fault is in, if there is anything to tell it by.
    pub fn locate(fault: Invalid, name: Option<&str>, position: usize, jobs: usize) -> Invalid {
        match name {
            Some(name) => fault.within(format_args!("job {name:?}")),
            None if jobs > 1 => fault.within(format_args!("job[{position}]")),
            None => fault,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Parent {
    Job(JobId),
    /// The job at this position of the same submission.
    Sibling(usize),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StageSpec {
    pub name: Name,
    pub count: u32,
    pub after: Vec<StageIndex>,
    pub shape: Arc<Shape>,
    pub rules: Rules,
    /// One for all its tasks, or one each.
    pub inputs: Option<Arc<[Input]>>,
    pub program: Arc<Program>,
}

impl StageSpec {
    /// The name of the only stage of a job that lists none.
    pub const MAIN: &str = "main";

    /// Tasks that run nothing, for drivers that start no process.
    pub fn new(count: u32, shape: Shape) -> Self {
        let (after, rules, inputs, program) = Default::default();
        Self { name: Self::MAIN.into(), count, after, shape: Arc::new(shape), rules, inputs, program }
    }

    pub fn input(&self, task: TaskIndex) -> Option<&Input> {
        self.inputs.as_deref().and_then(|inputs| inputs.get(if inputs.len() == 1 { 0 } else { task.index() }))
    }
}

/// Everything that decides which nodes a task fits. Tasks of one shape are judged once.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Shape {
    /// `gpu` is a fraction of one device, or a whole number of them.
    pub demand: Amounts,
    /// Each key must have one of its values among the node's labels, but for that of [`Shape::account`].
    pub selector: Vec<(Name, Vec<Name>)>,
    pub tolerate: Vec<Name>,
    pub max_per_node: Option<u32>,
    /// Set by the cell with `max_per_node`, which counts the tasks of one stage and not of all that look alike.
    pub counted_for: Option<StageId>,
    /// Means whatever the driver's [`SpanRule`](crate::SpanRule) takes it to mean.
    pub rule_tag: Option<crate::RuleTag>,
}

impl Shape {
    /// No job can write this key itself, and no label can have it.
    const ACCOUNT: &str = "@account";

    pub fn validate(&self) -> Result<(), Invalid> {
        let gpu = self.demand.gpu;
        let is_whole = gpu.0 % Milli::ONE.0 == 0;
        require!(
            gpu < Milli::ONE || is_whole,
            "gpu",
            "{gpu} is neither a part of one GPU nor a whole number"
        );
        check_amounts(&self.demand)
    }

    /// The Unix account that its tasks run as, unless that is their agent's.
    pub fn account(&self) -> Option<&Name> {
        self.selector.last().filter(|(key, _)| **key == *Self::ACCOUNT).and_then(|(_, names)| names.first())
    }

    pub fn set_account(&mut self, account: Name) {
        self.selector.truncate(self.wanted_labels().len());
        self.selector.push((Self::ACCOUNT.into(), vec![account]));
    }

    /// The selector as the job gave it.
    pub fn wanted_labels(&self) -> &[(Name, Vec<Name>)] {
        &self.selector[..self.selector.len() - usize::from(self.account().is_some())]
    }

    pub fn selects(&self, node: &NodeSpec) -> bool {
        let mut wanted = self.wanted_labels().iter();
        wanted.all(|(key, values)| node.label(key).is_some_and(|value| values.contains(value)))
    }

    pub fn has_account_on(&self, node: &NodeSpec) -> bool {
        self.account().zip(node.accounts.as_ref()).is_none_or(|(account, usable)| usable.contains(account))
    }

    pub fn tolerates(&self, node: &NodeSpec) -> bool {
        node.taints.iter().all(|taint| self.tolerate.contains(taint))
    }
}

impl From<Amounts> for Shape {
    fn from(demand: Amounts) -> Self {
        Self { demand, ..Self::default() }
    }
}

/// What happens to a task over its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rules {
    pub retries: u32,
    pub time_limit: Option<Span>,
    pub estimate: Option<Span>,
    pub restart: Restart,
    pub on_disconnect: OnDisconnect,
    pub speculate: bool,
    pub preemptible: bool,
    pub profile: Option<Profile>,
}

impl Rules {
    pub(crate) const UNKNOWN_DURATION: Span = Span::from_secs(60);

    pub fn is_service(&self) -> bool {
        self.restart == Restart::Always
    }

    /// How long to plan for if nothing has been learnt. A service with no limit is not expected to end.
    pub fn expected_duration(&self) -> Option<Span> {
        if self.is_service() {
            return self.time_limit;
        }
        Some(self.estimate.or(self.time_limit).unwrap_or(Self::UNKNOWN_DURATION))
    }
}

impl Default for Rules {
    fn default() -> Self {
        Self {
            retries: 0,
            time_limit: None,
            estimate: None,
            restart: Restart::Never,
            on_disconnect: OnDisconnect::Stop,
            speculate: false,
            preemptible: true,
            profile: None,
        }
    }
}

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    strum::EnumString,
    strum::VariantNames,
    utoipa::ToSchema,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Restart {
    Never,
    Always,
}

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    strum::EnumString,
    strum::VariantNames,
    utoipa::ToSchema,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum OnDisconnect {
    Stop,
    Keep,
}

/// What the tasks of a stage run. The cell only carries it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Program {
    pub command: Vec<String>,
    /// One item per task, or none.
    pub each: Vec<String>,
    pub cwd: Option<String>,
    /// Where each task's winner leaves a directory. It may be relative to `cwd`.
    pub output: Option<String>,
    pub env: BTreeMap<String, String>,
}

impl Program {
    /// What an `each` item replaces in the command.
    pub const PLACEHOLDER: &str = "{}";

    pub fn item(&self, task: TaskIndex) -> Option<&String> {
        self.each.get(task.index())
    }
}
