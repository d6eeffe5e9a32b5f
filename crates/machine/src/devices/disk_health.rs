//! The host I/O problems of a guest's disks: waits for free space, and errors.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tokio::sync::watch;

/// What a disk does with a request that the host has no room for.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum WhenFull {
    /// Give the guest an I/O error. Linux then drops the data, and may not tell the program that
    /// wrote it.
    #[default]
    Fail,
    /// Leave the request in its queue, and retry it until there is room.
    Wait,
}

/// The problems to report to the user. Each message names the disk and the cause.
#[derive(Default)]
struct Messages {
    /// The message of each disk that is waiting for room, by the disk's ID.
    waiting: BTreeMap<String, String>,
    /// The first host error that was passed on to the guest.
    failure: Option<String>,
}

/// The state that all of a guest's disks share.
#[derive(Default)]
pub struct DiskHealth {
    pub(super) when_full: WhenFull,
    has_given_up: AtomicBool,
    messages: watch::Sender<Messages>,
}

impl DiskHealth {
    /// Creates the state for disks that have had no problem yet.
    pub fn new(when_full: WhenFull) -> Self {
        Self { when_full, ..Self::default() }
    }

    /// Why a disk is waiting for room, if one is.
    pub fn waiting(&self) -> Option<String> {
        self.messages.borrow().waiting.values().next().cloned()
    }

    /// Why a disk first gave the guest an I/O error, if one has.
    pub fn failure(&self) -> Option<String> {
        self.messages.borrow().failure.clone()
    }

    /// Returns once a disk is waiting or has failed, with the reason.
    pub async fn problem(&self) -> String {
        let mut changes = self.messages.subscribe();
        loop {
            if let Some(message) = self.failure().or_else(|| self.waiting()) {
                return message;
            }
            changes.changed().await.expect("the sender is borrowed");
        }
    }

    /// Makes the disks stop waiting for room, so that the guest can go on to write out its other
    /// disks. From then on, a disk that is full fails every request. That leaves its image as a
    /// power cut would, which a journalling file system can recover from.
    pub fn give_up(&self) {
        self.has_given_up.store(true, Relaxed);
    }

    pub(super) fn has_given_up(&self) -> bool {
        self.has_given_up.load(Relaxed)
    }

    pub(super) fn set_waiting(&self, id: &str, message: Option<String>) {
        self.messages.send_modify(|messages| match message {
            Some(message) => drop(messages.waiting.insert(id.into(), message)),
            None => drop(messages.waiting.remove(id)),
        });
    }

    pub(super) fn set_failure(&self, message: String) {
        self.messages.send_modify(|messages| {
            messages.failure.get_or_insert(message);
        });
    }
}
