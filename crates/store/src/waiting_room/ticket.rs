//! Encoding and verification of waiting room tickets, signed with a keyed BLAKE3 MAC.

use seawall_policy::Time;

use super::signer::Secret;

/// Number of hexadecimal digits in the timestamp, and in the serial number.
const FIELD_DIGITS: usize = 16;

/// Encoded as 96 hexadecimal digits: the timestamp, the serial number and the signature.
pub(super) struct Ticket {
    /// Wall clock time from which the holder may enter.
    pub(super) valid_from: Time,
    pub(super) serial: u64,
}

impl Ticket {
    /// `holder` is a hash of the waiting room's name and the caller.
    pub(super) fn encode_signed(&self, secret: &Secret, holder: u128) -> String {
        let signature = self.compute_signature(secret, holder);
        format!("{:016x}{:016x}{signature}", self.valid_from.as_nanos(), self.serial)
    }

    /// Returns `None` unless one of `secrets` signed `text` for `holder`.
    pub(super) fn decode_verified(text: &str, secrets: &[Secret], holder: u128) -> Option<Self> {
        let (timestamp, remainder) = text.split_at_checked(FIELD_DIGITS)?;
        let (serial, signature) = remainder.split_at_checked(FIELD_DIGITS)?;
        let parse_hex = |digits| u64::from_str_radix(digits, 16).ok();
        let ticket = Self {
            valid_from: Time::from_nanos(parse_hex(timestamp)?),
            serial: parse_hex(serial)?,
        };
        // `blake3::Hash` compares in constant time.
        let signature = blake3::Hash::from_hex(signature).ok()?;
        let is_valid =
            secrets.iter().any(|secret| ticket.compute_signature(secret, holder) == signature);
        is_valid.then_some(ticket)
    }

    fn compute_signature(&self, secret: &Secret, holder: u128) -> blake3::Hash {
        blake3::Hasher::new_keyed(secret)
            .update(&holder.to_le_bytes())
            .update(&self.valid_from.as_nanos().to_le_bytes())
            .update(&self.serial.to_le_bytes())
            .finalize()
    }
}
