//! ohm's own history, as `ohm export` writes it: JSON records, whose nodes and jobs have a scenario's keys.

use std::collections::BTreeMap;

use anyhow::Result;
use ohm_cellstate::{
    After, Count, Input, Job, JobId, JobRequest, Name, OneOf, Queue, Resource, Span, Stage, Text, require,
};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::source::{Place, Source};
use super::{Loader, ThinkTime};
use crate::scenario::NodeGroup;
use crate::work::{Arrival, JobKey};

/// Raised when a reader of the one before would misread an export.
pub const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Record {
    OhmTrace {
        version: u32,
    },
    Scheduler {
        name: Name,
        think_job: Span,
        think_task: Span,
    },
    Node(Box<NodeGroup>),
    Job {
        id: JobId,
        keys: Box<JobRequest>,
    },
    /// The last, so that a file which is cut short is known as such.
    End {
        tasks_that_never_ran: u64,
    },
}

impl Record {
    /// `durations` has a list for each stage; one that is empty is left out. `at` counts from any origin.
    pub fn job(job: &Job, queue: &Queue, at: Span, durations: Vec<Vec<Span>>) -> Self {
        let has_run: Vec<_> = durations.iter().map(|durations| !durations.is_empty()).collect();
        let stage = |(stage, durations): (&Stage, Vec<Span>)| {
            let parents = stage.spec.after.iter().filter(|parent| has_run[parent.index()]);
            let after = parents.map(|parent| After::Name(job.stage(*parent).spec.name.to_string())).collect();
            // Inputs that no longer match the tasks, or the parents, would be refused.
            let still_fits = |inputs: &&[Input]| match inputs {
                [only] => {
                    !only.nodes.is_empty() || stage.spec.after.iter().any(|parent| has_run[parent.index()])
                }
                each => each.len() == durations.len(),
            };
            let inputs = stage.spec.inputs.as_deref().filter(still_fits).map(Vec::from);
            JobRequest { after: Some(after), inputs, durations: Some(durations), ..stage_keys(stage, queue) }
        };
        let stages = job.stages.iter().zip(durations).filter(|(_, durations)| !durations.is_empty());
        let keys = JobRequest {
            name: Some(Text(job.name.as_ref().map_or_else(|| job.id.to_string(), Name::to_string))),
            at: Some(at),
            user: Some(Text(job.owner.to_string())),
            queue: Some(queue.name.to_string()),
            priority: Some(job.priority),
            deadline: job.deadline.map(|deadline| deadline - job.submitted),
            gang: Some(job.gang),
            after: Some(job.after.iter().copied().map(After::Id).collect()),
            stage: Some(stages.map(stage).collect()),
            ..JobRequest::default()
        };
        Self::Job { id: job.id, keys: Box::new(keys) }
    }

    /// Without the keys that say nothing.
    pub fn to_line(&self) -> Result<String> {
        fn prune(value: &mut Value) {
            match value {
                Value::Object(keys) => keys.retain(|_, value| {
                    prune(value);
                    let is_empty = value.as_array().is_some_and(Vec::is_empty)
                        || value.as_object().is_some_and(|keys| keys.is_empty());
                    !value.is_null() && !is_empty
                }),
                Value::Array(values) => values.iter_mut().for_each(prune),
                _ => {}
            }
        }
        let mut value = serde_json::to_value(self)?;
        prune(&mut value);
        Ok(format!("{value}\n"))
    }
}

/// What decides where and when its tasks run. What they run is no part of it, nor is what the queue filled in,
/// which another configuration may fill in differently.
fn stage_keys(stage: &Stage, queue: &Queue) -> JobRequest {
    let (shape, rules) = (&stage.spec.shape, &stage.spec.rules);
    let named = shape.demand.named().iter().filter(|(name, _)| **name != *Resource::PORTS);
    let one_of = |values: &[Name]| OneOf(values.iter().map(|value| Text(value.to_string())).collect());
    let selector = shape.wanted_labels().iter().map(|(key, values)| (key.to_string(), one_of(values)));
    JobRequest {
        name: Some(Text(stage.spec.name.to_string())),
        cpu: Some(shape.demand.cpu),
        memory: Some(shape.demand.memory).filter(|memory| Some(*memory) != queue.default_memory),
        gpu: Some(shape.demand.gpu).filter(|gpu| gpu.0 > 0),
        resources: Some(named.map(|(name, count)| (name.to_string(), Count(*count))).collect()),
        ports: shape.demand.count_of(Resource::PORTS).try_into().ok().filter(|ports| *ports > 0),
        selector: Some(BTreeMap::from_iter(selector)),
        tolerate: Some(shape.tolerate.iter().map(Name::to_string).collect()),
        max_per_node: shape.max_per_node,
        // A service's runs are added up, and its limit is on each of them.
        time_limit: rules.time_limit.filter(|limit| !rules.is_service() && Some(*limit) != queue.max_time),
        profile: rules.profile,
        estimate: rules.estimate,
        speculate: rules.speculate.then_some(true),
        preemptible: (!rules.preemptible).then_some(false),
        ..JobRequest::default()
    }
}

pub(super) fn read(source: &mut Source, loader: &mut Loader) -> Result<()> {
    source.understood += 2 * u64::from(source.start_has_any(&["\"ohm_trace\""]));
    let (mut lines_read, mut has_ended) = (0, false);
    while let Some(record) = source.next_object(&mut lines_read)? {
        has_ended = matches!(record, Record::End { .. });
        take(record, loader, &source.place)?;
    }
    require!(has_ended, &source.place, "the export is cut short: its last record is not `end`");
    Ok(())
}

fn take(record: Record, loader: &mut Loader, place: &Place) -> Result<()> {
    match record {
        Record::OhmTrace { version } => {
            require!(version <= VERSION, place, "is of version {version}; this ohm reads up to {VERSION}");
        }
        Record::Scheduler { name, think_job: job, think_task: task } => {
            loader.contents.think_times.insert(name, ThinkTime { job, task });
        }
        Record::Node(group) => {
            let specs = group.specs().map_err(|fault| fault.within(place))?;
            specs.into_iter().try_for_each(|spec| loader.node(spec, place))?;
        }
        Record::Job { id, keys } => {
            let job =
                Arrival::from_requests(vec![*keys]).map_err(|fault| fault.within(place))?.swap_remove(0);
            let is_earlier = |parent: &JobKey| matches!(parent, JobKey::Recorded(parent) if *parent < id.0);
            require!(job.after.iter().all(is_earlier), place, "`after` must list the ids of earlier jobs");
            let endless = job.stages.iter().any(|(spec, _)| spec.rules.is_service());
            require!(!endless, place, "`restart` has no place in a trace, whose tasks all end");
            loader.job(Arrival { key: Some(JobKey::Recorded(id.0)), ..job }, place)?;
        }
        Record::End { tasks_that_never_ran } => {
            loader.contents.skipped.add(
                "the task never ran, so its duration is unknown",
                tasks_that_never_ran,
                place,
            );
        }
    }
    Ok(())
}
