//! The look ahead, depth first, along ways that are free at the present prices.
//!
//! It keeps vertices that lead straight to an outlet out of the tree. An aggregator with room behind it then costs a
//! search one path, and not all its arcs and tasks.

use super::{Means, Member, Search, Step};
use crate::mincost::graph::SINK;
use crate::mincost::ids::{Vertex, Way};
use crate::mincost::{Cost, Units};

#[derive(Clone, Copy, Debug)]
pub struct Frame {
    member: u32,
    untried: usize,
}

impl<const SIGN: i64> Search<'_, SIGN> {
    /// Sends at most `most` units from `start` to an outlet. If there is none, every vertex on the way joins the tree.
    pub(super) fn drain(&mut self, start: Vertex, mut entry: Option<Step>, most: Units) -> Option<Units> {
        let (kept, mut vertex) = (self.tree.members.len(), start);
        self.tree.trail.clear();
        while self.appetite(vertex) <= 0 {
            let untried = self.graph.junctions[vertex].ways.len();
            self.tree.trail.push(Frame { member: self.tree.members.len() as u32, untried });
            self.admit(vertex, entry);
            let (from, way) = self.next_free_way()?;
            (vertex, entry) = (self.graph.ways[way].head, Some(Step { from, by: Means::Way(way) }));
        }
        let rooms = self.tree.trail.iter().map(|frame| self.graph.ways[self.carrier_from(frame)].room);
        let units = rooms.fold(most.min(self.appetite(vertex)), Units::min);
        for frame in &self.tree.trail {
            self.graph.send(self.carrier_from(frame), units);
        }
        self.release(kept);
        Some(units)
    }

    fn appetite(&self, vertex: Vertex) -> Units {
        let is_bottomless = vertex == SINK || self.graph.junctions[vertex].degree() > self.bounds.degree;
        if is_bottomless { Units::MAX } else { -self.surplus(vertex) }
    }

    fn carrier_from(&self, frame: &Frame) -> Way {
        let junction = &self.graph.junctions[self.member(frame.member).vertex];
        Self::carrier(junction.ways[junction.cursor as usize])
    }

    /// From the last member of the trail that has one, where it leaves the cursor.
    fn next_free_way(&mut self) -> Option<(u32, Way)> {
        while self.steps <= self.bounds.steps {
            let mut frame = self.tree.trail.pop()?;
            let Member { vertex, base, .. } = self.member(frame.member);
            let junction = &self.graph.junctions[vertex];
            let (cursor, count) = (junction.cursor as usize, junction.ways.len());
            let (before, after) = junction.ways.split_at(cursor.min(count));
            let mut untried = after.iter().chain(before).take(frame.untried);
            let Some(skipped) = untried.position(|&way| self.is_free(way, self.distance() - base)) else {
                self.steps += frame.untried as u64;
                self.graph.junctions[vertex].dry_in = self.tree.searches;
                continue;
            };
            let cursor = (before.len() + skipped) % count;
            let way = junction.ways[cursor];
            self.graph.junctions[vertex].cursor = cursor as u32;
            self.steps += skipped as u64 + 1;
            frame.untried -= skipped;
            self.tree.trail.push(frame);
            return Some((frame.member, way));
        }
        None
    }

    fn is_free(&self, way: Way, level: Cost) -> bool {
        self.graph.ways[Self::carrier(way)].room > 0
            && self.onward(way) == level
            && self.graph.junctions[self.graph.ways[way].head].dry_in != self.tree.searches
    }
}
