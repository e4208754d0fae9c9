//! Edits containerd's config, of any version, and keeps every line that Kubernetes does not need changed.

use std::path::PathBuf;

use toml_edit::{Array, DocumentMut, Item, Table, TableLike, Value};

use super::registries;
use crate::artifacts::Registry;

const CRI: &str = "io.containerd.grpc.v1.cri";
const CRI_RUNTIME: &str = "io.containerd.cri.v1.runtime";
const CRI_IMAGES: &str = "io.containerd.cri.v1.images";
const CRI_PLUGINS: [&str; 4] = ["cri", CRI, CRI_RUNTIME, CRI_IMAGES];
const RUNC: &str = "io.containerd.runc.v2";

pub struct Settings<'a> {
    pub sandbox_image: &'a str,
    pub registries: &'a [Registry],
    /// Where we have put the CNI plugins, if we have.
    pub cni_dir: Option<&'a str>,
    /// Whether we installed this containerd.
    pub is_ours: bool,
    /// Without CAP_SYS_RESOURCE no sandbox starts, unless containerd leaves OOM scores alone.
    pub restricts_oom_score: bool,
}

pub struct Config {
    document: DocumentMut,
    /// The format whose names this containerd heeds in this file.
    version: i64,
    containerd: (u32, u32),
    has_crlf: bool,
}

impl Config {
    /// An empty text becomes the newest format that this containerd is sure to read. An error never quotes the text.
    pub fn parse(text: &str, containerd: (u32, u32), parent: Option<&Config>) -> Result<Self, String> {
        let mut document = text.parse::<DocumentMut>().map_err(|error| {
            let before = text.bytes().take(error.span().map_or(0, |span| span.start));
            format!("line {} is not valid TOML", before.filter(|&byte| byte == b'\n').count() + 1)
        })?;
        if document.is_empty() && parent.is_none() {
            document.insert("version", toml_edit::value(if containerd.0 >= 2 { 3 } else { 2 }));
        }
        let stated = document.get("version").and_then(Item::as_integer);
        let version = match stated.unwrap_or(parent.map_or(1, |parent| parent.version)) {
            // containerd 2.1 loads such a file, Docker's for one, but heeds only the newest names in it.
            ..=1 if containerd.0 >= 2 => 3,
            version => version,
        };
        Ok(Self { document, version, containerd, has_crlf: text.contains("\r\n") })
    }

    pub fn text(&self) -> String {
        let text = self.document.to_string();
        if self.has_crlf { text.replace("\r\n", "\n").replace('\n', "\r\n") } else { text }
    }

    pub fn socket(&self) -> Option<&str> {
        self.string(&["plugins", "io.containerd.server.v1.grpc", "address"]).or(self.string(&["grpc", "address"]))
    }

    pub fn imports(&self) -> Vec<&str> {
        self.strings(&["imports"])
    }

    pub fn cni_dir(&self) -> Option<PathBuf> {
        let key = |name| ["plugins", self.runtime_plugin(), "cni", name];
        self.string(&key("bin_dir")).or(self.strings(&key("bin_dirs")).first().copied()).map(PathBuf::from)
    }

    pub fn concerns_cri(&self) -> bool {
        let disabled = self.strings(&["disabled_plugins"]);
        CRI_PLUGINS.iter().any(|name| disabled.contains(name) || self.get(&["plugins", name]).is_some())
    }

    /// Returns the other files that the config now refers to.
    pub fn edit(&mut self, settings: &Settings) -> Result<Vec<(PathBuf, String)>, String> {
        if let Some(disabled) = self.document.get_mut("disabled_plugins").and_then(Item::as_array_mut) {
            disabled.retain(|name| !name.as_str().is_some_and(|name| CRI_PLUGINS.contains(&name)));
        }
        let (runtime, images) = (self.runtime_plugin(), self.images_plugin());
        self.set(&self.sandbox_image_key(), settings.sandbox_image)?;
        if settings.restricts_oom_score {
            self.set(&["plugins", runtime, "restrict_oom_score_adj"], true)?;
        }
        self.use_systemd_cgroups()?;
        settings.cni_dir.map_or(Ok(()), |directory| self.use_cni_dir(directory))?;
        if !settings.registries.is_empty() {
            self.keep_hosts_dir_in_use()?;
        }
        registries::configure(self, &["plugins", images, "registry"], settings)
    }

