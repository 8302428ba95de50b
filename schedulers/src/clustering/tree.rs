//! The shortest spanning tree, by Borůvka's method: in each pass, every component takes its shortest way out.

use super::kd::{KdTree, Neighbour};
use super::points::{Point, Points};

/// Merging components costs about a step for so many points.
const MERGED_PER_STEP: usize = 64;

#[derive(Clone, Copy, Debug)]
pub(super) struct Edge {
    pub ends: [Point; 2],
    /// The sum of the differences in all features.
    pub length: f64,
}

/// Disjoint sets of numbers.
#[derive(Debug)]
pub(super) struct Sets(Vec<u32>);

impl Sets {
    pub fn apart(count: usize) -> Self {
        Self((0..count as u32).collect())
    }

    pub fn root(&mut self, mut member: u32) -> u32 {
        while self.0[member as usize] != member {
            self.0[member as usize] = self.0[self.0[member as usize] as usize];
            member = self.0[member as usize];
        }
        member
    }

    /// Says whether they were apart.
    pub fn join(&mut self, members: [u32; 2]) -> bool {
        let [a, b] = members.map(|member| self.root(member));
        self.0[a.max(b) as usize] = a.min(b);
        a != b
    }
}

const NO_EXIT: Edge = Edge { ends: [0; 2], length: f64::INFINITY };

/// All but `edges` go by positions in the k-d tree.
#[derive(Debug)]
pub(super) struct Forest {
    index: KdTree,
    sets: Sets,
    /// As they were when the pass began.
    components: Vec<u32>,
    /// The nearest in another component. Once that has been joined, its distance is still a lower bound.
    neighbours: Vec<Neighbour>,
    /// By component, the shortest way out that this pass has found.
    exits: Vec<Edge>,
    next: usize,
    edges: Vec<Edge>,
}

impl Forest {
    pub fn of(points: &Points) -> Self {
        Self {
            index: KdTree::unsplit(points),
            sets: Sets::apart(points.len()),
            components: (0..points.len() as u32).collect(),
            neighbours: vec![Neighbour { distance: 0.0, position: None }; points.len()],
            exits: vec![NO_EXIT; points.len()],
            next: 0,
            edges: Vec::with_capacity(points.len()),
        }
    }

    pub fn is_tree(&self) -> bool {
        self.edges.len() + 1 >= self.components.len()
    }

    pub fn edges(&self) -> &[Edge] {
        &self.edges
    }

    /// Does the next piece of work, and returns the steps that it took.
    pub fn grow(&mut self, points: &Points) -> usize {
        if let Some(steps) = self.index.split_next(points) {
            return steps;
        }
        while let Some(&own) = self.components.get(self.next) {
            let (from, within) = (self.next, self.exits[own as usize].length);
            self.next += 1;
            if self.neighbours[from].distance < within {
                let values = points.get(self.index.order[from]);
                self.neighbours[from] = self.index.nearest_outside(values, own, &self.components, within);
                self.offer_exit(from);
                return 1;
            }
        }
        self.merge();
        self.components.len().div_ceil(MERGED_PER_STEP)
    }

    /// To both components, since an edge out of one is also a way out of the other.
    fn offer_exit(&mut self, from: usize) {
        let Neighbour { distance: length, position: Some(to) } = self.neighbours[from] else { return };
        let ends = [from as u32, to];
        let [own, other] = ends.map(|end| self.components[end as usize] as usize);
        for component in [own, other] {
            if own != other && length < self.exits[component].length {
                self.exits[component] = Edge { ends, length };
            }
        }
    }

    /// Exits can form a cycle only if they are equally long, and then any of them may be left out.
    fn merge(&mut self) {
        for exit in &mut self.exits {
            let Edge { ends, length } = std::mem::replace(exit, NO_EXIT);
            if self.sets.join(ends) {
                self.edges.push(Edge { ends: ends.map(|end| self.index.order[end as usize]), length });
            }
        }
        (0..).zip(&mut self.components).for_each(|(position, own)| *own = self.sets.root(position));
        self.index.note_components(&self.components);
        (0..self.components.len()).for_each(|from| self.offer_exit(from));
        self.next = 0;
    }
}
