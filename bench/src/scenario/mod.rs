//! A scenario: a configuration, plus nodes, work and events.

mod nodes;
mod overrides;

use ohm_cellstate::limits::MAX_TASKS_PER_STAGE;
use ohm_cellstate::{
    Bytes, Invalid, JobRequest, Mapping, Milli, Name, NodeSpec, Profile, QueueSpec, Sharing, Span, Terms,
    Text, Time, UserSpec, require,
};
use ohm_schedulers::speculation::SpeculationSpec;
use ohm_schedulers::{Lineup, SchedulerSpec};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

pub use self::nodes::{Action, Event, NodeGroup, Spell};
pub use self::overrides::{Setting, Sweep, with_settings};
use crate::speculation::baselines::Baseline;
use crate::work::{Arrival, JobKey, parents_first};

/// A scenario as it is written.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct ScenarioFile {
    seed: Option<u64>,
    until: Option<Span>,
    load: Option<f64>,
    architecture: Architecture,
    hide_profiles: bool,
    baseline: Option<Baseline>,
    signals: Signals,
    node: Vec<NodeGroup>,
    job: Vec<JobRequest>,
    workload: Vec<WorkloadTable>,
    event: Vec<nodes::EventTable>,
    spell: Vec<Spell>,
    trace: Shaping,

    lost_after: Option<Span>,
    kill_grace: Option<Span>,
    #[serde(rename = "history")]
    _history: Option<IgnoredAny>,
    scheduler: Vec<SchedulerSpec>,
    /// It lists none, and `scheduler` holds the default ones with their settings.
    #[serde(skip)]
    has_default_schedulers: bool,
    speculation: SpeculationSpec,
    queue: Vec<QueueSpec>,
    user: Vec<UserSpec>,
    mapping: Vec<Mapping>,
    half_life: Option<Span>,
}

/// How the schedulers share the cell. All but the first are the baselines of the Omega paper.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Architecture {
    #[default]
    Shared,
    /// One scheduler for all queues, and every job costs it the longest of the think times.
    SinglePath,
    /// One scheduler for all queues, and a job costs it the think times of its queue's own scheduler.
    MultiPath,
    /// As Mesos 0.9: all free room is locked, and offered to one scheduler at a time.
    Offers,
    /// Each scheduler has nodes of its own.
    Partitioned,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct WorkloadTable {
    queue: Option<String>,
    user: Option<Text>,
    gap: Span,
    tasks: Option<f64>,
    duration: Span,
    cpu: Option<Milli>,
    memory: Option<Bytes>,
    gpu: Option<Milli>,
    priority: Option<i32>,
    gang: Option<bool>,
    time_limit: Option<Span>,
    profile: Option<Profile>,
    deadline: Option<Span>,
    speculate: Option<bool>,
}

/// Jobs like `template`, with gaps, sizes and durations that are exponential with these means.
#[derive(Clone, Debug)]
pub struct Workload {
    pub template: Arrival,
    pub gap: Span,
    /// With none, every job has one task.
    pub tasks: Option<f64>,
    pub duration: Span,
}

/// What is added to a trace's jobs, where the trace itself is silent.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Shaping {
    /// Jobs take these in turn, as they do users and profiles.
    pub queues: Vec<Name>,
    pub users: Option<u32>,
    pub profiles: Vec<Profile>,
    /// A stage declares its mean duration, off by a log-normal factor with this σ.
    pub estimate_error: Option<f64>,
    pub deadline: Option<Deadlines>,
    pub skew: Option<Skew>,
    pub speculate: bool,
    /// For hosts that a topology names without a size.
    pub node_cpu: Option<Milli>,
    pub node_memory: Option<Bytes>,
}

/// What tasks that speculate let their agents see.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Signals {
    pub progress: bool,
    /// Each report is off by up to this part of itself.
    pub progress_error: f64,
    pub bytes: bool,
}

impl Default for Signals {
    fn default() -> Self {
        Self { progress: true, progress_error: 0.0, bytes: true }
    }
}

/// Every so many jobs have a deadline of `factor` times their longest task.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Deadlines {
    pub every: u32,
    pub factor: f64,
}

