//! What goes wrong, and what people do meanwhile.

use ohm_cellstate::{Cell, NodeId, Time};

use super::witness::Sight;
use super::work::{self, LASTING_NODES};
use super::world::World;
use crate::server::recorder::Editor;

#[derive(Clone, Copy, Debug)]
pub enum Event {
    Submit,
    Meddle,
    Reload,
    Operate,
    ServerDies,
    AgentDies,
    AgentFreezes,
    KeeperDies,
    PowerFails,
    MachineGoes,
    MachineSlows,
    Partition,
    /// One way of one connection is held up, while others work.
    Stall,
    /// The agent gives up a connection whose last messages are still on their way.
    Reset,
}

impl Event {
    pub const MIX: [Self; 24] = {
        use Event::*;
        [
            Submit,
            Submit,
            Submit,
            Submit,
            Submit,
            Submit,
            Submit,
            Submit,
            Meddle,
            Meddle,
            Reload,
            Operate,
            ServerDies,
            ServerDies,
            AgentDies,
            AgentFreezes,
            KeeperDies,
            PowerFails,
            MachineGoes,
            MachineSlows,
            Partition,
            Stall,
            Reset,
            Reset,
        ]
    };
}

impl World {
    pub fn suffer(&mut self, event: Event) {
        let Self { dice, host, wires, machines, client, .. } = self;
        let (number, until) = (dice.index(machines.len()), dice.now() + dice.span(20.0, 40_000.0));
        let machine = &mut machines[number];
        match (event, host.as_mut()) {
            (Event::Submit, Some(host)) => client.submit(&host.handle, dice),
            (Event::Meddle, Some(host)) => client.meddle(&host.handle, dice),
            (Event::Reload, host) => {
                self.config = work::config(dice);
                host.into_iter().for_each(|host| host.reload(&self.config));
                self.witness.saw(Sight::Reload);
            }
            (Event::Operate, Some(host)) => {
                let actions: [fn(&mut Cell, NodeId); 5] = [
                    Cell::cordon,
                    Cell::resume,
                    Cell::resume,
                    |cell, node| cell.drain(node, false),
                    |cell, node| cell.drain(node, true),
                ];
                let (action, name) = (dice.pick(&actions), machine.spec.name.clone());
                let edit = move |editor: &mut Editor<'_>| {
                    editor.cell(|cell| cell.find_node(&name).map(|node| action(cell, node)))
                };
                host.handle.tell(edit, |_, _| {});
            }
            (Event::ServerDies, Some(_)) => {
                let dead = host.take().unwrap();
                if !dead.is_synced() {
                    self.witness.saw(Sight::UnsyncedChanges);
                }
                dead.die(dice.chance(70), wires, dice);
                self.restart_at = dice.now() + dice.span(10.0, 15_000.0);
            }
            (Event::Submit | Event::Meddle | Event::Operate | Event::ServerDies, None) => {}
            (Event::AgentDies, _) => machine.restart_agent(until, wires, dice),
            (Event::AgentFreezes, _) => machine.resumes = machine.resumes.max(until),
            (Event::KeeperDies, _) => {
                machine.keeper.kill();
                machine.hang_up(wires, dice);
            }
            (Event::PowerFails | Event::MachineGoes, _) => {
                let is_for_good = matches!(event, Event::MachineGoes) && number >= LASTING_NODES;
                machine.wire().into_iter().for_each(|wire| wires[wire].up.sever());
                machine.keeper.kill();
                machine.restart_agent(if is_for_good { Time::NEVER } else { until }, wires, dice);
            }
            (Event::MachineSlows, _) => machine.keeper.slowness = dice.pick(&[1.0, 8.0]),
            (Event::Partition, _) => {
                machine.cut_off_until = machine.cut_off_until.max(until);
                wires.iter_mut().filter(|wire| wire.machine == number).for_each(|wire| wire.stall(until));
            }
            (Event::Stall | Event::Reset, _) => {
                let Some(wire) = machine.wire().map(|wire| &mut wires[wire]) else { return };
                let is_reset = matches!(event, Event::Reset);
                let stalled = if is_reset || dice.chance(50) {
                    &mut wire.up.stalled_until
                } else {
                    &mut wire.down.stalled_until
                };
                *stalled = until.max(*stalled);
                if is_reset {
                    machine.hang_up(wires, dice);
                }
            }
        }
    }

    /// Opens every node, and ends the services, which would keep their room for ever.
    pub fn heal(&mut self) {
        let host = self.host.as_ref().expect("healing waits for the server");
        for machine in &mut self.machines {
            let (name, is_gone) = (machine.spec.name.clone(), machine.resumes == Time::NEVER);
            machine.keeper.slowness = 1.0;
            let edit = move |editor: &mut Editor<'_>| {
                editor.cell_and_links(|cell, links| match cell.find_node(&name) {
                    Some(node) if is_gone => {
                        cell.remove(node);
                        links.remove(node, &name);
                    }
                    node => node.into_iter().for_each(|node| cell.resume(node)),
                })
            };
            host.handle.tell(edit, |(), _| {});
        }
        let services = host.look(|state| {
            let services = state.jobs().filter(|job| job.stages[0].spec.rules.is_service());
            std::collections::BTreeSet::from_iter(services.map(|job| job.id))
        });
        services.into_iter().for_each(|job| self.client.cancel(&host.handle, job));
    }
}
