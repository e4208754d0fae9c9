//! Which of the host's interfaces and addresses a node uses.

use std::{cmp::Reverse, net::IpAddr};

use ipnet::IpNet;

use super::{Facts, Interface};

/// What the operator asked for.
#[derive(Clone, Debug, Default)]
pub struct NetworkChoice {
    /// At most one of each family.
    pub addresses: Vec<IpAddr>,
    pub interface: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeNetwork {
    /// Where the control plane's virtual IP belongs.
    pub interface: Option<String>,
    /// At most one of each family, the main one first.
    pub addresses: Vec<IpAddr>,
    /// The addresses that kubeadm and the kubelet must be told. Left alone, they follow the default route.
    pub pinned: Vec<IpAddr>,
    /// Why the host has no address for a node, or not the chosen one.
    pub fault: Option<String>,
}

impl NodeNetwork {
    /// `endpoint` has the control plane's addresses, once there is a claim.
    pub fn choose(facts: &Facts, choice: &NetworkChoice, endpoint: &[IpAddr]) -> Self {
        let facts = &facts.without_virtual_ip(choice, endpoint);
        let usable: Vec<_> = facts.interfaces.iter().filter(|link| link.up && link.has_address()).collect();
        let holding =
            |ip: &IpAddr| usable.iter().copied().find(|link| link.routable_addresses().any(|own| own.addr() == *ip));
        let named = usable.iter().copied().find(|link| Some(&link.name) == choice.interface.as_ref());
        let chosen = named.or(choice.addresses.first().and_then(holding));
        let default = facts.default_interface();
        // Of two interfaces on one subnet, the chosen one wins, then the default route's.
        let rank = |link: &Interface, prefix| (prefix, Some(link) == chosen, link.is_default);
        let beside_endpoint = usable.iter().filter_map(|link| Some((*link, link.beside(endpoint)?.prefix_len())));
        let beside_endpoint = beside_endpoint.max_by_key(|(link, prefix)| rank(link, *prefix)).map(|(link, _)| link);
        let only = if let [only] = usable[..] { Some(only) } else { None };

        // A default route may leave by a link that has only a link-local address. The host's own is then on its loopback.
        let default_with_address = default.filter(|link| link.has_address());
        let source = named.or(default_with_address).or(beside_endpoint).or(only.filter(|_| default.is_none()));
        let mut addresses = match (&choice.addresses[..], source) {
            ([], Some(link)) => link.own_addresses(endpoint),
            (given, _) => given.to_vec(),
        };
        let pinned = match () {
            () if !choice.addresses.is_empty() => addresses.clone(),
            () if named.is_none() && default_with_address.is_some_and(|link| !link.may_list_first(endpoint)) => {
                Vec::new()
            }
            // Two would make it a dual-stack node, which only the operator can ask for.
            () => {
                addresses.sort_by_key(|own| !endpoint.iter().any(|ip| ip.is_ipv4() == own.is_ipv4()));
                addresses.iter().copied().take(1).collect()
            }
        };
        let fault = if let Some(name) = choice.interface.as_ref().filter(|_| named.is_none()) {
            Some(format!(
                "interface {name} is missing, down or has no address. Fix that, or the agent's --node-interface"
            ))
        } else if let Some(ip) = choice.addresses.iter().find(|ip| holding(ip).is_none()) {
            Some(format!("no interface that is up has the address {ip}. Fix that, or the agent's --node-ip"))
        } else {
            (usable.is_empty() && default.is_none())
                .then(|| "no interface is up and has an address. Give the host one".into())
        };
        let interface = named.or(beside_endpoint).or(chosen).or(default).or(only).map(|link| link.name.clone());
        Self { interface, addresses, pinned, fault }
    }
}

impl Facts {
    /// These facts without the control plane's virtual IP, which moves between hosts and may have any prefix.
    pub fn without_virtual_ip(&self, choice: &NetworkChoice, endpoint: &[IpAddr]) -> Facts {
        let mut facts = self.clone();
        for (link, original) in facts.interfaces.iter_mut().zip(&self.interfaces) {
            let is_virtual =
                |ip| endpoint.contains(&ip) && !choice.addresses.contains(&ip) && self.is_guest(original, ip);
            link.addresses.retain(|cidr| !cidr.parse().is_ok_and(|address: IpNet| is_virtual(address.addr())));
        }
        facts
    }

