//! The protocol-specific parts of a layer: request inspection, response classification and the
//! conversion of refusals.

use http::{Request, Response};
use seawall_policy::admission::Backpressure;
use seawall_policy::http_semantics;
use seawall_policy::request_class::RequestTarget;
use seawall_policy::retry::AttemptFailure;

use super::ResponseBody;
use crate::{Call, Error};

/// The server side of HTTP or gRPC.
#[derive(Clone, Copy, Debug)]
pub enum Server {}

/// The client side of HTTP or gRPC.
#[derive(Clone, Copy, Debug)]
pub enum Client {}

/// The client side of HTTP or gRPC, whose calls last until their response bodies end.
#[derive(Clone, Copy, Debug)]
pub enum StreamingClient {}

/// A service whose requests and responses are opaque to the layer.
#[derive(Clone, Copy, Debug)]
pub enum Plain {}

/// The properties of a request that are needed after it has been moved into the service.
#[derive(Clone, Copy, Debug)]
pub struct RequestProperties {
    pub(super) is_grpc: bool,
    pub(super) is_retryable: bool,
    pub(super) allows_fallback: bool,
}

/// How a protocol's messages are read. A sealed trait: it cannot be named outside this crate.
pub trait MessageInspector<Req, Res> {
    fn inspect_request<'a>(request: &'a Req, call: Call<'a>) -> (Call<'a>, RequestProperties);
    fn classify_response(response: &Res, properties: RequestProperties) -> Option<AttemptFailure>;
    fn classify_backpressure(
        response: &Res,
        is_grpc: bool,
        caller_hash: u64,
    ) -> Option<Backpressure>;
}

/// Either side of HTTP or gRPC. A sealed trait: it cannot be named outside this crate.
pub trait HttpSide {}

impl HttpSide for Client {}
impl HttpSide for Server {}
impl HttpSide for StreamingClient {}

/// A sealed trait: it cannot be named outside this crate.
pub trait Protocol<Req, Res, E>: MessageInspector<Req, Res> + 'static {
    type Response;
    type Error;

    fn convert_result(
        result: Result<Res, Error<E>>,
        properties: RequestProperties,
    ) -> Result<Self::Response, Self::Error>;
    fn convert_ready_error(error: E) -> Self::Error;
}

impl<Req, Res, E> Protocol<Req, Res, E> for Plain {
    type Response = Res;
    type Error = Error<E>;

    fn convert_result(
        result: Result<Res, Error<E>>,
        _: RequestProperties,
    ) -> Result<Res, Error<E>> {
        result
    }

    fn convert_ready_error(error: E) -> Error<E> {
        Error::Failed(error)
    }
}

impl<B, R, E> Protocol<Request<B>, Response<R>, E> for Client {
    type Response = Response<R>;
    type Error = Error<E>;

    fn convert_result(
        result: Result<Response<R>, Error<E>>,
        _: RequestProperties,
    ) -> Result<Response<R>, Error<E>> {
        result
    }

    fn convert_ready_error(error: E) -> Error<E> {
        Error::Failed(error)
    }
}

impl<B, R, E> Protocol<Request<B>, Response<R>, E> for StreamingClient {
    type Response = Response<ResponseBody<R>>;
    type Error = Error<E>;

    fn convert_result(
        result: Result<Response<R>, Error<E>>,
        _: RequestProperties,
    ) -> Result<Self::Response, Error<E>> {
        result.map(|response| response.map(ResponseBody::from_inner))
    }

    fn convert_ready_error(error: E) -> Error<E> {
        Error::Failed(error)
    }
}

impl<B, R, E> Protocol<Request<B>, Response<R>, E> for Server {
    type Response = Response<ResponseBody<R>>;
    type Error = E;

    fn convert_result(
        result: Result<Response<R>, Error<E>>,
        properties: RequestProperties,
    ) -> Result<Self::Response, E> {
        match result {
            Ok(response) => Ok(response.map(ResponseBody::from_inner)),
            Err(Error::Refused(refused)) => {
                Ok(refused.build_response(properties.is_grpc).map(ResponseBody::from_problem))
            }
            Err(Error::Failed(error)) => Err(error),
        }
    }

    fn convert_ready_error(error: E) -> E {
        error
    }
}

impl<Req, Res> MessageInspector<Req, Res> for Plain {
    fn inspect_request<'a>(_: &'a Req, call: Call<'a>) -> (Call<'a>, RequestProperties) {
        (call, RequestProperties { is_grpc: false, is_retryable: true, allows_fallback: true })
    }

    fn classify_response(_: &Res, _: RequestProperties) -> Option<AttemptFailure> {
        None
    }

    fn classify_backpressure(_: &Res, _: bool, _: u64) -> Option<Backpressure> {
        None
    }
}

impl<P: HttpSide, B, R> MessageInspector<Request<B>, Response<R>> for P {
    fn inspect_request<'a>(
        request: &'a Request<B>,
        call: Call<'a>,
    ) -> (Call<'a>, RequestProperties) {
        let method = request.method();
        let headers = request.headers();
        let path = request.uri().path();
        let is_grpc = http_semantics::is_grpc(request.version(), headers);
        let header_name = if is_grpc {
            http_semantics::GRPC_TIMEOUT_HEADER
        } else {
            http_semantics::HTTP_TIMEOUT_HEADER
        };
        let call = match headers
            .get(header_name)
            .and_then(|value| http_semantics::parse_timeout(value, is_grpc))
        {
            Some(timeout) => call.patience(timeout),
            None => call,
        };
        let target = Some(RequestTarget { method, path, is_grpc });
        let properties = RequestProperties {
            is_grpc,
            is_retryable: method.is_idempotent(),
            allows_fallback: method.is_safe(),
        };
        (Call { target, ..call }, properties)
    }

    fn classify_response(
        response: &Response<R>,
        properties: RequestProperties,
    ) -> Option<AttemptFailure> {
        http_semantics::is_upstream_error(response, properties.is_grpc)
            .then(|| AttemptFailure::Status(response.status().as_u16()))
    }

    fn classify_backpressure(
        response: &Response<R>,
        is_grpc: bool,
        caller_hash: u64,
    ) -> Option<Backpressure> {
        http_semantics::classify_backpressure(response, is_grpc, caller_hash)
    }
}
