//! Keeps some file descriptors free when the process nears its limit.
//!
//! The kernel allocates the lowest free descriptor, so the number of a new one is a lower bound on
//! how many are open.

use std::os::fd::AsRawFd;

use rustix::process::{Resource, getrlimit};

/// The reserve is one part in this many of the limit, and at most [`MAX_RESERVED_COUNT`].
const RESERVE_DIVISOR: u64 = 16;
const MAX_RESERVED_COUNT: u64 = 256;

/// The descriptors that traffic may use. Upstream connections run out first, so that clients still
/// get a response, and the rest is left for the admin port, logs and stores.
#[derive(Clone, Copy)]
pub struct DescriptorBudget {
    limit: u64,
}

impl DescriptorBudget {
    /// Reads the process's limit on open files.
    pub fn from_process_limit() -> Self {
        Self { limit: getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) }
    }

    /// The limit on open files.
    pub fn get_limit(self) -> u64 {
        self.limit
    }

    /// Whether a client connection may keep `socket`.
    pub fn allows_client(self, socket: &impl AsRawFd) -> bool {
        self.is_below_reserve(socket, 1)
    }

    pub(crate) fn allows_upstream(self, socket: &impl AsRawFd) -> bool {
        self.is_below_reserve(socket, 2)
    }

    fn is_below_reserve(self, socket: &impl AsRawFd, reserve_count: u64) -> bool {
        let reserve = (self.limit / RESERVE_DIVISOR).min(MAX_RESERVED_COUNT);
        (socket.as_raw_fd() as u64) < self.limit - reserve_count * reserve
    }
}
