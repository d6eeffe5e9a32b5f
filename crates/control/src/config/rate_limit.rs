//! Firecracker's form of a rate limit.

use std::time::Duration;

use ebb_api::firecracker;
use ebb_machine::{RateLimit, TokenBucket};

pub fn bucket(stated: firecracker::TokenBucket) -> Option<TokenBucket> {
    let refill_time = Duration::from_millis(stated.refill_time);
    TokenBucket::new(stated.size, stated.one_time_burst.unwrap_or(0), refill_time)
}

/// A bucket that is not stated stays as it is.
pub fn updated(limit: RateLimit, stated: Option<firecracker::RateLimiter>) -> RateLimit {
    let firecracker::RateLimiter { bandwidth, ops } = stated.unwrap_or_default();
    RateLimit {
        bytes: bandwidth.map_or(limit.bytes, bucket),
        requests: ops.map_or(limit.requests, bucket),
    }
}

pub fn new(stated: Option<firecracker::RateLimiter>) -> RateLimit {
    updated(RateLimit::default(), stated)
}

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
