//! The `[speculation]` table of a configuration.

use ohm_cellstate::{Invalid, Milli, Quota, Span, require};
use serde::Deserialize;

const SHORTEST_INTERVAL: Span = Span::from_millis(100);

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct SpeculationSpec {
    pub enabled: bool,
    /// Between two passes over the running tasks.
    pub interval: Span,
    /// No task gets a backup sooner.
    pub min_run_time: Span,
    /// α: how many times as fast as a straggler the rest must be.
    pub gap: Milli,
    /// The part of the cell that backups may have.
    pub budget: Quota,
    /// So many may run whatever the budget, so that a small cell has some.
    pub allowance: u32,
    /// How long a slow node is set aside at first. Zero is never.
    pub set_aside: Span,
}

impl Default for SpeculationSpec {
    fn default() -> Self {
        Self {
            enabled: true,
            interval: Span::from_secs(1),
            min_run_time: Span::from_secs(1),
            gap: Milli(1500),
            budget: Quota::percent(10),
            allowance: 10,
            set_aside: Span::from_secs(300),
        }
    }
}

impl SpeculationSpec {
    pub(crate) fn validate(&self) -> Result<(), Invalid> {
        let place = |key| format!("speculation, {key}");
        require!(
            self.interval >= SHORTEST_INTERVAL,
            place("interval"),
            "must be at least {SHORTEST_INTERVAL}"
        );
        require!(
            self.gap > Milli::ONE && self.gap <= Milli::whole(10),
            place("gap"),
            "must be over 1, and at most 10"
        );
        Ok(())
    }

    /// A task or a node that is no faster than this, as a part of the usual, is slow.
    pub(super) fn slow_speed(&self) -> f32 {
        1.0 / self.gap.as_f64() as f32
    }
}
