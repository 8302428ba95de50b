//! What is free on a node with GPUs, as far as that decides what it is worth.

use ohm_cellstate::{Amounts, Milli, NodeId, Room};
use smallvec::SmallVec;

use super::mix::rounded_up;

/// Machines of one make differ by a few pages, which should not set them apart.
const MEMORY_BITS: u32 = 8;
pub(super) const WHOLE: u16 = Milli::ONE.0 as u16;

/// A bit for each of the catalog's constraints.
pub(super) type Constraints = u32;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Vacancy {
    pub cpu: i64,
    pub memory: i64,
    /// GPUs that are not in use.
    pub whole: u16,
    /// What is left of each of the others, if anything, from the least up.
    pub parts: SmallVec<[u16; 8]>,
    /// Those that the node meets.
    pub meets: Constraints,
}

impl Vacancy {
    pub fn of(room: &Room, node: NodeId, meets: Constraints) -> Self {
        let [cpu, memory, _] = room.headroom(node);
        let (cpu, memory) = (cpu.max(0), rounded_up(memory, MEMORY_BITS));
        let mut vacancy = Self { cpu, memory, whole: 0, parts: SmallVec::new(), meets };
        for free in room.node(node).gpus_free() {
            match free.0 as u16 {
                0 => {}
                WHOLE => vacancy.whole += 1,
                part => vacancy.parts.push(part),
            }
        }
        vacancy.parts.sort_unstable();
        vacancy
    }

    /// In milli-GPUs.
    #[inline]
    pub fn gpu(&self) -> u16 {
        self.whole * WHOLE + self.parts.iter().sum::<u16>()
    }

    /// The largest GPU demand that it has room for.
    #[inline]
    pub fn reach(&self) -> u16 {
        (self.whole * WHOLE).max(self.parts.last().copied().unwrap_or(0))
    }

    /// What would be left beside a task, to which the cell gives the fullest GPU that has room.
    /// This only rules nodes out: whether a task may start is for the gate to say.
    #[inline]
    pub fn beside(&self, demand: &Amounts) -> Option<Self> {
        let (cpu, memory) = (self.cpu - demand.cpu.0, self.memory - demand.memory.0);
        if cpu < 0 || memory < 0 || demand.gpu.0 > self.reach().into() {
            return None;
        }
        let (mut left, gpu) =
            (Self { cpu, memory, parts: SmallVec::from_slice(&self.parts), ..*self }, demand.gpu.0 as u16);
        if gpu % WHOLE == 0 {
            left.whole -= gpu / WHOLE;
        } else if let Some(part) = left.parts.iter_mut().find(|part| **part >= gpu) {
            *part -= gpu;
        } else {
            left.whole -= 1;
            left.parts.push(WHOLE - gpu);
        }
        left.parts.sort_unstable();
        Some(left)
    }
}
