//! Pod affinity, anti-affinity and topology spread, all as counts of some pods in each domain and checks on those.

use std::sync::Arc;

use super::cause::Unjudged;
use super::site::{NodeFilter, Site};
use crate::kube::objects::{
    InclusionPolicy, LabelSelector, Labels, Operator, Pod, PodTerm, Requirement, SpreadConstraint, Text,
    Toleration, WhenUnsatisfiable,
};

/// What a placed pod's required affinity adds to the liking of the pods that it matches.
const REQUIRED_AFFINITY_WEIGHT: i32 = 1;

/// Which pods to count in the domains of a topology key.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Census {
    /// A pod must match all of them.
    pub filters: Box<[PodFilter]>,
    pub key: Text,
    pub counted: Counted,
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub enum Counted {
    /// The pods that match.
    Matching,
    /// The pods that match and are not terminating, on these nodes.
    Spreading(Arc<Field>),
    /// The pods that carry the term. Those that match it are subject to the check: this is the symmetry.
    Carriers(Check),
}

/// What the count in a node's domain means for a pod.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Check {
    Needs,
    Avoids,
    IsRepelled,
    Spreads {
        max_skew: i32,
        min_domains: i32,
    },
    /// A preference, for if the weight is positive and otherwise against.
    Leans(i32),
    Evens {
        max_skew: i32,
    },
}

pub type Checks = Box<[(Arc<Census>, Check)]>;

