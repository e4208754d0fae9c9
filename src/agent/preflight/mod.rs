//! Checks the host for what would keep it from becoming a node, and changes nothing. `api::preflight` evaluates the facts.

mod firewall;
mod kernel;

use std::{
    fs, io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use nix::{
    errno::Errno,
    unistd::{AccessFlags, access},
};
use tokio::net::TcpSocket;

use super::{
    flags::Flags,
    host::{Facts, NodeNetwork, UNRESTORED, node},
};
use crate::api::preflight::{
    CONTROL_PLANE_PORTS, KUBELET_PORT, KUBERNETES_TOOLS, LEAST_FREE_GIB, NFT, PreflightFacts, TOOLS,
};

/// Reading the firewall takes other binaries, so it is done less often than the rest.
const FIREWALL_PERIOD: Duration = Duration::from_secs(60);
const DATA_DIRECTORIES: [&str; 2] = ["/var/lib/containerd", "/var/lib/kubelet"];

#[derive(Default)]
pub struct PreflightCollector {
    closed_ports: Vec<i32>,
    firewall_read: Option<Instant>,
    /// The directories that were full at the last check.
    full: Vec<String>,
}

impl PreflightCollector {
    /// For a single check, which may take its time.
    pub async fn survey_once(flags: &Flags, facts: &Facts, claimed: bool) -> PreflightFacts {
        let mut collector = Self::default();
        collector.read_firewall(&NodeNetwork::choose(facts, &flags.network(), &[])).await;
        collector.preflight_facts(flags, facts, claimed).await
    }

    pub async fn preflight_facts(&mut self, flags: &Flags, facts: &Facts, claimed: bool) -> PreflightFacts {
        let network = NodeNetwork::choose(facts, &flags.network(), &[]);
        let path: Vec<_> = std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()).collect();
        let mut preflight_facts = PreflightFacts {
            kernel: facts.kernel_version.clone(),
            network_fault: network.fault.clone().unwrap_or_default(),
            missing_modules: kernel::missing_modules().await,
            ignored: flags.ignore_preflight.clone(),
            ..system(Path::new("/"), &path, flags.skip_installation)
        };
        // A node's ports, data and use of the disk are its own, and its packet rules may be very many.
        if !claimed && !node::is_node() {
            let ports = [KUBELET_PORT].into_iter().chain(CONTROL_PLANE_PORTS);
            preflight_facts.ports_in_use = ports.filter(|port| u16::try_from(*port).is_ok_and(is_in_use)).collect();
            let state_dir = flags.state_dir.display();
            preflight_facts.state_dir_fault =
                write_fault(&flags.state_dir).map(|it| format!("{state_dir}: {it}")).unwrap_or_default();
            preflight_facts.reboot_required =
                node::RebootRequired::new(&flags.state_dir).leftovers().into_iter().collect();
            let unrestored = Some(flags.state_dir.join(UNRESTORED)).filter(|directory| directory.exists());
            preflight_facts.unrestored_files = unrestored.map(|it| it.display().to_string()).unwrap_or_default();
            preflight_facts.etcd_data = Path::new("/var/lib/etcd/member").exists();
            preflight_facts.swap = fs::read_to_string("/proc/swaps").is_ok_and(|table| table.lines().count() > 1);
            let directories = DATA_DIRECTORIES.into_iter().chain([flags.download_path.as_str()]);
            self.full = directories
                .filter(|directory| self.is_full(directory, crate::agent::host::disk::free_bytes(directory)))
                .map(String::from)
                .collect();
            preflight_facts.full_cache = self.full.contains(&flags.download_path);
            preflight_facts.full_directories =
                self.full.iter().filter(|it| DATA_DIRECTORIES.contains(&it.as_str())).cloned().collect();
            if self.firewall_read.is_none_or(|read| read.elapsed() >= FIREWALL_PERIOD) {
                self.read_firewall(&network).await;
            }
        }
        PreflightFacts { closed_ports: self.closed_ports.clone(), ..preflight_facts }
    }

    async fn read_firewall(&mut self, network: &NodeNetwork) {
        let ipv6 = network.addresses.first().is_some_and(IpAddr::is_ipv6);
        if let Some(ports) = firewall::closed_ports(network.interface.as_deref(), ipv6).await {
            self.closed_ports = ports;
        }
        self.firewall_read = Some(Instant::now());
    }

    /// A full directory must gain some room beyond the limit, or one that hovers there would cause a write at every check.
    fn is_full(&self, directory: &str, free_bytes: Option<u64>) -> bool {
        let margin = if self.full.iter().any(|full| full == directory) { 100 << 20 } else { 0 };
        free_bytes.is_some_and(|free| free < (LEAST_FREE_GIB << 30) + margin)
    }
}

