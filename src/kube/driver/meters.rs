//! The driver's metrics.

use anyhow::Result;
use ohm_cellstate::Name;
use prometheus::{IntCounter, IntGauge, IntGaugeVec, Opts, Registry};
use rustc_hash::FxHashSet;
use strum::VariantArray;

use super::pods::Phase;
use crate::kube::api::{Unreadable, Update};
use crate::kube::objects::{Pod, Uid};
use crate::server::register;

/// Beside `OutOf…`, the reasons with which a kubelet fails a pod that it will not admit.
const REFUSALS: [&str; 5] =
    ["NodeAffinity", "NodeName", "NodePorts", "TaintToleration", "UnexpectedAdmissionError"];

#[derive(Clone)]
pub struct Meters {
    /// In the order of [`Phase`].
    pods: Vec<IntGauge>,
    pub(super) gangs_undone: IntCounter,
    kubelet_refusals: IntCounter,
}

impl Meters {
    pub fn new(registry: &Registry) -> Result<Self> {
        let pods = Opts::new("ohm_kube_pods", "The pods that the leader knows of, by how far they have got.");
        let pods = register(registry, IntGaugeVec::new(pods, &["phase"]))?;
        let counter = |name, help| register(registry, IntCounter::new(name, help));
        Ok(Self {
            pods: Phase::VARIANTS
                .iter()
                .map(|phase| pods.with_label_values(&[<&str>::from(phase)]))
                .collect(),
            gangs_undone: counter(
                "ohm_kube_gangs_undone_total",
                "Times that a gang stayed partly bound, and its members were evicted.",
            )?,
            kubelet_refusals: counter(
                "ohm_kube_kubelet_refusals_total",
                "This scheduler's pods that their kubelet would not admit.",
            )?,
        })
    }

    pub(super) fn count(&self, phase: Phase, pods: i64) {
        self.pods[phase as usize].add(pods);
    }

    /// For the watch of failed pods. Those of its first list are from before this term.
    pub(super) fn refusal_counter(&self, scheduler: Name) -> impl FnMut(Update<Pod>) + use<> {
        let (counter, mut known) = (self.kubelet_refusals.clone(), None::<FxHashSet<Uid>>);
        let refused = move |pod: Result<Pod, Unreadable>| {
            let is_refusal = |reason: &str| reason.starts_with("OutOf") || REFUSALS.contains(&reason);
            let pod = pod.ok().filter(|pod| pod.spec.scheduler_name.0 == scheduler)?;
            pod.status.reason.as_deref().is_some_and(is_refusal).then_some(pod.meta.uid)
        };
        move |update| match (update, &mut known) {
            (Update::Listed(pods), known) => {
                let listed = FxHashSet::from_iter(pods.into_iter().filter_map(&refused));
                counter.inc_by(known.as_ref().map_or(0, |known| listed.difference(known).count() as u64));
                *known = Some(listed);
            }
            (Update::Changed(pod), Some(known)) => {
                counter.inc_by(refused(pod).is_some_and(|uid| known.insert(uid)).into())
            }
            (Update::Deleted(pod), Some(known)) => _ = refused(pod).map(|uid| known.remove(&uid)),
            (_, None) => {}
        }
    }
}
