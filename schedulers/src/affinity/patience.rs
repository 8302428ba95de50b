//! When a task passes up room on nodes that suit it less than others do.
//!
//! It does so for its own sake, if better room should come free sooner than it would lose by starting here. And it does
//! so for the sake of the work that these nodes suit best, if it would take the last of their room (trunk reservation,
//! as in telephone networks): otherwise one large job fills the cell with slow tasks, and all work that follows finds
//! room only by chance.

use ohm_cellstate::{NodeId, Profile, Room, ShapeId, Span, StageId, Time};
use rustc_hash::FxHashMap;

use super::books::Books;
use super::demand::Demand;
use super::grades::{GradeSet, Grades, grades_in};
use super::{add, columns, hardware};

/// Estimates can be wrong and other work can take the room, so no stage waits longer without starting a task.
const LONGEST_STALL: Span = Span::from_secs(300);
/// It then has so long to take all that is free, which may need several rounds.
const CATCH_UP: Span = Span::from_secs(10);
/// A task that is later than this is no longer expected to end soon.
const LATENESS: Span = Span::from_secs(10);
/// It bounds the work of looking ahead, and so the number of tasks that can hope.
const MOST_ENDS: usize = 1024;
/// Looking ahead in every round would double the cost of deciding.
const HOPELESS_FOR: Span = Span::from_secs(10);
/// The most of a grade that a long task leaves. A shorter one is soon out of the way, and leaves less in proportion.
const RESERVE: f64 = 0.1;
const LONG_TASK: Span = Span::from_secs(300);
/// A stage leaves the reserve alone for at most so many times what a task of it would lose there.
const RESERVE_PATIENCE: f64 = 20.0;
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
#[derive(Clone, Copy)]
pub(super) struct Offer<'a> {
    pub room: &'a Room,
    pub grades: &'a Grades,
    pub books: &'a Books,
    pub grade: usize,
    pub shape: ShapeId,
    pub profile: Option<Profile>,
    /// Where the waiter could run at all.
    pub homes: GradeSet,
    pub leaves_reserve: bool,
}

/// Of a stage that has passed up room.
#[derive(Clone, Copy, Debug)]
struct Clock {
    since: Time,
    /// It takes any room from then, unless it starts a task before.
    stalls: Time,
}

impl Clock {
    fn starting(now: Time) -> Self {
        Self { since: now, stalls: now + LONGEST_STALL }
    }

    fn after(self, patience: Span) -> Time {
        self.stalls.min(self.since + patience)
    }
}

#[derive(Debug, Default)]
pub(super) struct Patience {
    clocks: FxHashMap<StageId, Clock>,
    /// By profile.
    demands: [Demand; 3],
    /// In this round: how many stages have passed up room, how many for their own sake, and what those ask for.
    passing: usize,
    hoping: usize,
    ahead: hardware::ByProfile<[i64; 3]>,
    /// By stage and offered grade: for how many tasks better room was due, where that was too few, and when to look again.
    too_few: FxHashMap<(StageId, usize), (i64, Time)>,
    crowded_until: Time,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Pass {
    pub until: Time,
    /// Then it would pass up any worse room too.
    pub is_for_itself: bool,
}

/// How many tasks fit.
fn slots(free: [i64; 3], demand: [i64; 3]) -> i64 {
    (0..3).filter(|at| demand[*at] > 0).map(|at| free[at].max(0) / demand[at]).min().unwrap_or(0)
}

impl Offer<'_> {
    /// The grades that the waiter would prefer, each with what a task loses by starting here instead.
    fn losses(&self, waiter: &Waiter) -> impl Iterator<Item = (usize, Span)> {
        let (Self { grades, grade, profile, homes, .. }, duration) = (*self, waiter.duration);
        grades_in(grades.better_than(grade, profile) & homes)
            .map(move |better| (better, duration.times(grades.loss(grade, better, profile))))
    }

    /// How many of the waiter's tasks could start in better grades in time, counting no further than `enough`.
    fn room_due(&self, waiter: &Waiter, clock: Clock, enough: i64, now: Time) -> i64 {
        let Self { room, grades, books, shape, profile, .. } = *self;
        let (demand, mut tasks) = (columns(room, shape), 0);
        // What would be free on each, and the most tasks that it could ever hold.
        let mut nodes = FxHashMap::<NodeId, ([i64; 3], i64)>::default();
        for (better, loss) in self.losses(waiter) {
            let until = clock.after(loss);
            let run = waiter.duration.times(grades.all[better].slowness[hardware::index(profile)]);
            let ends = books.ends(better, now - LATENESS..=until).take(MOST_ENDS);
            for (end, charge) in ends.filter(|(_, charge)| now < until && room.is_open(charge.node)) {
                let (free, most) = nodes.entry(charge.node).or_insert_with(|| {
                    (room.headroom(charge.node), room.could_hold(shape, charge.node).map_or(0, i64::from))
                });
                let before = slots(*free, demand).min(*most);
                add(free, columns(room, charge.shape), 1);
                // Its own tasks give the room back in their turn.
                let turns = 1 + (until - end.max(now)).0 / run.0.max(1);
                tasks += (slots(*free, demand).min(*most) - before) * turns;
                if tasks >= enough {
                    return tasks;
                }
            }
        }
        tasks
    }
}

