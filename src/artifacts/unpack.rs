//! Taking binaries out of archives.
//!
//! An archive never chooses a path, a link or a mode: the content of a regular file that is expected is copied to a
//! plain name in a fresh directory, and all else is passed over.

use std::{
    fs::{self, File},
    io::{self, BufRead, BufReader, Read},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use flate2::bufread::MultiGzDecoder;
use lzma_rust2::XzReader;
use serde::{Deserialize, Serialize};

use super::{
    Component,
    download::{MAX_FILE, copy_and_digest},
};

const MAX_PROGRAMS: usize = 200;
const MAX_XZ_MEMORY_KIB: u32 = 256 << 10;

#[derive(Serialize, Deserialize)]
pub struct Unpacked {
    pub component: Component,
    pub name: String,
    pub sha256: String,
}

impl Unpacked {
    pub fn path(&self, directory: &Path) -> PathBuf {
        directory.join(self.component.as_str()).join(&self.name)
    }
}

pub struct Target<'a> {
    directory: &'a Path,
    binaries: Vec<Unpacked>,
    /// How many more bytes may be written.
    room: u64,
}

impl<'a> Target<'a> {
    pub fn new(directory: &'a Path) -> Self {
        Self { directory, binaries: Vec::new(), room: MAX_FILE }
    }

    /// A later binary replaces an earlier one of its name.
    fn add(&mut self, component: Component, name: &str, content: &mut dyn Read) -> io::Result<()> {
        let mut binary = Unpacked { component, name: name.into(), sha256: String::new() };
        fs::create_dir_all(self.directory.join(component.as_str()))?;
        let path = binary.path(self.directory);
        let mut file = File::options().write(true).create(true).truncate(true).mode(0o755).open(path)?;
        let mut content = content.take(self.room);
        binary.sha256 = copy_and_digest(&mut content, &mut file)?;
        self.room = content.limit();
        self.binaries.retain(|other| (other.component, other.name.as_str()) != (component, name));
        self.binaries.push(binary);
        if self.room == 0 || self.binaries.len() > MAX_PROGRAMS {
            return Err(io::Error::other("it unpacks to far more than any release does"));
        }
        Ok(())
    }

    fn add_from_tar(&mut self, tar: &mut dyn Read, pick: impl Fn(&str, &str) -> Option<Component>) -> io::Result<()> {
        each_file(tar, |path, mode, content| {
            let (directory, name) = path.rsplit_once('/').unwrap_or(("", path));
            let is_plain = name.starts_with(|c: char| c.is_ascii_alphanumeric())
                && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
            match pick(directory, name).filter(|_| is_plain && mode & 0o100 != 0) {
                Some(component) => self.add(component, name, content),
                None => Ok(()),
            }
        })
    }

    pub fn finish(self, components: &[Component]) -> io::Result<Vec<Unpacked>> {
        for &component in components {
            let essential: &[&str] = match component {
                Component::Containerd => &["containerd", "containerd-shim-runc-v2"],
                Component::CniPlugins => &["loopback"],
                _ => &[component.as_str()],
            };
            let has = |name: &str| self.binaries.iter().any(|one| one.component == component && one.name == name);
            if let Some(name) = essential.iter().find(|name| !has(name)) {
                return Err(io::Error::other(format!("it holds no binary {name}")));
            }
        }
        Ok(self.binaries)
    }
}