/// What holds whether or not the host is a node. `path` has the directories of PATH.
fn system(root: &Path, path: &[PathBuf], skip_installation: bool) -> PreflightFacts {
    let is_program =
        |file: PathBuf| file.metadata().is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o111 != 0);
    let has = |tool: &str| path.iter().any(|directory| is_program(directory.join(tool)));
    let own = KUBERNETES_TOOLS.into_iter().filter(|_| skip_installation);
    let tools = TOOLS.into_iter().map(|(tool, _)| tool).chain(own).chain((!has("iptables")).then_some(NFT));
    let (cgroups, missing_controllers) = kernel::cgroups(&root.join("sys/fs/cgroup"));
    PreflightFacts {
        systemd: root.join("run/systemd/system").is_dir() && has("systemctl"),
        cgroups: cgroups.into(),
        missing_controllers: missing_controllers.into_iter().map(String::from).collect(),
        undelegated_controllers: kernel::cannot_delegate(&root.join("sys/fs/cgroup")),
        missing_tools: tools.filter(|tool| !has(tool)).map(String::from).collect(),
        selinux_enforcing: fs::read(root.join("sys/fs/selinux/enforce")).is_ok_and(|mode| mode.starts_with(b"1")),
        ..PreflightFacts::default()
    }
}

/// Why the agent could not keep its journal there, found without writing.
fn write_fault(directory: &Path) -> Option<io::Error> {
    let existing = directory.ancestors().find(|path| path.symlink_metadata().is_ok())?;
    if !existing.is_dir() {
        return Some(Errno::ENOTDIR.into());
    }
    // A file system that counts neither blocks nor files has no limit on them.
    let is_full =
        |size: rustix::fs::StatVfs| (size.f_blocks > 0 && size.f_bfree == 0) || (size.f_files > 0 && size.f_ffree == 0);
    let full = rustix::fs::statvfs(existing).is_ok_and(is_full).then_some(Errno::ENOSPC);
    access(existing, AccessFlags::W_OK).err().or(full).map(io::Error::from)
}

/// Binds without listening, which only a listener refuses and which keeps no server from starting meanwhile. The
/// kernel's table of sockets would cost far more to read.
fn is_in_use(port: u16) -> bool {
    let bind = |ip: IpAddr| {
        let socket = if ip.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind((ip, port).into())
    };
    let everywhere = [Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()];
    everywhere.into_iter().any(|ip| bind(ip).is_err_and(|error| error.kind() == io::ErrorKind::AddrInUse))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::agent::host::disk::write_private;

    fn survey_of(files: &[(&str, &str)]) -> PreflightFacts {
        let root = tempfile::tempdir().unwrap();
        for (path, content) in files {
            let file = root.path().join(path);
            write_private(&file, content.as_bytes()).unwrap();
            fs::set_permissions(file, fs::Permissions::from_mode(if *content == "#!" { 0o755 } else { 0o644 }))
                .unwrap();
        }
        system(root.path(), &[root.path().join("bin")], false)
    }

    #[test]
    fn cgroups_are_told_by_their_files() {
        let v2 = "sys/fs/cgroup/cgroup.controllers";
        let hybrid = [("sys/fs/cgroup/unified/cgroup.controllers", ""), ("sys/fs/cgroup/memory/tasks", "")];
        for (files, version, missing) in [
            (&[(v2, "cpuset cpu io memory hugetlb pids rdma misc\n")][..], "v2", ""),
            // Raspberry Pi OS
            (&[(v2, "cpuset cpu io pids\n")], "v2", "memory"),
            (&hybrid, "v1", "cpu cpuacct cpuset devices freezer pids"),
            (&[], "", ""),
        ] {
            let preflight_facts = survey_of(files);
            assert_eq!(
                (preflight_facts.cgroups.as_str(), preflight_facts.missing_controllers.join(" ").as_str()),
                (version, missing)
            );
        }
    }

    #[test]
    fn a_containers_top_cgroup_with_a_process_in_it_passes_no_controller_on() {
        for (kind, processes, expected) in
            [("cgroup.type", "0\n", true), ("cgroup.type", "", false), ("other", "2\n", false)]
        {
            let files = [(&*format!("sys/fs/cgroup/{kind}"), "domain\n"), ("sys/fs/cgroup/cgroup.procs", processes)];
            assert_eq!(survey_of(&files).undelegated_controllers, expected, "{kind} {processes:?}");
        }
    }

    #[test]
    fn systemd_must_run_and_tools_must_be_programs() {
        let (running, systemctl) = (("run/systemd/system/a", ""), ("bin/systemctl", "#!"));
        assert!(!survey_of(&[running]).systemd && !survey_of(&[systemctl]).systemd);
        let preflight_facts = survey_of(&[running, systemctl, ("bin/mount", "#!"), ("bin/ip", "text")]);
        let lacks = |tool: &str| preflight_facts.missing_tools.contains(&tool.to_owned());
        assert!(preflight_facts.systemd && !lacks("mount") && lacks("ip") && !lacks("kubeadm"), "{preflight_facts:?}");
    }

    #[test]
    fn permissive_selinux_is_no_finding() {
        let enforcing = |mode| survey_of(&[("sys/fs/selinux/enforce", mode)]).selinux_enforcing;
        assert_eq!([enforcing("1"), enforcing("0")], [true, false]);
    }

    #[test]
    fn a_disk_at_the_limit_does_not_flap() {
        let (collector, just_enough) =
            (PreflightCollector { full: vec!["/a".into()], ..PreflightCollector::default() }, Some(2 << 30));
        assert!(collector.is_full("/a", just_enough) && !collector.is_full("/b", just_enough));
        assert!(!collector.is_full("/a", Some(3 << 30)) && collector.is_full("/b", Some(1 << 30)));
    }
}
