//! How much of the cell is in use over time, in a bounded number of points.

use ohm_cellstate::{Amounts, Span, Time};

use super::{Use, seconds};

const POINTS: usize = 400;

/// CPU, memory and GPU, each in use and in all.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Level([[i64; 2]; 3]);

/// A level times microseconds.
type Area = [[f64; 2]; 3];

impl Level {
    pub fn of(used: &Amounts, all: &Amounts) -> Self {
        Self([[used.cpu.0, all.cpu.0], [used.memory.0, all.memory.0], [used.gpu.0, all.gpu.0]])
    }

    pub fn plus(mut self, other: Self, sign: i64) -> Self {
        self.0
            .as_flattened_mut()
            .iter_mut()
            .zip(other.0.as_flattened())
            .for_each(|(own, other)| *own += sign * other);
        self
    }
}

pub(super) struct Usage {
    /// Each covers `stretch`, which doubles whenever there are too many.
    areas: Vec<Area>,
    stretch: Span,
    /// Up to this time it is in the areas, and since then it has been at this level.
    booked: (Time, Level),
    /// Changes since. They count only if the run turns out to last until them.
    later: Vec<(Time, Level)>,
}

impl Usage {
    pub fn new(level: Level) -> Self {
        Self {
            areas: Vec::new(),
            stretch: Span::from_millis(1),
            booked: (Time::default(), level),
            later: Vec::new(),
        }
    }

    pub fn note(&mut self, now: Time, level: Level) {
        if level != self.later.last().unwrap_or(&self.booked).1 {
            self.later.push((now, level));
        }
    }

    /// The run lasts at least until this time.
    pub fn book(&mut self, end: Time) {
        let mut later = std::mem::take(&mut self.later);
        for (time, level) in later.drain(..).take_while(|(time, _)| *time <= end) {
            self.extend(time);
            self.booked.1 = level;
        }
        self.later = later;
    }

    fn extend(&mut self, to: Time) {
        while to.0 > self.stretch.0 * POINTS as i64 {
            self.areas = self.areas.chunks(2).map(total).collect();
            self.stretch = self.stretch + self.stretch;
        }
        let (from, Level(level)) = &mut self.booked;
        while *from < to {
            if self.areas.len() as i64 * self.stretch.0 <= from.0 {
                self.areas.push(Area::default());
            }
            let until = to.min(Time(self.areas.len() as i64 * self.stretch.0));
            for (area, amount) in
                self.areas.last_mut().into_iter().flatten().flatten().zip(level.as_flattened())
            {
                *area += *amount as f64 * (until - *from).0 as f64;
            }
            *from = until;
        }
    }

    /// The parts in use over the whole run, and over each stretch of it.
    pub fn finish(&mut self, end: Time) -> ([Option<f64>; 3], Vec<Use>) {
        self.book(end);
        self.extend(end);
        let edge = |point: usize| seconds(end).min(point as f64 * self.stretch.as_secs_f64());
        let point = |(at, area)| Use { at_s: edge(at).midpoint(edge(at + 1)), parts: parts(area) };
        (parts(&total(&self.areas)), self.areas.iter().enumerate().map(point).collect())
    }
}

fn total(areas: &[Area]) -> Area {
    std::array::from_fn(|resource| {
        std::array::from_fn(|side| areas.iter().map(|area| area[resource][side]).sum())
    })
}

fn parts(area: &Area) -> [Option<f64>; 3] {
    area.map(|[used, capacity]| (capacity > 0.0).then(|| used / capacity))
}
