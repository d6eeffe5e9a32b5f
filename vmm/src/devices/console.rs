//! COM1.

use std::io::{self, Read, Write};
use std::sync::Arc;
use std::thread;

use parking_lot::{Condvar, Mutex};
use vm_superio::serial::NoEvents;
use vm_superio::{Serial, Trigger};
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use super::spool::Spool;

struct Line(EventFd);

impl Trigger for Line {
    type E = io::Error;

    fn trigger(&self) -> io::Result<()> {
        self.0.write(1)
    }
}

pub struct Console {
    uart: Mutex<Serial<Line, NoEvents, Spool>>,
    /// The guest has used the UART, which may have made room for input.
    accessed: Condvar,
    spool: Spool,
}

impl Console {
    pub fn new(output: Box<dyn Write + Send>) -> io::Result<Arc<Self>> {
        let spool = Spool::start(output)?;
        let line = Line(EventFd::new(EFD_CLOEXEC | EFD_NONBLOCK)?);
        Ok(Arc::new(Self {
            uart: Mutex::new(Serial::new(line, spool.clone())),
            accessed: Condvar::new(),
            spool,
        }))
    }

    pub fn interrupt(&self) -> io::Result<EventFd> {
        self.uart.lock().interrupt_evt().0.try_clone()
    }

    pub fn read(&self, register: u8) -> u8 {
        let value = self.uart.lock().read(register);
        self.accessed.notify_one();
        value
    }

    pub fn write(&self, register: u8, value: u8) {
        // The spool never fails, and a full eventfd has an interrupt pending already.
        let _ = self.uart.lock().write(register, value);
        self.accessed.notify_one();
    }

    /// Feeds `input` to the guest as fast as it reads it, on a thread of its own.
    pub fn forward_input(
        self: &Arc<Self>,
        mut input: impl Read + Send + 'static,
    ) -> io::Result<()> {
        let console = Arc::clone(self);
        let forward = move || {
            let mut buffer = [0; 64];
            while let Ok(length @ 1..) = input.read(&mut buffer) {
                console.type_in(&buffer[..length]);
            }
        };
        thread::Builder::new().name("console-in".into()).spawn(forward).map(drop)
    }

    fn type_in(&self, mut bytes: &[u8]) {
        let mut uart = self.uart.lock();
        while !bytes.is_empty() {
            match uart.enqueue_raw_bytes(bytes) {
                Ok(taken @ 1..) => bytes = &bytes[taken..],
                _ => self.accessed.wait(&mut uart),
            }
        }
    }

    /// Waits a little for the guest's output to be written.
    pub fn flush(&self) {
        self.spool.drain();
    }
}
