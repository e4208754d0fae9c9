//! Keeps the host's containerd or adds one, sets it up for Kubernetes, and starts it.

pub mod config;
mod registries;

use std::{
    env, fs,
    os::unix::{fs::PermissionsExt, net::UnixStream},
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use self::config::{Config, Settings};
use super::{
    Installation,
    binaries::is_writable,
    commands::{ask, minor, on_path, version_in},
    images::{pull_ahead, sandbox_image},
    pre_install::PreInstallState,
    read,
    systemd::{self, Unit},
};
use crate::{
    agent::host::{StepFailure, disk},
    artifacts::Plan,
};

pub const UNIT: &str = "containerd.service";
pub const DATA_DIRECTORY: &str = "/var/lib/containerd";
/// An empty file in the state directory.
const MADE_DATA_DIRECTORY: &str = "made-containerd-data";
const CONFIG: &str = "/etc/containerd/config.toml";
const CONFIG_COPY: &str = "/etc/containerd/byoh-config.toml";
const SOCKET: &str = "/run/containerd/containerd.sock";
const CNI_DIR: &str = "/opt/cni/bin";
/// Where distributions package the plugins. CNI providers do not put theirs there unless they are told to.
const PACKAGED_CNI_DIRS: [&str; 2] = ["/usr/lib/cni", "/usr/libexec/cni"];
const CRICTL_CONFIG: &str = "/etc/crictl.yaml";
const PROXY_FILE: &str = "/etc/containerd/byoh-proxy.env";
/// The first to serve the CRI version that kubelets have needed since 1.26.
const OLDEST: (u32, u32) = (1, 6);
/// Of Kubernetes. kubeadm and the kubelet only warn, and so do we.
const NEEDS_CONTAINERD_2: (u32, u32) = (1, 36);
const CAP_SYS_RESOURCE: u32 = 24;

/// Records that the images' directory will hold only what this agent's nodes pull, if that is so. It outlasts the claim.
pub(super) fn note_data_directory(state_dir: &Path, found: &Found) {
    let noted = match (&found.program, Path::new(DATA_DIRECTORY).exists()) {
        (None, false) => disk::mark(&state_dir.join(MADE_DATA_DIRECTORY)),
        (None, true) => Ok(()),
        (Some(_), _) => forget_data_directory(state_dir),
    };
    if let Err(error) = noted {
        tracing::warn!(%error, "cannot record whose {DATA_DIRECTORY} is");
    }
}

pub fn has_made_data_directory(state_dir: &Path) -> bool {
    state_dir.join(MADE_DATA_DIRECTORY).exists()
}

pub fn forget_data_directory(state_dir: &Path) -> std::io::Result<()> {
    disk::remove_file(&state_dir.join(MADE_DATA_DIRECTORY))
}

/// The containerd that the host had.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Found {
    /// `None` if it had none that runs.
    pub program: Option<PathBuf>,
    has_unit: bool,
    pub was_running: bool,
    pub config: PathBuf,
    /// Where the config is read-only, the unit's command with a copy in its place.
    pub command_for_copy: Option<String>,
    /// From the unit's command, which overrides the config.
    socket: Option<String>,
}

impl Found {
    pub async fn observe() -> Result<Self, StepFailure> {
        let refuse = |cause: &str| Err(StepFailure::new("looking at the host's containerd", cause));
        let unit = Unit::show(UNIT).await?;
        if unit.is_masked() {
            return refuse("its unit is masked; run `systemctl unmask containerd`");
        }
        let found = Self::from_unit(&unit, on_path("containerd"), is_writable);
        if !found.was_running && UnixStream::connect(SOCKET).is_ok() {
            return refuse("it runs outside containerd.service, so it cannot be restarted; run it as that unit");
        }
        let version = match &found.program {
            Some(program) => version_of(program).await,
            None => return Ok(found),
        };
        match version {
            Ok(version) if version < OLDEST => {
                refuse("it is older than 1.6, which Kubernetes needs; upgrade or remove it")
            }
            Ok(_) => Ok(found),
            Err(failure) if found.was_running => Err(failure),
            Err(_) => Ok(Self::from_unit(&Unit(String::new()), None, is_writable)),
        }
    }

