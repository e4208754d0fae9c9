//! One of the workspace's binaries, in the background, on an address of its own.

use std::ffi::OsStr;

use anyhow::{Result, bail};

use crate::network::{self, Port};
use crate::paths;
use crate::process::Daemon;

pub struct Program {
    daemon: Daemon,
    _port: Port,
}

impl Program {
    /// It may open as many files as the machine allows.
    pub fn start(binary: &str, args: &[&OsStr]) -> Result<Self> {
        let port = Port::plug(network::new_address()?)?;
        let mut command = port.command();
        command.args(["bash", "-c", r#"ulimit -n hard; exec "$0" "$@""#]).arg(paths::binary(binary)?).args(args);
        Ok(Self { daemon: Daemon::spawn(&paths::unique(binary), &mut command)?, _port: port })
    }

    pub fn ensure_running(&self) -> Result<()> {
        match self.daemon.exited() {
            Some(status) => bail!("it has ended ({status}):\n{}", self.daemon.log()),
            None => Ok(()),
        }
    }
}
