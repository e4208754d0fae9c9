//! From a K8sInstallerConfig's spec to a plan, without any request.

use std::collections::BTreeMap;

use super::{
    Access, Component, Containerd, Endpoint, FORMAT, Plan, Registry, Release, SecretData, Source,
    address::{base_url, is_host, is_image, split_repository},
    download::parse_digest,
    release::{ARCHITECTURES, Version},
};
use crate::api::installer::{AccessSecret, InstallerSpec, Pin, RegistrySpec};

/// v0.5.0's templates name it, and it is gone.
const OLD_BUNDLE_REPO: &str = "projects.registry.vmware.com/cluster_api_provider_bringyourownhost";

/// What a plan depends on, besides the spec.
#[derive(Default)]
pub struct Facts<'a> {
    pub kubernetes_version: &'a str,
    pub architecture: &'a str,
    /// That of the cluster's control plane, or empty.
    pub image_repository: String,
    /// The ByoCluster's, for a spec that names no source.
    pub cluster_mirror: String,
    /// Those of the Secrets that the spec names which exist.
    pub secrets: BTreeMap<String, SecretData>,
}

/// The plan, or what to correct.
pub fn resolve(spec: &InstallerSpec, facts: &Facts) -> Result<Plan, String> {
    let Facts { kubernetes_version, architecture, .. } = *facts;
    let kubernetes = Version::parse(kubernetes_version)
        .ok_or_else(|| format!("Give a Kubernetes version such as v1.34.3, not {kubernetes_version:?}"))?;
    if !ARCHITECTURES.contains(&architecture) {
        return Err(format!("There are no releases for {architecture:?}. Use one of {}", ARCHITECTURES.join(", ")));
    }
    let source = source(spec, facts)?;
    let server = match &source {
        Source::Official => None,
        Source::Mirror(mirror) => Some(mirror.clone()),
        Source::Bundle(repository) => Some(split_repository(repository).0),
    };
    let mut releases = BTreeMap::new();
    for component in Component::ALL {
        if component.is_kubernetes() || !matches!(source, Source::Bundle(_)) {
            releases.insert(component, release(component, &spec.pins, &kubernetes, architecture)?);
        }
    }
    Ok(Plan {
        format: FORMAT,
        kubernetes_version: kubernetes.text,
        architecture: architecture.into(),
        access: access(&spec.secret_ref, server.as_deref(), facts)?,
        source,
        releases,
        containerd: containerd(spec, facts)?,
    })
}

/// Why this is no mirror, unless it is empty. The reason does not quote it: it may hold a login.
pub fn check_mirror(mirror: &str) -> Result<(), String> {
    if mirror.is_empty() || mirror.starts_with('/') {
        return Ok(());
    }
    base_url(mirror).map(drop).map_err(|fault| format!("unless it is an absolute path, {fault}"))
}

fn source(spec: &InstallerSpec, facts: &Facts) -> Result<Source, String> {
    let architecture = facts.architecture;
    let repository = Some(spec.bundle_repo.trim_end_matches('/')).filter(|name| !["", OLD_BUNDLE_REPO].contains(name));
    let mirror = if spec.mirror.is_empty() && repository.is_none() { &facts.cluster_mirror } else { &spec.mirror };
    match (mirror.as_str(), repository) {
        ("", None) => Ok(Source::Official),
        (mirror, None) => match check_mirror(mirror) {
            Ok(()) => Ok(Source::Mirror(mirror.trim_end_matches('/').into())),
            Err(fault) => Err(format!("Correct the mirror: {fault}")),
        },
        ("", Some(_)) if architecture != "amd64" => {
            Err(format!("Bundles are for amd64, and the host is {architecture}. Remove spec.bundleRepo"))
        }
        ("", Some(_)) if !spec.pins.is_empty() => {
            Err("A bundle has its own versions. Remove spec.pins or spec.bundleRepo".into())
        }
        ("", Some(repository)) => {
            let (server, path) = split_repository(repository);
            base_url(&format!("{server}/{path}"))
                .map(|_| Source::Bundle(repository.into()))
                .map_err(|_| "Correct spec.bundleRepo: it is like registry.example.org/bundles, with no login".into())
        }
        (_, Some(_)) => Err("Give spec.mirror or spec.bundleRepo, not both".into()),
    }
}

