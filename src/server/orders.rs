//! Turns durable changes into orders for agents.

use std::sync::Arc;

use ohm_cellstate::{Attempt, AttemptId, Change, Resource, StageId, State, StopReason};
use rustc_hash::FxHashMap;

use super::links::{Link, Links};
use super::rendezvous::Rendezvous;
use crate::protocol::{Order, StageLaunch, TaskLaunch, ToAgent};

/// Keeps one launch, with the longest items, well inside a message.
const TASKS_PER_LAUNCH: usize = 256;

/// The attempts that agents must hear about once the open transaction is on disk.
#[derive(Default)]
pub struct Orders {
    placed: Vec<AttemptId>,
    stopping: Vec<AttemptId>,
}

impl Orders {
    pub fn note(&mut self, change: &Change) {
        match change {
            Change::Placed(placement) => self.placed.push(placement.attempt),
            Change::Stopping { attempt, .. } => self.stopping.push(*attempt),
            _ => {}
        }
    }

    pub fn has_placements(&self) -> bool {
        !self.placed.is_empty()
    }

    /// Orders for a node that has no link are dropped. They are worked out again from its next hello.
    pub fn dispatch(&mut self, state: &State, links: &Links) {
        let live = |id| state.attempt(id).and_then(|attempt| Some((links.of(attempt.charge.node)?, attempt)));
        let mut by_link = FxHashMap::<_, (&Link, Vec<_>)>::default();
        for (link, attempt) in self.placed.drain(..).filter_map(live) {
            by_link.entry(link.id).or_insert((link, Vec::new())).1.push(attempt);
        }
        let mut gangs = Rendezvous::default();
        by_link.into_values().for_each(|(link, attempts)| launch(state, link, attempts, &mut gangs));
        for (link, attempt) in self.stopping.drain(..).filter_map(live) {
            link.send(stop_order(attempt).map(ToAgent::Order));
        }
    }
}

pub fn stop_order(attempt: &Attempt) -> Option<Order> {
    attempt.stop.map(|reason| {
        if reason == StopReason::Withdrawn { Order::Withdraw(attempt.id) } else { Order::Stop(attempt.id) }
    })
}

pub fn launch(state: &State, link: &Link, mut attempts: Vec<&Attempt>, gangs: &mut Rendezvous) {
    // By age within a stage, which puts a queued attempt after the running one that it follows.
    attempts.sort_unstable_by_key(|attempt| (attempt.task.stage_id(), attempt.id));
    let orders = attempts.chunk_by(|a, b| a.task.stage_id() == b.task.stage_id()).flat_map(|attempts| {
        let id: StageId = attempts[0].task.stage_id();
        let job = state.job(id.job).expect("a live attempt's job is unfinished");
        let (spec, shared) = (&job.stage(id.stage).spec, gangs.variables(state, job));
        let stage = Arc::new(StageLaunch {
            id,
            name: spec.name.clone(),
            count: spec.count,
            account: spec.shape.account().cloned(),
            command: spec.program.command.clone(),
            cwd: spec.program.cwd.clone(),
            output: spec.program.output.clone(),
            env: spec.program.env.clone().into_iter().chain(shared.iter().cloned()).collect(),
            rules: spec.rules,
            memory: spec.shape.demand.memory,
            ports: spec.shape.demand.count_of(Resource::PORTS) as u32,
        });
        let task = |attempt: &&Attempt| TaskLaunch {
            attempt: attempt.id,
            node: attempt.charge.node,
            index: attempt.task.index,
            number: attempt.number,
            item: spec.program.item(attempt.task.index).cloned(),
            devices: attempt.charge.devices,
            is_queued: attempt.is_queued,
        };
        attempts
            .chunks(TASKS_PER_LAUNCH)
            .map(move |chunk| ToAgent::Order(Order::Launch(stage.clone(), chunk.iter().map(task).collect())))
    });
    link.send(orders);
}
