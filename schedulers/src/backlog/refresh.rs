//! Brings the lines up to date with the jobs that have changed.

use std::collections::BTreeSet;

use ohm_cellstate::placeable::must_start;
use ohm_cellstate::{Amounts, Job, JobId, StageIndex, State, Time};

use super::{Backlog, Entry, Waiting, set_review};
use crate::line::{Kind, Likeness};
use crate::locality::has_preference;
use crate::round::UserLines;
use crate::{Candidate, Line, LineId, Position, Ranked};

impl Backlog {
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
        if self.waits_for_hardware && self.waits_for_hardware(state, state.job(id)?, StageIndex(0)).is_some()
        {
            return None;
        }
        let waiting = self.jobs.get_mut(&id)?;
        let is_in_line = |entry: &Option<Entry>| entry.is_some_and(|entry| entry.drafted < entry.ready);
        let job = waiting.entries.first().filter(|entry| is_in_line(entry)).and_then(|_| state.job(id))?;
        let ([Some(entry)], [stage]) = (&mut waiting.entries[..], &job.stages[..]) else { return None };
        let (line, ready) = (self.lines[entry.line.0 as usize].as_mut()?, job.ready_tasks(StageIndex(0)));
        let stays = ready > 0 && entry.position.turn == waiting.turn;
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
            false if self.habits.waits_for_input && self.habits.patience.applies_to(job, id.stage) => {
                Kind::Alone(id)
            }
            false if self.waits_for_hardware(state, job, id.stage).is_some() => Kind::Alone(id),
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
            let formed = was_in.map_or(now, |line| self.line(line).formed);
            self.open_line(Line {
                formed,
                ..Line::new(likeness, job.queue, &stage.spec.shape.demand, last_progress)
            })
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
        self.particular_lines += usize::from(line.likeness.has_preference);
        self.by_shape.insert((line.shape(), line.longest_run(), id));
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
        self.particular_lines -= usize::from(line.likeness.has_preference);
        self.vacant.push(id);
        self.by_shape.remove(&(line.shape(), line.longest_run(), id));
        for (amounts, amount) in self.demands.iter_mut().zip(line.demand) {
            if *amounts.entry(amount).and_modify(|lines| *lines -= 1).or_default() == 0 {
                amounts.remove(&amount);
            }
        }
    }
}
