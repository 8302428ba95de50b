//! One life of the server. Its threads are taken in turn, each for half of its loop, so they race as real ones do.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use ohm_cellstate::{Batch, Cell, Span, State, Time, TransactionResult};
use ohm_schedulers::pool::{Clock, Decision, Observer, RoundReport, SharedCell, Step, Worker};
use ohm_schedulers::speculation::Speculator;
use ohm_schedulers::{Scheduler, Seating};
use tokio::sync::mpsc::UnboundedReceiver;

use super::dice::Dice;
use super::wire::{Arrival, Wire};
use super::witness::{Sight, Witness};
use crate::config::Config;
use crate::protocol::{CellId, ToAgent, ToServer};
use crate::server::agent_news;
use crate::server::links::{Link, Outgoing};
use crate::server::metrics::Metrics;
use crate::server::recorder::{Group, Journal, Recorder, RecorderHandle};
use crate::store::{Durability, Store};

const HELLO_TIMEOUT: Span = Span::from_secs(60);

pub struct Host {
    pub recorder: Recorder,
    pub handle: RecorderHandle,
    /// The group that is being synced, and until when.
    syncing: Option<(Group, Time)>,
    shared: Arc<SharedCell>,
    threads: Vec<Thread>,
    speculator: Speculator,
    pass_at: Time,
    /// By wire.
    sockets: BTreeMap<usize, Socket>,
    config: Config,
    cell_id: CellId,
    witness: Witness,
}

struct Thread {
    worker: Worker,
    decision: Option<Decision>,
    is_idle: bool,
    due: Time,
}

struct Socket {
    link: Arc<Link>,
    outbox: UnboundedReceiver<Outgoing>,
    has_hello: bool,
    last_contact: Time,
}

struct Watched(Arc<Journal>, Witness);

impl Observer for Watched {
    fn sealed(&self, batch: &Arc<Batch>) {
        self.0.sealed(batch);
        self.1.note_batch(batch);
    }

    fn round_ended(&self, round: &RoundReport<'_>) {
        let (name, incidents) = (&round.seating.spec.name, round.incidents);
        assert_eq!(
            [incidents.panics, incidents.disagreements],
            [0; 2],
            "{name} panicked, or disagrees: {:?}",
            round.receipt
        );
        for verdict in &round.receipt.verdicts {
            match verdict.result {
                TransactionResult::Conflict => self.1.saw(Sight::Conflict),
                TransactionResult::Fallback => self.1.saw(Sight::Fallback),
                TransactionResult::Committed | TransactionResult::Refused => {}
            }
        }
    }
}

impl Host {
    pub fn start(dir: &Path, config: &Config, witness: &Witness, dice: &mut Dice) -> Self {
        let (mut store, state) = Store::open(dir, Durability::Scratch).unwrap();
        witness.check_recovered(&state, &store);
        store.shortest_folded_log = dice.pick(&[0, 10_000, usize::MAX]);
        let (mut cell, cell_id) = (Cell::open(state.clone(), dice.now()), store.cell_id);
        let seatings = config.lineup.install(&mut cell).unwrap();
        let (journal, batches) = Journal::new(Arc::new(Metrics::new(&seatings).unwrap()), None);
        let observer = Arc::new(Watched(journal.clone(), witness.clone()));
        let shared = SharedCell::new(cell, Clock::by_hand(dice.dial), observer);
        let (recorder, handle) =
            Recorder::new(shared.clone(), journal, batches, store, state, config).unwrap();
        witness.note_durable(recorder.stored().0);
        Self {
            threads: Self::seat(&shared, seatings),
            speculator: shared.edit(|cell| Speculator::new(config.lineup.speculation().clone(), cell)),
            recorder,
            handle,
            syncing: None,
            shared,
            pass_at: dice.now(),
            sockets: BTreeMap::new(),
            config: config.clone(),
            cell_id,
            witness: witness.clone(),
        }
    }

    fn seat(shared: &Arc<SharedCell>, seatings: Vec<Seating>) -> Vec<Thread> {
        let thread = |seating| Thread {
            worker: Worker::new(shared, |cell| Scheduler::new(seating, cell)),
            decision: None,
            is_idle: false,
            due: Time::default(),
        };
        seatings.into_iter().map(thread).collect()
    }

    pub fn reload(&mut self, config: &Config) {
        self.threads.clear();
        let seatings = self.shared.edit(|cell| config.lineup.install(cell)).unwrap();
        self.speculator.configure(config.lineup.speculation().clone());
        self.threads = Self::seat(&self.shared, seatings);
    }

    pub fn look<R>(&self, look: impl FnOnce(&State) -> R) -> R {
        self.shared.edit(|cell| look(cell.state()))
    }

    pub fn is_synced(&self) -> bool {
        self.syncing.is_none() && self.look(State::version) == self.recorder.stored().0.version()
    }

    pub fn accept(&mut self, id: usize, wire: &mut Wire, dice: &mut Dice) {
        let (link, outbox) = Link::new();
        self.sockets.insert(id, Socket { link, outbox, has_hello: false, last_contact: dice.now() });
        let (cell, terms) = (self.cell_id, self.config.terms);
        wire.down.send([ToAgent::Greeting { cell, terms, users: Default::default() }], dice);
    }

