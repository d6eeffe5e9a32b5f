//! Running a job in a guest that has ebb's init. This crate knows nothing of the command line, of
//! terminals or of this process's signals: its caller supplies the streams, and decides when to stop.
//!
//! A job goes through these steps:
//!
//! 1. An [`ImageSpec`] finds the kernel, fetches the image, and makes the scratch disk and the VM,
//!    which is a clone of a template unless it is to boot. The VM of a snapshot's clone comes
//!    from [`NotStarted::from_snapshot`](ebb_control::NotStarted::from_snapshot).
//! 2. A [`Job`] says what the init is to do: the network, the environment and the command.
//! 3. Once the caller has booted the VM, [`Supervisor::start`] sets the guest up and starts the
//!    command, and [`Command::follow`] carries its streams until it exits. Run both inside
//!    [`Supervisor::watch`], which ends the job early if the guest ends or a disk fails.
//! 4. [`Supervisor::end_guest`] ends the guest without losing its writes, and
//!    [`Supervisor::outcome`] gives the job's exit status.
//!
//! [`Exec`] runs a further command in a guest of another process, or copies files in or out.
//! [`pod`] has the guest that containers join while it runs.

mod command;
mod copy;
mod exec;
mod image;
mod images;
mod job;
pub mod pod;
mod stop_signal;
mod supervisor;
mod template;
mod volumes;

pub use self::command::{Command, Control};
pub use self::exec::Exec;
pub use self::image::{ImageSpec, PreparedVm, chosen_kernel, fetch_image};
pub use self::images::Images;
pub use self::job::{Job, Network};
pub use self::supervisor::{Event, Outcome, Supervisor};
pub use self::template::{TemplateMaker, make_template};
pub use self::volumes::{VolumeSpec, shared_volumes};
