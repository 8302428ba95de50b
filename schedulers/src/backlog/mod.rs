//! A scheduler's waiting work: its jobs' stages, sorted into lines, and each user's lines in order.

mod refresh;

use std::collections::{BTreeMap, BTreeSet};

use ohm_cellstate::{
    AccountId, Amounts, Bytes, Job, JobId, Ledger, Milli, Ordering, QueueId, ShapeId, Span, StageId,
    StageIndex, State, Time,
};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::affinity::Surcharges;
use crate::line::{Likeness, Turn};
use crate::preemption::Claimants;
use crate::round::UserLines;
use crate::turns::{Key, Merit, Turns};
use crate::{Candidate, Habits, Line, LineId, Position, Rank, Ranked};

#[derive(Clone, Copy, Debug)]
struct Entry {
    line: LineId,
    position: Position,
    ready: u32,
    drafted: u32,
    /// The policy has given it another rank than its ranking does.
    is_reranked: bool,
}

impl Entry {
    #[inline]
    fn move_to(&mut self, rank: Rank, line: &mut Line) {
        let old = self.position;
        self.position.rank = rank;
        line.replace(old, self.position);
    }
}

#[derive(Debug)]
struct Waiting {
    turn: Turn,
    used: Amounts,
    /// When it last started a task, or else began to wait.
    served: Option<Time>,
    /// When a rank of it runs out.
    review: Time,
    /// By stage. A gang has one, for its hardest stage.
    entries: SmallVec<[Option<Entry>; 1]>,
    is_stale: bool,
    /// Its transaction in this round's proposal.
    transaction: Option<usize>,
}

#[derive(Debug, Default)]
pub(crate) struct Backlog {
    pub habits: Habits,
    pub turns: Turns,
    /// In place of `turns` for the end of a round, when only a few users could still start something.
    pub shortlist: Turns,
    /// The users that the latest round has come to.
    pub walked: Vec<AccountId>,
    pub claimants: Claimants,
    pub surcharges: Surcharges,
    /// The policy minds that nodes differ in speed, and they do.
    waits_for_hardware: bool,
    lines: Vec<Option<Line>>,
    vacant: Vec<LineId>,
    by_likeness: FxHashMap<Likeness, LineId>,
    /// By account.
    by_user: Vec<UserLines>,
    waiting_users: BTreeSet<AccountId>,
    /// The same by leaf.
    by_queue: Vec<BTreeSet<AccountId>>,
    /// For CPU, memory and GPU, how many lines ask for each amount.
    demands: [BTreeMap<i64, usize>; 3],
    /// By shape, and then by time limit.
    by_shape: BTreeSet<(ShapeId, Span, LineId)>,
    /// How many lines would rather be near their input.
    particular_lines: usize,
    jobs: FxHashMap<JobId, Waiting>,
    stale: Vec<JobId>,
    reviews: BTreeSet<(Time, JobId)>,
    /// Lines whose heads have moved though their jobs have not changed.
    reranked: Vec<LineId>,
    /// The cell's size, its queues or the past have changed, and with that every share.
    is_upset: bool,
    demotions: u64,
}

impl Backlog {
    pub fn of(state: &State, habits: Habits) -> Self {
        let mut backlog = Self {
            habits,
            turns: Turns::new(habits.ignores_queues),
            shortlist: Turns::new(habits.ignores_queues),
            ..Self::default()
        };
        let mut jobs: Vec<_> = state.jobs().map(|job| job.id).collect();
        jobs.sort_unstable();
        jobs.into_iter().for_each(|job| backlog.watch(job));
        backlog
    }

    /// With only one user waiting there are no turns to keep.
    #[inline]
    pub fn sole_user(&self) -> Option<AccountId> {
        (self.waiting_users.len() == 1).then(|| self.waiting_users.first().copied()).flatten()
    }

    pub fn is_walked(&self, user: AccountId) -> bool {
        self.by_user.get(user.index()).is_none_or(|lines| lines.is_walked || lines.stages == 0)
    }

    /// In the latest round.
    pub fn has_visited(&self, line: LineId) -> bool {
        let lines = self.user(self.line(line).account());
        lines.is_walked && lines.visited.contains(&line)
    }

    pub fn users_in(&self, leaf: QueueId) -> &BTreeSet<AccountId> {
        &self.by_queue[leaf.index()]
    }

