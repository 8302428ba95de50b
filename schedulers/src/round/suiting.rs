//! A round's use of [affinity](crate::affinity), in a cell whose nodes differ in speed.

use std::sync::Arc;

use ohm_cellstate::{Ask, Charge, Job, NodeId, StageId, State};

use super::{Round, choose_near};
use crate::affinity::{Affinity, Waiter};
use crate::chooser::Gate;
use crate::locality::{Locality, Spot};
use crate::{Distance, LineId, Wait};

impl Round<'_> {
    /// With `drafted` more of its tasks than the backlog knows of. Room that is held or guaranteed is not passed up.
    fn waiter(&self, stage: StageId, drafted: u32) -> Option<Waiter> {
        let duration = self.backlog.waits_for_hardware(self.state(), self.job(stage), stage.stage)?;
        let tasks = self.backlog.undrafted(stage) - drafted;
        (!self.has_hold(stage) && !self.is_under_guarantee(stage)).then_some(Waiter {
            stage,
            duration,
            tasks,
        })
    }

    /// Stated input is weighed against hardware, and hardware comes before the place where a stage's parents ran.
    pub(super) fn choose_suited(
        &mut self,
        ask: &Ask,
        avoid: &[NodeId],
        drafted: u32,
    ) -> Result<Option<Charge>, Wait> {
        let (waiter, waits) =
            (self.waiter(ask.stage, drafted), self.waits_for_input(ask.stage).then_some(self.now));
        let (state, heeds_load) = (self.replica.state(), self.chooser.heeds_load());
        let affinity = self.affinity.as_mut().expect("the caller has seen it");
        let job = state.job(ask.stage.job).expect("a waiting job is in the replica");
        let (gate, stage) = (Gate { room: state.room(), ask, avoid, heeds_load }, job.stage(ask.stage.stage));
        match stage.spec.inputs.is_some() && !job.gang {
            true => choose_near(
                state,
                &gate,
                (self.chooser, Some(affinity)),
                self.locality,
                waits,
                &mut self.plan.picks,
            ),
            false => affinity.choose(&gate, stage.profile(), waiter, self.now),
        }
    }

    /// For a standing claim of so many tasks, which the rehearsal has just drafted.
    pub(super) fn suited_nodes(&mut self, line: LineId, stage: StageId, tasks: u32) -> Option<Arc<[NodeId]>> {
        self.affinity.as_ref().filter(|_| self.is_contended)?;
        let waiter = self.waiter(stage, 0)?;
        // Each claim before it takes at least one task's room first.
        let waiter = Waiter { tasks: waiter.tasks + tasks + self.plan.standing.len() as u32, ..waiter };
        let has_passed = matches!(self.line(line).wait, Some(Wait::Unsuited(_)));
        let kind = (self.line(line).shape(), self.job(stage).stage(stage.stage).profile());
        self.affinity.as_mut()?.accepted_nodes(
            self.replica.state().room(),
            kind,
            (waiter, has_passed),
            self.now,
        )
    }
}

/// The best hardware that is as near to the input as `nearest`, among the nodes on which a task loses less time than
/// it would by reading from afar.
pub(super) fn weigh_input(
    nearest: Spot,
    (state, job): (&State, &Job),
    gate: &Gate<'_>,
    affinity: &mut Affinity,
    locality: &mut Locality,
) -> Result<Spot, Wait> {
    let index = gate.ask.stage.stage;
    let (stage, profile) = (job.stage(index), job.stage(index).profile());
    if affinity.is_best(nearest.charge.node, profile) {
        return Ok(nearest);
    }
    let mut find = |suits: &dyn Fn(NodeId) -> bool| {
        locality.find(gate.room, job, index, |node| suits(node).then(|| gate.admit(node)).flatten())
    };
    let input = nearest.task.or(stage.waiting.first()).and_then(|task| stage.spec.input(task));
    let near = match input.zip(affinity.choose(gate, profile, None, state.time())?) {
        None => nearest,
        Some((input, charge)) => {
            let read = Distance::Anywhere.read(input);
            // With nothing else to go by, a task is taken to work on its input for as long as it would read it.
            let duration = state.known_timing(job, index).map_or(read, |timing| timing.mean);
            let pays = |node| duration.times(affinity.loss(node, charge.node, profile)) <= read;
            let far = Spot { charge, task: nearest.task, distance: Distance::Anywhere };
            if pays(nearest.charge.node) { nearest } else { find(&pays).unwrap_or(far) }
        }
    };
    Ok(find(&|node| affinity.is_best(node, profile))
        .filter(|best| best.distance <= near.distance)
        .unwrap_or(near))
}
