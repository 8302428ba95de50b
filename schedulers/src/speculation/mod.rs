//! The speculation scheduler: finds stragglers among the running tasks of every policy, and launches backups.
//!
//! Like a [`Scheduler`](crate::Scheduler) it has no thread and no clock. A driver brings it the changes and the
//! [`Signal`]s, calls [`Speculator::pass`], and has the cell [oversee](Cell::oversee) the result.

mod cohort;
mod diagnosis;
mod estimates;
mod health;
mod kmeans;
mod launch;
mod meter;
mod nodes;
mod norm;
mod pauses;
mod reference;
mod regression;
mod settings;
mod symptoms;
mod targets;
mod track;
mod trials;
mod twins;
mod waiting;
mod watch;

use ohm_cellstate::{
    AccountId, AttemptId, Cell, Grounds, Job, JobId, NodeId, Oversight, Proposal, Scope, Seat, Signal, Span,
    StageId, State, TaskId, ThreadId, Time,
};
use rustc_hash::FxHashMap;

use self::cohort::Bench;
use self::diagnosis::Findings;
pub use self::diagnosis::Restraint;
use self::estimates::Calibration;
use self::health::Health;
pub use self::kmeans::{Groups, Point};
use self::launch::Budget;
use self::norm::Lag;
pub use self::settings::SpeculationSpec;
use self::symptoms::Diagnosis;
use self::targets::Targets;
use self::waiting::Waiting;
use self::watch::{Books, Watch};
use crate::Update;

/// With nothing to watch for so long it drops its replica, which would cost a cell that never speculates.
const DOZES_AFTER: Span = Span::from_secs(300);
/// In members of cohorts. Reviews beyond it wait for the next pass.
const REVIEWED_PER_PASS: usize = 120_000;

/// A straggler that has no backup.
#[derive(Clone, Debug, PartialEq)]
pub struct Straggler {
    pub task: TaskId,
    pub node: NodeId,
    pub grounds: Grounds,
    pub restraint: Restraint,
}

pub struct Speculator {
    spec: SpeculationSpec,
    id: ThreadId,
    /// None while it dozes.
    watch: Option<Watch>,
    needed_at: Time,
    health: Health,
    calibrations: FxHashMap<AccountId, Calibration>,
    bench: Bench,
    findings: Findings,
}

impl Speculator {
    /// For a cell that a [`Lineup`](crate::Lineup) has configured. It dozes until its first update.
    pub fn new(spec: SpeculationSpec, cell: &Cell) -> Self {
        let scheduler = cell.state().layout().scheduler_id(Seat::SPECULATION).expect("every lineup seats it");
        let (health, calibrations, bench, findings) = Default::default();
        let (id, needed_at) = (ThreadId { scheduler, thread: 0 }, cell.now());
        Self { spec, id, watch: None, needed_at, health, calibrations, bench, findings }
    }

    /// Whether it should wake in a cell that it knows nothing of.
    pub fn is_needed(&self, state: &State) -> bool {
        self.has_work(state) || state.room().nodes().any(|(_, node)| node.status.is_set_aside_as_slow())
    }

    fn has_work(&self, state: &State) -> bool {
        self.spec.enabled && state.jobs().any(Job::speculates)
    }

    pub fn id(&self) -> ThreadId {
        self.id
    }

    pub fn spec(&self) -> &SpeculationSpec {
        &self.spec
    }

    pub fn configure(&mut self, spec: SpeculationSpec) {
        self.watch.iter_mut().for_each(|watch| watch.books.nodes.outdate());
        self.spec = spec;
    }

    /// None while it dozes. It should then be given an update only when there is news for it.
    pub fn state(&self) -> Option<&State> {
        self.watch.as_ref().map(|watch| watch.replica.state())
    }

    /// Whether a pass could do anything with no task to watch.
    pub fn has_nodes_aside(&self) -> bool {
        self.watch.as_ref().is_some_and(|watch| watch.books.nodes.has_any_aside())
    }

