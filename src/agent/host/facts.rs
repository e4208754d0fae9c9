//! What the agent reports about its host.

use std::fs;
use std::path::Path;

use ipnet::IpNet;

use super::network::{Link, Network};

/// What could not be read is empty or zero.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Facts {
    /// `PRETTY_NAME` of os-release.
    pub os_image: String,
    /// `ID`, `VERSION_ID` and `VERSION_CODENAME` of os-release.
    pub os_id: String,
    pub os_version: String,
    pub os_codename: String,
    /// As Go and Kubernetes name it, such as `amd64`.
    pub architecture: String,
    /// As `uname -m` names it, such as `x86_64`.
    pub machine: String,
    pub kernel_version: String,
    pub machine_id: Option<String>,
    pub cpus: u64,
    pub memory_bytes: u64,
    /// The size of the file system that holds the kubelet's directory.
    pub ephemeral_storage_bytes: u64,
    /// By name, without the loopback and the links of pods and network plugins.
    pub interfaces: Vec<Interface>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Interface {
    pub name: String,
    pub mac: String,
    /// In CIDR form: IPv4 before IPv6, and within each the host's own address before virtual and link-local ones.
    pub addresses: Vec<String>,
    pub up: bool,
    /// Whether the best default route leaves by it.
    pub is_default: bool,
}

impl Facts {
    pub async fn gather() -> Facts {
        let read = |path| fs::read(path).ok().map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        let os_release = read("/etc/os-release").or_else(|| read("/usr/lib/os-release")).unwrap_or_default();
        let os = |key| os_release_value(&os_release, key).unwrap_or_default();
        let (machine, kernel_version) = nix::sys::utsname::uname()
            .map(|names| {
                (names.machine().to_string_lossy().into_owned(), names.release().to_string_lossy().into_owned())
            })
            .unwrap_or_default();
        let network = Network::read().await.unwrap_or_else(|error| {
            tracing::warn!(%error, "reporting no interfaces");
            Network::default()
        });
        // Not the agent's own share of them, which a unit file may limit.
        let cpus = nix::unistd::sysconf(nix::unistd::SysconfVar::_NPROCESSORS_ONLN).ok().flatten();
        let storage = Path::new("/var/lib/kubelet").ancestors().find_map(|path| rustix::fs::statvfs(path).ok());
        Facts {
            os_image: os_release_value(&os_release, "PRETTY_NAME").unwrap_or_else(|| "Linux".to_owned()),
            os_id: os("ID"),
            os_version: os("VERSION_ID"),
            os_codename: os("VERSION_CODENAME"),
            architecture: go_architecture(&machine).to_owned(),
            machine,
            kernel_version,
            machine_id: read("/etc/machine-id").map(|id| id.trim().to_owned()).filter(|id| id.len() == 32),
            cpus: cpus.and_then(|count| u64::try_from(count).ok()).unwrap_or(0),
            memory_bytes: nix::sys::sysinfo::sysinfo().map_or(0, |info| info.ram_total()),
            ephemeral_storage_bytes: storage.map_or(0, |size| size.f_blocks.saturating_mul(size.f_frsize)),
            interfaces: interfaces(&network),
        }
    }

    /// The subnets that the host is on, without the link-local ones.
    pub fn subnets(&self) -> Vec<IpNet> {
        let addresses = self.interfaces.iter().filter(|interface| interface.up).flat_map(Interface::routable_addresses);
        addresses.map(|address| address.trunc()).collect()
    }

    pub fn default_interface(&self) -> Option<&Interface> {
        self.interfaces.iter().find(|interface| interface.is_default)
    }
}

fn interfaces(network: &Network) -> Vec<Interface> {
    let default = network.default_link();
    let describe = |link: &Link| {
        let mut addresses: Vec<_> =
            network.addresses.iter().filter(|address| address.link == link.index && !address.temporary).collect();
        // The sort is stable, so the kernel's primary address stays ahead of its secondaries.
        addresses.sort_by_key(|address| (address.ip.is_ipv6(), address.is_link_local(), address.stands_alone()));
        Interface {
            name: link.name.clone(),
            mac: link.mac.clone(),
            addresses: addresses.iter().map(|address| address.cidr()).collect(),
            up: link.up,
            is_default: Some(link.index) == default,
        }
    };
    let is_the_hosts = |link: &&Link| {
        Some(link.index) == default || !(link.loopback || network.is_container_link(link) || link.is_cluster_link())
    };
    let mut interfaces: Vec<_> = network.links.iter().filter(is_the_hosts).map(describe).collect();
    interfaces.sort_by(|a, b| a.name.cmp(&b.name));
    interfaces
}

