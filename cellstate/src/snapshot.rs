//! The state as it is stored: only what cannot be worked out from the rest.

use std::borrow::Cow;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::state::Issued;
use crate::timing::Timings;
use crate::{
    Account, Attempt, AttemptId, Charge, Job, Layout, NodeId, NodeSpec, NodeStatus, OccupantId, Scope, Shape,
    ShapeId, State, Time, Version,
};

/// Holds and loads are left out: schedulers ask for the one again, and nodes report the other.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Snapshot<'a> {
    version: Version,
    time: Time,
    issued: Issued,
    layout: Arc<Layout>,
    nodes: Vec<(Arc<NodeSpec>, NodeStatus)>,
    shapes: Cow<'a, [Arc<Shape>]>,
    accounts: Cow<'a, [Account]>,
    jobs: Vec<Cow<'a, Job>>,
    attempts: Vec<Cow<'a, Attempt>>,
    twins: Vec<(AttemptId, AttemptId)>,
    occupants: Vec<(OccupantId, Charge)>,
    timings: Cow<'a, Timings>,
}

impl State {
    pub fn snapshot(&self) -> Snapshot<'_> {
        assert_eq!(self.scope, Scope::Cell, "only the whole cell can be stored");
        let node = |index| self.room.node(NodeId::from_index(index));
        let mut jobs: Vec<_> = self.jobs().map(Cow::Borrowed).collect();
        jobs.sort_unstable_by_key(|job| job.id);
        let mut twins: Vec<_> = self.attempts.twins.iter().map(|(one, other)| (*one, *other)).collect();
        twins.sort_unstable();
        Snapshot {
            version: self.version,
            time: self.time,
            issued: self.issued,
            layout: self.room.ledger.layout().clone(),
            nodes: (0..self.room.node_slots())
                .map(node)
                .map(|node| (node.spec.clone(), node.status))
                .collect(),
            shapes: self.room.shapes().into(),
            accounts: self.room.ledger.accounts().into(),
            jobs,
            attempts: self.attempts().map(Cow::Borrowed).collect(),
            twins,
            occupants: self.occupants.iter().map(|(id, charge)| (*id, *charge)).collect(),
            timings: Cow::Borrowed(&self.timings),
        }
    }
}

impl From<Snapshot<'_>> for State {
    fn from(snapshot: Snapshot<'_>) -> Self {
        let Snapshot { version, time, issued, .. } = snapshot;
        let mut state =
            State { version, time, issued, timings: snapshot.timings.into_owned(), ..State::default() };
        state.room.ledger.configure(snapshot.layout);
        for (id, (spec, status)) in (0..).map(NodeId).zip(&snapshot.nodes) {
            state.room.set_node(id, spec, *status);
        }
        for (id, shape) in (0..).map(ShapeId).zip(snapshot.shapes.iter()) {
            state.room.define_shape(id, shape.clone());
        }
        for account in snapshot.accounts.iter() {
            state.room.ledger.open(Account { used: Default::default(), ..account.clone() });
        }
        state.room.ledger.sum_past();
        for job in snapshot.jobs {
            let mut job = Box::new(job.into_owned());
            job.stages.iter_mut().for_each(|stage| stage.live = Default::default());
            state.insert_job(job);
        }
        for attempt in snapshot.attempts {
            let job = state.jobs.get_mut(&attempt.task.job).expect("a live attempt's job is unfinished");
            if !attempt.is_queued {
                state.room.charge(attempt.charge.shape, [attempt.charge], Some(job.account), 1);
            }
            let live = &mut job.stages[attempt.task.stage.index()].live;
            state.attempts.insert(attempt.into_owned(), live);
        }
        state.attempts.twins.extend(snapshot.twins);
        for (id, charge) in snapshot.occupants {
            state.room.charge(charge.shape, [charge], None, 1);
            state.occupants.insert(id, charge);
        }
        state
    }
}
