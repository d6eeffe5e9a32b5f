//! The state of the x86-64 platform and of its vCPUs.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The bytes of one of KVM's structures, whose layout is part of Linux's ABI.
pub type KvmBytes = Vec<u8>;

#[derive(Clone, Serialize, Deserialize)]
pub struct Platform {
    pub cpu: CpuModel,
    pub irqchips: Vec<KvmBytes>,
    pub pit: Option<KvmBytes>,
    pub kvmclock_ns: u64,
    /// The host's time since the Unix epoch, when kvmclock was read.
    pub saved_at: Duration,
    pub uart: Uart,
    pub i8042: I8042,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct CpuModel {
    pub cpuid: Vec<Vec<KvmBytes>>,
    pub tsc_khz: u32,
}

/// The UART's registers. Input that the guest has not read is not saved.
#[derive(Clone, Serialize, Deserialize)]
pub struct Uart {
    pub divisor: [u8; 2],
    pub interrupt_enable: u8,
    pub interrupt_identification: u8,
    pub line_control: u8,
    pub line_status: u8,
    pub modem_control: u8,
    pub modem_status: u8,
    pub scratch: u8,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct I8042 {
    pub config: u8,
    pub next_write: I8042Target,
    pub is_scanning: bool,
    pub output: Vec<u8>,
}

/// What the next write to the i8042's data port goes to.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum I8042Target {
    Keyboard,
    KeyboardParameter,
    Config,
    OutputPort,
    Mouse,
}

/// A state file of format 1 may lack the last three fields.
#[derive(Clone, Serialize, Deserialize)]
pub struct Vcpu {
    pub regs: KvmBytes,
    pub sregs: KvmBytes,
    pub xsave: Vec<u32>,
    pub xcrs: KvmBytes,
    pub debug_regs: KvmBytes,
    pub lapic: KvmBytes,
    pub msrs: Vec<KvmBytes>,
    pub events: KvmBytes,
    pub mp_state: KvmBytes,
    pub pdptrs: Option<[u64; 4]>,
    pub shadow_stack_pointer: Option<u64>,
    #[serde(default)]
    pub is_timer_complete: bool,
}
