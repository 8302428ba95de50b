//! The scheduler threads that run now, and their replacement when the configuration is read again.

use std::sync::Arc;

use anyhow::Result;
use arc_swap::ArcSwap;
use ohm_cellstate::{Invalid, JobId, SchedulerId, Signal, StageId, require};
use ohm_schedulers::pool::{Overseer, Pool, SharedCell};
use ohm_schedulers::speculation::Straggler;
use ohm_schedulers::{Explanation, Lineup, Seating};
use parking_lot::Mutex;

use super::Purpose;
use super::metrics::{Metrics, register};
use super::outside::{Line, Outsiders, Threads};
use crate::api::SchedulerView;

/// What becomes of a scheduler whose policy is `outside`.
#[derive(Clone, Copy, PartialEq)]
pub enum Outside {
    Served,
    /// No process could find an embedded server.
    StoodInFor,
    /// It could not see the rules of Kubernetes.
    Refused,
}

impl Outside {
    pub fn of(purpose: &Purpose) -> Self {
        match purpose {
            Purpose::Lasting => Self::Served,
            Purpose::Embedded => Self::StoodInFor,
            Purpose::Kubernetes(_) => Self::Refused,
        }
    }

    fn admit(self, lineup: &Lineup) -> Result<(), Invalid> {
        if let Some(spec) = lineup.schedulers().iter().find(|spec| spec.is_outside()) {
            let place = format!("scheduler {:?}, policy", spec.name);
            require!(self != Self::Refused, place, "an outside process cannot schedule Kubernetes pods");
        }
        Ok(())
    }
}

pub struct Schedulers {
    shared: Arc<SharedCell>,
    metrics: Arc<Metrics>,
    lineup: ArcSwap<Lineup>,
    /// Locked for the whole of a replacement, so that there is one at a time.
    seatings: Mutex<Vec<Seating>>,
    /// None during a replacement.
    pool: Mutex<Option<(Pool, Threads)>>,
    outside: Outside,
    outsiders: Outsiders,
    overseer: Overseer,
}

impl Schedulers {
    pub fn start(
        shared: Arc<SharedCell>,
        metrics: Arc<Metrics>,
        lineup: Lineup,
        seatings: Vec<Seating>,
        outside: Outside,
    ) -> Result<Self> {
        outside.admit(&lineup)?;
        let schedulers = Self {
            overseer: Overseer::start(&shared, lineup.speculation().clone())?,
            outsiders: register(metrics.registry(), Outsiders::new())?,
            lineup: ArcSwap::from_pointee(lineup),
            seatings: seatings.clone().into(),
            pool: None.into(),
            shared,
            metrics,
            outside,
        };
        schedulers.start_threads(seatings)?;
        Ok(schedulers)
    }

    fn start_threads(&self, seatings: Vec<Seating>) -> Result<()> {
        let is_served = |seating: &Seating| seating.spec.is_outside() && self.outside == Outside::Served;
        let (outside, built_in) = seatings.into_iter().partition(is_served);
        let threads = (Pool::start(&self.shared, built_in)?, self.outsiders.seat(&self.shared, outside)?);
        *self.pool.lock() = Some(threads);
        Ok(())
    }

    pub fn shared(&self) -> &SharedCell {
        &self.shared
    }

    pub fn lineup(&self) -> Arc<Lineup> {
        self.lineup.load_full()
    }

    /// If the cell refuses the lineup, the old one goes on. Threads keep nothing that is not in the cell, so no job
    /// is lost either way. It waits for rounds that are under way.
    pub fn replace(&self, lineup: &Lineup) -> Result<()> {
        self.outside.admit(lineup)?;
        let mut seatings = self.seatings.lock();
        let old = self.pool.lock().take();
        drop(old);
        let installed = self.shared.edit(|cell| lineup.install(cell)).map(|new| {
            *seatings = new;
            self.overseer.configure(lineup.speculation().clone());
            self.lineup.store(Arc::new(lineup.clone()));
        });
        self.metrics.seat(&seatings);
        self.start_threads(seatings.clone())?;
        Ok(installed?)
    }

    pub fn outside(&self, name: &str) -> Option<Line> {
        self.outsiders.line(name)
    }

    pub fn views(&self) -> Vec<SchedulerView> {
        let mut views = self.metrics.scheduler_views();
        for view in &mut views {
            view.connected = self.outside(&view.name).map(|line| line.presence.is_connected());
        }
        views
    }

    pub fn hear(&self, signals: Vec<Signal>) {
        self.overseer.hear(signals);
    }

    pub fn stragglers(&self, job: JobId, answer: impl FnOnce(Vec<Straggler>) + Send + 'static) {
        self.overseer.stragglers(job, answer);
    }

    pub fn explain(
        &self,
        scheduler: SchedulerId,
        stage: StageId,
        answer: impl FnOnce(Option<Explanation>) + Send + 'static,
    ) {
        match (self.outsiders.line_of(scheduler), &*self.pool.lock()) {
            (Some(line), _) => line.explain(stage, answer),
            (None, Some((pool, _))) => pool.explain(scheduler, stage, answer),
            (None, None) => answer(None),
        }
    }
}
