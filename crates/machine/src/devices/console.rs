//! The serial console, a 16550 UART.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::sync::Arc;

use ebb_snapshot::format;
use parking_lot::{Condvar, Mutex};
use vm_superio::serial::{NoEvents, SerialState};
use vm_superio::{Serial, Trigger};
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use super::Activity;
use super::kernel_messages::{LastMessage, Scanner};
use super::spool::Spool;

/// The most input that is buffered until the guest reads it.
const BACKLOG_BYTES: usize = 64 << 10;

struct Irq(EventFd);

impl Trigger for Irq {
    type E = io::Error;

    fn trigger(&self) -> io::Result<()> {
        self.0.write(1)
    }
}

/// The UART's output. It is scanned for the kernel's messages, and then buffered for writing.
struct Output {
    scanner: Scanner,
    spool: Spool,
}

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.scanner.scan(bytes);
        self.spool.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.spool.flush()
    }
}

struct Port {
    uart: Serial<Irq, NoEvents, Output>,
    /// The free space in the UART's receive FIFO when that is empty.
    empty_fifo_capacity: usize,
    /// Input that has not been put into the FIFO yet.
    backlog: VecDeque<u8>,
}

/// The serial console.
pub struct Console {
    port: Mutex<Port>,
    backlog_emptied: Condvar,
    spool: Spool,
    activity: Arc<Activity>,
}

impl Console {
    pub(crate) fn new(
        output: Box<dyn Write + Send>,
        activity: Arc<Activity>,
    ) -> io::Result<Arc<Self>> {
        let spool = Spool::start(output)?;
        let output = Output { scanner: Scanner::default(), spool: spool.clone() };
        let uart = Serial::new(Irq(EventFd::new(EFD_CLOEXEC | EFD_NONBLOCK)?), output);
        let port = Mutex::new(Port {
            empty_fifo_capacity: uart.fifo_capacity(),
            uart,
            backlog: VecDeque::new(),
        });
        Ok(Arc::new(Self { port, backlog_emptied: Condvar::new(), spool, activity }))
    }

    pub(crate) fn interrupt(&self) -> io::Result<EventFd> {
        self.port.lock().uart.interrupt_evt().0.try_clone()
    }

    /// The UART's registers, for a snapshot. Pending input is not saved, so the bits that announce
    /// it are cleared.
    pub(crate) fn state(&self) -> format::Uart {
        const DATA_READY: u8 = 1;
        const RECEIVE_INTERRUPT: u8 = 1 << 2;
        let state = self.port.lock().uart.state();
        format::Uart {
            divisor: [state.baud_divisor_low, state.baud_divisor_high],
            interrupt_enable: state.interrupt_enable,
            interrupt_identification: state.interrupt_identification & !RECEIVE_INTERRUPT,
            line_control: state.line_control,
            line_status: state.line_status & !DATA_READY,
            modem_control: state.modem_control,
            modem_status: state.modem_status,
            scratch: state.scratch,
        }
    }

    pub(crate) fn restore(&self, saved: &format::Uart) -> anyhow::Result<()> {
        let state = SerialState {
            baud_divisor_low: saved.divisor[0],
            baud_divisor_high: saved.divisor[1],
            interrupt_enable: saved.interrupt_enable,
            interrupt_identification: saved.interrupt_identification,
            line_control: saved.line_control,
            line_status: saved.line_status,
            modem_control: saved.modem_control,
            modem_status: saved.modem_status,
            scratch: saved.scratch,
            in_buffer: Vec::new(),
        };
        let output = Output { scanner: Scanner::default(), spool: self.spool.clone() };
        let uart = Serial::from_state(&state, Irq(self.interrupt()?), NoEvents, output);
        self.port.lock().uart =
            uart.map_err(|error| anyhow::anyhow!("cannot restore the UART: {error:?}"))?;
        Ok(())
    }

    pub(crate) fn last_message(&self) -> LastMessage {
        self.port.lock().uart.writer().scanner.last()
    }

    /// The kernel's line about its panic, if the console ends with one.
    pub fn panic_line(&self) -> Option<String> {
        self.port.lock().uart.writer().scanner.panic_line()
    }

    pub(crate) fn read(&self, register: u8) -> u8 {
        self.access(|port| port.uart.read(register))
    }

    pub(crate) fn write(&self, register: u8, value: u8) {
        // The spool never fails, and a full eventfd has an interrupt pending already.
        let _ = self.access(|port| port.uart.write(register, value));
    }

    /// Queues input for the guest. What does not fit in the backlog is dropped.
    pub fn send_input(&self, bytes: &[u8]) {
        self.activity.record();
        self.access(|port| {
            port.backlog.extend(bytes.iter().take(BACKLOG_BYTES - port.backlog.len()))
        });
    }

    /// Waits until the UART has taken all the input that was queued.
    pub fn wait_for_guest(&self) {
        self.backlog_emptied.wait_while(&mut self.port.lock(), |port| !port.backlog.is_empty());
    }

    /// Waits, with a timeout, for the guest's output to be written.
    pub fn flush(&self) {
        self.spool.drain();
    }

    /// Runs `access` on the port, and then moves one byte of the backlog into the FIFO if that is
    /// empty.
    ///
    /// The FIFO is given only one byte at a time because the UART clears its interrupt on every
    /// read. A driver that stopped reading with bytes still in the FIFO would never be told of
    /// them.
    fn access<T>(&self, access: impl FnOnce(&mut Port) -> T) -> T {
        let port = &mut *self.port.lock();
        let outcome = access(port);
        if let Some(&byte) = port.backlog.front()
            && port.uart.fifo_capacity() == port.empty_fifo_capacity
            && port.uart.enqueue_raw_bytes(&[byte]).is_ok_and(|taken| taken == 1)
        {
            port.backlog.pop_front();
            if port.backlog.is_empty() {
                self.backlog_emptied.notify_all();
            }
        }
        outcome
    }
}

impl Drop for Console {
    fn drop(&mut self) {
        self.spool.close();
    }
}