    /// Whether the host has an address of its own beside `ip`. In a cluster of one host, the endpoint is that address.
    fn is_guest(&self, link: &Interface, ip: IpAddr) -> bool {
        let is_other = |own: &IpNet| own.addr() != ip && own.addr().is_ipv4() == ip.is_ipv4();
        // The kernel lists a link's oldest IPv4 address first, but its newest IPv6 one.
        let is_primary = ip.is_ipv4() && link.routable_addresses().next().is_some_and(|first| first.addr() == ip);
        let mut other_links = self.interfaces.iter().filter(|other| other.up && other.name != link.name);
        (!is_primary && link.routable_addresses().any(|own| is_other(&own)))
            || (!link.is_default && other_links.any(|other| other.beside(&[ip]).as_ref().is_some_and(is_other)))
    }
}

impl Interface {
    /// Whether the kubelet, which takes the first address of the default route's link, could take the virtual IP.
    fn may_list_first(&self, endpoint: &[IpAddr]) -> bool {
        let is_ipv6_only = self.routable_addresses().all(|own| own.addr().is_ipv6());
        is_ipv6_only && self.beside(endpoint).is_some()
    }

    /// Each address that others can reach, with the length of its prefix.
    pub(super) fn routable_addresses(&self) -> impl Iterator<Item = IpNet> {
        self.addresses.iter().filter_map(|cidr| cidr.parse().ok()).filter(|address: &IpNet| match address.addr() {
            IpAddr::V4(ip) => !ip.is_link_local(),
            IpAddr::V6(ip) => !ip.is_unicast_link_local(),
        })
    }

    fn has_address(&self) -> bool {
        self.routable_addresses().next().is_some()
    }

    /// Its address on the narrowest subnet that has the endpoint. An address with no subnet does not count.
    fn beside(&self, endpoint: &[IpAddr]) -> Option<IpNet> {
        let has_endpoint =
            |own: &IpNet| own.prefix_len() < own.max_prefix_len() && endpoint.iter().any(|ip| own.contains(ip));
        self.routable_addresses().filter(has_endpoint).min_by_key(|own| Reverse(own.prefix_len()))
    }