    /// Takes what [`Speculator::catch_up`] needs. This is the only part of a pass that needs the cell.
    pub fn fetch(&self, cell: &Cell) -> Update {
        match self.state().and_then(|state| cell.changes_since(state.version())) {
            Some(batches) => Update::Batches(batches.cloned().collect()),
            None => Update::Copy(Box::new(cell.replica(Scope::Cell)), Vec::new()),
        }
    }

    pub fn catch_up(&mut self, update: Update) {
        match (update, &mut self.watch) {
            (Update::Copy(replica, _), watch) => {
                self.needed_at = replica.state().time();
                *watch = Some(Watch::new(*replica, watch.take()));
            }
            (Update::Batches(batches), Some(watch)) => {
                batches.iter().for_each(|batch| watch.apply(batch, &mut self.health))
            }
            (Update::Batches(_), None) => {}
        }
    }

    /// A signal of an attempt that it has not yet heard of is dropped, so catch up first.
    #[inline]
    pub fn hear(&mut self, signal: &Signal) {
        self.watch.iter_mut().for_each(|watch| watch.books.hear(signal));
    }

    pub fn pass(&mut self, now: Time) -> Oversight {
        let Some(mut watch) = self.watch.take() else { return Oversight::default() };
        let proposal = Proposal { by: self.id, seen: watch.replica.state().version(), ..Proposal::default() };
        let mut oversight = Oversight { proposal, ..Oversight::default() };
        self.findings = Findings::default();
        watch.books.nodes.refresh(watch.replica.state().room(), &self.spec);
        watch.books.locality.refresh(watch.replica.state());
        if self.spec.enabled {
            watch.books.tracks.all.iter_mut().for_each(|track| track.advance(now));
            self.review(&mut watch, now);
            let (slow, suspects) = self.survey(&mut watch, now);
            let room = watch.replica.state().room();
            oversight.slow_nodes = watch.books.nodes.set_aside(&slow, &self.health, &self.spec, (room, now));
            self.diagnose(&mut watch, suspects, now);
        }
        self.act(&mut watch, now, &mut oversight);

        let is_idle = watch.books.tracks.all.is_empty() && !watch.books.nodes.has_any_aside();
        if !is_idle || now - self.needed_at >= DOZES_AFTER && self.has_work(watch.replica.state()) {
            self.needed_at = now;
        }
        self.watch = (now - self.needed_at < DOZES_AFTER).then_some(watch);
        oversight
    }

    /// Reviews the cohorts that are due, the longest due first.
    fn review(&mut self, watch: &mut Watch, now: Time) {
        let (Books { cohorts, tracks, .. }, room) = (&mut watch.books, watch.replica.state().room());
        let mut due = Vec::from_iter(cohorts.iter_mut().filter(|(_, cohort)| cohort.review_at <= now));
        due.sort_unstable_by_key(|(stage, cohort)| (cohort.review_at, **stage));
        let (mut reviewed, mut over) = (0, Vec::new());
        for (stage, cohort) in due {
            let calibration = self.calibrations.entry(cohort.account).or_default();
            reviewed += cohort.review((room, now), tracks, &mut self.health, *calibration, &mut self.bench);
            if cohort.is_over {
                cohort.overrun().into_iter().for_each(|overrun| calibration.learn(overrun));
                over.push(*stage);
            }
            if reviewed >= REVIEWED_PER_PASS {
                break;
            }
        }
        over.iter().for_each(|stage| _ = cohorts.remove(stage));
    }

