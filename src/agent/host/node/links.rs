//! Removes the cluster's links, routes and virtual IP. What is not known to be the cluster's stays.

use std::io;
use std::net::IpAddr;
use std::time::Duration;

use nix::errno::Errno;
use rtnetlink::packet_route::route::RouteType;

use super::PreClaimState;
use super::cni::Plugins;
use super::pre_claim::RouteKey;
use crate::agent::host::network::{self, Address, Link, Network, Route};

const RESOLVE_TIMEOUT: Duration = Duration::from_secs(10);
/// The kernel's own IP-in-IP link, which Calico borrows and nobody can delete.
const SHARED_TUNNEL: &str = "tunl0";

/// The numbers by which programs sign their routes.
const BIRD: u8 = 12;
const KUBE_ROUTER: u8 = 17;
const CALICO: u8 = 80;

struct Host<'a> {
    network: &'a Network,
    pre_claim: Option<&'a PreClaimState>,
    plugins: &'a Plugins,
}

/// The addresses of the control-plane endpoint.
pub async fn resolve(endpoint: Option<&str>) -> Vec<IpAddr> {
    let Some(host) = endpoint.map(|host| host.trim_matches(['[', ']'])).filter(|host| !host.is_empty()) else {
        return Vec::new();
    };
    if let Ok(Ok(addresses)) = tokio::time::timeout(RESOLVE_TIMEOUT, tokio::net::lookup_host((host, 0))).await {
        return addresses.map(|address| address.ip()).collect();
    }
    tracing::warn!(host, "the control-plane endpoint does not resolve, so its subnet and its virtual IP are unknown");
    Vec::new()
}

pub(super) async fn clean(pre_claim: Option<&PreClaimState>, plugins: &Plugins, endpoint: &[IpAddr]) -> io::Result<()> {
    let (network, handle) = (Network::read().await?, network::connect()?);
    let host = Host { network: &network, pre_claim, plugins };
    for route in network.routes.iter().filter(|route| host.is_leftover_route(route)) {
        let destination = route.destination.map(|ip| ip.to_string()).unwrap_or_default();
        let result = handle.route().del(route.message.clone()).execute().await;
        removed(&format!("the route to {destination}/{}", route.prefix), result)?;
    }
    for address in network.addresses.iter().filter(|address| host.is_leftover_address(address, endpoint)) {
        let result = handle.address().del(address.message.clone()).execute().await;
        removed(&format!("the address {}", address.cidr()), result)?;
    }
    // Ports before their bridge: without it, a second try could not tell whose they are.
    let mut links: Vec<_> = network.links.iter().filter(|link| host.is_leftover_link(link)).collect();
    links.sort_by_key(|link| link.controller.is_none());
    for link in links {
        removed(&format!("the link {}", link.name), handle.link().del(link.index).execute().await)?;
    }
    Ok(())
}

fn removed(what: &str, result: Result<(), rtnetlink::Error>) -> io::Result<()> {
    let gone_already = [Errno::ENODEV, Errno::ESRCH, Errno::ENOENT, Errno::EADDRNOTAVAIL];
    match result {
        Ok(()) => tracing::info!("removed {what}"),
        Err(rtnetlink::Error::NetlinkError(error))
            if gone_already.contains(&Errno::from_raw(error.raw_code().abs())) => {}
        Err(error) => return Err(io::Error::other(format!("cannot remove {what}: {error}; remove it by hand"))),
    }
    Ok(())
}

