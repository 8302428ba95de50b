//! Schedulers that are processes of their own. Each has a thread here, which keeps its replica and commits for it.

mod changes;
pub mod contract;
mod draft;
mod holds;
mod presence;
mod thread;
mod view;

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread::JoinHandle;

use anyhow::Result;
use crossbeam::channel::{self, Receiver, Sender};
use ohm_cellstate::{Name, Rejected, SchedulerId, StageId, Version};
use ohm_schedulers::pool::{Envoy, SharedCell};
use ohm_schedulers::{Explanation, Seating};
use parking_lot::Mutex;
use prometheus::core::{Collector, Desc};
use prometheus::proto::MetricFamily;
use prometheus::{IntGaugeVec, Opts};
use tokio::sync::oneshot;

use self::contract::{CellView, Proposal, Receipt};
use self::presence::Presence;
use self::thread::{Body, Message};

/// The outside schedulers of the present configuration.
#[derive(Clone)]
pub struct Outsiders {
    seats: Arc<Mutex<BTreeMap<Name, Seat>>>,
    connected: IntGaugeVec,
}

/// It outlasts a reload, so that calls only wait for the next thread.
struct Seat {
    id: SchedulerId,
    line: Line,
    inbox: Receiver<Message>,
}

/// The way to one outside scheduler's thread.
#[derive(Clone)]
pub struct Line {
    messages: Sender<Message>,
    pub presence: Presence,
}

/// Dropping it stops them.
pub struct Threads {
    stop: Option<Sender<Infallible>>,
    threads: Vec<JoinHandle<()>>,
}

impl Outsiders {
    pub fn new() -> prometheus::Result<Self> {
        let help = "Whether the process of an outside scheduler is connected.";
        let connected = IntGaugeVec::new(Opts::new("ohm_scheduler_connected", help), &["scheduler"])?;
        Ok(Self { seats: Arc::default(), connected })
    }

    /// Starts a thread for each of these, and forgets any other.
    pub fn seat(&self, shared: &Arc<SharedCell>, seatings: Vec<Seating>) -> Result<Threads> {
        let (stop, stopped) = channel::bounded(0);
        let (mut seats, mut running) = (self.seats.lock(), Threads { stop: Some(stop), threads: Vec::new() });
        seats.retain(|name, _| seatings.iter().any(|seating| seating.spec.name == *name));
        for seating in seatings {
            let (name, id) = (seating.spec.name.clone(), seating.id.scheduler);
            let seat = seats.entry(name.clone()).or_insert_with(|| {
                let (messages, inbox) = channel::unbounded();
                Seat { id, line: Line { messages, presence: Presence::default() }, inbox }
            });
            let (inbox, presence) = (seat.inbox.clone(), seat.line.presence.clone());
            let (shared, stopped) = (shared.clone(), stopped.clone());
            let run = move || {
                Body::new(Envoy::new(&shared, seating.clone()), presence.clone()).run(&inbox, &stopped)
            };
            // A thread keeps nothing that is not in the cell, so a panic costs only the call that caused it.
            let run_on = move || while catch_unwind(AssertUnwindSafe(&run)).is_err() {};
            running.threads.push(std::thread::Builder::new().name(name.to_string()).spawn(run_on)?);
        }
        Ok(running)
    }

    pub fn line(&self, name: &str) -> Option<Line> {
        self.seats.lock().get(name).map(|seat| seat.line.clone())
    }

    pub fn line_of(&self, scheduler: SchedulerId) -> Option<Line> {
        self.seats.lock().values().find(|seat| seat.id == scheduler).map(|seat| seat.line.clone())
    }
}

impl Collector for Outsiders {
    fn desc(&self) -> Vec<&Desc> {
        self.connected.desc()
    }

    fn collect(&self) -> Vec<MetricFamily> {
        let seats = self.seats.lock();
        self.connected.reset();
        for (name, seat) in seats.iter() {
            self.connected.with_label_values(&[&**name]).set(seat.line.presence.is_connected().into());
        }
        self.connected.collect()
    }
}

impl Line {
    /// Until the scheduler has a reason to read what came after the version.
    pub async fn watch(&self, since: Version) {
        _ = self.ask(|watcher| Message::Watch(since, watcher)).await;
    }

    pub async fn read(&self, since: Option<Version>) -> Result<CellView, Rejected> {
        self.ask(|answer| Message::Read(since, answer)).await
    }

    pub async fn propose(&self, proposal: Proposal) -> Result<Receipt, Rejected> {
        self.ask(|answer| Message::Propose(proposal, answer)).await?
    }

    pub fn explain(&self, stage: StageId, answer: impl FnOnce(Option<Explanation>) + Send + 'static) {
        _ = self.messages.send(Message::Explain(stage, Box::new(answer)));
    }

    async fn ask<T>(&self, message: impl FnOnce(oneshot::Sender<T>) -> Message) -> Result<T, Rejected> {
        let (sender, receiver) = oneshot::channel();
        _ = self.messages.send(message(sender));
        receiver
            .await
            .map_err(|_| Rejected::Conflict("the scheduler's thread has stopped; read the cell again".into()))
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.stop = None;
        self.threads.drain(..).for_each(|thread| _ = thread.join());
    }
}
