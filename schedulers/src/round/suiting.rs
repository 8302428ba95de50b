//! A round's use of [affinity](crate::affinity), in a cell whose nodes differ in speed.

use std::sync::Arc;

use ohm_cellstate::{Ask, Charge, NodeId, StageId};

use super::{Round, choose_near};
use crate::affinity::Waiter;
use crate::chooser::Gate;
use crate::{LineId, Wait};

impl Round<'_> {
    /// With `drafted` more of its tasks than the backlog knows of. Room that is held for a task is not passed up.
    fn waiter(&self, stage: StageId, drafted: u32) -> Option<Waiter> {
        let duration = self.backlog.waits_for_hardware(self.state(), self.job(stage), stage.stage)?;
        let tasks = self.backlog.undrafted(stage) - drafted;
        (!self.has_hold(stage)).then_some(Waiter { stage, duration, tasks })
    }

    /// Stated input comes before hardware, and hardware before the place where a stage's parents ran.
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
