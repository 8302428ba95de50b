//! The tasks of one stage, which are compared with one another.

use std::hash::BuildHasher;

use ohm_cellstate::{AccountId, AttemptId, Job, NodeId, Room, Span, StageIndex, State, Time, Usage};
use rustc_hash::FxBuildHasher;

use super::estimates::Calibration;
use super::health::Health;
use super::kmeans::{Groups, Point};
use super::norm::{Basis, Norm};
use super::pauses::PROMPT;
use super::reference::{Reference, USUAL_VARIANCE, median};
use super::regression::SpeedModel;
use super::track::{LEAST_BANDWIDTH, Track, Tracks};
use super::trials::Trials;

/// How many ended attempts are kept, drawn evenly from all, and how many more are heard in one review.
const KEPT: usize = 64;
const HEARD: usize = 256;
/// However little happens, it is reviewed this often.
const LONGEST_WAIT: Span = Span::from_secs(30);
/// A review of a large stage puts the next off by this much for each task, unless one has slowed down.
const REST_PER_TASK: Span = Span::from_millis(5);
const LONGEST_REST: Span = Span::from_secs(5);
/// Whatever its size, a review costs as much as so many members do.
const FIXED_COST: usize = 6;
/// Silent tasks are judged once one in so many of those that are due has finished. The first may just be short ones.
const QUORUM: usize = 4;
const FEWEST_PEERS: usize = 2;
/// A task's input is far away if fetching it takes longer than is usual by this part of a task's duration.
const FAR_INPUT: f32 = 0.2;

/// How an attempt did, or is doing.
#[derive(Clone, Copy, Debug)]
struct Sample {
    node: NodeId,
    rate: Option<f32>,
    bandwidth: Option<f32>,
    cpus: Option<f32>,
    run_time: f32,
    first_report: Option<f32>,
    fetches_for: f32,
    is_odd: bool,
}

impl Sample {
    fn of(track: &Track) -> Self {
        let [rate, bandwidth] = track.speeds();
        Self {
            node: track.node,
            rate,
            bandwidth,
            cpus: track.cpus(),
            run_time: track.elapsed,
            first_report: track.pauses.first(),
            fetches_for: track.fetches_for,
            is_odd: track.is_odd,
        }
    }
}

#[derive(Clone, Copy, Debug)]
enum Role {
    /// The position of its track.
    Running(usize),
    /// Since the last review.
    Parting,
    Past,
}

#[derive(Clone, Copy, Debug)]
struct Member {
    sample: Sample,
    role: Role,
    /// Of its rate and bandwidth, as they would be on a standard node.
    logs: [Option<f32>; 2],
}

/// What reviews work in.
#[derive(Debug, Default)]
pub(super) struct Bench {
    members: Vec<Member>,
    values: Vec<f32>,
    references: [Reference; 2],
}

impl Bench {
    fn median(&mut self, value: impl Fn(&Member) -> Option<f32>) -> Option<f32> {
        self.values.clear();
        self.values.extend(self.members.iter().filter_map(value));
        median(&mut self.values)
    }
}

#[derive(Debug)]
pub(super) struct Cohort {
    pub account: AccountId,
    /// With some that have ended since the last review.
    pub running: Vec<AttemptId>,
    pub model: SpeedModel,
    /// How long a task takes on a standard node, in seconds, and how many CPUs it keeps busy.
    pub duration: Option<f32>,
    pub cpus: Option<f32>,
    pub trials: Trials,
    /// In the progress of the tasks that have ended, in seconds.
    pub longest_pause: f32,
    /// In seconds, as stated or from earlier runs.
    pub estimate: Option<f32>,
    pub is_over: bool,
    stated_model: SpeedModel,
    moves_data: bool,
    past: Vec<Sample>,
    parting: Vec<Sample>,
    ended: usize,
    successes: usize,
    /// Once they have been asked for since the last review.
    groups: Option<Option<Groups>>,
    pub review_at: Time,
    rests_until: Time,
}

