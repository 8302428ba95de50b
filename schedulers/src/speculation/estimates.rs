//! How far one user's estimates have been off.

/// What is assumed counts for so many stages.
const ASSUMED_STAGES: f32 = 4.0;
const REMEMBERED_STAGES: f32 = 32.0;

/// Of the logarithm of a stage's duration over its estimate.
#[derive(Clone, Copy, Debug)]
pub(super) struct Calibration {
    bias: f32,
    variance: f32,
    stages: f32,
}

impl Default for Calibration {
    fn default() -> Self {
        Self { bias: 0.0, variance: 0.25, stages: ASSUMED_STAGES }
    }
}

impl Calibration {
    pub fn learn(&mut self, overrun: f32) {
        let miss = overrun.ln() - self.bias;
        self.stages = REMEMBERED_STAGES.min(self.stages + 1.0);
        self.bias += miss / self.stages;
        self.variance += (miss * miss - self.variance) / self.stages;
    }

    /// The duration to expect, and the variance of its logarithm. One estimate may be right where others were not, so
    /// none is shortened.
    pub fn corrected(self, estimate: f32) -> (f32, f32) {
        (estimate * self.bias.max(0.0).exp(), self.variance)
    }
}
