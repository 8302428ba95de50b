//! A write of any kind: one try of it, and when to give it up.

use ohm_cellstate::Name;

use super::binding::{BindResult, Binding};
use super::events::{Event, Note};
use super::eviction::{self, EvictResult};
use super::failure::Failure;
use super::status::{self, GroupPhase, Wait};
use super::term::Mandate;
use super::{Kind, ObjectRef};

/// An API server that is starting refuses everything for a moment, as does one whose token has just rotated.
const TRIES_WHEN_REFUSED: u32 = 3;
/// Someone waits for the answer, and a pod under two budgets gets a 500 every time.
const EVICTION_TRIES: u32 = 4;
const EVENT_TRIES: u32 = 12;

#[derive(Debug)]
pub enum Answer {
    Binding { pod: ObjectRef, node: Name, result: BindResult },
    Eviction { victim: ObjectRef, result: EvictResult },
}

pub enum Write {
    Bind(Binding),
    Evict { victim: ObjectRef, why: String },
    Report { pod: ObjectRef, wait: Wait },
    Phase { kind: Kind, group: ObjectRef, phase: GroupPhase },
    Event(Event),
}

pub struct Job {
    pub write: Write,
    pub failures: u32,
}

pub enum Outcome {
    Done(Option<Answer>, Option<Event>),
    Again(Job),
}

impl Write {
    pub fn object(&self) -> &ObjectRef {
        match self {
            Self::Bind(Binding { pod: object, .. })
            | Self::Evict { victim: object, .. }
            | Self::Report { pod: object, .. }
            | Self::Phase { group: object, .. }
            | Self::Event(Event { pod: object, .. }) => object,
        }
    }

    fn verb(&self) -> &'static str {
        match self {
            Self::Bind(_) => "bind",
            Self::Evict { .. } => "evict",
            Self::Report { .. } => "set the condition of",
            Self::Phase { .. } => "set the phase of",
            Self::Event(_) => "write an event about",
        }
    }

    async fn send(&mut self, mandate: &Mandate) -> Result<Outcome, Failure> {
        let (answer, note) = match self {
            Self::Bind(binding) => {
                let result = binding.send(mandate).await?;
                let note =
                    (result == BindResult::Bound).then(|| Note::Scheduled { node: binding.node.clone() });
                (Some(Answer::Binding { pod: binding.pod.clone(), node: binding.node.clone(), result }), note)
            }
            Self::Evict { victim, why } => {
                let result = eviction::evict(mandate, victim, why).await?;
                let note = (result == Some(EvictResult::Evicted)).then(|| Note::Preempted(why.clone()));
                let result = result.unwrap_or(EvictResult::Evicted);
                (Some(Answer::Eviction { victim: victim.clone(), result }), note)
            }
            Self::Report { pod, wait } => {
                let still_waits = status::report(mandate, pod, wait).await?;
                (None, still_waits.then(|| Note::FailedScheduling(wait.message.clone())))
            }
            Self::Phase { kind, group, phase } => {
                status::set_phase(mandate, *kind, group, *phase).await?;
                (None, None)
            }
            Self::Event(event) => {
                event.write(mandate).await?;
                mandate.connection.metrics().events.with_label_values(&["written"]).inc();
                (None, None)
            }
        };
        Ok(Outcome::Done(answer, note.map(|note| Event::new(self.object().clone(), note))))
    }

    fn abandon(self, mandate: &Mandate, failure: &Failure) -> Option<Answer> {
        match self {
            Self::Bind(Binding { pod, node, .. }) => {
                Some(Answer::Binding { pod, node, result: BindResult::Refused(failure.to_string()) })
            }
            Self::Evict { victim, .. } => {
                Some(Answer::Eviction { victim, result: EvictResult::Refused(failure.to_string()) })
            }
            Self::Event(_) => {
                mandate.connection.metrics().events.with_label_values(&["failed"]).inc();
                None
            }
            Self::Report { .. } | Self::Phase { .. } => None,
        }
    }
}

impl Job {
    /// The pause after a failure is spent in the job's slot, so a server in trouble gets fewer calls.
    pub async fn run(mut self, mandate: &Mandate) -> Outcome {
        let failure = match self.write.send(mandate).await {
            Ok(outcome) => return outcome,
            Err(failure) => failure,
        };
        let (verb, object) = (self.write.verb(), self.write.object());
        mandate.connection.complain(verb, format_args!("cannot {verb} {object}: {failure}"));
        self.failures = self.failures.saturating_add(1);
        if self.is_hopeless(&failure) {
            return Outcome::Done(self.write.abandon(mandate, &failure), None);
        }
        tokio::time::sleep(failure.pause(self.failures - 1)).await;
        Outcome::Again(self)
    }

    fn is_hopeless(&self, failure: &Failure) -> bool {
        match &self.write {
            Write::Bind(binding) if binding.is_in_doubt() => false,
            // Nothing asks for these again until they change.
            Write::Report { .. } | Write::Phase { .. } => {
                failure.is_refusal() && self.failures >= EVENT_TRIES
            }
            _ if failure.is_refusal() => self.failures >= TRIES_WHEN_REFUSED,
            Write::Bind(_) => false,
            Write::Evict { .. } => self.failures >= EVICTION_TRIES,
            Write::Event(_) => self.failures >= EVENT_TRIES,
        }
    }
}
