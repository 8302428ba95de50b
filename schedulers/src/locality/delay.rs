//! How long it pays to wait for room near the input: by the odds (delay scheduling; Zaharia et al., EuroSys 2010), or by cost.

use ohm_cellstate::limits::MAX_SPAN;
use ohm_cellstate::{Input, Job, NodeId, Room, Span, Stage, StageId, StageIndex, TaskIndex, Time};
use rustc_hash::FxHashSet;

use super::sites::NodeSet;
use super::{Distance, Locality, Site, Spot, listed_input};

const LONGEST_WAIT: Span = Span::from_secs(10);
/// How often room comes free is averaged over about this long.
const RATE_WINDOW: Span = Span::from_secs(30);
/// A stage that has started tasks, and for this many rounds has had no use for far room, has had all that it waited for.
const CONTENT_AFTER_ROUNDS: u64 = 8;
/// One that waits by cost for few nodes may only have had no turn. It has when so many in a row have started there.
const CONTENT_AFTER_TASKS: u32 = 8;
/// Every round tries again those that wait. Where so many do, their nodes are in too great a demand anyway.
const MOST_PASSING: usize = 128;
const INPUTS_SAMPLED: usize = 256;

const LONGEST_WAIT_BY_COST: Span = Span::from_secs(30);
/// A read that could be avoided altogether loads the network and a slot as well, so it is worth a far longer wait.
const FOR_COPIES: Price = Price { foreseen: 0.15, waited: 0.05 };
const FOR_OUTPUT: Price = Price { foreseen: 0.5, waited: 1.0 };

/// What a second of waiting is worth in seconds of reading: one that is still expected, and one that has passed.
#[derive(Clone, Copy, Debug)]
struct Price {
    foreseen: f64,
    waited: f64,
}

impl Price {
    fn terms(self, least_read: Span, expected_wait: Span, now: Time) -> Terms {
        Terms::Cost {
            began: now,
            accepted: least_read + expected_wait.times(self.foreseen),
            growth: self.waited,
        }
    }
}

/// How long a stage passes up room that is far from its input.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Patience {
    /// Until nearer room has most likely come free.
    #[default]
    ByOdds,
    /// Until its wait costs more than the longer read would.
    ByCost,
}

impl Patience {
    /// Whether the stage may wait at all. By cost, one that says how much of its parents' output it reads may too.
    pub(crate) fn applies_to(self, job: &Job, stage: StageIndex) -> bool {
        let stage = job.stage(stage);
        listed_input(stage).is_some()
            || self == Self::ByCost
                && !stage.spec.after.is_empty()
                && stage.spec.input(TaskIndex(0)).is_some()
    }
}

/// Of a stage that has passed up room.
#[derive(Clone, Copy, Debug)]
pub(super) struct Holdout {
    terms: Terms,
    /// How many of its tasks waited at first.
    tasks: u32,
    /// When it last met room that was far from its input.
    round: u64,
    /// How many have started by their input since.
    near_starts: u32,
    /// A good part of the nodes have input for it.
    is_spread: bool,
}

#[derive(Clone, Copy, Debug)]
enum Terms {
    Odds {
        for_node: Time,
        for_rack: Time,
    },
    /// It takes a read of `accepted` from the first, and that grows by so much each second.
    Cost {
        began: Time,
        accepted: Span,
        growth: f64,
    },
}

impl Terms {
    /// When it would take room at such a distance, with such a read.
    fn until(self, distance: Distance, read: Span) -> Time {
        match self {
            Self::Odds { for_node, .. } if distance == Distance::Rack => for_node,
            Self::Odds { for_rack, .. } => for_rack,
            Self::Cost { began, accepted, growth } => {
                began + (read - accepted).max(Span::ZERO).times(1.0 / growth).min(LONGEST_WAIT_BY_COST)
            }
        }
    }
}

impl Locality {
    #[inline]
    pub(super) fn count_releases(&mut self, tasks: usize, now: Time) {
        if now - self.release.1 >= Span::from_secs(1) {
            self.release = (self.release_rate(now), now, 0);
        }
        self.release.2 += tasks;
    }

