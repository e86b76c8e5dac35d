//! Fault injection for a session's connection to its node.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use seawall_policy::drill::FaultEffect;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::{Sleep, sleep};

use super::Node;

/// Delays each write while a delay fault is active. [`Node::run_relay`] applies the faults that
/// stop all traffic.
pub(super) struct DelayedStream<'a> {
    pub(super) stream: &'a mut TcpStream,
    pub(super) node: &'a Node,
    pub(super) delay_timer: Option<Pin<Box<Sleep>>>,
}

impl Node {
    /// Runs `relay`. A cut fault cancels it, and a black hole fault suspends it.
    pub(super) async fn run_relay(&self, relay: impl Future) {
        let mut relay = std::pin::pin!(relay);
        let mut fault_receiver = self.fault.subscribe();
        loop {
            let fault = *fault_receiver.borrow_and_update();
            if fault == Some(FaultEffect::Refuse) {
                return;
            }
            tokio::select! {
                biased;
                _ = fault_receiver.changed() => {}
                _ = &mut relay, if fault != Some(FaultEffect::BlackHole) => return,
            }
        }
    }
}

impl AsyncRead for DelayedStream<'_> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.stream).poll_read(cx, buffer)
    }
}

impl AsyncWrite for DelayedStream<'_> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        if let Some(FaultEffect::Delay(delay)) = self.node.get_fault() {
            ready!(
                self.delay_timer.get_or_insert_with(|| Box::pin(sleep(delay))).as_mut().poll(cx)
            );
        }
        let result = ready!(Pin::new(&mut *self.stream).poll_write(cx, bytes));
        self.delay_timer = None;
        Poll::Ready(result)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.stream).poll_shutdown(cx)
    }
}
