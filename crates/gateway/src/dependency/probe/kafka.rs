//! The Kafka probe: a version 1 Metadata request. Client libraries fail over to other brokers, so
//! they cannot report the health of one broker.

use std::time::Duration;

use anyhow::{Context, ensure};
use bytes::{Buf, BufMut};
use seawall_policy::dependency::ProbeResult;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::Instant;

const METADATA_API_KEY: i16 = 3;
const API_VERSION: i16 = 1;
const CORRELATION_ID: i32 = 0x5ea;
const CLIENT_ID: &[u8] = b"seawall";

/// The lengths of the topic array that request all topics, and none.
const ALL_TOPICS: i32 = -1;
const NO_TOPICS: i32 = 0;

/// Listing every partition is expensive for a large cluster.
const LISTING_INTERVAL: Duration = Duration::from_secs(30);

/// Enough for several hundred thousand partitions.
const MAX_RESPONSE_BYTES: u32 = 32 * 1024 * 1024;

const MALFORMED: &str = "the response is not in the Kafka protocol";

pub(super) struct BrokerConnection {
    stream: TcpStream,
    next_listing_at: Instant,
    under_replicated: u32,
}

impl BrokerConnection {
    pub(super) fn new(stream: TcpStream) -> Self {
        Self { stream, next_listing_at: Instant::now(), under_replicated: 0 }
    }

    pub(super) async fn probe_node(&mut self) -> anyhow::Result<ProbeResult> {
        let is_listing_due = Instant::now() >= self.next_listing_at;
        let topic_count = if is_listing_due { ALL_TOPICS } else { NO_TOPICS };
        self.stream.write_all(&encode_request(topic_count)).await?;
        let length = self.stream.read_u32().await?;
        ensure!(length <= MAX_RESPONSE_BYTES, MALFORMED);
        let mut response = Vec::new();
        (&mut self.stream).take(length.into()).read_to_end(&mut response).await?;
        let partition_count = count_under_replicated(&mut &response[..]).context(MALFORMED)?;
        if is_listing_due {
            self.under_replicated = partition_count;
            self.next_listing_at = Instant::now() + LISTING_INTERVAL;
        }
        Ok(ProbeResult { under_replicated: Some(self.under_replicated), ..ProbeResult::default() })
    }
}

fn encode_request(topic_count: i32) -> Vec<u8> {
    let mut body = Vec::new();
    body.put_i16(METADATA_API_KEY);
    body.put_i16(API_VERSION);
    body.put_i32(CORRELATION_ID);
    body.put_i16(CLIENT_ID.len() as i16);
    body.put_slice(CLIENT_ID);
    body.put_i32(topic_count);
    [&(body.len() as u32).to_be_bytes()[..], &body].concat()
}

/// Counts the partitions that have fewer in-sync replicas than replicas. Returns `None` if
/// `response` is malformed.
fn count_under_replicated(response: &mut &[u8]) -> Option<u32> {
    if read_i32(response)? != CORRELATION_ID {
        return None;
    }
    for _broker in 0..read_i32(response)? {
        let _node_id = read_i32(response)?;
        let _host = read_string(response)?;
        let _port = read_i32(response)?;
        let _rack = read_string(response)?;
    }
    let _controller_id = read_i32(response)?;
    let mut partition_count = 0;
    for _topic in 0..read_i32(response)? {
        let _error_code = response.try_get_i16().ok()?;
        let _name = read_string(response)?;
        let _is_internal = response.try_get_u8().ok()?;
        for _partition in 0..read_i32(response)? {
            let _error_code = response.try_get_i16().ok()?;
            let _partition_index = read_i32(response)?;
            let _leader_id = read_i32(response)?;
            let replica_count = count_brokers(response)?;
            let in_sync_count = count_brokers(response)?;
            partition_count += u32::from(in_sync_count < replica_count);
        }
    }
    Some(partition_count)
}

fn read_i32(response: &mut &[u8]) -> Option<i32> {
    response.try_get_i32().ok()
}

/// A negative length encodes a null string.
fn read_string<'a>(response: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = usize::try_from(response.try_get_i16().ok()?).unwrap_or(0);
    response.split_off(..length)
}

fn count_brokers(response: &mut &[u8]) -> Option<i32> {
    let count = read_i32(response)?;
    for _ in 0..count {
        let _broker_id = read_i32(response)?;
    }
    Some(count)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn under_replicated_partitions_are_counted_and_a_truncated_response_is_rejected() {
        let encode_i32s = |values: &[i32]| {
            values.iter().flat_map(|value| value.to_be_bytes()).collect::<Vec<_>>()
        };
        let response = [
            encode_i32s(&[CORRELATION_ID, 0, 1, 1]),
            b"\0\0\0\x01t\0".into(),
            encode_i32s(&[2]),
            [vec![0, 0], encode_i32s(&[0, 1, 2, 1, 2, 2, 1, 2])].concat(),
            [vec![0, 0], encode_i32s(&[1, 1, 2, 1, 2, 1, 1])].concat(),
        ]
        .concat();
        assert_eq!(count_under_replicated(&mut &response[..]), Some(1));
        assert!(
            (0..response.len())
                .all(|length| count_under_replicated(&mut &response[..length]).is_none())
        );
    }
}
