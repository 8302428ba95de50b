//! A cell with the default lineup, to whose default queue the pods are offered one at a time.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use ohm_cellstate::{Archive, Cell, JobId, JobSpec, NodeSpec, StageSpec, State, Time, nodes_in};
use ohm_schedulers::{Lineup, Scheduler};

use super::{Placer, best_fit};

pub(super) struct Driver {
    cell: Cell,
    scheduler: Scheduler,
    placer: Placer,
    /// To submit, decide and commit.
    pub took: Duration,
}

impl Driver {
    pub fn new(nodes: Vec<NodeSpec>, placer: Placer) -> Result<Self> {
        let mut cell = Cell::open(State::default(), Time::default());
        let mut seatings = Lineup::default().install(&mut cell)?.into_iter();
        let seating = seatings
            .find(|seating| seating.spec.queues.contains(&JobSpec::DEFAULT_QUEUE.into()))
            .context("no scheduler serves the default queue")?;
        nodes.into_iter().try_for_each(|node| cell.join(node).map(drop))?;
        cell.seal();
        Ok(Self { scheduler: Scheduler::new(seating, &cell), cell, placer, took: Duration::ZERO })
    }

    pub fn state(&self) -> &State {
        self.cell.state()
    }

    /// Says whether the pod has been placed. If not, it is gone.
    pub fn offer(&mut self, pod: &StageSpec) -> Result<bool> {
        let (began, spec) = (Instant::now(), JobSpec::new(JobSpec::DEFAULT_QUEUE.into(), pod.clone()));
        let job = self.cell.submit(&"bench".into(), vec![spec], &Archive::new())?[0];
        self.publish();
        let proposal = match self.placer {
            Placer::Pack => self.scheduler.decide(self.cell.now()),
            Placer::BestFit => best_fit::propose(self.state(), self.scheduler.seating().id, job),
        };
        let receipt = self.cell.commit(&proposal);
        self.publish();
        self.scheduler.hear(&proposal, &receipt, self.cell.now());
        self.took += began.elapsed();
        let is_placed = receipt.verdicts.iter().any(|verdict| verdict.placed > 0);
        if !is_placed {
            self.drop_unfit(job)?;
        }
        Ok(is_placed)
    }

    fn publish(&mut self) {
        self.cell.seal();
        self.scheduler.catch_up_with(&self.cell);
        self.cell.drop_changes_before(self.state().version());
    }

    /// Passing over awkward pods would raise the figure, so that is an error.
    fn drop_unfit(&mut self, id: JobId) -> Result<()> {
        let Some(job) = self.state().job(id) else { return Ok(()) };
        let (room, shape) = (self.state().room(), job.stages[0].shape);
        let with_room = |block| nodes_in(block, room.fitting(&room.shape(shape).demand, block));
        let fits = (0..room.blocks()).flat_map(with_room).any(|node| room.fits(shape, node).is_ok());
        ensure!(!fits, "a pod was left out though it fits");
        Ok(self.cell.cancel(id.into(), &Archive::new())?)
    }
}
