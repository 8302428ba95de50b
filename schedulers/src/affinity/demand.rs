//! How much room the work of one profile has lately taken, which is how much is worth keeping for it.

use ohm_cellstate::{Span, Time};

use super::add;

/// Work of which none has started for so long is no longer expected.
const MEMORY: Span = Span::from_secs(120);

/// In CPU, memory and GPU.
#[derive(Clone, Copy, Debug, Default)]
struct Period {
    started: [i64; 3],
    most_in_use: [i64; 3],
}

#[derive(Debug, Default)]
pub(super) struct Demand {
    previous: Period,
    current: Period,
    current_ends: Time,
    pub lapses: Time,
}

impl Demand {
    pub fn note_start(&mut self, task: [i64; 3], in_use: [i64; 3], now: Time) {
        if now >= self.current_ends {
            let ended = std::mem::take(&mut self.current);
            self.previous = if now < self.lapses { ended } else { Period::default() };
            self.current_ends = now + MEMORY;
        }
        add(&mut self.current.started, task, 1);
        self.current.most_in_use = std::array::from_fn(|at| self.current.most_in_use[at].max(in_use[at]));
        self.lapses = now + MEMORY;
    }

    /// Tasks that follow each other need only the room of one, and those that started long ago need no more.
    pub fn amount(&self, column: usize) -> i64 {
        let Self { previous, current, .. } = self;
        let started = previous.started[column] + current.started[column];
        started.min(previous.most_in_use[column].max(current.most_in_use[column]))
    }
}
