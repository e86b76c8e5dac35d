//! Fault injection for drills.
//!
//! Faults act at the I/O boundary and notify no policy, so the gateway must detect them as it would
//! detect real failures.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderMap, Response, StatusCode};
use seawall_policy::drill::FaultEffect;
use seawall_wire::{Error, IncomingBody};

/// The header that marks a drill's own requests.
const DRILL_HEADER: &str = "seawall-drill";

/// The addresses that one fault affects.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct FaultTargets {
    pub endpoints: BTreeSet<String>,
    pub nodes: BTreeSet<String>,
    pub includes_redis: bool,
}

#[derive(Clone, PartialEq)]
pub(crate) struct Fault {
    pub effect: FaultEffect,
    pub targets: FaultTargets,
    pub request_ratio: f64,
    /// If set, only requests with this value in [`DRILL_HEADER`] are affected.
    pub drill_header_value: Option<String>,
}

/// The active faults. If several match the same target, the oldest applies.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct ActiveFaults(pub Option<Arc<[Fault]>>);

impl ActiveFaults {
    /// Returns the effect on a request to `endpoint` with `headers`. With no active fault it costs
    /// one branch.
    #[inline]
    pub(crate) fn find_request_effect(
        &self,
        endpoint_name: &str,
        headers: &HeaderMap,
    ) -> Option<FaultEffect> {
        let matches_request = |fault: &&Fault| {
            let is_marked =
                |mark: &String| headers.get(DRILL_HEADER).is_some_and(|value| value == mark);
            fault.targets.endpoints.contains(endpoint_name)
                && fault.drill_header_value.as_ref().is_none_or(is_marked)
                && fastrand::f64() < fault.request_ratio
        };
        self.0.as_ref()?.iter().find(matches_request).map(|fault| fault.effect)
    }

    pub(crate) fn find_effect(
        &self,
        matches_targets: impl Fn(&FaultTargets) -> bool,
    ) -> Option<FaultEffect> {
        self.0
            .as_ref()?
            .iter()
            .find(|fault| matches_targets(&fault.targets))
            .map(|fault| fault.effect)
    }
}

/// The effect of an injected fault on one upstream request.
pub(crate) enum FaultOutcome {
    /// The request may now be sent.
    Proceed,
    /// The request is not sent, and gets this response.
    Respond(Response<IncomingBody>),
    /// The request is not sent, and fails with this error.
    Fail(Error),
}

/// Applies `effect` to an upstream request.
pub(crate) async fn apply_to_request(effect: FaultEffect) -> FaultOutcome {
    if let FaultEffect::ErrorStatus(status) = effect {
        let Ok(status) = StatusCode::from_u16(status) else { return FaultOutcome::Proceed };
        let mut response = Response::new(Bytes::new().into());
        *response.status_mut() = status;
        return FaultOutcome::Respond(response);
    }
    match apply_to_io(Some(effect)).await {
        Ok(()) => FaultOutcome::Proceed,
        Err(error) => FaultOutcome::Fail(Error::Connect(error)),
    }
}

/// Fails, blocks or delays a connection attempt or a message, according to `effect`.
pub(crate) async fn apply_to_io(effect: Option<FaultEffect>) -> io::Result<()> {
    match effect {
        None => {}
        Some(FaultEffect::Refuse | FaultEffect::ErrorStatus(_)) => {
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        Some(FaultEffect::BlackHole) => std::future::pending().await,
        Some(FaultEffect::Delay(delay)) => tokio::time::sleep(delay).await,
    }
    Ok(())
}
