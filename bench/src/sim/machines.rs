//! The simulated nodes: how fast each truly is, and when the tasks on it end.

use ohm_cellstate::{AttemptId, Cell, Exit, Milli, Name, NodeId, NodeSpec, Profile, Span, Speeds, Time};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::agenda::Agenda;
use super::gauges::{Gauges, Load};
use super::meters::Meters;

/// Nodes that name no rack are all in one.
pub(super) type Rack = u32;

struct Machine {
    speeds: Speeds,
    described: Speeds,
    rack: Rack,
}

/// What a task has to do, wherever it runs.
#[derive(Clone, Copy)]
pub(super) struct Task {
    pub duration: Option<Span>,
    pub profile: Option<Profile>,
    pub transfer: Span,
    pub time_limit: Option<Span>,
    /// Its CPUs, if what it uses is to be reported.
    pub metered: Option<Milli>,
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

pub(super) struct Machines {
    machines: Vec<Machine>,
    racks: FxHashMap<Option<Name>, Rack>,
    /// By the attempt's slot.
    running: Vec<Running>,
    /// An entry counts only while its attempt still ends at that time.
    ends: Agenda<SmallVec<[AttemptId; 1]>>,
    /// Some attempt has had a time limit, been stopped or been given another end. Until then no entry needs checking.
    has_exceptions: bool,
    /// The latest attempts to start, while they all end together. Most of a job's do, and share one entry.
    ending_together: (Time, Vec<AttemptId>),
    meters: Meters,
    pub gauges: Gauges,
    /// Their speeds differ, so that a profile matters.
    pub are_unlike: bool,
}

impl Machines {
    pub fn new() -> Self {
        let (machines, racks, running, ending_together, meters, are_unlike) = Default::default();
        Self {
            machines,
            racks,
            running,
            ends: Agenda::new(),
            has_exceptions: false,
            ending_together,
            meters,
            gauges: Gauges::default(),
            are_unlike,
        }
    }

    /// For the node that has just become the cell's last.
    pub fn add(&mut self, spec: &NodeSpec) {
        let racks = self.racks.len() as Rack;
        let rack = *self.racks.entry(spec.rack.clone()).or_insert(racks);
        self.are_unlike |= self.machines.first().is_some_and(|first| first.speeds != spec.speeds);
        self.machines.push(Machine { speeds: spec.speeds, described: spec.speeds, rack });
    }

    pub fn rack(&self, node: NodeId) -> Rack {
        self.machines[node.index()].rack
    }

    /// When a task next ends.
    pub fn next_due(&mut self) -> Time {
        while let Some((due, attempts)) = self.ends.peek().filter(|_| self.has_exceptions)
            && !attempts.iter().any(|attempt| self.ends_at(*attempt, due))
        {
            self.ends.take_due(due);
        }
        self.ends.next_due()
    }

    #[inline]
    fn ends_at(&self, attempt: AttemptId, time: Time) -> bool {
        let running = &self.running[attempt.slot()];
        running.attempt == attempt && running.ends() == time
    }

    /// Follow any number of these with [`Machines::note_ends`].
    #[inline]
    pub fn start(&mut self, attempt: AttemptId, node: NodeId, task: Task, now: Time) {
        let slowness = self.machines[node.index()].speeds.slowness(task.profile);
        let at_speed = |duration: Span| if slowness == 1.0 { duration } else { duration.times(slowness) };
        let finishes = task.duration.map_or(Time::NEVER, |duration| now + at_speed(duration) + task.transfer);
        let times_out = task.time_limit.map_or(Time::NEVER, |limit| now + limit);
        self.has_exceptions |= task.time_limit.is_some();
        if attempt.slot() >= self.running.len() {
            self.running.resize(attempt.slot() + 1, Running::NONE);
        }
        if let Some((cpus, duration)) = task.metered.zip(task.duration).filter(|_| finishes <= times_out) {
            self.meters.start(attempt, (duration, task.profile), cpus, self.machines[node.index()].speeds);
        }
        self.set(Running { attempt, profile: task.profile, finishes, times_out });
    }

    /// For an attempt that has just started, and may have a backup or be one.
    pub fn gauge(&mut self, attempt: AttemptId, node: NodeId, task: Task, load: Load, now: Time) {
        let slowness = self.machines[node.index()].described.slowness(task.profile);
        let usual = task.duration.unwrap_or_default().times(slowness) + task.transfer;
        let running = self.running[attempt.slot()];
        self.gauges.start(attempt, load, usual, running.finishes, now);
        if running.finishes <= running.times_out {
            self.meters.count_bytes(attempt, load.bytes, (running.finishes - now).times(load.cpus.as_f64()));
        }
    }

    pub fn is_slowed(&self, node: NodeId) -> bool {
        self.machines[node.index()].speeds.cpu < self.machines[node.index()].described.cpu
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
            (self.running[attempt.slot()], self.has_exceptions) = (Running::NONE, true);
            self.meters.forget(attempt);
            cell.end(attempt, Exit::Stopped.into());
        }
    }

    /// Tells the cell of the tasks that end now.
    pub fn report(&mut self, cell: &mut Cell) {
        let now = cell.now();
        while let Some(mut attempts) = self.ends.take_due(now) {
            if self.has_exceptions {
                attempts.retain(|attempt| self.ends_at(*attempt, now));
                let timed_out =
                    attempts.iter().filter(|attempt| self.running[attempt.slot()].finishes != now);
                for attempt in timed_out {
                    self.meters.forget(*attempt);
                    cell.end(*attempt, Exit::TimedOut.into());
                }
            }
            self.meters.report(&attempts, cell);
            cell.end_in_success(&attempts);
        }
    }

    /// Its tasks stop, and the cell is not told.
    pub fn halt(&mut self, node: NodeId, cell: &Cell) {
        self.has_exceptions = true;
        for attempt in cell.state().attempts_on(node) {
            self.running[attempt.id.slot()] = Running::NONE;
            self.meters.forget(attempt.id);
            self.gauges.halt(attempt.id, cell.now());
        }
    }

    /// What is left of each task on the node takes so much longer, or shorter.
    pub fn set_speed(&mut self, node: NodeId, speed: Milli, cell: &Cell) {
        let machine = &mut self.machines[node.index()];
        let before = machine.speeds;
        machine.speeds.cpu = speed;
        let has_changed = machine.speeds != before;
        self.has_exceptions |= has_changed;
        for attempt in cell.state().attempts_on(node).filter(|_| has_changed) {
            let running = self.running[attempt.id.slot()];
            if running.finishes != Time::NEVER {
                let ratio = self.machines[node.index()].speeds.slowness(running.profile)
                    / before.slowness(running.profile);
                let finishes = cell.now() + (running.finishes - cell.now()).times(ratio);
                self.set(Running { finishes, ..running });
                self.gauges.set_end(attempt.id, finishes, cell.now());
            }
        }
        self.note_ends();
    }
}
