//! The recorder: the one thread that writes the database, and the only way in and out of the cell for the server.
//!
//! A request has two parts. The first may change the cell. The second runs after the group commit that covers the
//! first, and sees only the follower, a replica that then holds exactly what is on disk. Replies, launches, kills
//! and acknowledgements can be made only there, so none can leave the server ahead of the disk.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use arc_swap::ArcSwap;
use crossbeam::channel::{self, Receiver, Select, Sender};
use ohm_cellstate::{Batch, Cell, Change, Ending, Exit, JobId, Outcome, Span, State, Time};
use ohm_schedulers::pool::{Observer, PassReport, RoundReport, SharedCell};
use parking_lot::{Condvar, Mutex};
use rustc_hash::FxHashMap;
use tokio::sync::oneshot;

use super::backups;
use super::links::Links;
use super::metrics::{Metrics, Tally};
use super::orders::Orders;
use super::overview::{Overview, Publisher};
use crate::api::Problem;
use crate::config::{Config, Retention};
use crate::kube::Desk;
use crate::store::{PastAttempt, Store};

/// Schedulers pause while this many changes are not yet on disk.
const MOST_UNSYNCED_CHANGES: usize = 100_000;
/// Bounds how long the first request of a group waits for the last.
const REQUESTS_PER_COMMIT: usize = 1024;
/// Less than a second sync would take.
const AWAIT_PLACEMENTS: Duration = Duration::from_micros(200);
const SWEEP_EVERY: Span = Span::from_secs(10);

/// Carries the cell's batches to the recorder, and slows the schedulers to the pace of the disk.
pub struct Journal {
    batches: Sender<Arc<Batch>>,
    /// `None` once the recorder has stopped, so that no scheduler waits for it in vain.
    unsynced: Mutex<Option<usize>>,
    synced: Condvar,
    metrics: Arc<Metrics>,
    desk: Option<Arc<Desk>>,
}

impl Journal {
    pub fn new(metrics: Arc<Metrics>, desk: Option<Arc<Desk>>) -> (Arc<Self>, Receiver<Arc<Batch>>) {
        let (batches, receiver) = channel::unbounded();
        let (unsynced, synced) = (Mutex::new(Some(0)), Condvar::new());
        (Arc::new(Self { batches, unsynced, synced, metrics, desk }), receiver)
    }

    fn count_unsynced(&self, count: impl FnOnce(usize) -> usize) {
        if let Some(unsynced) = &mut *self.unsynced.lock() {
            *unsynced = count(*unsynced);
            self.metrics.disk.unsynced.set(*unsynced as f64);
        }
    }
}

impl Observer for Journal {
    fn sealed(&self, batch: &Arc<Batch>) {
        self.count_unsynced(|unsynced| unsynced + batch.changes.len());
        _ = self.batches.send(batch.clone());
        self.desk.iter().for_each(|desk| desk.sealed(batch));
    }

    fn pace(&self) {
        let mut unsynced = self.unsynced.lock();
        while *unsynced > Some(MOST_UNSYNCED_CHANGES) {
            let began = Instant::now();
            self.synced.wait(&mut unsynced);
            self.metrics.disk.paused.inc_by(began.elapsed().as_secs_f64());
        }
    }

    fn round_ended(&self, round: &RoundReport<'_>) {
        self.metrics.count_round(round);
    }

    fn pass_ended(&self, pass: &PassReport<'_>) {
        self.metrics.count_pass(pass);
    }
}

