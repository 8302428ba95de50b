//! What is known of each running attempt of a stage that speculates.

use ohm_cellstate::{AttemptId, NodeId, Signal, Span, StageId, Time};

use super::meter::{FEWEST_READINGS, Meter, Trend};
use super::norm::Norm;
use super::pauses::Pauses;

/// In bytes a second. Less is a program's housekeeping, and no measure of its work.
pub(super) const LEAST_BANDWIDTH: f32 = 1e6;
/// A recent rate that is less certain than this, as a part of the mean, is not used.
const USABLE_ERROR: f32 = 0.15;
/// Bytes that come slower than this part of their mean have stopped: the task is in another phase, or has stalled.
const STOPPED: f32 = 0.03;
/// A task has slowed down once it is under this part of its best speed, and is steady over the second.
const DROPPED: f32 = 0.6;
const STEADY: f32 = 0.85;
/// How far a report moves the smoothed progress, and how far if reports are noisy and bytes can stand in.
const SMOOTHING: f32 = 0.25;
const NOISY_SMOOTHING: f32 = 0.05;
/// Between a placement and the start of its process, with the trip of its result back.
const START_UP: Span = Span::from_millis(200);
/// A task that uses less of a CPU is not computing.
const IDLE: f32 = 0.02;

#[derive(Clone, Debug)]
pub(super) struct Track {
    pub attempt: AttemptId,
    pub stage: StageId,
    pub node: NodeId,
    pub since: Time,
    /// In seconds, as of this pass, less the time that starting it took.
    pub elapsed: f32,
    pub is_backup: bool,
    pub has_had_twin: bool,
    /// How many backups its task has had.
    pub backups: u8,
    /// For a backup, how many passes in a row have found no use in it.
    pub doubts: u8,
    /// It has been told to stop, or to put its output in place.
    pub is_stopping: bool,
    /// Another attempt of its task has been as slow on another host, so its siblings are no measure of it.
    pub is_long: bool,
    /// Its being behind says nothing of its node: that was sound or out of touch meanwhile, or its input is far away.
    pub is_odd: bool,
    /// For a backup, that it has shown itself to be much faster than its original.
    pub has_outrun: bool,
    /// The seconds that fetching its input is expected to take.
    pub fetches_for: f32,
    pub pauses: Pauses,
    pub norm: Norm,
    pub trend: Trend,
    io: Meter,
    progress: Meter,
    /// Its progress, smoothed.
    done: f32,
    reports: f32,
    cpu_time: f32,
}

impl Track {
    pub fn new(attempt: AttemptId, stage: StageId, node: NodeId, since: Time, is_backup: bool) -> Self {
        let (backups, doubts, is_stopping, is_long, is_odd, norm, io, progress) = Default::default();
        let (has_outrun, pauses) = Default::default();
        let [elapsed, fetches_for, done, reports, cpu_time] = [0.0; 5];
        let trend = Trend::STEADY;
        Self {
            attempt,
            stage,
            node,
            since,
            elapsed,
            is_backup,
            has_had_twin: is_backup,
            backups,
            doubts,
            is_stopping,
            is_long,
            is_odd,
            has_outrun,
            fetches_for,
            pauses,
            norm,
            trend,
            io,
            progress,
            done,
            reports,
            cpu_time,
        }
    }

    /// Says whether what it is compared by has changed: it has its first measure, or has slowed down or recovered.
    #[inline]
    pub fn hear(&mut self, signal: &Signal) -> bool {
        let (before, run_time) =
            ((self.rate().is_some(), self.io.at() > 0.0, self.has_dropped()), signal.run_time.as_secs_f64());
        let (cpu_time, took) = (signal.cpu_time.as_secs_f64() as f32, (run_time - self.io.at()) as f32);
        let has_computed = cpu_time - std::mem::replace(&mut self.cpu_time, cpu_time) > IDLE * took;
        let was_watched = self.io.at() > 0.0;
        if self.io.note(signal.io.0 as f64, run_time) && self.io.mean() >= LEAST_BANDWIDTH || has_computed {
            self.pauses.note_busy(run_time as f32);
        }
        if let Some((progress, at)) = signal.progress.map(|(part, at)| (part.as_f64(), at.as_secs_f64()))
            && progress > 0.0
            && progress != self.progress.total()
            && at > self.progress.at()
        {
            let expected =
                self.done + self.rate().unwrap_or(0.0) * self.trend.surge * (at - self.progress.at()) as f32;
            self.reports += 1.0;
            let is_noisy = self.progress.trend().is_none_or(|trend| trend.error >= USABLE_ERROR);
            let gain =
                if is_noisy && self.io.mean() >= LEAST_BANDWIDTH { NOISY_SMOOTHING } else { SMOOTHING };
            self.done = (expected + (progress as f32 - expected) * gain.max(1.0 / self.reports)).min(1.0);
            self.progress.note(progress, at);
            self.pauses.note_move(at as f32, was_watched);
        }
        self.trend = self.find_trend();
        before != (self.rate().is_some(), true, self.has_dropped())
    }

