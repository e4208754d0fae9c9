//! Bootstrap data: reads a cloud-config as cloud-init would, and runs it. `docs/reference/bootstrap.md` lists the differences.

mod bootstrap;
mod command;
mod command_log;
mod entry;
mod error;
mod go_template;
mod instance;
mod jinja;
mod kubeadm_config;
mod node_address;
mod provider_id;
mod scripts;
mod settings;
mod write_files;
mod yaml;

#[cfg(test)]
mod tests;

use std::fmt;

pub use bootstrap::Bootstrap;
pub use error::Error;
pub use go_template::render_go_placeholder;
pub use instance::InstanceData;
pub use settings::Changes;

use super::host::FileWrite;
use crate::api::machine::CommandFailurePolicy;
use settings::Settings;
use yaml::Node;

/// A Secret holds no more.
const MAX_DATA_BYTES: usize = 1 << 20;
/// For the data once its template is rendered, and once its aliases are expanded.
const MAX_EXPANDED_BYTES: usize = 4 << 20;
/// For all files together, once decoded.
const MAX_FILE_BYTES: usize = 16 << 20;
/// For each list.
const MAX_ENTRIES: usize = 1000;

/// Bootstrap data that has been checked in full and is ready to run.
#[derive(Clone, Default)]
pub struct CloudConfig {
    bootcmd: Vec<String>,
    /// In the order of writing, each with its place in `write_files`.
    files: Vec<(usize, FileWrite)>,
    /// How many of the files are written before the settings. The others are deferred.
    early_files: usize,
    settings: Settings,
    runcmd: Vec<String>,
    instance_id: String,
    /// From the claim, not from the data.
    pub command_failure_policy: CommandFailurePolicy,
}

impl CloudConfig {
    /// Reads the `value` and `format` of a bootstrap Secret.
    pub fn parse(value: &[u8], format: Option<&str>, instance: &InstanceData) -> Result<CloudConfig, Error> {
        let text = render(value, format, instance)?;
        let keys = match yaml::parse(&text)? {
            Node::Map(keys) => keys,
            Node::Null => return Err(Error::Empty),
            _ => return Err(Error::NotCloudConfig),
        };
        let mut config = CloudConfig { instance_id: instance.instance_id().to_owned(), ..CloudConfig::default() };
        let mut unsupported = Vec::new();
        for (key, node) in &keys {
            match key.as_str() {
                "bootcmd" => config.bootcmd = command::parse(key, entries(key, node)?, instance)?,
                "runcmd" => config.runcmd = command::parse(key, entries(key, node)?, instance)?,
                "write_files" => {
                    (config.files, config.early_files) = write_files::parse(entries(key, node)?, instance)?
                }
                key if Settings::KEYS.contains(&key) => config.settings.read(key, node)?,
                "ignition" => return Err(Error::Ignition),
                other => unsupported.push(other),
            }
        }
        if !unsupported.is_empty() {
            return Err(Error::UnsupportedKeys(error::key_names(&unsupported)));
        }
        if config.files.is_empty()
            && config.settings.is_empty()
            && config.bootcmd.iter().chain(&config.runcmd).all(|entry| entry.trim().is_empty())
        {
            return Err(Error::Empty);
        }
        config.defer_files_of_new_accounts();
        provider_id::check(&config, instance.provider_id())?;
        node_address::pin(&mut config.files, &instance.network.pinned)?;
        Ok(config)
    }

    /// Where kubeadm's configuration has etcd keep its data, if it says.
    pub fn etcd_data_dirs(&self) -> Vec<std::path::PathBuf> {
        let configs = self.files.iter().map(|(_, file)| file).filter(|file| kubeadm_config::is_one(file));
        configs.filter_map(kubeadm_config::etcd_data_dir).collect()
    }

    /// A file cannot be given to a user or a group before `users` has made it. All writes to a path keep their order.
    fn defer_files_of_new_accounts(&mut self) {
        let deferred = self.files.split_off(self.early_files);
        let needs_account =
            |file: &FileWrite| self.settings.users.iter().any(|account| account.may_create(&file.owner));
        let waiting: Vec<_> = self.files.iter().filter(|it| needs_account(&it.1)).map(|it| it.1.path.clone()).collect();
        self.files.sort_by_key(|(_, file)| waiting.contains(&file.path));
        self.early_files = self.files.partition_point(|(_, file)| !waiting.contains(&file.path));
        self.files.extend(deferred);
    }

    /// The text of the files that not everyone may read, which no output may repeat.
    fn private_text(&self) -> String {
        let private = self.files.iter().filter(|(_, file)| file.mode & 0o004 == 0);
        private.filter_map(|(_, file)| str::from_utf8(&file.content).ok()).collect::<Vec<_>>().join("\n")
    }
}

/// Shows no content, since control planes' data holds the cluster's keys.
impl fmt::Debug for CloudConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (boot, files, run) = (self.bootcmd.len(), self.files.len(), self.runcmd.len());
        write!(f, "CloudConfig({boot} bootcmd, {files} write_files, {run} runcmd)")
    }
}

/// The data as YAML text. Its header stays, as a comment, so that line numbers are those of the Secret.
fn render(value: &[u8], format: Option<&str>, instance: &InstanceData) -> Result<String, Error> {
    match format.unwrap_or_default().trim().to_ascii_lowercase().as_str() {
        "" | "cloud-config" => {}
        "ignition" => return Err(Error::Ignition),
        _ => return Err(Error::UnknownFormat),
    }
    if value.len() > MAX_DATA_BYTES {
        return Err(Error::OverLimit("is larger than 1 MiB"));
    }
    let text = str::from_utf8(value).ok().filter(|text| !text.contains('\0')).ok_or(Error::NotText)?;
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
    let header = text.trim_start().lines().next().unwrap_or_default().to_ascii_lowercase();
    if ["#!", "#include", "#cloud-boothook", "content-type:"].iter().any(|kind| header.starts_with(kind)) {
        return Err(Error::NotCloudConfig);
    }
    match header.strip_prefix("##").and_then(|rest| rest.trim_start().strip_prefix("template:")).map(str::trim) {
        Some("jinja") => jinja::render(&text, instance),
        Some(_) => Err(Error::UnknownTemplate),
        None => Ok(text),
    }
}

fn entries<'a>(key: &str, node: &'a Node) -> Result<&'a [Node], Error> {
    match node {
        Node::Null => Ok(&[]),
        Node::List(entries) if entries.len() <= MAX_ENTRIES => Ok(entries),
        Node::List(_) => Err(Error::invalid(key, "has more than 1,000 entries; move some into a script or an archive")),
        _ => Err(Error::invalid(key, "must be a list; start each entry with \"- \"")),
    }
}
