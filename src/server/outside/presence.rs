//! Whether an outside scheduler's process is there, as far as its calls show.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// It may think for this long between two calls.
const LONGEST_SILENCE: Duration = Duration::from_secs(60);

#[derive(Clone, Default)]
pub struct Presence(Arc<Mutex<Calls>>);

#[derive(Default)]
struct Calls {
    open: usize,
    last: Option<(Instant, Ending)>,
}

#[derive(Clone, Copy, PartialEq)]
enum Ending {
    Answered,
    HungUp,
}

/// A call under way. If it is dropped unanswered, the process has hung up.
pub struct Call(Presence, Ending);

impl Presence {
    pub fn call(&self) -> Call {
        self.0.lock().open += 1;
        Call(self.clone(), Ending::HungUp)
    }

    pub fn is_connected(&self) -> bool {
        self.0.lock().is_connected(Instant::now())
    }

    /// Since its last call ended, if it has made any.
    pub fn silence(&self) -> Option<Duration> {
        self.0.lock().last.map(|(at, _)| at.elapsed())
    }
}

impl Calls {
    fn is_connected(&self, now: Instant) -> bool {
        self.open > 0
            || self.last.is_some_and(|(at, how)| how == Ending::Answered && now < at + LONGEST_SILENCE)
    }
}

impl Call {
    pub fn answered(mut self) {
        self.1 = Ending::Answered;
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        let mut calls = self.0.0.lock();
        (calls.open, calls.last) = (calls.open - 1, Some((Instant::now(), self.1)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_that_falls_silent_is_gone_unless_a_call_is_open() {
        let presence = Presence::default();
        presence.call().answered();
        let is_connected_in = |time| presence.0.lock().is_connected(Instant::now() + time);
        assert_eq!([Duration::ZERO, LONGEST_SILENCE].map(is_connected_in), [true, false]);
        let _call = presence.call();
        assert!(is_connected_in(LONGEST_SILENCE));
    }
}
