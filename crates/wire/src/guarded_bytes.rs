//! Ties the lifetime of a guard, such as a memory reservation, to that of a buffer.

use bytes::Bytes;

/// Returns `bytes` in a form that drops `guard` when its last clone is dropped.
pub fn attach_guard(bytes: Bytes, guard: impl Send + 'static) -> Bytes {
    struct GuardedBytes<G>(Bytes, G);
    impl<G> AsRef<[u8]> for GuardedBytes<G> {
        fn as_ref(&self) -> &[u8] {
            &self.0
        }
    }
    Bytes::from_owner(GuardedBytes(bytes, guard))
}
