//! Trimming: frees the guest's page cache, and lets free page reporting return even scattered free
//! pages to the host.

use alloc::vec::Vec;

use ebb_init::Reply;

use crate::connection::Connection;
use crate::failure::Explain;
use crate::io::{read_file, write_file};

const ORDER_PARAMETER: &str = "/sys/module/page_reporting/parameters/page_reporting_order";

/// The kernel's free page reporting.
pub struct PageReporting {
    /// The smallest order that is reported outside a trim, as the text of the module parameter. The
    /// kernel's default keeps the host's huge pages whole.
    usual_order: Vec<u8>,
}

impl PageReporting {
    pub fn find() -> Self {
        Self { usual_order: read_file(ORDER_PARAMETER).unwrap_or_default() }
    }

    /// Lowers the order to 0 for good. This suits a clone, because the host copies the snapshot's
    /// memory one small page at a time as the clone writes to it.
    pub fn report_single_pages(&mut self) {
        self.usual_order = b"0".into();
        let _ = write_file(ORDER_PARAMETER, &self.usual_order);
    }

    /// Drops the page cache and compacts memory. The order stays at 0 until the host hangs up.
    pub fn trim(&self, connection: &mut Connection) {
        rustix::fs::sync();
        if has_hung_up(connection) {
            return;
        }
        // The order is lowered first, because the kernel starts to report only when a page of at
        // least that order is freed.
        let outcome = write_file(ORDER_PARAMETER, b"0")
            .and_then(|()| write_file("/proc/sys/vm/drop_caches", b"3"));
        // Compaction is optional: without it the host gets as much memory back, but splits more
        // huge pages.
        if !has_hung_up(connection) {
            let _ = write_file("/proc/sys/vm/compact_memory", b"1");
        }
        connection.send(
            &outcome.cannot("drop the page cache").map_or_else(Reply::from, |()| Reply::Done),
        );
        connection.wait_for_close();
        let _ = write_file(ORDER_PARAMETER, &self.usual_order);
    }
}

/// The VMM cancels a trim by hanging up.
fn has_hung_up(connection: &mut Connection) -> bool {
    connection.transfer();
    !connection.is_open()
}
