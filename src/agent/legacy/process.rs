//! Finds a Go agent that still runs. It takes no lock, and would bootstrap and reset the host beside us.

use std::{
    fs::{self, File},
    io::{self, Read, Seek, SeekFrom},
    os::unix::fs::MetadataExt,
    path::Path,
};

use anyhow::bail;

use crate::agent::credentials::takeover;

/// Go notes a binary's main package at the start of its writable data, whatever the file is called.
const MAIN_PACKAGE: &[u8] = b"/cluster-api-provider-bringyourownhost/agent\n";
const BUILD_INFO_BYTES: u64 = 64 * 1024;

pub fn refuse_beside_go_agent(state_dir: &std::path::Path) -> anyhow::Result<()> {
    let pids = fs::read_dir("/proc").into_iter().flatten().flatten();
    let mut pids = pids.filter_map(|entry| entry.file_name().to_str()?.parse::<u32>().ok());
    // While the credentials are v0.5.0's no agent of ours has run here, so the name alone gives away a packed binary.
    let by_name = takeover::is_due(state_dir);
    match pids.find(|pid| is_go_agent(*pid, by_name)) {
        None => Ok(()),
        Some(pid) => bail!(
            "v0.5.0's agent is still running (process {pid}); stop it, and disable whatever starts it. A node is not \
             disturbed by that"
        ),
    }
}

fn is_go_agent(pid: u32, by_name: bool) -> bool {
    let inode = |path: String| fs::metadata(path).ok().map(|file| (file.dev(), file.ino()));
    let shares = |link| inode(format!("/proc/{pid}/{link}")) == inode(format!("/proc/self/{link}"));
    // One in a container is another host's.
    if shares("exe") || !shares("root") {
        return false;
    }
    let has_its_name = || {
        let line = fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
        let line = String::from_utf8_lossy(&line);
        let program = line.split('\0').next().and_then(|path| path.rsplit('/').next());
        program.is_some_and(|name| name.starts_with("byoh-hostagent"))
    };
    is_built_from_go_agent(format!("/proc/{pid}/exe").as_ref()).unwrap_or(false) || (by_name && has_its_name())
}

fn is_built_from_go_agent(program: &Path) -> io::Result<bool> {
    const LOADED: u64 = 1;
    const WRITABLE: u64 = 2;
    const HEADER_BYTES: u64 = 56;
    let mut file = File::open(program)?;
    let mut read = |offset, length| {
        let mut bytes = Vec::new();
        file.seek(SeekFrom::Start(offset))?;
        file.by_ref().take(length).read_to_end(&mut bytes).map(|_| bytes)
    };
    let number = |bytes: &[u8], at: usize, length: usize| {
        bytes.get(at..at + length).unwrap_or_default().iter().rev().fold(0, |sum, byte| sum << 8 | u64::from(*byte))
    };
    let header = read(0, 64)?;
    if !header.starts_with(b"\x7fELF\x02\x01") {
        return Ok(false);
    }
    let segments = read(number(&header, 32, 8), number(&header, 56, 2).min(64) * HEADER_BYTES)?;
    for segment in segments.chunks(HEADER_BYTES as usize) {
        if number(segment, 0, 4) == LOADED && number(segment, 4, 4) & WRITABLE != 0 {
            let start = read(number(segment, 8, 8), number(segment, 32, 8).min(BUILD_INFO_BYTES))?;
            if start.windows(MAIN_PACKAGE.len()).any(|window| window == MAIN_PACKAGE) {
                return Ok(true);
            }
        }
    }
    Ok(false)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A 64-bit binary of one segment.
    fn program(flags: u8, content: &str) -> Vec<u8> {
        let mut bytes = [0; 120];
        bytes[..6].copy_from_slice(b"\x7fELF\x02\x01");
        (bytes[32], bytes[56]) = (64, 1);
        (bytes[64], bytes[68], bytes[72], bytes[96]) = (1, flags, 120, 255);
        [&bytes[..], content.as_bytes()].concat()
    }

    #[test]
    fn the_go_agent_is_known_by_its_build_information_however_the_file_is_cut() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let is_it = |bytes: &[u8]| fs::write(&file, bytes).and_then(|()| is_built_from_go_agent(file.path())).unwrap();
        let path = "path\tgithub.com/vmware-tanzu/cluster-api-provider-bringyourownhost";
        let agent = program(6, &format!("{path}/agent\n"));
        assert!(is_it(&agent));
        assert!(!is_it(&program(4, &format!("{path}/agent\n"))), "a program that merely names it, as ours does");
        assert!(!is_it(&program(6, &format!("{path}\n"))), "its manager");
        (0..agent.len()).for_each(|length| assert!(!is_it(&agent[..length])));
        assert!(!is_built_from_go_agent("/proc/self/exe".as_ref()).unwrap());
    }
}
