//! The guarded service and its future. A request that is admitted immediately and succeeds runs
//! inline. The future is boxed only if the request is queued or retried.

use std::fmt;
use std::future::poll_fn;
use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use pin_project_lite::pin_project;
use seawall_policy::retry::AttemptFailure;
use tower_service::Service;

use super::LayerConfig;
use super::open_call::{DetachedCall, ResponseLifetime};
use super::protocol::RequestProperties;
use crate::guard::{CallState, DeadlineFuture};
use crate::{Call, Error, Refused};

/// A service wrapped in a [`Guard`](crate::Guard).
pub struct GuardService<S, P, Req, Res> {
    pub(super) inner: S,
    pub(super) config: Arc<LayerConfig<Req, Res>>,
    pub(super) protocol: PhantomData<P>,
}

impl<S, P, Req, Res> Service<Req> for GuardService<S, P, Req, Res>
where
    S: Service<Req, Response = Res, Future: Send, Error: Send> + Clone + Send + 'static,
    P: ResponseLifetime<Req, Res, S::Error> + Send,
    Req: Send + 'static,
    Res: Send + 'static,
{
    type Response = P::Response;
    type Error = P::Error;
    type Future = ResponseFuture<S, P, Req>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), P::Error>> {
        self.inner.poll_ready(cx).map_err(P::convert_ready_error)
    }

    fn call(&mut self, request: Req) -> Self::Future {
        let call =
            self.config.classify.as_ref().map_or_else(Call::new, |classify| classify(&request));
        let (call, properties) = P::inspect_request(&request, call);
        let mut in_flight = InFlightRequest::<S, P, Req> {
            call_state: CallState::new(self.config.clone(), &call),
            properties,
            retry_input: None,
            protocol: PhantomData,
        };
        let state = match in_flight.call_state.try_admit(&call) {
            Ok(None) => {
                in_flight.retry_input = in_flight
                    .try_clone_request(&request)
                    .map(|request| RetryInput { service: self.inner.clone(), request });
                ResponseState::Inline {
                    attempt: in_flight.call_state.start_attempt(self.inner.call(request)),
                    in_flight: Some(in_flight),
                }
            }
            Ok(Some(pending)) => {
                // Take the instance that `poll_ready` made ready, and leave a clone behind.
                let service_clone = self.inner.clone();
                let service = std::mem::replace(&mut self.inner, service_clone);
                let future = Box::pin(async move {
                    match in_flight.call_state.wait_for_admission(pending).await {
                        Ok(()) => in_flight.run_attempts(service, request, Duration::ZERO).await,
                        Err(refused) => Completion::from(in_flight.handle_refusal(refused)),
                    }
                });
                ResponseState::Boxed { future }
            }
            Err(refused) => ResponseState::Done { result: Some(in_flight.handle_refusal(refused)) },
        };
        ResponseFuture { state, properties }
    }
}

type ServiceResult<S, Req> =
    Result<<S as Service<Req>>::Response, Error<<S as Service<Req>>::Error>>;

/// The result of a request, with its permits if they last until the response body ends.
struct Completion<T> {
    result: T,
    call: Option<DetachedCall>,
}

impl<T> From<T> for Completion<T> {
    fn from(result: T) -> Self {
        Self { result, call: None }
    }
}

struct InFlightRequest<S: Service<Req>, P, Req> {
    call_state: CallState<Arc<LayerConfig<Req, S::Response>>>,
    properties: RequestProperties,
    /// Present if the first attempt may be retried.
    retry_input: Option<RetryInput<S, Req>>,
    protocol: PhantomData<P>,
}

struct RetryInput<S, Req> {
    service: S,
    request: Req,
}

#[expect(clippy::large_enum_variant, reason = "a request that is not retried must not allocate")]
enum RetryDecision<T, R> {
    Return(Completion<T>),
    Retry { input: R, backoff: Duration },
}

