//! The unfinished jobs of a run: submitting them, starting their tasks on the machines, and booking their ends.

use ohm_cellstate::{
    Archive, Bytes, Cell, Change, Input, Invalid, JobId, JobSpec, Name, NodeId, Parent, Placement, Profile,
    QueueId, Rejected, SchedulerId, Span, StageId, StageIndex, Start, TaskIndex, Time,
};
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use super::Plan;
use super::gauges::Load;
use super::machines::{Machines, Rack, Task};
use super::plan::PARTITION;
use super::tally::Tally;
use crate::scenario::Architecture;
use crate::work::{Arrival, JobKey, Work};

pub(super) struct LiveJob {
    pub queue: QueueId,
    /// The configured scheduler of its queue.
    pub scheduler: SchedulerId,
    pub submitted: Time,
    pub deadline: Option<Span>,
    pub critical_path: Span,
    pub is_service: bool,
    /// When the last job that it comes after had succeeded, if that has happened.
    pub ready: Option<Time>,
    pub has_been_decided: bool,
    pub has_started: bool,
    pub has_failed: bool,
    key: Option<JobKey>,
    work: SmallVec<[Work; 1]>,
    /// By stage, if the scenario keeps them from the schedulers.
    hidden_profiles: Vec<Option<Profile>>,
    /// If a stage reads its parents' output, where that lies, once the stage has started.
    outputs: Option<FxHashMap<StageIndex, Whereabouts>>,
}

/// How many tasks of a stage's parents ran on each node, in each rack, and in all.
#[derive(Default)]
struct Whereabouts {
    by_node: FxHashMap<NodeId, u32>,
    by_rack: FxHashMap<Rack, u32>,
    tasks: u32,
}

pub(super) struct Jobs<'a> {
    plan: &'a Plan<'a>,
    live: FxHashMap<JobId, LiveJob>,
    /// A parent that is in neither of these has succeeded, or was before the trace.
    live_by_key: FxHashMap<JobKey, JobId>,
    failed: FxHashSet<JobKey>,
}

impl<'a> Jobs<'a> {
    pub fn new(plan: &'a Plan<'_>) -> Self {
        let (live, live_by_key, failed) = Default::default();
        Self { plan, live, live_by_key, failed }
    }

    pub fn live(&self) -> &FxHashMap<JobId, LiveJob> {
        &self.live
    }

    pub fn get_mut(&mut self, id: JobId) -> Option<&mut LiveJob> {
        self.live.get_mut(&id)
    }

    pub fn submit(&mut self, job: Arrival, cell: &mut Cell, tally: &mut Tally) {
        let (plan, critical_path) = (self.plan, job.critical_path());
        let mapped = plan.mapped(&job).map(|id| (id, plan.layout.queue(id).name.clone()));
        tally.note_arrival(&job);
        let Arrival { key, after, name, user, queue: named, priority, gang, deadline, stages, .. } = job;
        let leaf = |name: &Name| Some((plan.layout.find_leaf(name)?, name.clone()));
        let (queue, queue_name) = mapped.or_else(|| named.as_ref().and_then(leaf)).unwrap_or_else(|| {
            let usual = plan.usual_queue.as_ref().and_then(leaf).expect("the plan has checked every queue");
            if let Some(named) = &named {
                tally.adjusted.add(
                    &format!("its queue is not here, so it went to {:?}", usual.1),
                    1,
                    format_args!("queue {named}"),
                );
            }
            usual
        });
        let scheduler = plan.layout.queue(queue).scheduler.expect("a leaf has a scheduler");
        let (mut stages, work): (Vec<_>, SmallVec<[Work; 1]>) = stages.into_iter().unzip();
        if plan.scenario.architecture == Architecture::Partitioned {
            let own_nodes = (PARTITION.into(), vec![plan.layout.scheduler_name(scheduler).clone()]);
            stages.iter_mut().for_each(|stage| {
                std::sync::Arc::make_mut(&mut stage.shape).selector.push(own_nodes.clone())
            });
        }
        let hiding = stages.iter_mut().filter(|_| plan.scenario.hides_profiles);
        let hidden_profiles = hiding.map(|stage| stage.rules.profile.take()).collect();
        let is_service = stages.iter().any(|stage| stage.rules.is_service());
        let is_doomed = after.iter().any(|parent| self.failed.contains(parent));
        let after: Vec<_> =
            after.iter().filter_map(|key| self.live_by_key.get(key)).copied().map(Parent::Job).collect();
        let ready = after.is_empty().then(|| cell.now());
        let shuffles =
            stages.iter().any(|stage| stage.input(TaskIndex(0)).is_some_and(|input| input.nodes.is_empty()));
        let spec =
            JobSpec { name: name.clone(), queue: Some(queue_name), priority, deadline, gang, after, stages };
        let submitted = match is_doomed {
            true => Err("it comes after a job that did not succeed".into()),
            false => {
                let user = user.as_ref().unwrap_or(&plan.usual_user);
                cell.submit(user, vec![spec], &Archive::new()).map(|ids| ids[0]).map_err(|rejected| {
                    match rejected {
                        // Without the job's name, so that those refused for one reason are counted together.
                        Rejected::Invalid(Invalid { place, cause }) => {
                            format!("{}: {cause}", place.rsplit(", ").next().unwrap_or(&place))
                        }
                        other => other.to_string(),
                    }
                })
            }
        };
        match submitted {
            Err(cause) => {
                tally.note_refusal(&cause, name.as_deref().unwrap_or("a job with no name"), deadline);
                self.failed.extend(key);
            }
            Ok(id) => {
                self.live_by_key.extend(key.map(|key| (key, id)));
                let job = LiveJob {
                    queue,
                    scheduler,
                    submitted: cell.now(),
                    deadline,
                    critical_path,
                    is_service,
                    ready,
                    has_been_decided: false,
                    has_started: false,
                    has_failed: false,
                    key,
                    work,
                    hidden_profiles,
                    outputs: shuffles.then(FxHashMap::default),
                };
                self.live.insert(id, job);
            }
        }
    }

