//! A [`Guard`] as a tower layer. Create one with [`Guard::server_layer`], [`Guard::client_layer`],
//! [`Guard::streaming_client_layer`] or [`Guard::layer`].

mod body;
mod open_call;
mod protocol;
mod service;

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use http::{Request, Response};
use tower_layer::Layer;

pub use self::body::ResponseBody;
pub use self::protocol::{Client, Plain, Server, StreamingClient};
pub use self::service::{GuardService, ResponseFuture};
use crate::guard::{GuardStages, StagesRef};
use crate::{Call, Guard};

impl Guard {
    /// Creates a layer for an axum, tonic or hyper server. A refusal becomes the gateway's HTTP or
    /// gRPC error response.
    ///
    /// A 5xx response counts as a failure. So does a body that fails, or a gRPC server error in
    /// the trailers. Permits are held until the response body ends or is dropped.
    pub fn server_layer<B, R>(&self) -> GuardLayer<Server, Request<B>, Response<R>> {
        GuardLayer::new(self)
    }

    /// Creates a layer for an HTTP or gRPC client. A refusal is an [`Error`](crate::Error), and a
    /// 5xx response counts as a failure.
    pub fn client_layer<B, R>(&self) -> GuardLayer<Client, Request<B>, Response<R>> {
        GuardLayer::new(self)
    }

    /// Like [`Self::client_layer`], but a call lasts until its response body ends or is dropped.
    /// A body that fails, or a gRPC server error in the trailers, counts as a failure.
    pub fn streaming_client_layer<B, R>(
        &self,
    ) -> GuardLayer<StreamingClient, Request<B>, Response<R>> {
        GuardLayer::new(self)
    }

    /// Creates a layer for any other service. A refusal is an [`Error`](crate::Error).
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")] async fn main() {
    /// use tower::{ServiceBuilder, ServiceExt};
    ///
    /// let guard = seawall_tower::protect("prices").build();
    /// let prices = ServiceBuilder::new()
    ///     .layer(guard.layer().retrying().fallback(|| 0))
    ///     .service_fn(|_item: &str| async { Err::<u32, _>("down") });
    /// assert_eq!(prices.oneshot("tea").await, Ok(0));
    /// # }
    /// ```
    pub fn layer<Req, Res>(&self) -> GuardLayer<Plain, Req, Res> {
        GuardLayer::new(self)
    }
}

/// Wraps a service in a [`Guard`]. `P` is [`Server`], [`Client`], [`StreamingClient`] or [`Plain`].
#[must_use]
pub struct GuardLayer<P, Req, Res> {
    config: LayerConfig<Req, Res>,
    protocol: PhantomData<P>,
}

type ClassifyFn<Req> = dyn Fn(&Req) -> Call<'_> + Send + Sync;

struct LayerConfig<Req, Res> {
    guard: Guard,
    classify: Option<Arc<ClassifyFn<Req>>>,
    clone_request: Option<fn(&Req) -> Req>,
    fallback: Option<Arc<dyn Fn() -> Res + Send + Sync>>,
}

impl<Req, Res> StagesRef for Arc<LayerConfig<Req, Res>> {
    fn stages(&self) -> &GuardStages {
        &self.guard.0
    }
}

impl<P, Req, Res> GuardLayer<P, Req, Res> {
    fn new(guard: &Guard) -> Self {
        let config = LayerConfig {
            guard: guard.clone(),
            classify: None,
            clone_request: None,
            fallback: None,
        };
        Self { config, protocol: PhantomData }
    }

    /// Sets the function that assigns each request its priority and caller.
    pub fn classify(mut self, classify: impl Fn(&Req) -> Call<'_> + Send + Sync + 'static) -> Self {
        self.config.classify = Some(Arc::new(classify));
        self
    }

    /// Retries a failed request while the guard's retry budget allows. Over HTTP, only idempotent
    /// methods are retried. It clones each retryable request, and the service.
    pub fn retrying(mut self) -> Self
    where
        Req: Clone,
    {
        self.config.clone_request = Some(Req::clone);
        self
    }

    /// Returns the result of `build_response` instead of a failure, or of any refusal except a rate
    /// limit's. Over HTTP, it applies only to safe methods, because a failed write must not appear
    /// to have succeeded.
    pub fn fallback(mut self, build_response: impl Fn() -> Res + Send + Sync + 'static) -> Self {
        self.config.fallback = Some(Arc::new(build_response));
        self
    }
}

impl<S, P, Req, Res> Layer<S> for GuardLayer<P, Req, Res> {
    type Service = GuardService<S, P, Req, Res>;

    fn layer(&self, inner: S) -> Self::Service {
        GuardService { inner, config: Arc::new(self.clone().config), protocol: PhantomData }
    }
}

impl<P, Req, Res> Clone for GuardLayer<P, Req, Res> {
    fn clone(&self) -> Self {
        let config = LayerConfig {
            guard: self.config.guard.clone(),
            classify: self.config.classify.clone(),
            clone_request: self.config.clone_request,
            fallback: self.config.fallback.clone(),
        };
        Self { config, protocol: PhantomData }
    }
}

impl<P, Req, Res> fmt::Debug for GuardLayer<P, Req, Res> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("GuardLayer").field(&self.config.guard).finish()
    }
}
