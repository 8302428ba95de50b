//! Pods.

use serde::{Deserialize, Deserializer};

use super::{Affinity, Labels, Meta, Resources, SpreadConstraint, Text, Toleration, Volume, or_default};

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Pod {
    #[serde(rename = "metadata")]
    pub meta: Meta,
    pub spec: PodSpec,
    pub status: PodStatus,
}

impl Pod {
    pub fn condition(&self, kind: ConditionKind) -> Option<&Condition> {
        self.status.conditions.iter().find(|condition| condition.kind == kind)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodSpec {
    pub scheduler_name: Text,
    pub node_name: Option<Text>,
    pub scheduling_gates: Box<[Named]>,
    pub priority: i32,
    pub preemption_policy: PreemptionPolicy,
    pub restart_policy: RestartPolicy,
    pub active_deadline_seconds: Option<i64>,
    pub termination_grace_period_seconds: Option<i64>,

    #[serde(deserialize_with = "or_default")]
    pub containers: Box<[Container]>,
    pub init_containers: Box<[Container]>,
    /// For the pod as a whole.
    pub resources: Requirements,
    pub overhead: Resources,
    pub resource_claims: Box<[Named]>,

    pub node_selector: Labels,
    pub affinity: Option<Box<Affinity>>,
    pub tolerations: Box<[Toleration]>,
    pub topology_spread_constraints: Box<[SpreadConstraint]>,
    /// Without those that any node can serve.
    #[serde(deserialize_with = "Volume::read_those_that_matter")]
    pub volumes: Box<[Volume]>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
pub struct Named {
    pub name: Text,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
pub enum PreemptionPolicy {
    #[default]
    PreemptLowerPriority,
    #[serde(other)]
    Never,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
pub enum RestartPolicy {
    #[default]
    Always,
    OnFailure,
    #[serde(other)]
    Never,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Container {
    pub name: Text,
    pub resources: Requirements,
    #[serde(rename = "ports", deserialize_with = "host_ports")]
    pub host_ports: Box<[HostPort]>,
    /// For an init container, this makes it a sidecar.
    #[serde(rename = "restartPolicy", deserialize_with = "is_always")]
    pub always_restarts: bool,
}

fn is_always<'de, D: Deserializer<'de>>(from: D) -> Result<bool, D::Error> {
    Ok(RestartPolicy::deserialize(from)? == RestartPolicy::Always)
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Requirements {
    pub requests: Resources,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default)]
pub struct HostPort {
    #[serde(rename = "hostPort")]
    pub port: u16,
    pub protocol: Protocol,
    /// Empty or `0.0.0.0` for all of the node's.
    #[serde(rename = "hostIP")]
    pub address: Text,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Protocol {
    #[default]
    Tcp,
    Udp,
    Sctp,
    #[serde(other)]
    Unknown,
}

fn host_ports<'de, D: Deserializer<'de>>(from: D) -> Result<Box<[HostPort]>, D::Error> {
    Ok(Vec::<HostPort>::deserialize(from)?.into_iter().filter(|port| port.port > 0).collect())
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodStatus {
    /// Such as `OutOfcpu`, when the kubelet has refused it.
    pub reason: Option<Text>,
    pub nominated_node_name: Option<Text>,
    #[serde(deserialize_with = "known_conditions")]
    pub conditions: Box<[Condition]>,
    pub container_statuses: Box<[ContainerStatus]>,
    pub init_container_statuses: Box<[ContainerStatus]>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Condition {
    #[serde(rename = "type")]
    pub kind: ConditionKind,
    pub reason: Text,
    pub message: Text,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
pub enum ConditionKind {
    PodScheduled,
    PodResizePending,
    /// These are not kept.
    #[default]
    #[serde(other)]
    Other,
}

fn known_conditions<'de, D: Deserializer<'de>>(from: D) -> Result<Box<[Condition]>, D::Error> {
    let conditions = Vec::<Condition>::deserialize(from)?;
    Ok(conditions.into_iter().filter(|condition| condition.kind != ConditionKind::Other).collect())
}

/// What a container has been given, which differs from its spec while it is being resized.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ContainerStatus {
    pub name: Text,
    pub resources: Option<Requirements>,
    pub allocated_resources: Resources,
}
