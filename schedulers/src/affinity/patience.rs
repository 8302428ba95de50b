//! When a task passes up room on nodes that suit it less than others do.
//!
//! It does so for its own sake, if better room should come free sooner than it would lose by starting here. And it does
//! so for the sake of the work that these nodes suit best, if it would take the last of their room (trunk reservation,
//! as in telephone networks): otherwise one large job fills the cell with slow tasks, and all work that follows finds
//! room only by chance.

use ohm_cellstate::{Profile, Span, StageId, Time};
use rustc_hash::FxHashMap;

use super::books::Books;
use super::grades::{GradeSet, Grades, grades_in};
use super::hardware;

/// The part of a grade that a long task leaves. A shorter one is soon out of the way, and leaves less in proportion.
const RESERVE: f64 = 0.1;
const LONG_TASK: Span = Span::from_secs(300);
/// A stage leaves the reserve alone for so many times what a task of it would lose there.
const RESERVE_PATIENCE: f64 = 3.0;
/// Every round looks at each stage that passes up room, so only the first few wait for their own sake.
const MOST_HOPING: usize = 8;
/// If more stages than this pass up room in one round, so much waits that none does for a while.
const MOST_PASSING: usize = 256;
const CROWDED_FOR: Span = Span::from_secs(10);

/// A waiting stage that may pass up room.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Waiter {
    pub stage: StageId,
    /// Of a task, on a standard node.
    pub duration: Span,
    /// Its own that are still to start.
    pub tasks: u32,
}

/// Room in a grade, as one waiter sees it.
pub(super) struct Offer<'a> {
    pub grades: &'a Grades,
    pub books: &'a Books,
    pub grade: usize,
    pub profile: Option<Profile>,
    /// Where the waiter could run at all.
    pub homes: GradeSet,
    /// The part of the grade that is free; none to leave no reserve.
    pub emptiness: Option<f64>,
}

#[derive(Debug, Default)]
pub(super) struct Patience {
    /// When each stage first passed up room.
    since: FxHashMap<StageId, Time>,
    /// When work of each profile last wanted room.
    wanted: [Option<Time>; 3],
    /// In this round: how many stages have passed up room, how many for their own sake, and the tasks of those.
    passing: usize,
    hoping: usize,
    ahead: hardware::ByProfile<u32>,
    crowded_until: Time,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Pass {
    pub until: Time,
    /// Then it would pass up any worse room too.
    pub is_for_itself: bool,
}

impl Patience {
    pub fn begin_turns(&mut self) {
        (self.passing, self.hoping, self.ahead) = Default::default();
    }

    pub fn note_wanted(&mut self, profile: Option<Profile>, now: Time) {
        profile.into_iter().for_each(|profile| self.wanted[profile as usize] = Some(now));
    }

    pub fn retain(&mut self, is_live: impl Fn(StageId) -> bool) {
        self.since.retain(|stage, _| is_live(*stage));
    }

    /// Whether the waiter would pass it up.
    pub fn judge(&self, waiter: &Waiter, offer: &Offer<'_>, now: Time) -> Option<Pass> {
        let Offer { grades, books, grade, profile, homes, .. } = *offer;
        let (may_hope, is_reserved) = (self.hoping < MOST_HOPING, self.is_reserved(waiter, offer, now));
        if !may_hope && !is_reserved || now < self.crowded_until {
            return None;
        }
        let since = self.since.get(&waiter.stage).copied().unwrap_or(now);
        let [duration, waited] = [waiter.duration, now - since].map(Span::as_secs_f64);
        let (mut loss, mut releases) = (0f64, 0.0);
        for better in grades_in(grades.better_than(grade, profile) & homes) {
            let own_loss = duration * grades.loss(grade, better, profile);
            releases += (own_loss - waited).max(0.0) * books.release_rate(better);
            loss = loss.max(own_loss);
        }
        // A job is done when its last task is, so it gains only if all of them find better room.
        let tasks = f64::from(self.ahead[hardware::index(profile)]) + f64::from(waiter.tasks);
        let is_for_itself = may_hope && tasks <= releases;
        let until = since + Span::from_secs_f64(if is_for_itself { loss } else { loss * RESERVE_PATIENCE });
        ((is_for_itself || is_reserved) && now < until).then_some(Pass { until, is_for_itself })
    }

    fn is_reserved(&self, waiter: &Waiter, offer: &Offer<'_>, now: Time) -> bool {
        let reserve = RESERVE * waiter.duration.min(LONG_TASK).0 as f64 / LONG_TASK.0 as f64;
        // Work that has come within the time that the task would run is likely to come while it runs.
        let is_awaited = |other: Profile| {
            offer.grades.is_best(offer.grade, Some(other))
                && self.wanted[other as usize].is_some_and(|wanted| now - wanted <= waiter.duration)
        };
        offer.emptiness.is_some_and(|free| free <= reserve) && Profile::ALL.into_iter().any(is_awaited)
    }

    pub fn start_clock(&mut self, stage: StageId, now: Time) {
        self.since.entry(stage).or_insert(now);
    }

    pub fn note_pass(&mut self, waiter: &Waiter, profile: Option<Profile>, pass: Pass, now: Time) {
        self.start_clock(waiter.stage, now);
        if pass.is_for_itself {
            self.hoping += 1;
            self.ahead[hardware::index(profile)] += waiter.tasks;
        }
        self.passing += 1;
        if self.passing > MOST_PASSING {
            self.crowded_until = now + CROWDED_FOR;
        }
    }
}
