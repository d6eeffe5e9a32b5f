//! Conversions between Firecracker's rate limiters and the machine's rate limits.

use std::time::Duration;

use ebb_api::firecracker;
use ebb_machine::{RateLimit, TokenBucket};

/// Converts a token bucket. One with a size or a refill time of 0 limits nothing, and gives `None`.
pub fn bucket(given: firecracker::TokenBucket) -> Option<TokenBucket> {
    let refill_time = Duration::from_millis(given.refill_time);
    TokenBucket::new(given.size, given.one_time_burst.unwrap_or(0), refill_time)
}

/// Applies a `PATCH` to `limit`. A bucket that the request omits stays as it is.
pub fn updated(limit: RateLimit, given: Option<firecracker::RateLimiter>) -> RateLimit {
    let firecracker::RateLimiter { bandwidth, ops } = given.unwrap_or_default();
    RateLimit {
        bytes: bandwidth.map_or(limit.bytes, bucket),
        requests: ops.map_or(limit.requests, bucket),
    }
}

/// Converts a rate limiter. A bucket that is omitted limits nothing.
pub fn new(given: Option<firecracker::RateLimiter>) -> RateLimit {
    updated(RateLimit::default(), given)
}

/// Converts a limit for a reply, or returns `None` if it limits nothing.
pub fn describe(limit: RateLimit) -> Option<firecracker::RateLimiter> {
    let describe = |bucket: TokenBucket| firecracker::TokenBucket {
        size: bucket.size.get(),
        one_time_burst: Some(bucket.one_time_burst).filter(|&burst| burst > 0),
        refill_time: bucket.refill_time.as_millis().try_into().unwrap_or(u64::MAX),
    };
    let bandwidth = limit.bytes.map(describe);
    let ops = limit.requests.map(describe);
    bandwidth.or(ops).map(|_| firecracker::RateLimiter { bandwidth, ops })
}