/// This share of the tasks have `factor` times the input, and take so much longer.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Skew {
    pub share: f64,
    pub factor: f64,
}

#[derive(Clone, Debug)]
pub struct Scenario {
    pub seed: u64,
    pub until: Option<Time>,
    /// Generated and recorded jobs arrive this many times as fast.
    pub load: f64,
    pub architecture: Architecture,
    /// Tasks run as their profiles say, but the schedulers have to learn them.
    pub hides_profiles: bool,
    /// Launches the backups in place of the speculation scheduler.
    pub baseline: Option<Baseline>,
    pub signals: Signals,
    pub lineup: Lineup,
    /// No scheduler is listed, so a queue that some work names need not be either.
    pub takes_any_queue: bool,
    pub terms: Terms,
    pub nodes: Vec<NodeSpec>,
    /// In the order of their arrival.
    pub jobs: Vec<Arrival>,
    pub workloads: Vec<Workload>,
    pub events: Vec<Event>,
    pub spells: Vec<Spell>,
    pub shaping: Shaping,
}

/// Keeps a slip of the pen from becoming a run that never ends.
const MOST_GENERATED_JOBS: f64 = 1e10;
const FACTORS: std::ops::RangeInclusive<f64> = 1e-3..=1e6;

impl ScenarioFile {
    /// The top-level keys that only a scenario has.
    pub const OWN_KEYS: [&str; 12] = [
        "seed",
        "until",
        "load",
        "architecture",
        "hide_profiles",
        "baseline",
        "signals",
        "node",
        "workload",
        "event",
        "spell",
        "trace",
    ];

    pub fn validate(self) -> Result<Scenario, Invalid> {
        let load = self.load.unwrap_or(1.0);
        check_factor("load", load)?;
        self.trace.validate().map_err(|fault| fault.within("trace"))?;
        require!(
            (0.0..1.0).contains(&self.signals.progress_error),
            "signals, progress_error",
            "must be from 0 to under 1"
        );
        for spec in &self.scheduler {
            let place = format!("scheduler {:?}, partition", spec.name);
            require!(spec.partition != Some(Milli(0)), place, "must be more than 0");
        }
        let jobs = listed_jobs(self.job)?;
        let is_stormy = self.spell.iter().any(|spell| spell.speed.is_none() && spell.lasts.is_some());
        let restarts = jobs.iter().flat_map(|job| &job.stages).any(|(spec, work)| {
            spec.rules.is_service()
                && (is_stormy || work.durations.longest().or(spec.rules.time_limit).is_some())
        });
        let needs_until =
            |why| Err(Invalid::new("until", format_args!("is required at the top of the file, since {why}")));
        let until = match self.until {
            None if restarts => return needs_until("a service restarts for ever"),
            None if !self.workload.is_empty() => return needs_until("a workload never ends"),
            until => until.unwrap_or_default(),
        };
        let workloads = each("workload", self.workload, |table| table.validate(until, load))?;
        let sharing = Sharing {
            queues: self.queue,
            users: self.user,
            mappings: self.mapping,
            half_life: self.half_life,
        };
        Ok(Scenario {
            seed: self.seed.unwrap_or(1),
            until: self.until.map(|until| Time::default() + until),
            load,
            architecture: self.architecture,
            hides_profiles: self.hide_profiles,
            baseline: self.baseline,
            signals: self.signals,
            takes_any_queue: self.scheduler.is_empty() || self.has_default_schedulers,
            lineup: match self.has_default_schedulers {
                true => Lineup::new(Vec::new(), sharing)?.with_schedulers(self.scheduler)?,
                false => Lineup::new(self.scheduler, sharing)?,
            }
            .with_speculation(self.speculation)?,
            terms: Terms::new(self.lost_after, self.kill_grace)?,
            nodes: nodes::expand(self.node)?,
            jobs,
            workloads,
            events: each("event", self.event, nodes::EventTable::validate)?,
            spells: each("spell", self.spell, Spell::validate)?,
            shaping: self.trace,
        })
    }
}

