//! A pod's volumes, and the objects behind them.

use std::fmt;

use serde::de::{IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::{Meta, NodeSelector, Text, or_default};

/// A volume of a pod that bears on where it can run.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Volume {
    Claim(Text),
    /// The volume's own name. Its claim is `<pod>-<volume>`.
    Ephemeral(Text),
    /// A disk that is described in the pod itself, or a kind of source that ohm does not know.
    Inline {
        name: Text,
        source: Text,
    },
}

/// The sources that are neither attached to a node nor exclusive.
const SERVED_ANYWHERE: [&str; 10] = [
    "emptyDir",
    "configMap",
    "secret",
    "downwardAPI",
    "projected",
    "hostPath",
    "nfs",
    "csi",
    "image",
    "gitRepo",
];

impl Volume {
    pub(super) fn read_those_that_matter<'de, D: Deserializer<'de>>(
        from: D,
    ) -> Result<Box<[Self]>, D::Error> {
        Ok(Vec::<AnyVolume>::deserialize(from)?.into_iter().filter_map(|volume| volume.0).collect())
    }
}

struct AnyVolume(Option<Volume>);

impl<'de> Deserialize<'de> for AnyVolume {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_map(AnyVolume(None))
    }
}

impl<'de> Visitor<'de> for AnyVolume {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a volume")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self, A::Error> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct ClaimSource {
            claim_name: Text,
        }

        let (mut name, mut source) = (Text::default(), None);
        let mut claim = None;
        while let Some(key) = map.next_key::<Text>()? {
            match &*key {
                "name" => name = map.next_value()?,
                "persistentVolumeClaim" => claim = Some(map.next_value::<ClaimSource>()?.claim_name),
                _ => {
                    map.next_value::<IgnoredAny>()?;
                    source = Some(key).filter(|key| !SERVED_ANYWHERE.contains(&&**key));
                }
            }
        }
        let other = |source: Text| match &*source {
            "ephemeral" => Volume::Ephemeral(name),
            _ => Volume::Inline { name, source },
        };
        Ok(Self(claim.map(Volume::Claim).or_else(|| source.map(other))))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct PersistentVolumeClaim {
    #[serde(rename = "metadata")]
    pub meta: Meta,
    pub spec: ClaimSpec,
    pub status: ClaimStatus,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ClaimSpec {
    pub access_modes: Box<[AccessMode]>,
    pub volume_name: Option<Text>,
    pub storage_class_name: Option<Text>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
pub enum AccessMode {
    ReadWriteOncePod,
    #[serde(other)]
    Other,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct ClaimStatus {
    pub phase: ClaimPhase,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
pub enum ClaimPhase {
    Lost,
    #[default]
    #[serde(other)]
    Other,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct PersistentVolume {
    #[serde(rename = "metadata")]
    pub meta: Meta,
    pub spec: VolumeSpec,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(from = "WrittenVolumeSpec")]
pub struct VolumeSpec {
    pub node_affinity: Option<NodeSelector>,
    /// None for a volume that no CSI driver attaches.
    pub disk: Option<Disk>,
}

/// A volume as its CSI driver knows it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize)]
pub struct Disk {
    pub driver: Text,
    #[serde(rename = "volumeHandle")]
    pub handle: Text,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WrittenVolumeSpec {
    node_affinity: VolumeAffinity,
    csi: Option<Disk>,
    aws_elastic_block_store: Option<OldDisk>,
    gce_persistent_disk: Option<OldDisk>,
    azure_disk: Option<OldDisk>,
    cinder: Option<OldDisk>,
    portworx_volume: Option<OldDisk>,
}

#[derive(Default, Deserialize)]
struct VolumeAffinity {
    required: Option<NodeSelector>,
}

/// A source from before CSI, which a driver now serves.
#[derive(Deserialize)]
struct OldDisk {
    #[serde(rename = "volumeID", alias = "pdName", alias = "diskURI")]
    id: Text,
}

/// The sources from before CSI whose disks count against a driver's limit.
const MIGRATED: [(&str, &str); 5] = [
    ("awsElasticBlockStore", "ebs.csi.aws.com"),
    ("gcePersistentDisk", "pd.csi.storage.gke.io"),
    ("azureDisk", "disk.csi.azure.com"),
    ("cinder", "cinder.csi.openstack.org"),
    ("portworxVolume", "pxd.portworx.com"),
];

impl Disk {
    pub fn driver_for(source: &str) -> Option<Text> {
        MIGRATED.into_iter().find(|(own, _)| *own == source).map(|(_, driver)| driver.into())
    }
}

impl From<WrittenVolumeSpec> for VolumeSpec {
    fn from(written: WrittenVolumeSpec) -> Self {
        let WrittenVolumeSpec { aws_elastic_block_store: aws, gce_persistent_disk: gce, .. } = written;
        let mut old =
            [aws, gce, written.azure_disk, written.cinder, written.portworx_volume].into_iter().zip(MIGRATED);
        let migrated =
            old.find_map(|(disk, (_, driver))| Some(Disk { handle: disk?.id, driver: driver.into() }));
        Self { node_affinity: written.node_affinity.required, disk: written.csi.or(migrated) }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct StorageClass {
    #[serde(rename = "metadata")]
    pub meta: Meta,
    pub provisioner: Text,
    pub volume_binding_mode: BindingMode,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
pub enum BindingMode {
    WaitForFirstConsumer,
    #[default]
    #[serde(other)]
    Immediate,
}

/// It has the name of its node.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct CsiNode {
    #[serde(rename = "metadata")]
    pub meta: Meta,
    pub spec: CsiNodeSpec,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct CsiNodeSpec {
    #[serde(deserialize_with = "or_default")]
    pub drivers: Box<[CsiDriver]>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct CsiDriver {
    pub name: Text,
    pub allocatable: AttachLimit,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub struct AttachLimit {
    pub count: Option<u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct VolumeAttachment {
    #[serde(rename = "metadata")]
    pub meta: Meta,
    pub spec: AttachmentSpec,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct AttachmentSpec {
    pub attacher: Text,
    pub node_name: Text,
    pub source: AttachmentSource,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct AttachmentSource {
    pub persistent_volume_name: Option<Text>,
}
