//! The one source of chance, and the time.

use std::ops::RangeInclusive;

use crossbeam::atomic::AtomicCell;
use ohm_cellstate::{Span, Time};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

pub struct Dice {
    random: Xoshiro256PlusPlus,
    pub dial: &'static AtomicCell<Time>,
    /// After it, nothing goes wrong and nothing is slow.
    pub heals: Time,
}

impl Dice {
    pub fn new(seed: u64, troubled_for: Span) -> Self {
        let start = Time::default() + Span::from_secs(1_800_000_000);
        let dial = Box::leak(Box::new(AtomicCell::new(start)));
        Self { random: Xoshiro256PlusPlus::seed_from_u64(seed), dial, heals: start + troubled_for }
    }

    pub fn now(&self) -> Time {
        self.dial.load()
    }

    pub fn roll(&mut self, range: RangeInclusive<u32>) -> u32 {
        self.random.random_range(range)
    }

    pub fn chance(&mut self, percent: u32) -> bool {
        self.roll(0..=99) < percent
    }

    pub fn mishap(&mut self, percent: u32) -> bool {
        self.now() < self.heals && self.chance(percent)
    }

    pub fn index(&mut self, length: usize) -> usize {
        self.random.random_range(0..length)
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.index(choices.len())]
    }

    /// Between two numbers of milliseconds, with each order of magnitude as likely as the next.
    pub fn span(&mut self, shortest: f64, longest: f64) -> Span {
        Span::from_millis(1).times(shortest * (longest / shortest).powf(self.random.random()))
    }

    /// When something that is usually quick is done.
    pub fn soon(&mut self) -> Time {
        self.now() + if self.mishap(1) { self.span(50.0, 3000.0) } else { self.span(0.05, 10.0) }
    }
}
