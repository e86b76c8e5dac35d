//! The outcome of an upstream attempt, as the policies classify it.

/// The outcome of one attempt at an upstream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The upstream responded without a server error. A 404 is a success.
    Success,
    /// The upstream responded with a server error, or the connection was refused or broke.
    Failure,
    /// The upstream did not respond within the timeout: a failure, and a lower bound on its
    /// latency.
    Timeout,
    /// The caller cancelled first: not a failure, but a lower bound on the upstream's latency.
    Abandoned,
    /// The attempt gives no information about the upstream, as when a later stage rejected it.
    Ignored,
}
