//! What is written into the status of pods and of groups.

use http::StatusCode;
use ohm_cellstate::Name;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::json;

use super::connection::{Call, Connection, Purpose, READ_TIMEOUT};
use super::failure::Failure;
use super::term::Mandate;
use super::{Kind, ObjectRef};
use crate::kube::objects::Uid;

/// Why a pod has no node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Wait {
    /// Of the `PodScheduled` condition. Autoscalers add nodes for `Unschedulable`.
    pub reason: &'static str,
    pub message: String,
    pub nominated: Option<Name>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
pub enum GroupPhase {
    Inqueue,
    Running,
}

/// A pod as it is now, which the watch may not have shown yet.
#[derive(Deserialize)]
pub struct FreshPod {
    metadata: Metadata,
    spec: Spec,
    #[serde(default)]
    status: Status,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Metadata {
    uid: Uid,
    resource_version: String,
    deletion_timestamp: Option<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    node_name: Option<Name>,
    scheduling_gates: Vec<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    conditions: Vec<Condition>,
    nominated_node_name: Option<Name>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Condition {
    #[serde(rename = "type")]
    kind: String,
    status: String,
    reason: String,
    message: String,
}

impl FreshPod {
    pub fn node(&self) -> Option<&Name> {
        self.spec.node_name.as_ref()
    }

    pub fn is_terminating(&self) -> bool {
        self.metadata.deletion_timestamp.is_some()
    }

    pub fn is_gated(&self) -> bool {
        !self.spec.scheduling_gates.is_empty()
    }
}

/// Nothing if it is gone, or its name is now another pod's.
pub async fn read_pod(connection: &Connection, pod: &ObjectRef) -> Result<Option<FreshPod>, Failure> {
    match connection.fetch::<FreshPod>(Call::get(Purpose::ReadPod, pod.pod_path("")), READ_TIMEOUT).await {
        Err(failure) if failure.is_missing() => Ok(None),
        found => Ok(Some(found?).filter(|found| found.metadata.uid == pod.uid)),
    }
}

/// Returns whether the pod still waits.
pub async fn report(mandate: &Mandate, pod: &ObjectRef, wait: &Wait) -> Result<bool, Failure> {
    let fresh = read_pod(&mandate.connection, pod).await?;
    let Some(fresh) = fresh.filter(|fresh| fresh.node().is_none() && !fresh.is_terminating()) else {
        return Ok(false);
    };
    let said =
        fresh.status.conditions.iter().find(|said| said.kind == "PodScheduled" && said.status == "False");
    if said.is_some_and(|said| said.reason == wait.reason && said.message == wait.message)
        && fresh.status.nominated_node_name == wait.nominated
    {
        return Ok(true);
    }
    let mut condition =
        json!({ "type": "PodScheduled", "status": "False", "reason": wait.reason, "message": wait.message });
    if said.is_none() {
        condition["lastTransitionTime"] = format!("{:.0}", jiff::Timestamp::now()).into();
    }
    // The version makes it a conflict if the pod was bound or replaced since it was read.
    let patch = json!({
        "metadata": { "resourceVersion": fresh.metadata.resource_version },
        "status": { "conditions": [condition], "nominatedNodeName": wait.nominated },
    });
    match mandate.write(Call::strategic_patch(Purpose::Status, pod.pod_path("/status"), &patch)).await {
        Err(failure) if failure.is_missing() => Ok(false),
        written => written.map(|()| true),
    }
}

pub async fn set_phase(
    mandate: &Mandate,
    kind: Kind,
    group: &ObjectRef,
    phase: GroupPhase,
) -> Result<(), Failure> {
    let ObjectRef { namespace, name, uid } = group;
    let api = match kind {
        Kind::VolcanoGroups => "scheduling.volcano.sh/v1beta1",
        _ => "scheduling.x-k8s.io/v1alpha1",
    };
    let path = format!("/apis/{api}/namespaces/{namespace}/podgroups/{name}/status");
    let patch = json!({ "metadata": { "uid": uid.to_string() }, "status": { "phase": phase } });
    match mandate.write(Call::patch(Purpose::Status, path, &patch)).await {
        // The patch names no version, so only another UID conflicts.
        Err(failure) if failure.is_missing() || failure.is(StatusCode::CONFLICT) => Ok(()),
        written => written,
    }
}
