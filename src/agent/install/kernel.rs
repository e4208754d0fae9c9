//! The modules and sysctls that a node needs, now and after a reboot.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::Installation;
use crate::{
    agent::host::{Facts, Interface, StepFailure, sysctl},
    api::preflight::MODULES,
};

const MODULES_FILE: &str = "/etc/modules-load.d/byoh.conf";
/// It sorts after 99-sysctl.conf, where hardening guides turn forwarding off.
const SYSCTL_FILE: &str = "/etc/sysctl.d/99-zz-byoh.conf";

/// A kernel that has them built in may come with no list of modules.
const LOAD_MODULES: &str = r#"
for module; do
    modprobe "$module" && continue
    case $module in
    overlay) grep -qw overlay /proc/filesystems ;;
    br_netfilter) [[ -d /proc/sys/net/bridge ]] ;;
    esac || { echo "install the running kernel's modules, or reboot if the kernel was upgraded"; exit 1; }
done"#;

const BRIDGED_ARP: &str = "net/bridge/bridge-nf-call-arptables";
/// Each container's logs and configuration take watches, and the kernel's defaults run out with a few dozen pods.
const LIMITS: [(&str, &str); 2] =
    [("fs/inotify/max_user_instances", "8192"), ("fs/inotify/max_user_watches", "524288")];

#[derive(Serialize, Deserialize)]
pub struct Sysctl {
    /// With slashes, since the name of a VLAN has a dot.
    key: String,
    wanted: String,
    earlier: String,
}

pub async fn observe() -> Vec<Sysctl> {
    choose(&Facts::gather().await.interfaces, sysctl::get)
}

fn choose(interfaces: &[Interface], current: impl Fn(&str) -> Option<String>) -> Vec<Sysctl> {
    let mut wanted =
        ["net/ipv4/ip_forward", "net/bridge/bridge-nf-call-iptables", "net/bridge/bridge-nf-call-ip6tables"]
            .map(|key| (key.to_owned(), "1"))
            .to_vec();
    if is_ipv6_only(interfaces) {
        // A host that forwards ignores router advertisements at 1, and would lose its default route.
        let keys = interfaces.iter().map(|interface| format!("net/ipv6/conf/{}/accept_ra", interface.name));
        wanted.extend(keys.filter(|key| current(key).as_deref() == Some("1")).map(|key| (key, "2")));
        wanted.push(("net/ipv6/conf/all/forwarding".into(), "1"));
    }
    // Loading br_netfilter turns this one on too, and no node needs it.
    wanted.extend(current(BRIDGED_ARP).is_none().then(|| (BRIDGED_ARP.to_owned(), "0")));
    let number = |text: &str| text.parse::<u64>().ok();
    let is_lower = |(key, least): &(&str, &str)| current(key).is_some_and(|now| number(&now) < number(least));
    wanted.extend(LIMITS.into_iter().filter(is_lower).map(|(key, least)| (key.to_owned(), least)));
    // Without br_netfilter its keys are missing, and bridges behave as they do at 0.
    let sysctl = |(key, wanted): (String, &str)| Sysctl {
        earlier: current(&key).unwrap_or_else(|| "0".into()),
        key,
        wanted: wanted.into(),
    };
    wanted.into_iter().map(sysctl).collect()
}

/// Judged by the default interface where there is one, since Docker's bridge has an IPv4 address on any host.
fn is_ipv6_only(interfaces: &[Interface]) -> bool {
    let has_default = interfaces.iter().any(|interface| interface.is_default);
    let deciding = interfaces.iter().filter(|interface| interface.is_default || !has_default);
    let addresses: Vec<IpAddr> =
        deciding.flat_map(|link| &link.addresses).filter_map(|cidr| cidr.split('/').next()?.parse().ok()).collect();
    !addresses.is_empty() && addresses.iter().all(IpAddr::is_ipv6)
}

pub async fn set_up(installation: &Installation<'_>, sysctls: &[Sysctl]) -> Result<(), StepFailure> {
    installation.write_own(MODULES_FILE, &format!("{}\n", MODULES.join("\n")))?;
    let lines: String = sysctls.iter().map(|sysctl| format!("{} = {}\n", sysctl.key, sysctl.wanted)).collect();
    installation.write_own(SYSCTL_FILE, &lines)?;
    installation.run("loading kernel modules", LOAD_MODULES, &MODULES).await?;
    sysctls.iter().try_for_each(|sysctl| set(&sysctl.key, &sysctl.wanted))
}

/// The modules stay loaded, since something else may have come to use them.
pub fn restore(sysctls: &[Sysctl]) -> Result<(), StepFailure> {
    sysctls.iter().rev().try_for_each(|sysctl| set(&sysctl.key, &sysctl.earlier))
}

/// A host that is a container cannot set the limits, and a node works without them.
fn set(key: &str, value: &str) -> Result<(), StepFailure> {
    if LIMITS.iter().any(|(limit, _)| *limit == key) {
        sysctl::try_to_set(key, value);
        return Ok(());
    }
    sysctl::set(key, value)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_limit_is_raised_and_never_lowered() {
        let chosen = choose(&[], |key| key.starts_with("fs/").then(|| "10000".into()));
        let limits: Vec<_> =
            chosen[4..].iter().map(|sysctl| (&*sysctl.key, &*sysctl.wanted, &*sysctl.earlier)).collect();
        assert_eq!(limits, [("fs/inotify/max_user_watches", "524288", "10000")]);
    }

    #[test]
    fn ipv6_is_forwarded_only_where_it_is_needed_and_the_default_route_survives() {
        let ipv6_settings = |addresses: &[&str]| {
            let addresses = addresses.iter().map(|&address| address.into()).collect();
            let uplink = Interface { name: "eth0.7".into(), addresses, is_default: true, ..Interface::default() };
            let docker = Interface { addresses: vec!["172.17.0.1/16".into()], ..Interface::default() };
            let chosen = choose(&[uplink, docker], |key| key.contains("eth0.7").then(|| "1".into()));
            let ipv6 = chosen.iter().filter(|sysctl| sysctl.key.starts_with("net/ipv6/"));
            ipv6.map(|sysctl| format!("{}={}", sysctl.key, sysctl.wanted)).collect::<Vec<_>>()
        };
        assert!(ipv6_settings(&["192.0.2.1/24", "2001:db8::1/64"]).is_empty());
        assert_eq!(
            ipv6_settings(&["2001:db8::1/64", "fe80::1/64"]),
            ["net/ipv6/conf/eth0.7/accept_ra=2", "net/ipv6/conf/all/forwarding=1"]
        );
    }
}
