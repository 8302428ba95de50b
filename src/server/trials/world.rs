//! The loop of one run: trouble, then peace, then the reckoning.

use ohm_cellstate::{Span, Time};
use tempfile::TempDir;

use super::client::Client;
use super::dice::Dice;
use super::faults::Event;
use super::host::Host;
use super::machine::Machine;
use super::wire::Wire;
use super::witness::{Sight, Sights, Witness};
use super::work::{self, LASTING_NODES};
use crate::config::Config;

const TROUBLE: Span = Span::from_secs(60);
/// Far longer than the work takes.
const PEACE: Span = Span::from_secs(3600);
const MOST_STEPS: u32 = 1_000_000;

pub struct World {
    pub dice: Dice,
    pub witness: Witness,
    pub config: Config,
    pub host: Option<Host>,
    pub restart_at: Time,
    pub machines: Vec<Machine>,
    pub wires: Vec<Wire>,
    pub client: Client,
    dir: TempDir,
}

impl World {
    pub fn new(seed: u64) -> Self {
        let (mut dice, witness) = (Dice::new(seed, TROUBLE), Witness::default());
        let machines = 0..LASTING_NODES + dice.index(5);
        Self {
            machines: machines
                .map(|number| Machine::new(number, work::node(number, &mut dice), &witness))
                .collect(),
            config: work::config(&mut dice),
            host: None,
            restart_at: dice.now(),
            wires: Vec::new(),
            client: Client::new(&witness),
            dir: tempfile::tempdir().unwrap(),
            dice,
            witness,
        }
    }

    pub fn run(mut self) -> Sights {
        // Each run has its own pace, and leaves out some kinds of event, so that the rest can build up.
        let gap = self.dice.pick(&[2000.0, 8000.0]);
        let mix = Vec::from_iter(Event::MIX.into_iter().filter(|_| self.dice.chance(75)));
        while self.dice.now() < self.dice.heals {
            let until = self.dice.now() + self.dice.span(30.0, gap);
            // Events come just after a step, which is when something is half done.
            self.run_until(|world| world.dice.now() >= until);
            let steps = self.dice.roll(0..=8);
            (0..steps).for_each(|_| self.step());
            let event = self.dice.pick(&mix);
            self.suffer(event);
        }
        self.run_until(|world| world.host.as_ref().is_some_and(Host::is_synced));
        let asked = self.dice.now() + Span::from_secs(5);
        self.run_until(|world| world.dice.now() >= asked);
        self.heal();
        self.run_until(Self::is_finished);
        // Once more, so that the end too is known to be on disk.
        self.host = None;
        self.step_host();
        self.witness.check_history(self.host.as_ref().unwrap().recorder.stored().1);
        self.witness.sights()
    }

    fn is_finished(&self) -> bool {
        let is_clear = |machine: &Machine| machine.resumes == Time::NEVER || machine.keeper.is_empty();
        self.host.as_ref().is_some_and(|host| host.look(|state| state.jobs().len() == 0) && host.is_synced())
            && self.machines.iter().all(is_clear)
    }

    fn run_until(&mut self, is_done: impl Fn(&Self) -> bool) {
        for _ in 0..MOST_STEPS {
            if is_done(self) {
                return;
            } else if self.dice.now() > self.dice.heals + PEACE {
                break;
            }
            self.step();
        }
        let left = self.host.as_ref().map(|host| {
            host.look(|state| {
                let jobs = state.jobs().map(|job| (job.id, job.gang, job.counts()));
                format!("{:?}\n{:?}", Vec::from_iter(jobs), Vec::from_iter(state.attempts()))
            })
        });
        panic!(
            "it is stuck {} after the last fault: {}",
            self.dice.now() - self.dice.heals,
            left.unwrap_or_default()
        );
    }

    /// Moves the time to whatever is due next, and lets that take a step.
    fn step(&mut self) {
        let host = self.host.as_mut().map_or(self.restart_at, |host| host.next_deadline(&self.wires));
        let machines = self.machines.iter().map(|machine| machine.next_deadline(&self.wires)).zip(0..);
        let (machine_due, number) = machines.min().unwrap();
        self.dice.dial.store(self.dice.now().max(host.min(machine_due)));
        self.witness.saw(Sight::Step);
        match machine_due < host {
            true => self.machines[number].step(self.host.as_mut(), &mut self.wires, &mut self.dice),
            false => self.step_host(),
        }
    }

    fn step_host(&mut self) {
        match &mut self.host {
            Some(host) => host.step(&mut self.wires, &mut self.dice),
            None => {
                self.host = Some(Host::start(self.dir.path(), &self.config, &self.witness, &mut self.dice))
            }
        }
    }
}
