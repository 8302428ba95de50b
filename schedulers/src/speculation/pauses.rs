//! When a task's progress has moved, and whether it has now rested for longer than is like it.

/// In seconds. No shorter pause is a stall.
const SHORTEST: f32 = 5.0;
/// Tasks that take longer to their first report have a start-up.
pub(super) const PROMPT: f32 = 2.5;
/// A stall is so many times as long as the task's longest pause, and the second times as long as any sibling's.
const OWN_PAUSES: f32 = 5.0;
const SIBLINGS_PAUSES: f32 = 2.0;
/// A stalled task has also run so many times as long as was expected.
const OVERDUE: f32 = 1.5;
/// One that still computes or moves data gets so many times as long, since it may just not report this part.
const IF_BUSY: f32 = 3.0;

/// Times are seconds of the task's run.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Pauses {
    /// Until its first report. Zero if that has not come, or may have come long before it was watched.
    first: f32,
    longest: f32,
    moved_at: f32,
    busy_at: f32,
}

impl Pauses {
    #[inline]
    pub fn note_move(&mut self, at: f32, was_watched: bool) {
        if was_watched {
            self.longest = self.longest.max(at - self.moved_at);
        }
        if self.moved_at == 0.0 && (was_watched || at <= PROMPT) {
            self.first = at;
        }
        self.moved_at = at;
    }

    #[inline]
    pub fn note_busy(&mut self, at: f32) {
        self.busy_at = at;
    }

    #[inline]
    pub fn first(&self) -> Option<f32> {
        (self.first > 0.0).then_some(self.first)
    }

    pub fn longest(&self) -> f32 {
        self.longest
    }

    #[inline]
    fn patience(&self, elapsed: f32) -> f32 {
        if elapsed - self.busy_at > SHORTEST { 1.0 } else { IF_BUSY }
    }

    /// Whether it was getting somewhere, and now has not for longer than is like it.
    #[inline]
    pub fn is_resting(&self, elapsed: f32) -> bool {
        self.moved_at > 0.0
            && elapsed - self.moved_at > self.patience(elapsed) * SHORTEST.max(OWN_PAUSES * self.longest)
    }

    pub fn is_stalled(&self, elapsed: f32, expected: f32, siblings_longest: f32) -> bool {
        self.is_resting(elapsed)
            && elapsed - self.moved_at > SIBLINGS_PAUSES * siblings_longest
            && elapsed > self.patience(elapsed) * OVERDUE * expected
    }
}
