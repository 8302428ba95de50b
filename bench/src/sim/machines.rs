//! The simulated nodes: how fast each truly is, what befalls it, and when the tasks on it end.

use anyhow::Result;
use ohm_cellstate::{
    AttemptId, Bytes, Cell, Exit, Milli, Name, NodeId, NodeSpec, Presence, Profile, Span, Speeds, Time,
};
use rand::RngExt;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::agenda::Agenda;
use super::arrivals::exponential;
use super::{Plan, Stream};
use crate::scenario::{Action, Event};

/// Bytes a second, for input that is not on the node.
const WITHIN_RACK: f64 = 100e6;
const ACROSS_RACKS: f64 = 25e6;
/// How much of a task's time goes to the resource of its profile, and to each of the other two.
const HEAVY: f64 = 0.6;
const LIGHT: f64 = 0.2;

/// Nodes that name no rack are all in one.
pub(super) type Rack = u32;

struct Machine {
    /// The time that it takes over each resource, as a multiple of a standard node's.
    slowness: [f64; 3],
    rack: Rack,
    down_since: Option<Time>,
}

/// What a task has to do, wherever it runs.
#[derive(Clone, Copy)]
pub(super) struct Task {
    pub duration: Option<Span>,
    pub profile: Option<Profile>,
    pub transfer: Span,
    pub time_limit: Option<Span>,
}

#[derive(Clone, Copy)]
struct Running {
    attempt: AttemptId,
    profile: Option<Profile>,
    finishes: Time,
    times_out: Time,
}

impl Running {
    const NONE: Self =
        Self { attempt: AttemptId(0), profile: None, finishes: Time::NEVER, times_out: Time::NEVER };

    fn ends(&self) -> Time {
        self.finishes.min(self.times_out)
    }
}

enum Planned {
    Event(Event),
    /// The lease of a node that went down at this time has run out.
    Lost(NodeId, Time),
}

struct SpellTurn {
    node: NodeId,
    speed: Option<Milli>,
    begins: bool,
    /// The mean lengths of the spell and of the time between two.
    means: [Span; 2],
}

pub(super) struct Machines {
    machines: Vec<Machine>,
    racks: FxHashMap<Option<Name>, Rack>,
    /// By the attempt's slot.
    running: Vec<Running>,
    /// An entry counts only while its attempt still ends at that time.
    ends: Agenda<SmallVec<[AttemptId; 1]>>,
    /// The latest attempts to start, while they all end together. Most of a job's do, and share one entry.
    ending_together: (Time, Vec<AttemptId>),
    planned: Agenda<Planned>,
    spells: Agenda<SpellTurn>,
    rng: ChaCha8Rng,
    lost_after: Span,
}

pub(super) fn transfer_time(within_rack: Bytes, across_racks: Bytes) -> Span {
    Span::from_secs_f64(within_rack.0 as f64 / WITHIN_RACK + across_racks.0 as f64 / ACROSS_RACKS)
}

fn slowness(Speeds { cpu, disk, network }: Speeds) -> [f64; 3] {
    [cpu, disk, network].map(|speed| 1.0 / speed.as_f64())
}

impl Machine {
    #[inline]
    fn slowness_for(&self, profile: Option<Profile>) -> f64 {
        let Some(profile) = profile else { return self.slowness[0] };
        LIGHT * self.slowness.iter().sum::<f64>() + (HEAVY - LIGHT) * self.slowness[profile as usize]
    }
}

impl Machines {
    pub fn new(plan: &Plan<'_>, seed: u64, cell: &mut Cell) -> Result<Self> {
        let mut machines = Self {
            machines: Vec::new(),
            racks: FxHashMap::default(),
            running: Vec::new(),
            ends: Agenda::new(),
            ending_together: Default::default(),
            planned: Agenda::new(),
            spells: Agenda::new(),
            rng: Stream::Spells.of(seed),
            lost_after: plan.scenario.terms.surely_stopped_after(),
        };
        plan.nodes.iter().try_for_each(|spec| machines.join(spec.clone(), cell))?;
        plan.events.iter().for_each(|event| machines.planned.add(event.at, Planned::Event(event.clone())));
        machines.draw_spells(plan, cell)?;
        Ok(machines)
    }

