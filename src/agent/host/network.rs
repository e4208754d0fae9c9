//! The host's links, addresses and routes, by rtnetlink.

use std::io;
use std::net::IpAddr;

use futures::TryStreamExt;
use rtnetlink::Handle;
use rtnetlink::packet_route::AddressFamily;
use rtnetlink::packet_route::address::{AddressAttribute, AddressHeaderFlags, AddressMessage};
use rtnetlink::packet_route::link::{LinkAttribute, LinkFlags, LinkInfo, LinkMessage};
use rtnetlink::packet_route::route::{RouteAddress, RouteAttribute, RouteHeader, RouteMessage, RouteType};

/// Links that only Kubernetes and its network plugins make, by whole name and by prefix.
const CLUSTER_LINKS: [&str; 14] = [
    "cni0",
    "cbr0",
    "kube-bridge",
    "kube-dummy-if",
    "kube-ipvs0",
    "nodelocaldns",
    "vxlan.calico",
    "vxlan-v6.calico",
    "wireguard.cali",
    "wg-v6.cali",
    "weave",
    "vxlan-6784",
    "lxc_health",
    "egress.calico",
];
const CLUSTER_LINK_PREFIXES: [&str; 4] = ["flannel", "cilium_", "antrea-", "bpfin.cali"];

#[derive(Clone, Debug, Default)]
pub(super) struct Link {
    pub index: u32,
    pub name: String,
    /// Empty for a physical device.
    pub kind: String,
    pub mac: String,
    pub up: bool,
    pub loopback: bool,
    /// The bridge or bond that it is a port of.
    pub controller: Option<u32>,
}

#[derive(Clone, Debug)]
pub(super) struct Address {
    pub link: u32,
    pub ip: IpAddr,
    pub prefix: u8,
    /// Set by hand or by a program, and not leased by DHCP or derived from a router's advertisement.
    pub permanent: bool,
    /// An IPv6 privacy address, which changes every few hours.
    pub temporary: bool,
    pub message: AddressMessage,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Route {
    pub destination: Option<IpAddr>,
    pub prefix: u8,
    pub link: Option<u32>,
    pub metric: u32,
    pub message: RouteMessage,
}

#[derive(Default)]
pub(super) struct Network {
    pub links: Vec<Link>,
    pub addresses: Vec<Address>,
    /// Of the main table.
    pub routes: Vec<Route>,
}

/// The connection ends when its handle is dropped.
pub(super) fn connect() -> io::Result<Handle> {
    let (connection, handle, _) = rtnetlink::new_connection()?;
    tokio::spawn(connection);
    Ok(handle)
}

impl Network {
    pub async fn read() -> io::Result<Self> {
        Self::dump(&connect()?).await.map_err(|error| io::Error::other(format!("cannot list the network: {error}")))
    }

    async fn dump(handle: &Handle) -> Result<Self, rtnetlink::Error> {
        let links = handle.link().get().execute().map_ok(Link::from).try_collect().await?;
        let addresses: Vec<_> = handle.address().get().execute().map_ok(Address::parse).try_collect().await?;
        let mut routes = Vec::new();
        for family in [AddressFamily::Inet, AddressFamily::Inet6] {
            let mut request = RouteMessage::default();
            request.header.address_family = family;
            let mut dump = std::pin::pin!(handle.route().get(request).execute());
            while let Some(route) = dump.try_next().await? {
                // A kernel without IPv6 answers that request with every family.
                if route.header.address_family == family && route.header.table == RouteHeader::RT_TABLE_MAIN {
                    routes.push(Route::from(route));
                }
            }
        }
        Ok(Self { links, addresses: addresses.into_iter().flatten().collect(), routes })
    }

    /// Whether the link is the host's end of a pair whose other end is in a pod, or in any other container. Plugins name
    /// these as they like, and give them no address, or one with no subnet.
    pub fn is_container_link(&self, link: &Link) -> bool {
        let has_subnet =
            |address: &Address| address.link == link.index && !address.is_link_local() && !address.stands_alone();
        link.is_pair() && !self.addresses.iter().any(has_subnet)
    }

