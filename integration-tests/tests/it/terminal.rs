//! The console on a terminal. The built-in guest's image stands in for a kernel.

use std::io::Write;
use std::process::{Child, Stdio};

use ebb_integration_tests::eventually;
use ebb_integration_tests::lab::with_kvm;
use ebb_integration_tests::product::{ebb, guest_image};
use rustix::process::{Pid, Signal, kill_process};
use rustix::termios::{LocalModes, tcgetattr};

/// Something that the test does to end a guest's VMM.
type Ending<'a> = &'a dyn Fn(&Child);

#[test]
fn the_terminal_is_raw_while_a_guest_runs_and_is_restored_however_it_ends() {
    with_kvm(|| {
        let kernel = guest_image();
        let (keyboard, terminal) = ebb_integration_tests::terminal::open();
        let modes = || tcgetattr(&terminal).unwrap().local_modes;
        let original = modes();

        let signal =
            |signal| move |guest: &Child| kill_process(Pid::from_child(guest), signal).unwrap();
        // This guest never reads its console, so the VMM must see the escape sequence behind
        // 100,000 bytes of unread input.
        let escape =
            |_: &Child| (&keyboard).write_all(&[&[3; 100_000][..], b"\x1dq"].concat()).unwrap();
        let endings: [(Ending<'_>, _); 4] = [
            (&escape, Some(1)),
            (&signal(Signal::TERM), Some(143)),
            (&signal(Signal::USR1), None),
            (&|_| {}, Some(0)),
        ];
        for (end, status) in endings {
            let rounds = if status == Some(0) { "rounds=1" } else { "rounds=0" };
            let mut command = ebb(&format!(
                "run --cmdline ebb.workload=burst,size=2M,hold=1s,idle=1s,{rounds} --kernel"
            ));
            command.arg(kernel.path()).stdin(terminal.try_clone().unwrap());
            let mut guest = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
            eventually("raw mode", modes, |modes| {
                !modes.intersects(LocalModes::ECHO | LocalModes::ISIG)
            });
            end(&guest);
            assert_eq!((guest.wait().unwrap().code(), modes()), (status, original));
        }
    });
}