    /// The first of each family. On an interface with several subnets and no default route, the endpoint's decides.
    fn own_addresses(&self, endpoint: &[IpAddr]) -> Vec<IpAddr> {
        let beside = self.beside(endpoint).filter(|_| !self.is_default);
        let addresses = || beside.into_iter().chain(self.routable_addresses()).map(|address| address.addr());
        [true, false].into_iter().filter_map(|ipv4| addresses().find(|ip| ip.is_ipv4() == ipv4)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each interface as `name address...`, with `*` for that of the default route.
    fn host(links: &[&str]) -> Facts {
        let interface = |link: &&str| {
            let mut words = link.trim_start_matches('*').split(' ').map(String::from);
            let (name, is_default) = (words.next().unwrap(), link.starts_with('*'));
            Interface { name, addresses: words.collect(), up: true, is_default, ..Interface::default() }
        };
        Facts { interfaces: links.iter().map(interface).collect(), ..Facts::default() }
    }

    fn choose(links: &[&str], flag: &str, endpoint: &str) -> NodeNetwork {
        let addresses: Vec<_> = flag.split(',').filter_map(|ip| ip.parse().ok()).collect();
        let interface = Some(flag.to_owned()).filter(|name| !name.is_empty() && addresses.is_empty());
        NodeNetwork::choose(&host(links), &NetworkChoice { addresses, interface }, &[endpoint.parse().unwrap()])
    }

    const TWO_NICS: &[&str] = &["*eno1 192.0.2.7/24", "eno2 10.0.0.7/24 fd00::7/64 fe80::7/64"];
    const VLANS_ON_A_BOND: &[&str] =
        &["bond0 fe80::1/64", "*bond0.10 192.0.2.7/24", "bond0.20 10.0.0.7/16", "bond0.30 10.0.3.7/24", "eno1", "eno2"];
    const IPV6_ONLY: &[&str] = &["*eth0 2001:db8::7/64 fe80::7/64", "eth1 fd00::7/64"];
    const NO_DEFAULT_ROUTE: &[&str] = &["docker0 172.17.0.1/16", "eth0 10.1.0.7/24 10.0.0.7/24 fd00::7/64"];

    #[test]
    fn interface_and_address_follow_the_flags_then_the_endpoint_then_the_default_route() {
        for (links, flag, endpoint, expected) in [
            (TWO_NICS, "", "10.0.0.100", "eno2 [192.0.2.7] []"),
            (TWO_NICS, "", "203.0.113.1", "eno1 [192.0.2.7] []"),
            (TWO_NICS, "eno2", "192.0.2.100", "eno2 [10.0.0.7, fd00::7] [10.0.0.7]"),
            (TWO_NICS, "eno2", "fd00::100", "eno2 [fd00::7, 10.0.0.7] [fd00::7]"),
            (TWO_NICS, "10.0.0.7", "203.0.113.1", "eno2 [10.0.0.7] [10.0.0.7]"),
            (TWO_NICS, "fd00::7,10.0.0.7", "192.0.2.100", "eno1 [fd00::7, 10.0.0.7] [fd00::7, 10.0.0.7]"),
            (VLANS_ON_A_BOND, "", "10.0.0.100", "bond0.20 [192.0.2.7] []"),
            (VLANS_ON_A_BOND, "", "10.0.3.100", "bond0.30 [192.0.2.7] []"),
            (IPV6_ONLY, "", "fd00::100", "eth1 [2001:db8::7] []"),
            (IPV6_ONLY, "", "10.0.0.100", "eth0 [2001:db8::7] []"),
            (NO_DEFAULT_ROUTE, "", "10.0.0.100", "eth0 [10.0.0.7, fd00::7] [10.0.0.7]"),
            (NO_DEFAULT_ROUTE, "", "203.0.113.1", " [] []"),
            (&["eth0 10.0.0.7/24"], "", "203.0.113.1", "eth0 [10.0.0.7] [10.0.0.7]"),
            (&["*eth0 10.0.0.7/24", "eth1 10.0.0.8/24 10.0.0.100/32"], "", "10.0.0.100", "eth0 [10.0.0.7] []"),
            // The virtual IP, with the subnet's prefix or another, before or after the host's own address.
            (&["*eth0 fd00::61/64 fd00::2/64"], "", "fd00::61", "eth0 [fd00::2] [fd00::2]"),
            (&["*eth0 fd00::2/64"], "", "fd00::61", "eth0 [fd00::2] [fd00::2]"),
            (&["*eth0 192.0.2.7/24 fd00::61/64 2001:db8::7/64"], "", "fd00::61", "eth0 [192.0.2.7, 2001:db8::7] []"),
            (&["*eno1 192.0.2.7/24", "eno2 fd00::61/64 fd00::2/64"], "eno2", "fd00::61", "eno2 [fd00::2] [fd00::2]"),
            (&["eth0 10.0.0.7/24 10.0.0.100/25"], "", "10.0.0.100", "eth0 [10.0.0.7] [10.0.0.7]"),
            (&["eth0 10.0.0.7/24", "vip0 10.0.0.100/25"], "", "10.0.0.100", "eth0 [10.0.0.7] [10.0.0.7]"),
            // The endpoint is the host's own address.
            (&["*eth0 10.0.0.7/24 10.0.0.8/24"], "", "10.0.0.7", "eth0 [10.0.0.7] []"),
            (&["*eth0 fd00::2/64 fe80::2/64"], "", "fd00::2", "eth0 [fd00::2] [fd00::2]"),
            (&["*eth0 fd00::3/64 fd00::2/64"], "fd00::2", "fd00::2", "eth0 [fd00::2] [fd00::2]"),
            (&["*eth0 fe80::7/64", "docker0 172.17.0.1/16"], "", "10.9.0.1", "eth0 [] []"),
        ] {
            let NodeNetwork { interface, addresses, pinned, fault } = choose(links, flag, endpoint);
            let found = format!("{} {addresses:?} {pinned:?}", interface.unwrap_or_default());
            assert_eq!((found.as_str(), fault), (expected, None), "{links:?} {flag} {endpoint}");
        }
    }

    #[test]
    fn a_choice_that_the_host_lacks_is_a_fault() {
        for (links, flag, fault) in [
            (TWO_NICS, "eno3", "--node-interface"),
            (VLANS_ON_A_BOND, "bond0", "--node-interface"),
            (TWO_NICS, "10.0.0.7,fd00::8", "fd00::8"),
            (&["eth0 169.254.0.7/16"], "", "no interface is up"),
        ] {
            assert!(choose(links, flag, "10.0.0.100").fault.unwrap().contains(fault), "{flag}");
        }
    }
}
