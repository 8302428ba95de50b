//! The steps out of a search's tree, and the distance at which each is due.

use super::{FAR, INSIDE, Means, Member, PUSH, Search, Step};
use crate::mincost::Cost;
use crate::mincost::heap::RadixHeap;
use crate::mincost::ids::{Vertex, Way};

/// `onward` is the step's cost plus the level that it leads to.
#[inline]
fn offer(frontier: &mut RadixHeap<Step>, base: Cost, onward: Cost, step: Step) {
    if onward < FAR {
        frontier.push((base + onward) as u64, step);
    }
}

impl<const SIGN: i64> Search<'_, SIGN> {
    #[inline]
    pub(super) fn onward(&self, way: Way) -> Cost {
        SIGN * self.graph.ways[way].cost + self.level(self.graph.ways[way].head)
    }

    pub(super) fn offer_ways(&mut self, from: u32) {
        let Member { vertex, base, .. } = self.member(from);
        let ways = &self.graph.junctions[vertex].ways;
        self.steps += ways.len() as u64;
        for &way in ways.iter().filter(|&&way| self.graph.ways[Self::carrier(way)].room > 0) {
            let onward = self.onward(way);
            offer(&mut self.tree.frontier, base, onward, Step { from, by: Means::Way(way) });
        }
    }

    /// How many tasks could carry a step from the vertex.
    pub(super) fn tasks_at(&self, vertex: Vertex) -> u64 {
        if SIGN == PUSH {
            self.tasks.residents[vertex].len() as u64
        } else {
            self.graph.junctions[vertex].named.into()
        }
    }

    pub(super) fn offer_tasks(&mut self, from: u32) {
        match self.member(from) {
            member if member.is_dismissed || self.tasks_at(member.vertex) == 0 => {}
            member if SIGN == PUSH => self.offer_residents(from, member),
            member => self.offer_suitors(from, member),
        }
    }

    fn offer_residents(&mut self, from: u32, Member { vertex, base, .. }: Member) {
        for batch in self.tasks.residents[vertex].chunks(32) {
            // Reads with no branch between them, whose cache misses therefore overlap.
            let ends = batch.iter().map(|resident| self.tasks.choices_at_hand(resident));
            std::hint::black_box(
                ends.fold(0, |sum, choices| sum ^ choices[0].cost() ^ choices[choices.len() - 1].cost()),
            );
            for resident in batch {
                let (choices, seated) = (self.tasks.choices_at_hand(resident), resident.seated);
                self.steps += choices.len() as u64;
                let sums = choices.iter().map(|choice| choice.cost() + self.graph.prices[choice.id()]);
                let onward = sums.fold(INSIDE, Cost::min) - seated.cost();
                offer(&mut self.tree.frontier, base, onward, Step { from, by: Means::Task(seated.id()) });
            }
        }
    }

    fn offer_suitors(&mut self, from: u32, Member { vertex, base, .. }: Member) {
        self.steps += (self.tasks.list_suitors(self.graph) + self.tasks.suitors[vertex].len()) as u64;
        for suitor in &self.tasks.suitors[vertex] {
            let seat = self.tasks.seats[suitor.id()];
            let onward = suitor.cost() - seat.cost() + self.level(seat.id());
            offer(&mut self.tree.frontier, base, onward, Step { from, by: Means::Task(suitor.id()) });
        }
    }

    /// They were passed over while the vertex was a member.
    pub(super) fn offer_steps_into(&mut self, vertex: Vertex) {
        let level = self.level(vertex);
        let mut steps = std::mem::take(&mut self.tree.inward);
        for &way in &self.graph.junctions[vertex].ways {
            steps.push((
                self.graph.ways[way].head,
                Means::Way(way.back()),
                -SIGN * self.graph.ways[way].cost,
            ));
        }
        if SIGN == PUSH && self.graph.junctions[vertex].named > 0 {
            self.steps += self.tasks.list_suitors(self.graph) as u64;
            steps.extend(self.tasks.suitors[vertex].iter().map(|suitor| {
                let seat = self.tasks.seats[suitor.id()];
                (seat.id(), Means::Task(suitor.id()), suitor.cost() - seat.cost())
            }));
        } else {
            for resident in &self.tasks.residents[vertex] {
                let (choices, seated) = (self.tasks.choices_at_hand(resident), resident.seated);
                steps.extend(
                    choices
                        .iter()
                        .map(|choice| (choice.id(), Means::Task(seated.id()), choice.cost() - seated.cost())),
                );
            }
        }
        self.steps += steps.len() as u64;
        for (neighbour, by, cost) in steps.drain(..) {
            if let Some(step) =
                self.index_of(neighbour).map(|from| Step { from, by }).filter(|&step| self.room(step) > 0)
            {
                let base = self.member(step.from).base;
                offer(&mut self.tree.frontier, base, cost + level, step);
            }
        }
        self.tree.inward = steps;
    }

    /// Where a step leads now. One that has become dearer since it was offered is offered again instead.
    pub(super) fn target_if_due(&mut self, step: Step) -> Option<Vertex> {
        let Member { vertex, base, .. } = self.member(step.from);
        let (target, onward) = match step.by {
            Means::Way(way) => (self.graph.ways[way].head, self.onward(way)),
            Means::Task(task) => {
                let seat = self.tasks.seats[task];
                let (choice, target) = if SIGN == PUSH {
                    self.tasks.cheapest(task, &self.graph.prices).map(|choice| (choice, choice.id()))?
                } else if self.index_of(seat.id()).is_none() {
                    (self.tasks.choice_of(task, vertex), seat.id())
                } else {
                    return None;
                };
                self.steps += self.tasks.choices(task).len() as u64;
                (target, choice.cost() - seat.cost() + self.level(target))
            }
        };
        if onward == self.distance() - base {
            return Some(target);
        }
        offer(&mut self.tree.frontier, base, onward, step);
        None
    }
}
