//! A scenario and a trace, checked against each other and made ready to run.

use std::collections::{BTreeMap, BTreeSet};

use ohm_cellstate::{
    Amounts, Detection, Invalid, JobSpec, Layout, Milli, Name, NodeSpec, QueueId, QueueSpec, Resource,
    SchedulerId, Span, did_you_mean, require,
};
use ohm_schedulers::{Lineup, RoundLimit, SchedulerSpec};
use rustc_hash::FxHashSet;

use super::ThinkSource;
use crate::scenario::{Action, Architecture, Event, Scenario};
use crate::trace::{Remarks, ThinkTime, Trace};
use crate::work::{Arrival, JobKey};

/// The label that says whose a node is, where the cell is partitioned.
pub(super) const PARTITION: &str = "ohm-partition";
/// A round takes on as many jobs as it could think about in this time, so a slow scheduler commits each by itself.
const ROUND_THINKS: Span = Span::from_millis(10);

pub struct Plan<'a> {
    pub(super) scenario: Scenario,
    pub(super) trace: Option<&'a Trace>,
    /// As configured. Results are by its schedulers, whichever run.
    pub lineup: Lineup,
    pub(super) layout: Layout,
    /// By scheduler, in the order of the lineup.
    pub(super) think_times: Vec<(ThinkTime, ThinkSource)>,
    pub(super) nodes: Vec<NodeSpec>,
    pub(super) events: Vec<Event>,
    /// Where jobs go that name no queue, or in a trace one that is not here.
    pub(super) usual_queue: Option<Name>,
    pub(super) usual_user: Name,
    pub(super) adjusted: Remarks,
}

impl<'a> Plan<'a> {
    pub fn new(mut scenario: Scenario, trace: Option<&'a Trace>) -> Result<Self, Invalid> {
        let has_work = trace.is_some() || !scenario.jobs.is_empty() || !scenario.workloads.is_empty();
        require!(has_work, "job", "there is no work; add [[job]] or [[workload]] tables, or give --trace");
        let lineup = with_named_queues(&scenario, trace)?;
        let layout = lineup.layout()?;
        let leaves = Vec::from_iter(layout.queues().filter(|(_, queue)| queue.scheduler.is_some()));
        let usual_queue = match leaves[..] {
            [(_, only)] => Some(only.name.clone()),
            _ => layout.leaf(JobSpec::DEFAULT_QUEUE).ok().map(|_| JobSpec::DEFAULT_QUEUE.into()),
        };
        let (nodes, events) = nodes_and_events(&scenario, trace)?;
        name_listed_jobs(&mut scenario, trace);
        let mut plan = Self {
            think_times: think_times(&lineup, scenario.architecture, trace),
            adjusted: trace.map(|trace| trace.contents.adjusted.clone()).unwrap_or_default(),
            scenario,
            trace,
            lineup,
            layout,
            nodes,
            events,
            usual_queue,
            usual_user: "user".into(),
        };
        plan.check_queues()?;
        plan.check_node_names()?;
        if plan.scenario.architecture == Architecture::Partitioned {
            plan.partition();
        }
        Ok(plan)
    }

    /// The queue that a mapping gives the job.
    pub(super) fn mapped(&self, job: &Arrival) -> Option<QueueId> {
        self.layout.mapped(job.user.as_ref().unwrap_or(&self.usual_user), job.queue.is_some())
    }

    fn check_queues(&self) -> Result<(), Invalid> {
        let Self { scenario, layout, .. } = self;
        let check = |queue: Option<&Name>| {
            layout
                .leaf(queue.or(self.usual_queue.as_ref()).map_or(JobSpec::DEFAULT_QUEUE, |name| name))
                .map(drop)
        };
        let check_job =
            |job: &Arrival| self.mapped(job).map_or_else(|| check(job.queue.as_ref()), |_| Ok(()));
        for job in &scenario.jobs {
            let place = format!("job {:?}", job.name.as_deref().unwrap_or_default());
            check_job(job).map_err(|fault| fault.within(place))?;
        }
        for (at, workload) in scenario.workloads.iter().enumerate() {
            check_job(&workload.template).map_err(|fault| fault.within(format_args!("workload[{at}]")))?;
        }
        let dealt = &scenario.shaping.queues;
        dealt.iter().try_for_each(|queue| check(Some(queue))).map_err(|fault| fault.within("trace"))?;
        if let Some(trace) = self.trace.filter(|_| dealt.is_empty() && self.usual_queue.is_none()) {
            let mut named = trace.contents.queues.iter();
            named.try_for_each(|queue| check(queue.as_ref())).map_err(|fault| {
                let cause = format!("{}; `queues` in [trace] says where its jobs go", fault.cause);
                Invalid::new(&trace.name, cause)
            })?;
        }
        Ok(())
    }

