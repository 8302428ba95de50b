//! Turns job requests into specs, or says what is wrong with them and where.

use std::path::Path;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::{
    After, Input, Invalid, JobRequest, JobSpec, Parent, Program, Rules, Shape, StageSpec, check_name,
    did_you_mean,
};
use crate::limits::*;
use crate::{Amounts, Milli, Name, Resource, Span, StageIndex, require};

/// Validates the jobs of one submission together, since they may name each other.
pub fn validate_jobs(requests: Vec<JobRequest>) -> Result<Vec<JobSpec>, Invalid> {
    require!(!requests.is_empty(), "job", "there is none");
    require!(requests.len() <= MAX_JOBS_PER_SUBMISSION, "job", "more than {MAX_JOBS_PER_SUBMISSION} at once");
    let names = Names::of(&requests);
    let mut jobs = Vec::with_capacity(requests.len());
    for (position, request) in requests.into_iter().enumerate() {
        let locate = |fault| JobSpec::locate(fault, names.at(position), position, names.in_order.len());
        jobs.push(validate_job(request, &names).map_err(locate)?);
    }
    let siblings = |job: &JobSpec| {
        let position = |parent: &Parent| if let Parent::Sibling(at) = parent { Some(*at) } else { None };
        job.after.iter().filter_map(position).collect()
    };
    names.refuse_cycles(jobs.iter().map(siblings).collect())?;
    refuse_shared_output(&jobs)?;
    Ok(jobs)
}

/// Tasks of the same index would take each other's place.
fn refuse_shared_output(jobs: &[JobSpec]) -> Result<(), Invalid> {
    let mut users = FxHashMap::default();
    for (position, job) in jobs.iter().enumerate() {
        for stage in &job.stages {
            let Some(output) = &stage.program.output else { continue };
            let dir = Path::new(".").join(stage.program.cwd.as_deref().unwrap_or_default()).join(output);
            let other = match users.insert(dir, (position, &stage.name)) {
                None => continue,
                Some((other, name)) if other == position => {
                    format!("both stage {name:?} and stage {:?}", stage.name)
                }
                Some(_) => "an earlier job too".into(),
            };
            let fault =
                Invalid::new("output", format_args!("{output:?} is that of {other}; give each its own"));
            return Err(JobSpec::locate(fault, job.name.as_deref(), position, jobs.len()));
        }
    }
    Ok(())
}

fn validate_job(mut request: JobRequest, siblings: &Names) -> Result<JobSpec, Invalid> {
    refuse_scenario_keys(&request)?;
    let name = request.name.take().map(|name| Name::from(name.0));
    let length = name.as_ref().map_or(0, |name| name.len());
    require!(length <= MAX_NAME_BYTES, "name", "is longer than {MAX_NAME_BYTES} bytes");
    let parent = |after: After| match after {
        After::Id(id) => Ok(Parent::Job(id)),
        After::Name(name) => siblings.find(&name, "job in this submission").map(Parent::Sibling),
    };
    let after = request.after.take().into_iter().flatten().map(parent).collect::<Result<_, _>>()?;
    let queue = request.queue.as_deref().map(Name::from);
    let deadline = request.deadline;
    require!(deadline != Some(Span::ZERO), "deadline", "must be more than 0");
    let (priority, gang) = (request.priority.unwrap_or(0), request.gang.unwrap_or(false));
    let stages = match request.stage.take() {
        Some(stages) => validate_stages(stages, &request)?,
        None => vec![validate_tasks(request, StageSpec::MAIN.into(), Vec::new())?],
    };
    let has_service = stages.iter().any(|stage| stage.rules.is_service());
    require!(deadline.is_none() || !has_service, "deadline", "cannot go with a service, which never ends");
    if gang {
        require!(
            stages.iter().all(|stage| stage.after.is_empty()),
            "gang",
            "cannot go with a stage's `after`"
        );
        require!(stages.iter().all(|stage| !stage.rules.speculate), "gang", "cannot go with `speculate`");
        let tasks: u64 = stages.iter().map(|stage| u64::from(stage.count)).sum();
        require!(tasks <= MAX_GANG_TASKS, "gang", "has more than {MAX_GANG_TASKS} tasks");
    }
    Ok(JobSpec { name, queue, priority, deadline, gang, after, stages })
}

