//! Hands in-memory state over to the new process during a binary upgrade.
//!
//! The old process streams it over a Unix socket in rounds. The first round has all state, and the
//! new process applies it before it accepts. Until the old process exits, later rounds add the rate
//! limit usage that it admits, and update the permits that it holds. A round is a series of frames,
//! each a big-endian `u32` length and a postcard-encoded item name and chunk, and ends with a length
//! of zero. A process ignores a name that it does not know.

mod items;
mod permits;

use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use anyhow::ensure;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout};

use self::items::{Exporter, Items, collect_items};
use crate::state::shared_state::SharedState;

/// The socket's name among the inherited descriptors. A release that does not know it closes it.
pub(super) const DESCRIPTOR_NAME: &str = "quotas";

const MAX_FRAME_BYTES: u32 = 1 << 20;
const ROUND_INTERVAL: Duration = Duration::from_secs(1);
/// The interval of the rounds that have only the urgent items.
const SHORT_ROUND_INTERVAL: Duration = Duration::from_millis(10);

/// How long either process waits for a round. The transfer then continues in the background.
const ROUND_TIMEOUT: Duration = Duration::from_secs(5);

/// The old process's end. Dropping it ends the transfer.
pub(super) struct HandoverSender {
    flush_requests: mpsc::Sender<oneshot::Sender<()>>,
    _task: JoinSet<io::Result<()>>,
}

impl HandoverSender {
    /// Also returns the descriptor for the new process.
    pub(super) fn start(shared: &SharedState) -> io::Result<(Self, OwnedFd)> {
        let (mut socket, peer) = UnixStream::pair()?;
        let mut exporters: Vec<_> = collect_items(shared)
            .into_iter()
            .map(|(name, item)| (name, item.create_exporter()))
            .collect();
        let (flush_requests, mut requests) = mpsc::channel::<oneshot::Sender<()>>(1);
        let mut task = JoinSet::new();
        task.spawn_local(async move {
            let mut complete_round_at = Instant::now();
            let mut request: Option<oneshot::Sender<()>> = None;
            loop {
                let is_complete = request.is_some() || Instant::now() >= complete_round_at;
                let selected = exporters
                    .iter_mut()
                    .filter(|(_, exporter)| is_complete || exporter.is_urgent());
                send_round(&mut socket, selected).await?;
                if is_complete {
                    complete_round_at = Instant::now() + ROUND_INTERVAL;
                }
                if let Some(done) = request {
                    _ = done.send(());
                }
                request = timeout(SHORT_ROUND_INTERVAL, requests.recv()).await.ok().flatten();
            }
        });
        Ok((Self { flush_requests, _task: task }, peer.into_std()?.into()))
    }

    /// Sends all state up to now.
    pub(super) async fn flush(&self) {
        let (done, sent) = oneshot::channel();
        let flushed = timeout(ROUND_TIMEOUT, async {
            _ = self.flush_requests.send(done).await;
            _ = sent.await;
        });
        if flushed.await.is_err() {
            tracing::warn!("the handover was not sent within timeout={ROUND_TIMEOUT:?}");
        }
    }
}

async fn send_round(
    socket: &mut UnixStream,
    exporters: impl IntoIterator<Item = &mut (String, Box<dyn Exporter>)>,
) -> io::Result<()> {
    for (name, exporter) in exporters {
        for index in 0..exporter.count_chunks() {
            if let Some(chunk) = exporter.export_chunk(index) {
                let frame = postcard::to_vec(&(&name, chunk)).map_err(io::Error::other)?;
                let length = frame.len();
                if length > MAX_FRAME_BYTES as usize {
                    tracing::warn!(
                        "not handing over `{name}`: {length} bytes exceed {MAX_FRAME_BYTES}"
                    );
                    continue;
                }
                socket.write_u32(length as u32).await?;
                socket.write_all(&frame).await?;
            }
            tokio::task::consume_budget().await;
        }
    }
    socket.write_u32(0).await
}

/// Applies the old process's rounds in a task on `tasks`, and returns after the first.
pub(super) async fn receive_state(
    descriptor: OwnedFd,
    shared: &SharedState,
    tasks: &mut JoinSet<()>,
) {
    let items = collect_items(shared);
    let (first_round, received) = oneshot::channel();
    tasks.spawn_local(async move {
        if let Err(error) = receive_rounds(descriptor, &items, first_round).await {
            tracing::warn!("cannot receive the old process's state: {error:#}");
        }
        items.values().for_each(|item| item.finish_import());
    });
    if timeout(ROUND_TIMEOUT, received).await.is_err() {
        tracing::warn!("the handover was not received within timeout={ROUND_TIMEOUT:?}");
    }
}

async fn receive_rounds(
    descriptor: OwnedFd,
    items: &Items,
    first_round: oneshot::Sender<()>,
) -> anyhow::Result<()> {
    let socket = std::os::unix::net::UnixStream::from(descriptor);
    socket.set_nonblocking(true)?;
    let mut socket = UnixStream::from_std(socket)?;
    let mut first_round = Some(first_round);
    // The stream ends when the old process exits.
    while let Ok(length) = socket.read_u32().await {
        ensure!(length <= MAX_FRAME_BYTES, "a frame of {length} bytes exceeds {MAX_FRAME_BYTES}");
        if length == 0 {
            drop(first_round.take());
            continue;
        }
        let mut frame = vec![0; length as usize];
        socket.read_exact(&mut frame).await?;
        let (name, chunk): (&str, &[u8]) = postcard::from_bytes(&frame)?;
        if let Some(item) = items.get(name)
            && let Err(error) = item.import_chunk(chunk)
        {
            tracing::warn!("skipping the old process's `{name}`: {error:#}");
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::rc::Rc;

    use super::items::build_snapshot_item;
    use super::*;

    #[tokio::test]
    async fn unknown_oversized_and_unreadable_items_do_not_affect_the_others() {
        let texts = [
            ("unknown", "1".to_owned()),
            ("count", "1".repeat(MAX_FRAME_BYTES as usize)),
            ("count", "not a number".to_owned()),
        ];
        let mut exporters: Vec<_> = (texts.into_iter())
            .map(|(name, text)| (name, build_snapshot_item(text, String::clone, |_, _| {})))
            .chain([("count", build_snapshot_item((), |()| 7, |(), _| {}))])
            .map(|(name, item)| (name.to_owned(), item.create_exporter()))
            .collect();
        let (mut socket, peer) = UnixStream::pair().unwrap();
        send_round(&mut socket, &mut exporters).await.unwrap();
        drop(socket);

        let count = Rc::new(Cell::new(0));
        let item = build_snapshot_item(count.clone(), |_| 0, |count, value| count.set(value));
        let items = Items::from([("count".to_owned(), item)]);
        let descriptor = peer.into_std().unwrap().into();
        receive_rounds(descriptor, &items, oneshot::channel().0).await.unwrap();
        assert_eq!(count.get(), 7);
    }
}
