//! What has gone wrong with the host's side of a guest's disks.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tokio::sync::watch;

/// What a disk does with a request that the host has no room for.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum WhenFull {
    /// It gives the guest an I/O error. Linux then drops the data, and need not tell the program that wrote it.
    #[default]
    Fail,
    /// It leaves the request unanswered, and tries it again until there is room.
    Wait,
}

/// Each message names the disk and the cause.
#[derive(Default)]
struct Messages {
    /// For each disk that is waiting for room, by its ID.
    waiting: BTreeMap<String, String>,
    /// The first error of the host's that the guest was given.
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
    /// No disk has had a problem yet.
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

    /// Ends all waiting, so that the guest can go on to write out its other disks. A disk that is full then fails
    /// every request. That leaves its image as a power cut would, which a journal can recover from.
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
        self.messages.send_modify(|messages| _ = messages.failure.get_or_insert(message));
    }
}
