//! The guest's side of `ebb cp`.

use ebb_init::tree::{Keep, Reader, Writer};
use ebb_init::{Input, Reply};

use crate::connection::Connection;
use crate::failure::Outcome;

/// Runs one of the functions below, reports its failure, and waits until the host has read all.
pub fn serve(connection: &mut Connection, copy: impl FnOnce(&mut Connection) -> Outcome<()>) -> u8 {
    if let Err(failure) = copy(connection) {
        connection.send(&failure.into());
    }
    connection.wait_for_close();
    0
}

pub fn send(connection: &mut Connection, source: &[u8]) -> Outcome<()> {
    let mut reader = Reader::new(source);
    connection.send(&Reply::Done);
    while connection.is_open()
        && let Some(item) = reader.next_item()?
    {
        connection.send(&Reply::Item(item));
        connection.flush();
    }
    Ok(())
}

pub fn receive(
    connection: &mut Connection,
    destination: &[u8],
    name: Option<&[u8]>,
) -> Outcome<()> {
    let mut writer = Writer::new(destination, name, Keep::SpecialBits)?;
    connection.send(&Reply::Done);
    while let Some(Input::Item(item)) = connection.wait_for_input() {
        if writer.write(item)? {
            connection.send(&Reply::Done);
            break;
        }
    }
    Ok(())
}
