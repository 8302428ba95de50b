//! A cell for tests. After each step it recounts everything, and checks that the log alone leads to the same state.

#![allow(dead_code, reason = "the tests of two crates each use a part")]

use ohm_cellstate::*;

pub struct Fixture {
    pub cell: Cell,
    /// Built from the encoded log, as a restarted server's state is.
    pub follower: State,
    pub finished: Archive,
    /// A fact that cannot be refused has been given, so nodes may be overfull.
    pub may_overfill: bool,
}

pub fn seconds(seconds: i64) -> Span {
    Span::from_secs(seconds)
}

/// Such as `"cpu=4 memory=8Gi gpu=2 licence=1"`.
pub fn amounts(text: &str) -> Amounts {
    let mut amounts = Amounts::default();
    for (name, value) in text.split_whitespace().map(|pair| pair.split_once('=').unwrap()) {
        match Resource::from_name(name) {
            Resource::Cpu => amounts.cpu = value.parse().unwrap(),
            Resource::Memory => amounts.memory = value.parse().unwrap(),
            Resource::Gpu => amounts.gpu = value.parse().unwrap(),
            Resource::Named(name) => amounts.add_named(&name, value.parse().unwrap()),
        }
    }
    amounts
}

/// The keys of an inline TOML table.
pub fn table<T: serde::de::DeserializeOwned>(keys: &str) -> T {
    T::deserialize(toml::de::ValueDeserializer::parse(&format!("{{ {keys} }}")).unwrap()).unwrap()
}

pub fn request(keys: &str) -> JobRequest {
    JobRequest { command: Some(vec!["true".into(), "{}".into()]), ..table(keys) }
}

pub fn stage(job: JobId) -> StageId {
    StageId { job, stage: StageIndex(0) }
}

impl Fixture {
    /// Schedulers `a` and `b` serve the queues of their names; `a` serves `default` too.
    pub fn new(queues: &[&str]) -> Self {
        let seat = |name: &str, queues: &[&str]| Seat {
            name: name.into(),
            queues: queues.iter().map(|q| (*q).into()).collect(),
            lending: Lending::ByWeight,
        };
        let mut fixture = Self::unconfigured();
        let queues: Vec<_> = queues.iter().map(|keys| table(keys)).collect();
        fixture
            .step(|cell| cell.configure(&queues.into(), &[seat("a", &["a", "default"]), seat("b", &["b"])]))
            .unwrap();
        fixture
    }

    pub fn unconfigured() -> Self {
        let cell = Cell::open(State::default(), Time::default());
        Self { cell, follower: State::default(), finished: Archive::new(), may_overfill: false }
    }

    pub fn with_nodes(nodes: &[&str]) -> Self {
        let mut fixture = Self::new(&[]);
        nodes.iter().for_each(|capacity| _ = fixture.node(capacity));
        fixture
    }

    pub fn state(&self) -> &State {
        self.cell.state()
    }

    pub fn step<R>(&mut self, step: impl FnOnce(&mut Cell) -> R) -> R {
        let result = step(&mut self.cell);
        if let (Some(batch), _) = self.cell.seal() {
            let batch: Batch = postcard::from_bytes(&postcard::to_stdvec(&*batch).unwrap()).unwrap();
            self.follower.apply_batch(&batch, |change, before| match change {
                Change::JobFinished(job) => _ = self.finished.insert(*job, before.job(*job).unwrap().clone()),
                Change::JobAdded(job) => _ = self.finished.remove(&job.id),
                _ => {}
            });
            let encoded = |state: &State| postcard::to_stdvec(&state.snapshot()).unwrap();
            assert!(encoded(&self.follower) == encoded(self.cell.state()), "the log leads to another state");
            assert_eq!(self.follower.room().holds(), self.state().room().holds());
        }
        self.state().check_invariants().unwrap();
        if !self.may_overfill {
            self.state().check_capacity().unwrap();
        }
        result
    }

    /// Opens a new cell from a stored snapshot.
    pub fn restart(&mut self) {
        let stored = postcard::to_stdvec(&self.follower.snapshot()).unwrap();
        self.follower = postcard::from_bytes::<Snapshot>(&stored).unwrap().into();
        self.cell = Cell::open(self.follower.clone(), self.cell.now());
        self.step(|_| ());
    }

    pub fn pass(&mut self, span: Span) {
        self.step(|cell| cell.advance(cell.now() + span));
    }

    pub fn node(&mut self, capacity: &str) -> NodeId {
        self.node_with(capacity, |_| {})
    }

    pub fn node_with(&mut self, capacity: &str, edit: impl FnOnce(&mut NodeSpec)) -> NodeId {
        let mut spec = NodeSpec::new(&format!("n{}", self.state().room().node_slots()), amounts(capacity));
        edit(&mut spec);
        self.step(|cell| cell.join(spec)).unwrap()
    }

    pub fn try_submit(&mut self, user: &str, jobs: &[&str]) -> Result<Vec<JobId>, Rejected> {
        let (specs, archive) =
            (validate_jobs(jobs.iter().map(|keys| request(keys)).collect())?, self.finished.clone());
        self.step(|cell| cell.submit(&user.into(), specs, &archive))
    }

    pub fn submit(&mut self, keys: &str) -> JobId {
        self.submit_as("ann", keys)
    }

    pub fn submit_as(&mut self, user: &str, keys: &str) -> JobId {
        self.try_submit(user, &[keys]).unwrap()[0]
    }

