//! What the kubelet, kube-proxy and containerd change in the running kernel: sysctls, cgroups and an AppArmor profile.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fs, io};

use super::{COMMAND_TIMEOUT, PreClaimState};
use crate::agent::host::{Runner, StepFailure, disk, sysctl};

const ROUTE_LOCALNET: &str = "net/ipv4/conf/all/route_localnet";
const IP_FORWARD: &str = "net/ipv4/ip_forward";

const NODE_SYSCTLS: [&str; 17] = [
    // The kubelet's.
    "kernel/keys/root_maxbytes",
    "kernel/keys/root_maxkeys",
    "kernel/panic",
    "kernel/panic_on_oops",
    "vm/overcommit_memory",
    "vm/panic_on_oom",
    // kube-proxy's.
    "net/ipv4/conf/all/arp_announce",
    "net/ipv4/conf/all/arp_ignore",
    "net/netfilter/nf_conntrack_buckets",
    "net/netfilter/nf_conntrack_max",
    "net/netfilter/nf_conntrack_tcp_be_liberal",
    "net/netfilter/nf_conntrack_tcp_timeout_close_wait",
    "net/netfilter/nf_conntrack_tcp_timeout_established",
    "net/netfilter/nf_conntrack_udp_timeout",
    "net/netfilter/nf_conntrack_udp_timeout_stream",
    // Cilium's and Calico's.
    "net/ipv4/conf/all/rp_filter",
    "net/ipv4/conf/all/src_valid_mark",
];

const CGROUPS: &str = "/sys/fs/cgroup";
/// Under the systemd driver, and under cgroupfs.
const POD_CGROUPS: [&str; 2] = ["kubepods.slice", "kubepods"];

const APPARMOR: &str = "/sys/kernel/security/apparmor";
const APPARMOR_PROFILE: &str = "cri-containerd.apparmor.d";

/// The module's sysctls exist only once it is loaded, which kube-proxy would do just before it changes them.
pub(super) async fn load_conntrack(runner: &Runner) {
    if sysctl::get("net/netfilter/nf_conntrack_max").is_none()
        && let Err(failure) = runner.run_script("loading nf_conntrack", "modprobe nf_conntrack", COMMAND_TIMEOUT).await
    {
        tracing::warn!("{failure}");
    }
}

/// The present value of each sysctl that a release puts back.
pub(super) fn sysctls() -> BTreeMap<String, String> {
    let links = disk::list(Path::new("/proc/sys/net/ipv4/conf")).unwrap_or_default();
    let forwarding =
        links.iter().filter_map(|link| Some(format!("net/ipv4/conf/{}/forwarding", link.file_name()?.to_str()?)));
    let named = NODE_SYSCTLS.into_iter().chain([ROUTE_LOCALNET, IP_FORWARD, "net/ipv4/conf/all/accept_redirects"]);
    named.map(String::from).chain(forwarding).filter_map(|key| sysctl::get(&key).map(|value| (key, value))).collect()
}

/// kube-proxy turns it on, and adds a rule that keeps other hosts from reaching 127.0.0.1 through it (CVE-2020-8558).
/// So it must be back before that rule goes. With no record, it goes back to the kernel's default.
pub(super) fn restore_route_localnet(pre_claim: Option<&PreClaimState>) -> Result<(), StepFailure> {
    let earlier = pre_claim.and_then(|pre_claim| pre_claim.sysctls.get(ROUTE_LOCALNET));
    sysctl::set(ROUTE_LOCALNET, earlier.map_or("0", String::as_str))
}

pub(super) fn restore_sysctls(pre_claim: &PreClaimState) {
    let earlier = pre_claim.sysctls.iter().filter(|(key, _)| NODE_SYSCTLS.contains(&key.as_str()));
    earlier.for_each(|(key, value)| sysctl::try_to_set(key, value));
}

/// A change of `ip_forward` overwrites `accept_redirects` and each link's `forwarding`, and so does the change back.
pub(super) fn restore_what_forwarding_overwrote(pre_claim: &PreClaimState) {
    if sysctl::get(IP_FORWARD).as_ref() == pre_claim.sysctls.get(IP_FORWARD) {
        let is_overwritten = |key: &str| key.ends_with("/forwarding") || key.ends_with("/accept_redirects");
        let earlier = pre_claim.sysctls.iter().filter(|(key, _)| is_overwritten(key));
        earlier.for_each(|(key, value)| sysctl::try_to_set(key, value));
    }
}

/// Stopping the slice stops those of the pods. systemd knows nothing of the cgroupfs driver's, nor of every hierarchy.
pub(super) async fn remove_pod_cgroups(runner: &Runner) -> Result<(), StepFailure> {
    if pod_cgroups().iter().any(|cgroup| cgroup.ends_with(POD_CGROUPS[0])) {
        let script = "systemctl stop kubepods.slice || ! systemctl is-active --quiet kubepods.slice";
        runner.run_script("stopping kubepods.slice", script, COMMAND_TIMEOUT).await?;
    }
    for cgroup in pod_cgroups() {
        if let Err(error) = disk::if_present(remove_cgroup(&cgroup)) {
            tracing::warn!(%error, cgroup = %cgroup.display(), "cannot remove the pods' cgroup");
        }
    }
    Ok(())
}

fn pod_cgroups() -> Vec<PathBuf> {
    let is_v2 = Path::new(CGROUPS).join("cgroup.controllers").exists();
    let hierarchies = if is_v2 { vec![CGROUPS.into()] } else { disk::list(Path::new(CGROUPS)).unwrap_or_default() };
    let cgroups = hierarchies.iter().flat_map(|hierarchy| POD_CGROUPS.map(|name| hierarchy.join(name)));
    cgroups.filter(|cgroup| cgroup.is_dir()).collect()
}

fn remove_cgroup(cgroup: &Path) -> io::Result<()> {
    disk::list(cgroup)?.iter().filter(|child| child.is_dir()).try_for_each(|child| remove_cgroup(child))?;
    fs::remove_dir(cgroup)
}

pub(super) fn has_apparmor_profile() -> bool {
    let profiles = fs::read_to_string(Path::new(APPARMOR).join("profiles")).unwrap_or_default();
    profiles.lines().any(|line| line.split(' ').next() == Some(APPARMOR_PROFILE))
}

/// containerd loads it again when it next makes a container.
pub(super) fn unload_apparmor_profile(pre_claim: &PreClaimState) {
    if pre_claim.had_apparmor_profile == Some(false)
        && has_apparmor_profile()
        && let Err(error) = fs::write(Path::new(APPARMOR).join(".remove"), APPARMOR_PROFILE)
    {
        tracing::warn!(%error, "cannot unload the AppArmor profile {APPARMOR_PROFILE}");
    }
}
