//! Why a pod does not go to a node, or is not judged at all.

use std::collections::BTreeMap;
use std::fmt;

use ohm_cellstate::{NodeId, Objection, Resource, Room, ShapeId};

use super::judge::Judge;
use super::request::PODS;
use crate::kube::objects::Text;

/// A pod that must wait whatever the nodes are like.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unjudged {
    #[error("its namespace has not been seen yet")]
    NamespaceUnseen,
    #[error("persistentvolumeclaim {0:?} {1}")]
    Claim(Text, ClaimFault),
    #[error("volume {name:?} is an inline {kind} volume, which ohm does not support; use a claim")]
    InlineVolume { name: Text, kind: Text },
    #[error("it has resourceClaims, and ohm does not allocate devices")]
    ResourceClaims,
    #[error("it has a value of {0} that ohm does not know")]
    UnknownValue(&'static str),
    #[error("it requests more {0} than ohm can count on one node")]
    TooLarge(Text),
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ClaimFault {
    #[error("not found")]
    Missing,
    #[error("has lost its volume")]
    Lost,
    #[error("is being deleted")]
    BeingDeleted,
    #[error("was not created for this pod")]
    NotOwned,
    #[error("is not bound yet")]
    Unbound,
    #[error("is of a class with WaitForFirstConsumer, and ohm does not bind volumes")]
    WaitsForPod,
    #[error("is bound to persistentvolume {0:?}, which is not found")]
    VolumeMissing(Text),
}

impl Unjudged {
    /// For the `PodScheduled` condition. Never `Unschedulable`, since more nodes would not help.
    pub fn reason(&self) -> &'static str {
        match self {
            Self::NamespaceUnseen => "NamespaceNotReady",
            Self::Claim(_, fault) if *fault != ClaimFault::WaitsForPod => "VolumeNotReady",
            _ => "Unsupported",
        }
    }
}

/// In the order in which kube-scheduler checks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cause {
    Cordoned,
    Taint,
    NodeAffinity,
    HostPort,
    Resources,
    ClaimInUse,
    AttachLimit,
    VolumeAffinity,
    VolumeZone,
    SpreadKey,
    Skew,
    Affinity,
    AntiAffinity,
    Repelled,
}

impl Cause {
    /// For `ohm why`, and as kube-scheduler says it after "node(s)", which people and tools look for.
    fn words(self) -> (&'static str, &'static str) {
        match self {
            Self::Cordoned => ("a cordon", "were unschedulable"),
            Self::Taint => ("a taint that it does not tolerate", "had untolerated taint(s)"),
            Self::NodeAffinity => {
                ("no match for its node selector or affinity", "didn't match Pod's node affinity/selector")
            }
            Self::HostPort => ("a host port in use", "didn't have free ports for the requested pod ports"),
            Self::Resources => ("too little of a resource", "had too little of a resource"),
            Self::ClaimInUse => (
                "its ReadWriteOncePod claim in use",
                "unavailable due to PersistentVolumeClaim with ReadWriteOncePod access mode already in-use by another pod",
            ),
            Self::AttachLimit => ("too many attached volumes", "exceed max volume count"),
            Self::VolumeAffinity => {
                ("a volume out of reach", "didn't match PersistentVolume's node affinity")
            }
            Self::VolumeZone => ("a volume in another zone", "had no available volume zone"),
            Self::SpreadKey => (
                "no label for its topology spread",
                "didn't match pod topology spread constraints (missing required label)",
            ),
            Self::Skew => {
                ("too much skew in its topology spread", "didn't match pod topology spread constraints")
            }
            Self::Affinity => ("no pod nearby for its affinity", "didn't match pod affinity rules"),
            Self::AntiAffinity => {
                ("a pod nearby against its anti-affinity", "didn't match pod anti-affinity rules")
            }
            Self::Repelled => {
                ("another pod's anti-affinity", "didn't satisfy existing pods anti-affinity rules")
            }
        }
    }
}

impl From<Cause> for Objection {
    fn from(cause: Cause) -> Self {
        Self(cause.words().0)
    }
}

/// How many nodes turn a pod away for each reason. It shows as kube-scheduler's message.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Diagnosis {
    pub nodes: usize,
    /// Those that have room and pass every rule.
    pub fitting: usize,
    reasons: BTreeMap<Reason, usize>,
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Reason {
    Short(Resource),
    Other(Cause),
}

/// This looks at every node.
pub fn diagnose(room: &Room, shape: ShapeId) -> Diagnosis {
    let (judge, mut diagnosis) = (Judge::of(room), Diagnosis::default());
    for (node, _) in room.nodes() {
        let reasons = reasons(judge, room, shape, node);
        diagnosis.nodes += 1;
        diagnosis.fitting += usize::from(reasons.is_empty());
        reasons.into_iter().for_each(|reason| *diagnosis.reasons.entry(reason).or_default() += 1);
    }
    diagnosis
}

/// The first cause, or if that is a lack of resources, each that lacks.
fn reasons(judge: &Judge, room: &Room, shape: ShapeId, node: NodeId) -> Vec<Reason> {
    let cause =
        judge.check_site(shape, node).err().into_iter().chain(judge.check_company(shape, node).err()).min();
    if let Some(site) = judge.site(node).filter(|_| cause.is_none_or(|cause| cause >= Cause::Resources)) {
        let mut free = room.free(node);
        free.cpu.0 -= i64::from(site.has_no_cpu);
        // GPUs show under their vendor's name.
        let short = room
            .shape(shape)
            .demand
            .iter()
            .filter(|(kind, asked)| *kind != Resource::Gpu && *asked > free.get(kind));
        let extras = judge.short_extras(shape, node).map(|name| Resource::Named(name.0.clone()));
        let short = Vec::from_iter(short.map(|(kind, _)| kind).chain(extras).map(Reason::Short));
        if !short.is_empty() {
            return short;
        }
    }
    cause.map(Reason::Other).into_iter().collect()
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Short(Resource::Named(name)) if &**name == PODS => f.write_str("Too many pods"),
            Self::Short(resource) => write!(f, "Insufficient {resource}"),
            Self::Other(cause) => write!(f, "node(s) {}", cause.words().1),
        }
    }
}

impl fmt::Display for Diagnosis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.nodes == 0 {
            return f.write_str("no nodes available to schedule pods");
        }
        let mut phrases =
            Vec::from_iter(self.reasons.iter().map(|(reason, nodes)| format!("{nodes} {reason}")));
        phrases.sort();
        let colon = if phrases.is_empty() { "" } else { ": " };
        write!(f, "{}/{} nodes are available{colon}{}.", self.fitting, self.nodes, phrases.join(", "))
    }
}
