//! Parsers for text input, shared by all crates so that they accept the same syntax.
//!
//! Every error message states how to fix the input. None quotes it, as it may contain a secret.

#![warn(missing_docs)]

mod duration;
mod file;
pub mod list;
mod prometheus;
mod serde_error;

pub use duration::{MAX_DURATION, parse_duration, parse_period};
pub use file::{
    MAX_DOCUMENT_BYTES, MAX_LIST_BYTES, create_decoder, read_bytes, read_file, read_pem_file,
    read_text,
};
pub use prometheus::{Sample, Selector};
pub use serde_error::format_serde_error;
