//! How a command fails: its exit code, and a message that says what to try next.

use anyhow::{Error, Result, anyhow};

use crate::client::{Diagnose, describe};

pub const INSTALL: &str = "run `clusterctl init --infrastructure byoh`";

/// The exit codes. Scripts rely on the numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Exit {
    Failed = 1,
    Usage = 2,
    Refused = 3,
    TimedOut = 4,
    NeedsAttention = 5,
}

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
struct Coded {
    exit: Exit,
    message: String,
}

impl Exit {
    pub fn because(self, message: impl Into<String>) -> Error {
        Coded { exit: self, message: message.into() }.into()
    }
}

pub fn exit_of(error: &Error) -> Exit {
    error.downcast_ref::<Coded>().map_or(Exit::Failed, |coded| coded.exit)
}

/// One failure for several hosts' failures, each on a line. The lowest exit code wins.
pub fn all(failures: impl IntoIterator<Item = Error>) -> Result<()> {
    let (exits, lines): (Vec<_>, Vec<_>) = failures.into_iter().map(|one| (exit_of(&one), format!("{one:#}"))).unzip();
    exits.into_iter().min().map_or(Ok(()), |exit| Err(exit.because(lines.join("\nerror: "))))
}

/// Whether the server does not know the kind at all, as opposed to one object of it.
pub fn is_unknown_kind(error: &kube::Error) -> bool {
    let kube::Error::Api(status) = error else { return false };
    status.code == 404 && status.details.as_ref().is_none_or(|details| details.name.is_empty())
}

pub fn is_webhook_down(error: &kube::Error) -> bool {
    matches!(error, kube::Error::Api(status) if status.message.contains("failed calling webhook"))
}

/// The cause of a failed request, and its remedy where there is a usual one.
pub fn explain(error: &kube::Error) -> String {
    let cause = describe(error);
    match error.code() {
        _ if is_unknown_kind(error) => {
            format!("the provider is not installed in this cluster. Check --kubeconfig and --context, or {INSTALL}")
        }
        _ if is_webhook_down(error) => format!("the manager does not answer; run `byohctl doctor` ({cause})"),
        Some(401) => format!("the server does not accept the kubeconfig's credentials ({cause})"),
        None if !matches!(error, kube::Error::SerdeError(_)) => {
            format!("{cause}. Check that --kubeconfig and --context name the management cluster, and that it is up")
        }
        _ => cause,
    }
}

pub trait Request<T> {
    /// Names what a request was for, as in "cannot *list hosts*".
    fn to(self, step: impl AsRef<str>) -> Result<T>;
}

impl<T> Request<T> for kube::Result<T> {
    fn to(self, step: impl AsRef<str>) -> Result<T> {
        self.map_err(|error| anyhow!("cannot {}: {}", step.as_ref(), explain(&error)))
    }
}
