//! `weighted`: jobs go by a weight from their priority, their demand, the distance to their input and their wait
//! (after Zhu et al., 2015). Jobs with a deadline stand in a second queue, ahead, for just the room that they need.

use std::cmp::Reverse;

use ohm_cellstate::{Amounts, Change, Job, Span, Start, State, Time, Timing};

use crate::{Candidate, Distance, Habits, LineId, Policy, Rank, Ranked, Round, SchedulerSpec};

/// A job that has started nothing for this long, or for this many of its own tasks if that is longer, goes ahead of all
/// weights, and so gets a hold. With one fixed time, a busy cell would serve all its jobs by age.
const FULL_WAIT: Span = Span::from_secs(300);
const FULL_WAIT_IN_TASKS: f64 = 10.0;
/// A wait counts from this part of a full one, and is looked at again each time that it has doubled.
const LEAST_WAIT: f64 = 1.0 / 16.0;
/// Demand runs from 0 to 1 between these, on a log scale, in the seconds that the whole cell would need.
const DEMANDS: [f64; 2] = [0.001, 10_000.0];
/// While other jobs wait, those with deadlines go first only within this part of the cell.
const URGENT_PART: f64 = 0.8;
/// A job that has met that bound is an ordinary one for this long, or until it changes.
const CROWDED_OUT_FOR: Span = Span::from_secs(10);
/// So that a cell with little room near any input does not rank every job again in each round.
const DISTANCES_PER_ROUND: usize = 64;

#[derive(Clone, Copy)]
enum Tier {
    Urgent,
    AtRisk,
    Starving,
    Ordinary,
}

pub(super) fn build(_: &SchedulerSpec) -> Box<dyn Policy> {
    Box::<Weighted>::default()
}

#[derive(Default)]
struct Weighted {
    /// By this thread's jobs that have a deadline.
    urgent_use: Amounts,
    drafted: Amounts,
}

impl Policy for Weighted {
    fn habits(&self) -> Habits {
        Habits {
            ranking: |own| urgency(own).unwrap_or_else(|until| ordinary(own, Distance::Node, until)),
            ..Habits::default()
        }
    }

    fn restart(&mut self, state: &State) {
        self.urgent_use = Amounts::default();
        for stage in state.jobs().filter(|job| job.deadline.is_some()).flat_map(|job| &job.stages) {
            self.urgent_use.add(&stage.spec.shape.demand, stage.running.into());
        }
    }

    fn observe(&mut self, run: &[Change], state: &State) {
        let (task, charge, sign) = match &run[0] {
            Change::Placed(own) | Change::Promoted(own) if own.start != Start::Queued => {
                (own.task, own.charge, 1)
            }
            Change::Ended(own) if !own.was_queued => (own.task, own.charge, -1),
            _ => return,
        };
        if state.job(task.job).is_some_and(|job| job.deadline.is_some()) {
            self.urgent_use.add(&state.room().shape(charge.shape).demand, sign * run.len() as i64);
        }
    }

    fn decide(&mut self, round: &mut Round<'_>) {
        if !round.is_rehearsal() {
            self.drafted = Amounts::default();
        }
        let mut distances = 0;
        while let Some(user) = round.next_user() {
            let Some((head, line)) = round.front(user) else { continue };
            let (now, is_urgent) = (round.now(), head.rank.tier <= Tier::AtRisk as u8);
            if is_urgent && self.is_crowded(round) {
                round.rerank(line, |own| ordinary(own, Distance::Node, now + CROWDED_OUT_FOR));
            } else if !is_urgent && distances < DISTANCES_PER_ROUND && weigh_distance(round, line) {
                distances += 1;
            } else {
                let is_alone = !is_urgent && round.waiting(user) == 1 && round.line_count() == 1;
                let tasks = round.place(line, if is_alone { u32::MAX } else { 1 });
                let has_deadline = |job: &Job| job.deadline.is_some();
                if tasks == 0 {
                    round.pass(user);
                } else if round.state().job(head.stage.job).is_some_and(has_deadline) {
                    self.drafted
                        .add(&round.state().room().shape(round.line(line).shape()).demand, tasks.into());
                }
            }
        }
    }
}

impl Weighted {
    fn is_crowded(&self, round: &Round<'_>) -> bool {
        let mut used = self.urgent_use.clone();
        used.add(&self.drafted, 1);
        part_of_cell(&used, round.state()) * f64::from(round.threads()) >= URGENT_PART
    }
}

fn part_of_cell(amounts: &Amounts, state: &State) -> f64 {
    amounts.dominant(state.room().ledger().capacity()).map_or(0.0, |(_, part)| part)
}

/// A job is ranked as if there were room by its input. Says whether there is not, and it has been moved back for that.
fn weigh_distance(round: &mut Round<'_>, line: LineId) -> bool {
    let distance = round.distance(line).filter(|distance| *distance > Distance::Node);
    distance.is_some_and(|distance| round.rerank(line, |own| ordinary(own, distance, own.now)))
}

