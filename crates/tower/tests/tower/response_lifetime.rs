//! The call of a server layer or a streaming client layer ends when its response body ends.

use std::convert::Infallible;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, Request, Response, Version};
use http_body::{Body, Frame};
use http_body_util::BodyExt;
use seawall_tower::layer::ResponseBody;
use seawall_tower::{Breaker, Guard, protect};
use tokio::sync::mpsc;
use tower::{Layer, ServiceExt, service_fn};

type FrameResult = Result<Frame<Bytes>, &'static str>;

struct ChannelBody(mpsc::UnboundedReceiver<FrameResult>);

impl Body for ChannelBody {
    type Data = Bytes;
    type Error = &'static str;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<FrameResult>> {
        self.0.poll_recv(cx)
    }
}

type OpenStream = (Response<ResponseBody<ChannelBody>>, mpsc::UnboundedSender<FrameResult>);

/// Calls a gRPC method whose response has sent one message. Returns the sender of its other frames.
async fn open_stream(guard: &Guard) -> OpenStream {
    open_stream_at(guard, "/Feed/Watch").await
}

async fn open_stream_at(guard: &Guard, path: &str) -> OpenStream {
    let (sender, receiver) = mpsc::unbounded_channel();
    sender.send(Ok(Frame::data("message".into()))).unwrap();
    let receiver = std::sync::Arc::new(std::sync::Mutex::new(Some(receiver)));
    let service = service_fn(move |_| {
        let body = ChannelBody(receiver.lock().unwrap().take().unwrap());
        std::future::ready(Ok::<_, Infallible>(Response::new(body)))
    });
    let request = Request::builder().uri(path).version(Version::HTTP_2);
    let request = request.header("content-type", "application/grpc").body(()).unwrap();
    let mut response = guard.server_layer().layer(service).oneshot(request).await.unwrap();
    response.frame().await;
    (response, sender)
}

fn is_refused<B>(response: &Response<B>) -> bool {
    response.headers().contains_key("grpc-status")
}

#[tokio::test(start_paused = true)]
async fn bulkhead_permit_is_held_until_the_body_ends_or_is_dropped() {
    let guard = Guard::builder("api").bulkhead(1).build();
    let (mut response, sender) = open_stream(&guard).await;
    assert!(is_refused(&open_stream(&guard).await.0));
    drop(sender);
    assert!(response.frame().await.is_none());
    let (second_response, _sender) = open_stream(&guard).await;
    assert_eq!((is_refused(&second_response), guard.in_flight()), (false, 1));
    drop(second_response);
    assert_eq!(guard.in_flight(), 0);
}

#[tokio::test(start_paused = true)]
async fn body_errors_and_grpc_trailers_count_for_the_breaker() {
    for (grpc_status, should_open) in [(None, true), (Some(13), true), (Some(5), false)] {
        let guard = protect("api").build();
        for _ in 0..200 {
            let (mut response, sender) = open_stream(&guard).await;
            let trailers = grpc_status.map(|code: u16| {
                HeaderMap::from_iter([("grpc-status".parse().unwrap(), code.into())])
            });
            _ = sender.send(trailers.map(Frame::trailers).ok_or("reset"));
            response.frame().await;
        }
        assert_eq!(is_refused(&open_stream(&guard).await.0), should_open, "{grpc_status:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn established_stream_is_a_success_only_if_it_is_a_recovery_probe() {
    let breaker = Breaker::with_threshold("api", 0.5, 1);
    let guard = Guard::builder("api").breaker(breaker).build();
    // The second method's streams are established while the first method's circuit is open.
    for path in ["/Feed/First", "/Feed/Second"] {
        for _ in 0..3 {
            let (mut response, sender) = open_stream_at(&guard, path).await;
            // Advances the paused clock past the check for a recovery probe.
            tokio::time::sleep(Duration::from_millis(100)).await;
            sender.send(Err("reset")).unwrap();
            response.frame().await;
        }
        assert!(is_refused(&open_stream_at(&guard, path).await.0), "{path}");
    }
}

#[tokio::test(start_paused = true)]
async fn streaming_client_holds_its_permit_and_counts_body_errors() {
    let guard = protect("api").build();
    let send_request = || {
        let service = service_fn(|_| {
            let (sender, receiver) = mpsc::unbounded_channel();
            sender.send(Err("reset")).unwrap();
            std::future::ready(Ok::<_, Infallible>(Response::new(ChannelBody(receiver))))
        });
        guard.streaming_client_layer().layer(service).oneshot(Request::new(()))
    };
    let response = send_request().await.unwrap();
    assert_eq!(guard.in_flight(), 1);
    assert!(response.collect().await.is_err());
    assert_eq!(guard.in_flight(), 0);
    for _ in 0..200 {
        if let Ok(mut response) = send_request().await {
            response.frame().await;
        }
    }
    assert!(matches!(send_request().await, Err(seawall_tower::Error::Refused(_))));
}
