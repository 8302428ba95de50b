//! Prometheus metrics of the traffic with the API server.

use prometheus::core::Collector;
use prometheus::{IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry, Result};

pub struct Metrics {
    pub requests: IntCounterVec,
    pub bindings: IntCounterVec,
    pub evictions: IntCounterVec,
    pub events: IntCounterVec,
    pub lists: IntCounterVec,
    pub unreadable: IntCounterVec,
    pub backlog: IntGaugeVec,
    pub leading: IntGauge,
}

impl Metrics {
    pub fn new() -> Result<Self> {
        let counter = |name, help, labels| IntCounterVec::new(Opts::new(name, help), labels);
        Ok(Self {
            requests: counter(
                "ohm_kube_requests_total",
                "Calls to the API server, by purpose and HTTP status; `none` if there was no answer.",
                &["purpose", "code"],
            )?,
            bindings: counter("ohm_kube_bindings_total", "Bindings, by their definite result.", &["result"])?,
            evictions: counter("ohm_kube_evictions_total", "Evictions, by result.", &["result"])?,
            events: counter("ohm_kube_events_total", "Events, by what became of them.", &["result"])?,
            lists: counter(
                "ohm_kube_lists_total",
                "Complete lists: one for each start, and one for each watch that expired.",
                &["kind"],
            )?,
            unreadable: counter(
                "ohm_kube_unreadable_objects_total",
                "Versions of objects that could not be understood.",
                &["kind"],
            )?,
            backlog: IntGaugeVec::new(
                Opts::new("ohm_kube_writes_pending", "Writes that are queued or in flight."),
                &["class"],
            )?,
            leading: IntGauge::new("ohm_kube_leader", "1 on the replica that schedules, 0 on a standby.")?,
        })
    }

    pub fn register(&self, registry: &Registry) -> Result<()> {
        let Self { requests, bindings, evictions, events, lists, unreadable, backlog, leading } = self;
        let counters = [requests, bindings, evictions, events, lists, unreadable]
            .map(|counter| Box::new(counter.clone()) as Box<dyn Collector>);
        let gauges: [Box<dyn Collector>; 2] = [Box::new(backlog.clone()), Box::new(leading.clone())];
        counters.into_iter().chain(gauges).try_for_each(|collector| registry.register(collector))
    }
}
