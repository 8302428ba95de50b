//! The thread that stands in the cell for one outside scheduler. It never waits for the process.

use std::convert::Infallible;
use std::time::Duration;

use crossbeam::channel::{self, Receiver, select_biased};
use ohm_cellstate::{Invalid, Proposal, QueueId, Rejected, Span, StageId, Time, Version};
use ohm_schedulers::pool::Envoy;
use ohm_schedulers::{Explanation, Reason, explain_obstacle};
use tokio::sync::oneshot;

use super::changes::Changes;
use super::contract::{self, CellView};
use super::draft::{self, Draft};
use super::holds::{Holds, Plan};
use super::presence::Presence;
use super::view;

/// How often it looks whether a process that has left standing claims is still there.
const LOOK_EVERY: Duration = Duration::from_secs(1);

pub enum Message {
    /// The sender is dropped when the scheduler has a reason to read what came after the version.
    Watch(Version, oneshot::Sender<Infallible>),
    Read(Option<Version>, oneshot::Sender<CellView>),
    Propose(contract::Proposal, oneshot::Sender<Result<contract::Receipt, Rejected>>),
    Explain(StageId, Box<dyn FnOnce(Option<Explanation>) + Send>),
}

pub struct Body {
    envoy: Envoy,
    presence: Presence,
    /// A reload starts a new thread, so these do not change.
    leaves: Vec<QueueId>,
    changes: Changes,
    holds: Holds,
    watchers: Vec<(Version, oneshot::Sender<Infallible>)>,
    /// Whoever has seen less than this should look again.
    stirred: Version,
    /// When it was given something to decide from, unless it has proposed since.
    thinks_since: Option<Time>,
    has_standing_claims: bool,
}

impl Body {
    pub fn new(envoy: Envoy, presence: Presence) -> Self {
        let (state, id) = (envoy.state(), envoy.seating().id.scheduler);
        let leaves = state.layout().queues().filter(|(_, queue)| queue.scheduler == Some(id));
        Self {
            leaves: leaves.map(|(leaf, _)| leaf).collect(),
            changes: Changes::new(id),
            holds: Holds::default(),
            watchers: Vec::new(),
            stirred: state.version(),
            thinks_since: None,
            // An earlier thread may have left some.
            has_standing_claims: true,
            envoy,
            presence,
        }
    }

    /// Until the sender of `stop` is dropped.
    pub fn run(mut self, inbox: &Receiver<Message>, stop: &Receiver<Infallible>) {
        let wakes = self.envoy.wakes().clone();
        loop {
            self.catch_up();
            let look = if self.has_standing_claims { channel::after(LOOK_EVERY) } else { channel::never() };
            select_biased! {
                recv(stop) -> _ => return,
                recv(inbox) -> message => match message {
                    Ok(message) => self.take(message),
                    Err(_) => return,
                },
                recv(wakes) -> _ => {},
                recv(look) -> _ => {},
            }
        }
    }

    fn catch_up(&mut self) {
        if self.has_standing_claims && !self.presence.is_connected() {
            self.has_standing_claims = false;
            self.envoy.stand_down();
        }
        self.watchers.retain(|(_, watcher)| !watcher.is_closed());
        if self.envoy.catch_up(&mut self.changes, !self.watchers.is_empty()) {
            self.stirred = self.envoy.state().version();
        }
        self.watchers.retain(|(since, _)| *since >= self.stirred && self.changes.knows(*since));
    }

    fn take(&mut self, message: Message) {
        match message {
            Message::Watch(since, watcher) => self.watchers.push((since, watcher)),
            Message::Read(since, answer) => _ = answer.send(self.read(since)),
            Message::Propose(posted, answer) => _ = answer.send(self.propose(&posted)),
            Message::Explain(stage, answer) => answer(self.explain(stage)),
        }
    }

    fn read(&mut self, since: Option<Version>) -> CellView {
        self.catch_up();
        let (state, touched) = (self.envoy.state(), since.and_then(|since| self.changes.since(since)));
        self.changes.note_given(state.version());
        self.thinks_since = Some(self.envoy.now());
        view::cell(state, &self.leaves, touched)
    }

    fn propose(&mut self, posted: &contract::Proposal) -> Result<contract::Receipt, Rejected> {
        self.catch_up();
        let (state, seating, now) = (self.envoy.state(), self.envoy.seating().clone(), self.envoy.now());
        let seen: Version = posted.seen.parse().map_err(|cause| Invalid::new("seen", cause))?;
        // After a restore, even the id of a job may mean another.
        if seen.epoch() != state.version().epoch() || seen > state.version() {
            let cause =
                format!("seen: version {seen} is not from this run of the server; read the cell again");
            return Err(Rejected::Conflict(cause));
        }
        let draft = Draft::new(posted, state)?;
        let wanted = draft.holds.clone();
        let Plan { released, asked } = self.holds.plan(posted, &wanted, state, now);
        let thought = self.thinks_since.take().map_or(Span::ZERO, |since| now - since);
        let (proposal, receipt) = self.envoy.commit(&mut self.changes, thought, |cell| Proposal {
            seen,
            released,
            ..draft.finish(cell, &seating, &asked)
        });
        self.has_standing_claims = !proposal.standing.is_empty();
        if !posted.transactions.is_empty() {
            self.stirred = self.envoy.state().version();
        }
        Ok(contract::Receipt {
            verdicts: draft::verdicts(posted, &proposal, &receipt, self.envoy.state()),
            holds: self.holds.hear(&wanted, &asked, &receipt.verdicts[posted.transactions.len()..]),
        })
    }

    fn explain(&mut self, stage: StageId) -> Option<Explanation> {
        self.catch_up();
        let (state, name) = (self.envoy.state(), &self.envoy.seating().spec.name);
        let job = state.job(stage.job).filter(|job| job.ready_tasks(stage.stage) > 0)?;
        let obstacle = explain_obstacle(state, job, stage.stage, self.envoy.now());
        let (reason, detail) = match obstacle {
            Some(obstacle) if obstacle.reason == Reason::Unplaceable || self.presence.is_connected() => {
                return Some(obstacle);
            }
            _ if self.presence.is_connected() => {
                (Reason::Undecided, "has not claimed the room that there is for it".into())
            }
            _ => {
                let last_call = match self.presence.silence() {
                    Some(silence) => format!("its last call was {} ago", Span::from(silence).rounded()),
                    None => "it has not called this server yet".into(),
                };
                (Reason::NoScheduler, format!("is not connected: {last_call}"))
            }
        };
        Some(Explanation { reason, detail: format!("scheduler {name:?}, an outside process, {detail}") })
    }
}