    fn draw_spells(&mut self, plan: &Plan<'_>, cell: &mut Cell) -> Result<()> {
        let (spells, count) = (&plan.scenario.spells, plan.nodes.len() as f64);
        let mut others: Vec<_> = (0..plan.nodes.len()).map(NodeId::from_index).collect();
        others.shuffle(&mut self.rng);
        for spell in spells.iter().filter(|spell| spell.lasts.is_none()) {
            for node in others.split_off(others.len().saturating_sub((spell.share * count).round() as usize))
            {
                self.act(node, spell.speed.map_or(Action::Down, Action::Speed), cell)?;
            }
        }
        for (spell, lasts) in spells.iter().filter_map(|spell| Some((spell, spell.lasts?))) {
            let share = (spell.share * count / others.len() as f64).min(1.0);
            let means = [lasts, lasts.times((1.0 - share) / share)];
            for node in others.iter().copied().filter(|_| share > 0.0) {
                let is_in_one = self.rng.random_bool(share);
                let begins = if is_in_one { Span::ZERO } else { exponential(&mut self.rng, means[1]) };
                self.spells.add(
                    Time::default() + begins,
                    SpellTurn { node, speed: spell.speed, begins: true, means },
                );
            }
        }
        Ok(())
    }

    pub fn rack(&self, node: NodeId) -> Rack {
        self.machines[node.index()].rack
    }

    /// When a task next ends, or a node's event is due.
    pub fn next_due(&mut self) -> Time {
        while let Some((due, attempts)) = self.ends.peek()
            && !attempts.iter().any(|attempt| self.ends_at(*attempt, due))
        {
            self.ends.take_due(due);
        }
        self.ends.next_due().min(self.planned.next_due())
    }

    pub fn next_spell(&self) -> Time {
        self.spells.next_due()
    }

    #[inline]
    fn ends_at(&self, attempt: AttemptId, time: Time) -> bool {
        let running = &self.running[attempt.slot()];
        running.attempt == attempt && running.ends() == time
    }

    /// Follow any number of these with [`Machines::note_ends`].
    #[inline]
    pub fn start(&mut self, attempt: AttemptId, node: NodeId, task: Task, now: Time) {
        let slowness = self.machines[node.index()].slowness_for(task.profile);
        let at_speed = |duration: Span| if slowness == 1.0 { duration } else { duration.times(slowness) };
        let finishes = task.duration.map_or(Time::NEVER, |duration| now + at_speed(duration) + task.transfer);
        let times_out = task.time_limit.map_or(Time::NEVER, |limit| now + limit);
        if attempt.slot() >= self.running.len() {
            self.running.resize(attempt.slot() + 1, Running::NONE);
        }
        self.set(Running { attempt, profile: task.profile, finishes, times_out });
    }

    #[inline]
    fn set(&mut self, running: Running) {
        self.running[running.attempt.slot()] = running;
        if running.ends() != self.ending_together.0 {
            self.note_ends();
            self.ending_together.0 = running.ends();
        }
        self.ending_together.1.push(running.attempt);
    }

    pub fn note_ends(&mut self) {
        let (ends, attempts) = &mut self.ending_together;
        if !attempts.is_empty() && *ends != Time::NEVER {
            self.ends.add(*ends, SmallVec::from_slice(attempts));
        }
        attempts.clear();
    }

    /// A task obeys at once, unless its node is down and does not hear.
    pub fn stop(&mut self, attempt: AttemptId, cell: &mut Cell) {
        if self.running[attempt.slot()].attempt == attempt {
            self.running[attempt.slot()] = Running::NONE;
            cell.end(attempt, Exit::Stopped.into());
        }
    }

