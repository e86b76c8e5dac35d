//! The stage that verifies a bearer token.

use std::sync::Arc;

use http::{HeaderMap, header};
use seawall_policy::refusal::Refusal;

use super::RequestContext;
use crate::jwt::{JwtVerifier, TokenError};
use crate::util::clock;

/// An upstream may read any of several `Authorization` headers, so there must be only one.
fn get_bearer_token(headers: &HeaderMap) -> Option<&[u8]> {
    let mut values = headers.get_all(header::AUTHORIZATION).into_iter();
    let (scheme, token) = values.next()?.as_bytes().split_at_checked("bearer ".len())?;
    (scheme.eq_ignore_ascii_case(b"bearer ") && values.next().is_none()).then(|| token.trim_ascii())
}

/// Attaches the claims of a valid token to the request. Without one, the request has no claims, and
/// is refused only if `is_required`.
pub(super) async fn verify_token(
    context: &mut RequestContext,
    verifier: &Arc<JwtVerifier>,
    is_required: bool,
) -> Result<(), Refusal> {
    let token = get_bearer_token(&context.head.headers);
    let mut result = token.map(|token| verifier.verify_token(token));
    // The issuer may have rotated its keys.
    if matches!(result, Some(Err(TokenError::UnknownKey)))
        && (is_required || verifier.can_refresh_now())
    {
        Box::pin(verifier.clone().refresh_keys()).await;
        result = token.map(|token| verifier.verify_token(token));
        context.now = clock::now();
    }
    let challenge = match result {
        Some(Ok(claims)) => {
            context.head.extensions.insert(claims);
            return Ok(());
        }
        _ if !is_required => return Ok(()),
        Some(Err(TokenError::UnknownKey)) if !verifier.has_keys() => {
            return Err(Refusal::AuthUnavailable);
        }
        Some(Err(_)) => r#"Bearer error="invalid_token""#,
        None => "Bearer",
    };
    context.add_response_header(header::WWW_AUTHENTICATE, challenge);
    Err(Refusal::InvalidToken)
}
