//! What each project publishes, where, and which of its versions suit a Kubernetes version.

use super::{
    Component, Plan, Source,
    download::{self, parse_digest},
    error::{Error, Fault},
    http::Client,
};

/// Those for which all the projects publish files.
pub const ARCHITECTURES: [&str; 4] = ["amd64", "arm64", "ppc64le", "s390x"];

// The default versions. containerd's are its long-term series that RELEASES.md gives for those Kubernetes versions.
// `make check-versions` reads these lines.
const CONTAINERD_BEFORE_1_35: &str = "2.0.14";
const CONTAINERD: &str = "2.3.9";
const RUNC: &str = "1.5.4";
const CNI_PLUGINS: &str = "1.10.0";
const NEWEST_CRICTL_MINOR: u32 = 38;

/// A semantic version, which is safe in a URL and in a path.
pub struct Version {
    pub text: String,
    series: (u32, u32),
}

impl Version {
    /// Takes a leading `v` and drops a build suffix.
    pub fn parse(text: &str) -> Option<Self> {
        let text = text.strip_prefix('v').unwrap_or(text).split('+').next()?;
        let numbers: Vec<u32> =
            text.split('-').next()?.split('.').map(|part| part.parse().ok()).collect::<Option<_>>()?;
        let &[major, minor, _] = numbers.as_slice() else { return None };
        let is_plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-".contains(&byte));
        is_plain.then(|| Self { text: text.into(), series: (major, minor) })
    }

    /// A Kubernetes newer than the table gets its last row: those files exist, and a new crictl comes out after its
    /// Kubernetes.
    pub fn default_of(&self, component: Component) -> String {
        match component {
            Component::Kubeadm | Component::Kubelet | Component::Kubectl => self.text.clone(),
            Component::Crictl => format!("1.{}.0", self.series.min((1, NEWEST_CRICTL_MINOR)).1),
            Component::Containerd if self.series < (1, 35) => CONTAINERD_BEFORE_1_35.into(),
            Component::Containerd => CONTAINERD.into(),
            Component::Runc => RUNC.into(),
            Component::CniPlugins => CNI_PLUGINS.into(),
        }
    }
}

/// One component's file. Its official URL without `https://` is its path in a mirror.
pub struct ReleaseFile {
    directory: String,
    pub name: String,
    checksums: String,
    pub pinned: Option<String>,
}

impl ReleaseFile {
    pub fn of(plan: &Plan, component: Component) -> Result<Self, Error> {
        let release = plan.releases.get(&component);
        let Some(Version { text: version, series }) = release.and_then(|release| Version::parse(&release.version))
        else {
            return Err(Fault::Unexpected("the plan gives no version of it".into()).at(component.as_str()));
        };
        let arch = &plan.architecture;
        let github = |project| format!("github.com/{project}/releases/download/v{version}");
        let (directory, name) = match component {
            Component::Kubeadm | Component::Kubelet | Component::Kubectl => {
                (format!("dl.k8s.io/release/v{version}/bin/linux/{arch}"), component.to_string())
            }
            Component::Crictl => {
                (github("kubernetes-sigs/cri-tools"), format!("crictl-v{version}-linux-{arch}.tar.gz"))
            }
            Component::Containerd => {
                // The usual build needs a recent glibc. The static one, published since 1.7, runs anywhere.
                let build = if series >= (1, 7) { "containerd-static" } else { "containerd" };
                (github("containerd/containerd"), format!("{build}-{version}-linux-{arch}.tar.gz"))
            }
            Component::Runc => (github("opencontainers/runc"), format!("runc.{arch}")),
            Component::CniPlugins => {
                (github("containernetworking/plugins"), format!("cni-plugins-linux-{arch}-v{version}.tgz"))
            }
        };
        let checksums = match component {
            Component::Containerd => format!("{name}.sha256sum"),
            Component::Runc => "runc.sha256sum".into(),
            _ => format!("{name}.sha256"),
        };
        Ok(Self { directory, name, checksums, pinned: release.and_then(|release| release.sha256.clone()) })
    }

    pub fn path(&self) -> String {
        format!("{}/{}", self.directory, self.name)
    }

    pub fn checksums_path(&self) -> String {
        format!("{}/{}", self.directory, self.checksums)
    }

    pub fn address(&self, source: &Source) -> String {
        locate(source, &self.path())
    }

