//! Vectors of resources, and exact shares of them.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Bytes, Milli, Name};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Resource {
    Cpu,
    Memory,
    Gpu,
    Named(Name),
}

impl Resource {
    /// The named resource that counts a node's TCP ports.
    pub const PORTS: &str = "ports";
    /// The named resource that counts a node's disk, in bytes.
    pub const DISK: &str = "disk";

    pub fn from_name(name: &str) -> Self {
        match name {
            "cpu" => Self::Cpu,
            "memory" => Self::Memory,
            "gpu" => Self::Gpu,
            other => Self::Named(other.into()),
        }
    }

    /// In CPUs, bytes, GPUs or a plain count.
    pub fn in_base_units(&self, amount: i64) -> f64 {
        amount as f64 / if matches!(self, Self::Cpu | Self::Gpu) { Milli::ONE.0 as f64 } else { 1.0 }
    }

    /// An amount of this resource, in the unit that people use for it.
    pub fn show(&self, amount: i64) -> String {
        match self {
            Self::Cpu | Self::Gpu => Milli(amount).to_string(),
            Self::Memory => Bytes(amount).to_string(),
            Self::Named(name) if &**name == Self::DISK => Bytes(amount).to_string(),
            Self::Named(_) => amount.to_string(),
        }
    }
}

impl fmt::Display for Resource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Cpu => "cpu",
            Self::Memory => "memory",
            Self::Gpu => "gpu",
            Self::Named(name) => name,
        })
    }
}

/// So much of each resource. Signed, because the cell also takes facts that overfill a node.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Amounts {
    pub cpu: Milli,
    pub memory: Bytes,
    pub gpu: Milli,
    /// Sorted by name and never zero, so that equal amounts compare equal.
    named: Vec<(Name, i64)>,
}

impl Amounts {
    pub fn new(cpu: Milli, memory: Bytes, gpu: Milli) -> Self {
        Self { cpu, memory, gpu, named: Vec::new() }
    }

    /// Milli-CPU, bytes and milli-GPU, in the order of a node's [headroom](crate::Room::headroom).
    #[inline]
    pub fn columns(&self) -> [i64; 3] {
        [self.cpu.0, self.memory.0, self.gpu.0]
    }

    #[inline]
    pub fn named(&self) -> &[(Name, i64)] {
        &self.named
    }

    pub fn count_of(&self, name: &str) -> i64 {
        self.named.iter().find(|(own, _)| **own == *name).map_or(0, |(_, count)| *count)
    }

    #[inline]
    pub fn get(&self, resource: &Resource) -> i64 {
        match resource {
            Resource::Cpu => self.cpu.0,
            Resource::Memory => self.memory.0,
            Resource::Gpu => self.gpu.0,
            Resource::Named(name) => self.count_of(name),
        }
    }

    pub fn add_named(&mut self, name: &Name, count: i64) {
        match self.named.binary_search_by(|(own, _)| own.cmp(name)) {
            Ok(at) if self.named[at].1 + count == 0 => drop(self.named.remove(at)),
            Ok(at) => self.named[at].1 += count,
            Err(at) if count != 0 => self.named.insert(at, (name.clone(), count)),
            Err(_) => {}
        }
    }

    /// Adds `other` so many times; a negative number subtracts.
    #[inline]
    pub fn add(&mut self, other: &Self, times: i64) {
        self.cpu.0 = self.cpu.0.saturating_add(other.cpu.0.saturating_mul(times));
        self.memory.0 = self.memory.0.saturating_add(other.memory.0.saturating_mul(times));
        self.gpu.0 = self.gpu.0.saturating_add(other.gpu.0.saturating_mul(times));
        if !other.named.is_empty() {
            self.add_all_named(other, times);
        }
    }

    /// [`Amounts::add`] for tasks that have room, where the limits rule out an overflow.
    #[inline(always)]
    pub(crate) fn add_tasks(&mut self, other: &Self, tasks: i64) {
        self.cpu.0 += tasks * other.cpu.0;
        self.memory.0 += tasks * other.memory.0;
        self.gpu.0 += tasks * other.gpu.0;
        if !other.named.is_empty() {
            self.add_all_named(other, tasks);
        }
    }

    #[cold]
    fn add_all_named(&mut self, other: &Self, times: i64) {
        other.named.iter().for_each(|(name, count)| self.add_named(name, count.saturating_mul(times)));
    }

    pub fn times(&self, times: i64) -> Self {
        let mut total = Self::default();
        total.add(self, times);
        total
    }

    /// Each amount times `factor`, rounded towards zero.
    pub fn scaled(&self, factor: f64) -> Self {
        let scale = |amount: i64| (amount as f64 * factor) as i64;
        let mut scaled =
            Self::new(Milli(scale(self.cpu.0)), Bytes(scale(self.memory.0)), Milli(scale(self.gpu.0)));
        self.named.iter().for_each(|(name, count)| scaled.add_named(name, scale(*count)));
        scaled
    }