impl Cohort {
    pub fn new(state: &State, job: &Job, stage: StageIndex) -> Self {
        let model = SpeedModel::of(job.stage(stage).profile());
        let estimate = state.known_timing(job, stage).map(|timing| timing.mean.as_secs_f64() as f32);
        Self {
            account: job.account,
            running: Vec::new(),
            model,
            duration: None,
            cpus: None,
            trials: Trials::new(job.stage(stage).spec.count),
            longest_pause: 0.0,
            estimate: estimate.filter(|seconds| *seconds > 0.0),
            is_over: false,
            stated_model: model,
            moves_data: false,
            past: Vec::new(),
            parting: Vec::new(),
            ended: 0,
            successes: 0,
            groups: None,
            review_at: Time::NEVER,
            rests_until: Time::default(),
        }
    }

    pub fn review_soon(&mut self) {
        self.review_at = self.review_at.min(self.rests_until);
    }

    pub fn review_now(&mut self) {
        self.review_at = Time::default();
    }

    /// `usage` is that of a success.
    pub fn note_end(&mut self, track: &Track, usage: Option<Usage>) {
        let sample = usage.map_or_else(
            || Sample::of(track),
            |usage| {
                let run_time = usage.run_time.max(Span::from_millis(1)).as_secs_f64() as f32;
                let bandwidth = (usage.io.0 > 0).then(|| usage.io.0 as f32 / run_time);
                let cpus = Some(usage.cpu_time.as_secs_f64() as f32 / run_time);
                // Or the start-up of a stage of brief tasks would be that of its stragglers.
                let first_report = track.pauses.first().or((run_time <= PROMPT).then_some(run_time));
                Sample {
                    rate: Some(1.0 / run_time),
                    bandwidth,
                    cpus,
                    run_time,
                    first_report,
                    ..Sample::of(track)
                }
            },
        );
        self.successes += usize::from(usage.is_some());
        self.longest_pause = self.longest_pause.max(track.pauses.longest());
        let is_telling = !track.is_long && sample.run_time > 0.0 && (usage.is_some() || !track.is_backup);
        if self.parting.len() < HEARD && is_telling {
            self.parting.push(sample);
        }
        self.review_soon();
    }

