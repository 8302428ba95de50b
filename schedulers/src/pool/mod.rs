//! Runs schedulers on threads against one cell. This is the only module that has a clock.

mod clock;
mod envoy;
mod overseer;

use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crossbeam::channel::{self, Receiver, RecvTimeoutError, Sender};
use ohm_cellstate::{
    Batch, Cell, News, Proposal, Receipt, SchedulerId, Span, StageId, State, ThreadId, Time, Version,
};
use parking_lot::{Mutex, MutexGuard};

pub use self::clock::Clock;
pub use self::envoy::{Envoy, Follower};
pub use self::overseer::{Overseer, PassReport};
use crate::{Explanation, Incidents, Scheduler, Seating, Update};

/// An idle thread catches up now and then. If it fell off the log, it would need a copy made with the cell locked.
const CHANGES_SLEPT_THROUGH: u64 = 4096;
/// A round that has taken longer is not about to end.
const QUICK_ROUND: Span = Span(5_000);
const LONGEST_SPIN: Duration = Duration::from_micros(100);

/// What the pool tells its owner.
pub trait Observer: Send + Sync {
    /// Called with the cell locked, so batches arrive in order. It must not wait.
    fn sealed(&self, _batch: &Arc<Batch>) {}

    /// Called before each round; it may wait, to keep commits from outrunning a disk.
    fn pace(&self) {}

    fn round_ended(&self, _round: &RoundReport<'_>) {}

    fn pass_ended(&self, _pass: &PassReport<'_>) {}
}

impl Observer for () {}

pub struct RoundReport<'a> {
    pub seating: &'a Seating,
    /// The thread's replica, just after the commit.
    pub state: &'a State,
    pub proposal: &'a Proposal,
    pub receipt: &'a Receipt,
    pub incidents: Incidents,
    pub busy: Span,
    pub timing: RoundTiming,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct RoundTiming {
    /// Until there was a proposal.
    pub deciding: Span,
    /// From then until it was committed, with the wait for the lock.
    pub committing: Span,
    /// How many changes the proposal had not seen by then.
    pub lag: u64,
}

type Answer = Box<dyn FnOnce(Option<Explanation>) + Send>;

enum Call {
    Wake,
    Explain(StageId, Answer),
    Stop,
}

struct Mailbox {
    scheduler: SchedulerId,
    calls: Sender<Call>,
    /// Since the thread last fetched from the log.
    news: News,
    fetched: Version,
    /// While it sleeps, whether freed room should wake it.
    sleeps: Option<bool>,
    /// When it was last woken, or fetched.
    stirred: Time,
}

struct Guarded {
    cell: Cell,
    /// With a gap where a worker has gone.
    mailboxes: Vec<Option<Mailbox>>,
}

impl Guarded {
    fn mailbox(&mut self, at: usize) -> &mut Mailbox {
        self.mailboxes[at].as_mut().expect("it lasts as long as its worker")
    }

    fn fetch<U>(&mut self, mailbox: usize, fetch: impl FnOnce(&Cell) -> U) -> U {
        let update = fetch(&self.cell);
        let (version, now, mailbox) = (self.cell.state().version(), self.cell.now(), self.mailbox(mailbox));
        (mailbox.fetched, mailbox.stirred) = (version, now);
        let oldest = self.mailboxes.iter().flatten().map(|mailbox| mailbox.fetched).min();
        self.cell.drop_changes_before(oldest.unwrap_or_default());
        update
    }
}

/// The cell behind its one lock.
pub struct SharedCell {
    guarded: Mutex<Guarded>,
    clock: Clock,
    observer: Arc<dyn Observer>,
}

impl SharedCell {
    pub fn new(cell: Cell, clock: Clock, observer: Arc<dyn Observer>) -> Arc<Self> {
        let shared = Self { guarded: Mutex::new(Guarded { cell, mailboxes: Vec::new() }), clock, observer };
        shared.publish(&mut shared.guarded.lock());
        Arc::new(shared)
    }

    pub fn clock(&self) -> Clock {
        self.clock
    }

    /// Runs `edit` as one critical section, logs what it changed, and wakes the threads that it concerns.
    pub fn edit<R>(&self, edit: impl FnOnce(&mut Cell) -> R) -> R {
        self.locked(|guarded| {
            guarded.cell.advance(self.clock.now());
            let result = edit(&mut guarded.cell);
            self.publish(guarded);
            result
        })
    }

    /// Whether some thread has just begun a round, and so may be about to commit.
    pub fn is_deciding(&self) -> bool {
        let now = self.clock.now();
        let is_near = |mailbox: &Mailbox| mailbox.sleeps.is_none() && now - mailbox.stirred < QUICK_ROUND;
        self.locked(|guarded| guarded.mailboxes.iter().flatten().any(is_near))
    }

    fn locked<R>(&self, section: impl FnOnce(&mut Guarded) -> R) -> R {
        /// A panic with the cell locked leaves it half changed. The log on disk is whole, so stopping is safe.
        struct AbortOnUnwind;
        impl Drop for AbortOnUnwind {
            fn drop(&mut self) {
                std::process::abort();
            }
        }
        let mut guarded = self.lock();
        let abort = AbortOnUnwind;
        let result = section(&mut guarded);
        std::mem::forget(abort);
        result
    }

    /// A critical section is about as short as putting a thread to sleep and waking it, so it pays to spin for one.
    fn lock(&self) -> MutexGuard<'_, Guarded> {
        let mut began = None;
        while self.guarded.is_locked() && began.get_or_insert_with(Instant::now).elapsed() < LONGEST_SPIN {
            std::hint::spin_loop();
        }
        self.guarded.lock()
    }

    fn publish(&self, guarded: &mut Guarded) {
        let (batch, news) = guarded.cell.seal();
        batch.iter().for_each(|batch| self.observer.sealed(batch));
        for mailbox in guarded.mailboxes.iter_mut().flatten() {
            mailbox.news.merge(news);
            let is_far_behind = guarded.cell.state().version().since(mailbox.fetched) > CHANGES_SLEPT_THROUGH;
            if mailbox
                .sleeps
                .take_if(|waits| is_far_behind || news.concerns(mailbox.scheduler, *waits))
                .is_some()
            {
                mailbox.stirred = guarded.cell.now();
                _ = mailbox.calls.send(Call::Wake);
            }
        }
    }
}

/// The first half of a round.
pub struct Decision {
    proposal: Proposal,
    began: Time,
    decided: Time,
}

/// What came of one round.
pub enum Step {
    /// It proposed something or has news, so another round should follow.
    Busy,
    /// Nothing can be done until it is woken.
    Idle,
}

/// One thread's link to the cell.
struct Post {
    shared: Arc<SharedCell>,
    mailbox: usize,
    calls: Receiver<Call>,
}

impl Post {
    /// The occupant is built in the critical section that opens its mailbox, so it misses no news.
    fn take<T>(
        shared: &Arc<SharedCell>,
        build: impl FnOnce(&Cell) -> T,
        id: fn(&T) -> SchedulerId,
    ) -> (T, Self) {
        let (sender, calls) = channel::unbounded();
        shared.locked(|guarded| {
            let occupant = build(&guarded.cell);
            guarded.mailboxes.push(Some(Mailbox {
                scheduler: id(&occupant),
                calls: sender,
                news: News::default(),
                fetched: guarded.cell.state().version(),
                sleeps: None,
                stirred: guarded.cell.now(),
            }));
            (occupant, Self { shared: shared.clone(), mailbox: guarded.mailboxes.len() - 1, calls })
        })
    }

