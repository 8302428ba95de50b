//! Drives real schedulers in virtual time on one thread. A task lasts its `estimate`, or for ever.

use std::ops::{Deref, DerefMut};

use ohm_cellstate::*;
use ohm_schedulers::*;

use crate::fixture::*;

pub fn lineup(schedulers: &[&str], queues: &[&str]) -> Lineup {
    Lineup::new(
        schedulers.iter().map(|keys| table(keys)).collect(),
        Vec::from_iter(queues.iter().map(|keys| table(keys))).into(),
    )
    .unwrap()
}

/// The simplest policy.
pub fn place_everything(round: &mut Round<'_>) {
    while let Some(user) = round.next_user() {
        round.serve(user);
    }
}

pub struct Driver {
    fixture: Fixture,
    pub schedulers: Vec<Scheduler>,
    pub results: Vec<TransactionResult>,
}

impl Deref for Driver {
    type Target = Fixture;
    fn deref(&self) -> &Fixture {
        &self.fixture
    }
}

impl DerefMut for Driver {
    fn deref_mut(&mut self) -> &mut Fixture {
        &mut self.fixture
    }
}

impl Driver {
    pub fn new(schedulers: &[&str], queues: &[&str], nodes: &[&str]) -> Self {
        Self::of(&lineup(schedulers, queues), nodes)
    }

    pub fn of(lineup: &Lineup, nodes: &[&str]) -> Self {
        let mut fixture = Fixture::unconfigured();
        let seatings = fixture.step(|cell| {
            for (number, capacity) in nodes.iter().enumerate() {
                cell.join(NodeSpec::new(&format!("n{number}"), amounts(capacity))).unwrap();
            }
            lineup.install(cell).unwrap()
        });
        let schedulers = seatings.into_iter().map(|seating| Scheduler::new(seating, &fixture.cell)).collect();
        Self { fixture, schedulers, results: Vec::new() }
    }

    /// One scheduler for `default` and the given queues, which must be `q` or below it.
    pub fn single(settings: &str, queues: &[&str], nodes: &[&str]) -> Self {
        Self::new(&[&format!("name = 's', queues = ['default', 'q'], {settings}")], queues, nodes)
    }

    pub fn decide(&mut self, scheduler: usize) -> Proposal {
        let scheduler = &mut self.schedulers[scheduler];
        scheduler.catch_up_with(&self.fixture.cell);
        scheduler.decide(self.fixture.cell.now())
    }

    pub fn finish_round(&mut self, scheduler: usize, proposal: &Proposal) {
        let receipt = self.fixture.step(|cell| cell.commit(proposal));
        let scheduler = &mut self.schedulers[scheduler];
        scheduler.catch_up_with(&self.fixture.cell);
        scheduler.hear(proposal, &receipt, self.fixture.cell.now());
        let claiming =
            proposal.transactions.iter().zip(&receipt.verdicts).filter(|(made, _)| !made.claims.is_empty());
        self.results.extend(claiming.map(|(_, verdict)| verdict.result));
    }

    /// Runs rounds in which all schedulers decide from the same version, until none has anything to propose.
    pub fn settle(&mut self) {
        for _ in 0..1000 {
            let proposals: Vec<_> =
                (0..self.schedulers.len()).map(|scheduler| self.decide(scheduler)).collect();
            let version = self.state().version();
            proposals
                .iter()
                .enumerate()
                .for_each(|(scheduler, proposal)| self.finish_round(scheduler, proposal));
            if proposals.iter().all(|proposal| proposal.transactions.is_empty())
                && version == self.state().version()
                && !self.schedulers.iter().any(Scheduler::has_news)
            {
                return;
            }
        }
        panic!("the schedulers do not come to rest");
    }

    /// Moves one second on, and ends the tasks that have lasted their estimate.
    pub fn end_due_tasks(&mut self) {
        self.pass(seconds(1));
        let state = self.state();
        let is_due = |attempt: &&Attempt| {
            let estimate = state.stage(attempt.task.stage_id()).unwrap().spec.rules.estimate;
            estimate.is_some_and(|estimate| attempt.since + estimate <= state.time())
        };
        let due: Vec<_> = state.attempts().filter(is_due).map(|attempt| attempt.id).collect();
        self.step(|cell| due.into_iter().for_each(|attempt| cell.end(attempt, Exit::SUCCESS.into())));
    }

    pub fn tick(&mut self) {
        self.end_due_tasks();
        self.settle();
    }

    pub fn run(&mut self, keys: &str) -> JobId {
        let job = self.submit(keys);
        self.settle();
        job
    }

    pub fn running<const N: usize>(&self, jobs: [JobId; N]) -> [u64; N] {
        jobs.map(|job| self.counts(job)[1])
    }

    /// How many seconds pass before a task of the job starts, while `each_second` goes on.
    pub fn wait_of(&mut self, job: JobId, mut each_second: impl FnMut(&mut Self)) -> u32 {
        let has_started = |second: &u32| {
            if *second > 0 {
                each_second(self);
                self.tick();
            }
            self.counts(job)[1] > 0
        };
        (0..300).find(has_started).expect("the job starves")
    }

    pub fn why(&self, job: JobId) -> (Reason, String) {
        let explanation = self
            .schedulers
            .iter()
            .find_map(|scheduler| scheduler.explain(stage(job), self.cell.now()))
            .unwrap();
        (explanation.reason, explanation.detail)
    }

    pub fn count(&self, result: TransactionResult) -> usize {
        self.results.iter().filter(|own| **own == result).count()
    }
}
