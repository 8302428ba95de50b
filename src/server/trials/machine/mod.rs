//! A node: an agent that relays, and a keeper that outlives it.

mod keeper;

use ohm_cellstate::{Load, NodeSpec, Span, Terms, Time};

use self::keeper::Keeper;
use super::dice::Dice;
use super::host::Host;
use super::wire::{Arrival, Wire};
use super::witness::Witness;
use crate::protocol::{Hello, Reading, ToAgent, ToServer};

const JOIN_TIMEOUT: Span = Span::from_secs(60);

pub struct Machine {
    number: usize,
    pub spec: NodeSpec,
    pub keeper: Keeper,
    /// The agent does nothing until then: it is dead or frozen.
    pub resumes: Time,
    /// No new connection is made until then.
    pub cut_off_until: Time,
    process: u64,
    session: Option<Session>,
    connect_at: Time,
}

struct Session {
    wire: usize,
    give_up_at: Time,
    /// Once it has said hello.
    joined: Option<Joined>,
}

struct Joined {
    terms: Terms,
    hello_sent: Time,
    beat_at: Time,
}

impl Machine {
    pub fn new(number: usize, spec: NodeSpec, witness: &Witness) -> Self {
        let (resumes, cut_off_until, process, session, connect_at) = Default::default();
        let keeper = Keeper::new(number, spec.capacity.memory, witness.clone());
        Self { number, spec, keeper, resumes, cut_off_until, process, session, connect_at }
    }

    pub fn wire(&self) -> Option<usize> {
        self.session.as_ref().map(|session| session.wire)
    }

    /// As when a router resets the connection: the server may hear nothing of it.
    pub fn hang_up(&mut self, wires: &mut [Wire], dice: &mut Dice) {
        self.session.take().into_iter().for_each(|session| wires[session.wire].up.close(dice));
        self.connect_at = dice.now() + dice.span(12.0, 1000.0);
    }

    pub fn restart_agent(&mut self, at: Time, wires: &mut [Wire], dice: &mut Dice) {
        self.hang_up(wires, dice);
        (self.process, self.resumes) = (self.process + 1, self.resumes.max(at));
    }

    pub fn next_deadline(&self, wires: &[Wire]) -> Time {
        let agent = self.session.as_ref().map_or(self.connect_at.max(self.cut_off_until), |session| {
            let beat_at = session.joined.as_ref().map_or(Time::NEVER, |joined| joined.beat_at);
            let reports = if session.joined.is_some() { self.keeper.reports_at() } else { Time::NEVER };
            wires[session.wire].down.next_arrival().min(session.give_up_at).min(beat_at).min(reports)
        });
        self.keeper.next_deadline().min(agent.max(self.resumes))
    }

    pub fn step(&mut self, host: Option<&mut Host>, wires: &mut Vec<Wire>, dice: &mut Dice) {
        let now = dice.now();
        self.keeper.attend(dice);
        if now < self.resumes {
        } else if let Some(wire) = self.wire() {
            if !self.relay(&mut wires[wire], dice) {
                self.hang_up(wires, dice);
            }
        } else if self.connect_at.max(self.cut_off_until) <= now {
            let Some(host) = host else { return self.hang_up(wires, dice) };
            let id = wires.len();
            wires.push(Wire::new(self.number));
            host.accept(id, &mut wires[id], dice);
            self.session = Some(Session { wire: id, give_up_at: now + JOIN_TIMEOUT, joined: None });
        }
    }

    /// Says whether the connection is still of use.
    fn relay(&mut self, wire: &mut Wire, dice: &mut Dice) -> bool {
        let (now, keeper, session) = (dice.now(), &mut self.keeper, self.session.as_mut().unwrap());
        let items = match wire.down.receive(dice, |item| !matches!(item, ToAgent::Greeting { .. })) {
            Some(Arrival::Items(items)) => items,
            None if now < session.give_up_at => Vec::new(),
            None | Some(Arrival::Closed) => return false,
        };
        for item in items {
            session.give_up_at =
                now + session.joined.as_ref().map_or(JOIN_TIMEOUT, |own| own.terms.silence());
            match (item, &session.joined) {
                (ToAgent::Greeting { terms, .. }, None) => {
                    let (nodes, inventory) = (vec![self.spec.clone()], keeper.attach(terms.kill_grace));
                    let hello =
                        Hello { process: self.process, nodes, accounts: Default::default(), inventory };
                    wire.up.send([ToServer::Hello(hello)], dice);
                    // As if the connection were reset now, with the hello still on its way.
                    if dice.mishap(5) {
                        wire.up.stalled_until = wire.up.stalled_until.max(now + dice.span(1000.0, 30_000.0));
                        return false;
                    }
                    session.joined = Some(Joined { terms, hello_sent: now, beat_at: now });
                }
                (ToAgent::Welcome, Some(own)) => keeper.renew(own.hello_sent + own.terms.lease, dice),
                (ToAgent::Heard { sent }, Some(own)) => keeper.renew(sent + own.terms.lease, dice),
                (ToAgent::Order(order), Some(_)) => keeper.obey(order, dice),
                (ToAgent::Refused { is_final: false, .. }, _) => return false,
                (item, _) => panic!("{} was sent {item:?}", self.spec.name),
            }
        }
        if let Some(joined) = &mut session.joined {
            let mut reports = keeper.take_reports(now);
            if joined.beat_at <= now {
                joined.beat_at = now + joined.terms.heartbeat_every();
                let reading = Reading { load_average: 0.0, load: Load([0.0; 4]) };
                reports.push(ToServer::Heartbeat { sent: now, reading });
            }
            if !reports.is_empty() {
                wire.up.send(reports, dice);
            }
        }
        true
    }
}
