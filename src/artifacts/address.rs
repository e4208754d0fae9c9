//! URLs and registry names.

use http::Uri;
use reqwest::Url;

/// `text` without a closing slash, if it is a plain http or https URL. The reason does not quote it: it may hold a login.
pub fn base_url(text: &str) -> Result<String, &'static str> {
    if text.contains('@') {
        return Err("it must hold no login; give that in a Secret");
    }
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-._~:/%[]+".contains(&byte);
    let is_web = text.starts_with("http://") || text.starts_with("https://");
    let has_host = || text.parse::<Uri>().is_ok_and(|url| url.authority().is_some_and(|host| is_host(host.as_str())));
    if is_web && text.bytes().all(is_plain) && has_host() {
        Ok(text.trim_end_matches('/').into())
    } else {
        Err("it must be an http:// or https:// URL with no query")
    }
}

/// A host's name or address, with an optional port.
pub fn is_host(text: &str) -> bool {
    let (host, port) = text.rsplit_once(':').filter(|_| !text.ends_with(']')).unwrap_or((text, "0"));
    let is_name = host.starts_with(|c: char| c.is_ascii_alphanumeric())
        && host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte));
    let ipv6 = host.strip_prefix('[').and_then(|host| host.strip_suffix(']'));
    port.parse::<u16>().is_ok() && (is_name || ipv6.is_some_and(|ip| ip.parse::<std::net::Ipv6Addr>().is_ok()))
}

/// The host and port of a URL or an image's name, with one name for all of Docker Hub's.
pub fn host_of(text: &str) -> &str {
    match text.split_once("://").map_or(text, |(_, rest)| rest).split('/').next().unwrap_or_default() {
        "docker.io" | "index.docker.io" => "registry-1.docker.io",
        host => host,
    }
}

pub fn is_image(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '[')
        && !text.contains("//")
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._:/@[]".contains(&byte))
}

/// An OCI repository's server as a URL, and its path there. As with images, no host means Docker Hub.
pub fn split_repository(repository: &str) -> (String, &str) {
    let (scheme, name) = repository.split_once("://").unwrap_or(("https", repository));
    let (first, path) = name.split_once('/').unwrap_or((name, ""));
    let has_host = repository.contains("://") || first.contains(['.', ':']) || first == "localhost";
    let (host, path) = if has_host { (first, path) } else { ("docker.io", name) };
    (format!("{scheme}://{}", host_of(host)), path)
}

/// Where a redirect from `from` leads. `None` if that is nowhere, or from https to something less.
pub fn redirect(from: &Url, location: &str) -> Option<Url> {
    from.join(location).ok().filter(|target| [from.scheme(), "https"].contains(&target.scheme()))
}

/// The scheme, host and port: all that may be shown of a URL that a server gave, and all that a login is meant for.
pub fn origin(url: &Url) -> String {
    let port = url.port_or_known_default().unwrap_or_default();
    format!("{}://{}:{port}", url.scheme(), url.host_str().unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn redirects_are_resolved_and_never_leave_tls() {
        let from = "https://a.example/x/y?q=1".parse().unwrap();
        let target = |location| redirect(&from, location).map(|url| url.to_string());
        assert_eq!(target("z").unwrap(), "https://a.example/x/z");
        assert_eq!(target("/z?s=1").unwrap(), "https://a.example/z?s=1");
        assert_eq!(target("//b.example/z").unwrap(), "https://b.example/z");
        assert_eq!(target("http://a.example/z"), None);
    }

    #[test]
    fn repositories_are_named_as_images_are() {
        for (repository, server, path) in [
            ("harbor.example:8443/a/b", "https://harbor.example:8443", "a/b"),
            ("http://registry/a", "http://registry", "a"),
            ("localhost:5000", "https://localhost:5000", ""),
            ("team", "https://registry-1.docker.io", "team"),
            ("docker.io/team", "https://registry-1.docker.io", "team"),
        ] {
            assert_eq!(split_repository(repository), (server.into(), path));
        }
    }
}