    /// Tells the cell of all that is due. A task that ends just as its node fails has ended.
    pub fn report(&mut self, cell: &mut Cell) -> Result<()> {
        let now = cell.now();
        while let Some(mut attempts) = self.ends.take_due(now) {
            attempts.retain(|attempt| self.ends_at(*attempt, now));
            let has_finished = |attempt: &AttemptId| self.running[attempt.slot()].finishes == now;
            if !attempts.iter().all(has_finished) {
                let timed_out = attempts.iter().filter(|attempt| !has_finished(attempt));
                timed_out.for_each(|attempt| cell.end(*attempt, Exit::TimedOut.into()));
            }
            cell.end_in_success(&attempts);
        }
        while let Some(planned) = self.planned.take_due(now) {
            match planned {
                Planned::Event(Event { action: Action::Join(spec), .. }) => self.join(*spec, cell)?,
                // A trace may remove a machine that it never described.
                Planned::Event(Event { node, action, .. }) if let Some(node) = cell.find_node(&node) => {
                    self.act(node, action, cell)?
                }
                Planned::Lost(node, since) if self.machines[node.index()].down_since == Some(since) => {
                    cell.lose(node)
                }
                _ => {}
            }
        }
        while let Some(turn) = self.spells.take_due(now) {
            let usual = cell.state().room().node(turn.node).spec.speeds.cpu;
            let action = match (turn.begins, turn.speed) {
                (true, speed) => speed.map_or(Action::Down, Action::Speed),
                (false, speed) => speed.map_or(Action::Up, |_| Action::Speed(usual)),
            };
            self.act(turn.node, action, cell)?;
            let lasts = exponential(&mut self.rng, turn.means[usize::from(!turn.begins)]);
            self.spells.add(now + lasts, SpellTurn { begins: !turn.begins, ..turn });
        }
        Ok(())
    }

    fn join(&mut self, spec: NodeSpec, cell: &mut Cell) -> Result<()> {
        let racks = self.racks.len() as Rack;
        let rack = *self.racks.entry(spec.rack.clone()).or_insert(racks);
        let machine = Machine { slowness: slowness(spec.speeds), rack, down_since: None };
        let node = cell.join(spec)?;
        match self.machines.get_mut(node.index()) {
            None => self.machines.push(machine),
            // It says that it knows nothing of what ran on it before it went down.
            Some(known) if known.down_since.is_some() => {
                known.down_since = None;
                let gone: Vec<_> = cell.state().attempts_on(node).map(|attempt| attempt.id).collect();
                gone.into_iter().for_each(|attempt| cell.end(attempt, Exit::Lost.into()));
            }
            Some(_) => {}
        }
        Ok(())
    }

    fn act(&mut self, node: NodeId, action: Action, cell: &mut Cell) -> Result<()> {
        let (now, described) = (cell.now(), cell.state().room().node(node));
        match action {
            Action::Down if described.status.presence == Presence::Connected => {
                self.machines[node.index()].down_since = Some(now);
                cell.state()
                    .attempts_on(node)
                    .for_each(|attempt| self.running[attempt.id.slot()] = Running::NONE);
                cell.disconnect(node);
                self.planned.add(now + self.lost_after, Planned::Lost(node, now));
            }
            Action::Down => {}
            Action::Up => self.join((*described.spec).clone(), cell)?,
            Action::Join(spec) => self.join(*spec, cell)?,
            Action::Cordon => cell.cordon(node),
            Action::Drain => cell.drain(node, false),
            Action::Resume => cell.resume(node),
            Action::Speed(speed) => self.change_speed(node, speed, cell),
        }
        Ok(())
    }

    /// What is left of each task on the node takes so much longer, or shorter.
    fn change_speed(&mut self, node: NodeId, speed: Milli, cell: &Cell) {
        let machine = &mut self.machines[node.index()];
        let before = Machine { ..*machine };
        machine.slowness[0] = 1.0 / speed.as_f64();
        for attempt in cell.state().attempts_on(node) {
            let running = self.running[attempt.id.slot()];
            if running.finishes != Time::NEVER {
                let ratio = self.machines[node.index()].slowness_for(running.profile)
                    / before.slowness_for(running.profile);
                self.set(Running {
                    finishes: cell.now() + (running.finishes - cell.now()).times(ratio),
                    ..running
                });
            }
        }
        self.note_ends();
    }
}
