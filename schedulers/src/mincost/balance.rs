//! Which search runs next.
//!
//! In a round each unbalanced vertex searches alone, within its part of half a pass over the network. That mends what is
//! local. A search may leave its units at a hub, where those of many searches cancel or go on together. If most units
//! were cut short, prices are wrong over a wide area, and all vertices search as one.

use std::cmp::Reverse;

use super::graph::Graph;
use super::ids::Vertex;
use super::search::{Bounds, Ending, Outcome, PULL, PUSH, Search, Tree};
use super::tasks::Tasks;
use super::{Unsolved, Work};

/// A hub has more than this degree, and more than twice that of the search's root.
const HUB_DEGREE: usize = 256;
/// What a search alone may take, however many share the round.
const FEWEST_STEPS: u64 = 100;
/// The share of the imbalance, in tenths, that must be cut short for all to search as one.
const STUCK_TENTHS: u128 = 7;
/// Debts could be passed back and forth for ever. After so many rounds with little gain, searches leave none.
const PATIENCE: u32 = 48;

#[derive(Clone, Copy, Debug)]
enum Turn {
    Alone(Vertex),
    PushAll,
    PullAll,
}

#[derive(Debug, Default)]
struct Progress {
    /// The imbalance when it last fell by an eighth.
    low: Option<u64>,
    rounds_since: u32,
    /// The imbalance at the start of the round.
    shared_by: u64,
    cut_short: u128,
}

/// It keeps its place between solves, so that small budgets add up to a large one.
#[derive(Debug, Default)]
pub struct Balancer {
    tree: Tree,
    /// The next is last.
    agenda: Vec<Turn>,
    roots: Vec<Vertex>,
    progress: Progress,
}

impl Balancer {
    pub fn start_over(&mut self) {
        self.agenda.clear();
        self.progress = Progress::default();
    }

    pub fn solve(&mut self, graph: &mut Graph, tasks: &mut Tasks, budget: &mut Work) -> Result<(), Unsolved> {
        while graph.imbalance > 0 {
            if budget.0 == 0 {
                return Err(Unsolved::OutOfBudget);
            }
            let outcome = match self.agenda.pop() {
                Some(Turn::Alone(root)) => self.search_alone(graph, tasks, root),
                Some(Turn::PushAll) => self.search_as_one::<PUSH>(graph, tasks),
                Some(Turn::PullAll) => self.search_as_one::<PULL>(graph, tasks),
                None => {
                    self.plan(graph);
                    continue;
                }
            };
            budget.0 = budget.0.saturating_sub(outcome.steps);
            // Only the sink anchors prices, so years of edits can carry those of a part without it ever further.
            if outcome.has_drifted {
                graph.forget_prices();
                tasks.reseat_all(graph);
            }
            if outcome.ending == Ending::Trapped {
                self.start_over();
                return Err(Unsolved::Infeasible);
            }
        }
        self.start_over();
        Ok(())
    }

    fn plan(&mut self, graph: &mut Graph) {
        let (progress, imbalance) = (&mut self.progress, graph.imbalance);
        if std::mem::take(&mut progress.cut_short) * 10 > u128::from(imbalance) * STUCK_TENTHS {
            // A pull straight after the first push would often only hand its debts back.
            return self.agenda.extend([Turn::PullAll, Turn::PushAll, Turn::PushAll]);
        }
        if progress.low.is_none_or(|low| imbalance < low - low / 8) {
            (progress.low, progress.rounds_since) = (Some(imbalance), 0);
        } else {
            progress.rounds_since = PATIENCE.min(progress.rounds_since + 1);
        }
        progress.shared_by = imbalance;
        self.list_roots(graph);
        // Hubs go last, with all that they were left.
        self.roots.sort_by_key(|&root| Reverse(graph.junctions[root].degree().max(HUB_DEGREE)));
        self.agenda.extend(self.roots.iter().map(|&root| Turn::Alone(root)));
    }

    fn list_roots(&mut self, graph: &mut Graph) {
        self.roots.clear();
        self.roots.extend(graph.unbalanced().iter().rev());
    }

    fn search_alone(&mut self, graph: &mut Graph, tasks: &mut Tasks, root: Vertex) -> Outcome {
        let (junction, progress) = (&graph.junctions[root], &mut self.progress);
        let half_pass = (graph.ways.rows.len() + tasks.choice_count()) as f64 / 2.0;
        let part = half_pass * junction.excess.unsigned_abs() as f64 / progress.shared_by as f64;
        let is_single_path = progress.rounds_since == PATIENCE;
        let steps =
            (part as u64).saturating_add(FEWEST_STEPS).saturating_mul(1 << (progress.rounds_since / 2));
        let bounds = Bounds {
            steps: if is_single_path { u64::MAX } else { steps },
            degree: HUB_DEGREE.max(2 * junction.degree()),
            is_single_path,
        };
        let outcome = if junction.excess > 0 {
            Search::<PUSH>::new(graph, tasks, &mut self.tree, bounds).run(&[root])
        } else {
            Search::<PULL>::new(graph, tasks, &mut self.tree, bounds).run(&[root])
        };
        if outcome.ending == Ending::CutShort {
            progress.cut_short += u128::from(graph.junctions[root].excess.unsigned_abs());
        }
        outcome
    }

    fn search_as_one<const SIGN: i64>(&mut self, graph: &mut Graph, tasks: &mut Tasks) -> Outcome {
        self.list_roots(graph);
        let bounds = Bounds { steps: u64::MAX, degree: usize::MAX, is_single_path: false };
        Search::<SIGN>::new(graph, tasks, &mut self.tree, bounds).run(&self.roots)
    }
}

/// These states take too long to reach from outside.
#[cfg(test)]
mod tests {
    use super::super::search::MAX_PRICE;
    use super::super::{Network, Work};
    use super::PATIENCE;

    #[test]
    fn prices_that_have_drifted_start_again_from_zero() {
        let mut network = Network::default();
        let [near, far] = [(); 2].map(|()| network.add_vertex());
        network.graph.prices.rows[1..].fill(MAX_PRICE);
        network.add_task(&[(near, 1), (far, 8)]);
        network.add_task(&[(near, 1), (far, 5)]);
        network.set_supply(near, -1);
        network.set_supply(far, -1);
        network.solve(&mut Work(1000)).unwrap();
        assert_eq!(network.total_cost(), 6);
        assert!(network.graph.prices.rows.iter().all(|price| price.abs() < 10));
    }

    #[test]
    fn searches_leave_no_debts_once_patience_is_spent() {
        let mut network = Network::default();
        let [source, narrows] = [(); 2].map(|()| network.add_vertex());
        network.set_supply(source, 5);
        network.add_arc(source, narrows, 1, 1);
        network.add_arc(narrows, Network::SINK, 5, 1);
        network.add_arc(source, Network::SINK, 5, 9);
        (network.balancer.progress.low, network.balancer.progress.rounds_since) = (Some(1), PATIENCE);
        while network.solve(&mut Work(1)).is_err() {
            assert_eq!(network.graph.junctions[narrows].excess, 0);
        }
        assert_eq!(network.total_cost(), 38);
    }
}
