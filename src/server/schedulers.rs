//! The scheduler threads that run now, and their replacement when the configuration is read again.

use std::sync::Arc;

use anyhow::Result;
use arc_swap::ArcSwap;
use ohm_cellstate::{JobId, SchedulerId, Signal, StageId};
use ohm_schedulers::pool::{Overseer, Pool, SharedCell};
use ohm_schedulers::speculation::Straggler;
use ohm_schedulers::{Explanation, Lineup, Seating};
use parking_lot::Mutex;

use super::metrics::Metrics;

pub struct Schedulers {
    shared: Arc<SharedCell>,
    metrics: Arc<Metrics>,
    lineup: ArcSwap<Lineup>,
    /// Locked for the whole of a replacement, so that there is one at a time.
    seatings: Mutex<Vec<Seating>>,
    /// None during a replacement.
    pool: Mutex<Option<Pool>>,
    overseer: Overseer,
}

impl Schedulers {
    pub fn start(
        shared: Arc<SharedCell>,
        metrics: Arc<Metrics>,
        lineup: Lineup,
        seatings: Vec<Seating>,
    ) -> Result<Self> {
        let pool = Some(Pool::start(&shared, seatings.clone())?).into();
        let overseer = Overseer::start(&shared, lineup.speculation().clone())?;
        Ok(Self {
            shared,
            metrics,
            lineup: ArcSwap::from_pointee(lineup),
            seatings: seatings.into(),
            pool,
            overseer,
        })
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
        let mut seatings = self.seatings.lock();
        let old = self.pool.lock().take();
        drop(old);
        let installed = self.shared.edit(|cell| lineup.install(cell)).map(|new| {
            *seatings = new;
            self.overseer.configure(lineup.speculation().clone());
            self.lineup.store(Arc::new(lineup.clone()));
        });
        self.metrics.seat(&seatings);
        *self.pool.lock() = Some(Pool::start(&self.shared, seatings.clone())?);
        Ok(installed?)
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
        match &*self.pool.lock() {
            Some(pool) => pool.explain(scheduler, stage, answer),
            None => answer(None),
        }
    }
}
