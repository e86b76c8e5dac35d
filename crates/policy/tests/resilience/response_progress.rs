//! The timing and the classification of a response after its head.

use http::{HeaderMap, Response};
use seawall_policy::admission::Backpressure;
use seawall_policy::response_progress::{BodyEnd, ResponseKind, ResponseProgress};
use seawall_policy::{Outcome, http_semantics};

use crate::{at_millis, duration_ms};

#[test]
fn upstream_delay_excludes_client_waits_and_the_length_of_a_stream() {
    for (kind, length, expected_millis) in [
        (ResponseKind::Finite, Some(10), 100),
        (ResponseKind::Finite, None, 10),
        (ResponseKind::EventStream, None, 0),
    ] {
        let mut progress = ResponseProgress::new(at_millis(0), kind, length);
        for index in 0..10 {
            progress.record_pending(at_millis(index * 1000));
            progress.record_chunk(at_millis(index * 1000 + 10), 1);
        }
        assert_eq!(progress.get_upstream_delay(), duration_ms(expected_millis), "{kind:?}");
    }
}

#[test]
fn many_short_waits_pause_only_if_the_client_takes_most_of_the_time() {
    for (client_millis, should_pause) in [(1, false), (15, true)] {
        let mut progress = ResponseProgress::new(at_millis(0), ResponseKind::Finite, None);
        let is_paused = (0..100).any(|index| {
            progress.record_pending(at_millis(index * 20 + client_millis));
            progress.record_chunk(at_millis(index * 20 + 20), 1);
            progress.check_pause(at_millis(index * 20 + 20))
        });
        assert_eq!(is_paused, should_pause);
    }
}

#[test]
fn idle_timeout_is_a_failure_except_for_an_idle_stream() {
    for (kind, expected) in
        [(ResponseKind::Finite, Outcome::Timeout), (ResponseKind::EventStream, Outcome::Success)]
    {
        let mut progress = ResponseProgress::new(at_millis(0), kind, None);
        progress.record_chunk(at_millis(0), 1);
        progress.record_pending(at_millis(0));
        assert!(!progress.check_pause(at_millis(1999)));
        assert_eq!(progress.check_pause(at_millis(2000)), kind == ResponseKind::EventStream);
        assert_eq!(progress.finish(at_millis(9000), BodyEnd::IdleTimeout, 0).outcome, expected);
    }
}

#[test]
fn backpressure_is_read_from_the_status_and_from_grpc_trailers() {
    let too_many_requests = Some(Backpressure::TooManyRequests { caller_hash: 7 });
    for (status, expected) in
        [(503, Some(Backpressure::Unavailable)), (429, too_many_requests), (500, None)]
    {
        let response = Response::builder().status(status).body(()).unwrap();
        assert_eq!(http_semantics::classify_backpressure(&response, false, 7), expected);
    }
    let trailers = HeaderMap::from_iter([("grpc-status".parse().unwrap(), 8.into())]);
    let mut progress = ResponseProgress::new(at_millis(0), ResponseKind::Grpc, None);
    let result = progress.finish(at_millis(1), BodyEnd::Complete(Some(&trailers)), 7);
    assert_eq!(result.backpressure, too_many_requests);
}