    pub fn cancel(&mut self, target: impl Into<Target>) {
        let archive = self.finished.clone();
        self.step(|cell| cell.cancel(target.into(), &archive)).unwrap();
    }

    pub fn retry(&mut self, target: impl Into<Target>) -> Result<Vec<JobId>, Rejected> {
        let archive = self.finished.clone();
        self.step(|cell| cell.retry(target.into(), &archive))
    }

    pub fn job(&self, id: JobId) -> &Job {
        self.state().job(id).unwrap_or_else(|| &self.finished[&id])
    }

    /// Pending, running, succeeded, failed and cancelled.
    pub fn counts(&self, job: JobId) -> [u64; 5] {
        let counts = self.job(job).counts();
        [counts.pending, counts.running, counts.succeeded, counts.failed, counts.cancelled]
    }

    pub fn final_state(&self, job: JobId) -> Option<WorkState> {
        self.finished.get(&job).map(Job::final_state)
    }

    /// Oldest first.
    pub fn attempts(&self, job: JobId) -> Vec<Attempt> {
        let mut attempts: Vec<_> =
            self.state().attempts().filter(|attempt| attempt.task.job == job).cloned().collect();
        attempts.sort_by_key(|attempt| attempt.id);
        attempts
    }

    pub fn nodes_of(&self, job: JobId) -> Vec<u32> {
        self.attempts(job).iter().map(|attempt| attempt.charge.node.0).collect()
    }

    pub fn end(&mut self, attempt: AttemptId, exit: Exit) {
        self.step(|cell| cell.end(attempt, exit.into()));
    }

    pub fn end_all(&mut self, job: JobId, exit: Exit) {
        self.attempts(job).iter().for_each(|attempt| self.end(attempt.id, exit.clone()));
    }

    /// An empty proposal from the job's own scheduler, which has seen everything so far.
    pub fn proposal(&self, job: JobId) -> Proposal {
        let scheduler = self.state().layout().queue(self.job(job).queue).scheduler.unwrap();
        let transactions = vec![Transaction { job, ..Transaction::default() }];
        Proposal {
            by: ThreadId { scheduler, thread: 0 },
            seen: self.state().version(),
            transactions,
            ..Proposal::default()
        }
    }

    /// Claims a task of the job's first ready stage on each of the nodes.
    pub fn claims(&self, job: JobId, nodes: &[u32]) -> Proposal {
        let stage = self
            .job(job)
            .stages
            .iter()
            .position(Stage::has_ready_tasks)
            .map_or(StageIndex(0), StageIndex::from_index);
        let mut proposal = self.proposal(job);
        proposal.transactions[0].claims =
            nodes.iter().map(|node| Claim { stage, task: Pick::Next, node: NodeId(*node) }).collect();
        proposal
    }

    pub fn commit(&mut self, proposal: &Proposal) -> Verdict {
        self.step(|cell| cell.commit(proposal)).verdicts.remove(0)
    }

    pub fn place(&mut self, job: JobId, nodes: &[u32]) {
        let verdict = self.commit(&self.claims(job, nodes));
        assert_eq!(verdict.result, TransactionResult::Committed, "{verdict:?}");
    }

    pub fn start(&mut self, keys: &str, nodes: &[u32]) -> JobId {
        let job = self.submit(keys);
        self.place(job, nodes);
        job
    }

    /// Tries one claim, and gives the reason if it is refused.
    pub fn refusal(&mut self, job: JobId, node: u32) -> Option<Refusal> {
        self.commit(&self.claims(job, &[node])).losses.pop().map(|loss| loss.refusal)
    }
}

/// A rule that spans nodes: at most one task with a rule tag in each rack.
#[derive(Clone, Debug, Default)]
pub struct OnePerRack {
    racks: std::collections::BTreeMap<NodeId, Option<Name>>,
    counts: std::collections::BTreeMap<Option<Name>, i64>,
    is_tagged: std::collections::BTreeMap<ShapeId, bool>,
    departures: u64,
}

impl SpanRule for OnePerRack {
    fn defined(&mut self, id: ShapeId, shape: Option<&Shape>) {
        self.is_tagged.insert(id, shape.is_some_and(|shape| shape.rule_tag.is_some()));
    }

    fn described(&mut self, node: NodeId, spec: Option<&NodeSpec>) {
        self.racks.extend(spec.map(|spec| (node, spec.rack.clone())));
    }

    fn charged(&mut self, shape: ShapeId, node: NodeId, sign: i64) {
        *self.counts.entry(self.racks[&node].clone()).or_default() +=
            sign * i64::from(self.is_tagged[&shape]);
        self.departures += u64::from(sign < 0);
    }

    fn admits(&self, shape: ShapeId, node: NodeId) -> Result<(), Objection> {
        let is_taken = self.counts.get(&self.racks[&node]).is_some_and(|count| *count > 0);
        if self.is_tagged[&shape] && is_taken { Err(Objection("one-per-rack")) } else { Ok(()) }
    }

    fn relief(&self, _: ShapeId) -> u64 {
        self.departures
    }

    fn copy(&self) -> Box<dyn SpanRule> {
        Box::new(self.clone())
    }
}

pub fn tagged(queue: &str, count: u32) -> JobSpec {
    let rule_tag = Some(RuleTag(std::sync::Arc::new(())));
    JobSpec::new(queue.into(), StageSpec::new(count, Shape { rule_tag, ..amounts("cpu=1").into() }))
}
