//! Hashes that are equal on every gateway, random bytes, and unique IDs.

/// Keyed BLAKE3, truncated to 128 bits, so that a client cannot construct colliding keys.
pub(crate) struct KeyedHasher([u8; 32]);

impl KeyedHasher {
    /// `context` and `name` determine stored keys, so they must be equal in every release.
    pub(crate) fn new(context: &str, name: &[u8]) -> Self {
        Self(blake3::derive_key(context, name))
    }

    pub(crate) fn hash_bytes(&self, bytes: &[u8]) -> u128 {
        let hash = blake3::keyed_hash(&self.0, bytes);
        u128::from_le_bytes(std::array::from_fn(|index| hash.as_bytes()[index]))
    }
}

pub(crate) fn generate_random_bytes<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("the operating system provides random bytes");
    bytes
}

/// Returns an unpredictable ID that is unique across calls and processes.
#[cfg(feature = "redis")]
pub(crate) fn generate_unique_id() -> u128 {
    use std::sync::LazyLock;
    use std::sync::atomic::{AtomicU64, Ordering};

    static PROCESS_HASHER: LazyLock<KeyedHasher> =
        LazyLock::new(|| KeyedHasher(generate_random_bytes()));
    static CALL_COUNT: AtomicU64 = AtomicU64::new(0);
    PROCESS_HASHER.hash_bytes(&CALL_COUNT.fetch_add(1, Ordering::Relaxed).to_le_bytes())
}
