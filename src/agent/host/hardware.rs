//! Reads a host's inventory from sysfs.

use std::{
    fs,
    path::{Path, PathBuf},
};

use super::disk;
use crate::api::hardware::{AMD, Disk, Gpu, HDD, Hardware, INTEL, MAX_DEVICES, NVIDIA, NVME, Nic, SSD};

const MAX_TEXT_CHARS: usize = 100;
const SECTOR_BYTES: i64 = 512;
/// What firmware says when its maker has filled in nothing.
const PLACEHOLDERS: [&str; 7] = [
    "to be filled",
    "default string",
    "not specified",
    "system serial",
    "system product",
    "system manufacturer",
    "none",
];
const GPU_VENDORS: [(&str, &str); 3] = [("0x10de", NVIDIA), ("0x1002", AMD), ("0x8086", INTEL)];
/// Display controllers, and the processing accelerators that AMD's Instinct cards are.
const GPU_CLASSES: [&str; 2] = ["0x03", "0x12"];

/// `root` has `sys` and `proc` in it.
pub fn read(root: &Path) -> Hardware {
    let firmware = |name: &str| {
        let value = text(root.join("sys/class/dmi/id").join(name));
        Some(value)
            .filter(|it| !it.is_empty() && !PLACEHOLDERS.iter().any(|start| it.to_lowercase().starts_with(start)))
    };
    let device_tree = |name: &str| text(root.join("sys/firmware/devicetree/base").join(name));
    let processors = fs::read_to_string(root.join("proc/cpuinfo")).unwrap_or_default();
    let cpu_model = processors.lines().find_map(|line| line.strip_prefix("model name")?.split_once(':'));
    let entries = |directory: &str| disk::list(&root.join(directory)).unwrap_or_default().into_iter();
    Hardware {
        vendor: firmware("sys_vendor").unwrap_or_default(),
        model: firmware("product_name").unwrap_or_else(|| device_tree("model")),
        serial_number: firmware("product_serial").unwrap_or_else(|| device_tree("serial-number")),
        cpu_model: cpu_model.map(|(_, name)| plain(name.as_bytes())).unwrap_or_default(),
        disks: entries("sys/block").filter_map(fixed_disk).take(MAX_DEVICES).collect(),
        nics: entries("sys/class/net").filter_map(nic).take(MAX_DEVICES).collect(),
        gpus: entries("sys/bus/pci/devices").filter_map(gpu).take(MAX_DEVICES).collect(),
    }
}

fn plain(bytes: &[u8]) -> String {
    let text = String::from_utf8_lossy(bytes).replace(char::is_control, " ");
    text.split_whitespace().collect::<Vec<_>>().join(" ").chars().take(MAX_TEXT_CHARS).collect()
}

fn text(path: PathBuf) -> String {
    plain(&fs::read(path).unwrap_or_default())
}

fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into()
}

fn fixed_disk(path: PathBuf) -> Option<Disk> {
    let (name, read) = (name_of(&path), |file: &str| text(path.join(file)));
    // Loop, RAID, device-mapper and RBD devices have no device behind them.
    let device = path.join("device").canonicalize().ok()?;
    let is_remote = device.iter().any(|part| part == "nvme-fabrics" || part.to_string_lossy().starts_with("session"))
        || disk::list(&device).ok()?.iter().any(|it| matches!(&*text(it.join("transport")), "tcp" | "rdma" | "fc"));
    let sectors: i64 = read("size").parse().ok().filter(|sectors| *sectors > 0)?;
    if is_remote || read("removable") == "1" || read("hidden") == "1" {
        return None;
    }
    let kind = match name.as_str() {
        name if name.starts_with("nvme") => NVME,
        name if name.starts_with("vd") || name.starts_with("xvd") => "Virtual",
        _ if read("queue/rotational") == "1" => HDD,
        _ => SSD,
    };
    // SCSI's page with the serial number starts with a header of four bytes.
    let of_scsi = || Some(plain(fs::read(device.join("vpd_pg80")).ok()?.get(4..)?));
    let serial_number = ["device/serial", "serial"].map(read).into_iter().find(|it| !it.is_empty()).or_else(of_scsi);
    Some(Disk {
        kind: kind.into(),
        size_bytes: sectors.saturating_mul(SECTOR_BYTES),
        model: read("device/model"),
        serial_number: serial_number.unwrap_or_default(),
        name,
    })
}

