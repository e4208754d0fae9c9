//! Why bootstrap data is refused. No message quotes the data, which holds secrets.

const MAX_NAMED_KEYS: usize = 10;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error(
        "the bootstrap data is empty; check the key \"value\" of the bootstrap Secret, and that no installer has \
         overwritten that Secret"
    )]
    Empty,
    #[error("the bootstrap data is Ignition, which is not supported; set the KubeadmConfig's format to cloud-config")]
    Ignition,
    #[error("the bootstrap Secret's format is not supported; set it to cloud-config")]
    UnknownFormat,
    #[error("the bootstrap data is not UTF-8 text; store it as UTF-8, and not compressed")]
    NotText,
    #[error("the bootstrap data is not a cloud-config; give a YAML mapping of bootcmd, write_files and runcmd")]
    NotCloudConfig,
    #[error(
        "the bootstrap data's template type is not supported; start it with \"## template: jinja\" or drop that line"
    )]
    UnknownTemplate,
    #[error("the bootstrap data {0}, which is the limit; make it smaller, and fetch large files with a command")]
    OverLimit(&'static str),
    #[error(
        "the bootstrap data's jinja fails at line {line}: {problem}; correct it, or put text that is not jinja between \
         {{% raw %}} and {{% endraw %}}"
    )]
    Jinja { line: usize, problem: String },
    #[error("the bootstrap data is not valid YAML at line {line}: {problem}")]
    Yaml { line: usize, problem: &'static str },
    #[error(
        "the bootstrap data has unsupported keys: {0}; only bootcmd, write_files, mounts, users, ntp and runcmd are \
         run, so remove the others or do their work in preKubeadmCommands"
    )]
    UnsupportedKeys(String),
    #[error("{place} in the bootstrap data {problem}")]
    Invalid { place: String, problem: String },
    #[error(
        "the bootstrap data uses {{{{ .DefaultNetworkInterfaceName }}}}, but this host has neither a default route \
         nor an interface on the endpoint's subnet; give the agent --node-interface"
    )]
    NoDefaultInterface,
    #[error(
        "the bootstrap data gives the kubelet the providerID {0}, which is not this host's, so the Machine would never \
         get its Node; remove provider-id from kubeletExtraArgs in the template, or set it to \
         {{{{ ds.meta_data.provider_id }}}}"
    )]
    ProviderId(String),
}

impl Error {
    pub(super) fn invalid(place: &str, problem: impl Into<String>) -> Self {
        Self::Invalid { place: place.to_owned(), problem: problem.into() }
    }
}

/// Lists the keys that look like names. Wrong indentation can turn any line of a file into a key.
pub(super) fn key_names(keys: &[&str]) -> String {
    let is_name =
        |key: &str| (1..=32).contains(&key.len()) && key.chars().all(|c| c.is_ascii_alphabetic() || "_-".contains(c));
    let names = keys.iter().take(MAX_NAMED_KEYS).map(|&key| if is_name(key) { key } else { "(not a name)" });
    names.chain((keys.len() > MAX_NAMED_KEYS).then_some("...")).collect::<Vec<_>>().join(", ")
}