fn release(component: Component, pins: &[Pin], kubernetes: &Version, architecture: &str) -> Result<Release, String> {
    let pins: Vec<_> = pins.iter().filter(|pin| pin.component == component).collect();
    let mut fitting = Vec::new();
    for pin in &pins {
        let version = Version::parse(&pin.version)
            .ok_or_else(|| format!("Pin {component} to a version such as 1.2.3, not {:?}", pin.version))?;
        if !component.is_kubernetes() || version.text == kubernetes.text {
            fitting.push((version.text, &pin.sha256));
        }
    }
    // Whoever pins digests wants nothing installed without one.
    match fitting.as_slice() {
        [] if pins.is_empty() => Ok(Release { version: kubernetes.default_of(component), sha256: None }),
        [] => Err(format!("{component} is pinned, but not for Kubernetes {}. Add that pin", kubernetes.text)),
        [(version, digests)] if digests.is_empty() => Ok(Release { version: version.clone(), sha256: None }),
        [(version, digests)] => match digests.get(architecture).and_then(|digest| parse_digest(digest)) {
            None => Err(format!("Give the pin of {component} a sha256 for {architecture}, of 64 hexadecimal digits")),
            sha256 => Ok(Release { version: version.clone(), sha256 }),
        },
        _ => Err(format!("{component} is pinned twice. Remove one pin")),
    }
}

fn access(secret: &Option<AccessSecret>, server: Option<&str>, facts: &Facts) -> Result<Access, String> {
    let Some(AccessSecret { name }) = secret else { return Ok(Access::default()) };
    let data = facts.secrets.get(name).ok_or_else(|| format!("Create Secret {name:?} in this namespace"))?;
    Access::read(data, server).map_err(|fault| format!("Correct Secret {name}: {fault}"))
}

fn containerd(spec: &InstallerSpec, facts: &Facts) -> Result<Containerd, String> {
    let image = |field: &str, name: &str| match name.trim_end_matches('/') {
        "" => Ok(None),
        name if is_image(name) => Ok(Some(name.to_owned())),
        _ => Err(format!("Correct {field}: it is like registry.example.org/kubernetes, with no https://")),
    };
    let mut registries: Vec<Registry> = Vec::new();
    for wanted in &spec.registries {
        if registries.iter().any(|earlier| earlier.name == wanted.name) {
            return Err(format!("Registry {} is listed twice in spec.registries. Merge the two", wanted.name));
        }
        registries.push(registry(wanted, facts)?);
    }
    let image_repository = match image("spec.imageRepository", &spec.image_repository)? {
        None => image("the control plane's imageRepository", &facts.image_repository)?,
        own => own,
    };
    Ok(Containerd { sandbox_image: image("spec.sandboxImage", &spec.sandbox_image)?, image_repository, registries })
}

fn registry(spec: &RegistrySpec, facts: &Facts) -> Result<Registry, String> {
    let name = &spec.name;
    if name != "_default" && !is_host(name) {
        return Err("Name each of spec.registries by its host and port alone, such as docker.io".into());
    }
    if name == "_default" && spec.url.is_empty() && spec.secret_ref.is_some() {
        return Err("A login for _default would go to every registry. Give it a url, or move it to a mirror".into());
    }
    let endpoint = |url: &str, secret| -> Result<_, String> {
        let url = base_url(url).map_err(|fault| format!("Correct a url of registry {name}: {fault}"))?;
        Ok(Endpoint { access: access(secret, Some(&url), facts)?, url })
    };
    let server = match spec.url.as_str() {
        "" => Endpoint { url: String::new(), access: access(&spec.secret_ref, Some(name), facts)? },
        url => endpoint(url, &spec.secret_ref)?,
    };
    let mirrors = spec.mirrors.iter().map(|mirror| endpoint(&mirror.url, &mirror.secret_ref));
    Ok(Registry { name: name.clone(), server, mirrors: mirrors.collect::<Result<_, _>>()? })
}
