//! Keeps a cluster's own traffic away from the host's HTTP proxy.

use std::net::IpAddr;

use ipnet::IpNet;

use crate::api::host::Claim;

/// Go reads the first of each pair before the second, and curl the second before the first.
const PROXY_VARIABLES: [&str; 4] = ["HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy"];
pub const NO_PROXY_VARIABLES: [&str; 2] = ["NO_PROXY", "no_proxy"];
const DEFAULT_SERVICE_DOMAIN: &str = "cluster.local";

/// The destinations that are reached directly, as entries of `NO_PROXY`.
#[derive(Clone, Debug, Default)]
pub struct ProxyBypass(Vec<String>);

impl ProxyBypass {
    /// The host itself, the control-plane endpoint, the nodes on the host's subnets, pods and Services.
    pub fn new(claim: &Claim, hostname: &str, endpoint: &[IpAddr], subnets: &[IpNet]) -> Self {
        let domain = Some(claim.service_domain.as_str()).filter(|domain| !domain.is_empty());
        let domain = format!(".{}", domain.unwrap_or(DEFAULT_SERVICE_DOMAIN));
        let names = ["localhost", "127.0.0.1", "::1", hostname, &claim.endpoint, ".svc", &domain].map(String::from);
        let entries = (names.into_iter().chain(endpoint.iter().map(ToString::to_string)))
            .chain(subnets.iter().map(ToString::to_string))
            .chain(claim.cluster_cidrs.iter().cloned());
        let is_plain = |entry: &String| {
            !entry.is_empty() && entry.chars().all(|c| c.is_ascii_alphanumeric() || ".:/-_".contains(c))
        };
        Self(entries.filter(is_plain).collect())
    }

    pub fn entries(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(String::as_str)
    }

    /// The environment's own `NO_PROXY` with these entries added. `None` if it has no proxy, or bypasses it for all.
    pub fn no_proxy(&self, variable: impl Fn(&str) -> Option<String>) -> Option<String> {
        PROXY_VARIABLES.iter().find_map(|name| variable(name).filter(|proxy| !proxy.is_empty()))?;
        let own: Vec<_> = NO_PROXY_VARIABLES.iter().filter_map(|name| variable(name)).collect();
        (!self.0.is_empty() && !own.iter().any(|list| list.trim() == "*")).then(|| self.after(&own))
    }

    fn after(&self, lists: &[String]) -> String {
        let mut entries = Vec::new();
        for entry in lists.iter().chain(&self.0).flat_map(|list| list.split(',')).map(str::trim) {
            if !entry.is_empty() && !entries.contains(&entry) {
                entries.push(entry);
            }
        }
        entries.join(",")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_clusters_destinations_follow_the_operators_own() {
        let claim = Claim {
            endpoint: "api.example.org".into(),
            cluster_cidrs: vec!["10.244.0.0/16".into(), "not\na range".into()],
            ..Claim::default()
        };
        let bypass =
            ProxyBypass::new(&claim, "h", &["192.0.2.100".parse().unwrap()], &["192.0.2.0/24".parse().unwrap()]);
        let ours = "127.0.0.1,::1,h,api.example.org,.svc,.cluster.local,192.0.2.100,192.0.2.0/24,10.244.0.0/16";
        for (environment, expected) in [
            (&[("NO_PROXY", "a")][..], None),
            (&[("HTTPS_PROXY", "")], None),
            (&[("HTTPS_PROXY", "p"), ("no_proxy", "*")], None),
            (&[("http_proxy", "p")], Some(format!("localhost,{ours}"))),
            (
                &[("HTTPS_PROXY", "p"), ("NO_PROXY", "localhost, a,"), ("no_proxy", "b,a")],
                Some(format!("localhost,a,b,{ours}")),
            ),
        ] {
            let variable = |name: &str| environment.iter().find(|it| it.0 == name).map(|it| it.1.to_owned());
            assert_eq!(bypass.no_proxy(variable), expected, "{environment:?}");
        }
    }
}