    /// Gives each running task its norm, and hears what the ended ones say of their nodes. Returns its cost.
    pub fn review(
        &mut self,
        (room, now): (&Room, Time),
        tracks: &mut Tracks,
        health: &mut Health,
        calibration: Calibration,
        bench: &mut Bench,
    ) -> usize {
        self.muster(tracks, bench);
        let estimate = self.estimate.map(|estimate| calibration.corrected(estimate));
        self.measure(room, health, estimate.map(|(seconds, _)| seconds), bench);
        let steady = self.running.iter().filter_map(|id| tracks.get(*id)).filter(|track| track.is_steady());
        let frontier = [false, true].map(|reports| {
            steady
                .clone()
                .filter(|track| track.rate().is_some() == reports)
                .map(Track::position)
                .fold(0.0, f32::max)
        });
        let is_peer = |member: &&Member| {
            matches!(member.role, Role::Running(_)) && member.logs[usize::from(self.moves_data)].is_some()
        };
        let peers = bench.members.iter().filter(is_peer).count();

        let start_up = bench.median(|member| member.sample.first_report).unwrap_or(0.0);
        let far = bench.median(|member| Some(member.sample.fetches_for)).unwrap_or(0.0)
            + FAR_INPUT * self.duration.unwrap_or(0.0);

        let Bench { members, references, .. } = bench;
        members.sort_unstable_by_key(|member| member.sample.node);
        let groups = members.chunk_by(|a, b| a.sample.node == b.sample.node);
        for (at, reference) in references.iter_mut().enumerate() {
            reference.fit(groups.clone().map(|group| {
                (
                    group.iter().filter_map(move |member| member.logs[at]),
                    health.of(group[0].sample.node).chance,
                )
            }));
        }
        if self.duration.is_some() || self.successes > 0 {
            let usual = references[0].without(None).map(|(log, _)| (-log).exp());
            self.duration = self.duration.into_iter().chain(usual).reduce(f32::min);
        }
        let is_silent = |member: &&Member| member.sample.rate.is_none() && member.logs[0].is_some();
        let silent = members.iter().filter(is_silent).count();
        let has_quorum = QUORUM * self.successes >= self.successes + silent;
        let mut youngest = Span::from_secs(3600);
        for (at, group) in groups.enumerate() {
            let node = group[0].sample.node;
            let [rate, mut bandwidth] = [0, 1].map(|measure| references[measure].without(Some(at)));
            let own_peers = group.iter().filter(is_peer).count();
            let (basis, rate, error) = match (bandwidth.or(rate), estimate) {
                (Some((_, error)), _) if peers - own_peers >= FEWEST_PEERS => (Basis::Peers, rate, error),
                (Some((_, error)), _) => (Basis::Finished, rate, error),
                (None, Some((seconds, error))) => (Basis::Estimate, Some((-seconds.ln(), error)), error),
                (None, None) => match references[0].without(None).filter(|_| group.len() > FEWEST_PEERS) {
                    Some((log, error)) => (Basis::Mates, Some((log, error)), error),
                    None => (Basis::Nothing, None, USUAL_VARIANCE),
                },
            };
            if basis == Basis::Mates {
                bandwidth = references[1].without(None);
            }
            let slowness = self.model.slowness(room.node(node).spec.speeds);
            let here = |usual: Option<(f32, f32)>| usual.map(|(log, _)| log.exp() / slowness);
            let Reference { variance, core_variance, .. } = references[usize::from(bandwidth.is_some())];
            let norm = Norm {
                basis,
                rate: here(rate),
                bandwidth: here(bandwidth),
                is_settled: has_quorum || basis == Basis::Estimate,
                frontier,
                start_up,
                variances: [variance, error],
                // Silent tasks that are late are all alike, which makes the core seem narrow.
                spread: (error + if silent > 1 { variance } else { core_variance }).sqrt(),
                mates: group.iter().filter(|member| !matches!(member.role, Role::Past)).count() as f32,
            };
            for Member { sample, role, .. } in group {
                let is_odd = sample.is_odd || sample.fetches_for > far;
                match role {
                    Role::Running(at) => {
                        tracks.all[*at].is_odd = is_odd;
                        tracks.all[*at].norm = norm;
                        youngest = youngest.min(now - tracks.all[*at].since);
                    }
                    Role::Parting
                        if let Some(lag) = norm.lag(sample.rate, sample.bandwidth, sample.run_time)
                            && let Some(witness) = norm.witness(lag, sample.run_time)
                            && !((is_odd || witness.is_weak) && lag.is_behind()) =>
                    {
                        health.hear_ended(node, witness);
                    }
                    Role::Parting | Role::Past => {}
                }
            }
        }
        self.file_parting();
        self.groups = None;
        self.rests_until = now + Span(REST_PER_TASK.0 * members.len() as i64).min(LONGEST_REST).min(youngest);
        self.review_at = match self.running.is_empty() || members.len() == 1 {
            true => Time::NEVER,
            false => self.rests_until.max(now + youngest.times(0.25).min(LONGEST_WAIT)),
        };
        members.len() + FIXED_COST
    }

    fn muster(&mut self, tracks: &Tracks, bench: &mut Bench) {
        let member = |sample, role| Member { sample, role, logs: [None; 2] };
        bench.members.clear();
        self.running.retain(|id| {
            let at = tracks.position(*id);
            bench.members.extend(at.map(|at| member(Sample::of(&tracks.all[at]), Role::Running(at))));
            at.is_some()
        });
        bench.members.extend(self.parting.iter().map(|sample| member(*sample, Role::Parting)));
        bench.members.extend(self.past.iter().map(|sample| member(*sample, Role::Past)));
    }

