//! The min-cost-flow solver, against successive shortest paths.

use std::collections::BTreeMap;

use ohm_schedulers::mincost::{Arc, Cost, MAX_COST, MAX_UNITS, Network, Task, Units, Unsolved, Vertex, Work};
use rand::seq::{IndexedRandom, IteratorRandom};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

const SINK: Vertex = Network::SINK;

#[derive(Clone, Copy)]
struct Link<V> {
    tail: V,
    head: V,
    capacity: Units,
    cost: Cost,
}

/// The least cost, if there is a flow. Vertex 0 is the sink.
fn oracle(mut excess: Vec<Units>, links: &[Link<usize>]) -> Option<i128> {
    excess[0] = -excess[1..].iter().sum::<Units>();
    let back = |link: &Link<usize>| Link { tail: link.head, head: link.tail, capacity: 0, cost: -link.cost };
    let mut ways: Vec<_> = links.iter().flat_map(|link| [*link, back(link)]).collect();
    let mut total = 0;
    let mut path: Vec<usize> = Vec::new();
    let mut gainful: Vec<usize> = (0..ways.len()).step_by(2).filter(|&way| ways[way].cost < 0).collect();
    loop {
        let units = if let Some(way) = gainful.pop() {
            path.push(way);
            ways[way].capacity
        } else if excess.iter().any(|&units| units > 0) {
            let mut distances: Vec<_> = excess.iter().map(|&units| (units > 0).then_some(0)).collect();
            let (mut entries, mut has_changed) = (vec![None; excess.len()], true);
            while std::mem::take(&mut has_changed) {
                for (index, way) in ways.iter().enumerate().filter(|(_, way)| way.capacity > 0) {
                    if let Some(distance) = distances[way.tail].map(|distance| distance + way.cost)
                        && distances[way.head].is_none_or(|known| distance < known)
                    {
                        (distances[way.head], entries[way.head], has_changed) =
                            (Some(distance), Some(index), true);
                    }
                }
            }
            let ends = (0..excess.len()).filter(|&end| excess[end] < 0 && distances[end].is_some());
            let end = ends.min_by_key(|&end| distances[end])?;
            path.extend(std::iter::successors(entries[end], |&way| entries[ways[way].tail]));
            let most = excess[ways[path[path.len() - 1]].tail].min(-excess[end]);
            path.iter().fold(most, |most, &way| most.min(ways[way].capacity))
        } else {
            return Some(total);
        };
        for way in path.drain(..) {
            ways[way].capacity -= units;
            ways[way ^ 1].capacity += units;
            excess[ways[way].tail] -= units;
            excess[ways[way].head] += units;
            total += i128::from(units) * i128::from(ways[way].cost);
        }
    }
}

/// A network beside a plain record of it.
struct Mirror {
    network: Network,
    supplies: BTreeMap<Vertex, Units>,
    arcs: BTreeMap<Arc, Link<Vertex>>,
    tasks: BTreeMap<Task, Vec<(Vertex, Cost)>>,
}

impl Mirror {
    fn new(mut network: Network) -> Self {
        network.clear();
        Self { network, supplies: [(SINK, 0)].into(), arcs: BTreeMap::new(), tasks: BTreeMap::new() }
    }

    fn vertex(&mut self) -> Vertex {
        let vertex = self.network.add_vertex();
        assert!(self.supplies.insert(vertex, 0).is_none());
        vertex
    }

    fn supply(&mut self, vertex: Vertex, units: Units) {
        self.network.set_supply(vertex, units);
        self.supplies.insert(vertex, units);
    }

    fn arc(&mut self, tail: Vertex, head: Vertex, capacity: Units, cost: Cost) {
        let arc = self.network.add_arc(tail, head, capacity, cost);
        assert!(self.arcs.insert(arc, Link { tail, head, capacity, cost }).is_none());
    }

    fn task(&mut self, choices: Vec<(Vertex, Cost)>) {
        assert!(self.tasks.insert(self.network.add_task(&choices), choices).is_none());
    }

    fn remove_any_task(&mut self, random: &mut ChaCha8Rng) {
        if let Some(&task) = self.tasks.keys().choose(random) {
            self.network.remove_task(task);
            self.tasks.remove(&task);
        }
    }

