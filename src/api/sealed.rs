//! Encrypts one message to a key that its reader has made for it: X25519, HKDF-SHA256 and ChaCha20-Poly1305.
//!
//! It is for answers that pass through an object which others may read. Keys and messages are in base64.

use base64::{Engine, prelude::BASE64_STANDARD};
use ring::{
    aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce},
    agreement::{EphemeralPrivateKey, UnparsedPublicKey, X25519, agree_ephemeral},
    hkdf::{HKDF_SHA256, Salt},
    rand::SystemRandom,
};

const KEY_BYTES: usize = 32;

pub struct OneTimeKey {
    private: EphemeralPrivateKey,
    public: Vec<u8>,
}

impl OneTimeKey {
    /// `None` if the system has no random numbers.
    pub fn generate() -> Option<Self> {
        let private = EphemeralPrivateKey::generate(&X25519, &SystemRandom::new()).ok()?;
        Some(Self { public: private.compute_public_key().ok()?.as_ref().to_vec(), private })
    }

    pub fn public_key(&self) -> String {
        BASE64_STANDARD.encode(&self.public)
    }

    /// `None` unless it was sealed to this key, for this `context`.
    pub fn open(self, context: &str, sealed: &str) -> Option<Vec<u8>> {
        let mut data = BASE64_STANDARD.decode(sealed).ok()?;
        let (public, sealed) = data.split_at_mut_checked(KEY_BYTES)?;
        let (key, nonce) = self.cipher(public)?;
        Some(key.open_in_place(nonce, Aad::from(context), sealed).ok()?.to_vec())
    }

    /// Each key seals one message, so the nonce may be fixed.
    fn cipher(self, theirs: &[u8]) -> Option<(LessSafeKey, Nonce)> {
        let extract = |shared: &[u8]| Salt::new(HKDF_SHA256, b"byoh answer").extract(shared);
        let secret = agree_ephemeral(self.private, &UnparsedPublicKey::new(&X25519, theirs), extract).ok()?;
        let key = secret.expand(&[], &CHACHA20_POLY1305).ok()?.into();
        Some((LessSafeKey::new(key), Nonce::assume_unique_for_key([0; NONCE_LEN])))
    }
}

/// `None` if `public_key` is no X25519 key.
pub fn seal(public_key: &str, context: &str, mut message: Vec<u8>) -> Option<String> {
    let own = OneTimeKey::generate()?;
    let public = own.public.clone();
    let (key, nonce) = own.cipher(&BASE64_STANDARD.decode(public_key).ok()?)?;
    key.seal_in_place_append_tag(nonce, Aad::from(context), &mut message).ok()?;
    Some(BASE64_STANDARD.encode([public, message].concat()))
}