    pub fn from_unit(unit: &Unit, on_path: Option<PathBuf>, is_writable: impl Fn(&Path) -> bool) -> Self {
        let command = unit.command();
        let start = command.iter().position(|word| Path::new(word).ends_with("containerd"));
        let own_words = &command[start.unwrap_or(command.len())..];
        let flag = |names: [&str; 2]| {
            own_words.iter().enumerate().find_map(|(index, word)| match word.split_once('=') {
                Some((name, value)) => names.contains(&name).then_some(value),
                None => own_words.get(index + 1).filter(|_| names.contains(&word.as_str())).map(String::as_str),
            })
        };
        let program = own_words.first().map(PathBuf::from).filter(|program| program.is_absolute()).or(on_path);
        let config = flag(["-c", "--config"]).filter(|path| path.starts_with('/'));
        let read_only = config.filter(|path| !is_writable(Path::new(path)));
        Self {
            has_unit: program.is_some() && !command.is_empty(),
            program,
            was_running: unit.is_running(),
            config: config.unwrap_or(CONFIG).into(),
            command_for_copy: read_only.map(|path| command.join(" ").replace(path, CONFIG_COPY).replace('%', "%%")),
            socket: flag(["-a", "--address"]).map(str::to_owned),
        }
    }

    /// Where containerd is to look for CNI plugins, unless the operator has chosen a directory and filled it.
    pub fn directory_for_plugins(&self) -> Result<Option<PathBuf>, StepFailure> {
        let configured = load(&self.config, OLDEST, None)?.cni_dir();
        let chosen =
            configured.filter(|directory| !PACKAGED_CNI_DIRS.iter().any(|packaged| directory == Path::new(packaged)));
        let directory = chosen.unwrap_or_else(|| CNI_DIR.into());
        Ok(Some(directory).filter(|directory| directory == Path::new(CNI_DIR) || !directory.join("loopback").exists()))
    }
}

async fn version_of(program: &Path) -> Result<(u32, u32), StepFailure> {
    let version = version_in(&ask(program, &["--version"]).await?).and_then(minor);
    version.ok_or_else(|| StepFailure::new(format!("`{} --version`", program.display()), "it names no version"))
}

fn load(path: &Path, containerd: (u32, u32), parent: Option<&Config>) -> Result<Config, StepFailure> {
    Config::parse(&read(path)?, containerd, parent).map_err(|cause| unusable(path, &cause))
}

fn unusable(config: &Path, cause: &str) -> StepFailure {
    StepFailure::new(format!("editing {}", config.display()), format!("{cause}; correct that file"))
}

