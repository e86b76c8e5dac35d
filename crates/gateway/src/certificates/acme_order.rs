//! One order from a certificate authority (RFC 8555, section 7).

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, bail};
use instant_acme::{
    Account, AccountBuilder, AuthorizationStatus, ChallengeType, Identifier, NewAccount, NewOrder,
    Order, OrderStatus, RetryPolicy,
};
use seawall_text::MAX_DOCUMENT_BYTES;

use super::acme_state::Challenge;
use crate::config::AcmeConfig;
use crate::util::blocking::{FILE_TIMEOUT, run_blocking};
use crate::util::system::write_atomically;

const ACCOUNT_FILE: &str = "account.json";
const POLL_POLICY: RetryPolicy = RetryPolicy::new().timeout(Duration::from_secs(90));

/// The certificate authority could not validate a domain. It limits how often that may happen.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(super) struct ValidationError(String);

const DIRECTORY_HINT: &str = "cannot open an account at `acme.directory_url`; if its certificate is \
    private, set `acme.ca` to the CA that has signed it";

/// Writes a file that only the owner can read, and creates its directory.
pub(super) async fn store_file(
    directory: &Path,
    name: &'static str,
    text: String,
) -> anyhow::Result<()> {
    let directory = directory.to_owned();
    run_blocking("writing an ACME file", FILE_TIMEOUT, move || {
        std::fs::create_dir_all(&directory)?;
        write_atomically(&directory, name, &text).with_context(|| format!("cannot write {name}"))
    })
    .await
}

fn create_account_builder(
    ca_path: Option<&Path>,
    directory: &Path,
) -> anyhow::Result<AccountBuilder> {
    let Some(ca_path) = ca_path else { return Ok(Account::builder()?) };
    // The library takes only a path, and reads no BOM or UTF-16.
    std::fs::create_dir_all(directory)?;
    let decoded_file = tempfile::NamedTempFile::new_in(directory)?;
    std::fs::write(&decoded_file, seawall_text::read_file(ca_path, MAX_DOCUMENT_BYTES)?)?;
    Ok(Account::builder_with_root(&decoded_file)?)
}

/// `should_replace` creates a new account even if one is stored.
async fn open_account(
    settings: &AcmeConfig,
    storage_path: &Path,
    should_replace: bool,
) -> anyhow::Result<Account> {
    let ca = settings.ca.clone();
    let directory = storage_path.to_owned();
    let (builder, stored) = run_blocking("reading the ACME account", FILE_TIMEOUT, move || {
        let builder = create_account_builder(ca.as_deref(), &directory);
        let stored = std::fs::read(directory.join(ACCOUNT_FILE)).ok();
        Ok((builder.context("cannot load the CA certificates")?, stored))
    })
    .await?;
    let credentials =
        stored.filter(|_| !should_replace).and_then(|json| serde_json::from_slice(&json).ok());
    if let Some(credentials) = credentials {
        return builder.from_credentials(credentials).await.context(DIRECTORY_HINT);
    }
    let contact = settings.email.as_ref().map(|email| format!("mailto:{email}"));
    let contact = contact.as_deref();
    let new_account = NewAccount {
        contact: contact.as_slice(),
        terms_of_service_agreed: true,
        only_return_existing: false,
    };
    let url = format!("{}{}", settings.directory_url.origin(), settings.directory_url.target);
    let (account, credentials) =
        builder.create(&new_account, url, None).await.context(DIRECTORY_HINT)?;
    if let Err(error) =
        store_file(storage_path, ACCOUNT_FILE, serde_json::to_string(&credentials)?).await
    {
        tracing::warn!("the ACME account is not saved: {error:#}");
    }
    Ok(account)
}

async fn create_order(settings: &AcmeConfig, storage_path: &Path) -> anyhow::Result<Order> {
    let identifiers: Vec<_> =
        settings.domains.iter().map(|domain| Identifier::Dns(domain.0.clone())).collect();
    let new_order = NewOrder::new(&identifiers);
    match open_account(settings, storage_path, false).await?.new_order(&new_order).await {
        Err(instant_acme::Error::Api(problem))
            if problem
                .r#type
                .as_ref()
                .is_some_and(|kind| kind.ends_with(":accountDoesNotExist")) =>
        {
            Ok(open_account(settings, storage_path, true).await?.new_order(&new_order).await?)
        }
        result => Ok(result?),
    }
}

/// Returns the new key and its chain as PEM. `publish_challenges` must make every gateway respond to
/// them.
pub(super) async fn order_certificate(
    settings: &AcmeConfig,
    storage_path: &Path,
    challenge_type: &ChallengeType,
    publish_challenges: impl AsyncFnOnce(&[Challenge]),
) -> anyhow::Result<String> {
    let mut order = create_order(settings, storage_path).await?;
    let mut challenges = Vec::new();
    let mut authorizations = order.authorizations();
    while let Some(mut authorization) = authorizations.next().await.transpose()? {
        if authorization.status == AuthorizationStatus::Pending {
            let challenge = authorization.challenge(challenge_type.clone());
            let challenge =
                challenge.with_context(|| format!("{challenge_type:?} is not offered"))?;
            challenges.push(Challenge {
                domain: challenge.identifier().to_string(),
                key_authorization: challenge.key_authorization().as_str().into(),
            });
        }
    }
    publish_challenges(&challenges).await;
    let mut authorizations = order.authorizations();
    while let Some(mut authorization) = authorizations.next().await.transpose()? {
        if authorization.status == AuthorizationStatus::Pending
            && let Some(mut challenge) = authorization.challenge(challenge_type.clone())
        {
            challenge.set_ready().await?;
        }
    }
    let status = order.poll_ready(&POLL_POLICY).await;
    if !matches!(status, Ok(OrderStatus::Ready)) {
        let fallback = status
            .map_or_else(|error| error.to_string(), |status| format!("the order is {status:?}"));
        bail!(ValidationError(find_validation_problem(&mut order).await.unwrap_or(fallback)));
    }
    let key = order.finalize().await?;
    Ok(format!("{key}\n{}", order.poll_certificate(&POLL_POLICY).await?))
}

async fn find_validation_problem(order: &mut Order) -> Option<String> {
    let mut authorizations = order.authorizations();
    while let Ok(mut authorization) = authorizations.next().await? {
        let state = authorization.refresh().await.ok()?;
        if let Some(problem) =
            state.challenges.iter().find_map(|challenge| challenge.error.as_ref())
        {
            return Some(format!("{}: {problem}", state.identifier()));
        }
    }
    None
}
