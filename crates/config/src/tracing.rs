//! The settings of OpenTelemetry tracing.

use schemars::JsonSchema;
use serde::Deserialize;

use crate::{HttpUrl, Ratio};

/// The export of OpenTelemetry spans.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TracingConfig {
    /// The collector's URL for OTLP over HTTP. Spans are sent to its path `/v1/traces`.
    pub otlp_endpoint: HttpUrl,
    /// The percentage of requests to trace, among those whose `traceparent` does not decide it.
    #[serde(default = "default_sample_ratio")]
    pub sample_ratio: Ratio,
    /// The `service.name` of the spans.
    #[serde(default = "default_service_name")]
    pub service_name: String,
}

fn default_sample_ratio() -> Ratio {
    Ratio(1.0)
}

fn default_service_name() -> String {
    "seawall".into()
}
