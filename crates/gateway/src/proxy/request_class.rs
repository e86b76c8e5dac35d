//! Assigns each upstream request its request class.

use seawall_policy::request_class::{RequestClass, RequestTarget};

use super::RequestContext;
use super::route::ProxyRoute;

pub(super) fn classify_request(context: &RequestContext, route: &ProxyRoute) -> RequestClass {
    let target = RequestTarget {
        method: &context.head.method,
        path: context.head.uri.path(),
        is_grpc: context.info.is_grpc,
    };
    route.get_action().classifier.classify(context.now, target, context.caller_hash)
}
