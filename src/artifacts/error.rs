//! Why a download failed: where, the cause, and the remedy.

use std::{
    io::{self, ErrorKind},
    path::Path,
};

use http::StatusCode;

#[derive(Debug, thiserror::Error)]
#[error("cannot {step}: {fault}")]
pub struct Error {
    step: String,
    pub(super) fault: Fault,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum Fault {
    #[error(
        "no connection to {0}: {1}. Check the route, DNS and HTTPS_PROXY; without Internet access, use a mirror \
         (`byohctl mirror`)"
    )]
    Unreachable(String, String),
    #[error("proxy {0} did not connect: {1}. Check HTTPS_PROXY and HTTP_PROXY, or add the server to NO_PROXY")]
    Proxy(String, String),
    #[error(
        "no TLS with {0}: {1}. Check the clock and the server's name, and trust its CA: on the machine, or as ca.crt in \
         the installer config's secretRef"
    )]
    Tls(String, String),
    #[error("the transfer broke off: {0}. Check the network and the server; the next try resumes")]
    Interrupted(String),
    #[error("the server answered {}. {}", .0, remedy(*.0))]
    Status(StatusCode),
    #[error("there is no such file. {}", remedy(StatusCode::NOT_FOUND))]
    NoSuchFile,
    #[error(
        "wrong digest: it has SHA-256 {found} instead of {wanted}, and was discarded. Check a pinned digest; otherwise \
         the server's copy is damaged or was altered"
    )]
    WrongDigest { wanted: String, found: String },
    #[error("it is larger than the {} MiB that any such file takes. Check what the server has there", .0 >> 20)]
    TooLarge(u64),
    #[error("{0}. Check what the server has there")]
    Unexpected(String),
    #[error("the disk is full. Free space there, or choose another directory (the agent's --downloadpath)")]
    DiskFull,
    #[error("{0}. Check the path, its permissions and its file system")]
    Disk(io::Error),
}

fn remedy(status: StatusCode) -> &'static str {
    match status.as_u16() {
        404 | 410 => {
            "Check that this version exists for this architecture, and that a mirror or a bundle was made for it"
        }
        401 | 403 => "Check the login in the installer config's secretRef, and what a proxy allows",
        407 => "Give the proxy's login in HTTP_PROXY",
        _ => "Check the server, or use a mirror (`byohctl mirror`)",
    }
}

impl Fault {
    pub(super) fn at(self, address: &str) -> Error {
        self.during(format!("download {address}"))
    }

    pub(super) fn during(self, step: String) -> Error {
        Error { step, fault: self }
    }

    pub(super) fn may_pass(&self) -> bool {
        match self {
            Self::Unreachable(..) | Self::Proxy(..) | Self::Interrupted(_) => true,
            Self::Status(status) => status.is_server_error() || matches!(status.as_u16(), 408 | 429),
            _ => false,
        }
    }
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded => Self::DiskFull,
            _ => Self::Disk(error),
        }
    }
}

pub(super) fn writing(path: &Path) -> impl Fn(io::Error) -> Error {
    move |error| Fault::from(error).during(format!("write {}", path.display()))
}
