//! Puts into words why a task waits, from the wait that the round recorded and the fit rule that it used.

use std::collections::BTreeMap;

use ohm_cellstate::placeable::{Obstacle, must_start, obstacle};
use ohm_cellstate::{
    Amounts, Bound, Job, NodeId, Refusal, RefusalKind, Resource, Span, Stage, StageIndex, State, Time,
};
use serde::{Deserialize, Serialize};

use crate::Wait;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Explanation {
    pub reason: Reason,
    pub detail: String,
}

impl Explanation {
    pub fn undecided() -> Self {
        Self { reason: Reason::Undecided, detail: "its scheduler has not got to it yet".into() }
    }
}

/// Why a task is where it is, in a word that scripts can match.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    NoRoom,
    Limit,
    Unplaceable,
    Behind,
    Locality,
    Hardware,
    Refused,
    PolicyFailed,
    /// Its scheduler is an outside process, which is not connected.
    NoScheduler,
    Undecided,
    Dependency,
    Gang,
    Backoff,
    QueuedOnNode,
    Running,
    Stopping,
    Succeeded,
    Failed,
    Cancelled,
}

/// Why the cell as it is could never start a stage, if that is so.
pub fn explain_unplaceable(state: &State, job: &Job, stage: StageIndex) -> Option<String> {
    let (index, tasks, slots) = match obstacle(state, job, stage, |node| node.status.is_member())? {
        Obstacle::Nodes { stage, tasks, slots } => (stage, tasks, slots),
        Obstacle::Limit(refusal) => {
            return Some(format!(
                "it could not start even in an empty cell: {}",
                describe_limit(state, job, &refusal)
            ));
        }
    };
    let (room, stage) = (state.room(), job.stage(index));
    let demand = &stage.spec.shape.demand;
    if room.nodes().any(|(id, node)| node.status.is_member() && room.could_hold(stage.shape, id).is_ok()) {
        let beside = if job.stages.len() > 1 { " beside its other stages" } else { "" };
        return Some(format!(
            "the gang needs {tasks} times {demand} at once{beside}, and the nodes could hold {slots}"
        ));
    }
    let refusals = room.nodes().map(|(id, node)| match node.status.is_member() {
        true => (id, room.could_hold(stage.shape, id).map(drop)),
        false => (id, Err(Refusal::NodeClosed(node.status.state()))),
    });
    Some(format!("no node could hold a task of {demand}: {}", tally(state, stage, refusals, "")))
}

/// Why no scheduler could start a ready stage now, if the fit rule alone tells.
pub fn explain_obstacle(state: &State, job: &Job, stage: StageIndex, now: Time) -> Option<Explanation> {
    let room = state.room();
    let obstacle = |(index, tasks): (StageIndex, u32)| {
        let ask = job.ask(index, now);
        let all = job.stage(index).spec.shape.demand.times(tasks.into());
        let limits = room.within_limits(&ask).and_then(|()| room.ledger().within_limits(job.account, &all));
        let slots = || room.nodes().map(|(node, _)| u64::from(room.slots(&ask, node))).sum::<u64>();
        let wait =
            limits.err().map(Wait::Limit).or_else(|| (slots() < tasks.into()).then_some(Wait::NoRoom))?;
        Some(explain_wait(state, job, index, Some(&wait), false, now))
    };
    must_start(job, stage).into_iter().find_map(obstacle)
}

pub(crate) fn explain_wait(
    state: &State,
    job: &Job,
    index: StageIndex,
    wait: Option<&Wait>,
    heeds_load: bool,
    now: Time,
) -> Explanation {
    if let Some(detail) = explain_unplaceable(state, job, index) {
        return Explanation { reason: Reason::Unplaceable, detail };
    }
    let (reason, mut detail) = match wait {
        None => return Explanation::undecided(),
        Some(Wait::Behind(other)) if *other == job.id => {
            (Reason::Behind, "another of its stages must start first".into())
        }
        Some(Wait::Behind(other)) => {
            (Reason::Behind, format!("job {other} is ahead of it, and must start first"))
        }
        Some(Wait::FarFromInput(until)) => (
            Reason::Locality,
            format!("it waits up to {} more for room nearer its input", (*until - now).max(Span::ZERO)),
        ),
        Some(Wait::Unsuited(until)) => {
            let work = job.stage(index).profile().map_or("it".into(), |own| format!("{own}-heavy work"));
            let left = (*until - now).max(Span::ZERO);
            (
                Reason::Hardware,
                format!(
                    "it passes up room on slower nodes, and waits up to {left} more for nodes that suit {work}"
                ),
            )
        }
        Some(Wait::Limit(refusal)) => (Reason::Limit, describe_limit(state, job, refusal)),
        Some(Wait::Refused(refusal, _)) => (
            Reason::Refused,
            format!("the commit keeps refusing it: {}", describe(job.stage(index), refusal)),
        ),
        Some(Wait::NoRoom | Wait::Unplaceable) => {
            (Reason::NoRoom, explain_no_room(state, job, index, heeds_load, now))
        }
    };
    match state.room().holds().iter().find(|hold| hold.stage.job == job.id) {
        Some(hold) if hold.preempts => detail += "; other tasks are being evicted for it",
        Some(hold) if hold.start > now => {
            detail += &format!("; room is held for it, and expected in {}", hold.start - now)
        }
        Some(_) => detail += "; room is held for it",
        None => {}
    }
    Explanation { reason, detail }
}