    fn check_node_names(&self) -> Result<(), Invalid> {
        let names: FxHashSet<_> = self.nodes.iter().map(|node| &node.name).collect();
        let check = |place: &dyn Fn() -> String, name: &Name| {
            let hint = || did_you_mean(name, self.nodes.iter().take(1000).map(|node| &*node.name));
            require!(names.contains(name), place(), "there is no node {name:?}{}", hint());
            Ok(())
        };
        for (at, event) in self.scenario.events.iter().enumerate() {
            check(&|| format!("event[{at}], node"), &event.node)?;
        }
        for job in &self.scenario.jobs {
            let place = || format!("job {:?}, inputs", job.name.as_deref().unwrap_or_default());
            let inputs = job.stages.iter().filter_map(|(spec, _)| spec.inputs.as_deref()).flatten();
            inputs.flat_map(|input| &input.nodes).try_for_each(|name| check(&place, name))?;
        }
        Ok(())
    }

    /// Deals each node to the scheduler with work that is furthest under its weight, so that all get some of every kind.
    fn partition(&mut self) {
        let schedulers = self.lineup.schedulers();
        let scheduler_of = |queue: Option<&Name>| {
            let leaf =
                queue.into_iter().chain(&self.usual_queue).find_map(|name| self.layout.find_leaf(name))?;
            Some(self.layout.queue(leaf).scheduler?.index())
        };
        let working: BTreeSet<_> =
            named_queues(&self.scenario, self.trace).filter_map(scheduler_of).collect();
        let (mut counts, mut owners) = (vec![0.0; schedulers.len()], BTreeMap::new());
        let joining = self.events.iter_mut().filter_map(|event| match &mut event.action {
            Action::Join(spec) => Some(&mut **spec),
            _ => None,
        });
        for node in self.nodes.iter_mut().chain(joining) {
            let owner = *owners.entry(node.name.clone()).or_insert_with(|| {
                let share =
                    |at: usize| (counts[at] + 0.5) / schedulers[at].partition.unwrap_or(Milli::ONE).as_f64();
                let neediest =
                    working.iter().copied().min_by(|a, b| share(*a).total_cmp(&share(*b))).unwrap_or(0);
                counts[neediest] += 1.0;
                neediest
            });
            node.labels.insert(PARTITION.into(), schedulers[owner].name.clone());
        }
    }

    pub(super) fn is_monolithic(&self) -> bool {
        matches!(self.scenario.architecture, Architecture::SinglePath | Architecture::MultiPath)
    }

    /// The schedulers that run, which for a baseline are not those that are configured.
    pub(super) fn running_lineup(&self) -> Result<Lineup, Invalid> {
        let mut specs = self.lineup.schedulers().to_vec();
        if self.is_monolithic() {
            let queues = specs.iter().flat_map(|spec| spec.queues.clone()).collect();
            specs = vec![SchedulerSpec { queues, threads: 1, ..specs.swap_remove(0) }];
        } else if self.scenario.architecture == Architecture::Offers {
            // Locks do the avoiding, and to coarse detection one would look like a change.
            specs
                .iter_mut()
                .for_each(|spec| (spec.avoid_conflicts, spec.detection) = (false, Detection::Fine));
        }
        self.lineup.clone().with_schedulers(specs)
    }

    pub(super) fn round_limit(&self, running: SchedulerId) -> RoundLimit {
        let per_job = |(think, _): &(ThinkTime, _)| think.job + think.task;
        let per_job = match self.scenario.architecture {
            // A framework goes through its whole queue with one offer.
            Architecture::Offers => return RoundLimit { tasks: usize::MAX, jobs: usize::MAX },
            _ if self.is_monolithic() => self.think_times.iter().map(per_job).max().unwrap_or_default(),
            _ => per_job(&self.think_times[running.index()]),
        };
        let jobs = ROUND_THINKS.0.checked_div(per_job.0).map_or(usize::MAX, |jobs| jobs.max(1) as usize);
        RoundLimit { jobs, ..RoundLimit::default() }
    }
}

/// By their place in the file, as `after` counts them. The cell's ids go by arrival, and other work takes some.
fn name_listed_jobs(scenario: &mut Scenario, trace: Option<&Trace>) {
    let prefix = if trace.is_none() && scenario.workloads.is_empty() { "" } else { "job-" };
    for job in scenario.jobs.iter_mut().filter(|job| job.name.is_none()) {
        if let Some(JobKey::Listed(position)) = job.key {
            job.name = Some(format!("{prefix}{}", position + 1).into());
        }
    }
}

