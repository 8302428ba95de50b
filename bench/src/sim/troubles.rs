//! What befalls the simulated nodes: events, spells of being slow or down, and leases that run out.

use std::collections::BTreeMap;

use anyhow::Result;
use ohm_cellstate::{Amounts, Cell, Exit, Milli, NodeId, NodeSpec, Presence, QueueId, Span, Time};
use rand::RngExt;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;

use super::agenda::Agenda;
use super::arrivals::exponential;
use super::machines::Machines;
use super::usage::Level;
use super::{Plan, Stream};
use crate::scenario::{Action, Event};

/// A node is down if an event or any spell says so, and otherwise as slow as the slowest says.
#[derive(Default)]
struct Condition {
    has_failed: bool,
    speed: Option<Milli>,
    /// The speed of each that it is in, or none for one of being down.
    spells: Vec<Option<Milli>>,
    down_since: Time,
}

enum Trouble {
    Event(Event),
    /// The lease of a node that went down at this time has run out.
    Lost(NodeId, Time),
    Spell(Turn),
}

#[derive(Clone, Copy)]
struct Turn {
    node: NodeId,
    speed: Option<Milli>,
    begins: bool,
    /// The mean lengths of the spell and of the time between two.
    means: [Span; 2],
}

pub(super) struct Troubles {
    conditions: Vec<Condition>,
    planned: Agenda<Trouble>,
    /// These go on for ever, so they are no reason for a run to.
    recurring: Agenda<Trouble>,
    /// What the cell still counts of each node that is down, and the sum of that.
    phantoms: BTreeMap<NodeId, Level>,
    phantom: Level,
    rng: ChaCha8Rng,
    lost_after: Span,
}

impl Troubles {
    /// Also joins the nodes.
    pub fn new(plan: &Plan<'_>, seed: u64, machines: &mut Machines, cell: &mut Cell) -> Result<Self> {
        let mut troubles = Self {
            conditions: Vec::new(),
            planned: Agenda::new(),
            recurring: Agenda::new(),
            phantoms: BTreeMap::new(),
            phantom: Level::default(),
            rng: Stream::Spells.of(seed),
            lost_after: plan.scenario.terms.surely_stopped_after(),
        };
        plan.nodes.iter().try_for_each(|spec| troubles.join(spec.clone(), machines, cell))?;
        plan.events.iter().for_each(|event| troubles.planned.add(event.at, Trouble::Event(event.clone())));
        troubles.draw_spells(plan, machines, cell)?;
        Ok(troubles)
    }

    fn draw_spells(&mut self, plan: &Plan<'_>, machines: &mut Machines, cell: &mut Cell) -> Result<()> {
        let (spells, count) =
            (plan.scenario.spells.iter().filter(|spell| spell.share > 0.0), plan.nodes.len() as f64);
        let mut others: Vec<_> = (0..plan.nodes.len()).map(NodeId::from_index).collect();
        others.shuffle(&mut self.rng);
        for spell in spells.clone().filter(|spell| spell.lasts.is_none()) {
            for node in
                others.split_off(others.len().saturating_sub((spell.share * count).round().max(1.0) as usize))
            {
                self.conditions[node.index()].spells.push(spell.speed);
                self.bring_about(node, machines, cell)?;
            }
        }
        for (spell, lasts) in spells.filter_map(|spell| Some((spell, spell.lasts?))) {
            let share = (spell.share * count / others.len() as f64).min(1.0);
            let means = [lasts, lasts.times((1.0 - share) / share)];
            for node in others.iter().copied() {
                let is_in_one = self.rng.random_bool(share);
                let begins = if is_in_one { Span::ZERO } else { exponential(&mut self.rng, means[1]) };
                let turn = Turn { node, speed: spell.speed, begins: true, means };
                self.recurring.add(Time::default() + begins, Trouble::Spell(turn));
            }
        }
        Ok(())
    }

    pub fn next_planned(&self) -> Time {
        self.planned.next_due()
    }

    pub fn next_recurring(&self) -> Time {
        self.recurring.next_due()
    }

    /// What is in use on the nodes that are up, and what those have.
    pub fn level(&self, cell: &Cell) -> Level {
        let ledger = cell.state().room().ledger();
        Level::of(ledger.used(QueueId::ROOT), ledger.capacity()).plus(self.phantom, -1)
    }

