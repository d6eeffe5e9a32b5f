//! The errors that containerd tells apart by their code.

use containerd_shim_protos::ttrpc::{self, Code};

use crate::oci::Unsupported;

#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("there is no {0}")]
    NotFound(String),
    #[error("there is already {0}")]
    Exists(String),
    /// containerd and Docker know this case by its code, and by these words.
    #[error("process already finished")]
    Finished,
    #[error("{0}")]
    WrongState(&'static str),
}

pub fn to_status(error: &anyhow::Error) -> ttrpc::Error {
    let code = match error.downcast_ref() {
        Some(Refusal::NotFound(_) | Refusal::Finished) => Code::NOT_FOUND,
        Some(Refusal::Exists(_)) => Code::ALREADY_EXISTS,
        Some(Refusal::WrongState(_)) => Code::FAILED_PRECONDITION,
        None if error.is::<Unsupported>() => Code::UNIMPLEMENTED,
        None => Code::UNKNOWN,
    };
    ttrpc::Error::RpcStatus(ttrpc::get_status(code, format!("{error:#}")))
}
