//! Simulated work: a job as the cell sees it, and what only the simulator knows, such as how long its tasks take.

use ohm_cellstate::{
    Amounts, Bytes, Invalid, JobRequest, JobSpec, Milli, Name, Parent, Program, Resource, Shape, Span,
    StageIndex, StageSpec, TaskIndex, Time, require, validate_jobs,
};
use serde::{Deserialize, Serialize};
use smallvec::{SmallVec, smallvec};

/// How a trace or a scenario refers to one of its jobs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum JobKey {
    Recorded(u64),
    Listed(usize),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Arrival {
    pub at: Time,
    /// Needed only if other jobs may come after it.
    pub key: Option<JobKey>,
    pub after: Vec<JobKey>,
    pub name: Option<Name>,
    pub user: Option<Name>,
    pub queue: Option<Name>,
    pub priority: i32,
    pub gang: bool,
    pub deadline: Option<Span>,
    pub stages: SmallVec<[(StageSpec, Work); 1]>,
}

/// What the tasks of one stage do.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Work {
    pub durations: Durations,
    /// So much input for each task, on nodes that are drawn once the cell is known.
    pub unplaced_input: Option<Bytes>,
    /// For each task, how many times the usual input it has. Empty if all have the usual.
    pub skews: Vec<f32>,
}

/// At speed 1.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Durations {
    #[default]
    Endless,
    Same(Span),
    Each(Vec<Span>),
}

impl Durations {
    #[inline]
    pub fn of(&self, task: TaskIndex) -> Option<Span> {
        match self {
            Self::Endless => None,
            Self::Same(duration) => Some(*duration),
            Self::Each(durations) => Some(durations[task.index()]),
        }
    }

    pub fn longest(&self) -> Option<Span> {
        if let Self::Each(durations) = self { durations.iter().max().copied() } else { self.of(TaskIndex(0)) }
    }

    pub fn mean(&self) -> Option<Span> {
        let Self::Each(durations) = self else { return self.longest() };
        let total: f64 = durations.iter().map(|duration| duration.as_secs_f64()).sum();
        Some(Span::from_secs_f64(total / durations.len() as f64))
    }
}

impl Work {
    /// What a task reads and writes. A trace's durations are taken to differ for other reasons than input.
    pub fn bytes(&self, spec: &StageSpec, task: TaskIndex) -> Bytes {
        const USUAL_INPUT: Bytes = Bytes(100 << 30);
        let size = spec.input(task).map_or(USUAL_INPUT, |input| input.size);
        Bytes((size.0 as f64 * f64::from(self.skews.get(task.index()).copied().unwrap_or(1.0))) as i64)
    }
}

impl From<Durations> for Work {
    fn from(durations: Durations) -> Self {
        Self { durations, ..Self::default() }
    }
}

pub fn one_cpu() -> Shape {
    Amounts::new(Milli::ONE, Bytes(0), Milli(0)).into()
}

/// A stage with a task for each duration.
pub fn stage_of(durations: Vec<Span>, shape: Shape) -> (StageSpec, Work) {
    (StageSpec::new(durations.len() as u32, shape), Durations::Each(durations).into())
}

impl Arrival {
    pub fn new(at: Time, spec: StageSpec, work: impl Into<Work>) -> Self {
        Self { at, stages: smallvec![(spec, work.into())], ..Self::default() }
    }

    pub fn tasks(&self) -> u64 {
        self.stages.iter().map(|(spec, _)| u64::from(spec.count)).sum()
    }

    pub fn needs_ports(&self) -> bool {
        self.stages.iter().any(|(spec, _)| spec.shape.demand.count_of(Resource::PORTS) > 0)
    }

    /// How long it would take alone on a cell of any size, at speed 1: its longest chain of stages.
    pub fn critical_path(&self) -> Span {
        let longest = |work: &Work| work.durations.longest().unwrap_or_default();
        if let [(_, only)] = &self.stages[..] {
            return longest(only);
        }
        let lengths: Vec<_> = self.stages.iter().map(|(_, work)| longest(work)).collect();
        let mut ends = lengths.clone();
        for stage in parents_first(ends.len(), |at| self.stages[at].0.after.iter().map(|index| index.index()))
        {
            let start =
                self.stages[stage].0.after.iter().map(|parent: &StageIndex| ends[parent.index()]).max();
            ends[stage] = start.unwrap_or_default() + lengths[stage];
        }
        ends.into_iter().max().unwrap_or_default()
    }

