//! Where the checkout, the tools and the product's binaries are.

use std::path::PathBuf;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};
use std::{env, fs};

use anyhow::{Context, Result, ensure};

/// The Kubernetes version of management clusters, and the newest that hosts can run.
pub const KUBERNETES: &str = "1.34.3";
/// The version to upgrade from.
pub const OLD_KUBERNETES: &str = "1.33.4";
/// The newest that can be had. Only `make vm-test` builds it, since it needs cgroup v2.
pub const NEWEST_KUBERNETES: &str = "1.37.3";
/// The oldest management cluster.
pub(crate) const OLDEST_KUBERNETES: &str = "1.25.3";

/// This build in the release series of contract v1beta1.
pub const V1BETA1_VERSION: &str = "v0.6.700";

pub const SYSTEM_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// A path in the checkout.
pub fn checkout(path: &str) -> PathBuf {
    // Found at run time, because checkouts may share a build directory.
    static ROOT: LazyLock<PathBuf> = LazyLock::new(|| {
        let here = env::current_dir().unwrap_or_default();
        here.ancestors().find(|directory| directory.join("hack/tools.sh").exists()).unwrap_or(&here).to_owned()
    });
    ROOT.join(path)
}

/// One of the product's binaries, from the same build as this program.
pub fn binary(name: &str) -> Result<PathBuf> {
    let program = env::current_exe()?;
    let mut candidates = program.ancestors().skip(1).take(2).map(|directory| directory.join(name));
    candidates.find(|path| path.is_file()).with_context(|| format!("{name} is not built; run `make build`"))
}

pub(crate) fn tool(path: &str) -> PathBuf {
    checkout(".tools").join(path)
}

/// A file of the images or the mirror, which `make vm-test` adds to.
pub(crate) fn served_file(tool_name: &str, path: &str) -> PathBuf {
    let candidates = ["", "newest-", "arm64-"].map(|prefix| tool(&format!("{prefix}{tool_name}/{path}")));
    candidates.iter().find(|file| file.exists()).unwrap_or(&candidates[0]).clone()
}

pub(crate) fn kubernetes_tool(name: &str) -> PathBuf {
    tool(&format!("kubernetes-{KUBERNETES}/{name}"))
}

pub(crate) fn script(name: &str) -> PathBuf {
    checkout("tests/lab/scripts").join(name)
}

pub(crate) fn components() -> PathBuf {
    checkout("dist/infrastructure-byoh/latest/infrastructure-components.yaml")
}

pub(crate) fn check_tools() -> Result<()> {
    for needed in [tool("images"), checkout("dist/infrastructure-byoh").join(V1BETA1_VERSION)] {
        ensure!(needed.exists(), "{} is missing; run `make tools dist` in the checkout", needed.display());
    }
    Ok(())
}

/// `name` with a number that nothing else in this lab has.
pub fn unique(name: &str) -> String {
    static NEXT: AtomicU32 = AtomicU32::new(1);
    format!("{name}-{}", NEXT.fetch_add(1, Ordering::Relaxed))
}

/// A new directory in memory, which goes with the lab.
pub fn scratch(name: &str) -> Result<PathBuf> {
    // Outside a lab this panics, and /run is the machine's.
    crate::namespaces::directory();
    let directory = PathBuf::from("/run/lab").join(unique(name));
    fs::create_dir_all(&directory)?;
    Ok(directory)
}