pub async fn start(installation: &Installation<'_>, plan: &Plan, earlier: &PreInstallState) -> Result<(), StepFailure> {
    let found = &earlier.containerd;
    let program = found.program.clone().unwrap_or_else(|| earlier.bin_dir.join("containerd"));
    let version = version_of(&program).await?;
    let is_ours = found.program.is_none();
    if version.0 < 2 && minor(&plan.kubernetes_version) >= Some(NEEDS_CONTAINERD_2) {
        tracing::warn!("the host's containerd 1.{} does not support Kubernetes 1.36 and later; upgrade it", version.1);
    }
    let sandbox_image = sandbox_image(plan, &earlier.bin_dir).await?;
    let settings = Settings {
        cni_dir: earlier.cni_dir.as_deref().and_then(Path::to_str),
        sandbox_image: &sandbox_image,
        registries: &plan.containerd.registries,
        is_ours,
        restricts_oom_score: is_ours && lacks_capability(&read("/proc/1/status")?, CAP_SYS_RESOURCE),
    };

    let main = load(&found.config, version, None)?;
    let socket = found.socket.as_deref().or(main.socket()).unwrap_or(SOCKET).to_owned();
    // An imported file overrides the main one, and before containerd 2 it replaces the whole section.
    let mut configs = Vec::new();
    for path in imports(&found.config, &main) {
        let config = load(&path, version, Some(&main))?;
        configs.extend(config.concerns_cri().then_some((path, config)));
    }
    let mut main_path = found.config.clone();
    if let Some(command) = &found.command_for_copy {
        main_path = CONFIG_COPY.into();
        installation.write(&main_path, 0o600, &read(&found.config)?)?;
        let drop_in = format!("[Service]\nExecStart=\nExecStart={command}\n");
        installation.write_own(systemd::path("containerd.service.d/zz-byoh.conf"), &drop_in)?;
    }
    configs.insert(0, (main_path, main));
    let mut unedited = Vec::new();
    for (path, mut config) in configs {
        let mode = fs::metadata(&path).map_or(0o644, |file| file.permissions().mode() & 0o777);
        unedited.push((path.clone(), mode, read(&path)?));
        for (file, text) in config.edit(&settings).map_err(|cause| unusable(&path, &cause))? {
            installation.write(file, 0o644, &text)?;
        }
        let mode = if registries::have_logins(settings.registries) { mode & 0o600 } else { mode };
        installation.write(&path, mode, &config.text())?;
    }

    if !found.has_unit {
        add_unit(installation, &program, earlier)?;
    }
    if !Path::new(CRICTL_CONFIG).exists() {
        let endpoint = serde_json::json!(format!("unix://{socket}"));
        installation.write_own(CRICTL_CONFIG, &format!("runtime-endpoint: {endpoint}\n"))?;
    }
    installation.relabel().await?;
    systemd::reload(installation).await?;
    let started = systemd::restart(installation, UNIT).await;
    if started.is_err() && found.was_running {
        // Docker must not stay down while we wait for the next try.
        unedited.iter().try_for_each(|(path, mode, text)| installation.write(path, *mode, text))?;
        systemd::restart(installation, UNIT).await?;
    }
    started?;
    check_cri(&program, &earlier.bin_dir, &socket).await?;
    tokio::spawn(pull_ahead(plan.clone(), earlier.bin_dir.clone(), socket, sandbox_image));
    Ok(())
}

/// Gives containerd the sandbox image of the installed kubeadm, and changes nothing else. Pods outlive its restart.
pub async fn follow_kubeadm(
    installation: &Installation<'_>,
    plan: &Plan,
    earlier: &PreInstallState,
) -> Result<(), StepFailure> {
    let found = &earlier.containerd;
    let version = version_of(&found.program.clone().unwrap_or_else(|| earlier.bin_dir.join("containerd"))).await?;
    let image = sandbox_image(plan, &earlier.bin_dir).await?;
    let main_path = if found.command_for_copy.is_some() { CONFIG_COPY.into() } else { found.config.clone() };
    let (main, mut has_changed) = (load(&main_path, version, None)?, false);
    for path in imports(&found.config, &main).into_iter().chain([main_path.clone()]) {
        let mut config = load(&path, version, Some(&main).filter(|_| path != main_path))?;
        if config.replace_sandbox_image(&image).map_err(|cause| unusable(&path, &cause))? {
            let mode = fs::metadata(&path).map_or(0o600, |file| file.permissions().mode() & 0o777);
            installation.write(&path, mode, &config.text())?;
            has_changed = true;
        }
    }
    if has_changed { systemd::restart(installation, UNIT).await } else { Ok(()) }
}

/// By the bounding set in the text of `/proc/<pid>/status`. Hosts that are containers themselves may lack some.
fn lacks_capability(status: &str, capability: u32) -> bool {
    let set = status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("CapBnd:")?.trim(), 16).ok());
    set.is_some_and(|set| set & (1 << capability) == 0)
}

