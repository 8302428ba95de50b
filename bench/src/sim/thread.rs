//! A scheduler thread in virtual time. It decides at once, and its proposal reaches the cell a think time later.

use ohm_cellstate::{Cell, JobId, News, Proposal, Receipt, Span, Time, Version};
use ohm_schedulers::Scheduler;
use rustc_hash::FxHashSet;

use super::Plan;
use super::jobs::Jobs;
use super::tally::Tally;

pub(super) struct Thread {
    pub scheduler: Scheduler,
    /// Since it last caught up.
    pub news: News,
    /// Its last round has left it something to do.
    pub has_more: bool,
    /// A proposal, and when it is committed.
    thought: Option<(Proposal, Time)>,
    /// When it runs a round even if nothing happens.
    alarm: Time,
    /// The jobs that it had thought about when it last left standing claims.
    known: FxHashSet<JobId>,
}

impl Thread {
    pub fn new(scheduler: Scheduler) -> Self {
        let (news, thought, known) = Default::default();
        Self { scheduler, news, has_more: false, thought, alarm: Time::NEVER, known }
    }

    pub fn is_thinking(&self) -> bool {
        self.thought.is_some()
    }

    pub fn is_asleep(&self) -> bool {
        !self.is_thinking() && !self.has_more && !self.has_news()
    }

    pub fn commits_at(&self) -> Time {
        self.thought.as_ref().map_or(Time::NEVER, |(_, due)| *due)
    }

    pub fn alarm(&self) -> Time {
        if self.is_thinking() { Time::NEVER } else { self.alarm }
    }

    pub fn version(&self) -> Version {
        self.scheduler.state().version()
    }

    #[inline]
    pub fn wants_round(&self, now: Time) -> bool {
        !self.is_thinking() && (self.has_more || self.alarm <= now || self.has_news())
    }

    #[inline]
    fn has_news(&self) -> bool {
        self.news.concerns(self.scheduler.seating().id.scheduler, self.scheduler.is_waiting())
    }

    pub fn catch_up(&mut self, cell: &Cell) {
        self.news = News::default();
        self.scheduler.catch_up_with(cell);
    }

    /// Passes up a round in which it would have nothing to place.
    pub fn rest(&mut self) {
        (self.has_more, self.alarm) = (false, Time::NEVER);
    }

    /// A job costs think time in each round that claims nodes for it, and in one that takes it up for a standing claim.
    pub fn decide(
        &mut self,
        cell: &Cell,
        delay: Span,
        plan: &Plan<'_>,
        jobs: &mut Jobs<'_>,
        tally: &mut Tally,
    ) {
        let now = cell.now();
        self.catch_up(cell);
        let proposal = self.scheduler.decide(now);
        let claimed = proposal.transactions.iter().filter(|made| !made.claims.is_empty());
        let claimed = claimed.map(|made| (made.job, made.claims.len() as i64));
        // Where the cell has room there are no standing claims, and nothing to keep track of.
        let mut named: FxHashSet<_> =
            claimed.clone().map(|(job, _)| job).filter(|_| !proposal.standing.is_empty()).collect();
        let standing = proposal.standing.iter().map(|claim| (claim.stage.job, i64::from(claim.tasks)));
        let unknown = standing.filter(|(job, _)| named.insert(*job) && !self.known.contains(job));
        let mut commits = now + delay;
        for (id, tasks) in claimed.chain(unknown) {
            let Some(job) = jobs.get_mut(id) else { continue };
            let (think, _) = plan.think_times[job.scheduler.index()];
            let took = think.job + Span(think.task.0.saturating_mul(tasks));
            tally.note_decision(job, now + delay, commits, took);
            commits = commits + took;
        }
        self.known = named;
        self.thought = Some((proposal, commits));
    }

    pub fn take_proposal(&mut self) -> Option<Proposal> {
        self.thought.take().map(|(proposal, _)| proposal)
    }

    /// As a thread of the server does, it goes on while it proposes something or has news, and otherwise sleeps.
    pub fn hear(&mut self, proposal: &Proposal, receipt: &Receipt, cell: &Cell) {
        self.has_more = !proposal.transactions.is_empty() || self.has_news();
        if self.has_more {
            self.catch_up(cell);
        }
        self.scheduler.hear(proposal, receipt, cell.now());
        self.has_more |= self.scheduler.has_news();
        self.alarm = if self.has_more { None } else { self.scheduler.next_deadline(cell.now()) }
            .unwrap_or(Time::NEVER);
    }
}
