//! The time of a running cell.

use std::time::{Duration, Instant, SystemTime};

use crossbeam::atomic::AtomicCell;
use ohm_cellstate::Time;

/// The wall clock at the start, and a steady clock from there, so that a step in the wall clock moves nothing.
#[derive(Clone, Copy, Debug)]
pub struct Clock {
    origin: Time,
    started: Instant,
    dial: Option<&'static AtomicCell<Time>>,
}

impl Clock {
    /// Starts no earlier than `floor`, the last time that a stored cell has seen.
    pub fn start(floor: Time) -> Self {
        let since_1970 = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Self { origin: floor.max(Time::default() + since_1970.into()), started: Instant::now(), dial: None }
    }

    /// One that shows whatever `dial` is set to, for running the threads' bodies in virtual time.
    pub fn by_hand(dial: &'static AtomicCell<Time>) -> Self {
        Self { origin: dial.load(), started: Instant::now(), dial: Some(dial) }
    }

    pub fn now(&self) -> Time {
        self.dial.map_or_else(|| self.origin + self.started.elapsed().into(), AtomicCell::load)
    }

    pub fn instant(&self, time: Time) -> Instant {
        self.started + Duration::from(time - self.origin)
    }
}
