//! From a pod's volumes, through claims, to the disks that it needs and the nodes that can reach them.

use rustc_hash::FxHashMap;

use super::Dependency;
use super::cause::{ClaimFault, Unjudged};
use super::judge::Notice;
use super::site::Reach;
use super::tables::{Postings, set};
use crate::kube::objects::{
    AccessMode, AttachmentSpec, BindingMode, ClaimPhase, Disk, Key, PersistentVolume, PersistentVolumeClaim,
    Pod, StorageClass, Text, Volume, annotation,
};

/// What a pod's volumes take.
#[derive(Debug, Default, PartialEq, Eq, Hash)]
pub struct Mounts {
    /// Sorted, so those of one driver lie together.
    pub disks: Vec<Disk>,
    /// Claims that only one pod may use.
    pub sole_claims: Vec<Key>,
}

impl Mounts {
    pub fn is_empty(&self) -> bool {
        self.disks.is_empty() && self.sole_claims.is_empty()
    }
}

#[derive(Debug, Default)]
pub struct Resolved {
    pub mounts: Mounts,
    pub reach: Reach,
    /// The first reason why the pod cannot be placed. One that is on a node already has its mounts all the same.
    pub fault: Option<Unjudged>,
    pub dependencies: Vec<Dependency>,
}

#[derive(Debug, Default)]
pub struct Storage {
    pub claims: FxHashMap<Key, PersistentVolumeClaim>,
    pub classes: FxHashMap<Text, StorageClass>,
    volumes: FxHashMap<Text, PersistentVolume>,
    attachments: FxHashMap<Text, AttachmentSpec>,
    attachments_by_volume: Postings<Text, Text>,
}

impl Storage {
    pub fn resolve(&self, pod: &Pod) -> Resolved {
        let mut resolved = Resolved::default();
        for volume in &pod.spec.volumes {
            let mut follow = |name: Text, must_own| {
                let key = Key { namespace: pod.meta.namespace.clone(), name: name.clone() };
                self.follow(key, must_own, &mut resolved).err().map(|fault| Unjudged::Claim(name, fault))
            };
            let fault = match volume {
                Volume::Claim(name) => follow(name.clone(), None),
                Volume::Ephemeral(name) => follow(format!("{}-{name}", pod.meta.name)[..].into(), Some(pod)),
                Volume::Inline { name, source } => {
                    let handle = format!("{}/{name}", pod.meta.uid)[..].into();
                    resolved
                        .mounts
                        .disks
                        .extend(Disk::driver_for(source).map(|driver| Disk { driver, handle }));
                    Some(Unjudged::InlineVolume { name: name.clone(), kind: source.clone() })
                }
            };
            resolved.fault = resolved.fault.or(fault);
        }
        resolved.mounts.disks.sort();
        resolved.mounts.disks.dedup();
        resolved
    }

    fn follow(&self, key: Key, must_own: Option<&Pod>, resolved: &mut Resolved) -> Result<(), ClaimFault> {
        resolved.dependencies.push(Dependency::Claim(key.clone()));
        let claim = self.claims.get(&key).ok_or(ClaimFault::Missing)?;
        let named = |name: &Option<Text>| name.clone().filter(|name| !name.is_empty());
        let (volume_name, class_name) =
            (named(&claim.spec.volume_name), named(&claim.spec.storage_class_name));
        let volume = volume_name.as_ref().and_then(|name| self.volumes.get(name));
        let class = class_name.as_ref().and_then(|name| self.classes.get(name));
        resolved.dependencies.extend(volume_name.clone().map(Dependency::Volume));
        match volume {
            Some(volume) => {
                resolved.mounts.disks.extend(volume.spec.disk.clone());
                resolved.reach.narrow(volume.spec.node_affinity.as_ref(), &volume.meta.labels);
            }
            // Another scheduler's pod may be on a node before its disk has been made.
            None => {
                resolved.dependencies.extend(class_name.map(Dependency::StorageClass));
                let disk = |class: &StorageClass| Disk {
                    driver: class.provisioner.clone(),
                    handle: key.to_string()[..].into(),
                };
                resolved.mounts.disks.extend(class.map(disk));
            }
        }
        if claim.spec.access_modes.contains(&AccessMode::ReadWriteOncePod) {
            resolved.mounts.sole_claims.push(key);
        }

        let owner = claim.meta.controller.as_ref().map(|owner| &owner.uid);
        let waits_for_pod =
            class.is_some_and(|class| class.volume_binding_mode == BindingMode::WaitForFirstConsumer);
        match volume_name {
            _ if claim.status.phase == ClaimPhase::Lost => Err(ClaimFault::Lost),
            _ if claim.meta.is_terminating() => Err(ClaimFault::BeingDeleted),
            _ if must_own.is_some_and(|pod| owner != Some(&pod.meta.uid)) => Err(ClaimFault::NotOwned),
            None if waits_for_pod => Err(ClaimFault::WaitsForPod),
            Some(name) if claim.meta.annotations.get(annotation::BIND_COMPLETED).is_some() => {
                volume.map(drop).ok_or(ClaimFault::VolumeMissing(name))
            }
            _ => Err(ClaimFault::Unbound),
        }
    }

    pub fn set_volume(&mut self, name: &Text, volume: Option<PersistentVolume>, notices: &mut Vec<Notice>) {
        let disk = |volume: Option<&PersistentVolume>| volume.and_then(|volume| volume.spec.disk.clone());
        let is_same_disk = disk(self.volumes.get(name)) == disk(volume.as_ref());
        let mut tell = |storage: &Self, sign| {
            let attachments = storage.attachments_by_volume.under(name).filter(|_| !is_same_disk);
            notices.extend(attachments.filter_map(|attachment| storage.notice_of(attachment, sign)));
        };
        tell(self, -1);
        set(&mut self.volumes, name, volume);
        tell(self, 1);
    }

    pub fn set_attachment(&mut self, name: &Text, spec: Option<AttachmentSpec>, notices: &mut Vec<Notice>) {
        if self.attachments.get(name) == spec.as_ref() {
            return;
        }
        let volume = |spec: Option<&AttachmentSpec>| spec?.source.persistent_volume_name.clone();
        notices.extend(self.notice_of(name, -1));
        if let Some(old) = volume(self.attachments.get(name)) {
            self.attachments_by_volume.remove(&old, name);
        }
        if let Some(new) = volume(spec.as_ref()) {
            self.attachments_by_volume.insert(new, name.clone());
        }
        set(&mut self.attachments, name, spec);
        notices.extend(self.notice_of(name, 1));
    }

    fn notice_of(&self, attachment: &Text, sign: i64) -> Option<Notice> {
        let AttachmentSpec { attacher, node_name, source } = self.attachments.get(attachment)?;
        let disk = self.volumes.get(source.persistent_volume_name.as_ref()?)?.spec.disk.as_ref()?;
        let disk = Disk { driver: attacher.clone(), handle: disk.handle.clone() };
        Some(Notice::Attachment { node: node_name.clone(), disk, sign })
    }
}