    fn release_rate(&self, now: Time) -> f64 {
        let ((rate, since, fresh), window) = (self.release, RATE_WINDOW.as_secs_f64());
        (rate + fresh as f64 / window) * (-(now - since).as_secs_f64() / window).exp()
    }

    /// Until when a standing claim is only for nodes with input. It cannot see what it passes up; if the input is spread
    /// widely, that is taken to be little for as long as tasks start.
    pub fn stands_local_until(&mut self, room: &Room, job: &Job, stage: StageIndex, now: Time) -> Time {
        let Some(input) = listed_input(job.stage(stage)) else { return now };
        let id = StageId { job: job.id, stage };
        let until = |own: &Holdout| own.terms.until(Distance::Rack, Distance::Rack.read(input));
        if self
            .waits
            .get(&id)
            .is_some_and(|own| own.is_spread && own.tasks != job.ready_tasks(stage) && until(own) <= now)
        {
            self.waits.remove(&id);
        }
        until(&self.hold_out(room, job, stage, now))
    }

    /// When to look again, if the stage passes up the spot. The clock starts with the first far spot, and tasks that
    /// start near their input do not reset it while the stage still passes up room for others.
    pub fn passes_up(
        &mut self,
        room: &Room,
        job: &Job,
        stage: StageIndex,
        spot: &Spot,
        now: Time,
    ) -> Option<Time> {
        let is_listed = listed_input(job.stage(stage)).is_some();
        if is_listed && spot.distance == Distance::Node
            || !self.patience.applies_to(job, stage)
            || self.passes >= MOST_PASSING
        {
            return None;
        }
        let until = match self.hold_out(room, job, stage, now).terms {
            Terms::Odds { for_node, .. } if now < for_node => for_node,
            terms @ Terms::Odds { .. } => terms.until(spot.distance, Span::ZERO),
            terms @ Terms::Cost { .. } => {
                let (node, task) =
                    (Site::Node(spot.charge.node), spot.task.or(job.stage(stage).waiting.first()));
                let sites = [node, self.around(room, node), Site::Anywhere];
                let routes = self.routes(room, job, stage, task).into_iter();
                terms.until(
                    spot.distance,
                    routes.filter(|(site, _)| sites.contains(site)).map(|(_, read)| read).min()?,
                )
            }
        };
        self.passes += usize::from(now < until);
        (now < until).then_some(until)
    }

    pub(super) fn note_start(&mut self, stage: StageId, distance: Distance) {
        if let Some(Holdout { near_starts, .. }) = self.waits.get_mut(&stage) {
            *near_starts = if distance == Distance::Node { *near_starts + 1 } else { 0 };
        }
    }

    /// The longest read that a stage would accept now, sooner than wait. None if it would accept any.
    pub fn waiting_cost(&mut self, room: &Room, job: &Job, stage: StageIndex, now: Time) -> Option<Span> {
        match self.patience.applies_to(job, stage).then(|| self.holdout(room, job, stage, now).terms)? {
            Terms::Cost { began, accepted, growth } if now - began < LONGEST_WAIT_BY_COST => {
                Some(accepted + (now - began).times(growth))
            }
            _ => None,
        }
    }

    fn hold_out(&mut self, room: &Room, job: &Job, stage: StageIndex, now: Time) -> Holdout {
        let holdout = Holdout { round: self.rounds, near_starts: 0, ..self.holdout(room, job, stage, now) };
        self.waits.insert(StageId { job: job.id, stage }, holdout);
        holdout
    }