    fn remove_vertex(&mut self, vertex: Vertex) {
        let arcs = self.arcs.extract_if(.., |_, link| link.tail == vertex || link.head == vertex);
        arcs.for_each(|(arc, _)| self.network.remove_arc(arc));
        let tasks = self.tasks.extract_if(.., |_, choices| choices.iter().any(|choice| choice.0 == vertex));
        tasks.for_each(|(task, _)| self.network.remove_task(task));
        self.network.remove_vertex(vertex);
        self.supplies.remove(&vertex);
    }

    fn change_any_arc(&mut self, random: &mut ChaCha8Rng, change: impl FnOnce(&mut Link<Vertex>)) {
        if let Some((&arc, link)) = self.arcs.iter_mut().choose(random) {
            change(link);
            self.network.set_capacity(arc, link.capacity);
            self.network.set_cost(arc, link.cost);
        }
    }

    /// Solves in steps of `budget`, and returns whether there is a flow.
    #[track_caller]
    fn check(&mut self, budget: u64, seed: u64) -> bool {
        let mut results = std::iter::repeat_with(|| self.network.solve(&mut Work(budget))).take(1 << 20);
        let result = results.find(|result| *result != Err(Unsolved::OutOfBudget)).expect("it makes progress");
        let index: BTreeMap<Vertex, usize> = self.supplies.keys().copied().zip(0..).collect();
        let mut supplies: Vec<Units> = self.supplies.values().copied().collect();
        let (mut links, mut kept, mut paid) = (Vec::new(), supplies.clone(), 0);
        for (&arc, &Link { tail, head, capacity, cost }) in &self.arcs {
            let flow = self.network.flow(arc);
            assert!((0..=capacity).contains(&flow), "seed {seed}");
            links.push(Link { tail: index[&tail], head: index[&head], capacity, cost });
            kept[index[&tail]] -= flow;
            kept[index[&head]] += flow;
            paid += i128::from(flow) * i128::from(cost);
        }
        for (&task, choices) in &self.tasks {
            let tail = supplies.len();
            supplies.push(1);
            links.extend(choices.iter().map(|&(head, cost)| Link {
                tail,
                head: index[&head],
                capacity: 1,
                cost,
            }));
            if let Some(seat) = self.network.choice(task) {
                kept[index[&seat]] += 1;
                paid += i128::from(choices.iter().filter(|choice| choice.0 == seat).min().unwrap().1);
            }
        }
        assert_eq!(result.ok().map(|()| paid), oracle(supplies, &links), "seed {seed}");
        assert_eq!(self.network.total_cost(), paid, "seed {seed}");
        assert!(result.is_err() || kept[1..].iter().all(|&units| units == 0), "seed {seed}");
        result.is_ok()
    }
}

#[test]
fn any_graph_gets_the_least_cost_after_any_edits() {
    let (mut mirror, mut outcomes) = (Mirror::new(Network::default()), [0; 2]);
    for seed in 0..600 {
        let random = &mut ChaCha8Rng::seed_from_u64(seed);
        let dearest = [1, 4, 1000, MAX_COST][seed as usize % 4];
        let (costs, widest) =
            (-dearest * (seed as Cost / 4 % 2)..=dearest, *[2, 9, 1000].choose(random).unwrap());
        mirror = Mirror::new(mirror.network);
        for _ in 0..12 {
            for _ in 0..random.random_range(1..30) {
                let [tail, head] = [(); 2].map(|()| *mirror.supplies.keys().choose(random).unwrap());
                let (capacity, cost) = (random.random_range(0..=widest), random.random_range(costs.clone()));
                match random.random_range(0..20) {
                    0..2 => {
                        let vertex = mirror.vertex();
                        mirror.arc(vertex, tail, 2 * widest, dearest);
                        mirror.arc(head, vertex, 2 * widest, dearest);
                    }
                    2..8 => mirror.arc(tail, head, capacity, cost),
                    8..12 => {
                        let vertices =
                            mirror.supplies.keys().copied().sample(random, 3).into_iter().chain([tail]);
                        mirror.task(
                            vertices.map(|vertex| (vertex, random.random_range(costs.clone()))).collect(),
                        );
                    }
                    12 => mirror.remove_any_task(random),
                    13..15 => mirror.supply(tail, 2 * capacity - widest),
                    15 => mirror.change_any_arc(random, |link| link.capacity = capacity),
                    16..18 => mirror.change_any_arc(random, |link| link.cost = cost),
                    18 if tail != SINK && random.random() => mirror.remove_vertex(tail),
                    _ => _ = mirror.network.solve(&mut Work(20)),
                }
            }
            outcomes[usize::from(mirror.check(*[1, u64::MAX].choose(random).unwrap(), seed))] += 1;
        }
    }
    assert!(outcomes[0] > 200 && outcomes[1] > 3000, "{outcomes:?} infeasible and solved");
}

