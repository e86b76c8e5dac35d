//! The global allocator, and its settings for returning memory to the operating system.

use std::time::Duration;

use mimalloc::sys::{mi_option_arena_purge_min_size, mi_option_purge_delay};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const PURGE_DELAY_MS: std::ffi::c_long = 100;
const MIN_PURGE_SIZE_KIB: std::ffi::c_long = 64;
const COLLECT_INTERVAL: Duration = Duration::from_secs(2);

/// Disables transparent huge pages and shortens the purge delay. With huge pages and the default
/// delay of one second, a busy cache would use twice its size limit.
pub(crate) fn configure_allocator() {
    #[cfg(target_os = "linux")]
    let _ = rustix::thread::disable_transparent_huge_pages(true);
    mimalloc::option_set(mi_option_purge_delay, PURGE_DELAY_MS);
    mimalloc::option_set(mi_option_arena_purge_min_size, MIN_PURGE_SIZE_KIB);
}

/// mimalloc purges only during allocator calls, so an idle gateway would retain its peak memory.
pub(crate) async fn collect_periodically() {
    loop {
        tokio::time::sleep(COLLECT_INTERVAL).await;
        mimalloc::collect(false);
    }
}