/// Where priority evicts it must also go first, or a task would be started only to be evicted.
fn rank(own: &Candidate<'_>, tier: Tier, order: i64) -> Rank {
    let evicts = own.state.layout().queue(own.job.queue).preempt;
    Rank { priority: Reverse(if evicts { own.job.priority } else { 0 }), tier: tier as u8, order }
}

fn weight(priority: i32, demand: f64, distance: Distance, wait: f64) -> f64 {
    let nearness = 1.0 - distance as usize as f64 / Distance::Anywhere as usize as f64;
    0.04 * f64::from(priority) + 0.2 * (1.0 - demand) + 0.2 * nearness + 0.2 * wait
}

fn ordinary(own: &Candidate<'_>, distance: Distance, until: Time) -> Ranked {
    let task = own.state.known_timing(own.job, own.stage).map(|timing| timing.mean);
    let task = task.or(own.job.stage(own.stage).spec.rules.time_limit).unwrap_or_default();
    let full = FULL_WAIT.max(task.times(FULL_WAIT_IN_TASKS));
    let waited = (own.now - own.served).as_secs_f64() / full.as_secs_f64();
    if waited >= 1.0 {
        return Ranked { rank: rank(own, Tier::Starving, (own.served + full).0), until };
    }
    let wait = if waited < LEAST_WAIT { 0.0 } else { waited.log2().floor().exp2() };
    let order = (-1e9 * weight(own.job.priority, demand(own), distance, wait)) as i64;
    let doubles = own.served + full.times(LEAST_WAIT.max(2.0 * wait)) + Span(1);
    Ranked { rank: rank(own, Tier::Ordinary, order), until: until.min(doubles) }
}

/// The work that the job has still to start.
fn demand(own: &Candidate<'_>) -> f64 {
    let Candidate { state, job, .. } = *own;
    let work = job.stage_ids().map(|id| {
        let stage = job.stage(id.stage);
        let tasks = stage.waiting.len() - if id.stage == own.stage { own.drafted } else { 0 };
        let part = part_of_cell(&stage.spec.shape.demand, state);
        f64::from(tasks) * part * state.timing(job, id.stage).mean.as_secs_f64()
    });
    let [least, most] = DEMANDS;
    ((work.sum::<f64>() / least).ln() / (most / least).ln()).clamp(0.0, 1.0)
}

/// The job's rank in the queue of deadlines or, if it has no need of that, when to look again.
fn urgency(own: &Candidate<'_>) -> Result<Ranked, Time> {
    let Candidate { state, job, now, .. } = *own;
    let deadline = job.deadline.filter(|deadline| now < *deadline).ok_or(Time::NEVER)?;
    let (stage, timing) = (job.stage(own.stage), state.timing(job, own.stage));
    let later = job.stage_ids().filter(|id| job.stage(id.stage).opened.is_none());
    let left = later.fold(deadline - now, |left, id| left - state.timing(job, id.stage).longest());
    let (running, tasks) = (stage.running + own.drafted, stage.running + stage.waiting.len());
    let ranked = |tier, until| Ok(Ranked { rank: rank(own, tier, deadline.0), until });
    // Its need grows as time runs out, and sooner the less there is.
    let slack = left - timing.longest();
    let soon = now + Span(slack.0 / 8).max(Span::from_secs(1));
    match slots_needed(tasks, timing, left) {
        // Room for a job that is as good as late would only be taken from others.
        None if state.known_timing(job, own.stage).is_none() => ranked(Tier::AtRisk, deadline),
        None if left < timing.mean => Err(Time::NEVER),
        None => ranked(Tier::AtRisk, now + (left - timing.mean) + Span(1)),
        Some(slots) if running < slots => ranked(Tier::Urgent, now + slack + Span(1)),
        Some(_) => Err(soon),
    }
}

/// Greedy placement of n tasks on k slots ends within (n − 1) × mean ÷ k + longest. None if no number is enough.
fn slots_needed(tasks: u32, timing: Timing, left: Span) -> Option<u32> {
    let slack = u128::try_from((left - timing.longest()).0).ok()?;
    let work = u128::from(tasks.saturating_sub(1)) * timing.mean.0 as u128;
    Some(if slack == 0 { tasks } else { work.div_ceil(slack).clamp(1, tasks.max(1).into()) as u32 })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_weight_adds_up_its_four_parts() {
        let cases =
            [(8, 0.5, Distance::Anywhere, 0), (5, 0.1, Distance::Node, 60), (2, 0.1, Distance::Rack, 300)];
        let percent = |(priority, demand, distance, wait)| {
            (100.0 * weight(priority, demand, distance, f64::from(wait) / FULL_WAIT.as_secs_f64())).round()
        };
        assert_eq!(cases.map(percent), [42.0, 62.0, 56.0]);
    }

    #[test]
    fn a_job_needs_more_slots_as_its_deadline_nears() {
        let timing = Timing { samples: 3, mean: Span::from_secs(30), deviation: Span::from_secs(10) };
        let slots = |left| slots_needed(20, timing, Span::from_secs(left));
        assert_eq!(
            [9999, 240, 200, 51, 50, 49].map(slots),
            [Some(1), Some(3), Some(4), Some(20), Some(20), None]
        );
    }
}