    /// From progress if that is steady enough. Else from bytes, but no slower than progress shows it to be.
    #[inline]
    fn find_trend(&self) -> Trend {
        let is_usable = |trend: &Trend| trend.error < USABLE_ERROR && trend.surge > STOPPED;
        let by_progress = self.progress.trend();
        let by_bytes = || {
            let trend =
                self.io.trend().filter(|trend| is_usable(trend) && self.io.mean() >= LEAST_BANDWIDTH)?;
            let least = by_progress.map_or(0.0, |own| own.surge - 3.0 * own.error);
            (trend.surge >= least.min(1.0)).then_some(trend)
        };
        by_progress.filter(is_usable).or_else(by_bytes).unwrap_or(Trend::STEADY)
    }

    #[inline]
    pub fn is_steady(&self) -> bool {
        self.trend.drop > STEADY
    }

    #[inline]
    pub fn has_dropped(&self) -> bool {
        self.trend.drop < DROPPED
    }

    /// Its agent's measure of its run time is exact, but may be stale or never come.
    #[inline]
    pub fn advance(&mut self, now: Time) {
        self.elapsed = self.run_time().max((now - self.since - START_UP).as_secs_f64() as f32);
    }

    /// As of its last signal.
    #[inline]
    fn run_time(&self) -> f32 {
        self.io.at() as f32
    }

    #[inline]
    pub fn has_no_traffic(&self) -> bool {
        self.io.last() <= STOPPED * self.io.mean()
    }

    /// Its mean progress in a second, if it reports any.
    #[inline]
    pub fn rate(&self) -> Option<f32> {
        (self.done > 0.0).then(|| self.done / self.progress.at() as f32)
    }

    /// How far it has come: its progress, or else its bytes.
    #[inline]
    pub fn position(&self) -> f32 {
        if self.done > 0.0 { self.done } else { self.io.total() as f32 }
    }

    /// Its mean bytes in a second.
    #[inline]
    pub fn bandwidth(&self) -> Option<f32> {
        (self.io.total() > 0.0).then(|| self.io.mean())
    }

    /// The mean number of CPUs that it has kept busy.
    pub fn cpus(&self) -> Option<f32> {
        (self.run_time() > 0.0).then(|| self.cpu_time / self.run_time())
    }

    /// At its present speed: how long it has to go, and how long all of it would take.
    #[inline]
    pub fn projection(&self) -> Option<(f32, f32)> {
        let whole = 1.0 / (self.rate()? * self.trend.surge);
        let unreported = (self.elapsed - self.progress.at() as f32).max(0.0);
        Some(((whole * (1.0 - self.done) - unreported).max(0.0), whole))
    }

    #[inline]
    pub fn is_resting(&self) -> bool {
        self.pauses.is_resting(self.elapsed)
    }

    /// Whether it has reported too little for its start-up to be told from its speed.
    #[inline]
    pub fn is_warming_up(&self) -> bool {
        self.reports < f32::from(FEWEST_READINGS)
    }

    /// Whether it keeps at least half as many CPUs busy as siblings that compute.
    pub fn computes_like(&self, siblings: Option<f32>) -> bool {
        self.cpus().zip(siblings).is_some_and(|(own, usual)| usual > IDLE && own >= usual / 2.0)
    }
}

/// They lie close together, since a pass goes through them all.
#[derive(Debug, Default)]
pub(super) struct Tracks {
    pub all: Vec<Track>,
    /// By the attempt's slot.
    positions: Vec<u32>,
}

impl Tracks {
    #[inline]
    pub fn position(&self, id: AttemptId) -> Option<usize> {
        let at = *self.positions.get(id.slot())? as usize;
        (self.all.get(at)?.attempt == id).then_some(at)
    }

    #[inline]
    pub fn get(&self, id: AttemptId) -> Option<&Track> {
        Some(&self.all[self.position(id)?])
    }

    #[inline]
    pub fn get_mut(&mut self, id: AttemptId) -> Option<&mut Track> {
        self.position(id).map(|at| &mut self.all[at])
    }

    pub fn insert(&mut self, track: Track) {
        let slot = track.attempt.slot();
        self.positions.resize(self.positions.len().max(slot + 1), 0);
        self.positions[slot] = self.all.len() as u32;
        self.all.push(track);
    }

    pub fn remove(&mut self, id: AttemptId) -> Option<Track> {
        let at = self.position(id)?;
        let track = self.all.swap_remove(at);
        if let Some(moved) = self.all.get(at) {
            self.positions[moved.attempt.slot()] = at as u32;
        }
        Some(track)
    }
}