    /// Returns whether the config had another sandbox image.
    pub fn replace_sandbox_image(&mut self, image: &str) -> Result<bool, String> {
        let key = self.sandbox_image_key();
        if self.string(&key).is_none_or(|old| old == image) { Ok(false) } else { self.set(&key, image).map(|()| true) }
    }

    fn sandbox_image_key(&self) -> Vec<&'static str> {
        let key: &[&str] = if self.version <= 2 { &["sandbox_image"] } else { &["pinned_images", "sandbox"] };
        join(&["plugins", self.images_plugin()], key)
    }

    /// A config that names no directory has containerd's default, which is ours too.
    fn use_cni_dir(&mut self, directory: &str) -> Result<(), String> {
        let [single, several] = ["bin_dir", "bin_dirs"].map(|name| ["plugins", self.runtime_plugin(), "cni", name]);
        let listed = self.strings(&several);
        match self.string(&single) {
            Some(_) => self.set(&single, directory),
            None if listed.is_empty() || listed.contains(&directory) => Ok(()),
            None => self.set(&several, Array::from_iter([directory].into_iter().chain(listed))),
        }
    }

    /// From 2.1 on containerd pulls through its transfer service, which takes a `config_path` with a colon for one name.
    fn keep_hosts_dir_in_use(&mut self) -> Result<(), String> {
        let key = ["plugins", self.images_plugin(), "registry", "config_path"];
        let first_of_several = self.string(&key).and_then(|list| Some(list.split_once(':')?.0.to_owned()));
        match first_of_several.filter(|_| self.containerd >= (2, 1)) {
            None => Ok(()),
            // Only the newer format has that switch.
            Some(first) if self.version <= 2 => self.set(&key, first),
            Some(_) => self.set(&["plugins", CRI_IMAGES, "use_local_image_pull"], true),
        }
    }

    /// For the default runtime and all others that work like runc, since the kubelet has one driver for them all.
    fn use_systemd_cgroups(&mut self) -> Result<(), String> {
        let section = ["plugins", self.runtime_plugin(), "containerd"];
        let default = self.string(&join(&section, &["default_runtime_name"])).unwrap_or("runc").to_owned();
        let mut names = self.keys(&join(&section, &["runtimes"]));
        if !names.contains(&default) {
            names.push(default);
        }
        for name in &names {
            let kind = join(&section, &["runtimes", name, "runtime_type"]);
            // In containerd 1.x, a runtime that the file mentions loses its default type.
            if name == "runc" && self.string(&kind).is_none() {
                self.set(&kind, RUNC)?;
            }
            if self.string(&kind).is_some_and(|kind| kind.starts_with("io.containerd.runc.")) {
                self.set(&join(&section, &["runtimes", name, "options", "SystemdCgroup"]), true)?;
            }
        }
        Ok(())
    }

    fn runtime_plugin(&self) -> &'static str {
        match self.version {
            ..=1 => "cri",
            2 => CRI,
            _ => CRI_RUNTIME,
        }
    }

    fn images_plugin(&self) -> &'static str {
        if self.version <= 2 { self.runtime_plugin() } else { CRI_IMAGES }
    }

    pub(super) fn get(&self, path: &[&str]) -> Option<&Item> {
        path.iter().try_fold(self.document.as_item(), |item, key| item.get(key))
    }

    /// To containerd, an empty string is as good as none.
    pub(super) fn string(&self, path: &[&str]) -> Option<&str> {
        self.get(path)?.as_str().filter(|text| !text.is_empty())
    }

    fn strings(&self, path: &[&str]) -> Vec<&str> {
        self.get(path).and_then(Item::as_array).into_iter().flatten().filter_map(Value::as_str).collect()
    }

    pub(super) fn keys(&self, path: &[&str]) -> Vec<String> {
        let table = self.get(path).and_then(Item::as_table_like);
        table.into_iter().flat_map(TableLike::iter).map(|(key, _)| key.to_owned()).collect()
    }

    pub(super) fn set(&mut self, path: &[&str], value: impl Into<Value>) -> Result<(), String> {
        let Some((last, tables)) = path.split_last() else { return Ok(()) };
        let not_a_table = || format!("a part of {} is not a table", tables.join("."));
        let mut item = self.document.as_item_mut();
        for key in tables {
            let mut empty = Table::new();
            empty.set_implicit(true);
            let empty = if item.is_table() { Item::Table(empty) } else { toml_edit::value(empty.into_inline_table()) };
            item = item.as_table_like_mut().ok_or_else(not_a_table)?.entry(key).or_insert(empty);
        }
        let (table, mut value) = (item.as_table_like_mut().ok_or_else(not_a_table)?, value.into());
        match table.get_mut(last).and_then(Item::as_value_mut) {
            Some(old) if old.as_str().is_some() && old.as_str() == value.as_str() => {}
            Some(old) => {
                *value.decor_mut() = old.decor().clone();
                *old = value;
            }
            None => drop(table.insert(last, Item::Value(value))),
        }
        Ok(())
    }
}