fn refuse_scenario_keys(job: &JobRequest) -> Result<(), Invalid> {
    for request in job.stage.iter().flatten().chain([job]) {
        for (key, is_set) in [
            ("at", request.at.is_some()),
            ("user", request.user.is_some()),
            ("duration", request.duration.is_some()),
            ("durations", request.durations.is_some()),
        ] {
            require!(!is_set, key, "is a key only of the jobs in a scenario, for `ohm sim`");
        }
    }
    Ok(())
}

fn validate_stages(requests: Vec<JobRequest>, job: &JobRequest) -> Result<Vec<StageSpec>, Invalid> {
    require!(!requests.is_empty(), "stage", "the list is empty");
    require!(requests.len() <= MAX_STAGES, "stage", "more than {MAX_STAGES} stages");
    let names = Names::of(&requests);
    let mut stages = Vec::with_capacity(requests.len());
    for (position, request) in requests.into_iter().enumerate() {
        let place =
            || names.at(position).map_or(format!("stage[{position}]"), |name| format!("stage {name:?}"));
        stages.push(validate_stage(request, job, &names).map_err(|fault| fault.within(place()))?);
    }
    for stage in &stages {
        if let Some(service) = stage.after.iter().map(|at| &stages[at.index()]).find(|s| s.rules.is_service())
        {
            let cause = format!("stage {:?} is a service, which never ends", service.name);
            return Err(Invalid::new("after", cause).within(format_args!("stage {:?}", stage.name)));
        }
    }
    names.refuse_cycles(
        stages.iter().map(|stage| stage.after.iter().map(|at| at.index()).collect()).collect(),
    )?;
    Ok(stages)
}

fn validate_stage(mut request: JobRequest, job: &JobRequest, stages: &Names) -> Result<StageSpec, Invalid> {
    for (key, is_set) in [
        ("queue", request.queue.is_some()),
        ("priority", request.priority.is_some()),
        ("deadline", request.deadline.is_some()),
        ("gang", request.gang.is_some()),
        ("stage", request.stage.is_some()),
    ] {
        require!(!is_set, key, "belongs to the job, not to a stage");
    }
    let name = request.name.take().ok_or_else(|| Invalid::new("name", "is required"))?.0;
    check_name("name", &name, "")?;
    require!(name.parse::<u64>().is_err(), "name", "is a number, which would read as a task's index");
    require!(stages.find(&name, "stage").is_ok(), "name", "is used by another stage");
    let parent = |after: After| match after {
        After::Id(id) => Err(Invalid::new("after", format_args!("{id} is not a stage's name"))),
        After::Name(name) => stages.find(&name, "stage").map(StageIndex::from_index),
    };
    let after = request.after.take().into_iter().flatten().map(parent).collect::<Result<_, _>>()?;
    request.inherit(job);
    validate_tasks(request, name.into(), after)
}

fn validate_tasks(mut request: JobRequest, name: Name, after: Vec<StageIndex>) -> Result<StageSpec, Invalid> {
    let (shape, rules) = (validate_shape(&request)?, validate_rules(&request)?);
    require!(request.count.is_none() || request.each.is_none(), "count", "cannot go with `each`");
    let (key, count) = match &request.each {
        Some(items) => ("each", items.len() as u64),
        None => ("count", request.count.unwrap_or(1)),
    };
    require!(count > 0, key, "gives no task");
    require!(
        count <= MAX_TASKS_PER_STAGE.into(),
        key,
        "{count} is over the limit of {MAX_TASKS_PER_STAGE} tasks"
    );
    let inputs = request.inputs.take().map(Arc::from);
    inputs.iter().try_for_each(|inputs: &Arc<[Input]>| check_inputs(inputs, count, !after.is_empty()))?;
    let program = Arc::new(validate_program(request)?);
    Ok(StageSpec { name, count: count as u32, after, shape: Arc::new(shape), rules, inputs, program })
}

