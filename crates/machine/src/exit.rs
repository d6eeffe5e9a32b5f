//! Classifying a guest's exit. Linux resets the machine both to reboot and after a panic, so its
//! last console message is used to tell the two apart.

use crate::devices::LastMessage;

/// What a vCPU did to end the guest.
#[derive(Clone, Copy, Debug)]
pub enum Event {
    PowerOff,
    Reset,
    TripleFault,
    /// Signalled through pvpanic.
    Panic,
}

/// How a guest ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Exit {
    /// The guest turned the machine off through ACPI.
    PowerOff,
    /// The guest reset the machine.
    Reboot,
    /// The guest started at least one device, and then reset the machine without having written
    /// anything to its console.
    SilentReset,
    /// The guest's kernel panicked.
    Panic,
    /// The guest crashed, KVM could not run it, or it was stopped by force. The text says which.
    Failed(String),
}

impl Event {
    pub fn classify(self, console: LastMessage, has_started_a_device: bool) -> Exit {
        match (self, console) {
            (Self::PowerOff, _) => Exit::PowerOff,
            (Self::Panic, _) | (_, LastMessage::Panic) => Exit::Panic,
            // `reboot=t` makes a triple fault on purpose.
            (_, LastMessage::Reboot) => Exit::Reboot,
            (Self::TripleFault, _) => Exit::Failed(
                "the guest crashed with a triple fault; the likely cause is too little --memory, or a \
                 kernel that is not built for x86-64 KVM guests"
                    .into(),
            ),
            (Self::Reset, LastMessage::Nothing) if has_started_a_device => Exit::SilentReset,
            (Self::Reset, LastMessage::Nothing) => Exit::Failed(
                "the guest reset before any console output, most likely after a panic early in its boot; \
                 add console=ttyS0 earlyprintk=ttyS0 to its command line to see why"
                    .into(),
            ),
            (Self::Reset, _) => Exit::Reboot,
        }
    }
}
