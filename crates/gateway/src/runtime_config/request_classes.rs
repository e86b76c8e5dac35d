//! Formats a route's request classes for the status API and for alerts.

use seawall_policy::breaker;
use seawall_policy::request_class::RequestClass;

use super::{Backend, ProxyAction, Route, RuntimeConfig};

impl RuntimeConfig {
    /// Returns the route and the display text of `class`, unless its template has been evicted.
    pub(crate) fn find_class(&self, class: RequestClass) -> Option<(&Route, String)> {
        self.iter_proxy_routes()
            .find_map(|(route, action)| Some((route, action.classifier.lookup_class_text(class)?)))
    }
}

impl ProxyAction {
    /// Returns the sorted display texts of the classes whose circuits to `backend` are not closed,
    /// and that `is_included` selects.
    pub(crate) fn list_open_classes(
        &self,
        backend: &Backend,
        is_included: impl Fn(RequestClass, breaker::State) -> bool,
    ) -> Vec<String> {
        let Some(breaker) = &backend.breaker else { return Vec::new() };
        let mut circuits: Vec<_> = breaker.state.lock().iter_open_circuits().collect();
        circuits.retain(|&(class, state)| is_included(class, state));
        let mut texts: Vec<_> =
            circuits.into_iter().map(|(class, _)| self.classifier.format_class(class)).collect();
        texts.sort();
        texts
    }
}
