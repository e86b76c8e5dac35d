//! Heap allocation of large futures.

use std::pin::Pin;

/// Like `Box::pin(create())`, but allocates first. The compiler can then build the future in its
/// box, and does not copy its whole state, of which most is not yet initialized.
#[inline(always)]
pub(crate) fn pin_in_place<F>(create: impl FnOnce() -> F) -> Pin<Box<F>> {
    Box::into_pin(Box::write(Box::new_uninit(), create()))
}