    /// The link of the best default route, IPv4 before IPv6.
    pub fn default_link(&self) -> Option<u32> {
        let usable = |route: &&Route| route.prefix == 0 && route.message.header.kind == RouteType::Unicast;
        let rank = |route: &&Route| (route.message.header.address_family != AddressFamily::Inet, route.metric);
        self.routes.iter().filter(usable).min_by_key(rank)?.link
    }
}

impl Link {
    pub fn is_cluster_link(&self) -> bool {
        CLUSTER_LINKS.contains(&self.name.as_str())
            || CLUSTER_LINK_PREFIXES.iter().any(|prefix| self.name.starts_with(prefix))
    }

    fn is_pair(&self) -> bool {
        matches!(self.kind.as_str(), "veth" | "netkit")
    }

    /// Whether Calico, Cilium or the CNI project's plugins could have made it. Only such a link is ever removed.
    pub fn is_named_as_pod_link(&self) -> bool {
        let is_hash = |rest: &str| rest.len() >= 8 && rest.bytes().all(|byte| byte.is_ascii_hexdigit());
        let hashed = ["cali", "lxc"].iter().filter_map(|prefix| self.name.strip_prefix(prefix)).any(is_hash);
        self.is_pair() && (hashed || self.name.starts_with("veth"))
    }
}

impl From<LinkMessage> for Link {
    fn from(message: LinkMessage) -> Self {
        let flags = message.header.flags;
        let (up, loopback) = (flags.contains(LinkFlags::Up), flags.contains(LinkFlags::Loopback));
        let mut link = Self { index: message.header.index, up, loopback, ..Self::default() };
        for attribute in message.attributes {
            match attribute {
                LinkAttribute::IfName(name) => link.name = name,
                LinkAttribute::Controller(index) => link.controller = Some(index),
                LinkAttribute::Address(bytes) if bytes.iter().any(|&byte| byte != 0) => {
                    link.mac = bytes.iter().map(|byte| format!("{byte:02x}")).collect::<Vec<_>>().join(":");
                }
                LinkAttribute::LinkInfo(infos) => {
                    let kind =
                        |info: &LinkInfo| if let LinkInfo::Kind(kind) = info { Some(kind.to_string()) } else { None };
                    link.kind = infos.iter().find_map(kind).unwrap_or_default();
                }
                _ => {}
            }
        }
        link
    }
}

impl Address {
    fn parse(message: AddressMessage) -> Option<Self> {
        let mut ip = None;
        for attribute in &message.attributes {
            match attribute {
                // On a point-to-point link, `Address` is the peer's.
                AddressAttribute::Local(local) => ip = Some(*local),
                AddressAttribute::Address(address) => ip = ip.or(Some(*address)),
                _ => {}
            }
        }
        let (ip, header) = (ip?, &message.header);
        Some(Self {
            link: header.index,
            ip,
            prefix: header.prefix_len,
            permanent: header.flags.contains(AddressHeaderFlags::Permanent),
            // IPv6 gives this meaning to IPv4's flag for a secondary address.
            temporary: ip.is_ipv6() && header.flags.contains(AddressHeaderFlags::Secondary),
            message,
        })
    }

    pub fn cidr(&self) -> String {
        format!("{}/{}", self.ip, self.prefix)
    }

    pub fn is_link_local(&self) -> bool {
        match self.ip {
            IpAddr::V4(ip) => ip.is_link_local(),
            IpAddr::V6(ip) => ip.is_unicast_link_local(),
        }
    }

    /// Whether it has no subnet, like a virtual IP.
    pub fn stands_alone(&self) -> bool {
        self.prefix == if self.ip.is_ipv4() { 32 } else { 128 }
    }
}

impl From<RouteMessage> for Route {
    fn from(message: RouteMessage) -> Self {
        let mut route = Self { prefix: message.header.destination_prefix_length, ..Self::default() };
        for attribute in &message.attributes {
            match attribute {
                RouteAttribute::Destination(RouteAddress::Inet(ip)) => route.destination = Some((*ip).into()),
                RouteAttribute::Destination(RouteAddress::Inet6(ip)) => route.destination = Some((*ip).into()),
                RouteAttribute::Oif(index) => route.link = Some(*index),
                RouteAttribute::MultiPath(hops) => route.link = hops.first().map(|hop| hop.interface_index),
                RouteAttribute::Priority(metric) => route.metric = *metric,
                _ => {}
            }
        }
        Self { message, ..route }
    }
}

#[cfg(test)]
impl Address {
    pub fn example(link: u32, ip: &str, prefix: u8) -> Self {
        let (ip, message) = (ip.parse().unwrap(), AddressMessage::default());
        Self { link, ip, prefix, permanent: true, temporary: false, message }
    }
}