    /// Validates jobs that are written with a job file's keys. They come back in the order given.
    pub fn from_requests(mut requests: Vec<JobRequest>) -> Result<Vec<Self>, Invalid> {
        let hidden: Vec<_> = requests.iter_mut().map(Hidden::take).collect();
        let (specs, jobs) = (validate_jobs(requests)?, hidden.len());
        let arrival = |(position, (spec, hidden)): (usize, (JobSpec, Hidden))| {
            let name = spec.name.clone();
            hidden
                .join(spec, position)
                .map_err(|fault| JobSpec::locate(fault, name.as_deref(), position, jobs))
        };
        specs.into_iter().zip(hidden).enumerate().map(arrival).collect()
    }
}

/// The positions of `count` things that form no cycle, each after its parents and otherwise in order.
pub fn parents_first<P: Iterator<Item = usize>>(count: usize, parents: impl Fn(usize) -> P) -> Vec<usize> {
    let (mut order, mut is_seen) = (Vec::with_capacity(count), vec![false; count]);
    let mut path = Vec::new();
    for start in 0..count {
        path.extend((!is_seen[start]).then(|| (start, parents(start))));
        while let Some((current, rest)) = path.last_mut() {
            is_seen[*current] = true;
            match rest.find(|parent| !is_seen[*parent]) {
                Some(parent) => path.push((parent, parents(parent))),
                None => order.extend(path.pop().map(|(current, _)| current)),
            }
        }
    }
    order
}

/// The keys of a job that the cell must not see.
struct Hidden {
    job: JobRequest,
    stages: Vec<JobRequest>,
}

impl Hidden {
    fn take(request: &mut JobRequest) -> Self {
        let take = |from: &mut JobRequest| JobRequest {
            at: from.at.take(),
            user: from.user.take(),
            duration: from.duration.take(),
            durations: from.durations.take(),
            ..JobRequest::default()
        };
        let count_durations = |request: &mut JobRequest| {
            let listed = request.durations.as_ref().filter(|_| request.each.is_none());
            request.count = request.count.or(listed.map(|durations| durations.len() as u64));
        };
        count_durations(request);
        request.stage.iter_mut().flatten().for_each(count_durations);
        request.command.get_or_insert_with(|| vec![Program::PLACEHOLDER.into()]);
        Self { job: take(request), stages: request.stage.iter_mut().flatten().map(take).collect() }
    }

    fn join(self, spec: JobSpec, position: usize) -> Result<Arrival, Invalid> {
        let Self { job, stages } = self;
        let stage = |(at, spec): (usize, StageSpec)| match stages.get(at) {
            None => Ok((work(&job, &job, &spec)?, spec)),
            Some(own) => {
                let place = format!("stage {:?}", spec.name);
                let is_jobs = own.at.is_some() || own.user.is_some();
                require!(!is_jobs, place, "`at` and `user` belong to the job, not to a stage");
                Ok((work(own, &job, &spec).map_err(|fault| fault.within(place))?, spec))
            }
        };
        let stages =
            spec.stages.into_iter().enumerate().map(|entry| stage(entry).map(|(work, spec)| (spec, work)));
        let key = |parent| match parent {
            Parent::Job(id) => JobKey::Recorded(id.0),
            Parent::Sibling(position) => JobKey::Listed(position),
        };
        Ok(Arrival {
            stages: stages.collect::<Result<_, Invalid>>()?,
            at: Time::default() + job.at.unwrap_or_default(),
            key: Some(JobKey::Listed(position)),
            after: spec.after.into_iter().map(key).collect(),
            name: spec.name,
            user: job.user.map(|user| user.0.into()),
            queue: spec.queue,
            priority: spec.priority,
            gang: spec.gang,
            deadline: spec.deadline,
        })
    }
}

fn work(own: &JobRequest, job: &JobRequest, spec: &StageSpec) -> Result<Work, Invalid> {
    let tasks = spec.count as usize;
    let timed = if own.duration.is_some() || own.durations.is_some() { own } else { job };
    let durations = match (timed.duration, &timed.durations) {
        (Some(_), Some(_)) => return Err(Invalid::new("duration", "cannot go with `durations`")),
        (Some(duration), None) => Durations::Same(duration),
        (None, Some(each)) => {
            require!(each.len() == tasks, "durations", "lists {} for {tasks} tasks", each.len());
            Durations::Each(each.clone())
        }
        (None, None) => {
            let ends = spec.rules.is_service() || spec.rules.time_limit.is_some();
            require!(
                ends,
                "duration",
                "is required, unless the job is a service or runs to its `time_limit`"
            );
            Durations::Endless
        }
    };
    Ok(durations.into())
}
