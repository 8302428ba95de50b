//! Takes orders, queues them, and keeps the right number of writes in flight.

use std::mem::Discriminant;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use ohm_cellstate::Name;
use prometheus::IntGauge;
use strum::{EnumCount, VariantArray};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep_until};
use tokio_util::task::AbortOnDropHandle;

use super::binding::{BindResult, Binding};
use super::class::Class;
use super::connection::Connection;
use super::events::{Event, Note, Repeats};
use super::job::{Answer, Job, Outcome, Write};
use super::lane::Lane;
use super::status::{GroupPhase, Wait};
use super::term::{Mandate, Term};
use super::{Kind, ObjectRef};
use crate::kube::objects::Uid;

/// Other writes are bounded by the number of pods. Events outlive theirs, so beyond this they are dropped.
const MAX_QUEUED_EVENTS: usize = 200_000;
/// On a clean exit, writes are begun for so long, and then awaited for as long again.
const FINISH_TIME: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub struct Writer {
    orders: mpsc::UnboundedSender<Order>,
    _task: Arc<AbortOnDropHandle<()>>,
}

enum Order {
    Write(Write),
    Withdraw(Uid),
    /// The sender is dropped when all is done.
    Finish(oneshot::Sender<()>),
}

impl Writer {
    /// It stops when the last clone is dropped.
    pub fn start(
        connection: &Connection,
        term: &Term,
        writes_events: bool,
        answer: impl Fn(Answer) + Send + 'static,
    ) -> Self {
        let (orders, inbox) = mpsc::unbounded_channel();
        let backlog = &connection.metrics().backlog;
        let dispatcher = Dispatcher {
            mandate: Arc::new(term.mandate(connection)),
            lanes: Default::default(),
            gauges: Class::VARIANTS
                .iter()
                .map(|class| backlog.with_label_values(&[<&str>::from(class)]))
                .collect(),
            repeats: writes_events.then(Repeats::default),
            answer: Box::new(answer),
        };
        Self { orders, _task: Arc::new(AbortOnDropHandle::new(tokio::spawn(dispatcher.run(inbox)))) }
    }

    /// It is answered once, and the pod must not be bound again before that.
    pub fn bind(&self, pod: ObjectRef, node: Name) {
        self.order(Order::Write(Write::Bind(Binding::new(pod, node))));
    }

    /// Drops the pod's binding and its report, if they have not been sent.
    pub fn withdraw(&self, pod: &Uid) {
        self.order(Order::Withdraw(pod.clone()));
    }

    pub fn report(&self, pod: ObjectRef, wait: Wait) {
        self.order(Order::Write(Write::Report { pod, wait }));
    }

    pub fn preempt(&self, victim: ObjectRef, why: String) {
        self.order(Order::Write(Write::Evict { victim, why }));
    }

    /// `kind` is one of the two of `PodGroup`.
    pub fn set_phase(&self, kind: Kind, group: ObjectRef, phase: GroupPhase) {
        self.order(Order::Write(Write::Phase { kind, group, phase }));
    }

    /// Sends what it can in a few seconds, and stops.
    pub async fn finish(&self) {
        let (done, is_done) = oneshot::channel();
        self.order(Order::Finish(done));
        _ = is_done.await;
    }

    fn order(&self, order: Order) {
        _ = self.orders.send(order);
    }
}

/// The object, and for an event its reason.
type Key = (Uid, Option<Discriminant<Note>>);

struct Dispatcher {
    mandate: Arc<Mandate>,
    lanes: [Lane<Key, Job>; Class::COUNT],
    gauges: Vec<IntGauge>,
    /// None if events are off.
    repeats: Option<Repeats>,
    answer: Box<dyn Fn(Answer) + Send>,
}

