//! Deferred writes.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::labeled_enum::labeled_enum;
use crate::{ChangeResponse, Command, Resource};

/// The number of undelivered writes in the spool.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct DeferredCounts {
    /// Writes that are queued for delivery.
    #[serde(rename = "waiting")]
    pub pending_count: usize,
    /// Dead-lettered writes, which an operator must retry or drop.
    #[serde(rename = "set_aside")]
    pub dead_letter_count: usize,
}

/// The dead-lettered writes.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct DeadLetterList {
    /// The totals of the spool.
    #[serde(flatten)]
    pub counts: DeferredCounts,
    /// The writes. A long list is truncated.
    pub writes: Vec<DeadLetter>,
}

impl Resource for DeadLetterList {
    const PATH: &str = "/api/deferred";
}

/// A dead-lettered write.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct DeadLetter {
    /// The number to send to `/api/deferred/resolve`.
    #[serde(rename = "number")]
    pub sequence_number: u64,
    /// When the write arrived, in RFC 3339 format.
    #[serde(rename = "received")]
    #[schemars(with = "Option<String>")]
    pub received_at: Option<Timestamp>,
    /// The name of the route that accepted it.
    pub route: String,
    /// A description of the request.
    #[serde(rename = "request")]
    pub summary: String,
    /// The delivery state.
    pub state: DeliveryState,
    /// The status code of the upstream's latest response.
    #[serde(rename = "status")]
    pub last_status: Option<u16>,
    /// The number of delivery attempts.
    #[serde(rename = "tries")]
    pub attempt_count: u32,
}

labeled_enum! {
    /// The delivery state of a deferred write.
    DeliveryState {
        /// Queued for delivery.
        Waiting = "waiting",
        /// A delivery attempt is in progress.
        Sending = "sending",
        /// The upstream accepted the request.
        Delivered = "delivered",
        /// The upstream rejected the request.
        Rejected = "rejected",
        /// The upstream responded with an error, and the request is not retried.
        Failed = "failed",
        /// The request may have been executed, so it is not retried automatically.
        InDoubt = "in_doubt",
        /// An operator discarded the request.
        Dropped = "dropped",
    }
}

/// A request to retry or drop dead-lettered writes.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ResolveDeadLettersRequest {
    /// True retries the writes, and false drops them.
    #[serde(rename = "retry")]
    pub should_retry: bool,
    /// Sequence numbers of the writes. Defaults to all dead-lettered writes.
    #[serde(rename = "numbers")]
    pub sequence_numbers: Option<Vec<u64>>,
}

impl Command for ResolveDeadLettersRequest {
    const PATH: &str = "/api/deferred/resolve";
    type Response = ChangeResponse;
}