    #[inline]
    pub fn ordering(&self, user: AccountId, ledger: &Ledger) -> Ordering {
        (self.habits.ordering)(ledger.layout().queue(ledger.account(user).queue))
    }

    pub fn key(&self, user: AccountId, head: Position, is_last: bool, ledger: &Ledger) -> Key {
        let queue = ledger.layout().queue(ledger.account(user).queue);
        let merit = match (self.habits.ordering)(queue) {
            _ if is_last => Merit::Last(ledger.user_share(user)),
            Ordering::Fifo => Merit::Head(head),
            Ordering::Fair => Merit::Share(self.surcharges.share(user, ledger)),
        };
        Key::User((queue.preempt && !self.habits.ignores_queues).then_some(head.rank.priority), merit)
    }

    pub fn set_waits_for_hardware(&mut self, waits: bool) {
        if std::mem::replace(&mut self.waits_for_hardware, waits) != waits {
            let mut jobs = Vec::from_iter(self.jobs.keys().copied());
            jobs.sort_unstable();
            jobs.into_iter().for_each(|job| self.touch(job));
        }
    }

    /// How long a stage's tasks take, if it may pass up room for the sake of better hardware. One that may evict does
    /// not, since it would then evict whatever had taken that room.
    #[inline]
    pub fn waits_for_hardware(&self, state: &State, job: &Job, stage: StageIndex) -> Option<Span> {
        let may_wait = self.waits_for_hardware
            && !job.gang
            && job.stage(stage).spec.inputs.is_none()
            && !state.layout().queue(job.queue).preempt;
        may_wait.then(|| state.known_timing(job, stage)).flatten().map(|timing| timing.mean)
    }

    pub fn upset(&mut self) {
        self.is_upset = true;
    }

    /// Before the first turn of a round.
    pub fn update_turns(&mut self, state: &State) {
        if self.waiting_users.len() < 2 {
            return;
        }
        let (mut turns, room) = (std::mem::take(&mut self.turns), state.room());
        if std::mem::take(&mut self.is_upset) {
            self.waiting_users.iter().for_each(|user| turns.note_change(*user));
        }
        turns.update(room.ledger(), |user| {
            let (head, line) = *self.by_user.get(user.index())?.heads.first()?;
            let want = room.shape(self.line(line).shape()).demand.dominant(room.ledger().capacity());
            Some((self.key(user, head, false, room.ledger()), want.map(|(resource, _)| resource)))
        });
        self.turns = turns;
    }

    #[inline]
    pub fn user(&self, user: AccountId) -> &UserLines {
        &self.by_user[user.index()]
    }

    #[inline]
    pub fn user_mut(&mut self, user: AccountId) -> &mut UserLines {
        &mut self.by_user[user.index()]
    }

    /// The lines that the latest round has come to.
    pub fn visited(&self) -> impl Iterator<Item = &Line> {
        self.walked.iter().flat_map(|user| &self.user(*user).visited).map(|line| self.line(*line))
    }

    /// Where this does not fit, no waiting task does.
    pub fn least_demand(&self) -> Amounts {
        let [cpu, memory, gpu] =
            self.demands.each_ref().map(|amounts| amounts.keys().next().copied().unwrap_or(0));
        Amounts::new(Milli(cpu), Bytes(memory), Milli(gpu))
    }

    pub fn by_shape(&self) -> &BTreeSet<(ShapeId, Span, LineId)> {
        &self.by_shape
    }

    pub fn has_preferences(&self) -> bool {
        self.particular_lines > 0
    }

    pub fn line_count(&self) -> usize {
        self.by_likeness.len()
    }

    #[inline]
    pub fn line(&self, id: LineId) -> &Line {
        self.lines[id.0 as usize].as_ref().expect("lines last for the whole round")
    }

    #[inline]
    pub fn line_mut(&mut self, id: LineId) -> &mut Line {
        self.lines[id.0 as usize].as_mut().expect("lines last for the whole round")
    }

    pub fn line_of(&self, stage: StageId, gang: bool) -> Option<LineId> {
        let entry =
            if gang { self.jobs.get(&stage.job)?.entries.iter().flatten().next() } else { self.entry(stage) };
        entry.map(|entry| entry.line)
    }

