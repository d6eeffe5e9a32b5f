//! The VMM's own connections to ebb's init.

use std::sync::Arc;
use std::time::Duration;

use ebb_init::{Ended, Feature, Input, Reply, Request, Setup};
use ebb_machine::devices::Caller;
use ebb_share::LockWaits;
use tokio::net::UnixStream;

use super::Vm;
use crate::Config;
use crate::init::{Channel, call, printable};

/// How often the init is asked about a thread that waits for a lock on a volume.
const LOCK_WAIT_PERIOD: Duration = Duration::from_millis(200);

/// What the init has reported on the connection that carried its setup.
#[derive(Clone, Default)]
pub struct InitState {
    /// Whether the setup is finished, so that commands may run.
    pub is_set_up: bool,
    /// Whether this is a clone whose main command was running when it was saved.
    pub has_saved_command: bool,
    /// The init's last message, which it sends once the disks are written out.
    pub ended: Option<Ended>,
}

impl Vm {
    /// Sends a request to the init as [`call`] does, over a socket pair that is handed straight to
    /// the vsock device.
    pub async fn call_init(&self, request: &Request) -> anyhow::Result<Channel> {
        let connect = async || {
            let (vmm_end, device_end) = UnixStream::pair()?;
            self.connect_vsock(device_end.into_std()?, Caller::Vmm)?;
            Ok(vmm_end)
        };
        call(connect, request).await
    }

    /// Sends the init its setup, which finishes the boot or gives a clone its identity. This fills
    /// in the random seed, and whether the scratch disk is kept.
    pub async fn set_up_init(self: &Arc<Self>, mut setup: Setup) -> anyhow::Result<()> {
        rustix::rand::getrandom(&mut setup.seed, rustix::rand::GetRandomFlags::empty())?;
        setup.keeps_scratch = !self.config.ephemeral_disks.contains(&Config::SCRATCH_DISK);
        let channel = self.call_init(&Request::SetUp(setup)).await?;
        self.init.send_modify(|init| init.is_set_up = true);
        tokio::spawn(Arc::clone(self).listen_to_init(channel));
        Ok(())
    }

    /// Records what the init reports after its setup. Each kind of message is read at most once, so
    /// a hostile guest cannot keep this task busy.
    async fn listen_to_init(self: Arc<Self>, mut channel: Channel) {
        let mut reply = channel.replies.next().await;
        if let Ok(Some(Reply::HasCommand)) = reply {
            self.init.send_modify(|init| init.has_saved_command = true);
            reply = channel.replies.next().await;
        }
        if let Ok(Some(Reply::Ended(mut ended))) = reply {
            ended.out_of_memory = ended.out_of_memory.as_deref().map(printable);
            self.init.send_modify(|init| init.ended = Some(ended));
            // If this fails, the init powers off a little later by itself.
            let _ = channel.inputs.send(&Input::End).await;
        }
    }

    /// Ends each wait for a lock on a volume whose thread gets a signal. virtio-fs does not pass
    /// signals on, so such a thread could otherwise not even be killed.
    pub(crate) async fn interrupt_lock_waits(self: Arc<Self>, waits: Arc<LockWaits>) {
        loop {
            let threads = waits.threads().await;
            tokio::time::sleep(LOCK_WAIT_PERIOD).await;
            for thread in threads {
                if self.call_init(&Request::HasSignal(thread)).await.is_ok() {
                    waits.interrupt(thread);
                }
            }
        }
    }

    /// Whether the guest runs ebb's init, in a version that has the feature.
    pub fn init_has(&self, feature: Feature) -> bool {
        self.config.init.is_some_and(|version| version.has(feature))
    }

    /// What the init has reported so far.
    pub fn init_state(&self) -> InitState {
        self.init.borrow().clone()
    }

    /// Returns once the init's state meets `condition`.
    pub async fn wait_for_init(&self, condition: impl FnMut(&InitState) -> bool) {
        let _ = self.init.subscribe().wait_for(condition).await;
    }
}
