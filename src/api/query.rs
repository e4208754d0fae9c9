//! Questions to a host that change nothing. They are answered beside whatever else the host does, since its logs are
//! needed most while a step hangs.
//!
//! The answer is in the ByoHost's status, which many may read. So it is encrypted to a key that the asker has made for
//! this one query. Writing a query takes the right to get Secrets.

use std::io::{Read, Write};

use flate2::{Compression, read::GzDecoder, write::GzEncoder};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    host::random_id,
    sealed::{self, OneTimeKey},
    unset,
};

/// Compressed and in base64, any text of this size fits into an object.
pub const MAX_ANSWER_BYTES: usize = 1 << 20;
pub const MAX_LINES: i32 = 20_000;

/// A question to the host's agent. Written by byohctl, which removes it again.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Query {
    /// A random ID.
    #[schemars(regex(pattern = r"^[a-z0-9]{6,64}$"))]
    pub id: String,
    /// The X25519 key to which the answer is encrypted, in base64.
    pub public_key: String,
    #[serde(flatten)]
    pub question: Question,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Question {
    /// Asks for the end of a log.
    #[serde(skip_serializing_if = "unset")]
    pub logs: Option<Logs>,
    /// Asks for a list of the cluster's snapshots of etcd.
    #[serde(skip_serializing_if = "unset")]
    pub etcd_snapshots: Option<ListSnapshots>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Logs {
    /// agent, kubelet, containerd or bootstrap.
    pub unit: String,
    /// How many lines at most.
    #[schemars(range(min = 1, max = MAX_LINES))]
    pub lines: i32,
}

#[derive(
    Clone, Copy, Debug, PartialEq, clap::ValueEnum, strum::EnumString, strum::IntoStaticStr, strum::VariantArray,
)]
#[strum(serialize_all = "lowercase")]
pub enum LogUnit {
    #[value(alias = "byoh-hostagent")]
    Agent,
    Kubelet,
    Containerd,
    Bootstrap,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ListSnapshots {
    /// A directory to look in, besides the agent's own.
    #[serde(skip_serializing_if = "unset")]
    pub directory: String,
}

/// The agent's answer to spec.query. It is removed with the query, or after a minute.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Answer {
    /// The query's ID.
    pub id: String,
    /// The answer, compressed and encrypted, in base64.
    pub data: String,
    /// Why there is none.
    pub failure: String,
}

/// Opens the answer to one query.
pub struct AnswerKey(OneTimeKey);

impl Query {
    /// `None` if the system has no random numbers.
    pub fn new(question: Question) -> Option<(Self, AnswerKey)> {
        let key = OneTimeKey::generate()?;
        Some((Self { id: random_id(), public_key: key.public_key(), question }, AnswerKey(key)))
    }

    pub fn answer(&self, result: Result<String, String>) -> Answer {
        let id = self.id.clone();
        match result.and_then(|text| self.seal(&text).ok_or("publicKey is no X25519 key".into())) {
            Ok(data) => Answer { id, data, ..Answer::default() },
            Err(cause) => Answer { id, failure: super::text::printable(&cause), ..Answer::default() },
        }
    }

    fn seal(&self, text: &str) -> Option<String> {
        let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
        encoder.write_all(text.as_bytes()).ok()?;
        sealed::seal(&self.public_key, &self.id, encoder.finish().ok()?)
    }
}

impl AnswerKey {
    pub fn open(self, answer: &Answer) -> Result<String, String> {
        if !answer.failure.is_empty() {
            return Err(answer.failure.clone());
        }
        let open = || {
            let compressed = self.0.open(&answer.id, &answer.data)?;
            let mut text = Vec::new();
            GzDecoder::new(&*compressed).take(MAX_ANSWER_BYTES as u64).read_to_end(&mut text).ok()?;
            Some(String::from_utf8_lossy(&text).into_owned())
        };
        open().ok_or("its answer is damaged".into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_asker_reads_an_answer_and_only_so_much_of_it() {
        let new = || Query::new(Question::default()).unwrap();
        let ((query, key), (_, other_key)) = (new(), new());
        let answer = query.answer(Ok("a".repeat(2 * MAX_ANSWER_BYTES)));
        assert_eq!(other_key.open(&answer), Err("its answer is damaged".into()));
        assert_eq!(key.open(&answer), Ok("a".repeat(MAX_ANSWER_BYTES)));
        for data in ["", "?", "AAAA"] {
            assert!(new().1.open(&Answer { data: data.into(), ..answer.clone() }).is_err());
        }
        assert_eq!(
            Query { public_key: "AAAA".into(), ..query }.answer(Ok("a".into())).failure,
            "publicKey is no X25519 key"
        );
    }
}