pub(super) fn join<'a>(section: &[&'a str], keys: &[&'a str]) -> Vec<&'a str> {
    [section, keys].concat()
}

#[cfg(test)]
pub mod tests {
    use super::*;
    use crate::api::tests::properties::{damaged, seeded};

    pub const SETTINGS: Settings = Settings {
        sandbox_image: "example.org/pause:3.10",
        registries: &[],
        cni_dir: None,
        is_ours: false,
        restricts_oom_score: false,
    };

    pub fn edited(text: &str, containerd: (u32, u32), settings: &Settings) -> String {
        let mut config = Config::parse(text, containerd, None).unwrap();
        config.edit(settings).unwrap();
        config.text()
    }

    pub fn value(text: &str, path: &str) -> Option<String> {
        let config = Config::parse(text, (1, 7), None).unwrap();
        Some(config.get(&path.split(' ').collect::<Vec<_>>())?.to_string().trim().to_owned())
    }

    #[test]
    fn a_new_config_has_the_format_of_its_containerd() {
        let settings = Settings { is_ours: true, restricts_oom_score: true, ..SETTINGS };
        let (old, new) = (edited("", (1, 7), &settings), edited("", (2, 1), &settings));
        for (text, path, wanted) in [
            (&old, "version".into(), "2"),
            (&old, format!("plugins {CRI} sandbox_image"), "\"example.org/pause:3.10\""),
            (&old, format!("plugins {CRI} containerd runtimes runc runtime_type"), "\"io.containerd.runc.v2\""),
            (&old, format!("plugins {CRI} restrict_oom_score_adj"), "true"),
            (&new, "version".into(), "3"),
            (&new, format!("plugins {CRI_IMAGES} pinned_images sandbox"), "\"example.org/pause:3.10\""),
            (&new, format!("plugins {CRI_IMAGES} registry config_path"), "\"/etc/containerd/certs.d\""),
            (&new, format!("plugins {CRI_RUNTIME} containerd runtimes runc options SystemdCgroup"), "true"),
        ] {
            assert_eq!(value(text, &path).as_deref(), Some(wanted), "{path} in\n{text}");
        }
    }

    #[test]
    fn only_the_values_change_in_a_config_that_has_the_keys() {
        let before = "version = 3 # ours\r\n\
            disabled_plugins = ['io.containerd.snapshotter.v1.zfs', 'io.containerd.grpc.v1.cri']\r\n\
            [plugins.'io.containerd.cri.v1.images']\r\n  pinned_images = { sandbox = 'old' }\r\n\
            [plugins.'io.containerd.cri.v1.runtime'.containerd.runtimes]\r\n\
            \x20 runc.runtime_type = 'io.containerd.runc.v2'\r\n  runc.options.SystemdCgroup   = false # why\r\n\
            \x20 kata.runtime_type = 'io.containerd.kata.v2'\r\n";
        let after = before
            .replace(", 'io.containerd.grpc.v1.cri'", "")
            .replace("'old'", "\"example.org/pause:3.10\"")
            .replace("false", "true");
        assert_eq!(edited(before, (2, 0), &SETTINGS), after);
    }

    #[test]
    fn a_kept_containerd_looks_where_cni_providers_put_their_plugins() {
        let settings = Settings { cni_dir: Some("/opt/cni/bin"), ..SETTINGS };
        for (version, plugin, line, key, wanted) in [
            (2, CRI, "bin_dir = '/usr/lib/cni'", "bin_dir", Some("\"/opt/cni/bin\"")),
            (3, CRI_RUNTIME, "bin_dirs = ['/usr/lib/cni']", "bin_dirs", Some("[\"/opt/cni/bin\", \"/usr/lib/cni\"]")),
            (3, CRI_RUNTIME, "bin_dirs = ['/a', '/opt/cni/bin']", "bin_dirs", Some("['/a', '/opt/cni/bin']")),
            (2, CRI, "", "bin_dir", None),
        ] {
            let text = edited(&format!("version = {version}\n[plugins.'{plugin}'.cni]\n{line}\n"), (2, 1), &settings);
            assert_eq!(value(&text, &format!("plugins {plugin} cni {key}")).as_deref(), wanted, "{text}");
        }
    }

    #[test]
    fn a_list_of_hosts_directories_does_not_hide_our_mirrors() {
        let registries = [Registry { name: "docker.io".into(), server: Default::default(), mirrors: Vec::new() }];
        let settings = Settings { registries: &registries, ..SETTINGS };
        for (version, plugin, containerd, path, local_pull) in [
            (3, CRI_IMAGES, (2, 2), "'/a:/b'", Some("true")),
            (3, CRI_IMAGES, (2, 0), "'/a:/b'", None),
            (2, CRI, (2, 2), "\"/a\"", None),
        ] {
            let before = format!("version = {version}\n[plugins.'{plugin}'.registry]\nconfig_path = '/a:/b'\n");
            let text = edited(&before, containerd, &settings);
            assert_eq!(value(&text, &format!("plugins {plugin} registry config_path")).unwrap(), path);
            assert_eq!(value(&text, &format!("plugins {plugin} use_local_image_pull")).as_deref(), local_pull);
        }
    }

    #[test]
    fn a_broken_config_is_refused_without_being_quoted() {
        let error = Config::parse("version = 2\npassword = \"secret\n", (1, 7), None).err();
        assert_eq!(error.as_deref(), Some("line 2 is not valid TOML"));
        let mut config = Config::parse("plugins = 3", (1, 7), None).unwrap();
        assert!(config.edit(&SETTINGS).unwrap_err().contains("not a table"));
    }

    proptest::proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_damaged_file_is_refused_or_gets_the_sandbox_image(
            text in damaged(&["version = 2\n[plugins.\"io.containerd.grpc.v1.cri\"]\nsandbox_image = \"hunter2\"\n"])
        ) {
            let edit = |mut config: Config| config.edit(&Settings { is_ours: true, ..SETTINGS }).map(|_| config.document.to_string());
            match Config::parse(&text, (1, 7), None).and_then(edit) {
                Ok(edited) => proptest::prop_assert!(edited.parse::<DocumentMut>().is_ok() && edited.contains("sandbox"), "{edited}"),
                Err(fault) => proptest::prop_assert!(!fault.contains("hunter2"), "{fault}"),
            }
        }
    }
}
