//! A node as the rules see it, and the rules that look at nothing else.

use std::sync::LazyLock;

use super::cause::Cause;
use crate::kube::objects::{Effect, Labels, Map, NodeSelector, Taint, Text, Toleration};

pub const ZONE: &str = "topology.kubernetes.io/zone";
const REGION: &str = "topology.kubernetes.io/region";
/// Each label that says where a volume is, and the node's label that may stand in for it.
const PLACE_LABELS: [(&str, &str); 4] = [
    (ZONE, ZONE),
    (REGION, REGION),
    ("failure-domain.beta.kubernetes.io/zone", ZONE),
    ("failure-domain.beta.kubernetes.io/region", REGION),
];

static CORDON: LazyLock<Taint> = LazyLock::new(|| Taint {
    key: "node.kubernetes.io/unschedulable".into(),
    value: Text::default(),
    effect: Effect::NoSchedule,
});

#[derive(Debug, Default, PartialEq)]
pub struct Site {
    pub name: Text,
    pub labels: Labels,
    pub taints: Box<[Taint]>,
    pub is_cordoned: bool,
    /// The cell wants every node to have some, and so is told of a thousandth.
    pub has_no_cpu: bool,
    /// See [`Counted::extras`](super::request::Counted::extras).
    pub extras: Map<i64>,
}

impl Site {
    /// Whether it may turn away a pod that asks for nothing special.
    pub fn is_guarded(&self) -> bool {
        self.is_cordoned || self.has_no_cpu || self.is_tainted_for(&[])
    }

    pub fn is_cordoned_for(&self, tolerations: &[Toleration]) -> bool {
        self.is_cordoned && !is_tolerated(&CORDON, tolerations)
    }

    pub fn is_tainted_for(&self, tolerations: &[Toleration]) -> bool {
        self.taints
            .iter()
            .any(|taint| taint.effect != Effect::PreferNoSchedule && !is_tolerated(taint, tolerations))
    }

    /// How many taints only ask the pod to stay away.
    pub fn discouragements(&self, tolerations: &[Toleration]) -> usize {
        let is_soft = |taint: &&Taint| taint.effect == Effect::PreferNoSchedule;
        self.taints.iter().filter(is_soft).filter(|taint| !is_tolerated(taint, tolerations)).count()
    }
}

fn is_tolerated(taint: &Taint, tolerations: &[Toleration]) -> bool {
    tolerations.iter().any(|toleration| toleration.tolerates(taint))
}

/// A pod's `nodeSelector` and its required node affinity.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct NodeFilter {
    pub labels: Labels,
    pub affinity: Option<NodeSelector>,
}

impl NodeFilter {
    pub fn is_empty(&self) -> bool {
        self.labels.is_empty() && self.affinity.is_none()
    }

    pub fn matches(&self, site: &Site) -> bool {
        self.labels.iter().all(|(key, value)| site.labels.get(key) == Some(value))
            && self.affinity.as_ref().is_none_or(|affinity| affinity.matches(&site.name, &site.labels))
    }
}

/// Where a pod's volumes can be reached from.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Reach {
    affinities: Vec<NodeSelector>,
    places: Vec<Place>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Place {
    keys: (&'static str, &'static str),
    values: Vec<Text>,
}

impl Reach {
    pub fn narrow(&mut self, affinity: Option<&NodeSelector>, labels: &Labels) {
        self.affinities.extend(affinity.cloned());
        for keys in PLACE_LABELS {
            let values = Vec::from_iter(
                labels.get(keys.0).into_iter().flat_map(|all| all.split("__")).map(Text::from),
            );
            // kube-scheduler skips a label that it cannot take apart.
            if !values.is_empty() && values.iter().all(|value| !value.is_empty()) {
                self.places.push(Place { keys, values });
            }
        }
    }

    pub fn is_everywhere(&self) -> bool {
        self.affinities.is_empty() && self.places.is_empty()
    }

    pub fn check(&self, site: &Site) -> Result<(), Cause> {
        let labels = &site.labels;
        let is_in = |Place { keys, values }: &Place| {
            labels.get(keys.0).or_else(|| labels.get(keys.1)).is_some_and(|value| values.contains(value))
        };
        // A node with none of the labels is taken to be in a cluster of one zone.
        let is_located = || PLACE_LABELS.iter().any(|(key, _)| labels.get(key).is_some());
        if !self.affinities.iter().all(|affinity| affinity.matches(&site.name, labels)) {
            Err(Cause::VolumeAffinity)
        } else if !self.places.iter().all(is_in) && is_located() {
            Err(Cause::VolumeZone)
        } else {
            Ok(())
        }
    }
}
