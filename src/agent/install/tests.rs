//! What the installer decides on systems that the lab cannot boot, from the facts by which they differ.
//!
//! The facts are written from how each system is packaged. None was captured on a running host.

use std::path::{Path, PathBuf};

use super::{
    binaries,
    containerd::{
        Found,
        config::tests::{SETTINGS, edited, value},
    },
    swap,
    systemd::Unit,
};

const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:/opt/bin";
const V2: &str = "io.containerd.grpc.v1.cri";
const CONFIG: &str = "/etc/containerd/config.toml";

struct System {
    name: &'static str,
    read_only: &'static [&'static str],
    /// The `Environment` and the command of containerd.service.
    unit: (&'static str, &'static str),
    containerd: (u32, u32),
    config: &'static str,
    /// Its one swap line is the last.
    fstab: &'static str,
    /// From `systemctl list-units`.
    swap_units: &'static str,

    bin_dir: &'static str,
    /// The binary and the config that are kept.
    kept: (Option<&'static str>, &'static str),
    cri_section: &'static str,
}

const PLAIN: System = System {
    name: "a system with no name and nothing on it",
    read_only: &[],
    unit: ("", ""),
    containerd: (1, 7),
    config: "",
    fstab: "",
    swap_units: "",
    bin_dir: "/usr/local/bin",
    kept: (None, CONFIG),
    cri_section: V2,
};

const SYSTEMS: [System; 8] = [
    PLAIN,
    System {
        name: "Ubuntu 24.04 with its containerd package, which has no config",
        unit: ("", "/usr/bin/containerd"),
        fstab: "/dev/disk/by-uuid/1f / ext4 defaults 0 1\n/swap.img\tnone\tswap\tsw\t0\t0\n",
        swap_units: "swap.img.swap loaded active active /swap.img\n",
        kept: (Some("/usr/bin/containerd"), CONFIG),
        ..PLAIN
    },
    System {
        name: "RHEL 9 with Docker's containerd.io",
        unit: ("", "/usr/bin/containerd"),
        config: "# A licence.\n\ndisabled_plugins = [\"cri\"]\n\n#root = \"/var/lib/containerd\"\n\n#[grpc]\n#  uid = 0\n",
        fstab: "/dev/mapper/rhel-root /    xfs  defaults 0 0\n/dev/mapper/rhel-swap none swap defaults 0 0\n",
        swap_units: "dev-mapper-rhel\\x2dswap.swap loaded active active /dev/mapper/rhel-swap\n",
        kept: (Some("/usr/bin/containerd"), CONFIG),
        cri_section: "cri",
        ..PLAIN
    },
    System {
        name: "Ubuntu 24.04 with Docker's containerd.io 2",
        unit: ("", "/usr/bin/containerd"),
        containerd: (2, 1),
        config: "disabled_plugins = [\"cri\"]\n",
        kept: (Some("/usr/bin/containerd"), CONFIG),
        cri_section: "io.containerd.cri.v1.runtime",
        ..PLAIN
    },
    System {
        name: "Fedora, with zram",
        containerd: (2, 1),
        swap_units: "dev-zram0.swap loaded active active Compressed Swap on /dev/zram0\n",
        cri_section: "io.containerd.cri.v1.runtime",
        ..PLAIN
    },
    System {
        name: "SUSE 15, whose containerd is in sbin and whose config is a comment",
        unit: ("", "/usr/sbin/containerd"),
        config: "# See containerd-config.toml(5).\n",
        fstab: "UUID=1f /swap btrfs subvol=/@/swap 0 0\nUUID=2e swap swap defaults 0 0\n",
        swap_units: "dev-disk-by\\x2duuid-2e.swap loaded active active /dev/disk/by-uuid/2e\n",
        kept: (Some("/usr/sbin/containerd"), CONFIG),
        ..PLAIN
    },
    System {
        name: "Raspberry Pi OS on arm64",
        swap_units: "dphys-swapfile.service loaded active exited dphys-swapfile\n",
        ..PLAIN
    },
    System {
        name: "Flatcar, whose /usr is read-only",
        read_only: &["/usr", "/bin", "/sbin"],
        unit: (
            "CONTAINERD_CONFIG=/usr/share/containerd/config.toml",
            "/usr/bin/containerd --config ${CONTAINERD_CONFIG}",
        ),
        config: "version = 2\n[plugins.\"io.containerd.grpc.v1.cri\"]\nenable_selinux = true\n",
        bin_dir: "/opt/bin",
        kept: (Some("/usr/bin/containerd"), "/usr/share/containerd/config.toml"),
        ..PLAIN
    },
];

impl System {
    fn is_writable(&self, path: &Path) -> bool {
        !self.read_only.iter().any(|directory| path.starts_with(directory))
    }

    fn found(&self) -> Found {
        let (environment, command) = self.unit;
        let unit =
            format!("ExecStart={{ path=/x ; argv[]={command} ; ignore_errors=no }}\nEnvironment={environment}\n");
        Found::from_unit(&Unit(unit), None, |path| self.is_writable(path))
    }
}

#[test]
fn programs_go_where_they_can_and_a_containerd_is_kept() {
    let path: Vec<PathBuf> = PATH.split(':').map(PathBuf::from).collect();
    for system in SYSTEMS {
        let bin_dir = binaries::choose_directory(&path, |directory| system.is_writable(directory)).unwrap();
        assert_eq!(bin_dir, Path::new(system.bin_dir), "{}", system.name);
        let found = system.found();
        assert_eq!((found.program, found.config), (system.kept.0.map(PathBuf::from), system.kept.1.into()));
        let on_a_copy = "/usr/bin/containerd --config /etc/containerd/byoh-config.toml";
        assert_eq!(found.command_for_copy.as_deref(), (!system.read_only.is_empty()).then_some(on_a_copy));
    }
}

#[test]
fn every_config_keeps_its_lines_and_serves_kubernetes() {
    for System { name, config, containerd, cri_section, .. } in SYSTEMS {
        let after = edited(config, containerd, &SETTINGS);
        let mut lines = after.lines();
        for line in config.lines().map(|line| line.replace("[\"cri\"]", "[]")) {
            assert!(lines.any(|kept| kept == line), "{name} lost {line:?}:\n{after}");
        }
        let driver = value(&after, &format!("plugins {cri_section} containerd runtimes runc options SystemdCgroup"));
        assert_eq!(driver.as_deref(), Some("true"), "{name}:\n{after}");
        assert!(after.contains(SETTINGS.sandbox_image), "{name}:\n{after}");
        assert_eq!(edited(&after, containerd, &SETTINGS), after, "{name}, on a retry");
    }
}

#[test]
fn every_source_of_swap_is_found() {
    for System { name, fstab, swap_units, .. } in SYSTEMS {
        let off = String::from_utf8(swap::without_swap(fstab.as_bytes())).unwrap();
        let marked: Vec<_> = off.lines().filter_map(|line| line.strip_prefix("#byoh-swap-off# ")).collect();
        assert_eq!(marked, Vec::from_iter(fstab.lines().last()), "{name}");
        assert_eq!(swap::with_swap(off.as_bytes()), fstab.as_bytes(), "{name}");

        let unit = swap_units.split(' ').next().filter(|unit| !unit.is_empty());
        let file = unit.map(|unit| format!("{unit} generated -\n")).unwrap_or_default();
        let found = swap::Swap::from_listings("", swap_units, &file).units;
        let found: Vec<_> = found.iter().map(|unit| (unit.name.as_str(), unit.was_running)).collect();
        assert_eq!(found, Vec::from_iter(unit.map(|unit| (unit, true))), "{name}");
    }
}