type Reply = Box<dyn FnOnce(&mut Durable<'_>) + Send>;
type Request = Box<dyn FnOnce(&mut Editor<'_>) -> Reply + Send>;

/// The requests that share one sync.
#[derive(Default)]
pub struct Group {
    replies: Vec<Reply>,
    is_last: bool,
}

#[derive(Clone)]
pub struct RecorderHandle {
    /// `None` tells it to stop.
    requests: Sender<Option<Request>>,
    pub overview: Arc<ArcSwap<Overview>>,
}

impl RecorderHandle {
    /// Runs `edit`, and `then` once what it changed is on disk. Both run even if no one waits for the result.
    pub fn tell<T: Send + 'static>(
        &self,
        edit: impl FnOnce(&mut Editor<'_>) -> T + Send + 'static,
        then: impl FnOnce(T, &mut Durable<'_>) + Send + 'static,
    ) {
        _ = self.requests.send(Some(Box::new(|editor| {
            let edited = edit(editor);
            Box::new(|durable| then(edited, durable))
        })));
    }

    pub async fn change<T: Send + 'static, R: Send + 'static>(
        &self,
        edit: impl FnOnce(&mut Editor<'_>) -> Result<T, Problem> + Send + 'static,
        then: impl FnOnce(T, &mut Durable<'_>) -> Result<R, Problem> + Send + 'static,
    ) -> Result<R, Problem> {
        let (sender, receiver) = oneshot::channel();
        self.tell(edit, |edited, durable| _ = sender.send(edited.and_then(|edited| then(edited, durable))));
        receiver.await.unwrap_or_else(|_| Err(Problem::stopping()))
    }

    pub async fn read<R: Send + 'static>(
        &self,
        read: impl FnOnce(&mut Durable<'_>) -> Result<R, Problem> + Send + 'static,
    ) -> Result<R, Problem> {
        self.change(|_| Ok(()), |(), durable| read(durable)).await
    }

    pub fn stop(&self) {
        _ = self.requests.send(None);
    }
}

/// What the first part of a request may use. The follower and the history are level with the cell, but not synced.
pub struct Editor<'a>(&'a mut Recorder);

impl Editor<'_> {
    pub fn cell<R>(&mut self, edit: impl FnOnce(&mut Cell) -> R) -> R {
        self.cell_and_links(|cell, _| edit(cell))
    }

    pub fn cell_and_links<R>(&mut self, edit: impl FnOnce(&mut Cell, &mut Links) -> R) -> R {
        let result = self.0.shared.edit(|cell| edit(cell, &mut self.0.links));
        self.0.absorb();
        result
    }

    pub fn state(&self) -> &State {
        &self.0.follower
    }

    pub fn store(&self) -> &Store {
        &self.0.store
    }

    pub fn set_retention(&mut self, retention: Retention) {
        (self.0.retention, self.0.sweep_at) = (retention, Time::default());
    }

    /// For a write that belongs with a change to the cell: if it fails, the change must not be committed either.
    pub fn write(&mut self, write: impl FnOnce(&Store) -> Result<()>) {
        if let Err(error) = write(&self.0.store) {
            self.0.failure.get_or_insert(error);
        }
    }
}

/// What is on disk.
pub struct Durable<'a> {
    pub state: &'a State,
    pub store: &'a Store,
    pub links: &'a mut Links,
    pub now: Time,
    watchers: &'a mut Watchers,
}

impl Durable<'_> {
    /// Resolves when a change to the job is next on disk.
    pub fn watch(&mut self, job: JobId) -> oneshot::Receiver<()> {
        let (sender, receiver) = oneshot::channel();
        let watchers = self.watchers.entry(job).or_default();
        if watchers.len() == watchers.capacity() {
            watchers.retain(|watcher| !watcher.is_closed());
        }
        watchers.push(sender);
        receiver
    }
}

type Watchers = FxHashMap<JobId, Vec<oneshot::Sender<()>>>;

pub struct Recorder {
    shared: Arc<SharedCell>,
    journal: Arc<Journal>,
    batches: Receiver<Arc<Batch>>,
    requests: Receiver<Option<Request>>,
    store: Store,
    follower: State,
    links: Links,
    watchers: Watchers,
    overview: Publisher,
    retention: Retention,
    sweep_at: Time,
    cell_deadline: Time,

    // What the open transaction holds, and what follows from it once it is committed.
    changes: usize,
    orders: Orders,
    tally: Tally,
    woken: Vec<oneshot::Sender<()>>,
    failure: Option<anyhow::Error>,
}

impl Recorder {
    /// `follower` is the state that the store holds.
    pub fn new(
        shared: Arc<SharedCell>,
        journal: Arc<Journal>,
        batches: Receiver<Arc<Batch>>,
        store: Store,
        follower: State,
        config: &Config,
    ) -> Result<(Self, RecorderHandle)> {
        let now = shared.clock().now();
        let patience = store.patience()?.max(config.terms.surely_stopped_after());
        store.set_patience(patience)?;
        store.dir.iter().for_each(|dir| journal.metrics.watch_store(shared.clock(), dir.clone()));
        let (sender, requests) = channel::unbounded();
        let mut recorder = Self {
            links: Links::new(&follower, config.terms, now + patience),
            overview: Publisher::default(),
            retention: config.history,
            sweep_at: now,
            cell_deadline: now,
            shared,
            journal,
            batches,
            requests,
            store,
            follower,
            watchers: Watchers::default(),
            changes: 0,
            orders: Orders::default(),
            tally: Tally::default(),
            woken: Vec::new(),
            failure: None,
        };
        recorder.commit(Group::default())?;
        let handle = RecorderHandle { requests: sender, overview: recorder.overview.published() };
        Ok((recorder, handle))
    }

    pub fn run(mut self) -> Result<()> {
        loop {
            let mut select = Select::new();
            select.recv(&self.batches);
            select.recv(&self.requests);
            _ = select.ready_deadline(self.shared.clock().instant(self.next_deadline()));
            let group = self.gather()?;
            let is_last = group.is_last;
            self.await_placements();
            self.commit(group)?;
            if is_last {
                return Ok(());
            }
        }
    }

    /// When there is next something to do, if nothing more comes.
    pub fn next_deadline(&self) -> Time {
        if !self.batches.is_empty() || !self.requests.is_empty() {
            return self.shared.clock().now();
        }
        self.sweep_at
            .min(self.cell_deadline)
            .min(self.links.next_deadline())
            .min(self.overview.next_deadline())
    }

    /// Runs the first part of the requests that wait, and whatever has fallen due.
    pub fn gather(&mut self) -> Result<Group> {
        let mut group = Group::default();
        self.absorb();
        for _ in 0..REQUESTS_PER_COMMIT {
            match self.requests.try_recv() {
                Ok(Some(request)) => group.replies.push(request(&mut Editor(self))),
                Ok(None) | Err(channel::TryRecvError::Disconnected) => group.is_last = true,
                Err(channel::TryRecvError::Empty) => break,
            }
        }
        self.keep_time()?;
        Ok(group)
    }

    #[cfg(test)]
    pub fn stored(&self) -> (&State, &Store) {
        (&self.follower, &self.store)
    }

    /// A submission or a result has usually just woken a scheduler. Its placements can then share this sync.
    fn await_placements(&self) {
        let will_sync = self.changes > 0 && self.store.has_history();
        if will_sync && !self.orders.has_placements() && self.shared.is_deciding() {
            let mut select = Select::new();
            select.recv(&self.batches);
            _ = select.ready_timeout(AWAIT_PLACEMENTS);
        }
    }

    fn keep_time(&mut self) -> Result<()> {
        let now = self.shared.clock().now();
        let lost = self.links.take_lost(now);
        if self.changes > 0 || self.cell_deadline <= now || !lost.is_empty() {
            self.cell_deadline = self.shared.edit(|cell| {
                lost.into_iter().for_each(|node| cell.lose(node));
                cell.next_deadline().unwrap_or(Time::NEVER)
            });
        }
        if let Some(patience) = self.links.take_settled_patience(now) {
            self.store.set_patience(patience)?;
        }
        if self.sweep_at <= now && !self.store.sweep(&self.retention, now)? {
            self.sweep_at = now + SWEEP_EVERY.min(self.retention.keep.max(Span::from_secs(1)));
            self.watchers.retain(|_, watchers| watchers.iter().any(|watcher| !watcher.is_closed()));
        }
        Ok(())
    }

    /// Brings the follower and the open transaction level with the cell.
    fn absorb(&mut self) {
        let Self { store, follower, watchers, orders, tally, woken, failure, .. } = self;
        for batch in self.batches.try_iter().take(self.batches.len()) {
            self.changes += batch.changes.len();
            let is_kept = store.has_history();
            let mut result = if is_kept { store.append(&batch) } else { Ok(()) };
            follower.apply_batch(&batch, |change, before| {
                if !watchers.is_empty() {
                    woken.extend(change.job().and_then(|job| watchers.remove(&job)).into_iter().flatten());
                }
                if is_kept && result.is_ok() {
                    orders.note(change);
                    tally.note(change, before);
                    result = write_history(store, change, before);
                }
            });
            *failure = failure.take().or(result.err());
        }
    }

    pub fn commit(&mut self, Group { replies, .. }: Group) -> Result<()> {
        self.absorb();
        self.failure.take().map_or(Ok(()), Err)?;
        let began = Instant::now();
        let has_written = self.store.commit(&self.follower)?;
        if has_written && self.store.has_history() {
            self.journal.metrics.disk.syncs.observe(began.elapsed().as_secs_f64());
        }
        let (now, changes) = (self.shared.clock().now(), std::mem::take(&mut self.changes));
        self.journal.count_unsynced(|unsynced| unsynced - changes);
        self.journal.synced.notify_all();

        self.journal.metrics.count_durable(std::mem::take(&mut self.tally), &self.follower)?;
        self.overview.publish(
            &self.follower,
            self.store.size(),
            has_written || changes > 0,
            self.shared.clock(),
        );
        self.orders.dispatch(&self.follower, &self.links);
        let Self { follower: state, store, links, watchers, .. } = self;
        let mut durable = Durable { state, store, links, now, watchers };
        replies.into_iter().for_each(|reply| reply(&mut durable));
        self.woken.drain(..).for_each(|watcher| _ = watcher.send(()));
        Ok(())
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        *self.journal.unsynced.lock() = None;
        self.journal.synced.notify_all();
    }
}

fn write_history(store: &mut Store, change: &Change, before: &State) -> Result<()> {
    let broken = || anyhow!("the follower does not match the log");
    match change {
        Change::JobAdded(job) if job.id <= before.last_job_id() => store.remove_job(job.id),
        Change::JobFinished(job) => {
            let job = before.job(*job).ok_or_else(broken)?;
            store.record_job(job, &before.layout().queue(job.queue).name, before.time())
        }
        Change::Twinned { original, backup, grounds } => {
            let (original, backup) =
                before.attempt(*original).zip(before.attempt(*backup)).ok_or_else(broken)?;
            store.record_backup(&backups::record(before, original, backup, grounds.as_deref().copied()))
        }
        Change::Ended(Ending { attempt, outcome, fate, report, .. }) => {
            let attempt = before.attempt(*attempt).ok_or_else(broken)?;
            if attempt.is_backup {
                store.end_backup(attempt.task, attempt.id, *outcome)?;
            }
            if *outcome == Outcome::Returned {
                return Ok(());
            }
            store.record_attempt(&PastAttempt {
                id: attempt.id,
                task: attempt.task,
                number: attempt.number,
                is_backup: attempt.is_backup,
                node: before.room().node(attempt.charge.node).spec.name.clone(),
                scheduler: before.layout().scheduler_name(attempt.scheduler).clone(),
                started: attempt.since,
                ended: before.time(),
                outcome: *outcome,
                fate: *fate,
                report: report.as_deref().cloned().unwrap_or_else(|| Exit::SUCCESS.into()),
            })
        }
        _ => Ok(()),
    }
}
