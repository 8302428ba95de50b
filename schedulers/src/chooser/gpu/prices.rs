//! What the room on a node is worth to the tasks that are expected.
//!
//! A GPU is worth only what those could use of it, as in fragmentation gradient descent (Weng et al., ATC 2023).
//! Unlike there, a class pays more the less room the cell has for it, and CPU and memory count before they run out.

use super::mix::Class;
use super::vacancy::{Constraints, Vacancy, WHOLE};

/// A class bids by the inverse cube of its share of a GPU, down to this share: only small tasks can use the scraps.
const LEAST_SHARE: f32 = 0.1;
/// Added to the part of the free GPUs that a class could use, this bounds its price.
const PLENTY: f32 = 0.25;
/// A class that needs several GPUs pays a premium, which soars as its last nodes go: those are slow to come back.
/// It pays so much for each task that comes at once.
const PREMIUM: f32 = 0.02;
const PREMIUM_PLENTY: f32 = 0.01;
/// A node's CPU and memory feed this many times the GPUs that they would for one class, since tasks of others mix in.
const STRETCH: f32 = 1.5;
/// What GPUs beyond those are still worth.
const UNFED: f32 = 0.25;
/// Times the square of a node's free milli-GPUs. It fills the fullest nodes first, so that others can drain.
const TOGETHERNESS: f32 = 3e-6;
/// For each milli-CPU that is left. Where nothing else tells nodes apart, the tightest fit wins.
const SLACK: f32 = 1e-5;

/// So many classes are judged at once.
const LANES: usize = 16;
type Lanes<T = f32> = [T; LANES];

/// Some classes, a lane each. One that is left over has no constraint, so no node meets it.
#[derive(Clone, Debug, Default)]
struct Buyers {
    constraint: Lanes<Constraints>,
    gpu: Lanes,
    /// The milli-GPUs that go with one milli-CPU, and with one byte.
    gpu_per_cpu: Lanes,
    gpu_per_byte: Lanes,
    price: Lanes,
}

impl Buyers {
    fn of(classes: &[(&Class, Constraints)]) -> Self {
        let mut buyers = Self::default();
        for (lane, (class, constraint)) in classes.iter().enumerate() {
            buyers.constraint[lane] = *constraint;
            buyers.gpu[lane] = class.gpu();
            // A little less, so that rounding rules out no exact fit. What a class does not ask for never runs out.
            [buyers.gpu_per_cpu[lane], buyers.gpu_per_byte[lane]] =
                [class.cpu, class.memory].map(|asked| class.gpu() / (0.9999 * asked).max(1e-6));
        }
        buyers
    }

    /// The milli-GPUs that each class could use.
    #[inline(always)]
    fn usable(&self, vacancy: &Vacancy) -> Lanes {
        let mut usable = [0.0; LANES];
        let mut add = |free: f32| {
            for (usable, gpu) in usable.iter_mut().zip(self.gpu) {
                *usable += if free >= gpu { free } else { 0.0 };
            }
        };
        add((vacancy.whole * WHOLE).into());
        vacancy.parts.iter().for_each(|part| add((*part).into()));
        let [cpu, memory] = [vacancy.cpu, vacancy.memory].map(|free| free.max(1) as f32);
        for (lane, usable) in usable.iter_mut().enumerate() {
            let fed = lesser(cpu * self.gpu_per_cpu[lane], memory * self.gpu_per_byte[lane]);
            let fits = (fed >= self.gpu[lane]) & (vacancy.meets & self.constraint[lane] != 0);
            let partly_fed = UNFED * *usable + (1.0 - UNFED) * lesser(*usable, STRETCH * fed);
            *usable = if fits { partly_fed } else { 0.0 };
        }
        usable
    }
}

/// One instruction, which `f32::min` is not.
#[inline(always)]
fn lesser(a: f32, b: f32) -> f32 {
    if a < b { a } else { b }
}

#[inline(always)]
fn add_products(sums: &mut Lanes, amounts: Lanes, factors: Lanes) {
    for ((sum, amount), factor) in sums.iter_mut().zip(amounts).zip(factors) {
        *sum += amount * factor;
    }
}

#[derive(Debug, Default)]
pub(super) struct Prices(Vec<Buyers>);

impl Prices {
    /// Each class comes with the bit of its constraint, and each vacancy with the number of nodes that have it.
    pub fn new<'a>(
        classes: &[(&Class, Constraints)],
        vacancies: impl Iterator<Item = (&'a Vacancy, usize)>,
    ) -> Self {
        let mut buyers = Vec::from_iter(classes.chunks(LANES).map(Buyers::of));
        let (mut usable, mut all_free) = (vec![[0.0; LANES]; buyers.len()], 1.0);
        for (vacancy, nodes) in vacancies {
            all_free += f32::from(vacancy.gpu()) * nodes as f32;
            for (buyers, usable) in buyers.iter().zip(&mut usable) {
                add_products(usable, buyers.usable(vacancy), [nodes as f32; LANES]);
            }
        }
        let (classes, whole) = (classes.iter().map(|(class, _)| *class), f32::from(WHOLE));
        let bid = |class: &Class| class.tasks / (class.gpu() / whole).clamp(LEAST_SHARE, 1.0).powi(3);
        let demand = |class: &Class| class.tasks * class.gpu();
        let (all_bids, all_demand): (f32, f32) =
            (classes.clone().map(bid).sum(), classes.clone().map(demand).sum());
        let prices = buyers.iter_mut().flat_map(|buyers| &mut buyers.price);
        for ((price, class), usable) in prices.zip(classes).zip(usable.as_flattened()) {
            let part = usable / all_free;
            *price = bid(class) / all_bids / (part + PLENTY).powi(2);
            if class.gpu() > whole {
                *price +=
                    PREMIUM * class.width * demand(class) / all_demand / (part + PREMIUM_PLENTY).powi(3);
            }
        }
        Self(buyers)
    }

    /// The cost of a task that leaves so much of a node that had this worth.
    #[inline]
    pub fn cost(&self, worth: f32, left: &Vacancy) -> f32 {
        worth - self.worth(left) + SLACK * left.cpu as f32
    }

    /// In milli-GPUs, roughly.
    #[inline]
    pub fn worth(&self, vacancy: &Vacancy) -> f32 {
        let mut paid = [0.0; LANES];
        self.0.iter().for_each(|buyers| add_products(&mut paid, buyers.usable(vacancy), buyers.price));
        // In four sums, so that few of the additions wait for one another.
        let sums: [f32; 4] = std::array::from_fn(|at| paid[at] + paid[at + 4] + paid[at + 8] + paid[at + 12]);
        sums.iter().sum::<f32>() + TOGETHERNESS * f32::from(vacancy.gpu()).powi(2)
    }
}
