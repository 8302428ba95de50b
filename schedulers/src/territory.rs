//! Where a thread looks for nodes, and in what order, so that threads which decide at once seldom want the same.

use std::ops::Range;

use crate::Seating;

/// The nodes, cut into a home for each thread.
///
/// A thread fills its own home from the near end. It then visits the others, and fills each from the far end, which
/// its owner comes to last. Jobs are dealt to threads in turn, so those that decide at once are mostly neighbours. The
/// visits therefore go by halves (opposite, then the quarters, then the eighths), and neighbours' meet only late.
#[derive(Debug)]
pub(crate) struct Territory {
    /// Its own first.
    order: Vec<usize>,
    ranges: Vec<Range<usize>>,
    nodes: Option<usize>,
}

impl Territory {
    pub fn of(seating: &Seating) -> Self {
        let (home, homes) = if seating.spec.avoid_conflicts { (seating.home, seating.homes) } else { (0, 1) };
        let (bits, mut order) = (homes.next_power_of_two().ilog2(), Vec::new());
        for visit in 0..1usize << bits {
            let fraction = visit.reverse_bits().unbounded_shr(usize::BITS - bits);
            let other = (home + ((fraction * homes) >> bits)) % homes;
            if !order.contains(&other) {
                order.push(other);
            }
        }
        Self { order, ranges: Vec::new(), nodes: None }
    }

    pub fn resize(&mut self, nodes: usize) {
        if self.nodes.replace(nodes) != Some(nodes) {
            let homes = self.order.len();
            self.ranges =
                self.order.iter().map(|home| nodes * home / homes..nodes * (home + 1) / homes).collect();
        }
    }

    /// Its own home, and then the others in the order of its visits.
    #[inline]
    pub fn ranges(&self) -> &[Range<usize>] {
        &self.ranges
    }
}
