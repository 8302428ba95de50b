//! Objects about several pods: disruption budgets, and the two kinds of pod group.

use jiff::Timestamp;
use serde::Deserialize;

use super::{LabelSelector, Map, Meta, Resources, Text};

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct PodDisruptionBudget {
    #[serde(rename = "metadata")]
    pub meta: Meta,
    pub spec: BudgetSpec,
    pub status: BudgetStatus,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub struct BudgetSpec {
    /// None matches no pod.
    pub selector: Option<LabelSelector>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct BudgetStatus {
    pub disruptions_allowed: i32,
    /// Evictions that the count already reflects, by the pod's name.
    pub disrupted_pods: Map<Timestamp>,
}

/// The pod group of scheduler-plugins.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct PluginsPodGroup {
    #[serde(rename = "metadata")]
    pub meta: Meta,
    pub spec: GroupSpec,
    pub status: GroupStatus,
}

impl PluginsPodGroup {
    /// The label by which a pod names its group.
    pub const LABEL: &str = "scheduling.x-k8s.io/pod-group";
}

/// A pod names it by [`annotation::VOLCANO_GROUP`](super::annotation::VOLCANO_GROUP).
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct VolcanoPodGroup {
    #[serde(rename = "metadata")]
    pub meta: Meta,
    pub spec: GroupSpec,
    pub status: GroupStatus,
}

/// The fields of both kinds.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct GroupSpec {
    pub min_member: i32,
    pub min_resources: Resources,
    pub schedule_timeout_seconds: Option<i32>,
    pub min_task_member: Map<i32>,
    pub queue: Option<Text>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct GroupStatus {
    pub phase: GroupPhase,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
pub enum GroupPhase {
    #[default]
    #[serde(alias = "")]
    Pending,
    Inqueue,
    Running,
    #[serde(other)]
    Other,
}