    /// Hears what every task says of its node. Returns the slow nodes, and the attempts that need a closer look.
    fn survey(&mut self, watch: &mut Watch, now: Time) -> (Vec<NodeId>, Vec<(StageId, AttemptId)>) {
        let (Books { tracks, nodes, .. }, state) = (&mut watch.books, watch.replica.state());
        for attempt in nodes.away().flat_map(|node| state.attempts_on(node)) {
            tracks.get_mut(attempt.id).into_iter().for_each(|track| track.is_odd = true);
        }
        let (slow_log, mut suspects) = (self.spec.slow_speed().ln(), Vec::new());
        let mut behind = Vec::new();
        for (at, track) in tracks.all.iter().enumerate() {
            let lag = track.lag();
            self.health.hear_running(track.node, track.clue(lag));
            if !track.is_odd && track.is_steady() && lag.is_some_and(Lag::may_be_behind) {
                behind.push((at, track.node));
            }
            if track.is_backup || track.is_resting() || lag.is_some_and(|lag| lag.log <= slow_log) {
                suspects.push((track.stage, track.attempt));
            }
        }
        let slow = self.health.judge(now, self.spec.slow_speed());
        for (at, _) in behind.into_iter().filter(|(_, node)| self.health.of(*node).is_sound_now(now)) {
            tracks.all[at].is_odd = true;
        }
        let doubtful = slow.iter().copied().chain(nodes.away()).chain(nodes.weak().iter().copied());
        let attempts =
            doubtful.flat_map(|node| state.attempts_on(node)).filter_map(|attempt| tracks.get(attempt.id));
        suspects.extend(attempts.map(|track| (track.stage, track.attempt)));
        suspects.sort_unstable();
        suspects.dedup();
        (slow, suspects)
    }

    fn diagnose(&mut self, watch: &mut Watch, suspects: Vec<(StageId, AttemptId)>, now: Time) {
        let state = watch.replica.state();
        for (_, attempt) in &suspects {
            watch.books.compare_twins(*attempt, state, &mut self.health, self.spec.slow_speed());
        }
        let Books { tracks, cohorts, nodes, .. } = &mut watch.books;
        let diagnosis = Diagnosis { spec: &self.spec, state, now, health: &self.health, nodes };
        let mut attempts = Vec::new();
        for own in suspects.chunk_by(|a, b| a.0 == b.0) {
            attempts.clear();
            attempts.extend(own.iter().map(|(_, attempt)| *attempt));
            let cohort = cohorts.get_mut(&own[0].0).expect("a track has a cohort");
            diagnosis.examine(cohort, &attempts, tracks, &mut self.findings);
        }
    }

    fn act(&mut self, watch: &mut Watch, now: Time, oversight: &mut Oversight) {
        let (Books { tracks, nodes, .. }, state) = (&mut watch.books, watch.replica.state());
        let backups = tracks
            .all
            .iter()
            .filter(|track| track.is_backup)
            .filter_map(|track| state.attempt(track.attempt));
        let backups =
            Vec::from_iter(backups.filter(|backup| backup.stop.is_some() || state.is_spare(backup)));
        if backups.is_empty() && self.findings.cases.is_empty() && !nodes.has_any_aside() {
            return;
        }
        let mut waiting = Waiting::of(state, now);
        nodes.restore(&waiting, &self.health, &self.spec, (state, now), oversight);
        oversight.slow_nodes.retain(|(node, ..)| !oversight.restored.contains(node));
        let mut budget = Budget { used: Default::default(), backups: backups.len() as u32 };
        backups.iter().for_each(|backup| budget.used.add(&state.room().shape(backup.charge.shape).demand, 1));
        oversight.recalled = waiting.displaced(state, backups, &self.findings.leading);
        // Being displaced says nothing against another try.
        for original in oversight.recalled.iter().filter_map(|id| state.twin(*id)) {
            tracks
                .get_mut(original.id)
                .into_iter()
                .for_each(|track| track.backups = track.backups.saturating_sub(1));
        }
        oversight.recalled.append(&mut self.findings.recalled);
        let targets = Targets::new(&self.health, &waiting, now);
        oversight.proposal.transactions =
            watch.launch(&mut self.findings, budget, targets, (&self.spec, now));
    }

    /// Those of a job, as of the last pass.
    pub fn stragglers(&self, job: JobId) -> Vec<Straggler> {
        let restrained = self.findings.restrained.iter().filter_map(|(case, restraint)| {
            let attempt = self.state()?.attempt(case.attempt).filter(|attempt| attempt.task.job == job)?;
            Some(Straggler {
                task: attempt.task,
                node: attempt.charge.node,
                grounds: case.grounds(),
                restraint: *restraint,
            })
        });
        let mut stragglers = Vec::from_iter(restrained);
        stragglers.sort_by_key(|straggler| straggler.task);
        stragglers
    }
}