/// Visits the regular files of a tar archive, which may be compressed with gzip or xz.
fn each_file(
    archive: &mut dyn Read,
    mut visit: impl FnMut(&str, u32, &mut dyn Read) -> io::Result<()>,
) -> io::Result<()> {
    let mut magic = Vec::new();
    archive.take(4).read_to_end(&mut magic)?;
    let whole: Box<dyn BufRead> = Box::new(BufReader::with_capacity(64 << 10, magic.as_slice().chain(archive)));
    let plain: Box<dyn Read> = match magic.as_slice() {
        [0x1f, 0x8b, ..] => Box::new(MultiGzDecoder::new(whole)),
        b"\xfd7zX" => Box::new(XzReader::new_mem_limit(whole, true, MAX_XZ_MEMORY_KIB)),
        [0x28, 0xb5, 0x2f, 0xfd] => return Err(io::Error::other("it is compressed with zstd, and not gzip or xz")),
        _ => Box::new(whole),
    };
    for entry in tar::Archive::new(plain.take(MAX_FILE)).entries()? {
        let mut entry = entry?;
        if entry.header().entry_type().is_file() {
            let path = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
            let (size, mode) = (entry.size(), entry.header().mode()?);
            let mut content = (&mut entry).take(size);
            visit(path.trim_start_matches("./"), mode, &mut content)?;
            io::copy(&mut content, &mut io::sink())?;
            if content.limit() > 0 {
                return Err(io::Error::other("it is cut short, or unpacks to far more than any release does"));
            }
        }
    }
    Ok(())
}

fn is_of_containerd(name: &str) -> bool {
    matches!(name, "containerd" | "ctr") || name.starts_with("containerd-shim")
}

/// A project's own release file.
pub fn release(component: Component, mut file: File, target: &mut Target) -> io::Result<()> {
    let is_wanted: fn(&str, &str) -> bool = match component {
        Component::Kubeadm | Component::Kubelet | Component::Kubectl | Component::Runc => {
            return target.add(component, component.as_str(), &mut file);
        }
        Component::Crictl => |directory, name| (directory, name) == ("", "crictl"),
        Component::Containerd => |directory, name| directory == "bin" && is_of_containerd(name),
        Component::CniPlugins => |directory, _| directory.is_empty(),
    };
    target.add_from_tar(&mut file, |directory, name| is_wanted(directory, name).then_some(component))
}

/// A layer of a v0.5.0 bundle: Debian packages, and containerd's `cri-containerd-cni` archive.
pub fn bundle_layer(mut layer: File, target: &mut Target) -> io::Result<()> {
    let pick = |directory: &str, name: &str| match (directory, name) {
        ("usr/bin", "kubeadm") => Some(Component::Kubeadm),
        ("usr/bin", "kubelet") => Some(Component::Kubelet),
        ("usr/bin", "kubectl") => Some(Component::Kubectl),
        ("usr/bin" | "usr/local/bin", "crictl") => Some(Component::Crictl),
        ("usr/local/bin", name) if is_of_containerd(name) => Some(Component::Containerd),
        ("usr/local/sbin", "runc") => Some(Component::Runc),
        ("opt/cni/bin", _) => Some(Component::CniPlugins),
        _ => None,
    };
    each_file(&mut layer, |path, _, content| match path {
        "containerd.tar" => target.add_from_tar(content, pick),
        "kubeadm.deb" | "kubelet.deb" | "kubectl.deb" | "cri-tools.deb" | "kubernetes-cni.deb" => {
            target.add_from_tar(&mut files_of_package(content)?, pick)
        }
        _ => Ok(()),
    })
}

/// The `data.tar` member of a Debian package, which is an `ar` archive.
fn files_of_package(package: &mut dyn Read) -> io::Result<impl Read> {
    let malformed = || io::Error::other("a .deb file in it is not a Debian package");
    let (mut magic, mut header) = ([0; 8], [0; 60]);
    package.read_exact(&mut magic)?;
    if &magic != b"!<arch>\n" {
        return Err(malformed());
    }
    loop {
        package.read_exact(&mut header)?;
        let size: u64 = String::from_utf8_lossy(&header[48..58]).trim().parse().map_err(|_| malformed())?;
        if header.starts_with(b"data.tar") {
            return Ok(package.take(size));
        }
        io::copy(&mut package.take(size.next_multiple_of(2)), &mut io::sink())?;
    }
}
