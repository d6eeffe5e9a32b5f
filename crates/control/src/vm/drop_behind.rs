//! Drop-behind, with which the init keeps the guest's writes from growing its page cache. The VMM
//! tells the init of each few MiB that are written, so neither of them polls.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use ebb_init::{DROP_BEHIND_BYTES, Feature, Input, Request};

use super::Vm;
use crate::http::ApiError;

/// The pause before the init is asked again, as after a snapshot has reset its connection.
const RETRY_PERIOD: Duration = Duration::from_secs(1);

impl Vm {
    /// Takes or renews the lease on drop-behind. A `ttl` of 0 gives it up.
    pub(crate) fn lease_drop_behind(&self, ttl: Duration) -> Result<(), ApiError> {
        if !self.init_has(Feature::DropBehind) {
            return Err(ApiError(
                "drop-behind needs a guest of --image with this ebb's init".into(),
            ));
        }
        self.change_settings(|settings| settings.leases.drop_behind.set(Some(()), ttl));
        Ok(())
    }

    /// Keeps drop-behind on whenever it is leased.
    pub(super) async fn run_drop_behind(self: Arc<Self>) {
        let mut is_leased = self.drops_behind.subscribe();
        while is_leased.wait_for(|&is_leased| is_leased).await.is_ok() {
            let work = async {
                let _ = self.report_writes().await;
                tokio::time::sleep(RETRY_PERIOD).await;
            };
            tokio::select! {
                () = work => {}
                _ = is_leased.wait_for(|is_leased| !is_leased) => {}
            }
        }
    }

    /// Returns only if the init refuses or hangs up.
    async fn report_writes(&self) -> anyhow::Result<()> {
        let mut channel = self.call_init(&Request::DropBehind).await?;
        let totals = &self.machine.io.disk_totals;
        let mut reported = totals.written.load(Relaxed);
        loop {
            let written = totals.wait_for_written(reported + DROP_BEHIND_BYTES).await;
            channel.inputs.send(&Input::Written(written - reported)).await?;
            reported = written;
        }
    }
}
