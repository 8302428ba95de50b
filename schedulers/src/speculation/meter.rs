//! Follows one count that a task adds to, such as its bytes or its progress.

/// The recent rate is a mean over about so many seconds.
const RECENT: f32 = 2.0;
const JITTER_READINGS: u8 = 16;
pub(super) const FEWEST_READINGS: u8 = 4;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Meter {
    total: f64,
    /// The task's run time at the last reading, in seconds.
    at: f64,
    recent: f32,
    last: f32,
    /// By how much one reading's rate differs from the one before. A lasting change counts only once in it.
    jitter: f32,
    /// The highest that the mean rate has been.
    peak: f32,
    readings: u8,
}

/// The recent rate.
#[derive(Clone, Copy, Debug)]
pub(super) struct Trend {
    /// As a multiple of the mean rate.
    pub surge: f32,
    /// As a multiple of the mean rate at its highest.
    pub drop: f32,
    /// Of either.
    pub error: f32,
}

impl Trend {
    pub const STEADY: Self = Self { surge: 1.0, drop: 1.0, error: 0.0 };
}

impl Meter {
    /// Says whether the count has moved.
    #[inline]
    pub fn note(&mut self, total: f64, at: f64) -> bool {
        let (gain, took) = ((total - self.total) as f32, (at - self.at) as f32);
        if took <= 0.0 {
            return false;
        }
        let rate = gain / took;
        // The first reading takes in the task's start-up.
        if self.readings < 2 {
            self.recent = rate;
        } else {
            self.recent += (rate - self.recent) * took / (took + RECENT);
            self.jitter += ((rate - self.last).abs() - self.jitter) / f32::from(self.readings - 1);
        }
        (self.total, self.at, self.last) = (total, at, rate);
        self.readings = JITTER_READINGS.min(self.readings + 1);
        self.peak = if self.readings < FEWEST_READINGS { self.mean() } else { self.peak.max(self.mean()) };
        gain != 0.0
    }

    pub fn total(&self) -> f64 {
        self.total
    }

    /// The rate since the reading before.
    pub fn last(&self) -> f32 {
        self.last
    }

    pub fn at(&self) -> f64 {
        self.at
    }

    #[inline]
    pub fn mean(&self) -> f32 {
        if self.at > 0.0 { self.total as f32 / self.at as f32 } else { 0.0 }
    }

    #[inline]
    pub fn trend(&self) -> Option<Trend> {
        let mean = Some(self.mean()).filter(|mean| *mean > 0.0 && self.readings >= FEWEST_READINGS)?;
        Some(Trend {
            surge: self.recent / mean,
            drop: self.recent / self.peak,
            error: self.jitter / mean / 2.0,
        })
    }
}