fn check_inputs(inputs: &[Input], tasks: u64, has_parents: bool) -> Result<(), Invalid> {
    let listed = inputs.len() as u64;
    require!(
        listed == 1 || listed == tasks,
        "inputs",
        "lists {listed}; give one, or one for each of {tasks} tasks"
    );
    for (Input { nodes, .. }, number) in inputs.iter().zip(1..) {
        require!(nodes.len() <= MAX_COPIES, "inputs", "entry {number} has more than {MAX_COPIES} nodes");
        require!(
            !nodes.is_empty() || has_parents && listed == 1,
            "inputs",
            "entry {number} has no `nodes`; only a sole entry of a stage with `after` may leave them out"
        );
        nodes.iter().try_for_each(|node| check_name("inputs", node, "."))?;
    }
    Ok(())
}

fn validate_shape(request: &JobRequest) -> Result<Shape, Invalid> {
    let (cpu, gpu) = (request.cpu.unwrap_or(Milli::ONE), request.gpu.unwrap_or_default());
    require!(cpu.0 > 0, "cpu", "must be more than 0");
    let mut demand = Amounts::new(cpu, request.memory.unwrap_or_default(), gpu);
    for (name, count) in request.resources.iter().flatten() {
        require!(name != Resource::PORTS, "resources", "`{name}` has a key of its own");
        demand.add_named(&name.as_str().into(), count.0);
    }
    if let Some(ports) = request.ports {
        require!(ports <= MAX_PORTS, "ports", "{ports} is over the limit of {MAX_PORTS}");
        demand.add_named(&Resource::PORTS.into(), ports.into());
    }
    require!(request.max_per_node != Some(0), "max_per_node", "must be at least 1");

    let mut shape = Shape { demand, max_per_node: request.max_per_node, ..Shape::default() };
    shape.validate()?;
    for (key, values) in request.selector.iter().flatten() {
        check_name("selector", key, "./")?;
        require!(
            (1..=MAX_LABELS).contains(&values.0.len()),
            "selector",
            "`{key}` needs 1 to {MAX_LABELS} values"
        );
        shape
            .selector
            .push((key.as_str().into(), values.0.iter().map(|value| value.0.as_str().into()).collect()));
    }
    shape.tolerate = request.tolerate.iter().flatten().map(|taint| taint.as_str().into()).collect();
    require!(shape.selector.len() <= MAX_LABELS, "selector", "has more than {MAX_LABELS} keys");
    require!(shape.tolerate.len() <= MAX_LABELS, "tolerate", "has more than {MAX_LABELS} entries");
    Ok(shape)
}

fn validate_rules(request: &JobRequest) -> Result<Rules, Invalid> {
    let default = Rules::default();
    let rules = Rules {
        retries: request.retries.unwrap_or(default.retries),
        time_limit: request.time_limit,
        estimate: request.estimate,
        restart: request.restart.unwrap_or(default.restart),
        on_disconnect: request.on_disconnect.unwrap_or(default.on_disconnect),
        speculate: request.speculate.unwrap_or(default.speculate),
        preemptible: request.preemptible.unwrap_or(default.preemptible),
        profile: request.profile,
    };
    require!(rules.retries <= MAX_RETRIES, "retries", "{} is over the limit of {MAX_RETRIES}", rules.retries);
    require!(rules.time_limit != Some(Span::ZERO), "time_limit", "must be more than 0");
    require!(!(rules.is_service() && rules.speculate), "speculate", "cannot go with a service");
    require!(
        !rules.is_service() || request.output.is_none(),
        "output",
        "cannot go with a service, which never ends"
    );
    Ok(rules)
}