/// The files that a config imports, with a `*` in a file's name expanded.
fn imports(path: &Path, config: &Config) -> Vec<PathBuf> {
    let expand = |pattern: PathBuf| {
        let name = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let wanted = name(&pattern);
        let mut files = disk::list(pattern.parent().unwrap_or(&pattern)).unwrap_or_default();
        files.retain(|file| match wanted.split_once('*') {
            Some((start, end)) => name(file).strip_prefix(start).is_some_and(|rest| rest.ends_with(end)),
            None => name(file) == wanted,
        });
        files
    };
    let patterns = config.imports().into_iter().map(|import| path.parent().unwrap_or(path).join(import));
    patterns.flat_map(expand).filter(|file| file.is_file() && file != path).collect()
}

fn add_unit(installation: &Installation, program: &Path, earlier: &PreInstallState) -> Result<(), StepFailure> {
    let variable = |name: &str| env::var(name).ok();
    let no_proxy = installation.runner.proxy_bypass.no_proxy(variable);
    let proxy = proxy_settings(|name| no_proxy.clone().filter(|_| name == "NO_PROXY").or_else(|| variable(name)));
    if !proxy.is_empty() {
        installation.write(PROXY_FILE, 0o600, &proxy)?;
    }
    let program = program.display();
    let search_path = systemd::search_path(&earlier.bin_dir);
    let unit = format!(
        "[Unit]
Description=containerd container runtime
After=network.target local-fs.target dbus.service

[Service]
{search_path}
EnvironmentFile=-{PROXY_FILE}
ExecStart={program}
Type=notify
Delegate=yes
KillMode=process
Restart=always
RestartSec=5
LimitCORE=infinity
LimitNOFILE=1048576
LimitNPROC=infinity
TasksMax=infinity
OOMScoreAdjust=-999

[Install]
WantedBy=multi-user.target
"
    );
    systemd::add_unit(installation, UNIT, &unit)
}

/// The agent's proxy variables, as an `EnvironmentFile`.
fn proxy_settings(variable: impl Fn(&str) -> Option<String>) -> String {
    let line = |name: &str| {
        let value = variable(name).or_else(|| variable(&name.to_lowercase()))?;
        Some(format!("{name}=\"{}\"\n", value.replace('\\', r"\\").replace('"', "\\\"")))
    };
    ["HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY"].into_iter().filter_map(line).collect()
}

/// containerd starts even when its CRI plugin does not.
async fn check_cri(program: &Path, bin_dir: &Path, socket: &str) -> Result<(), StepFailure> {
    let ctr = program.with_file_name("ctr");
    if !ctr.exists() {
        return ask(bin_dir.join("crictl"), &[&format!("--runtime-endpoint=unix://{socket}"), "version"])
            .await
            .map(drop);
    }
    let plugins = ask(ctr, &["--address", socket, "plugins", "list", "type==io.containerd.grpc.v1,id==cri"]).await?;
    if plugins.split_whitespace().last() == Some("ok") {
        return Ok(());
    }
    let cause = "its CRI plugin did not load; `journalctl --unit containerd` says why";
    Err(StepFailure::new("starting containerd", cause))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_capability_is_missing_only_if_the_kernel_says_so() {
        let lacks = |status| lacks_capability(status, CAP_SYS_RESOURCE);
        assert_eq!(["CapBnd:\t000001fffeffffff\n", "CapBnd:\t000001ffffffffff\n", ""].map(lacks), [true, false, false]);
    }

    #[test]
    fn a_proxys_password_stays_text() {
        let proxy = proxy_settings(|name| (name == "https_proxy").then(|| r#"http://a:"\@proxy"#.into()));
        assert_eq!(proxy, "HTTPS_PROXY=\"http://a:\\\"\\\\@proxy\"\n");
    }

    #[test]
    fn imports_are_found_beside_the_config() {
        let dir = tempfile::tempdir().unwrap();
        let path = |name| dir.path().join(name);
        for name in ["config.toml", "conf.d/a.toml", "conf.d/a.toml.old"] {
            disk::write_private(&path(name), b"").unwrap();
        }
        let config = Config::parse("imports = ['conf.d/*.toml', 'config.toml', 'gone.toml']", OLDEST, None).unwrap();
        assert_eq!(imports(&path("config.toml"), &config), [path("conf.d/a.toml")]);
    }
}
