//! Which proxy a request goes through. It is Go's rule, so a variable means here what it means to kubectl, kubeadm and
//! containerd.

use std::{env, net::IpAddr};

use http::{Uri, uri::Authority};
use hyper_util::client::proxy::matcher::Matcher;
use reqwest::Url;

/// Names the setting. Its value may hold a password.
#[derive(Debug, thiserror::Error)]
#[error("{0} must be a proxy's URL, such as http://proxy.example.org:3128 or socks5://localhost:1080")]
pub struct Error(&'static str);

/// The values of the proxy variables. An empty one is not set.
#[derive(Clone, Default)]
pub struct Proxies {
    pub https: String,
    pub http: String,
    pub no_proxy: String,
}

fn variable(name: &str) -> String {
    let values = [name.to_owned(), name.to_lowercase()].map(|name| env::var(name).unwrap_or_default());
    values.into_iter().find(|value| !value.is_empty()).unwrap_or_default()
}

impl Proxies {
    pub fn from_env() -> Self {
        Self { https: variable("HTTPS_PROXY"), http: variable("HTTP_PROXY"), no_proxy: variable("NO_PROXY") }
    }

    /// Downloads also obey `ALL_PROXY`, as curl's do.
    pub fn or_all_proxy(mut self) -> Self {
        for unset in [&mut self.https, &mut self.http].into_iter().filter(|proxy| proxy.is_empty()) {
            *unset = variable("ALL_PROXY");
        }
        self
    }

    pub fn choose(&self, destination: &Uri) -> Result<Option<Uri>, Error> {
        let (name, proxy, usual_port) = match destination.scheme_str() {
            Some("https") => ("HTTPS_PROXY", &self.https, 443),
            _ => ("HTTP_PROXY", &self.http, 80),
        };
        let is_direct = proxy.is_empty() || self.exempts(destination, destination.port_u16().unwrap_or(usual_port));
        (!is_direct).then(|| parse(name, proxy)).transpose()
    }

    fn exempts(&self, destination: &Uri, port: u16) -> bool {
        let host = destination.host().unwrap_or_default();
        let is_loopback = unbracketed(host).parse().is_ok_and(|address: IpAddr| address.to_canonical().is_loopback());
        let entries = || self.no_proxy.split(',').map(str::trim);
        let plain = Vec::from_iter(entries().filter_map(|entry| plain_entry(entry, host, port))).join(",");
        host == "localhost"
            || is_loopback
            || entries().any(|entry| entry == "*")
            || Matcher::builder().all("proxy").no(plain).build().intercept(destination).is_none()
    }
}

/// An entry of `NO_PROXY` as [`Matcher`] reads it, unless Go would not apply it to this host and port.
///
/// Only Go takes `name:port` and `*.domain`, and to Go `.domain` does not cover the domain itself.
fn plain_entry(entry: &str, host: &str, port: u16) -> Option<String> {
    let entry = entry.strip_prefix('*').filter(|rest| rest.starts_with('.')).unwrap_or(entry);
    let name = match entry.parse::<Authority>().ok().filter(|it| it.port().is_some()) {
        Some(named) if named.port_u16() != Some(port) => return None,
        Some(named) => unbracketed(named.host()).to_owned(),
        None => entry.to_owned(),
    };
    (!name.eq_ignore_ascii_case(&format!(".{host}"))).then_some(name)
}

fn unbracketed(host: &str) -> &str {
    host.trim_matches(['[', ']'])
}

/// A proxy's URL with its scheme and its login. `setting` is where the value came from.
pub fn parse(setting: &'static str, value: &str) -> Result<Uri, Error> {
    let (scheme, rest) = value.trim().split_once("://").unwrap_or(("http", value.trim()));
    let url = match scheme.to_lowercase().as_str() {
        // Go always lets the proxy resolve names.
        "socks5" | "socks5h" => Url::parse(&format!("socks5h://{rest}")).ok().and_then(|mut url| {
            url.set_port(url.port().or(Some(1080))).ok()?;
            Some(url)
        }),
        "http" | "https" => Url::parse(&format!("{scheme}://{rest}")).ok(),
        _ => None,
    };
    url.and_then(|url| url.as_str().parse().ok()).ok_or(Error(setting))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::tests::properties::{damaged, seeded};

    #[test]
    fn no_proxy_is_read_as_go_reads_it() {
        for (no_proxy, destination, is_direct) in [
            ("", "example.org", false),
            ("", "localhost:6443", true),
            ("", "127.0.0.2", true),
            ("", "[::1]:6443", true),
            ("*", "192.0.2.1", true),
            (",a, ,example.org,", "API.example.org", true),
            ("example.org", "example.org", true),
            ("example.org", "myexample.org", false),
            (".example.org", "api.example.org", true),
            (".example.org", "example.org", false),
            ("*.example.org", "api.example.org", true),
            (".example.org:443", "api.example.org", true),
            ("example.org:6443", "example.org", false),
            ("192.0.2.0/24", "192.0.2.1:6443", true),
            ("192.0.2.1:6443", "192.0.2.1:6443", true),
            ("2001:db8::1", "[2001:db8::1]", true),
            ("2001:db8::/32", "[2001:db8::1]", true),
            ("[2001:db8::1]:6443", "[2001:db8::1]:6443", true),
            ("[2001:db8::1]:6443", "[2001:db8::1]", false),
        ] {
            let proxies = Proxies { https: "proxy:3128".into(), no_proxy: no_proxy.into(), ..Proxies::default() };
            let chosen = proxies.choose(&format!("https://{destination}").parse().unwrap()).unwrap();
            assert_eq!(chosen.is_none(), is_direct, "{destination} with NO_PROXY={no_proxy}");
        }
    }

    #[test]
    fn a_proxy_gets_its_scheme_and_port() {
        for (value, expected) in [
            ("proxy:3128", Some("http://proxy:3128/")),
            ("HTTP://me:p@ss@proxy ", Some("http://me:p%40ss@proxy/")),
            ("socks5://[::1]", Some("socks5h://[::1]:1080/")),
            ("ftp://proxy", None),
            ("http://", None),
        ] {
            assert_eq!(parse("HTTPS_PROXY", value).ok().map(|url| url.to_string()).as_deref(), expected, "{value}");
        }
    }

    proptest::proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_chosen_proxy_has_a_scheme_and_a_host(
            https in damaged(&["socks5://me:pw@proxy:1080", "proxy:3128"]),
            no_proxy in damaged(&["*.a.org:443,[::2]:1,10.0.0.0/8"]),
        ) {
            let proxies = Proxies { https, no_proxy, ..Proxies::default() };
            if let Ok(Some(url)) = proxies.choose(&Uri::from_static("https://example.org")) {
                proptest::prop_assert!(url.scheme().is_some() && url.host().is_some());
            }
        }
    }
}
