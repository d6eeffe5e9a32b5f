//! The registers of a modern (version 2) virtio-mmio device.

mod state;

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use parking_lot::Mutex;
use virtio_bindings::virtio_config::*;
use virtio_bindings::virtio_mmio::*;
use virtio_queue::{Queue, QueueState, QueueT};
use vm_memory::GuestMemoryMmap;

pub use self::state::MmioState;
use crate::worker::{State, Worker};
use crate::{Description, Device, Fault, Notifiers, Ring};

/// The size of a device's MMIO region, in bytes.
pub const MMIO_SIZE: u32 = 0x1000;
/// The offset of `QueueNotify`, which can be bound to [`Notifiers::kick_fd`] as an ioeventfd.
pub const NOTIFY_OFFSET: u64 = VIRTIO_MMIO_QUEUE_NOTIFY as u64;

const MAGIC: u32 = u32::from_le_bytes(*b"virt");
const TRANSPORT_VERSION: u32 = 2;
const VENDOR: u32 = u32::from_le_bytes(*b"ebb ");
const VERSION_1: u64 = 1 << VIRTIO_F_VERSION_1;
/// The most batches that a pause lets the device process in order to empty its queues.
const BATCHES_BEFORE_PAUSE: usize = 1024;

/// A virtio-mmio device: its registers and its worker thread.
///
/// `D` is the type that [`Self::update`] passes to its closure. A VMM can use a trait object of its
/// own here, to call its own methods on any device.
pub struct Mmio<D: Device + ?Sized = dyn Device> {
    description: Description,
    notifiers: Arc<Notifiers>,
    registers: Mutex<Registers>,
    worker: Worker<D>,
    has_had_driver: AtomicBool,
}

#[derive(Default)]
struct Registers {
    status: u32,
    device_features_select: u32,
    driver_features_select: u32,
    driver_features: u64,
    queue_select: u32,
    queues: Vec<QueueState>,
}

impl Registers {
    fn new(description: &Description) -> Self {
        let queue = |&max_size| QueueState { max_size, size: max_size, ..QueueState::default() };
        Self { queues: description.queue_sizes.iter().map(queue).collect(), ..Self::default() }
    }

    /// The queue that `QueueSel` selects, if the device has such a queue.
    fn queue(&mut self) -> Option<&mut QueueState> {
        self.queues.get_mut(self.queue_select as usize)
    }
}

impl Mmio {
    /// Starts the device's thread.
    pub fn new(device: impl Device, notifiers: Arc<Notifiers>) -> io::Result<Self> {
        Self::from_box(Box::new(device), notifiers)
    }
}

impl<D: Device + ?Sized> Mmio<D> {
    /// Like [`Mmio::new`], but keeps the type `D` for [`Self::update`].
    pub fn from_box(device: Box<D>, notifiers: Arc<Notifiers>) -> io::Result<Self> {
        let mut description = device.describe();
        description.features |= VERSION_1;
        Ok(Self {
            worker: Worker::start(description.name.clone(), device, Arc::clone(&notifiers))?,
            registers: Mutex::new(Registers::new(&description)),
            description,
            notifiers,
            has_had_driver: AtomicBool::new(false),
        })
    }

    /// The device's queue notification and interrupt.
    pub fn notifiers(&self) -> &Notifiers {
        &self.notifiers
    }

    /// Whether a driver has ever started the device.
    pub fn has_had_driver(&self) -> bool {
        self.has_had_driver.load(SeqCst)
    }

    /// Handles an MMIO read. Anything but a register or the configuration space reads as zero.
    pub fn read(&self, offset: u64, data: &mut [u8]) {
        data.fill(0);
        let Ok(offset) = u32::try_from(offset) else { return };
        if let Some(offset) = offset.checked_sub(VIRTIO_MMIO_CONFIG) {
            self.description.config.read(offset as usize, data);
        } else if data.len() == 4 {
            data.copy_from_slice(&self.read_register(offset).to_le_bytes());
        }
    }

    /// Handles an MMIO write. Invalid writes are ignored.
    pub fn write(&self, offset: u64, data: &[u8]) {
        let Ok(offset) = u32::try_from(offset) else { return };
        if let Some(offset) = offset.checked_sub(VIRTIO_MMIO_CONFIG) {
            self.description.config.write(offset as usize, data);
        } else if let Ok(bytes) = data.try_into() {
            self.write_register(offset, u32::from_le_bytes(bytes));
        }
    }

