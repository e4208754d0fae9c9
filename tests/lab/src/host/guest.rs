//! Hosts with a kernel of their own: qemu guests under software emulation, reached by SSH.

use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::{Snapshot, mount};
use crate::network::{self, Tap};
use crate::process::{self, Daemon, Run};
use crate::{eventually_within, namespaces, paths, portable, registry};

const BOOT_TIMEOUT: Duration = Duration::from_secs(600);
/// The emulator forgets its translations at each switch of process, and translates a program anew at each new address.
/// So timers are coarse, and addresses are not random. The second CPU is turned on after the boot, in which the kernel
/// patches its own code: qemu 7.2 may run a stale translation of that on another CPU.
const KERNEL_ARGUMENTS: &str = "root=/dev/vda1 rw net.ifnames=0 mitigations=off cryptomgr.notests quiet highres=off norandmaps init_on_alloc=0 \
     maxcpus=1";
const QEMU_OPTIONS: &str = "-accel tcg,thread=multi,tb-size=1024 -smp 2 -nodefaults -display none \
    -serial file:/dev/stdout -device virtio-rng-pci \
    -drive file=disk.img,if=virtio,cache=unsafe,format=raw -drive file=spare.img,if=virtio,cache=unsafe,format=raw";

struct Architecture {
    qemu: &'static str,
    machine: [&'static str; 4],
    kernel_arguments: &'static str,
}

const AMD64: Architecture = Architecture {
    qemu: "qemu-system-x86_64",
    machine: ["-machine", "q35", "-cpu", "Westmere"],
    // Otherwise the guest takes the emulated HPET as its clock, which is slow to read.
    kernel_arguments: "console=ttyS0 clocksource=tsc tsc=reliable",
};
const ARM64: Architecture = Architecture {
    qemu: "qemu-system-aarch64",
    machine: ["-machine", "virt", "-cpu", "cortex-a72"],
    kernel_arguments: "console=ttyAMA0",
};

pub struct GuestSpec {
    /// A root that `hack/vm/tools.sh` makes, such as `debian-12`, or `arm64`.
    pub root: &'static str,
    pub memory_gib: u8,
    /// What else to copy onto its disk, and where.
    pub files: Vec<(PathBuf, String)>,
}

/// It has a swap partition and an empty second disk, and is gone when dropped. Its console is among the lab's logs.
pub struct Guest {
    name: String,
    address: Ipv4Addr,
    /// Its disks and its SSH key.
    directory: PathBuf,
    qemu: Daemon,
    _tap: Tap,
}

impl Guest {
    pub async fn boot(name: &str, spec: GuestSpec) -> Result<Self> {
        registry::serve().await?;
        let root = paths::tool(&format!("guest-{}/root", spec.root)).canonicalize();
        let root = root.with_context(|| format!("the lab has no guest {}; run `make vm-test`", spec.root))?;
        let (id, address) = (paths::unique(name), network::new_node_address()?);
        let directory = namespaces::state().join(&id);

        let (architecture, agent) = match spec.root {
            "arm64" => (ARM64, &[(paths::tool("arm64-agent"), portable::AGENT)][..]),
            _ => (AMD64, portable::agent_files()?),
        };

        let mut build = process::command("unshare");
        build
            .arg("--mount")
            .args((spec.root == "arm64").then(|| paths::script("with-arm64.sh")))
            .args([&paths::script("guest-disk.sh"), &root, &directory])
            .args([name, &address.to_string()]);
        build.args(agent.iter().map(|(source, target)| mount(source, target, "ro")));
        build.args(spec.files.iter().map(|(source, target)| mount(source, target, "ro")));
        Run::new(build).ok().await?;

        let tap = Tap::plug()?;
        let mut qemu = process::command(architecture.qemu);
        qemu.current_dir(&directory).args(architecture.machine).args(QEMU_OPTIONS.split_whitespace());
        qemu.args(["-m", &format!("{}G", spec.memory_gib)]);
        qemu.arg("-kernel").arg(root.join("vmlinuz")).arg("-initrd").arg(root.join("initrd.img"));
        qemu.args(["-append", &format!("{KERNEL_ARGUMENTS} {}", architecture.kernel_arguments)]);
        qemu.args(["-netdev", &format!("tap,id=lab,ifname={},script=no,downscript=no", tap.name)]);
        qemu.args(["-device", &format!("virtio-net-pci,netdev=lab,romfile=,mac={}", network::mac(address))]);
        let qemu = Daemon::spawn(&format!("{id}/console"), &mut qemu)?;
        let guest = Self { name: name.to_owned(), address, directory, qemu, _tap: tap };
        guest.wait_for_boot("").await?;
        Ok(guest)
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn address(&self) -> Ipv4Addr {
        self.address
    }

    /// Runs a bash script as root.
    pub fn run(&self, script: &str) -> Run {
        self.run_as("root", script)
    }

    /// Runs a bash script in a login session. Besides root there is `dev`, who may use sudo if the guest has it.
    pub fn run_as(&self, user: &str, script: &str) -> Run {
        let mut ssh = process::command("ssh");
        ssh.args(["-F", "none", "-o", "StrictHostKeyChecking=no", "-o", "UserKnownHostsFile=/dev/null"]);
        ssh.args([
            "-o",
            "BatchMode=yes",
            "-o",
            "LogLevel=error",
            "-o",
            "ConnectTimeout=60",
            "-o",
            "ServerAliveInterval=60",
        ]);
        ssh.arg("-i").arg(self.directory.join("key")).arg(format!("{user}@{}", self.address));
        ssh.arg(format!("bash -c '{}'", script.replace('\'', r"'\''")));
        Run::new(ssh)
    }

    /// An orderly one, by `systemctl reboot`.
    pub async fn reboot(&self) -> Result<()> {
        let boot_id = self.wait_for_boot("").await?;
        // The connection may be cut before the answer.
        self.run("systemctl reboot").await?;
        self.wait_for_boot(&boot_id).await.map(drop)
    }

    pub async fn snapshot(&self) -> Result<Snapshot> {
        Ok(Snapshot::of(&self.run(include_str!("../../scripts/guest-snapshot.sh")).ok().await?))
    }

    /// Keeps the guest's journal among the lab's logs.
    pub async fn save_journal(&self) -> Result<()> {
        let journal = self.run("journalctl --no-pager --output short-monotonic").ok().await?;
        Ok(std::fs::write(process::log_path(&format!("{}-journal", self.name)), journal)?)
    }

    /// Returns the ID of a boot other than `earlier`.
    async fn wait_for_boot(&self, earlier: &str) -> Result<String> {
        let script = "systemctl is-system-running --wait >/dev/null; cat /proc/sys/kernel/random/boot_id";
        let what = format!("{} boots", self.name);
        let booted = eventually_within(BOOT_TIMEOUT, &what, async || {
            if self.qemu.exited().is_some() || self.qemu.log().contains("Kernel panic") {
                return Ok(None);
            }
            let id = self.run(script).ok().await?;
            ensure!(id != earlier, "it has not gone down yet");
            Ok(Some(id))
        });
        booted.await?.with_context(|| format!("qemu has ended, or its kernel has panicked:\n{}", self.qemu.log()))
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        // qemu ends just after this. Whatever is left goes with the lab.
        let _ = std::fs::remove_dir_all(&self.directory);
    }
}
