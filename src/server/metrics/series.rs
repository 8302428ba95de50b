//! Opens series in a registry, and joins registries into one answer.

use std::collections::{BTreeMap, HashMap};

use anyhow::Result;
use prometheus::core::Collector;
use prometheus::proto::MetricFamily;
use prometheus::{
    Gauge, GaugeVec, Histogram, HistogramOpts, IntCounter, IntCounterVec, Opts, Registry, exponential_buckets,
};

pub fn register<C: Collector + Clone + 'static>(
    registry: &Registry,
    collector: prometheus::Result<C>,
) -> Result<C> {
    let collector = collector?;
    registry.register(Box::new(collector.clone()))?;
    Ok(collector)
}

/// For the series of one scheduler or queue, which go when it is dropped.
pub fn labelled(label: &str, value: &str) -> Result<Registry> {
    Ok(Registry::new_custom(None, Some(HashMap::from([(label.into(), value.into())])))?)
}

/// The bounds of a histogram, each four times the last.
#[derive(Clone, Copy)]
pub struct Buckets {
    pub lowest: f64,
    pub count: usize,
}

impl Buckets {
    /// From a millisecond to 19 hours.
    pub const WAITS: Self = Self { lowest: 0.001, count: 14 };
}

pub trait Open {
    fn counter(&self, name: &str, help: &str) -> Result<IntCounter>;

    /// One for each value, in order. All exist from the start, or `rate` would miss each one's first event.
    fn counters(
        &self,
        name: &str,
        help: &str,
        label: &str,
        values: impl IntoIterator<Item: Into<&'static str>>,
    ) -> Result<Vec<IntCounter>>;

    fn gauge(&self, name: &str, help: &str) -> Result<Gauge>;

    fn gauges(&self, name: &str, help: &str, labels: &[&str]) -> Result<GaugeVec>;

    fn histogram(&self, name: &str, help: &str, buckets: Buckets) -> Result<Histogram>;
}

impl Open for Registry {
    fn counter(&self, name: &str, help: &str) -> Result<IntCounter> {
        register(self, IntCounter::new(name, help))
    }

    fn counters(
        &self,
        name: &str,
        help: &str,
        label: &str,
        values: impl IntoIterator<Item: Into<&'static str>>,
    ) -> Result<Vec<IntCounter>> {
        let family = register(self, IntCounterVec::new(Opts::new(name, help), &[label]))?;
        Ok(values.into_iter().map(|value| family.with_label_values(&[value.into()])).collect())
    }

    fn gauge(&self, name: &str, help: &str) -> Result<Gauge> {
        register(self, Gauge::new(name, help))
    }

    fn gauges(&self, name: &str, help: &str, labels: &[&str]) -> Result<GaugeVec> {
        register(self, GaugeVec::new(Opts::new(name, help), labels))
    }

    fn histogram(&self, name: &str, help: &str, buckets: Buckets) -> Result<Histogram> {
        let bounds = exponential_buckets(buckets.lowest, 4.0, buckets.count)?;
        register(self, Histogram::with_opts(HistogramOpts::new(name, help).buckets(bounds)))
    }
}

/// Prometheus wants all the series of a name together.
pub fn gather(registries: impl IntoIterator<Item = Registry>) -> Vec<MetricFamily> {
    let mut families = BTreeMap::<String, MetricFamily>::new();
    for mut family in registries.into_iter().flat_map(|registry| registry.gather()) {
        let series = family.take_metric();
        families.entry(family.name().into()).or_insert(family).mut_metric().extend(series);
    }
    families.into_values().collect()
}
