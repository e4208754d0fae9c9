//! What a failed request means.

use std::error::Error;

use crate::api::text::printable;

pub trait Diagnose {
    /// The HTTP status, if the server answered.
    fn code(&self) -> Option<u16>;

    /// Why the server's certificate was not accepted, if that is what failed.
    fn certificate_fault(&self) -> Option<&rustls::CertificateError>;

    fn is_not_found(&self) -> bool {
        self.code() == Some(404)
    }

    fn is_conflict(&self) -> bool {
        self.code() == Some(409)
    }
}

impl Diagnose for kube::Error {
    fn code(&self) -> Option<u16> {
        match self {
            Self::Api(status) => Some(status.code),
            _ => None,
        }
    }

    fn certificate_fault(&self) -> Option<&rustls::CertificateError> {
        causes(self).find_map(|cause| match cause.downcast_ref() {
            Some(rustls::Error::InvalidCertificate(fault)) => Some(fault),
            _ => None,
        })
    }
}

/// The error, and each of its sources in turn.
pub fn causes<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    // `source` on an I/O error skips the error that it wraps.
    std::iter::successors(Some(error), |&error| match error.downcast_ref::<std::io::Error>() {
        Some(io) => io.get_ref().map(|inner| inner as &(dyn Error + 'static)),
        None => error.source(),
    })
}

/// The server's own words, or the root cause when there was no answer.
pub fn describe(error: &kube::Error) -> String {
    match error {
        kube::Error::Api(status) => printable(&status.message),
        // The parser's message could quote a Secret.
        kube::Error::SerdeError(_) => "the server's answer could not be decoded".into(),
        _ => causes(error).last().map(|cause| printable(&cause.to_string())).unwrap_or_default(),
    }
}
