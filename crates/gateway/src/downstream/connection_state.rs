//! The state that a downstream connection shares with its requests.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use seawall_wire::{BufferedStream, Socket, Stream};

use super::tunnel::Tunnel;
use crate::downstream::peer::Peer;
use crate::state::worker::Worker;

pub(crate) struct ConnectionState {
    pub worker: Rc<Worker>,
    /// The socket's peer, or the source address in its PROXY header.
    pub peer: Rc<Peer>,
    pub(crate) stream: BufferedStream,
    /// The number of live `ActiveRequestGuard`s: requests and uploads in progress.
    pub(crate) active_count: Cell<u32>,
    /// The number of responses that have yielded data and have not been polled again.
    pub(crate) backpressured_count: Cell<u32>,
    pub(crate) request_count: Cell<u64>,
    /// The number of the HTTP/1.1 request whose final response has not begun.
    pub unanswered_request: Cell<Option<u64>>,
    /// Whether a part of an HTTP/1 request head has arrived.
    pub(crate) has_partial_head: Cell<bool>,
    /// Whether closing the connection delimits the response body.
    is_close_delimited: Cell<bool>,
    /// Takes over the connection once the 101 response has been sent.
    pub(crate) tunnel: RefCell<Option<Box<Tunnel>>>,
}

impl ConnectionState {
    pub(crate) fn new(worker: Rc<Worker>, peer: Rc<Peer>, stream: Stream) -> Rc<Self> {
        Rc::new(Self {
            worker,
            peer,
            stream: BufferedStream::new(stream),
            active_count: Cell::new(0),
            backpressured_count: Cell::new(0),
            request_count: Cell::new(0),
            unanswered_request: Cell::new(None),
            has_partial_head: Cell::new(false),
            is_close_delimited: Cell::new(false),
            tunnel: RefCell::new(None),
        })
    }

    pub(crate) fn begin_request(self: &Rc<Self>) -> ActiveRequestGuard {
        self.request_count.update(|count| count + 1);
        ActiveRequestGuard::new(self)
    }

    /// Only a TCP reset tells a client that a close-delimited body was truncated. So until the body
    /// is fully sent, every close is a reset, including the close at process exit.
    pub(crate) fn begin_close_delimited_response(&self) {
        self.is_close_delimited.set(true);
        self.stream.with_socket(Socket::enable_reset_on_close);
    }

    pub(crate) fn finish_close_delimited_response(&self) {
        if self.is_close_delimited.get() {
            self.stream.with_socket(Socket::disable_reset_on_close);
        }
    }
}

/// Keeps a connection from counting as idle until it is dropped.
pub(crate) struct ActiveRequestGuard {
    connection: Rc<ConnectionState>,
    is_backpressured: bool,
}

impl ActiveRequestGuard {
    pub(crate) fn new(connection: &Rc<ConnectionState>) -> Self {
        connection.active_count.set(connection.active_count.get() + 1);
        Self { connection: connection.clone(), is_backpressured: false }
    }

    pub(crate) fn get_connection(&self) -> &Rc<ConnectionState> {
        &self.connection
    }

    /// Sets whether the response is waiting for the client to read.
    pub(crate) fn set_backpressured(&mut self, is_backpressured: bool) {
        let was_backpressured = std::mem::replace(&mut self.is_backpressured, is_backpressured);
        self.connection.backpressured_count.set(
            self.connection.backpressured_count.get() + u32::from(is_backpressured)
                - u32::from(was_backpressured),
        );
    }
}

impl Drop for ActiveRequestGuard {
    fn drop(&mut self) {
        self.set_backpressured(false);
        self.connection.active_count.set(self.connection.active_count.get() - 1);
    }
}