    /// Lets the device finish the requests that are queued, and then stops it until
    /// [`Self::resume`]. The caller must stop the vCPUs first.
    pub fn pause(&self) {
        self.worker.update(|state| {
            let batches = if state.may_have_lost_driver() { 0 } else { BATCHES_BEFORE_PAUSE };
            for _ in 0..batches {
                let due = state.serve();
                let has_requests =
                    state.rings.iter().any(|ring| ring.has_requests(state.device.memory()));
                if due.is_none() || !has_requests {
                    break;
                }
            }
            state.paused = true;
        });
    }

    /// Runs `change` on the calling thread, between two batches of the device's work.
    pub fn update<T>(&self, change: impl FnOnce(&mut D) -> T) -> T {
        self.worker.update(|state| change(&mut state.device))
    }

    /// Lets a paused device run again.
    pub fn resume(&self) {
        self.worker.update(|state| state.paused = false);
    }

    fn read_register(&self, offset: u32) -> u32 {
        let registers = || self.registers.lock();
        match offset {
            VIRTIO_MMIO_MAGIC_VALUE => MAGIC,
            VIRTIO_MMIO_VERSION => TRANSPORT_VERSION,
            VIRTIO_MMIO_DEVICE_ID => self.description.id,
            VIRTIO_MMIO_VENDOR_ID => VENDOR,
            VIRTIO_MMIO_DEVICE_FEATURES => {
                half(self.description.features, registers().device_features_select)
            }
            VIRTIO_MMIO_QUEUE_NUM_MAX => {
                registers().queue().map_or(0, |queue| queue.max_size.into())
            }
            VIRTIO_MMIO_QUEUE_READY => registers().queue().map_or(0, |queue| queue.ready.into()),
            VIRTIO_MMIO_INTERRUPT_STATUS => self.notifiers.interrupt_status.load(SeqCst),
            VIRTIO_MMIO_STATUS => {
                let status = registers().status;
                let needs_reset = self.notifiers.needs_reset.load(SeqCst);
                if needs_reset { status | VIRTIO_CONFIG_S_NEEDS_RESET } else { status }
            }
            // A length of all ones tells the driver that there is no shared memory region.
            VIRTIO_MMIO_SHM_LEN_LOW..=VIRTIO_MMIO_SHM_BASE_HIGH => u32::MAX,
            VIRTIO_MMIO_CONFIG_GENERATION => self.notifiers.config_generation.load(SeqCst),
            _ => 0,
        }
    }

    fn write_register(&self, offset: u32, value: u32) {
        match offset {
            VIRTIO_MMIO_QUEUE_NOTIFY => self.notifiers.kick(),
            VIRTIO_MMIO_INTERRUPT_ACK => {
                self.notifiers.interrupt_status.fetch_and(!value, SeqCst);
            }
            _ => self.configure(&mut self.registers.lock(), offset, value),
        }
    }

    fn configure(&self, registers: &mut Registers, offset: u32, value: u32) {
        let is_running = registers.status & VIRTIO_CONFIG_S_DRIVER_OK != 0;
        match offset {
            VIRTIO_MMIO_STATUS if value == 0 => self.reset(registers),
            VIRTIO_MMIO_STATUS => self.set_status(registers, value),
            VIRTIO_MMIO_DEVICE_FEATURES_SEL => registers.device_features_select = value,
            VIRTIO_MMIO_DRIVER_FEATURES_SEL => registers.driver_features_select = value,
            VIRTIO_MMIO_DRIVER_FEATURES if registers.status & VIRTIO_CONFIG_S_FEATURES_OK == 0 => {
                set_half(&mut registers.driver_features, registers.driver_features_select, value);
            }
            VIRTIO_MMIO_QUEUE_SEL => registers.queue_select = value,
            VIRTIO_MMIO_QUEUE_READY if is_running && value == 0 => {
                let index = registers.queue_select as usize;
                if let Some(queue) = registers.queue() {
                    queue.ready = false;
                    self.worker.update(|state| state.rings.get_mut(index).map(Ring::disable));
                }
            }
            // A queue cannot be reconfigured while the device is running.
            _ if is_running => {}
            _ => {
                if let Some(queue) = registers.queue() {
                    configure_queue(queue, offset, value);
                }
            }
        }
    }

