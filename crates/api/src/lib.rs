//! The request and response types of the admin API, shared by the gateway and its clients.
//!
//! A [`Resource`] is the response to a GET, and a [`Command`] is the body of a POST. The OpenAPI
//! document is derived from these types, so their doc comments are its descriptions.
//!
//! The JSON keys are a released interface. A key that is added to a response needs a default, so
//! that a client can still read the response of an older gateway.
//!
//! A request that contains a config scalar, such as a duration, is generic over the scalar's type.
//! Clients use the default, which is its text. The gateway substitutes its config type, so that a
//! value has the same syntax and error messages in a request as in a config file.

#![warn(missing_docs)]

mod alerts;
mod audit;
mod cache;
mod dashboard;
mod deferred;
mod dependencies;
mod drills;
mod findings;
mod jobs;
mod labeled_enum;
mod logs;
mod operation;
mod overrides;
mod status;
mod top;

pub use alerts::*;
pub use audit::*;
pub use cache::*;
pub use dashboard::*;
pub use deferred::*;
pub use dependencies::*;
pub use drills::*;
pub use findings::*;
pub use jobs::*;
pub use logs::*;
pub use operation::*;
pub use overrides::*;
pub use status::*;
pub use top::*;
