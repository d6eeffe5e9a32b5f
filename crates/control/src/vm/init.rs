//! The VMM's own connections to ebb's init.

use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use ebb_init::{DeviceChanges, Ended, Feature, Input, Reply, Request, Setup};
use ebb_machine::MachineConfig;
use ebb_machine::devices::{Backend, Caller, DeviceId};
use ebb_share::LockWaits;
use ebb_snapshot::MODULES_DISK;
use tokio::net::UnixStream;

use super::Vm;
use crate::init::{Channel, call, printable};
use crate::{Config, Origin};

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
        self.call_init_as(Caller::Vmm, request).await
    }

    /// Like [`Self::call_init`], but the connection's traffic counts as activity of the guest.
    pub async fn call_init_for_program(&self, request: &Request) -> anyhow::Result<Channel> {
        self.call_init_as(Caller::Program, request).await
    }

    async fn call_init_as(&self, caller: Caller, request: &Request) -> anyhow::Result<Channel> {
        let connect = async || {
            let (vmm_end, device_end) = UnixStream::pair()?;
            self.connect_vsock(device_end.into_std()?, caller)?;
            Ok(vmm_end)
        };
        call(connect, request).await
    }

    /// Sends the init its setup, which finishes the boot or gives a clone its identity. This fills
    /// in the random seed, the time, and what the init needs to know of the devices.
    pub async fn set_up_init(self: &Arc<Self>, mut setup: Setup) -> anyhow::Result<()> {
        rustix::rand::getrandom(&mut setup.seed, rustix::rand::GetRandomFlags::empty())?;
        setup.keeps_scratch = !self.config.ephemeral_disks.contains(&Config::SCRATCH_DISK);
        match self.config.origin {
            Origin::Boot => {}
            Origin::Snapshot => {
                setup.macs = self.config.machine.interfaces.iter().map(|one| one.mac.0).collect();
            }
            Origin::Template(known) => setup.devices = Some(self.announce_devices(known)?),
        }
        // A guest that boots reads the time from KVM. A clone's clock stands at the time of its save.
        if self.config.origin != Origin::Boot {
            setup.time = Some(UNIX_EPOCH.elapsed()?);
        }
        let channel = self.call_init(&Request::SetUp(setup.into())).await?;
        self.init.send_modify(|init| init.is_set_up = true);
        tokio::spawn(Arc::clone(self).listen_to_init(channel));
        Ok(())
    }

    /// Tells the clone of a template that its scratch disk has a new size, and lists the devices
    /// beyond the first `known`, which its init must have probed.
    fn announce_devices(&self, known: usize) -> anyhow::Result<DeviceChanges> {
        let MachineConfig { disks, pmem, .. } = &self.config.machine;
        let scratch = &disks[Config::SCRATCH_DISK];
        let same_image = Backend::DiskImage(scratch.path.clone());
        self.machine.set_backend(&DeviceId::disk(&scratch.id), same_image)?;

        let slots = || (0..).zip(self.machine.device_ids());
        // Linux names disks in the order in which it finds them, and the user's come before this one.
        let modules =
            slots().filter(|&(_, id)| *id == DeviceId::disk(MODULES_DISK) && disks.len() > 2);
        let unbind: Vec<u8> = modules.map(|(slot, _)| slot).collect();
        Ok(DeviceChanges {
            scratch_bytes: scratch.path.metadata()?.len(),
            bind: slots().skip(known).map(|(slot, _)| slot).chain(unbind.clone()).collect(),
            unbind,
            pmem_count: pmem.len().try_into()?,
        })
    }

    /// Records what the init reports after its setup. Each kind of message is read at most once, so
    /// a hostile guest cannot keep this task busy.
    async fn listen_to_init(self: Arc<Self>, mut channel: Channel) {
        let mut reply = channel.replies.next().await;
        if let Ok(Some(Reply::KernelText(text))) = reply {
            self.machine.code_lock.lock_named_text(text);
            reply = channel.replies.next().await;
        }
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
