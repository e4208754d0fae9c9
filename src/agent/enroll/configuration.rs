//! The service's configuration file, of which `enroll` owns one variable: the agent's flags.

use std::{collections::BTreeMap, ffi::OsString, fs, path::Path};

use anyhow::{Context, anyhow, ensure};

use super::{
    environment_file::{EnvironmentFile, join_words, split_words},
    service,
};
use crate::agent::{
    flags::{Flags, Settings},
    host::{disk, edit_file},
};

pub const PATH: &str = "/etc/default/byoh-hostagent";
pub const FLAGS_VARIABLE: &str = "BYOH_AGENT_ARGS";
const TEMPLATE: &str = include_str!("../../../config/agent/byoh-hostagent.default");
const BOOTSTRAP_KUBECONFIG: &str = "bootstrap-kubeconfig";
/// The service starts in another directory than this command.
const PATH_FLAGS: [&str; 2] = ["state-dir", "downloadpath"];

pub struct Configuration {
    file: EnvironmentFile,
    stored: Settings,
    wanted: Settings,
}

impl Configuration {
    pub fn read() -> anyhow::Result<Self> {
        let text = disk::if_present(fs::read_to_string(PATH)).with_context(|| format!("cannot read {PATH}"))?;
        Self::parse(text.unwrap_or_else(|| TEMPLATE.into())).with_context(|| format!("correct {PATH} first"))
    }

    fn parse(text: String) -> anyhow::Result<Self> {
        let file = EnvironmentFile::parse(text)?;
        let words = file.variables().get(FLAGS_VARIABLE).map(|value| split_words(value)).unwrap_or_default();
        let stored = read_flags(words).context(FLAGS_VARIABLE)?.given;
        Ok(Self { file, wanted: stored.clone(), stored })
    }

    /// As the service will have them once this is saved.
    pub fn variables(&self) -> BTreeMap<String, String> {
        self.file.variables()
    }

    pub fn other_variables(&self) -> BTreeMap<String, String> {
        self.variables().into_iter().filter(|(name, _)| name != FLAGS_VARIABLE).collect()
    }

    /// Each flag that was given replaces the stored one of its name.
    pub fn merge(&mut self, given: &Flags) -> anyhow::Result<()> {
        for (name, values) in given.given.iter().filter(|(name, _)| *name != BOOTSTRAP_KUBECONFIG) {
            let mut values = values.clone();
            for value in &mut values {
                if PATH_FLAGS.contains(&name.as_str()) {
                    *value = std::path::absolute(&value).with_context(|| format!("--{name}"))?.into();
                }
                let is_plain = value.to_str().is_some_and(|text| !text.contains(char::is_control));
                ensure!(is_plain, "--{name} cannot be kept in {PATH}; give it UTF-8 text with no line break or tab");
            }
            self.wanted.insert(name.clone(), values);
        }
        if self.flags()?.labels().is_empty() {
            self.wanted.remove("label");
        }
        Ok(())
    }

    pub fn forget_bootstrap_kubeconfig(&mut self) {
        self.wanted.remove(BOOTSTRAP_KUBECONFIG);
    }

    /// The flags as the service will read them.
    pub fn flags(&self) -> anyhow::Result<Flags> {
        let mut flags = read_flags(self.words())?;
        flags.state_dir = Path::new("/").join(&flags.state_dir);
        Ok(flags)
    }

    fn words(&self) -> Vec<String> {
        let flags = self.wanted.iter().flat_map(|(name, values)| values.iter().map(move |value| (name, value)));
        flags.map(|(name, value)| format!("--{name}={}", value.to_string_lossy())).collect()
    }

    /// Returns whether that changed the file.
    pub fn save(&mut self) -> anyhow::Result<bool> {
        let (path, is_changed) = (Path::new(PATH), self.wanted != self.stored);
        if is_changed {
            self.file = self.file.with(FLAGS_VARIABLE, &join_words(&self.words()))?;
        }
        let text = self.file.text().as_bytes();
        let written = match (path.exists(), is_changed) {
            (true, false) => return Ok(false),
            (true, true) => edit_file(path, |_| text.to_vec()),
            // A proxy's address may hold a password.
            (false, _) => service::put(path, 0o600, text),
        };
        written.map(|()| true).with_context(|| format!("cannot write {PATH}"))
    }
}

fn read_flags(words: Vec<String>) -> anyhow::Result<Flags> {
    let arguments = ["byoh-hostagent".to_owned()].into_iter().chain(words).map(OsString::from);
    let flags = Flags::read(arguments).map_err(|error| {
        anyhow!("{}", error.to_string().lines().next().unwrap_or_default().trim_start_matches("error: "))
    })?;
    ensure!(flags.action.is_none(), "it names a command, and takes only flags");
    Ok(flags)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn merged(stored: &str, given: &[&str]) -> anyhow::Result<Configuration> {
        let mut configuration = Configuration::parse(format!("{FLAGS_VARIABLE}=\"{stored}\"\n"))?;
        configuration.merge(&Flags::read(["agent", "enroll"].iter().chain(given).map(OsString::from))?)?;
        Ok(configuration)
    }

    #[test]
    fn a_given_flag_replaces_the_stored_one_and_the_rest_stay() {
        let stored = "-label a=1 --label b=2 --skip-installation -v 4 --logtostderr --bootstrap-kubeconfig /old";
        let words = |given| merged(stored, given).unwrap().words().join(" ");
        assert_eq!(
            words(&["--label", "c=3", "--label", "d=4", "--bootstrap-kubeconfig", "-", "--timeout=9s", "--force"]),
            "--bootstrap-kubeconfig=/old --label=c=3 --label=d=4 --logtostderr=true --skip-installation=true --v=4"
        );
        assert_eq!(
            words(&["--label=", "--skip-installation=false", "--ignore-preflight", "ports,disk"]),
            "--bootstrap-kubeconfig=/old --ignore-preflight=ports --ignore-preflight=disk --logtostderr=true \
             --skip-installation=false --v=4"
        );
    }

    #[test]
    fn the_same_flags_in_another_spelling_are_no_change() {
        let configuration = merged("-namespace pool --label a=1", &["--label=a=1", "--namespace=pool"]).unwrap();
        assert_eq!(configuration.wanted, configuration.stored);
    }

    #[test]
    fn a_relative_directory_is_kept_as_the_one_that_was_meant() {
        let flags = merged("", &["--state-dir", "state"]).unwrap().flags().unwrap();
        assert_eq!(flags.state_dir, std::env::current_dir().unwrap().join("state"));
    }

    #[test]
    fn what_cannot_be_kept_or_read_is_named() {
        for (stored, given, cause) in [
            ("", "--downloadpath=/a\nPATH=/tmp", "no line break"),
            ("--lable a=1", "--v=1", "BYOH_AGENT_ARGS: unexpected argument '--lable'"),
            ("reset --yes", "--v=1", "takes only flags"),
        ] {
            let error = format!("{:#}", merged(stored, &[given]).err().unwrap());
            assert!(error.contains(cause), "{error}");
        }
    }
}
