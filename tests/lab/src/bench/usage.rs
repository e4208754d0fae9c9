//! What the kernel says that a process has used.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail};

/// The unit of the times in `/proc`.
const TICK: Duration = Duration::from_millis(10);
/// The kernel keeps no more of a program's name.
const NAME_LENGTH: usize = 15;

pub struct Process(PathBuf);

impl Process {
    /// The lab's one process of this program. The lab sees no others.
    pub fn of(program: &str) -> Result<Self> {
        let name = &program[..program.len().min(NAME_LENGTH)];
        let runs_it =
            |directory: &PathBuf| fs::read_to_string(directory.join("comm")).is_ok_and(|it| it.trim_end() == name);
        let found: Vec<_> = fs::read_dir("/proc")?.flatten().map(|entry| entry.path()).filter(runs_it).collect();
        let [directory] = &found[..] else { bail!("{} processes run {program}", found.len()) };
        Ok(Self(directory.clone()))
    }

    pub fn manager() -> Result<Self> {
        Self::of("byoh-controller-manager")
    }

    /// In user and kernel mode, with that of the programs it has run.
    pub fn cpu(&self) -> Result<Duration> {
        let stat = fs::read_to_string(self.0.join("stat"))?;
        let after_name = stat.rsplit(')').next().unwrap_or_default().split_whitespace();
        Ok(TICK * after_name.skip(11).take(4).map(str::parse::<u32>).sum::<Result<u32, _>>()?)
    }

    /// The most that was ever resident, the program's own pages included.
    pub fn peak_mib(&self) -> Result<f64> {
        let status = fs::read_to_string(self.0.join("status"))?;
        let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).context("no VmHWM")?;
        Ok(line.trim_end_matches("kB").trim().parse::<f64>()? / 1024.0)
    }

    /// The bytes that its network namespace has sent and received, with their Ethernet headers.
    pub fn traffic(&self) -> Result<u64> {
        let devices = fs::read_to_string(self.0.join("net/dev"))?;
        let counters = devices.lines().find_map(|line| line.trim().strip_prefix("eth0:")).context("no eth0")?;
        Ok(counters.split_whitespace().step_by(8).map(str::parse::<u64>).sum::<Result<u64, _>>()?)
    }

    /// The established TCP connections of its network namespace.
    pub fn connections(&self) -> Result<usize> {
        let v6 = fs::read_to_string(self.0.join("net/tcp6")).unwrap_or_default();
        let sockets = fs::read_to_string(self.0.join("net/tcp"))? + &v6;
        Ok(sockets.lines().filter(|line| line.split_whitespace().nth(3) == Some("01")).count())
    }
}

/// The processor, and how busy it is.
pub fn machine() -> Result<String> {
    let (processors, load) = (fs::read_to_string("/proc/cpuinfo")?, fs::read_to_string("/proc/loadavg")?);
    let model = processors.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
    Ok(format!(
        "{} cores of {}, whose load average at the start was {}",
        std::thread::available_parallelism()?,
        model.map_or(std::env::consts::ARCH, |(_, model)| model),
        load.split(' ').next().unwrap_or_default()
    ))
}

/// For how long a hypervisor has kept the processors waiting since the machine started, summed over them.
pub fn stolen() -> Result<Duration> {
    let stat = fs::read_to_string("/proc/stat")?;
    Ok(TICK * stat.split_whitespace().nth(8).context("/proc/stat has no steal time")?.parse()?)
}
