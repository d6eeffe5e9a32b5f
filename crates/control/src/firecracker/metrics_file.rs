//! Firecracker's metrics file: a line of JSON at each flush, with the counts since the line before.

use std::fs::File;
use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use ebb_api::firecracker::Metrics;
use ebb_machine::Machine;
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::open_output;

/// The open metrics file.
#[derive(Clone)]
pub struct MetricsFile {
    file: Arc<File>,
    /// The fields that every line has.
    labels: Value,
    /// The totals when the last line was written: bytes read from and written to disks, and bytes
    /// received from and sent to the network.
    totals: Arc<Mutex<[u64; 4]>>,
}

impl MetricsFile {
    /// Firecracker writes a line this often, besides those that a client asks for.
    pub const PERIOD: Duration = Duration::from_secs(60);

    pub fn open(settings: Metrics, id: Option<&str>) -> anyhow::Result<Self> {
        let id = id.filter(|_| settings.emit_id == Some(true));
        Ok(Self {
            file: Arc::new(open_output("metrics file", &settings.metrics_path)?),
            labels: crate::json::without_nulls(
                json!({ "id": id, "properties": settings.properties }),
            ),
            totals: Arc::default(),
        })
    }

    /// Writes a line with the counts since the last one. If the write fails, as on a full FIFO,
    /// those counts are carried into the next line.
    pub fn write(&self, machine: &Machine) {
        let disks = &machine.io.disk_totals;
        let net = &machine.io.net_totals;
        let mut before = self.totals.lock();
        let totals = [&disks.read, &disks.written, &net.received, &net.sent]
            .map(|total| total.load(Relaxed));
        let [read, written, received, sent] = std::array::from_fn(|n| totals[n] - before[n]);
        let mut line = self.labels.clone();
        line["utc_timestamp_ms"] =
            json!(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis());
        line["block"] = json!({ "read_bytes": read, "write_bytes": written });
        line["net"] = json!({ "rx_bytes_count": received, "tx_bytes_count": sent });
        if (&*self.file).write_all(format!("{line}\n").as_bytes()).is_ok() {
            *before = totals;
        }
    }
}