    /// Fits the model of speed, finds what is usual, and gives the members their logarithms.
    fn measure(&mut self, room: &Room, health: &Health, estimate: Option<f32>, bench: &mut Bench) {
        let speeds = |member: &Member| room.node(member.sample.node).spec.speeds;
        self.moves_data =
            bench.median(|member| member.sample.bandwidth).is_some_and(|usual| usual >= LEAST_BANDWIDTH);
        self.cpus = bench.median(|member| member.sample.cpus);
        if bench.members.windows(2).any(|pair| speeds(&pair[0]) != speeds(&pair[1])) {
            let speed = |sample: &Sample| if self.moves_data { sample.bandwidth } else { sample.rate };
            let usual = bench.median(|member| speed(&member.sample)).unwrap_or(1.0);
            let sound = bench.members.iter().filter(|member| health.of(member.sample.node).chance < 0.5);
            let took = |member: &Member| Some((speeds(member), (usual / speed(&member.sample)?).min(10.0)));
            self.model = self.stated_model.fitted(&Vec::from_iter(sound.filter_map(took)));
        }
        let model = self.model;
        let standard = |member: &Member, speed: Option<f32>| Some(speed? * model.slowness(speeds(member)));
        let shown = bench.median(|member| standard(member, member.sample.rate)).map(f32::recip).or(estimate);
        for member in &mut bench.members {
            // A silent task that is late shows that tasks can take so long. If all are, none straggles.
            let at_most = standard(member, Some(member.sample.run_time.recip()));
            let late = at_most.filter(|rate| shown.is_some_and(|duration| rate.recip() > duration));
            let bandwidth = standard(member, member.sample.bandwidth.filter(|_| self.moves_data));
            member.logs =
                [standard(member, member.sample.rate).or(late), bandwidth].map(|speed| Some(speed?.ln()));
        }
        bench.values.clear();
        bench.values.extend(bench.members.iter().filter_map(|member| Some(-member.logs[0]?)));
        bench.values.extend(estimate.map(f32::ln));
        self.duration = median(&mut bench.values).map(f32::exp);
    }

    fn file_parting(&mut self) {
        for sample in self.parting.drain(..) {
            self.ended += 1;
            match FxBuildHasher.hash_one(self.ended) as usize % self.ended {
                _ if self.past.len() < KEPT => self.past.push(sample),
                at if at < KEPT => self.past[at] = sample,
                _ => {}
            }
        }
    }

    /// Those that run, and those that have succeeded.
    pub fn size(&self) -> usize {
        self.running.len() + self.successes
    }

    /// How long its tasks took, for each second of its estimate.
    pub fn overrun(&self) -> Option<f32> {
        Some(self.duration.filter(|_| self.successes > 0)? / self.estimate?)
    }

    fn point(&self, sample: &Sample) -> Option<Point> {
        let rate = sample.rate.unwrap_or(sample.run_time.recip());
        Some([rate, if self.moves_data { sample.bandwidth? } else { rate }]).filter(|_| sample.run_time > 0.0)
    }

    /// Whether k-means sets the task apart from its siblings, or they are too few for that.
    pub fn sets_apart(&mut self, track: &Track, tracks: &Tracks, gap: f32) -> bool {
        const FEWEST_TASKS: usize = 4;
        if self.running.len() + self.past.len() < FEWEST_TASKS {
            return true;
        }
        if self.groups.is_none() {
            let running = self.running.iter().filter_map(|id| tracks.get(*id)).map(Sample::of);
            let past = self.past.iter().copied().filter(|sample| sample.rate.is_some());
            let points = running.chain(past).filter_map(|sample| self.point(&sample));
            self.groups = Some(Groups::with_stragglers(&Vec::from_iter(points), gap));
        }
        let groups = self.groups.as_ref().and_then(Option::as_ref);
        groups.zip(self.point(&Sample::of(track))).is_some_and(|(groups, point)| groups.is_in_slowest(point))
    }
}
