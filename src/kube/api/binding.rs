//! One pod's Binding, sent until its result is definite.

use http::StatusCode;
use ohm_cellstate::Name;
use serde_json::json;
use tokio::time::Instant;

use super::ObjectRef;
use super::connection::{Call, Purpose};
use super::failure::Failure;
use super::status::read_pod;
use super::term::Mandate;

#[derive(Clone, Debug, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum BindResult {
    Bound,
    /// Someone else put it on this node.
    Elsewhere(Name),
    /// Deleted, or being deleted without ever having had a node.
    Gone,
    /// Never sent.
    Withdrawn,
    /// By authentication, authorisation, admission or validation. The pod has no node.
    Refused(String),
}

pub struct Binding {
    pub pod: ObjectRef,
    pub node: Name,
    /// A try went unanswered, and could take effect until then.
    doubt_until: Option<Instant>,
}

impl Binding {
    pub fn new(pod: ObjectRef, node: Name) -> Self {
        Self { pod, node, doubt_until: None }
    }

    pub fn is_in_doubt(&self) -> bool {
        self.doubt_until.is_some()
    }

    pub async fn send(&mut self, mandate: &Mandate) -> Result<BindResult, Failure> {
        let body = json!({
            "apiVersion": "v1",
            "kind": "Binding",
            "metadata": { "namespace": self.pod.namespace, "name": self.pod.name, "uid": self.pod.uid.to_string() },
            "target": { "kind": "Node", "name": self.node },
        });
        let call = Call::post(Purpose::Binding, self.pod.pod_path("/binding"), &body);
        let (Err(failure), expiry) = mandate.write_noting_expiry(call).await else {
            return Ok(BindResult::Bound);
        };
        if failure.is_missing() {
            return Ok(BindResult::Gone);
        }
        if failure.leaves_doubt() {
            self.doubt_until = self.doubt_until.max(Some(expiry));
        }
        // A refusal of this try says nothing about an earlier one.
        let is_conflict = failure.is(StatusCode::CONFLICT);
        if !(is_conflict || failure.is_refusal() && self.is_in_doubt()) {
            return Err(failure);
        }
        let asked = Instant::now();
        let Some(pod) = read_pod(&mandate.connection, &self.pod).await? else { return Ok(BindResult::Gone) };
        match pod.node() {
            Some(node) if *node == self.node => Ok(BindResult::Bound),
            Some(node) => Ok(BindResult::Elsewhere(node.clone())),
            None if pod.is_terminating() => Ok(BindResult::Gone),
            None if pod.is_gated() => Ok(BindResult::Refused(failure.to_string())),
            None => {
                self.doubt_until.take_if(|until| *until <= asked);
                Err(failure)
            }
        }
    }
}