impl<S: Service<Req>, P: ResponseLifetime<Req, S::Response, S::Error>, Req>
    InFlightRequest<S, P, Req>
{
    fn try_clone_request(&self, request: &Req) -> Option<Req> {
        let clone_request =
            self.call_state.stages_ref.clone_request.filter(|_| self.properties.is_retryable)?;
        Some(clone_request(request))
    }

    fn build_fallback(&self) -> Option<S::Response> {
        let fallback = self
            .call_state
            .stages_ref
            .fallback
            .as_ref()
            .filter(|_| self.properties.allows_fallback)?;
        Some(fallback())
    }

    fn handle_refusal(&self, refused: Refused) -> ServiceResult<S, Req> {
        let fallback = if refused.reason().falls_back() { self.build_fallback() } else { None };
        fallback.ok_or(refused.into())
    }

    /// Decides whether to return or to retry. `result` is `None` if the deadline expired, and
    /// `retry_input` is what another attempt needs.
    #[inline]
    fn handle_attempt_result<R>(
        &mut self,
        result: Option<Result<S::Response, S::Error>>,
        retry_input: Option<R>,
    ) -> RetryDecision<ServiceResult<S, Req>, R> {
        let Some(result) = result else {
            let refused = self.call_state.on_timeout();
            return RetryDecision::Return(self.handle_refusal(refused).into());
        };
        let failure = match &result {
            Ok(response) => P::classify_response(response, self.properties),
            Err(_) => Some(AttemptFailure::NoResponse),
        };
        let backpressure = result.as_ref().ok().and_then(|response| {
            let caller_hash = self.call_state.get_caller_hash();
            P::classify_backpressure(response, self.properties.is_grpc, caller_hash)
        });
        if P::WRAPS_BODY && failure.is_none() && backpressure.is_none() {
            let guard = self.call_state.stages_ref.guard.clone();
            let call = Some(DetachedCall(self.call_state.detach(guard)));
            return RetryDecision::Return(Completion {
                result: result.map_err(Error::Failed),
                call,
            });
        }
        self.call_state.set_backpressure(backpressure);
        if let Some(backoff) = self.call_state.finish_attempt(failure, retry_input.is_some())
            && let Some(input) = retry_input
        {
            return RetryDecision::Retry { input, backoff };
        }
        let fallback = failure.and_then(|_| self.build_fallback());
        RetryDecision::Return(fallback.map_or(result, Ok).map_err(Error::Failed).into())
    }

    async fn run_attempts(
        mut self,
        mut service: S,
        mut request: Req,
        mut backoff: Duration,
    ) -> Completion<ServiceResult<S, Req>> {
        loop {
            if !backoff.is_zero() {
                tokio::time::sleep(backoff).await;
            }
            let retry_input = self.try_clone_request(&request);
            let service = &mut service;
            let attempt = self.call_state.start_attempt(async move {
                poll_fn(|cx| service.poll_ready(cx)).await?;
                service.call(request).await
            });
            let result = attempt.await;
            match self.handle_attempt_result(result, retry_input) {
                RetryDecision::Return(result) => return result,
                RetryDecision::Retry { input, backoff: next_backoff } => {
                    request = input;
                    backoff = next_backoff;
                }
            }
        }
    }
}

pin_project! {
    /// The response future of a [`GuardService`]. Dropping it releases the request's permits.
    pub struct ResponseFuture<S, P, Req>
    where
        S: Service<Req>,
    {
        #[pin]
        state: ResponseState<S::Future, InFlightRequest<S, P, Req>, ServiceResult<S, Req>>,
        properties: RequestProperties,
    }
}

pin_project! {
    #[project = ResponseStateProjection]
    enum ResponseState<F, J, T> {
        Inline { #[pin] attempt: DeadlineFuture<F>, in_flight: Option<J> },
        Boxed { future: Pin<Box<dyn Future<Output = Completion<T>> + Send>> },
        Done { result: Option<T> },
    }
}

impl<S, P, Req> Future for ResponseFuture<S, P, Req>
where
    S: Service<Req, Response: Send, Future: Send, Error: Send> + Send + 'static,
    P: ResponseLifetime<Req, S::Response, S::Error> + Send,
    Req: Send + 'static,
{
    type Output = Result<P::Response, P::Error>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        const POLLED_AFTER_COMPLETION: &str = "polled after completion";
        let mut this = self.project();
        let Completion { result, call } = loop {
            match this.state.as_mut().project() {
                ResponseStateProjection::Done { result } => {
                    break result.take().expect(POLLED_AFTER_COMPLETION).into();
                }
                ResponseStateProjection::Boxed { future } => {
                    break ready!(future.as_mut().poll(cx));
                }
                ResponseStateProjection::Inline { attempt, in_flight } => {
                    let result = ready!(attempt.poll(cx));
                    let in_flight_request = in_flight.as_mut().expect(POLLED_AFTER_COMPLETION);
                    let retry_input = in_flight_request.retry_input.take();
                    match in_flight_request.handle_attempt_result(result, retry_input) {
                        RetryDecision::Return(result) => break result,
                        RetryDecision::Retry {
                            input: RetryInput { service, request },
                            backoff,
                        } => {
                            let future = in_flight
                                .take()
                                .expect(POLLED_AFTER_COMPLETION)
                                .run_attempts(service, request, backoff);
                            this.state.set(ResponseState::Boxed { future: Box::pin(future) });
                        }
                    }
                }
            }
        };
        // Cancel a timed-out attempt now, rather than when the caller drops this future.
        this.state.set(ResponseState::Done { result: None });
        let mut result = P::convert_result(result, *this.properties);
        if let Some(call) = call
            && let Ok(response) = &mut result
        {
            P::attach_call(response, call, this.properties.is_grpc);
        }
        Poll::Ready(result)
    }
}

impl<S: Clone, P, Req, Res> Clone for GuardService<S, P, Req, Res> {
    fn clone(&self) -> Self {
        Self { inner: self.inner.clone(), config: self.config.clone(), protocol: PhantomData }
    }
}

impl<S: fmt::Debug, P, Req, Res> fmt::Debug for GuardService<S, P, Req, Res> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("GuardService").field(&self.config.guard).field(&self.inner).finish()
    }
}

impl<S: Service<Req>, P, Req> fmt::Debug for ResponseFuture<S, P, Req> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}