/// Validates a list of tables, and says which one a fault is in.
fn each<T, U>(
    name: &str,
    tables: Vec<T>,
    mut validate: impl FnMut(T) -> Result<U, Invalid>,
) -> Result<Vec<U>, Invalid> {
    let one = |(at, table)| validate(table).map_err(|fault| fault.within(format_args!("{name}[{at}]")));
    tables.into_iter().enumerate().map(one).collect()
}

fn check_factor(key: &str, factor: f64) -> Result<(), Invalid> {
    require!(FACTORS.contains(&factor), key, "must be from {} to {}", FACTORS.start(), FACTORS.end());
    Ok(())
}

fn check_share(share: f64) -> Result<(), Invalid> {
    require!((0.0..=1.0).contains(&share), "share", "must be from 0 to 1");
    Ok(())
}

fn listed_jobs(requests: Vec<JobRequest>) -> Result<Vec<Arrival>, Invalid> {
    if requests.is_empty() {
        return Ok(Vec::new());
    }
    let mut jobs = Arrival::from_requests(requests)?;
    // The first job that a scenario lists is its job 1, as in a new cell.
    let count = jobs.len();
    for (position, job) in jobs.iter_mut().enumerate() {
        for parent in &mut job.after {
            if let JobKey::Recorded(id) = *parent {
                let place = format!("job[{position}], after");
                require!(
                    (1..=position as u64).contains(&id),
                    place,
                    "{id} is not the number of an earlier job"
                );
                *parent = JobKey::Listed(id as usize - 1);
            }
        }
    }
    let parents = |at: usize| {
        jobs[at].after.iter().filter_map(|key| if let JobKey::Listed(at) = key { Some(*at) } else { None })
    };
    let mut ordered = Vec::with_capacity(count);
    for at in parents_first(count, parents) {
        let is_early = parents(at).any(|parent| jobs[parent].at > jobs[at].at);
        require!(!is_early, format!("job[{at}], at"), "is before that of a job that it comes after");
        ordered.push(jobs[at].clone());
    }
    ordered.sort_by_key(|job| job.at);
    Ok(ordered)
}

impl WorkloadTable {
    fn validate(self, until: Span, load: f64) -> Result<Workload, Invalid> {
        let Self { gap, tasks, duration, .. } = self;
        require!(gap > Span::ZERO, "gap", "must be more than 0");
        let jobs = until.as_secs_f64() * load / gap.as_secs_f64();
        require!(jobs <= MOST_GENERATED_JOBS, "gap", "gives over {MOST_GENERATED_JOBS} jobs before `until`");
        // The largest of very many draws is some 40 times their mean.
        let most = f64::from(MAX_TASKS_PER_STAGE / 100);
        require!(
            tasks.is_none_or(|tasks| tasks > 0.0 && tasks <= most),
            "tasks",
            "must be more than 0, and at most {most}"
        );
        let request = JobRequest {
            duration: Some(duration),
            queue: self.queue,
            user: self.user,
            cpu: self.cpu,
            memory: self.memory,
            gpu: self.gpu,
            priority: self.priority,
            gang: self.gang,
            time_limit: self.time_limit,
            profile: self.profile,
            deadline: self.deadline,
            speculate: self.speculate,
            ..JobRequest::default()
        };
        let template = Arrival { key: None, ..Arrival::from_requests(vec![request])?.swap_remove(0) };
        Ok(Workload { template, gap, tasks, duration })
    }
}

impl Shaping {
    fn validate(&self) -> Result<(), Invalid> {
        require!(self.users != Some(0), "users", "must be at least 1");
        let is_sane = |error: f64| (0.0..=10.0).contains(&error);
        require!(self.estimate_error.is_none_or(is_sane), "estimate_error", "must be from 0 to 10");
        if let Some(Deadlines { every, factor }) = self.deadline {
            require!(every > 0, "deadline, every", "must be at least 1");
            check_factor("deadline, factor", factor)?;
        }
        if let Some(Skew { share, factor }) = self.skew {
            check_share(share).and(check_factor("factor", factor)).map_err(|fault| fault.within("skew"))?;
        }
        Ok(())
    }
}
