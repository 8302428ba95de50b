//! The description of a node.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Invalid, check_amounts, check_name};
use crate::limits::{MAX_LABELS, MAX_NAME_BYTES};
use crate::{Amounts, Milli, Name, Profile, RuleTag, require};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NodeSpec {
    pub name: Name,
    /// The machine. Several nodes may share one, and a backup must run on another.
    pub host: Name,
    /// Where other tasks reach this node's tasks.
    pub address: Name,
    pub rack: Option<Name>,
    /// `gpu` is a whole number of devices.
    pub capacity: Amounts,
    pub labels: BTreeMap<Name, Name>,
    /// Only tasks that tolerate all of these run here.
    pub taints: Vec<Name>,
    pub speeds: Speeds,
    /// Tells an agent that has returned from another agent with the same name.
    pub identity: u64,
    /// The Unix accounts that its agent can switch to; `None` stands for all. The agent tells them anew when it joins.
    #[serde(skip)]
    pub accounts: Option<Arc<BTreeSet<Name>>>,
    /// For the driver's [`SpanRule`](crate::SpanRule).
    #[serde(skip)]
    pub rule_tag: Option<RuleTag>,
}

/// Relative to a standard node, which has 1 of each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Speeds {
    pub cpu: Milli,
    pub disk: Milli,
    pub network: Milli,
}

impl Default for Speeds {
    fn default() -> Self {
        Self { cpu: Milli::ONE, disk: Milli::ONE, network: Milli::ONE }
    }
}

impl Speeds {
    /// How long a task takes here, as a multiple of its time on a standard node.
    #[inline]
    pub fn slowness(&self, profile: Option<Profile>) -> f64 {
        if profile.is_none() && self.cpu == Milli::ONE {
            return 1.0;
        }
        let parts = Profile::parts(profile).into_iter().zip([self.cpu, self.disk, self.network]);
        parts.map(|(part, speed)| part / speed.as_f64()).sum()
    }
}

impl NodeSpec {
    /// The label that holds the model of a node's GPUs.
    pub const GPU_MODEL: &str = "gpu-model";

    /// The ports that tasks are given. They lie below those that Linux picks for outgoing connections.
    pub const PORTS: Range<u16> = 20_000..32_000;

    /// A standard node on a host of its own.
    pub fn new(name: &str, capacity: Amounts) -> Self {
        let name = Name::from(name);
        Self {
            host: name.clone(),
            address: name.clone(),
            name,
            rack: None,
            capacity,
            labels: BTreeMap::new(),
            taints: Vec::new(),
            speeds: Speeds::default(),
            identity: 0,
            accounts: None,
            rule_tag: None,
        }
    }

    /// A selector also sees the node's name as `node` and its rack as `rack`, unless a label says otherwise.
    pub fn label(&self, key: &str) -> Option<&Name> {
        self.labels.get(key).or(match key {
            "node" => Some(&self.name),
            "rack" => self.rack.as_ref(),
            _ => None,
        })
    }

    pub fn validate(&self) -> Result<(), Invalid> {
        check_name("name", &self.name, ".")?;
        check_amounts(&self.capacity)?;
        require!(self.capacity.cpu.0 > 0, "cpu", "must be more than 0");
        require!(self.capacity.gpu.0 % Milli::ONE.0 == 0, "gpu", "a node has a whole number of GPUs");
        require!(self.labels.len() + self.taints.len() <= MAX_LABELS, "labels", "more than {MAX_LABELS}");
        for key in self.labels.keys().chain(&self.taints) {
            check_name("label", key, "./")?;
        }
        for text in self.labels.values().chain(&self.rack).chain([&self.host, &self.address]) {
            require!(text.len() <= MAX_NAME_BYTES, "label", "a value is longer than {MAX_NAME_BYTES} bytes");
        }
        let Speeds { cpu, disk, network } = self.speeds;
        require!(cpu.min(disk).min(network).0 > 0, "speed", "must be more than 0");
        Ok(())
    }
}
