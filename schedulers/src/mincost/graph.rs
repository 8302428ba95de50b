//! The vertices and arcs, with a flow and with prices that prove it the cheapest for the imbalances that it leaves.

use smallvec::SmallVec;

use super::ids::{Arc, Id, Table, Vertex, Way};
use super::{Cost, MAX_ARCS, MAX_VERTICES, Units};

pub const SINK: Vertex = Vertex(0);

#[derive(Clone, Copy, Debug)]
pub struct Residual {
    pub room: Units,
    pub cost: Cost,
    pub head: Vertex,
    /// Where it stands among its tail's ways.
    position: u32,
}

#[derive(Debug, Default)]
pub struct Junction {
    pub ways: SmallVec<[Way; 4]>,
    /// A lack is negative.
    pub excess: Units,
    supply: Units,
    /// How many choices of tasks name it.
    pub named: u32,
    /// The way that last led to an outlet, which is the first to try.
    pub cursor: u32,
    /// The last search that found no free way from here to an outlet.
    pub dry_in: u64,
    /// The last search that dismissed it from its tree.
    pub dismissed_in: u64,
    is_listed: bool,
}

impl Junction {
    pub fn degree(&self) -> usize {
        self.ways.len() + self.named as usize
    }
}

/// No way with room costs less than the fall in price along it.
#[derive(Debug, Default)]
pub struct Graph {
    /// What one more unit at a vertex would cost. The sink's stays 0.
    pub prices: Table<Vertex, Cost>,
    /// May be longer than `prices`, to keep the allocations of a cleared graph.
    pub junctions: Table<Vertex, Junction>,
    pub ways: Table<Way, Residual>,
    /// All excesses and lacks together. The flow is optimal when there are none.
    pub imbalance: u64,
    /// Every vertex with an excess or a lack, but for the sink, and some that no longer have one.
    unbalanced: Vec<Vertex>,
    free_vertices: Vec<Vertex>,
    free_arcs: Vec<Arc>,
}

impl Graph {
    pub fn clear(&mut self) {
        self.prices.rows.clear();
        self.ways.rows.clear();
        self.imbalance = 0;
        self.unbalanced.clear();
        self.free_vertices.clear();
        self.free_arcs.clear();
    }

    pub fn add_vertex(&mut self) -> Vertex {
        if let Some(vertex) = self.free_vertices.pop() {
            self.prices[vertex] = 0;
            return vertex;
        }
        let vertex = self.prices.next_id();
        assert!(vertex.index() < MAX_VERTICES, "a network has at most {MAX_VERTICES} vertices");
        let old = self.junctions.rows.get_mut(vertex.index());
        let mut ways = old.map(|old| std::mem::take(&mut old.ways)).unwrap_or_default();
        ways.clear();
        self.junctions.put(vertex, Junction { ways, ..Junction::default() });
        self.prices.rows.push(0);
        vertex
    }

    pub fn remove_vertex(&mut self, vertex: Vertex) {
        assert!(vertex != SINK && self.junctions[vertex].degree() == 0, "{vertex:?} is still in use");
        self.set_supply(vertex, 0);
        self.free_vertices.push(vertex);
    }

    pub fn set_supply(&mut self, vertex: Vertex, units: Units) {
        let old = std::mem::replace(&mut self.junctions[vertex].supply, units);
        self.credit(vertex, units - old);
    }

    /// With no capacity yet.
    pub fn add_arc(&mut self, tail: Vertex, head: Vertex, cost: Cost) -> Arc {
        let arc = self.free_arcs.pop().unwrap_or(Arc::at(self.ways.rows.len() / 2));
        assert!(arc.index() < MAX_ARCS, "a network has at most {MAX_ARCS} arcs");
        for (way, tail, head, cost) in [(arc.way(), tail, head, cost), (arc.way().back(), head, tail, -cost)]
        {
            let ways = &mut self.junctions[tail].ways;
            self.ways.put(way, Residual { room: 0, cost, head, position: ways.len() as u32 });
            ways.push(way);
        }
        arc
    }

    pub fn remove_arc(&mut self, arc: Arc) {
        self.set_capacity(arc, 0);
        for way in [arc.way(), arc.way().back()] {
            let (tail, position) = (self.tail(way), self.ways[way].position);
            let ways = &mut self.junctions[tail].ways;
            assert_eq!(ways.swap_remove(position as usize), way, "{arc:?} was removed before");
            if let Some(&moved) = ways.get(position as usize) {
                self.ways[moved].position = position;
            }
        }
        self.free_arcs.push(arc);
    }

    pub fn set_capacity(&mut self, arc: Arc, capacity: Units) {
        let over = self.flow(arc) - capacity;
        if over > 0 {
            self.send(arc.way().back(), over);
        }
        self.ways[arc.way()].room = capacity - self.flow(arc);
        self.fill_if_gainful(arc.way());
    }

    pub fn set_cost(&mut self, arc: Arc, cost: Cost) {
        for (way, cost) in [(arc.way(), cost), (arc.way().back(), -cost)] {
            self.ways[way].cost = cost;
            self.fill_if_gainful(way);
        }
    }

    pub fn forget_prices(&mut self) {
        self.prices.rows.fill(0);
        (0..self.ways.rows.len()).for_each(|way| self.fill_if_gainful(Way::at(way)));
    }

    /// Keeps the prices true, at the cost of an imbalance.
    fn fill_if_gainful(&mut self, way: Way) {
        let Residual { room, cost, head, .. } = self.ways[way];
        if room > 0 && cost + self.prices[head] < self.prices[self.tail(way)] {
            self.send(way, room);
        }
    }

    pub fn tail(&self, way: Way) -> Vertex {
        self.ways[way.back()].head
    }

    pub fn flow(&self, arc: Arc) -> Units {
        self.ways[arc.way().back()].room
    }

    pub fn total_cost(&self) -> i128 {
        let arcs = self.ways.rows.chunks_exact(2);
        arcs.map(|ways| i128::from(ways[0].cost) * i128::from(ways[1].room)).sum()
    }

    pub fn send(&mut self, way: Way, units: Units) {
        self.ways[way].room -= units;
        self.ways[way.back()].room += units;
        self.credit(self.tail(way), -units);
        self.credit(self.ways[way].head, units);
    }

    pub fn credit(&mut self, vertex: Vertex, units: Units) {
        if vertex == SINK {
            return;
        }
        let junction = &mut self.junctions[vertex];
        self.imbalance -= junction.excess.unsigned_abs();
        junction.excess += units;
        self.imbalance += junction.excess.unsigned_abs();
        if !junction.is_listed && junction.excess != 0 {
            junction.is_listed = true;
            self.unbalanced.push(vertex);
        }
    }

    pub fn unbalanced(&mut self) -> &[Vertex] {
        self.unbalanced.retain(|&vertex| {
            let junction = &mut self.junctions[vertex];
            junction.is_listed = junction.excess != 0;
            junction.is_listed
        });
        &self.unbalanced
    }
}
