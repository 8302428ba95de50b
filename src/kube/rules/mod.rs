//! The placement rules of Kubernetes.
//!
//! [`Rules`] turns nodes and pods into the cell's descriptions, whose tags carry all that the rules read. The judge
//! is the cell's [`SpanRule`](ohm_cellstate::SpanRule), of which every replica has a copy.

mod cause;
mod census;
mod class;
mod judge;
mod request;
mod site;
mod tables;
#[cfg(test)]
mod tests;
mod volumes;

use std::collections::BTreeSet;
use std::sync::Arc;

use ohm_cellstate::{Amounts, Cell, Milli, NodeSpec, RuleTag, Shape};
use rustc_hash::{FxHashMap, FxHashSet};

pub use self::cause::{Unjudged, diagnose};
use self::class::{Class, Classes, Presence, Wishes};
use self::judge::{Judge, Notice};
use self::request::{Columns, Counted, PODS, Request};
use self::site::{Site, ZONE};
use self::tables::{Postings, set};
use self::volumes::{Resolved, Storage};
use super::objects::{
    CsiNode, Key, Labels, Namespace, Node, PersistentVolume, PersistentVolumeClaim, Pod, StorageClass, Text,
    Uid, VolumeAttachment,
};

/// Something besides a pod itself that its shape was worked out from.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Dependency {
    Namespace(Text),
    Claim(Key),
    Volume(Text),
    StorageClass(Text),
    /// Whether the cell sees GPUs as such.
    Gpus,
}

#[derive(Debug, Default)]
struct Record {
    class: Option<Arc<Class>>,
    dependencies: Box<[Dependency]>,
    unread_keys: Arc<[Text]>,
}

/// After any updates, and before the cell is unlocked, ask again about the [outdated](Rules::take_outdated) pods
/// until there are none, and then [notify](Rules::notify) the cell.
#[derive(Debug, Default)]
pub struct Rules {
    columns: Columns,
    classes: Classes,
    storage: Storage,
    namespaces: FxHashMap<Text, Labels>,
    sites: FxHashMap<Text, Arc<Site>>,
    /// Nodes with more GPUs than the cell can pack, as time slicing gives. While there are any, GPUs are plain counts.
    sliced_nodes: FxHashSet<Text>,
    pods: FxHashMap<Uid, Record>,
    dependents: Postings<Dependency, Uid>,
    /// The pods by the keys of their labels that their class leaves out. Few pods differ in those.
    by_unread_keys: Postings<Arc<[Text]>, Uid>,
    outdated: BTreeSet<Uid>,
    notices: Vec<Notice>,
}

impl Rules {
    /// Before any replica is taken.
    pub fn install(cell: &mut Cell) -> Self {
        cell.set_rule(Box::new(Judge::default()));
        Self::default()
    }

    /// Equal to the last one, unless something has changed that bears on placement.
    pub fn node(&mut self, node: &Node) -> NodeSpec {
        let name = &node.meta.name;
        let mut counted = self.columns.count(Request::from(&node.status.allocatable));
        self.note_slicing(name, counted.has_too_many_gpus());
        counted.show_gpus();
        let Counted { mut amounts, extras, .. } = counted;
        let site = Site {
            name: name.clone(),
            labels: node.meta.labels.clone(),
            taints: node.spec.taints.clone(),
            is_cordoned: node.spec.unschedulable,
            has_no_cpu: amounts.cpu.0 == 0,
            extras,
        };
        amounts.cpu = amounts.cpu.max(Milli(1));
        let known = self.sites.entry(name.clone()).or_default();
        if **known != site {
            *known = Arc::new(site);
        }
        NodeSpec {
            rack: node.meta.labels.get(ZONE).filter(|zone| !zone.is_empty()).map(|zone| zone.0.clone()),
            rule_tag: Some(RuleTag(known.clone())),
            ..NodeSpec::new(name, amounts)
        }
    }

    pub fn forget_node(&mut self, name: &str) {
        self.sites.remove(name);
        self.note_slicing(&name.into(), false);
    }

    fn note_slicing(&mut self, node: &Text, is_sliced: bool) {
        let was_any = !self.sliced_nodes.is_empty();
        _ = if is_sliced { self.sliced_nodes.insert(node.clone()) } else { self.sliced_nodes.remove(node) };
        if was_any == self.sliced_nodes.is_empty() {
            self.outdate(Dependency::Gpus);
            if is_sliced {
                tracing::warn!(
                    "node {node} offers more GPUs than can be packed, so GPUs now count only under their vendor's name, \
                     and no longer as `gpu` in the queues' limits"
                );
            }
        }
    }

    /// The shape of a pod that is to be placed.
    pub fn waiting(&mut self, pod: &Pod) -> Result<Shape, Unjudged> {
        let Resolved { mounts, reach, fault, mut dependencies } = self.storage.resolve(pod);
        let Counted { amounts, extras, excess, .. } = self.demand(pod, &mut dependencies);
        let wishes = if !pod.spec.resource_claims.is_empty() {
            Err(Unjudged::ResourceClaims)
        } else if let Some(fault) = fault.or(excess.map(Unjudged::TooLarge)) {
            Err(fault)
        } else if !self.namespaces.contains_key(&pod.meta.namespace) {
            // Another pod's anti-affinity may select it by its labels.
            dependencies.push(Dependency::Namespace(pod.meta.namespace.clone()));
            Err(Unjudged::NamespaceUnseen)
        } else {
            Wishes::of(pod, reach)
        };
        match wishes {
            Ok(wishes) => {
                let class = Class { presence: Presence::of(pod, mounts, extras), wishes };
                Ok(self.shape(pod, amounts, class, dependencies, None))
            }
            Err(fault) => {
                self.record(&pod.meta.uid, Record { dependencies: dependencies.into(), ..Record::default() });
                Err(fault)
            }
        }
    }

