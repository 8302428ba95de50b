//! A scheduler's waiting work: its jobs' stages, sorted into lines, and each user's lines in order.

use std::collections::{BTreeMap, BTreeSet};

use ohm_cellstate::{
    AccountId, Amounts, Bytes, Job, JobId, Ledger, Milli, Ordering, QueueId, ShapeId, Span, StageId,
    StageIndex, State, Time,
};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::line::{Kind, Likeness, Turn};
use crate::locality::{has_preference, listed_input};
use crate::placeable::must_start;
use crate::preemption::Claimants;
use crate::turns::{Key, Turns};
use crate::walk::UserLines;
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
    by_shape: BTreeMap<ShapeId, BTreeSet<(Span, LineId)>>,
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

    pub fn key(&self, user: AccountId, head: Position, ledger: &Ledger) -> Key {
        match self.ordering(user, ledger) {
            Ordering::Fifo => Key::Head(head),
            Ordering::Fair => Key::User(ledger.user_share(user)),
        }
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
            Some((self.key(user, head, room.ledger()), want.map(|(resource, _)| resource)))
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

    pub fn by_shape(&self) -> &BTreeMap<ShapeId, BTreeSet<(Span, LineId)>> {
        &self.by_shape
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

    /// Brings the jobs that have changed, or were drafted from, in line with the replica.
    pub fn refresh(&mut self, state: &State, now: Time) {
        for user in self.walked.drain(..) {
            self.by_user[user.index()].is_walked = false;
        }
        while let Some(&(_, job)) = self.reviews.first().filter(|(due, _)| *due <= now) {
            self.reviews.pop_first();
            self.jobs.entry(job).and_modify(|waiting| waiting.review = Time::NEVER);
            self.touch(job);
        }
        self.claimants.wake(now);
        while let Some(line) = self.reranked.pop() {
            self.relist(line);
        }
        let mut stale = std::mem::take(&mut self.stale);
        for job in stale.drain(..) {
            self.reposition(job, state, now).unwrap_or_else(|| self.refresh_job(job, state, now));
        }
        self.stale = stale;
    }

    /// Most changes only move a job of one stage within its line. None if there is more to this one.
    #[inline]
    fn reposition(&mut self, id: JobId, state: &State, now: Time) -> Option<()> {
        let (waiting, job) = (self.jobs.get_mut(&id)?, state.job(id)?);
        let ([Some(entry)], [stage]) = (&mut waiting.entries[..], &job.stages[..]) else { return None };
        let (line, ready) = (self.lines[entry.line.0 as usize].as_mut()?, job.ready_tasks(StageIndex(0)));
        let stays = ready > 0 && entry.drafted < entry.ready && entry.position.turn == waiting.turn;
        if !stays || line.likeness.kind != Kind::Tasks || state.room().hold(entry.position.stage).is_some() {
            return None;
        }
        if ready < entry.ready {
            (line.last_progress, waiting.served) = (now, Some(now));
        }
        waiting.used = stage.spec.shape.demand.times(stage.running.into());
        let own = Candidate {
            state,
            job,
            stage: StageIndex(0),
            drafted: 0,
            used: &waiting.used,
            served: waiting.served?,
            now,
        };
        let Ranked { rank, until } = (self.habits.ranking)(&own);
        entry.move_to(rank, line);
        *entry = Entry { ready, drafted: 0, is_reranked: false, ..*entry };
        let line = entry.line;
        (waiting.is_stale, waiting.transaction) = (false, None);
        set_review(&mut self.reviews, id, waiting, until);
        self.relist(line);
        self.note_claimant(state, job);
        Some(())
    }

    fn note_claimant(&mut self, state: &State, job: &Job) {
        if state.layout().queue(job.queue).preempt {
            self.claimants.due.insert(job.account);
        }
    }

    fn refresh_job(&mut self, id: JobId, state: &State, now: Time) {
        let Some(mut waiting) = self.jobs.remove(&id) else { return };
        let (old, job) = (std::mem::take(&mut waiting.entries), state.job(id));
        for entry in old.iter().flatten() {
            let line = self.line_mut(entry.line);
            if entry.drafted < entry.ready {
                line.remove(entry.position);
            }
            if job.is_none_or(|job| job.ready_tasks(entry.position.stage.stage) < entry.ready) {
                (line.last_progress, waiting.served) = (now, Some(now));
            }
        }
        let mut review = Time::NEVER;
        if let Some(job) = job {
            waiting.used = Amounts::default();
            job.stages
                .iter()
                .for_each(|stage| waiting.used.add(&stage.spec.shape.demand, stage.running.into()));
            // One that has started nothing has waited since it could, which a reload does not make it forget.
            let began = || {
                job.stages
                    .iter()
                    .filter(|own| own.running == 0 && own.succeeded == 0)
                    .filter_map(|own| own.opened)
                    .max()
            };
            let served = *waiting.served.get_or_insert_with(|| began().unwrap_or(now));
            let hardest = job.gang.then(|| must_start(job, StageIndex(0))[0].0);
            for stage in job.stage_ids() {
                let was_in = old.get(stage.stage.index()).copied().flatten().map(|entry| entry.line);
                let stands_in_line =
                    job.ready_tasks(stage.stage) > 0 && hardest.is_none_or(|hardest| hardest == stage.stage);
                let entry = stands_in_line.then(|| {
                    let own = Candidate {
                        state,
                        job,
                        stage: stage.stage,
                        drafted: 0,
                        used: &waiting.used,
                        served,
                        now,
                    };
                    let Ranked { rank, until } = (self.habits.ranking)(&own);
                    review = review.min(until);
                    self.enter(state, job, Position { rank, turn: waiting.turn, stage }, was_in, now)
                });
                waiting.entries.push(entry);
            }
        }
        // Only now, so that a line whose sole member stays keeps what it knows.
        waiting.entries.iter().chain(&old).flatten().for_each(|entry| self.relist(entry.line));
        old.iter().flatten().for_each(|entry| self.leave(entry.line));
        set_review(&mut self.reviews, id, &mut waiting, review);
        if let Some(job) = job.filter(|_| waiting.entries.iter().any(Option::is_some)) {
            self.note_claimant(state, job);
            self.jobs.insert(id, Waiting { is_stale: false, transaction: None, ..waiting });
        }
    }

    fn enter(
        &mut self,
        state: &State,
        job: &Job,
        position: Position,
        was_in: Option<LineId>,
        now: Time,
    ) -> Entry {
        let id = position.stage;
        let (ready, is_held) = (job.ready_tasks(id.stage), state.room().hold(id).is_some());
        let kind = match job.gang {
            false if self.habits.waits_for_input && listed_input(job.stage(id.stage)).is_some() => {
                Kind::Alone(id)
            }
            _ if is_held || job.gang && job.stages.len() > 1 => Kind::Alone(id),
            true => Kind::Gangs { size: ready },
            false => Kind::Tasks,
        };
        let stage = job.stage(id.stage);
        let likeness = Likeness {
            account: job.account,
            shape: stage.shape,
            time_limit: stage.spec.rules.time_limit,
            kind,
            has_preference: has_preference(job, id.stage),
        };
        let line = self.by_likeness.get(&likeness).copied().unwrap_or_else(|| {
            // Gaining a hold must not make a starving stage look new, or it would lose the hold again.
            let last_progress = was_in.filter(|_| is_held).map_or(now, |line| self.line(line).last_progress);
            self.open_line(Line::new(likeness, job.queue, &stage.spec.shape.demand, last_progress))
        });
        self.user_mut(job.account).stages += 1;
        self.line_mut(line).insert(position);
        self.line_mut(line).members += 1;
        Entry { line, position, ready, drafted: 0, is_reranked: false }
    }

    fn open_line(&mut self, line: Line) -> LineId {
        let id = self.vacant.pop().unwrap_or(LineId(self.lines.len() as u32));
        self.lines.resize_with(self.lines.len().max(id.0 as usize + 1), || None);
        self.by_user.resize_with(self.by_user.len().max(line.account().index() + 1), UserLines::default);
        self.by_queue.resize_with(self.by_queue.len().max(line.queue().index() + 1), BTreeSet::new);
        if self.waiting_users.insert(line.account()) {
            self.by_queue[line.queue().index()].insert(line.account());
        }
        self.by_likeness.insert(line.likeness, id);
        self.by_shape.entry(line.shape()).or_default().insert((line.longest_run(), id));
        self.demands
            .iter_mut()
            .zip(line.demand)
            .for_each(|(amounts, amount)| *amounts.entry(amount).or_default() += 1);
        self.lines[id.0 as usize] = Some(line);
        id
    }

    /// Moves a line to where its present head puts it among its user's.
    fn relist(&mut self, id: LineId) {
        let line = self.line_mut(id);
        let (user, head) = (line.account(), line.head());
        let listed = std::mem::replace(&mut line.listed, head);
        self.turns.note_change(user);
        if listed != head {
            let heads = &mut self.user_mut(user).heads;
            listed.iter().for_each(|listed| _ = heads.remove(&(*listed, id)));
            heads.extend(head.map(|head| (head, id)));
        }
    }

    fn leave(&mut self, id: LineId) {
        let user = self.line(id).account();
        self.line_mut(id).members -= 1;
        self.user_mut(user).stages -= 1;
        if self.user(user).stages == 0 {
            let queue = self.line(id).queue();
            self.waiting_users.remove(&user);
            self.by_queue[queue.index()].remove(&user);
        }
        let Some(line) = self.lines[id.0 as usize].take_if(|line| line.members == 0) else { return };
        self.by_likeness.remove(&line.likeness);
        self.vacant.push(id);
        if self
            .by_shape
            .get_mut(&line.shape())
            .is_some_and(|lines| lines.remove(&(line.longest_run(), id)) && lines.is_empty())
        {
            self.by_shape.remove(&line.shape());
        }
        for (amounts, amount) in self.demands.iter_mut().zip(line.demand) {
            if *amounts.entry(amount).and_modify(|lines| *lines -= 1).or_default() == 0 {
                amounts.remove(&amount);
            }
        }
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
