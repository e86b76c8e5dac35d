//! Selects the endpoint and the connection pool of a request, so that a connection that has carried
//! a user's [login](crate::downstream::connection_auth) serves nobody else.

use std::rc::Rc;

use seawall_policy::Time;
use seawall_policy::balance::PickContext;
use seawall_wire::Pool;

use super::RequestContext;
use crate::downstream::connection_auth::{has_connection_bound_scheme, is_connection_bound};
use crate::runtime_config::HeaderRules;
use crate::upstream::{Endpoint, InFlightGuard, Upstream};

impl RequestContext {
    /// A first attempt goes to the endpoint that holds the client's login, if there is one.
    #[inline]
    pub(super) fn pick_endpoint<'a>(
        &self,
        now: Time,
        upstream: &'a Upstream,
        pick_context: PickContext<'_, Endpoint>,
    ) -> Option<InFlightGuard<'a>> {
        let balancer = &upstream.state.balancer;
        if self.info.has_connection_auth
            && pick_context.tried_endpoints.is_empty()
            && let Some(endpoint) = self.peer.connection_auth.get_endpoint(upstream)
            && let Some(in_flight) =
                balancer.pick_pinned(now, &endpoint, PickContext { ..pick_context })
        {
            return Some(in_flight);
        }
        balancer.pick_endpoint(now, &mut self.worker_context.rng.borrow_mut(), pick_context)
    }

    /// `header_rules` are those that apply to the request that is sent.
    #[inline]
    pub(super) fn select_pool(
        &self,
        upstream: &Upstream,
        endpoint: &Endpoint,
        header_rules: Option<&HeaderRules>,
    ) -> Rc<Pool> {
        if self.info.has_connection_auth {
            self.peer.connection_auth.pin_to_endpoint(upstream, endpoint)
        } else if self.has_added_login(header_rules) {
            // The client did not log in, so its connection may carry other users' requests.
            Pool::dedicated(endpoint.target().clone())
        } else {
            self.worker_context.get_pool(endpoint)
        }
    }

    /// Whether an authentication service or a header rule has given the request a login.
    #[inline]
    fn has_added_login(&self, header_rules: Option<&HeaderRules>) -> bool {
        let mut rule_values = (header_rules.into_iter().flat_map(HeaderRules::iter_values))
            .filter(|(name, _)| name == http::header::AUTHORIZATION)
            .filter_map(|(_, value)| value.expand_value(self.get_values()));
        rule_values.any(|value| is_connection_bound(&value))
            || (self.info.may_have_credentials && has_connection_bound_scheme(&self.head))
    }
}
