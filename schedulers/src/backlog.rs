//! A scheduler's waiting work, in lines of tasks that are alike.
//!
//! If the first task of a line cannot start, neither can the rest. A round so costs as much as there are lines,
//! however many jobs wait in them.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use ohm_cellstate::{
    AccountId, Amounts, Job, JobId, Ledger, QueueId, Refusal, ShapeId, Share, Span, StageId, StageIndex,
    State, Time,
};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::placeable::must_start;

/// A policy's order within a line; the lowest goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    pub priority: Reverse<i32>,
    pub share: Share,
}

impl Rank {
    pub fn by_priority(job: &Job) -> Self {
        Self { priority: Reverse(job.priority), share: Share::default() }
    }
}

/// Ranks a job, given what it uses, with what this round has drafted for it.
pub type Ranking = fn(&Job, &Amounts, &Ledger) -> Rank;

/// A stage's place in its line. Among equal ranks, the older job goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position {
    pub rank: Rank,
    turn: Turn,
    pub stage: StageId,
}

/// The job's id or, for a job sent to the tail, the newest id at the time and a count to break ties.
type Turn = (JobId, u64);

/// Why the tasks of a line do not start.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Wait {
    NoRoom,
    /// A queue's or a user's limit.
    Limit(Refusal),
    /// No node that takes work could hold it even if empty, or it alone is over a limit.
    Unplaceable,
    /// The policy lets nothing pass this job.
    Behind(JobId),
    /// The commit refused what the replica allows, so the line rests until the given time.
    Refused(Refusal, Time),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LineId(u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Likeness {
    account: AccountId,
    shape: ShapeId,
    time_limit: Option<Span>,
    kind: Kind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Kind {
    Tasks,
    Gangs {
        size: u32,
    },
    /// A stage with a hold, or a gang of several shapes, is like no other.
    Alone(StageId),
}

#[derive(Debug)]
pub struct Line {
    likeness: Likeness,
    queue: QueueId,
    positions: BTreeSet<Position>,
    /// Stages that belong to it, even if this round has drafted all their tasks.
    members: usize,
    pub(crate) wait: Option<Wait>,
    pub(crate) is_open: bool,
    /// When it formed, or last started a task.
    pub(crate) last_progress: Time,
    /// The cell has refused it a hold since the last sweep.
    pub(crate) is_unholdable: bool,
    /// The state of the nodes for which `Wait::Unplaceable` was last decided, and the answer.
    pub(crate) placeable: Option<(u64, bool)>,
}

impl Line {
    pub fn queue(&self) -> QueueId {
        self.queue
    }

    pub fn account(&self) -> AccountId {
        self.likeness.account
    }

    pub fn shape(&self) -> ShapeId {
        self.likeness.shape
    }

    pub fn time_limit(&self) -> Option<Span> {
        self.likeness.time_limit
    }

    #[inline]
    pub fn head(&self) -> Option<Position> {
        self.positions.first().copied()
    }

    /// How many stages wait in it.
    pub fn len(&self) -> usize {
        self.positions.len()
    }

    pub fn is_empty(&self) -> bool {
        self.positions.is_empty()
    }

    /// Whether it is worth trying to place its head.
    #[inline]
    pub fn is_open(&self) -> bool {
        self.is_open && !self.is_empty()
    }

    /// Whether it waits for something that other jobs could take from it.
    pub fn is_blocked(&self) -> bool {
        matches!(self.wait, Some(Wait::NoRoom | Wait::Limit(_) | Wait::Behind(_)))
    }

    /// Whether only its own user's jobs compete for what it waits for.
    pub fn is_at_user_limit(&self) -> bool {
        matches!(self.wait, Some(Wait::Limit(Refusal::UserLimit { .. })))
    }

    pub(crate) fn close(&mut self, wait: Wait) {
        (self.wait, self.is_open) = (Some(wait), false);
    }
}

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
    jobs: FxHashMap<JobId, Waiting>,
    stale: Vec<JobId>,
    demotions: u64,
}

impl Backlog {
    pub fn of(state: &State, ranking: Ranking) -> Self {
        let (lines, vacant, by_likeness, jobs, stale) = Default::default();
        let mut backlog = Self { ranking, lines, vacant, by_likeness, jobs, stale, demotions: 0 };
        let mut jobs: Vec<_> = state.jobs().map(|job| job.id).collect();
        jobs.sort_unstable();
        jobs.into_iter().for_each(|job| backlog.watch(job));
        backlog
    }

    pub fn lines(&self) -> impl Iterator<Item = (LineId, &Line)> {
        (0..).map(LineId).zip(&self.lines).filter_map(|(id, line)| Some((id, line.as_ref()?)))
    }

    pub fn lines_mut(&mut self) -> impl Iterator<Item = &mut Line> {
        self.lines.iter_mut().flatten()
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
        for id in std::mem::take(&mut self.stale) {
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
            old.iter().flatten().for_each(|entry| self.leave(entry.line));
            if waiting.entries.iter().any(Option::is_some) {
                self.jobs.insert(id, Waiting { is_stale: false, transaction: None, ..waiting });
            }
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
            self.open_line(likeness, job.queue, last_progress)
        });

        self.line_mut(line).positions.insert(position);
        self.line_mut(line).members += 1;
        Entry { line, position, ready, drafted: 0 }
    }

    fn open_line(&mut self, likeness: Likeness, queue: QueueId, last_progress: Time) -> LineId {
        let id = self.vacant.pop().unwrap_or(LineId(self.lines.len() as u32));
        self.lines.resize_with(self.lines.len().max(id.0 as usize + 1), || None);
        self.lines[id.0 as usize] = Some(Line {
            likeness,
            queue,
            positions: BTreeSet::new(),
            members: 0,
            wait: None,
            is_open: true,
            last_progress,
            is_unholdable: false,
            placeable: None,
        });
        self.by_likeness.insert(likeness, id);
        id
    }

    fn leave(&mut self, id: LineId) {
        self.line_mut(id).members -= 1;
        if let Some(line) = self.lines[id.0 as usize].take_if(|line| line.members == 0) {
            self.by_likeness.remove(&line.likeness);
            self.vacant.push(id);
        }
        if self.by_likeness.is_empty() {
            self.lines.clear();
            self.vacant.clear();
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