    /// `run` places tasks of this stage.
    pub fn start(
        &mut self,
        id: StageId,
        run: &[Change],
        cell: &Cell,
        machines: &mut Machines,
        tally: &mut Tally,
    ) {
        let now = cell.now();
        let job = self.live.get_mut(&id.job).expect("a job is live until it finishes");
        let stage = cell.state().stage(id).expect("a task has just been placed for it");
        tally.note_start(job, now);
        let work = &job.work[id.stage.index()];
        let (stated, hidden) = (stage.spec.rules.profile, job.hidden_profiles.get(id.stage.index()).copied());
        let metered = (stated.is_none() && machines.are_unlike).then(|| stage.spec.shape.demand.cpu);
        let (mut tasks, mut waited, opened) = (0, 0.0, stage.opened.filter(|_| stage.is_untroubled()));
        for Placement { attempt, task, charge, start, .. } in run.iter().filter_map(Change::placement) {
            let transfer = match (stage.spec.input(task.index), &mut job.outputs) {
                (None, _) => Span::ZERO,
                (Some(Input { size, nodes }), Some(outputs)) if nodes.is_empty() => {
                    let output =
                        outputs.entry(id.stage).or_insert_with(|| Whereabouts::of(id, cell, machines));
                    output.fetch_time(*size, charge.node, machines)
                }
                (Some(input), _) => read_time(input, charge.node, cell, machines, tally),
            };
            let (duration, time_limit) = (work.durations.of(task.index), stage.spec.rules.time_limit);
            let chore = Task { duration, profile: hidden.unwrap_or(stated), transfer, time_limit, metered };
            machines.start(*attempt, charge.node, chore, now);
            if stage.spec.rules.speculate {
                let bytes = if self.plan.scenario.signals.bytes {
                    work.bytes(&stage.spec, task.index)
                } else {
                    Bytes(0)
                };
                let load =
                    Load { bytes, cpus: stage.spec.shape.demand.cpu, is_backup: *start == Start::Backup };
                machines.gauge(*attempt, charge.node, chore, load, now);
                if load.is_backup {
                    continue;
                }
            }
            (tasks, waited) = (
                tasks + 1,
                waited + (now - opened.unwrap_or_else(|| stage.ready_since(task.index))).0 as f64,
            );
        }
        machines.note_ends();
        tally.note_task_waits(job.scheduler, tasks, waited / 1e6);
    }

    pub fn note_failure(&mut self, id: JobId) {
        self.live.entry(id).and_modify(|job| job.has_failed = true);
    }

    pub fn finish(&mut self, id: JobId, now: Time, tally: &mut Tally) {
        let job = self.live.remove(&id).expect("a job finishes once");
        tally.note_finish(&job, now);
        if let Some(key) = job.key {
            self.live_by_key.remove(&key);
            self.failed.extend(job.has_failed.then_some(key));
        }
    }
}

/// From the nearest copy.
fn read_time(input: &Input, node: NodeId, cell: &Cell, machines: &Machines, tally: &mut Tally) -> Span {
    let copies = || input.nodes.iter().filter_map(|name| cell.find_node(name));
    let is_local = copies().any(|copy| copy == node);
    tally.note_read(input.size, is_local);
    match copies().any(|copy| machines.rack(copy) == machines.rack(node)) {
        _ if is_local => Span::ZERO,
        true => Input::transfer_time(input.size, Bytes(0)),
        false => Input::transfer_time(Bytes(0), input.size),
    }
}

impl Whereabouts {
    fn of(id: StageId, cell: &Cell, machines: &Machines) -> Self {
        let mut ran = Self::default();
        for (node, tasks) in cell.state().job(id.job).into_iter().flat_map(|job| job.parents_output(id.stage))
        {
            *ran.by_node.entry(node).or_default() += tasks;
            *ran.by_rack.entry(machines.rack(node)).or_default() += tasks;
            ran.tasks += tasks;
        }
        ran
    }

    /// An equal part of `size` comes from each task.
    fn fetch_time(&self, size: Bytes, node: NodeId, machines: &Machines) -> Span {
        let here = self.by_node.get(&node).copied().unwrap_or(0);
        let in_rack = self.by_rack.get(&machines.rack(node)).copied().unwrap_or(0);
        let part =
            |tasks: u32| Bytes((size.0 as f64 * f64::from(tasks) / f64::from(self.tasks.max(1))) as i64);
        Input::transfer_time(part(in_rack - here), part(self.tasks - in_rack))
    }
}
