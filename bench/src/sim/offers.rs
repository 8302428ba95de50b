//! The allocator of the `offers` baseline, which models Mesos 0.9 as the Omega paper does.
//!
//! Whatever happens starts a timer, unless it runs already. When it fires, all room that is neither used nor locked is
//! locked for the waiting scheduler with the lowest dominant share, until that one has thought through its whole queue.

use ohm_cellstate::{Amounts, Cell, Milli, OccupantId, QueueId, Span, Time};

use super::thread::Thread;

const BATCHED_FOR: Span = Span::from_secs(1);
pub(super) const ALLOCATOR_THINKS: Span = Span::from_millis(1);
/// Less is not offered, unless the cell is so small that this is over a fortieth of it.
const SMALLEST_OFFER: Milli = Milli::whole(100);

pub(super) struct Allocator {
    fires: Time,
    /// By thread.
    locks: Vec<Lock>,
}

#[derive(Default)]
struct Lock {
    cpu: Milli,
    /// The cell is told of a lock only once another offer has to keep off it, which few do.
    occupants: Vec<OccupantId>,
}

impl Allocator {
    pub fn new(threads: usize) -> Self {
        Self { fires: Time::NEVER, locks: (0..threads).map(|_| Lock::default()).collect() }
    }

    pub fn next_due(&self) -> Time {
        self.fires
    }

    pub fn start_timer(&mut self, now: Time) {
        if self.fires == Time::NEVER {
            self.fires = now + BATCHED_FOR;
        }
    }

    /// The thread that gets an offer now, if any does. The cell must be sealed again before it decides.
    pub fn offer(&mut self, threads: &mut [Thread], cell: &mut Cell) -> Option<usize> {
        let now = cell.now();
        if self.fires > now {
            return None;
        }
        self.fires = Time::NEVER;
        for thread in threads.iter_mut().filter(|thread| thread.wants_round(now)) {
            thread.catch_up(cell);
            thread.has_more = true;
            if !thread.scheduler.state().has_ready_tasks() {
                thread.rest();
            }
        }
        let ledger = cell.state().room().ledger();
        let locked: i64 = self.locks.iter().map(|lock| lock.cpu.0).sum();
        let free = Milli(ledger.capacity().cpu.0 - ledger.used(QueueId::ROOT).cpu.0 - locked);
        let share = |at: &usize| {
            let (own, mut used) = (Some(threads[*at].scheduler.seating().id.scheduler), Amounts::default());
            let leaves = ledger.layout().queues().filter(|(_, queue)| queue.scheduler == own);
            leaves.for_each(|(id, _)| used.add(ledger.used(id), 1));
            used.dominant_share(ledger.capacity(), Milli::ONE)
        };
        let is_enough = free >= SMALLEST_OFFER.min(Milli(ledger.capacity().cpu.0 / 40));
        let chosen =
            (0..threads.len()).filter(|at| is_enough && threads[*at].wants_round(now)).min_by_key(share)?;

        let unposted = self
            .locks
            .iter_mut()
            .zip(threads)
            .filter(|(lock, _)| lock.cpu.0 > 0 && lock.occupants.is_empty());
        for (lock, holder) in unposted {
            // Its replica still shows the cell as it was offered.
            let room = holder.scheduler.state().room();
            let offered = room.nodes().filter(|(node, _)| room.headroom(*node)[0] > 0);
            lock.occupants = offered.map(|(node, _)| cell.occupy(node, room.free(node).into())).collect();
        }
        self.locks[chosen].cpu = free;
        Some(chosen)
    }

    pub fn release(&mut self, thread: usize, cell: &mut Cell) {
        std::mem::take(&mut self.locks[thread])
            .occupants
            .into_iter()
            .for_each(|occupant| cell.vacate(occupant));
        self.start_timer(cell.now());
    }
}
