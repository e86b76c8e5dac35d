//! A waiting room with no per-caller state: each caller's queue position is in a signed ticket.

mod signer;
mod ticket;

use std::time::Duration;

use seawall_policy::Time;
use seawall_policy::waiting_room::{TicketStatus, WaitingRoomPolicy};

pub use self::signer::TicketSigner;
use self::ticket::Ticket;
use crate::clock;
use crate::hashing::{KeyedHasher, generate_unique_id};
use crate::rate_limit::{DEFAULT_MAX_KEYS, RateLimiter};
use crate::redis::Redis;

/// Result of [`WaitingRoom::check_entry`].
#[derive(Debug, PartialEq, Eq)]
pub enum EntryDecision {
    /// The request may proceed.
    Admitted,
    /// The caller is queued, and must retry with `ticket`.
    Queued {
        /// The signed ticket. It needs no escaping in a cookie, a header or a URL.
        ticket: String,
        /// One-based position in the queue.
        position: u64,
        /// Time until the ticket becomes valid.
        retry_after: Duration,
    },
    /// The queue has reached its maximum length.
    Full {
        /// Time until the queue accepts another caller.
        retry_after: Duration,
    },
}

/// State of one named waiting room. It does not store the rate, so it survives a change of rate.
pub struct WaitingRoom {
    holder_hasher: KeyedHasher,
    signer: TicketSigner,
    queue: RateLimiter,
    used_tickets: RateLimiter,
}

impl WaitingRoom {
    /// Creates the waiting room `name`. With `redis`, all gateways share its queue.
    pub fn new(name: &str, signer: &TicketSigner, redis: Option<&Redis>) -> Self {
        let new_hasher = |context| KeyedHasher::new(context, name.as_bytes());
        Self {
            holder_hasher: new_hasher("seawall room holders"),
            signer: signer.clone(),
            queue: RateLimiter::with_hasher(new_hasher("seawall room queue"), 1, redis),
            used_tickets: RateLimiter::with_hasher(
                new_hasher("seawall room used"),
                DEFAULT_MAX_KEYS,
                redis,
            ),
        }
    }

    /// Admits, queues or rejects the caller whose key hashes to `caller`.
    ///
    /// A `ticket` that is forged, issued to another caller, already used or expired is ignored.
    pub async fn check_entry(
        &self,
        now: Time,
        policy: &WaitingRoomPolicy,
        caller: u64,
        ticket: Option<&str>,
    ) -> EntryDecision {
        // Other gateways read the ticket, so its timestamp is a wall clock time.
        let wall_now = clock::to_wall(now);
        let secrets = self.signer.get_secrets().await;
        let holder = self.holder_hasher.hash_bytes(&caller.to_le_bytes());
        let build_queued = |ticket: Ticket, position, delay| EntryDecision::Queued {
            ticket: ticket.encode_signed(&secrets[0], holder),
            position,
            retry_after: delay,
        };
        if let Some(ticket) =
            ticket.and_then(|text| Ticket::decode_verified(text, &secrets, holder))
        {
            match policy.get_ticket_status(wall_now, ticket.valid_from) {
                TicketStatus::Queued { position, wait: delay } => {
                    return build_queued(ticket, position, delay);
                }
                TicketStatus::Due if self.redeem_ticket(now, &ticket).await => {
                    return EntryDecision::Admitted;
                }
                TicketStatus::Due | TicketStatus::Expired => {}
            }
        }
        let valid_from = match self
            .queue
            .acquire(now, b"", policy.queue_quota(), 1, String::new)
            .into_decision()
            .await
        {
            Ok(grant) => policy.get_due_time(wall_now, grant.quota_status.delay),
            Err(retry_after) => return EntryDecision::Full { retry_after },
        };
        match policy.get_ticket_status(wall_now, valid_from) {
            TicketStatus::Queued { position, wait: delay } => build_queued(
                Ticket { valid_from, serial: generate_unique_id() as u64 },
                position,
                delay,
            ),
            TicketStatus::Due | TicketStatus::Expired => EntryDecision::Admitted,
        }
    }

    /// Returns the limiters that hold the room's state, with names that are stable across releases.
    pub fn get_limiters(&self) -> [(&'static str, &RateLimiter); 2] {
        [("queue", &self.queue), ("tickets", &self.used_tickets)]
    }

    /// Evicts the records of used tickets that have expired. Call it about once a second.
    pub fn evict_expired_tickets(&self, now: Time) {
        self.used_tickets.evict_idle_keys(now);
    }

    /// Replay protection: returns `true` only for the first use of `ticket`.
    async fn redeem_ticket(&self, now: Time, ticket: &Ticket) -> bool {
        let serial = ticket.serial.to_le_bytes();
        let result = self.used_tickets.acquire(
            now,
            &serial,
            &WaitingRoomPolicy::get_ticket_quota(),
            1,
            String::new,
        );
        result.into_decision().await.is_ok()
    }
}