    fn caller(&self) -> Sender<Call> {
        self.shared.locked(|guarded| guarded.mailbox(self.mailbox).calls.clone())
    }
}

impl Drop for Post {
    fn drop(&mut self) {
        let mailboxes = &mut self.shared.lock().mailboxes;
        mailboxes[self.mailbox] = None;
        while mailboxes.pop_if(|last| last.is_none()).is_some() {}
    }
}

/// A scheduler and its link to the cell: the body of one thread.
pub struct Worker {
    scheduler: Scheduler,
    post: Post,
    /// The cell may have changed since the last fetch in a way that matters.
    is_behind: bool,
}

impl Worker {
    pub fn new(shared: &Arc<SharedCell>, build: impl FnOnce(&Cell) -> Scheduler) -> Self {
        let (scheduler, post) = Post::take(shared, build, |scheduler| scheduler.seating().id.scheduler);
        Self { scheduler, post, is_behind: false }
    }

    pub fn state(&self) -> &State {
        self.scheduler.state()
    }

    /// Fetches the latest changes before the next round, as after a sleep.
    pub fn wake(&mut self) {
        self.is_behind = true;
    }

    /// When one that is idle would run again, if nothing more happened.
    pub fn wakes_at(&self) -> Time {
        let now = self.post.shared.clock.now();
        match self.post.calls.try_iter().count() {
            0 => self.scheduler.next_deadline(now).unwrap_or(Time::NEVER),
            _ => now,
        }
    }

    pub fn step(&mut self) -> Step {
        let decision = self.decide();
        self.commit(decision)
    }

    #[inline]
    pub fn decide(&mut self) -> Decision {
        let (shared, scheduler) = (&*self.post.shared, &mut self.scheduler);
        shared.observer.pace();
        let began = shared.clock.now();
        if std::mem::take(&mut self.is_behind) {
            let update = shared.locked(|guarded| {
                let mailbox = guarded.mailbox(self.post.mailbox);
                (mailbox.news, mailbox.sleeps) = (News::default(), None);
                guarded.fetch(self.post.mailbox, |cell| scheduler.fetch(cell))
            });
            scheduler.catch_up(update);
        }
        let proposal = scheduler.decide(began);
        Decision { proposal, began, decided: shared.clock.now() }
    }

