//! The mix of GPU tasks that have been submitted lately, as a guess at those to come.

use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::sync::Arc;

use ohm_cellstate::{Amounts, Bytes, Milli, Shape};
use rustc_hash::FxBuildHasher;

const MOST_CLASSES: usize = 64;
/// A larger stage counts as so many tasks, or one array would wipe out all that is known.
const MOST_TASKS: u32 = 64;
/// Each time it has aged so much, all that is known fades by [`FADING`]. That halves it in about 1,400 jobs.
const FADE_EVERY: usize = 256;
const FADING: f32 = 0.88;
/// A class that has faded to less of a task is forgotten, which bounds their number.
const FORGOTTEN: f32 = 0.25;
/// How many leading bits of their CPU demands the tasks of a class share, unless that makes too many classes.
const FINEST: u32 = 4;

/// Equal for shapes that may run on the same nodes, room aside.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Constraint(u64);

impl Constraint {
    pub fn of(shape: &Shape) -> Self {
        Self(FxBuildHasher.hash_one((shape.wanted_labels(), &shape.tolerate)))
    }
}

/// Tasks that ask for much the same.
#[derive(Clone, Debug)]
pub(super) struct Class {
    /// The first of them.
    pub example: Arc<Shape>,
    pub constraint: Constraint,
    pub tasks: f32,
    /// Means over the tasks: how many came together, their milli-CPU and their bytes.
    pub width: f32,
    pub cpu: f32,
    pub memory: f32,
}

type Classes = BTreeMap<(Constraint, [i64; 3]), Class>;

impl Class {
    fn of(shape: &Arc<Shape>, tasks: u32) -> Self {
        Self {
            example: shape.clone(),
            constraint: Constraint::of(shape),
            tasks: tasks as f32,
            width: tasks as f32,
            cpu: shape.demand.cpu.0 as f32,
            memory: shape.demand.memory.0 as f32,
        }
    }

    /// In milli-GPUs.
    pub fn gpu(&self) -> f32 {
        self.example.demand.gpu.0 as f32
    }

    /// Joins the class that is like it to so many `bits`. The GPU demand matters most, and memory least.
    fn join(self, classes: &mut Classes, bits: u32) {
        let Amounts { cpu, memory, gpu, .. } = self.example.demand;
        let amounts = [(gpu.0, bits + 4), (cpu.0, bits), (memory.0, bits.saturating_sub(1))];
        let key = (self.constraint, amounts.map(|(amount, bits)| rounded_up(amount, bits)));
        let class = classes.entry(key).or_insert_with(|| Self { tasks: 0.0, ..self.clone() });
        class.tasks += self.tasks;
        for (mean, own) in
            [(&mut class.width, self.width), (&mut class.cpu, self.cpu), (&mut class.memory, self.memory)]
        {
            *mean += (own - *mean) * self.tasks / class.tasks;
        }
    }
}

/// To so many leading bits. With none, all amounts are alike.
pub(super) fn rounded_up(amount: i64, bits: u32) -> i64 {
    if amount <= 0 || bits == 0 {
        return 0;
    }
    let step = 1 << (amount.ilog2() + 1).saturating_sub(bits);
    (amount + step - 1) & -step
}

#[derive(Debug, Default)]
pub(super) struct Mix {
    seen: Classes,
    age: usize,
    summary: Vec<Class>,
    /// How many tasks the summary stands for, and how many have been seen since.
    summarised: f32,
    unsummarised: f32,
}

impl Mix {
    /// One for each stage seen, and one more for each doubling of its tasks: an array says less than as many jobs.
    pub fn age(&self) -> usize {
        self.age
    }

    pub fn learn(&mut self, shape: &Arc<Shape>, tasks: u32) {
        if shape.demand.gpu.0 == 0 || tasks == 0 {
            return;
        }
        let tasks = tasks.min(MOST_TASKS);
        Class::of(shape, tasks).join(&mut self.seen, FINEST);
        self.unsummarised += tasks as f32;
        let fadings = self.age / FADE_EVERY;
        self.age += 1 + tasks.ilog2() as usize;
        if self.age / FADE_EVERY > fadings {
            self.seen.retain(|_, class| {
                class.tasks *= FADING;
                class.tasks >= FORGOTTEN
            });
        }
    }

    /// Those that use most GPUs first. Until it has seen a GPU task, it expects the plainest: one GPU and one CPU.
    pub fn classes(&mut self) -> &[Class] {
        if self.unsummarised > self.summarised / 16.0 {
            self.summarise();
        } else if self.summary.is_empty() {
            let plainest = Amounts::new(Milli::ONE, Bytes(0), Milli::ONE);
            self.summary.push(Class::of(&Arc::new(plainest.into()), 1));
        }
        &self.summary
    }

    fn summarise(&mut self) {
        self.summary = self.seen.values().cloned().collect();
        for bits in (0..FINEST).rev() {
            if self.summary.len() > MOST_CLASSES {
                let mut coarser = Classes::new();
                self.summary.drain(..).for_each(|class| class.join(&mut coarser, bits));
                self.summary.extend(coarser.into_values());
            }
        }
        let weight = |class: &Class| class.tasks * class.gpu().max(Milli::ONE.0 as f32);
        self.summary.sort_by(|a, b| weight(b).total_cmp(&weight(a)));
        self.summary.truncate(MOST_CLASSES);
        (self.summarised, self.unsummarised) = (self.summary.iter().map(|class| class.tasks).sum(), 0.0);
    }
}