impl Host<'_> {
    fn link(&self, index: Option<u32>) -> Option<&Link> {
        self.network.links.iter().find(|link| Some(link.index) == index)
    }

    fn is_leftover_link(&self, link: &Link) -> bool {
        let was_there = self.pre_claim.is_some_and(|pre_claim| pre_claim.links.contains(&link.name));
        if was_there || link.kind.is_empty() || self.network.default_link() == Some(link.index) {
            return false;
        }
        if link.is_named_as_pod_link() {
            // Every container engine calls its links veth*; only the bridge tells them apart.
            let bridge = self.link(link.controller).filter(|bridge| !bridge.is_named_as_pod_link());
            return !link.name.starts_with("veth") || bridge.is_some_and(|bridge| self.is_leftover_link(bridge));
        }
        if link.kind == "bridge" {
            // A bridge with a real port carries more than pods.
            let mut ports = self.network.links.iter().filter(|port| port.controller == Some(link.index));
            let is_the_clusters = link.is_cluster_link() || self.plugins.bridges.contains(&link.name);
            return is_the_clusters && ports.all(|port| port.kind == "veth" || port.is_cluster_link());
        }
        link.is_cluster_link()
    }

    fn is_leftover_address(&self, address: &Address, endpoint: &[IpAddr]) -> bool {
        let was_there =
            |address: &Address| self.pre_claim.is_some_and(|pre_claim| pre_claim.addresses.contains(&address.ip));
        let Some(link) = self.link(Some(address.link)) else { return false };
        if was_there(address) || !address.permanent || address.ip.is_loopback() {
            return false;
        }
        if link.name == SHARED_TUNNEL && self.plugins.types.contains("calico") {
            return true;
        }
        // A virtual IP is an addition to the host's own address, which must remain.
        let on_link = |other: &&Address| other.link == address.link && other.ip.is_ipv4() == address.ip.is_ipv4();
        let mut neighbours = self.network.addresses.iter().filter(on_link).filter(|other| !other.is_link_local());
        endpoint.contains(&address.ip)
            && match self.pre_claim {
                Some(_) => {
                    neighbours.any(|other| other.ip != address.ip && (address.stands_alone() || was_there(other)))
                }
                None => address.stands_alone() && !link.loopback && neighbours.any(|other| !other.stands_alone()),
            }
    }

    fn is_leftover_route(&self, route: &Route) -> bool {
        let key = RouteKey::from(route);
        let Some(destination) = route.destination.filter(|_| route.prefix > 0) else { return false };
        if self.pre_claim.is_some_and(|pre_claim| pre_claim.routes.contains(&key)) {
            return false;
        }
        let uses = |plugin| self.plugins.types.contains(plugin);
        let tunnelled = self.link(route.link).is_some_and(|link| link.name == SHARED_TUNNEL);
        // The operator may run BIRD too.
        let bird_is_new =
            self.pre_claim.is_some_and(|pre_claim| pre_claim.routes.iter().all(|route| route.protocol != BIRD));
        match key.protocol {
            CALICO => uses("calico"),
            BIRD => uses("calico") && (bird_is_new || tunnelled || route.message.header.kind == RouteType::BlackHole),
            KUBE_ROUTER => self.plugins.bridges.contains("kube-bridge"),
            _ => self
                .plugins
                .pod_networks
                .iter()
                .any(|&(ip, prefix)| route.prefix >= prefix && contains(ip, prefix, destination)),
        }
    }
}