    /// The resource of which it has the largest fraction of `total`, and that fraction.
    pub fn dominant(&self, total: &Self) -> Option<(Resource, f64)> {
        let mut best = None;
        self.for_each(|resource, amount| {
            let (total, least) = (total.get(resource), best.as_ref().map_or(0.0, |(_, fraction)| *fraction));
            if total > 0 && amount as f64 / total as f64 > least {
                best = Some((resource.clone(), amount as f64 / total as f64));
            }
        });
        best
    }

    /// Quicker than [`Amounts::iter`], and it does not leave out what is zero.
    #[inline(always)]
    fn for_each(&self, mut visit: impl FnMut(&Resource, i64)) {
        visit(&Resource::Cpu, self.cpu.0);
        visit(&Resource::Memory, self.memory.0);
        visit(&Resource::Gpu, self.gpu.0);
        self.named.iter().for_each(|(name, count)| visit(&Resource::Named(name.clone()), *count));
    }

    /// The resources whose amount is not zero.
    pub fn iter(&self) -> impl Iterator<Item = (Resource, i64)> {
        [(Resource::Cpu, self.cpu.0), (Resource::Memory, self.memory.0), (Resource::Gpu, self.gpu.0)]
            .into_iter()
            .chain(self.named.iter().map(|(name, count)| (Resource::Named(name.clone()), *count)))
            .filter(|(_, amount)| *amount != 0)
    }

    /// For each resource that `demand` asks for, what these amounts have and what it asks.
    #[inline(always)]
    fn for_each_asked(&self, demand: &Self, mut visit: impl FnMut(i64, i64)) {
        let pairs =
            [(self.cpu.0, demand.cpu.0), (self.memory.0, demand.memory.0), (self.gpu.0, demand.gpu.0)];
        pairs.into_iter().filter(|(_, asked)| *asked != 0).for_each(|(own, asked)| visit(own, asked));
        demand.named.iter().for_each(|(name, asked)| visit(self.count_of(name), *asked));
    }

    #[inline]
    pub fn covers(&self, demand: &Self) -> bool {
        let mut covers = true;
        self.for_each_asked(demand, |own, asked| covers &= own >= asked);
        covers
    }

    /// How many times `demand` fits in these amounts.
    #[inline]
    pub fn holds(&self, demand: &Self) -> u32 {
        let mut times = i64::from(u32::MAX);
        self.for_each_asked(demand, |own, asked| times = times.min(own.max(0) / asked));
        times as u32
    }

    /// The largest fraction of `total` in any resource, divided by `weight`. A total of zero is ignored.
    pub fn dominant_share(&self, total: &Self, weight: Milli) -> Share {
        self.largest_share(|resource| total.get(resource), weight).unwrap_or_else(|| Share::new(0, 1, weight))
    }

    /// The same, for totals that are worked out as needed. None if it has nothing of which there is a total.
    #[inline(always)]
    pub(crate) fn largest_share(&self, total_of: impl Fn(&Resource) -> i64, weight: Milli) -> Option<Share> {
        let mut largest = (0, 1);
        self.for_each(
            #[inline(always)]
            |resource, used| {
                let total = if used > 0 { total_of(resource) } else { 0 };
                if total > 0
                    && i128::from(used) * i128::from(largest.1) > i128::from(largest.0) * i128::from(total)
                {
                    largest = (used, total);
                }
            },
        );
        (largest.0 > 0).then(|| Share::new(largest.0, largest.1, weight))
    }
}

impl fmt::Display for Amounts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts: Vec<_> =
            self.iter().map(|(resource, amount)| format!("{} {resource}", resource.show(amount))).collect();
        if parts.is_empty() { f.write_str("nothing") } else { f.write_str(&parts.join(", ")) }
    }
}

/// A weighted fraction with 64 binary places. It comes from one integer division, so equal fractions are equal.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Share(u128);

impl Share {
    /// The share of whoever has no weight: after everyone else.
    pub const LAST: Self = Self(u128::MAX);

    /// All of something, at a weight of 1.
    pub const WHOLE: Self = Self((1 << 64) / Milli::ONE.0 as u128);

    #[inline]
    pub fn new(used: i64, total: i64, weight: Milli) -> Self {
        let divisor = total.max(0) as u128 * weight.0.max(0) as u128;
        ((used.max(0) as u128) << 64).checked_div(divisor).map_or(Self::LAST, Self)
    }

    /// In the same order, and exact for any share that has a weight of 1.
    #[inline]
    pub fn as_i64(self) -> i64 {
        self.0.try_into().unwrap_or(i64::MAX)
    }

    pub fn as_f64(self) -> f64 {
        self.0 as f64 * Milli::ONE.0 as f64 / 2f64.powi(64)
    }
}
