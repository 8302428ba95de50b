//! What an agent would measure of the tasks that speculate, or whose profile the schedulers have to learn.

use ohm_cellstate::{AttemptId, Bytes, Cell, Exit, Milli, Profile, Report, Span, Speeds, Usage};
use rustc_hash::FxHashMap;

#[derive(Default)]
pub(super) struct Meters(FxHashMap<AttemptId, Usage>);

impl Meters {
    pub fn start(&mut self, attempt: AttemptId, work: (Span, Option<Profile>), cpus: Milli, speeds: Speeds) {
        let (duration, profile) = work;
        let seconds = Profile::parts(profile).map(|part| part * duration.as_secs_f64());
        self.0.insert(attempt, Usage::of_work(seconds, cpus, speeds));
    }

    /// It keeps its CPUs busy, unless its profile has been metered.
    pub fn count_bytes(&mut self, attempt: AttemptId, bytes: Bytes, cpu_time: Span) {
        self.0.entry(attempt).or_insert(Usage { cpu_time, ..Usage::default() }).io = bytes;
    }

    pub fn forget(&mut self, attempt: AttemptId) {
        self.0.remove(&attempt);
    }

    /// Ends those of these successful attempts that were measured.
    #[inline]
    pub fn report(&mut self, attempts: &[AttemptId], cell: &mut Cell) {
        for id in if self.0.is_empty() { &[] } else { attempts } {
            if let Some((usage, attempt)) = self.0.remove(id).zip(cell.state().attempt(*id)) {
                let usage = Usage { run_time: cell.now() - attempt.since, ..usage };
                cell.end(*id, Report { exit: Exit::SUCCESS, usage });
            }
        }
    }
}