impl Check {
    pub fn is_hard(self) -> bool {
        !matches!(self, Self::Leans(_) | Self::Evens { .. })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PodFilter {
    pub namespaces: Box<[Text]>,
    pub namespace_selector: Option<LabelSelector>,
    /// None matches no pod.
    pub selector: Option<LabelSelector>,
}

impl PodFilter {
    fn of(term: &PodTerm, pod: &Pod) -> Self {
        let is_own = term.namespaces.is_empty() && term.namespace_selector.is_none();
        Self {
            namespaces: if is_own { [pod.meta.namespace.clone()].into() } else { term.namespaces.clone() },
            namespace_selector: term.namespace_selector.clone(),
            selector: term.label_selector.clone(),
        }
    }

    pub fn matches(&self, namespace: &Text, namespace_labels: &Labels, labels: &Labels) -> bool {
        self.selector.as_ref().is_some_and(|selector| selector.matches(labels))
            && (self.namespaces.contains(namespace)
                || self
                    .namespace_selector
                    .as_ref()
                    .is_some_and(|selector| selector.matches(namespace_labels)))
    }

    pub fn requirements(&self) -> impl Iterator<Item = &Requirement> {
        self.selector.iter().flat_map(LabelSelector::requirements)
    }
}

/// The nodes whose domains take part in a spread.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Field {
    /// Of all the pod's constraints that are as hard as this one.
    keys: Box<[Text]>,
    filter: NodeFilter,
    /// None if taints are ignored.
    tolerations: Option<Box<[Toleration]>>,
}

impl Field {
    pub fn includes(&self, site: &Site) -> bool {
        self.keys.iter().all(|key| site.labels.get(key).is_some())
            && self.filter.matches(site)
            && self.tolerations.as_ref().is_none_or(|tolerations| !site.is_tainted_for(tolerations))
    }
}

impl Census {
    fn of(term: &PodTerm, pod: &Pod, counted: Counted) -> Arc<Self> {
        Arc::new(Self { filters: [PodFilter::of(term, pod)].into(), key: term.topology_key.clone(), counted })
    }
}

/// The pod's terms of affinity and anti-affinity that are only preferred, with signed weights.
fn leanings(pod: &Pod) -> impl Iterator<Item = (&PodTerm, Check)> {
    let sides =
        pod.spec.affinity.iter().flat_map(|all| [(&all.pod_affinity, 1), (&all.pod_anti_affinity, -1)]);
    sides.flat_map(|(side, sign)| {
        side.preferred
            .iter()
            .map(move |term| (&term.pod_affinity_term, Check::Leans(term.weight.saturating_mul(sign))))
    })
}

fn required(pod: &Pod) -> [&[PodTerm]; 2] {
    pod.spec
        .affinity
        .as_ref()
        .map_or([&[]; 2], |all| [&all.pod_affinity.required, &all.pod_anti_affinity.required])
}

/// The counts that the pod is in for carrying a term, once it is placed.
pub fn carried_by(pod: &Pod) -> Box<[Arc<Census>]> {
    let [needed, avoided] = required(pod);
    let needed = needed.iter().map(|term| (term, Check::Leans(REQUIRED_AFFINITY_WEIGHT)));
    let terms = needed.chain(avoided.iter().map(|term| (term, Check::IsRepelled))).chain(leanings(pod));
    terms.map(|(term, check)| Census::of(term, pod, Counted::Carriers(check))).collect()
}

/// The checks that the pod's own terms and constraints ask for.
pub fn checks_of(pod: &Pod, filter: &NodeFilter) -> Result<Checks, Unjudged> {
    let [needed, avoided] = required(pod);
    let mut checks = Vec::new();
    for term in needed {
        let filters = needed.iter().map(|term| PodFilter::of(term, pod)).collect();
        let census = Census { filters, key: term.topology_key.clone(), counted: Counted::Matching };
        checks.push((Arc::new(census), Check::Needs));
    }
    let others = avoided.iter().map(|term| (term, Check::Avoids)).chain(leanings(pod));
    checks.extend(others.map(|(term, check)| (Census::of(term, pod, Counted::Matching), check)));
    for constraint in &pod.spec.topology_spread_constraints {
        checks.push(spread(constraint, pod, filter)?);
    }

    let filters = checks.iter().filter(|(_, check)| check.is_hard()).flat_map(|(census, _)| &census.filters);
    let selectors = filters.flat_map(|filter| filter.selector.iter().chain(&filter.namespace_selector));
    if selectors.flat_map(LabelSelector::requirements).any(|own| own.operator == Operator::Unknown) {
        return Err(Unjudged::UnknownValue("operator"));
    }
    Ok(checks.into())
}

fn spread(
    constraint: &SpreadConstraint,
    pod: &Pod,
    filter: &NodeFilter,
) -> Result<(Arc<Census>, Check), Unjudged> {
    let SpreadConstraint { max_skew, when_unsatisfiable, .. } = *constraint;
    let check = match when_unsatisfiable {
        WhenUnsatisfiable::DoNotSchedule => {
            Check::Spreads { max_skew, min_domains: constraint.min_domains.unwrap_or(1) }
        }
        WhenUnsatisfiable::ScheduleAnyway => Check::Evens { max_skew },
        WhenUnsatisfiable::Unknown => return Err(Unjudged::UnknownValue("whenUnsatisfiable")),
    };
    let honors = |policy: Option<InclusionPolicy>, default, field| match policy.unwrap_or(default) {
        InclusionPolicy::Unknown => Err(Unjudged::UnknownValue(field)),
        policy => Ok(policy == InclusionPolicy::Honor),
    };
    let alike = pod
        .spec
        .topology_spread_constraints
        .iter()
        .filter(|own| own.when_unsatisfiable == when_unsatisfiable);
    let field = Field {
        keys: alike.map(|own| own.topology_key.clone()).collect(),
        filter: match honors(constraint.node_affinity_policy, InclusionPolicy::Honor, "nodeAffinityPolicy")? {
            true => filter.clone(),
            false => NodeFilter::default(),
        },
        tolerations: honors(constraint.node_taints_policy, InclusionPolicy::Ignore, "nodeTaintsPolicy")?
            .then(|| pod.spec.tolerations.clone()),
    };

    let own_value = |key| Some(Requirement::equals(key, pod.meta.labels.get(key)?));
    let selector = constraint.label_selector.as_ref().map(|selector| {
        let own = constraint.match_label_keys.iter().filter_map(own_value);
        LabelSelector::from_iter(selector.requirements().iter().cloned().chain(own))
    });
    let filter = PodFilter {
        namespaces: [pod.meta.namespace.clone()].into(),
        namespace_selector: None,
        selector: selector.filter(|selector| !selector.is_empty()),
    };
    let counted = Counted::Spreading(Arc::new(field));
    Ok((Arc::new(Census { filters: [filter].into(), key: constraint.topology_key.clone(), counted }), check))
}