    #[inline]
    pub fn commit(&mut self, Decision { proposal, began, decided }: Decision) -> Step {
        let (shared, scheduler) = (&*self.post.shared, &mut self.scheduler);
        let (receipt, lag, update, sleeps) = shared.locked(|guarded| {
            let lag = guarded.cell.state().version().since(proposal.seen);
            guarded.cell.advance(shared.clock.now());
            let receipt = guarded.cell.commit(&proposal);
            shared.publish(guarded);
            // Judged and marked under the lock, so room that is freed just now cannot go unnoticed.
            let mailbox = guarded.mailbox(self.post.mailbox);
            let has_news =
                std::mem::take(&mut mailbox.news).concerns(mailbox.scheduler, scheduler.is_waiting());
            let sleeps = proposal.transactions.is_empty() && !has_news;
            mailbox.sleeps = sleeps.then(|| scheduler.is_waiting());
            let update = (!sleeps).then(|| guarded.fetch(self.post.mailbox, |cell| scheduler.fetch(cell)));
            (receipt, lag, update, sleeps)
        });
        let timing = RoundTiming { deciding: decided - began, committing: shared.clock.now() - decided, lag };
        scheduler.catch_up(update.unwrap_or(Update::Batches(Vec::new())));
        let now = shared.clock.now();
        scheduler.hear(&proposal, &receipt, now);
        let incidents = scheduler.take_incidents();
        let (seating, state) = (scheduler.seating(), scheduler.state());
        shared.observer.round_ended(&RoundReport {
            seating,
            state,
            proposal: &proposal,
            receipt: &receipt,
            incidents,
            busy: now - began,
            timing,
        });
        self.is_behind = sleeps;
        if sleeps && !scheduler.has_news() { Step::Idle } else { Step::Busy }
    }

    fn run(mut self) {
        let mut questions: Vec<(StageId, Answer)> = Vec::new();
        loop {
            let step = self.step();
            let now = self.post.shared.clock.now();
            questions.drain(..).for_each(|(stage, answer)| answer(self.scheduler.explain(stage, now)));
            let first = match step {
                Step::Busy => Err(RecvTimeoutError::Timeout),
                Step::Idle => match self.scheduler.next_deadline(now) {
                    Some(due) => self.post.calls.recv_deadline(self.post.shared.clock.instant(due)),
                    None => self.post.calls.recv().map_err(Into::into),
                },
            };
            for call in first.into_iter().chain(self.post.calls.try_iter()) {
                match call {
                    Call::Wake => {}
                    Call::Explain(stage, answer) => {
                        self.is_behind = true;
                        questions.push((stage, answer));
                    }
                    Call::Stop => return,
                }
            }
        }
    }
}

/// The running scheduler threads. Dropping it stops them.
pub struct Pool {
    threads: Vec<(Seating, Sender<Call>, Option<JoinHandle<()>>)>,
}

impl Pool {
    pub fn start(shared: &Arc<SharedCell>, seatings: Vec<Seating>) -> std::io::Result<Self> {
        Self::start_workers(
            seatings.into_iter().map(|seating| Worker::new(shared, |cell| Scheduler::new(seating, cell))),
        )
    }

    pub fn start_workers(workers: impl IntoIterator<Item = Worker>) -> std::io::Result<Self> {
        let mut pool = Self { threads: Vec::new() };
        for worker in workers {
            let seating = worker.scheduler.seating().clone();
            let calls = worker.post.caller();
            let name = format!("{}-{}", seating.spec.name, seating.id.thread);
            let thread = std::thread::Builder::new().name(name).spawn(|| worker.run())?;
            pool.threads.push((seating, calls, Some(thread)));
        }
        Ok(pool)
    }

    /// Asks the thread that has the stage's job why it waits. It answers after its next round.
    pub fn explain(
        &self,
        scheduler: SchedulerId,
        stage: StageId,
        answer: impl FnOnce(Option<Explanation>) + Send + 'static,
    ) {
        let has_job =
            |seating: &Seating| seating.id == ThreadId::dealt(stage.job, scheduler, seating.spec.threads);
        match self.threads.iter().find(|(seating, ..)| has_job(seating)) {
            Some((_, calls, _)) => _ = calls.send(Call::Explain(stage, Box::new(answer))),
            None => answer(None),
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.threads.iter().for_each(|(_, calls, _)| _ = calls.send(Call::Stop));
        self.threads.iter_mut().filter_map(|(.., thread)| thread.take()).for_each(|thread| _ = thread.join());
    }
}
