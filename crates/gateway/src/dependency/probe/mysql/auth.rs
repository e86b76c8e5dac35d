//! The responses of MySQL's password authentication plugins.

use anyhow::Context;
use aws_lc_rs::digest::{Algorithm, SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};
use aws_lc_rs::rsa::{OAEP_SHA1_MGF1SHA1, OaepPublicEncryptingKey, PublicEncryptingKey};
use rustls::pki_types::SubjectPublicKeyInfoDer;
use rustls::pki_types::pem::PemObject;

pub(super) const NATIVE_PASSWORD: &str = "mysql_native_password";
pub(super) const CACHING_SHA2_PASSWORD: &str = "caching_sha2_password";
const SHA256_PASSWORD: &str = "sha256_password";

/// What the server sends after a `caching_sha2_password` scramble.
const FAST_AUTH_SUCCEEDED: u8 = 3;
const FULL_AUTH_REQUIRED: u8 = 4;

/// How each plugin asks for the server's RSA public key.
const SHA256_KEY_REQUEST: u8 = 1;
const CACHING_SHA2_KEY_REQUEST: u8 = 2;

const NONCE_LENGTH: usize = 20;

/// One plugin's exchange with the server.
pub(super) struct Authenticator<'a> {
    pub(super) plugin: String,
    pub(super) nonce: Vec<u8>,
    pub(super) password: &'a str,
    pub(super) is_encrypted: bool,
}

impl Authenticator<'_> {
    /// The first response. Returns `None` for a plugin that is not supported.
    pub(super) fn create_response(&self) -> Option<Vec<u8>> {
        Some(match self.plugin.as_str() {
            NATIVE_PASSWORD | CACHING_SHA2_PASSWORD if self.password.is_empty() => Vec::new(),
            NATIVE_PASSWORD => {
                self.scramble(&SHA1_FOR_LEGACY_USE_ONLY, |nonce, hash| [nonce, hash].concat())
            }
            CACHING_SHA2_PASSWORD => self.scramble(&SHA256, |nonce, hash| [hash, nonce].concat()),
            SHA256_PASSWORD if self.is_encrypted || self.password.is_empty() => {
                self.get_terminated_password()
            }
            SHA256_PASSWORD => vec![SHA256_KEY_REQUEST],
            _ => return None,
        })
    }

    /// The response to an AuthMoreData packet, if it needs one.
    pub(super) fn continue_with(&self, data: &[u8]) -> anyhow::Result<Option<Vec<u8>>> {
        Ok(match data {
            [FAST_AUTH_SUCCEEDED] => None,
            [FULL_AUTH_REQUIRED] if self.is_encrypted => Some(self.get_terminated_password()),
            [FULL_AUTH_REQUIRED] => Some(vec![CACHING_SHA2_KEY_REQUEST]),
            public_key => Some(
                self.encrypt_password(public_key).context("the server's RSA key is not usable")?,
            ),
        })
    }

    /// `H(password) XOR H(join(nonce, H(H(password))))`.
    fn scramble(
        &self,
        algorithm: &'static Algorithm,
        join: fn(&[u8], &[u8]) -> Vec<u8>,
    ) -> Vec<u8> {
        let hash = digest(algorithm, self.password.as_bytes());
        let double_hash = digest(algorithm, hash.as_ref());
        let mask = digest(algorithm, &join(self.get_nonce(), double_hash.as_ref()));
        xor_with(hash.as_ref(), mask.as_ref())
    }

    fn encrypt_password(&self, public_key_pem: &[u8]) -> Option<Vec<u8>> {
        let der = SubjectPublicKeyInfoDer::from_pem_slice(public_key_pem).ok()?;
        let key = OaepPublicEncryptingKey::new(PublicEncryptingKey::from_der(&der).ok()?).ok()?;
        let plaintext = xor_with(&self.get_terminated_password(), self.get_nonce());
        let mut buffer = vec![0; key.ciphertext_size()];
        Some(key.encrypt(&OAEP_SHA1_MGF1SHA1, &plaintext, &mut buffer, None).ok()?.to_vec())
    }

    /// The server follows the nonce with a NUL.
    fn get_nonce(&self) -> &[u8] {
        &self.nonce[..self.nonce.len().min(NONCE_LENGTH)]
    }

    fn get_terminated_password(&self) -> Vec<u8> {
        [self.password.as_bytes(), &[0]].concat()
    }
}

fn xor_with(bytes: &[u8], repeating_mask: &[u8]) -> Vec<u8> {
    bytes.iter().zip(repeating_mask.iter().cycle()).map(|(byte, mask)| byte ^ mask).collect()
}
