//! What a pod asks of its node, and how the resources of Kubernetes are counted in the cell.

use std::collections::BTreeMap;

use ohm_cellstate::limits::{MAX_CPU, MAX_GPUS_PER_NODE, MAX_MEMORY, MAX_NAMED_COUNT, MAX_NAMED_KINDS};
use ohm_cellstate::{Amounts, Bytes, Milli, Resource, check_name};
use rustc_hash::FxHashSet;

use crate::kube::objects::{ConditionKind, Container, ContainerStatus, Map, Pod, Quantity, Resources, Text};

/// Every pod takes one.
pub const PODS: &str = "pods";
/// The resources that are whole GPUs. Each is also counted under its own name, which keeps the vendors apart.
const WHOLE_GPUS: [&str; 4] = ["nvidia.com/gpu", "amd.com/gpu", "gpu.intel.com/i915", "gpu.intel.com/xe"];

#[derive(Clone, Debug, Default)]
pub struct Request(BTreeMap<Text, Quantity>);

impl Request {
    pub fn of(pod: &Pod) -> Self {
        let (spec, status) = (&pod.spec, &pod.status);
        let is_infeasible = pod
            .condition(ConditionKind::PodResizePending)
            .is_some_and(|pending| pending.reason == "Infeasible");
        let [mut sidecars, mut peak] = [Self::default(), Self::default()];
        for container in &spec.init_containers {
            if container.always_restarts {
                sidecars.add(&Self::while_resized(container, &status.init_container_statuses, is_infeasible));
            } else {
                let mut moment = Self::from(&container.resources.requests);
                moment.add(&sidecars);
                peak.raise_to(&moment);
            }
        }
        let mut total = sidecars;
        for container in &spec.containers {
            total.add(&Self::while_resized(container, &status.container_statuses, is_infeasible));
        }
        total.raise_to(&peak);
        let is_for_pod = |name: &str| name == "cpu" || name == "memory" || name.starts_with("hugepages-");
        total
            .0
            .extend(Self::from(&spec.resources.requests).0.into_iter().filter(|(name, _)| is_for_pod(name)));
        total.add(&Self::from(&spec.overhead));
        total
    }

    fn while_resized(container: &Container, statuses: &[ContainerStatus], is_infeasible: bool) -> Self {
        let wanted = Self::from(&container.resources.requests);
        let status = statuses.iter().find(|status| status.name == container.name);
        let Some((status, given)) = status.and_then(|status| Some((status, status.resources.as_ref()?)))
        else {
            return wanted;
        };
        let mut most = if is_infeasible { Self::default() } else { wanted };
        most.raise_to(&Self::from(&given.requests));
        most.raise_to(&Self::from(&status.allocated_resources));
        most
    }

    fn add(&mut self, other: &Self) {
        self.merge(other, |own, other| own + other);
    }

    fn raise_to(&mut self, other: &Self) {
        self.merge(other, Quantity::max);
    }

    fn merge(&mut self, other: &Self, merge: fn(Quantity, Quantity) -> Quantity) {
        for (name, quantity) in &other.0 {
            let own = self.0.entry(name.clone()).or_default();
            *own = merge(*own, *quantity);
        }
    }

    pub fn has_gpus(&self) -> bool {
        WHOLE_GPUS.iter().any(|name| self.0.contains_key(*name))
    }
}

impl From<&Resources> for Request {
    fn from(resources: &Resources) -> Self {
        Self(resources.iter().map(|(name, quantity)| (name.clone(), *quantity)).collect())
    }
}

/// Resources in the cell's terms, cut down to what it can count.
#[derive(Debug, Default)]
pub struct Counted {
    pub amounts: Amounts,
    /// Those that have no column in the cell. The judge counts them instead.
    pub extras: Map<i64>,
    /// The first that was cut down.
    pub excess: Option<Text>,
    /// Of all vendors. They are not in `amounts.gpu` yet.
    pub gpus: i64,
}

impl Counted {
    pub fn has_too_many_gpus(&self) -> bool {
        self.gpus > MAX_GPUS_PER_NODE
    }

    /// Lets the cell's GPU packing, shares and limits see them.
    pub fn show_gpus(&mut self) {
        self.amounts.gpu = Milli::whole(self.gpus.min(MAX_GPUS_PER_NODE));
    }
}

/// The resources that have a column in the cell: the first to be seen, for good.
#[derive(Debug)]
pub struct Columns(FxHashSet<Text>);

impl Default for Columns {
    fn default() -> Self {
        Self(WHOLE_GPUS.into_iter().chain([PODS]).map(Text::from).collect())
    }
}

impl Columns {
    pub fn count(&mut self, request: Request) -> Counted {
        let (mut counted, mut extras) = (Counted::default(), Vec::new());
        for (name, quantity) in request.0.into_iter().filter(|(_, quantity)| *quantity > Quantity::default())
        {
            let (exact, most) = match &*name {
                "cpu" => (quantity.thousandths(), MAX_CPU.0),
                "memory" => (quantity.units(), MAX_MEMORY.0),
                _ => (quantity.units(), MAX_NAMED_COUNT),
            };
            let amount = exact.min(most);
            if exact > most {
                counted.excess.get_or_insert_with(|| name.clone());
            }
            if WHOLE_GPUS.contains(&&*name) {
                counted.gpus += amount;
            }
            match &*name {
                "cpu" => counted.amounts.cpu = Milli(amount),
                "memory" => counted.amounts.memory = Bytes(amount),
                _ if self.has_or_adds(&name) => counted.amounts.add_named(&name.0, amount),
                _ => extras.push((name, amount)),
            }
        }
        Counted { extras: extras.into_iter().collect(), ..counted }
    }

    fn has_or_adds(&mut self, name: &Text) -> bool {
        self.0.contains(name)
            || self.0.len() < MAX_NAMED_KINDS
                && check_name("resource", name, "./").is_ok()
                && matches!(Resource::from_name(name), Resource::Named(_))
                && self.0.insert(name.clone())
    }
}
