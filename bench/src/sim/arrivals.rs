//! The jobs of a run in the order of their arrival: those listed, those generated, and a trace's.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;

use anyhow::Result;
use itertools::Itertools;
use ohm_cellstate::limits::{MAX_GANG_TASKS, MAX_SPAN};
use ohm_cellstate::{Input, Name, NodeSpec, Span, TaskIndex, Time};
use rand::RngExt;
use rand::seq::IndexedRandom;
use rand_chacha::ChaCha8Rng;
use rand_distr::{Exp1, StandardNormal};

use super::{Plan, Stream};
use crate::scenario::{Shaping, Workload};
use crate::work::{Arrival, Durations};

type Source<'a> = Box<dyn Iterator<Item = Result<Arrival>> + 'a>;

pub(super) struct Arrivals<'a> {
    /// Each with its next job.
    sources: Vec<(Source<'a>, Option<Arrival>)>,
    /// Their positions, by when that job arrives.
    order: BinaryHeap<Reverse<(Time, usize)>>,
}

impl<'a> Arrivals<'a> {
    pub fn new(plan: &'a Plan<'_>, seed: u64) -> Result<Self> {
        let sources = sources(plan, seed).into_iter().map(|source| (source, None)).collect();
        let mut arrivals = Self { sources, order: BinaryHeap::new() };
        (0..arrivals.sources.len()).try_for_each(|at| arrivals.move_on(at))?;
        Ok(arrivals)
    }

    pub fn next_due(&self) -> Option<Time> {
        self.order.peek().map(|Reverse((at, _))| *at)
    }

    /// Says whether there was one.
    #[inline]
    pub fn take_due(&mut self, now: Time, take: impl FnOnce(Arrival)) -> Result<bool> {
        let Some(next) = self.order.peek_mut().filter(|next| next.0.0 <= now) else { return Ok(false) };
        let Reverse((_, source)) = PeekMut::pop(next);
        take(self.sources[source].1.take().expect("a source in the order has a job"));
        self.move_on(source).map(|()| true)
    }

    fn move_on(&mut self, at: usize) -> Result<()> {
        let (source, next) = &mut self.sources[at];
        *next = source.next().transpose()?;
        self.order.extend(next.as_ref().map(|job| Reverse((job.at, at))));
        Ok(())
    }
}

fn sources<'a>(plan: &'a Plan<'_>, seed: u64) -> Vec<Source<'a>> {
    let (scenario, mut sources) = (&plan.scenario, Vec::<Source<'a>>::new());
    sources.push(Box::new(scenario.jobs.iter().cloned().map(Ok)));
    for (position, workload) in scenario.workloads.iter().enumerate() {
        let rng = Stream::Workload(position).of(seed);
        sources.push(Box::new(generate(workload, scenario.load, rng).map(Ok)));
    }
    if let Some(trace) = plan.trace {
        let mut shaper = Shaper::new(plan, seed);
        sources.push(Box::new(trace.jobs().map_ok(move |job| shaper.shape(job))));
    }
    sources
}

pub(super) fn exponential(rng: &mut ChaCha8Rng, mean: Span) -> Span {
    mean.times(rng.sample(Exp1)).min(MAX_SPAN)
}

fn generate(workload: &Workload, load: f64, mut rng: ChaCha8Rng) -> impl Iterator<Item = Arrival> {
    // In seconds, so that gaps under a microsecond still add up.
    let mut clock = 0.0;
    std::iter::repeat_with(move || {
        clock += workload.gap.as_secs_f64() / load * rng.sample::<f64, _>(Exp1);
        let mut job =
            Arrival { at: Time::default() + Span::from_secs_f64(clock), ..workload.template.clone() };
        let most = if job.gang { MAX_GANG_TASKS as u32 } else { u32::MAX };
        let (spec, work) = &mut job.stages[0];
        let tasks = workload.tasks.unwrap_or(0.0) * rng.sample::<f64, _>(Exp1);
        spec.count = (tasks.ceil() as u32).clamp(1, most);
        work.durations = Durations::Same(exponential(&mut rng, workload.duration));
        job
    })
}

/// Applies a scenario's `load` and `[trace]` table to one recorded job after another.
struct Shaper<'a> {
    shaping: &'a Shaping,
    load: f64,
    shaped: usize,
    racks: Vec<Vec<&'a Name>>,
    estimates: ChaCha8Rng,
    skew: ChaCha8Rng,
    blocks: ChaCha8Rng,
}

impl<'a> Shaper<'a> {
    fn new(plan: &'a Plan<'_>, seed: u64) -> Self {
        let by_rack = plan.nodes.iter().sorted_by_key(|node| &node.rack).chunk_by(|node| &node.rack);
        let racks =
            by_rack.into_iter().map(|(_, nodes)| nodes.map(|node: &NodeSpec| &node.name).collect()).collect();
        let (scenario, streams) = (&plan.scenario, [Stream::Estimates, Stream::Skew, Stream::Blocks]);
        let [estimates, skew, blocks] = streams.map(|stream| stream.of(seed));
        Self { shaping: &scenario.shaping, load: scenario.load, shaped: 0, racks, estimates, skew, blocks }
    }

    fn shape(&mut self, mut job: Arrival) -> Arrival {
        let Shaping { queues, users, profiles, estimate_error, deadline, skew, speculate, .. } = self.shaping;
        let turn = self.shaped;
        self.shaped += 1;
        job.at = Time(Span(job.at.0).times(1.0 / self.load).0);
        job.queue = queues.get(turn % queues.len().max(1)).cloned().or(job.queue);
        job.user = users.map(|users| format!("user-{}", turn % users as usize).into()).or(job.user);
        for (spec, work) in &mut job.stages {
            spec.rules.profile = profiles.get(turn % profiles.len().max(1)).copied().or(spec.rules.profile);
            spec.rules.speculate |= *speculate && !job.gang;
            if let Some((error, mean)) = estimate_error.zip(work.durations.mean()) {
                let factor = (error * self.estimates.sample::<f64, _>(StandardNormal)).exp();
                spec.rules.estimate = Some(mean.times(factor).min(MAX_SPAN));
            }
            if let Some(skew) = skew {
                let durations = (0..spec.count).map(TaskIndex).map(|task| {
                    let factor = if self.skew.random_bool(skew.share) { skew.factor } else { 1.0 };
                    work.skews.push(factor as f32);
                    Some(work.durations.of(task)?.times(factor))
                });
                work.durations = durations.collect::<Option<_>>().map_or(Durations::Endless, Durations::Each);
            }
            if let Some(size) = work.unplaced_input {
                spec.inputs = Some((0..spec.count).map(|_| Input { size, nodes: self.replicas() }).collect());
            }
        }
        if let Some(deadline) =
            deadline.filter(|deadline| self.shaped.is_multiple_of(deadline.every as usize))
        {
            let longest = job.stages.iter().filter_map(|(_, work)| work.durations.longest()).max();
            job.deadline = longest.map(|longest| longest.times(deadline.factor));
        }
        job
    }

    /// As HDFS places a block: one copy in one rack, and two in another.
    fn replicas(&mut self) -> Vec<Name> {
        let racks: Vec<_> = self.racks.sample(&mut self.blocks, 2).collect();
        let copies = if racks.len() == 1 { [3, 0] } else { [1, 2] };
        let nodes =
            racks.into_iter().zip(copies).flat_map(|(rack, copies)| rack.sample(&mut self.blocks, copies));
        nodes.map(|name| (*name).clone()).collect()
    }
}
