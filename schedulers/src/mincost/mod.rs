//! Minimum-cost flow on a network that is edited between solves.
//!
//! Every edit keeps the flow the cheapest for its prices, and may leave vertices with an excess or a lack. A solve
//! removes those by searches for shortest paths. So there is no cold solve apart from the warm one, and no scaling of costs.

mod balance;
mod graph;
mod heap;
mod ids;
mod search;
mod tasks;

use self::balance::Balancer;
use self::graph::Graph;
pub use self::ids::{Arc, Task, Vertex};
use self::tasks::Tasks;

pub type Cost = i64;
pub type Units = i64;

/// In size, of either sign. A path through every vertex then costs at most 2^59.
pub const MAX_COST: Cost = 1 << 37;
/// Of a supply or a capacity. All of them together then stay under 2^63.
pub const MAX_UNITS: Units = 1 << 36;
/// Tasks are not counted.
pub const MAX_VERTICES: usize = 1 << 21;
pub const MAX_ARCS: usize = 1 << 26;
pub const MAX_TASKS: usize = 1 << 25;
/// Of all tasks together.
pub const MAX_CHOICES: usize = 1 << 31;

/// Steps that a solve may still take: about one for each arc that it looks at.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Work(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unsolved {
    OutOfBudget,
    Infeasible,
}

/// An edit beyond one of the `MAX_` limits panics. An id is void once removed, and is given out again.
#[derive(Debug)]
pub struct Network {
    graph: Graph,
    tasks: Tasks,
    balancer: Balancer,
}

impl Default for Network {
    fn default() -> Self {
        let mut network =
            Self { graph: Graph::default(), tasks: Tasks::default(), balancer: Balancer::default() };
        network.clear();
        network
    }
}

impl Network {
    /// Absorbs whatever the others supply, and supplies whatever they lack.
    pub const SINK: Vertex = graph::SINK;

    /// Leaves only the sink, and keeps the allocations.
    pub fn clear(&mut self) {
        self.graph.clear();
        self.tasks.clear();
        self.balancer.start_over();
        self.add_vertex();
    }

    pub fn add_vertex(&mut self) -> Vertex {
        let vertex = self.graph.add_vertex();
        self.tasks.open(vertex);
        vertex
    }

    /// Its arcs, and the tasks that name it, must have been removed.
    pub fn remove_vertex(&mut self, vertex: Vertex) {
        self.graph.remove_vertex(vertex);
    }

    /// A negative supply is a demand.
    pub fn set_supply(&mut self, vertex: Vertex, units: Units) {
        assert!((-MAX_UNITS..=MAX_UNITS).contains(&units), "a supply of {units} is beyond {MAX_UNITS}");
        self.graph.set_supply(vertex, units);
    }

    pub fn add_arc(&mut self, tail: Vertex, head: Vertex, capacity: Units, cost: Cost) -> Arc {
        let arc = self.graph.add_arc(tail, head, checked(cost));
        self.set_capacity(arc, capacity);
        arc
    }

    pub fn remove_arc(&mut self, arc: Arc) {
        self.graph.remove_arc(arc);
    }

    /// A capacity over [`MAX_UNITS`] counts as that, so `Units::MAX` can stand for no bound.
    pub fn set_capacity(&mut self, arc: Arc, capacity: Units) {
        assert!(capacity >= 0, "a capacity of {capacity} is negative");
        self.graph.set_capacity(arc, capacity.min(MAX_UNITS));
    }

    pub fn set_cost(&mut self, arc: Arc, cost: Cost) {
        self.graph.set_cost(arc, checked(cost));
    }

    pub fn add_task(&mut self, choices: &[(Vertex, Cost)]) -> Task {
        for &(_, cost) in choices {
            checked(cost);
        }
        self.tasks.add(&mut self.graph, choices)
    }

    pub fn remove_task(&mut self, task: Task) {
        self.tasks.remove(&mut self.graph, task);
    }

    /// The budget is checked between searches, so the last may overdraw it by a few passes over the network, and any
    /// budget but 0 makes progress. After an error the network can still be edited, and the next solve goes on from there.
    pub fn solve(&mut self, budget: &mut Work) -> Result<(), Unsolved> {
        if self.tasks.without_choice > 0 {
            return Err(Unsolved::Infeasible);
        }
        self.balancer.solve(&mut self.graph, &mut self.tasks, budget)
    }

    /// `None` if it has no choices. Until a solve succeeds, this and `flow` may send a vertex more than it passes on.
    pub fn choice(&self, task: Task) -> Option<Vertex> {
        (!self.tasks.choices(task).is_empty()).then(|| self.tasks.seats[task].id())
    }

    pub fn flow(&self, arc: Arc) -> Units {
        self.graph.flow(arc)
    }

    /// Takes a pass over the network.
    pub fn total_cost(&self) -> i128 {
        self.graph.total_cost() + self.tasks.total_cost()
    }
}

#[inline]
fn checked(cost: Cost) -> Cost {
    assert!((-MAX_COST..=MAX_COST).contains(&cost), "a cost of {cost} is beyond {MAX_COST}");
    cost
}