fn explain_no_room(state: &State, job: &Job, index: StageIndex, heeds_load: bool, now: Time) -> String {
    let (room, stage, ask) = (state.room(), job.stage(index), job.ask(index, now));
    let answer = |id| {
        room.admits(&ask, id)?;
        if heeds_load && !room.is_within_offer(ask.shape, id) { Err(Refusal::Overloaded) } else { Ok(()) }
    };
    let nodes = tally(state, stage, room.nodes().map(|(id, _)| (id, answer(id))), "free ");
    match job.gang {
        true => {
            format!("there is no room for all {} tasks of the gang at once: {nodes}", job.counts().total())
        }
        false => format!("no node has room for {}: {nodes}", stage.spec.shape.demand),
    }
}

/// Groups the nodes by their answer, and names the one in each group that comes closest.
fn tally(
    state: &State,
    stage: &Stage,
    answers: impl Iterator<Item = (NodeId, Result<(), Refusal>)>,
    free: &str,
) -> String {
    let mut groups = BTreeMap::<(Option<RefusalKind>, String), (usize, i64, NodeId, Option<Refusal>)>::new();
    for (node, answer) in answers {
        let refusal = answer.err();
        let (label, missing) = match &refusal {
            Some(Refusal::Short { resource, missing }) => (format!("too little {free}{resource}"), *missing),
            Some(other) => (describe(stage, other), 0),
            None => ("room for some".into(), 0),
        };
        let group =
            groups.entry((refusal.as_ref().map(Into::into), label)).or_insert((0, i64::MAX, node, None));
        group.0 += 1;
        if missing < group.1 {
            (group.1, group.2, group.3) = (missing, node, refusal);
        }
    }
    let phrase =
        |((_, label), (count, missing, node, refusal)): (_, (usize, i64, NodeId, Option<Refusal>))| {
            let name = &state.room().node(node).spec.name;
            let gap = match refusal {
                Some(Refusal::Short { resource, .. }) => format!(" lacks {}", resource.show(missing)),
                _ => String::new(),
            };
            match count {
                1 if gap.is_empty() => format!("{label} on {name}"),
                1 => format!("{label} ({name}{gap})"),
                _ if gap.is_empty() => format!("{label} on {count} nodes, such as {name}"),
                _ => format!("{label} on {count} nodes (the closest, {name},{gap})"),
            }
        };
    let phrases: Vec<_> = groups.into_iter().map(phrase).collect();
    if phrases.is_empty() { "the cell has no nodes".into() } else { phrases.join("; ") }
}

fn describe(stage: &Stage, refusal: &Refusal) -> String {
    let shape = &stage.spec.shape;
    match refusal {
        Refusal::NodeClosed(state) => format!("state {state}"),
        Refusal::Unselected => {
            let terms: Vec<_> = shape
                .wanted_labels()
                .iter()
                .map(|(key, values)| format!("{key}={}", values.join("|")))
                .collect();
            format!("no match for selector {}", terms.join(","))
        }
        Refusal::Tainted => "a taint that it does not tolerate".into(),
        Refusal::NoAccount => {
            format!("no way to run as the Unix account {:?}", shape.account().map_or("", |name| name))
        }
        Refusal::Overloaded => "too high a load".into(),
        Refusal::Crowded => format!("max_per_node ({}) reached", shape.max_per_node.unwrap_or(0)),
        Refusal::Held { job } => format!("room held for job {job}"),
        Refusal::Rule(objection) => objection.0.into(),
        other => <&str>::from(RefusalKind::from(other)).replace('_', " "),
    }
}

fn describe_limit(state: &State, job: &Job, refusal: &Refusal) -> String {
    let (ledger, layout) = (state.room().ledger(), state.layout());
    let usage = |limit: &Option<Bound>, used: &Amounts, resource: &Resource| {
        let limit = limit.as_ref().map_or(0, |limit| limit.of(resource, ledger.capacity()));
        format!(
            "is limited to {} {resource} and uses {}",
            resource.show(limit),
            resource.show(used.get(resource))
        )
    };
    match refusal {
        Refusal::QueueLimit { queue: id, resource } => {
            let queue = layout.queue(*id);
            format!("queue {:?} {}", queue.name, usage(&queue.limit, ledger.used(*id), resource))
        }
        Refusal::UserLimit { resource } => {
            let queue = layout.queue(job.queue);
            let usage = usage(&queue.user_limit, &ledger.account(job.account).used, resource);
            format!("in queue {:?}, user {:?} {usage}", queue.name, job.owner)
        }
        Refusal::HeadroomHeld { queue, job } => {
            format!(
                "what is left under the limits of queue {:?} is held for job {job}",
                layout.queue(*queue).name
            )
        }
        other => describe(&job.stages[0], other),
    }
}
