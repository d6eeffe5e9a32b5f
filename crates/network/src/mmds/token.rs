//! Session tokens. A token is its time of expiry and a signature of that, so the VMM stores nothing
//! however many a guest asks for.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use hmac::{Hmac, KeyInit, Mac};
use rustix::rand::{GetRandomFlags, getrandom};
use sha2::Sha256;

/// The signature is cut to this length, which makes a token 48 characters long, as Firecracker's are.
const SIGNATURE_BYTES: usize = 28;

/// Issues and checks the tokens of one guest. The key is made when the first is issued.
#[derive(Default)]
pub struct Tokens(OnceLock<Key>);

struct Key {
    mac: Hmac<Sha256>,
    /// A time of expiry is in milliseconds since this.
    epoch: Instant,
}

impl Key {
    fn new(epoch: Instant) -> Option<Self> {
        let mut secret = [0; 32];
        // The kernel never gives a part of so few bytes.
        rustix::io::retry_on_intr(|| getrandom(&mut secret, GetRandomFlags::empty())).ok()?;
        Some(Self { mac: Hmac::new_from_slice(&secret).ok()?, epoch })
    }

    fn millis(&self, time: Instant) -> u64 {
        time.saturating_duration_since(self.epoch).as_millis().try_into().unwrap_or(u64::MAX)
    }
}

impl Tokens {
    /// Returns `None` if the host gives no random bytes.
    pub fn issue(&self, now: Instant, lifetime: Duration) -> Option<String> {
        let key = match self.0.get() {
            Some(key) => key,
            None => Key::new(now).map(|fresh| self.0.get_or_init(|| fresh))?,
        };
        let expiry = key.millis(now + lifetime).to_be_bytes();
        let signature = key.mac.clone().chain_update(expiry).finalize().into_bytes();
        Some(STANDARD.encode([&expiry, &signature[..SIGNATURE_BYTES]].concat()))
    }

    /// Whether this is a token that has been issued here, and has not expired.
    pub fn is_valid(&self, now: Instant, token: &[u8]) -> bool {
        let bytes = STANDARD.decode(token).unwrap_or_default();
        self.0.get().zip(bytes.split_first_chunk()).is_some_and(|(key, (expiry, signature))| {
            signature.len() == SIGNATURE_BYTES
                && key.mac.clone().chain_update(expiry).verify_truncated_left(signature).is_ok()
                && key.millis(now) < u64::from_be_bytes(*expiry)
        })
    }
}
