//! A scheduler's waiting work: its jobs' stages, sorted into lines, and each user's lines in order.

use std::collections::{BTreeMap, BTreeSet};

use ohm_cellstate::{AccountId, Amounts, Bytes, Job, JobId, Ledger, Milli, StageId, StageIndex, State, Time};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::line::{Kind, Likeness, Turn};
use crate::placeable::must_start;
use crate::walk::UserLines;
use crate::{Line, LineId, Position, Ranking};

#[derive(Clone, Copy, Debug)]
struct Entry {
    line: LineId,
    position: Position,
    ready: u32,
    drafted: u32,
}

#[derive(Debug)]
struct Waiting {
    turn: Turn,
    used: Amounts,
    /// By stage. A gang has one, for its hardest stage.
    entries: SmallVec<[Option<Entry>; 1]>,
    is_stale: bool,
    /// Its transaction in this round's proposal.
    transaction: Option<usize>,
}

#[derive(Debug)]
pub(crate) struct Backlog {
    ranking: Ranking,
    lines: Vec<Option<Line>>,
    vacant: Vec<LineId>,
    by_likeness: FxHashMap<Likeness, LineId>,
    /// By account.
    by_user: Vec<UserLines>,
    waiting_users: BTreeSet<AccountId>,
    /// For CPU, memory and GPU, how many lines ask for each amount.
    demands: [BTreeMap<i64, usize>; 3],
    jobs: FxHashMap<JobId, Waiting>,
    stale: Vec<JobId>,
    demotions: u64,
}

impl Backlog {
    pub fn of(state: &State, ranking: Ranking) -> Self {
        let (lines, vacant, by_likeness, by_user, waiting_users, demands, jobs, stale) = Default::default();
        let mut backlog = Self {
            ranking,
            lines,
            vacant,
            by_likeness,
            by_user,
            waiting_users,
            demands,
            jobs,
            stale,
            demotions: 0,
        };
        let mut jobs: Vec<_> = state.jobs().map(|job| job.id).collect();
        jobs.sort_unstable();
        jobs.into_iter().for_each(|job| backlog.watch(job));
        backlog
    }

    pub fn users(&self) -> impl Iterator<Item = AccountId> {
        self.waiting_users.iter().copied()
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
        self.users().flat_map(|user| &self.user(user).visited).map(|line| self.line(*line))
    }

    /// Where this does not fit, no waiting task does.
    pub fn least_demand(&self) -> Amounts {
        let [cpu, memory, gpu] =
            self.demands.each_ref().map(|amounts| amounts.keys().next().copied().unwrap_or(0));
        Amounts::new(Milli(cpu), Bytes(memory), Milli(gpu))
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
        let mut stale = std::mem::take(&mut self.stale);
        for id in stale.drain(..) {
            let Some(mut waiting) = self.jobs.remove(&id) else { continue };
            let old = std::mem::take(&mut waiting.entries);
            for entry in old.iter().flatten() {
                self.line_mut(entry.line).positions.remove(&entry.position);
            }
            let job = state.job(id);
            for entry in old.iter().flatten() {
                if job.is_none_or(|job| job.ready_tasks(entry.position.stage.stage) < entry.ready) {
                    self.line_mut(entry.line).last_progress = now;
                }
            }
            if let Some(job) = job {
                waiting.used = Amounts::default();
                job.stages
                    .iter()
                    .for_each(|stage| waiting.used.add(&stage.spec.shape.demand, stage.running.into()));
                let rank = (self.ranking)(job, &waiting.used, state.room().ledger());
                let hardest = job.gang.then(|| must_start(job, StageIndex(0))[0].0);
                for stage in job.stage_ids() {
                    let was_in = old.get(stage.stage.index()).copied().flatten().map(|entry| entry.line);
                    let position = Position { rank, turn: waiting.turn, stage };
                    let stands_in_line = job.ready_tasks(stage.stage) > 0
                        && hardest.is_none_or(|hardest| hardest == stage.stage);
                    waiting
                        .entries
                        .push(stands_in_line.then(|| self.enter(state, job, position, was_in, now)));
                }
            }
            // Only now, so that a line whose sole member stays keeps what it knows.
            waiting.entries.iter().chain(&old).flatten().for_each(|entry| self.relist(entry.line));
            old.iter().flatten().for_each(|entry| self.leave(entry.line));
            if waiting.entries.iter().any(Option::is_some) {
                self.jobs.insert(id, Waiting { is_stale: false, transaction: None, ..waiting });
            }
        }
        self.stale = stale;
        self.waiting_users.iter().for_each(|user| self.by_user[user.index()].begin_walk());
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
        };
        let line = self.by_likeness.get(&likeness).copied().unwrap_or_else(|| {
            // Gaining a hold must not make a starving stage look new, or it would lose the hold again.
            let last_progress = was_in.filter(|_| is_held).map_or(now, |line| self.line(line).last_progress);
            self.open_line(Line::new(likeness, job.queue, &stage.spec.shape.demand, last_progress))
        });
        self.user_mut(job.account).stages += 1;
        self.line_mut(line).positions.insert(position);
        self.line_mut(line).members += 1;
        Entry { line, position, ready, drafted: 0 }
    }

    fn open_line(&mut self, line: Line) -> LineId {
        let id = self.vacant.pop().unwrap_or(LineId(self.lines.len() as u32));
        self.lines.resize_with(self.lines.len().max(id.0 as usize + 1), || None);
        self.by_user.resize_with(self.by_user.len().max(line.account().index() + 1), UserLines::default);
        self.waiting_users.insert(line.account());
        self.by_likeness.insert(line.likeness, id);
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
            self.waiting_users.remove(&user);
        }
        let Some(line) = self.lines[id.0 as usize].take_if(|line| line.members == 0) else { return };
        self.by_likeness.remove(&line.likeness);
        self.vacant.push(id);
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
        job: &Job,
        stage: StageIndex,
        tasks: u32,
        ledger: &Ledger,
    ) -> &mut Option<usize> {
        let waiting = self.jobs.get_mut(&job.id).expect("a stage in a line is waiting");
        let entry = waiting.entries[stage.index()].as_mut().expect("a stage in a line has an entry");
        let positions = &mut self.lines[entry.line.0 as usize].as_mut().expect("it has a member").positions;
        entry.drafted += tasks;
        waiting.used.add(&job.stage(stage).spec.shape.demand, tasks.into());
        positions.pop_first();
        if entry.drafted < entry.ready {
            entry.position.rank = (self.ranking)(job, &waiting.used, ledger);
            positions.insert(entry.position);
        }
        if !std::mem::replace(&mut waiting.is_stale, true) {
            self.stale.push(job.id);
        }
        &mut waiting.transaction
    }
}