    pub fn report(&mut self, machines: &mut Machines, cell: &mut Cell) -> Result<()> {
        let now = cell.now();
        while let Some(trouble) = self.planned.take_due(now).or_else(|| self.recurring.take_due(now)) {
            match trouble {
                Trouble::Event(event) => self.act(event, machines, cell)?,
                Trouble::Lost(node, since) => {
                    if self.phantoms.contains_key(&node) && self.conditions[node.index()].down_since == since
                    {
                        cell.lose(node);
                        self.recount(node, cell);
                    }
                }
                Trouble::Spell(turn) => {
                    let spells = &mut self.conditions[turn.node.index()].spells;
                    match spells.iter().position(|speed| *speed == turn.speed).filter(|_| !turn.begins) {
                        Some(at) => _ = spells.swap_remove(at),
                        None => spells.push(turn.speed),
                    }
                    self.bring_about(turn.node, machines, cell)?;
                    // With no time between spells, this one never ends.
                    if turn.means[1] > Span::ZERO {
                        let lasts = exponential(&mut self.rng, turn.means[usize::from(!turn.begins)]);
                        self.recurring
                            .add(now + lasts, Trouble::Spell(Turn { begins: !turn.begins, ..turn }));
                    }
                }
            }
        }
        Ok(())
    }

    fn act(
        &mut self,
        Event { node, action, .. }: Event,
        machines: &mut Machines,
        cell: &mut Cell,
    ) -> Result<()> {
        if let Action::Join(spec) = action {
            return self.join(*spec, machines, cell);
        }
        // A trace may remove a machine that it never described.
        let Some(node) = cell.find_node(&node) else { return Ok(()) };
        let condition = &mut self.conditions[node.index()];
        match action {
            Action::Down => condition.has_failed = true,
            Action::Up | Action::Join(_) => condition.has_failed = false,
            Action::Speed(speed) => condition.speed = Some(speed),
            Action::Cordon => cell.cordon(node),
            Action::Drain => cell.drain(node, false),
            Action::Resume => cell.resume(node),
        }
        self.bring_about(node, machines, cell)
    }

    fn join(&mut self, spec: NodeSpec, machines: &mut Machines, cell: &mut Cell) -> Result<()> {
        let node = cell.join(spec)?;
        if node.index() == self.conditions.len() {
            self.conditions.push(Condition::default());
            machines.add(&cell.state().room().node(node).spec);
        }
        self.conditions[node.index()].has_failed = false;
        self.bring_about(node, machines, cell)
    }

    /// Makes the machine and the cell agree with the node's condition.
    fn bring_about(&mut self, node: NodeId, machines: &mut Machines, cell: &mut Cell) -> Result<()> {
        let (condition, described) = (&mut self.conditions[node.index()], cell.state().room().node(node));
        let speed = condition.spells.iter().flatten().copied().chain(condition.speed).min();
        machines.set_speed(node, speed.unwrap_or(described.spec.speeds.cpu), cell);
        let (is_down, was_down) =
            (condition.has_failed || condition.spells.contains(&None), self.phantoms.contains_key(&node));
        if is_down {
            if !was_down {
                condition.down_since = cell.now();
                machines.halt(node, cell);
                let agenda = if cell.state().attempts_on(node).len() > 0 {
                    &mut self.planned
                } else {
                    &mut self.recurring
                };
                agenda.add(cell.now() + self.lost_after, Trouble::Lost(node, cell.now()));
            }
            cell.disconnect(node);
        } else if was_down {
            cell.join((*described.spec).clone())?;
            // It says that it knows nothing of what ran on it before it went down.
            let gone: Vec<_> = cell.state().attempts_on(node).map(|attempt| attempt.id).collect();
            gone.into_iter().for_each(|attempt| cell.end(attempt, Exit::Lost.into()));
        }
        self.recount(node, cell);
        Ok(())
    }

    fn recount(&mut self, node: NodeId, cell: &Cell) {
        let (room, before) = (cell.state().room(), self.phantoms.remove(&node));
        self.phantom = self.phantom.plus(before.unwrap_or_default(), -1);
        let described = room.node(node);
        if described.status.presence != Presence::Connected {
            let mut used = Amounts::default();
            cell.state()
                .attempts_on(node)
                .for_each(|attempt| used.add(&room.shape(attempt.charge.shape).demand, 1));
            let level = Level::of(&used, &described.spec.capacity.times(described.status.is_member().into()));
            self.phantoms.insert(node, level);
            self.phantom = self.phantom.plus(level, 1);
        }
    }
}
