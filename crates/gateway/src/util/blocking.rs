//! Runs blocking I/O off the control thread, which must keep serving probes and signals.

use std::time::Duration;

use anyhow::{Context, anyhow};
use tokio::sync::Semaphore;

/// Timeout for opening or writing one small file.
pub(crate) const FILE_TIMEOUT: Duration = Duration::from_secs(5);

/// Timeout for reading a config with its lists, each of which can hold ten million addresses.
pub(crate) const CONFIG_TIMEOUT: Duration = Duration::from_mins(1);

/// A blocked thread cannot be cancelled, so a hung disk leaks one per operation.
const MAX_THREADS: usize = 64;

static THREAD_PERMITS: Semaphore = Semaphore::const_new(MAX_THREADS);

/// After a timeout, `operation` may still complete. Its result is then dropped.
pub(crate) async fn run_blocking<T: Send + 'static>(
    description: &str,
    timeout: Duration,
    operation: impl FnOnce() -> anyhow::Result<T> + Send + 'static,
) -> anyhow::Result<T> {
    let permit = THREAD_PERMITS.try_acquire().map_err(|_| {
        anyhow!("{description} was not started: {MAX_THREADS} file operations are still blocked")
    })?;
    let task = tokio::task::spawn_blocking(move || {
        let _permit = permit;
        operation()
    });
    tokio::time::timeout(timeout, task)
        .await
        .map_err(|_| anyhow!("{description} did not finish within timeout={timeout:?}"))?
        .with_context(|| format!("{description} was aborted"))?
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_blocked_operation_times_out_and_does_not_block_the_next() {
        let (_resume, stalled) = std::sync::mpsc::channel::<()>();
        let blocked =
            run_blocking("reading", Duration::from_millis(10), move || Ok(stalled.recv()));
        let error = blocked.await.unwrap_err();
        assert_eq!(error.to_string(), "reading did not finish within timeout=10ms");
        assert_eq!(run_blocking("reading", CONFIG_TIMEOUT, || Ok(7)).await.unwrap(), 7);
    }
}
