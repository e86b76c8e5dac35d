//! The request that started a cache fill, and the delivery of its result.

use http::{HeaderMap, Response};
use tokio::sync::oneshot;

use crate::proxy::context::RequestState;
use crate::proxy::{ProxyResult, RequestContext, ResponseBody};

/// The message from a fill to the request that started it.
pub(super) struct LeaderResult {
    /// `None` if the request must fetch its own response.
    pub(super) result: Option<ProxyResult>,
    pub(super) state: RequestState,
}

pub(super) type FillSender = oneshot::Sender<LeaderResult>;

/// The request that started a fill. `sender` is `None` once it has its result.
pub(super) struct FillLeader {
    pub(super) sender: Option<FillSender>,
    pub(super) headers: HeaderMap,
}

impl FillLeader {
    pub(super) fn send_result(
        &mut self,
        context: &mut RequestContext,
        result: Option<ProxyResult>,
    ) {
        if let Some(sender) = self.sender.take() {
            let _ = sender.send(LeaderResult { result, state: std::mem::take(&mut context.state) });
        }
    }

    /// Calls `build_response` with the leader's original request headers, and sends the response.
    pub(super) fn respond(
        &mut self,
        context: &mut RequestContext,
        build_response: impl FnOnce(&RequestContext) -> Option<Response<ResponseBody>>,
    ) {
        if self.sender.is_some() {
            std::mem::swap(&mut context.head.headers, &mut self.headers);
            let response = build_response(context);
            std::mem::swap(&mut context.head.headers, &mut self.headers);
            self.send_result(context, response.map(Ok));
        }
    }
}
