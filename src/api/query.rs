//! Questions to a host that change nothing. They are answered beside whatever else the host does, since its logs are
//! needed most while a step hangs.
//!
//! The answer is in the ByoHost's status, which many may read. So it is encrypted to a key that the asker has made for
//! this one query: X25519, HKDF-SHA256 and ChaCha20-Poly1305. Writing a query takes the right to get Secrets.

use std::io::{Read, Write};

use base64::{Engine, prelude::BASE64_STANDARD};
use flate2::{Compression, read::GzDecoder, write::GzEncoder};
use ring::{
    aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce},
    agreement::{EphemeralPrivateKey, UnparsedPublicKey, X25519, agree_ephemeral},
    hkdf::{HKDF_SHA256, Salt},
    rand::SystemRandom,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{host::random_id, unset};

/// Compressed and in base64, any text of this size fits into an object.
pub const MAX_ANSWER_BYTES: usize = 1 << 20;
pub const MAX_LINES: i32 = 20_000;
const KEY_BYTES: usize = 32;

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
pub struct AnswerKey(EphemeralPrivateKey);

fn key_pair() -> Option<(EphemeralPrivateKey, Vec<u8>)> {
    let private = EphemeralPrivateKey::generate(&X25519, &SystemRandom::new()).ok()?;
    let public = private.compute_public_key().ok()?.as_ref().to_vec();
    Some((private, public))
}

/// Each key seals one message, so the nonce may be fixed.
fn cipher(own: EphemeralPrivateKey, theirs: &[u8]) -> Option<(LessSafeKey, Nonce)> {
    let extract = |shared: &[u8]| Salt::new(HKDF_SHA256, b"byoh answer").extract(shared);
    let secret = agree_ephemeral(own, &UnparsedPublicKey::new(&X25519, theirs), extract).ok()?;
    let key = secret.expand(&[], &CHACHA20_POLY1305).ok()?.into();
    Some((LessSafeKey::new(key), Nonce::assume_unique_for_key([0; NONCE_LEN])))
}

impl Query {
    /// `None` if the system has no random numbers.
    pub fn new(question: Question) -> Option<(Self, AnswerKey)> {
        let (private, public) = key_pair()?;
        Some((Self { id: random_id(), public_key: BASE64_STANDARD.encode(public), question }, AnswerKey(private)))
    }

    pub fn answer(&self, result: Result<String, String>) -> Answer {
        let id = self.id.clone();
        match result.and_then(|text| self.seal(&text).ok_or("publicKey is no X25519 key".into())) {
            Ok(data) => Answer { id, data, ..Answer::default() },
            Err(cause) => Answer { id, failure: super::text::printable(&cause), ..Answer::default() },
        }
    }

    fn seal(&self, text: &str) -> Option<String> {
        let (private, public) = key_pair()?;
        let (key, nonce) = cipher(private, &BASE64_STANDARD.decode(&self.public_key).ok()?)?;
        let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
        encoder.write_all(text.as_bytes()).ok()?;
        let mut sealed = encoder.finish().ok()?;
        key.seal_in_place_append_tag(nonce, Aad::from(&self.id), &mut sealed).ok()?;
        Some(BASE64_STANDARD.encode([public, sealed].concat()))
    }
}

impl AnswerKey {
    pub fn open(self, answer: &Answer) -> Result<String, String> {
        if !answer.failure.is_empty() {
            return Err(answer.failure.clone());
        }
        let open = || {
            let mut data = BASE64_STANDARD.decode(&answer.data).ok()?;
            let (public, sealed) = data.split_at_mut_checked(KEY_BYTES)?;
            let (key, nonce) = cipher(self.0, public)?;
            let compressed = key.open_in_place(nonce, Aad::from(&answer.id), sealed).ok()?;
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