/// Quincy's graph, with racks of ten machines and share bounds as steep arcs.
struct Cluster {
    mirror: Mirror,
    aggregator: Vertex,
    /// With their racks.
    machines: Vec<(Vertex, Vertex)>,
    jobs: Vec<Vertex>,
    dearest: Cost,
    random: ChaCha8Rng,
}

impl Cluster {
    fn new(racks: usize, slots: Units, tasks: usize, dearest: Cost, seed: u64) -> Self {
        let mut mirror = Mirror::new(Network::default());
        let (aggregator, mut machines) = (mirror.vertex(), Vec::new());
        for _ in 0..racks {
            let rack = mirror.vertex();
            mirror.arc(aggregator, rack, 10 * slots, 0);
            for _ in 0..10 {
                let machine = mirror.vertex();
                mirror.arc(rack, machine, slots, 0);
                mirror.arc(machine, SINK, slots, 0);
                machines.push((machine, rack));
            }
        }
        let jobs: Vec<_> = (0..racks).map(|_| mirror.vertex()).collect();
        for &job in &jobs {
            mirror.arc(job, SINK, 3 * slots, 0);
            mirror.arc(job, SINK, MAX_UNITS, 10_000_000_000);
        }
        let mut cluster =
            Self { mirror, aggregator, machines, jobs, dearest, random: ChaCha8Rng::seed_from_u64(seed) };
        (0..tasks).for_each(|_| cluster.arrive());
        cluster
    }

    fn arrive(&mut self) {
        let Self { random, dearest, machines, .. } = self;
        let remote = random.random_range(0..=*dearest);
        let waiting = (*self.jobs.choose(random).unwrap(), remote + random.random_range(0..=*dearest));
        let mut choices = vec![(self.aggregator, remote), waiting];
        for pool in [&machines[..machines.len() / 5], machines] {
            let (machine, rack) = *pool.choose(random).unwrap();
            choices.extend([(machine, random.random_range(0..=remote / 2)), (rack, remote * 3 / 4)]);
        }
        self.mirror.task(choices);
    }

    fn steps_to_solve(&mut self) -> u64 {
        let mut budget = Work(u64::MAX);
        self.mirror.network.solve(&mut budget).unwrap();
        u64::MAX - budget.0
    }

    fn replace(&mut self, tasks: usize) {
        for _ in 0..tasks {
            self.mirror.remove_any_task(&mut self.random);
            self.arrive();
        }
    }
}

#[test]
fn clusters_get_the_least_cost_at_any_load_round_after_round() {
    for seed in 0..12 {
        let (slots, dearest) = ([12, 8, 7, 4][seed as usize % 4], [2, 1000, 10_000_000][seed as usize % 3]);
        let mut cluster = Cluster::new(5, slots, 400, dearest, seed);
        for (tasks, budget) in [(1, u64::MAX), (10, 1), (100, 500), (0, u64::MAX)] {
            assert!(cluster.mirror.check(budget, seed));
            cluster.replace(tasks);
        }
    }
}

