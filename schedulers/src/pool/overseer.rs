//! The thread of the speculation scheduler. It locks the cell only to fetch changes and to commit.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread::JoinHandle;

use crossbeam::channel::{self, Receiver, Sender, select_biased};
use ohm_cellstate::{JobId, Oversight, Receipt, Signal, Span, State, Time};

use super::{Call, Post, RoundTiming, SharedCell};
use crate::speculation::{SpeculationSpec, Speculator, Straggler};
use crate::{Incidents, Update};

pub struct PassReport<'a> {
    /// The thread's replica, from before the commit.
    pub state: &'a State,
    pub oversight: &'a Oversight,
    pub receipt: &'a Receipt,
    pub incidents: Incidents,
    pub busy: Span,
    pub timing: RoundTiming,
}

enum Message {
    Signals(Vec<Signal>),
    Configure(SpeculationSpec),
    Stragglers(JobId, Box<dyn FnOnce(Vec<Straggler>) + Send>),
}

/// Dropping it stops the thread.
pub struct Overseer {
    calls: Sender<Call>,
    messages: Sender<Message>,
    thread: Option<JoinHandle<()>>,
}

impl Overseer {
    pub fn start(shared: &Arc<SharedCell>, spec: SpeculationSpec) -> std::io::Result<Self> {
        let (speculator, post) =
            Post::take(shared, |cell| Speculator::new(spec, cell), |own| own.id().scheduler);
        let (calls, (messages, inbox)) = (post.caller(), channel::unbounded());
        let body =
            Body { speculator, post, signals: Vec::new(), incidents: Incidents::default(), is_new: true };
        let thread =
            std::thread::Builder::new().name("speculation".into()).spawn(move || body.run(&inbox))?;
        Ok(Self { calls, messages, thread: Some(thread) })
    }

    /// What it has learnt of tasks and nodes is kept.
    pub fn configure(&self, spec: SpeculationSpec) {
        _ = self.messages.send(Message::Configure(spec));
    }

    /// They are used in the next pass.
    pub fn hear(&self, signals: Vec<Signal>) {
        _ = self.messages.send(Message::Signals(signals));
    }

    /// Asks which of a job's tasks straggle and have no backup.
    pub fn stragglers(&self, job: JobId, answer: impl FnOnce(Vec<Straggler>) + Send + 'static) {
        _ = self.messages.send(Message::Stragglers(job, Box::new(answer)));
    }
}

impl Drop for Overseer {
    fn drop(&mut self) {
        _ = self.calls.send(Call::Stop);
        _ = self.thread.take().map(JoinHandle::join);
    }
}

struct Body {
    speculator: Speculator,
    post: Post,
    signals: Vec<Signal>,
    incidents: Incidents,
    /// It has not looked at the cell, so it may have missed the news that would wake it.
    is_new: bool,
}

impl Body {
    fn run(mut self, inbox: &Receiver<Message>) {
        let (clock, mut due) = (self.post.shared.clock, Time::default());
        self.catch_up();
        loop {
            let is_awake = self.speculator.state().is_some();
            let alarm = if is_awake { channel::at(clock.instant(due)) } else { channel::never() };
            select_biased! {
                recv(self.post.calls) -> call => match call {
                    Ok(Call::Stop) | Err(_) => return,
                    Ok(_) => self.catch_up(),
                },
                recv(alarm) -> _ => {
                    due = clock.now() + self.speculator.spec().interval;
                    self.pass();
                },
                recv(inbox) -> message => match message {
                    Ok(Message::Signals(signals)) if is_awake => self.signals.extend(signals),
                    Ok(Message::Signals(_)) => {}
                    Ok(Message::Configure(spec)) => {
                        self.speculator.configure(spec);
                        (self.is_new, due) = (true, clock.now());
                        self.catch_up();
                    }
                    Ok(Message::Stragglers(job, answer)) => answer(self.speculator.stragglers(job)),
                    Err(_) => return,
                },
            }
        }
    }

    fn catch_up(&mut self) {
        let (Post { shared, mailbox, .. }, speculator) = (&self.post, &self.speculator);
        let is_new = std::mem::take(&mut self.is_new);
        let update = shared.locked(|guarded| {
            let own = guarded.mailbox(*mailbox);
            let has_work =
                std::mem::take(&mut own.news).concerns(own.scheduler, false) && speculator.spec().enabled;
            own.sleeps = Some(false);
            guarded.fetch(*mailbox, |cell| {
                (has_work || speculator.state().is_some() || is_new && speculator.is_needed(cell.state()))
                    .then(|| speculator.fetch(cell))
            })
        });
        let has_fallen_behind = matches!(update, Some(Update::Copy(..))) && speculator.state().is_some();
        self.incidents.resyncs += u64::from(has_fallen_behind);
        update.into_iter().for_each(|update| self.speculator.catch_up(update));
    }

    fn pass(&mut self) {
        let shared = self.post.shared.clone();
        shared.observer.pace();
        let began = shared.clock.now();
        self.catch_up();
        let Self { speculator, signals, incidents, .. } = self;
        let decide = || {
            signals.drain(..).for_each(|signal| speculator.hear(&signal));
            speculator.pass(began)
        };
        let Ok(oversight) = catch_unwind(AssertUnwindSafe(decide)) else {
            incidents.panics += 1;
            *speculator = shared.locked(|guarded| Speculator::new(speculator.spec().clone(), &guarded.cell));
            self.is_new = true;
            return self.catch_up();
        };
        let decided = shared.clock.now();
        let (lag, receipt) = if oversight.is_empty() {
            Default::default()
        } else {
            shared.edit(|cell| {
                (cell.state().version().since(oversight.proposal.seen), cell.oversee(&oversight))
            })
        };
        let timing = RoundTiming { deciding: decided - began, committing: shared.clock.now() - decided, lag };
        if let Some(state) = speculator.state() {
            let (incidents, busy) = (std::mem::take(incidents), shared.clock.now() - began);
            shared.observer.pass_ended(&PassReport {
                state,
                oversight: &oversight,
                receipt: &receipt,
                incidents,
                busy,
                timing,
            });
        }
    }
}
