//! A file among the node's own that names the claim which made the node. A state directory that was restored from a
//! backup has an earlier claim, and this file shows that.

use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::KUBELET_DIR;
use crate::agent::host::disk;
use crate::api::host::Holder;

pub(super) const NAME: &str = "byoh-claim.json";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Marker {
    pub holder: Holder,
    pub endpoint: String,
}

impl Marker {
    /// `None` also for a node that an earlier agent has made, and for a file that is damaged.
    pub fn read() -> Option<Self> {
        disk::read_record(&path()).ok().flatten()
    }

    pub fn write(&self) -> io::Result<()> {
        if Self::read().as_ref() == Some(self) { Ok(()) } else { disk::write_record(&path(), self) }
    }
}

fn path() -> PathBuf {
    Path::new(KUBELET_DIR).join(NAME)
}
