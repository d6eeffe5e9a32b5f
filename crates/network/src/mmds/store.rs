//! The data that the host gives to its guest.

use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::Value;

use super::token::Tokens;

/// Why the data has not been changed.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages are the documentation")]
pub enum StoreError {
    #[error(
        "the MMDS data would take {size} bytes, and the limit is {limit}; raise it with --mmds-size-limit"
    )]
    TooLarge { size: usize, limit: usize },
    #[error("MMDS has no data to patch; send PUT /mmds first")]
    Empty,
}

/// One guest's metadata, and the key of its session tokens. Copies of this share both. Neither is
/// ever in a snapshot.
#[derive(Clone)]
pub struct Store(Arc<Shared>);

struct Shared {
    data: Mutex<Option<Value>>,
    limit: usize,
    tokens: Tokens,
}

impl Default for Store {
    fn default() -> Self {
        Self::new(Self::DEFAULT_LIMIT)
    }
}

impl Store {
    /// Firecracker's limit on the data.
    pub const DEFAULT_LIMIT: usize = 51_200;

    /// An empty store whose data may take up to `limit` bytes as compact JSON.
    pub fn new(limit: usize) -> Self {
        Self(Arc::new(Shared { data: Mutex::new(None), limit, tokens: Tokens::default() }))
    }

    /// Replaces the data.
    pub fn put(&self, data: Value) -> Result<(), StoreError> {
        *self.0.data.lock() = Some(self.within_limit(data)?);
        Ok(())
    }

    /// Applies a JSON merge patch, as RFC 7396 defines it.
    pub fn patch(&self, patch: &Value) -> Result<(), StoreError> {
        let mut data = self.0.data.lock();
        let mut patched = data.clone().ok_or(StoreError::Empty)?;
        json_patch::merge(&mut patched, patch);
        *data = Some(self.within_limit(patched)?);
        Ok(())
    }

    /// Calls `read` with the data, which is null until some has been put.
    pub fn read<T>(&self, read: impl FnOnce(&Value) -> T) -> T {
        read(self.0.data.lock().as_ref().unwrap_or_default())
    }

    pub(super) fn tokens(&self) -> &Tokens {
        &self.0.tokens
    }

    fn within_limit(&self, data: Value) -> Result<Value, StoreError> {
        let size = data.to_string().len();
        let limit = self.0.limit;
        if size > limit { Err(StoreError::TooLarge { size, limit }) } else { Ok(data) }
    }
}