/// The virtual functions of SR-IOV come and go with pods.
fn is_physical(device: &Path) -> bool {
    device.exists() && !device.join("physfn").exists()
}

fn nic(path: PathBuf) -> Option<Nic> {
    let speed_mbps = || text(path.join("speed")).parse().unwrap_or(0).max(0);
    is_physical(&path.join("device")).then(|| Nic { name: name_of(&path), speed_mbps: speed_mbps() })
}

fn gpu(path: PathBuf) -> Option<Gpu> {
    let class = text(path.join("class"));
    GPU_CLASSES.iter().find(|start| class.starts_with(*start))?;
    let [vendor_id, device_id] = ["vendor", "device"].map(|file| text(path.join(file)));
    let (_, vendor) = GPU_VENDORS.into_iter().find(|(id, _)| *id == vendor_id)?;
    let is_gpu = (vendor == AMD || class.starts_with(GPU_CLASSES[0])) && is_physical(&path);
    let pci_id = format!("{vendor_id}:{device_id}").replace("0x", "");
    is_gpu.then(|| Gpu { vendor: vendor.into(), pci_id, address: name_of(&path) })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_the_hosts_own_devices_are_listed() {
        let root = tempfile::tempdir().unwrap();
        assert_eq!(read(root.path()), Hardware::default());
        for (directory, files) in [
            ("proc", "cpuinfo=processor\t: 0\nmodel name\t: AMD EPYC  7543\n"),
            ("sys/class/dmi/id", "sys_vendor=Dell Inc.\n,product_name=R\x1b650,product_serial=To Be Filled By O.E.M."),
            ("sys/block/loop0", "size=8"),
            ("sys/block/nvme0n1", "size=8,device/model=PM9A3   \n,device/serial=S64F \n"),
            ("sys/block/nvme1n1", "size=8,device/nvme1/transport=tcp"),
            ("sys/block/sda", "size=16,queue/rotational=1,device/vpd_pg80=\0P\0\x04ZL2K"),
            ("sys/block/sr0", "size=8,removable=1,device/model=DVD"),
            ("sys/class/net/eno1", "device/vendor=,speed=25000\n"),
            ("sys/class/net/eno2", "device/vendor=,speed=-1\n"),
            ("sys/class/net/eno1v0", "device/physfn=,speed=25000"),
            ("sys/class/net/veth1", "speed=10000"),
            ("sys/bus/pci/devices/0000:17:00.0", "class=0x030200,vendor=0x10de,device=0x20b5"),
            ("sys/bus/pci/devices/0000:17:00.1", "class=0x040300,vendor=0x10de,device=0x1aef"),
            ("sys/bus/pci/devices/0000:03:00.0", "class=0x030000,vendor=0x102b,device=0x0536"),
        ] {
            for (name, content) in files.split(',').map(|file| file.split_once('=').unwrap()) {
                disk::write_private(&root.path().join(directory).join(name), content.as_bytes()).unwrap();
            }
        }
        let hardware = read(root.path());
        let expected = json!({
            "vendor": "Dell Inc.", "model": "R 650", "cpuModel": "AMD EPYC 7543",
            "disks": [
                {"name": "nvme0n1", "kind": "NVMe", "sizeBytes": 4096, "model": "PM9A3", "serialNumber": "S64F"},
                {"name": "sda", "kind": "HDD", "sizeBytes": 8192, "serialNumber": "ZL2K"},
            ],
            "nics": [{"name": "eno1", "speedMbps": 25000}, {"name": "eno2"}],
            "gpus": [{"vendor": "NVIDIA", "pciID": "10de:20b5", "address": "0000:17:00.0"}],
        });
        assert_eq!(json!(hardware), expected);
        let labels = hardware.summary().labels().filter(|(_, has)| *has).map(|(key, _)| key).collect::<Vec<_>>();
        assert_eq!(
            Vec::from_iter(labels.iter().filter_map(|key| key.split('/').nth(1))),
            ["nvme", "hdd", "gpu-nvidia"]
        );
    }
}