fn contains(network: IpAddr, prefix: u8, ip: IpAddr) -> bool {
    let common_bits = match (network, ip) {
        (IpAddr::V4(a), IpAddr::V4(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
        (IpAddr::V6(a), IpAddr::V6(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
        _ => return false,
    };
    common_bits >= u32::from(prefix)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn network(links: &[(&str, &str, Option<u32>)]) -> Network {
        let link = |(&(name, kind, controller), index): (&(&str, &str, _), _)| Link {
            index,
            name: name.into(),
            kind: kind.into(),
            controller,
            ..Link::default()
        };
        Network { links: links.iter().zip(0..).map(link).collect(), ..Network::default() }
    }

    #[test]
    fn only_the_clusters_new_links_go() {
        let network = network(&[
            ("cni0", "bridge", None),
            ("pods0", "bridge", None),
            ("br0", "bridge", None),
            ("docker0", "bridge", None),
            ("veth1", "veth", Some(0)),
            ("veth2", "veth", Some(3)),
            ("eth1", "", Some(2)),
            ("cali0123456789a", "veth", None),
            ("california", "veth", None),
            ("flannel.1", "vxlan", None),
            ("flannel.7", "vxlan", None),
            ("lxcbr0", "bridge", None),
            ("wg0", "wireguard", None),
        ]);
        let mut pre_claim = PreClaimState::default();
        pre_claim.links.insert("flannel.7".into());
        let plugins = Plugins { bridges: ["pods0", "br0"].map(String::from).into(), ..Plugins::default() };
        let host = Host { network: &network, pre_claim: Some(&pre_claim), plugins: &plugins };
        let gone: Vec<_> =
            network.links.iter().filter(|link| host.is_leftover_link(link)).map(|link| &link.name).collect();
        assert_eq!(gone, ["cni0", "pods0", "veth1", "cali0123456789a", "flannel.1"]);
    }

    #[test]
    fn the_virtual_ip_goes_and_the_hosts_own_address_stays() {
        const OWN: &str = "192.0.2.7";
        const ENDPOINT: &str = "192.0.2.100";
        for (addresses, earlier, goes) in [
            (&[(OWN, 24), (ENDPOINT, 32)][..], Some(OWN), true),
            (&[(OWN, 24), (ENDPOINT, 24)], Some(OWN), true),
            (&[(OWN, 24), (ENDPOINT, 32)], None, true),
            (&[(OWN, 24), (ENDPOINT, 32)], Some(ENDPOINT), false),
            (&[(OWN, 24), (ENDPOINT, 24)], None, false),
            // Renumbered since the claim.
            (&[(ENDPOINT, 24)], Some(OWN), false),
            (&[(ENDPOINT, 32), ("2001:db8::7", 64), ("169.254.0.7", 16)], Some(OWN), false),
            (&[(ENDPOINT, 32), (OWN, 32)], None, false),
        ] {
            let mut network = network(&[("eth0", "", None)]);
            network.addresses = addresses.iter().map(|&(ip, prefix)| Address::example(0, ip, prefix)).collect();
            let mut pre_claim = PreClaimState::default();
            pre_claim.addresses.extend(earlier.map(|ip| ip.parse::<IpAddr>().unwrap()));
            let host =
                Host { network: &network, pre_claim: earlier.and(Some(&pre_claim)), plugins: &Plugins::default() };
            let endpoint = [ENDPOINT.parse().unwrap()];
            let gone = network.addresses.iter().filter(|address| host.is_leftover_address(address, &endpoint));
            assert_eq!(
                gone.map(|address| address.ip).collect::<Vec<_>>(),
                endpoint[..goes.into()],
                "{addresses:?} {earlier:?}"
            );
        }
    }

    #[test]
    fn only_the_plugins_routes_go() {
        let route = |ip: &str, prefix, protocol: u8| {
            let mut route = Route { destination: ip.parse().ok(), prefix, ..Route::default() };
            route.message.header.protocol = protocol.into();
            route
        };
        let plugins = Plugins {
            types: ["calico".to_owned()].into(),
            pod_networks: vec![("10.244.0.0".parse().unwrap(), 16)],
            ..Plugins::default()
        };
        for (earlier, now, goes) in [
            (None, route("10.244.2.0", 24, 3), true),
            (None, route("10.245.2.0", 24, 3), false),
            (None, route("10.244.0.0", 14, 3), false),
            (Some(route("10.244.2.0", 24, 3)), route("10.244.2.0", 24, 3), false),
            (None, route("192.168.1.0", 26, BIRD), true),
            (None, route("", 0, BIRD), false),
            (Some(route("172.16.0.0", 16, BIRD)), route("172.17.0.0", 16, BIRD), false),
        ] {
            let mut pre_claim = PreClaimState::default();
            pre_claim.routes.extend(earlier.iter().map(RouteKey::from));
            let host = Host { network: &Network::default(), pre_claim: Some(&pre_claim), plugins: &plugins };
            assert_eq!(host.is_leftover_route(&now), goes, "{now:?}");
        }
    }
}