    /// The digest, and the whole file that gave it.
    pub async fn published_digest(&self, client: &Client, source: &Source) -> Result<(String, Vec<u8>), Error> {
        let address = locate(source, &self.checksums_path());
        let text = download::text(client, &address).await?;
        match digest_in(&String::from_utf8_lossy(&text), &self.name) {
            Some(digest) => Ok((digest, text)),
            None => Err(Fault::Unexpected(format!("it gives no SHA-256 digest for {}", self.name)).at(&address)),
        }
    }
}

fn locate(source: &Source, path: &str) -> String {
    match source {
        Source::Mirror(mirror) => format!("{mirror}/{path}"),
        Source::Official | Source::Bundle(_) => format!("https://{path}"),
    }
}

/// Reads a digest that stands alone, or the line for `name` of `sha256sum`'s output, which may be clear-signed.
fn digest_in(text: &str, name: &str) -> Option<String> {
    let text = text.trim_start_matches('\u{feff}');
    let listed = |line: &str| {
        let (digest, file) = line.split_once(char::is_whitespace)?;
        parse_digest(digest).filter(|_| file.trim().rsplit(['*', '/']).next() == Some(name))
    };
    parse_digest(text.trim()).or_else(|| text.lines().find_map(listed))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::artifacts::tests::plan_of;

    /// From hack/release.sh of cri-tools, containerd's Makefile, runc's script/release_build.sh, the release workflow of
    /// the CNI plugins, and pkg/release of kubernetes/release.
    #[test]
    fn addresses_are_those_that_the_projects_publish() {
        let plan = plan_of(serde_json::json!({}), "v1.34.3", "arm64").unwrap();
        let found = Component::ALL.map(|component| {
            let file = ReleaseFile::of(&plan, component).unwrap();
            format!("{} {}", file.address(&plan.source), file.checksums)
        });
        let github = |rest| format!("https://github.com/{rest}");
        assert_eq!(
            found,
            [
                "https://dl.k8s.io/release/v1.34.3/bin/linux/arm64/kubeadm kubeadm.sha256".into(),
                "https://dl.k8s.io/release/v1.34.3/bin/linux/arm64/kubelet kubelet.sha256".into(),
                "https://dl.k8s.io/release/v1.34.3/bin/linux/arm64/kubectl kubectl.sha256".into(),
                github(
                    "kubernetes-sigs/cri-tools/releases/download/v1.34.0/crictl-v1.34.0-linux-arm64.tar.gz \
                     crictl-v1.34.0-linux-arm64.tar.gz.sha256"
                ),
                github(
                    "containerd/containerd/releases/download/v2.0.14/containerd-static-2.0.14-linux-arm64.tar.gz \
                     containerd-static-2.0.14-linux-arm64.tar.gz.sha256sum"
                ),
                github("opencontainers/runc/releases/download/v1.5.4/runc.arm64 runc.sha256sum"),
                github(
                    "containernetworking/plugins/releases/download/v1.10.0/cni-plugins-linux-arm64-v1.10.0.tgz \
                     cni-plugins-linux-arm64-v1.10.0.tgz.sha256"
                ),
            ]
        );
    }

    #[test]
    fn every_projects_checksum_format_is_read() {
        let (ours, other) = ("ab".repeat(32), "cd".repeat(32));
        let signed = format!(
            "-----BEGIN PGP SIGNED MESSAGE-----\nHash: SHA512\n\n{other}  runc.arm64\n{ours}  runc.arm\n\
             -----BEGIN PGP SIGNATURE-----\n"
        );
        let windows = format!("\u{feff}{} *runc.arm\r\n", ours.to_uppercase());
        for text in [ours.clone(), format!("{ours}\n"), format!("{ours}  runc.arm\n"), signed, windows] {
            assert_eq!(digest_in(&text, "runc.arm").as_ref(), Some(&ours), "{text}");
        }
        for text in ["", "<html>Sign in</html>", &ours[1..], &format!("{other}  runc.arm64")] {
            assert_eq!(digest_in(text, "runc.arm"), None, "{text}");
        }
    }

    #[test]
    fn an_unknown_kubernetes_gets_files_that_exist() {
        let defaults = |version| Component::ALL.map(|component| Version::parse(version).unwrap().default_of(component));
        assert_eq!(defaults("v1.99.0-rc.1+build")[0], "1.99.0-rc.1");
        for newer in ["v1.99.0-rc.1", "2.0.0"] {
            assert_eq!(defaults(newer)[3..], defaults("1.38.0")[3..]);
        }
        assert_eq!(defaults("1.26.6")[3..5], ["1.26.0", "2.0.14"]);
        assert_eq!(defaults("1.35.0")[3..5], ["1.35.0", "2.3.9"]);
    }
}
