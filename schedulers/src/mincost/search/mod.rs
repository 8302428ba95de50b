//! One search for shortest paths, from vertices with a surplus to outlets.
//!
//! A push starts from an excess, follows the ways, and raises prices. A pull starts from a lack, goes against the ways,
//! and lowers prices. With excess and price times `SIGN`, here called surplus and level, the two are the same.
//!
//! The search does not stop at the first outlet, but goes on until as many units have left its tree as the roots had to
//! give. Each is brought down from its root. Where two need one narrow branch, a debt is left for a later search. The
//! prices are right either way, and one search has moved them as far as many would have.

mod debts;
mod drain;
mod frontier;

use super::graph::Graph;
use super::heap::RadixHeap;
use super::ids::{Task, Vertex, Way};
use super::tasks::Tasks;
use super::{Cost, Units};

pub const PUSH: i64 = 1;
pub const PULL: i64 = -1;

/// With no price larger than this, no sum of a search overflows or comes near `FAR`.
pub const MAX_PRICE: Cost = 1 << 60;
/// A member's level is this plus its index while the tree grows, so that a task's cheapest choice is one outside.
const INSIDE: Cost = 3 << 61;
/// Below `INSIDE` with any costs added.
const FAR: Cost = 1 << 62;

#[derive(Clone, Copy, Debug)]
pub struct Bounds {
    /// The search is cut short after about so many steps.
    pub steps: u64,
    /// A vertex of a higher degree is an outlet too, and keeps what it is sent.
    pub degree: usize,
    /// Whether to end at the first outlet, with no debt.
    pub is_single_path: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Done,
    CutShort,
    /// No outlet can be reached.
    Trapped,
}

#[derive(Clone, Copy, Debug)]
pub struct Outcome {
    pub ending: Ending,
    pub steps: u64,
    /// Whether a price is now beyond `MAX_PRICE`.
    pub has_drifted: bool,
}

#[derive(Clone, Copy, Debug)]
enum Means {
    Way(Way),
    Task(Task),
}

/// A step out of the tree.
#[derive(Clone, Copy, Debug)]
struct Step {
    /// A member.
    from: u32,
    by: Means,
}

#[derive(Clone, Copy, Debug)]
struct Member {
    vertex: Vertex,
    /// Its distance less its level when it joined. The level has since risen with the search's distance.
    base: Cost,
    /// `None` for a root.
    entry: Option<Step>,
    is_dismissed: bool,
}

/// What searches reuse.
#[derive(Debug, Default)]
pub struct Tree {
    members: Vec<Member>,
    /// By distance. A push has one for each task, to the choice that was its cheapest.
    frontier: RadixHeap<Step>,
    trail: Vec<drain::Frame>,
    /// The neighbours of a dismissed member, with the means and cost of a step from there.
    inward: Vec<(Vertex, Means, Cost)>,
    searches: u64,
}

pub struct Search<'a, const SIGN: i64> {
    graph: &'a mut Graph,
    tasks: &'a mut Tasks,
    tree: &'a mut Tree,
    bounds: Bounds,
    /// Units that have yet to leave the tree.
    wanted: Units,
    steps: u64,
    has_drifted: bool,
}

impl<'a, const SIGN: i64> Search<'a, SIGN> {
    pub fn new(graph: &'a mut Graph, tasks: &'a mut Tasks, tree: &'a mut Tree, bounds: Bounds) -> Self {
        tree.searches += 1;
        Self { graph, tasks, tree, bounds, wanted: 0, steps: 0, has_drifted: false }
    }

    /// Ignores roots with no surplus.
    pub fn run(mut self, roots: &[Vertex]) -> Outcome {
        self.steps += roots.len() as u64;
        for &root in roots {
            while self.surplus(root) > 0 && self.drain(root, None, self.surplus(root)).is_some() {}
            self.release(0);
        }
        for &root in roots {
            if self.surplus(root) > 0 {
                self.wanted += self.surplus(root);
                self.admit(root, None);
            }
        }
        let ending = self.grow();
        self.release(0);
        self.tree.frontier.clear();
        Outcome { ending, steps: self.steps, has_drifted: self.has_drifted }
    }

