//! Gives containerd the plan's registry mirrors, CAs and logins.

use std::path::{Path, PathBuf};

use toml_edit::{Array, Key, Value};

use super::config::{Config, Settings, join};
use crate::{
    agent::install::HEADER,
    artifacts::{Endpoint, Registry},
};

const HOSTS_DIR: &str = "/etc/containerd/certs.d";

/// Edits the config's registry `section`, and returns the files to write beside it.
pub fn configure(config: &mut Config, section: &[&str], settings: &Settings) -> Result<Vec<(PathBuf, String)>, String> {
    let key = join(section, &["config_path"]);
    let configured = config.string(&key).and_then(|directories| directories.split(':').next()).map(PathBuf::from);
    // containerd refuses config_path beside these older settings, so a config that has them gets more of the same.
    let has_tls = |host: &String| config.get(&join(section, &["configs", host, "tls"])).is_some();
    let is_inline = configured.is_none()
        && (!config.keys(&join(section, &["mirrors"])).is_empty()
            || config.keys(&join(section, &["configs"])).iter().any(has_tls));
    if configured.is_none() && !is_inline && (settings.is_ours || !settings.registries.is_empty()) {
        config.set(&key, HOSTS_DIR)?;
    }

    let mut files = Vec::new();
    for registry in settings.registries {
        let directory = configured.as_deref().unwrap_or(Path::new(HOSTS_DIR)).join(&registry.name);
        for (index, endpoint) in endpoints(registry).enumerate() {
            let host = host(registry, endpoint);
            if let Some(ca) = &endpoint.access.ca {
                files.push((ca_file(&directory, index), ca.clone()));
                if is_inline {
                    let path = ca_file(&directory, index).display().to_string();
                    config.set(&join(section, &["configs", host, "tls", "ca_file"]), path)?;
                }
            }
            if let Some(login) = &endpoint.access.login {
                config.set(&join(section, &["configs", host, "auth", "username"]), &login.username)?;
                config.set(&join(section, &["configs", host, "auth", "password"]), &login.password)?;
            }
        }
        let urls: Array = endpoints(registry).map(|endpoint| &endpoint.url).filter(|url| !url.is_empty()).collect();
        if !is_inline {
            files.push((directory.join("hosts.toml"), hosts_file(registry, &directory)));
        } else if !urls.is_empty() {
            let name = if registry.name == "_default" { "*" } else { &registry.name };
            config.set(&join(section, &["mirrors", name, "endpoint"]), urls)?;
        }
    }
    Ok(files)
}

pub fn have_logins(registries: &[Registry]) -> bool {
    registries.iter().flat_map(endpoints).any(|endpoint| endpoint.access.login.is_some())
}

/// In the order in which they are tried.
fn endpoints(registry: &Registry) -> impl Iterator<Item = &Endpoint> {
    registry.mirrors.iter().chain([&registry.server])
}

fn host<'a>(registry: &'a Registry, endpoint: &'a Endpoint) -> &'a str {
    match endpoint.url.split('/').nth(2) {
        Some(host) => host,
        None if registry.name == "docker.io" => "registry-1.docker.io",
        None => &registry.name,
    }
}

fn ca_file(directory: &Path, index: usize) -> PathBuf {
    directory.join(format!("byoh-ca-{index}.crt"))
}

fn hosts_file(registry: &Registry, directory: &Path) -> String {
    let options = |index, endpoint: &Endpoint| {
        let ca = Value::from(ca_file(directory, index).display().to_string());
        let ca = endpoint.access.ca.as_ref().map(|_| format!("ca = {ca}\n")).unwrap_or_default();
        let has_path = endpoint.url.split('/').nth(3).is_some();
        format!("{ca}{}", if has_path { "override_path = true\n" } else { "" })
    };
    let mut text = HEADER.to_owned();
    if !registry.server.url.is_empty() {
        text += &format!("server = {}\n", Value::from(&registry.server.url));
    }
    text += &options(registry.mirrors.len(), &registry.server);
    // containerd 1.6 rejects a file that has no such table.
    text += "\n[host]\n";
    for (index, mirror) in registry.mirrors.iter().enumerate() {
        let (url, options) = (Key::new(&mirror.url), options(index, mirror));
        text += &format!("\n[host.{url}]\ncapabilities = [\"pull\", \"resolve\"]\n{options}");
    }
    text
}

#[cfg(test)]
mod tests {
    use super::{
        super::config::tests::{SETTINGS, value},
        *,
    };
    use crate::artifacts::{Access, Login};

    const SECTION: &str = "plugins io.containerd.grpc.v1.cri registry";

    fn configured(text: &str) -> (String, Vec<(PathBuf, String)>) {
        let login = Some(Login { username: "me".into(), password: "a\"\n[b]".into() });
        let mirror = Endpoint {
            url: "https://cache:5000/v2/hub".into(),
            access: Access { ca: Some("PEM".into()), login: None },
        };
        let server = Endpoint { url: String::new(), access: Access { ca: None, login } };
        let registries = [Registry { name: "docker.io".into(), server, mirrors: vec![mirror] }];
        let mut config = Config::parse(text, (1, 7), None).unwrap();
        let files = config.edit(&Settings { registries: &registries, ..SETTINGS }).unwrap();
        (config.text(), files)
    }

    #[test]
    fn mirrors_go_to_the_hosts_own_directory_and_logins_to_the_config() {
        let (text, files) =
            configured("version = 2\n[plugins.'io.containerd.grpc.v1.cri'.registry]\nconfig_path = '/a:/b'\n");
        let [(ca, pem), (hosts, content)] = &files[..] else { panic!("{files:?}") };
        assert_eq!((ca.to_str(), pem.as_str()), (Some("/a/docker.io/byoh-ca-0.crt"), "PEM"));
        assert_eq!(hosts, Path::new("/a/docker.io/hosts.toml"));
        assert_eq!(value(content, "host https://cache:5000/v2/hub ca").unwrap(), "\"/a/docker.io/byoh-ca-0.crt\"");
        assert_eq!(value(content, "host https://cache:5000/v2/hub override_path").unwrap(), "true");
        let password = value(&text, &format!("{SECTION} configs registry-1.docker.io auth password")).unwrap();
        assert_eq!(password.parse::<Value>().unwrap().as_str(), Some("a\"\n[b]"));
    }

    #[test]
    fn a_config_with_inline_mirrors_gets_no_config_path() {
        let (text, files) = configured(
            "version = 2\n[plugins.'io.containerd.grpc.v1.cri'.registry.mirrors.'quay.io']\nendpoint = []\n",
        );
        assert_eq!(value(&text, &format!("{SECTION} config_path")), None);
        assert_eq!(
            value(&text, &format!("{SECTION} mirrors docker.io endpoint")).unwrap(),
            "[\"https://cache:5000/v2/hub\"]"
        );
        let ca = value(&text, &format!("{SECTION} configs cache:5000 tls ca_file")).unwrap();
        assert_eq!((files.len(), ca), (1, format!("{:?}", files[0].0)));
    }
}