impl Patience {
    pub fn begin_turns(&mut self) {
        (self.passing, self.hoping, self.ahead) = Default::default();
    }

    pub fn note_demand(&mut self, profile: Profile, task: [i64; 3], in_use: [i64; 3], now: Time) {
        self.demands[profile as usize].note_start(task, in_use, now);
    }

    pub fn note_progress(&mut self, stage: StageId, now: Time) {
        let is_catching_up = |clock: &Clock| (clock.stalls..clock.stalls + CATCH_UP).contains(&now);
        if let Some(clock) = self.clocks.get_mut(&stage).filter(|clock| !is_catching_up(clock)) {
            clock.stalls = now + LONGEST_STALL;
        }
    }

    pub fn retain(&mut self, is_live: impl Fn(StageId) -> bool) {
        self.clocks.retain(|stage, _| is_live(*stage));
        self.too_few.clear();
    }

    /// Whether the waiter would pass it up.
    pub fn judge(&mut self, waiter: &Waiter, offer: &Offer<'_>, now: Time) -> Option<Pass> {
        let (may_hope, reserved_until) = (self.hoping < MOST_HOPING, self.reserved_until(waiter, offer, now));
        if !may_hope && reserved_until.is_none() || now < self.crowded_until {
            return None;
        }
        let clock = self.clocks.get(&waiter.stage).copied().unwrap_or(Clock::starting(now));
        let loss = offer.losses(waiter).map(|(_, loss)| loss).max()?;
        if may_hope && now < clock.after(loss) && self.has_hope(waiter, offer, clock, now) {
            return Some(Pass { until: clock.after(loss), is_for_itself: true });
        }
        let until = reserved_until?.min(clock.after(loss.times(RESERVE_PATIENCE)));
        (now < until).then_some(Pass { until, is_for_itself: false })
    }

    /// A job is done when its last task is, so it gains only if all of them find better room.
    fn has_hope(&mut self, waiter: &Waiter, offer: &Offer<'_>, clock: Clock, now: Time) -> bool {
        let (demand, ahead) = (columns(offer.room, offer.shape), self.ahead[hardware::index(offer.profile)]);
        let displaced =
            (0..3).filter(|at| demand[*at] > 0).map(|at| (ahead[at] + demand[at] - 1) / demand[at]);
        let (tasks, key) =
            (displaced.max().unwrap_or(0) + i64::from(waiter.tasks), (waiter.stage, offer.grade));
        let known = self.too_few.get(&key).filter(|(_, until)| now < *until);
        if tasks > known.map_or(MOST_ENDS as i64, |(due, _)| *due) {
            return false;
        }
        let due = offer.room_due(waiter, clock, tasks, now);
        self.too_few.extend((due < tasks).then_some((key, (due, now + HOPELESS_FOR))));
        due >= tasks
    }

    /// If what is free is all kept for other work: when that lapses, unless more of it comes.
    fn reserved_until(&self, waiter: &Waiter, offer: &Offer<'_>, now: Time) -> Option<Time> {
        let (grade, demand) = (&offer.grades.all[offer.grade], columns(offer.room, offer.shape));
        let part = RESERVE * waiter.duration.min(LONG_TASK).0 as f64 / LONG_TASK.0 as f64;
        let suited = Profile::ALL.into_iter().filter(|other| offer.grades.is_best(offer.grade, Some(*other)));
        let awaited = suited.map(|other| &self.demands[other as usize]).filter(|other| now < other.lapses);
        let is_reserved = |at: usize| {
            demand[at] > 0
                && grade.free[at] as f64 <= part * grade.capacity[at] as f64
                && grade.free[at] <= awaited.clone().map(|other| other.amount(at)).sum()
        };
        (offer.leaves_reserve && (0..3).any(is_reserved)).then(|| awaited.map(|other| other.lapses).max())?
    }

    pub fn start_clock(&mut self, stage: StageId, now: Time) {
        self.clocks.entry(stage).or_insert(Clock::starting(now));
    }

    pub fn note_pass(
        &mut self,
        waiter: &Waiter,
        (profile, demand): (Option<Profile>, [i64; 3]),
        pass: Pass,
        now: Time,
    ) {
        self.start_clock(waiter.stage, now);
        if pass.is_for_itself {
            self.hoping += 1;
            add(&mut self.ahead[hardware::index(profile)], demand, waiter.tasks.into());
        }
        self.passing += 1;
        if self.passing > MOST_PASSING {
            self.crowded_until = now + CROWDED_FOR;
        }
    }
}
