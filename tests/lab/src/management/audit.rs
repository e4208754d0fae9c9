//! The API server's record of all writes, and of the agents' reads.

use std::fs;
use std::path::Path;

use anyhow::Result;
use k8s_openapi::jiff::Timestamp;
use serde_json::Value;

pub(super) const POLICY: &str = "\
apiVersion: audit.k8s.io/v1
kind: Policy
omitStages: [RequestReceived]
rules:
  - level: Metadata
    verbs: [create, update, patch, delete, deletecollection]
  - level: Metadata
    userGroups: ['byoh:agents']
    verbs: [get, list]
  - level: Metadata
    userGroups: ['byoh:agents']
    verbs: [watch]
    omitStages: [ResponseComplete]
";

/// One request, refused or not. What does not apply is empty.
#[derive(Clone, Debug)]
pub struct Write {
    pub user: String,
    pub verb: String,
    pub resource: String,
    pub subresource: String,
    pub namespace: String,
    pub name: String,
    pub code: u64,
    pub received: Timestamp,
    pub answered: Timestamp,
}

pub(super) fn read(log: &Path) -> Result<Vec<Write>> {
    let log = fs::read_to_string(log)?;
    // The last line may be half written.
    let lines = log.split_inclusive('\n').filter(|line| line.ends_with('\n'));
    lines.map(|line| Ok(parse(&serde_json::from_str(line)?))).collect()
}

fn parse(event: &Value) -> Write {
    let text = |pointer| event.pointer(pointer).and_then(Value::as_str).unwrap_or_default().to_owned();
    Write {
        user: text("/user/username"),
        verb: text("/verb"),
        resource: text("/objectRef/resource"),
        subresource: text("/objectRef/subresource"),
        namespace: text("/objectRef/namespace"),
        name: text("/objectRef/name"),
        code: event["responseStatus"]["code"].as_u64().unwrap_or_default(),
        received: text("/requestReceivedTimestamp").parse().unwrap_or_default(),
        answered: text("/stageTimestamp").parse().unwrap_or_default(),
    }
}
