//! Turns `bootcmd` and `runcmd` into the commands that `shell.sh` runs: their text, their names, and what it must know.

use std::io;
use std::ops::Range;
use std::path::Path;

use super::{CloudConfig, command, command_log};
use crate::agent::host::disk;
use crate::api::machine::CommandFailurePolicy;

pub(super) const BOOTCMD: &str = "bootcmd";
pub(super) const RUNCMD: &str = "runcmd";
/// How Cluster API's command goes on after kubeadm.
const WRITES_SENTINEL: &str = "&& echo success";

/// One entry of a list, or several that make one command together.
#[derive(Debug)]
pub(super) struct Script {
    pub name: String,
    pub text: String,
    pub reboots: bool,
    is_kubeadm: bool,
    starts_node: bool,
    is_optional: bool,
}

/// The scripts of `bootcmd`, and those of `runcmd`.
pub(super) async fn of(config: &CloudConfig, sentinel: &Path) -> io::Result<[Vec<Script>; 2]> {
    let (bootcmd, runcmd) = (whole_commands(&config.bootcmd).await?, whole_commands(&config.runcmd).await?);
    // Cluster API's own command is the one that writes the sentinel. Beside it, "kubeadm join" is likely mere text.
    let runs_kubeadm = |text: &str| command::kubeadm_action(text).is_some();
    let is_cluster_apis = |text: &str| runs_kubeadm(text) && text.contains(&*sentinel.to_string_lossy());
    let kubeadm_entry = config.runcmd.iter().position(|entry| is_cluster_apis(entry));
    let from_cluster_api = runcmd.iter().any(|(_, text)| is_cluster_apis(text));
    let is_kubeadm = |text: &str| if from_cluster_api { is_cluster_apis(text) } else { runs_kubeadm(text) };
    let has_kubeadm = runcmd.iter().any(|(_, text)| is_kubeadm(text));
    // Where kubeadm's command is not known, any failure could be the node's.
    let goes_on = config.command_failure_policy == CommandFailurePolicy::Continue && has_kubeadm;

    let script = |list: &str, (entries, text): (Range<usize>, String)| {
        let is_kubeadm = list == RUNCMD && is_kubeadm(&text);
        let (field, entries) = users_field(list, entries, kubeadm_entry);
        let name = command::step_name(field, &entries, &text, is_kubeadm);
        let reboots = !is_kubeadm && config.may_reboot(&text);
        // The sentinel is under /run, so the success goes on disk before it.
        let recording = format!(r#"&& __byoh_note_success "$__byoh_entry" {WRITES_SENTINEL}"#);
        let text = if is_kubeadm && from_cluster_api { text.replacen(WRITES_SENTINEL, &recording, 1) } else { text };
        let starts_node = list == RUNCMD && !has_kubeadm && command::starts_node(&text);
        // k3s's data pipes a download into sh, and writes the sentinel even if the download has failed.
        let pipes_installer = !has_kubeadm && text.starts_with("curl ") && text.contains(&*sentinel.to_string_lossy());
        let text = if pipes_installer { format!("(set -o pipefail; {text}\n)") } else { text };
        Script { name, text, reboots, is_kubeadm, starts_node, is_optional: goes_on && !is_kubeadm }
    };
    Ok([(BOOTCMD, bootcmd), (RUNCMD, runcmd)].map(|(list, all)| all.into_iter().map(|it| script(list, it)).collect()))
}

async fn whole_commands(entries: &[String]) -> io::Result<Vec<(Range<usize>, String)>> {
    let runs = command::whole_commands(entries).await.map_err(disk::at(Path::new("bash")))?;
    Ok(runs.into_iter().map(|run| (run.clone(), entries[run].join("\n"))).collect())
}

/// The KubeadmConfig's field that these entries came from, and their indexes in it. Cluster API puts its own command,
/// at `kubeadm_entry`, between the user's two lists.
fn users_field(list: &str, entries: Range<usize>, kubeadm_entry: Option<usize>) -> (&str, Range<usize>) {
    match kubeadm_entry {
        Some(_) if list == BOOTCMD => ("bootCommands", entries),
        Some(kubeadm) if entries.end <= kubeadm => ("preKubeadmCommands", entries),
        Some(kubeadm) if entries.start > kubeadm => {
            ("postKubeadmCommands", entries.start - kubeadm - 1..entries.end - kubeadm - 1)
        }
        _ => (list, entries),
    }
}

impl CloudConfig {
    /// By the command's own text, or by that of a script which the same data writes and the command names.
    fn may_reboot(&self, text: &str) -> bool {
        let named = self.files.iter().filter(|(_, file)| text.contains(&*file.path.to_string_lossy()));
        let mut scripts = named.filter_map(|(_, file)| str::from_utf8(&file.content).ok());
        command::calls_reboot(text) || scripts.any(command::calls_reboot)
    }
}

/// Writes each script where the shell looks for it, the first with `preamble` before it.
pub(super) fn write(directory: &Path, scripts: &[Script], preamble: &str) -> io::Result<()> {
    disk::create_private_dir(directory)?;
    for (index, script) in scripts.iter().enumerate() {
        let text = format!("{}{}\n", if index == 0 { preamble } else { "" }, script.text);
        disk::write_private(&command_log::path(directory, index, command_log::SCRIPT), text.as_bytes())?;
        let facts = [
            (script.is_kubeadm, command_log::KUBEADM),
            (script.is_kubeadm && command::kubeadm_action(&script.text) == Some("join"), command_log::JOIN),
            (script.starts_node, command_log::STARTS_NODE),
            (script.is_optional, command_log::OPTIONAL),
            (script.reboots, command_log::REBOOTS),
        ];
        for (_, fact) in facts.into_iter().filter(|(holds, _)| *holds) {
            disk::mark(&command_log::path(directory, index, fact))?;
        }
    }
    Ok(())
}
