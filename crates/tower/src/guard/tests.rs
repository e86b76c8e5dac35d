//! Tests that read the state of a guard's admission controller.

use std::convert::Infallible;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response};
use http_body::{Body, Frame};
use http_body_util::BodyExt;
use tower::{Layer, ServiceExt, service_fn};

struct SingleChunkBody(Option<Bytes>);

impl Body for SingleChunkBody {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        Poll::Ready(self.0.take().map(|data| Ok(Frame::data(data))))
    }
}

#[tokio::test(start_paused = true)]
async fn slow_client_pauses_its_permit_and_gives_no_latency_sample() {
    for (client_millis, should_sample) in [(10, true), (100, false)] {
        let guard = super::protect("api").build();
        let service = guard.server_layer().layer(service_fn(|_| async {
            Ok::<_, Infallible>(Response::new(SingleChunkBody(Some("data".into()))))
        }));
        let mut response = service.oneshot(Request::new(())).await.unwrap();
        response.frame().await;
        tokio::time::sleep(Duration::from_millis(client_millis)).await;
        assert_eq!(guard.in_flight(), 1);
        assert!(response.frame().await.is_none());
        let status = guard.0.controllers[1].as_ref().unwrap().get_status();
        assert_eq!(status.latency.is_some(), should_sample);
    }
}
