//! How long it pays to wait for room near the input (delay scheduling; Zaharia et al., EuroSys 2010).

use ohm_cellstate::{Bytes, Input, Job, Room, Span, StageId, StageIndex, Time};
use rustc_hash::FxHashSet;

use super::sites::{Map, NodeSet};
use super::{Distance, Locality, listed_input};

const LONGEST_WAIT: Span = Span::from_secs(10);
/// How often room comes free is averaged over about this long.
const RATE_WINDOW: Span = Span::from_secs(30);
/// A stage that has started tasks, and for this many rounds has had no use for far room, has had all that it waited for.
const CONTENT_AFTER_ROUNDS: u64 = 8;
const INPUTS_SAMPLED: usize = 256;

/// Of a stage that has passed up room.
#[derive(Debug)]
pub(super) struct Holdout {
    /// Until when it waits for a node, and for a rack.
    until: [Time; 2],
    /// How many of its tasks waited at first.
    tasks: u32,
    /// When it last met room that was far from its input.
    round: u64,
    /// A good part of the nodes have input for it.
    is_spread: bool,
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
        let id = StageId { job: job.id, stage };
        if self
            .waits
            .get(&id)
            .is_some_and(|own| own.is_spread && own.tasks != job.ready_tasks(stage) && own.until[0] <= now)
        {
            self.waits.remove(&id);
        }
        self.holds_out_until(room, job, stage, Distance::Rack, now)
    }

    /// Until when a stage passes up room at this distance. The clock starts with the first call, and tasks that start
    /// near their input do not reset it while the stage still passes up room for others.
    pub fn holds_out_until(
        &mut self,
        room: &Room,
        job: &Job,
        stage: StageIndex,
        distance: Distance,
        now: Time,
    ) -> Time {
        let Some(input) = listed_input(job.stage(stage)).filter(|_| distance > Distance::Node) else {
            return now;
        };
        let (rate, map) = (self.release_rate(now), self.map.get_or_insert_with(|| Map::of(room)));
        let (id, tasks, round) = (StageId { job: job.id, stage }, job.ready_tasks(stage), self.rounds);
        if self
            .waits
            .get(&id)
            .is_some_and(|own| own.tasks != tasks && own.round + CONTENT_AFTER_ROUNDS < round)
        {
            self.waits.remove(&id);
        }
        let holdout = self.waits.entry(id).or_insert_with(|| {
            let mut in_racks = NodeSet::default();
            map.copies(input)
                .for_each(|node| in_racks.insert_all(&map.racks[map.rack_of[node.index()] as usize]));
            let wait =
                |nodes: usize, cost| worthwhile_wait(rate, nodes as f64 / map.ids.len().max(1) as f64, cost);
            let (near, far) =
                (Input::transfer_time(input.size, Bytes(0)), Input::transfer_time(Bytes(0), input.size));
            let for_node = now + wait(map.copies(input).count(), far);
            let own = job.stage(stage);
            let inputs = own.waiting.iter().take(INPUTS_SAMPLED).filter_map(|task| own.spec.input(task));
            let is_spread =
                4 * FxHashSet::from_iter(inputs.flat_map(|input| &input.nodes)).len() >= map.ids.len();
            Holdout {
                is_spread,
                until: [for_node, for_node + wait(in_racks.len(), far - near)],
                tasks,
                round,
            }
        });
        holdout.round = round;
        holdout.until[distance as usize - 1]
    }
}

/// The time in which, with 95% certainty, room comes free on one of a part of the nodes; none if even the mean
/// is longer than reading from elsewhere takes.
fn worthwhile_wait(releases_per_s: f64, part: f64, remote_cost: Span) -> Span {
    let mean = 1.0 / (releases_per_s * part);
    if mean > remote_cost.as_secs_f64() {
        Span::ZERO
    } else {
        Span::from_secs_f64(20f64.ln() * mean).min(LONGEST_WAIT)
    }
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