    pub fn has_drafted(&self, stage: StageId) -> bool {
        self.entry(stage).is_some_and(|entry| entry.drafted > 0)
    }

    #[inline]
    fn entry(&self, stage: StageId) -> Option<&Entry> {
        self.jobs.get(&stage.job)?.entries.get(stage.stage.index())?.as_ref()
    }

    /// The job may have gained waiting tasks.
    pub fn watch(&mut self, job: JobId) {
        let new = || Waiting {
            turn: (job, 0),
            used: Amounts::default(),
            served: None,
            review: Time::NEVER,
            entries: SmallVec::new(),
            is_stale: false,
            transaction: None,
        };
        self.jobs.entry(job).or_insert_with(new);
        self.touch(job);
    }

    /// The job has changed, which matters only if it is waiting.
    #[inline]
    pub fn touch(&mut self, job: JobId) {
        if let Some(waiting) = self.jobs.get_mut(&job)
            && !std::mem::replace(&mut waiting.is_stale, true)
        {
            self.stale.push(job);
        }
    }

    pub fn send_to_tail(&mut self, job: JobId, newest: JobId) {
        self.demotions += 1;
        self.watch(job);
        self.jobs.entry(job).and_modify(|waiting| waiting.turn = (newest, self.demotions));
    }

    /// The tasks of a waiting stage that this round has not yet drafted.
    #[inline]
    pub fn undrafted(&self, stage: StageId) -> u32 {
        self.entry(stage).map_or(0, |entry| entry.ready - entry.drafted)
    }

    /// Moves the head of a line back, or out, now that `tasks` more of it are drafted.
    /// Returns the slot for the job's transaction.
    #[inline]
    pub fn note_drafted(
        &mut self,
        state: &State,
        job: &Job,
        stage: StageIndex,
        tasks: u32,
        now: Time,
    ) -> &mut Option<usize> {
        let waiting = self.jobs.get_mut(&job.id).expect("a stage in a line is waiting");
        let entry = waiting.entries[stage.index()].as_mut().expect("a stage in a line has an entry");
        let line = self.lines[entry.line.0 as usize].as_mut().expect("it has a member");
        (entry.drafted, entry.is_reranked) = (entry.drafted + tasks, false);
        waiting.used.add(&job.stage(stage).spec.shape.demand, tasks.into());
        let rank = (entry.drafted < entry.ready).then(|| {
            let own = Candidate {
                state,
                job,
                stage,
                drafted: entry.drafted,
                used: &waiting.used,
                served: now,
                now,
            };
            (self.habits.ranking)(&own).rank
        });
        match rank {
            Some(rank) => entry.move_to(rank, line),
            None => line.remove(entry.position),
        }
        if !std::mem::replace(&mut waiting.is_stale, true) {
            self.stale.push(job.id);
        }
        &mut waiting.transaction
    }

    /// Gives the head of a line a later rank, unless it has had one since it last changed. Says whether it has.
    pub fn rerank(
        &mut self,
        state: &State,
        stage: StageId,
        now: Time,
        ranking: impl FnOnce(&Candidate<'_>) -> Ranked,
    ) -> bool {
        let (Some(waiting), Some(job)) = (self.jobs.get_mut(&stage.job), state.job(stage.job)) else {
            return false;
        };
        let Some(entry) = waiting.entries[stage.stage.index()].as_mut().filter(|own| !own.is_reranked) else {
            return false;
        };
        let served = waiting.served.filter(|_| entry.drafted == 0).unwrap_or(now);
        let Ranked { rank, until } = ranking(&Candidate {
            state,
            job,
            stage: stage.stage,
            drafted: entry.drafted,
            used: &waiting.used,
            served,
            now,
        });
        entry.move_to(rank, self.lines[entry.line.0 as usize].as_mut().expect("it has a member"));
        entry.is_reranked = true;
        self.reranked.push(entry.line);
        set_review(&mut self.reviews, stage.job, waiting, until.min(waiting.review));
        true
    }
}

fn set_review(reviews: &mut BTreeSet<(Time, JobId)>, job: JobId, waiting: &mut Waiting, due: Time) {
    if waiting.review != due {
        reviews.remove(&(std::mem::replace(&mut waiting.review, due), job));
        reviews.extend((due != Time::NEVER).then_some((due, job)));
    }
}