    /// The shape of a pod that is on a node. It is the last one, unless something has changed that others can tell.
    pub fn placed(&mut self, pod: &Pod) -> Shape {
        let Resolved { mounts, mut dependencies, .. } = self.storage.resolve(pod);
        let Counted { amounts, extras, .. } = self.demand(pod, &mut dependencies);
        let class = Class { presence: Presence::of(pod, mounts, extras), wishes: Wishes::default() };
        let last = self.pods.get(&pod.meta.uid).and_then(|record| record.class.clone());
        self.shape(pod, amounts, class, dependencies, last)
    }

    fn demand(&mut self, pod: &Pod, dependencies: &mut Vec<Dependency>) -> Counted {
        let request = Request::of(pod);
        dependencies.extend(request.has_gpus().then_some(Dependency::Gpus));
        let mut counted = self.columns.count(request);
        counted.amounts.add_named(&Text::from(PODS).0, 1);
        if self.sliced_nodes.is_empty() {
            counted.show_gpus();
        }
        counted
    }

    fn shape(
        &mut self,
        pod: &Pod,
        demand: Amounts,
        mut class: Class,
        dependencies: Vec<Dependency>,
        last: Option<Arc<Class>>,
    ) -> Shape {
        let projection = self.classes.project(&mut class);
        for key in &projection.newly_read {
            let groups = self.by_unread_keys.keys().filter(|keys| keys.contains(key));
            self.outdated.extend(groups.flat_map(|keys| self.by_unread_keys.under(keys)).cloned());
        }
        let class =
            last.filter(|last| last.presence == class.presence).unwrap_or_else(|| self.classes.intern(class));
        let record = Record {
            class: Some(class.clone()),
            dependencies: dependencies.into(),
            unread_keys: projection.unread,
        };
        self.record(&pod.meta.uid, record);
        Shape { rule_tag: Some(RuleTag(class)), ..demand.into() }
    }

    fn record(&mut self, pod: &Uid, record: Record) {
        self.forget_pod(pod);
        record
            .dependencies
            .iter()
            .for_each(|dependency| self.dependents.insert(dependency.clone(), pod.clone()));
        if !record.unread_keys.is_empty() {
            self.by_unread_keys.insert(record.unread_keys.clone(), pod.clone());
        }
        self.pods.insert(pod.clone(), record);
    }

    pub fn forget_pod(&mut self, pod: &Uid) {
        if let Some(record) = self.pods.remove(pod) {
            record.dependencies.iter().for_each(|dependency| self.dependents.remove(dependency, pod));
            self.by_unread_keys.remove(&record.unread_keys, pod);
            self.outdated.remove(pod);
        }
    }

    /// Here and in the like, `None` means that it has been deleted.
    pub fn set_namespace(&mut self, key: &Key, namespace: Option<Namespace>) {
        let labels = namespace.map(|namespace| namespace.meta.labels);
        if set(&mut self.namespaces, &key.name, labels.clone()) != labels {
            self.notices.push(Notice::Namespace(key.name.clone(), labels));
            self.outdate(Dependency::Namespace(key.name.clone()));
        }
    }

    pub fn set_claim(&mut self, key: &Key, claim: Option<PersistentVolumeClaim>) {
        set(&mut self.storage.claims, key, claim);
        self.outdate(Dependency::Claim(key.clone()));
    }

    pub fn set_volume(&mut self, key: &Key, volume: Option<PersistentVolume>) {
        self.storage.set_volume(&key.name, volume, &mut self.notices);
        self.outdate(Dependency::Volume(key.name.clone()));
    }

    pub fn set_storage_class(&mut self, key: &Key, class: Option<StorageClass>) {
        set(&mut self.storage.classes, &key.name, class);
        self.outdate(Dependency::StorageClass(key.name.clone()));
    }

    pub fn set_csi_node(&mut self, key: &Key, node: Option<CsiNode>) {
        let drivers = node.into_iter().flat_map(|node| node.spec.drivers);
        let limits = drivers.filter_map(|driver| Some((driver.name, driver.allocatable.count?.into())));
        self.notices.push(Notice::AttachLimits(key.name.clone(), limits.collect()));
    }

    pub fn set_attachment(&mut self, key: &Key, attachment: Option<VolumeAttachment>) {
        self.storage.set_attachment(
            &key.name,
            attachment.map(|attachment| attachment.spec),
            &mut self.notices,
        );
    }

    fn outdate(&mut self, dependency: Dependency) {
        self.outdated.extend(self.dependents.under(&dependency).cloned());
    }

    /// The pods whose shapes may have changed though they have not: a claim has been bound, say, or a selector has
    /// begun to read one of their labels.
    pub fn take_outdated(&mut self) -> Vec<Uid> {
        std::mem::take(&mut self.outdated).into_iter().collect()
    }

    /// Passes on what the judge must know of objects that are neither nodes nor pods.
    pub fn notify(&mut self, cell: &mut Cell) {
        if !self.notices.is_empty() {
            cell.notify(RuleTag(Arc::new(std::mem::take(&mut self.notices))));
        }
    }
}