/// The queues that its work names, with `None` for work that names none.
fn named_queues<'a>(
    scenario: &'a Scenario,
    trace: Option<&'a Trace>,
) -> impl Iterator<Item = Option<&'a Name>> {
    let (dealt, templates) =
        (&scenario.shaping.queues, scenario.workloads.iter().map(|workload| &workload.template));
    let recorded = trace.filter(|_| dealt.is_empty()).into_iter().flat_map(|trace| &trace.contents.queues);
    let named = scenario.jobs.iter().chain(templates).map(|job| &job.queue).chain(recorded);
    named.map(Option::as_ref).chain(dealt.iter().map(Some))
}

/// The scenario's lineup and, if that lists no scheduler, every queue that its work names.
fn with_named_queues(scenario: &Scenario, trace: Option<&Trace>) -> Result<Lineup, Invalid> {
    let lineup = &scenario.lineup;
    if !scenario.takes_any_queue {
        return Ok(lineup.clone());
    }
    let mut names: BTreeSet<_> = named_queues(scenario, trace).flatten().collect();
    lineup.sharing().queues.iter().for_each(|queue| _ = names.remove(&queue.name));
    let mut sharing = lineup.sharing().clone();
    sharing.queues.extend(names.into_iter().map(|name| QueueSpec::named(name)));
    Lineup::new(Vec::new(), sharing)?
        .with_schedulers(lineup.schedulers().to_vec())?
        .with_speculation(lineup.speculation().clone())
}

fn think_times(
    lineup: &Lineup,
    architecture: Architecture,
    trace: Option<&Trace>,
) -> Vec<(ThinkTime, ThinkSource)> {
    let of = |spec: &SchedulerSpec| {
        let measured = trace.and_then(|trace| trace.contents.think_times.get(&spec.name));
        let usual = measured.copied().unwrap_or_default();
        let source = match (spec.think_job.or(spec.think_task), measured) {
            (Some(_), _) => ThinkSource::Scenario,
            (None, Some(_)) => ThinkSource::Measured,
            (None, None) => ThinkSource::None,
        };
        (
            ThinkTime {
                job: spec.think_job.unwrap_or(usual.job),
                task: spec.think_task.unwrap_or(usual.task),
            },
            source,
        )
    };
    let mut times: Vec<_> = lineup.schedulers().iter().map(of).collect();
    if architecture == Architecture::SinglePath
        && let Some(slowest) = times.iter().copied().max_by_key(|(think, _)| (think.job, think.task))
    {
        times.fill(slowest);
    }
    times
}

/// The scenario's nodes or, if it has none, the trace's, with what the trace says befell them.
fn nodes_and_events(
    scenario: &Scenario,
    trace: Option<&Trace>,
) -> Result<(Vec<NodeSpec>, Vec<Event>), Invalid> {
    let (mut nodes, mut events) = (scenario.nodes.clone(), scenario.events.clone());
    if let Some(trace) = trace.filter(|_| nodes.is_empty()) {
        let (cpu, memory) =
            (scenario.shaping.node_cpu.unwrap_or(Milli::whole(4)), scenario.shaping.node_memory);
        let usual = Amounts::new(cpu, memory.unwrap_or_default(), Milli(0));
        nodes = trace.contents.nodes.clone();
        for node in nodes.iter_mut().filter(|node| node.capacity.cpu.0 == 0) {
            node.capacity = usual.clone();
            node.validate()
                .map_err(|fault| fault.within(format_args!("{}, node {:?}", trace.name, node.name)))?;
        }
        events.extend(trace.contents.events.iter().cloned());
    }
    require!(
        !nodes.is_empty(),
        "node",
        "there is none; add a [[node]] table, or --set node.count=100 --set node.cpu=16, or a --trace that lists nodes"
    );
    // An agent has ports without being told. They cost a column, so nodes get them only if some work needs any.
    if scenario.jobs.iter().any(Arrival::needs_ports) || trace.is_some_and(|trace| trace.contents.needs_ports)
    {
        let lacking = nodes.iter_mut().filter(|node| node.capacity.count_of(Resource::PORTS) == 0);
        lacking
            .for_each(|node| node.capacity.add_named(&Resource::PORTS.into(), NodeSpec::PORTS.len() as i64));
    }
    Ok((nodes, events))
}
