//! Why a reconcile failed.

use std::{fmt::Display, time::Duration};

use crate::client::{Diagnose, describe};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The message names the step, the object and the cause. It is safe to show in a condition.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {step} {object}: {}", describe(source))]
    Request { step: &'static str, object: String, source: Box<kube::Error> },
    #[error("cannot generate a token: the operating system's random number generator failed")]
    NoRandomNumbers,
    /// An object is not as it must be. The message has the remedy.
    #[error("{0}")]
    Unusable(String),
    #[error("the reconcile panicked")]
    Panicked,
    #[error("the reconcile did not finish within {} s", .0.as_secs())]
    TimedOut(Duration),
}

impl Error {
    /// The HTTP status, if an API server answered.
    pub fn code(&self) -> Option<u16> {
        match self {
            Self::Request { source, .. } => source.code(),
            Self::NoRandomNumbers | Self::Unusable(_) | Self::Panicked | Self::TimedOut(_) => None,
        }
    }

    pub fn is_conflict(&self) -> bool {
        self.code() == Some(409)
    }

    pub fn is_not_found(&self) -> bool {
        self.code() == Some(404)
    }

    /// Whether the object was changed or deleted after it was read. That is routine, and is only retried.
    pub fn is_stale(&self) -> bool {
        self.is_conflict() || self.is_not_found()
    }
}

pub trait WithStep<T> {
    /// Says what the request was for: `.step("delete Secret", key)` fails with "cannot delete Secret a/b: ...".
    fn step(self, step: &'static str, object: impl Display) -> Result<T>;
}

impl<T> WithStep<T> for kube::Result<T> {
    fn step(self, step: &'static str, object: impl Display) -> Result<T> {
        self.map_err(|source| Error::Request { step, object: object.to_string(), source: Box::new(source) })
    }
}

#[cfg(test)]
mod tests {
    use std::error::Error as _;

    use super::*;

    #[test]
    fn a_failed_request_names_the_step_and_the_object_and_keeps_its_cause() {
        let timeout = kube::Result::<()>::Err(kube::Error::Service("no answer within 15 s".into()));
        let error = timeout.step("delete Secret", "pool/data").unwrap_err();
        assert_eq!(error.to_string(), "cannot delete Secret pool/data: no answer within 15 s");
        assert!(error.source().is_some() && !error.is_stale());
    }
}
