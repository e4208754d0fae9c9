//! `byohctl mirror`: the release files for an air gap, and the images that must be copied with them.

use std::{
    collections::BTreeMap,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use clap::Args;
use futures::{StreamExt, stream};
use indicatif::{MultiProgress, ProgressBar, ProgressStyle};
use serde::{Deserialize, Serialize, de::value::StrDeserializer};
use serde_json::json;

use super::{
    args::Format,
    failure::{self, Exit},
    output,
};
use crate::{
    api::installer::{InstallerSpec, Pin},
    artifacts::{self, Access, Component, Facts, Plan, mirror::Item},
};

const AT_ONCE: usize = 4;

#[derive(Debug, Args)]
pub struct MirrorArgs {
    /// The directory to fill, or to add to
    directory: PathBuf,
    /// The Kubernetes versions, such as v1.34.3
    #[arg(long, value_name = "VERSION", required = true, value_delimiter = ',')]
    kubernetes_version: Vec<String>,
    /// The hosts' architectures
    #[arg(long, default_value = "amd64", value_delimiter = ',')]
    arch: Vec<String>,
    /// As in the installer config's pins: containerd, runc, cni-plugins or crictl at another version than the default
    #[arg(long, value_name = "COMPONENT=VERSION", value_parser = pin, value_delimiter = ',')]
    pin: Vec<Pin>,
    /// Copy from another mirror, by its URL or absolute path [default: the projects' own sites]
    #[arg(long, value_name = "MIRROR")]
    from: Option<String>,
    /// PEM certificates to trust besides the system's
    #[arg(long, value_name = "FILE")]
    certificate_authority: Option<PathBuf>,
    /// Beside each image, print the name under which a cluster with this imageRepository pulls it
    #[arg(long, value_name = "REPOSITORY")]
    image_repository: Option<String>,
    /// List no images, and so do not run the downloaded kubeadm
    #[arg(long, conflicts_with = "image_repository")]
    skip_images: bool,
}

#[derive(PartialEq, Serialize)]
struct Image {
    source: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    target: Option<String>,
}

fn pin(text: &str) -> Result<Pin, String> {
    let (component, version) = text.split_once('=').ok_or("a pin is like containerd=2.1.4")?;
    let component = Component::deserialize(StrDeserializer::<serde::de::value::Error>::new(component));
    Ok(Pin { component: component.map_err(|error| error.to_string())?, version: version.into(), sha256: [].into() })
}

pub async fn run(args: &MirrorArgs, format: Format) -> Result<()> {
    let plans = plans(args)?;
    let mut items = BTreeMap::new();
    for (plan, component) in plans.iter().flat_map(|plan| Component::ALL.map(|component| (plan, component))) {
        let item = Item::new(plan, component)?;
        items.insert(item.path(), item);
    }
    let bars = MultiProgress::new();
    let copies = stream::iter(items.values()).map(|item| copy(item, &args.directory, &bars)).buffer_unordered(AT_ONCE);
    let (mut files, mut failures) = (BTreeMap::new(), Vec::new());
    for copied in copies.collect::<Vec<_>>().await {
        match copied {
            Ok(file) => files.extend([file]),
            Err(error) => failures.push(error),
        }
    }
    failure::all(failures)?;
    output::remark(format!(
        "{} has all {} files. Serve it, and give its URL as spec.mirror of the installer config",
        args.directory.display(),
        files.len()
    ));

    let images = if args.skip_images { Vec::new() } else { images(&plans, &args.directory).await? };
    if format != Format::Table {
        let files: Vec<_> = files.iter().map(|(path, sha256)| json!({"path": path, "sha256": sha256})).collect();
        return output::print(output::serialize(&json!({"files": files, "images": images}), format)?);
    }
    images.into_iter().try_for_each(|Image { source, target }| {
        output::print(target.map_or(source.clone(), |target| format!("{source} {target}")))
    })
}

fn plans(args: &MirrorArgs) -> Result<Vec<Plan>> {
    let read = |path: &PathBuf| {
        let pem = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
        Access::authority(&pem).with_context(|| format!("{} does not hold PEM certificates", path.display()))
    };
    let ca = args.certificate_authority.as_ref().map(read).transpose()?;
    let spec = InstallerSpec {
        mirror: args.from.clone().unwrap_or_default(),
        pins: args.pin.clone(),
        image_repository: args.image_repository.clone().unwrap_or_default(),
        ..InstallerSpec::default()
    };
    let mut plans = Vec::new();
    for kubernetes_version in &args.kubernetes_version {
        for architecture in &args.arch {
            let facts = Facts { kubernetes_version, architecture, ..Facts::default() };
            let plan = artifacts::resolve(&spec, &facts).map_err(|fault| Exit::Usage.because(fault))?;
            plans.push(Plan { access: Access { ca: ca.clone(), login: None }, ..plan });
        }
    }
    Ok(plans)
}

/// The file's path in the mirror, and its digest.
async fn copy(item: &Item<'_>, directory: &Path, bars: &MultiProgress) -> Result<(String, String)> {
    let path = item.path();
    let style = ProgressStyle::with_template("{bar:20} {bytes:>10}/{total_bytes:10} {wide_msg}")?;
    let bar = bars.add(ProgressBar::no_length().with_style(style).with_message(path.clone()));
    let progress = |done, size: Option<u64>| {
        bar.set_length(size.unwrap_or(done));
        bar.set_position(done);
    };
    let copied = item.copy_to(directory, &progress).await;
    bar.finish_and_clear();
    let digest = copied?;
    bars.suspend(|| output::remark(format!("Verified {path}")));
    Ok((path, digest))
}

/// Only kubeadm knows the tags of etcd, CoreDNS and pause for every version, so it is asked where it can run.
async fn images(plans: &[Plan], directory: &Path) -> Result<Vec<Image>> {
    let here = match (std::env::consts::OS, std::env::consts::ARCH) {
        ("linux", "x86_64") => "amd64",
        ("linux", "aarch64") => "arm64",
        ("linux", other) => other,
        _ => "",
    };
    let mut images = Vec::new();
    for plans in plans.chunk_by(|one, next| one.kubernetes_version == next.kubernetes_version) {
        let (version, repository) = (&plans[0].kubernetes_version, &plans[0].containerd.image_repository);
        let sources = match plans.iter().find(|plan| plan.architecture == here) {
            Some(plan) => ask_kubeadm(&directory.join(Item::new(plan, Component::Kubeadm)?.path()), version).await?,
            None => {
                output::warn(format!(
                    "the list lacks etcd, CoreDNS and pause, since no mirrored kubeadm runs here. On a host, run \
                     `kubeadm config images list --kubernetes-version v{version}`"
                ));
                let parts = ["apiserver", "controller-manager", "scheduler", "proxy"];
                parts.map(|part| format!("registry.k8s.io/kube-{part}:v{version}")).into()
            }
        };
        for source in sources {
            // In any other repository than its default, kubeadm looks for coredns/coredns as coredns.
            let name = source.rsplit('/').next().unwrap_or_default();
            let image = Image { target: repository.as_ref().map(|repository| format!("{repository}/{name}")), source };
            if !images.contains(&image) {
                images.push(image);
            }
        }
    }
    Ok(images)
}

async fn ask_kubeadm(kubeadm: &Path, version: &str) -> Result<Vec<String>> {
    let failed = || format!("cannot list the images with {}; --skip-images leaves that out", kubeadm.display());
    std::fs::set_permissions(kubeadm, PermissionsExt::from_mode(0o755)).with_context(failed)?;
    let question = ["config", "images", "list", "--kubernetes-version", &format!("v{version}")];
    let answer = tokio::process::Command::new(kubeadm).args(question).output().await.with_context(failed)?;
    ensure!(answer.status.success(), "{}: {}", failed(), String::from_utf8_lossy(&answer.stderr));
    Ok(String::from_utf8_lossy(&answer.stdout).lines().map(String::from).collect())
}
