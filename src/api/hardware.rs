//! A host's `status.hardware`, and the labels that are derived from it.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::unset;

/// Of each list. A storage server has fewer disks.
pub const MAX_DEVICES: usize = 256;
pub const NVIDIA: &str = "NVIDIA";
pub const AMD: &str = "AMD";
pub const INTEL: &str = "Intel";
pub const NVME: &str = "NVMe";
pub const SSD: &str = "SSD";
pub const HDD: &str = "HDD";

const LABEL_PREFIX: &str = "hardware.byoh.infrastructure.cluster.x-k8s.io/";

/// What the host is made of, as sysfs shows it. What the firmware does not tell is left out.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Hardware {
    /// The system's manufacturer.
    #[serde(skip_serializing_if = "unset")]
    pub vendor: String,
    /// The system's product name.
    #[serde(skip_serializing_if = "unset")]
    pub model: String,
    /// The system's serial number.
    #[serde(skip_serializing_if = "unset")]
    pub serial_number: String,
    /// The name of the first processor.
    #[serde(skip_serializing_if = "unset")]
    pub cpu_model: String,
    /// The fixed disks. Volumes that are attached over the network are left out.
    #[serde(skip_serializing_if = "unset")]
    #[schemars(length(max = MAX_DEVICES))]
    pub disks: Vec<Disk>,
    /// The network cards.
    #[serde(skip_serializing_if = "unset")]
    #[schemars(length(max = MAX_DEVICES))]
    pub nics: Vec<Nic>,
    /// The GPUs of NVIDIA, AMD and Intel, integrated ones too.
    #[serde(skip_serializing_if = "unset")]
    #[schemars(length(max = MAX_DEVICES))]
    pub gpus: Vec<Gpu>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Disk {
    /// The kernel's name, such as nvme0n1.
    #[serde(skip_serializing_if = "unset")]
    pub name: String,
    /// NVMe, SSD, HDD or Virtual. A RAID controller's volume is what the controller says it is.
    #[serde(skip_serializing_if = "unset")]
    pub kind: String,
    /// Its size.
    #[serde(skip_serializing_if = "unset")]
    pub size_bytes: i64,
    /// Its model.
    #[serde(skip_serializing_if = "unset")]
    pub model: String,
    /// Its serial number.
    #[serde(skip_serializing_if = "unset")]
    pub serial_number: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Nic {
    /// The interface's name.
    #[serde(skip_serializing_if = "unset")]
    pub name: String,
    /// The speed of its link, in Mbit/s, while it has one.
    #[serde(skip_serializing_if = "unset")]
    pub speed_mbps: i32,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Gpu {
    /// NVIDIA, AMD or Intel.
    #[serde(skip_serializing_if = "unset")]
    pub vendor: String,
    /// Its PCI vendor and device, as `lspci -nn` shows them: 10de:20b5.
    #[serde(rename = "pciID", skip_serializing_if = "unset")]
    pub pci_id: String,
    /// Its PCI address.
    #[serde(skip_serializing_if = "unset")]
    pub address: String,
}

impl Hardware {
    /// Just enough for [`Self::labels`] and [`Self::count_gpus`].
    pub fn summary(&self) -> Self {
        let kinds = [NVME, SSD, HDD].into_iter().filter(|kind| self.has_disk(kind));
        Self {
            disks: kinds.map(|kind| Disk { kind: kind.into(), ..Disk::default() }).collect(),
            gpus: self.gpus.iter().map(|gpu| Gpu { vendor: gpu.vendor.clone(), ..Gpu::default() }).collect(),
            ..Self::default()
        }
    }

    /// The key of each derived label, and whether the host has it.
    pub fn labels(&self) -> impl Iterator<Item = (String, bool)> {
        let disks = [NVME, SSD, HDD].map(|kind| (kind.to_owned(), self.has_disk(kind)));
        let gpus = [NVIDIA, AMD, INTEL].map(|vendor| (format!("gpu-{vendor}"), self.count_gpus(vendor) > 0));
        disks.into_iter().chain(gpus).map(|(name, has)| (format!("{LABEL_PREFIX}{}", name.to_lowercase()), has))
    }

    pub fn count_gpus(&self, vendor: &str) -> usize {
        self.gpus.iter().filter(|gpu| gpu.vendor == vendor).count()
    }

    fn has_disk(&self, kind: &str) -> bool {
        self.disks.iter().any(|disk| disk.kind == kind)
    }
}

/// The host's running kernel.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Boot {
    /// The kernel's boot ID, which is new after each boot.
    #[serde(skip_serializing_if = "unset")]
    pub id: String,
    /// When the host booted, by its own clock.
    #[serde(skip_serializing_if = "unset")]
    #[schemars(with = "Option<String>", extend("format" = "date-time"))]
    pub time: Option<jiff::Timestamp>,
    /// As `uname -r` gives it.
    #[serde(skip_serializing_if = "unset")]
    pub kernel_version: String,
    /// Why the host needs a reboot. Absent if it needs none.
    #[serde(skip_serializing_if = "unset")]
    pub reboot_required: String,
}
