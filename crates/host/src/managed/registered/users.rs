//! The host's users, and the limits on what their guests may ask for.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::str::FromStr;

use ebb_api::{Granted, Name};
use ebb_units::Size;
use parking_lot::Mutex;

/// The name and the ID of each user in `/etc/passwd`. The C library would look further, but a static
/// binary cannot load its modules.
fn accounts() -> Vec<(String, u32)> {
    let text = std::fs::read("/etc/passwd").unwrap_or_default();
    let account = |line: &str| {
        let mut fields = line.split(':');
        Some((fields.next()?.to_owned(), fields.nth(1)?.parse().ok()?))
    };
    String::from_utf8_lossy(&text).lines().filter_map(account).collect()
}

/// How the names of a user's guests end: in the user's name, or else in the ID.
pub fn label(uid: u32) -> String {
    let name = accounts().into_iter().find(|&(_, id)| id == uid).map(|(name, _)| name);
    name.filter(|name| Name::can_end_with(name)).unwrap_or_else(|| uid.to_string())
}

/// A limit of the form `[USER=]VALUE`.
#[derive(Clone, Copy, Debug)]
pub struct UserLimit<T> {
    /// The user that it is for, or `None` for all who have no limit of their own.
    uid: Option<u32>,
    value: T,
}

impl<T: FromStr<Err: ToString>> FromStr for UserLimit<T> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (user, value) =
            text.split_once('=').map_or((None, text), |(user, value)| (Some(user), value));
        let find = |user: &str| {
            let named = accounts().into_iter().find(|(name, _)| name == user).map(|(_, uid)| uid);
            let missing = || format!("/etc/passwd has no user {user:?}; give the user's ID");
            named.or(user.parse().ok()).ok_or_else(missing)
        };
        Ok(Self {
            uid: user.map(find).transpose()?,
            value: value.parse().map_err(|error: T::Err| error.to_string())?,
        })
    }
}

fn limit_of<T: Copy>(limits: &[UserLimit<T>], uid: u32) -> Option<T> {
    let last_for = |uid| limits.iter().rfind(|limit| limit.uid == uid);
    last_for(Some(uid)).or(last_for(None)).map(|limit| limit.value)
}

/// What the guests outside the runtime folder may ask for. By default that is what a guest has without
/// asking: a weight of 1, and no minimum.
#[derive(Default)]
pub struct UserLimits {
    weights: Vec<UserLimit<NonZeroU32>>,
    minimums: Vec<UserLimit<Size>>,
    /// The minimum that each guest has been granted, by its user and its process.
    granted: Mutex<BTreeMap<(u32, u32), u64>>,
}

impl UserLimits {
    /// `weights` limits each guest, and `minimums` all of a user's guests together.
    pub fn new(weights: Vec<UserLimit<NonZeroU32>>, minimums: Vec<UserLimit<Size>>) -> Self {
        Self { weights, minimums, granted: Mutex::default() }
    }

    /// Cuts what a guest asks for to its user's limits. Guests that asked earlier keep what they have.
    pub(super) fn grant(&self, uid: u32, pid: u32, wanted: Granted) -> Granted {
        let mut granted = self.granted.lock();
        granted.remove(&(uid, pid));
        let taken: u64 = granted.range((uid, 0)..=(uid, u32::MAX)).map(|(_, bytes)| bytes).sum();
        let left = limit_of(&self.minimums, uid).unwrap_or_default().0.saturating_sub(taken);
        let min_memory_bytes = wanted.min_memory_bytes.min(left);
        granted.insert((uid, pid), min_memory_bytes);
        let weight = wanted.weight.clamp(1, limit_of(&self.weights, uid).map_or(1, Into::into));
        Granted { weight, min_memory_bytes }
    }

    /// Frees the minimum of a guest that has gone.
    pub(super) fn release(&self, uid: u32, pid: u32) {
        self.granted.lock().remove(&(uid, pid));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_users_guests_share_one_minimum_and_each_has_the_limit_on_weight() {
        let weights = ["5001=8", "2"].map(|text| text.parse().unwrap());
        let limits = UserLimits::new(weights.into(), vec!["5001=3M".parse().unwrap()]);
        let grant = |uid, pid| {
            let granted =
                limits.grant(uid, pid, Granted { weight: 100, min_memory_bytes: 2 << 20 });
            (granted.weight, granted.min_memory_bytes >> 20)
        };
        assert_eq!(
            [grant(5001, 1), grant(5001, 2), grant(5001, 1), grant(5002, 3)],
            [(8, 2), (8, 1), (8, 2), (2, 0)]
        );
        limits.release(5001, 1);
        assert_eq!(grant(5001, 2), (8, 2));
        assert!(
            "no such user=1M"
                .parse::<UserLimit<Size>>()
                .unwrap_err()
                .contains("give the user's ID")
        );
    }
}