    /// The kernel says so to the agents, unless the machine has lost power.
    pub fn die(self, is_noticed: bool, wires: &mut [Wire], dice: &mut Dice) {
        for id in self.sockets.keys() {
            if is_noticed { wires[*id].down.close(dice) } else { wires[*id].down.sever() }
        }
    }

    fn gives_up_at(&self, socket: &Socket) -> Time {
        socket.last_contact + if socket.has_hello { self.config.terms.silence() } else { HELLO_TIMEOUT }
    }

    pub fn next_deadline(&mut self, wires: &[Wire]) -> Time {
        for thread in self.threads.iter_mut().filter(|thread| thread.is_idle) {
            thread.due = thread.due.min(thread.worker.wakes_at());
        }
        let recorder = self.syncing.as_ref().map_or_else(|| self.recorder.next_deadline(), |(_, end)| *end);
        let sockets =
            self.sockets.iter().map(|(id, own)| wires[*id].up.next_arrival().min(self.gives_up_at(own)));
        sockets
            .chain(self.threads.iter().map(|thread| thread.due))
            .fold(recorder.min(self.pass_at), Time::min)
    }

    /// Takes one step of each part that is due.
    pub fn step(&mut self, wires: &mut [Wire], dice: &mut Dice) {
        let now = dice.now();
        for id in Vec::from_iter(self.sockets.keys().copied()) {
            self.listen(id, &mut wires[id], dice);
        }
        match self.syncing.take_if(|(_, end)| *end <= now) {
            Some((group, _)) => {
                self.recorder.commit(group).unwrap();
                self.witness.note_durable(self.recorder.stored().0);
            }
            None if self.syncing.is_none() && self.recorder.next_deadline() <= now => {
                self.syncing = Some((self.recorder.gather().unwrap(), dice.soon()));
            }
            None => {}
        }
        for thread in self.threads.iter_mut().filter(|thread| thread.due <= now) {
            (thread.is_idle, thread.due) = (false, dice.soon());
            match thread.decision.take().map(|decision| thread.worker.commit(decision)) {
                None => thread.decision = Some(thread.worker.decide()),
                Some(Step::Idle) => (thread.is_idle, thread.due) = (true, Time::NEVER),
                Some(Step::Busy) => {}
            }
        }
        if self.pass_at <= now {
            self.pass_at = now + self.speculator.spec().interval;
            self.catch_up_speculator();
            let oversight = self.speculator.pass(now);
            self.shared.edit(|cell| cell.oversee(&oversight));
        }
        for id in Vec::from_iter(self.sockets.keys().copied()) {
            self.speak(id, &mut wires[id], dice);
        }
        self.look(|state| self.witness.check_cell(state));
    }

    fn catch_up_speculator(&mut self) {
        // An edit first does what has fallen due, and a replica starts only between batches.
        self.shared.edit(|_| ());
        let update = self.shared.edit(|cell| self.speculator.fetch(cell));
        self.speculator.catch_up(update);
    }

    fn listen(&mut self, id: usize, wire: &mut Wire, dice: &mut Dice) {
        let items = match wire.up.receive(dice, |item| !matches!(item, ToServer::Hello(_))) {
            Some(Arrival::Items(items)) => items,
            None if dice.now() < self.gives_up_at(&self.sockets[&id]) => return,
            None | Some(Arrival::Closed) => return self.hang_up(id, wire, dice),
        };
        let (socket, recorder) = (self.sockets.get_mut(&id).unwrap(), self.handle.clone());
        (socket.has_hello, socket.last_contact) = (true, dice.now());
        let link = socket.link.clone();
        for item in items {
            match item {
                ToServer::Hello(hello) => agent_news::hello(&recorder, &link, hello),
                ToServer::Heartbeat { sent, reading } => {
                    agent_news::heartbeat(&recorder, &link, sent, reading)
                }
                ToServer::Ended(results) => agent_news::results(&recorder, &link, results),
                ToServer::Candidates(attempts) => agent_news::candidates(&recorder, &link, attempts),
                ToServer::Samples(samples) => {
                    self.catch_up_speculator();
                    samples.iter().for_each(|sample| self.speculator.hear(&sample.signal));
                }
                ToServer::Accounts(_) | ToServer::Logs { .. } => unreachable!(),
            }
        }
    }

    fn speak(&mut self, id: usize, wire: &mut Wire, dice: &mut Dice) {
        while let Ok(outgoing) = self.sockets.get_mut(&id).unwrap().outbox.try_recv() {
            let Outgoing::Items(items) = outgoing else { return self.hang_up(id, wire, dice) };
            let is_last = items.iter().any(|item| matches!(item, ToAgent::Refused { .. }));
            wire.down.send(items, dice);
            if is_last {
                self.sockets.get_mut(&id).unwrap().outbox.close();
            }
        }
    }

    fn hang_up(&mut self, id: usize, wire: &mut Wire, dice: &mut Dice) {
        let Socket { link, last_contact, .. } = self.sockets.remove(&id).unwrap();
        wire.down.close(dice);
        agent_news::hang_up(&self.handle, link, last_contact);
    }
}
