//! The response body of the layers whose calls last until it ends.

use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;

use super::open_call::OpenCall;

pin_project! {
    /// The inner service's response body, or the problem details of a refusal. It holds the
    /// request's permits until it ends or is dropped.
    #[derive(Debug, Default)]
    pub struct ResponseBody<B> {
        #[pin]
        inner: Option<B>,
        problem: &'static str,
        call: OpenCall,
    }
}

impl<B> ResponseBody<B> {
    pub(super) fn from_inner(inner: B) -> Self {
        Self { inner: Some(inner), problem: "", call: OpenCall::default() }
    }

    pub(super) fn from_problem(problem: &'static str) -> Self {
        Self { inner: None, problem, call: OpenCall::default() }
    }

    pub(super) fn set_call(&mut self, call: OpenCall) {
        self.call = call;
    }
}

impl<B: Body<Data = Bytes>> Body for ResponseBody<B> {
    type Data = Bytes;
    type Error = B::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        let this = self.project();
        if let Some(mut inner) = this.inner.as_pin_mut() {
            let poll = inner.as_mut().poll_frame(cx);
            this.call.record_poll(&poll, inner.is_end_stream(), inner.size_hint().exact());
            return poll;
        }
        let problem = std::mem::take(this.problem);
        Poll::Ready((!problem.is_empty()).then(|| Ok(Frame::data(problem.into()))))
    }

    fn is_end_stream(&self) -> bool {
        self.inner.as_ref().map_or(self.problem.is_empty(), B::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        self.inner.as_ref().map_or(SizeHint::with_exact(self.problem.len() as u64), B::size_hint)
    }
}
