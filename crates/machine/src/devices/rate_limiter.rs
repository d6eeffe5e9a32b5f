//! Token buckets for a device's bytes and requests.
//!
//! A request may start while each bucket has at least one token, and is charged afterwards. So a
//! request that is larger than its bucket still passes, and the next one waits until the bucket has
//! refilled to a whole token.

use std::time::{Duration, Instant};

use crate::config::{RateLimit, TokenBucket};

/// A longer wait is split into several, so that adding it to an `Instant` cannot overflow.
const LONGEST_WAIT: Duration = Duration::from_secs(3600);

struct Bucket {
    settings: TokenBucket,
    burst_left: u64,
    /// The tokens that are missing from a full bucket, multiplied by the refill time in
    /// nanoseconds. In that unit a nanosecond refills exactly `size`, so no fraction of a token is
    /// lost.
    deficit: u128,
    /// When the bucket was last refilled.
    refilled: Option<Instant>,
}

impl Bucket {
    fn new(settings: TokenBucket) -> Self {
        Self { settings, burst_left: settings.one_time_burst, deficit: 0, refilled: None }
    }

    /// Converts tokens to the unit of `deficit`.
    fn scaled(&self, tokens: u64) -> u128 {
        self.settings.refill_time.as_nanos().saturating_mul(tokens.into())
    }

    /// Refills the bucket up to `now`, and returns how long it will take to hold one token.
    fn wait(&mut self, now: Instant) -> Duration {
        let size = self.settings.size;
        let elapsed = self.refilled.replace(now).map_or(Duration::ZERO, |then| now - then);
        self.deficit =
            self.deficit.saturating_sub(elapsed.as_nanos().saturating_mul(size.get().into()));
        let debt = self.deficit.saturating_sub(self.scaled(size.get() - 1));
        let nanos = debt.div_ceil(size.get().into()).try_into().unwrap_or(u64::MAX);
        Duration::from_nanos(nanos).min(LONGEST_WAIT)
    }

    fn charge(&mut self, tokens: u64) {
        let from_burst = tokens.min(self.burst_left);
        self.burst_left -= from_burst;
        self.deficit = self.deficit.saturating_add(self.scaled(tokens - from_burst));
    }
}

/// The state of a [`RateLimit`].
#[derive(Default)]
pub struct RateLimiter {
    bytes: Option<Bucket>,
    requests: Option<Bucket>,
}

impl RateLimiter {
    /// Creates a limiter whose buckets are full.
    pub fn new(limit: RateLimit) -> Self {
        Self { bytes: limit.bytes.map(Bucket::new), requests: limit.requests.map(Bucket::new) }
    }

    /// Changes the limit. A bucket whose settings stay the same keeps its level.
    pub fn set(&mut self, limit: RateLimit) {
        for (bucket, settings) in
            [(&mut self.bytes, limit.bytes), (&mut self.requests, limit.requests)]
        {
            if bucket.as_ref().map(|bucket| bucket.settings) != settings {
                *bucket = settings.map(Bucket::new);
            }
        }
    }

    /// When the next request may start, or `None` if it may now.
    pub fn blocked_until(&mut self, now: Instant) -> Option<Instant> {
        let wait = self.bytes.iter_mut().chain(&mut self.requests).map(|bucket| bucket.wait(now));
        wait.max().filter(|wait| !wait.is_zero()).map(|wait| now + wait)
    }

    /// Charges for one request of this many bytes.
    pub fn charge(&mut self, bytes: usize) {
        self.charge_bytes(bytes as u64);
        self.requests.iter_mut().for_each(|bucket| bucket.charge(1));
    }

    /// Adds to the charge for the last request.
    pub fn charge_bytes(&mut self, bytes: u64) {
        self.bytes.iter_mut().for_each(|bucket| bucket.charge(bytes));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bucket(size: u64, one_time_burst: u64, refill_ms: u64) -> Option<TokenBucket> {
        TokenBucket::new(size, one_time_burst, Duration::from_millis(refill_ms))
    }

    /// The number of requests of this size that start in 10 s, if the driver always has another.
    fn served(limiter: &mut RateLimiter, start: Instant, bytes: usize) -> u32 {
        let mut now = start;
        let mut count = 0;
        while now < start + Duration::from_secs(10) {
            match limiter.blocked_until(now) {
                Some(later) => now = later,
                None => {
                    limiter.charge(bytes);
                    count += 1;
                }
            }
        }
        count
    }

    #[test]
    fn a_full_bucket_and_the_burst_come_on_top_of_the_rate() {
        let serve = |bytes, requests, size| {
            served(&mut RateLimiter::new(RateLimit { bytes, requests }), Instant::now(), size)
        };
        assert_eq!(serve(None, bucket(10, 0, 100), 1), 10 + 999);
        assert_eq!(serve(None, bucket(10, 500, 100), 1), 500 + 10 + 999);
        assert_eq!(serve(bucket(4096, 0, 1000), bucket(1000, 0, 1), 512), 88);
        assert_eq!(serve(bucket(1000, 0, 1000), None, 4000), 3, "larger than the bucket");
        assert_eq!(serve(bucket(1, 0, u64::MAX), bucket(u64::MAX, u64::MAX, 1), usize::MAX), 1);
    }

    #[test]
    fn only_a_changed_bucket_is_refilled() {
        let now = Instant::now();
        let slow = RateLimit { bytes: bucket(1, 0, 1000), requests: None };
        let mut limiter = RateLimiter::new(slow);
        limiter.charge(1);
        limiter.set(RateLimit { requests: bucket(5, 0, 1), ..slow });
        assert_eq!(limiter.blocked_until(now), Some(now + Duration::from_secs(1)));
        limiter.set(RateLimit::default());
        assert_eq!(limiter.blocked_until(now), None);
    }
}
