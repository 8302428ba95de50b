//! A node's standing in the cell, and its GPUs.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{Milli, NodeSpec, Strain, Time};

#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    pub spec: Arc<NodeSpec>,
    pub status: NodeStatus,
    pub strain: Strain,
    pub(super) gpus: Gpus,
}

impl Node {
    /// What is in use on each GPU.
    pub fn gpu_use(&self) -> &[Milli] {
        &self.gpus.used
    }

    /// What is free on each GPU that it still has.
    #[inline]
    pub fn gpus_free(&self) -> impl Iterator<Item = Milli> {
        self.gpus.free().map(Milli)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeStatus {
    pub presence: Presence,
    pub admission: Admission,
    pub set_aside: Option<SetAside>,
}

/// A node takes no new work for a while.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SetAside {
    pub until: Time,
    pub cause: Misconduct,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::IntoStaticStr, strum::VariantNames,
)]
#[strum(serialize_all = "kebab-case")]
pub enum Misconduct {
    LaunchFailed,
    TasksFailed,
    /// Its speed, as a part of what it should be.
    Slow(Milli),
}

impl fmt::Display for Misconduct {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::LaunchFailed => f.write_str("it could not start a task"),
            Self::TasksFailed => f.write_str("tasks of several jobs failed on it, and succeeded elsewhere"),
            Self::Slow(speed) => {
                write!(f, "its tasks run at {}% of their usual speed", (speed.as_f64() * 100.0).round())
            }
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Presence {
    Connected,
    /// Out of touch, and its tasks may still be running.
    Disconnected,
    /// Out of touch for so long that its tasks have stopped.
    Lost,
    Removed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Admission {
    Open,
    Cordoned,
    Draining,
}

/// A node's status in one word.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    strum::Display,
    strum::VariantArray,
    utoipa::ToSchema,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum NodeState {
    Ready,
    Cordoned,
    Draining,
    SetAside,
    Disconnected,
    Lost,
    Removed,
}

impl NodeStatus {
    pub(crate) const ABSENT: Self =
        Self { presence: Presence::Removed, admission: Admission::Open, set_aside: None };

    pub fn state(&self) -> NodeState {
        match (self.presence, self.admission) {
            (Presence::Removed, _) => NodeState::Removed,
            (Presence::Lost, _) => NodeState::Lost,
            (Presence::Disconnected, _) => NodeState::Disconnected,
            (_, Admission::Cordoned) => NodeState::Cordoned,
            (_, Admission::Draining) => NodeState::Draining,
            _ if self.set_aside.is_some() => NodeState::SetAside,
            _ => NodeState::Ready,
        }
    }

    pub fn is_set_aside_as_slow(&self) -> bool {
        matches!(self.set_aside, Some(SetAside { cause: Misconduct::Slow(_), .. }))
    }

    /// Whether its capacity counts towards the cell's.
    pub fn is_member(&self) -> bool {
        matches!(self.presence, Presence::Connected | Presence::Disconnected)
    }
}

/// Some of a node's GPUs, one bit each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Devices(pub u32);

impl Devices {
    pub fn iter(self) -> impl Iterator<Item = usize> {
        (0..u32::BITS as usize).filter(move |device| self.0 >> device & 1 == 1)
    }
}

/// What a demand takes of each device that it uses. Never zero, so that it can divide.
pub(super) fn gpu_piece(demand: Milli) -> i64 {
    demand.0.clamp(1, Milli::ONE.0)
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Gpus {
    /// Longer than `present` after the node has lost a device that is still charged.
    used: Vec<Milli>,
    present: usize,
}

impl Gpus {
    pub fn resize(&mut self, capacity: Milli) {
        self.present = (capacity.0 / Milli::ONE.0) as usize;
        self.used.resize(self.used.len().max(self.present), Milli(0));
    }

    fn free(&self) -> impl Iterator<Item = i64> {
        self.used[..self.present].iter().map(|used| (Milli::ONE.0 - used.0).max(0))
    }

    /// The largest demand that fits: all the whole devices or, with none, the largest part of one.
    /// One number so answers for whole and fractional demands alike, and can lie in a column.
    pub fn reach(&self) -> i64 {
        match self.usable_for(Milli::ONE) {
            0 => self.free().max().unwrap_or(0),
            whole => whole,
        }
    }

    /// The free amount, without the scraps that are too small for `demand`.
    pub fn usable_for(&self, demand: Milli) -> i64 {
        let piece = gpu_piece(demand);
        self.free().map(|free| free / piece * piece).sum()
    }

    /// The fullest devices that fit. For a demand that cannot be refused, the emptiest of the rest make up the number.
    pub fn choose(&self, demand: Milli) -> Devices {
        let piece = demand.0.min(Milli::ONE.0);
        let mut chosen = Devices(0);
        for _ in 0..(demand.0 as u64).div_ceil(Milli::ONE.0 as u64) {
            let left = self.free().enumerate().filter(|(device, _)| chosen.0 >> device & 1 == 0);
            if let Some((device, _)) = left.min_by_key(|(_, free)| (*free < piece, (free - piece).abs())) {
                chosen.0 |= 1 << device;
            }
        }
        chosen
    }

    pub fn charge(&mut self, demand: Milli, devices: Devices, sign: i64) {
        for device in devices.iter() {
            if device >= self.used.len() {
                self.used.resize(device + 1, Milli(0));
            }
            self.used[device].0 += sign * demand.0.min(Milli::ONE.0);
        }
    }
}
