//! Preempts a victim through the eviction call, so that the API server enforces disruption budgets.

use http::StatusCode;
use serde_json::json;

use super::ObjectRef;
use super::connection::{Call, Purpose};
use super::failure::Failure;
use super::status::read_pod;
use super::term::Mandate;

#[derive(Clone, Debug, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum EvictResult {
    /// Or it was gone already.
    Evicted,
    /// A disruption budget forbids it for now.
    Protected,
    Refused(String),
}

/// Nothing if the victim was gone already.
pub async fn evict(mandate: &Mandate, victim: &ObjectRef, why: &str) -> Result<Option<EvictResult>, Failure> {
    let uid = victim.uid.to_string();
    let eviction = json!({
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": { "namespace": victim.namespace, "name": victim.name },
        "deleteOptions": { "preconditions": { "uid": uid } },
    });
    match mandate.write(Call::post(Purpose::Eviction, victim.pod_path("/eviction"), &eviction)).await {
        Ok(()) => {}
        Err(failure) if failure.is_missing() => return Ok(None),
        Err(failure) if failure.has_cause("DisruptionBudget") => return Ok(Some(EvictResult::Protected)),
        // Another UID, or a race for the budget.
        Err(failure) if failure.is(StatusCode::CONFLICT) => {
            return read_pod(&mandate.connection, victim).await?.map_or(Ok(None), |_| Err(failure));
        }
        Err(failure) => return Err(failure),
    }
    // The eviction has set the condition, with a reason of its own. To set it beforehand would lose our reason,
    // and would leave the mark on a pod that its budget then saves.
    let condition = json!({ "type": "DisruptionTarget", "status": "True", "reason": "PreemptionByScheduler", "message": why });
    let patch = json!({ "metadata": { "uid": uid }, "status": { "conditions": [condition] } });
    _ = mandate.write(Call::strategic_patch(Purpose::Status, victim.pod_path("/status"), &patch)).await;
    Ok(Some(EvictResult::Evicted))
}
