//! The bootstrap kubeconfig that `enroll` was given.

use std::{
    fmt,
    fs::File,
    io::{self, IsTerminal, Read},
    path::{Path, PathBuf},
};

use anyhow::{Context, anyhow, ensure};

use crate::{
    agent::credentials::Credentials,
    api::text::printable,
    client::kubeconfig::{self, current_cluster},
};

const STANDARD_INPUT: &str = "-";
const MAX_BYTES: u64 = 1 << 20;

pub struct Token {
    pub file: PathBuf,
    pub content: Vec<u8>,
    server: String,
    namespace: Option<String>,
}

impl Token {
    pub fn read(file: &Path) -> anyhow::Result<Self> {
        let mut token = Self { file: file.into(), content: Vec::new(), server: String::new(), namespace: None };
        match token.fill() {
            Ok(()) => Ok(token),
            Err(error) => Err(anyhow!("cannot use {token}: {error:#}; give it what `byohctl token create` prints")),
        }
    }

    fn fill(&mut self) -> anyhow::Result<()> {
        let source: Box<dyn Read> = if self.file == Path::new(STANDARD_INPUT) {
            if io::stdin().is_terminal() {
                eprintln!("Paste the bootstrap kubeconfig, then press Ctrl-D.");
            }
            Box::new(io::stdin())
        } else {
            Box::new(File::open(&self.file)?)
        };
        ensure!((source.take(MAX_BYTES).read_to_end(&mut self.content)? as u64) < MAX_BYTES, "it is far too long");
        let kubeconfig = kubeconfig::resolve_paths(kubeconfig::parse(&self.content)?, &self.file);
        self.server = current_cluster(&kubeconfig)?.server.context("it names no server")?;
        let context = kubeconfig.contexts.into_iter().find(|it| Some(&it.name) == kubeconfig.current_context.as_ref());
        self.namespace = context.and_then(|named| named.context?.namespace);
        Ok(())
    }

    /// Only a warning, since a playbook keeps its old token after the hosts were handed over to another cluster.
    pub fn warn_if_for_elsewhere(&self, enrolled: &Credentials) {
        let namespace = self.namespace.as_ref().unwrap_or(&enrolled.user.namespace);
        if self.server != enrolled.server() || *namespace != enrolled.user.namespace {
            tracing::warn!(
                "the token is for namespace {} of {}, but this host stays in namespace {} of {}; --force would use it",
                printable(namespace),
                printable(&self.server),
                enrolled.user.namespace,
                enrolled.server()
            );
        }
    }
}

/// Where it came from.
impl fmt::Display for Token {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if self.file == Path::new(STANDARD_INPUT) {
            write!(f, "the bootstrap kubeconfig on standard input")
        } else {
            write!(f, "the bootstrap kubeconfig {}", self.file.display())
        }
    }
}
