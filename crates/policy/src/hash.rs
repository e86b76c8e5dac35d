//! Hashes that are stable across gateways and releases. Changing one moves keys between shards.

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

/// Hashes a shard key, a caller or an endpoint name with unseeded 64-bit XXH3.
pub fn hash_key(bytes: &[u8]) -> u64 {
    xxh3_64(bytes)
}

/// Rehashes `key` with `seed`. The results for different seeds are independent.
pub(crate) fn derive_hash(key: u64, seed: u64) -> u64 {
    xxh3_64_with_seed(&key.to_le_bytes(), seed)
}

/// Whether `caller` is in a deterministic sample of `ratio` of all callers. Each `name` selects an
/// independent sample, and a caller stays in the sample as `ratio` grows.
pub fn is_sampled(caller: u64, name: &str, ratio: f64) -> bool {
    let rank = derive_hash(caller, hash_key(name.as_bytes())) >> 32;
    (rank as f64) < ratio * (1u64 << 32) as f64
}
