//! What a server in Kubernetes mode gives the driver that fills its cell.

use std::sync::Arc;

use anyhow::Result;
use ohm_cellstate::{Cell, Placement, Span, State};
use ohm_schedulers::pool::Clock;
use prometheus::Registry;

use super::App;

#[derive(Clone)]
pub struct Host(pub(super) Arc<App>);

impl Host {
    pub fn edit<R>(&self, edit: impl FnOnce(&mut Cell) -> R) -> R {
        self.0.schedulers.shared().edit(edit)
    }

    pub fn clock(&self) -> Clock {
        self.0.clock
    }

    /// For an edit that no change describes. The scheduler threads start anew, so that their replicas have it.
    pub async fn refit<R>(&self, edit: impl FnOnce(&mut Cell) -> R) -> Result<R> {
        let (edited, app) = (self.edit(edit), self.0.clone());
        tokio::task::spawn_blocking(move || app.schedulers.replace(&app.schedulers.lineup())).await??;
        Ok(edited)
    }

    pub fn registry(&self) -> &Registry {
        self.0.metrics.registry()
    }

    /// Only the driver can tell a placement from an adoption, and knows how long the pod has waited.
    pub fn count_placement(&self, state: &State, placement: &Placement, wait: Span) {
        if let Some(job) = state.job(placement.task.job) {
            self.0.metrics.count_placements(state, placement.scheduler, job.queue, &[wait]);
        }
    }
}