    /// Resets the device. This blocks until the device has stopped using the guest's memory.
    fn reset(&self, registers: &mut Registers) {
        self.worker.update(|state| {
            state.rings.clear();
            state.device.reset();
            state.uses_irq = false;
            self.notifiers.reset();
        });
        *registers = Registers::new(&self.description);
    }

    /// Handles a nonzero write to the status register. It can only set bits; only a reset clears
    /// them.
    fn set_status(&self, registers: &mut Registers, value: u32) {
        let mut added = value & 0xff & !registers.status & !VIRTIO_CONFIG_S_NEEDS_RESET;
        let features = registers.driver_features;
        let has_unoffered_feature = features & !self.description.features != 0;
        let is_legacy_driver = features & VERSION_1 == 0;
        if has_unoffered_feature || is_legacy_driver {
            added &= !VIRTIO_CONFIG_S_FEATURES_OK;
        }
        registers.status |= added;
        if added & VIRTIO_CONFIG_S_DRIVER_OK != 0 {
            self.has_had_driver.store(true, SeqCst);
            self.worker.update(|state| {
                state.uses_irq = self.notifiers.is_irq_unmasked();
                self.notifiers.driver_ready();
                self.activate(registers, state).unwrap_or_else(|fault| state.fail(fault));
            });
        }
    }

    /// Validates the queues that the driver has set up, and hands them to the device.
    fn activate(&self, registers: &Registers, state: &mut State<D>) -> Result<(), Fault> {
        if registers.status & VIRTIO_CONFIG_S_FEATURES_OK == 0 {
            return Err(Fault::NotNegotiated);
        }
        let mut rings = Vec::new();
        for (index, &configured) in registers.queues.iter().enumerate() {
            let queue = if configured.ready {
                let checked = checked_queue(configured, state.device.memory());
                Some(checked.ok_or(Fault::BadQueue(index))?)
            } else {
                None
            };
            rings.push(Ring::new(index, queue, Arc::clone(&self.notifiers)));
        }
        state.rings = rings;
        state.device.activate(registers.driver_features, &state.rings);
        Ok(())
    }
}

/// Handles an MMIO read from a slot with no device. Its device ID is 0, which a driver passes over
/// without an error.
pub fn read_empty_slot(offset: u64, data: &mut [u8]) {
    let value = match u32::try_from(offset) {
        Ok(VIRTIO_MMIO_MAGIC_VALUE) => MAGIC,
        Ok(VIRTIO_MMIO_VERSION) => TRANSPORT_VERSION,
        _ => 0,
    };
    data.fill(0);
    data.iter_mut().zip(value.to_le_bytes()).for_each(|(to, from)| *to = from);
}

fn configure_queue(queue: &mut QueueState, offset: u32, value: u32) {
    match offset {
        VIRTIO_MMIO_QUEUE_NUM => queue.size = value.try_into().unwrap_or(0),
        VIRTIO_MMIO_QUEUE_READY => queue.ready = value == 1,
        VIRTIO_MMIO_QUEUE_DESC_LOW => set_half(&mut queue.desc_table, 0, value),
        VIRTIO_MMIO_QUEUE_DESC_HIGH => set_half(&mut queue.desc_table, 1, value),
        VIRTIO_MMIO_QUEUE_AVAIL_LOW => set_half(&mut queue.avail_ring, 0, value),
        VIRTIO_MMIO_QUEUE_AVAIL_HIGH => set_half(&mut queue.avail_ring, 1, value),
        VIRTIO_MMIO_QUEUE_USED_LOW => set_half(&mut queue.used_ring, 0, value),
        VIRTIO_MMIO_QUEUE_USED_HIGH => set_half(&mut queue.used_ring, 1, value),
        _ => {}
    }
}

fn checked_queue(state: QueueState, memory: &GuestMemoryMmap) -> Option<Queue> {
    Queue::try_from(state).ok().filter(|queue| queue.is_valid(memory))
}

/// The low (0) or high (1) 32 bits of `value`. Any other `which` gives 0.
#[expect(clippy::cast_possible_truncation, reason = "the point is to take 32 of the bits")]
fn half(value: u64, which: u32) -> u32 {
    if which < 2 { (value >> (32 * which)) as u32 } else { 0 }
}

/// Sets the low (0) or high (1) 32 bits of `target`. Any other `which` is ignored.
fn set_half(target: &mut u64, which: u32, value: u32) {
    if which < 2 {
        *target = *target & !(0xffff_ffff << (32 * which)) | u64::from(value) << (32 * which);
    }
}