    fn surplus(&self, vertex: Vertex) -> Units {
        SIGN * self.graph.junctions[vertex].excess
    }

    fn level(&self, vertex: Vertex) -> Cost {
        SIGN * self.graph.prices[vertex]
    }

    fn distance(&self) -> Cost {
        self.tree.frontier.floor() as Cost
    }

    fn member(&self, index: u32) -> Member {
        self.tree.members[index as usize]
    }

    /// The way that units take where the search takes this one.
    fn carrier(way: Way) -> Way {
        if SIGN == PUSH { way } else { way.back() }
    }

    fn index_of(&self, vertex: Vertex) -> Option<u32> {
        (self.level(vertex) >= INSIDE).then(|| (self.level(vertex) - INSIDE) as u32)
    }

    fn admit(&mut self, vertex: Vertex, entry: Option<Step>) {
        let base = self.distance() - self.level(vertex);
        self.graph.prices[vertex] = SIGN * (INSIDE + self.tree.members.len() as Cost);
        self.tree.members.push(Member { vertex, base, entry, is_dismissed: false });
    }

    fn fix_price(&mut self, member: Member) {
        let level = self.distance() - member.base;
        self.graph.prices[member.vertex] = SIGN * level;
        self.has_drifted |= level > MAX_PRICE;
    }

    /// Drops all but the first members.
    fn release(&mut self, kept: usize) {
        while self.tree.members.len() > kept {
            if let Some(member) = self.tree.members.pop().filter(|member| !member.is_dismissed) {
                self.fix_price(member);
            }
        }
    }

    /// Tasks are many, so a member's are looked at only when nothing else is left at this distance.
    fn grow(&mut self) -> Ending {
        let (mut ways_offered, mut tasks_offered) = (0, 0);
        while self.wanted > 0 {
            let members = self.tree.members.len() as u32;
            if self.steps > self.bounds.steps {
                return Ending::CutShort;
            } else if ways_offered < members {
                self.offer_ways(ways_offered);
                ways_offered += 1;
            } else if let Some(step) = self.tree.frontier.pop_at_floor() {
                self.take(step);
            } else if tasks_offered < members {
                if self.steps + self.tasks_at(self.member(tasks_offered).vertex) > self.bounds.steps {
                    return Ending::CutShort;
                }
                self.offer_tasks(tasks_offered);
                tasks_offered += 1;
            } else if !self.tree.frontier.raise_floor() {
                return Ending::Trapped;
            }
        }
        Ending::Done
    }

    fn take(&mut self, step: Step) {
        self.steps += 1;
        while self.wanted > 0
            && self.room(step) > 0
            && let Some(target) = self.target_if_due(step)
        {
            let mut most = self.room(step).min(self.wanted);
            if self.bounds.is_single_path {
                let branch = std::iter::successors(Some(step), |step| self.member(step.from).entry);
                most = branch.map(|step| self.room(step)).fold(most, Units::min);
            }
            if let Some(units) = self.drain(target, Some(step), most) {
                self.carry(step, target, units);
                self.wanted = if self.bounds.is_single_path { 0 } else { self.wanted - units };
                self.pay_debts(step.from);
            }
        }
    }

    fn room(&self, step: Step) -> Units {
        let from = &self.tree.members[step.from as usize];
        match step.by {
            _ if from.is_dismissed => 0,
            Means::Way(way) => self.graph.ways[Self::carrier(way)].room,
            // A task may have gone by another of its choices.
            Means::Task(task) => Units::from((self.tasks.seats[task].id() == from.vertex) == (SIGN == PUSH)),
        }
    }

    fn carry(&mut self, step: Step, target: Vertex, units: Units) {
        match step.by {
            Means::Way(way) => self.graph.send(Self::carrier(way), units),
            Means::Task(task) => {
                let seat = if SIGN == PUSH { target } else { self.member(step.from).vertex };
                self.tasks.shift(self.graph, task, seat);
            }
        }
    }
}