fn validate_program(request: JobRequest) -> Result<Program, Invalid> {
    let program = Program {
        command: request.command.ok_or_else(|| Invalid::new("command", "is required"))?,
        each: request.each.unwrap_or_default(),
        cwd: request.cwd,
        output: request.output,
        env: request.env.into_iter().flatten().map(|(key, value)| (key, value.0)).collect(),
    };
    require!(program.command.first().is_some_and(|name| !name.is_empty()), "command", "names no program");
    let has_placeholder = program.command.iter().any(|argument| argument.contains(Program::PLACEHOLDER));
    require!(
        program.each.is_empty() || has_placeholder,
        "each",
        "the command has no `{{}}` to put an item in"
    );
    if let Some(output) = &program.output {
        require!(!output.is_empty(), "output", "names no directory");
        require!(
            !output.contains(Program::PLACEHOLDER),
            "output",
            "takes no `{{}}`: each task's directory in it is named by its index"
        );
    }
    for key in program.env.keys() {
        require!(!key.is_empty() && !key.contains('='), "env", "{key:?} is not a variable's name");
    }
    check_arguments("each", &program.each)?;
    let bytes = check_arguments("command", &program.command)?
        + check_arguments("cwd", &program.cwd)?
        + check_arguments("output", &program.output)?
        + check_arguments("env", program.env.iter().flat_map(|(key, value)| [key, value]))?;
    require!(bytes <= MAX_PROGRAM_BYTES, "command", "is, with `env`, over {MAX_PROGRAM_BYTES} bytes");
    Ok(program)
}

/// Refuses what no process can be given, and returns the size of the rest.
fn check_arguments<'a>(key: &str, texts: impl IntoIterator<Item = &'a String>) -> Result<usize, Invalid> {
    texts.into_iter().zip(1..).try_fold(0, |bytes, (text, number)| {
        require!(!text.contains('\0'), key, "entry {number} holds a NUL character");
        require!(text.len() <= MAX_ARGUMENT_BYTES, key, "entry {number} is over {MAX_ARGUMENT_BYTES} bytes");
        Ok(bytes + text.len() + 1)
    })
}

/// The names of the jobs in a submission, or of the stages in a job.
struct Names {
    in_order: Vec<Option<Name>>,
    /// `None` for a name that is used twice.
    positions: FxHashMap<Name, Option<usize>>,
}

impl Names {
    fn of(requests: &[JobRequest]) -> Self {
        let in_order: Vec<_> =
            requests.iter().map(|request| request.name.as_ref().map(|name| Name::from(&*name.0))).collect();
        let mut positions = FxHashMap::default();
        for (position, name) in in_order.iter().enumerate() {
            if let Some(name) = name {
                positions.entry(name.clone()).and_modify(|known| *known = None).or_insert(Some(position));
            }
        }
        Self { in_order, positions }
    }

    fn at(&self, position: usize) -> Option<&str> {
        self.in_order[position].as_deref().filter(|name| name.len() <= MAX_NAME_BYTES)
    }

    fn find(&self, name: &str, what: &str) -> Result<usize, Invalid> {
        let cause = match self.positions.get(name) {
            Some(Some(position)) => return Ok(*position),
            Some(None) => format!("more than one {what} is named {name:?}"),
            None => {
                let hint = did_you_mean(name, self.in_order.iter().flatten().map(|name| &**name));
                format!("no {what} is named {name:?}{hint}")
            }
        };
        Err(Invalid::new("after", cause))
    }

    /// A depth-first search with its own stack, since a chain may be as long as the submission.
    fn refuse_cycles(&self, mut unvisited_parents: Vec<Vec<usize>>) -> Result<(), Invalid> {
        let mut on_path = vec![false; unvisited_parents.len()];
        let mut path = Vec::new();
        for start in 0..on_path.len() {
            path.push(start);
            while let Some(&current) = path.last() {
                on_path[current] = true;
                match unvisited_parents[current].pop() {
                    Some(parent) if on_path[parent] => {
                        let cycle = path.iter().skip_while(|at| **at != parent).take(20).chain([&parent]);
                        let names: Vec<_> =
                            cycle.map(|at| format!("{:?}", self.at(*at).unwrap_or(""))).collect();
                        return Err(Invalid::new(
                            "after",
                            format_args!("a cycle: {}", names.join(" waits for ")),
                        ));
                    }
                    Some(parent) => path.push(parent),
                    None => {
                        on_path[current] = false;
                        path.pop();
                    }
                }
            }
        }
        Ok(())
    }
}