impl Dispatcher {
    async fn run(mut self, mut inbox: mpsc::UnboundedReceiver<Order>) {
        let mandate = self.mandate.clone();
        let (mandate, mut in_flight) = (&*mandate, FuturesUnordered::new());
        let mut finishing: Option<(Instant, oneshot::Sender<()>)> = None;
        loop {
            let (now, mut alarm) = (Instant::now(), finishing.as_ref().map(|(end, _)| *end + FINISH_TIME));
            let may_start = finishing.as_ref().is_none_or(|(end, _)| now < *end);
            for &class in Class::VARIANTS {
                while may_start && let Some((key, job)) = self.next(class, now, &mut alarm) {
                    in_flight.push(async move { (class, key, job.run(mandate).await) });
                }
                self.gauges[class as usize].set(self.lanes[class as usize].pending() as i64);
            }
            if finishing.as_ref().is_some_and(|(end, _)| in_flight.is_empty() || now >= *end + FINISH_TIME) {
                break;
            }
            // Orders come first, so that nothing is sent that has already been withdrawn.
            tokio::select! {
                biased;
                Some(order) = inbox.recv() => {
                    for order in std::iter::once(order).chain(std::iter::from_fn(|| inbox.try_recv().ok())) {
                        match order {
                            Order::Write(write) => self.queue(write),
                            Order::Withdraw(pod) => self.withdraw(pod),
                            Order::Finish(done) => finishing = Some((Instant::now() + FINISH_TIME, done)),
                        }
                    }
                }
                Some((class, key, outcome)) = in_flight.next() => self.conclude(class, key, outcome),
                () = sleep_until(alarm.unwrap_or(now)), if alarm.is_some() => {}
                else => break,
            }
        }
        if self.lane(Class::Binding).running() + self.lane(Class::Resend).pending() > 0 {
            mandate.leave_unsettled();
        }
    }

    fn lane(&mut self, class: Class) -> &mut Lane<Key, Job> {
        &mut self.lanes[class as usize]
    }

    /// Brings the alarm forward if a job will be due by waiting alone.
    fn next(&mut self, class: Class, now: Instant, alarm: &mut Option<Instant>) -> Option<(Key, Job)> {
        let since = self.lane(class).front()?;
        let bindings = self.lane(Class::Binding);
        let width = class.width(now.saturating_duration_since(since), bindings.waiting(), bindings.running());
        if width == 0 {
            let due = since + class.patience();
            *alarm = Some(alarm.map_or(due, |alarm| alarm.min(due)));
        }
        let lane = self.lane(class);
        if lane.running() < width { lane.start() } else { None }
    }

    fn queue(&mut self, write: Write) {
        let key = (write.object().uid.clone(), None);
        let (class, key) = match &write {
            Write::Bind(_) => {
                self.lane(Class::Status).remove(&key);
                (Class::Binding, key)
            }
            Write::Evict { .. } => (Class::Eviction, key),
            Write::Report { .. } | Write::Phase { .. } => (Class::Status, key),
            Write::Event(event) => (Class::Event, (key.0, Some(std::mem::discriminant(&event.note)))),
        };
        if self.lane(class).push(key, Job { write, failures: 0 }).is_some() && class == Class::Event {
            self.mandate.connection.metrics().events.with_label_values(&["folded"]).inc();
        }
    }

    fn withdraw(&mut self, pod: Uid) {
        let key = (pod, None);
        self.lane(Class::Status).remove(&key);
        if let Some(Write::Bind(Binding { pod, node, .. })) =
            self.lane(Class::Binding).remove(&key).map(|job| job.write)
        {
            self.tell(Answer::Binding { pod, node, result: BindResult::Withdrawn });
        }
    }

    fn conclude(&mut self, class: Class, key: Key, outcome: Outcome) {
        match outcome {
            Outcome::Again(job) if class == Class::Binding => {
                self.lane(class).end(key.clone(), None);
                self.lane(Class::Resend).push(key, job);
            }
            Outcome::Again(job) => self.lane(class).end(key, Some(job)),
            Outcome::Done(answer, event) => {
                self.lane(class).end(key, None);
                answer.into_iter().for_each(|answer| self.tell(answer));
                event.into_iter().for_each(|event| self.announce(event));
            }
        }
    }

    fn tell(&self, answer: Answer) {
        let metrics = self.mandate.connection.metrics();
        let (counter, result): (_, &str) = match &answer {
            Answer::Binding { result, .. } => (&metrics.bindings, result.into()),
            Answer::Eviction { result, .. } => (&metrics.evictions, result.into()),
        };
        counter.with_label_values(&[result]).inc();
        (self.answer)(answer);
    }

    fn announce(&mut self, mut event: Event) {
        let Some(repeats) = &mut self.repeats else { return };
        repeats.fold(&mut event);
        match self.lane(Class::Event).waiting() < MAX_QUEUED_EVENTS {
            true => self.queue(Write::Event(event)),
            false => self.mandate.connection.metrics().events.with_label_values(&["dropped"]).inc(),
        }
    }
}
