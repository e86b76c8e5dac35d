//! A dedicated thread with its own tokio runtime.

use std::io;

use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

/// Handle to a thread that runs a single-threaded runtime. `Drop` shuts the runtime down.
pub(crate) struct RuntimeThread {
    runtime: Handle,
    _shutdown_sender: oneshot::Sender<()>,
}

impl RuntimeThread {
    pub(crate) fn start(thread_name: &str) -> io::Result<Self> {
        let (handle_sender, handle_receiver) = std::sync::mpsc::channel();
        let (shutdown_sender, shutdown_receiver) = oneshot::channel();
        // The runtime is built on the new thread, because it must not be dropped inside the
        // caller's runtime.
        std::thread::Builder::new().name(thread_name.into()).spawn(move || {
            match Builder::new_current_thread().enable_all().build() {
                Ok(runtime) => {
                    _ = handle_sender.send(Ok(runtime.handle().clone()));
                    _ = runtime.block_on(shutdown_receiver);
                    runtime.shutdown_background();
                }
                Err(error) => _ = handle_sender.send(Err(error)),
            }
        })?;
        let runtime = handle_receiver.recv().map_err(io::Error::other)??;
        Ok(Self { runtime, _shutdown_sender: shutdown_sender })
    }

    pub(crate) fn spawn<T: Send + 'static>(
        &self,
        task: impl Future<Output = T> + Send + 'static,
    ) -> JoinHandle<T> {
        self.runtime.spawn(task)
    }
}
