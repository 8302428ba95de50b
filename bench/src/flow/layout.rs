//! A plain graph as the solver wants it: which nodes are tasks, and which is the sink.

use std::borrow::Cow;

use anyhow::Result;
use ohm_cellstate::require;
use ohm_schedulers::mincost::{Cost, MAX_VERTICES, Network, Vertex};

use super::dimacs::{Link, Problem};

pub type Choice = (Vertex, Cost);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    Unused,
    Vertex,
    /// One unit of supply and no arcs in.
    Task,
}

pub struct Layout<'a> {
    problem: &'a Problem,
    roles: Vec<Role>,
    /// A task's are together.
    links: Cow<'a, [Link]>,
}

impl<'a> Layout<'a> {
    pub fn new(problem: &'a Problem) -> Result<Self> {
        let role = |&supply| if supply == 0 { Role::Unused } else { Role::Vertex };
        let mut roles: Vec<_> = problem.supplies.iter().map(role).collect();
        let (mut is_entered, mut is_scattered) = (vec![false; roles.len()], false);
        for run in problem.links.chunk_by(|a, b| a.tail == b.tail) {
            let tail = run[0].tail;
            is_scattered |= roles[tail] == Role::Task;
            roles[tail] = if problem.supplies[tail] == 1 { Role::Task } else { Role::Vertex };
            run.iter().for_each(|link| is_entered[link.head] = true);
        }
        for (role, _) in roles.iter_mut().zip(is_entered).filter(|(_, is_entered)| *is_entered) {
            *role = Role::Vertex;
        }
        let vertices = roles.iter().filter(|&&role| role == Role::Vertex).count();
        require!(
            vertices < MAX_VERTICES,
            &problem.file,
            "has {vertices} nodes that are no tasks; the solver takes fewer than {MAX_VERTICES}"
        );
        let mut links = Cow::from(&problem.links);
        if is_scattered {
            links.to_mut().sort_by_key(|link| link.tail);
        }
        Ok(Self { problem, roles, links })
    }

    /// The network without its tasks, whose choices go to `on_task`. Every call gives the same vertices.
    pub fn build(&self, mut on_task: impl FnMut(&mut Network, &[Choice])) -> Network {
        let (supplies, mut network) = (&self.problem.supplies, Network::default());
        let mut vertices = vec![Network::SINK; supplies.len()];
        let sink = (0..supplies.len()).min_by_key(|&node| supplies[node]);
        for node in (0..supplies.len()).filter(|&node| self.roles[node] == Role::Vertex && Some(node) != sink)
        {
            vertices[node] = network.add_vertex();
            network.set_supply(vertices[node], supplies[node]);
        }
        let mut choices = Vec::new();
        for run in self.links.chunk_by(|a, b| a.tail == b.tail) {
            let open = run.iter().filter(|link| link.capacity > 0);
            if self.roles[run[0].tail] == Role::Task {
                choices.clear();
                choices.extend(open.map(|link| (vertices[link.head], link.cost)));
                on_task(&mut network, &choices);
            } else {
                open.for_each(|link| {
                    _ = network.add_arc(vertices[link.tail], vertices[link.head], link.capacity, link.cost)
                });
            }
        }
        network
    }
}