#[test]
fn work_grows_with_the_cluster_and_not_with_costs_ties_or_steep_arcs() {
    for (racks, dearest) in [(20, 2), (20, 10_000_000), (200, 2), (200, 1000), (200, 10_000_000)] {
        for load_percent in [90, 100, 110, 135, 200] {
            let tasks = racks * load_percent;
            let steps = Cluster::new(racks, 10, tasks, dearest, 1).steps_to_solve();
            assert!(steps < 150 * tasks as u64, "{steps} steps: {racks} racks, {load_percent}%, {dearest}");
        }
    }
}

#[test]
fn a_warm_solve_costs_what_changed() {
    let mut cluster = Cluster::new(200, 10, 16_000, 10_000_000, 1);
    let cold = cluster.steps_to_solve();
    for (&arc, link) in &cluster.mirror.arcs {
        cluster.mirror.network.set_capacity(arc, link.capacity);
        cluster.mirror.network.set_cost(arc, link.cost);
    }
    assert_eq!(cluster.mirror.network.solve(&mut Work(0)), Ok(()));
    let rounds = (0..50).map(|_| {
        cluster.replace(1);
        cluster.steps_to_solve()
    });
    let warm = rounds.sum::<u64>() / 50;
    assert!(warm * 200 < cold, "{warm} steps warm, {cold} cold");
}

#[test]
fn small_budgets_add_up_to_the_same_placement() {
    let [mut whole, mut pieced] = [(); 2].map(|()| Cluster::new(20, 10, 2200, 5, 1).mirror);
    whole.network.solve(&mut Work(u64::MAX)).unwrap();
    assert_eq!(pieced.network.solve(&mut Work(0)), Err(Unsolved::OutOfBudget));
    assert!((0..).take_while(|_| pieced.network.solve(&mut Work(100)).is_err()).count() > 20);
    assert!(whole.tasks.keys().all(|&task| whole.network.choice(task) == pieced.network.choice(task)));
}

#[test]
fn the_optimum_beats_greedy_and_follows_share_bounds() {
    let mut network = Network::default();
    let [m0, m1, m2, a, b] = [(); 5].map(|()| network.add_vertex());
    let [.., a_waits, b_waits] = [(m0, 1), (m1, 1), (m2, 1), (a, 3), (b, 1)]
        .map(|(vertex, capacity)| network.add_arc(vertex, SINK, capacity, 0));
    let tasks = [(a, [2, 3, 10, 10]), (a, [0, 4, 8, 10]), (a, [4, 4, 0, 10]), (b, [2, 2, 0, 5])]
        .map(|(job, costs)| network.add_task(&[m0, m1, m2, job].into_iter().zip(costs).collect::<Vec<_>>()));
    let solve = |network: &mut Network| {
        network.solve(&mut Work(u64::MAX)).unwrap();
        (network.total_cost(), tasks.map(|task| network.choice(task).unwrap()))
    };
    assert_eq!(solve(&mut network), (8, [m1, m0, m2, b]));

    // Job a runs exactly two tasks, and job b its one.
    network.set_supply(a, -1);
    network.set_capacity(a_waits, 0);
    network.set_capacity(b_waits, 0);
    assert_eq!(solve(&mut network), (12, [a, m0, m2, m1]));
}

#[test]
fn a_task_with_no_choice_is_infeasible_until_it_is_removed() {
    let mut network = Network::default();
    let task = network.add_task(&[]);
    assert_eq!((network.solve(&mut Work(9)), network.choice(task)), (Err(Unsolved::Infeasible), None));
    network.remove_task(task);
    assert_eq!(network.solve(&mut Work(9)), Ok(()));
}

#[test]
fn the_largest_costs_and_supplies_do_not_overflow() {
    let mut network = Network::default();
    let source = (0..1000).fold(SINK, |head, _| {
        let tail = network.add_vertex();
        network.add_arc(tail, head, Units::MAX, MAX_COST);
        tail
    });
    network.set_supply(source, MAX_UNITS);
    network.solve(&mut Work(u64::MAX)).unwrap();
    assert_eq!(network.total_cost(), 1000 * i128::from(MAX_COST) * i128::from(MAX_UNITS));
}

#[test]
#[should_panic(expected = "is beyond")]
fn a_larger_cost_is_refused() {
    Network::default().add_task(&[(SINK, MAX_COST + 1)]);
}
