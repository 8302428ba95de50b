//! A class: everything about a pod that the rules read. Pods of one class and one request are judged once.

use std::sync::Arc;

use rustc_hash::FxHashSet;

use super::cause::{Cause, Unjudged};
use super::census::{self, Census, Checks};
use super::site::{NodeFilter, Reach, Site};
use super::volumes::Mounts;
use crate::kube::objects::{HostPort, Labels, Map, Pod, PreferredNodes, Text, Toleration};

/// The address of a host port that is open on all of the node's.
const ANY_ADDRESS: &str = "0.0.0.0";

#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Class {
    pub presence: Presence,
    /// Empty for a pod that was first seen on its node.
    pub wishes: Wishes,
}

/// What a pod on a node means for others.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Presence {
    pub namespace: Text,
    /// Only those that some selector reads.
    pub labels: Labels,
    pub is_terminating: bool,
    pub carries: Box<[Arc<Census>]>,
    /// An empty address is any.
    pub ports: Box<[HostPort]>,
    pub mounts: Mounts,
    /// See [`Counted::extras`](super::request::Counted::extras).
    pub extras: Map<i64>,
}

impl Presence {
    /// With all its labels.
    pub fn of(pod: &Pod, mounts: Mounts, extras: Map<i64>) -> Self {
        let sidecars = pod.spec.init_containers.iter().filter(|container| container.always_restarts);
        let ports = sidecars.chain(&pod.spec.containers).flat_map(|container| &container.host_ports).cloned();
        let plain = |port: HostPort| match port.address == ANY_ADDRESS {
            true => HostPort { address: Text::default(), ..port },
            false => port,
        };
        Self {
            namespace: pod.meta.namespace.clone(),
            labels: pod.meta.labels.clone(),
            is_terminating: pod.meta.is_terminating(),
            carries: census::carried_by(pod),
            ports: ports.map(plain).collect(),
            mounts,
            extras,
        }
    }

    /// Whether it takes anything of its node that the cell does not count.
    pub fn has_fixtures(&self) -> bool {
        !(self.ports.is_empty() && self.mounts.is_empty() && self.extras.is_empty())
    }
}

/// Where a pod may go, and would like to.
#[derive(Debug, Default, PartialEq, Eq, Hash)]
pub struct Wishes {
    filter: NodeFilter,
    reach: Reach,
    pub tolerations: Box<[Toleration]>,
    pub preferred_nodes: Box<[PreferredNodes]>,
    pub checks: Checks,
}

impl Wishes {
    pub fn of(pod: &Pod, reach: Reach) -> Result<Self, Unjudged> {
        let affinity = pod.spec.affinity.as_ref().map(|all| all.node_affinity.clone()).unwrap_or_default();
        let filter = NodeFilter { labels: pod.spec.node_selector.clone(), affinity: affinity.required };
        Ok(Self {
            checks: census::checks_of(pod, &filter)?,
            filter,
            reach,
            tolerations: pod.spec.tolerations.clone(),
            preferred_nodes: affinity.preferred,
        })
    }

    /// Whether it turns down some nodes that would have it.
    pub fn is_choosy(&self) -> bool {
        !self.filter.is_empty() || !self.reach.is_everywhere()
    }

    pub fn check(&self, site: &Site) -> Result<(), Cause> {
        if site.is_cordoned_for(&self.tolerations) {
            Err(Cause::Cordoned)
        } else if site.is_tainted_for(&self.tolerations) {
            Err(Cause::Taint)
        } else if !self.filter.matches(site) {
            Err(Cause::NodeAffinity)
        } else {
            self.reach.check(site)
        }
    }
}

impl Class {
    /// The keys of the labels that its terms read on pods.
    fn keys_read(&self) -> impl Iterator<Item = &Text> {
        let censuses =
            self.presence.carries.iter().chain(self.wishes.checks.iter().map(|(census, _)| census));
        censuses
            .flat_map(|census| &census.filters)
            .flat_map(|filter| filter.requirements())
            .map(|own| &own.key)
    }
}

/// Keeps one of each class, and knows which labels any of them reads.
#[derive(Debug, Default)]
pub struct Classes {
    all: FxHashSet<Arc<Class>>,
    keys_read: FxHashSet<Text>,
    /// How many were left after unused ones were last dropped.
    swept: usize,
}

/// What [`Classes::project`] did.
#[derive(Default)]
pub struct Projection {
    /// The keys of the labels that the class has lost.
    pub unread: Arc<[Text]>,
    /// The keys that it is the first to read.
    pub newly_read: Vec<Text>,
}

impl Classes {
    const LEAST_SWEPT: usize = 64;

    /// Takes from the class the labels that neither it nor any other reads.
    pub fn project(&mut self, class: &mut Class) -> Projection {
        if self.all.len() >= 2 * self.swept.max(Self::LEAST_SWEPT) {
            self.sweep();
        }
        let is_new = |key: &&Text| !self.keys_read.contains(*key) && self.keys_read.insert((*key).clone());
        let newly_read = class.keys_read().filter(is_new).cloned().collect();
        let labels = std::mem::take(&mut class.presence.labels);
        let (read, unread): (Vec<_>, Vec<_>) =
            labels.iter().partition(|(key, _)| self.keys_read.contains(*key));
        class.presence.labels = read.into_iter().map(|(key, value)| (key.clone(), value.clone())).collect();
        Projection { unread: unread.into_iter().map(|(key, _)| key.clone()).collect(), newly_read }
    }

    pub fn intern(&mut self, class: Class) -> Arc<Class> {
        self.all.get(&class).cloned().unwrap_or_else(|| {
            let class = Arc::new(class);
            self.all.insert(class.clone());
            class
        })
    }

    fn sweep(&mut self) {
        self.all.retain(|class| Arc::strong_count(class) > 1);
        self.keys_read = self.all.iter().flat_map(|class| class.keys_read()).cloned().collect();
        self.swept = self.all.len();
    }

    #[cfg(test)]
    pub fn len(&self) -> usize {
        self.all.len()
    }
}
