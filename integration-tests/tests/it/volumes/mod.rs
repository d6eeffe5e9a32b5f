//! `--volume`.
