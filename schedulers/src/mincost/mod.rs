//! Minimum-cost flow on a network that is edited between solves.

pub type Cost = i64;
pub type Units = i64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Vertex(u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Arc(u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Task(u32);

/// Steps that a solve may still take: about one for each arc that it looks at.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Work(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unsolved {
    OutOfBudget,
    Infeasible,
}

#[derive(Debug)]
struct Link {
    tail: usize,
    head: usize,
    capacity: Units,
    cost: Cost,
    flow: Units,
}

#[derive(Debug, Default)]
pub struct Network {
    /// Of every vertex but the sink.
    supplies: Vec<Units>,
    links: Vec<Link>,
    tasks: Vec<(Vertex, Vec<Arc>)>,
    free_vertices: Vec<Vertex>,
    free_arcs: Vec<Arc>,
    free_tasks: Vec<Task>,
}

impl Network {
    /// Absorbs whatever the others supply.
    pub const SINK: Vertex = Vertex(0);

    pub fn add_vertex(&mut self) -> Vertex {
        self.free_vertices.pop().unwrap_or_else(|| {
            self.supplies.push(0);
            Vertex(self.supplies.len() as u32)
        })
    }

    pub fn remove_vertex(&mut self, vertex: Vertex) {
        self.set_supply(vertex, 0);
        self.free_vertices.push(vertex);
    }

    pub fn set_supply(&mut self, vertex: Vertex, units: Units) {
        self.supplies[vertex.0 as usize - 1] = units;
    }

    pub fn add_arc(&mut self, tail: Vertex, head: Vertex, capacity: Units, cost: Cost) -> Arc {
        let link = Link { tail: tail.0 as usize, head: head.0 as usize, capacity, cost, flow: 0 };
        if let Some(arc) = self.free_arcs.pop() {
            self.links[arc.0 as usize] = link;
            return arc;
        }
        self.links.push(link);
        Arc(self.links.len() as u32 - 1)
    }

    pub fn remove_arc(&mut self, arc: Arc) {
        self.set_capacity(arc, 0);
        self.free_arcs.push(arc);
    }

    pub fn set_capacity(&mut self, arc: Arc, capacity: Units) {
        self.links[arc.0 as usize].capacity = capacity;
    }

    pub fn set_cost(&mut self, arc: Arc, cost: Cost) {
        self.links[arc.0 as usize].cost = cost;
    }

    pub fn add_task(&mut self, choices: &[(Vertex, Cost)]) -> Task {
        let vertex = self.add_vertex();
        self.set_supply(vertex, 1);
        let arcs = choices.iter().map(|&(head, cost)| self.add_arc(vertex, head, 1, cost)).collect();
        if let Some(task) = self.free_tasks.pop() {
            self.tasks[task.0 as usize] = (vertex, arcs);
            return task;
        }
        self.tasks.push((vertex, arcs));
        Task(self.tasks.len() as u32 - 1)
    }

    pub fn remove_task(&mut self, task: Task) {
        std::mem::take(&mut self.tasks[task.0 as usize].1).into_iter().for_each(|arc| self.remove_arc(arc));
        self.remove_vertex(self.tasks[task.0 as usize].0);
        self.free_tasks.push(task);
    }

    pub fn solve(&mut self, budget: &mut Work) -> Result<(), Unsolved> {
        let mut excess = [&[-self.supplies.iter().sum::<Units>()], &self.supplies[..]].concat();
        for link in &mut self.links {
            link.flow = if link.cost < 0 { link.capacity } else { 0 };
            excess[link.tail] -= link.flow;
            excess[link.head] += link.flow;
        }
        while let Some(source) = excess.iter().position(|&units| units > 0) {
            budget.0 = budget.0.checked_sub(self.links.len() as u64).ok_or(Unsolved::OutOfBudget)?;
            let mut reached: Vec<Option<(Cost, usize, Units, usize)>> = vec![None; excess.len()];
            reached[source] = Some((0, 0, 0, source));
            let mut is_settled = false;
            while !std::mem::replace(&mut is_settled, true) {
                for (index, link) in self.links.iter().enumerate() {
                    for (from, to, room, sign) in [
                        (link.tail, link.head, link.capacity - link.flow, 1),
                        (link.head, link.tail, link.flow, -1),
                    ] {
                        let Some((distance, ..)) = reached[from].filter(|_| room > 0) else { continue };
                        if reached[to].is_none_or(|(known, ..)| distance + sign * link.cost < known) {
                            reached[to] = Some((distance + sign * link.cost, index, sign * room, from));
                            is_settled = false;
                        }
                    }
                }
            }
            let ends = (0..excess.len()).filter(|&vertex| excess[vertex] < 0 && reached[vertex].is_some());
            let end = ends.min_by_key(|&vertex| reached[vertex]).ok_or(Unsolved::Infeasible)?;
            let steps = std::iter::successors(reached[end], |step| reached[step.3]);
            let path: Vec<_> = steps.take_while(|step| step.2 != 0).collect();
            let units =
                path.iter().fold(excess[source].min(-excess[end]), |most, step| most.min(step.2.abs()));
            path.iter().for_each(|step| self.links[step.1].flow += step.2.signum() * units);
            excess[source] -= units;
            excess[end] += units;
        }
        Ok(())
    }

    pub fn choice(&self, task: Task) -> Option<Vertex> {
        let arc = self.tasks[task.0 as usize].1.iter().find(|&&arc| self.flow(arc) > 0)?;
        Some(Vertex(self.links[arc.0 as usize].head as u32))
    }

    pub fn flow(&self, arc: Arc) -> Units {
        self.links[arc.0 as usize].flow
    }

    pub fn total_cost(&self) -> i128 {
        self.links.iter().map(|link| i128::from(link.flow) * i128::from(link.cost)).sum()
    }

    pub fn clear(&mut self) {
        *self = Self::default();
    }
}