fn os_release_value(text: &str, key: &str) -> Option<String> {
    let assignments = text.trim_start_matches('\u{feff}').lines().filter_map(|line| line.split_once('='));
    let value = assignments.rev().find(|(name, _)| name.trim().eq_ignore_ascii_case(key))?.1.trim();
    let quote = value.chars().next().filter(|first| matches!(first, '"' | '\''));
    let mut rest = value.chars().skip(quote.iter().count());
    let mut unquoted = String::new();
    while let Some(next) = rest.next().filter(|&next| Some(next) != quote) {
        unquoted.extend(if next == '\\' && quote != Some('\'') { rest.next() } else { Some(next) });
    }
    unquoted.retain(|c| !c.is_control());
    Some(unquoted).filter(|value| !value.is_empty())
}

fn go_architecture(machine: &str) -> &str {
    match machine {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        "i386" | "i486" | "i586" | "i686" => "386",
        "loongarch64" => "loong64",
        arm if arm.starts_with("armv") => "arm",
        same => same,
    }
}

#[cfg(test)]
mod tests {
    use rtnetlink::packet_route::AddressFamily;
    use rtnetlink::packet_route::route::RouteType;

    use super::super::network::{Address, Route};
    use super::*;
    use crate::api::tests::properties::{damaged, seeded};

    #[test]
    fn os_release_is_read_as_people_save_it() {
        for (text, name) in [
            ("\u{feff}PRETTY_NAME=\"Debian 12\"\r\nID=debian\r\n", Some("Debian 12")),
            ("#PRETTY_NAME=no\n pretty_name = 'Ours \\ 1' # note", Some("Ours \\ 1")),
            ("PRETTY_NAME=old\nPRETTY_NAME=\"A \\\"B\\\"\"", Some("A \"B\"")),
            ("PRETTY_NAME=\n", None),
        ] {
            assert_eq!(os_release_value(text, "PRETTY_NAME").as_deref(), name);
        }
    }

    #[test]
    fn interfaces_leave_out_what_comes_and_goes() {
        let links =
            [("eth1", ""), ("eth0", "veth"), ("veth12ab", "veth"), ("cni0", "bridge"), ("coredns--5d2e41", "veth")];
        let links = links.iter().zip(1..).map(|(&(name, kind), index)| Link {
            index,
            name: name.into(),
            kind: kind.into(),
            ..Link::default()
        });
        let addresses = [("fe80::1", 64), ("fd00::2", 64), ("10.0.0.100", 32), ("10.0.0.2", 24)]
            .map(|(ip, prefix)| Address::example(2, ip, prefix));
        let mut network = Network { links: links.collect(), addresses: addresses.into(), routes: Vec::new() };
        let found = interfaces(&network);
        assert_eq!(
            found.iter().map(|i| (i.name.as_str(), i.is_default)).collect::<Vec<_>>(),
            [("eth0", false), ("eth1", false)]
        );
        assert_eq!(found[0].addresses, ["10.0.0.2/24", "10.0.0.100/32", "fd00::2/64", "fe80::1/64"]);

        for (family, metric, link) in
            [(AddressFamily::Inet6, 1, 1), (AddressFamily::Inet, 200, 1), (AddressFamily::Inet, 100, 2)]
        {
            let mut route = Route { link: Some(link), metric, ..Route::default() };
            (route.message.header.address_family, route.message.header.kind) = (family, RouteType::Unicast);
            network.routes.push(route);
        }
        assert_eq!(interfaces(&network).iter().map(|i| i.is_default).collect::<Vec<_>>(), [true, false]);
    }

    #[tokio::test]
    async fn this_machine_has_facts() {
        let facts = Facts::gather().await;
        assert!(facts.cpus > 0 && facts.memory_bytes > 0 && facts.ephemeral_storage_bytes > 0, "{facts:?}");
        assert_eq!(facts.kernel_version, fs::read_to_string("/proc/sys/kernel/osrelease").unwrap().trim());
        assert!(Network::read().await.unwrap().links.iter().any(|link| link.loopback));
    }

    proptest::proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn an_os_release_value_is_one_plain_line(text in damaged(&["ID=debian\nPRETTY_NAME=\"Debian \\\"12\\\"\"\n"])) {
            let value = os_release_value(&text, "PRETTY_NAME");
            proptest::prop_assert!(value.is_none_or(|value| !value.is_empty() && !value.contains(char::is_control)));
        }
    }
}