    /// The one that the stage is in, or would begin now.
    fn holdout(&mut self, room: &Room, job: &Job, stage: StageIndex, now: Time) -> Holdout {
        let (tasks, round, own) = (job.ready_tasks(stage), self.rounds, job.stage(stage));
        let goes_on = |own: &&Holdout| match own.terms {
            Terms::Cost { .. } if !own.is_spread => own.near_starts < CONTENT_AFTER_TASKS,
            _ => own.tasks == tasks || round <= own.round + CONTENT_AFTER_ROUNDS,
        };
        if let Some(holdout) = self.waits.get(&StageId { job: job.id, stage }).filter(goes_on) {
            return *holdout;
        }
        let terms = match listed_input(own) {
            Some(input) => self.terms_for_copies(room, own, input, now),
            None => self.terms_for_output(room, job, stage, now),
        };
        let is_spread = 4 * FxHashSet::from_iter(next_inputs(own).flat_map(|input| &input.nodes)).len()
            >= self.map(room).ids.len();
        Holdout { terms, tasks, round, near_starts: 0, is_spread }
    }

    fn terms_for_copies(&mut self, room: &Room, stage: &Stage, input: &Input, now: Time) -> Terms {
        let (rate, patience, map) = (self.release_rate(now), self.patience, self.map(room));
        let is_usable = |node: &NodeId| room.is_open(*node) && room.could_hold(stage.shape, *node).is_ok();
        let on_node = |input| map.part(map.copies(input).filter(is_usable).count());
        if patience == Patience::ByCost {
            let next = next_inputs(stage).next().unwrap_or(input);
            let rivals = next_inputs(stage).filter(|other| other.nodes == next.nodes).count().max(1);
            return FOR_COPIES.terms(Span::ZERO, mean_wait(rate, on_node(next) / rivals as f64), now);
        }
        let mut in_racks = NodeSet::default();
        map.copies(input)
            .for_each(|node| in_racks.insert_all(&map.racks[map.rack_of[node.index()] as usize]));
        let [near, far] = [Distance::Rack, Distance::Anywhere].map(|distance| distance.read(input));
        let for_node = now + worthwhile_wait(rate, on_node(input), far);
        Terms::Odds {
            for_node,
            for_rack: for_node + worthwhile_wait(rate, map.part(in_racks.len()), far - near),
        }
    }

    /// Some of the output is far wherever it runs, and the slowest task ends the stage. So it waits only for the best
    /// rack, and expects to wait until there is room there for all of it.
    fn terms_for_output(&mut self, room: &Room, job: &Job, stage: StageIndex, now: Time) -> Terms {
        let (rate, routes) = (self.release_rate(now), self.routes(room, job, stage, None));
        let in_rack = |(site, read): &(Site, Span)| {
            if let Site::Rack(rack) = site { Some((*read, *rack)) } else { None }
        };
        let (read, wait) =
            routes.iter().filter_map(in_rack).min().map_or(Default::default(), |(read, rack)| {
                let map = self.map(room);
                (
                    read,
                    mean_wait(
                        rate,
                        map.part(map.racks[rack as usize].len()) / f64::from(job.ready_tasks(stage)),
                    ),
                )
            });
        FOR_OUTPUT.terms(read, wait, now)
    }
}

fn next_inputs(stage: &Stage) -> impl Iterator<Item = &Input> {
    stage.waiting.iter().take(INPUTS_SAMPLED).filter_map(|task| stage.spec.input(task))
}

/// Until room comes free on one of a part of the nodes.
fn mean_wait(releases_per_s: f64, part: f64) -> Span {
    Span::from_secs_f64((1.0 / (releases_per_s * part)).min(MAX_SPAN.as_secs_f64()))
}

/// The time in which, with 95% certainty, room comes free on one of a part of the nodes; none if even the mean
/// is longer than reading from elsewhere takes.
fn worthwhile_wait(releases_per_s: f64, part: f64, remote_cost: Span) -> Span {
    let mean = mean_wait(releases_per_s, part);
    if mean > remote_cost { Span::ZERO } else { mean.times(20f64.ln()).min(LONGEST_WAIT) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_wait_follows_how_often_room_comes_free() {
        let wait = |rate| (worthwhile_wait(rate, 0.03, Span::from_secs(8)).as_secs_f64() * 1000.0).round();
        assert_eq!([20.0, 2.0, 0.0, 5.0].map(wait), [4993.0, 0.0, 0.0, 10_000.0]);
    }
}
